"""Which framework a kind of array belongs to. Each is imported when one of its arrays is first seen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from poolkit.spec.problem import Order, Problem
from poolkit.system.critical import import_module


class Binding(NamedTuple):
    """A problem made ready for arrays of some kind and layout, with any arguments of the same classes."""

    run: Callable[..., Sequence[Any]]  # from the problem's arguments, inputs and any `out` to its outputs
    fixed: frozenset[str] = frozenset()  # the arguments that must keep their values


# Each takes a problem, its inputs, `out`, and a wish for the outputs' memory order. `out` is given whenever
# the problem `updates`: a framework of immutable arrays then returns a new array, and else refuses `out`.
Bind = Callable[[Problem, Sequence[Any], Any, Order | None], Binding]
Solve = Callable[[Problem, Sequence[Any], Any, Order | None], Sequence[Any]]


class Framework(Protocol):
    """The module `poolkit.frameworks.<name>` is one of these. NumPy arrays may be mixed with its own."""

    bind: Bind

    def layout_reader(self, kind: type) -> Callable[[Any], tuple[Any, ...] | None] | None:
        """For arrays of one class: what gives the shape, and then all else that `bind` depends on.

        Either may give None, and the call is then checked and bound afresh. So may the module's
        `current_mode()`, if it has one, which is asked once for each call. Otherwise that gives a constant
        tuple of getters for all that a DLTensor does not say, so that arrays can be read natively.
        """

    def order_of(self, array: Any) -> Order | None:
        """The memory order, where the framework has such a thing."""

    def copy(self, array: Any) -> Any:
        """An array that later writes to this one do not change, and that may itself be updated."""


# By the top-level package that defines an array's class or one of its bases.
_MODULES = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "dask": "dask",
    "cupy": "device",
    "pyopencl": "device",
}


def framework_named(name: str) -> Framework:
    return cast(Framework, import_module(f"poolkit.frameworks.{name}"))


@functools.lru_cache(maxsize=256)
def framework_of_type(kind: type) -> Framework | None:
    """None for NumPy arrays, and for anything that has to be converted to one first."""
    if kind.__module__ == "poolkit.arrays.cuda.foreign":
        return framework_named("device")
    if issubclass(kind, list | tuple):  # a framework has these too, such as torch.Size
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((framework_named(_MODULES[name]) for name in packages if name in _MODULES), None)


def framework_of(arrays: Iterable[Any], default: Framework | None = None) -> Framework:
    found = {framework_of_type(type(array)): array for array in arrays}  # type: ignore[arg-type]
    found.pop(None, None)
    if len(found) > 1:
        kinds = " and ".join(f"{type(a).__module__}.{type(a).__name__}" for a in found.values())
        raise TypeError(f"one call cannot mix arrays of {kinds}. Convert them to one kind first.")
    return next(iter(found), default) or framework_named("host")


def solve_with(
    bind: Bind, problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None
) -> Sequence[Any]:
    """Bind and run, once."""
    arrays = inputs if out is None else (*inputs, out)
    return bind(problem, inputs, out, order).run(*problem.arguments.values(), *arrays)


def bind_to(solve: Solve, problem: Problem, inputs: Sequence[Any], out: Any, order: Order | None) -> Binding:
    """Settle nothing beforehand: `solve` gets the whole problem at every call."""
    first, end = len(problem.arguments), len(problem.arguments) + len(inputs)

    def run(*operands: Any) -> Sequence[Any]:
        given = problem.given(operands[:first])
        return solve(given, operands[first:end], operands[end] if len(operands) > end else None, order)

    return Binding(run)
