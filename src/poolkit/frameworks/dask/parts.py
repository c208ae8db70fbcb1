"""Cutting windows to fit an array's chunks: choose the outputs, then find the data that they read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from poolkit.frameworks.dask.graph import Array, Chunks, Graph, Node, Run, blocks, runs_of, spans
from poolkit.spec.axis import Axis
from poolkit.spec.geometry import Geometry
from poolkit.spec.sizes import ceil_div
from poolkit.spec.window import Pool

# Windows that span more than this, and several chunks, are reduced chunk by chunk and never assembled.
ASSEMBLED_BYTES = 4 << 20


@dataclass(frozen=True)
class Part:
    """Along one axis, data for some outputs: all that they read, or a stretch of one wide window."""

    outputs: range
    runs: tuple[Run, ...]
    axis: Axis | None = None  # over the runs laid end to end; None if the axis is not pooled
    first_tap: int = 0

    @property
    def size(self) -> int:
        return sum(run.length for run in self.runs)

    def positions(self) -> Array:
        return np.concatenate([start + step * np.arange(length) for start, length, step in self.runs])


class BlockTiling:
    """Each block of a pooling's outputs, with the tiles (a part for each axis) that it is reduced from."""

    def __init__(self, pool: Pool, chunks: Chunks) -> None:
        geometry = pool.geometry
        self.geometry = replace(geometry, keepdims=True)
        self._dropped = () if geometry.keepdims else geometry.axes
        windows = dict(zip(geometry.axes, geometry.windows, strict=True))
        stretches = [spans(each) for each in chunks]
        if pool.no_winner != "none" or pool.threshold is not None:
            # The classic kernels' stand-ins for a missing winner have no meaning within a part.
            stretches = [[range(sum(chunks[n]))] if n in windows else s for n, s in enumerate(stretches)]
        longest = [max(map(len, each)) for each in stretches]
        extents = {number: min(axis.extent, axis.size) for number, axis in windows.items()}
        assembled = math.prod(max(size, extents.get(n, 0)) for n, size in enumerate(longest))
        may_split = pool.reduction.is_monoid and assembled * pool.source.size > ASSEMBLED_BYTES
        may_split &= not (geometry.footprint or geometry.has_constant_edge)  # a stretch is a box of elements
        wide = {n for n, axis in windows.items() if may_split and _is_wide(axis, longest[n])}
        self.is_split = bool(wide)
        self._per_axis = [
            _axis_blocks(windows.get(number), each, number in wide) for number, each in enumerate(stretches)
        ]
        self.chunks: Chunks = tuple(tuple(len(b[0].outputs) for b in each) for each in self._per_axis)

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], list[tuple[Part, ...]]]]:
        return ((index, list(itertools.product(*block))) for index, block in blocks(self._per_axis))

    def aligned(self, name: str, array: Any) -> Any:
        """An operand with every axis of the source."""
        rank = len(self.geometry.shape)
        dropped = self._dropped if Pool.is_pooled(name) else ()
        key = [None if n in dropped else slice(None) for n in range(rank)]
        for number in [n for n in range(rank) if n not in dropped][: rank - len(dropped) - array.ndim]:
            key[number] = None
        return array[tuple(key)]

    def as_result(self, array: Any) -> Any:
        return array[tuple(0 if n in self._dropped else slice(None) for n in range(array.ndim))]

    def read(self, graph: Graph, name: str, array: Any, tile: Sequence[Part]) -> Node:
        """What a tile needs of an aligned operand, which goes on broadcasting where it did."""
        is_pooled = Pool.is_pooled(name)
        shape = self.geometry.pooled_shape if is_pooled else self.geometry.shape
        region = [runs_of(part.outputs) if is_pooled else part.runs for part in tile]
        fitted = zip(region, array.shape, shape, strict=True)
        return graph.read(array, [runs if size == full else (Run(0, 1),) for runs, size, full in fitted])


def local_pool(pool: Pool, tile: Sequence[Part], arrays: dict[str, Array], **changes: Any) -> Pool:
    """A pooling of one tile, whose operands are `arrays`."""
    windows, old = tuple(part.axis for part in tile if part.axis is not None), pool.geometry
    geometry = Geometry(tuple(part.size for part in tile), old.axes, windows, footprint=old.footprint)
    pool = replace(pool, where=pool.where if "where" in arrays else None, **changes)
    return pool.reshaped(geometry, lambda name, _: arrays[name].shape)


