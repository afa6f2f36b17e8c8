"""Tests the logic of tests/gpu.sh without a GPU, in a small tree whose programs and tools are mocks."""

import fnmatch
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The script finds only these and the mocks, so it can neither install nor compile anything.
TOOLS = "awk bash cat cp dirname env find grep mkdir mktemp mv nproc rm sha256sum sleep sort tail timeout xargs"
CUDA_TESTS = """
echo "$RANK/$WORLD_SIZE ${NCCL_HOSTID:-}" >>launches
[ "$RANK" != "${FAILING_RANK:-}" ] || exit 1
[ -z "${HANG:-}" ] || exec sleep 60
echo "[doctest] Status: SUCCESS!"
echo "Test bodies: ${BODIES:-5} ran, and 2 need another number of ranks."
"""
RUN_THE_TESTS = "build/gpu-programs/cuda_tests"
UNSEEN = "echo '========= Error: Target application terminated before first instrumented API call'; exit 255"


class GpuScript(unittest.TestCase):
    def setUp(self) -> None:
        self.tree = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.tree)
        for folder in "bin", "include", "tests/cuda", "bench", "examples", "cmake", "scripts":
            (self.tree / folder).mkdir(parents=True)
        for name in "tests/gpu.sh", "tests/cuda/if_gpu.sh", "scripts/setup.sh", "CMakeLists.txt", "CMakePresets.json":
            shutil.copy(ROOT / name, self.tree / name)
        for tool in TOOLS.split():
            (self.tree / "bin" / tool).symlink_to(shutil.which(tool) or tool)
        for name in "bin/strip", "bin/ldd", "bin/python3", "build/gpu/bench/bench_gpu", "build/gpu/examples/offload":
            self.mock(name, "")
        self.mock("build/gpu/tests/cuda/cuda_tests", CUDA_TESTS)
        self.mock("bin/nvidia-smi", "echo 'GPU 0: mock'; echo 'GPU 1: mock'")
        self.mock("bin/cmake", 'echo "cmake $*"')
        self.check(["build"], 0, "--target cuda_tests bench_gpu offload")

    def mock(self, name: str, body: str) -> None:
        path = self.tree / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)

    def check(self, arguments: list[str], status: int, *parts: str, **variables: str) -> str:
        done = subprocess.run(
            [self.tree / "tests/gpu.sh", *arguments],
            env={"PATH": str(self.tree / "bin"), "HOME": str(self.tree), **variables},
            capture_output=True,
            text=True,
            timeout=50,
            check=False,
        )
        output = done.stdout + done.stderr
        self.assertEqual(done.returncode, status, output)
        for part in parts:
            self.assertIn(part, output)
        return output

    def launches(self) -> list[str]:
        path = self.tree / "launches"
        lines = sorted(line.strip() for line in path.read_text().splitlines())
        path.unlink()
        return lines

    def test_all_stages_run_without_a_rebuild(self) -> None:
        passed = [f"{name}: passed" for name in ("1-rank", "2-ranks", "3-ranks", "4-ranks", "example", "benchmark")]
        self.assertNotIn("cmake", self.check([], 0, *passed, "memcheck: skipped", "racecheck: skipped"))

    def test_ranks_share_gpus_only_when_there_are_too_few(self) -> None:
        self.check(["2-ranks", "3-ranks"], 0)
        self.assertEqual(self.launches(), ["0/2", "0/3 rank0", "1/2", "1/3 rank1", "2/3 rank2"])
        self.check(["2-ranks"], 0, CUDA_VISIBLE_DEVICES="1")
        self.assertEqual(self.launches(), ["0/2 rank0", "1/2 rank1"])

    def test_no_gpu_is_a_skip_and_an_unknown_stage_is_an_error(self) -> None:
        self.mock("bin/nvidia-smi", "exit 1")
        self.check([], 77, "skipped")
        self.check(["5-ranks"], 1, 'no stage "5-ranks"')

    def test_stale_programs_are_rebuilt_or_refused(self) -> None:
        (self.tree / "include/new.cuh").touch()
        self.check(["1-rank"], 1, "other sources", "lacks nvcc")
        self.mock("bin/nvcc", "")
        self.mock("bin/cmake", "exit 1")
        self.check(["1-rank"], 1, "could not be built")
        self.mock("bin/cmake", "")
        self.check(["1-rank"], 0, "other sources", "1-rank: passed")
        self.assertNotIn("other sources", self.check(["1-rank"], 0))
        (self.tree / "include/new.cuh").write_text("// An edit.\n")
        self.check(["1-rank"], 0, "other sources")

    def test_any_rank_fails_its_stage_and_later_stages_still_run(self) -> None:
        self.check(["3-ranks", "2-ranks"], 1, "Rank 2 failed", "3-ranks: failed", "2-ranks: passed", FAILING_RANK="2")

    def test_a_launch_that_runs_no_test_body_fails(self) -> None:
        self.check(["3-ranks"], 1, "No test body ran", BODIES="0")

    def test_the_time_limit_covers_all_stages(self) -> None:
        parts = "stopped after", "No time is left", "example: failed"
        self.check(["2-ranks", "example"], 1, *parts, HANG="1", SHARDWISE_GPU_SECONDS="3")

    def test_the_sanitizer_passes_only_when_it_has_checked_something(self) -> None:
        for body, result in (
            (RUN_THE_TESTS, "passed"),
            (f"{RUN_THE_TESTS}; echo '========= Invalid __global__ read of size 4'; exit 1", "failed"),
            (f"BODIES=0 {RUN_THE_TESTS}", "failed"),
            (f"BODIES=0 {RUN_THE_TESTS}; {UNSEEN}", "failed"),
            (f"{RUN_THE_TESTS}; {UNSEEN}", "skipped"),
            (f"echo '========= Error: Device not supported.'; {RUN_THE_TESTS}; exit 1", "skipped"),
            ("echo '========= Error: No attachable process found.'; exit 255", "skipped"),
            ("echo '========= ERROR SUMMARY: 0 errors'", "skipped"),
        ):
            with self.subTest(body):
                self.mock("bin/compute-sanitizer", body)
                self.check(["memcheck"], int(result == "failed"), f"memcheck: {result}")

    def test_each_of_the_sanitizers_filters_matches_a_test(self) -> None:
        self.mock("bin/compute-sanitizer", 'echo "${@: -1}"')
        filters = re.findall(r"--test-case=(.*)", self.check(["memcheck"], 0))[0].split(",")
        sources = [*ROOT.glob("tests/cuda/*.cu"), *ROOT.glob("tests/*/*_laws.hpp")]
        names = [name for path in sources for name in re.findall(r'TEST_CASE\("([^"]*)"', path.read_text())]
        for pattern in filters:
            self.assertTrue(fnmatch.filter(names, pattern), pattern)


if __name__ == "__main__":
    unittest.main()
