"""Calls that people make every day on plain NumPy data, which the other sections' shapes do not cover."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from poolkit.bench.workloads.base import Arrays, Expected, Position, random_array, scaled_length, spot_values

NAN_BELOW = -2.326  # one normal value in a hundred


@dataclass(frozen=True)
class Everyday:
    """`op` is one of:

    - "group_sum", "scatter" and "gather", between the rows of `shape` and `size` groups or table rows;
    - "rolling_mean", of the last `size` samples;
    - "box", the mean of `size` x `size` pixels in the image's own type;
    - "max" and "nan_max", of `size` x `size` elements at stride 1, on clean data and with 1% NaN.
    """

    op: str
    shape: tuple[int, ...]
    size: int
    dtype: str = "float64"

    @property
    def has_ids(self) -> bool:
        return self.op in ("group_sum", "scatter", "gather")

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.size, *self.shape[1:]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.table_shape if self.op in ("group_sum", "scatter") else self.shape

    def scaled(self, factor: float) -> Self:
        size = scaled_length(self.size, factor) if self.has_ids or len(self.shape) == 1 else self.size
        return replace(self, shape=(scaled_length(self.shape[0], factor, size), *self.shape[1:]), size=size)

    def arrays(self, aligned: bool) -> Arrays:
        arrays = {"x": random_array(self.shape, aligned, self.dtype)}
        if self.has_ids:
            arrays["ids"] = np.random.default_rng(0).integers(0, self.size, self.shape[0])
            arrays["table"] = random_array(self.table_shape, aligned, self.dtype, seed=1)
        if self.op == "nan_max":
            np.putmask(arrays["x"], arrays["x"] < NAN_BELOW, np.nan)
        return arrays

    def traffic(self, arrays: Arrays) -> list[tuple[int, int]]:
        read = arrays["x"].nbytes + (arrays["ids"].nbytes if self.has_ids else 0)
        return [(read, math.prod(self.result_shape) * arrays["x"].itemsize)]

    def expected(self, arrays: Arrays) -> list[Expected]:
        values = spot_values(self.result_shape, lambda at: self._result_at(arrays, at))
        if self.op == "box":  # OpenCV's fixed point may round the other way, and its border differs
            return [Expected(self.shape, values, 0.01, (1, 1))]
        return [Expected(self.result_shape, values, 1e-4)]

    def _result_at(self, arrays: Arrays, position: Position) -> Any:
        x, (row, *column) = arrays["x"], position
        if self.op == "gather":
            return arrays["table"][(arrays["ids"][row], *column)]
        if self.has_ids:
            return x[(arrays["ids"] == row, *column)].sum() + arrays["table"][position] * (
                self.op == "scatter"
            )
        if self.op == "rolling_mean":
            return x[max(0, row - self.size + 1) : row + 1].mean()
        cells = x[tuple(slice(max(0, at - self.size // 2), at + self.size // 2 + 1) for at in position)]
        return np.rint(cells.mean()) if self.op == "box" else cells.max()
