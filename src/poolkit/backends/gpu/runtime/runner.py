"""Runs a problem on a device's arrays, or on host arrays that are copied there and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import or_
from typing import Any

from poolkit.arrays.device import Device, compact_strides
from poolkit.backends.base import Kernel, Program
from poolkit.backends.gpu.codegen.dialects import spell
from poolkit.backends.gpu.codegen.memory import alignment_of
from poolkit.backends.gpu.generate import generate
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.runtime.base import Executable, GroupTooLarge, Runtime
from poolkit.spec.problem import Problem, Strides
from poolkit.system.critical import critical_section


class Runner:
    """A problem bound to strides and to a device. Only the arrays' addresses change from call to call."""

    def __init__(
        self, problem: Problem, strides: Mapping[str, Strides], runtime: Runtime, usual: GpuProgram
    ) -> None:
        """`usual` is the program for aligned arrays and the default limits."""
        self._usual = usual
        self._problem, self._strides, self._runtime = problem, strides, runtime
        self._names = [*problem.inputs, *problem.outputs]
        # By the operands' alignments; () if all are at multiples of 16 bytes, as fresh arrays are.
        self._variants: dict[tuple[int, ...], Executable] = {}

    @critical_section()
    def _load(self, alignments: tuple[int, ...]) -> Executable:
        limits = self._runtime.limits
        while True:
            setting = Setting(self._strides, limits, dict(zip(self._names, alignments, strict=False)))
            program = self._usual if setting == Setting(self._strides) else generate(self._problem, setting)
            try:
                self._variants[alignments] = self._runtime.load(program, self._names)
                return self._variants[alignments]
            except GroupTooLarge:
                limits = replace(limits, threads=limits.threads // 2)

    def __call__(self, device: Device, arrays: Sequence[Any]) -> int:
        addresses = list(map(device.address, arrays))
        is_odd = functools.reduce(or_, addresses) % VECTOR_BYTES
        alignments = tuple(map(alignment_of, addresses)) if is_odd else ()
        executable = self._variants.get(alignments) or self._load(alignments)
        return not executable.run(device, arrays, addresses)


def kernel_for(
    problem: Problem,
    strides: Mapping[str, Strides],
    device: Device | None,
    dialect: str,
    default_device: Callable[[], Device],
    runtime_for: Callable[[Any], Runtime],
) -> Kernel:
    specs = {**problem.inputs, **problem.outputs}
    if device is None:
        strides = {n: compact_strides(s.shape, strides[n], s.dtype.size) for n, s in specs.items()}
    program = generate(problem, Setting(strides))
    first, inputs = len(problem.arguments), len(problem.inputs)
    read = inputs + problem.updates
    runner_for = functools.cache(lambda handle: Runner(problem, strides, runtime_for(handle), program))

    def launch_on_copies(*operands: Any) -> int:
        device, arrays = default_device(), operands[first:]
        copies = [device.upload(array) for array in arrays[:read]]
        copies += [device.empty(s.shape, strides[n], s.dtype.numpy) for n, s in list(specs.items())[read:]]
        if status := runner_for(device.handle)(device, copies):
            return status
        for array, copy in zip(arrays[inputs:], copies[inputs:], strict=True):
            array[...] = device.download(copy)
        return 0

    def load() -> Program:
        if device is None:
            return Program(launch_on_copies)
        runner = runner_for(device.handle)
        return Program(lambda *operands: runner(device, operands[first:]))

    return Kernel(
        program.name,
        program.reason,
        lambda: spell("\n".join({kernel.text: None for kernel in program.kernels}), dialect),
        load,
        {**program.schedule, "launches": ", ".join(kernel.name for kernel in program.kernels)},
        program.declined,
        frozenset(problem.arguments),
    )
