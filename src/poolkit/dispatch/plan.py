"""A problem bound to strides, to a kernel and to the memory that its arrays live in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from poolkit.arrays.device import Device
from poolkit.arrays.layout import dense_strides, may_overlap_itself, memory_order
from poolkit.arrays.memory import Memory
from poolkit.backends.bad_indices import raise_for_bad_indices
from poolkit.backends.base import Program
from poolkit.backends.choice import PLANNED_BY_OCTAVES, backend_named
from poolkit.dispatch import native
from poolkit.dispatch.cache import cached
from poolkit.dispatch.frameworks import Binding, Solve, bind_to
from poolkit.spec.problem import Order, Problem, Strides
from poolkit.system.critical import critical_section


class Plan:
    """It serves every problem whose arguments round to those of its own, but for those that are `fixed`."""

    @critical_section()
    def __init__(
        self,
        problem: Problem,
        fixed: frozenset[str],
        strides: dict[str, Strides],
        backend: str,
        memory: Memory,
        has_out: bool,
    ) -> None:
        self.problem, self.memory, self._strides, self._has_out = problem, memory, strides, has_out
        self.kernel = backend_named(backend).prepare(
            problem, strides, memory if isinstance(memory, Device) else None
        )
        self.fixed = fixed | self.kernel.fixed
        self._run: Callable[..., Sequence[Any]] | None = None

    @critical_section()
    def load(self) -> Program:
        return self.kernel.load()

    @property
    def binding(self) -> Binding:
        """No input may overlap `out`; see `guarded`."""
        if self._run is None:
            outputs, program = list(self.problem.outputs), self.load()
            launch = program.launch if program.is_serial else self.memory.launcher(program.launch)
            allocators = tuple(map(self._allocator, outputs[self._has_out :]))
            self._run = native.builtin("run", (allocators, launch, self._report, self._has_out))
        return Binding(self._run, self.fixed)

    def guarded(self, problem: Problem, inputs: Sequence[Any], out: Any, solve: Solve) -> Binding:
        """The binding, which leaves to `solve` the calls whose `out` cannot be written in place."""
        if out is None:
            return self.binding
        first, can_write = len(problem.arguments), self.memory.can_write
        direct, careful = self.binding.run, bind_to(solve, problem, inputs, out, None).run
        mutated = [(name, first + list(problem.inputs).index(name)) for name in problem.mutated]

        def run(*operands: Any) -> Sequence[Any]:
            for name, at in mutated:
                if not can_write(operands[at], operands[first:at] + operands[at + 1 :]):
                    raise ValueError(f"{name} is read-only, or overlaps another argument. Pass a copy.")
            return (direct if can_write(operands[-1], operands[first:-1]) else careful)(*operands)

        return Binding(run, self.fixed)

    def _allocator(self, output: str) -> tuple[Callable[..., Any], tuple[Any, ...], int | None]:
        """A function, its arguments, and the position of the operand that is the first size, if any."""
        shape, dtype = self.problem.outputs[output]
        empty, details = self.memory.allocator(shape, self._strides[output], dtype.numpy)
        length, _ = self.problem.length_axes().get((output, 0), (None, 0))
        at = None if length is None or length in self.fixed else list(self.problem.arguments).index(length)
        return empty, (tuple(shape), *details), at

    def _report(self, *operands: Any) -> NoReturn:
        first = len(self.problem.arguments)
        arrays = dict(zip(self.problem.inputs, operands[first:], strict=False))
        raise_for_bad_indices(
            self.problem.given(operands[:first]), lambda name: self.memory.download(arrays[name])
        )


def plan_for(
    problem: Problem,
    backend: str,
    memory: Memory,
    input_strides: Sequence[Strides],
    out_strides: Strides | None = None,
    order: Order | None = None,
) -> Plan:
    """`order` is the memory order of new outputs; by default they follow `out` or the first input."""
    rounding = functools.partial(problem.rounded, by_octaves=backend in PLANNED_BY_OCTAVES)

    def shared(strides: dict[str, Strides], fixed: frozenset[str]) -> Plan:
        rounded, setting = rounding(fixed), (backend, memory, out_strides is not None)
        key = Plan, rounded, fixed, *strides.values(), *setting
        plan = cached(key, lambda: Plan(rounded, fixed, strides, *setting))
        return plan if rounding(plan.fixed) == rounded else shared(strides, plan.fixed)

    def choose() -> Plan:
        strides = _lay_out(problem, input_strides, out_strides, order)
        # Unless it is outermost, a length takes part in the strides of what is written.
        inner = [
            name
            for name, (shape, _) in problem.outputs.items()
            if any(memory_order(shape, strides[name])[:1])
        ]
        lengths = (length for (name, _), (length, _) in problem.length_axes().items() if name in inner)
        return shared(strides, problem.fixed.union(lengths))

    return cached((problem, backend, memory, *input_strides, out_strides, order), choose)


def _lay_out(
    problem: Problem, input_strides: Sequence[Strides], out_strides: Strides | None, order: Order | None
) -> dict[str, Strides]:
    """Every operand's strides."""
    strides = dict(zip(problem.inputs, input_strides, strict=True))
    first_input, (result, (shape, dtype)) = (
        next(iter(problem.inputs.values())),
        next(iter(problem.outputs.items())),
    )
    if out_strides is not None:
        if may_overlap_itself(shape, out_strides, dtype.size):
            raise ValueError(
                f"the array to write overlaps itself (shape {shape}, strides {out_strides}). Pass a copy."
            )
        strides[result], order = out_strides, memory_order(shape, out_strides)
    elif order is None:
        order = problem.result_order(memory_order(first_input.shape, input_strides[0]))
    for name, (shape, dtype) in problem.outputs.items():
        if math.prod(filter(None, shape)) * dtype.size >= 2**63:
            raise ValueError(f"no memory can hold a result of shape {shape}. Check the sizes and padding.")
        own_order = order if order is not None and len(order) == len(shape) else None
        strides.setdefault(name, dense_strides(shape, dtype.size, own_order))
    return strides
