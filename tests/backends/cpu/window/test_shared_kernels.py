"""Trying many windows must not mean many compiles."""

import numpy as np
import pytest

import poolkit as pk
from poolkit.backends.cpu import program
from poolkit.dispatch.cache import forget_plans


class StoppedError(Exception):
    pass


@pytest.mark.parametrize("op", ["max", "min", "sum", "avg", "lp", "var", "std"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2000,), {}),
        ((2000,), {"stride": 1}),
        ((100_000,), {"stride": 1, "padding": "causal"}),
        ((200, 200), {"stride": 1, "padding": "same"}),
    ],
)
def test_a_hundred_lengths_need_at_most_fifteen_kernels(op, shape, options, monkeypatch):
    keys = set()

    def note(key, source, target):
        keys.add(key)
        raise StoppedError

    forget_plans()
    monkeypatch.setattr(program, "compile_kernel", note)
    for length in range(2, 102):
        with pytest.raises(StoppedError):
            getattr(pk, f"{op}_pool")(np.zeros(shape), (length,) * len(shape), **options)
    assert len(keys) <= 15
