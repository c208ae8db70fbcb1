"""Variances, medians and log-sum-exps of bags and segments; zones; and masks."""

import numpy as np
import pytest
from cases.tables import STATISTICS, assert_matches_reference, statistic_case

import poolkit as pk

NUMPY = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "var": np.var,
    "std": np.std,
    "median": np.median,
    "logsumexp": np.logaddexp.reduce,
}
RASTER = np.random.default_rng(0).normal(size=(12, 10, 3))
ZONES = np.random.default_rng(1).integers(0, 4, (12, 10))
HIDDEN = (np.random.default_rng(2).random(RASTER.shape) < 0.3) | (ZONES == 2)[..., None]


@pytest.fixture(params=["cpu", "reference"])
def host_backend(request):
    with pk.use_backend(request.param):
        yield


def one_bag(x, reduce, **options):
    return pk.gather_pool(x, None, [0, len(x)], reduce, **options)[0]


@pytest.mark.parametrize("reduce", STATISTICS)
def test_zones_cover_several_axes(host_backend, reduce):
    expected = np.array([NUMPY[reduce](RASTER[zone == ZONES], axis=0) for zone in range(4)])
    np.testing.assert_allclose(pk.segment_pool(RASTER, ZONES, reduce), expected, 1e-13)
    np.testing.assert_allclose(
        pk.segment_pool(RASTER.transpose(2, 0, 1), ZONES, reduce, axis=1), expected.T, 1e-13
    )


@pytest.mark.parametrize("reduce", NUMPY)
def test_masked_elements_are_left_out(host_backend, reduce):
    x = np.ma.array(np.where(HIDDEN, np.nan, RASTER), mask=HIDDEN)
    found = pk.segment_pool(x, ZONES, reduce)
    assert found.mask.tolist() == [[zone == 2] * 3 for zone in range(4)]
    for zone in (0, 1, 3):
        expected = [NUMPY[reduce](band.compressed()) for band in x[zone == ZONES].T]
        np.testing.assert_allclose(found[zone], expected, 1e-13)
    plain = pk.segment_pool(x.data, ZONES, reduce, where=~HIDDEN)
    np.testing.assert_array_equal(plain, found.filled(0 if reduce == "sum" else np.nan))


def test_masked_zones_are_left_out():
    found = pk.segment_pool(RASTER, np.ma.masked_equal(np.where(ZONES == 3, -9, ZONES), -9), "mean")
    np.testing.assert_allclose(found, [RASTER[zone == ZONES].mean(axis=0) for zone in range(3)])


def test_a_masked_table_is_gathered_with_its_mask(host_backend):
    table = np.ma.array([[1.0, 2.0], [3.0, 4.0]], mask=[[0, 1], [0, 0]])
    found, backward = pk.vjp(pk.gather, table, [1, 0, 5], invalid="skip")
    assert found.tolist() == [[3, 4], [1, None], [None, None]]
    assert backward(np.ones((3, 2))).tolist() == [[1, 0], [1, 1]]
    assert pk.gather(table, [0], out=np.ones((1, 2)), accumulate=True).tolist() == [[2, 1]]
    assert pk.gather(table, [0], out=np.ma.zeros((1, 2))).tolist() == [[1, None]]
    best, rows = pk.gather_pool(-table, [[0, 1], [0]], reduce="max", return_indices=True)
    assert (best.tolist(), rows.tolist()) == ([[-1, -4], [-1, None]], [[0, 1], [0, -1]])
    assert pk.gather_pool(table, [[0, 1]], reduce="var", ddof=1).tolist() == [[2, None]]
    assert pk.gather_pool(table, [[0, 1]], reduce="mean", weights=[[3.0, 1.0]]).tolist() == [[1.5, 4]]


def test_short_groups(host_backend):
    x, segments = np.array([1.0, 3.0, 7.0, np.nan]), [0, 0, 1, 3]
    np.testing.assert_array_equal(pk.segment_pool(x, segments, "var", ddof=1), [2, np.nan, 0, np.nan])
    np.testing.assert_array_equal(pk.segment_pool(x, segments, "median"), [2, 7, 0, np.nan])
    np.testing.assert_array_equal(pk.segment_pool(x, segments, "median", skipna=True), [2, 7, np.nan, np.nan])
    assert pk.segment_pool(x, segments, "logsumexp", skipna=True, fill=-np.inf)[1:].tolist() == [
        7,
        -np.inf,
        -np.inf,
    ]


@pytest.mark.parametrize("segmented", [False, True])
def test_variance_is_as_accurate_far_from_zero(segmented):
    def variance(x):
        return pk.segment_pool(x, np.zeros(len(x), int), "var")[0] if segmented else one_bag(x, "var")

    noise = np.random.default_rng(0).integers(-50, 50, 300_000)
    assert variance(noise + 1e15) == pytest.approx(noise.var(), rel=1e-14)
    assert variance(noise + 2**62) == pytest.approx(noise.var(), rel=1e-13)
    assert variance(np.full(len(noise), 0.1)) == 0
    outlier_first = np.append(1e6, noise[1:] / 7)
    assert variance(outlier_first) == pytest.approx(outlier_first.var(), rel=1e-12)


def test_logsumexp_neither_overflows_nor_drifts(host_backend):
    x = np.float32([[1000, -1000, -np.inf, np.inf, -np.inf], [1000, -1000, -np.inf, np.inf, 3]])
    expected = [1000 + np.log(2), -1000 + np.log(2), -np.inf, np.inf, 3]
    np.testing.assert_allclose(one_bag(x, "logsumexp"), expected, 1e-7)
    long = np.random.default_rng(0).random(1 << 21, np.float32)
    assert one_bag(long, "logsumexp") == pytest.approx(np.log(np.exp(long.astype(float)).sum()), abs=2e-6)


