"""A run's tables, as aligned text or as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from poolkit.bench import summary
from poolkit.bench.results import Line, Results, Timing

_SWEEP_SHOWN = 15


@dataclass(frozen=True)
class Grid:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the rest hold numbers

    def render(self, markdown: bool) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]

        def padded(cells: Sequence[str]) -> list[str]:
            return [
                cell.ljust(width) if n < self.text_columns else cell.rjust(width)
                for n, (cell, width) in enumerate(zip(cells, widths, strict=True))
            ]

        if not markdown:
            return "\n".join(
                [self.title, *("  ".join(padded(row)).rstrip() for row in (self.header, *self.rows))]
            )
        rule = ["---" if n < self.text_columns else "--:" for n in range(len(widths))]
        return "\n".join(
            [f"### {self.title}\n", *(f"| {' | '.join(row)} |" for row in (self.header, rule, *self.rows))]
        )


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "-"
    places = next((n for n in range(5) if abs(value) >= 99.95 / 10**n), 5)
    return f"{value:.{places}f}{unit}"


def _cell(timing: Timing | None, per_second: float) -> str:
    if timing is None or timing.seconds is None:
        return "-" if timing is None or timing.status == "skipped" else timing.status.upper()
    peak = f" ({timing.peak_bytes >> 20} MiB)" if timing.peak_bytes is not None else ""
    return figure(timing.seconds * per_second) + peak


def _section(results: Results, name: str) -> Grid:
    lines = results.section(name)
    unit, per_second = ("us", 1e6) if name in ("latency", "host") else ("ms", 1e3)
    title = f"{name}, {unit} a call" + " (and peak memory)" * (name in ("models", "graphs", "pyramid"))
    if name == "sweep" and len(lines) > _SWEEP_SHOWN:
        title += f": the {_SWEEP_SHOWN} of {len(lines)} rows furthest from the floor"
        lines = sorted(lines, key=lambda line: -(summary.over_floor(line) or 0))[:_SWEEP_SHOWN]
    cells = {peer: [_cell(line.timings.get(peer), per_second) for line in lines] for peer in lines[0].timings}
    ours = [next(iter(line.timings.values())) for line in lines]
    cells["launches"] = ["-" if each.launches is None else str(each.launches) for each in ours]
    cells["waits"] = ["-" if each.waits is None else str(each.waits) for each in ours]
    cells["lead"] = [figure(results.lead(line), "x") for line in lines]
    cells["over floor"] = [figure(summary.over_floor(line), "x") for line in lines]
    cells = {"row": [line.label for line in lines]} | {
        key: column for key, column in cells.items() if set(column) != {"-"}
    }
    return Grid(title, list(cells), list(zip(*cells.values(), strict=True)))


def _loss(results: Results, line: Line) -> list[str]:
    best = results.best_peer(line)
    assert best is not None and line.ours is not None
    peer, seconds = best
    times = figure(line.ours * 1e3), figure(seconds * 1e3)
    return [line.section, line.label, peer, *times, figure(line.ours / seconds, "x")]


def describe_machine(results: Results) -> str:
    machine = results.machine
    where = f"{machine['processor']}, {machine['threads']} threads, {machine['target']}"
    if machine["backend"] != "cpu":
        where = f"{machine['device']} through {machine['backend']}"
    return where + (f", at {machine['scale']:g} of the usual size" if machine["scale"] != 1 else "")


def _blocks(results: Results) -> Iterator[Grid | str]:
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield f"`{machine['command']}` on {describe_machine(results)}. {versions}".rstrip()
    for name in results.sections:
        yield _section(results, name)
    if means := list(summary.means(results)):
        header = ("section", "rows", "lead", "worst lead", "over floor")
        cells = [
            (label, str(rows), *(figure(each, "x") for each in ratios)) for label, rows, *ratios in means
        ]
        yield Grid("Geometric means", header, cells)
    if figures := summary.figures(results):
        shown = [(label, figure(value, unit)) for label, value, unit in figures]
        yield Grid("Between rows", ("figure", "measured"), shown)
    if losing := summary.losing(results):
        header_of_losses = ("section", "row", "best peer", "poolkit, ms", "peer, ms", "behind")
        rows = [_loss(results, line) for line in losing]
        yield Grid("Rows over 5% behind their best peer", header_of_losses, rows, 3)
    elif any(map(results.lead, results.lines)):
        yield "No row is over 5% behind its best peer."
    if faults := results.faults():
        title = "Not timed, because the result was wrong or the call failed"
        rows = [[line.label, peer, timing.status, timing.note] for line, peer, timing in faults]
        yield Grid(title, ("row", "peer", "fault", "detail"), rows, 4)
    impatient = {peer for line in results.lines for peer, t in line.timings.items() if "--patient" in t.note}
    if impatient:
        peers = ", ".join(sorted(impatient))
        yield f"Large windows that would take seconds a call were left out for {peers}; --patient runs them."
    if machine["absent"]:
        yield f"Not installed: {', '.join(machine['absent'])}."


def render(results: Results, markdown: bool = False) -> str:
    blocks = (block if isinstance(block, str) else block.render(markdown) for block in _blocks(results))
    return "\n\n".join(blocks) + "\n"
