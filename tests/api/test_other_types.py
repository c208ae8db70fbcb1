"""Complex numbers and times, against NumPy."""

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import poolkit as pk

RNG = np.random.default_rng(0)
Z = (RNG.standard_normal((6, 8)) + 1j * RNG.standard_normal((6, 8))).astype(np.complex64)
SPANS = (RNG.integers(-99, 99, 12) * 12).astype("m8[ns]")
SPANS[[1, 6, 7, 8]] = "NaT"
DATES = np.datetime64("2024-02-29T01:02:03.000000001") + SPANS
KINDS = [np.asarray, np.asfortranarray, torch.tensor, jnp.asarray, lambda z: da.from_array(z, 4)]


def assert_equal(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_complex_sums_averages_and_gathers(kind):
    z, ids = kind(Z), np.array([5, 0, 5, 2])
    padded = np.pad(Z, 1, constant_values=2 - 1j)
    for found, expected in [
        (pk.avg_pool(z, (2, 2)), Z.reshape(3, 2, 4, 2).mean((1, 3))),
        (pk.sum_pool(z, axes=-2, keepdims=False, where=Z.real > 0), Z.sum(0, where=Z.real > 0)),
        (
            pk.sum_pool(z, (2, 2), padding=1, edge="constant", cval=2 - 1j),
            padded.reshape(4, 2, 5, 2).sum((1, 3)),
        ),
        (pk.gather(z, ids, axis=-1), Z[:, ids]),
        (pk.gather_pool(z, ids, np.array([0, 2, 4]), "mean"), Z[ids].reshape(2, 2, 8).mean(1)),
    ]:
        assert isinstance(found, type(z)) and np.asarray(found).dtype == np.complex64
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_complex_number_is_missing_if_either_part_is():
    z = np.array([1 + 2j, complex(np.nan, 5), 3 + 4j, 9j])
    assert pk.avg_pool(z, 4, skipna=True, where=[1, 1, 1, 0]).tolist() == [2 + 3j]
    assert pk.avg_pool(np.ma.MaskedArray(z, [0, 1, 1, 1]), 2).tolist() == [1 + 2j, None]


def test_complex_arrays_are_written_in_place():
    out, table = np.empty((3, 4), np.complex128), np.zeros(2, np.complex64)
    assert pk.sum_pool(Z, (2, 2), out=out) is out
    np.testing.assert_allclose(out, Z.reshape(3, 2, 4, 2).sum((1, 3)), atol=1e-5)
    assert pk.scatter(table, [1, 1], [1j, 2 + 1j]) is table
    assert table.tolist() == [0, 2 + 2j]


def test_complex_gradients():
    _, backward = pk.vjp(pk.avg_pool, np.array([1j, 2, 3]), 2, stride=1)
    assert backward(np.array([2, 4j])).tolist() == [1, 1 + 2j, 2j]
    z = torch.tensor(Z[:2, :4], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: pk.avg_pool(z.conj(), (2, 2)), z)


@pytest.mark.parametrize("kind", [np.asarray, lambda x: da.from_array(x, 5)])
@pytest.mark.parametrize(
    ("op", "reduce", "x"),
    [
        (pk.max_pool, np.max, DATES),
        (pk.min_pool, np.min, DATES),
        (pk.median_pool, lambda x, axis: np.quantile(x, 0.5, axis), DATES),
        (pk.sum_pool, np.sum, SPANS),
        (pk.avg_pool, np.mean, SPANS),
    ],
)
def test_nat_propagates_unless_it_is_skipped(kind, op, reduce, x):
    windows, nat = sliding_window_view(x, 3), np.array("NaT", x.dtype)[()]
    assert_equal(
        op(kind(x), 3, stride=1), np.array([nat if np.isnat(w).any() else reduce(w, 0) for w in windows])
    )
    kept = [w[~np.isnat(w)] for w in windows]
    assert_equal(
        op(kind(x), 3, stride=1, skipna=True), np.array([reduce(w, 0) if len(w) else nat for w in kept])
    )


def test_times_take_times_as_settings():
    days = np.array(["2020-01-03", "NaT", "2020-01-01"], "M8[D]")
    latest, indices = pk.max_pool(days, 2, padding=1, edge="constant", cval="2020-01-05", return_indices=True)
    assert (latest.astype(str).tolist(), indices.tolist()) == (["2020-01-05", "NaT"], [-1, 1])
    filled = pk.min_pool(days, 1, skipna=True, fill=np.datetime64("1999-12"))
    assert filled.astype(str).tolist() == ["2020-01-03", "1999-12-01", "2020-01-01"]


def test_tables_of_times():
    assert_equal(pk.gather(DATES, [2, 99], invalid="skip"), DATES[[2, 1]])
    segments = np.arange(12) // 3
    assert_equal(
        pk.segment_pool(DATES, segments, "max", count=5)[[0, 1, 4]], DATES[[1, 3 + DATES[3:6].argmax(), 1]]
    )
    assert_equal(pk.segment_pool(SPANS, segments, "sum", skipna=True)[:1], SPANS[:1] + SPANS[2])
    assert_equal(pk.gather_pool(DATES, [1, 2, 6], [0, 2, 3], "min", skipna=True), DATES[[2, 1]])


@pytest.mark.parametrize(
    ("op", "x", "way_out"),
    [
        (pk.max_pool, Z[0], r"abs\(\)"),
        (pk.sum_pool, DATES, "Subtract an origin"),
        (pk.std_pool, SPANS, "Divide"),
    ],
)
def test_what_numpy_lacks_is_refused(op, x, way_out):
    with pytest.raises(TypeError, match=way_out):
        op(x, 2)
