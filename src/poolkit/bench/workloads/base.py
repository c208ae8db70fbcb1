"""Seeded inputs, and the spot checks that every result passes before it is timed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Position = tuple[int, ...]

SPOTS = 128
# Drawing a gigabyte of normal values takes longer than timing it. A block repeats instead: its length is
# prime, so that no row or plane lines up with it, and far beyond what a branch predictor can learn.
_BLOCK = 1_048_573


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Expected:
    """One result's shape, and its true values at some positions."""

    shape: tuple[int, ...]
    values: dict[Position, float]
    tolerance: float
    # How far in from each axis's ends the windows stop touching padding.
    margins: tuple[int, ...] = ()

    @classmethod
    def sampled(cls, shape: Position, value: Callable[[Position], Any], *rest: Any) -> Self:
        """At the `spots`. The tolerance and any margins follow."""
        return cls(shape, {position: float(value(position)) for position in spots(shape)}, *rest)

    def check(self, result: Array, *, interior_only: bool = False) -> None:
        if result.shape != self.shape:
            raise WrongResult(f"the result has shape {result.shape}, not {self.shape}")
        for position, value in self.values.items():
            if interior_only and not self._is_interior(position):
                continue
            found = float(result[position])
            close = math.isclose(found, value, rel_tol=self.tolerance, abs_tol=self.tolerance)
            if not close and not (math.isnan(found) and math.isnan(value)):
                raise WrongResult(f"the result at {position} is {found:.7g}, not {value:.7g}")

    def _is_interior(self, position: Position) -> bool:
        bounds = zip(position, self.margins, self.shape, strict=False)
        return all(margin <= at < length - margin for at, margin, length in bounds)


class Workload:
    """The defaults suit a small program, whose peers make its inputs and check its results."""

    def arrays(self, aligned: bool) -> Arrays:
        """Fresh inputs, with the same values in every process."""
        return {}

    def expected(self, arrays: Arrays) -> Sequence[Expected]:
        """One entry a result. Called before anything has changed `arrays`."""
        return []

    def traffic(self, arrays: Arrays) -> Sequence[tuple[int, int]]:
        """The bytes that each pass cannot avoid reading and writing."""
        return []

    def scaled(self, factor: float) -> Self:
        """The same kind of work on about `factor` times the data."""
        return self


def element_type(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def scaled_length(length: int, factor: float, least: int = 1) -> int:
    return max(least, round(length * factor))


def empty(shape: Sequence[int], dtype: DTypeLike, aligned: bool) -> Array:
    """Frameworks put their own arrays on a cache line's boundary, so peers get that. NumPy does not."""
    if not aligned:
        return np.empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)


@functools.lru_cache(maxsize=16)
def _block(dtype: str, seed: int) -> Array:
    generator, kind = np.random.default_rng(seed), element_type(dtype)
    if kind.kind in "iu":
        return generator.integers(np.iinfo(kind).min, np.iinfo(kind).max, _BLOCK, kind, endpoint=True)
    return generator.standard_normal(_BLOCK, np.float32).astype(kind)


def random_array(shape: Sequence[int], aligned: bool, dtype: str = "float32", seed: int = 0) -> Array:
    """Normal floats, or integers from the type's whole range."""
    block = _block(dtype, seed)
    array = empty(shape, block.dtype, aligned)
    flat = array.reshape(-1)
    for start in range(0, flat.size, _BLOCK):
        flat[start : start + _BLOCK] = block[: flat.size - start]
    return array


def spots(shape: Sequence[int], count: int = SPOTS) -> list[Position]:
    """Every corner, and `count` random positions."""
    generator = np.random.default_rng(1)
    corners = itertools.product(*({0, length - 1} for length in shape))
    return [*corners, *map(tuple, generator.integers(0, shape, (count, len(shape))).tolist())]
