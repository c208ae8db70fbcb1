"""Quantiles along one axis, with a stretch of a series in each lane and its window kept sorted.

One pass over the window takes out the element that leaves and puts in the one that enters, with no branch.
"""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import Index, VectorEmitter
from poolkit.backends.cpu.window.rank.large.counts import Counts
from poolkit.backends.cpu.window.rank.large.results import Found, write_row
from poolkit.backends.cpu.window.rank.large.scratch import Array, Side
from poolkit.backends.cpu.window.rank.large.tile import ABSENT, RankTile, TileRow
from poolkit.backends.cpu.window.rank.large.tiling import RankTileSignature
from poolkit.formulas.emitter import I32, I64, TRUTH, U8, Value
from poolkit.formulas.ranks import from_key, highest_key, key_type

UNROLL = 4  # the sorted window is filled up to a multiple of this with highest keys


def emit(k: VectorEmitter, signature: RankTileSignature) -> None:
    with k.loop(k.begin, k.end) as task:
        bundle = _Bundle(k, signature, task)
        with k.when(bundle.used > 0):
            has_pairs = bundle.read()
            bundle.slide()
            bundle.write(has_pairs)


class _Bundle:
    """A tile for each lane. Its arrays hold a vector a step."""

    def __init__(self, k: VectorEmitter, signature: RankTileSignature, task: Value) -> None:
        self.k, self.signature, self.source = k, signature, signature.pooling.source
        self.type = key_type(self.source).signed  # every processor compares those
        self.sign = (not key_type(self.source).is_signed) << (self.type.bits - 1)
        self.lanes = k.target.vector_bytes // self.type.size
        self.first = task * self.lanes
        self.used = k.minimum(k.parameter("tiles") - self.first, self.lanes)
        self.window, self.outputs = (
            k.parameter(f"{name}{signature.cuts[0][0]}") for name in ("window", "tile.outputs")
        )
        self.pitch = k.parameter("side") // self.lanes  # of the tiles' counts and ranks
        # The keys follow a window of highest ones, which are the first to leave.
        self.leaving = Array.named(k, "keys", self.type)
        self.entering = self.leaving + self.window * self.lanes
        self.irregular = Array.named(k, "irregular", U8)  # whether any lane's window lacks an element

    def _counts(self, lane: Index) -> Counts:
        return Counts(RankTile(self.k, self.signature, self.first + lane), self.pitch * lane)

    def read(self) -> Value:
        """Returns whether any window needs two order statistics."""
        k, irregular = self.k, self.irregular
        has_pairs = k.variable(k.constant(False, TRUTH))
        irregular.fill(self.outputs, k.constant(0, U8))
        with k.loop(0, self.used, entered=True) as lane:
            tile = (counts := self._counts(lane)).tile
            with k.when(tile.has_outputs):
                counts.start(tile.read())
                counts.move_to(TileRow((), k.index(0)))
                has_pairs.set(has_pairs.get() | counts.has_pairs.get())
                with k.loop(0, tile.cells, tile.lanes, entered=True) as cell:
                    keys = tile.keys(cell, tile.lanes)[0].view(self.type) ^ self.sign
                    for at in range(tile.lanes):
                        (self.entering + lane + cell * self.lanes)[at * self.lanes] = k.lane(keys, at)
                with k.when(counts.vary), k.loop(0, tile.inner.outputs, tile.lanes) as output:
                    lacks = counts.of[ABSENT].load(output, tile.lanes).ne(0)
                    irregular[output] = irregular.load(output, tile.lanes) | lacks.to(U8)
        return has_pairs.get()

    def slide(self) -> None:
        k, lanes, window, ordered = self.k, self.lanes, self.window, Array.named(self.k, "ordered", self.type)
        highest, usual = k.constant(highest_key(self.type), self.type), self._counts(0).usual_ranks
        sides = [Side(k, number) for number in range(1 + self.signature.pooling.formula.interpolates)]
        self.leaving.fill(window * lanes, highest)
        ordered.fill((window + UNROLL + 1) * lanes, highest)
        with k.loop(0, self.outputs + window - 1, entered=True) as cell:
            old, new = (keys.load(cell * lanes, lanes) for keys in (self.leaving, self.entering))
            _replace(k, ordered, window, old, new)
            output = cell - window + 1
            found = [side.array("found", self.type) + output * lanes for side in sides]
            with k.when(output >= 0):
                for into, rank in zip(found, usual, strict=False):
                    into[0] = ordered.load(rank.to(I64) * lanes, lanes)
                with k.when(self.irregular[output].ne(0)), k.loop(0, self.used, entered=True) as lane:
                    for into, side in zip(found, sides, strict=True):
                        # Past its last output, a lane's rank is anything.
                        rank = side.array("ranks", I32)[lane * self.pitch + output].to(I64)
                        into[lane] = ordered[k.clamp(rank, 0, window) * lanes + lane]

    def write(self, has_pairs: Value) -> None:
        k = self.k
        with k.loop(0, self.used, entered=True) as lane:
            counts = self._counts(lane)

            def found(side: Side, output: Value) -> Found:
                keys = side.array("found", self.type) + lane + output * self.lanes
                key = k.join([keys[at * self.lanes] for at in range(counts.tile.lanes)]) ^ self.sign
                return Found(from_key(key.view(key_type(self.source)), self.source))

            counts.has_pairs.set(has_pairs)
            with k.when(counts.tile.has_outputs):
                write_row(counts, TileRow((), k.index(0)), found)


def _replace(k: VectorEmitter, ordered: Array, window: Value, old: Value, new: Value) -> None:
    lanes = old.lanes
    state = k.variable((ordered.load(0, lanes), new))
    with k.loop(0, window * lanes, UNROLL * lanes, entered=True) as first:
        here, carried = state.get()
        for at in range(0, UNROLL * lanes, lanes):
            following = (ordered + first).load(at + lanes, lanes)
            kept = k.select(here < old, here, following)
            if old.type.bits == 64 and k.target.name != "avx512":
                # There is no such minimum, and one comparison serves both.
                is_below = kept < new
                lower, carried = k.select(is_below, kept, carried), k.select(is_below, new, kept)
            else:
                lower, carried = k.minimum(kept, carried), k.maximum(kept, new)
            (ordered + first)[at], here = lower, following
        state.set((here, carried))
