"""Vector kernels generated with LLVM. Each family is imported when a problem first needs it."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from poolkit.backends.base import Kernel
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.unpool import Placement
from poolkit.spec.window import WindowProblem


def prepare(problem: Problem, strides: Mapping[str, Strides], device: None) -> Kernel:
    if isinstance(problem, WindowProblem):
        return replace(_prepare_window(problem, strides), fixed=frozenset(problem.lengths))
    family = importlib.import_module(f"{__name__}.{'unpool' if isinstance(problem, Placement) else 'table'}")
    return cast(Kernel, family.prepare(problem, strides))


def _prepare_window(problem: WindowProblem, strides: Mapping[str, Strides]) -> Kernel:
    from poolkit.backends.base import Declined
    from poolkit.backends.cpu.program import link
    from poolkit.backends.cpu.target import current_target
    from poolkit.backends.cpu.window import direct, separable
    from poolkit.backends.cpu.window.nest import Nest

    if 0 in next(iter(problem.outputs.values())).shape:
        arrays = len(problem.inputs) + len(problem.outputs)
        return Kernel("nothing", "the result is empty", str, lambda: link(problem.arguments, arrays))
    nest, target = Nest.of(problem, strides), current_target()
    try:
        return separable.prepare(nest, target)
    except Declined as reason:
        return replace(direct.prepare(nest, target), declined={"large windows": str(reason)})
