"""Conversions in registers between stored elements and arithmetic types.

Every narrowing rounds once, half to even. Floats overflow as in ml_dtypes: to infinity, or to NaN in the
one type without an infinity. Integers saturate and take NaN as 0; bool is the integers 0 and 1.
"""

from __future__ import annotations

from poolkit.formulas.emitter import F32, I32, TRUTH, U8, U16, U32, Emitter, ScalarType, Value, storage
from poolkit.spec.dtypes import BFLOAT16, BOOL, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64, DType


def widen(k: Emitter, value: Value, dtype: DType, ty: ScalarType) -> Value:
    """A stored element as `ty`, which is a float type or an integer type that holds the value."""
    if dtype == BOOL:
        value = k.minimum(value, 1)  # NumPy reads any non-zero byte as true
    elif dtype.is_narrow_float:
        value = _decode(k, value, dtype)
    elif ty.is_float and dtype.size < 4:
        value = value.to(I32)  # the one integer type that every processor converts in a single step
    return value.to(ty)


def narrow(k: Emitter, value: Value, dtype: DType) -> Value:
    """A value of any type, rounded to `dtype` and ready to store."""
    if value.type == TRUTH:
        value = value.to(U8)
    if not dtype.is_float:
        return (_round_to_integer if value.type.is_float else _saturate)(k, value, dtype)
    if not dtype.is_narrow_float:
        return value.to(storage(dtype))
    if not value.type.is_float:
        # Past 2**24, where float32 starts to round, only bfloat16 has not overflowed.
        value = (_shorten(k, value) if dtype == BFLOAT16 else value).to(F32)
    return _encode(k, value, dtype)


def convert(k: Emitter, value: Value, source: DType, target: DType) -> Value:
    """One stored element as another, rounded once."""
    if source == target:
        return value
    return narrow(k, widen(k, value, source, exact_type(source)), target)


def exact_type(dtype: DType) -> ScalarType:
    """The narrowest arithmetic type that holds every value of `dtype`."""
    return F32 if dtype.is_narrow_float else storage(dtype)


def float_dtype(ty: ScalarType) -> DType:
    """The dtype whose storage is this float type."""
    return FLOAT32 if ty == F32 else FLOAT64


def exponent_bias(dtype: DType) -> int:
    return (1 << (dtype.bits - dtype.mantissa - 2)) - 1


def _overflow_code(dtype: DType) -> int:
    """The magnitude bits that follow the largest finite value: infinity, or else NaN."""
    all_ones = (1 << (dtype.bits - 1)) - 1
    return all_ones >> dtype.mantissa << dtype.mantissa if dtype.has_infinity else all_ones


def _decode(k: Emitter, bits: Value, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        return (bits.to(U32) << 16).view(F32)
    if dtype == FLOAT8_E5M2:  # the upper half of a float16
        return _decode(k, bits.to(U16) << 8, FLOAT16)
    if dtype == FLOAT16 and (native := k.half_to_float(bits)) is not None:
        return native
    code = bits.to(I32)
    magnitude = code & ((1 << (dtype.bits - 1)) - 1)
    aligned = magnitude << (FLOAT32.mantissa - dtype.mantissa)
    normal = aligned + ((exponent_bias(FLOAT32) - exponent_bias(dtype)) << FLOAT32.mantissa)
    # Through an integer, since arithmetic on float32's own subnormals is slow or flushed on some devices.
    subnormal = (magnitude.to(F32) * 2.0 ** (1 - exponent_bias(dtype) - dtype.mantissa)).view(I32)
    finite = k.select(magnitude < (1 << dtype.mantissa), subnormal, normal)
    result = k.select(magnitude < _overflow_code(dtype), finite, aligned | _overflow_code(FLOAT32))
    return (result.view(U32) | ((code ^ magnitude).view(U32) << (32 - dtype.bits))).view(F32)


def _encode(k: Emitter, value: Value, dtype: DType) -> Value:
    if value.type == F32 and dtype == FLOAT16 and (native := k.float_to_half(value)) is not None:
        return native
    wide = float_dtype(value.type)
    signed, unsigned = value.type.signed, value.type.unsigned
    dropped = wide.mantissa - dtype.mantissa
    quiet_nan = _overflow_code(dtype) | (1 << (dtype.mantissa - 1))
    if wide == FLOAT32 and dtype == BFLOAT16:  # one exponent range, so only the fraction changes
        return k.select(value.is_nan(), quiet_nan, _shift_to_even(value.view(U32), dropped)).to(U16)

    size = abs(value)
    rebias = (exponent_bias(wide) - exponent_bias(dtype)) << wide.mantissa
    normal = _shift_to_even(size.view(unsigned) - rebias, dropped).view(signed)
    # Next to `anchor`, floats are spaced as the element's subnormals are, so the addition does the rounding.
    smallest_normal = 2.0 ** (1 - exponent_bias(dtype))
    anchor = k.constant(smallest_normal * 2.0**dropped, value.type)
    subnormal = (size + anchor).view(signed) - anchor.view(signed)
    code = k.select(size < smallest_normal, subnormal, k.minimum(normal, _overflow_code(dtype)))
    code = k.select(value.is_nan(), quiet_nan, code)
    sign = (value.view(unsigned) >> (wide.bits - dtype.bits)) & (1 << (dtype.bits - 1))
    return (code.view(unsigned) | sign).to(storage(dtype))


def _shift_to_even(bits: Value, count: int) -> Value:
    """bits / 2**count, rounded half to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _shorten(k: Emitter, value: Value) -> Value:
    """An integer that float32 holds exactly and that rounds to the same bfloat16 as `value`.

    Low bits are folded into one sticky bit, at least two places below the last bit that bfloat16 keeps.
    """
    kept, exact = BFLOAT16.mantissa + 3, FLOAT32.mantissa + 1
    if value.type.bits <= exact:
        return value
    # The complement stands in for the magnitude: it is one less, and cannot overflow.
    size = value ^ (value >> (value.type.bits - 1)) if value.type.is_signed else value
    low_bits = k.constant(0, value.type)
    for top in range(exact, value.type.bits, exact - kept):
        low_bits = k.select(size >= (1 << top), (1 << (top - kept)) - 1, low_bits)
    return (value | ((value & low_bits) + low_bits)) & ~low_bits


def _round_to_integer(k: Emitter, value: Value, dtype: DType) -> Value:
    ty = storage(dtype)
    if dtype.lowest < 0:
        value = k.select(value.is_nan(), 0, value)
    value = k.maximum(value, dtype.lowest)  # for an unsigned type this also turns NaN into 0
    if dtype.bits <= float_dtype(value.type).mantissa:
        rounded = k.call("rint", k.minimum(value, dtype.highest))
        return rounded.to(I32 if dtype.size < 4 else ty).to(ty)
    # The float type cannot hold the highest integer, only the power of two after it.
    fits = value < dtype.highest + 1
    return k.select(fits, k.call("rint", k.select(fits, value, 0)).to(ty), dtype.highest)


def _saturate(k: Emitter, value: Value, dtype: DType) -> Value:
    digits = value.type.bits - value.type.is_signed
    if value.type.is_signed and dtype.lowest > -(1 << digits):
        value = k.maximum(value, dtype.lowest)
    if dtype.highest < (1 << digits) - 1:
        value = k.minimum(value, dtype.highest)
    return value.to(storage(dtype))
