"""The sliding kernel: a pass along the row, inside one van Herk pass for each other pooled axis."""

from __future__ import annotations

import contextlib
import functools

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.separable.merging import Merger, RowBuffer
from poolkit.backends.cpu.window.separable.polyphase import Polyphase
from poolkit.backends.cpu.window.separable.row_passes import Doubling, RowPass
from poolkit.backends.cpu.window.separable.row_van_herk import RowVanHerk
from poolkit.backends.cpu.window.separable.source_sink import (
    GradientSourceSink,
    PoolSourceSink,
    SlidingSignature,
)
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Tile
from poolkit.backends.cpu.window.separable.van_herk import Get, VanHerkPass
from poolkit.formulas.emitter import Value

_ROW_PASSES = {None: RowPass, "doubling": Doubling, "polyphase": Polyphase, "van Herk": RowVanHerk}


def emit_sliding(k: VectorEmitter, signature: SlidingSignature) -> None:
    Sliding(k, signature).emit()


class Sliding:
    def __init__(self, k: VectorEmitter, signature: SlidingSignature) -> None:
        self.k = k
        tile = self.tile = Tile(k, signature.tile)
        self.source_sink = (GradientSourceSink if signature.shares else PoolSourceSink)(tile, signature)
        axes, spreads = self.source_sink.axes, self.source_sink.spreads
        is_masked = signature.tile.pooling.is_masked
        merger = self.merger = Merger(k, self.source_sink.reduction, tile.lanes, masked=is_masked)
        self.row_pass = _ROW_PASSES[signature.row_pass](self.source_sink, merger)
        outer = sorted(number for number in tile.nest.pooled if number != tile.row)
        self.outer_passes = [VanHerkPass(tile, merger, n, axes[n], spreads[n]) for n in outer]

    def emit(self) -> None:
        k, tile, merger = self.k, self.tile, self.merger
        if self.outer_passes:
            with k.loop(0, k.parameter("empty states"), tile.lanes, entered=True) as element:
                RowBuffer(merger, k.parameter("empty.at")).store(element, merger.empty)
        with tile.each():
            merger.relax()
            self.source_sink.begin_tile()
            if self.outer_passes:
                produce = functools.partial(self._produce, 1, {})
                self.outer_passes[0].sweep(self._vectors(0), produce, self._finish)
            else:
                self.source_sink.close({}, self.row_pass.slide({}))
        if tile.signature.streamed:
            k.fence()

    def _vectors(self, depth: int) -> Value:
        """In a slice of pass `depth`, which holds the tile's outputs along every axis inside its own."""
        vectors = self.tile.vectors(self.tile.count[self.tile.row])
        for outer_pass in self.outer_passes[depth + 1 :]:
            vectors *= self.tile.count[outer_pass.number]
        return vectors

    def _produce(self, depth: int, outer: OuterIndex, position: Value, target: RowBuffer) -> None:
        """Give van Herk pass `depth - 1` its slice at `position`."""
        k, tile = self.k, self.tile
        place = {**outer, self.outer_passes[depth - 1].number: position}
        if depth == len(self.outer_passes):
            self.row_pass.fill(place, target)
            return
        outer_pass, vectors = self.outer_passes[depth], self._vectors(depth)

        def pass_on(output: Value, get: Get) -> None:
            skipped = (output - tile.first[outer_pass.number]) * vectors
            with k.loop(0, vectors, entered=True) as vector:
                target.store((skipped + vector) * tile.lanes, get(vector))

        outer_pass.sweep(vectors, functools.partial(self._produce, depth + 1, place), pass_on)

    def _finish(self, output: Value, get: Get) -> None:
        k, tile = self.k, self.tile
        place, row = {self.outer_passes[0].number: output}, k.index(0)
        with contextlib.ExitStack() as loops:
            for outer_pass in self.outer_passes[1:]:
                index = loops.enter_context(k.loop(0, tile.count[outer_pass.number], entered=True))
                place[outer_pass.number] = tile.first[outer_pass.number] + index
                row = row * tile.count[outer_pass.number] + index
            skipped = row * self._vectors(len(self.outer_passes) - 1)
            self.source_sink.close(place, lambda spot: get(skipped + spot.number))
