"""The medians of bags and of sorted segments, by radix selection: two bits of the key in each pass.

A team of threads takes one column of one row. It only counts, so it needs no memory, and its result does not
depend on its size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.blocks import merge_team
from poolkit.backends.gpu.codegen.emitter import StateVariable, both
from poolkit.backends.gpu.program import WARP, GpuProgram, Setting
from poolkit.backends.gpu.table.gather_scatter import begin_table
from poolkit.backends.gpu.table.operands import Site, TableOperands
from poolkit.backends.gpu.table.runs import BagRuns, Runs, SortedRuns
from poolkit.backends.gpu.table.terms import launch_arguments
from poolkit.formulas.emitter import I32, TRUTH, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.table import TableSignature
from poolkit.formulas.table_statistics import Keyed, MedianSignature
from poolkit.spec.index_map import Bags
from poolkit.spec.sizes import ceil_div
from poolkit.spec.table import GatherScatter

DIGIT_BITS = 2  # three counters stay in registers, and halve the passes
LINKS_PER_MEMBER = 4  # on average, to repay a team's barriers
BUSY_THREADS = 1 << 16  # fill any device, so that teams would gain nothing


def add_medians(program: GpuProgram, problem: GatherScatter, setting: Setting) -> None:
    if problem.reduction.is_monoid:
        raise Declined("the reduction merges partial results")
    if not (table := begin_table(program, problem, setting)):
        return
    runs: Runs | None = None
    if table.total:
        runs = BagRuns(table) if isinstance(problem.index_map.target, Bags) else SortedRuns(program, table)
    formula, rows, threads = (
        cast(MedianSignature, TableSignature.of(problem)),
        table.rows("target"),
        setting.limits.threads,
    )
    items, size = rows * problem.index_map.columns, _team_size(table, threads)
    site = table.kernel("select_medians", items)
    k = site.k
    item = k.block_number * (threads // size) + (k.thread >> size.bit_length() - 1).to(k.index)
    flat_row = site.take_columns(
        k.minimum(item, k.size(items) - 1), rows, 1
    )  # spare teams reach the barriers too
    team = _Team(site, problem, formula, size, runs, flat_row)

    count, has_nan = team.sum(lambda keyed, _: (keyed.is_present, keyed.is_nan), 2)
    ranks = formula.middle_ranks(k, count)
    low = team.select(lambda keyed, _: keyed.key, ranks[0], formula.lowest_key, problem.source.bits)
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


class _Team:
    """Each method is one or more passes over a run, and gives every member the result.

    Their functions take a link's element and its number.
    """

    def __init__(
        self,
        site: Site,
        problem: GatherScatter,
        formula: MedianSignature,
        size: int,
        runs: Runs | None,
        row: Value,
    ) -> None:
        self.site, self.k, self.formula, self.size, self.runs = site, site.k, formula, size, runs
        self.member, self.type = site.k.thread & size - 1, formula.key_type
        self._operands = ["x", *(mask.name for mask in problem.masks)]
        self._bounds = runs and runs.bounds(site, row)
        for name in self._operands:  # outside any loop, where every pass can see its strides
            site.view(name)

    def _fold(
        self,
        lift: Callable[[Keyed, Value], State],
        merge: Callable[[Value, Value], Value],
        start: Sequence[int],
    ) -> State:
        k, site = self.k, self.site

        def merged(a: State, b: State) -> State:
            return tuple(map(merge, a, b))

        total = StateVariable(k, [k.constant(each, self.type) for each in start])
        if self.runs and self._bounds:
            with k.loop(self._bounds[0] + self.member.to(k.index), self._bounds[1], self.size) as place:
                link = site.link(self.runs.link_at(site, place))
                source, exists = site.row("source", link, True)
                (loaded,) = site.read(self._operands, link, {"source": source}, exists)
                exists = exists if isinstance(exists, Value) else k.constant(exists, TRUTH)
                keyed = self.formula.keyed(k, loaded.__getitem__, exists)
                total.set(merged(total.get(), lift(keyed, link.number.to(self.type))))
        if self.size == 1:
            return total.get()
        merge_team(k, [total], merged, self.member, self.size, 1)
        width = len(start) * self.type.size
        slot = k.shared(k.threads // self.size * width).at(k.thread >> self.size.bit_length() - 1, width)
        slot.store_run(total.get(), when=self.member.eq(0))
        k.barrier()
        return tuple(slot.load_run(self.type, len(start)))

    def sum(self, terms: Callable[[Keyed, Value], State], parts: int) -> State:
        return self._fold(terms, Value.__add__, [0] * parts)

    def least(self, key: Callable[[Keyed, Value], Value]) -> Value:
        return self._fold(lambda *link: (key(*link),), self.k.minimum, [self.formula.highest_key])[0]

    def select(self, key: Callable[[Keyed, Value], Value], rank: Value, lowest: int, bits: int) -> Value:
        """The key of a rank, among keys that lie less than 2 ** bits above `lowest`."""
        k, found = self.k, self.k.variable(self.k.constant(lowest, self.type))
        with k.loop(0, k.constant(bits, I32), DIGIT_BITS) as done:
            # By way of the unsigned type, since the bars wrap around and a loop's index promises not to.
            step = k.constant(1, self.type.unsigned) << (bits - DIGIT_BITS - done).to(self.type.unsigned)
            step = step.view(self.type)
            bars = [found.get() + step * digit for digit in range(1, 1 << DIGIT_BITS)]
            counts = self.sum(
                lambda *link: tuple((key(*link) < bar).to(self.type) for bar in bars), len(bars)
            )
            for bar, below in zip(bars, counts, strict=True):
                found.set(k.select(below <= rank, bar, found.get()))
        return found.get()

    def link_of(self, middle: Value, rank: Value) -> Value:
        """The number of the link that has a rank, whose key is `middle`: a selection among those that tie."""
        k, formula = self.k, self.formula
        middle = formula.tied(k, middle)

        def order(keyed: Keyed, number: Value) -> Value:
            key = formula.tied(k, keyed.key)
            among_ties = k.select(key.eq(middle) & keyed.is_present.ne(0), number, formula.highest_key)
            return k.select(key < middle, -1, among_ties)

        return self.select(order, rank, -(1 << (formula.number.bits - 1)), formula.number.bits)
