"""The running state of one target row while its links are folded in, in registers or in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.frame import Columns, Frame, Rows
from poolkit.backends.cpu.table.layout import TableLayout
from poolkit.backends.cpu.table.update import update_row
from poolkit.backends.cpu.target import TARGETS
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.table import Link, TableSignature
from poolkit.spec.sizes import CACHE_LINE, round_up


@functools.lru_cache(maxsize=256)
def state_sizes(formula: TableSignature) -> tuple[int, ...]:
    """The bytes that each part of a state takes for one column."""
    return tuple(part.type.size for part in formula.start(VectorEmitter(TARGETS["sse"])))


def _header_bytes(formula: TableSignature, lanes: int) -> int:
    """Room for the count, which leaves the vectors after it aligned."""
    return min(max(formula.number.size, lanes * state_sizes(formula)[0]), CACHE_LINE)


def record_bytes(formula: TableSignature, layout: TableLayout) -> int:
    lanes = layout.signature.lanes
    header = _header_bytes(formula, lanes)
    states = round_up(layout.widest_block, lanes) * sum(state_sizes(formula))
    return header + round_up(states, header)


class RowState:
    """A state for each vector of a row, and the number of links that went into them."""

    def __init__(self, frame: Frame, formula: TableSignature) -> None:
        self.frame, self.formula, self.k = frame, formula, frame.k

    def state(self, columns: Columns) -> State:
        raise NotImplementedError

    def set_state(self, columns: Columns, state: State) -> None:
        raise NotImplementedError

    def count(self) -> Value:
        raise NotImplementedError

    def set_count(self, count: Value) -> None:
        raise NotImplementedError

    def _assign(self, count: Value, state: Callable[[Columns], State]) -> None:
        self.set_count(count)
        for columns in self.frame.columns():
            self.set_state(columns, state(columns))

    def clear(self) -> None:
        self._assign(self.k.index(0), lambda _: self.formula.start(self.k))

    def begin(self, target: Value) -> None:
        """Start on a row of "out"."""
        if self.formula.rule or not self.formula.accumulates:
            self.clear()
            return
        frame = self.frame
        self._assign(self.k.index(0), lambda at: self.formula.resume(self.k, frame.load("out", target, at)))

    def add_links(self, links: Sequence[tuple[Value, Value]], target: Value) -> None:
        """Fold in links, each a number and a source row, in one pass along the row."""
        k, frame, formula = self.k, self.frame, self.formula
        arguments = frame.arguments(formula.argument_types)

        def weighed(columns: Columns | None) -> Iterator[tuple[Link, Rows]]:
            for number, source in links:
                rows: Rows = {"source": source, "target": target}
                factor = formula.factor(k, arguments, frame.link_reader(number, rows, columns))
                yield Link(number, source, factor), rows

        has_heads = "weights" in frame.operands and frame.operands["weights"].has_columns
        for_all_columns = [] if has_heads else list(weighed(None))

        def folded(columns: Columns) -> State:
            state = self.state(columns)
            for link, rows in for_all_columns or weighed(columns):
                state = formula.merge(k, state, formula.lift(k, link, frame.reader(rows, columns)))
            return state

        self._assign(self.count() + len(links), folded)

    def copy(self, other: RowState) -> None:
        self._assign(other.count(), other.state)

    def join(self, earlier: RowState, later: RowState) -> None:
        """Become the fold of two rows, of which this may be one."""
        self._assign(
            earlier.count() + later.count(),
            lambda at: self.formula.merge(self.k, earlier.state(at), later.state(at)),
        )

    def move_onto(self, earlier: RowState, *, is_first: Value) -> None:
        """Add this float sum to that of earlier links, or none yet if `is_first`. Only the error stays."""
        k, formula = self.k, self.formula
        with k.when(is_first):
            earlier.clear()
        earlier.set_count(earlier.count() + self.count())
        self.set_count(k.index(0))
        for columns in self.frame.columns():
            total, error = formula.carry(k, earlier.state(columns), self.state(columns))
            earlier.set_state(columns, total)
            self.set_state(columns, error)

    def finish(self, target: Value) -> None:
        """Store the outputs."""
        frame, formula = self.frame, self.formula
        if formula.rule:
            update_row(frame, formula, target, lambda columns: self.state(columns)[0])
            return
        arguments, count = frame.arguments(formula.argument_types), self.count()
        for columns in frame.columns():
            outputs = formula.finish(self.k, arguments, self.state(columns), count)
            frame.store_outputs(outputs, target, columns)


class Registers(RowState):
    def __init__(self, frame: Frame, formula: TableSignature) -> None:
        super().__init__(frame, formula)
        start, lanes = formula.start(self.k), frame.signature.lanes
        self._count = self.k.variable(self.k.index(0))
        self._states = {columns.number: self.k.variable(start, lanes) for columns in frame.columns()}

    def state(self, columns: Columns) -> State:
        return self._states[columns.number].get()

    def set_state(self, columns: Columns, state: State) -> None:
        self._states[columns.number].set(state)

    def count(self) -> Value:
        return self._count.get()

    def set_count(self, count: Value) -> None:
        self._count.set(count)


class Record(RowState):
    """Number `position` of the records, each of "record_bytes", that start at `origin`."""

    def __init__(self, frame: Frame, formula: TableSignature, origin: Pointer, position: Value | int) -> None:
        super().__init__(frame, formula)
        self.address = origin + self.k.parameter("record_bytes") * position

    def _at(self, columns: Columns) -> Pointer:
        size, lanes = sum(state_sizes(self.formula)), self.frame.signature.lanes
        first = self.address + _header_bytes(self.formula, lanes)
        return first + self.k.index(columns.number) * (lanes * size)

    def state(self, columns: Columns) -> State:
        types = (part.type for part in self.formula.start(self.k))
        return self.k.load_parts(self._at(columns), types, self.frame.signature.lanes)

    def set_state(self, columns: Columns, state: State) -> None:
        self.k.store_parts(self._at(columns), state, self.frame.signature.lanes)

    def count(self) -> Value:
        return self.k.load(self.address, self.formula.number).to(I64)

    def set_count(self, count: Value) -> None:
        self.k.store(self.address, count.to(self.formula.number))


class Running(NamedTuple):
    """A row that sets its float sum aside now and then, so that none grows long. Needs 2 scratch records."""

    recent: RowState
    earlier: Record

    @classmethod
    def of(cls, frame: Frame, formula: TableSignature) -> Running:
        """Call this outside any loop over rows."""
        earlier, spare = (Record(frame, formula, frame.k.scratch, position) for position in (0, 1))
        earlier.set_count(frame.k.index(0))
        return cls(spare if frame.signature.width is None else Registers(frame, formula), earlier)

    def set_aside_if(self, is_due: Value) -> None:
        if self.recent.formula.rounds:
            with self.recent.k.when(is_due, rarely=True):
                self.recent.move_onto(self.earlier, is_first=self.earlier.count().eq(0))

    def add_records(self, count: Value, record_at: Callable[[Value], Record]) -> None:
        """Fold in records, in order."""
        recent = self.recent
        with recent.k.loop(0, count) as step:
            record = record_at(step)
            with recent.k.when(record.count() > 0 if recent.formula.reduction.overwrites else None):
                recent.join(recent, record)
            self.set_aside_if(
                (step % schedule.PIECE_LINKS).eq(schedule.PIECE_LINKS - 1) & (recent.count() > 0)
            )

    def finalize(self) -> RowState:
        """Take back whatever was set aside."""
        recent, k = self.recent, self.recent.k
        if recent.formula.rounds:
            with k.when(self.earlier.count() > 0, rarely=True):
                recent.join(self.earlier, recent)
                self.earlier.set_count(k.index(0))
        return recent
