"""The sliding kernel: doubling passes along the row, inside one van Herk pass for each other pooled axis."""

from __future__ import annotations

import contextlib
import functools

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.separable.buffered_doubling import BufferedDoubling, BufferedPass
from poolkit.backends.cpu.window.separable.fused_doubling import FusedDoubling
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.row_van_herk import RowVanHerk
from poolkit.backends.cpu.window.separable.source_sink import (
    GradientSourceSink,
    Lift,
    PoolSourceSink,
    SlidingSignature,
)
from poolkit.backends.cpu.window.separable.tiles import OuterIndex, Spot, Tile
from poolkit.backends.cpu.window.separable.van_herk import Get, Put, VanHerkPass
from poolkit.formulas.emitter import Value
from poolkit.formulas.monoids import State


def emit_sliding(k: VectorEmitter, signature: SlidingSignature) -> None:
    Sliding(k, signature).emit()


class Sliding:
    def __init__(self, k: VectorEmitter, signature: SlidingSignature) -> None:
        self.k = k
        tile = self.tile = Tile(k, signature.tile)
        shares = signature.shares
        self.source_sink = (
            GradientSourceSink(tile, signature, shares) if shares else PoolSourceSink(tile, signature)
        )
        axes = self.source_sink.axes
        spreads = [axis.stride if shares else k.index(1) for axis in tile.nest.axes]
        merger = self.merger = Merger(
            k, self.source_sink.reduction, tile.lanes, masked=signature.tile.pooling.is_masked
        )
        self.row_pass: FusedDoubling | BufferedPass | None = None
        if signature.stages:
            self.row_pass = FusedDoubling(self.source_sink, merger, signature.stages)
        elif signature.buffered:
            method = BufferedDoubling if signature.buffered == "doubling" else RowVanHerk
            self.row_pass = method(self.source_sink, merger, spreads[tile.row])
        self.outer_passes = []
        ranks = signature.tile.nest.ranks
        for number, rank in enumerate(ranks[: tile.row]):
            if rank is not None:
                # Ties go by row-major order, which need not be the order of memory.
                in_order = all(inner is None or inner > rank for inner in ranks[number + 1 :])
                in_order |= signature.position is None
                self.outer_passes.append(
                    VanHerkPass(tile, merger, number, axes[number], spreads[number], in_order=in_order)
                )

    def emit(self) -> None:
        k, tile, merger = self.k, self.tile, self.merger
        if self.outer_passes:
            with k.loop(0, k.parameter("empty bytes"), merger.vector_bytes, entered=True) as offset:
                merger.store(tile.region("empty slice") + offset, merger.empty)
        with tile.each():
            merger.relax()
            self.source_sink.begin_tile()
            if self.outer_passes:
                self.outer_passes[0].sweep(
                    self._vectors(0), functools.partial(self._produce, 1, {}), self._finish
                )
            else:
                self.source_sink.close({}, self._slide_row({}))
        if tile.signature.streamed:
            k.fence()

    def _vectors(self, depth: int) -> Value:
        """In a slice of pass `depth`, which holds the tile's outputs along every axis inside its own."""
        vectors = self.tile.vectors(self.tile.count[self.tile.row])
        for outer_pass in self.outer_passes[depth + 1 :]:
            vectors *= self.tile.count[outer_pass.number]
        return vectors

    def _produce(self, depth: int, outer: OuterIndex, position: Value, put: Put) -> None:
        """Give van Herk pass `depth - 1` its slice at `position`."""
        k, tile = self.k, self.tile
        place = {**outer, self.outer_passes[depth - 1].number: position}
        if depth == len(self.outer_passes):
            fetch = self._slide_row(place)
            with tile.spots(tile.count[tile.row]) as spot:
                self.source_sink.tick()
                put(spot.number, fetch(spot))
            return
        outer_pass, vectors = self.outer_passes[depth], self._vectors(depth)

        def pass_on(output: Value, get: Get) -> None:
            skipped = (output - tile.first[outer_pass.number]) * vectors
            with k.loop(0, vectors, entered=True) as vector:
                self.source_sink.tick()
                put(skipped + vector, get(vector))

        outer_pass.sweep(vectors, functools.partial(self._produce, depth + 1, place), pass_on)

    def _slide_row(self, place: OuterIndex) -> Lift:
        if self.row_pass:
            return self.row_pass.slide(place)
        tile = self.tile
        lift = self.source_sink.open(place, tile.first[tile.row], tile.count[tile.row], self.k.index(0))

        def watched(spot: Spot) -> State:
            state = tuple(self.k.splat(part, tile.lanes) for part in lift(spot))
            self.merger.watch(state)
            return state

        return watched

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
