"""Prints the benchmark's results as Markdown tables, and writes them as CSV and as a chart."""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

Row = dict[str, float]
Table = dict[str, Row]
OVER_GLOO = ("PyTorch", "DDP", "FSDP2")
PEERS = (*OVER_GLOO, "libtorch", "OpenBLAS", "hand-written MPI", "CPUAdam", "safetensors")
# What the program calls a limit is a bare loop, except in these tables, where it bounds nothing.
BASELINES = {"redistribute": "bare collective", "save": "plain write", "muon": "bare BLAS"}
HEADLINES = {
    "Large inputs": [
        ("Data-parallel step, GPT-2 f32, MPI", "parallel", "gpt2 f32 over mpi"),
        ("Data-parallel step, GPT-2 f32, Gloo", "parallel", "gpt2 f32 over gloo"),
        ("Data-parallel step, GPT-2 bf16, Gloo", "parallel", "gpt2 bf16 over gloo"),
        ("Norm, GPT-2 f32", "norm", "gpt2 f32 (list) norm"),
        ("Norm, GPT-2 bf16", "norm", "gpt2 bf16 (list) norm"),
        ("Clip that scales, GPT-2 f32", "norm", "gpt2 f32 (list) scaling clip"),
        ("Clip that scales, GPT-2 bf16", "norm", "gpt2 bf16 (list) scaling clip"),
        ("Clip that need not scale, GPT-2 f32", "norm", "gpt2 f32 (list) idle clip"),
        ("Clip and AdamW, GPT-2 f32", "step", "gpt2 f32"),
        ("Clip and AdamW, GPT-2 bf16", "step", "gpt2 bf16"),
        ("Muon, GPT-2's matrices", "muon", "gpt2 on 1 rank"),
        ("Save GPT-2 and its AdamW state", "save", "gpt2 on 1 rank beside safetensors"),
        ("Load GPT-2 and its AdamW state", "load", "gpt2 on 1 rank beside safetensors"),
        ("All-reduce, 4096 x 4096, Gloo", "redistribute", "all-reduce 4096 over gloo"),
        ("Sharded cross-entropy, 4096 x 4096, Gloo", "math", "cross-entropy 4096 over gloo"),
        ("RMSNorm, 6000 x 2560", "layers", "rms_norm 6000 x 2560 over solo"),
    ],
    "Small inputs": [
        ("Data-parallel step, 2,000 tensors, MPI", "parallel", "small f32 over mpi"),
        ("Data-parallel step, 2,000 tensors, Gloo", "parallel", "small f32 over gloo"),
        ("Norm of a `GradSet`, 2,000 tensors", "norm", "small f32 (GradSet) norm"),
        ("Clip of a `GradSet` that scales, 2,000 tensors", "norm", "small f32 (GradSet) scaling clip"),
        ("Clip and AdamW, 2,000 tensors", "step", "small f32"),
        ("Save 2,000 tensors and their AdamW state", "save", "small on 1 rank beside safetensors"),
        ("All-reduce, 64 x 64, Gloo", "redistribute", "all-reduce 64 over gloo"),
        ("Sharded embedding, 64 x 64, Gloo", "math", "embedding 64 over gloo"),
        ("RMSNorm, 48 x 224", "layers", "rms_norm 48 x 224 over solo"),
    ],
}


def contender(table: str, row: str, who: str) -> str:
    """Names a timing. PyTorch has only Gloo, so it is no like-for-like peer where we use another back end."""
    we_use_another = "over mpi" in row or "over threads" in row or (table in ("save", "load") and "2 ranks" in row)
    if who in OVER_GLOO and we_use_another:
        return f"{who} over Gloo"
    return who.replace("limit", BASELINES.get(table, "bare loop"))


def load(paths: list[Path]) -> dict[str, Table]:
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        for group in json.loads(path.read_text())["benchmarks"]:
            for name, value in group.items():
                if name.count("/") == 2:
                    table, row, who = name.split("/")
                    tables[table][row][contender(table, row, who)] = value
    return tables


def is_time(table: str, who: str) -> bool:
    return table != "value" and "bytes" not in who and "calls" not in who


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def fastest_peer(row: Row) -> str | None:
    return min((who for who in PEERS if who in row and "ours" in row), key=row.__getitem__, default=None)


