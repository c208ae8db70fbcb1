"""PyTorch's and CuPy's CUDA arrays, read directly: DLPack would cost several times the launch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import ml_dtypes
import numpy as np

from poolkit.arrays.cuda.device import CudaDevice
from poolkit.arrays.device import byte_span
from poolkit.arrays.memory import Allocator, storages_are_apart


class TorchDevice(CudaDevice):
    """By the private spellings that Inductor's code uses. The public ones take longer than a launch."""

    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._torch = torch = sys.modules["torch"]
        self._device = torch.device("cuda", device)
        self._current_stream = torch._C._cuda_getCurrentRawStream
        self._empty = torch._C._dynamo.guards._empty_strided_cuda  # on the current device
        if torch.cuda.device_count() > 1:
            self._empty = functools.partial(self._empty_here, self._empty)

    def _empty_here(self, on_current: Callable[..., Any], shape: Any, steps: Any, kind: Any) -> Any:
        if self._torch._C._cuda_getDevice() == self.handle:
            return on_current(shape, steps, kind)
        return self._torch.empty_strided(shape, steps, dtype=kind, device=self._device)

    def owns(self, array: object) -> bool:
        return isinstance(array, self._torch.Tensor) and array.device == self._device

    address = staticmethod(methodcaller("data_ptr"))  # type: ignore[assignment]

    def strides(self, array: Any) -> tuple[int, ...]:
        return _scaled(array.stride(), array.element_size())

    def dtype(self, array: Any) -> np.dtype[Any]:
        name = str(array.dtype).removeprefix("torch.")
        return np.dtype(getattr(ml_dtypes, name, name))

    def stream(self, arrays: Sequence[Any]) -> int:
        return self._current_stream(self.handle)  # type: ignore[no-any-return]

    def can_write(self, out: Any, inputs: Sequence[Any]) -> bool:
        return storages_are_apart(out, inputs) or super().can_write(out, inputs)

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Allocator:
        steps = tuple(step // dtype.itemsize for step in strides)
        return self._empty, (steps, getattr(self._torch, dtype.name))

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._empty(tuple(shape), *self.allocator(shape, strides, dtype)[1])

    def scratch(self, size: int, stream: int) -> tuple[object, int]:
        owner = self._empty((size,), (1,), self._torch.uint8)
        return owner, owner.data_ptr()


@functools.lru_cache(4096)
def _scaled(steps: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(step * item_bytes for step in steps)


class CupyDevice(CudaDevice):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self._cupy = sys.modules["cupy"]

    def owns(self, array: object) -> bool:
        return isinstance(array, self._cupy.ndarray) and array.data.device_id == self.handle

    def address(self, array: Any) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def stream(self, arrays: Sequence[Any]) -> int:
        return self._cupy.cuda.get_current_stream(self.handle).ptr  # type: ignore[no-any-return]

    def _allocate(self, size: int) -> Any:
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() == self.handle:
            return cuda.alloc(size)
        with cuda.Device(self.handle):
            return cuda.alloc(size)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        memory = self._allocate(byte_span(shape, strides, dtype.itemsize)[1])
        return self._cupy.ndarray(shape, dtype, memory, strides)

    def scratch(self, size: int, stream: int) -> tuple[object, int]:
        memory = self._allocate(size)
        return memory, memory.ptr


torch_device = functools.cache(TorchDevice)
cupy_device = functools.cache(CupyDevice)
