"""Chooses among the kernels for large rank windows, and their tiles, by estimates of their time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.rank.large import bitsets, histograms, ordinals, series
from poolkit.backends.cpu.window.rank.large.columns import Histograms, counter_type
from poolkit.backends.cpu.window.rank.large.tiling import Tiling
from poolkit.formulas.emitter import U32
from poolkit.formulas.ranks import Quantile
from poolkit.spec.problem import Strides
from poolkit.spec.sizes import ceil_div, power_of_two_at_least, round_up
from poolkit.spec.window import Pool

ENOUGH_TASKS = 128
MOST_SET_BYTES = 16 << 20  # for the columns of a tile
BYTES_PER_CYCLE = 4  # the runtime counts time in bytes moved


class Method(NamedTuple):
    name: str
    reason: str
    tiling: Tiling
    emit: Callable[[VectorEmitter, Any], None]
    signature: object
    buffers: Mapping[str, int]
    parameters: Mapping[str, int]
    task_cycles: float  # measured on Zen 3
    tiles_per_task: int = 1

    @property
    def tasks(self) -> int:
        return ceil_div(self.tiling.tiles, self.tiles_per_task)

    @property
    def rating(self) -> float:
        """Its time, with a little added if it would leave the threads of a large machine idle."""
        return self.tasks * self.task_cycles * max(ENOUGH_TASKS / self.tasks, 1) ** 0.15


def prepare(problem: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    return kernel_for(min(methods(problem, strides, target), key=lambda method: method.rating), target)


def methods(problem: Pool, strides: Mapping[str, Strides], target: Target) -> list[Method]:
    if not issubclass(problem.reduction, Quantile):
        raise Declined("these kernels find quantiles")
    tiling = Tiling.of(Nest.of(problem, strides))
    if tiling.cells > ordinals.MOST_CELLS // 2:
        raise Declined(f"a window of {tiling.cells} taps is too large for a tile")
    return [*_series(tiling, target), *_histograms(tiling, target), *_bitsets(tiling, target)]


def kernel_for(method: Method, target: Target) -> Kernel:
    tiling = method.tiling
    parameters, scratch = tiling.parameters(method.buffers)
    # Tasks of several tiles find out for themselves that a batch is smaller than planned.
    tasks = parameters["tiles"] if method.tiles_per_task == 1 else method.tasks
    cost = method.tasks * method.task_cycles * BYTES_PER_CYCLE
    launch = KernelLaunch(
        method.emit,
        method.signature,
        {**parameters, **method.parameters},
        target,
        tasks,
        cost,
        scratch,
        title=method.name,
    )
    schedule = {
        "tile": tuple(cut.length for cut in tiling.cuts),
        "tasks": method.tasks,
        "scratch bytes": scratch,
    }
    return kernel_of(tiling.nest.problem, method.name, method.reason, [launch], schedule)


def _is_plain_box(tiling: Tiling) -> bool:
    return tiling.chords is None and not tiling.signature.pooling.reports_winner


def _found(tiling: Tiling, size: int) -> dict[str, int]:
    return dict.fromkeys(("low values", "high values"), tiling.cuts[-1].outputs * size)


def _series(whole: Tiling, target: Target) -> Iterator[Method]:
    if len(whole.cuts) > 1 or whole.cuts[0].step > 1 or not _is_plain_box(whole):
        return
    window, size, vector = whole.taps, whole.nest.pool.source.size, target.vector_bytes
    lanes = vector // size
    for outputs in {window, 4 * window, max(512, 16 * window)}:
        tiling = whole.with_lengths([window - 1 + outputs])
        pitch = round_up(tiling.cells, 16) + 16
        buffers = _found(tiling, vector) | dict.fromkeys(
            ("counts0", "counts1", "low", "high"), 4 * lanes * pitch
        )
        buffers |= {
            "keys": (window + pitch) * vector,
            "ordered": (window + series.UNROLL + 1) * vector,
            "irregular": pitch,
        }
        buffers |= dict.fromkeys(("low values", "high values"), pitch * vector)
        cycles = tiling.cells * (window * (1.2 + 0.4 * (size == 8)) + 4 + 5 * lanes) + 300 * lanes
        reason = f"{lanes} stretches at a time each keep their window sorted"
        yield Method(
            "sorted windows",
            reason,
            tiling,
            series.emit,
            tiling.signature,
            buffers,
            {"pitch": pitch},
            cycles,
            lanes,
        )


def _histograms(whole: Tiling, target: Target) -> Iterator[Method]:
    if len(whole.cuts) == 1 or whole.nest.pool.source.size > 1 or not _is_plain_box(whole):
        return
    counter, bins = counter_type(whole.taps), histograms.BINS
    *outer, width = (cut.axis.window for cut in whole.cuts)
    for scale in (1, 2, 4):
        lengths = [scale * max(n, 32 if len(outer) == 1 else 8) + n - 1 for n in outer]
        tiling = whole.with_lengths([*lengths, max(128, scale * width) + width - 1])
        columns = tiling.cuts[-1].length | 1  # or every coarse bin would fall on the same places in the cache
        buffers = Histograms.buffers(counter, bins, columns) | _found(tiling, 1)
        buffers["fine"] = (bins * columns + 16) * bins * counter.size
        registers = width * bins * counter.size / target.vector_bytes
        cycles = 2 * tiling.cells + 5 * _column_updates(tiling) + tiling.outputs * (7 + 0.55 * registers)
        signature = histograms.HistogramSignature(tiling.signature, counter)
        reason = "bytes are counted in a histogram for each column"
        yield Method(
            "histograms",
            reason,
            tiling,
            histograms.emit,
            signature,
            buffers,
            {"fine columns": columns},
            cycles,
        )


def _column_updates(tiling: Tiling) -> int:
    *planes, down, across = tiling.cuts
    return math.prod(cut.outputs * cut.axis.window for cut in planes) * down.length * across.length


def _bitsets(whole: Tiling, target: Target) -> Iterator[Method]:
    source, counter = whole.nest.pool.source, counter_type(whole.taps)
    least = max(power_of_two_at_least(whole.cells), ordinals.fewest_cells(target))
    for cells in (least << doublings for doublings in range(8) if least << doublings <= ordinals.MOST_CELLS):
        tiling, word = whole.within(cells), ordinals.word_type(source, cells)
        if tiling.cells > cells or (tiling.cells <= cells // 2 and cells > least):
            continue
        row = tiling.cuts[-1]
        bins = 32 if cells <= 4096 * counter.size else 64
        words = max(cells // (64 * bins), 1)
        set_bytes, registers = 8 * words * bins, bins * counter.size / target.vector_bytes
        buffers = ordinals.buffers(source, cells) | _found(tiling, source.size)
        buffers |= {
            "moving set": set_bytes,
            "lefts": 8 * words,
            "low cells": 4 * row.outputs,
            "high cells": 4 * row.outputs,
        }
        stages = math.log2(cells) ** 2 / target.vector_bytes
        cycles = cells * (3 + stages * (0.9 if word == U32 else 2.5)) + tiling.outputs * (
            10 + registers + 1.6 * words
        )
        options = {
            False: tiling.outputs
            * (tiling.taps / row.outputs + 2 * tiling.chord_count * row.step)
            * (2 + registers / 2)
        }
        sets = row.outputs * (set_bytes + 64)
        if tiling.chords is None and len(tiling.cuts) > 1 and sets <= MOST_SET_BYTES:
            options[True] = (
                4 * tiling.cells
                + sets / 16
                + _column_updates(tiling) * (4 + 1.5 * registers)
                + tiling.outputs * registers
            )
        for by_columns, moving in options.items():
            unrolled = words if words <= bitsets.MOST_UNROLLED_WORDS else None
            signature = bitsets.BitsetSignature(tiling.signature, word, counter, bins, unrolled, by_columns)
            own = Histograms.buffers(counter, bins, row.length * by_columns) | {
                "column sets": sets * by_columns
            }
            name = f"ranks by {'columns' if by_columns else 'chords'}"
            reason = "each tile is sorted once, and a window is a set of its ranks"
            yield Method(
                name,
                reason,
                tiling,
                bitsets.emit,
                signature,
                buffers | own,
                {"bin words": words},
                cycles + moving,
            )
