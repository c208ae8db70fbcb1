"""Pools a lazy array in pieces that fit a budget: choose the outputs, then read what their windows cover."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import poolkit as pk
from poolkit.cli.extras import needing
from poolkit.cli.lazy import Lazy, Region, blocks, clipped, grown, shape_of, shrunk, whole, within
from poolkit.cli.raster import without
from poolkit.spec.arguments import adaptive_geometry, sliding_geometry
from poolkit.spec.axis import Axis
from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div

# Set when the run has failed or been stopped, so that threads give up at their next read.
stopping = threading.Event()

_MERGING_OPS = ("max", "min", "avg", "sum", "lp", "var", "std")  # whose windows can be reduced in parts
_LARGEST_BUDGET = 64 << 20  # larger pieces are no faster, and make the progress bar coarse
_PARTIAL_BYTES = 512  # for an output, in all the partial results that wait in Dask's tree
_POSITION_BYTES = 48  # for a position in a list of them, with the temporaries that make it
_REFERENCE_BYTES = 160  # for an element, in the reference's arrays of long doubles


@dataclass(frozen=True)
class Pooler:
    """An operation with its options, but for the geometry."""

    op: str
    options: Mapping[str, Any]
    backend: str
    weighs_by_alpha: bool = False

    def __call__(self, x: Any, **geometry: Any) -> Any:
        result = self._run(x, geometry | dict(self.options))
        if self.weighs_by_alpha:
            alpha = x[..., -1:]
            options = without(self.options, "divisor")
            colours = self._run(x[..., :-1], geometry | options | {"weights": alpha})
            opacity = self._run(alpha, geometry | {"dtype": np.float32, "skipna": True})
            # A window that is all transparent keeps its plain average.
            np.copyto(np.ma.getdata(result)[..., :-1], colours, where=np.ma.filled(opacity > 0, False))
        if "fill" in self.options and np.ma.isMaskedArray(result):
            result.mask = False
        return result

    def result_dtype(self, source: Lazy) -> np.dtype[Any]:
        """This checks the options too."""
        checking = replace(self, backend="reference", weighs_by_alpha=False)
        dtype: np.dtype[Any] = checking(np.zeros_like(source.empty((1,))), window=1).dtype
        return dtype

    def _run(self, x: Any, keywords: dict[str, Any]) -> Any:
        with pk.use_backend(self.backend):
            result = getattr(pk, f"{'adaptive_' * ('size' in keywords)}{self.op}_pool")(x, **keywords)
        return result if isinstance(result, np.ndarray) else result.compute(scheduler="synchronous")


class _Windows(NamedTuple):
    """Some of a piece's outputs along one axis, as evenly spaced windows over some of its elements."""

    outputs: Any
    elements: Any
    axis: Axis


