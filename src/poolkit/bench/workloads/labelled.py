"""Labelled data: statistics of a climate field with gaps, and the pyramid of a volume on disk."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from poolkit.bench.workloads.base import (
    Array,
    Arrays,
    Expected,
    Position,
    Workload,
    random_array,
    scaled_length,
)
from poolkit.bench.workloads.everyday import HOLE_BELOW
from poolkit.bench.workloads.program import Model

DIMS = ("time", "lat", "lon")
CHUNK_SIDE = 128


@dataclass(frozen=True)
class Field(Workload):
    """`op` is "mean", "std" or "median", and a fifth of the values are NaN. With `chunks` it is on Dask.

    `method` is "coarsen", or "rolling" for trailing windows that need one value.
    """

    op: str
    method: str
    shape: tuple[int, ...]
    window: tuple[int, ...]
    chunks: tuple[int, ...] = ()

    @property
    def windows(self) -> dict[str, int]:
        return {dim: length for dim, length in zip(DIMS, self.window, strict=True) if length > 1}

    @property
    def result_shape(self) -> tuple[int, ...]:
        steps = self.window if self.method == "coarsen" else (1,) * len(DIMS)
        return tuple(length // step for length, step in zip(self.shape, steps, strict=True))

    def scaled(self, factor: float) -> Self:
        return replace(self, shape=(scaled_length(self.shape[0], factor, self.window[0]), *self.shape[1:]))

    def arrays(self, aligned: bool) -> Arrays:
        x = random_array(self.shape, aligned)
        np.putmask(x, x < HOLE_BELOW, np.nan)
        return {"x": x}

    def expected(self, arrays: Arrays) -> list[Expected]:
        def statistic(position: Position) -> float:
            pairs = list(zip(position, self.window, strict=True))
            ends = [((at + 1) * k if self.method == "coarsen" else at + 1, k) for at, k in pairs]
            cells = arrays["x"][tuple(slice(max(end - k, 0), end) for end, k in ends)]
            present = cells[~np.isnan(cells)].astype(np.float64)
            return float(getattr(np, self.op)(present)) if present.size else math.nan

        # Peers that keep running sums in float32 drift.
        return [Expected.sampled(self.result_shape, statistic, 2e-3)]


@dataclass(frozen=True)
class Pyramid(Model):
    """From a Zarr cube of uint16 with a side of `size` to an OME-Zarr of `batch` levels of averages."""

    memory: str = "256M"  # poolkit's cap

    def scaled(self, factor: float) -> Self:
        return replace(self, size=scaled_length(self.size // CHUNK_SIDE, factor ** (1 / 3)) * CHUNK_SIDE)

    def chunk(self) -> Array:
        """What each chunk holds: a slope with noise, which compresses about as a micrograph does."""
        slope = 1000 + np.indices((CHUNK_SIDE,) * 3, np.uint16).sum(0, np.uint16)
        return np.asarray(slope + 40 * random_array(slope.shape, False), np.uint16)

    def expected(self, arrays: Arrays) -> list[Expected]:
        chunk = self.chunk()

        def level(step: int) -> Expected:
            shape = (self.size // step,) * 3
            means = chunk.reshape((CHUNK_SIDE // step, step) * 3).mean((1, 3, 5))
            # Each level rounds, or truncates, the one before.
            return Expected.sampled(shape, lambda at: means[tuple(np.mod(at, len(means)))], 3e-3)

        return [level(2**number) for number in range(self.batch)]
