"""A stable radix sort of (key, number) pairs, from barriers and integer atomics alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder, index_type
from poolkit.backends.gpu.codegen.emitter import Condition
from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.program import GpuProgram, Setting
from poolkit.formulas.emitter import I32, U32, ScalarType, Value
from poolkit.spec.sizes import ceil_div

KEYS_PER_THREAD = 8  # loads in flight; also leaves a million keys enough blocks for the largest devices
BLOCKS_WORTH_A_SCAN = 48  # with fewer, each block adds up the others' counts sooner than a launch would
GROUP = 32  # threads whose keys are told apart by the bits of one word


@dataclass(frozen=True)
class Sorted:
    """A temporary of pairs in key order, and in number order within a key."""

    buffer: str
    type: ScalarType

    def _at(self, k: Builder, place: Value) -> DevicePointer:
        return k.buffer(self.buffer).at(place, 2 * self.type.size)

    def pair(self, k: Builder, place: Value) -> list[Value]:
        return self._at(k, place).load_run(self.type, 2)

    def key(self, k: Builder, place: Value, *, when: Condition = True) -> Value:
        """-1 unless `when` holds."""
        return k.as_index(self._at(k, place).load(self.type, when=when, otherwise=-1))

    def number(self, k: Builder, place: Value) -> Value:
        return k.as_index(self._at(k, place).at(1, self.type.size).load(self.type))


def sort_by_key(
    program: GpuProgram, setting: Setting, count: int, keys: int, key_of: Callable[[Builder, Value], Value]
) -> Sorted:
    """Add the launches that sort the numbers below `count` by `key_of(k, number)`, which is below `keys`."""
    return _Sort(program, setting, count, keys, key_of).run()


class _Sort:
    """Least significant digit first. A block has one thread for each value of a digit."""

    def __init__(
        self,
        program: GpuProgram,
        setting: Setting,
        count: int,
        keys: int,
        key_of: Callable[[Builder, Value], Value],
    ) -> None:
        self.program, self.setting, self.count, self.key_of = program, setting, count, key_of
        self.threads = max(setting.limits.threads, 2)
        self.type = index_type(count, keys)
        self.blocks = ceil_div(count, self.threads * KEYS_PER_THREAD)
        self.digit_bits = self.threads.bit_length() - 1
        self.key_bits = max((keys - 1).bit_length(), 1)

    def run(self) -> Sorted:
        temporaries, size = self.program.temporaries, self.type.size
        temporaries |= {"histogram": self.threads * self.blocks * size, "digit_totals": self.threads * size}
        source = None
        for number, shift in enumerate(range(0, self.key_bits, self.digit_bits)):
            target = Sorted(f"pairs{number % 2}", self.type)
            temporaries[target.buffer] = 2 * size * self.count
            self._count_digits(source, shift)
            if self.blocks >= BLOCKS_WORTH_A_SCAN:
                self._scan_histogram()
            self._place(source, target, shift)
            source = target
        assert source is not None
        return source

    def _kernel(self, name: str) -> Builder:
        return Builder(name, self.threads, self.type, self.setting.alignments)

    def _read(self, k: Builder, source: Sorted | None, shift: int) -> list[tuple[Value, Value, list[Value]]]:
        """For each round of this block: whether the thread has a pair, its digit, and the pair."""
        count, amount, rounds = k.size(self.count), k.size(shift), []
        for turn in range(KEYS_PER_THREAD):
            place = (k.block_number * KEYS_PER_THREAD + turn) * self.threads + k.thread.to(k.index)
            held = k.minimum(place, count - 1)
            pair = source.pair(k, held) if source else [self.key_of(k, held), held]
            rounds.append((place < count, ((pair[0] >> amount) & (self.threads - 1)).to(I32), pair))
        return rounds

    def _cell(self, k: Builder, digit: Value, block: Value, *, writable: bool = False) -> DevicePointer:
        cells = k.buffer("histogram", writable=writable)
        return cells.at(digit.to(k.index) * k.size(self.blocks) + block, self.type.size)

    def _count_digits(self, source: Sorted | None, shift: int) -> None:
        k = self._kernel("sort_count")
        bins = k.shared(4 * self.threads)
        bins.at(k.thread, 4).store(k.constant(0, U32))
        rounds = self._read(k, source, shift)
        k.barrier()
        for exists, digit, _ in rounds:
            with k.when(exists):
                bins.at(digit, 4).atomic("add", k.constant(1, U32))
        k.barrier()
        self._cell(k, k.thread, k.block_number, writable=True).store(
            bins.at(k.thread, 4).load(U32).to(k.index)
        )
        self.program.launches.append(k.launch(self.blocks))

    def _scan_histogram(self) -> None:
        """Block d turns digit d's counts into the number of such keys in earlier blocks."""
        k = self._kernel("sort_scan")
        share = k.size(ceil_div(self.blocks, self.threads))
        begin = k.thread.to(k.index) * share
        end = k.minimum(begin + share, k.size(self.blocks))
        cells = self._cell(k, k.block_number, k.fixed(0), writable=True)
        own = k.variable(k.fixed(0))
        with k.loop(begin, end, unroll=4) as block:
            own.set(own.get() + cells.at(block, self.type.size).load(self.type))
        running = k.variable(_sum_before(k, own.get()))
        with k.loop(begin, end) as block:
            cell = cells.at(block, self.type.size)
            here = cell.load(self.type)
            cell.store(running.get())
            running.set(running.get() + here)
        total = k.buffer("digit_totals", writable=True).at(k.block_number, self.type.size)
        total.store(running.get(), when=k.thread.eq(self.threads - 1))
        self.program.launches.append(k.launch(self.threads))

    def _digit_counts(self, k: Builder) -> tuple[Value, Value]:
        """How many keys have this thread's digit: in all, and in earlier blocks."""
        if self.blocks >= BLOCKS_WORTH_A_SCAN:
            total = k.buffer("digit_totals").at(k.thread, self.type.size).load(self.type)
            return total, self._cell(k, k.thread, k.block_number).load(self.type)
        in_all, earlier = k.variable(k.fixed(0)), k.variable(k.fixed(0))
        with k.loop(0, k.size(self.blocks), unroll=8) as block:
            here = self._cell(k, k.thread, block).load(self.type)
            in_all.set(in_all.get() + here)
            earlier.set(earlier.get() + k.select(block < k.block_number, here, 0))
        return in_all.get(), earlier.get()

    def _place(self, source: Sorted | None, target: Sorted, shift: int) -> None:
        """Each round, every thread sets its bit in its digit's mask; the bits before it give its rank."""
        k = self._kernel("sort_place")
        size, groups = self.type.size, ceil_div(self.threads, GROUP)
        rounds = self._read(k, source, shift)
        total, earlier = self._digit_counts(k)
        next_place = _sum_before(k, total) + earlier
        masks, starts = k.shared(4 * groups * self.threads), k.shared(size * groups * self.threads)
        group, bit = k.thread // GROUP, k.constant(1, U32) << (k.thread % GROUP).to(U32)
        for exists, digit, pair in rounds:
            for number in range(groups):
                masks.at(k.thread, 4).at(number, 4 * self.threads).store(k.constant(0, U32))
            k.barrier()
            slot = group * self.threads + digit
            with k.when(exists):
                masks.at(slot, 4).atomic("or", bit)
            k.barrier()
            rank = k.count_ones(masks.at(slot, 4).load(U32) & (bit - 1)).to(k.index)
            for number in range(groups):  # as the thread of digit `k.thread`
                starts.at(k.thread, size).at(number, size * self.threads).store(next_place)
                mask = masks.at(k.thread, 4).at(number, 4 * self.threads).load(U32)
                next_place = next_place + k.count_ones(mask).to(k.index)
            k.barrier()
            place = starts.at(slot, size).load(self.type) + rank
            k.buffer(target.buffer, writable=True).at(place, 2 * size).store_run(pair, when=exists)
        self.program.launches.append(k.launch(self.blocks))


def _sum_before(k: Builder, own: Value) -> Value:
    """The sum of `own` over the block's earlier threads."""
    size, total = own.type.size, own
    sides = [k.shared(size * k.threads).at(k.thread, size) for _ in range(2)]  # so one barrier serves a step
    for step in range(k.threads.bit_length() - 1):
        side, distance = sides[step % 2], 1 << step
        side.store(total)
        k.barrier()
        total = total + side.at(-distance, size).load(own.type, when=k.thread >= distance)
    return total - own
