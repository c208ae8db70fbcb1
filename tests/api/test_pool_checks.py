"""What the window functions accept, and how they refuse the rest."""

import numpy as np
import pytest

import poolkit as pk

IMAGES = np.zeros((2, 4, 6), np.float32)
READ_ONLY = np.broadcast_to(np.zeros((2, 2, 3), np.float32), (2, 2, 3))

REFUSALS = [
    ({"window": 2}, ValueError, r"window=\(2,\) for the last axis or window=\(2, 2\)"),
    ({"window": None}, ValueError, "give window, or axes"),
    ({"window": (0, 2)}, ValueError, "window must be at least 1"),
    ({"window": (2.0, 2)}, TypeError, "window must be an integer, not 2.0"),
    ({"window": "2x2", "axes": (1, 2)}, TypeError, "window must be an integer"),
    ({"window": (5, 2)}, ValueError, r"max_pool: window 5 does not fit axis 1 .* \(2, 4, 6\)"),
    ({"window": (2, 2, 2, 2)}, ValueError, "more entries than shape"),
    ({"window": (2**70, 2)}, ValueError, "window must be"),
    ({"axes": (1, -2)}, ValueError, "names an axis twice"),
    ({"axes": (1, 3)}, IndexError, "axes holds 3"),
    ({"axes": 1}, ValueError, "2 entries for 1 pooled axes"),
    ({"stride": 0}, ValueError, "stride must be at least 1"),
    ({"dilation": (1, -1)}, ValueError, "dilation must be at least 1"),
    ({"dilation": 4}, ValueError, "spanning 5 with dilation 4"),
    ({"padding": -1}, ValueError, "padding must be at least 0"),
    ({"padding": ((1, 2, 3), 0)}, ValueError, r"padding holds \(1, 2, 3\)"),
    ({"padding": "same"}, ValueError, "needs an explicit stride"),
    ({"padding": "full"}, ValueError, "padding='full' is unknown"),
    ({"edge": "zero"}, ValueError, "edge='zero' is unknown"),
    ({"keepdims": False}, ValueError, "keepdims=False needs window=None"),
    ({"window": None, "axes": 1, "stride": 2}, ValueError, "need a window"),
    ({"where": np.ones(6)}, TypeError, "where must be a bool or integer mask"),
    ({"where": np.ones((2, 4), bool)}, ValueError, r"where has shape \(2, 4\)"),
    ({"min_count": -1}, ValueError, "min_count must be at least 0"),
    ({"fill": 1e39}, ValueError, "does not fit the result's type"),
    ({"fill": 256, "dtype": np.uint8}, ValueError, "fill=256"),
    ({"fill": np.nan, "dtype": np.int32}, ValueError, "fill=nan"),
    ({"fill": 0.5, "dtype": np.int32}, ValueError, "fill=0.5"),
    ({"fill": "none"}, TypeError, "fill must be a real number"),
    ({"dtype": np.complex64}, TypeError, "unsupported type complex64"),
    ({"post": ["relu"]}, TypeError, "post must be a list such as"),
    ({"post": [pk.post.add(np.ones(5))]}, ValueError, "does not broadcast"),
    ({"post": [pk.post.accumulate()]}, ValueError, "Pass out="),
    ({"return_indices": "flat"}, ValueError, "return_indices='flat'"),
    ({"out": [0.0]}, TypeError, "out must be an array"),
    ({"out": np.zeros((2, 3, 2), np.float32)}, ValueError, r"out has shape \(2, 3, 2\)"),
    ({"out": np.zeros((2, 2, 3)), "dtype": np.float32}, TypeError, "disagrees with out"),
    ({"out": READ_ONLY}, ValueError, "read-only"),
    ({"out": np.ndarray((2, 2, 3), np.float32, bytearray(12), strides=(0, 0, 4))}, ValueError, "overlaps"),
    ({"kernel_size": 2}, TypeError, "kernel_size"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pk.max_pool(IMAGES, **{"window": (2, 2)} | arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.avg_pool([1.0], 1, divisor=0), ValueError, "divisor=0"),
        (lambda: pk.avg_pool([1.0], 1, divisor="all"), ValueError, "divisor='all'"),
        (lambda: pk.lp_pool([1.0], 1, p=0), ValueError, "p=0"),
        (lambda: pk.max_pool(["a"], 1), TypeError, "x has the unsupported type"),
        (lambda: pk.adaptive_avg_pool(IMAGES, 2), ValueError, "size=2 is ambiguous"),
        (lambda: pk.adaptive_avg_pool([1.0], 0), ValueError, "size must be at least 1"),
        (lambda: pk.adaptive_avg_pool([], 1), ValueError, "is empty"),
        (lambda: pk.unpool([1.0], [0.0], 2), TypeError, "indices must be integers"),
        (lambda: pk.unpool([1.0], [0, 1], 2), ValueError, "indices has shape"),
        (lambda: pk.unpool([1.0], [0], 2, reduce="max"), ValueError, "reduce='max'"),
        (lambda: pk.vjp(np.max, [1.0]), TypeError, "one of poolkit's functions"),
        (lambda: pk.vjp(pk.max_pool, [1.0], 1, wrt="where"), ValueError, "wrt='where'"),
        (lambda: pk.vjp(pk.max_pool, [1.0], 1, post=[pk.post.relu()]), TypeError, "not differentiable"),
        (lambda: pk.vjp(pk.max_pool, [1.0], 1)[1]([1.0, 2.0]), ValueError, "grad has shape"),
    ],
)
def test_the_other_functions_name_their_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"window": 2, "axes": (1, 2)}, (2, 2, 3)),
        ({"window": [np.int32(3), 2], "axes": (-1, 0)}, (1, 4, 2)),
        ({"window": np.array([2, 3]), "stride": range(1, 3)}, (2, 3, 2)),
        ({"window": (3,), "padding": (2, 1)}, (2, 4, 3)),
        ({"window": (2, 2), "padding": (2, 1)}, (2, 4, 4)),
        ({"window": (2, 2), "padding": ((0, 2), 5)}, (2, 3, 8)),
        ({"window": (3, 3), "padding": "valid", "ceil_mode": True}, (2, 2, 2)),
        ({"window": (3, 3), "stride": (3, 4), "padding": "same"}, (2, 2, 2)),
        ({"window": (3, 3), "stride": 2, "padding": "causal", "ceil_mode": True}, (2, 2, 3)),
        ({"axes": (0, 2)}, (1, 4, 1)),
        ({"axes": (0, 2), "keepdims": False}, (4,)),
        ({"axes": (0, 1, 2), "keepdims": False}, ()),
        ({"axes": ()}, (2, 4, 6)),
    ],
    ids=str,
)
def test_spellings_of_geometry(arguments, shape):
    assert pk.sum_pool(IMAGES, **arguments).shape == shape


