"""Calls that share the checks and the plan of an earlier one with other counts or another scale."""

import contextlib

import numpy as np
import pytest

import poolkit as pk
from poolkit.dispatch import cache
from poolkit.dispatch.cache import forget_plans


@contextlib.contextmanager
def nothing_is_prepared():
    known = set(cache.entries)
    yield
    assert set(cache.entries) == known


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
        lambda: pk.scatter(x.astype(np.int32), ids, y.astype(np.int32), scale=-20),
        lambda: pk.scatter(x.copy(), ids, y[:bags], offsets=offsets, weights=weights),
        lambda: pk.gather_pool(x, ids, offsets, "max", return_indices=True, fill=7)[1],
        lambda: pk.gather_pool(x, square),
        lambda: pk.gather_pool(y, None, offsets),
        lambda: pk.segment_pool(x, segments, count=bags, ids=ids),
        lambda: pk.segment_pool(y, np.arange(count) % bags),
        lambda: pk.gather(x, ids, padding_id=None, invalid="skip"),
        lambda: pk.segment_pool(y, segments, count=np.int64(bags)),
        lambda: pk.vjp(pk.segment_pool, y, segments, count=bags)[1](y[:bags]),
        lambda: pk.vjp(pk.gather, x, ids)[1](y),
        lambda: pk.vjp(pk.gather_pool, x, ids, offsets, "mean")[1](y[:bags]),
    ]


@pytest.mark.parametrize(("rows", "count"), [(320, 1280), (20_480, 18_432)])
def test_other_counts_and_scales_need_no_checks_and_no_plan(rows, count):
    forget_plans()
    for call in calls(rows, count, 63):
        call()
    for call in calls(rows - 11, count - count // 11, 61):
        with nothing_is_prepared():
            found = call()
        with pk.use_backend("reference"):
            np.testing.assert_allclose(found, call(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_new_constants_need_no_checks_and_no_plan(sign):
    x = np.float32([[1, -2, 3, 5]])

    def check(a):
        post = [pk.post.linear(sign * a, a + 1.25)]
        assert pk.max_pool(x, (2,), post=post).tolist() == [[sign * a + a + 1.25, 5 * sign * a + a + 1.25]]
        assert pk.min_pool(x, (1,), padding=1, fill=sign * a)[0, 0] == sign * a
        assert pk.avg_pool(x, (4,), divisor=sign * a)[0, 0] == pytest.approx(7 * sign / a)
        assert pk.lp_pool(x, (2,), p=a)[0, 0] == pytest.approx((1 + 2**a) ** (1 / a))

    check(0.5)
    with nothing_is_prepared():
        check(2.125)


def test_equal_constants_may_part():
    x = np.float32([1, 2])
    found = [
        pk.max_pool(x, 2, post=[pk.post.linear(*pair)]).item()
        for pair in ((0.5, 0.5), (0.25, 1.5), (0.5, 0.5))
    ]
    assert found == [1.5, 2, 1.5]


def test_a_float_does_not_stand_for_an_equal_integer_setting():
    x = np.float32([1])
    for a in (20.0, 21.0):
        found = pk.max_pool(x, 1, padding=1, fill=20, post=[pk.post.linear(1, a)])
        with pk.use_backend("reference"):
            fresh = pk.max_pool(x.tolist(), 1, padding=1, fill=20, post=[pk.post.linear(1, a)])
        assert found.tolist() == fresh.tolist()
        assert pk.lp_pool(np.int32([2, 2]), 2, p=20, padding=(2,), fill=a, dtype=np.int32).tolist() == [
            a,
            2,
            a,
        ]


def test_a_fill_is_checked_against_a_narrow_type_each_time():
    x = np.float16([1])
    assert pk.max_pool(x, 1, padding=1, fill=100.5)[0] == 100.5
    with pytest.raises(ValueError, match="fill"):
        pk.max_pool(x, 1, padding=1, fill=70000.5)


def test_every_spelling_of_a_setting_shares_one_route():
    x = np.ones((4, 4), np.float32)
    pk.max_pool(x, (2, 2), skipna=True, fill=1.0)
    with nothing_is_prepared():
        for window in ([2, 2], (np.int64(2), np.uint8(2))):
            pk.max_pool(x, window, skipna=np.True_, fill=np.float32(1))


@pytest.mark.parametrize("order", "CF")
def test_lengths_of_one_class_in_every_role(order, backend):
    """Lengths that happen to be equal in one call must not be confused in the next."""
    rng = np.random.default_rng(0)
    for rows, columns, count in rng.integers(33, 37, (40 if backend == "cpu" else 3, 3)):
        x = np.asarray(rng.integers(0, 9, (rows, 34)), np.float32, order)
        ids, mask = rng.integers(0, 33, count), rng.random((rows, 1)) < 0.5
        np.testing.assert_array_equal(pk.gather(x, ids), x[ids])
        np.testing.assert_array_equal(pk.gather(x, ids, axis=1), x[:, ids])
        np.testing.assert_array_equal(pk.sum_pool(x, (1, 34), where=mask)[:, 0], (x * mask).sum(1))
        np.testing.assert_array_equal(pk.sum_pool(x[:, 0], 2, stride=1), x[1:, 0] + x[:-1, 0])
        np.testing.assert_array_equal(
            pk.segment_pool(np.ones(count), ids, count=columns), np.bincount(ids, None, columns)
        )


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
