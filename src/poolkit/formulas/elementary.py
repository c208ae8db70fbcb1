"""Elementary functions of float32 and float64 from plain arithmetic, so that no kernel needs a maths library.

Errors, in units in the last place, hold with or without a fused multiply-add:

    exp, log       2          tanh, logistic   4
    expm1, log1p   3          normal_cdf       8
    power          3 + |exponent|

Infinities, NaN and subnormals follow C's functions of the same names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from poolkit.formulas.convert import exponent_bias, float_dtype
from poolkit.formulas.emitter import F32, F64, I32, U64, Emitter, Operand, Value

# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2 = {F32: (0.693359375, -2.1219444005469057e-4), F64: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP_LIMIT = {F32: 110.0, F64: 760.0}  # beyond which exp is 0 or infinite
# Terms of each Taylor series that bring its remainder below a tenth of the last place.
_EXP_TERMS = {F32: 8, F64: 13}
_ATANH_TERMS = {F32: 4, F64: 10}

# Chebyshev fits, as polynomials in t = (x - 4) / (x + 4), of (x + 4) * exp(x**2 / 2) * P(normal > x),
# from x = 0 to the limit at which that probability underflows.
_TAIL_CENTRE = 4.0
_TAIL_LIMIT = {F32: 15.0, F64: 39.0}
_TAIL = {
    F32: (
        0.755285131, -0.607896659, 0.387137368, -0.186521281, 0.0603975331, -0.00754526827,
        -0.00348931728, 0.0016452193, 0.000171054612, -0.000231798678, -5.15565933e-05,
    ),
    F64: (
        0.7552851304157515, -0.6078966419718921, 0.38713740074221453, -0.18652185795965726,
        0.06039657489093656, -0.007540188966726791, -0.003479692367393595, 0.0016308184575887011,
        0.00013334431240964574, -0.000231094935169459, -1.9082584797734333e-06, 3.5144686053003464e-05,
        7.166663245221031e-07, -5.9201733230161025e-06, -6.296965605815823e-07, 1.0215540371961016e-06,
        2.7180452962592834e-07, -1.549649174224745e-07, -8.540841815685125e-08, 1.3280797787310328e-08,
        1.961961086135556e-08, 1.91827702037334e-09, -2.5220994578780736e-09, -7.262419810409579e-10,
    ),
}  # fmt: skip


def clamp(k: Emitter, x: Value, low: Operand, high: Operand) -> Value:
    """x held to [low, high]. NaN stays NaN."""
    x = k.select(x < low, low, x)
    return k.select(x > high, high, x)


def exp(k: Emitter, x: Value) -> Value:
    twos, rest = _reduce(k, clamp(k, x, -_EXP_LIMIT[x.type], _EXP_LIMIT[x.type]))
    return _scale(k, _expm1_near_zero(k, rest) + 1, twos)


def decay(k: Emitter, x: Value) -> Value:
    """exp(-|x|), but 0 well before it is subnormal, since arithmetic on those is many times slower."""
    limit = 0.75 * exponent_bias(float_dtype(x.type)) * math.log(2)
    is_negligible = abs(x) > limit
    twos, rest = _reduce(k, k.select(is_negligible, 0, -abs(x)))
    power = _power_of_two(twos)
    return k.select(is_negligible, 0, _fma(k, _expm1_near_zero(k, rest), power, power))


def expm1(k: Emitter, x: Value) -> Value:
    """exp(x) - 1, accurate near 0."""
    twos, rest = _reduce(k, clamp(k, x, -40, _EXP_LIMIT[x.type]))
    # 2**n * (e**rest - 1 + 1 - 2**-n), in which 2**-n stops mattering long before it underflows.
    shortfall = 1 - _power_of_two(-k.minimum(twos, 64))
    return _scale(k, _expm1_near_zero(k, rest) + shortfall, twos)


def log(k: Emitter, x: Value) -> Value:
    twos, log_fraction = _log_parts(k, x)
    high, low = _LN2[x.type]
    result = _fma(k, twos, high, _fma(k, twos, low, log_fraction))
    result = k.select(x < math.inf, result, x)
    return k.select(x > 0, result, k.select(x.eq(0), k.constant(-math.inf, x.type), math.nan))


def log1p(k: Emitter, x: Value) -> Value:
    """log(1 + x) for finite x above -1, accurate near 0."""
    rounded = x + 1
    return log(k, rounded) + (x - (rounded - 1)) / rounded


def tanh(k: Emitter, x: Value) -> Value:
    grown = expm1(k, 2 * clamp(k, abs(x), 0, 20))
    return _with_sign_of(grown / (grown + 2), x)


def logistic(k: Emitter, x: Value) -> Value:
    small = exp(k, -abs(x))
    return k.select(x < 0, small, 1) / (small + 1)


def normal_cdf(k: Emitter, x: Value) -> Value:
    """(1 + erf(x / sqrt(2))) / 2, which keeps its relative accuracy far into the lower tail."""
    size = clamp(k, abs(x), 0, _TAIL_LIMIT[x.type])
    shifted = size + _TAIL_CENTRE
    ratio = _polynomial(k, (size - _TAIL_CENTRE) / shifted, _TAIL[x.type]) / shifted
    # exp would magnify the rounding of x**2, so the square is taken as an exact part and a small one.
    head = _upper_half(size)
    twos, rest = _reduce(k, head * head * -0.5, (size - head) * (size + head) * -0.5)
    tail = _scale(k, _fma(k, _expm1_near_zero(k, rest), ratio, ratio), twos)
    return k.select(x < 0, tail, 1 - tail)


def power(k: Emitter, x: Value, exponent: Value) -> Value:
    """x ** exponent. Powers of two to whole exponents are exact, as are the exponents 0, 1 and 2."""
    size = abs(x)
    # Past this, every base but 1 overflows or underflows, and every exponent is an even integer.
    exponent = clamp(k, exponent, -(2.0**64), 2.0**64)
    twos, log_fraction = _log_parts(k, size)
    # size ** exponent = 2 ** (twos * exponent) * exp(log_fraction * exponent). The whole part of the first
    # product is taken out exactly, so that the error does not grow with the size of the base.
    head = _upper_half(exponent)
    whole = k.call("rint", twos * head)
    fraction = _fma(k, twos, exponent - head, twos * head - whole)
    more, rest = _reduce(k, clamp(k, log_fraction * exponent, -4096, 4096), fraction * math.log(2))
    limit = _EXP_LIMIT[x.type] / math.log(2)
    total = whole + more
    result = _scale(k, _expm1_near_zero(k, rest) + 1, clamp(k, total, -limit, limit))

    saturated = size.eq(0) | size.eq(math.inf) | (abs((twos + log_fraction / math.log(2)) * exponent) > limit)
    grows = (size > 1) ^ (exponent < 0)
    result = k.select(saturated, k.select(grows, k.constant(math.inf, x.type), 0), result)
    is_whole = k.call("rint", exponent).eq(exponent)
    is_odd = is_whole & (k.call("rint", exponent * 0.5) * 2).ne(exponent)
    result = k.select(is_odd, _with_sign_of(result, x), result)
    is_undefined = x.is_nan() | exponent.is_nan() | ((x < 0) & (x > -math.inf) & ~is_whole)
    result = k.select(is_undefined, math.nan, result)
    result = k.select(exponent.eq(2), x * x, k.select(exponent.eq(1), x, result))
    return k.select(exponent.eq(0) | x.eq(1), 1, result)


def short_power(k: Emitter, size: Value, exponent: Value) -> Value:
    """`power` to 29 bits in a third of the time, for an F64 that is neither negative nor subnormal."""
    lowest = k.constant(math.sqrt(0.5), F64).view(U64)
    biased = (size.view(U64) - lowest + (1023 << 52)) >> 52
    fraction = (size.view(U64) - ((biased - 1023) << 52)).view(F64)
    twos = (biased | k.constant(2.0**52, F64).view(U64)).view(F64) - (2.0**52 + 1023)
    s = (fraction - 1) / (fraction + 1)
    log2 = _fma(k, s, _in_pairs(k, s * s, [2 / (2 * n + 1) / math.log(2) for n in range(7)]), twos)
    log2 = k.select(size < math.inf, k.select(size > 0, log2, -math.inf), size)
    product = clamp(k, log2 * exponent, -1023, 1024)
    whole = k.call("rint", product)
    rest = _in_pairs(k, product - whole, [math.log(2) ** n / math.factorial(n) for n in range(9)])
    return rest * _power_of_two(whole)


def _in_pairs(k: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """`_polynomial` as its even and its odd terms, which do not wait for each other."""
    return _fma(k, _polynomial(k, x * x, coefficients[1::2]), x, _polynomial(k, x * x, coefficients[::2]))


def _fma(k: Emitter, a: Value, b: Operand, c: Operand) -> Value:
    return k.call("fma", *(v if isinstance(v, Value) else k.constant(v, a.type) for v in (a, b, c)))


def _polynomial(k: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term given first."""
    total = k.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(k, total, x, coefficient)
    return total


