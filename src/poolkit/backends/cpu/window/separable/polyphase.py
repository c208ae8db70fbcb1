"""Windows along a long row in about three merges an element, whatever their length.

The row is cut into blocks of a few taps and split into *phases*: the first tap of every block, the second,
and so on. A lane then has a block, whose suffixes and prefixes take no shuffle. The windows that begin in one
block share a *middle*, which doubling makes from the totals of blocks: a far shorter row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from poolkit.backends.cpu.window.separable.merging import Merger, RowBuffer
from poolkit.backends.cpu.window.separable.row_passes import Doubling
from poolkit.backends.cpu.window.separable.shuffles import SECTION_BYTES, by_part, deinterleaved, interleaved
from poolkit.backends.cpu.window.separable.source_sink import Lift, SourceSink
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot, is_below
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State

PHASE_BYTES = (128 + 7) * 64  # constant, which spares registers; the phases spread over the cache's sets


class Polyphase(Doubling):
    """Tiles begin at multiples of a block, so no result depends on the tiling.

    A step takes a register of each phase. The last doubling pass gives the middles.
    """

    def __init__(self, source_sink: SourceSink, merger: Merger) -> None:
        super().__init__(source_sink, merger)
        phases, widest = source_sink.sliding.phases, max(ty.size for ty in merger.types)
        self.phases, self.shift = phases, phases.bit_length() - 1
        self.width, self.section = self.k.target.vector_bytes // widest, SECTION_BYTES // widest
        self.step, self.phase_pitch = phases * self.width, PHASE_BYTES // widest

    def slide(self, place: OuterIndex) -> Lift:
        """Steps are taken within the caller's loop, where they overlap with its stores and divisions."""
        k, done = self.k, self.k.variable(self.k.index(0))
        self._prepare(place)

        def fetch(spot: Spot) -> State:
            with k.when(done.get() < spot.element + self.tile.lanes):
                self._step(done.get() >> self.shift, self.windows)
                done.set(done.get() + self.step)
            return self.windows.load(spot.element)

        return fetch

    def fill(self, place: OuterIndex, target: RowBuffer) -> None:
        k, count, lanes = self.k, self.tile.count[self.tile.row], self.tile.lanes
        blocks = self._prepare(place)
        with k.loop(0, blocks, self.width, entered=True) as block:
            self._step(block, target)
        with k.when((count & lanes - 1).ne(0)):  # the last spot moves back
            target.store(count & -lanes, target.load(count - lanes))

    def _phase(self, number: int) -> RowBuffer:
        """After the last come the totals."""
        return self._buffer("phases", number * self.phase_pitch)

    def _prepare(self, place: OuterIndex) -> Value:
        """Make the phases and the middles, and return the number of blocks that windows begin in."""
        k, phases, shift = self.k, self.phases, self.shift
        take = self._source(place)
        with k.loop(0, (self._span()[1] + phases - 1) >> shift, self.width, entered=True) as block:
            self._tick()
            taps = take(block << shift)
            for phase, state in enumerate(taps):
                self._phase(phase).store(block, state)
            for monoid in self.merger.variants():
                self._phase(phases).store(block, _tree(functools.partial(monoid.merge, k), taps))
        blocks = (self.tile.count[self.tile.row] + phases - 1) >> shift
        totals = blocks + k.maximum((self.axis.window >> shift) - 2, 0)
        self._double(k.parameter("passes"), totals, self._buffer("middles"))
        return blocks

    def _step(self, block: Value, target: RowBuffer) -> None:
        """Store the windows that begin in a register of blocks."""
        k, width, inner = self.k, self.width, range(self.phases - 1)
        self._tick()
        windows = [k.variable(self.merger.reduction.start(k), width) for _ in range(self.phases)]
        for monoid in self.merger.variants():
            merge, suffixes = functools.partial(monoid.merge, k), [self._buffer("middles").load(block, width)]
            for phase in reversed(inner):
                suffixes.insert(0, merge(self._phase(phase).load(block, width), suffixes[0]))
            windows[0].set(suffixes[0])
            leads = (self._buffer(f"lead{phase}").load(block, width) for phase in inner)
            for phase, prefix in enumerate(itertools.accumulate(leads, merge), 1):
                windows[phase].set(merge(suffixes[phase], prefix))
        in_order = by_part(lambda part: interleaved(k, part, self.section), [each.get() for each in windows])
        for number, state in enumerate(in_order):
            target.store((block << self.shift) + number * width, state)

    def _tick(self) -> None:
        for _ in range(self.step // self.tile.lanes):
            self.source_sink.tick()

    def _source(self, place: OuterIndex) -> Callable[[Value], list[State]]:
        """Gives the phases of a step. Only steps that reach off the data go through the row buffer."""
        k, tile, lanes, zero = self.k, self.tile, self.tile.lanes, self.k.index(0)
        spot = functools.partial(Spot, zero, number=zero, repeated=zero)
        (start, _), (first, last), (low, high) = self._span(), self._pad(), self.axis.bounds()
        run_first, cells = tile.widened(first, k.minimum(last, high), low, high)
        shift = run_first - start
        lift = self.source_sink.open(place, run_first, cells, shift)
        begin = (first - start + self.step - 1) & -self.step
        end = k.maximum((last - start) & -self.step, begin)
        with k.loop(0, k.select(first < last, k.index(2), 0)) as side:
            ends = k.select(side.eq(0), first, start + end), k.select(side.eq(0), start + begin, last)
            with k.loop(ends[0], k.minimum(ends[1], last), lanes) as position:
                element = k.minimum(position - run_first, cells - lanes)
                self.taps.store(element + shift, self._watched(lift, spot(element)))

        def take(at: Value) -> list[State]:
            taps = [k.variable(self.merger.empty) for _ in range(0, self.step, lanes)]
            for inside in k.branches(is_below(at - begin, end - begin)):
                for number, variable in enumerate(taps):
                    element = at + number * lanes
                    variable.set(lift(spot(element - shift)) if inside else self.taps.load(element))
                if inside:
                    self.merger.watch(*(variable.get() for variable in taps))
            states = [variable.get() for variable in taps]
            return by_part(lambda part: deinterleaved(k, part, self.width, self.section), states)

        return take


def _tree(merge: Callable[[State, State], State], states: Sequence[State]) -> State:
    half = len(states) // 2
    return merge(_tree(merge, states[:half]), _tree(merge, states[half:])) if half else states[0]
