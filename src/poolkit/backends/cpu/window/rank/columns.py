"""Small overlapping windows: a selection network for the window and rank, with an output in each lane.

Each column of a window is sorted once, for all the windows that hold it. Each output then merges its own
columns, in a network that is pruned to its rank. Where taps are absent a longer one serves, with every rank.

Windows share nothing but single columns: merged cores are the subject of US patent 11,756,175.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter, typed
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.footprint import ranked_mask
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.rank.elements import SourceRow
from poolkit.backends.cpu.window.rank.lanes import (
    LONGEST_HALO,
    LaneKernel,
    LaneLayout,
    LaneRow,
    LaneSignature,
    Task,
)
from poolkit.formulas.emitter import Value
from poolkit.formulas.networks import Network, Wires, emit_sort, value_at
from poolkit.formulas.ranks import Picked, known_ranks
from poolkit.spec.problem import Strides
from poolkit.spec.window import Pool

# Larger networks take too long to compile, and a sweep over windows would need too many of them.
MOST_TAPS, MOST_FOOTPRINT_TAPS, MOST_WIDE_TAPS = 100, 81, 64  # the last, for keys of 64 bits
WIDEST, TALLEST = 11, 25
LONE_ROWS = (3, 5, 7)
MOST_SHUFFLED = 4  # keys in a column that stays in registers
STORE_GATES = 2.5  # a list's element is stored and loaded in the time of this many gates

Column = tuple[int, ...]  # the staged rows that a footprint has at one tap along the lanes
Lists = Callable[[Column, int, int], Value]  # a step's keys of one rank of a sorted column, at a tap


@dataclass(frozen=True)
class ColumnMethod:
    across: tuple[int, ...]  # the window along the other pooled axes; staged rows are its taps, row-major
    parts: tuple[tuple[Column, int], ...]  # of a window, each with its first tap along the lanes
    ranks: tuple[int, int]  # of a whole window
    fraction: float
    rolls: bool  # a step down the band replaces only the oldest rows, since sorting ignores their order
    shift: int  # if not 0, sorted columns stay in registers, and shuffles move them by this many lanes a tap

    @functools.cached_property
    def lists(self) -> list[Column]:
        """The distinct columns, each of which is sorted at every position."""
        return sorted({column for column, _ in self.parts})

    def inputs(self, network: Network) -> list[Wires]:
        return [network.inputs((part, n, tap) for n in range(len(part))) for part, tap in self.parts]

    @functools.cached_property
    def gates(self) -> float:
        network = Network()
        outputs = network.select(self.inputs(network), sorted(set(self.ranks)))
        for each in self.lists:
            outputs += network.sort(network.inputs(each))
        return network.cost(outputs) + STORE_GATES * sum(len(each) for each in self.lists)


def prepare(pool: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if "q" not in pool.reduction.parameters:
        raise Declined("these kernels find quantiles")
    if pool.indices or pool.argmax:
        raise Declined("sorted columns forget where their elements came from")
    nest, footprint = Nest.of(pool, strides), pool.geometry.footprint
    layout = LaneLayout.folded(nest, target) or LaneLayout.of(nest, target)
    nest, axis = layout.nest, layout.along.axis
    if axis.stride != 1 or axis.window == 1 or layout.halo * pool.source.size > LONGEST_HALO:
        raise Declined("neighbours in a vector share no columns")
    pooled = sorted(
        (n for n, dim in enumerate(nest.dims) if dim.rank is not None), key=lambda n: nest.dims[n].rank or 0
    )
    outer = [number for number in pooled if number != layout.dim]
    across = tuple(nest.dims[number].axis.window for number in outer)
    height = math.prod(across)
    most = MOST_WIDE_TAPS if pool.source.size == 8 else MOST_FOOTPRINT_TAPS if footprint else MOST_TAPS
    if layout.taps > most or axis.window > WIDEST or height > TALLEST:
        raise Declined(f"a network for {height} by {axis.window} taps would be too large")
    if height == 1 and not footprint and axis.window not in LONE_ROWS:
        raise Declined("sorted runs serve many lengths with one kernel")

    low, high, fraction = known_ranks(layout.taps, pool.q, pool.method)
    band_axis = max(outer, default=None)
    band = None if band_axis is None else nest.dims[band_axis].axis
    rolls = not footprint and band is not None and band.stride == band.dilation == 1
    if footprint:
        mask = np.moveaxis(ranked_mask(nest), pooled.index(layout.dim), 0).reshape(axis.window, height)
        columns = (tuple(map(int, np.flatnonzero(column))) for column in mask)
    else:
        columns = (tuple(range(height)) for _ in range(axis.window))
    parts = tuple((column, tap) for tap, column in enumerate(columns) if column)
    method = ColumnMethod(across, parts, (low, high), fraction, rolls, 0)
    extra, step = layout.stages_presence, axis.dilation * layout.channels
    is_few = height <= MOST_SHUFFLED and axis.window <= 3
    if is_few and not (extra or footprint) and layout.halo <= min(target.vector_bytes // pool.source.size, 8):
        method = replace(method, shift=step)
    return layout.kernel(
        "selection network",
        "small windows overlap, so each column is sorted once",
        lambda k, signatures: ColumnKernel(k, *signatures).emit(),
        method,
        rows=height * (1 + extra) + sum(len(each) + extra for each in method.lists if not method.shift),
        gates=method.gates,
        halo=layout.halo,
        band_axis=band_axis,
        fits_short_rows=True,
    )


class ColumnKernel(LaneKernel):
    def __init__(self, k: VectorEmitter, signature: LaneSignature, method: ColumnMethod) -> None:
        super().__init__(k, signature)
        self.method = method
        # After the staged rows comes each list: a row a rank, and one for its count if presence is staged.
        self.starts, start = {}, math.prod(method.across) * self.slot_bytes
        for each in method.lists:
            self.starts[each] = start
            start += (len(each) + signature.stages_presence) * self.pitch

    def emit(self) -> None:
        splits = self.signature.has_absent_taps and not self.signature.stages_presence
        with self.tasks() as task, self.rows(task) as row:
            width = row.length + (self.axis.window - 1) * self.tap_step
            self._stage(task, row, width)
            begin_run, lists = self._in_registers() if self.method.shift else self._in_scratch(width)
            newest = self._newest_rows(row)
            for at, is_whole in self.steps(row, splits=splits, begin_run=begin_run):
                self.prefetch_next_row(row, at, newest)
                self._select(row, at, lists(at), is_whole=is_whole)

    def _in_scratch(self, width: Value) -> tuple[None, Callable[[Value], Lists]]:
        for each in self.method.lists:
            self._sort(each, width)
        return None, lambda at: lambda part, rank, tap: self.keys(self._row(part, rank, tap, at))

    def _in_registers(self) -> tuple[Callable[[Value], None], Callable[[Value], Lists]]:
        """Each step sorts the columns of the next, which it reaches into. Unaligned loads would cost more."""
        k, (made,) = self.k, self.method.lists
        held = k.variable((self.absent[0],) * len(made), self.lanes)

        def lists(at: Value) -> Lists:
            ours, following = held.get(), tuple(self._sorted_column(made, at + self.lanes))
            held.set(following)

            def shifted(_: Column, rank: int, tap: int) -> Value:
                return self._shifted(ours[rank], following[rank], tap * self.method.shift)

            return shifted

        return lambda at: held.set(tuple(self._sorted_column(made, at))), lists

    def _shifted(self, ours: Value, following: Value, by: int) -> Value:
        k, lanes, half = self.k, self.lanes, self.lanes // 2
        if not 0 < by < half or lanes * ours.type.size != 32:
            return k.shuffle([ours, following], range(by, by + lanes))
        # AVX2 crosses the halves of a register slowly. Frozen, one such shuffle serves every tap.
        middle = k.shuffle([ours, following], range(half, half + lanes))
        middle = k.emit(middle.type, lanes, f"freeze {typed(middle)}")
        return k.shuffle([ours, middle], [n + by + half * (n % half + by >= half) for n in range(lanes)])

    def _slot(self, number: int, at: Value) -> Pointer:
        return self.k.scratch + at * self.key_type.size + number * self.slot_bytes

    def _sorted_column(self, column: Column, at: Value) -> list[Value]:
        return emit_sort(self.k, len(column), lambda n: self.keys(self._slot(column[n], at)))

    def _stage(self, task: Task, row: LaneRow, width: Value) -> None:
        k, source, slot = self.k, self.origin(row.coordinates), self.k.index(0)
        rolled = self.signature.band_axis if self.method.rolls else None
        ranges = [
            (
                k.select(row.coordinates[n].eq(task.band[0]), 0, k.index(window - 1)) if n == rolled else 0,
                window,
            )
            for n, window in zip(self.outer, self.method.across, strict=True)
        ]
        with k.loops(ranges, entered=True) as taps:
            for number, tap, window in zip(self.outer, taps, self.method.across, strict=True):
                source = self.moved(source, number, row.coordinates[number], tap)
                slot = slot * window + ((row.coordinates[number] + tap) % window if number == rolled else tap)
            self.stage(k.scratch + slot * self.slot_bytes, source, self.first_position(row), width)

    def _newest_rows(self, row: LaneRow) -> list[SourceRow]:
        """The one that no earlier task has brought into the cache."""
        source = self.origin(row.coordinates)
        for number, window in zip(self.outer, self.method.across, strict=True):
            source = self.moved(source, number, row.coordinates[number], window - 1)
        return [source]

    def _row(self, of: Column, rank: int, tap: int, at: Value) -> Pointer:
        place = self.k.scratch + at * self.key_type.size + self.tap_step * (tap * self.key_type.size)
        return place + (self.starts[of] + rank * self.pitch)

    def _sort(self, made: Column, width: Value) -> None:
        k = self.k
        with k.loop(0, width, self.lanes, entered=True) as at:
            ranked = self._sorted_column(made, at)
            counts = [self._slot(number, at) + self.pitch for number in made]
            for rank, keys in enumerate([*ranked, *self._total(counts)]):
                k.store(self._row(made, rank, 0, at), keys)

    def _total(self, rows: Sequence[Pointer]) -> list[Value]:
        return (
            [functools.reduce(Value.__add__, map(self.keys, rows))] if self.signature.stages_presence else []
        )

    def _select(self, row: LaneRow, at: Value, read: Lists, *, is_whole: bool) -> None:
        k, method, ty = self.k, self.method, self.signature.count_type
        taps, network = sum(len(part) for part, _ in method.parts), Network()
        lists = method.inputs(network)

        def found(wires: Wires) -> list[Value]:
            return network.emit(k, wires, lambda label: read(*label))

        def largest() -> Value | None:
            return found([network.max(*(each[-1] for each in lists))])[0] if self.coding.keeps_nan else None

        def whole() -> None:
            low, *high = found(network.select(lists, sorted(set(method.ranks))))
            fraction = self.ranks(k.constant(taps, ty)).fraction if method.fraction not in (0, 0.5) else None
            self.finish(
                row, at, Picked(low, high[0] if high else None, fraction), k.constant(taps, ty), largest()
            )

        def counted(count: Value) -> None:
            ranks = self.ranks(count)
            ascending = found(network.merge_all(lists)[: method.ranks[1] + 1])  # fewer taps rank no higher
            low = value_at(k, ascending, ranks.low)
            high = None if self.pooling.selects else value_at(k, ascending, ranks.high)
            self.finish(row, at, Picked(low, high, ranks.fraction), count, largest())

        if staged := self._total([self._row(part, len(part), tap, at) for part, tap in method.parts]):
            for lacks_taps in k.branches(k.any(staged[0].ne(taps))):
                counted(staged[0]) if lacks_taps else whole()
        elif is_whole:
            whole()
        else:
            counted(self.count(row, at))
