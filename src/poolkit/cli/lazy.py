"""Arrays that are read a region at a time, and know what memory that takes. All of them can be pickled."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div

Region = tuple[slice, ...]  # with both ends given, and no step
Read = Callable[[Region], Any]

_PAGE = 4096
_MAPPED_AT_ONCE = 2 << 20


def whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(span.stop - span.start for span in region)


def within(region: Region, outer: Region) -> Region:
    """A region as seen from the start of one that holds it."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True))


def blocks(region: Region, shape: Shape) -> Iterator[Region]:
    """A region cut into blocks of at most this shape, in row-major order."""
    cuts = (
        [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]
        for span, step in zip(region, shape, strict=True)
    )
    return itertools.product(*cuts)


def clipped(shape: Sequence[int], limit: Sequence[int]) -> Shape:
    return tuple(max(1, min(pair)) for pair in zip(shape, limit, strict=True))


def grown(unit: Sequence[int], limit: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """The most whole units that fit, and at least one. An axis grows only once all later ones are full."""
    shape = clipped(unit, limit)
    for axis in reversed(range(len(shape))):

        def times(count: int, axis: int = axis, shape: Shape = shape) -> Shape:
            return clipped((*shape[:axis], count * shape[axis], *shape[axis + 1 :]), limit)

        counts = range(2, ceil_div(limit[axis], shape[axis]) + 1)
        shape = times(1 + bisect.bisect(counts, False, key=lambda count: not fits(times(count))))
        if shape[axis] < limit[axis]:
            break
    return shape


def shrunk(shape: Shape, fits: Callable[[Shape], bool], unit: Shape | None = None) -> Shape:
    """Halve the axis with the most units until the shape fits, or is one unit."""
    unit = unit or (1,) * len(shape)
    while not fits(shape) and max(counts := list(map(ceil_div, shape, unit)), default=1) > 1:
        axis = counts.index(max(counts))
        shape = (*shape[:axis], ceil_div(counts[axis], 2) * unit[axis], *shape[axis + 1 :])
    return shape


@dataclass(frozen=True)
class Lazy:
    """`read(region)` gives a NumPy array, which is masked where data are missing if `is_masked`."""

    read: Read
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape  # what is best read at once
    weight: int  # bytes held for each element that is being read
    overhead: int = 0  # and bytes held beside those, such as for a chunk that is being decoded
    is_masked: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of(cls, array: Any) -> Lazy:
        """An array in memory."""
        return cls(array.__getitem__, array.shape, array.dtype, (1,) * array.ndim, array.itemsize)

    @classmethod
    def chunked(cls, read: Read, shape: Shape, dtype: Any, chunks: Shape) -> Lazy:
        """An array whose chunks are decoded whole, one at a time."""
        size = np.dtype(dtype).itemsize
        return cls(read, shape, np.dtype(dtype), clipped(chunks, shape), size, 3 * size * math.prod(chunks))

    @classmethod
    def stacked(cls, parts: Sequence[Lazy]) -> Lazy:
        first = parts[0]
        read, shape = partial(_stack, [part.read for part in parts]), (len(parts), *first.shape)
        weight, overhead = 2 * max(p.weight for p in parts), max(p.overhead for p in parts)
        return cls(read, shape, first.dtype, (1, *first.chunks), weight, overhead)

    def empty(self, shape: Shape) -> Any:
        """Memory for a region's values, with nothing masked."""
        data = np.empty(shape, self.dtype)
        return np.ma.MaskedArray(data, np.zeros(shape, bool)) if self.is_masked else data

    def mapped(self, function: Callable[[Any], Any], by_pixel: bool = False) -> Lazy:
        """A function of each element; or `by_pixel`, of the last axis, whose length it may change."""
        pixel = np.zeros((1,) * (self.ndim - 1) + (self.shape[-1] if by_pixel else 1,), self.dtype)
        sample = function(np.ma.MaskedArray(pixel) if self.is_masked else pixel)
        last = sample.shape[-1:] if by_pixel else ()
        shape, chunks = ((*each[: self.ndim - by_pixel], *last) for each in (self.shape, self.chunks))
        read = partial(_map, self.read, function, self.shape[-1] if by_pixel else None)
        weight = self.weight + 2 * sample.itemsize + 2  # with a temporary, and masks
        return Lazy(read, shape, sample.dtype, chunks, weight, self.overhead, np.ma.isMaskedArray(sample))

    def transposed(self, order: Sequence[int | None]) -> Lazy:
        """The axes in this order, where None adds one of length 1."""
        shape, chunks = (
            tuple(1 if n is None else each[n] for n in order) for each in (self.shape, self.chunks)
        )
        read = partial(_transpose, self.read, tuple(order))
        return replace(self, read=read, shape=shape, chunks=chunks)


def _stack(parts: Sequence[Read], region: Region) -> Any:
    return np.stack([read(region[1:]) for read in parts[region[0]]])


def _map(read: Read, function: Callable[[Any], Any], channels: int | None, region: Region) -> Any:
    if channels is None:
        return function(read(region))
    return function(read((*region[:-1], slice(0, channels))))[..., region[-1]]


def _transpose(read: Read, order: tuple[int | None, ...], region: Region) -> Any:
    old = [n for n in order if n is not None]
    block = read(tuple(region[order.index(n)] for n in sorted(old))).transpose(old)
    return block[tuple(None if n is None else slice(None) for n in order)]


@dataclass(frozen=True)
class RawFile:
    """A row-major array in a file. Little is mapped at a time, since mapped pages count as the process's."""

    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    offset: int

    def lazy(self) -> Lazy:
        size = self.dtype.itemsize
        page = grown((1,) * len(self.shape), self.shape, lambda shape: math.prod(shape) * size <= _PAGE)
        return Lazy(self.__getitem__, self.shape, self.dtype.newbyteorder("="), page, size)

    def __getitem__(self, region: Region) -> Any:
        block = np.empty(shape_of(region), self.dtype.newbyteorder("="))
        for part in self._parts(region):
            block[within(part, region)] = self._mapped("r")[part]
        return block

    def __setitem__(self, region: Region, block: Any) -> None:
        for part in self._parts(region):
            self._mapped("r+")[part] = block[within(part, region)]

    def _mapped(self, mode: Any) -> Any:
        return np.memmap(self.path, self.dtype, mode, self.offset, self.shape)

    def _parts(self, region: Region) -> Iterator[Region]:
        def fits(shape: Shape) -> bool:
            span = np.ravel_multi_index([length - 1 for length in shape], self.shape)
            return bool(span * self.dtype.itemsize < _MAPPED_AT_ONCE)

        if 0 in shape_of(region):
            return iter(())
        return blocks(region, grown((1,) * len(region), shape_of(region), fits))
