"""The source and sink of a sliding pass: where its states come from, and what becomes of its windows.

Pooling is one such pass. The gradient of a sum or an average is another, which adds up the shares of
the outputs over each element.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from poolkit.backends.cpu.window.nest import axis_parameters
from poolkit.backends.cpu.window.separable.tiles import (
    CellRuns,
    CellTable,
    OuterIndex,
    Spot,
    Tile,
    divide,
    divide_up,
    is_below,
)
from poolkit.backends.cpu.window.separable.tiling import TileSignature
from poolkit.formulas.axes import AxisSignature, AxisValues
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import I16, I32, I64, ScalarType, Value
from poolkit.formulas.monoids import Counted, Extremum, Monoid, State, Total
from poolkit.formulas.signature import Arguments, WindowSignature
from poolkit.formulas.windows import (
    apply_divisor,
    finish_window,
    is_unmasked,
    lift_tap,
    tap_numbers,
    with_padding,
)
from poolkit.spec.sizes import CACHE_LINE
from poolkit.spec.window import WindowProblem

Lift = Callable[[Spot], State]
RowMethod = Literal["doubling", "polyphase", "van Herk"] | None


@dataclass(frozen=True)
class SlidingSignature:
    tile: TileSignature
    slides: tuple[AxisSignature, ...]  # the axes of the pass; for a gradient, not those of the pooling
    row_pass: RowMethod
    phases: int  # of a polyphase pass
    paced: tuple[tuple[str, int], ...]  # operands that `tick` prefetches, and the bytes that it takes of each
    chain: int  # stands for the most additions that a term goes through
    position: ScalarType | None
    coordinate: ScalarType  # what indices are worked out in
    shares: ScalarType | None  # what a gradient adds in


def sliding_reduction(
    signature: WindowSignature,
    arguments: Arguments,
    chain: int,
    position: ScalarType | None,
    row_pass: RowMethod = None,
) -> Monoid:
    """The signature's reduction, with positions that span a tile and counts no wider than they must be."""
    reduction = signature.reduction(arguments, chain=chain)
    inner = reduction.inner if isinstance(reduction, Counted) else reduction
    if isinstance(inner, Extremum):
        inner = replace(inner, position=position)
    if not isinstance(reduction, Counted):
        return inner
    is_shuffled = row_pass == "polyphase" and signature.source.size >= 4  # unequal lanes shuffle slowly
    return Counted(inner, I16 if signature.most_taps < 2**15 and not is_shuffled else reduction.type)


def tap_counts_needed(signature: WindowSignature) -> list[str]:
    """The ways of counting taps, of "read", "valid" and "padded", that vary along a clipped axis."""
    needed = {
        "read": signature.has_cval,
        "valid": signature.has_cval or (signature.needs_count and not signature.is_masked),
        "padded": signature.divisor == "padded",
    }
    return [name for name in needed if needed[name]]


class SourceSink(ABC):
    """`axes` describe the pass; `tile.nest.axes` stay those of the pooling."""

    reduction: Monoid

    def __init__(self, tile: Tile, sliding: SlidingSignature) -> None:
        self.k, self.tile, self.nest, self.signature = tile.k, tile, tile.nest, tile.signature.pooling
        self.axes = [
            AxisValues(self.k, axis, I64, axis_parameters(self.k, number, prefix="slide."))
            for number, axis in enumerate(sliding.slides)
        ]
        self.spreads = [axis.stride if sliding.shares else self.k.index(1) for axis in tile.nest.axes]
        self.sliding = sliding
        self._cursors = {name: self.k.variable(self.k.scratch) for name, _ in sliding.paced}
        counted = tap_counts_needed(self.signature) if self.nest.axes[tile.row].signature.clipped else []
        self._row_counts = {name: CellTable(tile, name, self.signature.count_type) for name in counted}

    @abstractmethod
    def begin_tile(self) -> None: ...

    @abstractmethod
    def open(self, place: OuterIndex, first: Value, cells: Value, shift: Value) -> Lift:
        """Get ready to read a run, whose first element is `shift` after the first that the tile spans."""

    @abstractmethod
    def close(self, place: OuterIndex, fetch: Lift) -> None:
        """Turn the windows of the tile's run at `place` into results."""

    def tick(self) -> None:
        """Prefetch a little of each operand's next run, so that memory is busy during every pass."""
        for name, pace in self.sliding.paced:
            cursor = self._cursors[name].get()
            for offset in range(0, pace, CACHE_LINE):
                self.k.prefetch(cursor + offset, level=2)
            self._cursors[name].set(cursor + pace)

    def _runs(
        self, place: OuterIndex, first: Value, cells: Value, read: Sequence[str], written: Sequence[str]
    ) -> CellRuns:
        runs = CellRuns(self.tile, place, first, cells)
        runs.fetch(read, written)
        for name in {*read, *written} & set(self._cursors):
            self._cursors[name].set(runs.origin(name) + self.k.parameter(f"{name}.ahead"))
        return runs

    def _count_row_taps(self, first: Value, cells: Value) -> None:
        """Tabulate the taps of outputs [first, first + cells), but for vectors of whole windows."""
        k, axis, least = self.k, self.nest.axes[self.tile.row], self.k.parameter("least cells")
        low, high = (k.clamp(k.parameter(f"interior.{end}") - first, 0, cells) for end in ("start", "stop"))
        channels = self.tile.channels
        self._whole = low * channels, k.maximum((high - low) * channels - self.tile.lanes + 1, 0)
        spans = (0, k.minimum(low + least, cells)), (k.maximum(high - least, low), cells)
        key = k.select((high - low).eq(cells), -1, first)  # tiles in the interior share one table
        for name, table in self._row_counts.items():
            table.fill(spans, functools.partial(lambda name, cell: axis.count(first + cell, name), name), key)

    def _taps(self, place: OuterIndex) -> Callable[[Value, str], Value]:
        """Counts the taps of the outputs at an element of the row's tables."""
        ty, row = self.signature.count_type, self.tile.row
        outer = {number: place[number] for number in self.nest.pooled if number != row}
        counts = {name: self.nest.count(outer, name).to(ty) for name in ("read", "valid", "padded", "window")}

        def taps(element: Value, name: str) -> Value:
            whole = self.nest.axes[row].window.to(ty) * counts[name]
            if name not in self._row_counts:
                return whole
            count, (first, length) = self.k.variable(whole, self.tile.lanes), self._whole
            with self.k.when(~is_below(element - first, length)):
                count.set(self._row_counts[name].read(element) * counts[name])
            return count.get()

        return taps


