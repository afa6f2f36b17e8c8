"""Prints the benchmark's results as Markdown tables, and draws the chart: report.py [--chart FILE] RESULTS.json..."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

Row = dict[str, float]
Table = dict[str, Row]
PEERS = ("PyTorch", "libtorch", "hand-written MPI", "DDP", "FSDP2", "CPUAdam", "safetensors")
TITLES = {
    "norm": "Norm and clip",
    "write": "Scaling and clamping alone",
    "adapter": "Through the libtorch adapter",
    "gpu": "Norm and clip on one GPU",
    "gpu step": "Clip and AdamW on one GPU",
    "gpu math": "Tensor math on one GPU",
    "step": "Clip and AdamW",
    "rule": "Lion as a user's rule, without the norm's pass",
    "muon": "Muon",
    "parallel": "The data-parallel step, 2 ranks",
    "update": "Each of 2 ranks updates its shard on the host",
    "overlap": "A round beside a simulated backward pass, over a slow link",
    "memory": "A data-parallel rank's memory beyond its state and its sums",
    "sharded": "Sharded parameters, one by one and as a list, 2 ranks",
    "prefetch": "A gather beside a simulated layer, 2 ranks",
    "save": "Saving a model with its AdamW state",
    "load": "Loading it from the page cache",
    "stall": "How long save_async keeps the caller",
    "growth": "Checkpoints by number of tensors and by size",
    "redistribute": "Redistribution, 2 ranks",
    "lists": "Lists of tensors, 2 ranks",
    "math": "Tensor math, 2 ranks",
    "layers": "Indexing, layers and experts",
    "exact": "The exact pass",
    "adaptive": "Adaptive clips",
    "statistics": "The norm with statistics",
    "tensors": "By number of tensors",
    "ranks": "By number of ranks (simulated)",
    "sums": "A reduce-scatter of 1 GiB by number of ranks, 8 to a node (simulated)",
}
CHART = [
    ("GPT-2 norm, f32", "norm", "gpt2 f32 (list) norm"),
    ("GPT-2 clip that scales, f32", "norm", "gpt2 f32 (list) scaling clip"),
    ("GPT-2 clip that need not, f32", "norm", "gpt2 f32 (list) idle clip"),
    ("GPT-2 norm, bf16", "norm", "gpt2 bf16 (list) norm"),
    ("256 adapters, clip that scales", "norm", "adapters f32 (list) scaling clip"),
    ("2,000 small tensors, clip that scales", "norm", "small f32 (list) scaling clip"),
    ("GPT-2 clip and AdamW, f32", "step", "gpt2 f32"),
    ("GPT-2 clip and AdamW, bf16", "step", "gpt2 bf16"),
    ("All-reduce 4096 x 4096 over Gloo", "redistribute", "all-reduce 4096 over gloo"),
    ("Sharded cross-entropy 4096 x 4096", "math", "cross-entropy 4096 over gloo"),
]


def load(paths: list[Path]) -> dict[str, Table]:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        for group in json.loads(path.read_text())["benchmarks"]:
            for name, value in group.items():
                if name.count("/") == 2:
                    table, row, who = name.split("/")
                    tables[table][row][who] = value
    return tables


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def speedup(row: Row) -> float | None:
    """Over the fastest peer."""
    peers = [row[who] for who in PEERS if who in row]
    return min(peers) / row["ours"] if peers and "ours" in row else None


def ratios(row: Row) -> Row:
    found = {"times faster": speedup(row)}
    if "limit" in row:
        found["% of limit"] = 100 * row["limit"] / row.get("ours, into", row["ours"])
    if "limit" in row and "ours, planned" in row:
        found["% of limit, planned"] = 100 * row["limit"] / row["ours, planned"]
    if "one flat buffer, planned" in row:
        found["list over flat"] = row["planned"] / row["one flat buffer, planned"]
    if "with ready" in row:
        hidden = row["without ready"] - row["with ready"]
        found["% hidden"] = 100 * hidden / (row["without ready"] - row["backward alone"])
    if "with prefetch" in row:
        hidden = row["without prefetch"] - row["with prefetch"]
        found["% hidden"] = 100 * hidden / (row["without prefetch"] - row["work alone"])
    if "fixed" in row:
        found |= {f"{clip} over fixed": row[clip] / row["fixed"] for clip in ("ZClip", "AdaGC")}
    if "one copy" in row:
        found["in copies"] = row["ours"] / row["one copy"]
    if "ordinary pass" in row:
        found["in ordinary passes"] = row["ours"] / row["ordinary pass"]
    return {name: value for name, value in found.items() if value is not None}


def print_table(title: str, table: Table) -> None:
    cells = {
        name: {
            who: f"{value:.0f}" if "bytes" in who or "calls" in who else duration(value) for who, value in row.items()
        }
        | {what: f"{value:.0f}" if value >= 100 else f"{value:.3g}" for what, value in ratios(row).items()}
        for name, row in table.items()
    }
    derived = {what for row in table.values() for what in ratios(row)}
    columns = sorted(
        {column for row in cells.values() for column in row}, key=lambda c: (c in derived, not c.startswith("ours"), c)
    )
    print(f"### {title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row.get(column, '') for column in columns)} |")
    if speedups := [found for row in table.values() if (found := speedup(row))]:
        print(f"\nGeometric mean: {geometric_mean(speedups):.2f} times faster, over {len(speedups)} rows.")
    print()


def print_errors(values: Row) -> None:
    print("### Error of the norm of distilgpt2's gradients\n\n| | norm | relative error |\n|---|--:|--:|")
    for who, value in values.items():
        print(f"| {who} | {value:.10g} | {abs(value / values['exact'] - 1):.1e} |")
    print()


def draw(tables: dict[str, Table], path: Path) -> None:
    from matplotlib import pyplot  # only the chart needs it

    bars = {label: found for label, table, row in CHART if (found := speedup(tables[table].get(row, {})))}
    figure, axes = pyplot.subplots(figsize=(8, 3.9), layout="constrained")
    drawn = axes.barh(list(bars), [value - 1 for value in bars.values()], left=1, color="#2a6f97")
    axes.bar_label(drawn, [f"{value:.1f}x" for value in bars.values()], padding=3)
    axes.set(
        xscale="log",
        xlim=(min(1, *bars.values()), 1.6 * max(bars.values())),
        xlabel="times faster than PyTorch, on two CPU cores (log scale)",
    )
    ticks = [tick for tick in (1, 2, 4, 8, 16, 32, 64) if tick < 1.6 * max(bars.values())]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    tables = load(arguments.results)
    for name, title in TITLES.items():
        if name in tables:
            print_table(title, tables[name])
    if "ours" in tables["value"]["distilgpt2"]:
        print_errors(tables["value"]["distilgpt2"])
    if arguments.chart:
        draw(tables, arguments.chart)


if __name__ == "__main__":
    main()
