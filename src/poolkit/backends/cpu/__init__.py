"""Vector kernels generated with LLVM. Each family is imported when a problem first needs it."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from poolkit.backends.base import Kernel
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.unpool import Placement
from poolkit.spec.window import WindowProblem
from poolkit.system.critical import critical_section

if TYPE_CHECKING:
    from poolkit.backends.base import Backend


@critical_section()
def prepare(problem: Problem, strides: Mapping[str, Strides]) -> Kernel:
    kernel = _choose(problem, strides)
    return replace(kernel, source=critical_section()(kernel.source), load=critical_section()(kernel.load))


def _choose(problem: Problem, strides: Mapping[str, Strides]) -> Kernel:
    if isinstance(problem, WindowProblem):
        return _prepare_window(problem, strides)
    family: Backend = importlib.import_module(
        f"{__name__}.{'unpool' if isinstance(problem, Placement) else 'table'}"
    )
    return family.prepare(problem, strides)


def _prepare_window(problem: WindowProblem, strides: Mapping[str, Strides]) -> Kernel:
    from poolkit.backends.base import Declined
    from poolkit.backends.cpu.program import Program
    from poolkit.backends.cpu.target import current_target
    from poolkit.backends.cpu.window import direct, separable
    from poolkit.backends.cpu.window.nest import Nest

    if 0 in next(iter(problem.outputs.values())).shape:
        return Kernel("nothing", "the result is empty", source=str, load=Program)
    nest, target = Nest.of(problem, strides), current_target()
    try:
        return separable.prepare(nest, target)
    except Declined as reason:
        return replace(direct.prepare(nest, target), declined={"large windows": str(reason)})
