"""The chord kernel. A task is a band of outputs, in a strip so narrow that its tables stay in the cache.

A *line* is the chords that share their taps along the other axes, and so read one row of the source. The
tables of the rows under a window wait in a ring of slots, each tagged with the position that it holds.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.chords.arithmetic import Callbacks, ChordArithmetic
from poolkit.backends.cpu.window.chords.tables import DoubledTable, TapRun
from poolkit.backends.cpu.window.footprint import FootprintValues, read_row
from poolkit.backends.cpu.window.nest import NestSignature, NestValues, axis_parameters
from poolkit.backends.cpu.window.separable.merging import Merger
from poolkit.backends.cpu.window.separable.tiles import divide, is_below
from poolkit.formulas.axes import AxisValues, TapPlaces
from poolkit.formulas.emitter import I32, I64, TRUTH, ScalarType, Value, storage
from poolkit.formulas.monoids import Monoid, State, select_state
from poolkit.formulas.signature import WindowSignature
from poolkit.formulas.windows import Reader
from poolkit.spec.nest import Spacing
from poolkit.spec.sizes import CACHE_LINE

TABLES = ("runs", "steps", "lines", "pieces")  # the constant operands, after the footprint's
NO_ROW = -(2**63)  # the tag of a slot that holds nothing


@dataclass(frozen=True)
class ChordSignature:
    nest: NestSignature  # its last two axes are the row and the channels of a cell
    pooling: WindowSignature
    arithmetic: type[ChordArithmetic]
    sources: tuple[str, ...]  # the operands that taps read; the others lie at outputs
    spacings: tuple[tuple[str, Spacing], ...]
    lanes: int
    folded: bool  # cells have more than one channel
    in_order: bool  # lines and pieces come in the order of their tap numbers
    tracks: bool  # states have positions
    is_long: bool  # too many terms are added for float32
    coordinate: ScalarType


class ChordKernel:
    def __init__(self, k: VectorEmitter, plan: ChordSignature) -> None:
        self.k, self.plan, self.lanes = k, plan, plan.lanes
        nest = self.nest = NestValues(k, plan.nest, plan.pooling)
        self.a = plan.arithmetic(
            k, plan.pooling, nest.arguments, nest.dtypes, is_long=plan.is_long, tracks=plan.tracks
        )
        self.merger = Merger(k, self.a.reduction, plan.lanes, masked=plan.pooling.is_masked)
        self.footprint = FootprintValues(nest)
        self.row = len(nest.axes) - 2
        self.outer = [number for number in range(self.row) if number in nest.pooled]
        self.band = self.outer[-1] if self.outer else None
        self.channels = nest.axes[-1].size if plan.folded else k.index(1)
        self.spacings = dict(plan.spacings)
        self.planes = [(self._region(f"part{n}"), part.type) for n, part in enumerate(self.a.absent())]

    def emit(self) -> None:
        k, axes = self.k, self.nest.axes
        with k.loop(0, k.parameter("longest") * self.channels, entered=True) as element:
            k.store(self._region("cells") + element * I32.size, divide(element, self.channels).to(I32))
        with k.loop(k.begin, k.end, entered=True) as task:
            rest, band = _split(task, k.parameter("bands"))
            rest, strip = _split(rest, k.parameter("strips"))
            outputs = {}
            for number in reversed([number for number in range(self.row) if number != self.band]):
                rest, outputs[number] = _split(rest, axes[number].outputs)
            first = strip * k.parameter("strip")
            is_last = strip.eq(k.parameter("strips") - 1)  # it takes the remainder, so each holds a vector
            count = k.select(is_last, axes[self.row].outputs - first, k.parameter("strip"))
            with k.when(task.eq(k.begin) | band.eq(0)):  # otherwise the band above has left its rows
                self.merger.relax()
                with k.loop(0, k.parameter("slots"), entered=True) as slot:
                    k.store(self._region("tags") + slot * I64.size, k.index(NO_ROW))
            if self.band is None:
                self._one_row(outputs, first, count)
                return
            top = band * k.parameter("band")
            with k.loop(top, k.minimum(top + k.parameter("band"), axes[self.band].outputs)) as output:
                self._one_row({**outputs, self.band: output}, first, count)

    def _one_row(self, outputs: dict[int, Value], first: Value, count: Value) -> None:
        k, elements = self.k, count * self.channels
        self._find_pieces(outputs, first, count)
        rows = {
            name: self._row(name, outputs) + first * self.nest.stride(name, self.row)
            for name in self.nest.dtypes
            if name not in self.plan.sources
        }
        with k.loop(0, elements, self.lanes, entered=True) as wanted:
            at = k.minimum(wanted, elements - self.lanes)
            read = functools.cache(lambda name: self._read(name, rows[name], at))
            saved = {} if self.a.has_states else {name: read(name) for name in rows if name != "dy"}
            state = self._fold(at, saved.__getitem__)
            results = self.a.finish(state, self._window(outputs, first, at, read))
            if self.plan.pooling.reads_out:
                is_done = k.vector(range(self.lanes), I32) < (wanted - at).to(I32)
                results["out"] = k.select(is_done, read("out"), results["out"])
            for name, value in results.items():
                self._write(name, rows[name], at, k.splat(value, self.lanes))

    def _fold(self, at: Value, read: Reader) -> State:
        k, total = self.k, self.k.variable(self.merger.empty)
        for reduction in self.merger.variants():
            merge = reduction.merge if self.plan.in_order else reduction.merge_any_order
            with k.loop(0, k.parameter("pieces"), entered=True) as piece:
                place = k.load(self._region("places") + piece * I64.size, I64)
                _, tap_number = self._entry("pieces", piece, 2)
                total.set(merge(k, total.get(), self.a.state(self._load(at, place), tap_number, read)))
        return total.get()

    # The tables

    def _find_pieces(self, outputs: dict[int, Value], first: Value, count: Value) -> None:
        """Note where each piece's states lie for this row of outputs, and make those that are missing."""
        k, axes = self.k, self.nest.axes
        starts = {number: axes[number].start(outputs[number]) for number in self.outer}
        if self.band is not None:
            band = axes[self.band]
            turn = divide(outputs[self.band] * band.stride, band.dilation) % band.window  # of the ring
        with k.loop(0, k.parameter("lines"), entered=True) as line:
            *taps, slot, first_piece, last_piece = self._entry("lines", line, len(self.outer) + 3)
            positions = {
                n: starts[n] + tap * axes[n].dilation for n, tap in zip(self.outer, taps, strict=True)
            }
            position = k.index(0)
            if self.band is not None:
                position, moved = positions[self.band], turn + taps[-1]
                slot += k.select(moved < band.window, moved, moved - band.window)
            tag, origin = self._region("tags") + slot * I64.size, slot * k.parameter("slot")
            with k.when(k.load(tag, I64).ne(position)):
                k.store(tag, position)
                self._lift_row(origin, outputs, positions, first, count)
                if self.a.has_states:
                    self._double(origin, count)
            with k.loop(first_piece, last_piece, entered=True) as piece:
                k.store(
                    self._region("places") + piece * I64.size, origin + self._entry("pieces", piece, 2)[0]
                )

    def _lift_row(
        self,
        origin: Value,
        outputs: dict[int, Value],
        positions: dict[int, Value],
        first: Value,
        count: Value,
    ) -> None:
        k, axes, axis = self.k, self.nest.axes, self.nest.axes[self.row]
        is_valid, is_read = (
            _all(k, [_within(axes[n], at, counted) for n, at in positions.items()])
            for counted in ("valid", "read")
        )
        sources = outputs | {number: axes[number].source(at) for number, at in positions.items()}
        rows = {name: self._row(name, sources) for name in self.plan.sources}
        with k.loop(0, k.parameter("runs"), entered=True) as number:
            start, extra, place = self._entry("runs", number, len(TapRun._fields))
            start, cells, place = axis.start(first) + start, count + extra, origin + place
            # Vectors take the cells [low, low + done), and the rest go one by one.
            low = done = k.index(0)
            if axis.signature.stride == 1 and all(self.spacings[name] != "strided" for name in rows):
                low = k.maximum(-start, 0)
                done = k.minimum(cells, k.minimum(axis.size, axis.bounds("padded")[1]) - start) - low
                done = k.select(is_read & (done * self.channels >= self.lanes), done, 0)
                self._lift_vectors(place + low * self.channels, rows, start + low, done * self.channels)
            with k.loop(0, cells - done) as index:
                cell = index + k.select(index < low, 0, done)
                position = start + cell * axis.stride
                is_present = is_valid & _within(axis, position, "valid")
                is_element = is_read & _within(axis, position, "read")
                self._lift_cell(place + cell * self.channels, rows, position, is_present, is_element)

    def _lift_vectors(self, place: Value, rows: dict[str, Pointer], first: Value, elements: Value) -> None:
        k = self.k
        rows = {name: row + first * self.nest.stride(name, self.row) for name, row in rows.items()}
        with k.loop(0, elements, self.lanes) as wanted:
            at = k.minimum(wanted, elements - self.lanes)
            self._store(at, place, self._watched(self.a.lift(lambda name: self._read(name, rows[name], at))))

    def _lift_cell(
        self, place: Value, rows: dict[str, Pointer], position: Value, is_present: Value, is_element: Value
    ) -> None:
        k, nest, axis = self.k, self.nest, self.nest.axes[self.row]
        source = k.variable(position)
        if axis.signature.repeats:
            with k.when(~is_below(position, axis.size)):
                source.set(axis.source(position))
        with k.loop(0, self.channels, entered=True) as channel:

            def read(name: str) -> Value:
                address = rows[name] + source.get() * nest.stride(name, self.row)
                return k.load(address + channel * nest.stride(name, self.row + 1), storage(nest.dtypes[name]))

            entry = k.variable(self.a.absent())
            if self.plan.pooling.has_cval:
                entry.set(select_state(k, is_present, self.a.padding(), self.a.absent()))
            with k.when(is_element):
                entry.set(self.a.lift(read))
            with k.when(is_present):
                self._watched(entry.get())
            self._store(channel, place, entry.get())

    def _watched(self, entry: State) -> State:
        entry = tuple(self.k.splat(part, self.lanes) for part in entry)
        self.merger.watch(entry)
        return entry

    def _double(self, origin: Value, count: Value) -> None:
        k, weight = self.k, self.k.parameter("weight")
        with k.loop(0, k.parameter("steps")) as number:
            place, earlier, later, extra, taps = self._entry("steps", number, len(DoubledTable._fields))
            reduction: Monoid
            for reduction in self.merger.variants():
                with k.loop(0, (count + extra) * self.channels, self.lanes, entered=True) as at:
                    moved = self.a.state(self._load(at, origin + later), taps * weight, _nothing)
                    self._store(
                        at, origin + place, reduction.merge(k, self._load(at, origin + earlier), moved)
                    )

    def _load(self, at: Value, place: Value) -> State:
        return tuple(
            self.k.load(plane + at * ty.size + place * ty.size, ty, self.lanes) for plane, ty in self.planes
        )

    def _store(self, at: Value, place: Value, entry: State) -> None:
        for (plane, ty), part in zip(self.planes, entry, strict=True):
            self.k.store(plane + place * ty.size + at * ty.size, part)

    def _region(self, name: str) -> Pointer:
        return self.k.scratch + self.k.parameter(f"{name}.at")

    def _entry(self, table: str, row: Value, width: int) -> list[Value]:
        position = len(self.nest.dtypes) + FootprintValues.OPERANDS + TABLES.index(table)
        return read_row(self.k, self.k.operand(position), row, width)

    # The operands

    def _row(self, name: str, coordinates: dict[int, Value]) -> Pointer:
        steps = (coordinate * self.nest.stride(name, number) for number, coordinate in coordinates.items())
        return functools.reduce(operator.add, steps, self.nest.addresses[name])

    def _read(self, name: str, row: Pointer, at: Value) -> Value:
        k, ty = self.k, storage(self.nest.dtypes[name])
        if self.spacings[name] == "repeated":
            return k.load(row, ty)
        if self.spacings[name] == "dense":
            return k.load(self._prefetched(name, row + at * ty.size, write=False), ty, self.lanes)
        buffer = k.stack(self.lanes * ty.size)
        self._each_lane(
            name, row, at, lambda lane, there: k.store(buffer + lane * ty.size, k.load(there, ty))
        )
        return k.load(buffer, ty, self.lanes)

    def _write(self, name: str, row: Pointer, at: Value, value: Value) -> None:
        k, ty = self.k, value.type
        if self.spacings[name] == "dense":
            k.store_in_order(self._prefetched(name, row + at * ty.size, write=True), value)
            return
        k.store(buffer := k.stack(self.lanes * ty.size), value)
        self._each_lane(
            name, row, at, lambda lane, there: k.store(there, k.load(buffer + lane * ty.size, ty))
        )

    def _prefetched(self, name: str, address: Pointer, *, write: bool) -> Pointer:
        """A strip's next row is a new stream of addresses, which the hardware would be slow to notice."""
        if self.band is not None:
            ahead = address + self.nest.stride(name, self.band)
            for offset in range(0, self.lanes * self.nest.dtypes[name].size, CACHE_LINE):
                self.k.prefetch(ahead + offset, write=write, level=2)
        return address

    def _each_lane(self, name: str, row: Pointer, at: Value, visit: Callable[[Value, Pointer], None]) -> None:
        with self.k.loop(0, self.lanes, entered=True) as lane:
            cell = self._cells(at + lane, 1).to(I64)
            channel = at + lane - cell * self.channels
            there = row + cell * self.nest.stride(name, self.row)
            visit(lane, there + channel * self.nest.stride(name, self.row + 1))

    def _cells(self, at: Value, lanes: int) -> Value:
        return self.k.load(self._region("cells") + at * I32.size, I32, lanes)

    def _window(self, outputs: dict[int, Value], first: Value, at: Value, read: Reader) -> Callbacks:
        k, pooling, ty = self.k, self.plan.pooling, self.plan.coordinate
        axes = {
            number: AxisValues(k, self.plan.nest.axes[number], ty, axis_parameters(k, number, ty))
            for number in self.nest.pooled
        }
        cells = self._cells(at, self.lanes).to(ty) + first.to(ty)
        own = {number: cells if number == self.row else outputs[number].to(ty) for number in axes}

        def taps(counted: str) -> Value:
            ranges = {number: axis.taps(own[number], counted) for number, axis in axes.items()}
            return self.footprint.count(ranges, cells).to(pooling.count_type)

        places = TapPlaces(pooling, [(axis, own[number]) for number, axis in axes.items()], ty)
        return Callbacks(read, taps, places.locate, places.on_padding)


def _split(number: Value, radix: Value) -> tuple[Value, Value]:
    quotient = divide(number, radix)
    return quotient, number - quotient * radix


def _within(axis: AxisValues, position: Value, counted: str) -> Value:
    low, high = axis.bounds(counted)
    return (position >= low) & (position < high)


def _all(k: VectorEmitter, truths: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, truths, k.constant(True, TRUTH))


def _nothing(name: str) -> Value:
    raise KeyError(name)
