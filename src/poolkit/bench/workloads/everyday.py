"""Calls that people make every day on plain NumPy data, which the other sections' shapes do not cover."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from poolkit.bench.workloads.base import Arrays, Expected, Position, Workload, random_array, scaled_length

HOLE_BELOW = -0.84  # makes a fifth of normal values missing
_NAN_BELOW = {"nan_max": -2.326, "trailing_mean": HOLE_BELOW, "holed_raster": HOLE_BELOW}
# Peers that keep a float32 running sum drift over millions of samples.
_TOLERANCES = {"trailing_mean": 5e-3}


@dataclass(frozen=True)
class Everyday(Workload):
    """`op` is one of:

    - "group_sum", "scatter" and "gather", between the rows of `shape` and `size` groups or table rows;
    - "rolling_mean", of the last `size` samples, and "trailing_mean", the same with NaNs left out;
    - "masked_mean", of each (time, feature) sequence up to its own length;
    - "holed_raster", square bins of a map with NaNs, shifted half a bin so that one spans the date line;
    - "box", the mean of `size` x `size` pixels in the image's own type;
    - "max" and "nan_max", of `size` x `size` elements at stride 1, on clean data and with 1% NaN.
    """

    op: str
    shape: tuple[int, ...]
    size: int = 1
    dtype: str = "float64"

    @property
    def has_ids(self) -> bool:
        return self.op in ("group_sum", "scatter", "gather")

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.size, *self.shape[1:]

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.op in ("masked_mean", "holed_raster"):
            return self.shape[::2] if self.op == "masked_mean" else tuple(n // self.size for n in self.shape)
        return self.table_shape if self.op in ("group_sum", "scatter") else self.shape

    def scaled(self, factor: float) -> Self:
        if self.op in ("masked_mean", "holed_raster", "trailing_mean"):  # in whole windows
            length = scaled_length(self.shape[0] // self.size, factor, 2) * self.size
            return replace(self, shape=(length, *self.shape[1:]))
        size = scaled_length(self.size, factor) if self.has_ids or len(self.shape) == 1 else self.size
        return replace(self, shape=(scaled_length(self.shape[0], factor, size), *self.shape[1:]), size=size)

    def arrays(self, aligned: bool) -> Arrays:
        arrays, generator = {"x": random_array(self.shape, aligned, self.dtype)}, np.random.default_rng(0)
        if self.has_ids:
            arrays["ids"] = generator.integers(0, self.size, self.shape[0])
            arrays["table"] = random_array(self.table_shape, aligned, self.dtype, seed=1)
        if self.op == "masked_mean":
            batch, time, _ = self.shape
            arrays["mask"] = np.arange(time) < generator.integers(time // 4, time, (batch, 1), endpoint=True)
        if self.op in _NAN_BELOW:
            np.putmask(arrays["x"], arrays["x"] < _NAN_BELOW[self.op], np.nan)
        return arrays

    def traffic(self, arrays: Arrays) -> list[tuple[int, int]]:
        read = sum(array.nbytes for name, array in arrays.items() if name != "table")
        return [(read, math.prod(self.result_shape) * arrays["x"].itemsize)]

    def expected(self, arrays: Arrays) -> list[Expected]:
        value = functools.partial(self._result_at, arrays)
        if self.op == "box":  # OpenCV's fixed point may round the other way, and its border differs
            return [Expected.sampled(self.shape, value, 0.01, (1, 1))]
        return [Expected.sampled(self.result_shape, value, _TOLERANCES.get(self.op, 1e-4))]

    def _result_at(self, arrays: Arrays, position: Position) -> Any:
        x, k, (row, *column) = arrays["x"], self.size, position
        if self.op == "gather":
            return arrays["table"][(arrays["ids"][row], *column)]
        if self.has_ids:
            old = arrays["table"][position] if self.op == "scatter" else 0
            return old + x[(arrays["ids"] == row, *column)].sum()
        if self.op in ("box", "max", "nan_max"):
            cells = x[tuple(slice(max(0, at - k // 2), at + k // 2 + 1) for at in position)]
            return np.rint(cells.mean()) if self.op == "box" else cells.max()
        if self.op == "masked_mean":
            cells = x[row, arrays["mask"][row], *column]
        elif self.op == "holed_raster":
            cells = x[row * k : (row + 1) * k, np.arange(k) + column[0] * k - k // 2]
        else:
            cells = x[max(0, row - k + 1) : row + 1]
        present = cells[~np.isnan(cells)]
        return present.mean(dtype=np.float64) if present.size else math.nan
