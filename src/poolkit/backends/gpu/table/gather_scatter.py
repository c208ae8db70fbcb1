"""The three families of gather-scatters, which differ in where links end, and the kernel for gathers."""

from __future__ import annotations

import math

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import MOST_LANES, VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.table.check import link_check
from poolkit.backends.gpu.table.operands import TableOperands
from poolkit.backends.gpu.table.runs import RunReduction, add_clearing, runs_of
from poolkit.backends.gpu.table.terms import RowAccumulator
from poolkit.spec.index_map import Bags, Identity
from poolkit.spec.sizes import ceil_div
from poolkit.spec.table import GatherScatter

VECTORS_PER_THREAD = 4  # each is a miss to memory, and they wait together


def gather(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    if not isinstance(problem.index_map.target, Identity):
        raise Declined("links may share a row of the result")
    if not (table := begin_table(program, problem, setting)):
        return
    lanes = table.lanes(["x", "out"], VECTOR_BYTES if problem.is_copy else MOST_LANES)
    items = table.total * math.prod(table.vectors(lanes))
    site = table.kernel("gather", items)
    k, accumulator, total, zero = site.k, RowAccumulator(site, problem), site.k.size(items), site.k.fixed(0)
    places = []
    for turn in range(VECTORS_PER_THREAD):
        item = (k.block_number * VECTORS_PER_THREAD + turn) * k.threads + k.thread.to(k.index)
        place = site.link(site.take_columns(k.minimum(item, total - 1), table.total, lanes))
        places.append((site.columns, place, item < total, site.row("source", place, True)))
    loaded = []
    for site.columns, place, is_inside, (row, exists) in places:
        old = accumulator.read_old(place, zero, is_inside)
        loaded.append((site.columns, accumulator.load_from(place, row, exists, zero), old, is_inside))
    for site.columns, link, old, is_inside in loaded:
        if problem.is_copy:  # a row that does not exist was read as zeros
            values = [lane["x"] for lane in link.lanes]
            site.view("out").write(site.pointer("out", link.place, zero), values, when=is_inside)
        else:
            accumulator.start()
            accumulator.add_link(link)
            accumulator.finish(link.place, zero, old, is_inside)
    program.launches.append(k.launch(ceil_div(items, k.threads * VECTORS_PER_THREAD)))
    program.schedule = {"lanes": lanes, "vectors a thread": VECTORS_PER_THREAD}


def bags(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    if not isinstance(problem.index_map.target, Bags):
        raise Declined("a row's links may lie anywhere")
    scatter(program, problem, setting)


def scatter(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    if table := begin_table(program, problem, setting):
        lanes = table.lanes(["x", "out"], MOST_LANES)
        if runs := runs_of(program, table):
            RunReduction(program, table, problem, runs, lanes).add()
        else:
            add_clearing(program, table, problem, lanes)


def begin_table(program: GpuProgram, problem: GatherScatter, setting: Setting) -> TableOperands | None:
    """Add the launches that come first in every family. None if there is nothing to write."""
    table = TableOperands(problem, setting, "out")
    program.check = program.check or link_check(table, holds_last=problem.checks_first)
    if not table.rows("target") or not problem.index_map.columns:
        return None
    table.number_bags(program, "source")
    return table
