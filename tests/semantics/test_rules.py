"""The rules of docs/semantics.md, as worked values on every back end."""

import math
import tracemalloc
import weakref

import numpy as np
import pytest
from cases.windows import TYPES, as_floats, assert_same_bits, channels_last, numpy_dtype

import poolkit as pk

nan, inf = math.nan, math.inf


def floats(*values):
    return np.float32(values)


def assert_equal(found, expected):
    np.testing.assert_array_equal(as_floats(found), np.array(expected, float), strict=True)


@pytest.mark.parametrize("order", "CF")
def test_ties_and_indices_are_row_major_whatever_the_order_of_axes(backend, order):
    x = np.array([[0, 0, 5], [5, 0, 0]], np.float32, order=order)
    for axes, window in (((0, 1), (2, 3)), ((1, 0), (3, 2))):
        assert pk.max_pool(x, window, axes=axes, return_indices=True)[1].tolist() == [[2]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_zero_wins_with_its_sign(backend, dtype):
    x = np.tile(floats(-0.0, 0, 0, -0.0), 20).astype(numpy_dtype(dtype))
    for op in (pk.max_pool, pk.min_pool):
        assert_same_bits(op(x, 2), x[::2])


@pytest.mark.parametrize(("window", "dtype"), [(2, np.uint8), (255, np.uint8), (256, np.uint16)])
def test_tap_numbers_count_padding_and_keep_the_largest_value_for_none(backend, window, dtype):
    _, argmax = pk.max_pool(floats(7), window, stride=1, padding=(window, 0), return_indices="window")
    assert (argmax.dtype, argmax.tolist()) == (dtype, [np.iinfo(dtype).max, window - 1])


@pytest.mark.parametrize(
    ("edge", "sources"),
    [
        ("wrap", [2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0]),
        ("reflect", [2, 2, 1, 0, 0, 1, 2, 2, 1, 0, 0]),
        ("mirror", [0, 1, 2, 1, 0, 1, 2, 1, 0, 1, 2]),
        ("nearest", [0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 2]),
    ],
)
def test_edge_taps_report_and_feed_their_source(backend, edge, sources):
    x = floats(10, 11, 12)
    (y, indices), backward = pk.vjp(pk.max_pool, x, 1, padding=4, edge=edge, return_indices=True)
    assert (y.tolist(), indices.tolist()) == (x[sources].tolist(), sources)
    assert backward(np.ones_like(y)).tolist() == np.bincount(sources).tolist()


def test_causal_windows_end_at_their_own_position(backend):
    assert_equal(pk.avg_pool(floats(2, 4, 9, 11), 3, stride=1, padding="causal", min_count=2), [nan, 3, 5, 8])


def test_padding_may_be_far_wider_than_the_data(backend):
    assert_equal(pk.sum_pool(floats(1, 2), 2**33, padding=(2**33 - 1, 2**33 - 1)), [1, 2])


def test_left_out_elements_cannot_win_count_or_pass_a_nan(backend):
    x, where = floats(nan, 1, inf, 3, 5, 6), np.array([0, 1, 0, 0, 2, -1])
    y, indices = pk.max_pool(x, 2, where=where, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([1, -inf, 6], [1, -1, 5])
    y, backward = pk.vjp(pk.avg_pool, x, 2, where=where)
    assert_equal(y, [1, nan, 5.5])
    assert_equal(backward(floats(2, nan, 2)), [0, 2, 0, 0, 1, 1])


def test_a_short_window_gives_fill_before_post_ops_and_has_no_winner(backend):
    x, options = floats(nan, 1, 2, 3), {"skipna": True, "min_count": 2}
    (y, indices), backward = pk.vjp(pk.max_pool, x, 2, return_indices=True, **options)
    assert_equal(y, [nan, 3])
    assert (indices.tolist(), backward(floats(1, 1)).tolist()) == ([-1, 3], [0, 0, 0, 1])
    assert_equal(pk.max_pool(x, 2, fill=7, post=[pk.post.add(1)], **options), [8, 4])


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        (pk.max_pool, "float16", -inf),
        (pk.min_pool, "float32", inf),
        (pk.max_pool, "float8_e4m3fn", -448),
        (pk.max_pool, "int8", -128),
        (pk.min_pool, "uint16", 65535),
        (pk.sum_pool, "float32", 0),
        (pk.avg_pool, "int8", 0),
        (pk.lp_pool, "float32", 0),
    ],
)
def test_the_default_fill(backend, op, dtype, expected):
    assert_equal(op(np.ones(1, numpy_dtype(dtype)), 1, padding=(1, 0)), [expected, 1])
    assert_equal(op(np.ones((2, 0), numpy_dtype(dtype)), axes=1, keepdims=False), [expected] * 2)


def test_a_masked_array_comes_back_masked_where_a_window_is_empty(backend):
    y = pk.avg_pool(np.ma.array(floats(1, 2, 3, 4, 5, 7), mask=[1, 0, 1, 1, 0, 0]), 2)
    assert y.tolist() == [2, None, 6]


@pytest.mark.parametrize("name", TYPES)
def test_default_result_types(name):
    x = np.ones(2, numpy_dtype(name))
    total, mean = x.dtype, x.dtype
    if "float" not in name:
        total, mean = np.uint64 if name[0] == "u" else np.int64, np.float32 if x.itemsize <= 2 else np.float64
    results = [op(x, 2) for op in (pk.max_pool, pk.sum_pool, pk.avg_pool)]
    assert [y.dtype for y in results] == [x.dtype, total, mean]
    assert [as_floats(y).item() for y in results] == [1, 2, 1]


