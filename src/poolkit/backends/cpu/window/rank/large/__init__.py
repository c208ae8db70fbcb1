"""Chooses among the kernels for large rank windows, and their tiles, by estimates of their time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window import footprint
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.rank.large import bitsets, histograms, ordinals, series
from poolkit.backends.cpu.window.rank.large.columns import Histograms, counter_type
from poolkit.backends.cpu.window.rank.large.tiling import Tiling
from poolkit.formulas.emitter import U32
from poolkit.formulas.ranks import Quantile
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import ceil_div, power_of_two_at_least
from poolkit.spec.window import Pool

# Measured crossovers with the sorting networks, by element size. Those fill more lanes with smaller elements.
LEAST_SERIES_TAPS = {1: 66, 2: 66, 4: 24, 8: 12}
LEAST_BOX_TAPS = {1: 101, 2: 101, 4: 100, 8: 49}
LEAST_TRACKED_TAPS = 32  # with winners
LEAST_OVERLAP = 3  # windows over an element

ENOUGH_TASKS = 128
MOST_SET_BYTES = 16 << 20  # for the columns of a tile
BYTES_PER_CYCLE = 4  # the runtime counts time in bytes moved

REASONS = {
    "sorted windows": "each lane keeps the window of a stretch of a series sorted",
    "histograms": "bytes are counted in a histogram for each column",
    "ranks by columns": "each tile is sorted once, and a box holds what its rows and columns share",
    "ranks by chords": "each tile is sorted once, and ranks enter and leave at the ends of a window's chords",
}


class Method(NamedTuple):
    name: str
    tiling: Tiling
    emit: Callable[[VectorEmitter, Any], None]
    signature: object
    buffers: Mapping[str, int]
    task_cycles: float  # measured on Zen 3
    parameters: Mapping[str, int] = {}
    tiles_per_task: int = 1

    @property
    def tasks(self) -> int:
        return ceil_div(self.tiling.tiles, self.tiles_per_task)

    @property
    def rating(self) -> float:
        """Its time, with a little added if it would leave the threads of a large machine idle."""
        return self.tasks * self.task_cycles * max(ENOUGH_TASKS / self.tasks, 1) ** 0.15


def prepare_long(problem: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    """`prepare`, for the windows that a sorting network could take too, if these kernels are faster."""
    geometry = problem.geometry
    axes = [axis for axis in geometry.windows if axis.window > 1]
    least = (LEAST_SERIES_TAPS if len(axes) == 1 else LEAST_BOX_TAPS)[problem.source.size]
    if geometry.taps < (LEAST_TRACKED_TAPS if problem.indices or problem.argmax else least):
        raise Declined(f"a sorting network is faster for {geometry.taps} taps")
    if geometry.footprint or any(axis.stride > 1 for axis in axes):
        raise Declined("a sorting network is faster for footprints and strides, if there is one")
    return prepare(problem, strides, target)


def prepare(problem: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    overlap = math.prod(min(axis.window / axis.stride, axis.outputs) for axis in problem.geometry.windows)
    if overlap < LEAST_OVERLAP:
        raise Declined(f"{overlap:.3g} windows over each element share too little work")
    return kernel_for(min(methods(problem, strides, target), key=lambda method: method.rating), target)


def methods(problem: Pool, strides: Mapping[str, Strides], target: Target) -> list[Method]:
    if not issubclass(problem.reduction, Quantile):
        raise Declined("these kernels find quantiles")
    tiling = Tiling.of(Nest.of(problem, strides))
    if tiling.cells > ordinals.MOST_CELLS // 2:
        raise Declined(f"a window of {tiling.cells} taps is too large for a tile")
    return [*_series(tiling, target), *_histograms(tiling, target), *_bitsets(tiling, target)]


def kernel_for(method: Method, target: Target) -> Kernel:
    name, tiling = method.name, method.tiling
    words, scratch = tiling.parameters(method.buffers, method.tiles_per_task)
    words |= method.parameters
    # Tasks of several tiles find out for themselves that a batch is smaller than planned.
    tasks = words["tiles"] if method.tiles_per_task == 1 else method.tasks
    cost = method.tasks * method.task_cycles * BYTES_PER_CYCLE
    operands = [
        *range(len(tiling.nest.dtypes)),
        None if tiling.chords is None else footprint.words(tiling.chords),
    ]
    launch = KernelLaunch(method.emit, method.signature, words, target, tasks, cost, scratch, operands, name)
    schedule = {"tile": tuple(cut.length for cut in tiling.cuts), "tasks": method.tasks, "scratch": scratch}
    return kernel_of(tiling.nest.problem, name, REASONS[name], [launch], schedule)


def _is_plain_box(tiling: Tiling) -> bool:
    return tiling.chords is None and not tiling.signature.pooling.reports_winner


def _series(whole: Tiling, target: Target) -> Iterator[Method]:
    if len(whole.cuts) > 1 or whole.cuts[0].step > 1 or not _is_plain_box(whole):
        return
    window, size, vector = whole.taps, whole.nest.pool.source.size, target.vector_bytes
    lanes = vector // size
    for outputs in (window, 4 * window, max(512, 16 * window)):
        tiling = whole.with_lengths([window - 1 + outputs])
        steps = window + tiling.cells + 16
        buffers = {
            "keys": steps * vector,
            "ordered": (window + 2 * series.UNROLL) * vector,
            "irregular": steps,
        }
        cycles = tiling.cells * (window * (2.2 if size == 8 else 1.6) + 4 + 7 * lanes) + 300 * lanes
        yield Method("sorted windows", tiling, series.emit, tiling.signature, buffers, cycles, {}, lanes)


def _histograms(whole: Tiling, target: Target) -> Iterator[Method]:
    if len(whole.cuts) == 1 or whole.nest.pool.source.size > 1 or not _is_plain_box(whole):
        return
    counter, bins = counter_type(whole.taps), histograms.BINS
    *outer, width = (cut.axis.window for cut in whole.cuts)
    groups, column_bytes = ceil_div(width, histograms.GROUP), bins * counter.size
    unrolled = groups if groups <= histograms.MOST_UNROLLED_GROUPS else None
    signature = histograms.HistogramSignature(whole.signature, counter, unrolled)
    for scale in (1, 2, 4):
        lengths = [scale * max(n, 32 if len(outer) == 1 else 8) + n - 1 for n in outer]
        tiling = whole.with_lengths([*lengths, max(128, scale * width) + width - 1])
        columns = tiling.cuts[-1].length | 1  # or every coarse bin would fall on the same places in the cache
        buffers = Histograms.buffers(counter, bins, columns) | {"masks": histograms.GROUP * column_bytes}
        buffers["fine"] = (bins * columns + histograms.GROUP) * column_bytes
        adding = 0.6 * groups * histograms.GROUP * column_bytes / target.vector_bytes
        cycles = 2 * tiling.cells + 7 * _column_updates(tiling) + tiling.outputs * (9 + adding)
        yield Method(
            "histograms", tiling, histograms.emit, signature, buffers, cycles, {"fine columns": columns}
        )


def _column_updates(tiling: Tiling) -> int:
    *planes, down, across = tiling.cuts
    return math.prod(cut.outputs * cut.axis.window for cut in planes) * down.length * across.length


def _bitsets(whole: Tiling, target: Target) -> Iterator[Method]:
    cells = least = max(power_of_two_at_least(whole.cells), ordinals.fewest_cells(target))
    while cells <= min(128 * least, ordinals.MOST_CELLS):
        tiling = whole.within(cells)
        if tiling.cells <= cells and (2 * tiling.cells > cells or cells == least):
            yield from _bitsets_of(tiling, cells, target)
        cells *= 2


def _bitsets_of(tiling: Tiling, cells: int, target: Target) -> Iterator[Method]:
    """For tiles that are padded to this power of two."""
    pool = tiling.nest.pool
    source, counter, row = pool.source, counter_type(tiling.taps), tiling.cuts[-1]
    word, bins = ordinals.word_type(source, cells), 32 if cells <= 4096 * counter.size else 64
    words = max(cells // (64 * bins), 1)
    set_bytes, registers = 8 * words * bins, bins * counter.size / target.vector_bytes
    spill = max(math.log2(cells * word.size / (8 << 10)), 0)  # the first cache holds the smallest tiles whole
    sorting = cells * (
        3 + 2 * spill + math.log2(cells) ** 2 / target.vector_bytes * (0.9 if word == U32 else 2.9)
    )
    sides = 1 + (pool.reduction.interpolates and (pool.is_masked or (tiling.taps - 1) * pool.q % 1 > 0))
    searching = tiling.outputs * (sides * (13 + registers + 1.8 * words) + 5)

    def method(by_columns: bool, moving: float) -> Method:
        unrolled = words if words <= bitsets.MOST_UNROLLED_WORDS else None
        signature = bitsets.BitsetSignature(tiling.signature, word, counter, bins, unrolled, by_columns)
        buffers = ordinals.buffers(source, cells) | Histograms.buffers(counter, bins, row.length * by_columns)
        buffers |= {"moving set": set_bytes, "column sets": sets * by_columns}
        name, cycles = f"ranks by {'columns' if by_columns else 'chords'}", sorting + searching + moving
        return Method(name, tiling, bitsets.emit, signature, buffers, cycles, {"bin words": words})

    sets = row.outputs * (set_bytes + 64)
    moves = tiling.outputs * (tiling.taps / row.outputs + 2 * tiling.chord_count * row.step)
    yield method(False, moves * (3 + registers / 2))
    if tiling.chords is None and len(tiling.cuts) > 1 and sets <= MOST_SET_BYTES:
        yield method(True, 4 * tiling.cells + sets / 16 + _column_updates(tiling) * (4 + 1.5 * registers))
