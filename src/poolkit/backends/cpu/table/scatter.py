"""Gather-scatters whose target rows are named by ids, once `grouping` has run. Each row has one writer.

Rare rows are folded from the sorted list, which threads share evenly. Frequent rows would upset that balance,
and reading their links in sorted order takes twice as long as streaming them. So each chunk folds its own
links to them, as they lie in memory, and the chunks' records are merged in order.

In a table that is small beside its links every row counts as frequent, and nothing is grouped: the scatter
is *direct*. If one chunk is enough, its task is *alone* with its plane and writes the rows itself.
"""

from __future__ import annotations

import functools
from typing import cast

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, Variable, VectorEmitter
from poolkit.backends.cpu.table.frame import Frame, Rows, groups
from poolkit.backends.cpu.table.grouping import Entries, IntegerArray, frequent_part, sorted_entries
from poolkit.backends.cpu.table.links import existing_links
from poolkit.backends.cpu.table.running import Record, RowState, Running
from poolkit.backends.cpu.table.schedule import LINKS_TOGETHER, PIECE_LINKS, STREAMS
from poolkit.formulas.emitter import I64, U32, Value
from poolkit.formulas.table import TableSignature


def _upcoming(frame: Frame, entries: Entries, position: Value, end: Value, streams: int = 1) -> Value:
    """The position of an entry that is needed soon. Its weight is asked for here."""
    ahead = frame.k.minimum(position + frame.k.parameter("prefetch_links") // streams, end - 1)
    if "weights" in frame.operands:
        frame.k.prefetch(frame.row("weights", entries.link(ahead)))
    return ahead


def emit_rare_rows(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    running = Running.of(frame, formula)
    with frame.tasks() as unit:
        entries, total = sorted_entries(frame)
        begin, end = frame.span(unit, total)
        # A row belongs to the unit that has its first entry.
        position = k.variable(begin)
        with k.when(begin > 0), k.forever():
            k.break_if(position.get() >= end)
            k.break_if(entries.key(position.get()).ne(entries.key(begin - 1)))
            position.set(position.get() + 1)

        with k.forever():
            first = position.get()
            k.break_if(first >= end)
            target = entries.key(first)
            running.recent.begin(target)
            with k.forever():
                _add_next_entries(frame, running.recent, entries, position, total, target)
                k.break_if(position.get() >= total)
                k.break_if(entries.key(position.get()).ne(target))
                running.set_aside_if(running.recent.count() >= PIECE_LINKS)
            running.finalize().finish(target)


def _add_next_entries(
    frame: Frame, row: RowState, entries: Entries, position: Variable[Value], total: Value, target: Value
) -> None:
    """Fold in the next entry, or several if rows are wide and they all have this target."""
    k, first = frame.k, position.get()

    def add(count: int) -> None:
        places = [first + number for number in range(count)]
        ahead = [_upcoming(frame, entries, place, total) for place in places]
        rows: list[Rows] = [{"source": entries.source(at), "target": entries.key(at)} for at in ahead]
        frame.prefetch(*rows)
        row.add_links([(entries.link(place), entries.source(place)) for place in places], target)
        position.set(first + count)

    if frame.signature.width is not None:
        add(1)
        return
    last = first + (LINKS_TOGETHER - 1)
    for are_together in k.branches((last < total) & entries.key(k.minimum(last, total - 1)).eq(target)):
        add(LINKS_TOGETHER if are_together else 1)


def _partials(frame: Frame, chunk: Value) -> Pointer:
    """A chunk's records lie together, so that threads share no cache line."""
    k = frame.k
    return _after_slots(k, frame.temporary("partials"), frame.plane * k.parameter("chunks") + chunk)


def _after_slots(k: VectorEmitter, records: Pointer, times: Index = 1) -> Pointer:
    return records + k.parameter("slots") * k.parameter("record_bytes") * times


def _slot_row(frame: Frame, slot: Value) -> Value:
    """-1 for a slot that is not in use."""
    return IntegerArray(frame.k, frame.temporary("frequent")).get(slot)


class _Slots:
    """One chunk's partial results. A float sum moves to `aside` at every multiple of PIECE_LINKS links."""

    def __init__(
        self, frame: Frame, formula: TableSignature, count: Value, records: Pointer, aside: Pointer
    ) -> None:
        self.frame, self.formula, self._count = frame, formula, count
        self.record = functools.partial(Record, frame, formula, records)
        self._earlier = functools.partial(Record, frame, formula, aside)
        self._has_set_aside = frame.k.variable(frame.k.index(0))
        with frame.k.loop(0, count) as slot:
            self.record(slot).clear()

    def add_link(self, slot: Value, link: Value, source: Value, target: Value) -> None:
        k, recent = self.frame.k, self.record(slot)
        count = recent.count() + 1
        recent.add_links([(link, source)], target)
        if self.formula.rounds:
            with k.when((count & (PIECE_LINKS - 1)).eq(0), rarely=True):
                recent.move_onto(self._earlier(slot), is_first=count.eq(PIECE_LINKS))
                recent.set_count(count)
                self._has_set_aside.set(k.index(1))

    def close(self) -> None:
        k = self.frame.k
        if self.formula.rounds:
            with k.loop(0, self._count * self._has_set_aside.get()) as slot:
                recent = self.record(slot)
                with k.when((count := recent.count()) >= PIECE_LINKS, rarely=True):
                    recent.join(self._earlier(slot), recent)
                    recent.set_count(count)


def emit_frequent_links(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    with frame.tasks() as chunk:
        slots = _Slots(frame, formula, _slots_in_use(frame), _partials(frame, chunk), k.scratch)
        _add_listed_links(frame, slots, chunk)
        slots.close()


def _slots_in_use(frame: Frame) -> Value:
    """They come first."""
    k = frame.k
    used = k.variable(k.index(0))
    with k.loop(0, k.parameter("slots")) as slot:
        used.set(used.get() + (_slot_row(frame, slot) >= 0).to(I64))
    return used.get()


def _add_listed_links(frame: Frame, slots: _Slots, chunk: Value) -> None:
    k, entries = frame.k, Entries(frame, frame.temporary("split"))
    begin, end = frequent_part(frame, chunk)
    streams = 1 if slots.formula.selects else STREAMS  # only a sum is free to choose its order
    length = (end - begin + (streams - 1)) // streams
    with k.loop(0, length * streams) as turn:
        position = begin + (turn & (streams - 1)) * length + turn // streams
        with k.when(position < end):
            slot, ahead = entries.key(position), _upcoming(frame, entries, position, end, streams)
            frame.prefetch({"source": entries.source(ahead)})
            slots.add_link(slot, entries.link(position), entries.source(position), _slot_row(frame, slot))


def emit_direct_links(frame: Frame, formula: TableSignature) -> None:
    """Scratch has two records and then a record for each slot; and as many again for a task that is alone."""
    k = frame.k
    running, is_alone = Running.of(frame, formula), k.parameter("is_alone").ne(0)
    aside = k.scratch + 2 * k.parameter("record_bytes")
    size, together = frame.chunk_links(), min(frame.links_together(vectors=1), LINKS_TOGETHER)
    with frame.tasks() as chunk:
        records = cast(Pointer, k.choose(is_alone, _after_slots(k, aside), _partials(frame, chunk)))
        slots = _Slots(frame, formula, frame.rows("target"), records, aside)
        span = frame.span(chunk, frame.links, size)
        links = existing_links(frame, *span, together, lambda row: slots.record(row).address)
        for link, source, target in links:
            slots.add_link(target, link, source, target)
        slots.close()
        with k.when(is_alone):  # then this task has checked every id
            _write_slots(frame, running, slots, IntegerArray(k, aside, U32))


def _writes_every_row(formula: TableSignature) -> bool:
    return not formula.accumulates or formula.winners is not None


def _write_slots(frame: Frame, running: Running, slots: _Slots, listed: IntegerArray) -> None:
    k, formula, count = frame.k, slots.formula, frame.rows("target")
    if not _writes_every_row(formula):
        # Listed first, since no branch could predict which rows have links.
        length = k.variable(k.index(0))
        for group in groups(k, 0, count, LINKS_TOGETHER):
            for row, links in [(row, slots.record(row).count()) for row in group]:
                listed.set(length.get(), row)
                length.set(length.get() + (links > 0).to(I64))
        count = length.get()
    with k.loop(0, count) as position:
        target = position if _writes_every_row(formula) else listed.get(position)
        running.recent.begin(target)
        running.add_records(k.index(1), lambda _: slots.record(target))
        running.recent.finish(target)


def emit_frequent_rows(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    running, is_direct = Running.of(frame, formula), k.parameter("is_direct").ne(0)
    slots = k.select(is_direct, frame.rows("target"), k.parameter("slots"))
    with frame.tasks() as unit, k.loop(*frame.span(unit, slots)) as slot:
        named = k.variable(slot)
        with k.when(~is_direct):
            named.set(_slot_row(frame, slot))
        with k.when((target := named.get()) >= 0):
            running.recent.begin(target)
            running.add_records(
                k.parameter("chunks"), lambda chunk: Record(frame, formula, _partials(frame, chunk), slot)
            )
            row = running.finalize()
            with k.when(None if _writes_every_row(formula) else row.count() > 0):
                row.finish(target)
