"""Arrays in a device's memory: where one lives, what its bytes mean, and how to make another beside it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from poolkit.arrays.layout import dense_strides, memory_order
from poolkit.arrays.memory import Allocator, Memory
from poolkit.system.critical import critical_section, import_module

DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13


class Device(Memory, ABC):
    """One device as one framework sees it. Arrays stay the framework's own objects throughout."""

    backend: str  # "cuda" or "opencl"
    handle: Hashable  # what compiled kernels belong to: an ordinal, or an OpenCL context and device
    wraps_arrays = False  # whether results must go through `release`

    @abstractmethod
    def owns(self, array: object) -> bool:
        """Whether `array` is this framework's and lies on this device."""

    @abstractmethod
    def address(self, array: Any) -> int:
        """The first element's device pointer, or its byte offset in an OpenCL buffer."""

    @abstractmethod
    def stream(self, arrays: Sequence[Any]) -> Any:
        """The CUDA stream handle or OpenCL queue on which work on `arrays` belongs."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """A new dense array with these byte strides, from the framework's own allocator."""

    @abstractmethod
    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None:
        """Fill a dense array with the bytes of the contiguous `host`."""

    @abstractmethod
    def read(self, array: Any, first: int, host: np.ndarray[Any, Any]) -> None:
        """Wait for `array`, then fill the contiguous `host` from byte `first` after its first element."""

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
        return self.empty, (strides, dtype)

    def can_write(self, out: Any, inputs: Sequence[Any]) -> bool:
        first, end = self._extent(out)
        for array in inputs:
            low, high = self._extent(array)
            if low < end and first < high and self.memory(array) == self.memory(out):
                return False
        return True

    def _extent(self, array: Any) -> tuple[int, int]:
        low, high = byte_span(array.shape, self.strides(array), array.dtype.itemsize)
        address = self.address(array)
        return address + low, address + high

    def dtype(self, array: Any) -> np.dtype[Any]:
        return array.dtype  # type: ignore[no-any-return]

    def writable(self, array: Any) -> bool:
        return True

    def memory(self, array: Any) -> Hashable:
        """What addresses are relative to: two arrays can overlap only if this is equal."""
        return None

    def release(self, array: Any, like: Any) -> Any:
        """A result as the same kind of object as the argument `like`."""
        return array

    def upload(self, host: np.ndarray[Any, Any]) -> Any:
        """A copy of a host array that keeps its memory order; broadcast axes are sent once."""
        dtype = host.dtype.newbyteorder("=")
        strides = compact_strides(host.shape, host.strides, dtype.itemsize)
        array = self.empty(host.shape, strides, dtype)
        if host.size:
            once = host[(*(slice(None) if step else slice(1) for step in strides), ...)]
            dense = np.ascontiguousarray(once.transpose(memory_order(host.shape, strides)), dtype)
            self.write(array, dense.reshape(-1).view(np.uint8))
        return array

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        """A host copy with the same strides."""
        shape, strides, dtype = tuple(array.shape), self.strides(array), self.dtype(array)
        if 0 in shape:
            return np.empty(shape, dtype)
        first, end = byte_span(shape, strides, dtype.itemsize)
        host = np.empty(end - first, np.uint8)
        self.read(array, first, host)
        return np.ndarray(shape, dtype, host, -first, strides)


def byte_span(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> tuple[int, int]:
    """The range of bytes that an array touches, counted from its first element."""
    low, high = 0, item_bytes
    for size, stride in zip(shape, strides, strict=True):
        if not size:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def compact_strides(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    """The strides of a copy without gaps that keeps the memory order and stays broadcast."""
    stored = tuple(size if step else 1 for size, step in zip(shape, strides, strict=True))
    dense = dense_strides(stored, item_bytes, memory_order(shape, strides))
    return tuple(new if old or size <= 1 else 0 for new, old, size in zip(dense, strides, shape, strict=True))


def _is_a(kind: type, module: str, name: str) -> bool:
    # A framework that the user has not imported cannot have made the array.
    return module in sys.modules and issubclass(kind, getattr(sys.modules[module], name))


_finders: dict[type, Callable[[Any], Device | None]] = {}


def device_of(array: object) -> Device | None:
    """Where a device array lives; None for anything in host memory."""
    find = _finders.get(type(array))
    if find is None:
        find = _finders[type(array)] = _finder(type(array))
    return find(array)


@critical_section()
def _finder(kind: type) -> Callable[[Any], Device | None]:
    if _is_a(kind, "torch", "Tensor"):
        from poolkit.arrays.cuda.frameworks import torch_device

        return lambda array: torch_device(array.get_device()) if array.is_cuda else None
    if _is_a(kind, "cupy", "ndarray"):
        from poolkit.arrays.cuda.frameworks import cupy_device

        return lambda array: cupy_device(array.data.device_id)
    if _is_a(kind, "pyopencl.array", "Array"):
        from poolkit.arrays.opencl import OpenClDevice

        return OpenClDevice.of
    if _is_a(kind, "poolkit.arrays.cuda.foreign", "CudaArray"):
        from poolkit.arrays.cuda.foreign import driver_device

        return lambda array: driver_device(array.device)
    return lambda array: None


def adopt_foreign(array: Any) -> Any:
    """A `CudaArray` over an object that offers CUDA memory through an exchange protocol; else None."""
    if hasattr(array, "__dlpack_device__"):
        if array.__dlpack_device__()[0] not in (DLPACK_CUDA, DLPACK_CUDA_MANAGED):
            return None
    elif not hasattr(array, "__cuda_array_interface__"):
        return None
    return import_module("poolkit.arrays.cuda.foreign").adopt(array)
