"""A stable radix sort of (key, number) pairs, least significant digit first.

A block ranks a tile of pairs warp by warp and puts them in order in shared memory, so that neighbouring
threads write neighbouring pairs. If there is only one tile, all passes happen there, in one launch. Otherwise
each pass is one launch, which also counts the next pass's digits: no block ever waits for another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder, index_type
from poolkit.backends.gpu.codegen.emitter import Condition, StateVariable
from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.codegen.warps import warps_of
from poolkit.backends.gpu.program import WARP, GpuProgram, GridLaunch, Limits, Setting
from poolkit.formulas.emitter import I32, U32, ScalarType, Value
from poolkit.spec.sizes import ceil_div, power_of_two_at_least

MOST_BLOCKS = 256  # two for each multiprocessor of the largest devices; each adds up the counts of all
# Pairs for each thread, in few classes since each is a kernel to compile.
ROUNDS_ALONE = (4, 16)  # the fewest that hold all pairs in one block
ROUNDS = (2, 8)  # the fewest that leave each block one tile
ROUNDS_WITHOUT_WARPS = (4,)  # a round then takes three barriers

KeyOf = Callable[[Builder, Value], Value]
Pair = Sequence[Value]


@dataclass(frozen=True)
class Sorted:
    """A temporary of pairs in key order, and in number order within a key."""

    buffer: str
    type: ScalarType

    def at(self, k: Builder, place: Value, *, writable: bool = False) -> DevicePointer:
        return k.buffer(self.buffer, writable=writable).at(place, 2 * self.type.size)

    def key(self, k: Builder, place: Value, *, when: Condition = True) -> Value:
        """-1 unless `when` holds."""
        return k.as_index(self.at(k, place).load(self.type, when=when, otherwise=-1))

    def number(self, k: Builder, place: Value) -> Value:
        return k.as_index(self.at(k, place).at(1, self.type.size).load(self.type))


class _Tile:
    """A block's pairs. A warp holds consecutive ones, and there is a thread for each value of a digit."""

    def __init__(self, k: Builder, limits: Limits, rounds: int, keys: int) -> None:
        self.k, self.warps, self.no_key = k, warps_of(k, limits), k.size(keys)
        first = (self.warps.number * (rounds * self.warps.width) + self.warps.lane).to(k.index)
        self.positions = [first + turn * self.warps.width for turn in range(rounds)]

    def digit(self, key: Value, shift: Value) -> Value:
        return ((key >> shift) & (self.k.threads - 1)).to(I32)

    def sort(self, pairs: Sequence[Pair], shift: Value) -> tuple[list[Pair], Value, Value]:
        """The pairs in the order of one digit; and where those with this thread's start, and how many."""
        k, warps, pair_bytes = self.k, self.warps, 2 * self.k.index.size
        counters = k.shared(4 * warps.count * k.threads)
        staged = k.shared(pair_bytes * len(pairs) * k.threads)
        of_digit = [counters.at(k.thread, 4).at(warp, 4 * k.threads) for warp in range(warps.count)]
        of_warp = counters.at(warps.number, 4 * k.threads)
        for counter in of_digit:
            counter.store(k.constant(0, U32))
        k.barrier()
        digits = [(self.digit(key, shift), key < self.no_key) for key, _ in pairs]
        ranks = warps.ranks(of_warp, digits)
        k.barrier()

        counts = [counter.load(U32) for counter in of_digit]
        total = sum(counts[1:], counts[0])
        start, kept = warps.scan(total)
        running = start
        for counter, count in zip(of_digit, counts, strict=True):
            counter.store(running)
            running = running + count
        k.barrier()
        for pair, (digit, exists), rank in zip(pairs, digits, ranks, strict=True):
            staged.at(of_warp.at(digit, 4).load(U32) + rank, pair_bytes).store_run(pair, when=exists)
        k.barrier()

        ordered: list[Pair] = []
        for position in self.positions:
            exists = position < kept.to(k.index)
            key, number = staged.at(position, pair_bytes).load_run(k.index, 2, when=exists)
            ordered.append((k.select(exists, key, self.no_key), number))
        return ordered, start.to(k.index), total.to(k.index)


