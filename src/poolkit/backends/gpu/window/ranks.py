"""Quantiles and modes: a selection network in each thread's registers, or else passes that count taps.

Counting bisects the range of the keys, two bits a pass, and so holds nothing but a few counters whatever the
window. A thread has a window to itself, or a block shares a long one if there are few.
"""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.blocks import Team
from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition, both
from poolkit.backends.gpu.codegen.views import open_views, read_lanes, write_lanes
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.backends.gpu.window.space import Space, Windows, in_footprint
from poolkit.backends.gpu.window.stages import beside_output, runtime_arguments
from poolkit.backends.gpu.window.teams import BUSY_THREADS
from poolkit.formulas.emitter import I32, TRUTH, ScalarType, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.networks import Network, most_frequent, value_at
from poolkit.formulas.ranks import Keys, Picked, Winner, finish_ranked, known_ranks, quantile_ranks, tie_key
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import padding_element
from poolkit.spec.sizes import ceil_div
from poolkit.spec.window import Pool

MOST_HELD_BYTES = 256  # of keys in one thread's registers, each of which has four at least
TAPS_WORTH_A_BLOCK = 1024
MOST_THREADS = 128

Found = tuple[Picked, Value, Value | None]  # keys, the count, and the largest key where NaN propagates


def ranked_space(pool: Pool, setting: Setting) -> Space:
    if pool.reduction.is_monoid:
        raise Declined("the reduction needs no sorting")
    return Space.of(pool, setting, "x")


def fits_network(pool: Pool) -> bool:
    return pool.geometry.counted_taps * max(pool.source.size, 4) <= MOST_HELD_BYTES


