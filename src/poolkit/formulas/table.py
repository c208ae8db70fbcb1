"""What happens at each link and at each row of a table operation, whatever loops a back end adds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from poolkit.formulas.convert import convert, narrow, widen
from poolkit.formulas.emitter import F64, I32, I64, U64, Emitter, ScalarType, Value, storage
from poolkit.formulas.integers import long_to_float, long_to_integer
from poolkit.formulas.monoids import Extremum, LongTotal, State, Total, is_nan
from poolkit.formulas.windows import both, stored_argument
from poolkit.spec.dtypes import INT32, INT64, DType
from poolkit.spec.index_map import Ids, Side
from poolkit.spec.reduction import ReductionTraits, reduction_named
from poolkit.spec.table import Dot, GatherScatter, MaskOrDivisor
from poolkit.spec.update import Rule, Update

Arguments = Mapping[str, Value]  # one for each entry of `argument_types`
Reader = Callable[[str], Value]  # loads the named operand at the current link and columns, as it is stored


# The fields of a TableSignature that are its problem's own.
_COPIED = ("source", "result", "arithmetic", "weights", "factors", "op", "compared", "accumulates", "skipna")


def long_quotient(k: Emitter, total: State, divisor: Value | None, result: DType) -> Value:
    """A `LongTotal` over a whole number, rounded once and ready to store."""
    if result.is_float:
        return narrow(k, long_to_float(k, total, divisor, result), result)
    return long_to_integer(k, total, divisor, result)


def named_row(k: Emitter, end: Ids, stored: Value, rows: Value) -> tuple[Value, Value]:
    """The I64 row that an id stands for, and whether it lies inside the table."""
    row = stored.to(I64)
    if end.invalid == "wrap" and stored.type.is_signed:
        row = k.select(row < 0, row + rows, row)
    return row, row.view(U64) < rows.view(U64)


class Link(NamedTuple):
    number: Value
    source: Value  # the row
    factor: Value | None  # see `Terms.factor`


@dataclass(frozen=True)
class Terms:
    """What folds and inner products have in common: factors and shares, free of sizes and constants."""

    source: DType
    result: DType
    arithmetic: DType
    weights: DType | None
    has_scale: bool
    factors: tuple[MaskOrDivisor, ...]

    @property
    def type(self) -> ScalarType:
        return storage(self.arithmetic)

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        return {"scale": self.type} if self.has_scale else {}

    def arguments(self, problem: GatherScatter | Dot) -> dict[str, float]:
        """The runtime arguments, by the names in `argument_types`."""
        return {name: getattr(problem, name) for name in self.argument_types}

    def factor(self, k: Emitter, arguments: Arguments, read: Reader) -> Value | None:
        """What multiplies a whole link, or None for 1. `read` gives its weight and any per-row mask or
        divisor.
        """
        factor = arguments["scale"] if self.has_scale else None
        if self.weights is not None:
            weight = widen(k, read("weights"), self.weights, self.type)
            factor = weight if factor is None else factor * weight
        for each in self.factors:
            if each.per_row:
                count = read(each.name).to(self.type)
                factor = (1 if factor is None else factor) / count
                if each.is_total_weight:
                    factor = k.select(count.eq(0), 0, factor)
        return factor

    def _x(self, k: Emitter, stored: Value, read: Reader) -> Value:
        x = widen(k, stored, self.source, self.type)
        for each in self.factors:
            if each.name == "means":
                x = x - widen(k, read("means"), each.dtype, self.type)
        return x

    def _unmasked(self, read: Reader, side: Side) -> Value | None:
        """Where the masks at one end let a link count. None if there are none."""
        present = None
        for each in self.factors:
            if each.is_mask and each.side == side:
                mask = read(each.name)
                present = both(present, mask.ne(0) if each.name == "where" else mask.eq(0))
        return present

    def _shared(self, k: Emitter, term: Value, read: Reader, number: Value) -> Value:
        present = self._unmasked(read, "target")
        if shares := [each for each in self.factors if each.statistic]:
            statistic = reduction_named(shares[0].statistic, "table").table_signature
            term = statistic.shared(k, term, shares, read, number)
        for each in self.factors:
            if each.name == "not_nan":
                present = both(present, ~is_nan(read("not_nan"), each.dtype))
            elif each.name in ("winners", "kept"):
                winner = read(each.name)
                present = both(present, winner.eq(number.to(winner.type) if each.name == "winners" else -1))
            elif each.name == "counts" and not each.per_row:
                term = term / read("counts").to(self.type)
            if each.is_total_weight:
                present = both(present, ~read("counts").eq(0))
        return term if present is None else k.select(present, term, 0)


@dataclass(frozen=True)
class Product(Terms):
    """The arithmetic of a Dot. A link gives its `factor` times the sum of `term` over the columns."""

    target: DType

    @classmethod
    def of(cls, dot: Dot) -> Product:
        return cls(dot.source, dot.result, dot.arithmetic, None, dot.scale != 1, dot.factors, dot.target)

    def term(self, k: Emitter, read: Reader, number: Value) -> Value:
        product = self._x(k, read("x"), read) * widen(k, read("y"), self.target, self.type)
        term, present = self._shared(k, product, read, number), self._unmasked(read, "source")
        return term if present is None else k.select(present, term, 0)


@dataclass(frozen=True)
class TableSignature(Terms):
    """The arithmetic of a GatherScatter, as a monoid: links may be grouped in any way that keeps their order.

    A state is the running value, then any of these: the winner's link number, its source row, and the
    count of terms that were present or the sum of their weights. The kernel counts a row's links itself.
    """

    op: str
    compared: DType
    accumulates: bool
    skipna: bool
    has_gaps: bool
    counts_weights: bool
    is_long: bool  # an integer sum that needs 128 bits
    number: ScalarType  # holds any link's number, and any count of links
    winners: ScalarType | None
    indices: ScalarType | None
    counts: ScalarType | None
    rule: Rule | None  # an optimiser's, which takes the place of `resume` and `finish`

    @classmethod
    def of(cls, problem: GatherScatter) -> TableSignature:
        number = storage(problem.number_dtype)
        source_rows = max(problem.index_map.count, *problem.index_map.row_shape("source"), 0)
        is_long = not problem.arithmetic.is_float and (
            problem.is_scaled
            or INT64.size
            in (problem.source.size, problem.number_dtype.size, problem.result.size * problem.accumulates)
            or (problem.reduction.divides and not problem.result.is_float)
        )
        counts_weights = problem.divisor == "weights"
        kind: type[TableSignature] = problem.reduction.table_signature or cls
        has_counts = problem.counts or problem.has_gaps or counts_weights
        return kind(
            **{name: getattr(problem, name) for name in _COPIED},
            has_scale=problem.scale != 1,
            has_gaps=problem.has_gaps,
            counts_weights=counts_weights,
            is_long=is_long,
            rule=problem.rule if isinstance(problem, Update) else None,
            number=number,
            winners=number if problem.winners else None,
            indices=(I32 if source_rows <= INT32.highest else I64) if problem.indices else None,
            counts=storage(problem.count_dtype) if has_counts else None,
        )

    @property
    def reduction(self) -> type[ReductionTraits]:
        return reduction_named(self.op, "table")

    @property
    def selects(self) -> bool:
        return self.reduction.selects

    @property
    def rounds(self) -> bool:
        """Whether a long run of merges loses accuracy, and so must be done in blocks."""
        return not self.selects and self.arithmetic.is_float

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        fill = {} if self.accumulates else {"fill": F64 if self.result.is_float else storage(self.result)}
        return (
            super().argument_types | fill | dict.fromkeys(self.rule.constants if self.rule else (), self.type)
        )

    @property
    def _carries_count(self) -> bool:
        return (self.has_gaps and not self.accumulates) or self.counts_weights

    @property
    def _positions(self) -> list[ScalarType]:
        return [ty for ty in (self.winners, self.indices) if ty]

    @property
    def _extremum(self) -> Extremum:
        """It carries the first of the positions. Old contents have none, yet must win their ties."""
        return Extremum(
            self.compared, self.reduction.largest, next(iter(self._positions), None), not self.accumulates
        )

    def _total(self, dtype: DType) -> Total | LongTotal:
        return LongTotal(dtype) if self.is_long else Total(dtype, self.type)

    def _selection(self, k: Emitter, stored: Value, positions: list[Value]) -> State:
        if self.reduction.overwrites:
            return (stored, *positions)
        return (*self._extremum.lift(k, stored, *positions[:1]), *positions[1:])

    def _no_positions(self, k: Emitter) -> list[Value]:
        return [k.constant(-1, ty) for ty in self._positions]

    def start(self, k: Emitter) -> State:
        """The state of no links."""
        if self.reduction.overwrites:
            state: State = (k.constant(0, storage(self.compared)), *self._no_positions(k))
        elif self.selects:
            state = (*self._extremum.start(k), *self._no_positions(k)[1:])
        elif self.accumulates and self.rounds:
            state = (k.constant(-0.0, self.type),)  # adding +0.0 would change a row of -0.0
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
                stored = narrow(k, widen(k, x, self.source, self.type) * link.factor, self.compared)
            elif self.source != self.compared:
                stored = convert(k, x, self.source, self.compared)
            named = ((link.number, self.winners), (link.source, self.indices))
            state = self._selection(k, stored, [position.to(ty) for position, ty in named if ty])
        elif link.factor is None and not self.factors:
            state = self._total(self.source).lift(k, x)
        else:
            term = self._x(k, x, read)
            term = self._shared(k, term if link.factor is None else term * link.factor, read, link.number)
            state = self._total(self.arithmetic).lift(k, term)
        if self._carries_count and self.counts:
            weight = link.factor if self.counts_weights else None
            state = (*state, k.constant(1, self.counts) if weight is None else weight)
        return self._unless_absent(k, state, x, read)

    def present(self, x: Value, read: Reader) -> Value | None:
        """Where a link's element takes part. None if everywhere."""
        return both(self._unmasked(read, "source"), ~is_nan(x, self.source) if self.skipna else None)

    def _unless_absent(self, k: Emitter, state: State, x: Value, read: Reader) -> State:
        if (present := self.present(x, read)) is None:
            return state
        return tuple(k.choose(present, *parts) for parts in zip(state, self.start(k), strict=True))

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        """Under "set", `later` must hold at least one link."""
        if self.reduction.overwrites:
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
            if total.type.is_float:
                lost = (earlier[part] - total) + later[part]
                fresh[part] = k.select((abs(lost) > 0) & (abs(lost) < math.inf), lost, fresh[part])
        return merged, tuple(fresh)

    def finish(self, k: Emitter, arguments: Arguments, state: State, links: Value) -> dict[str, Value]:
        """The values to store, by output name, for a row of `index_map` (an I64) links.

        Some of the names may not be outputs. A row that accumulates and has no links is best left alone.
        """
        count = links
        if self._carries_count:
            count, state = state[-1], state[:-1]
        out = self._stored(k, state, count)
        if not self.accumulates:
            fill = stored_argument(k, arguments["fill"], self.result)
            # Weights that cancel leave a mean without a value, but not a sum.
            terms = links if self.counts_weights and not self.reduction.divides else count
            out = k.select(terms.eq(0), fill, out)
        outputs = {"out": out}
        if self.winners:
            outputs["winners"] = state[-len(self._positions)]
        if self.indices:
            outputs["indices"] = state[-1].to(I64)
        # A mean's derivative reads an operand of this name, and must not write it.
        if self.counts and all(each.name != "counts" for each in self.factors):
            outputs["counts"] = count.to(self.counts)
        return outputs

    def _stored(self, k: Emitter, state: State, count: Value) -> Value:
        if self.selects:
            return convert(k, state[0], self.compared, self.result)
        divisor = None
        if self.reduction.divides:
            divisor = count if self.counts_weights else k.maximum(count, 1)
        if self.is_long:
            return long_quotient(k, state, None if divisor is None else divisor.to(I64), self.result)
        total = state[0]
        if divisor is not None:
            total = total if total.type.is_float else total.to(F64)
            total = total / divisor.to(total.type)
        return narrow(k, total, self.result)
