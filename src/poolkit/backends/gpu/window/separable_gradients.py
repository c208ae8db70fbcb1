"""Gradients of large overlapping windows, one dimension at a time."""

from __future__ import annotations

from dataclasses import replace

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.backends.gpu.window.derivatives import Flow, GradientResults, Summing
from poolkit.backends.gpu.window.gradients import add_gradient_loops, add_gradient_tiles
from poolkit.backends.gpu.window.separable import add_separable, check_overlap
from poolkit.backends.gpu.window.space import Space
from poolkit.backends.gpu.window.stages import SavedStates
from poolkit.spec.axis import Axis
from poolkit.spec.nest import unpooled
from poolkit.spec.window import Pool, PoolGradient


def _is_sliding_sum(space: Space, pool: Pool) -> bool:
    return pool.reduction.is_linear and all(axis.stride == 1 and not axis.repeats for axis in space.axes)


def is_separable(space: Space, pool: Pool) -> bool:
    # Windows that chose one row may then have chosen different places in it.
    if space.footprint or not pool.reduction.is_monoid:
        return False
    return _is_sliding_sum(space, pool) or (
        len(space.active) > 1 and not pool.reduction.shares_vary and pool.no_winner == "none"
    )


def separable_gradient(program: GpuProgram, problem: PoolGradient, setting: Setting) -> None:
    space, flow, pool = Space.of(problem, setting, "dx"), Flow(problem), problem.pool
    check_overlap(space)
    if not is_separable(space, pool):
        raise Declined("the shares do not factor into several axes")
    if _is_sliding_sum(space, pool):
        _add_transposed(program, setting, space, replace(flow, is_blocked=True))
        return
    for d, along, names in space.passes(program, space.active, flow.state_types, backward=True):
        flow = replace(flow, earlier=flow.later, later=names, tap_step=space.dimensions[d].tap_step)
        try:
            add_gradient_tiles(program, setting, along, flow)
        except Declined:
            add_gradient_loops(program, setting, along, flow)


def _add_transposed(program: GpuProgram, setting: Setting, space: Space, flow: Flow) -> None:
    """At stride 1 the windows over an element are a sliding window over the outputs' shares."""
    axes = space.axes
    outputs = [axis.outputs for axis in axes]
    space, shares = space.with_temporaries(program, flow.state_types, outputs)
    add_gradient_tiles(
        program, setting, space.with_axes([*map(unpooled, outputs)]), replace(flow, later=shares)
    )
    space = space.with_axes([*map(_transposed, axes)])
    add_separable(program, setting, space, Summing(flow.problem), SavedStates(shares), GradientResults(flow))


def _transposed(axis: Axis) -> Axis:
    before = axis.extent - 1 - axis.before
    after = axis.size + axis.before - axis.outputs
    return Axis(axis.outputs, axis.window, 1, axis.size, axis.dilation, before, after).trimmed()
