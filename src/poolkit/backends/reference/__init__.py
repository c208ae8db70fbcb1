"""Plain NumPy with its own index arithmetic: slow, and the oracle for every other back end.

It shares the problem descriptions with them, and neither their formulas nor the methods of `Axis`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from poolkit.backends.base import Kernel, Program
from poolkit.backends.reference import table, unpool, update, window
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.table import Dot, GatherScatter
from poolkit.spec.unpool import Unpool, UnpoolGradient
from poolkit.spec.update import Update
from poolkit.spec.window import Pool, PoolGradient, PoolTangent

# Each takes the problem and its arrays by name, and fills the outputs.
_SOLVERS: dict[type[Problem], Callable[..., None]] = {
    Pool: window.pool,
    PoolGradient: window.gradient,
    PoolTangent: window.tangent,
    GatherScatter: table.solve,
    Dot: table.solve,
    Update: update.solve,
    Unpool: unpool.unpool,
    UnpoolGradient: unpool.gradient,
}


def prepare(problem: Problem, strides: Mapping[str, Strides], device: None) -> Kernel:
    solve, first = _SOLVERS[type(problem)], len(problem.arguments)

    def launch(*operands: Any) -> int:
        arrays = dict(zip((*problem.inputs, *problem.outputs), operands[first:], strict=True))
        with np.errstate(all="ignore"):
            solve(problem.given(operands[:first]), arrays)
        return 0

    source = functools.partial(inspect.getsource, sys.modules[solve.__module__])
    return Kernel("reference", "the reference back end was asked for", source, lambda: Program(launch))
