"""Turns a problem's geometry into the terms that its kernel adds, and its planes into tasks."""

from __future__ import annotations

import math
from dataclasses import replace

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.short_rows.kernel import ShortRows, Terms, emit_short_rows
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import ceil_div, round_up

MOST_TERMS = 640  # vectors added in the code, which takes longer to compile with each
MOST_OVERLAP = 25  # windows over an element; beyond it, the prefixes and suffixes of `separable.planes` win
GROUP_BYTES = 2048  # of planes in a pass: enough for its stores to land before the other pass loads them


def kernel_for(nest: Nest, target: Target) -> Kernel:
    signature, is_gradient = WindowSignature.of(nest.pool), "dy" in nest.dtypes
    planes, *axes = (dim.axis for dim in nest.dims)
    # Terms are added in pairs, so none goes through many additions.
    sum_type = nest.sum_type(axes) if is_gradient else signature.float_sum_type(chain=1)
    lanes = target.vector_bytes // sum_type.size
    # A plane that is one window is cut into rows of one vector.
    height, width = axes if len(axes) > 1 else map(Axis.whole, (ceil_div(axes[0].size, lanes), lanes))
    down, along = (_terms(axis, is_gradient) for axis in (height, width))
    overlap = math.prod(min(axis.window / axis.stride, axis.outputs) for axis in axes)
    if overlap > MOST_OVERLAP and not is_gradient:
        raise Declined("the windows overlap widely")
    if width.window == width.stride == 2 and 2 * width.outputs > lanes:
        raise Declined("rows of pairs fill vectors well enough")
    if sum(map(len, down)) * ceil_div(width.size, lanes) + sum(map(len, along)) > MOST_TERMS:
        raise Declined("the windows have too many taps to write out")

    if nest.batch and planes.size // nest.batch % lanes:
        nest = replace(nest, batch=0)
    plane_bytes = nest.dims[0].strides["dx" if is_gradient else "x"]
    group = round_up(ceil_div(GROUP_BYTES, plane_bytes), lanes)
    plan = ShortRows(nest.signature(0), signature, tuple(axes), height, width, down, along, sum_type, lanes)
    tasks = nest.with_batch(planes.size // lanes)
    parameters = nest.parameters(signature) | {"group": group}
    scratch = group * height.outputs * plan.buffer_pitch * sum_type.size
    launch = KernelLaunch(emit_short_rows, plan, parameters, target, tasks, 2 * nest.bytes_moved, scratch)
    name = f"short rows ({'gradient' if is_gradient else 'pooling'})"
    reason = "sums over many small planes: columns are added as they lie, and rows transposed"
    schedule = {"target": target.name, "lanes": lanes, "tasks": tasks}
    return kernel_of(nest.problem, name, reason, [launch], schedule, varies=nest.batch > 0)


def _terms(axis: Axis, is_gradient: bool) -> Terms:
    windows = tuple(
        tuple(axis.start(output) + tap * axis.dilation for tap in axis.taps(output))
        for output in range(axis.outputs)
    )
    if not is_gradient:
        return windows
    return tuple(
        tuple(output for output, window in enumerate(windows) if position in window)
        for position in range(axis.size)
    )
