"""Plain NumPy with its own index arithmetic: slow, and the oracle for every other back end.

It shares the problem descriptions with them, and neither their formulas nor the methods of `Axis`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.base import Kernel
from poolkit.backends.reference import unpool, window
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.unpool import Unpool, UnpoolGradient
from poolkit.spec.window import Pool, PoolGradient, PoolTangent
from poolkit.system.critical import critical_section

# Each takes the problem and its arrays by name, and fills the outputs.
_SOLVERS: dict[type[Problem], Callable[..., None]] = {
    Pool: window.pool,
    PoolGradient: window.gradient,
    PoolTangent: window.tangent,
    Unpool: unpool.unpool,
    UnpoolGradient: unpool.gradient,
}


@critical_section()
def prepare(problem: Problem, strides: Mapping[str, Strides]) -> Kernel:
    if type(problem) not in _SOLVERS:
        from poolkit.backends.reference import table

        return table.prepare(problem, strides)
    solve = _SOLVERS[type(problem)]

    def launch(*arrays: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            solve(problem, dict(zip((*problem.inputs, *problem.outputs), arrays, strict=True)))

    source = functools.partial(inspect.getsource, solve)
    return Kernel("reference", "the reference back end was asked for", source, lambda: launch)
