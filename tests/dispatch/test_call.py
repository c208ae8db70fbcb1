"""Calls are remembered for speed. Nothing that a caller can see may depend on that."""

import gc
import json
import weakref

import numpy as np
import pytest

import poolkit as pk


def test_a_repeated_call_reads_new_values_into_a_new_result():
    x = np.zeros(4, np.float32)
    results = []
    for value in (1, 2, 3):
        x[0] = value
        results.append(pk.max_pool(x, 2))
    assert [result.tolist() for result in results] == [[1, 0], [2, 0], [3, 0]]


@pytest.mark.parametrize("side", [4, 300])
def test_one_shape_in_several_layouts_and_types(side):
    base = np.random.default_rng(0).integers(0, 99, (side, side)).astype(np.float32)
    variants = [base, base.T, base[::-1], base.astype(">f4"), base.astype(np.int32)]
    for x in variants * 3:
        y = pk.max_pool(x, (2, 2))
        np.testing.assert_array_equal(y, x.reshape(side // 2, 2, -1, 2).max(axis=(1, 3)))
        assert y.flags.f_contiguous == x.flags.f_contiguous


@pytest.mark.parametrize("extra", [{}, {"where": np.ones(4, bool)}], ids=["alone", "with another array"])
def test_equal_values_of_other_types_are_checked_afresh(extra):
    x = np.ones(4, np.float32)
    for window in (1, (1,), (np.int64(1),)) * 2:
        pk.max_pool(x, window, **extra)
    for window in (1.0, True, (1.0,), (np.int64(1).view(np.float64),)):
        with pytest.raises(TypeError, match="window must be an integer"):
            pk.max_pool(x, window, **extra)
    for fill in (0.0, -0.0) * 2:
        assert np.signbit(pk.max_pool(x, 1, padding=1, fill=fill, **extra)[0]) == np.signbit(fill)


def test_a_list_that_changes_between_calls():
    x, window = np.arange(6.0), [2]
    assert [pk.max_pool(x, window).tolist() for _ in range(2)] == [[1, 3, 5]] * 2
    window[0] = 3
    assert pk.max_pool(x, window).tolist() == [2, 5]


def test_an_array_of_settings_is_read_each_time():
    x = np.arange(6.0)
    assert [pk.max_pool(x, np.array([taps])).size for taps in (2, 2, 3)] == [3, 3, 2]


def test_a_count_that_comes_from_the_values_is_found_each_time():
    x = np.ones(3)
    assert [pk.segment_pool(x, np.array([0, 0, last])).size for last in (1, 1, 4)] == [2, 2, 5]


def test_a_count_from_a_file_of_settings_is_checked_against_each_out():
    x, segments, settings = np.ones(3), np.array([0, 0, 4]), json.loads('{"count": 100}')
    assert pk.segment_pool(x, segments, out=np.empty(100), **settings)[:5].tolist() == [2, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="out has shape"):
        pk.segment_pool(x, segments, out=np.empty(101), **settings)


def test_one_array_in_two_roles():
    a, b = np.array([2, 0, 1]), np.array([0, 0, 2])
    assert [pk.gather(*pair).tolist() for pair in ((a, a), (a, b), (b, a), (a, a))] == [
        [1, 2, 0],
        [2, 2, 1],
        [2, 0, 0],
        [1, 2, 0],
    ]


def test_a_remembered_write_still_checks_its_target():
    table, ids, rows = np.zeros(3), np.array([1, 2, 0]), np.ones(3)
    for _ in range(2):
        assert pk.scatter(table, ids, rows, "set") is table
    table[:] = 1, 2, 3
    assert pk.scatter(table, ids, table[:], "set").tolist() == [3, 1, 2]
    with pytest.raises(IndexError, match="7"):
        pk.scatter(table, np.array([1, 2, 7]), rows, "set")
    table.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        pk.scatter(table, ids, rows, "set")
    assert table.tolist() == [3, 1, 2]


def test_arrays_keep_their_roles_in_any_order_of_keywords():
    table, ids, weights = np.array([1.0, 10.0]), np.array([0, 1]), np.array([2.0, 3.0])
    offsets = np.array([0, 2])
    for _ in range(2):
        assert pk.gather_pool(table, ids, offsets, weights=weights).tolist() == [32]
        assert pk.gather_pool(table, weights=weights, offsets=offsets, ids=ids).tolist() == [32]
        assert [y.tolist() for y in pk.max_pool(table, 2, return_indices=True)] == [[10], [1]]


def test_use_backend_overrides_a_remembered_call(monkeypatch):
    from poolkit.backends import reference

    x, prepared = np.ones(34, np.float32), []
    for _ in range(2):
        pk.max_pool(x, 17)
    prepare = reference.prepare
    monkeypatch.setattr(reference, "prepare", lambda *args: prepared.append(args) or prepare(*args))
    with pk.use_backend("reference"):
        pk.max_pool(x, 17)
    assert len(prepared) == 1


def test_no_argument_is_kept_alive():
    x, mask, out = np.ones(4), np.ones(4, bool), np.empty(2)
    alive = [weakref.ref(array) for array in (x, mask, out)]
    for _ in range(2):
        pk.avg_pool(x, 2)
        pk.avg_pool(x, 2, where=mask, out=out)
    del x, mask, out
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_the_array_can_be_passed_by_name():
    assert [pk.max_pool(x=np.arange(4.0), window=2).tolist() for _ in range(2)] == [[1, 3]] * 2