@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 1), ("float32", 9), ("float64", 1), ("uint64", 3), ("uint8", 1)]
)
def test_medians_of_every_length_and_spread(dtype, width):
    rng = np.random.default_rng(0)
    lengths = [*range(1, 45), 127, 128, 129, 130, 1000, 4001, 70_000]
    segments = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    shape = (len(segments), width)
    for x in (
        rng.random(shape) * 255,
        255 * rng.random(shape) ** 40,
        rng.integers(0, 2, shape) * 200,
        np.ones(shape),
    ):
        x = (x - 100 * dtype.startswith("float")).astype(dtype)
        expected = [np.median(x[segments == n], axis=0) for n in range(len(lengths))]
        np.testing.assert_array_equal(pk.segment_pool(x, segments, "median"), expected)


def test_medians_at_the_ends_of_a_type(host_backend):
    assert one_bag(np.float32([3e38, 3e38]), "median") == np.float32(3e38)
    assert one_bag(np.array([2**63 - 1, 2**63 - 3]), "median", out=np.zeros(1, int)) == 2**63 - 2


@pytest.mark.parametrize("reduce", STATISTICS)
def test_gradients_match_differences(host_backend, reduce):
    ids, segments = np.arange(30) % 12, np.arange(30) % 7
    x, step = RASTER[:, 0], RASTER[:, 1] * 1e-6
    options = {"ids": ids, "where": ~HIDDEN[:, 0], "fill": 0}
    result, backward = pk.vjp(pk.segment_pool, x, segments, reduce, **options)
    above, below = (pk.segment_pool(x + each, segments, reduce, **options) for each in (step, -step))
    assert (backward(result) * step).sum() == pytest.approx((result * (above - below)).sum() / 2, rel=1e-6)


def test_equal_elements_rank_in_order_and_have_no_deviation(host_backend):
    for reduce, expected in (("median", [0, 0.5, 0.5, 0]), ("std", [0, 0, 0, 0])):
        _, backward = pk.vjp(pk.segment_pool, np.array([0.0, -0.0, 0.0, -0.0]), [0] * 4, reduce)
        assert backward(np.ones(1)).tolist() == expected


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_match_the_reference(kernel_backend, seed):
    dtype = ("float32", "float64", "float32", "int16", "bfloat16", "int64", "float32", "uint8")[seed]
    assert_matches_reference(statistic_case(seed, dtype), gradients=seed % 3 == 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduce": "var", "ddof": -1}, ValueError, "ddof.*0"),
        ({"reduce": "var", "ddof": 0.5}, TypeError, "ddof.*integer"),
        ({"reduce": "mean", "ddof": 1}, ValueError, 'use "var" or "std"'),
        ({"reduce": "median", "weights": ZONES}, ValueError, "Leave them out"),
        ({"where": ZONES > 0}, ValueError, r"mask\[..., None\]"),
        ({"where": RASTER}, TypeError, "where != 0"),
        ({"axis": 1}, ValueError, r"it must be \(10, 3\)"),
    ],
)
def test_errors_name_the_way_out(options, error, message):
    with pytest.raises(error, match=message):
        pk.segment_pool(RASTER, ZONES, **options)


@pytest.mark.parametrize("reduce", [*STATISTICS, "mean"])
def test_frameworks_agree_on_results_and_derivatives(reduce):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    x, shown = RASTER.astype(np.float32), ~HIDDEN[..., :1]
    expected, backward = pk.vjp(pk.segment_pool, x, ZONES, reduce, where=shown, fill=0)
    gradient = backward(np.ones_like(expected))

    def pooled(x, convert):
        return pk.segment_pool(x, convert(ZONES), reduce, where=convert(shown), fill=0, count=4)

    tensor = torch.tensor(x, requires_grad=True)
    pooled(tensor, torch.tensor).sum().backward()
    np.testing.assert_allclose(tensor.grad, gradient, 1e-6)
    found = jax.jit(jax.grad(lambda x: pooled(x, jax.numpy.asarray).sum()))(x)
    np.testing.assert_allclose(found, gradient, 1e-6)
    found, tangent = jax.jvp(lambda x: pooled(x, jax.numpy.asarray), (x,), (x,))
    np.testing.assert_allclose(found, expected, 1e-6)
    assert tangent.sum() == pytest.approx((gradient * x).sum(), rel=1e-4)


def test_a_second_derivative_is_refused_rather_than_wrong():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with pytest.raises(TypeError, match="no second derivative"):
        jax.hessian(lambda x: pk.segment_pool(x, np.zeros(3, int), "var").sum())(np.float32([1, 2, 4]))
    with pytest.raises((TypeError, RuntimeError), match="no second derivative"):
        torch.autograd.functional.hessian(
            lambda x: pk.segment_pool(x, [0, 0, 0], "logsumexp").sum(), torch.ones(3)
        )


@pytest.mark.parametrize("reduce", NUMPY)
def test_dask_pools_masked_zones(reduce):
    da = pytest.importorskip("dask.array")
    x = da.ma.masked_array(da.from_array(RASTER, (5, 4, 2)), HIDDEN)
    found = pk.segment_pool(x, da.from_array(ZONES, 7), reduce).compute()
    expected = pk.segment_pool(np.ma.array(RASTER, mask=HIDDEN), ZONES, reduce)
    assert found.mask.tolist() == expected.mask.tolist()
    np.testing.assert_allclose(found.filled(0), expected.filled(0), 1e-13)
    assert pk.gather(x, [7, 0]).compute().tolist() == x.compute()[[7, 0]].tolist()
