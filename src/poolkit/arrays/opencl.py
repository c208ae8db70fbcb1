"""`pyopencl.array` arrays, each on its own queue, and the device that host arrays are sent to."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from poolkit.arrays.device import Device, byte_span
from poolkit.system.critical import critical_section


@functools.cache
@critical_section()
def api() -> Any:
    try:
        import pyopencl
        import pyopencl.array
    except ImportError as error:
        raise RuntimeError(
            'The opencl back end needs the package pyopencl. Install poolkit\'s "opencl" extra.'
        ) from error
    return pyopencl


class OpenClDevice(Device):
    backend = "opencl"

    def __init__(self, queue: Any, allocator: Any = None) -> None:
        self.queue, self._allocator = queue, allocator
        self.handle = (queue.context, queue.device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenClDevice) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.queue)

    @classmethod
    def of(cls, array: Any) -> OpenClDevice:
        if array.queue is None:
            raise ValueError("This pyopencl array has no queue to run on. Pass array.with_queue(queue).")
        return cls(array.queue, array.allocator)

    def owns(self, array: Any) -> bool:
        return isinstance(array, api().array.Array) and array.context == self.queue.context

    def address(self, array: Any) -> int:
        return int(array.offset)

    def memory(self, array: Any) -> Hashable:
        data = array.base_data
        return getattr(data, "int_ptr", None) or getattr(data, "svm_ptr", None)

    def stream(self, arrays: Sequence[Any]) -> Any:
        return self.queue

    def allocate(self, size: int, allocator: Any = None) -> Any:
        largest = self.queue.device.max_mem_alloc_size
        if size > largest:
            raise MemoryError(
                f"{size} bytes are more than {self} allows in one buffer ({largest}). Use a smaller batch."
            )
        if allocator:
            return allocator(size)
        return api().Buffer(self.queue.context, api().mem_flags.READ_WRITE, size)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        size = byte_span(shape, strides, dtype.itemsize)[1]
        data = self.allocate(size, self._allocator) if size else None
        return api().array.Array(
            self.queue, shape, dtype, allocator=self._allocator, data=data, strides=strides
        )

    def write(self, array: Any, host: np.ndarray[Any, Any]) -> None:
        api().enqueue_copy(self.queue, array.base_data, host)

    def read(self, array: Any, first: int, host: np.ndarray[Any, Any]) -> None:
        start = array.offset + first
        api().enqueue_copy(self.queue, host, array.base_data, src_offset=start, wait_for=array.events)

    def __str__(self) -> str:
        return f"the OpenCL device {self.queue.device.name.strip()}"


def devices() -> list[Any]:
    """Every OpenCL device, GPUs first."""
    cl, found = api(), []
    try:
        for platform in cl.get_platforms():
            found += platform.get_devices()
    except cl.Error:  # how the loader says that no driver is installed
        pass
    if not found:
        raise RuntimeError(
            "The opencl back end found no device. Install your GPU's OpenCL driver or, to run on the "
            "processor, PoCL (Debian's pocl-opencl-icd, or conda-forge's pocl)."
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@functools.cache
def default_device() -> OpenClDevice:
    """The device that PYOPENCL_CTX names, or else the first GPU, or else the first device."""
    cl, first = api(), devices()[0]
    context = (
        cl.create_some_context(interactive=False) if "PYOPENCL_CTX" in os.environ else cl.Context([first])
    )
    return OpenClDevice(cl.CommandQueue(context))


def flushes_denormals(device: Any) -> bool:
    """Whether its float32 arithmetic and comparisons take numbers below 1.2e-38 for zero."""
    return not device.single_fp_config & api().device_fp_config.DENORM


def describe_devices() -> list[str]:
    return [
        f"{device.name.strip()} ({device.platform.name.strip()}, {device.global_mem_size / 2**30:.0f} GiB"
        f"{'' if device.double_fp_config else ', no float64'}"
        f"{', flushes float32 denormals' if flushes_denormals(device) else ''})"
        for device in devices()
    ]
