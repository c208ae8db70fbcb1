"""Direct kernels, which visit every tap of every window. They take any geometry."""

from __future__ import annotations

from collections.abc import Mapping

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.program import Varying, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.backward_schedule import schedule_backward
from poolkit.backends.cpu.window.direct.forward_schedule import schedule_forward
from poolkit.backends.cpu.window.direct.plans import Backward, Forward
from poolkit.backends.cpu.window.nest import Nest
from poolkit.spec.problem import Strides
from poolkit.spec.window import PoolGradient, WindowProblem

_REASONS = {
    "inner": "the innermost axis is not pooled, so each tap is a plain vector load",
    "unrolled": "a small window along the innermost axis: shuffles turn loads into one vector a tap",
    "looped": "a long window at a short stride along the innermost axis: one load a tap",
    "taps": "a long window along the innermost axis: vectors lie across its taps",
    "uneven": "short windows of varying length along the innermost axis: one masked vector of taps each",
    "phases": "each element gathers from the outputs over it, which are plain vector loads",
    "spread": "each output is repeated across the elements that its window covers",
}


def prepare(problem: WindowProblem, strides: Mapping[str, Strides], target: Target) -> Kernel:
    nest, is_gradient = Nest.of(problem, strides), isinstance(problem, PoolGradient)
    nest.check_monoid()
    launches = [schedule_backward(nest, target)] if is_gradient else schedule_forward(nest, target)
    plan, tasks = launches[0].signature, launches[0].tasks
    assert isinstance(plan, Forward | Backward)
    method = "inner" if plan.nest.ranks[plan.lanes.dim] is None else plan.method
    name = f"direct {'gradient' if is_gradient else 'pooling'} ({method})"
    schedule = {"target": target.name, "lanes": plan.lanes.count, "tasks": tasks}
    return kernel_of(problem, name, _REASONS[method], launches, schedule, varies=isinstance(tasks, Varying))
