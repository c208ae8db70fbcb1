"""Software prefetch: which rows a table kernel asks for ahead of its links."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Frame
from poolkit.formulas.emitter import Value
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Identity, Ids, Side


def prefetching_ends(
    frame: Frame, links: Sequence[Value], *sides: Side, cached_bytes: int = schedule.CACHED_BYTES
) -> contextlib.AbstractContextManager[None]:
    """`prefetching` for the upcoming rows at these ends; unrolled ones only if they miss the cache."""
    if frame.signature.width is None:
        return frame.prefetching(*upcoming(frame, links, *sides))
    for side in sides:
        with if_uncached(frame, side, cached_bytes):
            frame.prefetch(upcoming(frame, links, side))
    return contextlib.nullcontext()


def if_uncached(
    frame: Frame, name: str, cached_bytes: int = schedule.CACHED_BYTES
) -> contextlib.AbstractContextManager[None]:
    """Guards prefetches, which cost more than they hide where rows stay in the cache."""
    return frame.k.when(frame.k.parameter(f"{name}.footprint") > cached_bytes)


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


def prefetch_streams(frame: Frame, link: Value) -> None:
    """Ask for ids and narrow rows that are read in order. The processor alone would fall behind."""
    source, target = frame.signature.source, frame.signature.target
    names = [end.name for end in (source, target) if isinstance(end, Ids)]
    for name in names + ["x"] * (isinstance(source, Identity) and not frame.fills_lines):
        frame.k.prefetch(frame.row(name, link + schedule.STREAM_LINKS))
