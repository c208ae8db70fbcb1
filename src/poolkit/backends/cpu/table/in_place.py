"""A scatter that folds each link straight into its row. Nothing is quicker for short calls and narrow rows.

A row then is its own running state, so its type must be that of the arithmetic. A task takes a plane, or a
fixed chunk of its links. Chunks fold into private copies of the plane, which are then merged in order.

Counting each row's links would cost half as much again. So a float sum samples them, and a row that keeps
turning up has its sum set aside each time, in a small hash table, before it grows long enough to drift.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.grouping import IntegerArray, cell_of, sampled_link
from poolkit.backends.cpu.table.links import cursor, existing_links
from poolkit.backends.cpu.table.running import Record, RowState, Running
from poolkit.backends.cpu.table.schedule import ASIDE_HITS, PIECE_LINKS, SAMPLED_STRETCH
from poolkit.formulas.emitter import U8, Value, storage
from poolkit.formulas.table import TableSignature


def emit_in_place(frame: Frame, formula: TableSignature) -> None:
    k, folding = frame.k, replace(formula, accumulates=True)
    row, together = Running.of(frame, folding).recent, frame.links_together(vectors=2)
    size = frame.chunk_links(PIECE_LINKS)
    with frame.tasks() as chunk:
        copy = chunk - (k.parameter("units") - k.parameter("copies"))
        frame.move_to("out", k.choose(copy < 0, frame.row("out", 0), _copy(frame, copy)))
        with k.when(copy >= 0 if formula.accumulates else None):
            empty = folding.finish(k, {}, formula.start(k), k.index(0))["out"]
            k.fill(frame.row("out", 0), frame.rows("target") * frame.width, empty)
        aside = _Aside(frame, row) if formula.rounds else None
        begin, end = frame.span(chunk, frame.links, size)
        with k.loop(begin, end, PIECE_LINKS) as first:
            last = k.minimum(first + PIECE_LINKS, end)
            for link, source, target in existing_links(frame, first, last, together):
                row.begin(target)
                row.add_links([(link, source)], target)
                row.finish(target)
            if aside:
                aside.sample(first, last)
        if aside:
            aside.put_back()


class _Aside:
    """Sums that were set aside. Scratch has two records, one for each slot, the slots' rows, and counters."""

    def __init__(self, frame: Frame, row: RowState) -> None:
        k = self.k = frame.k
        self._row, self._slots, self._find = row, k.parameter("slots"), cursor(frame, "target", k.index(0))
        records = k.scratch + 2 * k.parameter("record_bytes")
        self._record = functools.partial(Record, frame, row.formula, records)
        self._owners = IntegerArray(k, records + self._slots * k.parameter("record_bytes"))
        self._hits = IntegerArray(k, self._owners.after(self._slots), U8)
        with k.when(self._slots > 0):
            self._owners.fill(self._slots, -1)
            # Counters start half way, since a row's old contents may already dwarf its terms.
            self._hits.fill(k.index(1) << k.parameter("cell_bits"), ASIDE_HITS // 2)

    def sample(self, begin: Value, end: Value) -> None:
        """Rows that share a counter are only set aside more often."""
        k = self.k
        with k.when(self._slots > 0), k.loop(begin // SAMPLED_STRETCH, end // SAMPLED_STRETCH) as number:
            target, exists = self._find(sampled_link(number, k.index(SAMPLED_STRETCH)))
            with k.when(exists):
                (hits,) = self._hits.take([cell := cell_of(k, target)])
                with k.when(((hits + 1) & (ASIDE_HITS - 1)).eq(0), rarely=True):
                    self._set_aside(target, cell * self._slots >> k.parameter("cell_bits"))

    def _set_aside(self, target: Value, first_slot: Value) -> None:
        slot = self.k.variable(first_slot)
        with self.k.forever():  # there are twice as many slots as can get an owner
            owner = self._owners.get(slot.get())
            self.k.break_if(owner.eq(target) | (owner < 0))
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
    """Rows with copies are dense, so a vector may span several."""
    k, ty, folding = frame.k, storage(formula.result), replace(formula, accumulates=True)
    with frame.tasks() as unit:
        begin, end = frame.span(unit, frame.rows("target") * frame.width)
        for group in groups(k, begin, end, 2 * k.target.vector_bytes // ty.size):
            offset, total = group[0] * ty.size, k.variable(folding.start(k), len(group))
            with k.loop(0, k.parameter("copies"), entered=True) as copy:
                part = folding.resume(k, k.load(_copy(frame, copy) + offset, ty, len(group)))
                total.set(folding.merge(k, total.get(), part))
            old = k.load(frame.row("out", 0) + offset, ty, len(group))
            merged = folding.merge(k, folding.resume(k, old), total.get())
            new = folding.finish(k, {}, merged, k.index(1))["out"]
            if formula.rounds:  # adding -0.0 changes only a signalling NaN, whose row may have no link
                new = k.select(total.get()[0].view(ty.unsigned).eq(1 << (ty.bits - 1)), old, new)
            k.store(frame.row("out", 0) + offset, new)


def _copy(frame: Frame, number: Value) -> Pointer:
    position = frame.plane * frame.k.parameter("copies") + number
    return frame.temporary("copies") + position * frame.k.parameter("copy_bytes")
