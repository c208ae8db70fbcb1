"""Any other CUDA array, known only through `__cuda_array_interface__` or DLPack."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from poolkit.arrays.cuda import dlpack, driver
from poolkit.arrays.cuda.device import CudaDevice
from poolkit.arrays.cuda.driver import LEGACY_STREAM
from poolkit.arrays.device import DLPACK_CUDA, byte_span
from poolkit.arrays.layout import dense_strides
from poolkit.system.finalisers import Finaliser


@dataclass(eq=False)
class CudaArray:
    """Device memory with a shape. Any framework can take it without a copy, through either protocol."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    device: int
    owner: object
    stream: int = LEGACY_STREAM  # the data is ready for work queued here
    writable: bool = True
    origin: Any = None  # the caller's own object, if this only describes it
    hides_stream: bool = False  # DLPack: the owner goes on to use or free it on a stream that we cannot see

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.pointer, not self.writable),
            "stream": self.stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A CudaArray is shared only on its own device; let the consumer copy it.")
        if stream != -1:
            with driver.on_device(self.device):
                driver.wait_for(stream or LEGACY_STREAM, self.stream)
        return dlpack.make_capsule(self)


class _Allocation:
    """Driver memory that comes and, with this object, goes in the order of a stream. Nobody waits."""

    def __init__(self, device: int, size: int, stream: int) -> None:
        with driver.on_device(device), driver.beside_captures():
            if _has_pools(device):
                self.pointer = int(driver.call("cuMemAllocAsync", size, stream))
            else:
                self.pointer = int(driver.call("cuMemAlloc", size))
        self._finaliser = Finaliser(functools.partial(_free, device, self.pointer, stream))


@functools.cache
def _has_pools(device: int) -> bool:
    return bool(driver.attribute(device, "MEMORY_POOLS_SUPPORTED"))


_unfreed: collections.deque[tuple[int, int, int]] = collections.deque()


def _free(device: int, pointer: int, stream: int) -> None:
    """A finaliser can run at any time, and must not disturb a capture. What would is left for the next."""
    _unfreed.append((device, pointer, stream))
    # The driver fails only in a broken context, which its next call reports. Another thread may be quicker.
    with contextlib.suppress(driver.CudaError, IndexError):
        for _ in range(len(_unfreed)):
            device, pointer, stream = _unfreed.popleft()
            with driver.on_device(device), driver.beside_captures():
                # The legacy stream refuses all work while a stream that it synchronises with is captured.
                if driver.api().cuStreamIsCapturing(stream)[0] in driver.CAPTURE_ERRORS:
                    _unfreed.append((device, pointer, stream))
                elif _has_pools(device):
                    driver.call("cuMemFreeAsync", pointer, stream)
                else:
                    driver.call("cuMemFree", pointer)


class ForeignDevice(CudaDevice):
    """Memory from the driver itself. Host arrays under `use_backend("cuda")` are copied here too."""

    wraps_arrays = True

    def owns(self, array: object) -> bool:
        return isinstance(array, CudaArray) and array.device == self.handle

    def address(self, array: CudaArray) -> int:
        return array.pointer

    def writable(self, array: CudaArray) -> bool:
        return array.writable

    def stream(self, arrays: Sequence[CudaArray]) -> int:
        """The first operand's. It waits for the others' streams, and `queued` makes them wait for it."""
        stream = arrays[0].stream
        for array in arrays[1:]:
            if array.stream != stream:
                with driver.on_device(self.handle):
                    driver.wait_for(stream, array.stream)
        return stream

    def queued(self, arrays: Sequence[CudaArray], stream: int) -> None:
        for other in {array.stream for array in arrays}:
            driver.wait_for(other, stream)
        if any(array.hides_stream for array in arrays):
            driver.call("cuStreamSynchronize", stream)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> CudaArray:
        size = byte_span(shape, strides, dtype.itemsize)[1]
        memory = _Allocation(self.handle, size, LEGACY_STREAM) if size else None
        return CudaArray(memory.pointer if memory else 0, shape, strides, dtype, self.handle, memory)

    def scratch(self, size: int, stream: int) -> tuple[object, int]:
        memory = _Allocation(self.handle, size, stream)
        return memory, memory.pointer

    def release(self, array: CudaArray, like: CudaArray) -> Any:
        if array.origin is not None or like.origin is None:
            return array if array.origin is None else array.origin
        if hasattr(like.origin, "__array_namespace__"):
            library = like.origin.__array_namespace__()
        else:
            library = sys.modules.get(type(like.origin).__module__.partition(".")[0])
        if getattr(library, "__name__", None) in ("numba", "numba_cuda"):
            return sys.modules["numba.cuda"].as_cuda_array(array)
        return library.from_dlpack(array) if library and hasattr(library, "from_dlpack") else array


def adopt(array: Any) -> CudaArray:
    interface = _interface(array)
    if interface is None:
        capsule = array.__dlpack__(stream=LEGACY_STREAM)
        pointer, shape, steps, dtype = dlpack.read_capsule(capsule)
        strides = steps or dense_strides(shape, dtype.itemsize)
        device = _device_of(array, pointer)
        return CudaArray(pointer, shape, strides, dtype, device, capsule, origin=array, hides_stream=True)
    if interface.get("mask") is not None:
        raise TypeError("A masked CUDA array is not supported. Pass its data, and its mask as `where`.")
    pointer, read_only = interface["data"]
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    stream = interface.get("stream") or LEGACY_STREAM
    return CudaArray(
        pointer, shape, strides, dtype, _device_of(array, pointer), None, stream, not read_only, array
    )


def _interface(array: Any) -> dict[str, Any] | None:
    """The CUDA array interface, which names the producer's stream, unless it cannot name the type."""
    try:
        interface: dict[str, Any] = array.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError):
        if hasattr(array, "__dlpack__"):
            return None
        raise
    return None if "V" in interface["typestr"] and hasattr(array, "__dlpack__") else interface


def _device_of(array: Any, pointer: int) -> int:
    if hasattr(array, "__dlpack_device__"):
        return int(array.__dlpack_device__()[1])
    if not pointer:  # an empty array
        return driver.current_device()
    ordinal = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(driver.call("cuPointerGetAttribute", ordinal, pointer))


driver_device = functools.cache(ForeignDevice)
