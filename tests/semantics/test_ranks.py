"""Medians, quantiles and modes: against NumPy, SciPy and worked values."""

import ml_dtypes
import numpy as np
import pytest
from cases.ranks import METHODS, random_rank_case
from cases.windows import assert_same_bits
from numpy.lib.stride_tricks import sliding_window_view

import poolkit as pk

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_quantiles_are_numpys(name, method):
    x = np.random.default_rng(0).normal(size=(6, 21))
    x[1, 3:9] = NAN
    windows = sliding_window_view(np.pad(x, ((0, 0), (7, 0)), constant_values=NAN), 8, axis=1)
    for q in (0, 0.1, 0.5, 5 / 14, 1):
        with pk.use_backend(name):
            skipped = pk.quantile_pool(x, (8,), q=q, method=method, stride=1, padding="causal", skipna=True)
            kept = pk.quantile_pool(x, (8,), q=q, method=method, stride=1)
        np.testing.assert_allclose(skipped, np.nanquantile(windows, q, -1, method=method), 1e-14)
        np.testing.assert_allclose(kept, np.quantile(windows[:, 7:], q, -1, method=method), 1e-14)


@pytest.mark.parametrize("edge", ["reflect", "constant"])
def test_medians_are_scipys(backend, edge):
    ndimage = pytest.importorskip("scipy.ndimage")
    image = np.random.default_rng(1).integers(0, 2**16, (13, 37), np.uint16)
    footprint = np.hypot(*np.mgrid[-2:3, -2:3]) < 2.1
    found = pk.median_pool(image, footprint=footprint, stride=1, padding="same", edge=edge, dtype=np.uint16)
    assert_same_bits(found, ndimage.median_filter(image, footprint=footprint, mode=edge))


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_modes_are_scipys(name):
    stats = pytest.importorskip("scipy.stats")
    labels = np.random.default_rng(2).integers(-3, 4, (9, 40), np.int32)
    with pk.use_backend(name):
        found = pk.mode_pool(labels, (2, 4), stride=1)
    assert_same_bits(found, stats.mode(sliding_window_view(labels, (2, 4)).reshape(8, 37, 8), -1).mode)


def test_a_mode_ignores_what_is_masked_and_takes_the_smallest_of_a_tie(backend):
    labels = np.uint8([255, 255, 9, 3, 0, 0, 255, 7, 1, 1, 1, 1])
    assert pk.mode_pool(labels, 4, where=labels > 1).tolist() == [255, 7, 0]


def test_the_middle_of_two_elements_neither_overflows_nor_loses_an_infinity(backend):
    big = np.finfo(np.float32).max
    x = np.float32([big, big, -big, big, INF, INF, 1, INF, -INF, INF, 1e-45, 1e-45])
    np.testing.assert_array_equal(pk.median_pool(x, 2), np.float32([big, 0, INF, INF, NAN, 1e-45]))
    x = np.float64([-1.5e308, 1.5e308, INF, INF, -INF, 1])
    np.testing.assert_allclose(pk.quantile_pool(x, 2, q=0.25), [-0.75e308, INF, -INF], 1e-15)


def test_wide_integers_stay_exact_and_halves_go_to_even(backend):
    x = np.uint64([2**64 - 1, 2**64 - 3, 2**60 + 1, 2**60 + 2, 2**60, 2**60 + 1])
    assert pk.median_pool(x, 2, dtype=x.dtype).tolist() == [2**64 - 2, 2**60 + 2, 2**60]
    assert pk.quantile_pool(x, 2, q=0.1, dtype=x.dtype).tolist() == [2**64 - 3, 2**60 + 1, 2**60]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "float16", ml_dtypes.bfloat16])
def test_a_pick_keeps_the_type_and_an_interpolation_has_an_averages(dtype):
    x = np.ones(4, dtype)
    with pk.use_backend("reference"):
        assert pk.median_pool(x, 2, method="nearest").dtype == x.dtype
        assert pk.median_pool(x, 2).dtype == pk.avg_pool(x, 2).dtype


def test_an_empty_window_gives_nan_or_its_fill(backend):
    x, where = np.float32([1, 2, 3, 4]), np.array([False, False, True, True])
    np.testing.assert_array_equal(pk.median_pool(x, 2, where=where), [NAN, 3.5])
    np.testing.assert_array_equal(pk.median_pool(x, 2, where=where, fill=-1), [-1, 3.5])
    np.testing.assert_array_equal(pk.median_pool(np.zeros((2, 0)), axes=1), [[NAN], [NAN]])


def test_equal_elements_rank_in_window_order_and_the_last_nan_wins(backend):
    x = np.float32([[5, 5, 5, 5, 5], [0.0, -0.0, 0.0, -0.0, -1], [1, NAN, 2, NAN, 3]])
    values, indices = pk.median_pool(x, (5,), method="lower", return_indices=True)
    np.testing.assert_array_equal(values, [[5], [0], [NAN]])
    assert indices.tolist() == [[2], [1], [3]]


def test_the_gradient_goes_to_the_two_elements_used(backend):
    x = np.float64([40, 10, 30, 20, 7, 7, 7, 7, NAN, NAN, NAN, NAN])
    _, backward = pk.vjp(pk.quantile_pool, x, 4, q=0.25, skipna=True)
    assert backward(np.float64([4, 8, NAN])).tolist() == [0, 1, 0, 3, 2, 6, 0, 0, 0, 0, 0, 0]


def test_windows_that_share_a_row_keep_their_own_winners(backend):
    x = np.random.default_rng(3).permutation(24 * 20).reshape(24, 20).astype(np.float32)
    medians, backward = pk.vjp(pk.median_pool, x, (11, 11), stride=1, method="lower")
    wins = np.bincount(medians.astype(int).ravel(), minlength=x.size)
    np.testing.assert_array_equal(backward(np.ones_like(medians)), wins[x.astype(int)])


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"q": 90}, ValueError, "pass q=0.9"),
        ({"q": -0.1}, ValueError, "from 0 to 1"),
        ({"q": NAN}, ValueError, "from 0 to 1"),
        ({"q": [0.1, 0.9]}, TypeError, "a call for each"),
        ({"q": "half"}, TypeError, "real number"),
        ({"q": 0.5, "method": "hazen"}, ValueError, '"midpoint"'),
        ({"q": 0.5, "return_indices": True}, ValueError, 'method="lower"'),
    ],
)
def test_a_bad_quantile_is_refused_with_the_way_out(options, error, advice):
    pk.quantile_pool(np.arange(4.0), 2, q=0.3)  # whose plan a bad q must not borrow
    with pytest.raises(error, match=advice):
        pk.quantile_pool(np.arange(4.0), 2, **options)


def test_a_mode_takes_no_floats_and_has_no_gradient():
    with pytest.raises(TypeError, match="median_pool"):
        pk.mode_pool(np.arange(4.0), 2)
    with pytest.raises(TypeError, match="no derivative"):
        pk.vjp(pk.mode_pool, np.arange(4), 2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
@pytest.mark.parametrize("differentiable", [False, True])
def test_random_calls_match_the_reference(kernel_backend, differentiable, seed):
    rng = np.random.default_rng([seed, differentiable])
    for _ in range(15 if kernel_backend == "cpu" else 8):
        case = random_rank_case(rng, differentiable=differentiable)
        print(case)
        case.check_backward() if differentiable else case.check_forward()
