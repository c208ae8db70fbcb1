"""A scatter that folds each link straight into its row. Nothing is quicker for short calls and narrow rows.

A row then is its own running state, so its type must be that of the arithmetic. A task takes a plane, or a
fixed chunk of its links. Chunks fold into private copies of the plane, which are then merged in order.

Counting each row's links would double the work. So a float sum samples them, and a row that keeps turning
up has its sum set aside each time, in a small hash table, before the sum grows long enough to drift.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.grouping import IntegerArray, cell_of, sampled_link
from poolkit.backends.cpu.table.links import Cursor, cursor
from poolkit.backends.cpu.table.prefetch import if_uncached, prefetch_streams, upcoming
from poolkit.backends.cpu.table.rows import emit_check_ids
from poolkit.backends.cpu.table.running import Record, RowState, Running
from poolkit.backends.cpu.table.schedule import (
    ASIDE_HITS,
    ELEMENTS_TOGETHER,
    LINKS_TOGETHER,
    PIECE_LINKS,
    SAMPLED_STRETCH,
)
from poolkit.backends.cpu.table.stages import Stages
from poolkit.formulas.emitter import U8, Value, storage
from poolkit.formulas.table import TableSignature
from poolkit.formulas.windows import both
from poolkit.spec.index_map import Side
from poolkit.spec.sizes import CACHE_LINE, ceil_div, floor_log2, power_of_two_at_least, round_up
from poolkit.spec.table import GatherScatter
from poolkit.spec.update import Update

_CLEARED_LANES = 16
_SIDES: tuple[Side, ...] = ("source", "target")


def suits(problem: GatherScatter) -> bool:
    keeps_state = problem.selects or (problem.result.is_float and problem.result == problem.arithmetic)
    is_sum = not (problem.selects or problem.is_statistic or problem.reduction.divides)
    # A row of zeros must do both for an empty sum and for `fill`.
    starts_at_zero = is_sum and problem.fill == 0 and math.copysign(1, problem.fill) > 0
    return (
        (problem.accumulates or (starts_at_zero and problem.divisor == "count"))
        and keeps_state
        and len(problem.outputs) == 1
        and not (problem.index_map.batch or isinstance(problem, Update))
    )


def add_stages(stages: Stages, problem: GatherScatter) -> int:
    """Gives the number of chunks. With none, the stages are idle and another method must do the work."""
    layout, count, rows = stages.layout, problem.index_map.count, problem.index_map.rows("target")
    row_bytes = layout.widest_block * problem.result.size
    is_dense = layout.is_dense("out")
    chunks = schedule.in_place_chunks(count, rows, row_bytes, layout.planes, is_new=not problem.accumulates)
    if not (is_dense and not problem.reduction.overwrites and not problem.result.is_narrow_float):
        chunks = int(chunks == 1 and (is_dense or problem.accumulates))
    # Old contents stay as they are until every id has been checked. Otherwise the first chunk needs no copy.
    copies = chunks if problem.accumulates and chunks > 1 else max(chunks - 1, 0)
    if problem.checks_first:
        stages.check_links(emit_check_ids, count * (copies < chunks))

    samples = round_up(ceil_div(count, max(chunks, 1)), PIECE_LINKS) // SAMPLED_STRETCH
    cell_bits = floor_log2(max(4 * min(samples, rows), _CLEARED_LANES))
    slots = power_of_two_at_least(2 * min(2 * samples // ASIDE_HITS, rows))
    stages.arguments |= {"cell_bits": cell_bits, "slots": slots, "copies": copies, "row_bytes": row_bytes}
    stages.arguments["target.footprint"] = rows * abs(layout.arguments["out.stride0"])
    stages.arguments["copy_bytes"] = copy_bytes = round_up(rows * row_bytes, CACHE_LINE)
    stages.reserve("copies", copies * layout.planes * copy_bytes)
    scratch = (2 + slots) * stages.arguments["record_bytes"] + 8 * slots + (1 << cell_bits)
    # A link costs half of what it does elsewhere. So Ctrl-C never cuts a task short with old rows set aside.
    stages.over_rows(emit_in_place, chunks, 1, links=count // 2, scratch=scratch)
    merged = rows * bool(copies)
    unit_size = max(1, schedule.TASK_BYTES[0] // max(row_bytes * copies, 1))
    stages.over_rows(emit_merge_copies, merged, unit_size, links=merged * copies // 4)
    return chunks


def emit_in_place(frame: Frame, formula: TableSignature) -> None:
    k, chunks = frame.k, frame.k.parameter("units")
    folding = replace(formula, accumulates=True)
    row = Running.of(frame, folding).recent
    size = (frame.links + chunks - 1) // chunks + (PIECE_LINKS - 1) & -PIECE_LINKS
    with frame.tasks() as chunk:
        copy = chunk - (chunks - k.parameter("copies"))
        frame.move_to("out", k.choose(copy < 0, frame.row("out", k.index(0)), _copy(frame, copy)))
        with k.when(copy >= 0 if formula.accumulates else None):
            for offset, lanes in _vectors(frame, k.index(0), frame.rows("target")):
                k.store(frame.row("out", k.index(0)) + offset, k.splat(_empty(frame, formula), lanes))

        aside = _Aside(frame, row) if formula.rounds else None
        begin, end = chunk * size, k.minimum(chunk * size + size, frame.links)
        finders = [cursor(frame, side, begin) for side in _SIDES]
        with k.loop(begin, end, PIECE_LINKS) as first:
            last = k.minimum(first + PIECE_LINKS, end)
            _fold(frame, row, first, last, *finders)
            if aside:
                with k.loop(first // SAMPLED_STRETCH, last // SAMPLED_STRETCH) as number:
                    target, exists = finders[1](sampled_link(number, k.index(SAMPLED_STRETCH)))
                    with k.when(exists):
                        aside.count(target)
        if aside:
            aside.put_back()


def _fold(
    frame: Frame, row: RowState, begin: Value, end: Value, find_source: Cursor, find_target: Cursor
) -> None:
    k, width = frame.k, frame.signature.width
    is_narrow = width is not None and width <= 2 * frame.signature.lanes
    for links in groups(
        k, begin, end, ELEMENTS_TOGETHER if width == 1 else LINKS_TOGETHER if is_narrow else 1
    ):
        prefetch_streams(frame, links[0])
        for side in _SIDES:
            with if_uncached(frame, side):
                frame.prefetch(upcoming(frame, links, side))
        ends = [(link, *find_source(link), *find_target(link)) for link in links]
        for link, source, has_source, target, has_target in ends:
            with k.when(both(has_source, has_target)):
                row.begin(target)
                row.add_links([(link, source)], target)
                row.finish(target)


class _Aside:
    """Sums that were set aside. Scratch has two records, one for each slot, the slots' rows, and counters."""

    def __init__(self, frame: Frame, row: RowState) -> None:
        k = self.k = frame.k
        self._row, self._slots = row, k.parameter("slots")
        records = k.scratch + 2 * k.parameter("record_bytes")
        self._record = functools.partial(Record, frame, row.formula, records)
        self._owners = IntegerArray(k, records + self._slots * k.parameter("record_bytes"))
        self._hits = IntegerArray(k, self._owners.after(self._slots), U8)
        self._owners.fill(self._slots, -1)
        # Counters start half way, since a row's old contents may already dwarf its terms.
        with k.loop(0, k.index(1) << k.parameter("cell_bits"), _CLEARED_LANES) as cell:
            k.store(self._hits.after(cell), k.splat(k.constant(ASIDE_HITS // 2, U8), _CLEARED_LANES))

    def count(self, target: Value) -> None:
        """Rows that share a counter are only set aside more often. At most half of the slots get an owner."""
        k, cell = self.k, cell_of(self.k, target)
        (hits,) = self._hits.take([cell])
        with k.when(((hits + 1) & (ASIDE_HITS - 1)).eq(0), rarely=True):
            slot = k.variable(cell * self._slots >> k.parameter("cell_bits"))
            with k.forever():
                owner = self._owners.get(slot.get())
                k.break_if(owner.eq(target) | (owner < 0))
                slot.set((slot.get() + 1) & (self._slots - 1))
            self._row.begin(target)
            self._row.move_onto(self._record(slot.get()), is_first=self._owners.get(slot.get()) < 0)
            self._row.finish(target)
            self._owners.set(slot.get(), target)

    def put_back(self) -> None:
        with self.k.loop(0, self._slots) as slot, self.k.when((target := self._owners.get(slot)) >= 0):
            self._row.begin(target)
            self._row.join(self._record(slot), self._row)
            self._row.finish(target)


def emit_merge_copies(frame: Frame, formula: TableSignature) -> None:
    k, ty = frame.k, storage(formula.result)
    folding = replace(formula, accumulates=True)
    with frame.tasks() as unit:
        out = frame.row("out", k.index(0))
        for offset, lanes in _vectors(frame, *frame.span(unit, frame.rows("target"))):
            total = k.variable(folding.start(k), lanes)
            with k.loop(0, k.parameter("copies"), entered=True) as copy:
                part = folding.resume(k, k.load(_copy(frame, copy) + offset, ty, lanes))
                total.set(folding.merge(k, total.get(), part))
            old = k.load(out + offset, ty, lanes)
            merged = folding.merge(k, folding.resume(k, old), total.get())
            new = folding.finish(k, {}, merged, k.index(1))["out"]
            if formula.rounds:  # even a signalling NaN keeps its bits if no id names it
                new = k.select(total.get()[0].view(ty.unsigned).eq(1 << (ty.bits - 1)), old, new)
            k.store(out + offset, new)


def _copy(frame: Frame, number: Value) -> Pointer:
    k = frame.k
    return frame.temporary("copies") + (frame.plane * k.parameter("copies") + number) * k.parameter(
        "copy_bytes"
    )


def _empty(frame: Frame, formula: TableSignature) -> Value:
    """What a row holds before its first link."""
    k = frame.k
    return replace(formula, accumulates=True).finish(k, {}, formula.start(k), k.index(0))["out"]


def _vectors(frame: Frame, begin: Value, end: Value) -> Iterator[tuple[Value, int]]:
    """Loop over a range of dense rows as one run, and yield each vector's offset and lanes."""
    k, size = frame.k, frame.operands["out"].dtype.size
    width = k.parameter("row_bytes") // size
    for group in groups(k, begin * width, end * width, 2 * k.target.vector_bytes // size):
        yield group[0] * size, len(group)
