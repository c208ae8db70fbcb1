"""Kernels that treat each link or row by itself: checking, copying, filling, and inner products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import get_args

from poolkit.backends.cpu.table.frame import Frame, Rows, groups
from poolkit.backends.cpu.table.links import BAD_LINKS, cursor, prefetch_ends, upcoming
from poolkit.backends.cpu.table.schedule import STREAM_LINKS
from poolkit.formulas.convert import narrow
from poolkit.formulas.emitter import F64, I64, TRUTH, Value, storage
from poolkit.formulas.table import Product, TableSignature, named_row
from poolkit.formulas.windows import both
from poolkit.spec.index_map import Bags, Ids, Side

_CHECKED_LANES = 8


def emit_check_offsets(frame: Frame) -> None:
    side: Side = "source" if isinstance(frame.signature.source, Bags) else "target"
    k, bags = frame.k, frame.signature.end(side)
    assert isinstance(bags, Bags)
    final = frame.rows(side) - int(bags.open_ended)
    with frame.tasks(planes=False) as unit:
        first, last = (frame.scalar("offsets", bag).to(I64) for bag in (k.index(0), final))
        misses_end = (last < 0) | (last > frame.links) if bags.open_ended else last.ne(frame.links)
        k.fail_if(first.ne(0) | misses_end, BAD_LINKS)
        _check(frame, "offsets", frame.span(unit, final), lambda read: read(0) > read(1))


def _check(
    frame: Frame, name: str, span: tuple[Value, Value], fails: Callable[[Callable[[int], Value]], Value]
) -> None:
    """Stop if a test fails anywhere in a span. It may read the value at its place, or so many further."""
    k, operand, (begin, end) = frame.k, frame.operands[name], span
    for lanes in (_CHECKED_LANES, 1) if operand.row_bytes == operand.dtype.size else (1,):
        whole = end - (end - begin) % lanes
        is_bad = k.variable(k.constant(False, TRUTH), lanes)
        with k.loop(begin, whole, lanes) as at:

            def read(further: int, at: Value = at, lanes: int = lanes) -> Value:
                return k.load(frame.row(name, at + further), storage(operand.dtype), lanes)

            k.prefetch(frame.row(name, at + STREAM_LINKS))
            is_bad.set(is_bad.get() | fails(read))
        k.fail_if(k.any(is_bad.get()), BAD_LINKS)
        begin = whole


def emit_check_ids(frame: Frame) -> None:
    def is_outside(end: Ids, side: Side, read: Callable[[int], Value]) -> Value:
        return ~named_row(frame.k, end, read(0), frame.rows(side))[1]

    with frame.tasks(planes=False) as unit:
        for side in get_args(Side):
            if isinstance(end := frame.signature.end(side), Ids) and end.invalid != "skip":
                _check(frame, end.name, frame.span(unit, frame.links), partial(is_outside, end, side))


def emit_copy(frame: Frame) -> None:
    """Give each link its source row, bit for bit."""
    k = frame.k
    with frame.tasks() as unit:
        begin, end = frame.span(unit, frame.links)
        find = cursor(frame, "source", begin)
        for streams in frame.streaming():
            sides: tuple[Side, ...] = ("source",) if streams else ("source", "target")
            for links in groups(k, begin, end, frame.links_together(vectors=0)):
                prefetch_ends(frame, links, *sides)
                for link in links:
                    _copy_row(frame, link, *find(link))
    k.fence()


def _copy_row(frame: Frame, link: Value, row: Value, exists: Value | None) -> None:
    zero = frame.k.constant(0, storage(frame.operands["out"].dtype))
    for is_read in (True,) if exists is None else frame.k.branches(exists):
        for columns in frame.columns():
            frame.store("out", link, columns, frame.load("x", row, columns) if is_read else zero)


def emit_fill(frame: Frame, formula: TableSignature) -> None:
    """Give every target row the outputs of a row without links. Old contents stay."""
    k = frame.k
    empty = formula.finish(k, frame.arguments(formula.argument_types), formula.start(k), k.index(0))
    if formula.accumulates:
        del empty["out"]
    with frame.tasks() as unit:
        for streams in frame.streaming():
            with k.loop(*frame.span(unit, frame.rows("target"))) as row:
                ahead = row + k.parameter("prefetch_links")
                frame.prefetch({"target": ahead} if frame.fills_lines and not streams else {})
                for columns in frame.columns():
                    frame.store_outputs(empty, row, columns)
    k.fence()


def emit_dot(frame: Frame, product: Product) -> None:
    """Give each link the inner product of the rows at its ends."""
    k = frame.k
    with frame.tasks(planes=False) as unit:
        begin, end = frame.span(unit, frame.links)
        find_source, find_target = cursor(frame, "source", begin), cursor(frame, "target", begin)
        with k.loop(begin, end) as link:
            ahead = upcoming(frame, [link], "source", "target")
            (source, has_source), (target, has_target) = find_source(link), find_target(link)
            with frame.each_head():
                frame.prefetch(*ahead)
                total = k.variable(k.constant(0, F64))
                with k.when(both(has_source, has_target)):
                    total.set(_inner_product(frame, product, link, {"source": source, "target": target}))
                k.store(frame.row("out", link), narrow(k, total.get(), product.result))


def _inner_product(frame: Frame, product: Product, link: Value, rows: Rows) -> Value:
    k, lanes = frame.k, frame.signature.lanes
    total = k.variable(k.constant(0, F64))
    with frame.each_plane():
        sums = k.variable(k.constant(0, product.type), lanes)
        for columns in frame.columns():
            term = product.term(k, frame.reader(rows, columns), link)
            sums.set(sums.get() + frame.unless_repeated(columns, term, k.constant(0, term.type)))
        total.set(total.get() + sum_of_lanes(frame, sums.get()).to(F64))
    factor = product.factor(k, frame.arguments(product.argument_types), frame.link_reader(link, rows))
    return total.get() if factor is None else total.get() * factor.to(F64)


def sum_of_lanes(frame: Frame, vector: Value) -> Value:
    while (half := vector.lanes // 2) > 0:
        vector = frame.k.shuffle(vector, range(half)) + frame.k.shuffle(vector, range(half, 2 * half))
    return vector
