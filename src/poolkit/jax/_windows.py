"""Pooling as in `flax.linen`: channels last, strides of 1, and an average that counts its padding."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from poolkit.api import pool
from poolkit.jax._choice import ours_on_cpu

Padding = str | Sequence[Sequence[int]]
Sizes = tuple[int, ...]

_MONOIDS = {"max": (-math.inf, lax.max), "min": (math.inf, lax.min), "avg": (0.0, lax.add)}


def max_pool(
    inputs: Any, window_shape: Sequence[int], strides: Sequence[int] | None = None, padding: Padding = "VALID"
) -> Any:
    """`flax.linen.max_pool`.

    Args:
        inputs: Any batch axes, then an axis for each of `window_shape`, then the features.
        strides: By default 1 along each axis.
        padding: "VALID", "SAME", "SAME_LOWER", or a (before, after) pair for each axis.
    """
    return _pool("max", inputs, window_shape, strides, padding)


def min_pool(
    inputs: Any, window_shape: Sequence[int], strides: Sequence[int] | None = None, padding: Padding = "VALID"
) -> Any:
    """`flax.linen.pooling.min_pool`. Arguments are as for `max_pool`."""
    return _pool("min", inputs, window_shape, strides, padding)


def avg_pool(
    inputs: Any,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> Any:
    """`flax.linen.avg_pool`. Arguments are as for `max_pool`, and:

    Args:
        count_include_pad: Divide by the whole window, and not by the elements in it.
    """
    return _pool("avg", inputs, window_shape, strides, padding, bool(count_include_pad))


def _pool(op: str, x: Any, window: Any, strides: Any, padding: Padding, counts_padding: bool = True) -> Any:
    window = tuple(map(operator.index, window))
    strides = tuple(map(operator.index, strides or (1,) * len(window)))
    if jnp.ndim(x) <= len(window):
        raise ValueError(
            f"{op}_pool: inputs has shape {jnp.shape(x)}. It needs an axis for each of "
            f"window_shape={window}, and then one of features."
        )
    if len(strides) != len(window):
        raise ValueError(
            f"{op}_pool: strides={strides} must have an entry for each of window_shape={window}."
        )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(jnp.shape(x)[-1 - len(window) : -1], window, strides, padding)
    pairs = tuple(map(tuple, padding))
    if [len(pair) for pair in pairs] != [2] * len(window):
        raise ValueError(f"{op}_pool: padding={pairs} must have a pair for each of window_shape={window}.")
    return _compiled(x, op, window, strides, pairs, counts_padding)


@functools.partial(jax.jit, static_argnums=range(1, 6))
def _compiled(
    x: Any, op: str, window: Sizes, strides: Sizes, padding: tuple[Sizes, ...], counts_padding: bool
) -> Any:
    def reduced(x: Any) -> Any:
        def per_axis(pooled: tuple[Any, ...], other: Any) -> tuple[Any, ...]:
            return (*[other] * (x.ndim - len(window) - 1), *pooled, other)

        geometry = per_axis(window, 1), per_axis(strides, 1), per_axis(padding, (0, 0))
        return lax.reduce_window(x, *_MONOIDS[op], *geometry)

    def theirs(x: Any) -> Any:
        if op != "avg":
            return reduced(x)
        ones = (*x.shape[-1 - len(window) : -1], 1)
        return reduced(x) / (math.prod(window) if counts_padding else reduced(jnp.ones(ones)))

    def ours(x: Any) -> Any:
        options: dict[str, Any] = {"axes": tuple(range(-1 - len(window), -1)), "stride": strides}
        if op == "avg":
            options |= {"divisor": "window", "fill": 0} if counts_padding else {"fill": math.nan}
            options["dtype"] = jax.eval_shape(theirs, x).dtype
        return getattr(pool, f"{op}_pool")(x, window, padding=padding, **options)

    crops = any(isinstance(pad, int) and pad < 0 for pair in padding for pad in pair)
    return theirs(x) if crops or not window else ours_on_cpu(ours, theirs, x)
