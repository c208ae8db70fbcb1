"""What happens at each link and at each row of a table operation, whatever loops a back end adds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.formulas.convert import convert, narrow, widen
from poolkit.formulas.emitter import F64, I32, I64, U64, Emitter, Kind, Value, storage
from poolkit.formulas.integers import long_to_float, long_to_integer
from poolkit.formulas.reductions import Extremum, LongTotal, State, Total, is_nan
from poolkit.formulas.windows import both
from poolkit.spec.elements import INT32, INT64, Element
from poolkit.spec.links import Ids
from poolkit.spec.table import Dot, Fold, Reduce, Share

Numbers = Mapping[str, Value]  # one for each entry of `number_kinds`
Reader = Callable[[str], Value]  # loads the named operand at the current link and columns, as it is stored


def named_row(k: Emitter, end: Ids, stored: Value, rows: Value) -> tuple[Value, Value]:
    """The I64 row that an id stands for, and whether it lies inside the table."""
    row = stored.to(I64)
    if end.invalid == "wrap" and stored.kind.is_signed:
        row = k.select(row < 0, row + rows, row)
    return row, row.view(U64) < rows.view(U64)


class Link(NamedTuple):
    number: Value
    source: Value  # the row
    factor: Value | None  # see `Terms.factor`


@dataclass(frozen=True)
class Terms:
    """What folds and inner products have in common: factors and shares, free of sizes and constants."""

    source: Element
    result: Element
    arithmetic: Element
    weights: Element | None
    has_scale: bool
    shares: tuple[Share, ...]

    @property
    def kind(self) -> Kind:
        return storage(self.arithmetic)

    @property
    def number_kinds(self) -> dict[str, Kind]:
        return {"scale": self.kind} if self.has_scale else {}

    def numbers(self, problem: Fold | Dot) -> dict[str, float]:
        """The run-time numbers, by the names in `number_kinds`."""
        return {name: getattr(problem, name) for name in self.number_kinds}

    def factor(self, k: Emitter, numbers: Numbers, read: Reader) -> Value | None:
        """What multiplies a whole link, or None for 1. `read` gives its weight and any per-row share."""
        factor = numbers["scale"] if self.has_scale else None
        if self.weights is not None:
            weight = widen(k, read("weights"), self.weights, self.kind)
            factor = weight if factor is None else factor * weight
        for share in self.shares:
            if share.per_row:
                count = read(share.name).to(self.kind)
                factor = (1 if factor is None else factor) / count
                if share.is_total_weight:
                    factor = k.select(count.eq(0), 0, factor)
        return factor

    def _x(self, k: Emitter, stored: Value, read: Reader) -> Value:
        x = widen(k, stored, self.source, self.kind)
        for share in self.shares:
            if share.name == "means":
                x = x - widen(k, read("means"), share.element, self.kind)
        return x

    def _shared(self, k: Emitter, term: Value, read: Reader, number: Value) -> Value:
        present = None
        for share in self.shares:
            if share.name == "numbers":
                present = both(present, ~is_nan(read("numbers"), share.element))
            elif share.name in ("winners", "kept"):
                winner = read(share.name)
                present = both(present, winner.eq(number.to(winner.kind) if share.name == "winners" else -1))
            elif share.name == "counts" and not share.per_row:
                term = term / read("counts").to(self.kind)
            if share.is_total_weight:
                present = both(present, ~read("counts").eq(0))
        return term if present is None else k.select(present, term, 0)


@dataclass(frozen=True)
class Product(Terms):
    """The arithmetic of a Dot. A link gives its `factor` times the sum of `term` over the columns."""

    target: Element

    @classmethod
    def of(cls, dot: Dot) -> Product:
        return cls(dot.source, dot.result, dot.arithmetic, None, dot.scale != 1, dot.shares, dot.target)

    def term(self, k: Emitter, read: Reader, number: Value) -> Value:
        product = self._x(k, read("x"), read) * widen(k, read("y"), self.target, self.kind)
        return self._shared(k, product, read, number)


@dataclass(frozen=True)
class Folding(Terms):
    """The arithmetic of a Fold, as a monoid: links may be grouped in any way that keeps their order.

    A state is the running value, then any of these: the winner's link number, its source row, and the
    count of terms that were not NaN or the sum of their weights. The kernel counts a row's links itself.
    """

    op: Reduce
    compared: Element
    accumulates: bool
    skipna: bool
    counts_weights: bool
    is_long: bool  # an integer sum that needs 128 bits
    number: Kind  # holds any link's number, and any count of links
    winners: Kind | None
    indices: Kind | None
    counts: Kind | None

    @classmethod
    def of(cls, fold: Fold) -> Folding:
        number = storage(fold.number_element)
        source_rows = max(fold.links.count, *fold.links.row_shape("source"), 0)
        is_long = not fold.arithmetic.is_float and (
            fold.is_scaled
            or INT64.size in (fold.source.size, fold.number_element.size, fold.result.size * fold.accumulates)
            or (fold.op == "mean" and not fold.result.is_float)
        )
        counts_weights = fold.divisor == "weights"
        return cls(
            *(fold.source, fold.result, fold.arithmetic, fold.weights, fold.scale != 1, fold.shares),
            *(fold.op, fold.compared, fold.accumulates, fold.skipna, counts_weights),
            is_long=is_long,
            number=number,
            winners=number if fold.winners else None,
            indices=(I32 if source_rows <= INT32.highest else I64) if fold.indices else None,
            counts=storage(fold.count_element) if fold.counts or fold.skipna or counts_weights else None,
        )

    @property
    def selects(self) -> bool:
        return self.op in ("max", "min", "set")

    @property
    def rounds(self) -> bool:
        """Whether a long run of merges loses accuracy, and so must be done in blocks."""
        return not self.selects and self.arithmetic.is_float

    @property
    def number_kinds(self) -> dict[str, Kind]:
        fill = {} if self.accumulates else {"fill": F64 if self.result.is_float else storage(self.result)}
        return super().number_kinds | fill

    @property
    def _carries_count(self) -> bool:
        return self.skipna or self.counts_weights

    @property
    def _positions(self) -> list[Kind]:
        return [kind for kind in (self.winners, self.indices) if kind]

    @property
    def _extremum(self) -> Extremum:
        """It carries the first of the positions. Old contents have none, yet must win their ties."""
        return Extremum(
            self.compared, self.op == "max", next(iter(self._positions), None), not self.accumulates
        )

    def _total(self, element: Element) -> Total | LongTotal:
        return LongTotal(element) if self.is_long else Total(element, self.kind)

    def _selection(self, k: Emitter, stored: Value, positions: list[Value]) -> State:
        if self.op == "set":
            return (stored, *positions)
        return (*self._extremum.lift(k, stored, *positions[:1]), *positions[1:])

    def _no_positions(self, k: Emitter) -> list[Value]:
        return [k.constant(-1, kind) for kind in self._positions]

    def start(self, k: Emitter) -> State:
        """The state of no links."""
        if self.op == "set":
            state: State = (k.constant(0, storage(self.compared)), *self._no_positions(k))
        elif self.selects:
            state = (*self._extremum.start(k), *self._no_positions(k)[1:])
        elif self.accumulates and self.rounds:
            state = (k.constant(-0.0, self.kind),)  # adding +0.0 would change a row of -0.0
        else:
            state = self._total(self.source).start(k)
        return (*state, k.constant(0, self.counts)) if self._carries_count and self.counts else state

    def resume(self, k: Emitter, old: Value) -> State:
        """The state that the old contents of `out` stand for."""
        if self.selects:
            return self._selection(k, old, self._no_positions(k))
        return self._total(self.result).lift(k, old)

    def lift(self, k: Emitter, link: Link, read: Reader) -> State:
        """The state of one link."""
        x = read("x")
        if self.selects:
            stored = x
            if link.factor is not None:
                stored = narrow(k, widen(k, x, self.source, self.kind) * link.factor, self.compared)
            elif self.source != self.compared:
                stored = convert(k, x, self.source, self.compared)
            named = ((link.number, self.winners), (link.source, self.indices))
            state = self._selection(k, stored, [position.to(kind) for position, kind in named if kind])
        elif link.factor is None and not self.shares:
            state = self._total(self.source).lift(k, x)
        else:
            term = self._x(k, x, read)
            term = self._shared(k, term if link.factor is None else term * link.factor, read, link.number)
            state = self._total(self.arithmetic).lift(k, term)
        if not (self._carries_count and self.counts):
            return state
        weight = link.factor if self.counts_weights else None
        state = (*state, k.constant(1, self.counts) if weight is None else weight)
        if not self.skipna:
            return state
        missing = is_nan(x, self.source)
        return tuple(k.choose(missing, *parts) for parts in zip(self.start(k), state, strict=True))

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        """Under "set", `later` must hold at least one link."""
        if self.op == "set":
            return later
        counted: State = ()
        if self._carries_count:
            counted, earlier, later = (earlier[-1] + later[-1],), earlier[:-1], later[:-1]
        if not self.selects:
            return (*self._total(self.source).merge(k, earlier, later), *counted)
        if len(self._positions) < 2:
            return (*self._extremum.merge(k, earlier, later), *counted)
        merged = self._extremum.merge(k, earlier[:-1], later[:-1])
        return (*merged, k.select(merged[-1].eq(later[-2]), later[-1], earlier[-1]), *counted)

    def carry(self, k: Emitter, earlier: State, later: State) -> tuple[State, State]:
        """`merge` for a float sum, and a fresh state that holds what it rounded away (Kahan)."""
        merged, fresh = self.merge(k, earlier, later), list(self.start(k))
        for part, total in enumerate(merged):
            if total.kind.is_float:
                lost = (earlier[part] - total) + later[part]
                fresh[part] = k.select((abs(lost) > 0) & (abs(lost) < math.inf), lost, fresh[part])
        return merged, tuple(fresh)

    def finish(self, k: Emitter, numbers: Numbers, state: State, links: Value) -> dict[str, Value]:
        """The values to store, by output name, for a row of `links` (an I64) links.

        Some of the names may not be outputs. A row that accumulates and has no links is best left alone.
        """
        count = links
        if self._carries_count:
            count, state = state[-1], state[:-1]
        out = self._stored(k, state, count)
        if not self.accumulates:
            fill = narrow(k, numbers["fill"], self.result) if self.result.is_float else numbers["fill"]
            # Weights that cancel leave a mean without a value, but not a sum.
            out = k.select((links if self.counts_weights and self.op == "sum" else count).eq(0), fill, out)
        outputs = {"out": out}
        if self.winners:
            outputs["winners"] = state[-len(self._positions)]
        if self.indices:
            outputs["indices"] = state[-1].to(I64)
        if self.counts:
            outputs["counts"] = count.to(self.counts)
        return outputs

    def _stored(self, k: Emitter, state: State, count: Value) -> Value:
        if self.selects:
            return convert(k, state[0], self.compared, self.result)
        divisor = None
        if self.op == "mean":
            divisor = count if self.counts_weights else k.maximum(count, 1)
        if self.is_long and not self.result.is_float:
            return long_to_integer(k, state, None if divisor is None else divisor.to(I64), self.result)
        if self.is_long:
            whole = None if divisor is None else divisor.to(I64)
            return narrow(k, long_to_float(k, state, whole, self.result), self.result)
        total = state[0]
        if divisor is not None:
            total = total if total.kind.is_float else total.to(F64)
            total = total / divisor.to(total.kind)
        return narrow(k, total, self.result)
