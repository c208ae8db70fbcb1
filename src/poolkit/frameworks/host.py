"""NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from poolkit.arrays.layout import memory_order
from poolkit.arrays.memory import HOST, READ_ONLY
from poolkit.backends.choice import chosen_backend
from poolkit.dispatch.frameworks import Binding, bind_to
from poolkit.dispatch.plan import Plan, plan_for
from poolkit.frameworks.staging import solve_staged
from poolkit.spec.problem import Order, Problem

Array = NDArray[Any]


def bind(problem: Problem, inputs: Sequence[Array], out: Array | None, order: Order | None) -> Binding:
    if all(array.dtype.isnative for array in (inputs if out is None else (*inputs, out))):
        return _plan(problem, inputs, out, order).guarded(problem, inputs, out, solve)
    return bind_to(solve, problem, inputs, out, order)


def solve(
    problem: Problem, inputs: Sequence[Array], out: Array | None = None, order: Order | None = None
) -> list[Array]:
    """In any byte order and overlap. The first output is `out` if that is given."""
    if out is not None and not out.flags.writeable:
        raise ValueError(READ_ONLY)
    made = solve_staged(_solve_in_place, problem, inputs, out, order if out is None else None)
    return made if out is None else [out, *made]


def _solve_in_place(
    problem: Problem, inputs: Sequence[Array], out: Array | None, order: Order | None
) -> list[Array]:
    given = [] if out is None else [out]
    outputs = _plan(problem, inputs, out, order).binding.run(*problem.arguments.values(), *inputs, *given)
    return list(outputs[len(given) :])


def _plan(problem: Problem, inputs: Sequence[Array], out: Array | None, order: Order | None) -> Plan:
    strides, out_strides = [array.strides for array in inputs], None if out is None else out.strides
    return plan_for(problem, chosen_backend.get() or "cpu", HOST, strides, out_strides, order)


def layout_reader(kind: type) -> None:
    """The key builder reads NumPy's arrays itself."""


def order_of(array: Array) -> Order:
    return memory_order(array.shape, array.strides)


def copy(array: Array) -> Array:
    return array.copy("K")
