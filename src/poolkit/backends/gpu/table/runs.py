"""Segmented reduction, where a row has a run of links: bags as they come, and scatters once sorted.

A thread folds one vector of one row. So that a long run does not hold up the rest, earlier launches fold
every aligned *piece* of links that lies within one run, and then pieces of pieces. The grouping depends on
the ids alone, so the bits are the same on every launch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder, index_type
from poolkit.backends.gpu.codegen.emitter import Condition, both
from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.program import GpuProgram
from poolkit.backends.gpu.table.operands import Site, TableOperands
from poolkit.backends.gpu.table.sort import Sort
from poolkit.backends.gpu.table.terms import RowAccumulator, state_types
from poolkit.formulas.emitter import ScalarType, Value
from poolkit.formulas.monoids import State
from poolkit.spec.index_map import Bags
from poolkit.spec.sizes import ceil_div
from poolkit.spec.table import GatherScatter

PIECES_IN_A_PIECE = 32  # or more, where that spares a level
MOST_LAUNCHES = 8  # of a sorted scatter
CLEARED_BY_A_THREAD = 4  # vectors
LOADS_IN_FLIGHT = 8
SHORT_RUN_LOADS = 4  # most sorted runs are a link or two, and unused loads still take registers

Claim = tuple[Site, int, Value, Value, Value]  # a site, its threads, and a thread's row, begin and end


class Runs(ABC):
    """The links in an order that keeps each target row's together. Rows are numbered across batches."""

    piece: int  # links
    most_pieces: int  # that one thread may have to fold, before there is a further level
    most_levels = 3
    longest: int
    loads_in_flight: int

    @abstractmethod
    def link_at(self, site: Site, place: Value) -> Value: ...

    @abstractmethod
    def row_of(self, site: Site, begin: Value, end: Value) -> tuple[Value, Value]:
        """The row, within its batch, of the link at `begin`; and whether its run reaches `end`."""

    @abstractmethod
    def bounds(self, site: Site, row: Value) -> tuple[Value, Value]:
        """Where a row's run begins and ends."""

    @abstractmethod
    def claim(self, program: GpuProgram, problem: GatherScatter, lanes: int) -> Claim:
        """Begin the last kernel, in which each thread has the run of one row."""


def _row_threads(table: TableOperands, name: str, rows: int, lanes: int) -> tuple[Site, int, Value]:
    threads = rows * math.prod(table.vectors(lanes))
    site = table.kernel(name, threads)
    site.k.exit_unless(site.k.item < site.k.size(threads))
    return site, threads, site.take_columns(site.k.item, rows, lanes)


class BagRuns(Runs):
    piece, most_pieces = 256, 2048  # bags are seldom long: spare the launches
    loads_in_flight = LOADS_IN_FLIGHT

    def __init__(self, table: TableOperands) -> None:
        assert isinstance(table.index_map.target, Bags)
        self._table, self._has_offsets = table, table.index_map.target.dtype is not None
        self.longest = table.index_map.count if self._has_offsets else table.index_map.shape[-1]

    def link_at(self, site: Site, place: Value) -> Value:
        return place

    def row_of(self, site: Site, begin: Value, end: Value) -> tuple[Value, Value]:
        link = site.link(begin)
        bag, exists = site.row("target", link, True)
        stop = site.offset(link, bag + 1, exists) if self._has_offsets else (bag + 1) * site.bag_length()
        return bag, link.number + (end - begin) <= stop

    def claim(self, program: GpuProgram, problem: GatherScatter, lanes: int) -> Claim:
        site, threads, row = _row_threads(self._table, "fold_bags", self._table.rows("target"), lanes)
        return site, threads, row, *self.bounds(site, row)

    def bounds(self, site: Site, row: Value) -> tuple[Value, Value]:
        if not self._has_offsets:
            return row * site.bag_length(), (row + 1) * site.bag_length()
        batch, bag = site.unbatch(row, site.rows("target"))
        begin, end = (batch * site.count + site.offset(site.in_batch(batch), at) for at in (bag, bag + 1))
        return begin, end


