"""Which tables of runs a footprint needs, how they are made, and where each chord finds its states.

Places count cells from the start of a *slot*, which holds all the tables of one row of the source.
"""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from poolkit.spec.axis import Axis
from poolkit.spec.footprint import chords
from poolkit.spec.sizes import ceil_div

STEP_COST = 4  # of making a table, in reads of one
MOST_GAP = 64  # cells between taps, on average, that are worth lifting to keep a row in one piece


class TapRun(NamedTuple):
    """Single taps to lift: every stride-th position from `start`, one for each output and `extra` more."""

    start: int
    extra: int
    place: int


class DoubledTable(NamedTuple):
    """A table from two shorter ones. It has `extra` entries more than there are outputs."""

    place: int
    earlier: int
    later: int
    extra: int
    taps: int  # from the first tap of the earlier run to that of the later


class Chord(NamedTuple):
    """A chord, or part of one."""

    line: tuple[int, ...]  # its taps along the other axes
    tap: int  # its first along the row
    place: int


class Tables(NamedTuple):
    runs: list[TapRun]
    steps: list[DoubledTable]
    pieces: list[Chord]  # in row-major order
    cells: int  # in a slot


def plan_tables(
    mask: NDArray[np.bool_], row: Axis, width: int, *, may_overlap: bool, doubles: bool
) -> Tables:
    """The last axis of `mask` lies along `row`. Each table has room for `width` cells and its extra ones."""
    taps = np.flatnonzero(mask.reshape(-1, mask.shape[-1]).any(0)).tolist()
    span = (taps[-1] - taps[0]) * row.dilation
    if doubles and row.stride == 1 and span <= MOST_GAP * len(taps):
        return _doubled(mask, row.dilation, TapRun(taps[0] * row.dilation, span, 0), width, may_overlap)
    # Taps a whole number of strides apart share a run, unless that would lift more than it saves.
    runs: list[TapRun] = []
    places, cells = {}, 0
    for tap in sorted(taps, key=lambda tap: tap * row.dilation % row.stride):
        skip, phase = divmod(tap * row.dilation - runs[-1].start, row.stride) if runs else (0, 1)
        if phase or skip > runs[-1].extra + width:
            runs.append(TapRun(tap * row.dilation, skip := 0, cells))
        runs[-1] = runs[-1]._replace(extra=skip)
        places[tap], cells = runs[-1].place + skip, runs[-1].place + skip + width
    pieces = [Chord(tuple(line), tap, places[tap]) for *line, tap in np.argwhere(mask).tolist()]
    return Tables(runs, [], pieces, cells)


def _doubled(mask: NDArray[np.bool_], dilation: int, run: TapRun, width: int, may_overlap: bool) -> Tables:
    found = chords(mask).tolist()
    halves = _halves(collections.Counter(chord[-1] for chord in found), may_overlap)
    covers = {length: _cover(length, sorted(halves), may_overlap) for *_, length in found}
    read = {table for cover in covers.values() for table, _ in cover}

    # A table that no chord reads is overwritten by the last one made from it.
    pitch, last_use = width + run.extra, {half: length for length in halves for half in halves[length]}
    places, fresh, steps = {1: 0}, itertools.count(pitch, pitch), []
    for length, (first, second) in list(halves.items())[1:]:
        places[length] = places[first] if first not in read and last_use[first] == length else next(fresh)
        taps, extra = length - second, run.extra - (length - 1) * dilation
        steps.append(
            DoubledTable(places[length], places[first], places[second] + taps * dilation, extra, taps)
        )
    pieces = [
        Chord(tuple(line), start + skip, places[table] + (start + skip) * dilation - run.start)
        for *line, start, length in found
        for table, skip in covers[length]
    ]
    return Tables([run], steps, pieces, next(fresh))


def _halves(counts: collections.Counter[int], may_overlap: bool) -> dict[int, tuple[int, int]]:
    """The lengths of the tables, in the order that they are made, each with the two that it merges."""
    halves = {1: (0, 0)}

    def make(length: int) -> None:
        while length not in halves:
            first = max(table for table in halves if table < length)
            if 2 * first < length:
                halves[2 * first] = first, first
                continue
            second = first if may_overlap else length - first
            make(second)
            halves[length] = first, second

    for length, count in sorted(counts.items()):
        saved = len(_cover(length, sorted(halves), may_overlap)) - 1
        if saved * count >= STEP_COST * min(saved, 2) > 0:
            make(length)
    return halves


def _cover(length: int, tables: list[int], may_overlap: bool) -> list[tuple[int, int]]:
    """Runs that make up a chord: the table of each, and the taps before it."""
    cover, done = [], 0
    while done < length:
        table = max(each for each in tables if each <= (length if may_overlap else length - done))
        count = ceil_div(length, table) if may_overlap else (length - done) // table
        cover += [(table, min(done + n * table, length - table)) for n in range(count)]
        done += count * table
    return cover