def tap_counts(pool: Pool, tile: Sequence[Part], divisor: object) -> Any:
    """For a tile's outputs, the divisor that geometry alone gives."""
    if not isinstance(divisor, str):
        return divisor
    counts = np.ones((1,) * len(tile), np.int64)
    for number, axis in zip(pool.geometry.axes, pool.geometry.windows, strict=True):
        if divisor == "padded":
            axis = replace(axis, edge="wrap")  # under which padding counts as data
        is_whole = divisor == "window" and not axis.adaptive
        taps = [axis.window if is_whole else len(axis.taps(output)) for output in tile[number].outputs]
        counts = counts * np.reshape(taps, [-1 if n == number else 1 for n in range(len(tile))])
    return counts


def _is_wide(axis: Axis, chunk: int) -> bool:
    if axis.adaptive:
        return chunk < axis.size and 4 * axis.window > chunk
    return min(axis.extent, axis.size) > chunk and (axis.outputs == 1 or axis.extent <= 2 * axis.stride)


def _axis_blocks(axis: Axis | None, chunks: Sequence[range], is_wide: bool) -> list[list[Part]]:
    if axis is None:
        return [[Part(span, runs_of(span))] for span in chunks]
    if is_wide:
        return [_stretches(axis, output, chunks) for output in range(axis.outputs)]
    # A cut in the data becomes one in the outputs, at a whole number of periods.
    period, outputs_each = axis.stride, 1
    if axis.adaptive:
        common = math.gcd(axis.size, axis.outputs)
        period, outputs_each = axis.size // common, axis.outputs // common
    shared = 0 if axis.adaptive else axis.extent - axis.stride
    cuts = [0]
    for span in chunks[1:]:
        output = ceil_div(span.start, period) * outputs_each
        # A block reads no more of its neighbours' data than of its own.
        if cuts[-1] < output < axis.outputs and (output - cuts[-1]) * axis.stride >= shared:
            cuts.append(output)
    if len(cuts) == 1:
        return [[Part(range(axis.outputs), (Run(0, axis.size),), axis)]]
    return [[_part(axis, range(*pair))] for pair in itertools.pairwise([*cuts, axis.outputs])]


def _part(axis: Axis, outputs: range) -> Part:
    if axis.adaptive:
        span = range(axis.start(outputs.start), axis.start(outputs.stop))
        return Part(outputs, runs_of(span), replace(axis, size=len(span), outputs=len(outputs)))
    low, high = axis.present
    # With its padding copied in, an axis under any edge is one under "omit".
    plain = replace(axis, size=high - low, before=0, after=0, edge="omit") if axis.repeats else axis
    data, own = plain.part(outputs.start, outputs.stop)
    return Part(outputs, _source_runs(axis, data.start + low, data.stop + low), own)


def _stretches(axis: Axis, output: int, chunks: Sequence[range]) -> list[Part]:
    """One window, cut where the chunks meet."""
    taps, start, step = axis.taps(output), axis.start(output), axis.dilation
    inner = (-((start - span.start) // step) for span in chunks[1:])
    cuts = [taps.start, *sorted({tap for tap in inner if taps.start < tap < taps.stop}), taps.stop]
    parts = []
    for first, last in itertools.pairwise(cuts):
        size = max(0, (last - first - 1) * step + 1)
        runs = _source_runs(axis, start + first * step, start + first * step + size)
        own = Axis.sliding(size, last - first, 1, dilation=step) if size else Axis.whole(0)
        parts.append(Part(range(output, output + 1), runs, own, first))
    return parts


def _source_runs(axis: Axis, low: int, high: int) -> tuple[Run, ...]:
    """The data at positions [low, high), which may lie in the padding."""
    runs, size = [], axis.size
    while low < high:
        if 0 <= low < size or axis.edge == "wrap":
            run = Run(low % size, size - low % size)
        elif axis.edge == "nearest" or size == 1:
            run = Run(0, -low, 0) if low < 0 else Run(size - 1, high - low, 0)
        else:
            # Forwards and then backwards. "reflect" has the elements at each turn twice, "mirror" once.
            twice = axis.edge == "reflect"
            period = 2 * (size - 1 + twice)
            phase = low % period
            run = (
                Run(phase, size - phase) if phase < size else Run(period - phase - twice, period - phase, -1)
            )
        runs.append(run._replace(length=min(run.length, high - low)))
        low += run.length
    return tuple(runs) or (Run(0, 0),)
