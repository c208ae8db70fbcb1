"""An optimiser's rule as the last step of the sorted scatter. The first link of each run takes its row.

Under row-wise Adagrad no thread can move its columns before all of the row's are summed. So a first fold
leaves each vector's sum of squares, a thread for each row makes the new state and rate of them, and a second
fold applies those. Only that last launch writes the caller's arrays, as the check of the ids requires.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from poolkit.backends.gpu.codegen.memory import DevicePointer
from poolkit.backends.gpu.program import MOST_LANES, GpuProgram, Setting
from poolkit.backends.gpu.table.gather_scatter import begin_table
from poolkit.backends.gpu.table.operands import Site, TableOperands
from poolkit.backends.gpu.table.runs import RunReduction, SortedRuns
from poolkit.backends.gpu.table.terms import RowAccumulator
from poolkit.formulas.emitter import ScalarType, Value, storage
from poolkit.formulas.update import RuleFormula
from poolkit.spec.update import Update


def update(program: GpuProgram, problem: Update, setting: Setting) -> None:
    if (table := begin_table(program, problem, setting)) and table.total:
        reduction = _Reduction(program, table, problem)
        if problem.rule.traits.per_row:
            reduction.add_row_steps()
        else:
            reduction.add_steps()


class _Row:
    """A thread's columns of the row whose run starts at `begin`."""

    def __init__(self, runs: SortedRuns, problem: Update, lanes: int, *, written: Iterable[str] = ()) -> None:
        self.site, self.threads, self.number, self.begin, self.end = runs.claim_by_link(lanes)
        self.accumulator = RowAccumulator(self.site, problem)
        self.place = self.site.in_batch(self.site.k.fixed(0))
        self.rule = RuleFormula(self.site.k, problem.rule, problem.result, self.accumulator.arguments)
        for name in written:
            self.site.view(name, writable=True)

    def read(self, *names: str) -> list[dict[str, Value]]:
        return self.site.read(names, self.place, {"target": self.number}, True)

    def pointer(self, name: str) -> DevicePointer:
        return self.site.pointer(name, self.place, self.number)

    def write(self, lanes: Sequence[Mapping[str, Value]]) -> None:
        for name in lanes[0]:
            self.site.view(name).write(self.pointer(name), [lane[name] for lane in lanes])


class _Reduction(RunReduction):
    def __init__(self, program: GpuProgram, table: TableOperands, problem: Update) -> None:
        self._update, self._sorted = problem, SortedRuns(program, table)
        moved = ["x", "out", *(() if problem.rule.traits.per_row else problem.mutated)]
        super().__init__(program, table, problem, self._sorted, table.lanes(moved, MOST_LANES))
        self._add_levels()

    def _gradient(self, row: _Row) -> list[Value]:
        row.accumulator.start()
        self._fold_run(row.accumulator, row.number, 0, row.begin, row.end)
        return [total.get()[0] for total in row.accumulator.totals]

    def _launch(self, row: _Row) -> None:
        self._program.launches.append(row.site.k.launch_items(row.threads))

    def add_steps(self) -> None:
        problem = self._update
        row = _Row(self._sorted, problem, self._lanes, written=["out", *problem.mutated])
        old = row.read("out", *problem.rule_inputs)  # on its way while the run is folded
        pairs = zip(self._gradient(row), old, strict=True)
        row.write([row.rule.step(g, lane.__getitem__) for g, lane in pairs])
        self._launch(row)

    def add_row_steps(self) -> None:
        problem, program, runs = self._update, self._program, self._table.total
        ty, state = storage(problem.arithmetic), storage(problem.rule.state)
        squares = program.temporary("squares", runs * self._width * ty.size)
        rates, sums = program.temporary("rates", runs * ty.size), program.temporary("sums", runs * state.size)

        row = _Row(self._sorted, problem, self._lanes)
        own = functools.reduce(operator.add, (g * g for g in self._gradient(row)))
        at = row.begin * row.site.k.size(self._width) + row.site.vector
        _element(row.site, squares, at, ty, writable=True).store(own)
        self._launch(row)

        columns = problem.index_map.columns
        row = _Row(self._sorted, problem, columns)
        site, k = row.site, row.site.k
        site.lanes, width, total = 1, k.size(self._width), k.variable(k.constant(0, ty))
        with k.loop(0, width) as vector:
            total.set(total.get() + _element(site, squares, row.begin * width + vector, ty).load(ty))
        (old,) = row.read(*problem.rule_inputs)
        new_sum, rate = row.rule.row_step(total.get() / k.size(columns).to(ty), old.__getitem__)
        _element(site, sums, row.begin, state, writable=True).store(new_sum)
        _element(site, rates, row.begin, ty, writable=True).store(rate)
        self._launch(row)

        row = _Row(self._sorted, problem, self._lanes, written=["out", "sum"])
        rate, lanes = _element(row.site, rates, row.begin, ty).load(ty), row.read("out")
        pairs = zip(self._gradient(row), lanes, strict=True)
        row.write([{"out": row.rule.moved(g, rate, lane.__getitem__)} for g, lane in pairs])
        new_sum = _element(row.site, sums, row.begin, state).load(state)
        row.pointer("sum").store(new_sum, when=row.site.vector.eq(0))
        self._launch(row)


def _element(
    site: Site, temporary: str, at: Value, ty: ScalarType, *, writable: bool = False
) -> DevicePointer:
    return site.k.buffer(temporary, writable=writable).at(at, ty.size)
