"""Runs a problem on a device's arrays, or on host arrays that are copied there and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import or_
from typing import Any

import numpy as np

from poolkit.arrays.device import Device, compact_strides
from poolkit.backends.base import Kernel
from poolkit.backends.gpu.codegen.dialects import spell
from poolkit.backends.gpu.codegen.memory import alignment_of
from poolkit.backends.gpu.generate import generate
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.runtime.base import Executable, GroupTooLarge, Runtime
from poolkit.spec.problem import Problem, Strides
from poolkit.system.critical import critical_section


class Runner:
    """A problem bound to strides and to a device. Only the arrays' addresses change from call to call."""

    def __init__(self, problem: Problem, strides: Mapping[str, Strides], runtime: Runtime) -> None:
        self._problem, self._strides, self._runtime = problem, strides, runtime
        self._names = [*problem.inputs, *problem.outputs]
        # By the operands' alignments; () if all are at multiples of 16 bytes, as fresh arrays are.
        self._variants: dict[tuple[int, ...], tuple[GpuProgram, Executable]] = {}

    @critical_section()
    def _load(self, alignments: tuple[int, ...]) -> tuple[GpuProgram, Executable]:
        limits = self._runtime.limits
        while True:
            setting = Setting(self._strides, limits, dict(zip(self._names, alignments, strict=False)))
            program = generate(self._problem, setting)
            try:
                self._variants[alignments] = program, self._runtime.load(program, self._names)
                return self._variants[alignments]
            except GroupTooLarge:
                limits = replace(limits, threads=limits.threads // 2)

    def __call__(self, device: Device, arrays: Sequence[Any]) -> None:
        addresses = list(map(device.address, arrays))
        is_odd = functools.reduce(or_, addresses) % VECTOR_BYTES
        alignments = tuple(map(alignment_of, addresses)) if is_odd else ()
        program, executable = self._variants.get(alignments) or self._load(alignments)
        if not executable.run(device, arrays, addresses) and program.check:
            copies = {
                name: device.download(arrays[self._names.index(name)]) for name in program.check.operands
            }
            program.check.report(copies)
            raise RuntimeError(f"{' or '.join(copies)} changed while the call was checking it.")


def host_kernel(
    problem: Problem,
    host_strides: Mapping[str, Strides],
    dialect: str,
    default_device: Callable[[], Device],
    runtime_for: Callable[[Any], Runtime],
) -> Kernel:
    specs = {**problem.inputs, **problem.outputs}
    strides = {n: compact_strides(s.shape, host_strides[n], s.dtype.size) for n, s in specs.items()}
    program = generate(problem, Setting(strides))
    inputs = len(problem.inputs)
    read = inputs + problem.updates
    runner_for = functools.cache(lambda handle: Runner(problem, strides, runtime_for(handle)))

    def launch(*arrays: np.ndarray[Any, Any]) -> None:
        device = default_device()
        copies = [device.upload(array) for array in arrays[:read]]
        copies += [device.empty(s.shape, strides[n], s.dtype.numpy) for n, s in list(specs.items())[read:]]
        runner_for(device.handle)(device, copies)
        for array, copy in zip(arrays[inputs:], copies[inputs:], strict=True):
            array[...] = device.download(copy)

    return Kernel(
        program.name,
        program.reason,
        lambda: spell("\n".join({kernel.text: None for kernel in program.kernels}), dialect),
        lambda: launch,
        {**program.schedule, "launches": ", ".join(kernel.name for kernel in program.kernels)},
        program.declined,
    )
