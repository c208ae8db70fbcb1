"""What a run comes to: each section's means, the figures that compare rows, and the rows that lose."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from poolkit.bench.results import Line, Results, ratio

BEHIND = 1.05  # a row loses when it takes this many times its best peer's time

Metric = Callable[[Line], float | None]


class SectionMean(NamedTuple):
    """Over the rows of one section in one mode. None where it has no peer, or no floor."""

    label: str
    rows: int
    lead: float | None
    worst_lead: float | None
    over_floor: float | None


def over_floor(line: Line) -> float | None:
    return ratio(line.ours, line.floor)


def _over(
    lines: Sequence[Line], metric: Metric, by: Callable[[list[float]], float] = statistics.geometric_mean
) -> float | None:
    values = [value for value in map(metric, lines) if value is not None]
    return by(values) if values else None


def means(results: Results) -> Iterator[SectionMean]:
    groups: dict[str, list[Line]] = {}
    for line in results.lines:
        groups.setdefault(line.section + ", with gradients" * (line.mode == "train"), []).append(line)
    for label, lines in groups.items():
        leads = _over(lines, results.lead), _over(lines, results.lead, min)
        if any(found := (*leads, _over(lines, over_floor))):
            yield SectionMean(label, len(lines), *found)


def _growth(lines: Sequence[Line], large: str, small: str) -> Metric:
    """For a line whose row has `large` in its name, its time over that of the row with `small` there."""
    times = {line.label: line.ours for line in lines}

    def growth(line: Line) -> float | None:
        return ratio(line.ours, times.get(line.label.replace(large, small))) if large in line.label else None

    return growth


def figures(results: Results) -> list[tuple[str, float, str]]:
    """Those that the run has rows for, each with its label and its unit."""
    found: list[tuple[str, float | None, str]] = []
    for section, label, large, small, by in (
        ("post", "three post-ops over the plain call", " post", "", statistics.geometric_mean),
        ("window_size", "101x101 over 5x5, worst", "101x101", "5x5", max),
        ("median_size", "a median of 101x101 over 15x15, worst", "101x101", "15x15", max),
        ("everyday", "a maximum with 1% NaN over one without", "nan_max", "max", statistics.geometric_mean),
        ("tenfold", "ten times the data over the usual size", "_x10", "", statistics.geometric_mean),
    ):
        lines = results.section(section)
        found.append((label, _over(lines, _growth(lines, large, small), by), "x"))
    for section in results.sections:
        lines = results.section(section)
        for peer in list(lines[0].timings)[1:]:
            if peer.startswith(("poolkit", "pyg", "torch-cuda")):
                lead = _over(lines, lambda line: ratio(line.seconds(peer), line.ours))  # noqa: B023
                found.append((f"{section}: time of {peer} over that of the first column", lead, "x"))
    compiles = [line for line in results.section("startup") if line.row.startswith("compile_")]
    for label, pick in (("cold compile, median", statistics.median), ("cold compile, worst", max)):
        found.append((label, _over(compiles, lambda line: ratio(line.ours, 1e-3), pick), " ms"))
    return [(label, value, unit) for label, value, unit in found if value is not None]


def losing(results: Results) -> list[Line]:
    """The rows behind their best peer, worst first."""
    behind = [(lead, line) for line in results.lines if (lead := results.lead(line)) and lead < 1 / BEHIND]
    return [line for _, line in sorted(behind, key=lambda pair: pair[0])]
