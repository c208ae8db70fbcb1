"""Window pooling of a (batch, channels, *space) array, with or without its gradient."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from poolkit.bench.workloads.base import (
    Array,
    Arrays,
    Expected,
    Position,
    Workload,
    element_type,
    random_array,
    scaled_length,
)
from poolkit.spec.sizes import ceil_div

POST_SCALE = 0.5
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Window(Workload):
    """Shapes and arrays are in (batch, channels, *space) order, whichever way `layout` lays them out."""

    op: str
    shape: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "first"
    train: bool = False
    # Add a bias per channel, scale by POST_SCALE, then apply ReLU.
    post: bool = False

    @classmethod
    def of(cls, op: str, shape: Any, window: Any, stride: int = 0, padding: int = 0, **rest: Any) -> Self:
        strides = (stride,) * len(window) if stride else tuple(window)
        return cls(op, tuple(shape), tuple(window), strides, (padding,) * len(window), **rest)

    @property
    def rank(self) -> int:
        return len(self.window)

    @property
    def geometry(self) -> list[tuple[int, int, int, int]]:
        """Length, window, stride and padding of each pooled axis."""
        return list(zip(self.shape[2:], self.window, self.stride, self.padding, strict=True))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.shape[:2], *((length + 2 * p - k) // s + 1 for length, k, s, p in self.geometry)

    @property
    def taps(self) -> int:
        """The elements read by a library that visits every window in full."""
        return math.prod(self.result_shape) * math.prod(self.window)

    @property
    def is_tiling(self) -> bool:
        return self.window == self.stride and not any(self.padding)

    @property
    def axes(self) -> tuple[int, ...]:
        """The pooled axes of a `stored` array."""
        first = 1 if self.layout == "last" else 2
        return tuple(range(first, first + self.rank))

    def stored(self, array: Array) -> Array:
        """The C-contiguous view of an array: channels last where the layout has them last."""
        return np.moveaxis(array, 1, -1) if self.layout == "last" else array

    def logical(self, array: Array) -> Array:
        return np.moveaxis(array, -1, 1) if self.layout == "last" else array

    def axis_by_axis(self) -> list[Window]:
        """The same pooling as one pass an axis: how a user speeds up a library that lacks large windows."""
        passes: list[Window] = []
        for axis in range(self.rank):
            window, stride, padding = (
                tuple(value if other == axis else neutral for other, value in enumerate(values))
                for values, neutral in ((self.window, 1), (self.stride, 1), (self.padding, 0))
            )
            shape = passes[-1].result_shape if passes else self.shape
            passes.append(replace(self, shape=shape, window=window, stride=stride, padding=padding))
        return passes

    def scaled(self, factor: float) -> Self:
        """Takes the factor from the batch, then the channels, then the pooled axes."""
        shape = list(self.shape)
        least = (1, min(self.shape[1], 16), *(2 * k for k in self.window))
        for axis, length in enumerate(self.shape):
            if axis >= 2 or length > 1:
                shape[axis] = scaled_length(length, factor, min(length, least[axis]))
                factor *= length / shape[axis]
        return replace(self, shape=tuple(shape))

    def arrays(self, aligned: bool) -> Arrays:
        def draw(shape: tuple[int, ...], seed: int) -> Array:
            stored = (shape[0], *shape[2:], shape[1]) if self.layout == "last" else shape
            return self.logical(random_array(stored, aligned, self.dtype, seed))

        arrays = {"x": draw(self.shape, 0)}
        if self.train:
            arrays["grad"] = draw(self.result_shape, 1)
        if self.post:
            arrays["bias"] = draw((1, self.shape[1], *(1,) * self.rank), 2)
        return arrays

    def traffic(self, arrays: Arrays) -> list[tuple[int, int]]:
        x = arrays["x"]
        widened = self.op == "avg" and x.dtype.kind in "iu"
        result = math.prod(self.result_shape) * (4 if widened else x.itemsize)
        return [(x.nbytes, result), (result, x.nbytes)] if self.train else [(x.nbytes, result)]

    def expected(self, arrays: Arrays) -> list[Expected]:
        tolerance = _TOLERANCES.get(self.dtype, 1e-4)
        exact = self.op == "max" and (not self.post or element_type(self.dtype).kind in "iu")
        margins = (0, 0, *(ceil_div(p, s) for _, _, s, p in self.geometry))
        value, gradient = (functools.partial(each, arrays) for each in (self._result_at, self._gradient_at))
        results = [Expected.sampled(self.result_shape, value, 0 if exact else tolerance, margins)]
        if self.train:
            results.append(Expected.sampled(self.shape, gradient, tolerance))
        return results

    def _cells(self, x: Array, output: Position) -> Array:
        spans = (
            slice(max(0, at * s - p), at * s - p + k)
            for at, (_, k, s, p) in zip(output[2:], self.geometry, strict=True)
        )
        plane: Array = x[output[:2]]
        return plane[tuple(spans)]

    def _result_at(self, arrays: Arrays, output: Position) -> float:
        cells = self._cells(arrays["x"], output).astype(np.float64)
        value = float(cells.max() if self.op == "max" else cells.mean())
        if self.post:
            return max(0.0, (value + float(arrays["bias"].flat[output[1]])) * POST_SCALE)
        return value

    def _gradient_at(self, arrays: Arrays, position: Position) -> float:
        x, covering = arrays["x"][position[:2]], []
        for at, outputs, (_, k, s, p) in zip(position[2:], self.result_shape[2:], self.geometry, strict=True):
            over = range(max(0, (at + p - k) // s + 1), min(outputs, (at + p) // s + 1))
            covering.append({o: slice(max(0, o * s - p), o * s - p + k) for o in over})
        if not all(covering):
            return 0.0
        corner = [min(span.start for span in spans.values()) for spans in covering]
        ends = (max(span.stop for span in spans.values()) for spans in covering)
        patch = x[tuple(map(slice, corner, ends))]
        # One axis at a time, or large windows would take minutes: each window's maximum, or else its size.
        found, reduce = (patch, np.max) if self.op == "max" else (np.ones(patch.shape), np.sum)
        for low, spans in zip(corner, covering, strict=True):
            found = np.stack([reduce(found[w.start - low : w.stop - low], 0) for w in spans.values()], -1)
        grads = arrays["grad"][position[:2]][np.ix_(*map(list, covering))].astype(np.float64)
        wins = found == x[position[2:]]  # random floats do not tie
        return float((grads[wins] if self.op == "max" else grads / found).sum())
