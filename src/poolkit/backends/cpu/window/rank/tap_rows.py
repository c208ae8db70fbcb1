"""Quantiles and modes of any window up to some thousands of taps, with an output in each lane.

Each tap is staged as a row of keys. Up to 65 taps, networks sort the two halves of a window, and one pass
over them finds a rank (the half that two windows along a series share is sorted once). Longer windows bisect
the keys' range, a bit a pass. A mode is the longest run of the sorted window. The number of taps is an
argument, within a few classes, so a sweep over windows compiles little.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter, mangled
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.rank.elements import SourceRow
from poolkit.backends.cpu.window.rank.lanes import (
    LONGEST_HALO,
    LaneKernel,
    LaneLayout,
    LaneRow,
    LaneSignature,
    Ranks,
)
from poolkit.formulas.emitter import I32, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.networks import emit_sort, most_frequent
from poolkit.formulas.ranks import Picked, Winner
from poolkit.spec.problem import Strides
from poolkit.spec.window import Pool

HALVES = (4, 8, 10, 12, 16, 24, 32)  # the sizes of sorting networks: for half a window,
WHOLES = (4, 8, 9, 16, 27, 32)  # and for all of one, which a mode needs
MOST_TAPS = 4096


@dataclass(frozen=True)
class TapMethod:
    is_mode: bool
    size: int | None  # of the sorting network, if there is one
    least: int  # inputs of it that always hold a tap
    shares: bool  # the taps are one staged row at a step, so the halves are one sorted run at two places


def prepare_runs(pool: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    layout = _layout(pool, strides, target)
    if not _method(layout).shares:
        raise Declined("the windows are not short runs that overlap along a vector")
    return _kernel(layout)


def prepare_sorted(pool: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    layout = _layout(pool, strides, target)
    if _method(layout).size is None:
        raise Declined(f"{layout.taps} taps are too many for a sorting network")
    return _kernel(layout)


def prepare(pool: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    layout = _layout(pool, strides, target)
    if layout.taps > MOST_TAPS:
        raise Declined(f"{layout.taps} taps are too many to stage")
    return _kernel(layout)


def _layout(pool: Pool, strides: Mapping[str, Strides], target: Target) -> LaneLayout:
    if pool.reduction.is_monoid:
        raise Declined("these kernels sort, and this reduction need not")
    return LaneLayout.of(Nest.of(pool, strides), target)


def _method(layout: LaneLayout) -> TapMethod:
    pool, axis = layout.nest.pool, layout.along.axis
    is_mode = "q" not in pool.reduction.parameters
    sizes, inputs = (WHOLES, layout.taps) if is_mode else (HALVES, layout.taps // 2)
    size = next((size for size in sizes if size >= inputs), None)
    is_run = axis.stride == 1 and axis.window == pool.geometry.taps > 1 and not pool.geometry.footprint
    shares = is_run and size is not None and not is_mode and layout.halo * pool.source.size <= LONGEST_HALO
    least = max((each + 1 for each in sizes if size and each < size), default=0)
    return TapMethod(is_mode, size, least, shares)


def _kernel(layout: LaneLayout) -> Kernel:
    method, taps = _method(layout), layout.taps
    slots = (1 if method.shares else taps) * (1 + layout.stages_presence)
    if method.size or method.is_mode:
        name, gates = "sorted taps", taps * (math.log2(taps) ** 2 / 2 + 4)
    else:
        name, gates = "bisected taps", taps * (2 * layout.nest.pool.source.bits + 4)
    reason = "each lane selects among the taps of its own window"
    if method.shares:
        name, reason = "sorted runs", "short windows overlap along a series, so each half is sorted once"
    # Rows are counted by class, since they set the pitch, which is part of the code.
    most = 1 if method.shares else MOST_TAPS if method.size is None else 2 * method.size + 1
    others = 1 + ((method.size or 0) + 3) * method.shares
    return layout.kernel(
        name,
        reason,
        lambda k, signatures: TapKernel(k, *signatures).emit(),
        method,
        rows=others + slots,
        most_rows=others + most * (1 + layout.stages_presence),
        gates=gates,
        halo=layout.halo * method.shares,
        parameters={"slots": slots},
        spare_bytes=taps * I32.size,
    )


class TapKernel(LaneKernel):
    """Scratch holds a row of absent keys, the staged rows, and then the sorted runs or the tap numbers."""

    def __init__(self, k: VectorEmitter, signature: LaneSignature, method: TapMethod) -> None:
        super().__init__(k, signature)
        self.method, self.taps = method, k.parameter("taps")
        self.half = self.taps >> 1
        self.step = self.tap_step * self.key_type.size if method.shares else k.index(self.slot_bytes)
        self.staged = k.scratch + self.pitch
        self.runs = self.staged + k.parameter("slots") * self.pitch
        self.tap_numbers = self.runs  # which runs have no need of

    def emit(self) -> None:
        k, method = self.k, self.method
        self.fill(k.scratch, self.coding.absent)
        if method.shares:
            assert method.size
            for rank in (-2, -1, method.size):
                self.fill(self.runs + (rank + 2) * self.pitch, self._sentinel(rank))
        with self.tasks() as task, self.rows(task) as row:
            sources = self._stage_run(row) if method.shares else self._stage_taps(row)
            for at, _ in self.steps(row):
                self.prefetch_next_row(row, at, sources)
                (self._mode if method.is_mode else self._quantile)(row, at)

    def _sentinel(self, rank: int) -> int:
        return self.coding.absent if rank >= 0 else self.coding.lowest

    def _stage_run(self, row: LaneRow) -> list[SourceRow]:
        k, source = self.k, self.origin(row.coordinates)
        for number in self.outer:
            source = self.moved(source, number, row.coordinates[number], 0)
        self.stage(
            self.staged, source, self.first_position(row), row.length + (self.taps - 1) * self.tap_step
        )
        with k.loop(0, row.length + self.half * self.tap_step, self.lanes, entered=True) as at:
            for rank, keys in enumerate(self._sorted(0, self.half, at), 2):
                k.store(self.runs + at * self.key_type.size + rank * self.pitch, keys)
        return [source]

    def _stage_taps(self, row: LaneRow) -> list[SourceRow]:
        """In window order, which decides among equal elements."""
        k, slot = self.k, self.k.variable(self.k.index(0))
        axes = [self.nest.axes[number] for number in self.nest.pooled]
        with k.loops([(0, axis.window) for axis in axes], entered=True) as taps:
            source, first, tap_number = self.origin(row.coordinates), self.first_position(row), k.index(0)
            for number, tap in zip(self.nest.pooled, taps, strict=True):
                tap_number += tap * self.nest.tap_weight(number)
                if number == self.dim:
                    first += tap * self.tap_step
                else:
                    source = self.moved(source, number, row.coordinates[number], tap)
            with k.when(self.in_footprint(tap_number)):
                self.stage(self.staged + slot.get() * self.slot_bytes, source, first, row.length)
                if self.pooling.reports_winner:
                    k.store(self.tap_numbers + slot.get() * I32.size, tap_number.to(I32))
                slot.set(slot.get() + 1)
        # The first and last taps along each of two axes: all the rows of a window that halves a volume.
        sources = [self.origin(row.coordinates)]
        for number in self.outer:
            last = self.nest.axes[number].window - 1
            ends = (0, last) if number in self.outer[-2:] else (last,)
            sources = [
                self.moved(each, number, row.coordinates[number], tap) for each in sources for tap in ends
            ]
        return sources

    def _tap(self, slot: Index, at: Value) -> Pointer:
        return self.staged + at * self.key_type.size + self.step * slot

    def _sorted(self, first: Index, count: Value, at: Value) -> list[Value]:
        """`count` taps from `first`, and after them absent keys."""
        k, method = self.k, self.method
        assert method.size

        def load(number: int) -> Value:
            offset = self.step * (k.index(first) + number) + self.pitch
            offset = offset if number < method.least else k.select(count > number, offset, 0)
            return self.keys(k.scratch + at * self.key_type.size + offset)

        return emit_sort(k, method.size, load)

    def _fold(self, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
        """Over the slots of all taps."""
        total = self.k.variable(initial, self.lanes)
        with self.k.loop(0, self.taps, entered=True) as slot:
            total.set(step(total.get(), slot))
        return total.get()

    def _presence(self, slot: Value, at: Value) -> Value:
        return self.keys(self._tap(slot, at) + self.pitch)

    def _staged_count(self, at: Value) -> Value:
        ty = self.signature.count_type
        return self._fold(self.k.constant(0, ty), lambda total, slot: total + self._presence(slot, at).to(ty))

    def _count(self, row: LaneRow, at: Value) -> Value:
        k, whole = self.k, self.taps.to(self.signature.count_type)
        if self.signature.stages_presence:
            return self._staged_count(at)
        if not self.signature.has_absent_taps:
            return whole
        count = k.variable(whole, self.lanes)
        with k.when(~self.is_whole(row, at), rarely=True):
            count.set(self.count(row, at))
        return count.get()

    # Quantiles

    def _quantile(self, row: LaneRow, at: Value) -> None:
        ranks, span = self._ranks(row, at)
        low, high, largest = (
            self._from_halves(at, ranks, span) if self.method.size else self._bisect(at, ranks)
        )
        taps = self._winners(at, ranks, low, high, largest) if self.pooling.reports_winner else None
        picked = Picked(low, None if self.pooling.selects else high, ranks.fraction, taps)
        self.finish(row, at, picked, ranks.present, largest)

    def _ranks(self, row: LaneRow, at: Value) -> tuple[Ranks, State]:
        """With the lowest and the highest in any lane."""
        k, whole = self.k, self.ranks(self.taps.to(self.signature.count_type))
        span: State = k.index(whole.low), k.index(whole.high)
        if not self.signature.has_absent_taps:
            return whole, span
        count = self._staged_count(at) if self.signature.stages_presence else None
        ranks = k.variable(tuple(each for each in whole if each is not None), self.lanes)
        spans = k.variable(span)
        lacks_taps = ~self.is_whole(row, at) if count is None else k.any(count.ne(whole.present))
        with k.when(lacks_taps, rarely=True):
            own = self.ranks(self.count(row, at) if count is None else count)
            ranks.set(tuple(each for each in own if each is not None))
            ends = (("smin", own.low), ("smax", own.high))
            # Lanes beyond the row may hold any count.
            spans.set(tuple(k.minimum(k.index(self._across_lanes(*end)), span[1]) for end in ends))
        count, low, high, *fraction = ranks.get()
        return Ranks(count, low, high, fraction[0] if fraction else None), spans.get()

    def _across_lanes(self, name: str, value: Value) -> Value:
        return self.k.intrinsic(
            f"vector.reduce.{name}.{mangled(value.type, value.lanes)}", value.type, 1, value
        )

    def _halves(self, at: Value) -> tuple[Pointer, Pointer, int]:
        """Rank 0 of each sorted half, with sentinels at both ends, and the bytes from a rank to the next."""
        k, size = self.k, self.method.size
        assert size
        if self.method.shares:
            first = self.runs + at * self.key_type.size + 2 * self.pitch
            return first, first + self.step * self.half, self.pitch
        step = self.lanes * self.key_type.size
        length = (size + 3) * step
        first = k.allocate(f"[{2 * length} x i8], align 64") + 2 * step
        with k.loop(0, 2, entered=True) as number:
            ranked = dict(enumerate(self._sorted(number * self.half, self.half, at)))
            ranked |= {rank: k.constant(self._sentinel(rank), self.key_type) for rank in (-2, -1, size)}
            for rank, keys in ranked.items():
                k.store(first + number * length + rank * step, k.splat(keys, self.lanes))
        return first, first + length, step

    def _from_halves(self, at: Value, ranks: Ranks, span: State) -> tuple[Value, Value, Value | None]:
        """A rank of two sorted lists is the least, over the ways to take that many, of the last one taken.

        An odd window's last tap is then clamped between two neighbouring ranks of the others.
        """
        k, ty, half, odd = self.k, self.key_type, self.half, self.taps & 1
        a, b, step = self._halves(at)
        last, absent = self.keys(self._tap(self.taps - 1, at)), k.constant(self.coding.absent, ty)
        nothing: State = absent, absent
        picked = k.variable(nothing, self.lanes)
        with k.loop(span[0], span[1] + 1, 2 - odd, entered=True) as rank:
            lower = rank - odd
            first, end = k.maximum(lower + 1 - half, 0), k.minimum(lower + 2, half) + 1
            pair = k.variable(nothing, self.lanes)
            following = k.variable(self.keys(b + (lower + 1 - first) * step))
            other = k.variable(b + (lower - first) * step)
            with k.loop((first - 1) * step, (end - 1) * step, step, entered=True) as offset:
                ours, theirs = self.keys(a + offset), (self.keys(other.get()), following.get())
                pair.set(
                    tuple(k.minimum(k.maximum(ours, x), y) for x, y in zip(theirs, pair.get(), strict=True))
                )
                following.set(theirs[0])
                other.set(other.get() + -step)
            with k.when(odd.ne(0)):
                pair.set((k.maximum(pair.get()[0], k.minimum(last, pair.get()[1])),) * 2)
            (this, next_), here = pair.get(), rank.to(ranks.low.type)
            olds = zip((ranks.low, ranks.high), picked.get(), strict=True)
            picked.set(
                tuple(k.select(own > here, next_, k.select(own < here, old, this)) for own, old in olds)
            )
        largest = None
        if self.coding.keeps_nan:
            assert self.method.size
            largest = functools.reduce(
                k.maximum, (self.keys(each + (self.method.size - 1) * step) for each in (a, b)), last
            )
        return picked.get()[0], picked.get()[1], largest

    def _bisect(self, at: Value, ranks: Ranks) -> tuple[Value, Value, Value | None]:
        """The largest key that has no more than the rank below it, from its top bit down."""
        k, ty, zero = self.k, self.key_type, self.k.constant(0, ranks.low.type)

        def key(slot: Value) -> Value:
            return self.keys(self._tap(slot, at))

        def counted(holds: Callable[[Value], Value]) -> Value:
            return self._fold(zero, lambda total, slot: total + holds(key(slot)).to(zero.type))

        found = k.variable(k.constant(self._sentinel(-1), ty), self.lanes)
        with k.loop(0, ty.bits, entered=True) as done:
            trial = found.get() + (k.constant(1, ty) << (ty.bits - 1 - done).to(ty))
            found.set(k.select(counted(lambda x: x < trial) > ranks.low, found.get(), trial))
        low, absent = found.get(), k.constant(self.coding.absent, ty)
        above = self._fold(
            absent, lambda least, slot: k.minimum(least, k.select(key(slot) > low, key(slot), absent))
        )
        high = k.select(counted(lambda x: x <= low) > ranks.high, low, above)
        largest = (
            self._fold(low, lambda most, slot: k.maximum(most, key(slot))) if self.coding.keeps_nan else None
        )
        return low, high, largest

    def _winners(
        self, at: Value, ranks: Ranks, low: Value, high: Value, largest: Value | None
    ) -> tuple[Value, Value]:
        k, found = self.k, []
        for key, rank in ((low, ranks.low), (high, ranks.high))[: 2 - self.pooling.selects]:
            winner = Winner.of(k, self.coding, key, rank, largest)
            left = k.variable(winner.rank, self.lanes)
            with k.loop(0, self.taps, entered=True) as slot:
                left.set(winner.skip(left.get(), self.keys(self._tap(slot, at))))
            state = k.variable((left.get(), k.constant(0, self.pooling.position_type)), self.lanes)
            with k.loop(0, self.taps, entered=True) as slot:
                present = self._presence(slot, at).ne(0) if self.signature.stages_presence else None
                tap_number = slot if self.method.shares else k.load(self.tap_numbers + slot * I32.size, I32)
                state.set(winner.visit(state.get(), self.keys(self._tap(slot, at)), present, tap_number))
            found.append(state.get()[1])
        return found[0], found[-1]

    # Modes

    def _mode(self, row: LaneRow, at: Value) -> None:
        k, count = self.k, self._count(row, at)
        zero = k.constant(0, count.type)
        if self.method.size:
            ranked = self._sorted(0, self.taps, at)
            state = ranked[0], zero, zero
            for rank in range(1, len(ranked)):
                repeats = ranked[rank].eq(ranked[rank - 1])
                is_sure = rank < self.method.least and not self.signature.has_absent_taps
                state = most_frequent(
                    k, state, ranked[rank], repeats if is_sure else repeats & (count > rank)
                )
        else:
            self._sort_in_place(at)
            held = k.variable((self.keys(self._tap(0, at)), zero, zero), self.lanes)
            with k.loop(1, self.taps) as slot:
                key = self.keys(self._tap(slot, at))
                repeats = key.eq(self.keys(self._tap(slot - 1, at))) & (count > slot.to(count.type))
                held.set(most_frequent(k, held.get(), key, repeats))
            state = held.get()
        self.finish(row, at, Picked(state[0]), count, None)

    def _sort_in_place(self, at: Value) -> None:
        """Batcher's merge exchange, as loops (Knuth's algorithm 5.2.2M)."""
        k, one = self.k, self.k.index(1)
        levels = 64 - k.count_bits("leading", self.taps - 1)
        with k.loop(0, levels) as level, k.loop(0, level + 1, entered=True) as stage:
            p = one << (levels - 1 - level)
            distance = k.select(stage.eq(0), p, (one << (levels - stage)) - p)
            with (
                k.loop(k.select(stage.eq(0), 0, p), self.taps - distance, 2 * p) as block,
                k.loop(block, k.minimum(block + p, self.taps - distance), entered=True) as slot,
            ):
                first, second = self._tap(slot, at), self._tap(slot + distance, at)
                a, b = self.keys(first), self.keys(second)
                k.store(first, k.minimum(a, b))
                k.store(second, k.maximum(a, b))
