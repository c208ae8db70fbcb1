"""The medians of bags and of sorted segments, by radix selection: two bits of the key in each pass.

A team of threads takes one column of one row. It only counts, so it needs no memory, and its result does not
depend on its size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import cast

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.blocks import Team
from poolkit.backends.gpu.codegen.emitter import both
from poolkit.backends.gpu.program import WARP, GpuProgram, Setting
from poolkit.backends.gpu.table.gather_scatter import begin_table
from poolkit.backends.gpu.table.operands import Site, TableOperands
from poolkit.backends.gpu.table.runs import Runs, runs_of
from poolkit.backends.gpu.table.terms import launch_arguments
from poolkit.formulas.emitter import TRUTH, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.table import TableSignature
from poolkit.formulas.table_statistics import Keyed, MedianSignature
from poolkit.spec.sizes import ceil_div
from poolkit.spec.table import GatherScatter

LINKS_PER_MEMBER = 4  # on average, to repay a team's barriers
BUSY_THREADS = 1 << 16  # fill any device, so that teams would gain nothing


def add_medians(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    if problem.reduction.is_monoid:
        raise Declined("the reduction merges partial results")
    if not (table := begin_table(program, problem, setting)):
        return
    runs = runs_of(program, table)
    rows, threads = table.rows("target"), setting.limits.threads
    items, size = rows * problem.index_map.columns, _team_size(table, threads)
    site = table.kernel("select_medians", items)
    k = site.k
    item = k.block_number * (threads // size) + (k.thread >> size.bit_length() - 1).to(k.index)
    # Spare teams reach the barriers too.
    flat_row = site.take_columns(k.minimum(item, k.size(items) - 1), rows, 1)
    team = _Team(site, problem, size, runs, flat_row)
    formula = team.formula

    count, has_nan = team.sum(lambda keyed, _: (keyed.is_present, keyed.is_nan), 2)
    ranks = formula.middle_ranks(k, count)
    lowest = k.constant(formula.lowest_key, formula.key_type)
    low = team.bisect(lowest, problem.source.bits, ranks[0], lambda keyed, _, trial: keyed.key < trial)
    (reached,) = team.sum(lambda keyed, _: ((keyed.key <= low).to(low.type),), 1)
    successor = team.least(lambda keyed, _: k.select(keyed.key > low, keyed.key, formula.highest_key))
    middles = low, k.select(reached > ranks[1], low, successor)
    outputs = formula.conclude(k, launch_arguments(k, formula, problem), middles, count, has_nan)
    if problem.records:
        last_nan = ~team.least(lambda keyed, number: k.select(keyed.is_nan.ne(0), ~number, 0))
        for name, key, rank in zip(("lower", "upper"), middles, ranks, strict=True):
            link = k.select(has_nan.eq(0) & count.ne(0), team.link_of(key, rank), last_nan)
            outputs[name] = link.to(formula.number)

    batch, row = site.unbatch(flat_row, site.rows("target"))
    writes = (item < k.size(items)) & team.member.eq(0)
    for name in problem.outputs:
        site.view(name, writable=True)
        is_per_row = name == "counts" and problem.counts_per_row
        when = both(writes, *(column.eq(0) for column in site.columns if is_per_row))
        site.pointer(name, site.in_batch(batch), row).store(outputs[name], when=when)
    program.launches.append(k.launch(ceil_div(items, threads // size)))
    program.schedule = {"team": size}


def _team_size(table: TableOperands, threads: int) -> int:
    rows = table.rows("target")
    if rows * table.index_map.columns >= BUSY_THREADS:
        return 1
    sizes = (threads, min(WARP, threads))
    return next((size for size in sizes if table.total >= rows * size * LINKS_PER_MEMBER), 1)


class _Team(Team[Keyed]):
    """It shares the links of one run."""

    def __init__(self, site: Site, problem: GatherScatter, size: int, runs: Runs | None, row: Value) -> None:
        self.site, self.k, self.team, self.runs = site, site.k, size, runs
        self.formula = cast(MedianSignature, TableSignature.of(problem))
        self.type = self.formula.key_type
        self._operands = ["x", *(mask.name for mask in problem.masks)]
        self._bounds = runs and runs.bounds(site, row)
        for name in self._operands:  # outside any loop, where every pass can see its strides
            site.view(name)

    def elements(self) -> Iterator[tuple[Keyed, Value]]:
        k, site = self.k, self.site
        if self.runs and self._bounds:
            with k.loop(self._bounds[0] + self.member.to(k.index), self._bounds[1], self.team) as place:
                link = site.link(self.runs.link_at(site, place))
                source, exists = site.row("source", link, True)
                (loaded,) = site.read(self._operands, link, {"source": source}, exists)
                exists = exists if isinstance(exists, Value) else k.constant(exists, TRUTH)
                yield self.formula.keyed(k, loaded.__getitem__, exists), link.number.to(self.type)

    def sum(self, terms: Callable[[Keyed, Value], State], parts: int) -> State:
        return self.fold((self.k.constant(0, self.type),) * parts, terms, *[Value.__add__] * parts)

    def least(self, key: Callable[[Keyed, Value], Value]) -> Value:
        highest = self.k.constant(self.formula.highest_key, self.type)
        return self.fold((highest,), lambda *link: (key(*link),), self.k.minimum)[0]

    def link_of(self, middle: Value, rank: Value) -> Value:
        """The number of the link that has a rank, whose key is `middle`: a selection among those that tie."""
        k, formula = self.k, self.formula
        middle = formula.tied(k, middle)

        def is_before(keyed: Keyed, number: Value, trial: Value) -> Value:
            key = formula.tied(k, keyed.key)
            among_ties = k.select(key.eq(middle) & keyed.is_present.ne(0), number, formula.highest_key)
            return k.select(key < middle, -1, among_ties) < trial

        bits = formula.number.bits
        return self.bisect(k.constant(-(1 << bits - 1), self.type), bits, rank, is_before)
