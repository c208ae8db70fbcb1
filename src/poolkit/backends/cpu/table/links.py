"""The rows at the two ends of a link, from ids or offsets, and prefetches of those that come next.

Ids and offsets are the caller's memory and may change at any moment. So each is checked or clamped in the
register that it is used from, whatever an earlier step found.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.schedule import CACHED_BYTES, STREAM_LINKS
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.table import named_row
from poolkit.formulas.windows import both
from poolkit.spec.index_map import Bags, Identity, Ids, Side

BAD_LINKS = 1  # the status for a bad id or offset

# For a link: its row at one end, and whether it exists (None if every link does).
Cursor = Callable[[Value], tuple[Value, Value | None]]


def bag_start(frame: Frame, side: Side, bag: Value) -> Value:
    """The first link of a bag; the number of links for the bag after the last."""
    k, end = frame.k, frame.signature.end(side)
    if not isinstance(end, Bags):
        return bag
    if end.dtype is None:
        return bag * k.parameter("bag_links")
    return k.clamp(offset(frame, side, bag), 0, frame.links)


def offset(frame: Frame, side: Side, bag: Value) -> Value:
    """As the caller gave it, and so not fit to choose an address."""
    k, end, bags = frame.k, frame.signature.end(side), frame.rows(side)
    if isinstance(end, Bags) and end.open_ended:
        return k.select(bag < bags, frame.scalar("offsets", k.minimum(bag, bags - 1)).to(I64), frame.links)
    return frame.scalar("offsets", bag).to(I64)


def _first_bag(frame: Frame, side: Side, reaches: Callable[[Value], Value]) -> Value:
    """The first bag that `reaches` holds for, as it does for all later ones; else the number of bags."""
    k = frame.k
    bounds = k.variable((k.index(0), frame.rows(side)))
    with k.forever():
        low, high = bounds.get()
        k.break_if(low >= high)
        middle = (low + high) >> 1
        is_reached = reaches(middle)
        bounds.set((k.select(is_reached, low, middle + 1), k.select(is_reached, middle, high)))
    return bounds.get()[0]


def bags_of_unit(frame: Frame, unit: Value) -> list[Value]:
    """Units share out links plus bags, so that neither long bags nor empty ones upset the balance."""

    def first(work: Value) -> Value:
        return _first_bag(frame, "target", lambda bag: bag_start(frame, "target", bag) + bag >= work)

    return [first(work) for work in frame.span(unit, frame.links + frame.rows("target"))]


def bag_of(frame: Frame, side: Side, link: Value) -> Value:
    """There must be a bag, as there is wherever there is a link."""
    after = _first_bag(frame, side, lambda bag: bag_start(frame, side, bag) > link)
    return frame.k.maximum(after - 1, 0)


def cursor(frame: Frame, side: Side, first_link: Value) -> Cursor:
    """Finds the rows at one end of links that are visited in order, from `first_link` on."""
    k, end = frame.k, frame.signature.end(side)
    if isinstance(end, Ids):
        return lambda link: _named_row(frame, side, end, link)
    if not isinstance(end, Bags):
        return lambda link: (link, None)
    current = k.variable(bag_of(frame, side, first_link))

    def advance(link: Value) -> tuple[Value, None]:
        with k.forever():
            following = current.get() + 1
            k.break_if((bag_start(frame, side, following) > link) | (following >= frame.rows(side)))
            current.set(following)
        return current.get(), None

    return advance


def _named_row(frame: Frame, side: Side, end: Ids, link: Value) -> tuple[Value, Value | None]:
    k = frame.k
    row, is_inside = named_row(k, end, frame.scalar(end.name, link), frame.rows(side))
    exists = is_inside if end.invalid == "skip" else None
    if exists is None:
        k.fail_if(~is_inside, BAD_LINKS)
    return row, both(exists, None if end.ignored is None else row.ne(k.parameter(f"{side}.ignored")))


def upcoming(frame: Frame, links: Sequence[Value], *sides: Side) -> list[dict[Side, Value]]:
    """For consecutive links, the rows that are needed shortly at ends that have ids or a row a link."""
    k = frame.k
    first = k.minimum(links[0] + k.parameter("prefetch_links"), frame.links - len(links))
    ahead: list[dict[Side, Value]] = [{} for _ in links]
    for (number, rows), side in itertools.product(enumerate(ahead), sides):
        end = frame.signature.end(side)
        if isinstance(end, Ids):
            rows[side] = named_row(k, end, frame.scalar(end.name, first + number), frame.rows(side))[0]
        elif isinstance(end, Identity) and frame.fills_lines:
            rows[side] = first + number
    return ahead


def prefetch_ends(frame: Frame, links: Sequence[Value], *sides: Side) -> None:
    """Unrolled rows are asked for only if their array is too large to stay in the cache."""
    if frame.signature.width is None:
        frame.prefetch(*upcoming(frame, links, *sides))
        return
    for side in sides:
        with frame.k.when(frame.k.parameter(f"{side}.footprint") > CACHED_BYTES):
            frame.prefetch(*upcoming(frame, links, side))


def existing_links(
    frame: Frame, begin: Value, end: Value, together: int, record_at: Callable[[Value], Pointer] | None = None
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over a scatter's links as they lie, and yield each one's number, source and target.

    If targets are folded in records, the first lines of those are prefetched instead of the rows.
    """
    k, ends = frame.k, (frame.signature.source, frame.signature.target)
    streams = [each.name for each in ends if isinstance(each, Ids)]
    streams += ["x"] * (isinstance(ends[0], Identity) and not frame.fills_lines)
    find_source, find_target = cursor(frame, "source", begin), cursor(frame, "target", begin)
    sides: tuple[Side, ...] = ("source",) if record_at else ("source", "target")
    for links in groups(k, begin, end, together):
        if len(links) == together:
            for name in streams:  # the processor's own prefetcher would fall behind
                k.prefetch(frame.row(name, links[0] + STREAM_LINKS))
            prefetch_ends(frame, links, *sides)
            if record_at:
                with k.when(k.parameter("target.footprint") > CACHED_BYTES):
                    for rows in upcoming(frame, links, "target"):
                        k.prefetch(record_at(rows["target"]), write=True)
        # Ids are read ahead of the stores that they would otherwise wait for.
        found = [(link, *find_source(link), *find_target(link)) for link in links]
        for link, source, has_source, target, has_target in found:
            with k.when(both(has_source, has_target)):
                yield link, source, target
