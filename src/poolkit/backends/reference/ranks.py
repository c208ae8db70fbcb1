"""Quantiles and modes of listed windows, by sorting each list."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.reference.rounding import divided, exact
from poolkit.spec.window import Pool

Array = NDArray[Any]


class Quantiles(NamedTuple):
    values: Array
    lower: Array  # the places in each list of the two elements used
    upper: Array
    fractions: Array  # the share of the second


def _at(lists: Array, places: Array) -> Array:
    return np.take_along_axis(lists, places[..., None], -1)[..., 0]


def quantiles(problem: Pool, stored: Array, present: Array) -> Quantiles:
    x = exact(stored)
    place = np.maximum(present.sum(-1) - 1, 0) * problem.q
    rounding = {"higher": np.ceil, "nearest": np.rint}.get(problem.method, np.floor)
    low = rounding(place).astype(np.int64)
    high = np.ceil(place).astype(np.int64) if problem.op == "quantile" else low
    fractions = place - low if problem.method == "linear" else (high - low) / 2

    # Equal elements rank in window order. Only the value tells the two zeros apart.
    order = np.lexsort((x, ~present))
    ascending = np.take_along_axis(x, np.lexsort((~np.signbit(x), x, ~present)), -1)
    is_nan = present & (x != x)
    has_nan, last_nan = is_nan.any(-1), x.shape[-1] - 1 - is_nan[..., ::-1].argmax(-1)
    values = _at(ascending, low)
    if problem.op == "quantile":
        values = _between(problem, values, _at(ascending, high), fractions)
    return Quantiles(
        np.where(has_nan, np.nan, values) if problem.source.is_float else values,
        np.where(has_nan, last_nan, _at(order, low)),
        np.where(has_nan, last_nan, _at(order, high)),
        np.where(has_nan, 0, fractions),
    )


def _between(problem: Pool, low: Array, high: Array, t: Array) -> Array:
    if low.dtype.kind != "f" and low.itemsize == 8 and not (problem.result.is_float or problem.post):
        a, b = low.astype(object), high.astype(object)
        steps = np.frompyfunc(int, 1, 1)(np.rint((a % 2).astype(float) + (b - a).astype(float) * t))
        return np.where(t == 0.5, divided(a + b, np.array(2, object)), np.minimum(a - a % 2 + steps, b))
    a, b = low.astype(np.float64), high.astype(np.float64)
    middle = np.where(np.isfinite(a + b), (a + b) / 2, a / 2 + b / 2)
    between = np.where(t < 0.5, a + (b - a) * t, b - (b - a) * (1 - t))
    between = np.where(np.isfinite(b - a), between, a * (1 - t) + b * t)
    return np.where(t == 0, a, np.where(t == 0.5, middle, between))


def modes(stored: Array, present: Array) -> Array:
    """The end of the first of the longest runs in each sorted list."""
    order = np.lexsort((exact(stored), ~present))
    x, places = np.take_along_axis(exact(stored), order, -1), np.arange(stored.shape[-1])
    starts = np.maximum.accumulate(np.where(x != np.roll(x, 1, -1), places, 0), -1)
    return _at(x, np.where(np.take_along_axis(present, order, -1), places - starts, -1).argmax(-1))