class SortedRuns(Runs):
    piece, most_pieces, loads_in_flight = 32, 128, SHORT_RUN_LOADS

    def __init__(self, program: GpuProgram, table: TableOperands) -> None:
        self._table, self._rows, self.longest = table, table.rows("target"), table.index_map.count

        def key_of(k: Builder, flat: Value) -> Value:
            """Links that do not exist go last."""
            site = Site(k, table)
            link = site.link(flat)
            row, exists = site.row("target", link, True)
            return k.where(exists, link.batch_number * site.rows("target") + row, k.size(self._rows))

        self._first_launch = len(program.launches)
        self._sorted = Sort(program, table.setting, table.total, self._rows, key_of).add()
        self.most_levels = max(MOST_LAUNCHES - (len(program.launches) - self._first_launch) - 1, 2)

    def link_at(self, site: Site, place: Value) -> Value:
        return self._sorted.number(site.k, place)

    def row_of(self, site: Site, begin: Value, end: Value) -> tuple[Value, Value]:
        first, last = (self._sorted.key(site.k, place) for place in (begin, end - 1))
        return site.unbatch(first, site.rows("target"))[1], first.eq(last) & (first < site.k.size(self._rows))

    def claim(self, program: GpuProgram, problem: GatherScatter, lanes: int) -> Claim:
        if self._rows <= self._table.total:
            return self._claim_by_row(program, lanes)
        if not problem.accumulates or len(problem.outputs) > 1:
            add_clearing(program, self._table, problem, lanes)
        return self.claim_by_link(lanes)

    def _claim_by_row(self, program: GpuProgram, lanes: int) -> Claim:
        """Runs are long, so few links would have work. The two at a run's ends tell its row where it is."""
        ty, key = self._sorted.type, self._sorted.key
        bounds = program.temporary("bounds", 2 * ty.size * self._rows)
        k = self._table.kernel("clear_bounds").k
        own = k.buffer(bounds, writable=True).at(k.item, 2 * ty.size)
        own.store_run([k.constant(0, ty)] * 2, when=k.item < k.size(self._rows))
        program.launches.insert(self._first_launch, k.launch_items(self._rows))  # to go along with the sort

        k = self._table.kernel("mark_runs").k
        place, total = k.item, k.size(self._table.total)
        k.exit_unless(place < total)
        row = key(k, place)
        k.exit_unless(row < k.size(self._rows))
        own = k.buffer(bounds, writable=True).at(row, 2 * ty.size)
        own.store(place.to(ty), when=row.ne(key(k, place - 1, when=place > 0)))
        own.at(1, ty.size).store((place + 1).to(ty), when=row.ne(key(k, place + 1, when=place + 1 < total)))
        program.launches.append(k.launch_items(self._table.total))

        site, threads, row = _row_threads(self._table, "fold_rows", self._rows, lanes)
        begin, end = site.k.buffer(bounds).at(row, 2 * ty.size).load_run(ty, 2)
        return site, threads, row, site.k.as_index(begin), site.k.as_index(end)

    def bounds(self, site: Site, row: Value) -> tuple[Value, Value]:
        k, total = site.k, site.k.size(self._table.total)
        begin = k.search(k.fixed(0), total, lambda place: self._sorted.key(k, place) < row)
        return begin, k.search(begin, total, lambda place: self._sorted.key(k, place) <= row)

    def claim_by_link(self, lanes: int) -> Claim:
        """The first link of each run takes its row, so that the time follows the ids and not the table."""
        site, threads, begin = _row_threads(self._table, "fold_runs", self._table.total, lanes)
        k, key = site.k, self._sorted.key
        row, total = key(k, begin), k.size(self._table.total)
        k.exit_unless(row.ne(key(k, begin - 1, when=begin > 0)) & (row < k.size(self._rows)))
        stride = k.variable(k.fixed(1))
        with k.forever():  # doubling finds a short run's end at once
            probe = begin + stride.get()
            k.leave_unless(key(k, probe, when=probe < total).eq(row))
            stride.set(2 * stride.get())
        low, high = begin + (stride.get() >> 1) + 1, k.minimum(begin + stride.get(), total)
        return site, threads, row, begin, k.search(low, high, lambda place: key(k, place).eq(row))


def runs_of(program: GpuProgram, table: TableOperands) -> Runs | None:
    """None if there are no links."""
    if not table.total:
        return None
    return BagRuns(table) if isinstance(table.index_map.target, Bags) else SortedRuns(program, table)


def add_clearing(program: GpuProgram, table: TableOperands, problem: GatherScatter, lanes: int) -> None:
    """Write every row as one without links."""
    rows = table.rows("target")
    items = rows * math.prod(table.vectors(lanes))
    site = table.kernel("clear_rows", items)
    k, accumulator, total = site.k, RowAccumulator(site, problem), site.k.size(items)
    for turn in range(CLEARED_BY_A_THREAD):
        item = (k.block_number * CLEARED_BY_A_THREAD + turn) * k.threads + k.thread.to(k.index)
        k.exit_unless(item < total)
        batch, row = site.unbatch(site.take_columns(item, rows, lanes), site.rows("target"))
        place = site.in_batch(batch)
        accumulator.start()
        accumulator.finish(place, row, accumulator.read_old(place, row, False))
    program.launches.append(k.launch(ceil_div(items, k.threads * CLEARED_BY_A_THREAD)))


@dataclass(frozen=True)
class _Level:
    """The states of whole pieces, each part in a temporary of (piece, column). The last part counts links."""

    members: int  # links, or pieces of the level below
    links: int
    parts: list[tuple[str, ScalarType]]

    def pointers(
        self, site: Site, piece: Value, width: Value, *, writable: bool = False
    ) -> list[DevicePointer]:
        sizes = [ty.size * site.lanes for _, ty in self.parts[:-1]] + [self.parts[-1][1].size]
        return [
            site.k.buffer(name, writable=writable).at(piece * width + site.vector, size)
            for (name, _), size in zip(self.parts, sizes, strict=True)
        ]

    def load(self, site: Site, piece: Value, width: Value) -> tuple[list[State], Value]:
        """The state of each of a thread's columns, and the links that they stand for."""
        pointers, types = self.pointers(site, piece, width), [ty for _, ty in self.parts]
        loaded = [pointer.load_run(ty, site.lanes) for pointer, ty in zip(pointers, types[:-1], strict=False)]
        return list(zip(*loaded, strict=True)), site.k.as_index(pointers[-1].load(types[-1]))


