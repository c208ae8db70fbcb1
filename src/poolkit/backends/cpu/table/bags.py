"""Gather-scatters whose links arrive in the order of their target rows: bags, and gathers that do arithmetic.

A long bag is cut at the multiples of PIECE_LINKS. A first launch folds every piece that lies inside such a
bag, on any thread; the second folds each bag's head, then its pieces, then its tail.
"""

from __future__ import annotations

from collections.abc import Sequence

from poolkit.backends.cpu.table.frame import Cursor, Frame, groups
from poolkit.backends.cpu.table.running import Record, RowState, Running
from poolkit.backends.cpu.table.schedule import (
    CACHED_BYTES,
    LINKS_TOGETHER,
    LONG_BAG_LINKS,
    PIECE_LINKS,
    PIECES_CACHED_BYTES,
)
from poolkit.formulas.emitter import Value
from poolkit.formulas.table import TableSignature
from poolkit.spec.index_map import Ids


def _add_links(
    frame: Frame,
    row: RowState,
    find: Cursor,
    span: tuple[Value, Value],
    target: Value,
    cached_bytes: int = CACHED_BYTES,
) -> None:
    source = frame.signature.source
    may_skip = isinstance(source, Ids) and source.may_skip
    for links in groups(frame.k, *span, 1 if may_skip or frame.signature.is_bulky else LINKS_TOGETHER):
        with frame.prefetching_source(links, cached_bytes):
            _add_group(frame, row, find, links, target)


def _add_group(frame: Frame, row: RowState, find: Cursor, links: Sequence[Value], target: Value) -> None:
    """A link that may be skipped must come alone."""
    sources, exist = zip(*map(find, links), strict=True)
    with frame.when(exist[0]):
        row.add_links(list(zip(links, sources, strict=True)), target)


def emit_single_links(frame: Frame, formula: TableSignature) -> None:
    """Each target row has one link."""
    k = frame.k
    row = Running.of(frame, formula).recent
    with frame.tasks() as unit:
        begin, end = frame.span(unit, frame.links)
        find = frame.cursor("source", begin)
        with k.loop(begin, end) as link:
            row.begin(link)
            with frame.prefetching_source([link], CACHED_BYTES):
                _add_group(frame, row, find, [link], link)
            with frame.when(row.count() > 0 if formula.accumulates else None):
                row.finish(link)


def emit_pieces(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    row = Running.of(frame, formula).recent
    with frame.tasks() as unit:
        first_piece, last_piece = frame.span(unit, k.parameter("pieces"))
        first_bag = frame.bag_of("target", first_piece * PIECE_LINKS)
        last_bag = frame.bag_of("target", last_piece * PIECE_LINKS - 1)
        with k.loop(first_bag, last_bag + 1) as bag, k.when(_is_long(frame, bag), rarely=True):
            begin = k.maximum((frame.bag_start("target", bag) + PIECE_LINKS - 1) // PIECE_LINKS, first_piece)
            end = k.minimum(frame.bag_start("target", bag + 1) // PIECE_LINKS, last_piece)
            with k.loop(begin, end) as piece:
                span = piece * PIECE_LINKS, (piece + 1) * PIECE_LINKS
                row.clear()
                _add_links(frame, row, frame.cursor("source", span[0]), span, bag, PIECES_CACHED_BYTES)
                _piece(frame, formula, piece).copy(row)


def _piece(frame: Frame, formula: TableSignature, number: Value) -> Record:
    position = frame.plane * frame.k.parameter("pieces") + number
    return Record(frame, formula, frame.temporary("pieces"), position)


def _is_long(frame: Frame, bag: Value) -> Value:
    """Without the clamps of `bag_start`, since this is asked of every bag and chooses no address."""
    if "offsets" not in frame.operands:
        return frame.k.parameter("bag_links") >= LONG_BAG_LINKS
    return frame.offset("target", bag + 1) - frame.offset("target", bag) >= LONG_BAG_LINKS


def emit_bags(frame: Frame, formula: TableSignature) -> None:
    k = frame.k
    running = Running.of(frame, formula)
    with frame.tasks() as unit:
        # Units share out links plus bags, so that neither long bags nor empty ones upset the balance.
        first_bag, last_bag = (
            frame.first_bag("target", lambda bag, work=work: frame.bag_start("target", bag) + bag >= work)  # type: ignore[misc]
            for work in frame.span(unit, frame.links + frame.rows("target"))
        )
        find = frame.cursor("source", frame.bag_start("target", first_bag))
        with k.loop(first_bag, last_bag) as bag:
            begin, end = frame.bag_start("target", bag), frame.bag_start("target", bag + 1)
            with frame.prefetching({"target": bag} if frame.fills_lines else {}):
                running.recent.begin(bag)
            # Looping over the head and the tail, rather than emitting both, halves the code.
            is_long = end - begin >= LONG_BAG_LINKS
            index_map = k.variable(
                (begin, k.select(is_long, (begin + (PIECE_LINKS - 1)) & -PIECE_LINKS, end))
            )
            with k.repeat() as parts:
                first, last = index_map.get()
                _add_links(frame, running.recent, find, (first, last), bag)
                parts.leave_if(last >= end)
                running.add_records(
                    (end - last) // PIECE_LINKS,
                    lambda step: _piece(frame, formula, last // PIECE_LINKS + step),
                )
                index_map.set((end & -PIECE_LINKS, end))
            running.finalize().finish(bag)
