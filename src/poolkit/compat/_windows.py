"""What the classic window kernels share."""

from __future__ import annotations

from typing import Any

import numpy as np

from poolkit.calls import Call
from poolkit.coercion import as_array, spec_of
from poolkit.spec.elements import Element
from poolkit.spec.problem import Shape
from poolkit.spec.window import Pool, PoolGradient


def floats(array: Any, argument: str, ranks: tuple[int, ...], layout: str) -> tuple[Any, Shape, Element]:
    array = as_array(array, argument)
    shape, element = spec_of(array, argument)
    if len(shape) not in ranks:
        raise ValueError(f"{argument} has shape {shape}; it must be {layout}.")
    if not element.is_float:
        raise TypeError(f"{argument} holds {element}; it must hold floats. Convert it first.")
    return array, shape, element


def check_shape(array: Any, argument: str, shape: Shape) -> None:
    if tuple(array.shape) != shape:
        raise ValueError(f"{argument} has shape {tuple(array.shape)}; the forward pass gives {shape}.")


def winners(array: Any, argument: str, shape: Shape) -> tuple[Any, Element]:
    """The positions that a forward pass reported, and their type."""
    array = as_array(array, argument)
    element = spec_of(array, argument).element
    if element.family not in ("signed", "unsigned"):
        raise TypeError(f"{argument} holds {element}; it must hold the integers of the forward pass.")
    check_shape(array, argument, shape)
    return array, element


def gradient_call(pool: Pool, grad: Any, codes: Any = None, argument: str = "indices") -> Call:
    """The gradient of `pool`, in the type of its source. A maximum needs its tap numbers, `codes`."""
    problem = PoolGradient(pool, spec_of(grad, "grad").element, pool.source)
    if codes is None:
        return Call(problem, (grad,))
    # Elsewhere than on the host a check would stall the device; there a bad tap number names no tap.
    if isinstance(codes, np.ndarray) and codes.size:
        for code in (int(codes.min()), int(codes.max())):
            if not 0 <= code < pool.geometry.taps:
                raise IndexError(
                    f"{argument} holds {code}, but a window has {pool.geometry.taps} taps. "
                    "Pass what the forward pass returned, with the same window."
                )
    return Call(problem, (grad, codes), read_values=True)
