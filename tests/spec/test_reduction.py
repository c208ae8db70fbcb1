"""A reduction that is not known is never taken for another."""

from dataclasses import replace

import numpy as np
import pytest

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.formulas.catalog import Sum
from poolkit.frameworks.host import solve
from poolkit.spec.reduction import REDUCTIONS

X = np.arange(4.0)
CALLS = {"window": (pk.sum_pool, X, 2), "table": (pk.segment_pool, X, [0, 0, 1, 1])}


@pytest.mark.parametrize(("use", "op"), [("window", "total"), ("window", "set"), ("table", "lp")])
def test_a_problem_refuses_a_reduction_that_its_kind_lacks(use, op):
    with pytest.raises(ValueError, match=f"no {use} reduction '{op}'"):
        replace(describe_call(*CALLS[use]).problem, op=op)


@pytest.mark.parametrize("use", CALLS)
def test_the_reference_refuses_a_reduction_that_only_the_kernels_know(use, monkeypatch):
    monkeypatch.setitem(REDUCTIONS[use], "total", Sum)
    call = describe_call(*CALLS[use])
    with pk.use_backend("reference"), pytest.raises(NotImplementedError, match="total"):
        solve(replace(call.problem, op="total"), call.inputs)
