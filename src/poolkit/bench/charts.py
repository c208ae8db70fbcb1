"""A run's charts, as SVG. Needs Matplotlib."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from poolkit.bench.report import describe_machine, figure
from poolkit.bench.results import Line, Results, ratio

_OURS, _BEHIND, _INK = "#1f77b4", "#d1603d", "#333333"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "poolkit", "font.size": 9}


def _leads(results: Results, axes: Any, title: str, lines: list[Line]) -> None:
    """A bar a row for poolkit's speed, and a tick for the floor's, where the best peer's speed is 1."""
    widest = 1.0
    for n, line in enumerate(lines):
        best, lead = results.best_peer(line), results.lead(line)
        assert best is not None and lead is not None
        axes.barh(n, lead - 1, 0.72, left=1, color=_OURS if lead >= 1 else _BEHIND)
        floor = ratio(best[1], line.floor)
        if floor:
            axes.plot([floor], [n], "|", color=_INK, markersize=8)
        place = axes.get_yaxis_transform()
        axes.text(1.01, n, f"{figure(lead, 'x')} {best[0]}", transform=place, va="center", fontsize=8)
        widest = max(widest, lead)
    axes.set_yticks(range(len(lines)), [f"{line.row} {line.layout}".strip() for line in lines], fontsize=8)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set(xscale="log", xlim=(0.25, widest * 2), ylim=(len(lines) - 0.4, -0.6), title=title)
    steps = (0.5, 1, 2, 4, 8, 16, 32) if widest < 32 else (1, 4, 16, 64, 256)
    ticks = [tick for tick in steps if tick <= widest * 2]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def _lead_chart(results: Results) -> Figure | None:
    network = results.section("network")
    groups = {
        "Network layers, inference": [line for line in network if line.mode == "infer"],
        "Network layers, forward plus backward": [line for line in network if line.mode == "train"],
        "Medians, modes, footprints and variances": results.section("rank", "shapes"),
        "Everyday calls": results.section("everyday"),
        "Narrow types, images, missing data, tiny calls": results.section(
            "narrow", "science", "missing", "latency"
        ),
        "Tables": results.section("table", "table_steps"),
    }
    groups = {title: shown for title, lines in groups.items() if (shown := list(filter(results.lead, lines)))}
    if not groups:
        return None
    counts = [len(lines) for lines in groups.values()]
    heights = [max(counts[n : n + 2]) + 4 for n in range(0, len(counts), 2)]
    columns = min(2, len(groups))
    chart = Figure((6 * columns, 0.6 + 0.17 * sum(heights)), layout="constrained")
    grid = chart.add_gridspec(len(heights), columns, height_ratios=heights)
    for n, (title, lines) in enumerate(groups.items()):
        _leads(results, chart.add_subplot(grid[n]), title, lines)
    chart.suptitle(
        f"poolkit's speed over each row's fastest peer (tick: the floor)\n{describe_machine(results)}"
    )
    return chart


def _size_chart(section: str, title: str, results: Results) -> Figure | None:
    """A panel for each first word of the rows' names, which `title` formats."""
    by_op: dict[str, list[tuple[int, Line]]] = {}
    for line in results.section(section):
        by_op.setdefault(line.row.partition("_")[0], []).append((int(line.row.rpartition("x")[2]), line))
    if not by_op:
        return None
    chart = Figure((4.8 * len(by_op), 3.6), layout="constrained")
    for axes, (op, points) in zip(
        chart.subplots(1, len(by_op), sharey=True, squeeze=False)[0], by_op.items(), strict=True
    ):
        curves = [(peer, "infer") for peer in points[0][1].timings] + [("poolkit", "train")]
        for peer, mode in curves:
            timed = [
                (side, seconds * 1e3)
                for side, line in points
                if (line.mode or "infer") == mode and (seconds := line.seconds(peer))
            ]
            if timed:
                color = {"poolkit": _OURS, "floor": _INK, "opencv": _BEHIND}.get(peer, "#5c9e55")
                label, style = (f"{peer} with its gradient", "o--") if mode == "train" else (peer, "o-")
                axes.loglog(*zip(*timed, strict=True), style, color=color, label=label, markersize=3)
        sides = sorted({side for side, _ in points})
        axes.set_xticks(sides, [str(side) for side in sides])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(title=title.format(op), xlabel="side of the window", ylabel="ms")
    chart.legend(
        *chart.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    chart.suptitle(f"Time against window size on a 1024 × 1024 image\n{describe_machine(results)}")
    return chart


def draw(results: Results, directory: Path, extension: str = "svg") -> Iterator[Path]:
    """Write each chart that the run has rows for."""
    with matplotlib.rc_context(_STYLE):
        charts = {
            "lead": _lead_chart(results),
            "window_size": _size_chart("window_size", "{}_pool, stride 1", results),
            "median_size": _size_chart("median_size", "median_pool of {}, stride 1", results),
        }
        for name, chart in charts.items():
            if chart:
                path = directory / f"{name}.{extension}"
                chart.savefig(path, metadata={"Date": None, "Creator": None} if extension == "svg" else None)
                yield path
