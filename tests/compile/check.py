"""Checks what must and must not compile: check.py misuse|public|every COMPILER [FLAG...]"""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
INCLUDE = HERE.parents[1] / "include"
mode, compiler, *extra = sys.argv[1:]
BASE = [compiler, "-std=c++20", f"-I{INCLUDE}", "-Wall", "-Wextra", *extra]
if mode != "misuse":
    BASE += ["-Wshadow", "-Wconversion"]
# Precompiling these saves the most. The largest comes first.
WIDELY_INCLUDED = [
    "train/state_dict.hpp",
    "norm/run_call.hpp",
    "collectives/move_calls.hpp",
    "agreement/agree.hpp",
    "math/operands.hpp",
    "kernels/measure/measurement.hpp",
    "comm/channel.hpp",
    "core/layout.hpp",
    "core/bits.hpp",
]


def build(*arguments):
    return subprocess.run([*BASE, *map(str, arguments)], capture_output=True, text=True, check=False)


def must_build(what, *arguments):
    result = build("-Werror", *arguments)
    return [f"{what} does not build:\n{result.stderr}"] if result.returncode else []


def precompile(header):
    # Otherwise clang instantiates the header's templates again in each file that uses it.
    suffix, flags = (".pch", ["-fpch-instantiate-templates"]) if "clang" in compiler else (".gch", [])
    return must_build(header, *flags, "-x", "c++-header", header, "-o", f"{header}{suffix}")


def check_misuse(scratch):
    prelude = shutil.copy(HERE / "prelude.hpp", scratch)
    failures = precompile(prelude)
    count = 0
    for source in sorted(HERE.glob("misuse*.cpp")):
        flags = ["-fsyntax-only", "-include", prelude, source]
        failures += must_build(f"{source.name} with no case", *flags)
        for case, expected in re.findall(r"if CASE == (\d+) +// (.*)", source.read_text()):
            count += 1
            # Only the first error counts, and g++ would spend most of its time after it.
            result = build(f"-DCASE={case}", "-Wfatal-errors", *flags)
            errors = [line for line in result.stderr.splitlines() if "error:" in line]
            if not errors or expected not in errors[0].partition("shardwise: ")[2]:
                failures.append(f"{source.name} case {case} should say '{expected}', but says: {errors[:1]}")
    return count, failures


def including(headers):
    return "".join(f"#include <{header.relative_to(INCLUDE)}>\n" for header in headers)


@functools.cache
def reached(header):
    """The library's headers that this one always reads before any code of its own."""
    found = set()
    for line in header.read_text().splitlines():
        if line and not line.startswith(("//", "#pragma once", "#include")):
            break
        if match := re.match(r'#include "(.*)"', line):
            included = (header.parent / match[1]).resolve()
            found |= {included, *reached(included)}
    return found


def check_headers(scratch, alone, together, bases):
    failures = []
    source = scratch / "alone.cpp"
    fallback = []
    if "clang" in compiler:
        # This halves the time. g++ still finds a missing standard include.
        standard = scratch / "standard.hpp"
        standard.write_text(
            "".join(f"#include <{name}>\n" for name in ("chrono", "memory", "ranges", "thread", "vector"))
        )
        failures += precompile(standard)
        fallback = ["-include", standard]
    precompiled = {}
    for index, base in enumerate(bases):
        prefix = scratch / f"base{index}.hpp"
        prefix.write_text(including([base]))
        failures += precompile(prefix)
        precompiled[base] = ["-include", prefix]
    for header in alone:
        # A header is given only a base that it includes anyway, so a missing include is still an error.
        flags = next((precompiled[base] for base in bases if base in reached(header)), fallback)
        source.write_text(including([header]))
        failures += must_build(header, "-fsyntax-only", *flags, source)
    source.write_text(including(together))
    failures += must_build("all headers together", "-c", "-fPIC", source, "-o", scratch / "all.o")
    failures += must_build("all headers twice", "-shared", scratch / "all.o", scratch / "all.o", "-o", scratch / "so")
    return len(alone) + 2, failures


def check_older_standards(scratch):
    source = scratch / "old.cpp"
    entries = sorted([*INCLUDE.glob("shardwise/*.hpp"), *INCLUDE.glob("shardwise/*.cuh")])
    source.write_text(including(entries))
    errors = [line for line in build("-std=c++17", "-fsyntax-only", source).stderr.splitlines() if "error:" in line]
    one_error = len(errors) == 1 and "<shardwise/shardwise.h>" in errors[0]
    failures = [] if one_error else [f"C++17 should give one error that names the C header, but gives: {errors[:3]}"]
    source.write_text("#include <shardwise/shardwise.h>\n#if SHARDWISE_VERSION < 100\n#error\n#endif\n")
    every_part = [f"-DSHARDWISE_WITH_{part}" for part in ("GLOO", "NCCL", "CHECKPOINT")]
    for standard in ("c++11", "c++17"):
        failures += must_build(standard, f"-std={standard}", "-Wpedantic", "-fsyntax-only", *every_part, source)
    return failures


def buildable(header):
    """Whether the flags reach the header's own dependencies."""
    needs = {"cuda": "-DWITH_CUDA", "nccl": "-DWITH_CUDA", "torch": "-DWITH_TORCH"}
    name = str(header.relative_to(INCLUDE))
    if name.startswith(("shardwise/c/", "shardwise/c_")):
        return False  # a program includes these once, which the target shardwise::c does
    if "cublas" in name:
        return False  # it includes the kernels, so the CUDA tests build it, with nvcc
    return all(flag in extra for word, flag in needs.items() if word in name)


if not shutil.which(compiler):
    print(f"skipped: {compiler} is not installed")
    sys.exit(77)
with tempfile.TemporaryDirectory() as directory:
    if mode == "misuse":
        checked, problems = check_misuse(Path(directory))
    else:
        every = sorted(filter(buildable, INCLUDE.glob("shardwise/**/*.hpp")))
        public = [header for header in every if header.parent == INCLUDE / "shardwise"]
        if mode == "public":
            checked, problems = check_headers(Path(directory), public, public, bases=[])
            problems += check_older_standards(Path(directory))
        else:
            # The other mode has compiled each public header alone.
            inner = [header for header in every if header not in public]
            bases = [INCLUDE / "shardwise" / name for name in WIDELY_INCLUDED]
            checked, problems = check_headers(Path(directory), inner, every, bases)
print(*problems, f"{checked} checks, {len(problems)} failures", sep="\n")
sys.exit(1 if problems or not checked else 0)
