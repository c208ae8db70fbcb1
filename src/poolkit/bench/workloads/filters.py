"""Filters over one image, volume or series. Images are real, since some methods depend on their data."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, Self

import numpy as np

from poolkit.bench.workloads.base import (
    Array,
    Arrays,
    Expected,
    Position,
    Workload,
    empty,
    random_array,
    scaled_length,
)

NOISE = 0.03  # of the range from black to white
LABEL_SIDE = 5  # of the cubes that share a label


def _photograph(shape: tuple[int, ...]) -> Array:
    """From 0 to 1, with noise. The planes of a volume pan across it."""
    from PIL import Image

    *planes, height, width = shape
    depth = math.prod(planes)
    with resources.files("poolkit.cli").joinpath("astronaut.jpg").open("rb") as file:
        enlarged = Image.open(file).convert("F").resize((width + depth - 1, height), Image.Resampling.BICUBIC)
    grey = np.asarray(enlarged) / 255
    clean = np.stack([grey[:, at : at + width] for at in range(depth)]).reshape(shape)
    noisy: Array = np.clip(clean + NOISE * random_array(shape, False), 0, 1)
    return noisy


def _labels(shape: tuple[int, ...]) -> Array:
    cubes = np.random.default_rng(0).integers(1, 2**20, [length // LABEL_SIDE + 1 for length in shape])
    return cubes[np.ix_(*(np.arange(length) // LABEL_SIDE for length in shape))]


@dataclass(frozen=True)
class Filter(Workload):
    """`padding` is "same", "causal" or 0. `nan` is the share of elements that are missing, and left out.

    `disk` is the radius of a footprint, which takes the place of `window`.
    """

    op: str
    shape: tuple[int, ...]
    window: tuple[int, ...] = ()
    dtype: str = "float32"
    padding: str | int = "same"
    stride: int = 1
    q: float = 0.5
    nan: float = 0.0
    disk: int = 0

    def __post_init__(self) -> None:
        if self.disk:
            object.__setattr__(self, "window", (2 * self.disk + 1,) * len(self.shape))

    @property
    def is_ranked(self) -> bool:
        return self.op in ("median", "quantile", "mode")

    @property
    def footprint(self) -> Array:
        return np.asarray(((np.indices(self.window) - self.disk) ** 2).sum(0) <= self.disk**2)

    @property
    def before(self) -> tuple[int, ...]:
        return tuple({"same": (k - 1) // 2, "causal": k - 1, 0: 0}[self.padding] for k in self.window)

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.padding:
            return self.shape
        return tuple(
            (length - k) // self.stride + 1 for length, k in zip(self.shape, self.window, strict=True)
        )

    @property
    def taps(self) -> int:
        """The elements read by a library that visits every window in full."""
        return math.prod(self.result_shape) * math.prod(self.window)

    @property
    def is_series(self) -> bool:
        """Whether the window lies along the last axis alone."""
        return math.prod(self.window[:-1]) == 1

    def delayed(self, centred: Any) -> Array:
        """The result of a filter whose windows are centred, lined up with this one's."""
        shifts = [before - k // 2 for before, k in zip(self.before, self.window, strict=True)]
        return np.roll(np.asarray(centred), shifts, range(len(shifts)))

    def scaled(self, factor: float) -> Self:
        each = factor ** (1 / len(self.shape))
        lengths = (scaled_length(n, each, 2 * k) for n, k in zip(self.shape, self.window, strict=True))
        return replace(self, shape=tuple(lengths))

    def arrays(self, aligned: bool) -> Arrays:
        x = empty(self.shape, self.dtype, aligned)
        if self.op == "mode":
            x[...] = _labels(self.shape)
        elif x.ndim == 1:
            x[...] = np.random.default_rng(0).standard_normal(self.shape)
        else:
            x[...] = _photograph(self.shape) * (np.iinfo(x.dtype).max if x.dtype.kind == "u" else 1)
        if self.nan:
            x[np.random.default_rng(0).random(self.shape) < self.nan] = np.nan
        return {"x": x}

    def traffic(self, arrays: Arrays) -> list[tuple[int, int]]:
        return [(arrays["x"].nbytes, math.prod(self.result_shape) * arrays["x"].itemsize)]

    def expected(self, arrays: Arrays) -> list[Expected]:
        value, is_float = functools.partial(self._result_at, arrays["x"]), arrays["x"].dtype.kind == "f"
        return [Expected.sampled(self.result_shape, value, 1e-6 * is_float, self.before)]

    def _result_at(self, x: Array, output: Position) -> Any:
        starts = [at * self.stride - before for at, before in zip(output, self.before, strict=True)]
        cells = x[tuple(slice(max(at, 0), at + k) for at, k in zip(starts, self.window, strict=True))]
        if self.disk:
            kept = (slice(max(-at, 0), max(-at, 0) + n) for at, n in zip(starts, cells.shape, strict=True))
            cells = cells[self.footprint[tuple(kept)]]
        if not self.is_ranked:
            return getattr(cells.astype(np.float64), self.op)()
        if self.op == "mode":
            values, counts = np.unique(cells, return_counts=True)
            return values[counts.argmax()]
        value = np.nanquantile(cells.astype(np.float64), self.q)
        return value if x.dtype.kind == "f" else np.rint(value)
