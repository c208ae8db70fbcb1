"""The CUDA runtime: loads programs on a device and launches them on the caller's stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

from poolkit.arrays.cuda import driver
from poolkit.arrays.cuda.device import CudaDevice
from poolkit.arrays.cuda.foreign import driver_device
from poolkit.backends.gpu.codegen.dialects import spell
from poolkit.backends.gpu.program import FLAG, GpuProgram, GridLaunch, Limits
from poolkit.backends.gpu.runtime import nvrtc
from poolkit.backends.gpu.runtime.runner import kernel_for
from poolkit.backends.gpu.runtime.sizer import Grid, Sizes

MOST_ARGUMENTS = 512  # of 8 bytes: a kernel's arguments may fill 4 KiB
SCRATCH_ALIGNMENT = 256
PORTABLE_AND_MAPPED = 0x01 | 0x02  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP


class _KernelParams(threading.local):
    """`kernelParams` for every launch of one thread: pointer i always leads to word i.

    The driver copies the words before `cuLaunchKernel` returns, in a graph capture too, and reads as many
    bytes of each as the kernel declares.
    """

    def __init__(self) -> None:
        words = (ctypes.c_uint64 * MOST_ARGUMENTS)()
        first = ctypes.addressof(words)
        self._pointers = (ctypes.c_void_p * MOST_ARGUMENTS)(*range(first, first + 8 * MOST_ARGUMENTS, 8))
        self.memory = words, ctypes.addressof(self._pointers)


_arguments = _KernelParams()


class _Flag:
    """A word of host memory that kernels can write, so that a check needs no memset and no copy."""

    def __init__(self) -> None:
        host = int(driver.call("cuMemHostAlloc", 4, PORTABLE_AND_MAPPED))
        self.word = ctypes.c_uint32.from_address(host)
        self.pointer = int(driver.call("cuMemHostGetDevicePointer", host, 0))
        self.written = driver.call("cuEventCreate", driver.EVENT_DISABLE_TIMING)


class CudaRuntime:
    def __init__(self, device: int) -> None:
        nvrtc.check_driver(driver.call("cuDriverGetVersion"))
        self.device = device
        self.context = driver.primary_context(device)
        major, minor = (driver.attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._architecture = nvrtc.architecture_for(10 * major + minor)
        self.limits = Limits(capability=int(self._architecture.partition("_")[2]))
        # Modules stay loaded, since a captured graph may outlive every plan.
        self._functions: dict[str, Any] = {}
        self.spare_flags: list[_Flag] = []

    def function(self, launch: GridLaunch) -> Any:
        if launch.text not in self._functions:
            image = nvrtc.image(spell(launch.text, "cuda"), self._architecture)
            with driver.on_device(self.device):
                module = driver.call("cuModuleLoadData", image)
                self._functions[launch.text] = driver.call(
                    "cuModuleGetFunction", module, launch.name.encode()
                )
        return self._functions[launch.text]

    def take_flag(self) -> _Flag:
        try:
            return self.spare_flags.pop()
        except IndexError:
            return _Flag()

    def load(self, program: GpuProgram, operands: Sequence[str]) -> CudaExecutable:
        return CudaExecutable(self, program, operands)


class _Bound(NamedTuple):
    """A loaded kernel, and how to pick its pointers and pack them with its arguments."""

    function: Any
    threads: int
    pick: Callable[[list[int]], Sequence[int]]
    pack: Callable[..., None]

    @classmethod
    def of(cls, runtime: CudaRuntime, launch: GridLaunch, slots: Sequence[str]) -> _Bound:
        if len(launch.buffers) + len(launch.arguments) > MOST_ARGUMENTS:
            raise ValueError(
                f"The call needs over {MOST_ARGUMENTS} kernel arguments. Use fewer post-ops or axes."
            )
        first, *others = (slots.index(name) for name in launch.buffers)
        pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
        pack = struct.Struct(f"<{len(launch.buffers)}Q{8 * len(launch.arguments)}s").pack_into
        return cls(runtime.function(launch), launch.threads, pick, pack)


class CudaExecutable:
    def __init__(self, runtime: CudaRuntime, program: GpuProgram, operands: Sequence[str]) -> None:
        self._runtime, self._api, self._context = runtime, driver.api(), int(runtime.context)
        slots = [*operands, *program.temporaries, FLAG]
        self._kernels = [_Bound.of(runtime, launch, slots) for launch in program.kernels]
        self._waits = bool(program.check and program.check.waits)
        # The first that awaits the check.
        self._held = [*map(program.is_held, program.kernels), True].index(True)

    def _launch(
        self, kernels: Sequence[_Bound], grids: Sequence[Grid], addresses: list[int], stream: int
    ) -> None:
        (words, pointers), launch = _arguments.memory, self._api.cuLaunchKernel
        for (function, threads, pick, pack), (blocks, arguments) in zip(kernels, grids):  # noqa: B905  (slower)
            pack(words, 0, *pick(addresses), arguments)
            (status,) = launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, 0)
            if status:
                raise driver.failure("cuLaunchKernel", status)

    def run(self, device: CudaDevice, arrays: Sequence[Any], addresses: list[int], sizes: Sizes) -> bool:
        status, context = self._api.cuCtxGetCurrent()
        if status:
            raise driver.failure("cuCtxGetCurrent", status)
        if int(context) != self._context:
            with driver.on_device(self._runtime.device):
                return self.run(device, arrays, addresses, sizes)
        stream, (temporaries, grids), passed = device.stream(arrays), sizes, True
        if temporaries:
            lengths = [size + SCRATCH_ALIGNMENT & -SCRATCH_ALIGNMENT for size in temporaries]
            _owner, scratch = device.scratch(sum(lengths), stream)  # held until all are queued
            addresses += accumulate(lengths[:-1], initial=scratch)
        if self._waits and not driver.is_capturing(stream):
            passed = self._launch_checked(grids, addresses, stream)
        else:
            addresses.append(0)  # with no flag to raise, a check stops the device
            self._launch(self._kernels, grids, addresses, stream)
        if device.wraps_arrays:
            device.queued(arrays, stream)
        return passed

    def _launch_checked(self, grids: Sequence[Grid], addresses: list[int], stream: int) -> bool:
        """The host waits for the check alone, and the device meanwhile goes on with what is harmless."""
        flag, kernels, held = self._runtime.take_flag(), self._kernels, self._held
        flag.word.value = 0
        addresses.append(flag.pointer)
        self._launch(kernels[:1], grids, addresses, stream)
        driver.call("cuEventRecord", flag.written, stream)
        self._launch(kernels[1:held], grids[1:], addresses, stream)
        driver.call("cuEventSynchronize", flag.written)
        passed = not flag.word.value
        self._runtime.spare_flags.append(flag)  # only now is it certain that no kernel will write to it
        if passed:
            self._launch(kernels[held:], grids[held:], addresses, stream)
        return passed


runtime_for = functools.cache(CudaRuntime)


def default_device() -> CudaDevice:
    return driver_device(driver.current_device())


prepare = functools.partial(kernel_for, "cuda", default_device, runtime_for)