@pytest.mark.parametrize(
    ("source", "total", "mean"),
    [("bool", "int64", "float32"), ("uint16", "uint64", "float32"), ("int32", "int64", "float64")],
)
def test_default_types(source, total, mean):
    x = np.ones(4, source)
    assert [pool(x, 2).dtype for pool in (pk.max_pool, pk.sum_pool, pk.avg_pool)] == [source, total, mean]


MASKED = np.ma.masked_greater([1.0, 9.0, 9.0, 9.0, 2.0, 4.0], 5)


def test_a_masked_array_comes_back_masked_where_a_window_is_empty():
    assert pk.avg_pool(MASKED, 2).tolist() == [1, None, 3]
    assert pk.avg_pool(MASKED, 2, min_count=2).tolist() == [None, None, 3]
    assert pk.avg_pool(MASKED, 2, where=[0, 1, 1, 1, 1, 0]).tolist() == [None, None, 2]
    assert pk.max_pool(MASKED, 2, return_indices=True)[1].tolist() == [0, -1, 5]
    assert pk.max_pool(np.ma.array([1.0, 2.0]), 2, padding=(2, 0)).tolist() == [None, 2]


def test_a_masked_array_through_vjp_and_out():
    y, backward = pk.vjp(pk.max_pool, MASKED, 2)
    assert (y.tolist(), backward(np.ones(3)).tolist()) == ([1, None, 4], [1, 0, 0, 0, 0, 1])
    out = np.ma.zeros(3)
    assert pk.max_pool(MASKED, 2, out=out) is out
    assert out.tolist() == [1, None, 4]


def test_a_masked_entry_of_where_leaves_its_element_out():
    assert pk.max_pool([1.0, 9.0], 2, where=MASKED[:2] > 0).tolist() == [1]


def test_memory_maps_and_unaligned_arrays(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (64,))
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (32,))
    x[:] = np.arange(64)
    assert pk.max_pool(x, 2, out=out) is out
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    assert out.tolist() == pk.max_pool(unaligned, 2).tolist() == list(range(1, 64, 2))


def test_vjp_changes_no_argument():
    out, table = np.zeros(1), np.zeros(2)
    assert pk.vjp(pk.max_pool, [1.0, 2.0], 2, out=out)[0].tolist() == [2]
    assert pk.vjp(pk.scatter, table, [1], [3.0])[0].tolist() == [0, 3]
    assert not out.any()
    assert not table.any()


def test_the_old_mask_of_out_hides_no_new_value():
    out = np.ma.masked_all(2)
    assert pk.max_pool([1.0, 2.0, 3.0, 4.0], 2, out=out) is out
    assert out.tolist() == [2, 4]


def test_masked_values_and_gradients_count_as_zero():
    assert pk.unpool(MASKED[:2], [2, 0], 3).tolist() == [0, 0, 1]
    assert pk.vjp(pk.sum_pool, np.ones(4), 2)[1](MASKED[:2]).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.max_pool([1.0] * 6, 1, post=[pk.post.add(MASKED)]), TypeError, "mask would be lost"),
        (lambda: pk.unpool([1.0] * 6, MASKED.astype(int), 10), TypeError, "indices is a masked array"),
        (lambda: pk.max_pool([[1], [1, 2]], (1,)), ValueError, "x is not an array"),
        (lambda: pk.gather([1.0], None), TypeError, "ids must be integers of at most 64 bits, not None"),
        (lambda: pk.vjp(pk.max_pool, [1.0], 1, wrt=0), ValueError, r"wrt=0 .* \['x'\]"),
    ],
)
def test_what_is_no_plain_array_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("op", "arguments", "gradient"),
    [
        (pk.lp_pool, {"window": 2}, [0.6, 0.8]),
        (pk.max_pool, {"window": 2, "return_indices": "window"}, [0, 1]),
        (pk.max_pool, {"window": 2, "return_indices": True}, [0, 1]),
        (pk.gather_pool, {"ids": [[0, 1]], "reduce": "max", "return_indices": True}, [0, 1]),
    ],
)
def test_changing_a_result_in_place_leaves_its_gradient_alone(op, arguments, gradient):
    result, backward = pk.vjp(op, np.array([3.0, 4.0]), **arguments)
    for array in result if isinstance(result, tuple) else [result]:
        array.fill(0)
    np.testing.assert_allclose(backward([1.0]), gradient)


def test_a_masked_array_without_axes():
    assert [pk.max_pool(np.ma.array(1.0, mask=mask), ()).tolist() for mask in (False, True)] == [1, None]
