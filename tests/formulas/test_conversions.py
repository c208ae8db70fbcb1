import math
from fractions import Fraction

import numpy as np
import pytest
from formulas.elementwise import TARGETS, evaluate

from poolkit.backends.reference.rounding import rounded
from poolkit.formulas.convert import convert
from poolkit.spec.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT32, FLOAT64, dtype_of

NARROW = [dtype for dtype in DTYPES.values() if dtype.is_narrow_float]
INTEGERS = [dtype for dtype in DTYPES.values() if not dtype.is_float]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[*TARGETS, "reference"])
def converted(request):
    """Converts an array to each of some types, through the formulas or through the reference."""

    def run(values, *results):
        if request.param == "reference":
            return [rounded(values, result) for result in results]
        source = dtype_of(values.dtype)
        return evaluate(
            request.param, lambda k, x: [convert(k, x, source, r) for r in results], [values], results
        )

    return run


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.size}").view(dtype.numpy)


def assert_same(found, expected):
    """Bit for bit, except that any NaN stands for any other."""
    assert found.dtype == expected.dtype
    is_nan = np.isnan(expected.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(found.astype(np.float64)), is_nan)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def neighbours(dtype):
    """Each finite value from 0 up, as float64, and the next, even past the largest."""
    values = every_value(dtype).astype(np.float64)
    lower = np.unique(np.abs(values[np.isfinite(values)]))
    return lower, np.append(lower[1:], 2 * lower[-1] - lower[-2])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_float_converts_as_in_ml_dtypes(converted, dtype):
    values, results = every_value(dtype), [FLOAT32, FLOAT64, *NARROW]
    for found, result in zip(converted(values, *results), results, strict=True):
        assert_same(found, values.astype(np.float32).astype(result.numpy))


def test_float32_narrows_as_in_ml_dtypes_around_every_rounding_boundary(converted):
    # All that a narrow type keeps, and the bit that decides a tie, lie in the upper 20 bits.
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([upper, upper + 1, upper - 1]).view(np.float32)
    for found, result in zip(converted(values, *NARROW), NARROW, strict=True):
        assert_same(found, values.astype(result.numpy))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_float32_narrows_as_in_ml_dtypes(target):
    for first in range(0, 1 << 32, 1 << 24):
        values = (np.arange(1 << 24, dtype=np.uint32) + first).view(np.float32)
        outputs = evaluate(target, lambda k, x: [convert(k, x, FLOAT32, r) for r in NARROW], [values], NARROW)
        for found, result in zip(outputs, NARROW, strict=True):
            assert_same(found, values.astype(result.numpy))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_float64_is_rounded_once(converted, dtype):
    lower, upper = neighbours(dtype)
    middle = (lower + upper) / 2
    special = np.array([np.inf, np.nan, 1e300, 1e-300])
    values = np.concatenate([np.nextafter(middle, 0), np.nextafter(middle, np.inf), middle, special])
    expected = np.concatenate([lower, upper, middle, special])
    (found,) = converted(np.concatenate([values, -values]), dtype)
    assert_same(found, np.concatenate([expected, -expected]).astype(np.float32).astype(dtype.numpy))


def near_powers_of_two(dtype):
    """Integers on and beside powers of two, and beside the ties of bfloat16 and float32 above them."""
    ties = [(1 << n) + (odd << n >> kept) for n in range(65) for kept in (8, 24) for odd in (0, 1, 3)]
    numbers = {sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1)}
    return [number for number in sorted(numbers) if dtype.lowest <= number <= dtype.highest]


def to_precision(number, digits):
    unit = 1 << max(0, abs(number).bit_length() - digits)
    return float(round(Fraction(number, unit)) * unit)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_saturate_and_are_rounded_once(converted, dtype):
    numbers, results = near_powers_of_two(dtype), list(DTYPES.values())
    for found, result in zip(converted(np.array(numbers, dtype.numpy), *results), results, strict=True):
        if result.is_float:
            assert_same(
                found, np.array([to_precision(n, result.mantissa + 1) for n in numbers]).astype(result.numpy)
            )
        else:
            assert found.tolist() == [min(max(number, result.lowest), result.highest) for number in numbers]


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, BFLOAT16], ids=str)
def test_floats_round_half_to_even_and_saturate(converted, dtype):
    powers = np.array([sign * 2.0**n for n in range(-1, 70) for sign in (1, -1)])
    offsets = np.add.outer(powers, [-1.5, -1, -0.75, -0.5, 0, 0.25, 0.5, 1.5]).ravel()
    just_below = np.outer(powers, [1 - 2.0**-24, 1 - 2.0**-53]).ravel()
    values = np.concatenate([offsets, just_below, [np.nan, np.inf, -np.inf]]).astype(dtype.numpy)
    numbers = values.astype(np.float64).tolist()
    for found, result in zip(converted(values, *INTEGERS), INTEGERS, strict=True):
        expected = [
            0 if math.isnan(n) else round(min(max(n, result.lowest), result.highest)) for n in numbers
        ]
        assert found.tolist() == expected


def test_any_byte_but_zero_is_true(converted):
    (found,) = converted(every_value(BOOL), FLOAT32)
    assert found.tolist() == [0] + [1] * 255
