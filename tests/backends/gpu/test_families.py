"""Each kernel family, and random calls on small devices, against the reference."""

import ml_dtypes
import numpy as np
import pytest
from backends.gpu.families import (
    FAMILIES,
    assert_same,
    check,
    numbers,
    skewed_ids,
    small_device,
    with_gradient,
)
from safety.cases import check as check_case
from safety.random_calls import CallGenerator

import poolkit as pk
from poolkit.backends.gpu.codegen import builder
from poolkit.dispatch.cache import forget_plans


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_the_reference(gpu, name):
    check(FAMILIES[name], gpu)


class NoGuards:
    def use(self, side):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_random_calls_match_the_reference_and_repeat_their_bits(gpu, seed):
    with pk.use_backend(gpu):
        check_case(CallGenerator(seed, 0).case(), NoGuards(), sides=(None, None))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2, 32, 64])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_keeps_to_a_small_device(gpu, name, threads):
    with small_device(gpu, threads):
        check(FAMILIES[name], gpu)


@pytest.mark.parametrize(
    "name",
    [name if name == "channels first" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_a_family_works_with_the_indices_of_huge_arrays(gpu, name, monkeypatch):
    monkeypatch.setattr(builder, "NARROW_INDEX_LIMIT", 0)
    forget_plans()
    try:
        check(FAMILIES[name], gpu)
    finally:
        forget_plans()


@pytest.mark.parametrize(
    ("planes", "height"),
    [(40, 27), *(pytest.param(p, h, marks=pytest.mark.slow) for p in (1, 5, 40) for h in (3, 11, 301))],
)
def test_staged_bands_may_start_and_end_anywhere_in_a_plane(gpu, planes, height):
    def call():
        return with_gradient(pk.max_pool, numbers(planes, height, 27, special=True), (3, 3), stride=2)

    with pk.use_backend("reference"):
        expected = call()
    with pk.use_backend(gpu):
        assert_same(call(), expected)


def test_a_hot_id_is_summed_in_pieces_of_pieces_with_the_same_bits_each_time(gpu):
    ids = skewed_ids(140_000, 200_000)
    rows = np.random.default_rng(0).standard_normal((len(ids), 8), np.float32)
    with pk.use_backend(gpu):
        first, second = (pk.scatter(np.zeros((200_000, 8), np.float32), ids, rows) for _ in range(2))
    expected = np.zeros(first.shape)
    np.add.at(expected, ids, rows)
    np.testing.assert_allclose(first, expected, atol=1e-3)
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("offsets", [[2, 3, 5], [-4, 3, 99], [0, 3, 7]])
def test_under_skip_the_first_and_last_bags_reach_the_ends_of_the_ids(gpu, offsets):
    def call(offsets):
        return with_gradient(pk.gather_pool, numbers(9, 4), skewed_ids(7, 9), offsets, invalid="skip")

    expected = call([0, 3, 7])
    with pk.use_backend(gpu):
        assert_same(call(offsets), expected)


@pytest.mark.parametrize("rows", [255, 256, 257])
@pytest.mark.parametrize("count", [1024, 4097])
def test_skipped_ids_are_not_taken_for_the_last_row(gpu, rows, count):
    ids = np.random.default_rng(0).choice([-1, 0, rows - 1, rows], count)
    with pk.use_backend(gpu):
        table = pk.scatter(np.zeros(rows, np.float32), ids, np.ones(count, np.float32), invalid="skip")
    assert np.array_equal(table, np.bincount(ids + 1)[1:-1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int16, np.uint16, np.int8, np.uint8])
def test_packed_extrema_keep_every_bit_of_the_winner(cuda, dtype):
    """Random bits are often NaN, of any payload; a third are zeros of either sign, or the smallest."""
    rng, bits = np.random.default_rng(0), np.dtype(f"u{np.dtype(dtype).itemsize}")
    x = rng.integers(0, 256**bits.itemsize, (6, 7, 32), bits)
    x[:2] &= 1 | 128 << 8 * bits.itemsize - 8
    x[2] |= 0x7C << 8 * bits.itemsize - 8
    x, is_float = x.view(dtype), np.dtype(dtype).kind not in "iu"

    def calls():
        last = pk.min_pool(x, (3, 3), stride=2, padding=1, axes=(0, 1))
        first = pk.max_pool(x, (2, 3), stride=(2, 1), padding=(0, 1), return_indices=is_float)
        return [each.tobytes() for each in (last, *(first if is_float else [first]))]

    with pk.use_backend("reference"):
        expected = calls()
    with pk.use_backend("cuda"):
        assert calls() == expected


def test_an_average_is_the_correctly_rounded_quotient_of_its_sum(gpu):
    """Each window holds one number among zeros, and the mask gives it a count from 1 to 300."""
    rng = np.random.default_rng(0)
    x, counts = np.zeros((1500, 300), np.float32), np.arange(1500) % 300 + 1
    x[:, 0] = rng.standard_normal(1500) * 10.0 ** rng.integers(-30, 38, 1500)
    x[:4, 0] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    with pk.use_backend(gpu):
        means = pk.avg_pool(x, axes=1, where=np.arange(300) < counts[:, None], keepdims=False)
    np.testing.assert_array_equal(means, x[:, 0] / counts.astype(np.float32))
