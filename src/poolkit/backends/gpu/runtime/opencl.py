"""The OpenCL runtime: builds programs as OpenCL C 1.2 and enqueues them on the arrays' own queue."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from poolkit.arrays.opencl import OpenClDevice, api, default_device
from poolkit.backends.gpu.codegen.dialects import spell, uses_float64
from poolkit.backends.gpu.program import FLAG, GpuProgram, GridLaunch, Limits
from poolkit.backends.gpu.runtime.runner import GroupTooLarge, kernel_for
from poolkit.backends.gpu.runtime.sizer import Grid, Sizes

RESERVED_LOCAL_BYTES = 256  # some drivers keep kernel arguments in local memory

Buffers = Mapping[str, tuple[Any, int]]  # each with the byte at which its operand starts


def limits_of(device: Any) -> Limits:
    threads = min(Limits.threads, device.max_work_group_size, device.max_work_item_sizes[0])
    shared_bytes = min(Limits.shared_bytes, device.local_mem_size - RESERVED_LOCAL_BYTES)
    return Limits(1 << threads.bit_length() - 1, shared_bytes, capability=0)


class OpenClRuntime:
    def __init__(self, context_and_device: tuple[Any, Any]) -> None:
        self._context, self._device = context_and_device
        self.limits = limits_of(self._device)
        self.has_float64 = bool(self._device.double_fp_config)
        self.lock = threading.Lock()  # a kernel object holds its arguments between two calls
        self._kernels: dict[str, Any] = {}
        self._options = ["-cl-std=CL1.2", "-w"]
        if self._device.single_fp_config & api().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def kernel(self, launch: GridLaunch) -> Any:
        cl = api()
        if not self.has_float64 and uses_float64(launch.text):
            raise TypeError(
                f"The OpenCL device {self._device.name.strip()} has no float64, which this call needs: for "
                "float64 data, or to average or scale integers of over 16 bits. Convert the data to float32."
            )
        if launch.text not in self._kernels:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every success
                program = cl.Program(self._context, spell(launch.text, "opencl"))
                program.build(self._options, [self._device])  # the driver or PyOpenCL caches it on disk
            self._kernels[launch.text] = cl.Kernel(program, launch.name)
        kernel = self._kernels[launch.text]
        most_threads = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if most_threads < launch.threads:
            raise GroupTooLarge
        return kernel

    def load(self, program: GpuProgram, operands: Sequence[str]) -> OpenClExecutable:
        return OpenClExecutable(self, program, operands)


class OpenClExecutable:
    def __init__(self, runtime: OpenClRuntime, program: GpuProgram, operands: Sequence[str]) -> None:
        self._runtime, self._program, self._operands = runtime, program, operands
        self._kernels = {launch.text: runtime.kernel(launch) for launch in program.kernels}

    def _enqueue(self, queue: Any, launch: GridLaunch, grid: Grid, buffers: Buffers, after: list[Any]) -> Any:
        kernel, (blocks, words) = self._kernels[launch.text], grid
        arguments = []
        for name in launch.buffers:
            data, start = buffers[name]
            arguments += [data, start.to_bytes(8, "little", signed=True)]
        arguments += [words[8 * n : 8 * n + each.type.size] for n, each in enumerate(launch.arguments)]
        with self._runtime.lock:
            for number, argument in enumerate(arguments):
                kernel.set_arg(number, argument)
            size = blocks * launch.threads
            return api().enqueue_nd_range_kernel(queue, kernel, (size,), (launch.threads,), wait_for=after)

    def run(self, device: OpenClDevice, arrays: Sequence[Any], addresses: list[int], sizes: Sizes) -> bool:
        program, queue, (temporaries, grids) = self._program, device.queue, sizes
        buffers = {n: (a.base_data, at) for n, a, at in zip(self._operands, arrays, addresses, strict=True)}
        after = [event for array in arrays for event in array.events]
        # Plain buffers, which OpenCL keeps until their kernels end; a pool would lend them again too soon.
        for name, size in zip(program.temporaries, temporaries, strict=True):
            buffers[name] = device.allocate(size or 1), 0
        if program.check:  # OpenCL cannot stop a device, so the host always waits
            cl, word = api(), np.zeros(1, np.uint32)
            flag = cl.Buffer(
                queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=word
            )
            done = self._enqueue(queue, program.check.launch, grids[0], buffers | {FLAG: (flag, 0)}, after)
            cl.enqueue_copy(queue, word, flag, wait_for=[done])
            if word[0]:
                return False
        # Chained by events, since the queue may be out of order.
        for launch, grid in zip(program.launches, grids[bool(program.check) :], strict=True):
            after = [self._enqueue(queue, launch, grid, buffers, after)]
        if program.launches:
            for array in arrays:
                array.add_event(after[0])
        return True


# Bounded, because each keeps its context alive.
runtime_for = functools.lru_cache(16)(OpenClRuntime)
prepare = functools.partial(kernel_for, "opencl", default_device, runtime_for)
