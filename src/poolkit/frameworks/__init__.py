"""How a problem runs on each kind of array. A framework is loaded when one of its arrays is first seen."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from poolkit.frameworks import host
from poolkit.spec.problem import Order, Problem
from poolkit.system.critical import import_module


class Framework(Protocol):
    """The module `poolkit.frameworks.<name>` is one of these. NumPy arrays may be mixed with its own."""

    def run(
        self, problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None
    ) -> Sequence[Any]:
        """The outputs, as this framework's arrays. `order` is a wish for their memory order.

        `out` is given whenever `problem.updates`. A framework of immutable arrays then reads it and
        returns a new array; otherwise it refuses `out`.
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
HOST = cast(Framework, host)

# By exact type, a key that is equal for the arrays that one shortcut serves, or None if an array must go
# through `run`. These frameworks offer `shortcut(problem, inputs, out)`: a function from such inputs and any
# `out` to the one output, or to a tuple of several.
LAYOUT_KEYS: dict[type, Callable[[Any], Hashable]] = {
    np.ndarray: operator.attrgetter("shape", "strides", "dtype")
}

# The public functions by name, for a tracer that records a call whole and replays it later.
OPERATIONS: dict[str, Callable[..., Any]] = {}


@functools.lru_cache(maxsize=256)
def framework_of_type(kind: type) -> Framework | None:
    """None for anything that has to be converted to a NumPy array first."""
    if kind.__module__ == "poolkit.arrays.cuda.foreign":
        return cast(Framework, import_module("poolkit.frameworks.device"))
    if issubclass(kind, list | tuple):  # a framework has these too, such as torch.Size
        return None
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _MODULES:
            return cast(Framework, import_module(f"poolkit.frameworks.{_MODULES[package]}"))
    return None


def framework_of(arrays: Iterable[Any]) -> Framework:
    found = {framework_of_type(type(array)): array for array in arrays}  # type: ignore[arg-type]
    found.pop(None, None)
    if len(found) > 1:
        kinds = " and ".join(f"{type(a).__module__}.{type(a).__name__}" for a in found.values())
        raise TypeError(f"one call cannot mix arrays of {kinds}. Convert them to one kind first.")
    return next(iter(found), None) or HOST