def ratios(row: Row) -> Row:
    found = {}
    if (peer := fastest_peer(row)) and "exact" not in row:  # a row with an exact value holds norms, not times
        found["times faster"] = row[peer] / row["ours"]
    for baseline in ("bare loop", *BASELINES.values(), "one copy", "ordinary pass"):
        if baseline in row:
            found[f"time over {baseline}"] = row.get("ours, into", row["ours"]) / row[baseline]
    for early, work in (("ready", "backward alone"), ("prefetch", "work alone")):
        if f"with {early}" in row:
            late = row[f"without {early}"]
            found["% hidden"] = 100 * (late - row[f"with {early}"]) / (late - row[work])
    return found


def print_table(title: str, columns: list[str], rows: dict[str, list[str]]) -> None:
    print(f"### {title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print()


def print_everything(tables: dict[str, Table]) -> None:
    for title, table in tables.items():
        cells = {
            name: {who: duration(value) if is_time(title, who) else f"{value:.10g}" for who, value in row.items()}
            | {what: f"{value:.2f}" for what, value in ratios(row).items()}
            for name, row in table.items()
        }
        derived = {what for row in table.values() for what in ratios(row)}
        columns = {column for row in cells.values() for column in row}
        ordered = sorted(columns, key=lambda c: (c in derived, not c.startswith("ours"), c))
        print_table(title, ordered, {name: [row.get(c, "") for c in ordered] for name, row in cells.items()})


def headlines(tables: dict[str, Table], title: str) -> dict[str, tuple[Row, str]]:
    """Each headline row that was timed, with its fastest peer."""
    rows = {label: tables[table].get(row, {}) for label, table, row in HEADLINES[title]}
    return {label: (row, peer) for label, row in rows.items() if (peer := fastest_peer(row))}


def print_headlines(tables: dict[str, Table]) -> None:
    for title in HEADLINES:
        cells = {
            label: [duration(row["ours"]), peer, duration(row[peer]), f"{row[peer] / row['ours']:.2f}"]
            for label, (row, peer) in headlines(tables, title).items()
        }
        print_table(title, ["Our time", "Fastest peer", "Its time", "Times faster"], cells)


def write_csv(tables: dict[str, Table], path: Path) -> None:
    with path.open("w", newline="") as file:
        out = csv.writer(file, lineterminator="\n")
        out.writerow(["table", "row", "figure", "value", "unit"])
        for title, table in sorted(tables.items()):
            for name, row in sorted(table.items()):
                for who, value in row.items():
                    timed = is_time(title, who)
                    out.writerow([title, name, who, f"{value:.4g}" if timed else f"{value:.10g}", "s" if timed else ""])
                out.writerows([title, name, what, f"{value:.3g}", ""] for what, value in ratios(row).items())


def draw(tables: dict[str, Table], path: Path) -> None:
    from matplotlib import pyplot  # only the chart needs it

    heights = [len(rows) for rows in HEADLINES.values()]
    figure, panels = pyplot.subplots(2, figsize=(8.5, 7), layout="constrained", sharex=True, height_ratios=heights)
    for axes, title in zip(panels, HEADLINES, strict=True):
        found = headlines(tables, title)
        speedups = [row[peer] / row["ours"] for row, peer in found.values()]
        colours = ["#2a6f97" if speedup >= 1 else "#b5654a" for speedup in speedups]
        bars = axes.barh([label.replace("`", "") for label in found], [s - 1 for s in speedups], left=1, color=colours)
        for bar, speedup, (_, peer) in zip(bars, speedups, found.values(), strict=True):
            axes.text(1.06 * max(speedup, 1), bar.get_center()[1], f"{speedup:.1f}x {peer}", va="center", fontsize=9)
        ticks = [0.5, 1, 2, 4, 8, 16, 32, 64]
        axes.set(xscale="log", xlim=(0.25, 300))
        axes.set_title(title, loc="left")
        axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("times faster than the fastest peer, on two CPU cores")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="write every figure here")
    parser.add_argument("--chart", type=Path, help="draw the headline rows here, and print only those")
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    tables = load(arguments.results)
    if arguments.csv:
        write_csv(tables, arguments.csv)
    if arguments.chart:
        print_headlines(tables)
        draw(tables, arguments.chart)
    else:
        print_everything(tables)


if __name__ == "__main__":
    main()
