"""Windows along a series, in a time and a scratch that hardly depend on their length.

It is van Herk's pass on two levels. The series is cut into blocks shorter than the window. The windows that
begin in one block all hold a common *middle*, which is merged from the totals of whole blocks. Each adds a
suffix of its first block and a prefix of what follows the middle, and those are scanned in registers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.window.nest import NestSignature, NestValues, axis_parameters
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.tiles import divide, store_result
from poolkit.formulas.axes import AxisValues
from poolkit.formulas.emitter import I32, ScalarType, Value, storage
from poolkit.formulas.monoids import State
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import finish_window, lift_tap, source_position, with_padding

PREFETCH_BYTES = 2048
TOTAL_REGISTERS = 4  # side by side in a block's total, which hides the latency of a merge


@dataclass(frozen=True)
class SeriesSignature:
    nest: NestSignature  # only its last axis is pooled
    pooling: WindowSignature
    chain: int  # stands for the most additions that a term goes through
    lanes: int
    is_streamed: bool


def emit_series(k: VectorEmitter, signature: SeriesSignature) -> None:
    Series(k, signature).emit()


class Series:
    """A task is a run of blocks. Blocks are counted from the first window, so tasks change no bits."""

    def __init__(self, k: VectorEmitter, signature: SeriesSignature) -> None:
        self.k, self.pooling, self.lanes = k, signature.pooling, signature.lanes
        self.is_streamed = signature.is_streamed
        self.nest = NestValues(k, signature.nest, signature.pooling)
        self.axis = self.nest.axes[-1]
        self.reduction = self.exact = self.pooling.reduction(self.nest.arguments, chain=signature.chain)
        self.types = [part.type for part in self.reduction.start(k)]
        self.block = k.parameter("block")
        self.rows: dict[str, Pointer] = {}

    def emit(self) -> None:
        k, merger = self.k, Merger(self.k, self.exact, self.lanes)
        with k.loop(k.begin, k.end, entered=True) as task:
            first = self._enter(task) * k.parameter("tile")
            for self.reduction, self.watch in merger.attempts():
                self._tile(first)
        if self.is_streamed:
            k.fence()

    def _tile(self, first: Value) -> None:
        k, block, lanes = self.k, self.block, self.lanes
        whole, rest = k.parameter("whole blocks"), k.parameter("rest")  # of a middle
        wide = lanes * (TOTAL_REGISTERS if self.reduction.commutes else 1)
        last = k.minimum(first + k.parameter("tile"), k.parameter("blocks"))
        # It begins early, to gather the totals of the first middle.
        with k.loop(first - k.maximum(whole - 1, 0), last, entered=True) as number:
            start, slot = k.parameter("origin") + number * block, number - first
            with k.when(whole > 0):
                total = self._fold(self._taps, start + whole * block, block, wide)
                for part, address in zip(total, self._totals(slot + whole - 1), strict=True):
                    k.store(address, k.lane(part, 0))
            with k.when(slot >= 0):
                beyond = start + (whole + 1) * block
                middle = k.variable(self._fold(self._taps, beyond, rest, lanes))
                with k.when(whole > 0):
                    middle.set(self._merge(self._fold(self._read_totals, slot, whole, lanes), middle.get()))
                self._scan_suffixes(start)
                self._scan_windows(number * block, start, beyond + rest, middle.get())

    def _enter(self, task: Value) -> Value:
        """Find the task's series, and return the number of its tile there."""
        nest, tiles = self.nest, self.k.parameter("tiles")
        row = divide(task, tiles)
        tile, self.rows = task - row * tiles, dict(nest.addresses)
        for number in reversed(range(len(nest.axes) - 1)):
            outer = divide(row, nest.axes[number].size) if number else self.k.index(0)
            index, row = row - outer * nest.axes[number].size, outer
            self.rows = {name: at + index * nest.stride(name, number) for name, at in self.rows.items()}
        return tile

    def _scan_suffixes(self, start: Value) -> None:
        k, lanes = self.k, self.lanes
        for inside in k.branches(self._is_inside(start, self.block)):
            later = k.variable(self._nothing(lanes))
            with k.loop(lanes, self.block + 1, lanes, entered=True) as back:
                at = self.block - back
                suffixes = self._scan(self._taps(start + at, lanes, inside=inside), backward=True)
                k.store_parts(self._suffix(at), self._merge(suffixes, later.get()), lanes)
                later.set(self._merge(self._spread(suffixes, 0), later.get()))

    def _scan_windows(self, output: Value, start: Value, lead: Value, middle: State) -> None:
        """`lead` is the last tap of the block's first window."""
        k, lanes, size = self.k, self.lanes, self.pooling.source.size
        count = k.minimum(self.block, self.axis.outputs - output)
        is_full = self._is_inside(self.axis.start(output), self.axis.window + self.block - 1)
        for inside in k.branches(is_full & count.eq(self.block)):
            earlier = k.variable(self._nothing(lanes))  # begun from the middle, it would round at every step
            with k.loop(0, count, lanes, entered=True) as at:
                k.prefetch(self.rows["x"] + ((lead + at) * size + PREFETCH_BYTES))
                k.prefetch(self.rows["x"] + (start + self.block + at) * size, level=2)
                prefixes = self._scan(self._taps(lead + at, lanes, inside=inside))
                suffixes = k.load_parts(self._suffix(at), self.types, lanes)
                windows = self._merge(self._merge(suffixes, middle), self._merge(earlier.get(), prefixes))
                earlier.set(self._merge(earlier.get(), self._spread(prefixes, lanes - 1)))
                self._finish(output + at, windows, inside=inside)

    def _finish(self, output: Value, state: State, *, inside: bool) -> None:
        k, nest, lanes = self.k, self.nest, self.lanes
        axis = AxisValues(k, self.axis.signature, I32, axis_parameters(k, len(nest.axes) - 1, I32))

        def taps(counted: str) -> Value:
            return axis.count(k.vector(range(lanes), I32) + output.to(I32), "window" if inside else counted)

        def unread(_: object) -> Value:
            raise AssertionError("the schedule admits no operand of a post-op, and no winners")

        settings = k, self.pooling, nest.arguments, self.exact
        state = with_padding(*settings, state, taps)
        for name, value in finish_window(*settings, state, read=unread, taps=taps, locate=unread).items():
            address, vector = self.rows[name] + output * value.type.size, k.splat(value, lanes)
            left = self.axis.outputs - output
            for is_last in [False] if inside else k.branches(left < lanes, rarely=True):
                if not is_last:
                    store_result(k, address, vector, is_streamed=self.is_streamed and name == "out")
                    continue
                with k.loop(0, left, entered=True) as lane:
                    k.store(address + lane * value.type.size, k.lane(vector, lane))

    # Reading

    def _is_inside(self, position: Value, count: Index) -> Value:
        return (position >= 0) & (position + count <= self.axis.size)

    def _taps(self, position: Value, lanes: int, *, inside: bool = False) -> State:
        """The states of consecutive positions, which may lie anywhere unless they are `inside` the data."""
        k, axis = self.k, self.axis

        def lift(read: Callable[[Pointer, ScalarType], Value]) -> State:
            def operand(name: str) -> Value:
                return read(self.rows[name], storage(self.nest.dtypes[name]))

            state = lift_tap(k, self.pooling, self.nest.arguments, self.exact, operand, None)
            self.watch(state[-1:])
            return tuple(k.splat(part, lanes) for part in state)

        def at_once(row: Pointer, ty: ScalarType) -> Value:
            return k.load(row + position * ty.size, ty, lanes)

        def one_by_one(row: Pointer, ty: ScalarType) -> Value:
            buffer = k.stack(lanes * ty.size)
            with k.loop(0, k.opaque(lanes), entered=True) as lane:
                source = source_position(k, axis.signature.edge, position + lane, axis.size)
                k.store(buffer + lane * ty.size, k.load(row + source * ty.size, ty))
            return k.load(buffer, ty, lanes)

        if inside:
            return lift(at_once)
        state, (low, high) = k.variable(self._nothing(lanes)), axis.bounds()
        for is_inside in k.branches(self._is_inside(position, lanes)):
            if is_inside:
                state.set(lift(at_once))
                continue
            with k.when((position + lanes > low) & (position < high), rarely=True):
                numbers = k.vector(range(lanes), I32) + position.to(I32)
                present = (numbers >= low.to(I32)) & (numbers < high.to(I32))
                state.set(self.reduction.only(k, present, lift(one_by_one)))
        return state.get()

    def _suffix(self, at: Value) -> Pointer:
        return self.k.scratch + at * sum(ty.size for ty in self.types)

    def _totals(self, slot: Value) -> list[Pointer]:
        """Each part of the state has an array of its own."""
        k = self.k
        return [k.scratch + k.parameter(f"totals{n}.at") + slot * ty.size for n, ty in enumerate(self.types)]

    def _read_totals(self, slot: Value, lanes: int) -> State:
        return tuple(
            self.k.load(at, ty, lanes) for at, ty in zip(self._totals(slot), self.types, strict=True)
        )

    # Merging

    def _nothing(self, lanes: int) -> State:
        return tuple(self.k.splat(part, lanes) for part in self.reduction.start(self.k))

    def _merge(self, earlier: State, later: State) -> State:
        return self.reduction.merge(self.k, earlier, later)

    def _spread(self, state: State, lane: int) -> State:
        return tuple(self.k.shuffle(part, [lane] * self.lanes) for part in state)

    def _scan(self, state: State, *, backward: bool = False) -> State:
        """Each lane merged with all before it, or all after it (Sklansky). Few of its shuffles go far."""
        lanes = state[0].lanes
        for half in (1 << bit for bit in range(lanes.bit_length() - 1)):
            # One half of each group takes the nearest lane of the other, which takes nothing.
            picks = [
                lanes + lane if bool(lane & half) == backward else (lane & -2 * half) + half - (not backward)
                for lane in range(lanes)
            ]
            pairs = zip(state, self._nothing(lanes), strict=True)
            other = tuple(self.k.shuffle(pair, picks) for pair in pairs)
            state = self._merge(state, other) if backward else self._merge(other, state)
        return state

    def _fold(self, read: Callable[[Value, int], State], first: Value, count: Value, lanes: int) -> State:
        """The merge of `count` states from `first`, in every lane. It reads up to a vector too many."""
        k, commutes = self.k, self.reduction.commutes
        total = k.variable(self._nothing(lanes))
        with k.loop(0, count, lanes) as at:
            states = k.variable(read(first + at, lanes))
            with k.when(count - at < lanes):
                states.set(
                    self.reduction.only(k, k.vector(range(lanes), I32) < (count - at).to(I32), states.get())
                )
            total.set(self._merge(total.get(), states.get() if commutes else self._scan(states.get())))
        return self._spread(self._scan(total.get()) if commutes else total.get(), lanes - 1)
