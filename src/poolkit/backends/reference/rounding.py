"""Exact numbers rounded once to a dtype."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.dtypes import DType


def exact(values: NDArray[Any]) -> NDArray[Any]:
    """Stored elements in a type that NumPy computes with: narrow floats as float32, bool as 0 and 1."""
    if values.dtype.kind == "b":
        return np.asarray(values.view(np.uint8) != 0, np.uint8)
    is_native = values.dtype.kind in "iuO" or values.dtype.itemsize >= 4
    return values if is_native else values.astype(np.float32)


def summable(values: NDArray[Any]) -> NDArray[Any]:
    """Floats as float64, and integers in a type in which no sum of them wraps."""
    values = exact(values)
    if values.dtype.kind == "f":
        return values.astype(np.float64)
    largest = max(-int(values.min(initial=0)), int(values.max(initial=0)))
    return values.astype(np.int64 if largest * values.size < 2**62 else object)


def distances(x: NDArray[Any], pivots: NDArray[Any]) -> NDArray[np.float64]:
    """x - pivots. Integers that float64 cannot hold are subtracted first."""
    wide = object if pivots.dtype.kind in "iu" and pivots.itemsize == 8 else np.float64
    return np.asarray(x.astype(wide) - pivots.astype(wide), np.float64)


def rounded(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Floats or integers of any size as `dtype`: halves go to even, integers saturate and take NaN as 0."""
    values = exact(values)
    if values.dtype.kind != "f" and not dtype.is_float:
        return _saturated(values, dtype)
    if values.dtype.kind != "f":
        values = quotients(values, np.array(1), dtype)
    if dtype.is_narrow_float:
        # ml_dtypes goes through float32, which can round a second time.
        smallest_exponent = 3 - (1 << (dtype.bits - dtype.mantissa - 2))
        last_place = np.maximum(np.frexp(values)[1], smallest_exponent) - 1 - dtype.mantissa
        values = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place).astype(np.float32)
    if dtype.is_float:
        return values.astype(dtype.numpy)
    whole = np.rint(np.where(np.isnan(values), 0, np.maximum(values.astype(np.float64), dtype.lowest)))
    overflows = whole >= float(dtype.highest + 1)
    highest = np.array(dtype.highest, dtype.numpy)
    return np.where(overflows, highest, np.where(overflows, 0, whole).astype(dtype.numpy))


def divided(totals: NDArray[Any], divisors: NDArray[Any]) -> NDArray[Any]:
    """Integers over positive integers, rounded half to even."""
    quotients, twice_remainders = totals // divisors, totals % divisors * 2
    return np.asarray(quotients + (twice_remainders + quotients % 2 > divisors))


def quotients(totals: NDArray[Any], divisors: NDArray[Any], dtype: DType) -> NDArray[np.float64]:
    """Integers over positive integers, as floats that `rounded` turns into the nearest float `dtype`."""
    totals, divisors = np.broadcast_arrays(totals, divisors)
    found = np.asarray(totals.astype(np.float64) / divisors.astype(np.float64))
    for place in map(tuple, np.argwhere((np.abs(found * divisors) >= 2**52) | (divisors >= 2**26))):
        true = Fraction(int(totals[place]), int(divisors[place]))
        found[place] = nearest = float(true)
        # Of the two neighbours, the odd one can never be taken for a tie of a narrower type.
        if dtype.size < 8 and nearest != true and nearest / math.ulp(nearest) % 2 == 0:
            found[place] = math.nextafter(nearest, math.inf if true > nearest else -math.inf)
    return found


def _saturated(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    low, high = dtype.lowest, dtype.highest
    if values.dtype.kind != "O":
        limits = np.iinfo(values.dtype)
        low, high = max(low, limits.min), min(high, limits.max)
    return np.asarray(np.clip(values, low, high), values.dtype).astype(dtype.numpy)
