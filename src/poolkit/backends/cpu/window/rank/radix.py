"""Very long windows, one at a time: radix selection for a quantile, and counting or sorting for a mode.

Each pass counts the next digit of the keys that match the digits found so far. Once those keys fit in a
buffer, the later passes read it and not the window.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.walk import walk
from poolkit.backends.cpu.window.nest import Nest, NestSignature
from poolkit.backends.cpu.window.rank.elements import ElementReader, loose_signature, operands
from poolkit.formulas.emitter import I64, U64, Value, storage
from poolkit.formulas.networks import most_frequent
from poolkit.formulas.ranks import Picked, Winner, quantile_ranks
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.problem import Strides
from poolkit.spec.window import Pool

DIGIT_BITS = 11
BUFFERED = 1 << 15  # keys
TAP_COST = 64


@dataclass(frozen=True)
class RadixSignature:
    nest: NestSignature
    pooling: WindowSignature
    is_mode: bool

    @property
    def digit_bits(self) -> int:
        """The mode of narrow keys is the fullest bin of one histogram."""
        bits = self.pooling.source.bits
        return bits if self.is_mode and bits <= 16 else min(bits, DIGIT_BITS)


def prepare(pool: Pool, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if pool.reduction.is_monoid:
        raise Declined("this kernel sorts, and this reduction need not")
    nest = replace(Nest.of(pool, strides), batch=0)
    pooling, geometry = WindowSignature.of(pool), pool.geometry
    pooling = replace(pooling, most_taps=max(pooling.most_taps, 2**31 - 1))
    is_mode = "q" not in pool.reduction.parameters
    signature = RadixSignature(loose_signature(nest, {}), pooling, is_mode)
    taps = math.prod(min(a.window, a.size) if a.edge == "omit" else a.window for a in geometry.windows)
    buffered = 2 * taps if is_mode and pool.source.size > 2 else BUFFERED + 1
    tasks = math.prod(geometry.pooled_shape)
    launch = KernelLaunch(
        lambda k, signature: RadixKernel(k, signature).emit(),
        signature,
        nest.parameters(pooling),
        target,
        tasks,
        tasks * taps * TAP_COST,
        (I64.size << signature.digit_bits) + buffered * pool.source.size,
        operands(nest),
    )
    schedule = {"target": target.name, "tasks": tasks, "scratch": launch.scratch_bytes}
    return kernel_of(pool, "radix selection", "it takes any window", [launch], schedule, varies=False)


class RadixKernel(ElementReader):
    def __init__(self, k: VectorEmitter, signature: RadixSignature) -> None:
        super().__init__(k, signature.nest, signature.pooling)
        self.signature, self.bins = signature, 1 << signature.digit_bits
        self.buffer = k.scratch + self.bins * I64.size
        self.outputs: dict[int, Value] = {}

    def emit(self) -> None:
        k, lengths = self.k, [axis.outputs for axis in self.nest.axes]
        with walk(k.begin, k.end, lengths, self.outputs, lambda place, n, at: {**place, n: at}) as (place, _):
            self.outputs = place
            picked, count, largest = self._mode() if self.signature.is_mode else self._quantile()

            def read(name: str) -> Value:
                return k.load(self.address(name, place), storage(self.nest.dtypes[name]))

            for name, value in self.results(picked, count, largest, place, read).items():
                k.store(self.address(name, place), value)

    @contextlib.contextmanager
    def _keys(self, *, in_order: bool = False) -> Iterator[tuple[Value, Value]]:
        """Loop over the elements present, with their tap numbers."""
        k, axes = self.k, self.nest.pooled if in_order else sorted(self.nest.pooled)
        with (
            self.source_rows(self.outputs, axes) as (source, tap_number),
            k.when(self.in_footprint(tap_number)),
        ):
            key, present = self.element_at(source)
            with k.when(present):
                yield key, tap_number

    def _bin(self, digit: Index) -> Pointer:
        return self.k.scratch + self.k.index(digit) * I64.size

    def _bump(self, digit: Value) -> Value:
        """Gives the bin's old count."""
        count = self.k.load(self._bin(digit), I64)
        self.k.store(self._bin(digit), count + 1)
        return count

    def _clear(self) -> None:
        with self.k.loop(0, self.bins, 8, entered=True) as digit:
            self.k.store(self._bin(digit), self.k.splat(self.k.index(0), 8))

    def _slot(self, number: Value) -> Pointer:
        return self.buffer + number * self.key_type.size

    def _unsigned(self, key: Value) -> Value:
        return (key ^ (1 << (key.type.bits - 1))).view(key.type.unsigned).to(U64)

    def _signed(self, bits: Value) -> Value:
        return bits.to(self.key_type) ^ (1 << (self.key_type.bits - 1))

    def _digit(self, key: Value, shift: Index) -> Value:
        return (self._unsigned(key) >> self.k.index(shift).to(U64)) & (self.bins - 1)

    def _quantile(self) -> tuple[Picked, Value, Value | None]:
        k, ty, zero, width = self.k, self.key_type, self.k.index(0), self.signature.digit_bits
        prefix, known = k.variable(zero.to(U64)), k.variable(zero.to(U64))
        count, below, equal, matches = (k.variable(k.index(n)) for n in (0, 0, 0, BUFFERED + 1))
        largest = k.variable(k.constant(0, ty))

        def ranks() -> tuple[Value, Value, Value | None]:
            return quantile_ranks(k, self.pooling, self.nest.arguments, count.get())

        def is_match(key: Value) -> Value:
            return (self._unsigned(key) & known.get()).eq(prefix.get())

        with k.loop(0, ty.bits, width, entered=True) as done:
            shift = k.maximum(ty.bits - width - done, 0)
            self._clear()
            for is_buffered in k.branches(matches.get() <= BUFFERED):
                if is_buffered:
                    with (
                        k.loop(0, matches.get()) as number,
                        k.when(is_match(key := k.load(self._slot(number), ty))),
                    ):
                        self._bump(self._digit(key, shift))
                    continue
                matches.set(zero)
                with self._keys() as (key, _), k.when(is_match(key)):
                    self._bump(self._digit(key, shift))
                    k.store(self._slot(k.minimum(matches.get(), BUFFERED)), key)
                    matches.set(matches.get() + 1)
                    largest.set(k.maximum(largest.get(), key))
                count.set(k.maximum(count.get(), matches.get()))
            digit, rank = k.variable(zero), ranks()[0]
            with k.forever():
                equal.set(k.load(self._bin(digit.get()), I64))
                k.break_if((below.get() + equal.get() > rank) | digit.get().eq(self.bins - 1))
                below.set(below.get() + equal.get())
                digit.set(digit.get() + 1)
            prefix.set(prefix.get() | (digit.get() << shift).to(U64))
            known.set((k.index(-1) << shift).to(U64))

        low, (low_rank, high_rank, fraction) = self._signed(prefix.get()), ranks()
        high = k.variable(low)
        with k.when(high_rank >= below.get() + equal.get()):
            high.set(self.absent[0])
            with self._keys() as (key, _):
                high.set(k.minimum(high.get(), k.select(key > low, key, self.absent[0])))
        most = largest.get() if self.coding.keeps_nan else None
        taps = None
        if self.pooling.reports_winner:
            first = self._winner(low, low_rank, most)
            taps = first, first if self.pooling.selects else self._winner(high.get(), high_rank, most)
        return Picked(low, None if self.pooling.selects else high.get(), fraction, taps), count.get(), most

    def _winner(self, key: Value, rank: Value, largest: Value | None) -> Value:
        k, winner = self.k, Winner.of(self.k, self.coding, key, rank, largest)
        left = k.variable(winner.rank)
        with self._keys() as (key, _):
            left.set(winner.skip(left.get(), key))
        state = k.variable((left.get(), k.constant(0, self.pooling.position_type)))
        with self._keys(in_order=True) as (key, tap_number):
            state.set(winner.visit(state.get(), key, None, tap_number))
        return state.get()[1]

    def _mode(self) -> tuple[Picked, Value, None]:
        k, ty, zero = self.k, self.key_type, self.k.index(0)
        is_counted, count = ty.bits == self.signature.digit_bits, k.variable(zero)
        self._clear()
        with self._keys() as (key, _):
            if is_counted:
                self._bump(self._digit(key, 0))
            else:
                k.store(self._slot(count.get()), key)
            count.set(count.get() + 1)
        if is_counted:
            best = k.variable((zero, zero))
            with k.loop(0, self.bins, entered=True) as digit:
                times = k.load(self._bin(digit), I64)
                with k.when(times > best.get()[1]):
                    best.set((digit, times))
            return Picked(self._signed(best.get()[0])), count.get(), None
        first = self._sort(count.get())
        state = k.variable((k.load(self._slot(first), ty), zero, zero))
        with k.loop(first + 1, first + count.get()) as number:
            key = k.load(self._slot(number), ty)
            state.set(most_frequent(k, state.get(), key, key.eq(k.load(self._slot(number - 1), ty))))
        return Picked(state.get()[0]), count.get(), None

    def _sort(self, count: Value) -> Value:
        """From the lowest digit up, between the buffer's two halves. Gives the start of the sorted one."""
        k, ty, start = self.k, self.key_type, self.k.variable(self.k.index(0))
        with k.loop(0, ty.bits, self.signature.digit_bits, entered=True) as shift:
            self._clear()
            with k.loop(start.get(), start.get() + count) as number:
                self._bump(self._digit(k.load(self._slot(number), ty), shift))
            place = k.variable(count - start.get())
            with k.loop(0, self.bins, entered=True) as digit:
                times = k.load(self._bin(digit), I64)
                k.store(self._bin(digit), place.get())
                place.set(place.get() + times)
            with k.loop(start.get(), start.get() + count) as number:
                key = k.load(self._slot(number), ty)
                k.store(self._slot(self._bump(self._digit(key, shift))), key)
            start.set(count - start.get())
        return start.get()