class PoolSourceSink(SourceSink):
    """A winner's position is the sum over the axes of its tap number in the tile's first window, however far
    outside that it lies. Less the position of a window's own first tap, that is its tap number there,
    counted from the first tap that the pass has not trimmed away."""

    def __init__(self, tile: Tile, sliding: SlidingSignature) -> None:
        super().__init__(tile, sliding)
        position = self._position = sliding.position
        self.reduction = sliding_reduction(
            self.signature, self.nest.arguments, sliding.chain, position, sliding.row_pass
        )
        names = ("positions", "origins", "cells") if position and tile.row in self.nest.pooled else ()
        self._tables = {name: CellTable(tile, name, position or I32) for name in names}

    def begin_tile(self) -> None:
        k, tile, axis = self.k, self.tile, self.axes[self.tile.row]
        longest = k.parameter("longest row")
        self._count_row_taps(tile.first[tile.row], longest)
        if not self._tables:
            return
        self._tables["positions"].fill(
            [(0, k.parameter("row buffer cells"))], lambda cell: self._weigh(tile.row, cell)
        )
        if self.signature.reports_winner:
            self._tables["origins"].fill(
                [(0, longest)], lambda cell: self._weigh(tile.row, cell * axis.stride)
            )
        if self.signature.indices:
            self._tables["cells"].fill([(0, longest)], lambda cell: cell)

    def _weigh(self, number: int, distance: Value) -> Value:
        return divide(distance, self.axes[number].dilation) * self.nest.tap_weight(number)

    def _outer_position(self, positions: OuterIndex) -> Value:
        assert self._position
        distances = {n: at - self.axes[n].start(self.tile.first[n]) for n, at in positions.items()}
        return sum((self._weigh(*each) for each in distances.items()), start=self.k.index(0)).to(
            self._position
        )

    def open(self, place: OuterIndex, first: Value, cells: Value, shift: Value) -> Lift:
        sources = {number: self.axes[number].source(position) for number, position in place.items()}
        names = [name for name in self.nest.dtypes if not WindowProblem.is_pooled(name)]
        runs = self._runs(sources, first, cells, names, [])
        outer = self._outer_position(place) if self._position else None

        def lift(spot: Spot) -> State:
            position = outer
            if outer is not None and self._tables:
                position = self._tables["positions"].read(spot.element + shift) + outer
            read = functools.partial(runs.read, spot=spot)
            return lift_tap(self.k, self.signature, self.nest.arguments, self.reduction, read, position)

        return lift

    def close(self, place: OuterIndex, fetch: Lift) -> None:
        k, tile, signature = self.k, self.tile, self.signature
        pooled = [name for name in self.nest.dtypes if WindowProblem.is_pooled(name)]
        read = [name for name in pooled if name.startswith("post")]
        written = [name for name in pooled if name not in read]
        read += ["out"] * ("accumulate" in signature.post)
        runs = self._runs(place, tile.first[tile.row], tile.count[tile.row], read, written)
        taps = self._taps(place)
        starts = {number: self.axes[number].start(output) for number, output in place.items()}
        outer = self._outer_position(starts) if signature.reports_winner else None
        if outer is not None:
            outer -= k.parameter("first tap").to(outer.type)
        with tile.spots(runs.cells) as spot:
            count = functools.partial(taps, spot.element)
            state = with_padding(k, signature, self.nest.arguments, self.reduction, fetch(spot), count)
            if isinstance(self.reduction, Counted):
                state = (state[0].to(signature.count_type), *state[1:])
            if outer is not None:
                origin = self._tables["origins"].read(spot.element) + outer if self._tables else outer
                state = (*state[:-1], k.maximum(state[-1] - origin, -1))
            outputs = finish_window(
                k,
                signature,
                self.nest.arguments,
                self.reduction,
                state,
                read=functools.partial(runs.read, spot=spot),
                taps=count,
                locate=functools.partial(self._locate, place, spot),
            )
            for name, value in outputs.items():
                runs.write(name, spot, value)
        runs.flush(written)

    def _locate(self, place: OuterIndex, spot: Spot, tap_number: Value) -> Value:
        tile, ty = self.tile, self.sliding.coordinate
        axes = {number: narrowed(tile, number, ty) for number in self.nest.pooled}
        origins = {number: self.nest.axes[number].start(output).to(ty) for number, output in place.items()}
        if self._tables:
            output = self._tables["cells"].read(spot.element).to(ty) + tile.first[tile.row].to(ty)
            origins[tile.row] = axes[tile.row].start(output)
        flat = self.k.constant(0, ty)
        for number, position in tap_positions(tile, tap_number.to(ty), axes, origins).items():
            flat = flat * axes[number].size + position
        return flat