def network(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space = ranked_space(pool, setting)
    if not fits_network(pool):
        raise Declined("a window's keys do not fit in registers")
    NetworkKernel.in_order(pool, space, setting, shares=False).add_to(program)


def counting(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space, geometry = ranked_space(pool, setting), pool.geometry
    shares = geometry.taps >= TAPS_WORTH_A_BLOCK and math.prod(geometry.pooled_shape) < BUSY_THREADS
    CountingKernel.in_order(pool, space, setting, shares=shares).add_to(program)


class RankKernel(ABC):
    unrolls = False

    def __init__(
        self,
        pool: Pool,
        space: Space,
        setting: Setting,
        k: Builder,
        output: list[Value],
        blocks: int,
        team: int = 1,
    ) -> None:
        self.pool, self.space, self.k, self.output = pool, space, k, output
        self.blocks, self.team = blocks, team
        signature = self.signature = WindowSignature.of(pool)
        self.arguments = runtime_arguments(k, signature, pool)
        self.coding, self.windows = Keys(signature), Windows(k, space, unrolled=self.unrolls)
        self.views = open_views(k, space.select(["x", "where"] if pool.where else ["x"]))
        self.is_opencl = not setting.limits.capability
        self.is_mode = "q" not in pool.reduction.parameters

    @classmethod
    def in_order(cls, pool: Pool, space: Space, setting: Setting, *, shares: bool) -> Self:
        """Threads take the windows in the order of memory. If one `shares`, blocks do."""
        counts, threads = [axis.outputs for axis in space.axes], min(setting.limits.threads, MOST_THREADS)
        items, team = math.prod(counts), threads if shares else 1
        k = Builder("pool_ranks", threads, space.index(items), setting.alignments)
        item = k.block_number if shares else k.item
        k.exit_unless(shares or item < k.size(items))
        return cls(pool, space, setting, k, k.digits(item, counts), ceil_div(items, threads // team), team)

    @abstractmethod
    def find(self) -> Found: ...

    def add_to(self, program: GpuProgram) -> None:
        k, pool, (picked, count, largest) = self.k, self.pool, self.find()
        k.exit_unless(self.team == 1 or k.thread.eq(0))
        written = open_views(k, self.space.select(list(pool.outputs)), writable=True)
        (beside,) = read_lanes(open_views(k, self.space.select(beside_output(pool))), self.output, 1)
        results = finish_ranked(
            k,
            self.signature,
            self.arguments,
            self.coding.decoded(picked),
            count=count,
            has_nan=self.coding.has_nan(largest),
            read=beside.__getitem__,
            locate=lambda tap: self.windows.locate(self.output, tap),
            on_padding=lambda tap: ~self.windows.is_within(self.output, tap, "read"),
        )
        write_lanes(written, self.output, [results])
        program.launches.append(k.launch(self.blocks))
        program.schedule = {"team": self.team}

    def truth(self, condition: Condition) -> Value:
        return condition if isinstance(condition, Value) else self.k.constant(condition, TRUTH)

    def positions(self, taps: Mapping[int, Value]) -> dict[int, Value]:
        return {
            d: axis.start(self.output[d]) + taps[d] * axis.dilation for d, axis in self.windows.axes.items()
        }

    def _on_data(self, positions: Mapping[int, Value]) -> Condition:
        axes = ((d, axis) for d, axis in self.windows.axes.items() if axis.signature.edge == "constant")
        return both(*((positions[d] >= 0) & (positions[d] < axis.size) for d, axis in axes))

    def element(self, positions: Mapping[int, Value], counts: Condition) -> tuple[Value, Condition]:
        """A tap's key, and whether it is present, given whether geometry counts it."""
        k, coordinates, on_data = self.k, list(self.output), self._on_data(positions)
        for d, axis in self.windows.axes.items():
            coordinates[d] = axis.source(positions[d])
        (loaded,) = read_lanes(self.views, coordinates, 1, both(counts, on_data))
        if isinstance(on_data, Value):
            padding = {"x": padding_element(k, self.signature, self.arguments)}
            loaded = {name: k.select(on_data, value, padding.get(name, 1)) for name, value in loaded.items()}
        key, present = self.coding.element(k, loaded.__getitem__)
        return k.where(counts, key, self.coding.absent), both(counts, present)

    def ranks(self, count: Value) -> tuple[Value, Value, Value | None]:
        return quantile_ranks(self.k, self.signature, self.arguments, count)


class NetworkKernel(RankKernel):
    unrolls = True

    def _taps(self) -> dict[int, tuple[Value, Condition]]:
        """By tap number."""
        k, axes, footprint = self.k, self.windows.axes, self.pool.geometry.footprint
        shape = [self.space.axes[d].window for d in axes]
        mask = footprint.mask.reshape(shape) if footprint else np.ones(shape, bool)
        found = {}
        for number, taps in zip(np.flatnonzero(mask).tolist(), np.argwhere(mask).tolist(), strict=True):
            positions = self.positions({d: k.fixed(tap) for d, tap in zip(axes, taps, strict=True)})
            counts: Condition = True
            for d, axis in axes.items():
                if self.space.axes[d].lacks_taps:
                    low, high = axis.bounds("valid")
                    counts = both(counts, (positions[d] >= low) & (positions[d] < high))
            found[number] = self.element(positions, counts)
        return found

    def find(self) -> Found:
        k, ty, taps = self.k, self.signature.count_type, self._taps()
        keys, flags = zip(*taps.values(), strict=True)
        # C would promote narrow keys at every gate.
        wide = I32 if self.coding.type.bits < 32 else self.coding.type
        doubtful = [flag.to(ty) for flag in flags if isinstance(flag, Value)]
        count = sum(doubtful, k.constant(len(keys) - len(doubtful), ty))
        sorter = Network()
        ascending = sorter.sort(sorter.inputs(range(len(keys))))

        def ranked(ranks: Sequence[int]) -> list[Value]:
            found = sorter.emit(
                k, [ascending[rank] for rank in ranks], lambda n: keys[n].to(wide), by_xor=self.is_opencl
            )
            return [key.to(self.coding.type) for key in found]

        if self.is_mode:
            ordered, zero = ranked(range(len(keys))), k.constant(0, ty)
            state = ordered[0], zero, zero
            for rank in range(1, len(keys)):
                is_repeat = ordered[rank].eq(ordered[rank - 1]) & (count > rank)
                state = most_frequent(k, state, ordered[rank], is_repeat)
            return Picked(state[0]), count, None
        *known, share = known_ranks(len(keys), self.pool.q, self.pool.method)
        low_rank, high_rank, fraction = self.ranks(count)
        if doubtful:
            ordered = ranked(range(int(known[1]) + 1))
            low, high = value_at(k, ordered, low_rank), value_at(k, ordered, high_rank)
        else:
            low, high = ranked([int(rank) for rank in known])
            fraction = None if share in (0, 0.5) else fraction
        largest = functools.reduce(k.maximum, keys) if self.coding.keeps_nan else None

        def winner(key: Value, rank: Value) -> Value:
            search = Winner.of(k, self.coding, key, rank, largest)
            state = functools.reduce(search.skip, keys, search.rank), k.constant(0, ty)
            for number, (each, present) in taps.items():
                state = search.visit(state, each, self.truth(present), k.constant(number, ty))
            return state[1]

        winners = (winner(low, low_rank), winner(high, high_rank)) if self.signature.reports_winner else None
        is_single = high is low or self.signature.selects
        return Picked(low, None if is_single else high, fraction, winners), count, largest


class CountingKernel(RankKernel, Team[Value]):
    def elements(self) -> Iterator[tuple[Value, Value]]:
        """The keys that are present, with their tap numbers."""
        k, axes, footprint = self.k, self.windows.axes, self.pool.geometry.footprint
        with contextlib.ExitStack() as loops:
            taps, number = {}, k.fixed(0)
            for d in sorted(axes):
                first, last = axes[d].taps(self.output[d], "valid")
                is_shared = self.team > 1 and d == max(axes)
                first = first + k.as_index(k.thread) if is_shared else first
                taps[d] = loops.enter_context(k.loop(first, last, self.team if is_shared else 1))
            for d, axis in axes.items():
                number = number * axis.window + taps[d]
            loops.enter_context(k.when(in_footprint(k, footprint, number)))
            key, present = self.element(self.positions(taps), True)
            with k.when(present):
                yield key, number

    def find(self) -> Found:
        k, ty, counted = self.k, self.coding.type, self.signature.count_type
        zero, one = k.constant(0, counted), k.constant(1, counted)
        lowest, absent = k.constant(self.coding.lowest, ty), k.constant(self.coding.absent, ty)
        count, least, most = self.fold(
            (zero, absent, lowest), lambda key, _: (one, key, key), Value.__add__, k.minimum, k.maximum
        )

        def beside(pivot: Value) -> State:
            """How many keys are at most this one, and the next after it."""
            return self.fold(
                (zero, absent),
                lambda key, _: ((key <= pivot).to(counted), k.select(key > pivot, key, absent)),
                Value.__add__,
                k.minimum,
            )

        if self.is_mode:  # a pass for each distinct key, until too few are left to win
            key, mode, times, passed = (k.variable(each) for each in (least, least, zero, zero))
            with k.forever():
                k.leave_unless(count - passed.get() > times.get())
                through, following = beside(key.get())
                mode.set(k.select(through - passed.get() > times.get(), key.get(), mode.get()))
                times.set(k.maximum(times.get(), through - passed.get()))
                passed.set(through)
                key.set(following)
            return Picked(mode.get()), count, None

        low_rank, high_rank, fraction = self.ranks(count)
        low = high = self.bisect(lowest, ty.bits, low_rank, lambda key, _, trial: key < trial)
        if not self.signature.selects:
            through, following = beside(low)
            high = k.select(through > high_rank, low, following)
        largest = most if self.coding.keeps_nan else None
        return self.found((low, high), (low_rank, high_rank), fraction, count, largest)

    def found(
        self, keys: State, ranks: State, fraction: Value | None, count: Value, largest: Value | None
    ) -> Found:
        low, high, winners = keys[0], keys[not self.signature.selects], None
        if self.signature.reports_winner:
            first = self._winner(low, ranks[0], count, largest)
            winners = first, first if high is low else self._winner(high, ranks[1], count, largest)
        return Picked(low, None if high is low else high, fraction, winners), count, largest

    def _winner(self, key: Value, rank: Value, count: Value, largest: Value | None) -> Value:
        """Among equal keys, bisect the tap numbers."""
        k, search = self.k, Winner.of(self.k, self.coding, key, rank, largest)
        ty = ScalarType("u", k.index.bits)

        def is_before(other: Value, number: Value, trial: Value) -> Value:
            other = tie_key(k, other, search.source)
            return (other < search.key) | (other.eq(search.key) & (number.to(ty) < trial))

        bits = min(2 * ceil_div(self.signature.most_taps.bit_length(), 2), ty.bits)
        return self.bisect(k.constant(0, ty), bits, k.minimum(search.rank, count - 1), is_before).to(k.index)
