"""Chooses a gather-scatter's kernels by where its links end, and has the one for gathers."""

from __future__ import annotations

import math

from poolkit.backends.gpu.codegen.builder import ceil_div
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.table.check import link_check
from poolkit.backends.gpu.table.operands import TableOperands
from poolkit.backends.gpu.table.runs import MOST_LANES, BagRuns, NoRuns, RunReduction, SortedRuns
from poolkit.backends.gpu.table.terms import RowAccumulator
from poolkit.spec.index_map import Bags, Identity
from poolkit.spec.table import GatherScatter

VECTORS_PER_THREAD = 4  # each is a miss to memory, and they wait together


def gather_scatter_program(problem: GatherScatter, setting: Setting) -> GpuProgram:
    if isinstance(problem.index_map.target, Identity):
        program = GpuProgram("gather", "each link has a row of the result to itself")
    elif isinstance(problem.index_map.target, Bags):
        program = GpuProgram("bags", "each row of the result has consecutive links")
    else:
        program = GpuProgram("sorted scatter", "sorting gives each row one writer and one order of addition")
    add_gather_scatter(program, problem, setting)
    return program


def add_gather_scatter(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    table, target = TableOperands(problem, setting, "out"), problem.index_map.target
    program.check = program.check or link_check(table, holds_last=problem.checks_first)
    if not table.rows("target") or not problem.index_map.columns:
        return
    table.number_bags(program, "source")
    if isinstance(target, Identity):
        _add_gather(program, table, problem)
    elif not table.total:
        RunReduction(program, table, problem, NoRuns(table)).add()
    else:
        runs = BagRuns(table) if isinstance(target, Bags) else SortedRuns(program, table)
        RunReduction(program, table, problem, runs).add()


def _add_gather(program: GpuProgram, table: TableOperands, problem: GatherScatter) -> None:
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
