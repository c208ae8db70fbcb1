"""The gradient of a maximum over `groups` of small planes: a run-merging scatter-add down each column.

Few winners are listed, so only those are decoded. Until then a winner is known by a key of bit fields: its
tap number in the column's first window, however far below that it lies; the column; and the group's member.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.groups import (
    Group,
    PlaneGrouping,
    StripGroup,
    VectorLine,
    constant_axis,
    each_group,
    each_line,
)
from poolkit.backends.cpu.window.separable.run_accumulator import (
    NO_WINNER,
    AccumulatorSignature,
    RunAccumulator,
    argmax_tap,
)
from poolkit.backends.cpu.window.separable.tiles import Tile, is_below
from poolkit.backends.cpu.window.separable.tiling import ScratchLayout
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import I32, TRUTH, Value
from poolkit.formulas.windows import tap_numbers
from poolkit.spec.sizes import ceil_div


@dataclass(frozen=True)
class PlaneScatterSignature:
    grouping: PlaneGrouping
    accumulator: AccumulatorSignature


def plane_scatter_launch(nest: Nest, target: Target) -> KernelLaunch | None:
    """None unless the pooling is a maximum or a minimum over many small, dense planes."""
    axes = [dim.axis for dim in nest.dims if dim.rank is not None]
    share, total = nest.sum_type(axes[:1]), nest.sum_type(axes)
    grouping = PlaneGrouping.of(nest, target, [share.size])
    if grouping is None or not nest.pool.selects or axes[0].dilation > 1:
        return None
    widths = key_widths(grouping)
    if widths[0] > 19 or sum(widths) > 31:  # see `tap_numbers`
        return None
    accumulator, scratch = AccumulatorSignature(grouping.lanes, share, total), ScratchLayout()
    elements = math.prod(axis.size for axis in axes) * grouping.members
    accumulator.reserve(scratch, elements, (axes[0].outputs + 1) * grouping.lanes)
    return grouping.launch(
        emit_plane_scatter, PlaneScatterSignature(grouping, accumulator), nest, target, scratch
    )


def key_widths(grouping: PlaneGrouping) -> list[int]:
    first, *inner = grouping.axes
    taps = ((first.outputs - 1) * first.stride + first.window) * math.prod(axis.window for axis in inner)
    return [(count - 1).bit_length() for count in (taps, *(axis.outputs for axis in inner), grouping.members)]


def emit_plane_scatter(k: VectorEmitter, signature: PlaneScatterSignature) -> None:
    PlaneScatter(k, signature).emit()


class PlaneScatter:
    """Totals lie as the gradient does: plane after plane, or with the members of each cell together."""

    def __init__(self, k: VectorEmitter, signature: PlaneScatterSignature) -> None:
        self.k = k
        grouping = self.grouping = signature.grouping
        self.axes = grouping.axes
        self.tile = Tile(k, grouping.tile)
        self.accumulator = RunAccumulator(self.tile, signature.accumulator, self._locate)
        self.shifts = [0, *itertools.accumulate(key_widths(grouping))]
        self.dtypes = self.tile.nest.dtypes
        self.cells = math.prod(axis.size for axis in self.axes)
        is_last = grouping.channels > 1
        self.cell_pitch, self.member_pitch = (grouping.members, 1) if is_last else (1, self.cells)

    def emit(self) -> None:
        with each_group(self.tile, self.grouping) as groups:
            self.accumulator.clear()
            self._list_winners(**groups)
            self.accumulator.add_all()
            (self._store_cells if self.grouping.channels > 1 else self._store_planes)(groups["dx"])

    def _list_winners(self, dy: Group, argmax: Group, dx: Group) -> None:
        k, accumulator, grouping, (first, *inner) = self.k, self.accumulator, self.grouping, self.axes
        lengths = [axis.outputs for axis in inner]
        cells, weight = math.prod(lengths), math.prod(axis.window for axis in inner)
        pace = ceil_div(self.cells * grouping.lanes * self.dtypes["dx"].size, cells * first.outputs)
        with each_line(k, grouping, lengths) as line:
            for group in (dy, argmax):
                group.seek(line.row * lengths[-1] + line.column, line.vector, 1, cells)
            corner, is_new = self._first_keys(line)
            held, corners = k.variable(accumulator.nothing), k.variable(corner)
            with k.loop(0, first.outputs * cells, cells, entered=True) as cell:
                tap_number = argmax_tap(k, argmax.load(cell), I32)
                is_tap = is_below(tap_number, k.constant(first.window * weight, I32))
                key = k.select(is_tap & is_new, corners.get() + tap_number, NO_WINNER)
                share = widen(k, dy.load(cell), self.dtypes["dy"], accumulator.signature.share)
                held.set(accumulator.follow(held.get(), (key, share)))
                corners.set(corners.get() + first.stride * weight)
                if isinstance(dx, StripGroup):
                    dx.prefetch(pace)
            accumulator.list(held.get())
            accumulator.add_blocks()

    def _first_keys(self, line: VectorLine) -> tuple[Value, Value]:
        """Of the first taps of a line's first windows, and whether no strip before it had those too."""
        k, side, lanes = self.k, self.grouping.side, range(self.grouping.lanes)
        columns = k.vector([lane % side for lane in lanes], I32) + line.column.to(I32)
        members = k.vector([lane // side for lane in lanes], I32) + line.vector.to(I32) * len(lanes)
        keys = k.constant(0, I32)
        for field, shift in zip((*line.outputs, columns, members), self.shifts[1:-1], strict=True):
            keys += field.to(I32) << shift
        if self.axes[-1].outputs % side == 0:
            return keys, k.constant(True, TRUTH)
        return keys, columns >= line.strip.to(I32) * side

    def _locate(self, keys: Value) -> Value:
        k, axes = self.k, [constant_axis(self.k, axis) for axis in self.axes]
        fields = itertools.pairwise(self.shifts)
        tap_number, *outputs, member = (keys >> low & (1 << high - low) - 1 for low, high in fields)
        taps = tap_numbers(k, self.tile.signature.pooling, tap_number, [axis.window for axis in axes], I32)
        cell, is_present = k.constant(0, I32), keys > NO_WINNER
        for axis, output, tap in zip(axes, (axes[0].zero, *outputs), taps, strict=True):
            position = axis.start(output) + tap * axis.dilation
            cell = cell * axis.size + position
            is_present &= is_below(position, axis.size)
        return k.select(is_present, cell * self.cell_pitch + member * self.member_pitch, NO_WINNER)

    def _gradient(self, element: Value, lanes: int) -> Value:
        total = self.accumulator.signature.total
        totals = self.k.load(self.accumulator.totals + element * total.size, total, lanes)
        return narrow(self.k, totals, self.dtypes["dx"])

    def _store_planes(self, dx: Group) -> None:
        k, lanes = self.k, min(self.grouping.lanes, 1 << self.cells.bit_length() - 1)
        with (
            k.loop(0, self.grouping.members, entered=True) as member,
            k.loop(0, self.cells, lanes, entered=True) as cell,
        ):
            cell = k.minimum(cell, self.cells - lanes) if self.cells % lanes else cell
            address = dx.origin + member * dx.member_stride + cell * self.dtypes["dx"].size
            k.store(address, self._gradient(member * self.cells + cell, lanes))

    def _store_cells(self, dx: Group) -> None:
        k, columns, lanes = self.k, self.axes[-1].size, self.grouping.lanes
        with k.loops([(0, self.cells), (0, self.grouping.vectors)], entered=True) as (cell, vector):
            dx.seek(cell, vector, columns, self.cells)
            dx.store(0, self._gradient(cell * self.cell_pitch + vector * lanes, lanes))
