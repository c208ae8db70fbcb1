"""The medians of bags, and of segments once their links are sorted.

A run of links is read a vector of columns at a time, as keys. A short run is ranked with a column in each
lane; a longer one is dealt into a list for each column.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from poolkit.backends.base import Declined, Kernel
from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.table import add_grouping, checked, schedule
from poolkit.backends.cpu.table.frame import Columns, Frame
from poolkit.backends.cpu.table.grouping import IntegerArray, sorted_entries
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.table.links import bag_start, bags_of_unit, cursor
from poolkit.backends.cpu.table.selecting import HISTOGRAM_BYTES, select_in_lanes, select_in_list
from poolkit.backends.cpu.table.stages import Stages
from poolkit.backends.cpu.target import Target
from poolkit.formulas.emitter import TRUTH, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.table import TableSignature
from poolkit.formulas.table_statistics import Keyed, MedianSignature
from poolkit.spec.index_map import Ids
from poolkit.spec.problem import Strides
from poolkit.spec.table import GatherScatter

LANE_LINKS = 128  # up to here, comparing every pair in all lanes at once beats a list for each
SCRATCH_KEYS = 64 << 10  # a longer run has its own place in a temporary, which is otherwise never touched
PREFETCH_LINKS = 16


def prepare(problem: GatherScatter, strides: Mapping[str, Strides], target: Target) -> Kernel:
    if problem.reduction.is_monoid:
        raise Declined("the reduction merges partial results")
    formula, index_map = cast(MedianSignature, TableSignature.of(problem)), problem.index_map
    size, count, rows = formula.key_type.size, index_map.count, index_map.rows("target")
    layout = TableLayout.of(problem, strides, target.vector_bytes // size, 1)
    stages, lanes = checked(Stages(problem, strides, target, layout, formula)), layout.signature.lanes
    if is_sorted := isinstance(index_map.target, Ids):
        add_grouping(stages, schedule.LinkGrouping.sorting(count, rows, schedule.CHUNK_LINKS[1]))
        stages.over_rows(emit_empty_medians, rows)
    stages.reserve("keys", count * lanes * size if count * lanes > SCRATCH_KEYS else 0)
    scratch = HISTOGRAM_BYTES + min(count * lanes, SCRATCH_KEYS) * size
    emit, total = (emit_segment_medians, count) if is_sorted else (emit_bag_medians, count + rows)
    stages.over_rows(emit, total, links=4 * total, scratch=scratch)
    return stages.kernel("medians", "a median needs all of a row's links at once")


def emit_empty_medians(frame: Frame, formula: MedianSignature) -> None:
    k, zero = frame.k, frame.k.constant(0, formula.key_type)
    outputs = formula.conclude(k, frame.arguments(formula.argument_types), (zero, zero), zero, zero)
    outputs |= dict.fromkeys(("lower", "upper"), k.constant(-1, formula.number))
    with (
        frame.tasks(planes=False) as unit,
        frame.each_plane(),
        k.loop(*frame.span(unit, frame.rows("target"))) as row,
    ):
        for columns in frame.columns():
            frame.store_outputs(outputs, row, columns)


def emit_bag_medians(frame: Frame, formula: MedianSignature) -> None:
    k = frame.k
    with frame.tasks(planes=False) as unit:
        find, source = cursor(frame, "source", k.index(0)), frame.signature.source

        def ahead(link: Value) -> Value:
            if not isinstance(source, Ids):
                return link
            return k.index(frame.scalar(source.name, k.minimum(link, frame.links - 1)))

        with k.loop(*bags_of_unit(frame, unit)) as bag:
            begin, end = bag_start(frame, "target", bag), bag_start(frame, "target", bag + 1)
            run = _Run(frame, formula, begin, k.maximum(end, begin), lambda link: (link, *find(link)), ahead)
            run.reduce(bag)


def emit_segment_medians(frame: Frame, formula: MedianSignature) -> None:
    k = frame.k
    with frame.tasks(planes=False) as unit:
        entries, total = sorted_entries(frame)
        begin, end = frame.span(unit, total)

        def end_of_run(first: Value, limit: Value) -> Value:
            """By strides that double and then halve."""
            row, search = entries.key(first), k.variable((first, k.index(1), k.constant(True, TRUTH)))
            with k.forever():
                last, stride, grows = search.get()
                k.break_if(stride.eq(0))
                is_same = (last + stride < limit) & entries.key(k.minimum(last + stride, limit - 1)).eq(row)
                following = k.select(grows & is_same, stride * 2, stride >> 1)
                search.set((k.select(is_same, last + stride, last), following, grows & is_same))
            return search.get()[0] + 1

        def link_at(place: Value) -> tuple[Value, Value, None]:
            return entries.link(place), entries.source(place), None

        position = k.variable(begin)
        with k.when(begin > 0):  # a row belongs to the unit that has its first entry
            position.set(end_of_run(begin - 1, end))
        with k.forever():
            first = position.get()
            k.break_if(first >= end)
            position.set(last := end_of_run(first, total))
            run = _Run(
                frame, formula, first, last, link_at, lambda at: entries.source(k.minimum(at, total - 1))
            )
            run.reduce(entries.key(first))


@dataclass(frozen=True)
class _Run:
    """The links of one target row, at consecutive places."""

    frame: Frame
    formula: MedianSignature
    begin: Value
    end: Value
    link_at: Callable[[Value], tuple[Value, Value, Value | None]]  # its number, its source, whether it exists
    source_near: Callable[[Value], Value]  # for any place, and fit only for a prefetch

    def reduce(self, target: Value) -> None:
        frame, formula, k = self.frame, self.formula, self.frame.k
        with frame.each_plane():
            for columns in frame.columns():
                *middles, count, has_nan = self._middles(columns)
                outputs = formula.conclude(
                    k, frame.arguments(formula.argument_types), middles, count, has_nan
                )
                if "lower" in frame.operands:
                    outputs["lower"], outputs["upper"] = self._links_of(columns, middles, count, has_nan)
                frame.store_outputs(outputs, target, columns)

    @contextlib.contextmanager
    def _elements(self, columns: Columns) -> Iterator[tuple[Value, Value, Keyed]]:
        """Loop over the links, and yield each one's position in the run, its number and its elements."""
        frame, k, lanes = self.frame, self.frame.k, self.frame.signature.lanes
        zero = k.constant(0, self.formula.key_type)
        with k.loop(self.begin, self.end) as place:
            upcoming = frame.row("x", self.source_near(place + PREFETCH_LINKS))
            k.prefetch(upcoming + k.parameter("x.run") * columns.first)
            number, source, exists = self.link_at(place)
            keyed = k.variable((zero + self.formula.highest_key, zero, zero), lanes)
            with k.when(exists):
                keyed.set(self.formula.keyed(k, frame.reader({"source": source}, columns)))
            yield place - self.begin, number, Keyed(*keyed.get())

    def _collect(self, columns: Columns, keep: Callable[[Value, Value], None]) -> tuple[Value, ...]:
        """Pass each position and its keys to `keep`. Gives the counts, and whether there was a NaN."""
        k = self.frame.k
        tally = k.variable((k.constant(0, self.formula.key_type),) * 2, self.frame.signature.lanes)
        with self._elements(columns) as (position, _, keyed):
            keep(position, keyed.key)
            count, has_nan = tally.get()
            tally.set((count + keyed.is_present, has_nan | keyed.is_nan))
        return tally.get()

    def _middles(self, columns: Columns) -> tuple[Value, ...]:
        """The two middle keys, the count, and whether there was a NaN."""
        k, ty, lanes = self.frame.k, self.formula.key_type, self.frame.signature.lanes
        if lanes == 1:
            return self._from_lists(columns)
        length, keys = self.end - self.begin, k.scratch + HISTOGRAM_BYTES
        found = k.variable(tuple([k.constant(0, ty)] * 4), lanes)
        for is_short in k.branches(length <= LANE_LINKS * lanes * ty.size // k.target.vector_bytes):
            if is_short:
                count, has_nan = self._collect(
                    columns, lambda at, key: k.store(keys + at * (lanes * ty.size), key)
                )
                middles = select_in_lanes(k, keys, length, self.formula.middle_ranks(k, count), lanes)
            found.set((*middles, count, has_nan) if is_short else self._from_lists(columns))
        return found.get()

    def _from_lists(self, columns: Columns) -> tuple[Value, ...]:
        k, ty, lanes = self.frame.k, self.formula.key_type, self.frame.signature.lanes
        length, own = self.end - self.begin, self.frame.temporary("keys") + self.begin * (lanes * ty.size)
        lists = cast(Pointer, k.choose(length * lanes > SCRATCH_KEYS, own, k.scratch + HISTOGRAM_BYTES))

        def deal(position: Value, key: Value) -> None:
            for lane in range(lanes):
                k.store(lists + (length * lane + position) * ty.size, k.lane(key, lane))

        count, has_nan = self._collect(columns, deal)
        slots = [k.stack(lanes * ty.size) for _ in range(2)]  # each holds ranks, and then their keys
        for slot, rank in zip(slots, self.formula.middle_ranks(k, count), strict=True):
            k.store(slot, rank)
        with k.loop(0, lanes, entered=True) if lanes > 1 else contextlib.nullcontext(k.index(0)) as lane:
            cells = [slot + lane * ty.size for slot in slots]
            keys = IntegerArray(k, lists + length * lane * ty.size, ty)
            ranks = [k.load(at, ty) for at in cells]
            for cell, key in zip(cells, select_in_list(k, keys, length, ranks, k.scratch), strict=True):
                k.store(cell, key)
        return *(k.load(slot, ty, lanes) for slot in slots), count, has_nan

    def _links_of(
        self, columns: Columns, middles: Sequence[Value], count: Value, has_nan: Value
    ) -> list[Value]:
        """The numbers of the middle elements' links; or twice that of the last NaN."""
        k, formula, ty, lanes = self.frame.k, self.formula, self.formula.key_type, self.frame.signature.lanes
        middles = [formula.tied(k, key) for key in middles]
        ties = k.variable(cast(State, formula.middle_ranks(k, count)))  # that come before the one sought
        with self._elements(columns) as (_, _, keyed):
            key = formula.tied(k, keyed.key)
            ties.set(tuple(n - (key < each).to(ty) for n, each in zip(ties.get(), middles, strict=True)))
        found = k.variable(tuple(k.constant(-1, ty) for _ in middles), lanes)
        with self._elements(columns) as (_, number, keyed):
            hits = [formula.tied(k, keyed.key).eq(each) & keyed.is_present.ne(0) for each in middles]
            wins = [
                (hit & n.eq(0) & has_nan.eq(0)) | keyed.is_nan.ne(0)
                for hit, n in zip(hits, ties.get(), strict=True)
            ]
            found.set(
                tuple(k.select(win, number.to(ty), old) for win, old in zip(wins, found.get(), strict=True))
            )
            ties.set(tuple(n - hit.to(ty) for n, hit in zip(ties.get(), hits, strict=True)))
        return [each.to(formula.number) for each in found.get()]
