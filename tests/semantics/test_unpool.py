import itertools
import math

import numpy as np
import pytest
from cases.windows import (
    TYPES,
    assert_same_bits,
    channels_last,
    numpy_dtype,
    on_reference,
    pick,
    random_values,
    scrambled,
)

import poolkit as pk


def test_the_last_writer_wins_and_alone_gets_a_gradient(backend):
    full, backward = pk.vjp(pk.unpool, np.float32([1, 2, 4, 8]), [2, 0, 2, -1], 4)
    assert full.tolist() == [2, 0, 4, 0]
    assert backward(np.float32([10, 20, 30, 40])).tolist() == [0, 10, 30, 0]


def test_summed_values_all_get_a_gradient(backend):
    full, backward = pk.vjp(pk.unpool, np.float32([1, 2, 4, 8]), [2, 0, 2, -1], 4, reduce="sum")
    assert full.tolist() == [2, 0, 5, 0]
    assert backward(np.float32([10, 20, 30, 40])).tolist() == [30, 10, 30, 0]


@pytest.mark.parametrize("layout", [np.asarray, channels_last, np.asfortranarray])
def test_maxima_go_back_where_they_came_from(backend, layout):
    x = layout(np.random.default_rng(0).permutation(2 * 19 * 6 * 8).reshape(2, 19, 6, 8).astype(np.float32))
    y, indices = pk.max_pool(x, (2, 2), return_indices=True)
    full = pk.unpool(y, indices, (6, 8))
    np.testing.assert_array_equal(full, np.where(x == y.repeat(2, -1).repeat(2, -2), x, 0))
    assert full.strides == x.strides


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_sums_do_not_stall(backend, dtype):
    full = pk.unpool(np.ones(4096, numpy_dtype(dtype)), np.ones(4096, int), 2, reduce="sum")
    assert full.astype(float).tolist() == [0, 4096]


def test_integer_sums_are_exact_and_then_saturate(backend):
    full = pk.unpool(np.int8([100, 100, -100, 100, 100]), [0, 0, 0, 1, 1], 2, reduce="sum")
    assert full.tolist() == [100, 127]


@pytest.mark.parametrize("bad", [np.int64(6), np.int64(-2), np.int64(-(2**63)), np.uint64(2**64 - 1)])
def test_an_index_outside_the_result_raises(backend, bad):
    indices = np.array([[0, 1], [bad, 5]], bad.dtype)
    with pytest.raises(IndexError, match=rf"{bad} at position \(1, 0\).*6 cells"):
        pk.unpool(np.ones((2, 2), np.float32), indices, (2, 3))


@pytest.mark.parametrize(("shape", "size"), [((0, 3), 5), ((2, 0), 5), ((2, 3), 0)])
@pytest.mark.parametrize("order", "CF")
def test_empty_arrays_work(backend, shape, size, order):
    values = np.ones(shape, np.float32, order)
    full, backward = pk.vjp(pk.unpool, values, np.full(shape, -1), size, axes=1)
    assert_same_bits(full, np.zeros((shape[0], size), np.float32))
    assert_same_bits(backward(full + 1), np.zeros_like(values))


def random_call(seed, types):
    rng = np.random.default_rng(seed)
    shape = [pick(rng, [1, 2, 3, 5]) for _ in range(rng.integers(1, 5))]
    shape[rng.integers(len(shape))] = pick(rng, [4, 17, 37])
    axes = sorted(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    size = [int(rng.integers(1, 6)) for _ in axes]
    values = scrambled(rng, random_values(rng, shape, pick(rng, types), plain=True))
    indices = rng.integers(-1, math.prod(size), shape).astype(pick(rng, [np.int16, np.int64]))
    return values, scrambled(rng, indices), size, axes, pick(rng, ["set", "sum"])


@pytest.mark.parametrize("seed", range(20))
def test_the_reference_matches_plain_loops(seed):
    values, indices, size, axes, reduce = random_call(seed, ["float64"])
    full = on_reference(pk.unpool, values, indices, size, axes=axes, reduce=reduce)
    expected = np.zeros(full.shape)
    for place in itertools.product(*map(range, values.shape)):
        if indices[place] >= 0:
            moved = dict(zip(axes, np.unravel_index(indices[place], size), strict=True))
            cell = tuple(moved.get(axis, at) for axis, at in enumerate(place))
            expected[cell] = values[place] + (expected[cell] if reduce == "sum" else 0)
    np.testing.assert_array_equal(full, expected)


@pytest.mark.parametrize("seed", range(30))
def test_kernels_match_the_reference(kernel_backend, seed):
    values, indices, size, axes, reduce = random_call(seed, TYPES)

    def run():
        full, backward = pk.vjp(pk.unpool, values, indices, size, axes=axes, reduce=reduce)
        rng = np.random.default_rng(seed)
        return full, backward(scrambled(rng, random_values(rng, full.shape, "float32")))

    for pair in zip(run(), on_reference(run), strict=True):
        assert_same_bits(*pair)
