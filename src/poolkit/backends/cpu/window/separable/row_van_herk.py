"""Windows along the row for states that are costly to merge: a van Herk pass with a block in each lane.

Doubling merges whole states several times an element. This merges a single tap into a suffix, another into
a prefix, and then those two. Squares of taps are transposed on the way in, and of windows on the way out.
"""

from __future__ import annotations

from collections.abc import Sequence

from poolkit.backends.cpu.window.separable.row_passes import BufferedPass
from poolkit.backends.cpu.window.separable.shuffles import by_part, deinterleaved
from poolkit.backends.cpu.window.separable.source_sink import Lift
from poolkit.backends.cpu.window.separable.tiles import OuterIndex
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State, select_state

BLOCKS = 4  # side by side, and the side of a square


def block_length(window: int) -> int:
    """Whole squares. A window's other taps begin its prefix."""
    return window - window % BLOCKS


class RowVanHerk(BufferedPass):
    """Tiles begin at multiples of `BLOCKS` blocks, so no result depends on the tiling."""

    def slide(self, place: OuterIndex) -> Lift:
        k, tile, window = self.k, self.tile, self.axis.window
        reduction, count = self.merger.reduction, tile.count[tile.row]
        self.taps.unread = reduction.shared_parts(k)
        self._lay_taps(place)
        rest = window & (BLOCKS - 1)
        block, suffixes = window - rest, tile.region("suffixes")
        slot = BLOCKS * sum(ty.size for ty in self.merger.types)
        with k.loop(0, count, block * BLOCKS, entered=True) as first:
            running = k.variable(reduction.start(k), BLOCKS)
            with k.loop(BLOCKS, block + 1, BLOCKS, entered=True) as back:
                for step, taps in reversed(list(enumerate(self._square(first + block - back, block)))):
                    running.set(reduction.merge(k, running.get(), taps))
                    k.store_parts(suffixes + (block - back + step) * slot, running.get(), BLOCKS)

            running.set(reduction.start(k))
            for step, taps in enumerate(self._square(first + block, block)[:-1]):
                longer = reduction.merge(k, running.get(), taps)
                running.set(select_state(k, rest > step, longer, running.get()))
            with k.loop(0, block, BLOCKS, entered=True) as at:
                windows = []
                for step, taps in enumerate(self._square(first + window + at, block)):
                    suffix = k.load_parts(suffixes + (at + step) * slot, self.merger.types, BLOCKS)
                    windows.append(reduction.merge(k, suffix, running.get()))
                    running.set(reduction.merge(k, running.get(), taps))
                for lane, state in enumerate(self._transposed(windows)):
                    self.windows.store(first + block * lane + at, state)
        return lambda spot: self.windows.load(spot.element, tile.lanes)

    def _square(self, first: Value, block: Value) -> list[State]:
        """Consecutive taps, each of every block. Parts that all taps share are left to the compiler."""
        k, reduction = self.k, self.merger.reduction
        square = self._transposed([self.taps.load(first + block * lane, BLOCKS) for lane in range(BLOCKS)])
        shared = reduction.shared_parts(k)
        return [tuple(shared.get(number, part) for number, part in enumerate(taps)) for taps in square]

    def _transposed(self, states: Sequence[State]) -> list[State]:
        return by_part(lambda rows: deinterleaved(self.k, rows, BLOCKS, BLOCKS // 2), states)
