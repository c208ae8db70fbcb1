"""Direct kernels, which visit every tap of every window. They accept any window problem."""

from __future__ import annotations

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.program import Temporary
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.backward_schedule import schedule_backward
from poolkit.backends.cpu.window.direct.forward_schedule import part_bytes, schedule_forward
from poolkit.backends.cpu.window.direct.plans import Backward, Forward
from poolkit.backends.cpu.window.families import load
from poolkit.backends.cpu.window.nest import Nest
from poolkit.spec.window import PoolGradient

_REASONS = {
    "inner": "the innermost axis is not pooled, so each tap is a plain vector load",
    "unrolled": "a small window along the innermost axis: shuffles turn loads into one vector a tap",
    "looped": "a long window at a short stride along the innermost axis: one load a tap",
    "taps": "a long window along the innermost axis: vectors lie across its taps",
    "uneven": "short windows of varying length along the innermost axis: one masked vector of taps each",
    "phases": "each element gathers from the outputs over it, which are plain vector loads",
    "spread": "each output is repeated across the elements that its window covers",
}


def prepare(nest: Nest, target: Target) -> Kernel:
    if isinstance(nest.problem, PoolGradient):
        launch, *joining = [schedule_backward(nest, target)]
    else:
        launch, *joining = schedule_forward(nest, target)
    plan = launch.signature
    assert isinstance(plan, Forward | Backward)
    method = "inner" if plan.nest.ranks[plan.lanes.dim] is None else plan.method
    operands = [*range(len(nest.dtypes)), *(Temporary("parts", part_bytes(launch)) for _ in joining)]
    return Kernel(
        name=f"direct {'gradient' if isinstance(plan, Backward) else 'pooling'} ({method})",
        reason=_REASONS[method],
        source=lambda: "\n".join(each.source() for each in (launch, *joining)),
        load=lambda: load(nest.problem, *((each, operands) for each in (launch, *joining))),
        schedule={"target": target.name, "lanes": plan.lanes.count, "tasks": launch.tasks},
    )
