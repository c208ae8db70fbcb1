"""Chooses how the direct kernel for gradients fills its vectors and orders its loops."""

from __future__ import annotations

import math

from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.backward import emit_backward
from poolkit.backends.cpu.window.direct.layout import (
    LARGEST_KNOWN,
    LARGEST_SHUFFLED_STRIDE,
    Overrun,
    TaskLayout,
    can_roll,
    has_short_rows,
    is_small,
    lane_axis,
    prefers_memory_order,
    step_cells,
)
from poolkit.backends.cpu.window.direct.plans import Backward
from poolkit.backends.cpu.window.footprint import footprint_operands
from poolkit.backends.cpu.window.nest import Nest
from poolkit.formulas.emitter import F64, I32, I64
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import FLOAT64
from poolkit.spec.sizes import ceil_div

UNROLLED_READERS = 9


def schedule_backward(nest: Nest, target: Target) -> KernelLaunch:
    signature, geometry = WindowSignature.of(nest.pool), nest.pool.geometry
    nest = nest if nest.dims else nest.with_unit_dim()
    if nest.dims[-1].axis.window <= LARGEST_SHUFFLED_STRIDE:
        nest = nest.with_rows_joined()
    dim, channels = lane_axis(nest, "dx")
    axes = [each.axis for each in nest.dims[: dim + 1]]
    axis = axes[dim]
    in_phases = is_small(axis) and not axis.repeats
    in_phases &= axis.is_identity or (axis.outputs > 1 and axis.size > axis.stride)
    in_phases &= axis.window <= 2 or not signature.formula.has_costly_taps
    is_shaped = signature.has_footprint and not signature.has_winners
    in_phases &= not (is_shaped and signature.divisor in ("padded", "window"))  # counted output by output
    band_axis = None if signature.formula.shares_vary else _band_axis(nest, dim)

    # A cell of the band's axis, or of the lanes' when it goes in phases, is one stride of elements.
    spans = [each.stride if number == band_axis else 1 for number, each in enumerate(axes)]
    phases = spans[dim] = axis.stride if in_phases else 1
    lengths = [ceil_div(each.size, span) for each, span in zip(axes, spans, strict=True)]
    length = lengths[dim]

    is_wide = signature.formula.has_steep_shares or FLOAT64 in nest.dtypes.values()
    sum_type = F64 if is_wide else nest.sum_type(axes)
    per_register = target.vector_bytes // max(sum_type.size, *(each.size for each in nest.dtypes.values()))
    registers = 4 if axis.is_identity or axis.is_whole else 2 if phases == 1 else 1
    waiting_rows = 1 if band_axis is None else axes[band_axis].window
    # Shuffles and winners need half of the registers.
    room = target.registers * (3 if axis.is_identity and not signature.has_winners else 2) // 4
    if signature.formula.shares_vary:  # each tap is more code, which only plain loads leave room for
        registers = 2 if axis.is_identity else 1
    while registers > 1 and registers * waiting_rows > room:
        registers //= 2
    if not (in_phases or axis.is_whole) and axis.extent < 2 * per_register:
        registers = 1
    reads_by_element = any(not nest.problem.is_pooled(name) for name in nest.problem.inputs)
    may_overhang = not reads_by_element and not axis.repeats
    cells = step_cells(length, per_register, registers, channels, may_overhang=may_overhang)
    if axis.size % phases:
        cells = max(cells, 2)  # a ragged row's last step must keep at least half of its elements

    corresponds = axis.outputs == length >= cells and not (axis.overlaps or axis.is_clipped or axis.before)
    always_inside = in_phases and corresponds
    layout = TaskLayout(nest, "dx", lengths, spans, channels, cells, band_axis)
    overrun = _overrun(nest, axes, spans, cells) if in_phases and not always_inside else None
    lanes, arguments = layout.finish(overrun)
    is_plain_average = signature.formula.divides and not signature.is_masked and nest.pool.min_count <= 1
    is_regular = not (is_shaped or any(each.adaptive for each in geometry.windows))
    plan = Backward(
        nest.signature(LARGEST_KNOWN),
        signature,
        lanes,
        "phases" if in_phases else "spread",
        lead=axis.before % phases,
        ragged=axis.size % phases > 0 or cells > length,
        always_inside=always_inside,
        divides_last=is_plain_average and is_regular and any(each.overlaps for each in geometry.windows),
        readers=_unrolled_readers(axes, band_axis) if not signature.formula.shares_vary else (),
        sum_type=sum_type,
        offset_type=I32 if axis.extent < 2**30 else I64,
    )
    nest = layout.nest
    parameters = (
        nest.parameters(signature) | arguments | {"cells": length if dim else nest.with_batch(length)}
    )
    if band_axis is not None:
        parameters["band"] *= spans[band_axis]
    for number, each in enumerate(axes):
        # Only an average minds whether a window is clipped.
        interior = each.interior if signature.needs_count or signature.divisor else range(each.outputs)
        parameters |= {f"interior{number}": interior.start, f"interiors{number}": len(interior)}
    parameters["interiors0"] = nest.with_batch(parameters["interiors0"])
    work = math.prod(geometry.pooled_shape) * geometry.taps * nest.dtypes["dx"].size
    operands = [*range(len(nest.dtypes)), *footprint_operands(nest)] if is_shaped else None
    cost = nest.bytes_moved + work // 4
    return KernelLaunch(
        emit_backward, plan, parameters, target, layout.tasks, cost, layout.scratch_bytes, operands
    )


def _band_axis(nest: Nest, dim: int) -> int | None:
    """A band reads each row of outputs once for all the rows under it, and spares them their own set-up."""
    axes = {
        number: each.axis
        for number, each in enumerate(nest.dims[:dim])
        if can_roll(each.axis) and not prefers_memory_order(nest, "dx", each.axis)
    }
    short = dim - 1 if dim - 1 in axes and has_short_rows(nest, "dx", dim - 1) else None
    overlapping = [number for number, axis in axes.items() if axis.overlaps]
    if short is not None and (short in overlapping or not overlapping):
        return short
    return overlapping[0] if overlapping else None


def _unrolled_readers(axes: list[Axis], band_axis: int | None) -> tuple[int, ...]:
    """Along rows of channels a window is little code, and a loop over a few would double it."""
    readers = tuple(1 if number == band_axis else axis.most_readers for number, axis in enumerate(axes))
    is_regular = all(can_roll(axis) for axis in axes)
    return readers if axes[-1].is_identity and is_regular and math.prod(readers) <= UNROLLED_READERS else ()


def _overrun(nest: Nest, axes: list[Axis], spans: list[int], cells: int) -> Overrun:
    def reads(number: int, first: int, last: int) -> tuple[int, int]:
        axis, span = axes[number], spans[number]
        if axis.adaptive or axis.repeats:
            return 0, axis.outputs
        low, high = first * span + axis.before - axis.extent + 1, last * span + axis.before
        return low // axis.stride, high // axis.stride + 1

    axis = axes[-1]
    past_the_outputs = max(reads(len(axes) - 1, 0, ceil_div(axis.size, axis.stride))[1] - axis.outputs, 0)
    operands = [name for name in nest.problem.inputs if nest.problem.is_pooled(name)]
    return Overrun(operands, cells + axis.extent + abs(axis.before) + past_the_outputs, reads)
