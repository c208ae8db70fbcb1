import itertools

import numpy as np
import pytest
from cases.windows import as_floats, assert_close, assert_same_bits, numpy_dtype
from compat import classic_loops as loops

import poolkit as pk
from poolkit.compat.onednn import pooling_backward, pooling_forward, reorder

FORMATS = ["abx", "axb", "aBx8b", "aBx16b", "aBx32b", "ABx16a16b", "ABx32a32b"]
ALGORITHMS = ["max", "avg_include_padding", "avg_exclude_padding"]
TYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int32",
    "int8",
    "uint8",
]
# dims, then kernel, strides, padding_l, padding_r and dilation
PROBLEMS = [
    ((2, 19, 9), ([2], [1], [3], [3], [0])),  # windows with no real tap
    ((3, 9, 5, 8), ([2, 3], [1, 2], [1, 1], [0, -2], [1, 0])),  # dilated and cropped
    ((1, 32, 3, 4, 3), ([2, 2, 2], [2, 2, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0])),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def stored(values, dtype):
    if dtype.kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


@pytest.fixture(params=["cpu", "reference"])
def host_backend(request):
    with pk.use_backend(request.param):
        yield


@pytest.mark.parametrize(
    ("format", "algorithm", "problem"),
    [
        (f, a, PROBLEMS[(i + j) % 3])
        for (i, f), (j, a) in itertools.product(enumerate(FORMATS), enumerate(ALGORITHMS))
    ],
)
def test_both_passes_match_plain_loops_in_every_format(host_backend, format, algorithm, problem):
    rng, (dims, geometry) = np.random.default_rng(0), problem
    src = loops.awkward(rng, dims, "f4") if algorithm == "max" else rng.random(dims, "f4")
    blocked = loops.onednn_format(src, format)
    blocked[~loops.onednn_format(np.ones(dims, bool), format)] = 5 + np.arange(blocked.size - src.size) % 3
    dst, workspace = pooling_forward(blocked, algorithm, *geometry, format=format, dims=dims, training=True)
    expected, winners = loops.onednn_forward(src, algorithm, geometry, "f4")
    assert_close(dst, loops.onednn_format(expected.astype("f4"), format), 1e-6)
    if algorithm == "max":
        assert_same_bits(workspace, loops.onednn_format(winners, format))
    else:
        assert workspace is None

    grad = rng.random(expected.shape, "f4")
    diff_src = pooling_backward(
        loops.onednn_format(grad, format), workspace, dims, algorithm, *geometry, format=format
    )
    expected = loops.onednn_backward(grad, winners, dims, algorithm, geometry)
    assert_close(diff_src, loops.onednn_format(expected.astype("f4"), format), 1e-6)


@pytest.mark.parametrize(("source", "result"), list(itertools.product(TYPES, TYPES)))
def test_a_maximum_starts_from_the_destinations_lowest_value(host_backend, source, result):
    (dims, geometry), result = PROBLEMS[0], numpy_dtype(result)
    src = loops.awkward(np.random.default_rng(0), dims, numpy_dtype(source))
    dst, workspace = pooling_forward(src, "max", *geometry, dst_dtype=result, training=True)
    expected, winners = loops.onednn_forward(src, "max", geometry, result)
    assert dst.dtype == result
    np.testing.assert_array_equal(as_floats(dst), as_floats(stored(expected, result)))
    assert_same_bits(workspace, winners)


@pytest.mark.parametrize("format", ["abx", "axb", "aBx8b", "ABx16a16b"])
def test_post_ops_take_logical_operands_and_leave_padding_slots_zero(backend, format):
    rng, (dims, geometry) = np.random.default_rng(0), PROBLEMS[1]
    src = rng.integers(-9, 9, dims, np.int8)
    values, _ = loops.onednn_forward(src, "max", geometry, "u1")
    old, bias = rng.integers(0, 9, values.shape, np.uint8), rng.integers(0, 9, (dims[1], 1, 1)).astype("f4")
    scale = rng.integers(1, 3, (dims[0], 1, *values.shape[2:]), np.int8)
    steps = [pk.post.add(bias), pk.post.mul(scale), pk.post.accumulate(2), pk.post.add(1)]
    dst = loops.onednn_format(old, format).copy()
    found, workspace = pooling_forward(
        loops.onednn_format(src, format), "max", *geometry, format=format, dims=dims, dst=dst, post_ops=steps
    )
    assert found is dst and workspace is None
    assert_same_bits(dst, loops.onednn_format(((values + bias) * scale + 2 * old + 1).astype("u1"), format))


def test_averages_round_to_even_and_gradients_change_type(backend):
    dst, _ = pooling_forward(np.int8([[[1, 2, 2, 3, -5, -4]]]), "avg_include_padding", [2], [2], [0], [0])
    assert (dst.dtype, dst.tolist()) == (np.int8, [[[2, 2, -4]]])
    diff_src = pooling_backward(
        np.float16([[[3]]]), None, (1, 1, 2), "avg_include_padding", 2, 2, 0, 0, diff_src_dtype="f4"
    )
    assert (diff_src.dtype, diff_src.tolist()) == (np.float32, [[[1.5, 1.5]]])


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_reorder_moves_between_any_two_formats(source, target):
    x = np.random.default_rng(0).random((17, 35, 2, 3), "f4")
    given = loops.onednn_format(x, source)
    found = reorder(given, source, target, x.shape)
    assert_same_bits(found, loops.onednn_format(x, target))
    assert found.flags.c_contiguous and not np.shares_memory(found, given)


@pytest.mark.parametrize(
    ("spelling", "format"),
    [
        ("nchw", "abx"),
        ("nhwc", "axb"),
        ("nChw8c", "aBx8b"),
        ("nChw16c", "aBx16b"),
        ("NChw16n16c", "ABx16a16b"),
    ],
)
def test_formats_have_their_other_spellings(spelling, format):
    x = np.random.default_rng(0).random((17, 35, 2, 3), "f4")
    assert_same_bits(reorder(x, "nchw", spelling), loops.onednn_format(x, format))


def test_a_repeated_call_still_returns_a_pair():
    src = np.float32([[[1, 3, 5, 9]]])
    for _ in range(3):
        dst, workspace = pooling_forward(src, "avg_include_padding", (2,), (2,), (0,), (0,))
        assert (dst.tolist(), workspace) == ([[[2, 7]]], None)


def test_tensors_stay_tensors():
    pytest.importorskip("torch.nn")
    import torch

    x = torch.randn(2, 11, 6, 6, generator=torch.Generator().manual_seed(0))
    dst, _ = pooling_forward(reorder(x, "nchw", "nChw8c"), "max", 2, 2, 0, 0, format="nChw8c", dims=x.shape)
    assert torch.equal(reorder(dst, "nChw8c", "nchw", (2, 11, 3, 3)), torch.nn.functional.max_pool2d(x, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pooling_forward(x, "mean", 2, 2, 0, 0), "algorithm='mean'"),
        (lambda x: pooling_forward(x, "max", 2, 2, 0, 0, format="aBx7b"), "format='aBx7b'"),
        (lambda x: pooling_forward(x, "max", 2, 2, 0, 0, format="aBx8b"), "src has shape"),
        (lambda x: pooling_forward(x, "max", 2, 2, 0, 0, dims=(1, 3, 4, 4)), r"dims \(1, 3, 4, 4\)"),
        (lambda x: pooling_forward(x, "max", 4, 2, 0, -1), "does not fit"),
        (lambda x: pooling_forward(x, "max", 2, 2, 0, 0, post_ops=[pk.post.accumulate()]), "dst="),
        (lambda x: pooling_forward(x, "max", 2, 2, 0, 0, post_ops=[pk.post.add(x)]), "does not broadcast"),
        (lambda x: pooling_backward(x, None, x.shape, "max", 1, 1, 0, 0), "training=True"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 2, 4, 4), "f4"))


@pytest.mark.parametrize(("name", "dtype"), [("u8", "uint8"), ("s8", "int8"), ("f16", "float16")])
def test_types_go_by_their_onednn_names_too(name, dtype):
    dst, _ = pooling_forward(np.float32([[[1, 2]]]), "max", 2, 2, 0, 0, dst_dtype=name)
    assert (dst.dtype, dst.tolist()) == (dtype, [[[2]]])


def test_errors_name_the_callers_own_arguments():
    src = np.float32([[[1, 2]]])
    with pytest.raises(ValueError, match="dst has shape"):
        pooling_forward(src, "max", 2, 2, 0, 0, dst=src)
    with pytest.raises(TypeError, match="pooling_backward has no gradient"):
        pk.vjp(pooling_backward, src, None, (1, 1, 2), "avg_include_padding", 1, 1, 0, 0)
