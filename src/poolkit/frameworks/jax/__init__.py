"""JAX arrays. Concrete ones on the CPU run at once on their own memory; traced ones become a primitive."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from poolkit.backends.choice import chosen_backend
from poolkit.dispatch.frameworks import bind_to
from poolkit.frameworks import host
from poolkit.frameworks.elementwise import Elementwise
from poolkit.frameworks.immutable import check_out
from poolkit.frameworks.jax import primitive
from poolkit.frameworks.jax.narrowing import narrowed, narrowed_array
from poolkit.spec.problem import Order, Problem


def solve(problem: Problem, inputs: Sequence[Any], out: Any = None, order: Order | None = None) -> list[Any]:
    check_out(problem, out, "JAX")
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        problem = narrowed(problem)
        named = zip(problem.inputs, inputs, strict=True)
        inputs = [narrowed_array(array, name, name in problem.differentiable) for name, array in named]
    operands = [*inputs, *([out] if problem.updates else [])]
    if all(_is_in_host_memory(operand) for operand in operands):
        return _run_on_host(problem, operands)
    return primitive.bind(
        problem, chosen_backend.get() or "cpu", [_as_operand(operand) for operand in operands]
    )


bind = functools.partial(bind_to, solve)
elementwise = Elementwise(
    jnp.exp,
    lambda array, dtype: array.astype(jax.dtypes.canonicalize_dtype(dtype.numpy)),
    jax.lax.stop_gradient,
)


def layout_reader(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    return operator.attrgetter("shape", "dtype") if kind.__name__ == "ArrayImpl" else None


def order_of(array: Any) -> None:
    return None


def copy(array: Any) -> Any:
    return jnp.asarray(array)


def _is_in_host_memory(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return True
    if isinstance(array, jax.core.Tracer):
        return False
    device, *others = array.devices()
    return device.platform == "cpu" and not others


def _run_on_host(problem: Problem, operands: Sequence[Any]) -> list[Any]:
    """Needs no XLA compilation, and raises poolkit's own errors."""
    arrays = [np.asarray(operand) for operand in operands]
    old = arrays.pop().copy() if problem.updates else None
    rank = len(next(iter(problem.outputs.values())).shape)
    outputs = host.solve(problem, arrays, old, tuple(range(rank)))
    committed = (each.sharding for each in operands if isinstance(each, jax.Array) and each.committed)
    place = next(committed, None)
    if place is not None:
        (place,) = place.device_set
    return [jax.device_put(output, place, may_alias=True) for output in outputs]


def _as_operand(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    # The primitive broadcasts axes of length 1 by itself.
    compact = array[(..., *(slice(None if stride else 1) for stride in array.strides))]
    return jnp.asarray(compact.astype(compact.dtype.newbyteorder("="), copy=False))
