"""Checks that a DType with no row, or with no conversions, does not compile: element_table.py COMPILER"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2] / "include" / "shardwise"
ENUMERATOR = ("i32 = 64", "e6m9, i32 = 64")
ROW = (
    "#undef SHARDWISE_ELEMENT",
    "using e6m9 = detail::Float16<detail::Format<6, 9>>;\nSHARDWISE_ELEMENT(e6m9, e6m9, e6m9::format)",
)
CASES = [([ENUMERATOR], "a DType has no row"), ([ENUMERATOR, ROW], "add this element type's conversion")]
PROGRAM = """#include "kernels/arithmetic/scalar.hpp"
namespace sw = shardwise;
using Last = sw::detail::Number<sw::DType{sw::detail::dtype_count - 1}>;
static_assert(sw::size_of(sw::dtype_of<Last>) == sizeof(Last));
auto* convert = sw::detail::scalar::to_double<Last>;
"""


def first_error(*edits):
    with tempfile.TemporaryDirectory() as directory:
        header = shutil.copytree(ROOT, Path(directory) / "shardwise") / "core" / "element.hpp"
        for old, new in edits:
            header.write_text(header.read_text().replace(old, new))
        command = [sys.argv[1], "-std=c++20", "-fsyntax-only", f"-I{header.parents[1]}", "-x", "c++", "-"]
        result = subprocess.run(command, input=PROGRAM, capture_output=True, text=True, check=False)
    errors = [line for line in result.stderr.splitlines() if "error:" in line]
    return (errors or [result.stderr])[0] if result.returncode else None


problems = [f"the unchanged headers do not build: {error}"] if (error := first_error()) is not None else []
for edits, expected in CASES:
    if f"shardwise: {expected}" not in ((error := first_error(*edits)) or ""):
        problems.append(f"a fifth DType should say '{expected}', but says: {error}")
print(*problems, f"3 checks, {len(problems)} problems", sep="\n")
sys.exit(1 if problems else 0)
