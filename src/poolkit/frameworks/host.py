"""NumPy arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.arrays import recycling
from poolkit.arrays.layout import dense_strides, memory_order
from poolkit.dispatch.plan import execute as run
from poolkit.dispatch.plan import plan_for
from poolkit.spec.problem import Order, Problem, Shape

__all__ = ["copy", "order_of", "run", "shortcut"]

Array = NDArray[Any]


def order_of(array: Array) -> Order:
    return memory_order(array.shape, array.strides)


def copy(array: Array) -> Array:
    return array.copy("K")


def shortcut(problem: Problem, inputs: Sequence[Array], out: Array | None) -> Callable[..., Any]:
    """The least that must be done to solve a problem on the CPU."""
    arrays = inputs if out is None else [*inputs, out]
    if not all(array.dtype.isnative for array in arrays) or (out is not None and len(problem.outputs) > 1):
        return through(run, problem)
    plan = plan_for(problem, inputs, out)
    launch, makers = plan.launch, [_maker(*layout) for layout in plan.new_outputs]
    if out is not None:
        return functools.partial(_write, problem, launch)
    if len(makers) > 1:
        return lambda *inputs: tuple(plan(*inputs))
    (allocate,) = makers

    def solve_one(x: Array) -> Array:  # unpacking a tuple of one would add a tenth to a tiny pooling
        launch(x, result := allocate())
        return result

    def solve(*inputs: Array) -> Array:
        launch(*inputs, result := allocate())
        return result

    return solve_one if len(inputs) == 1 else solve


def through(run: Callable[..., Sequence[Any]], problem: Problem) -> Callable[..., Any]:
    """A shortcut that spares only the checks of the arguments."""
    count = len(problem.inputs)

    def solve(*arrays: Any) -> Any:
        outputs = run(problem, arrays[:count], *arrays[count:])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return solve


def _write(problem: Problem, launch: Callable[..., object], *arrays: Array) -> Array:
    *inputs, out = arrays
    if out.flags.writeable and not any(np.may_share_memory(array, out) for array in inputs):
        launch(*arrays)
        return out
    return run(problem, inputs, out)[0]


def _maker(shape: Shape, dtype: np.dtype[Any], order: Order) -> Callable[[], Array]:
    if math.prod(shape) * dtype.itemsize >= recycling.ALIGNED_FROM:
        return functools.partial(recycling.empty, shape, dtype, order)
    if list(order) == sorted(order) or 0 in shape:
        return functools.partial(np.empty, shape, dtype)
    strided: Callable[..., Array] = np.ndarray
    return functools.partial(strided, shape, dtype, None, 0, dense_strides(shape, dtype.itemsize, order))
