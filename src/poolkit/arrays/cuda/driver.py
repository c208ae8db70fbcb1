"""The CUDA driver, with every call checked and each device's primary context entered on demand."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from poolkit.system.critical import critical_section

LEGACY_STREAM = 1  # CU_STREAM_LEGACY; also its spelling in DLPack and the CUDA array interface
OUT_OF_MEMORY, ASSERT = 2, 710
CAPTURE_ERRORS = range(900, 909)
EVENT_DISABLE_TIMING = 2
INSTALL_HINT = 'Install poolkit\'s "cuda" extra (cuda-bindings and nvidia-cuda-nvrtc).'


class CudaError(RuntimeError):
    """A call to the driver or to NVRTC failed."""


class CudaOutOfMemoryError(CudaError, MemoryError):
    """The device has no room for an allocation. Later calls still work."""


@functools.cache
@critical_section()
def api() -> Any:
    """The initialised `cuda.bindings.driver`."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CudaError(f"The cuda back end needs the package cuda-bindings. {INSTALL_HINT}") from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise CudaError(
            "The cuda back end found no NVIDIA driver (libcuda). Install one, or choose another back end."
        ) from error
    if status:
        raise CudaError(
            f"The cuda back end found no usable device: cuInit gave {status.name}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES; a process forked after CUDA was used must be spawned instead."
        )
    return driver


def failure(name: str, status: Any) -> CudaError:
    if status == OUT_OF_MEMORY:
        return CudaOutOfMemoryError(f"{name}: the CUDA device is out of memory. Use a smaller batch.")
    if status == ASSERT:
        return CudaError(
            f"{name}: an assertion has stopped the CUDA device, as a bad id does where the host cannot wait "
            "for it. Run the model on the CPU to find the id."
        )
    if status in CAPTURE_ERRORS:
        return CudaError(
            f"{name} is not allowed while a CUDA graph is being captured. Arrays other than PyTorch's and "
            "CuPy's need `out`, and every operand on the capturing stream."
        )
    return CudaError(f"{name} failed with {status.name}.")


def call(name: str, *arguments: object) -> Any:
    """Call the driver and return what it gives besides its status."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def attribute(ordinal: int, name: str) -> int:
    key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, call("cuDeviceGet", ordinal)))


@functools.cache
def primary_context(ordinal: int) -> Any:
    """The context that PyTorch, CuPy and every other user of the CUDA runtime share. It is kept for good."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make a device current for this thread, then restore the caller's choice."""
    call("cuCtxPushCurrent", primary_context(ordinal))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextmanager
def beside_captures() -> Iterator[None]:
    """For work on a stream that is not being captured, which by default would break any other capture."""
    mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def current_device() -> int:
    """The device that this thread last chose through any framework, or else the first."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


def is_capturing(stream: int) -> bool:
    return stream > LEGACY_STREAM and bool(call("cuStreamIsCapturing", stream))  # the default one never is


def wait_for(waiter: int, producer: int) -> None:
    """Hold later work on one stream until another has done what it has now. The host does not wait."""
    if waiter == producer:
        return
    event = call("cuEventCreate", EVENT_DISABLE_TIMING)
    try:
        call("cuEventRecord", event, producer)
        call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        call("cuEventDestroy", event)


def describe_devices() -> list[str]:
    lines = []
    for ordinal in range(call("cuDeviceGetCount")):
        device = call("cuDeviceGet", ordinal)
        name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        major, minor = (attribute(ordinal, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        lines.append(f"{name} (sm_{major}{minor}, {call('cuDeviceTotalMem', device) / 2**30:.0f} GiB)")
    return lines
