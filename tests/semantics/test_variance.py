"""Variance and standard deviation, against exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import poolkit as pk


def exact_deviations(window):
    values = [Fraction(value) for value in window.tolist()]
    mean = sum(values) / len(values)
    return np.array([float(value - mean) for value in values])


def noise(dtype, offset, length):
    values = np.random.default_rng(0).normal(0, 4, length)
    if np.dtype(dtype).kind == "f":
        return (values + offset).astype(dtype)
    return np.array([offset + round(value) for value in values], dtype)


@pytest.mark.parametrize(
    ("dtype", "offset", "window"),
    [("f8", 1e14, 3), ("f8", -1e14, 40), ("f4", 1e6, 3), ("u2", 65000, 40), ("i8", -(2**62), 3)],
)
def test_values_and_gradients_are_accurate_far_from_zero(kernel_backend, dtype, offset, window):
    x = noise(dtype, offset, 90)
    y, backward = pk.vjp(pk.var_pool, x, window, stride=1, ddof=1)
    deviations = np.array([exact_deviations(each) for each in sliding_window_view(x, window)])
    gradient = np.zeros(len(x))
    for start, each in enumerate(deviations):
        gradient[start : start + window] += 2 * each / (window - 1)
    unit = np.finfo(y.dtype).eps
    np.testing.assert_allclose(y, (deviations**2).sum(1) / (window - 1), rtol=32 * unit)
    np.testing.assert_allclose(backward(np.ones_like(y)), gradient, rtol=0, atol=256 * unit)


def test_an_outlier_does_not_spoil_a_long_window(kernel_backend):
    x = noise("f8", 1e9, 40_000)
    x[0] = 0
    np.testing.assert_allclose(pk.var_pool(x, axes=0), [np.var(x)], rtol=1e-13)


def test_equal_elements_have_no_deviation_and_no_gradient(backend):
    y, backward = pk.vjp(pk.std_pool, np.full(9, 0.1), 3)
    assert y.tolist() == [0] * 3
    assert backward(np.ones(3)).tolist() == [0] * 9


def test_too_few_elements_or_an_infinity_give_nan(backend):
    x = np.array([1, 3, np.nan, 5, np.nan, np.nan, np.inf, 1, np.inf, np.nan, 1e200, -1e200])
    nan, inf = np.nan, np.inf
    np.testing.assert_array_equal(pk.var_pool(x, 2, skipna=True), [1, 0, nan, nan, nan, inf])
    y, backward = pk.vjp(pk.var_pool, x[:6], 2, skipna=True, ddof=1)
    np.testing.assert_array_equal(y, [2, nan, nan])
    assert backward(np.ones(3)).tolist() == [-2, 2, 0, 0, 0, 0]


@pytest.mark.parametrize(("dtype", "offset"), [("f8", 1e14), ("i8", 2**62)])
def test_chunks_combine_far_from_zero(dtype, offset, monkeypatch):
    da = pytest.importorskip("dask.array")
    monkeypatch.setattr("poolkit.frameworks.dask.parts.ASSEMBLED_BYTES", 0)  # or nothing would be combined
    x = noise(dtype, offset, 50)
    y, backward = pk.vjp(pk.std_pool, da.from_array(x, 7), axes=0)
    deviations = exact_deviations(x)
    expected = np.sqrt((deviations**2).mean())
    np.testing.assert_allclose(y.compute(), [expected], rtol=1e-14)
    np.testing.assert_allclose(backward(np.ones(1)).compute(), deviations / expected / 50, atol=1e-15)


def test_jax_takes_gradients_and_tangents():
    jax = pytest.importorskip("jax")
    x, seed = jax.numpy.asarray(np.random.default_rng(0).normal(size=(2, 4, 6)), "float32")
    ours, theirs = (lambda x: pk.std_pool(x, (3,), ddof=1)), (lambda x: x.reshape(4, 2, 3).std(-1, ddof=1))
    for transform in (lambda f: jax.jvp(f, (x,), (seed,)), lambda f: jax.grad(lambda x: f(x).sum())(x)):
        np.testing.assert_allclose(transform(ours), transform(theirs), atol=1e-5)


def test_ddof_is_a_count():
    with pytest.raises(ValueError, match="ddof"):
        pk.var_pool([1.0, 2.0], 2, ddof=-1)