def test_integers_are_summed_exactly_and_divided_once(backend):
    top = 2**63 - 1
    x = np.int64([top, top, -top, top, top - 1, top - 1, 2**53, 1, 0])
    assert pk.sum_pool(x, 3).tolist() == [top, top, 2**53 + 1]
    assert pk.avg_pool(x, 3, dtype=np.int64).tolist() == [top // 3, top - 1, (2**53 + 1) // 3]
    assert pk.max_pool(x, 3).tolist() == [top, top, 2**53]


def test_narrow_gradients_are_rounded_once(backend):
    y, backward = pk.vjp(pk.sum_pool, np.zeros(1, numpy_dtype("bfloat16")), 1024, stride=1, padding=1023)
    assert_equal(backward(np.ones_like(y)), [1024])


@pytest.mark.parametrize(("p", "scale"), [(2, 1e300), (2, 1e-300), (3, 1e200), (40, 1e10), (inf, 1e300)])
def test_a_norm_is_finite_whenever_its_value_is(backend, p, scale):
    expected = np.linalg.norm([3, 4], p) * scale
    np.testing.assert_allclose(pk.lp_pool(np.array([-3, 4]) * scale, 2, p=p), [expected], rtol=1e-14)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, channels_last])
def test_results_keep_the_memory_order_of_the_input(backend, layout):
    x = layout(np.arange(2 * 3 * 4 * 6, dtype=np.float32).reshape(2, 3, 4, 6))
    (y, indices), backward = pk.vjp(pk.max_pool, x, (2, 2), return_indices=True)
    for array in (y, indices, backward(y)):
        assert np.argsort(array.strides).tolist() == np.argsort(x.strides).tolist()


def test_odd_arrays_work(backend, tmp_path):
    x = np.arange(40, dtype=np.float32)
    np.save(tmp_path / "x.npy", x)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1)
    for odd in (x.astype(">f4"), unaligned, np.load(tmp_path / "x.npy", mmap_mode="r"), x.tolist()):
        assert_equal(pk.max_pool(odd, 2), x[1::2])
    assert_equal(pk.sum_pool(np.broadcast_to(x, (6, 40)), (3, 2)), [3 * (x[::2] + x[1::2])] * 2)


def test_an_out_that_overlaps_the_input_changes_nothing(backend):
    x = np.arange(100, dtype=np.float32)
    expected, out = x[:-2] * 3 + 3, x[2:]
    assert pk.sum_pool(x, 3, stride=1, out=out) is out
    assert_equal(out, expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 2}, ValueError, r"\(2,\).*\(2, 2\)"),
        ({"window": None}, ValueError, "axes"),
        ({"window": (2, 5)}, ValueError, r"window 5 does not fit axis 1.*\(4, 4\)"),
        ({"window": (2, 2.5)}, TypeError, "window.*2.5"),
        ({"axes": (0, -2)}, ValueError, "twice"),
        ({"axes": (0, 2)}, ValueError, "axes holds 2"),
        ({"stride": (1, 1, 1)}, ValueError, "stride.*3 entries"),
        ({"dilation": 0}, ValueError, "dilation"),
        ({"padding": -1}, ValueError, "padding.*-1"),
        ({"padding": "same"}, ValueError, "explicit stride"),
        ({"edge": "zero"}, ValueError, "edge='zero'.*wrap"),
        ({"where": np.ones(3, bool)}, ValueError, r"where has shape \(3,\)"),
        ({"where": np.ones(4)}, TypeError, "where.*float64"),
        ({"fill": 256}, ValueError, "fill=256.*uint8"),
        ({"fill": nan}, ValueError, "fill=nan"),
        ({"min_count": -1}, ValueError, "min_count"),
        ({"dtype": np.float32}, TypeError, "dtype=float32.*uint8"),
        ({"dtype": complex}, TypeError, "complex128"),
        ({"stride": 1}, ValueError, r"out has shape \(2, 2\)"),
        ({"post": [pk.post.relu]}, TypeError, "post"),
        ({"post": [pk.post.add(np.ones(3))]}, ValueError, "broadcast"),
        ({"return_indices": "flat"}, ValueError, "return_indices='flat'"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(options, error, message):
    out = np.full((2, 2), 9, np.uint8)
    with pytest.raises(error, match=message):
        pk.max_pool(np.ones((4, 4), np.uint8), **({"window": (2, 2), "out": out} | options))
    assert (out == 9).all()


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        (pk.max_pool, "float32", {}),
        (pk.avg_pool, "bfloat16", {"edge": "reflect"}),
        (pk.avg_pool, "float32", {"skipna": True, "where": np.ones(256, bool), "post": [pk.post.relu()]}),
    ],
)
def test_a_call_makes_no_copy_of_its_arrays(layout, op, dtype, options):
    x = layout(np.ones((2, 16, 256, 256), numpy_dtype(dtype)))
    out = op(x, (3, 3), stride=2, padding=1, **options)
    op(x, (3, 3), stride=2, padding=1, out=out, **options)
    tracemalloc.start()
    try:
        op(x, (3, 3), stride=2, padding=1, out=out, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < out.nbytes / 20


def test_a_maximum_keeps_one_byte_an_output_for_its_gradient():
    x = np.ones((16, 64, 64), np.float32)
    y, backward = pk.vjp(pk.max_pool, x, (2, 2))
    source = weakref.ref(x)
    del x
    kept = [cell.cell_contents for cell in backward.__closure__ if isinstance(cell.cell_contents, dict)]
    assert sum(getattr(value, "nbytes", 0) for table in kept for value in table.values()) == y.size
    assert source() is None
