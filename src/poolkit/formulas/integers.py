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


def _sign_and_magnitude(k: Emitter, total: State) -> tuple[Value, Value, Value]:
    low, high = total
    negative = high < 0
    return negative, k.select(negative, -low, low), k.select(negative, ~high + low.eq(0).to(I64), high)


def long_to_float(k: Emitter, total: State, divisor: Value | None, result: DType) -> Value:
    """total / divisor (a positive I64) as an F64 that `narrow` turns into the nearest `result`.

    For a narrower result it is rounded to odd (Boldo and Melquiond), which a second rounding cannot spoil.
    """
    negative, low, high = _sign_and_magnitude(k, total)

    def divided(value: Value) -> Value:
        return value if divisor is None else value / divisor.to(F64)

    # A float gives the leading bits. What they leave over fits one word, so it is found exactly.
    estimate = high.to(F64) * 2.0**64 + low.to(F64)
    leading = k.select(estimate < 2.0**53, 0, k.call("floor", divided(estimate)))
    word = (leading - k.call("floor", leading * 2.0**-64) * 2.0**64).to(U64)
    rest = divided((low - (word if divisor is None else word * divisor.view(U64))).view(I64).to(F64))
    magnitude = leading + rest
    if result != FLOAT64:
        error, bits = rest - (magnitude - leading), magnitude.view(I64)
        magnitude = k.select(error.eq(0), bits, (bits - (error < 0).to(I64)) | 1).view(F64)
    return k.select(negative, -magnitude, magnitude)


def long_to_integer(k: Emitter, total: State, divisor: Value | None, result: DType) -> Value:
    """total / divisor (a positive I64), rounded half to even and saturated, as `result` is stored."""
    negative, magnitude, high = _sign_and_magnitude(k, total)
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