class Sort:
    """The launches that sort the numbers below `count` by `key_of(k, number)`.

    A key is below `keys`, or else equal to it: such pairs come last, and lose their numbers.
    """

    def __init__(self, program: GpuProgram, setting: Setting, count: int, keys: int, key_of: KeyOf) -> None:
        self.program, self.setting, self.count, self.keys, self.key_of = program, setting, count, keys, key_of
        self.threads, self.type = max(setting.limits.threads, 2), index_type(2 * count, keys)
        self.digit_bits = self.threads.bit_length() - 1
        self.passes = ceil_div(max((keys - 1).bit_length(), 1), self.digit_bits)

    def add(self) -> Sorted:
        for rounds in self._fitting(ROUNDS_ALONE):
            if self.count <= rounds * self.threads:
                return self._add_one_block(rounds)
        choices = self._fitting(ROUNDS)
        rounds = next((n for n in choices if self.count <= n * self.threads * MOST_BLOCKS), choices[-1])
        span = max(rounds * self.threads, power_of_two_at_least(ceil_div(int(self.count), MOST_BLOCKS)))
        histograms = [f"histogram{number}" for number in range(3)]
        self.program.temporaries |= dict.fromkeys(histograms, 4 * self.threads * ceil_div(self.count, span))
        sides = self._pairs("sorted"), self._pairs("unsorted")
        launches = [self._count(rounds, span), *(self._pass(rounds, span, n) for n in range(self.passes))]
        for number, launch in enumerate(launches):  # buffers take turns, so that all passes are one kernel
            target = (self.passes - number) % 2
            roles = {"target": sides[target].buffer, "source": sides[1 - target].buffer}
            for turn, role in enumerate(("counted", "counting", "spare"), number - 1):
                roles[role] = histograms[turn % 3]
            self.program.launches.append(launch.renamed(roles))
        return sides[0]

    def _fitting(self, choices: Sequence[int]) -> list[int]:
        """The numbers of rounds whose tile fits in shared memory."""
        limits, size = self.setting.limits, self.type.size
        counters = 4 * ceil_div(self.threads, WARP)
        others = counters + 2 * size if limits.has_warps else 2 * counters + 3 * size + 8
        room = (limits.shared_bytes // self.threads - others) // (2 * size)
        return [n for n in (choices if limits.has_warps else ROUNDS_WITHOUT_WARPS) if n <= room] or [1]

    def _pairs(self, name: str) -> Sorted:
        self.program.temporaries[name] = 2 * self.type.size * self.count
        return Sorted(name, self.type)

    def _tile(self, name: str, rounds: int) -> tuple[Builder, _Tile, Value]:
        k = Builder(name, self.threads, self.type, self.setting.alignments)
        return k, _Tile(k, self.setting.limits, rounds, self.keys), k.size(self.count)

    def _first_pairs(self, tile: _Tile, places: Sequence[Value], count: Value) -> list[Pair]:
        k = tile.k
        return [
            (k.select(place < count, self.key_of(k, k.minimum(place, count - 1)), tile.no_key), place)
            for place in places
        ]

    def _add_one_block(self, rounds: int) -> Sorted:
        (k, tile, count), target = self._tile("sort_block", rounds), self._pairs("sorted")
        held = [StateVariable(k, pair) for pair in self._first_pairs(tile, tile.positions, count)]
        with k.loop(0, k.size(self.passes * self.digit_bits), self.digit_bits) as shift:
            for variable, pair in zip(held, tile.sort([each.get() for each in held], shift)[0], strict=True):
                variable.set(pair)
        for place, variable in zip(tile.positions, held, strict=True):
            target.at(k, place, writable=True).store_run(variable.get(), when=place < count)
        self.program.launches.append(k.launch(1))
        return target

    def _count(self, rounds: int, span: int) -> GridLaunch:
        """Write the pairs, count the first digits of each block's span, and zero the second histogram."""
        (k, tile, count), target = self._tile("sort_count", rounds), Sorted("target", self.type)
        bins, zero, length = k.shared(4 * self.threads), k.constant(0, U32), k.size(span)
        bins.at(k.thread, 4).store(zero)
        k.barrier()
        begin = k.block_number * length
        with k.loop(begin, k.minimum(begin + length, count), rounds * self.threads) as first:
            for key, place in self._first_pairs(tile, [first + at for at in tile.positions], count):
                target.at(k, place, writable=True).store_run((key, place), when=place < count)
                bins.at(tile.digit(key, k.fixed(0)), 4).atomic("add", zero + 1, when=key < tile.no_key)
        k.barrier()
        k.buffer("counting", writable=True).at(k.item, 4).store(bins.at(k.thread, 4).load(U32))
        k.buffer("spare", writable=True).at(k.item, 4).store(zero)
        return k.launch(ceil_div(self.count, span))

    def _pass(self, rounds: int, span: int, number: int) -> GridLaunch:
        """It reads one histogram of (block, digit), fills the next, and zeroes the one after."""
        k, tile, count = self._tile("sort_pass", rounds)
        source, target = Sorted("source", self.type), Sorted("target", self.type)
        k.buffer("spare", writable=True).at(k.item, 4).store(k.constant(0, U32))
        in_all, earlier = k.variable(k.fixed(0)), k.variable(k.fixed(0))
        with k.loop(0, k.size(ceil_div(self.count, span)), unroll=16) as block:
            here = k.buffer("counted").at(k.thread, 4).at(block, 4 * self.threads).load(U32).to(k.index)
            in_all.set(in_all.get() + here)
            earlier.set(earlier.get() + k.select(block < k.block_number, here, 0))
        before, kept = tile.warps.scan(in_all.get())
        next_place, moves = k.variable(before + earlier.get()), k.shared(k.index.size * self.threads)

        shift, span_bits = k.size(number * self.digit_bits), k.size(span.bit_length() - 1)
        has_next, begin = k.size(int(number + 1 < self.passes)).ne(0), k.block_number << span_bits
        end = k.minimum((k.block_number + 1) << span_bits, count)
        with k.loop(begin, end, rounds * self.threads) as first:
            places = [first + position for position in tile.positions]
            loaded = [source.at(k, k.minimum(place, count - 1)).load_run(k.index, 2) for place in places]
            pairs = [
                (k.select(at < count, key, tile.no_key), n)
                for at, (key, n) in zip(places, loaded, strict=True)
            ]
            ordered, start, total = tile.sort(pairs, shift)
            moves.at(k.thread, k.index.size).store(next_place.get() - start)
            next_place.set(next_place.get() + total)
            k.barrier()
            for position, own, pair in zip(tile.positions, places, ordered, strict=True):
                key, exists = pair[0], pair[0] < tile.no_key
                place = position + moves.at(tile.digit(key, shift), k.index.size).load(k.index)
                target.at(k, place, writable=True).store_run(pair, when=exists)
                target.at(k, own).store_run((tile.no_key, k.fixed(0)), when=(own >= kept) & (own < count))
                with k.when(has_next):
                    first_cell = (place >> span_bits).to(I32) * self.threads
                    cell = first_cell + tile.digit(key, shift + self.digit_bits)
                    tile.warps.count_in(k.buffer("counting", writable=True), cell, exists)
        return k.launch(ceil_div(self.count, span))
