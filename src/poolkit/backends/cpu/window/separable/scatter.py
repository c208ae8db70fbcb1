"""The gradient of a maximum under a large window: each output adds to its winner, in a tile of totals.

A task owns a tile of the gradient, and visits every output whose window reaches into it. Vectors decode the
winners into offsets for a `run_accumulator`. The order of its additions does not depend on the threads, since
the tiling follows from the problem alone.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.run_accumulator import (
    NO_WINNER,
    AccumulatorSignature,
    RunAccumulator,
    argmax_tap,
)
from poolkit.backends.cpu.window.separable.schedule import BREAK_CYCLES, coordinate_type
from poolkit.backends.cpu.window.separable.source_sink import narrowed, tap_positions
from poolkit.backends.cpu.window.separable.tiles import (
    CellRuns,
    CellTable,
    OuterIndex,
    Spot,
    Tile,
    divide,
    is_below,
)
from poolkit.backends.cpu.window.separable.tiling import (
    MOST_SCRATCH,
    ScratchLayout,
    TileSignature,
    Tiling,
    bundle_of,
    cheapest_tiling,
    check_scratch,
    imbalance_factor,
    lanes_for,
    prefetch_distances,
    spill_factor,
)
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import I32, ScalarType, Value
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import winner_terms
from poolkit.spec.sizes import ceil_div, round_up

PIECE_ELEMENTS = 2048  # of a row, decoded at a time
TOTALS_BYTES = 256 << 10
NOMINAL_THREADS = 8  # not the real number, on which no result may depend
OUTPUT_CYCLES, ELEMENT_CYCLES, RUN_CYCLES = 3.5, 0.6, 80.0


@dataclass(frozen=True)
class ScatterSignature:
    tile: TileSignature
    coordinate: ScalarType
    accumulator: AccumulatorSignature


def scatter_launch(nest: Nest, target: Target) -> KernelLaunch:
    *axes, channels = (dim.axis for dim in nest.dims)
    row, bundle = len(axes) - 1, bundle_of(nest)
    # One register, or LLVM would pack and unpack the truth values of several.
    lanes = lanes_for(min(axes[row].size, axes[row].outputs) * channels.size, target.vector_bytes // 4, 1)
    least = ceil_div(lanes, channels.size)
    across = [dim.axis for dim in nest.dims[:row] if dim.rank is not None]
    accumulator = AccumulatorSignature(lanes, nest.sum_type(across or axes), nest.sum_type(axes))

    def reached(tiling: Tiling) -> list[float]:
        sides = zip(axes, tiling.sizes, strict=True)
        return [min(axis.outputs, (size + axis.extent - 1) / axis.stride) for axis, size in sides]

    def cycles(tiling: Tiling) -> float:
        elements = math.prod(tiling.sizes) * channels.size
        runs = math.prod(count for number, count in enumerate(reached(tiling)[:row]) if number != bundle)
        work = math.prod(reached(tiling)) * channels.size * OUTPUT_CYCLES + elements * ELEMENT_CYCLES
        work += runs * (RUN_CYCLES + (tiling.counts[-1] > 1) * 3 * BREAK_CYCLES)
        tiles = math.prod(length / size for length, size in zip(tiling.lengths, tiling.sizes, strict=True))
        held = elements * accumulator.total.size + (0 if bundle is None else 2 * nest.bytes_moved / tiles)
        return tiles * work * spill_factor(held, TOTALS_BYTES, 0.2)

    def elapsed(tiling: Tiling) -> float:
        # Totals must fit in scratch, even if every tile then has to visit every output.
        excess = max(2 * math.prod(tiling.sizes) * channels.size * accumulator.total.size / MOST_SCRATCH, 1)
        return cycles(tiling) * imbalance_factor(cycles(tiling), tiling.tasks, NOMINAL_THREADS) * excess**2

    lengths = tuple(axis.size for axis in axes)
    sizes = tuple(
        size if nest.dims[n].rank is not None or n in (row, bundle) else 1 for n, size in enumerate(lengths)
    )
    grains = [*[1] * row, lanes // math.gcd(lanes, channels.size)]
    tiling = cheapest_tiling(Tiling(lengths, sizes, least), grains, elapsed)

    signature = WindowSignature.of(nest.pool)
    tile = TileSignature.of(nest, signature, lanes, bundle)
    distances = prefetch_distances(nest, tile, tiling)
    kernel_signature = ScatterSignature(
        replace(tile, prefetched=tuple(distances)), coordinate_type(nest), accumulator
    )
    members = 1 if bundle is None else tiling.sizes[bundle]
    piece = max(PIECE_ELEMENTS // channels.size, least)
    arguments = nest.parameters(signature) | tiling.parameters(nest) | {"least cells": least, "piece": piece}
    arguments |= {f"{name}.ahead": distance for name, distance in distances.items()}
    elements = tiling.longest_row * channels.size
    for number in range(row - 1, -1, -1):
        arguments[f"totals.pitch{number}"] = elements
        elements *= tiling.sizes[number]
    cells = arguments["longest piece"] = min(2 * piece, axes[row].outputs)
    scratch = ScratchLayout()
    listed = round_up(cells * channels.size, lanes) * members
    accumulator.reserve(scratch, elements, listed)
    scratch.add("held", listed * (I32.size + accumulator.share.size))
    if channels.size > 1:
        scratch.add("cells", cells * channels.size * kernel_signature.coordinate.size)
    staged = [name for name in nest.dtypes if tile.is_staged(name)]
    scratch.add_stages(nest, staged, max(cells, tiling.longest_row) * channels.size, members)
    check_scratch(scratch.bytes)
    cost = max(nest.bytes_moved, 4 * cycles(tiling))
    return KernelLaunch(
        emit_scatter,
        kernel_signature,
        arguments | scratch.parameters,
        target,
        tiling.tasks,
        cost,
        scratch.bytes,
    )


def emit_scatter(k: VectorEmitter, signature: ScatterSignature) -> None:
    Scatter(k, signature).emit()


class Scatter:
    def __init__(self, k: VectorEmitter, signature: ScatterSignature) -> None:
        self.k = k
        self.signature = signature
        tile = self.tile = Tile(k, signature.tile)
        self.outer = [number for number in sorted(tile.nest.pooled) if number != tile.row]
        self.accumulator = RunAccumulator(tile, signature.accumulator)
        self.iota = k.vector(range(tile.lanes), signature.coordinate)
        self.cells = CellTable(tile, "cells", signature.coordinate)

    def emit(self) -> None:
        k, tile = self.k, self.tile
        if tile.signature.folded:
            self.cells.fill([(0, k.parameter("longest piece"))], lambda cell: cell)
        with tile.each():
            self.accumulator.clear()
            low, high = self._reaching(tile.row)
            piece = k.parameter("piece")
            pieces = k.select(low < high, k.maximum(divide(high - low, piece), 1), 0)
            with k.loop(0, pieces) as number:
                first = low + number * piece
                for winner in range(1 if tile.signature.pooling.selects else 2):
                    self._list_piece(first, k.select(number + 1 < pieces, first + piece, high), winner)
            self.accumulator.add_all()
            bounds = {
                number: (tile.first[number], tile.first[number] + tile.count[number]) for number in self.outer
            }
            with self._places(bounds) as place:
                self._store_row(place)

    @contextlib.contextmanager
    def _places(self, bounds: dict[int, tuple[Value, Value]]) -> Iterator[OuterIndex]:
        with self.k.loops(bounds.values()) as positions:
            yield dict(zip(bounds, positions, strict=True))

    def _reaching(self, number: int) -> tuple[Value, Value]:
        """A range of outputs that holds all whose winner can lie in the tile."""
        k, axis = self.k, self.tile.nest.axes[number]
        first = self.tile.first[number]
        last = first + self.tile.count[number] - 1
        low, high = axis.covering(k.maximum(first, -axis.before), k.maximum(last, -axis.before))
        if not axis.signature.repeats:
            return low, high
        margin = k.maximum(axis.before, axis.after)
        near_start, near_end = first <= margin, last + margin >= axis.size - 1
        if axis.signature.edge == "wrap":
            near_start = near_end = near_start | near_end
        return k.select(near_start, 0, low), k.select(near_end, axis.outputs, high)

    def _pitch(self, number: int) -> Value:
        return self.tile.channels if number == self.tile.row else self.k.parameter(f"totals.pitch{number}")

    def _member_offset(self, spot: Spot) -> Value:
        bundle = self.tile.signature.bundle
        return self.k.index(0) if bundle is None else spot.member * self._pitch(bundle)

    def _list_piece(self, first: Value, last: Value, winner: int) -> None:
        """These outputs of every row. A vector follows the one above it or, in a lone row, the one before."""
        k, tile, accumulator = self.k, self.tile, self.accumulator
        first, cells = tile.widened(first, last, k.index(0), tile.nest.axes[tile.row].outputs)
        slots = tile.vectors(cells) if self.outer else tile.member_count
        with k.loop(0, slots, entered=True) as slot:
            k.store_parts(self._slot(slot), accumulator.nothing, tile.lanes)
        with self._places({number: self._reaching(number) for number in self.outer}) as place:
            runs = CellRuns(tile, place, first, cells)
            runs.fetch([name for name in tile.nest.dtypes if name != "dx"])
            with tile.spots(cells) as spot:
                slot = spot.number if self.outer else spot.member
                share = widen(k, runs.read("dy", spot), tile.nest.dtypes["dy"], accumulator.signature.share)
                terms = winner_terms(tile.signature.pooling, share, functools.partial(runs.read, spot=spot))
                new = self._winner(place, runs, spot, terms[winner][0]), terms[winner][1]
                held = accumulator.follow(accumulator.load(self._slot(slot)), new)
                k.store_parts(self._slot(slot), held, tile.lanes)
            accumulator.add_blocks()
        with k.loop(0, slots, entered=True) as slot:
            accumulator.list(accumulator.load(self._slot(slot)))
        accumulator.add_blocks()

    def _slot(self, slot: Value) -> Pointer:
        size = self.tile.lanes * (I32.size + self.signature.accumulator.share.size)
        return self.tile.region("held") + slot * size

    def _winner(self, place: OuterIndex, runs: CellRuns, spot: Spot, stored: Value) -> Value:
        """Its offset among the totals, if it lies in the tile."""
        k, tile, ty = self.k, self.tile, self.signature.coordinate
        element = self.iota + spot.element.to(ty)
        cell = self.cells.read(spot.element) if tile.signature.folded else element
        outputs = {number: output.to(ty) for number, output in place.items()}
        outputs[tile.row] = cell + runs.first.to(ty)
        axes = {number: narrowed(tile, number, ty) for number in tile.nest.pooled}
        tap_number = argmax_tap(k, stored, ty)
        starts = {number: axis.start(outputs[number]) for number, axis in axes.items()}
        corner = {number: tile.first[number].to(ty) for number in axes}

        taps = math.prod((axis.window for axis in axes.values()), start=k.constant(1, ty))
        offset = self._member_offset(spot).to(ty)
        is_ours = is_below(tap_number, taps) & (self.iota >= spot.repeated.to(ty))
        if tile.signature.folded:
            offset += element - cell * tile.channels.to(ty)
        if tile.row not in axes:
            offset += element
        for number, index in tap_positions(tile, tap_number, axes, starts, corner).items():
            offset += index * self._pitch(number).to(ty)
            is_ours &= is_below(index, tile.count[number].to(ty))
        return k.select(is_ours, offset.to(I32), NO_WINNER)

    def _store_row(self, place: OuterIndex) -> None:
        k, tile, total = self.k, self.tile, self.signature.accumulator.total
        runs = CellRuns(tile, place, tile.first[tile.row], tile.count[tile.row])
        runs.fetch([], ["dx"])
        row = sum(((at - tile.first[n]) * self._pitch(n) for n, at in place.items()), start=k.index(0))
        with tile.spots(runs.cells) as spot:
            address = self.accumulator.totals + (row + self._member_offset(spot) + spot.element) * total.size
            runs.write("dx", spot, narrow(k, k.load(address, total, tile.lanes), tile.nest.dtypes["dx"]))
        runs.flush(["dx"])
