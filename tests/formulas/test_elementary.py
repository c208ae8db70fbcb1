"""The errors that `poolkit.formulas.elementary` states, against long double and mpmath."""

import numpy as np
import pytest
from formulas.elementwise import TARGETS, evaluate, extended, ulps

from poolkit.formulas import elementary
from poolkit.spec.dtypes import FLOAT32, FLOAT64

pytestmark = [
    pytest.mark.parametrize("target", TARGETS),
    pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan]

FUNCTIONS = {
    "exp": (np.exp, 2),
    "log": (np.log, 2),
    "expm1": (np.expm1, 3),
    "log1p": (np.log1p, 3),
    "tanh": (np.tanh, 4),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 4),
}


def samples(dtype, count=40_000):
    """Any bits at all, and the ranges in which the functions bend, overflow and underflow."""
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 256, count * dtype.size, np.uint8).view(dtype.numpy)
    ranges = [rng.uniform(-reach, reach, count) for reach in (1, 4, 20, 110, 760)]
    return np.concatenate([anything, *ranges, 1 + rng.normal(0, 1e-3, count), SPECIAL]).astype(dtype.numpy)


def run(target, dtype, name, *arrays):
    return evaluate(target, lambda k, *x: [getattr(elementary, name)(k, *x)], arrays, [dtype])[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_stated_error(target, dtype, name):
    precise, bound = FUNCTIONS[name]
    x = samples(dtype)
    x = x[(x > -1) & (x < np.inf)] if name == "log1p" else x
    assert ulps(run(target, dtype, name, x), precise(extended(x))).max() <= bound


def test_the_normal_distribution_is_accurate_into_its_tail(target, dtype):
    mpmath = pytest.importorskip("mpmath")
    x = samples(dtype, 300)
    with mpmath.workdps(25):
        precise = [
            np.longdouble(str(mpmath.ncdf(v))) if v == v else np.nan for v in np.clip(x, -50, 50).tolist()
        ]
    assert ulps(run(target, dtype, "normal_cdf", x), np.array(precise)).max() <= 8


def test_a_short_power_of_a_float32_has_29_bits(target, dtype):
    x = np.abs(samples(dtype).astype(np.float32)).astype(np.float64)
    rng = np.random.default_rng(1)
    exponents = rng.normal(0, 1, len(x)) * rng.choice([0.01, 0.3, 3, 30, 3000], len(x))
    found, expected = run(target, FLOAT64, "short_power", x, exponents), x**exponents
    np.testing.assert_allclose(
        np.minimum(found, 1e300), np.minimum(expected, 1e300), rtol=2**-29, atol=1e-300
    )


def test_the_error_of_a_power_grows_only_with_its_exponent(target, dtype):
    x, rng = samples(dtype), np.random.default_rng(1)
    exponents = rng.normal(0, 1, len(x)) * rng.choice([0.3, 3, 30, 3000], len(x))
    exponents = np.where(rng.random(len(x)) < 0.3, np.rint(exponents), exponents).astype(dtype.numpy)
    errors = ulps(run(target, dtype, "power", x, exponents), np.power(extended(x), exponents))
    assert (errors - np.abs(exponents)).max() <= 3


def test_powers_of_special_values_are_those_of_c(target, dtype):
    x, exponents = (grid.ravel().astype(dtype.numpy) for grid in np.meshgrid(SPECIAL, SPECIAL))
    found, expected = (
        run(target, dtype, "power", x, exponents),
        np.power(extended(x), exponents),
    )
    assert ulps(found, expected).max() <= 6
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()


def test_whole_powers_of_two_are_exact(target, dtype):
    twos, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-12, 12), np.arange(-10, 10)))
    found = run(target, dtype, "power", (2.0**twos).astype(dtype.numpy), exponents.astype(dtype.numpy))
    assert found.tolist() == (2.0 ** (twos * exponents)).tolist()
