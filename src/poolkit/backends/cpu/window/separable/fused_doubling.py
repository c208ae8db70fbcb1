"""Windows along a long row in a single pass: every doubling pass at once, joined by delay lines.

Each step takes one vector of taps and gives the windows that end at them. A short delay is a shuffle of
registers kept from the step before; a long one is a whole number of vectors, and so an aligned load from a
small circular buffer. Memory is read at an even pace, and nothing waits in a row buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from poolkit.backends.cpu.codegen.emitter import Pointer, Variable
from poolkit.backends.cpu.window.separable.doubling import Stages, longest_delays, reach_of
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.source_sink import Lift, SourceSink
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import Monoid, State
from poolkit.spec.sizes import ceil_div, round_up


def buffer_slots(delay: int, lanes: int) -> int:
    return 1 << (delay // lanes).bit_length()


class FusedDoubling:
    def __init__(self, source_sink: SourceSink, merger: Merger, stages: Stages) -> None:
        k = self.k = source_sink.k
        self.tile = source_sink.tile
        self.source_sink = source_sink
        self.merger = merger
        self.axis = source_sink.axes[self.tile.row]
        self.stages = stages
        self.lanes = merger.lanes
        self.width = min(self.lanes, k.target.vector_bytes // max(ty.size for ty in merger.types))
        self.shuffled, self.buffered = longest_delays(stages, self.lanes)
        self.kept: dict[int, list[Variable[State]]] = {}

    def slide(self, place: OuterIndex) -> Lift:
        k, tile, axis = self.k, self.tile, self.axis
        reach = reach_of(self.stages)
        take = self._source(place, axis.start(tile.first[tile.row]))
        nothing = self.merger.reduction.start(k)
        for source, delay in self.shuffled.items():
            self.kept[source] = [k.variable(nothing, self.width) for _ in range(ceil_div(delay, self.width))]
        following = k.variable(k.index(-1))  # the element for which the delay lines are ready

        def fetch(spot: Spot) -> State:
            # Filling the delay lines takes some steps: at the start, and for a last vector that moved back.
            is_ready = following.get().eq(spot.element)
            following.set(k.select(is_ready, spot.element, spot.element - round_up(reach, self.lanes)))
            windows = k.variable(self.merger.empty)
            with k.forever():
                element = following.get()
                taps = take(element + reach)
                for reduction in self.merger.variants():
                    windows.set(self._step(reduction, taps, element >> self.lanes.bit_length() - 1))
                following.set(element + self.lanes)
                k.break_if(element.eq(spot.element))
            return windows.get()

        return fetch

    def _source(self, place: OuterIndex, start: Value) -> Callable[[Value], State]:
        """Gives the taps at any element from the position `start`, on the data or off it."""
        k, tile, merger, lanes = self.k, self.tile, self.merger, self.lanes
        low, high = self.axis.bounds()
        last = k.minimum(start + tile.count[tile.row] + (self.axis.window - 1) * self.axis.dilation, high)
        first, cells = tile.widened(k.maximum(start, low), last, low, high)
        shift = (first - start) * tile.channels
        lift, zero = self.source_sink.open(place, first, cells, shift), k.index(0)

        def take(element: Value) -> State:
            wanted = element - shift
            read = k.maximum(k.minimum(wanted, cells * tile.channels - lanes), 0)
            lifted = tuple(k.splat(part, lanes) for part in lift(Spot(zero, read, zero, zero)))
            merger.watch(lifted)
            taps = k.variable(lifted)
            with k.when(read.ne(wanted), rarely=True):
                moved = k.maximum(k.minimum(wanted - read, lanes), -lanes) + lanes
                taps.set(
                    tuple(self._moved(*parts, moved) for parts in zip(lifted, merger.empty, strict=True))
                )
            return taps.get()

        return take

    def _moved(self, vector: Value, filler: Value, first: Value) -> Value:
        """The lanes from `first` on of filler, vector and filler laid end to end."""
        k, size = self.k, vector.type.size
        buffer = k.stack(3 * self.lanes * size)
        for number, part in enumerate((filler, vector, filler)):
            k.store(buffer + number * self.lanes * size, part)
        return k.load(buffer + first * size, vector.type, self.lanes)

    def _step(self, reduction: Monoid, taps: State, step: Value) -> State:
        k, width = self.k, self.width
        starts = range(0, self.lanes, width)
        histories = [self._record(0, step, [self._piece(taps, first) for first in starts])]
        for number, terms in enumerate(self.stages, 1):
            delayed = [self._delayed(source, step, histories[source], delay) for source, delay in terms]
            merge = functools.partial(reduction.merge, k)
            histories.append(
                self._record(
                    number, step, [functools.reduce(merge, each) for each in zip(*delayed, strict=True)]
                )
            )
        return self._joined(histories[-1])

    def _piece(self, state: State, first: int) -> State:
        return tuple(self.k.shuffle(part, range(first, first + self.width)) for part in state)

    def _joined(self, pieces: list[State]) -> State:
        return tuple(self.k.join(parts) for parts in zip(*pieces, strict=True))

    def _record(self, source: int, step: Value, pieces: list[State]) -> list[State]:
        """Put a stage's new registers into its delay lines. Returns them after those that were kept."""
        if source in self.buffered:
            self.merger.store(self._slot(source, step), self._joined(pieces))
        kept = self.kept.get(source, [])
        history = [*(variable.get() for variable in kept), *pieces]
        for variable, piece in zip(kept, history[len(pieces) :], strict=True):
            variable.set(piece)
        return history

    def _delayed(self, source: int, step: Value, history: list[State], delay: int) -> list[State]:
        width, starts = self.width, range(0, self.lanes, self.width)
        if delay and delay % self.lanes == 0:
            state = self.merger.load(self._slot(source, step - delay // self.lanes))
            return [self._piece(state, first) for first in starts]
        pieces = []
        for first in starts:
            register, lane = divmod(len(history) * width - self.lanes + first - delay, width)
            pairs = zip(*history[register : register + 1 + bool(lane)], strict=True)
            pieces.append(tuple(self.k.shuffle(pair, range(lane, lane + width)) for pair in pairs))
        return pieces

    def _slot(self, source: int, step: Value) -> Pointer:
        slot = step & (buffer_slots(self.buffered[source], self.lanes) - 1)
        return self.tile.region(f"delay{source}") + slot * self.merger.vector_bytes