def narrowed(tile: Tile, number: int, ty: ScalarType) -> AxisValues:
    """An axis of the pooling, in a type that suits vectors."""
    return AxisValues(tile.k, tile.signature.nest.axes[number], ty, axis_parameters(tile.k, number, ty))


def tap_positions(
    tile: Tile,
    tap_number: Value,
    axes: dict[int, AxisValues],
    starts: OuterIndex,
    corner: OuterIndex | None = None,
) -> dict[int, Value]:
    """Along each pooled axis, the element that a tap reads from `starts`, counted from `corner`."""
    k, ty = tile.k, tap_number.type
    taps = tap_numbers(k, tile.signature.pooling, tap_number, [axis.window for axis in axes.values()], ty)
    positions = {}
    for (number, axis), tap in zip(axes.items(), taps, strict=True):
        zero = corner[number] if corner else axis.zero
        if not axis.signature.repeats:
            positions[number] = starts[number] - zero + tap * axis.dilation
            continue
        position = starts[number] + tap * axis.dilation
        source = k.variable(position)
        # Vector units have no remainder, so it is worth a branch to avoid one.
        with k.when(k.any(position.view(ty.unsigned) >= axis.size.view(ty.unsigned)), rarely=True):
            source.set(axis.source(position))
        positions[number] = source.get() - zero
    return positions


class GradientSourceSink(SourceSink):
    def __init__(self, tile: Tile, sliding: SlidingSignature) -> None:
        super().__init__(tile, sliding)
        assert sliding.shares
        self._type = sliding.shares
        self.reduction = Total(self.nest.dtypes["dy"], sliding.shares)

    def _first_tabulated(self) -> Value:
        k, row = self.k, self.tile.row
        reached = divide_up(
            k.maximum(self.axes[row].start(self.tile.first[row]), 0), self.nest.axes[row].stride
        )
        return k.maximum(reached - k.parameter("least cells"), 0)

    def begin_tile(self) -> None:
        self._count_row_taps(self._first_tabulated(), self.k.parameter("row buffer cells"))

    def open(self, place: OuterIndex, first: Value, cells: Value, shift: Value) -> Lift:
        k, ty = self.k, self._type
        runs = self._runs(
            place, first, cells, [name for name in ("dy", "counts") if name in self.nest.dtypes], []
        )
        taps, skipped = self._taps(place), (first - self._first_tabulated()) * self.tile.channels

        def lift(spot: Spot) -> State:
            read = functools.partial(runs.read, spot=spot)
            count = functools.partial(taps, spot.element + skipped)
            dy = widen(k, read("dy"), self.nest.dtypes["dy"], ty)
            share, is_tied = apply_divisor(self.signature, self.nest.arguments, dy, read, count)
            return (share if is_tied is None else k.select(is_tied, share, 0),)

        return lift

    def close(self, place: OuterIndex, fetch: Lift) -> None:
        k, tile = self.k, self.tile
        masks = [name for name in ("x", "where") if name in self.nest.dtypes]
        runs = self._runs(place, tile.first[tile.row], tile.count[tile.row], masks, ["dx"])
        with tile.spots(runs.cells) as spot:
            (total,) = fetch(spot)
            present = (
                is_unmasked(k, self.signature, functools.partial(runs.read, spot=spot)) if masks else None
            )
            total = total if present is None else k.select(present, total, 0)
            runs.write("dx", spot, narrow(k, total, self.nest.dtypes["dx"]))
        runs.flush(["dx"])
