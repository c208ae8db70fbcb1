"""Which taps of a window count."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.problem import Shape


@dataclass(frozen=True)
class Footprint:
    """A bool array as a value that can be hashed. Taps keep their row-major numbers in the whole window."""

    shape: Shape
    cells: bytes  # row-major, and not 0 where a tap counts

    @staticmethod
    def of(mask: NDArray[np.bool_]) -> Footprint:
        return _interned(mask.shape, mask.tobytes())

    @property
    def mask(self) -> NDArray[np.bool_]:
        return np.frombuffer(self.cells, np.uint8).reshape(self.shape).astype(bool)

    @property
    def count(self) -> int:
        return len(self.cells) - self.cells.count(0)


# Equal footprints are mostly one object, which makes a call's key quick to compare.
_interned = functools.lru_cache(maxsize=64)(Footprint)


def chords(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The runs of taps along the last axis, in order. Each row is a run's first tap, then its length."""
    changes = np.diff(mask.astype(np.int8), prepend=0, append=0)
    starts, stops = np.argwhere(changes > 0), np.argwhere(changes < 0)
    return np.column_stack([starts, stops[:, -1] - starts[:, -1]]).astype(np.int64)
