"""Segmented reductions, whose links are in the order of their targets: bags, and gathers with arithmetic.

A long bag is cut at the multiples of PIECE_LINKS. A first launch folds every piece that lies inside such a
bag, on any thread; the second folds each bag's head, then its pieces, then its tail.
"""

from __future__ import annotations

from collections.abc import Sequence

from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.links import (
    Cursor,
    bag_of,
    bag_start,
    bags_of_unit,
    cursor,
    offset,
    prefetch_ends,
)
from poolkit.backends.cpu.table.running import Record, RowState, Running
from poolkit.backends.cpu.table.schedule import LINKS_TOGETHER, LONG_BAG_LINKS, PIECE_LINKS
from poolkit.formulas.emitter import Value
from poolkit.formulas.table import TableSignature
from poolkit.spec.index_map import Ids


def _add_links(frame: Frame, row: RowState, span: tuple[Value, Value], target: Value) -> None:
    source, find = frame.signature.source, cursor(frame, "source", span[0])
    may_skip = isinstance(source, Ids) and source.may_skip
    for links in groups(frame.k, *span, 1 if may_skip or frame.signature.is_bulky else LINKS_TOGETHER):
        _add_group(frame, row, find, links, target)


def _add_group(frame: Frame, row: RowState, find: Cursor, links: Sequence[Value], target: Value) -> None:
    """A link that may be skipped must come alone."""
    prefetch_ends(frame, links, "source")
    sources, exist = zip(*map(find, links), strict=True)
    with frame.k.when(exist[0]):
        row.add_links(list(zip(links, sources, strict=True)), target)


def emit_single_links(frame: Frame, formula: TableSignature) -> None:
    """Each target row has one link."""
    k = frame.k
    row = Running.of(frame, formula).recent
    with frame.tasks() as unit:
        begin, end = frame.span(unit, frame.links)
        find = cursor(frame, "source", begin)
        with k.loop(begin, end) as link:
            row.begin(link)
            _add_group(frame, row, find, [link], link)
            with k.when(row.count() > 0 if formula.accumulates else None):
                row.finish(link)


def emit_pieces(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    row = Running.of(frame, formula).recent
    with frame.tasks() as unit:
        first_piece, last_piece = frame.span(unit, k.parameter("pieces"))
        lowest = bag_of(frame, "target", first_piece * PIECE_LINKS)
        highest = bag_of(frame, "target", last_piece * PIECE_LINKS - 1)
        with k.loop(lowest, highest + 1) as bag, k.when(_is_long(frame, bag), rarely=True):
            begin = k.maximum((bag_start(frame, "target", bag) + PIECE_LINKS - 1) // PIECE_LINKS, first_piece)
            end = k.minimum(bag_start(frame, "target", bag + 1) // PIECE_LINKS, last_piece)
            with k.loop(begin, end) as piece:
                row.clear()
                _add_links(frame, row, (piece * PIECE_LINKS, (piece + 1) * PIECE_LINKS), bag)
                _piece(frame, formula, piece).copy(row)


def _piece(frame: Frame, formula: TableSignature, number: Value) -> Record:
    position = frame.plane * frame.k.parameter("pieces") + number
    return Record(frame, formula, frame.temporary("pieces"), position)


def _is_long(frame: Frame, bag: Value) -> Value:
    """Without the clamps of `bag_start`, since this is asked of every bag and chooses no address."""
    if "offsets" not in frame.operands:
        return frame.k.parameter("bag_links") >= LONG_BAG_LINKS
    return offset(frame, "target", bag + 1) - offset(frame, "target", bag) >= LONG_BAG_LINKS


def emit_bags(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    running = Running.of(frame, formula)
    with frame.tasks() as unit, k.loop(*bags_of_unit(frame, unit)) as bag:
        begin, end = bag_start(frame, "target", bag), bag_start(frame, "target", bag + 1)
        for streams in frame.streaming():
            frame.prefetch({"target": bag} if frame.fills_lines and not streams else {})
            running.recent.begin(bag)
        # Looping over the head and the tail, rather than emitting both, halves the code.
        is_long = end - begin >= LONG_BAG_LINKS
        part = k.variable((begin, k.select(is_long, (begin + (PIECE_LINKS - 1)) & -PIECE_LINKS, end)))
        with k.forever():
            first, last = part.get()
            _add_links(frame, running.recent, (first, last), bag)
            k.break_if(last >= end)
            pieces = (end - last) // PIECE_LINKS
            running.add_records(pieces, lambda step: _piece(frame, formula, last // PIECE_LINKS + step))
            part.set((end & -PIECE_LINKS, end))
        row = running.finalize()
        for _ in frame.streaming():
            row.finish(bag)
    k.fence()
