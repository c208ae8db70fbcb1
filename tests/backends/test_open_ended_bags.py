"""Offsets without their last entry, as PyTorch has them, on every back end."""

from dataclasses import replace

import numpy as np
import pytest

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.frameworks import host


def open_ended(op, *args, offsets, count, **kwargs):
    closed = np.append(offsets, count)
    call = describe_call(op, *args, offsets=closed, **kwargs)
    index_map, side = call.problem.index_map, "source" if op is pk.scatter else "target"
    index_map = replace(index_map, **{side: replace(index_map.end(side), open_ended=True)})
    inputs = [np.array(offsets) if array is closed else array for array in call.inputs]
    return host.solve(replace(call.problem, index_map=index_map), inputs, call.out)[0]


@pytest.mark.parametrize("offsets", [[0], [0, 3, 3, 20], [0, 5, 700]])
def test_the_last_bag_ends_with_the_ids(offsets, backend):
    table, ids = np.arange(40.0).reshape(10, 4), np.arange(700) * 7 % 10
    bags = np.split(ids, offsets[1:])
    found = open_ended(pk.gather_pool, table, ids, offsets=offsets, count=700)
    np.testing.assert_array_equal(found, [table[bag].sum(0) for bag in bags])
    rows = table[: len(bags)]
    found = open_ended(pk.scatter, np.zeros((10, 4)), ids, rows, offsets=offsets, count=700)
    np.testing.assert_array_equal(found.T, rows.T @ [np.bincount(bag, minlength=10) for bag in bags])


@pytest.mark.parametrize("offsets", [[1], [0, 3, 2], [0, 6], [0, -1]])
def test_bad_offsets_raise(offsets, backend):
    with pytest.raises(ValueError, match="offsets"):
        open_ended(pk.gather_pool, np.ones((10, 4)), np.arange(5), offsets=offsets, count=5)
