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
from poolkit.backends.cpu.window.rank.large.columns import Counters
from poolkit.backends.cpu.window.rank.large.tiling import RankTiling
from poolkit.formulas.emitter import U32
from poolkit.formulas.ranks import Quantile
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import CACHE_LINE, ceil_div, power_of_two_at_least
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


class Candidate(NamedTuple):
    name: str
    tiling: RankTiling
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
        return self.tasks * self.task_cycles * math.pow(max(ENOUGH_TASKS / self.tasks, 1), 0.15)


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


def methods(problem: Pool, strides: Mapping[str, Strides], target: Target) -> list[Candidate]:
    if not issubclass(problem.reduction, Quantile):
        raise Declined("these kernels find quantiles")
    tiling = RankTiling.of(Nest.of(problem, strides))
    if tiling.cells > ordinals.MOST_CELLS // 2:
        raise Declined(f"a window of {tiling.cells} taps is too large for a tile")
    return [*_series(tiling, target), *_histograms(tiling, target), *_bitsets(tiling, target)]


def kernel_for(method: Candidate, target: Target) -> Kernel:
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


def _is_plain_box(tiling: RankTiling) -> bool:
    return tiling.chords is None and not tiling.signature.pooling.reports_winner


def _series(whole: RankTiling, target: Target) -> Iterator[Candidate]:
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
        yield Candidate("sorted windows", tiling, series.emit, tiling.signature, buffers, cycles, {}, lanes)


def _histograms(whole: RankTiling, target: Target) -> Iterator[Candidate]:
    if len(whole.cuts) == 1 or whole.nest.pool.source.size > 1 or not _is_plain_box(whole):
        return
    *outer, width = (cut.axis.window for cut in whole.cuts)
    counters = Counters.of(histograms.BINS, math.prod(outer), whole.taps)
    is_narrow = counters.window.size == 1 and width <= histograms.NARROW < 2 * width
    signature = histograms.HistogramSignature(whole.signature, counters, is_narrow)
    for scale in (1, 2, 4):
        lengths = [scale * max(n, 32 if len(outer) == 1 else 8) + n - 1 for n in outer]
        tiling = whole.with_lengths([*lengths, max(128, scale * width) + width - 1])
        if tiling.cells > ordinals.MOST_CELLS:
            return
        # An odd number, or every coarse bin would fall on the same places in the cache.
        columns = (tiling.cuts[-1].length + histograms.NARROW // 2) | 1
        counts = columns * counters.bins**2
        buffers = {"fine": counts * counters.column.size, "fine sums": counts * counters.window.size}
        buffers |= counters.buffers(columns)
        cycles = (2 if is_narrow else 8) * tiling.cells + 8 * _column_updates(tiling) + 14 * tiling.outputs
        yield Candidate(
            "histograms", tiling, histograms.emit, signature, buffers, cycles, {"fine columns": columns}
        )


def _column_updates(tiling: RankTiling) -> int:
    *planes, down, across = tiling.cuts
    return math.prod(cut.outputs * cut.axis.window for cut in planes) * down.length * across.length


def _bitsets(whole: RankTiling, target: Target) -> Iterator[Candidate]:
    cells = least = max(power_of_two_at_least(whole.cells), ordinals.fewest_cells(target))
    while cells <= min(128 * least, ordinals.MOST_CELLS):
        tiling = whole.within(cells)
        if tiling.cells <= cells and (2 * tiling.cells > cells or cells == least):
            yield _bitset(tiling, cells, target, by_columns=False)
            is_box = tiling.chords is None and len(tiling.cuts) > 1
            if is_box and tiling.cuts[-1].outputs * cells // 8 <= MOST_SET_BYTES:
                yield _bitset(tiling, cells, target, by_columns=True)
        cells *= 2


def _bitset(tiling: RankTiling, cells: int, target: Target, *, by_columns: bool) -> Candidate:
    """For tiles that are padded to this power of two."""
    pool, row, taps, bins = tiling.nest.pool, tiling.cuts[-1], tiling.taps, 32 if cells <= 8192 else 64
    counters = Counters.of(bins, tiling.chord_count if by_columns else taps, taps)
    word, words = ordinals.word_type(pool.source, cells), max(cells // (64 * bins), 1)
    unrolled = words if words <= bitsets.MOST_UNROLLED_WORDS else None
    signature = bitsets.BitsetSignature(tiling.signature, word, counters, unrolled, by_columns)
    buffers = ordinals.buffers(pool.source, cells) | counters.buffers(row.length * by_columns)
    buffers["moving set"] = 8 * words * bins
    buffers["column sets"] = row.outputs * (8 * words * bins + CACHE_LINE) * by_columns

    spill = max(math.log2(cells * word.size / (8 << 10)), 0)  # the first cache holds only the smallest tiles
    stages = math.log2(cells) ** 2 / target.vector_bytes
    cycles = cells * (3 + 2 * spill + stages * (0.9 if word == U32 else 2.9))
    sides = 1 + (pool.reduction.interpolates and (pool.is_masked or (taps - 1) * pool.q % 1 > 0))
    column_registers, registers = (
        bins * ty.size / target.vector_bytes for ty in (counters.column, counters.window)
    )
    cycles += tiling.outputs * (5 + sides * (13 + registers + 1.8 * words))
    if by_columns:
        cycles += 4 * tiling.cells + buffers["column sets"] / 16
        cycles += tiling.outputs * words * min(words, 32) / 4  # large sets miss the second cache
        cycles += _column_updates(tiling) * (4 + 1.5 * column_registers)
    else:
        moves = tiling.outputs * (taps / row.outputs + 2 * tiling.chord_count * row.step)
        cycles += moves * (3 + registers / 2)
    name = f"ranks by {'columns' if by_columns else 'chords'}"
    return Candidate(name, tiling, bitsets.emit, signature, buffers, cycles, {"bin words": words})
