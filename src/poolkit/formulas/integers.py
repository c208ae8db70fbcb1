"""Finishing an integer sum: one rounding to a float, or none on the way to an integer."""

from __future__ import annotations

from poolkit.formulas.convert import narrow
from poolkit.formulas.emitter import F64, I64, U64, Emitter, Value
from poolkit.formulas.monoids import State
from poolkit.spec.dtypes import FLOAT64, DType


def short_mean(total: Value, count: int) -> Value:
    """An unsigned total over a constant, rounded half to even. It compiles to a narrow multiply."""
    raised = total + count // 2
    mean = raised // count
    return mean if count % 2 else mean - ((mean * count).eq(raised).to(mean.type) & mean)


def _as_word(whole: Value) -> Value:
    """A whole F64 modulo 2**64. Adding a large constant leaves an integer in the lowest bits of a float."""
    whole -= whole.k.call("rint", whole * 2.0**-64) * 2.0**64
    upper = whole + 1.5 * 2.0**84
    lower = whole - (upper - 1.5 * 2.0**84) + 1.5 * 2.0**52
    return (upper.view(U64) << 32) + lower.view(U64) - 0x4338_0000_0000_0000


def long_to_float(k: Emitter, total: State, divisor: Value | None, result: DType) -> Value:
    """total / divisor (a positive integer) as an F64 that `narrow` turns into the nearest `result`.

    For a narrower result it is rounded to odd (Boldo and Melquiond), which a second rounding cannot spoil.
    """
    low, high = total
    whole = k.constant(1, I64) if divisor is None else divisor

    # A float gives the leading bits. What they leave over fits one word, so it is found exactly.
    estimate = (high + (low >> 63).view(I64)).to(F64) * 2.0**64 + low.view(I64).to(F64)
    leading = k.select(abs(estimate) < 2.0**53, 0, k.call("rint", estimate * (1 / whole.to(F64))))
    rest = (low - _as_word(leading) * whole.to(U64)).view(I64).to(F64) / whole.to(F64)
    nearest = leading + rest
    if result == FLOAT64:
        return nearest
    error, bits = rest - (nearest - leading), nearest.view(I64)
    is_too_far = (error < 0) ^ (nearest < 0)
    return k.select(error.eq(0), bits, (bits - is_too_far.to(I64)) | 1).view(F64)


def long_to_integer(k: Emitter, total: State, divisor: Value | None, result: DType) -> Value:
    """total / divisor (a positive I64), rounded half to even and saturated, as `result` is stored."""
    low, high = total
    negative = high < 0
    magnitude, high = k.select(negative, -low, low), k.select(negative, ~high + low.eq(0).to(I64), high)
    overflows = high.ne(0)
    if divisor is not None:
        overflows = high >= divisor
        # A float gives the leading bits. What they leave over fits one word, and is divided exactly.
        estimate = (high.to(F64) * 2.0**64 + magnitude.to(F64)) / divisor.to(F64)
        leading = k.minimum(estimate * (1 - 2.0**-50), 2.0**64 - 2048).to(U64)
        unsigned = divisor.view(U64)
        rest = magnitude - leading * unsigned
        quotient, twice_remainder = leading + rest // unsigned, rest % unsigned * 2
        rounds_up = twice_remainder + (quotient & 1) > unsigned
        overflows |= rounds_up & quotient.eq(-1)
        magnitude = quotient + rounds_up.to(U64)
    magnitude = k.select(overflows, -1, magnitude)
    below_zero = narrow(k, (-k.minimum(magnitude, 2**63)).view(I64), result)
    return k.select(negative, below_zero, narrow(k, magnitude, result))
