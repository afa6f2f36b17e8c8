"""Checks that each header includes only its own folder and those below it, and that no includes form a cycle."""

import graphlib
import re
import sys
from pathlib import Path

ROOT = (Path(__file__).parents[2] / "include" / "shardwise").resolve()
# Lowest first, as in docs/architecture.md. The entry headers, in ".", may include anything.
LAYERS = [
    "core",
    "kernels/arguments",
    "kernels/arithmetic",
    "kernels/measure",
    "kernels/cpu",
    "kernels/cuda",
    "comm",
    "backends",
    "agreement",
    "math",
    "collectives",
    "norm",
    "reductions",
    "nn",
    "train",
    "checkpoint",
    "interop",
    "c",
    ".",
]


def layer_of(header):
    return LAYERS.index(str(header.parent.relative_to(ROOT)))


def is_for_c(header, other):
    """The C interface's implementation is a user of the entry headers, and any header may read the version."""
    return header.parent.name == "c" or other.name == "version.h"


texts = {header: header.read_text() for header in ROOT.rglob("*") if header.is_file()}
includes = {
    header: [(header.parent / name).resolve() for name in re.findall(r'#include "(.*)"', text)]
    for header, text in texts.items()
}
problems = [
    f"{header} includes {other}, which lies above it"
    for header in texts
    for other in includes[header]
    if layer_of(other) > layer_of(header) and not is_for_c(header, other)
]
graphlib.TopologicalSorter(includes).prepare()

# A forward declaration can hide a dependency on a higher layer.
for header, text in texts.items():
    for name in re.findall(r"^(?:class|struct) (\w+);", text, re.MULTILINE):
        definition = re.compile(rf"^(?:class|struct) {name}\b[^;]*{{", re.MULTILINE)
        homes = [layer_of(other) for other in texts if definition.search(texts[other])]
        if homes and min(homes) > layer_of(header) and not header.is_relative_to(ROOT / "kernels"):
            problems.append(f"{header} declares {name}, which a higher layer defines")
print(*problems, f"{len(texts)} headers, {len(problems)} problems", sep="\n")
sys.exit(1 if problems else 0)
