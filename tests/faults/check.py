"""Starts real processes, lets them go wrong, and judges the survivors: check.py VICTIM [--long] [TEST...]

Everything stays on loopback. Tests that need another network make namespaces of their own.
"""

import contextlib
import os
import queue
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path

VICTIM = str(Path(sys.argv.pop(1)).resolve())
LONG = "--long" in sys.argv
sys.argv = [argument for argument in sys.argv if argument != "--long"]
MPIRUN = str(Path(__file__).resolve().parents[2] / "scripts/mpirun.sh")
OPERATIONS = {
    "norm": "grad_norm",
    "redistribute": "redistribute",
    "step": "step",
    "plan": "a plan's wait",
    "parallel": "step",
}
FOREVER = 10**9


class Job:
    """Processes whose output is read as it comes. It ends only those that it started, or that named themselves."""

    def __init__(self, commands):
        self.lines, self.seen, self.pids = queue.Queue(), [], {}
        self.processes = [
            subprocess.Popen(
                command, env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            for command, env in commands
        ]
        self.open = len(self.processes)
        for process in self.processes:
            threading.Thread(target=self.read, args=(process,), daemon=True).start()

    def read(self, process):
        with process.stdout:
            for line in process.stdout:
                self.lines.put(line.strip())
        self.lines.put(None)

    def until(self, enough, seconds=60):
        """Reads until enough(lines) or the job's end. Running out of time is a hang."""
        deadline = time.monotonic() + seconds
        while self.open and not enough(self.seen):
            try:
                line = self.lines.get(timeout=max(0.01, deadline - time.monotonic()))
            except queue.Empty:
                raise AssertionError(f"the job hangs: {self.seen}") from None
            self.open -= line is None
            self.seen += [line] if line else []
            if line and line.startswith("ready"):
                self.pids[int(line.split()[1])] = os.pidfd_open(int(line.split()[2])) if self.alive(line) else None
        assert not any("WRONG" in line or "terminate called" in line for line in self.seen), self.seen
        return self.seen

    @staticmethod
    def alive(line):
        return Path("/proc", line.split()[2]).exists()

    def finish(self, seconds=60):
        return self.until(lambda _: False, seconds)

    def kill(self, rank):
        with contextlib.suppress(ProcessLookupError, TypeError):
            signal.pidfd_send_signal(self.pids[rank], signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank, descriptor in self.pids.items():
            self.kill(rank)
            if descriptor is not None:
                os.close(descriptor)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=0.2)
            process.terminate()
            process.wait()


def count(prefix, lines):
    return sum(line.startswith(prefix) for line in lines)


class Case(unittest.TestCase):
    def setUp(self):
        self.directory = self.enterContext(tempfile.TemporaryDirectory())

    def start(self, backend, operation="norm", fault="none", steps=10, ranks=3, timeout_ms=60000):
        command = [VICTIM, backend, operation, fault, str(steps)]
        env = {"TIMEOUT_MS": str(timeout_ms), "SHARDWISE_RENDEZVOUS_DIR": self.directory}
        if backend == "gloo":
            return Job([(command, {**env, "RANK": str(rank), "WORLD_SIZE": str(ranks)}) for rank in range(ranks)])
        return Job([([MPIRUN, "-n", str(ranks), *command], env)])

    def succeeds(self, job, ranks, seconds=60):
        with job:
            self.assertEqual(count("done", job.finish(seconds)), ranks, job.seen)
            self.assertEqual({process.wait() for process in job.processes}, {0})


class Faults(Case):
    def survives(self, backend, operation, fault):
        """Over MPI, the launcher ends the job when a rank dies, and the library when bulk data is stranded."""
        dies = fault in ("kill", "throw")
        with (
            self.subTest(backend=backend, operation=operation, fault=fault),
            self.start(backend, operation, fault, FOREVER, timeout_ms=1000) as job,
        ):
            if fault == "cut":
                job.until(lambda lines: "cut me off" in lines)
                subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
            wanted = 2 if backend == "gloo" else 1
            lines = job.until(lambda lines: sum("shardwise: " in line for line in lines) >= wanted, seconds=30)
            errors = [line for line in lines if "shardwise: " in line]
            if backend == "gloo" or not dies:
                self.assertGreaterEqual(len(errors), wanted, lines)
            for error in errors:
                self.assertIn(f"shardwise: {OPERATIONS[operation]} failed on rank", error)
            if backend == "gloo" and fault != "cut":
                self.assertTrue(any("for rank 1" in error or "lost rank 1" in error for error in errors), errors)

    def test_survivors_get_an_error(self):
        for backend in ("gloo", "mpi"):
            for index, fault in enumerate(("kill", "stop", "throw", "skip")):
                for operation in OPERATIONS if LONG else [list(OPERATIONS)[index % 3]]:
                    self.survives(backend, operation, fault)
            self.survives(backend, "plan", "skip")
            self.survives(backend, "parallel", "skip")
        self.survives("gloo", "plan", "kill")
        self.survives("gloo", "parallel", "kill")

    def test_plans_in_another_order(self):
        for backend in ("gloo", "mpi"):
            for length in (10, 5000, 10**6):
                with self.start(backend, "plan", "order", length, ranks=2) as job:
                    lines = job.finish(30)
                    self.assertTrue(any(line.startswith("caught") and "another plan" in line for line in lines), lines)
                    self.assertEqual(count("done", lines), 0, lines)

    def test_finalizing_mpi_with_a_plan_in_flight(self):
        with self.start("mpi", "plan", "finalize-in-flight", ranks=2) as job:
            lines = job.finish(30)
            self.assertTrue(
                any(line.startswith("caught") and "MPI has been finalized" in line for line in lines), lines
            )

    def test_a_plan_without_thread_support(self):
        self.succeeds(self.start("mpi", "plan", "single", ranks=2), 2)

    def test_a_cut_network(self):
        if os.environ.get("OWN_NAMESPACE"):
            for backend in ("gloo", "mpi"):
                for operation in OPERATIONS if LONG else ["redistribute"]:
                    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
                    self.survives(backend, operation, "cut")
            return
        if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
            self.skipTest("network namespaces are not available")
        env = {"OWN_NAMESPACE": "1", "MPI_OVER_TCP": "1"}
        inner = [sys.executable, __file__, VICTIM, *["--long"] * LONG, "Faults.test_a_cut_network"]
        subprocess.run(["unshare", "-rn", *inner], env={**os.environ, **env}, check=True, timeout=600)

    def test_random_kills(self):
        chance = random.Random(1)
        for trial in range(200 if LONG else 6):
            backend = "mpi" if trial % 4 == 3 else "gloo"
            with self.start(backend, chance.choice(list(OPERATIONS)), steps=FOREVER, timeout_ms=5000) as job:
                job.until(lambda lines: count("ready", lines) == 3)
                time.sleep(chance.random() * 0.03)
                job.kill(chance.randrange(3))
                lines = job.finish(30)
                if backend == "gloo":
                    self.assertEqual(count("caught: shardwise: ", lines), 2, lines)
                    self.assertEqual(sorted(process.wait() for process in job.processes), [-signal.SIGKILL, 1, 1])

    def test_many_steps_leak_nothing(self):
        for backend in ("gloo", "mpi"):
            self.succeeds(self.start(backend, fault="soak", steps=100000 if LONG else 1000, ranks=2), 2, seconds=1200)

    def test_meshes_share_a_transport_with_each_other_and_the_trainer(self):
        for backend in ("gloo", "mpi"):
            self.succeeds(self.start(backend, fault="share", ranks=2), 2)

    def test_the_thread_level_of_mpi_is_kept(self):
        for level, reason in (("funneled", "only the thread that started MPI"), ("serialized", "two threads")):
            with self.start("mpi", fault=level, ranks=2) as job:
                lines = job.until(lambda lines: count("refused", lines) or count("done", lines) == 2)
                self.assertIn(reason, " ".join(lines))

    def test_a_forked_child_neither_hangs_nor_harms_its_parent(self):
        for backend in ("gloo", "mpi"):
            self.succeeds(self.start(backend, fault="fork", ranks=2), 2)

    def test_a_mesh_outlives_mpi(self):
        with self.start("mpi", fault="finalize", ranks=2) as job:
            self.assertIn("MPI has been finalized", " ".join(job.finish()))


class Launchers(Case):
    def alone(self, env, backend="gloo"):
        with Job([([VICTIM, backend, "norm", "none", "1"], env)]) as job:
            return " ".join(job.finish())

    def test_each_launchers_variables_are_read(self):
        command = [VICTIM, "gloo", "norm", "none", "3"]
        self.succeeds(Job([([MPIRUN, "-n", "2", *command], {})]), 2)
        self.succeeds(self.start("gloo-through-mpi"), 3)
        job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
        self.succeeds(Job([(command, {**job, "SLURM_PROCID": str(rank)}) for rank in range(2)]), 2)

    def launch(self, *environments):
        env = {name: str(value) for environment in environments for name, value in environment.items()}
        with Job([([VICTIM, "gloo", "launch", "none", "1"], env)]) as job:
            return job.finish()[0]

    def test_left_over_variables_make_no_group_of_one(self):
        srun = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": 0}
        open_mpi = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}
        mpich = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1}
        for outer in (srun, open_mpi, mpich):
            for stray in ({"WORLD_SIZE": 8}, {"LOCAL_RANK": 0}, {"RANK": 0}, {"RANK": 1, "WORLD_SIZE": 2}):
                self.assertIn(" 1 of 2 ", self.launch(outer, stray))
            for size in (1, 2):
                self.assertIn("unset RANK and WORLD_SIZE", self.launch(outer, {"RANK": 0, "WORLD_SIZE": size}))
            self.assertIn("torchrun 5 of 8", self.launch(outer, {"RANK": 5, "WORLD_SIZE": 8}))
            nested = {"RANK": 0, "WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
            self.assertIn("torchrun 0 of 2", self.launch(outer, nested))
        shell = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 4294967290}
        self.assertIn("start the program with srun", self.launch(shell))
        self.assertIn("Open MPI 1 of 2", self.launch(shell, open_mpi))

    def test_one_launchers_variables_are_not_read_for_another(self):
        srun = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1}
        srun |= {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 3}
        pmi = {"PMI_RANK": 0, "PMI_SIZE": 2}
        self.assertEqual("srun 0 of 2 here in job 7-3", self.launch(srun, pmi))
        local = {"MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1}
        self.assertEqual(f"MPICH 0 of 2 in job {os.getpid()}", self.launch(srun, pmi, local))
        self.assertNotIn("here", self.launch(srun, {"RANK": 0, "WORLD_SIZE": 4}))

    def test_mpich_ranks_meet_through_wrapper_scripts(self):
        wrapped = ["sh", "-c", '"$@"; exit $?', "sh"] * 2 + [VICTIM, "gloo", "norm", "none", "3"]
        env = {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "TMPDIR": self.directory}
        ranks = [(wrapped, {**env, "PMI_RANK": rank, "MPI_LOCALRANKID": rank}) for rank in "01"]
        self.succeeds(Job(ranks), 2, seconds=20)

    def test_gloo_names_the_cause_when_hosts_cannot_connect(self):
        """Each rank is a host: a network namespace whose only link leads nowhere."""
        setup = "ip link set lo up && ip link add own type veth peer name unused && ip link set own up"
        setup += " && ip link set unused up && ip address add 192.0.2.1$RANK/24 dev own && hostname localhost"
        if subprocess.run(["unshare", "-rnu", "sh", "-c", setup], check=False).returncode:
            self.skipTest("network namespaces are not available")
        command = ["unshare", "-rnu", "sh", "-c", setup + ' && exec "$@"', "sh", VICTIM, "gloo", "connect", "none", "1"]
        env = {"WORLD_SIZE": "2", "SHARDWISE_RENDEZVOUS_DIR": self.directory, "TIMEOUT_MS": "1500"}
        for interface, cause in (("", "only a loopback address"), ("missing", "has no address"), ("own", "connect")):
            ranks = [(command, {**env, "RANK": rank, "GLOO_SOCKET_IFNAME": interface}) for rank in "01"]
            with self.subTest(interface=interface), Job(ranks) as job:
                lines = job.finish(seconds=4)
                self.assertEqual(sum(cause in line and "GLOO_SOCKET_IFNAME" in line for line in lines), 2, lines)

    def test_torchrun(self):
        torchrun = os.environ.get("TORCHRUN") or shutil.which("torchrun")
        if not torchrun:
            self.skipTest("torchrun is not installed")
        flags = [
            "--no-python",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={20000 + os.getpid() % 9999}",
        ]
        self.succeeds(Job([([torchrun, *flags, VICTIM, "gloo", "norm", "none", "3"], {})]), 2)

    def test_a_half_configured_launch_is_an_error(self):
        self.assertIn("no launcher", self.alone({}))
        self.assertIn("WORLD_SIZE is not", self.alone({"RANK": "0"}))
        self.assertIn("start the program with srun", self.alone({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}))
        self.assertIn("whole number", self.alone({"RANK": "0", "WORLD_SIZE": "two"}))
        self.assertIn("not below WORLD_SIZE", self.alone({"RANK": "2", "WORLD_SIZE": "2"}))
        self.assertIn("SHARDWISE_RENDEZVOUS_DIR", self.alone({"RANK": "0", "WORLD_SIZE": "2"}))
        no_directory = {"RANK": "0", "WORLD_SIZE": "1", "TMPDIR": self.directory + "/missing"}
        self.assertIn("shardwise: there is no temporary directory", self.alone(no_directory))
        self.assertIn("MPI sees 1", self.alone({"RANK": "0", "WORLD_SIZE": "2"}, "mpi"))

    def test_gloo_outwaits_a_slow_rank_among_stale_files_and_listens_on_loopback(self):
        command = [VICTIM, "gloo", "norm", "none", str(FOREVER)]
        env = {"WORLD_SIZE": "3", "SHARDWISE_RENDEZVOUS_DIR": self.directory, "GLOO_SOCKET_IFNAME": "not-for-one-host"}
        with Job([(command, {**env, "RANK": str(rank)}) for rank in (0, 1)]):
            time.sleep(0.3)
        self.assertTrue(os.listdir(self.directory))
        late = ["sh", "-c", f'sleep {35 if LONG else 1}; exec "$@"', "sh", *command]
        with Job([(late if rank == 0 else command, {**env, "RANK": str(rank)}) for rank in range(3)]) as job:
            self.assertEqual(count("ready", job.until(lambda lines: count("ready", lines) == 3, seconds=120)), 3)
            sockets = subprocess.run(["ss", "-Htanp"], capture_output=True, text=True, check=True).stdout.splitlines()
            own = [line.split()[3] for line in sockets if any(f"pid={p.pid}," in line for p in job.processes)]
            self.assertEqual({address.rpartition(":")[0] for address in own}, {"127.0.0.1"})


class Threads(Case):
    def says(self, operation, env):
        with Job([([VICTIM, "solo", operation, "none", "1"], env)]) as job:
            return job.finish()[0]

    def test_binding_threads_takes_no_cores_from_a_rank(self):
        cores = " ".join(map(str, os.sched_getaffinity(0)))
        for env in ({"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}, {"GOMP_CPU_AFFINITY": cores}):
            self.assertEqual(self.says("cores", env), self.says("cores", {}), env)

    def test_the_trainer_keeps_its_threads(self):
        self.assertLessEqual(int(self.says("threads", {"OMP_NUM_THREADS": "8"})), 8)


unittest.main()