def pooled(source: Lazy, reduction: Pooler, geometry: Mapping[str, Any], memory: int) -> Lazy:
    """The pieces depend on `memory` but not on the thread count, so neither do the result's bits."""
    found = (adaptive_geometry if "size" in geometry else sliding_geometry)(source.shape, **geometry)
    axes = dict(zip(found.axes, found.windows, strict=True))
    dtype = reduction.result_dtype(source)
    pooling = _Pooling(
        source, reduction, geometry, axes, found.pooled_shape, dtype, min(memory // 4, _LARGEST_BUDGET)
    )
    piece, cost, _ = pooling.piece_within(found.pooled_shape)
    weight = dtype.itemsize + source.is_masked
    return Lazy(pooling, found.pooled_shape, dtype, piece, weight, source.overhead + cost, source.is_masked)


@dataclass(frozen=True)
class _Pooling:
    source: Lazy
    reduction: Pooler
    geometry: Mapping[str, Any]
    axes: Mapping[int, Axis]
    shape: Shape
    dtype: np.dtype[Any]
    budget: int

    def __call__(self, region: Region) -> Any:
        shape, _, in_parts = self.piece_within(shape_of(region))
        if shape == shape_of(region):
            return self._piece(region, in_parts)
        result = replace(self.source, dtype=self.dtype).empty(shape_of(region))
        for piece in blocks(region, shape):
            result[within(piece, region)] = self._piece(piece, in_parts)
        return result

    def piece_within(self, limit: Shape) -> tuple[Shape, int, bool]:
        """The outputs to make at once, the bytes that they take, and whether windows are cut in parts."""
        unit = list(self.source.chunks)
        for number, axis in self.axes.items():
            step = axis.size // axis.outputs or 1 if axis.adaptive else axis.stride
            # Whole stored chunks, and more of a piece's own elements than of its neighbours'.
            unit[number] = max(
                ceil_div(unit[number], step), 2 * ((axis.extent - 1) // step) * (not axis.adaptive)
            )
        best = clipped(unit, limit)
        last = self.shape[-1] if self.reduction.weighs_by_alpha else 1  # a pixel stays whole
        least = (*[1] * (len(best) - 1), last)[: len(best)]
        if self._cost(best) <= self.budget:
            shape = grown(best, limit, lambda shape: self._cost(shape) <= self.budget)
            return shape, self._cost(shape), False
        # Overlapping windows are read again for each piece, so a larger one is worth the whole allowance.
        shape = shrunk(best, lambda shape: self._cost(shape) <= 2 * self.budget, least)
        if self._can_merge:
            single = [1 if n in self.axes and self.axes[n].adaptive else size for n, size in enumerate(best)]
            parts = shrunk(
                tuple(single), lambda shape: math.prod(shape) * _PARTIAL_BYTES <= self.budget, least
            )
            if math.prod(parts) > math.prod(shape) or self._cost(shape) > 2 * self.budget:
                return parts, 2 * self.budget, True
        return shape, self._cost(shape), False

    @property
    def _can_merge(self) -> bool:
        return self.reduction.op in _MERGING_OPS and all(
            axis.edge == "omit" and (axis.adaptive or axis.outputs == 1 or axis.extent <= 2 * axis.stride)
            for axis in self.axes.values()
        )

    def _cost(self, shape: Shape) -> int:
        spans = list(shape)
        for number, axis in self.axes.items():
            step = axis.window if axis.adaptive else axis.stride
            spans[number] = min((shape[number] - 1) * step + axis.extent, axis.present[1] - axis.present[0])
        is_copied = any(axis.adaptive or axis.edge != "omit" for axis in self.axes.values())
        size, is_masked = self.source.dtype.itemsize, self.source.is_masked
        each_element = self.source.weight + is_masked + 2 * is_copied * (size + is_masked)
        each_output = (self.dtype.itemsize + 10 * is_masked) * (
            1 + is_copied + 2 * self.reduction.weighs_by_alpha
        )
        if self.reduction.backend == "reference":
            each_element, each_output = each_element + _REFERENCE_BYTES, each_output + _REFERENCE_BYTES
        elif self.reduction.backend != "cpu":
            each_element, each_output = each_element + size, 2 * each_output
        is_ranked = self.reduction.op not in _MERGING_OPS
        taps = is_ranked * math.prod(min(spans[n], axis.window) for n, axis in self.axes.items())
        lists = _POSITION_BYTES * sum(spans) * is_copied + 32 * taps  # ranking takes scratch for each tap
        return math.prod(spans) * each_element + math.prod(shape) * each_output + lists

    def _piece(self, region: Region, in_parts: bool) -> Any:
        load = self._in_parts if in_parts else functools.partial(_read, self.source)
        is_direct = "size" not in self.geometry or (self.reduction.op in ("max", "avg") and not in_parts)
        if region == whole(self.shape) and is_direct:
            return self.reduction(load(whole(self.source.shape)), **self.geometry)
        covered: list[Any] = list(region)
        choices = []
        for number, axis in self.axes.items():
            covered[number], windows = (_adaptive if axis.adaptive else _sliding)(axis, region[number])
            choices.append(windows)
        if self.reduction.weighs_by_alpha:
            covered[-1] = slice(0, self.shape[-1])
        data = load(tuple(covered))
        if math.prod(map(len, choices)) == 1:
            result = self._uniform(data, [windows for (windows,) in choices])
        else:
            lengths = (shape_of(region)[n] if n in self.axes else size for n, size in enumerate(data.shape))
            result = replace(self.source, dtype=self.dtype).empty(tuple(lengths))
            for choice in itertools.product(*choices):
                places = {number: windows.outputs for number, windows in zip(self.axes, choice, strict=True)}
                outputs = np.ix_(*(places.get(n, range(size)) for n, size in enumerate(result.shape)))
                result[outputs] = self._uniform(data, choice)
        return result[..., region[-1]] if self.reduction.weighs_by_alpha else result

    def _uniform(self, data: Any, choice: Any) -> Any:
        crop = [slice(None)] * data.ndim
        for number, (_, elements, axis) in zip(self.axes, choice, strict=True):
            data = data if elements is None else data.take(elements, number)
            crop[number] = slice(axis.outputs)
        axes = [windows.axis for windows in choice]
        overhangs = [axis.stop(axis.outputs - 1) > axis.size + axis.after for axis in axes]
        # `ceil_mode` drops a last window that starts in the padding, so other axes get one to spare.
        spare = [
            any(overhangs) and not own and a.start(a.outputs - 1) >= a.size
            for a, own in zip(axes, overhangs, strict=True)
        ]
        padding = [(a.before, a.after + a.stride * more) for a, more in zip(axes, spare, strict=True)]
        steps = {name: [getattr(a, name) for a in axes] for name in ("window", "stride", "dilation", "edge")}
        result = self.reduction(data, axes=[*self.axes], padding=padding, ceil_mode=any(overhangs), **steps)
        return result[tuple(crop)]

    def _in_parts(self, region: Region) -> Any:
        """A region as a Dask array, whose chunks are reduced one by one."""
        with needing("dask", "a window that is larger than --memory"):
            import dask.array

        def read(block_info: Any) -> Any:
            spans = zip(region, block_info[None]["array-location"], strict=True)
            return _read(
                self.source, tuple(slice(at.start + low, at.start + high) for at, (low, high) in spans)
            )

        def fits(shape: Shape) -> bool:
            return math.prod(shape) * (self.source.weight + 4 * self.source.dtype.itemsize) <= self.budget

        chunk = grown(shrunk(self.source.chunks, fits), shape_of(region), fits)
        chunks = dask.array.core.normalize_chunks(chunk, shape_of(region))
        meta = self.source.empty((0,) * len(region))
        return dask.array.map_blocks(read, name="read", chunks=chunks, meta=meta)


def _read(source: Lazy, covered: tuple[Any, ...]) -> Any:
    """Along each axis a slice, or a list of positions, which is read in runs of neighbours."""
    if stopping.is_set():
        raise InterruptedError
    for number, positions in enumerate(covered):
        if not isinstance(positions, slice):
            parts = []
            for run in np.split(positions, np.flatnonzero(abs(np.diff(positions)) > 1) + 1):
                span = slice(int(run.min()), int(run.max()) + 1)
                block = _read(source, (*covered[:number], span, *covered[number + 1 :]))
                parts.append(block.take(run - span.start, number))
            return (np.ma if source.is_masked else np).concatenate(parts, number)
    return source.empty(shape_of(covered)) if 0 in shape_of(covered) else source.read(covered)


def _sliding(axis: Axis, outputs: slice) -> tuple[Any, list[_Windows]]:
    start, stop = axis.start(outputs.start), min(axis.stop(outputs.stop - 1), axis.size + axis.after)
    own = replace(
        axis, size=stop - start, outputs=outputs.stop - outputs.start, before=0, after=0, edge="omit"
    )
    if start >= 0 and stop <= axis.size:
        return slice(start, stop), [_Windows(range(own.outputs), None, own)]
    if axis.edge not in ("omit", "constant"):
        return _repeated(axis, np.arange(start, stop)), [_Windows(range(own.outputs), None, own)]
    low, high = (min(max(end, 0), axis.size) for end in (start, stop))
    before = min(max(low - start, 0), stop - start)
    own = replace(
        own, size=high - low, before=before, after=stop - start - before - (high - low), edge=axis.edge
    )
    return slice(low, high), [_Windows(range(own.outputs), None, own)]


def _repeated(axis: Axis, positions: Any) -> Any:
    """The elements that positions in the padding repeat."""
    if axis.edge == "wrap":
        return positions % axis.size
    if axis.edge == "nearest" or axis.size == 1:
        return positions.clip(0, axis.size - 1)
    twice = axis.edge == "reflect"
    period = 2 * (axis.size - 1 + twice)
    return np.minimum(positions % period, period - twice - positions % period)


def _adaptive(axis: Axis, outputs: slice) -> tuple[slice, list[_Windows]]:
    """Windows of each length are laid end to end, and then tile their elements."""
    numbers: Any = np.arange(outputs.start, outputs.stop)
    starts: Any = axis.start(numbers)
    lengths = axis.stop(numbers) - starts
    groups = []
    for length in np.unique(lengths).tolist():
        places = np.flatnonzero(lengths == length)
        elements = (
            None if len(numbers) == 1 else (starts[places, None] - starts[0] + np.arange(length)).ravel()
        )
        groups.append(_Windows(places, elements, Axis.sliding(len(places) * length, length, length)))
    return slice(axis.start(outputs.start), axis.stop(outputs.stop - 1)), groups
