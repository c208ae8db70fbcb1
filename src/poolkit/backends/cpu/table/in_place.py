"""A scatter that folds each link straight into its row, with a task for each plane.

Nothing is quicker for short calls and narrow rows. But a row then is its own running state, so its type must
be that of the arithmetic, and a long sum cannot be added in blocks. The kernel therefore samples the
ids, and leaves the call to the stages after it if some row is *crowded*. A new result can be given up at any
moment, so there each block of ids is sampled as it is folded, while it is in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from poolkit.backends.cpu.runtime.records import FINISHED
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.grouping import IntegerArray, cell_of, sampled_row
from poolkit.backends.cpu.table.links import cursor
from poolkit.backends.cpu.table.prefetch import if_uncached, prefetch_streams, upcoming
from poolkit.backends.cpu.table.rows import check_ids
from poolkit.backends.cpu.table.running import RowState, Running
from poolkit.backends.cpu.table.schedule import CROWD_STRETCH, LINKS_TOGETHER, PIECE_LINKS
from poolkit.formulas.emitter import TRUTH, U8, Value
from poolkit.formulas.table import TableSignature
from poolkit.spec.index_map import Ids
from poolkit.spec.table import GatherScatter
from poolkit.spec.update import Update

_CLEARED_LANES = 16
_BLOCK_LINKS = 2048  # whose ids stay in the first cache

Span = tuple[Value, Value]


def suits(problem: GatherScatter) -> bool:
    keeps_state = problem.selects or (problem.result.is_float and problem.result == problem.arithmetic)
    is_sum = not (problem.selects or problem.is_statistic or problem.reduction.divides)
    starts_at_zero = is_sum and problem.divisor == "count" and len(problem.outputs) == 1 and not problem.into
    only_target_has_ids = not isinstance(problem.index_map.source, Ids)
    return (
        (problem.accumulates or starts_at_zero)
        and keeps_state
        and only_target_has_ids
        and not (problem.winners or problem.index_map.batch or isinstance(problem, Update))
    )


def emit_in_place(frame: Frame, formula: TableSignature) -> None:
    """Every thread looks at the same ids, and so all come to the same decision."""
    k, end = frame.k, frame.signature.target
    assert isinstance(end, Ids)
    if formula.accumulates:
        for block in _sampled_blocks(frame, samples=formula.rounds):
            if end.invalid != "skip":
                check_ids(frame, "target", block)
    else:  # a row of zeros must do both for an empty sum and for `fill`
        k.fail_if(k.parameter("fill").ne(0), 0)

    row = Running.of(frame, replace(formula, accumulates=True)).recent
    with frame.tasks():
        if formula.accumulates:
            _fold(frame, row, (k.index(0), frame.links))
        else:
            for targets in groups(k, 0, frame.rows("target"), LINKS_TOGETHER):
                for target in targets:
                    for columns in frame.columns():
                        frame.store("out", target, columns, k.constant(0, formula.type))
            for block in _sampled_blocks(frame, samples=True):
                _fold(frame, row, block)
    k.fail_if(k.constant(True, TRUTH), FINISHED)


def _fold(frame: Frame, row: RowState, span: Span) -> None:
    k, signature = frame.k, frame.signature
    find_source, find_target = (cursor(frame, side, span[0]) for side in ("source", "target"))
    is_narrow = signature.width is not None and signature.width <= 2 * signature.lanes
    for links in groups(k, *span, LINKS_TOGETHER if is_narrow else 1):
        prefetch_streams(frame, links[0])
        with if_uncached(frame, "target"):
            frame.prefetch(upcoming(frame, links, "target"))
        ends = [(link, find_source(link)[0], *find_target(link)) for link in links]
        for link, source, target, exists in ends:
            with k.when(exists):
                row.begin(target)
                row.add_links([(link, source)], target)
                row.finish(target)


def _sampled_blocks(frame: Frame, *, samples: bool) -> Iterator[Span]:
    """Loop over the links. The kernel gives up once a cell of rows has more than about PIECE_LINKS."""
    k = frame.k
    hits = IntegerArray(k, k.scratch + 2 * k.parameter("record_bytes"), U8)
    if samples:
        with k.loop(0, k.index(1) << k.parameter("cell_bits"), _CLEARED_LANES) as cell:
            k.store(hits.after(cell), k.splat(k.constant(0, U8), _CLEARED_LANES))
    with k.loop(0, frame.links, _BLOCK_LINKS) as begin:
        end = k.minimum(begin + _BLOCK_LINKS, frame.links)
        yield begin, end
        if samples:
            is_crowded = k.variable(k.constant(False, TRUTH))
            for numbers in groups(k, begin // CROWD_STRETCH, end // CROWD_STRETCH, LINKS_TOGETHER):
                for row, is_inside in [sampled_row(frame, each, k.index(CROWD_STRETCH)) for each in numbers]:
                    cell = cell_of(k, row)
                    hits.set(cell, count := hits.get(cell) + is_inside.to(cell.type))
                    is_crowded.set(is_crowded.get() | (count > PIECE_LINKS // CROWD_STRETCH))
            k.fail_if(is_crowded.get(), 0)
