"""poolkit's speed goals, each beside what a run measured."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from poolkit.bench.results import Line, Results, ratio

BEHIND = 1.05  # a row loses when it takes this many times its best peer's time
_BEYOND_DEVICE_CACHE = 64 << 20

Metric = Callable[[Line], float | None]


@dataclass(frozen=True)
class Finding:
    """A figure over `rows` rows, with the bound that it should keep, if there is one."""

    label: str
    value: float
    rows: int
    least: float | None = None
    most: float | None = None
    unit: str = "x"

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most


def over_floor(line: Line) -> float | None:
    return ratio(line.ours, line.floor)


def _lead_over(peer: str) -> Metric:
    return lambda line: ratio(line.seconds(peer), line.ours)


def _find(
    label: str,
    lines: Sequence[Line],
    metric: Metric,
    *,
    least: float | None = None,
    most: float | None = None,
    by: Callable[[list[float]], float] = statistics.geometric_mean,
    unit: str = "x",
) -> Iterator[Finding]:
    values = [value for value in map(metric, lines) if value is not None]
    if values:
        yield Finding(label, by(values), len(values), least, most, unit)


def _mode(lines: Sequence[Line], mode: str) -> list[Line]:
    return [line for line in lines if line.mode == mode]


def _over_sibling(lines: Sequence[Line], sibling: Callable[[Line], Line]) -> Metric:
    """A line's time over that of the line with `sibling`'s label."""
    times = {line.label: line.ours for line in lines}
    return lambda line: ratio(line.ours, times.get(sibling(line).label))


def _on_cpu(results: Results) -> Iterator[Finding]:
    network, latency = results.section("network"), results.section("latency")
    inference, training = _mode(network, "infer"), _mode(network, "train")
    for label, lines, lead, floor in (
        ("network, inference", inference, 1.4, 1.4),
        ("network, forward plus backward", training, 4, 1.6),
        ("narrow and science", results.section("narrow", "science"), 3, 2),
        ("table", results.section("table"), 2.5, None),
        ("edge list and SGD step", results.section("table_steps"), None, None),
        ("latency", [line for line in latency if line.row == "tiny"], 2, None),
        ("missing data", results.section("missing"), None, None),
    ):
        yield from _find(f"{label}: lead over the best peer", lines, results.lead, least=lead)
        yield from _find(f"{label}: time over the floor", lines, over_floor, most=floor)
    yield from _find("small calls: lead over PyTorch", latency, _lead_over("torch"), least=1.5)
    yield from _find("small calls: lead over PyTorch, worst", latency, _lead_over("torch"), least=0.9, by=min)
    small = [line for line in network if line.row != "yolo_spp"]
    label = "small windows, inference: lead over PyTorch in the same layout"
    yield from _find(label, _mode(small, "infer"), _lead_over("torch"), least=3)
    yield from _find(
        "small windows, inference: time over the floor", _mode(small, "infer"), over_floor, most=2
    )
    label = "small windows, forward plus backward: lead over the best peer"
    yield from _find(label, _mode(small, "train"), results.lead, least=2.5)


def _on_device(results: Results) -> Iterator[Finding]:
    network = results.section("network")
    large = [
        line
        for line in network
        if any((t.moved_bytes or 0) > _BEYOND_DEVICE_CACHE for t in line.timings.values())
    ]
    label = "network rows over 64 MiB: share of a copy's bandwidth"
    yield from _find(label, large, lambda line: ratio(line.floor, line.ours), least=0.8)
    for mode, name, lead in (("infer", "inference", 1.5), ("train", "forward plus backward", 2)):
        yield from _find(
            f"network, {name}: lead over PyTorch", _mode(network, mode), _lead_over("torch-cuda"), least=lead
        )
    label = "scatters: lead over deterministic PyTorch"
    yield from _find(label, results.section("table"), _lead_over("torch-cuda-deterministic"), least=2)
    for section in results.sections:
        yield from _find(f"{section}: lead over the best peer", results.section(section), results.lead)
        yield from _find(f"{section}: time over a copy", results.section(section), over_floor)


def _without_cliffs(results: Results) -> Iterator[Finding]:
    post = results.section("post")
    added = _over_sibling(post, lambda line: replace(line, mode="infer"))
    yield from _find("three post-ops: time over the plain call", _mode(post, "post"), added, most=1.15)

    sizes = results.section("window_size")
    growth = _over_sibling(sizes, lambda line: replace(line, row=line.row.replace("101x101", "5x5")))
    largest = [line for line in sizes if line.row.endswith("101x101")]
    yield from _find("101x101 over 5x5, worst", largest, growth, most=3, by=max)

    sweep = results.section("sweep")
    for name, lead, distance in (("median", statistics.median, statistics.median), ("worst", min, max)):
        yield from _find(f"sweep: lead over PyTorch, {name}", sweep, _lead_over("torch"), by=lead)
        yield from _find(f"sweep: time over the floor, {name}", sweep, over_floor, by=distance)

    both = results.section("tenfold")
    tenfold = [line for line in both if line.row.endswith("_x10")]
    growth = _over_sibling(both, lambda line: replace(line, row=line.row.removesuffix("_x10")))
    yield from _find(
        "ten times the size: time per element over the usual", tenfold, lambda line: ratio(growth(line), 10)
    )

    for section in ("targets", "recycling"):
        lines = results.section(section)
        for peer in dict.fromkeys(
            peer for line in lines for peer in line.timings if peer.startswith("poolkit-")
        ):
            yield from _find(f"{peer}: time over the default", lines, _lead_over(peer))


def _through_frameworks(results: Results) -> Iterator[Finding]:
    def added_microseconds(line: Line) -> float | None:
        bare = line.seconds("poolkit")
        return (line.ours - bare) * 1e6 if line.ours and bare else None

    torch = results.section("torch")
    label = "through PyTorch, forward plus backward: lead over PyTorch"
    yield from _find(label, _mode(torch, "train"), _lead_over("torch"), least=3)
    label = "through PyTorch: time added to a tiny call"
    yield from _find(label, _mode(torch, "infer"), added_microseconds, most=10, by=max, unit=" us")
    label = "through JAX, forward plus backward: lead over reduce_window"
    yield from _find(label, results.section("jax"), _lead_over("jax"), least=5)
    yield from _find(
        "on Dask: lead over coarsen, worst", results.section("dask"), _lead_over("dask"), least=1, by=min
    )
    yield from _find("whole models: lead after convert", results.section("models"), _lead_over("torch"))
    compiled = results.section("compiled")
    yield from _find(
        "compiled models: lead after convert, worst", compiled, _lead_over("torch"), least=0.95, by=min
    )


def _at_startup(results: Results) -> Iterator[Finding]:
    lines = results.section("startup")
    yield from _find("first result: lead over `import numba`", lines, _lead_over("numba"), least=1)
    yield from _find(
        "images of 200 sizes, compiles included: lead over PyTorch", lines, _lead_over("torch"), least=1
    )
    compiles = [line for line in lines if line.row.startswith("compile_")]
    for name, by, most in (("median", statistics.median, 100), ("worst", max, 500)):
        yield from _find(
            f"cold compile, {name}",
            compiles,
            lambda line: ratio(line.ours, 1e-3),
            most=most,
            by=by,
            unit=" ms",
        )


def findings(results: Results) -> list[Finding]:
    """Geometric means, unless a label says otherwise, for every goal that the run has rows for."""
    if results.machine["backend"] != "cpu":
        return list(_on_device(results))
    return [
        found
        for part in (_on_cpu, _without_cliffs, _through_frameworks, _at_startup)
        for found in part(results)
    ]


def losing(results: Results) -> list[Line]:
    """The rows behind their best peer, worst first."""
    behind = [(lead, line) for line in results.lines if (lead := results.lead(line)) and lead < 1 / BEHIND]
    return [line for _, line in sorted(behind, key=lambda pair: pair[0])]
