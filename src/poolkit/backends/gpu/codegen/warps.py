"""What the threads of a warp work out together: by votes and shuffles, or else through shared memory."""

from __future__ import annotations

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.program import WARP, Limits
from poolkit.formulas.emitter import I32, U32, Value
from poolkit.spec.sizes import ceil_div


class Warps:
    """For a device without them, whose barriers stop a whole block. Every thread must make every call."""

    def __init__(self, k: Builder) -> None:
        self.k, self.count, self.width = k, ceil_div(k.threads, WARP), min(k.threads, WARP)
        self.number, self.lane = k.thread >> WARP.bit_length() - 1, k.thread & WARP - 1
        self._bit = k.constant(1, U32) << self.lane.to(U32)
        self._masks: DevicePointer | None = None

    def ranks(self, counters: DevicePointer, digits: list[tuple[Value, Value]]) -> list[Value]:
        """For each digit that exists, how many equal ones this warp has in earlier rounds and lanes.

        `counters` are the warp's own, zero at first, with one for each digit below the block's threads.
        """
        ranks = []
        for digit, exists in digits:
            peers, counter = self._peers(digit, exists), counters.at(digit, 4)
            earlier, before = counter.load(U32), self.k.count_ones(peers & (self._bit - 1))
            self._barrier()
            with self.k.when(exists & before.eq(0)):
                counter.store(earlier + self.k.count_ones(peers))
                if self._masks:
                    self._masks.at(digit, 4).store(self.k.constant(0, U32))
            self._barrier()
            ranks.append(earlier + before)
        return ranks

    def _barrier(self) -> None:
        self.k.barrier()

    def _peers(self, digit: Value, exists: Value) -> Value:
        """A bit for each lane with the same digit."""
        k = self.k
        if self._masks is None:
            masks = k.shared(4 * self.count * k.threads)
            for warp in range(self.count):
                masks.at(k.thread, 4).at(warp, 4 * k.threads).store(k.constant(0, U32))
            k.barrier()
            self._masks = masks.at(self.number, 4 * k.threads)
        self._masks.at(digit, 4).atomic("or", self._bit, when=exists)
        k.barrier()
        return self._masks.at(digit, 4).load(U32)

    def scan(self, own: Value) -> tuple[Value, Value]:
        """The sums of `own` over the block's earlier threads, and over all."""
        k, size, total = self.k, own.type.size, own
        sides = [k.shared(size * k.threads) for _ in range(2)]  # so one barrier serves a step
        steps = k.threads.bit_length() - 1
        for step in range(steps + 1):
            slot = sides[step % 2].at(k.thread, size)
            slot.store(total)
            k.barrier()
            if step < steps:
                total = total + slot.at(-(1 << step), size).load(own.type, when=k.thread >= 1 << step)
        return total - own, sides[steps % 2].at(k.threads - 1, size).load(own.type)

    def count_in(self, counters: DevicePointer, cell: Value, exists: Value) -> None:
        """Add one to a counter that other blocks add to as well."""
        counters.at(cell, 4).atomic("add", self.k.constant(1, U32), when=exists)

    def ballot_box(self, size: int) -> DevicePointer:
        """Shared words for `cast_vote`."""
        k, words = self.k, self.k.shared(size)
        with k.loop(k.thread, k.constant(size // 4, I32), k.threads) as word:
            words.at(word, 4).store(k.constant(0, U32))
        k.barrier()
        return words

    def cast_vote(self, word: DevicePointer, condition: Value) -> None:
        """The warp's own word gets a bit for each lane. Warps may differ in how often they vote."""
        word.atomic("or", self._bit, when=condition)


class CudaWarps(Warps):
    def _barrier(self) -> None:
        self.k.line("WARP_BARRIER();")

    def _vote(self, condition: Value) -> Value:
        return self.k.define(U32, f"WARP_VOTE({condition.text})", pure=False)

    def ballot_box(self, size: int) -> DevicePointer:
        return self.k.shared(size)

    def cast_vote(self, word: DevicePointer, condition: Value) -> None:
        word.store(self._vote(condition), when=self.lane.eq(0))

    def _from_before(self, value: Value, lanes: int) -> Value:
        return self.k.define(value.type, f"FROM_LANE_BEFORE({value.text}, {lanes})", pure=False)

    def _peers(self, digit: Value, exists: Value) -> Value:
        """A vote for each bit, which unlike `match.any` takes no longer when the digits differ."""
        peers = self._vote(exists)
        for bit in range(self.k.threads.bit_length() - 1):
            is_set = (digit & 1 << bit).ne(0)
            peers &= self._vote(is_set) ^ self.k.select(is_set, self.k.constant(0, U32), 0xFFFFFFFF)
        return peers

    def scan(self, own: Value) -> tuple[Value, Value]:
        k, size, through = self.k, own.type.size, own
        for step in range(WARP.bit_length() - 1):
            through = through + k.select(self.lane >= 1 << step, self._from_before(through, 1 << step), 0)
        totals = k.shared(size * self.count)
        totals.at(self.number, size).store(through, when=self.lane.eq(WARP - 1))
        k.barrier()
        before, in_all = through - own, k.constant(0, own.type)
        for warp, total in enumerate(totals.load_run(own.type, self.count)):
            before, in_all = before + k.select(self.number > warp, total, 0), in_all + total
        return before, in_all

    def count_in(self, counters: DevicePointer, cell: Value, exists: Value) -> None:
        """Neighbours with one cell add once, so that a frequent id does not queue up at one address."""
        k, cell = self.k, self.k.select(exists, cell, -1)
        is_first = self.lane.eq(0) | cell.ne(self._from_before(cell, 1))
        later = self._vote(is_first) >> 1 >> self.lane.to(U32)
        length = k.minimum(k.count_ones(later ^ (later - 1)), (WARP - self.lane).to(U32))
        counters.at(cell, 4).atomic("add", length, when=exists & is_first)


def warps_of(k: Builder, limits: Limits) -> Warps:
    return CudaWarps(k) if limits.has_warps else Warps(k)
