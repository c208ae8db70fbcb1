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
        ((2_000_000,), {"stride": 1, "padding": "causal"}),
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


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool])
def test_bits_do_not_depend_on_the_windows_that_came_before(op):
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random((150, 411)) < 0.9, -abs(rng.normal(size=(150, 411))), rng.choice([0.0, -0.0], 411)
    )
    alone = op(x, (9, 21), stride=1)
    wider = np.pad(x, [(0, 0), (0, 1)])
    for length in range(9, 20):
        pk.explain(op, wider, (9, length), stride=1)
    assert op(wider, (9, 21), stride=1)[:, :-1].tobytes() == alone.tobytes()
