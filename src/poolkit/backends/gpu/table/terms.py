"""A gather-scatter's arithmetic in one kernel: a thread's running totals, one for each of its columns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition, StateVariable, both
from poolkit.backends.gpu.table.operands import LinkIndex, Site
from poolkit.formulas.emitter import F32, F64, I32, I64, ScalarType, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.table import Link, TableSignature
from poolkit.spec.index_map import Identity
from poolkit.spec.table import GatherScatter
from poolkit.spec.update import Update


def state_types(problem: GatherScatter) -> list[ScalarType]:
    return [part.type for part in TableSignature.of(problem).start(Builder("unused", 1, I32, {}))]


def launch_arguments(k: Builder, formula: TableSignature, problem: GatherScatter) -> dict[str, Value]:
    types = formula.argument_types
    if types.get("fill") == F64 and problem.result.size <= 4:
        types["fill"] = F32  # a device may have no float64
    return k.arguments(formula.arguments(problem), types)


@dataclass(frozen=True)
class Loaded:
    """A link whose operands are on their way."""

    place: LinkIndex
    source: Value
    exists: Condition
    lanes: Sequence[Mapping[str, Value]]


class RowAccumulator:
    def __init__(self, site: Site, problem: GatherScatter) -> None:
        self.site, self.k, self.problem, self.formula = site, site.k, problem, TableSignature.of(problem)
        self.arguments = launch_arguments(site.k, self.formula, problem)
        unlinked = {*problem.index_map.inputs, *(problem.rule_inputs if isinstance(problem, Update) else ())}
        self._operands = [name for name in problem.inputs if name not in unlinked]

    def start(self) -> None:
        self.totals = [StateVariable(self.k, self.formula.start(self.k)) for _ in range(self.site.lanes)]
        self.links = self.k.variable(self.k.fixed(0))

    def load(self, places: Sequence[tuple[LinkIndex, Condition]], target: Value) -> list[Loaded]:
        """All ids first and then all rows, so that each group of loads is in flight together.

        Every place must be a real link. Even one that is not wanted is read: compilers move a guarded load
        down to the sum under the same guard, and then each load waits for the one before.
        """
        sources = [(place, when, *self.site.row("source", place, True)) for place, when in places]
        has_rows = self.site.table.rows("source") > 0
        return [
            replace(self.load_from(place, row, has_rows, target), exists=both(when, exists))
            for place, when, row, exists in sources
        ]

    def load_from(self, place: LinkIndex, source: Value, exists: Condition, target: Value) -> Loaded:
        lanes = self.site.read(self._operands, place, {"source": source, "target": target}, exists)
        return Loaded(place, source, exists, lanes)

    def add_link(self, link: Loaded) -> None:
        k, formula = self.k, self.formula
        source = link.place.number if isinstance(self.problem.index_map.source, Identity) else link.source
        weighed = link.lanes if self.problem.index_map.head_axes else link.lanes[:1]
        factors = [formula.factor(k, self.arguments, lane.__getitem__) for lane in weighed]
        states = [
            formula.lift(k, Link(link.place.number, source, factor), lane.__getitem__)
            for lane, factor in zip(link.lanes, itertools.cycle(factors))
        ]
        self.add(states, k.fixed(1), link.exists)

    def add(self, states: Sequence[State], links: Value, when: Condition) -> None:
        """Take in the states of later links. `when` may hold only if there is at least one."""
        k = self.k
        for total, state in zip(self.totals, states, strict=True):
            old = total.get()
            new = self.formula.merge(k, old, state)
            total.set([k.where(when, *parts) for parts in zip(new, old, strict=True)])
        self.links.set(self.links.get() + k.where(when, links, 0))

    def read_old(self, place: LinkIndex, row: Value, when: Condition = True) -> list[Value] | None:
        for name in self.problem.outputs:
            self.site.view(name, writable=True)
        if not self.problem.accumulates:
            return None
        return [lane["out"] for lane in self.site.read(["out"], place, {"target": row}, when)]

    def finish(
        self, place: LinkIndex, row: Value, old: Sequence[Value] | None, when: Condition = True
    ) -> None:
        k, site, formula, links = self.k, self.site, self.formula, self.links.get()
        states = [total.get() for total in self.totals]
        for lane, before in enumerate(old or ()):
            states[lane] = formula.merge(k, formula.resume(k, before), states[lane])
        results = [formula.finish(k, self.arguments, state, links.to(I64)) for state in states]
        for name in self.problem.outputs:
            values, pointer = [result[name] for result in results], site.pointer(name, place, row)
            if name == "counts" and self.problem.counts_per_row:
                pointer.store(values[0], when=both(when, *(column.eq(0) for column in site.columns)))
            else:
                is_changed = links > 0 if name == "out" and old is not None else True
                site.view(name).write(pointer, values, when=both(when, is_changed))
