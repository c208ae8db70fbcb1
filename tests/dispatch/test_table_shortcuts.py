"""Calls that share the checks and the plan of an earlier one with other counts or another scale."""

from unittest import mock

import numpy as np
import pytest

import poolkit as pk
from poolkit.api import table
from poolkit.backends.base import forget_plans
from poolkit.backends.cpu import table as planner


def calls(rows, count, bags):
    """Each makes its own `out`, so that it can be run twice."""
    rng = np.random.default_rng(count)
    x, y = (rng.integers(-9, 9, (length, 5)).astype(np.float32) for length in (rows, count))
    ids, segments = rng.integers(0, rows, count), rng.integers(0, bags, count)
    offsets = np.concatenate([[0], np.sort(rng.integers(0, count, bags - 1)), [count]])
    weights, square = rng.integers(0, 3, count).astype(np.float32), rng.integers(0, rows, (count, 3))
    return [
        lambda: pk.gather(x, ids),
        lambda: pk.gather(x, square),
        lambda: pk.gather(x, ids, out=y.copy(), accumulate=True),
        lambda: pk.scatter(x.copy(), ids, y, scale=np.float64(0.5 - count)),
        lambda: pk.scatter(x.astype(np.int32), ids, y.astype(np.int32), scale=-count),
        lambda: pk.scatter(x.copy(), ids, y[:bags], offsets=offsets, weights=weights),
        lambda: pk.gather_pool(x, ids, offsets, "max", return_indices=True, fill=7)[1],
        lambda: pk.gather_pool(x, square),
        lambda: pk.gather_pool(y, None, offsets),
        lambda: pk.segment_pool(x, segments, count=bags, ids=ids),
    ]


@pytest.mark.parametrize(("rows", "count"), [(320, 1280), (20_480, 18_432)])
def test_other_counts_and_scales_need_no_checks_and_no_plan(rows, count):
    forget_plans()
    for call in calls(rows, count, 64):
        call()
    for call in calls(rows - 11, count - count // 11, 61):
        with mock.patch.object(table, "describe_gather", None), mock.patch.object(planner, "rounded", None):
            found = call()
        with pk.use_backend("reference"):
            np.testing.assert_allclose(found, call(), rtol=1e-6)


def test_other_counts_share_a_plan_on_the_long_way_too():
    x = np.arange(600, dtype=np.float32).reshape(300, 2)
    pk.gather_pool(x, [*range(288)], [0, 288])
    with mock.patch.object(planner, "_plan", None):
        assert pk.gather_pool(x, [*range(257)], [0, 257]).tolist() == [x[:257].sum(0).tolist()]


def test_bits_do_not_depend_on_earlier_calls():
    rng = np.random.default_rng(0)
    ids, rows = rng.zipf(1.3, 40_000) % 500, rng.standard_normal(40_000, np.float32)
    results = []
    for earlier in (40_000, 37_001, 100):
        forget_plans()
        pk.scatter(np.zeros(500, np.float32), ids[:earlier], rows[:earlier], scale=0.3)
        results.append(pk.scatter(np.zeros(500, np.float32), ids[:38_000], rows[:38_000], scale=0.7))
    assert len({result.tobytes() for result in results}) == 1


def test_mistakes_still_raise_after_a_similar_call():
    x, ids, rows = np.zeros((64, 2), np.float32), np.arange(64), np.ones((64, 2), np.float32)
    pk.scatter(x.copy(), ids, rows), pk.gather(x, ids)
    with pytest.raises(ValueError, match="rows has shape"):
        pk.scatter(x, ids[:63], rows[:62])
    with pytest.raises(IndexError, match="62"):
        pk.scatter(x[:62], ids[:63], rows[:63])
    with pytest.raises(TypeError, match="scale"):
        pk.gather(x, ids[:63], scale=1)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        pk.scatter(x, ids[:63], rows[:63])
    assert not x.any()


def test_a_negative_padding_id_follows_the_table():
    x, ids = np.ones((64, 2), np.float32), np.array([[62, 62, 0]])
    assert [pk.gather_pool(x[:rows], ids, padding_id=-1)[0, 0] for rows in (64, 63)] == [3, 1]


def test_results_in_column_order_follow_their_length():
    x = np.asfortranarray(np.arange(200, dtype=np.float32).reshape(100, 2))
    for count in (64, 63):
        np.testing.assert_array_equal(pk.gather(x, np.arange(count)), x[:count])


def test_a_scale_of_zero_keeps_its_sign():
    for scale in (0.0, -0.0):
        assert np.signbit(pk.scatter(np.ones(1), [0], [1.0], "set", scale=scale)[0]) == np.signbit(scale)
