"""Runs a problem on a device's arrays, or on host arrays that are copied there and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from poolkit.arrays.device import Device, compact_strides
from poolkit.arrays.layout import memory_order
from poolkit.backends.base import Kernel, Program
from poolkit.backends.gpu.codegen.dialects import spell
from poolkit.backends.gpu.codegen.memory import alignment_of
from poolkit.backends.gpu.codegen.symbolic import Symbolic, identifier
from poolkit.backends.gpu.families import generate
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Limits, Setting
from poolkit.backends.gpu.runtime.sizer import Sizes, sizer
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.window import WindowProblem
from poolkit.system.critical import critical_section


class GroupTooLarge(Exception):
    """The device's compiler cannot fit a kernel's block. The program must be made with a smaller one."""


class Executable(Protocol):
    """A program that is loaded on a device. `arrays` are the operands, and `addresses` theirs."""

    def run(self, device: Any, arrays: Sequence[Any], addresses: list[int], sizes: Sizes) -> bool:
        """Queue the launches, waiting only for a check. False if that failed."""


class Runtime(Protocol):
    limits: Limits

    def load(self, program: GpuProgram, operands: Sequence[str]) -> Executable: ...


def _fixed(problem: Problem, strides: Mapping[str, Strides]) -> frozenset[str]:
    """The arguments that a kernel's text or an operand's strides depend on."""
    specs = {**problem.inputs, **problem.outputs}
    fixed = {"p"} & set(problem.constants)  # it decides the type that shares are worked out in
    for (name, _), (length, _) in problem.length_axes().items():
        if memory_order(specs[name].shape, strides[name])[0]:
            fixed.add(length)
    if isinstance(problem, WindowProblem) and all(axis.size == 1 for axis in problem.geometry.windows):
        fixed.update(problem.lengths)  # the batch joins the last dimension, which is cut into vectors
    return problem.fixed | fixed


@critical_section()
def program_for(
    problem: Problem,
    lengths: tuple[str, ...],
    strides: tuple[Strides, ...],
    limits: Limits,
    alignments: tuple[int, ...],
) -> tuple[GpuProgram, Callable[..., Sizes]]:
    """A program in which `lengths` are symbolic, and its sizer. The tuples follow the operands."""
    names = [*problem.inputs, *problem.outputs]
    setting = Setting(
        dict(zip(names, strides, strict=True)), limits, dict(zip(names, alignments, strict=False))
    )
    symbols = {name: Symbolic(problem.lengths[name], identifier(name)) for name in lengths}
    program = generate(problem._changed(symbols) if symbols else problem, setting)
    return program, sizer(program, list(problem.arguments))


class Runner:
    """A problem bound to strides and to a device. Its arguments and addresses change from call to call."""

    def __init__(self, make: Callable[..., Any], problem: Problem, runtime: Runtime) -> None:
        """`make` is `program_for`, but for the limits and alignments."""
        self._make, self._runtime = make, runtime
        self._names, self._first = [*problem.inputs, *problem.outputs], len(problem.arguments)
        # By the operands' alignments; () if all are at multiples of 16 bytes, as fresh arrays are.
        self._variants: dict[tuple[int, ...], tuple[Executable, Callable[..., Sizes]]] = {}

    @critical_section()
    def _load(self, alignments: tuple[int, ...]) -> tuple[Executable, Callable[..., Sizes]]:
        limits = self._runtime.limits
        while True:
            program, sizes = self._make(limits, alignments)
            try:
                self._variants[alignments] = self._runtime.load(program, self._names), sizes
                return self._variants[alignments]
            except GroupTooLarge:
                limits = replace(limits, threads=limits.threads // 2)

    def launch(self, device: Device, *operands: Any) -> int:
        arrays = operands[self._first :]
        addresses = list(map(device.address, arrays))
        is_odd = math.gcd(VECTOR_BYTES, *addresses) < VECTOR_BYTES
        alignments = tuple(map(alignment_of, addresses)) if is_odd else ()
        executable, sizes = self._variants.get(alignments) or self._load(alignments)
        return not executable.run(device, arrays, addresses, sizes(*operands[: self._first]))


def kernel_for(
    dialect: str,
    default_device: Callable[[], Device],
    runtime_for: Callable[[Any], Runtime],
    problem: Problem,
    strides: Mapping[str, Strides],
    device: Device | None,
) -> Kernel:
    specs, fixed = {**problem.inputs, **problem.outputs}, _fixed(problem, strides)
    steps = tuple(
        strides[name] if device else compact_strides(spec.shape, strides[name], spec.dtype.size)
        for name, spec in specs.items()
    )
    lengths = tuple(name for name, length in problem.lengths.items() if length > 1 and name not in fixed)
    make = functools.cache(functools.partial(program_for, problem, lengths, steps))
    program, _ = make(Limits() if dialect == "cuda" else Limits(capability=0), ())
    runner_for = functools.cache(lambda handle: Runner(make, problem, runtime_for(handle)))
    first, inputs = len(problem.arguments), len(problem.inputs)
    read = inputs + problem.updates

    def launch_on_copies(*operands: Any) -> int:
        device, arrays = default_device(), operands[first:]
        copies = [device.upload(array) for array in arrays[:read]]
        copies += [
            device.empty(a.shape, s, a.dtype.newbyteorder("="))
            for a, s in zip(arrays[read:], steps[read:], strict=True)
        ]
        if status := runner_for(device.handle).launch(device, *operands[:first], *copies):
            return status
        for name, array, copy in zip(specs, arrays, copies, strict=True):
            if name in problem.outputs or name in problem.mutated:
                array[...] = device.download(copy)
        return 0

    return Kernel(
        program.name,
        program.reason,
        lambda: spell("\n".join({kernel.text: None for kernel in program.kernels}), dialect),
        lambda: Program(
            functools.partial(runner_for(device.handle).launch, device) if device else launch_on_copies
        ),
        {**program.schedule, "launches": ", ".join(kernel.name for kernel in program.kernels)},
        program.declined,
        fixed,
    )