class RunReduction:
    def __init__(
        self, program: GpuProgram, table: TableOperands, problem: GatherScatter, runs: Runs, lanes: int
    ) -> None:
        self._program, self._table, self._problem, self._runs = program, table, problem, runs
        self._lanes, self._width = lanes, math.prod(table.vectors(lanes))
        self._levels: list[_Level] = []

    def _add_levels(self) -> None:
        runs, links, pieces = self._runs, 1, PIECES_IN_A_PIECE
        while runs.longest > runs.piece * pieces ** (runs.most_levels - 1) * runs.most_pieces:
            pieces *= 2
        while runs.longest // links > (runs.most_pieces if self._levels else 2 * runs.piece):
            members = pieces if self._levels else runs.piece
            links *= members
            self._add_level(members, links)
        in_pieces = [level.links for level in self._levels]
        self._program.schedule = {"lanes": self._lanes, "links in pieces": in_pieces}

    def add(self) -> None:
        self._add_levels()
        site, threads, flat_row, begin, end = self._runs.claim(self._program, self._problem, self._lanes)
        batch, row = site.unbatch(flat_row, site.rows("target"))
        accumulator, place = RowAccumulator(site, self._problem), site.in_batch(batch)
        old = accumulator.read_old(place, row, begin < end)
        accumulator.start()
        self._fold_run(accumulator, row, 0, begin, end)
        accumulator.finish(place, row, old)
        self._program.launches.append(site.k.launch_items(threads))

    def _add_level(self, members: int, links: int) -> None:
        pieces, count_type = self._table.total // links, index_type(self._table.total)
        types = [(ty, self._lanes) for ty in state_types(self._problem)] + [(count_type, 1)]
        parts = [
            (self._program.temporary("pieces", pieces * self._width * n * ty.size), ty) for ty, n in types
        ]
        level = _Level(members, links, parts)

        site, threads, piece = _row_threads(self._table, "fold_pieces", pieces, self._lanes)
        k, accumulator = site.k, RowAccumulator(site, self._problem)
        length = k.size(links)
        row, is_whole = self._runs.row_of(site, piece * length, (piece + 1) * length)
        k.exit_unless(is_whole)
        accumulator.start()
        self._fold_members(
            accumulator, row, len(self._levels), piece * members, (piece + 1) * members, LOADS_IN_FLIGHT
        )
        *states, count = level.pointers(site, piece, k.size(self._width), writable=True)
        by_part = zip(*(total.get() for total in accumulator.totals), strict=True)
        for pointer, values in zip(states, by_part, strict=True):
            pointer.store_run(values)
        count.store(accumulator.links.get().to(count_type))
        self._program.launches.append(k.launch_items(threads))
        self._levels.append(level)

    def _fold_run(
        self, accumulator: RowAccumulator, row: Value, depth: int, begin: Value, end: Value
    ) -> None:
        """Fold the members at one depth before the first whole piece, then the pieces, then the rest."""
        k, in_flight = accumulator.k, self._runs.loads_in_flight
        if depth == len(self._levels):
            self._fold_members(accumulator, row, depth, begin, end, in_flight)
            return
        members = self._levels[depth].members
        first, last = (begin + (members - 1)) // members, end // members
        has_pieces = first < last
        with k.loop(0, k.select(has_pieces, k.fixed(2), 1)) as turn:  # a loop, to emit the members' code once
            is_rest = turn.eq(1)
            with k.when(is_rest):
                self._fold_run(accumulator, row, depth + 1, first, last)
            low = k.select(is_rest, last * members, begin)
            high = k.select(has_pieces & ~is_rest, first * members, end)
            self._fold_members(accumulator, row, depth, low, high, in_flight)

    def _fold_members(
        self, accumulator: RowAccumulator, row: Value, depth: int, begin: Value, end: Value, in_flight: int
    ) -> None:
        k, site = accumulator.k, accumulator.site
        if depth:
            in_flight = SHORT_RUN_LOADS
        with k.loop(begin, end, in_flight) as first:
            places: list[tuple[Value, Condition]] = [(first, True)]
            places += [(k.minimum(first + n, end - 1), first + n < end) for n in range(1, in_flight)]
            if depth == 0:
                links = [(site.link(self._runs.link_at(site, place)), when) for place, when in places]
                for link in accumulator.load(links, row):
                    accumulator.add_link(link)
                return
            level, width = self._levels[depth - 1], k.size(self._width)
            for (states, count), when in [(level.load(site, piece, width), when) for piece, when in places]:
                accumulator.add(states, count, both(when, count > 0))
