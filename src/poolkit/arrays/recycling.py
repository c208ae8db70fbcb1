"""Allocating results on the host.

The first write to each page of fresh memory traps into the operating system, which zeroes the page. That
costs more than pooling does, so large results are leased from a capped pool of blocks that are already
mapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from poolkit.arrays.layout import dense_strides
from poolkit.spec.sizes import CACHE_LINE, round_up
from poolkit.system import host
from poolkit.system.finalisers import as_finaliser
from poolkit.system.machine import usable_memory

ALIGNED_FROM = 64 << 10  # below this, aligning costs more than the split cache lines that it avoids
RECYCLED_FROM = 256 << 10  # from about here malloc returns freed results' memory to the system
_HUGE_PAGE = 2 << 20
_MAX_IDLE_BLOCKS = 64
_size_of = operator.attrgetter("size")
_dense_strides = functools.lru_cache(maxsize=1024)(dense_strides)


def empty(shape: Sequence[int], dtype: DTypeLike, order: Sequence[int] | None = None) -> NDArray[Any]:
    """An uninitialised dense array whose axes lie in memory in `order`, outermost first."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    strides = None if order is None else _dense_strides(tuple(shape), dtype.itemsize, tuple(order))
    if size < ALIGNED_FROM:
        return np.ndarray(shape, dtype, strides=strides if size else None)
    if RECYCLED_FROM <= size <= _capacity():
        block = _take(_block_size(size))
        lease = block.new_lease()
        lease.__del__ = as_finaliser(block.give_back)
        return np.ndarray(shape, dtype, lease, 0, strides)
    try:
        memory = np.empty(size + CACHE_LINE, np.uint8)
    except MemoryError:
        release_memory()
        memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % CACHE_LINE, strides)


def release_memory() -> int:
    """Give the memory of discarded results back to the operating system, and return how many bytes that was.

    Results that are still in use are not affected.

    >>> import poolkit as pk
    >>> _ = pk.release_memory()
    >>> pk.release_memory()
    0
    """
    return _trim(0)


def set_recycling(enabled: bool = True, *, max_bytes: int | None = None) -> None:
    """Turn the reuse of large results' memory on or off, or cap the memory that waits to be reused.

    The default cap is POOLKIT_RECYCLE_MB, else a sixteenth of the memory, up to 1 GiB.

    >>> import poolkit as pk
    >>> pk.set_recycling(False)
    >>> pk.set_recycling(True)
    """
    global _max_bytes
    if not isinstance(enabled, bool | np.bool_):
        raise TypeError(f"set_recycling: enabled is {enabled!r}. Pass True or False, and a cap as max_bytes.")
    if max_bytes is not None and not (isinstance(max_bytes, int | np.integer) and max_bytes >= 0):
        raise ValueError(f"set_recycling: max_bytes is {max_bytes!r}. Pass a whole number, 0 or more.")
    _max_bytes = max_bytes if enabled else 0
    _trim(_capacity())


def idle_bytes() -> int:
    """The memory that waits to be reused."""
    return sum(map(_size_of, _idle[:]))


class _Block:
    """Private anonymous memory, on huge pages if it fills one."""

    __slots__ = ("memory", "new_lease", "size")

    def __init__(self, size: int) -> None:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        self.size = size
        self.memory = host.map_memory(size + alignment - mmap.PAGESIZE)
        start = _address(self.memory)
        skipped = -start % alignment
        if size >= _HUGE_PAGE and host.HUGE_PAGE_ADVICE:
            with contextlib.suppress(OSError):  # a system built without them
                self.memory.madvise(host.HUGE_PAGE_ADVICE, skipped, size)
        self.new_lease = functools.partial(_Lease, size, np.dtype(np.uint8), self.memory, skipped)

    def give_back(self) -> None:
        _idle.append(self)
        _trim(_max_bytes or 0)


class _Lease(np.ndarray[Any, Any]):
    """The owner of a result's memory. Every view, tensor and DLPack capsule of the result keeps it alive."""

    __slots__ = ("__del__",)
    __del__: Callable[[], object]


# Oldest first. A finaliser can run in the middle of any line, so a lock could deadlock; instead a block
# belongs to whoever removes it from this list, which is one atomic step.
_idle: list[_Block] = []
_max_bytes: int | None = None


def _capacity() -> int:
    global _max_bytes
    if _max_bytes is None:
        text = os.environ.get("POOLKIT_RECYCLE_MB", "").strip()
        if text and not text.isdecimal():
            raise ValueError(
                f"POOLKIT_RECYCLE_MB is {text!r}. Set it to a whole number (0 is off), or unset it."
            )
        _max_bytes = int(text) << 20 if text else min(usable_memory() // 16, 1 << 30)
    return _max_bytes


@functools.lru_cache(maxsize=1024)
def _block_size(size: int) -> int:
    """Eight sizes between powers of two: results of nearly one size share blocks, and little is wasted."""
    step = max(1 << (size.bit_length() - 4), mmap.PAGESIZE)
    return round_up(size, step)


def _take(size: int) -> _Block:
    for block in _idle[::-1]:  # the newest may still be in the processor's cache
        if block.size == size:
            try:
                _idle.remove(block)
            except ValueError:  # another thread was quicker
                continue
            return block
    while True:
        try:
            return _Block(size)
        except OSError as error:
            if not release_memory():
                raise MemoryError(f"cannot allocate {size / 2**20:,.0f} MiB for a result") from error


def _trim(max_bytes: int) -> int:
    released = 0
    while len(_idle) > _MAX_IDLE_BLOCKS or sum(map(_size_of, _idle[:])) > max_bytes:
        with contextlib.suppress(IndexError):
            released += _idle.pop(0).size
    return released


def _address(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