def _with_sign_of(size: Value, x: Value) -> Value:
    bits = x.type.unsigned
    return (size.view(bits) | (x.view(bits) & (1 << (bits.bits - 1)))).view(x.type)


def _upper_half(x: Value) -> Value:
    """x cut to half its precision, so that the product of two such numbers is exact."""
    dropped = float_dtype(x.type).mantissa // 2 + 1
    return (x.view(x.type.signed) & -(1 << dropped)).view(x.type)


def _reduce(k: Emitter, x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """A whole n and a rest within ln(2) / 2 of 0, such that x + correction = n * ln(2) + rest."""
    high, low = _LN2[x.type]
    twos = k.call("rint", (x if correction is None else x + correction) * (1 / math.log(2)))
    rest = _fma(k, twos, -high, x)
    return twos, _fma(k, twos, -low, rest if correction is None else rest + correction)


def _expm1_near_zero(k: Emitter, x: Value) -> Value:
    coefficients = [1 / math.factorial(n) for n in range(2, _EXP_TERMS[x.type] + 1)]
    return _fma(k, x * x, _polynomial(k, x, coefficients), x)


def _power_of_two(n: Value) -> Value:
    """2 ** n, for n rounded to a whole number in the normal range."""
    dtype = float_dtype(n.type)
    # The addition leaves the biased exponent in the lowest bits, with no conversion to an integer.
    biased = n + (2.0**dtype.mantissa + exponent_bias(dtype))
    return (biased.view(n.type.unsigned) << dtype.mantissa).view(n.type)


def _scale(k: Emitter, x: Value, twos: Value) -> Value:
    """x * 2 ** twos, in two steps so that it can overflow and underflow gradually."""
    half = k.call("rint", twos * 0.5)
    return x * _power_of_two(half) * _power_of_two(twos - half)


def _log_parts(k: Emitter, x: Value) -> tuple[Value, Value]:
    """A whole n and log(m), where a finite positive x is m * 2**n with m in [sqrt(1/2), sqrt(2))."""
    dtype, bits = float_dtype(x.type), x.type.signed
    is_subnormal = x < 2.0 ** (1 - exponent_bias(dtype))
    x = k.select(is_subnormal, x * 2.0**dtype.bits, x)
    lowest = k.constant(math.sqrt(0.5), x.type).view(bits)
    offset = x.view(bits) - lowest
    twos = (offset >> dtype.mantissa).to(I32).to(x.type)
    f = ((offset & ((1 << dtype.mantissa) - 1)) + lowest).view(x.type) - 1
    # log(1 + f) = 2 * atanh(s) = f - s * (f - 2 * s**2 / 3 - 2 * s**4 / 5 - ...), whose first term is exact.
    s = f / (f + 2)
    square = s * s
    series = _polynomial(k, square, [2 / (2 * n + 3) for n in range(_ATANH_TERMS[x.type])])
    return k.select(is_subnormal, twos - dtype.bits, twos), _fma(k, s, _fma(k, square, series, -f), f)
