"""The rows at the two ends of a link, from ids or offsets.

Those are the caller's memory and may change at any moment. So each is checked or clamped in the register
that it is used from, whatever an earlier step found.
"""

from __future__ import annotations

from collections.abc import Callable

from poolkit.backends.cpu.table.frame import Frame
from poolkit.formulas.emitter import I64, TRUTH, Value
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Bags, Ids, Side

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


def first_bag(frame: Frame, side: Side, reaches: Callable[[Value], Value]) -> Value:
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


def bag_of(frame: Frame, side: Side, link: Value) -> Value:
    """There must be a bag, as there is wherever there is a link."""
    after = first_bag(frame, side, lambda bag: bag_start(frame, side, bag) > link)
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
    if end.ignored is None:
        return row, exists
    return row, row.ne(k.parameter(f"{side}.ignored")) & (
        k.constant(True, TRUTH) if exists is None else exists
    )
