"""What the classic window kernels share."""

from __future__ import annotations

from typing import Any

import numpy as np

from poolkit.api.coercion import as_array, spec_of
from poolkit.dispatch.call import Call
from poolkit.spec.dtypes import DType
from poolkit.spec.problem import Shape
from poolkit.spec.window import Pool, PoolGradient


def floats(array: Any, argument: str, ranks: tuple[int, ...], layout: str) -> tuple[Any, Shape, DType]:
    array = as_array(array, argument)
    shape, dtype = spec_of(array, argument)
    if len(shape) not in ranks:
        raise ValueError(f"{argument} has shape {shape}; it must be {layout}.")
    if not dtype.is_float:
        raise TypeError(f"{argument} holds {dtype}; it must hold floats. Convert it first.")
    return array, shape, dtype


def check_shape(array: Any, argument: str, shape: Shape) -> None:
    if tuple(array.shape) != shape:
        raise ValueError(f"{argument} has shape {tuple(array.shape)}; the forward pass gives {shape}.")


def winners(array: Any, argument: str, shape: Shape) -> tuple[Any, DType]:
    """The positions that a forward pass reported, and their type."""
    array = as_array(array, argument)
    dtype = spec_of(array, argument).dtype
    if dtype.family not in ("signed", "unsigned"):
        raise TypeError(f"{argument} holds {dtype}; it must hold the integers of the forward pass.")
    check_shape(array, argument, shape)
    return array, dtype


def gradient_call(pool: Pool, grad: Any, argmax: Any = None, argument: str = "indices") -> Call:
    """The gradient of `pool`, in the type of its source. A maximum needs its tap numbers, `argmax`."""
    problem = PoolGradient(pool, spec_of(grad, "grad").dtype, pool.source)
    if argmax is None:
        return Call(problem, (grad,))
    # Elsewhere than on the host a check would stall the device; there a bad tap number names no tap.
    if isinstance(argmax, np.ndarray) and argmax.size:
        for tap_number in (int(argmax.min()), int(argmax.max())):
            if not 0 <= tap_number < pool.geometry.taps:
                raise IndexError(
                    f"{argument} holds {tap_number}, but a window has {pool.geometry.taps} taps. "
                    "Pass what the forward pass returned, with the same window."
                )
    return Call(problem, (grad, argmax), read_values=True)
