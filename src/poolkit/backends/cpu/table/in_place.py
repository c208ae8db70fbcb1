"""A scatter that folds each link straight into its row, with a task for each plane.

Nothing is quicker for short calls and narrow rows. But a row then is its own running state, so its type must
be that of the arithmetic, and a long sum cannot be added in blocks. The kernel therefore first samples the
ids, and leaves the call to the stages after it if some row is *crowded*.
"""

from __future__ import annotations

import math
from dataclasses import replace

from poolkit.backends.cpu.runtime.records import FINISHED
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.grouping import IntegerArray, cell_of, sampled_row
from poolkit.backends.cpu.table.links import cursor
from poolkit.backends.cpu.table.prefetch import if_uncached, prefetch_streams, upcoming
from poolkit.backends.cpu.table.running import Running
from poolkit.backends.cpu.table.schedule import CROWD_STRETCH, LINKS_TOGETHER, PIECE_LINKS
from poolkit.formulas.emitter import TRUTH, U8, Value
from poolkit.formulas.table import TableSignature
from poolkit.spec.index_map import Ids
from poolkit.spec.table import GatherScatter
from poolkit.spec.update import Update

_CLEARED_LANES = 16


def suits(problem: GatherScatter) -> bool:
    keeps_state = problem.selects or (problem.result.is_float and problem.result == problem.arithmetic)
    only_target_has_ids = not isinstance(problem.index_map.source, Ids)
    is_plain_sum = not (problem.selects or problem.is_statistic or problem.reduction.divides)
    return (
        (problem.accumulates or (is_plain_sum and len(problem.outputs) == 1 and problem.divisor == "count"))
        and keeps_state
        and only_target_has_ids
        and not (problem.winners or problem.index_map.batch or isinstance(problem, Update))
    )


def emit_in_place(frame: Frame, formula: TableSignature) -> None:
    """Every thread takes the same sample before it writes, and so all come to the same decision."""
    k, clears = frame.k, not formula.accumulates
    if clears:  # a row of zeros must do both for an empty sum and for `fill`
        k.fail_if(k.parameter("fill").ne(0), 0)
    if formula.rounds:
        k.fail_if(_is_crowded(frame), 0)

    row = Running.of(frame, replace(formula, accumulates=True)).recent
    together = LINKS_TOGETHER if (frame.signature.width or math.inf) <= 2 * frame.signature.lanes else 1
    with frame.tasks():
        if clears:
            for targets in groups(k, 0, frame.rows("target"), LINKS_TOGETHER):
                for target in targets:
                    for columns in frame.columns():
                        frame.store("out", target, columns, k.constant(0, formula.type))
        find_source, find_target = (cursor(frame, side, k.index(0)) for side in ("source", "target"))
        for links in groups(k, 0, frame.links, together):
            prefetch_streams(frame, links[0])
            with if_uncached(frame, "target"):
                frame.prefetch(upcoming(frame, links, "target"))
            ends = [(link, find_source(link)[0], *find_target(link)) for link in links]
            for link, source, target, exists in ends:
                with k.when(exists):
                    row.begin(target)
                    row.add_links([(link, source)], target)
                    row.finish(target)
    k.fail_if(k.constant(True, TRUTH), FINISHED)


def _is_crowded(frame: Frame) -> Value:
    """Whether the sample puts more than about PIECE_LINKS links in some cell of rows."""
    k = frame.k
    hits, is_crowded = IntegerArray(k, k.scratch, U8), k.variable(k.constant(False, TRUTH))
    with k.loop(0, k.index(1) << k.parameter("cell_bits"), _CLEARED_LANES) as cell:
        k.store(hits.after(cell), k.splat(k.constant(0, U8), _CLEARED_LANES))
    for numbers in groups(k, 0, frame.links // CROWD_STRETCH, LINKS_TOGETHER):
        for row, is_inside in [sampled_row(frame, number, k.index(CROWD_STRETCH)) for number in numbers]:
            cell = cell_of(k, row)
            hits.set(cell, count := hits.get(cell) + is_inside.to(cell.type))
            is_crowded.set(is_crowded.get() | (count > PIECE_LINKS // CROWD_STRETCH))
    return is_crowded.get()
