"""Table operations and their derivatives. Two problems cover them all, to any order."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from poolkit.spec.classes import length_class
from poolkit.spec.dtypes import FLOAT64, INT32, INT64, UINT64, DType, derivative_dtype, work_dtype
from poolkit.spec.index_map import Identity, Ids, IndexMap, Side
from poolkit.spec.problem import SEED, ArraySpec, Checking, Order, Problem, Step
from poolkit.spec.reduction import ReductionTraits, reduction_named

_ROUNDED_BELOW = 1 << 30  # rounding must not call for a wider type of link number


@dataclass(frozen=True)
class MaskOrDivisor:
    """An input, read at one end of each link, that says how much of the link counts.

    where:   the link counts only where the value is not 0.
    hidden:  only where it is 0, as in a masked array's mask.
    winners: only where the value is its own number.
    kept:    only where the value is -1 (the winners of an update, where the old contents stayed).
    not_nan: only where the value is not NaN.
    counts:  the link's term is divided by the value. A float is a sum of weights, and where it is 0 the
             link does not count.
    means:   the value is subtracted from `x` before anything else.

    Where a link does not count, not even a NaN passes along it. All but the first two serve derivatives, as
    do a statistic's records and "elements", from which that statistic finds each link's share.
    """

    name: str
    side: Side
    dtype: DType
    per_row: bool = False
    statistic: str = ""  # the reduction whose share reads this

    @property
    def is_mask(self) -> bool:
        return self.name in ("where", "hidden")

    @property
    def holds_elements(self) -> bool:
        return bool(self.statistic) and self.name in ("elements", "not_nan")

    @property
    def is_total_weight(self) -> bool:
        return self.name == "counts" and self.dtype.is_float

    def reversed(self) -> MaskOrDivisor:
        return replace(self, side="source" if self.side == "target" else "target")


class TableProblem(Problem):
    """Work along links. Back ends check ids and offsets, since Python may be unable to read them."""

    index_map: IndexMap
    factors: tuple[MaskOrDivisor, ...]
    scale: float

    @property
    def sides(self) -> dict[str, Side]:
        """The side of each operand that has rows. The others are ids, offsets, or one value a link."""
        return {factor.name: factor.side for factor in self.factors}

    @property
    @abstractmethod
    def arithmetic(self) -> DType: ...

    @property
    def lengths(self) -> dict[str, int]:
        return self.index_map.lengths

    @property
    def constants(self) -> dict[str, float]:
        return {"scale": float(self.scale) if self.arithmetic.is_float else int(self.scale)}

    def _changed(self, arguments: Mapping[str, Any]) -> Self:
        constants = {name: value for name, value in arguments.items() if name not in self.lengths}
        return replace(self, index_map=self.index_map.resized(arguments), **constants)  # type: ignore[type-var]

    def batched(self, count: int) -> Self:
        return replace(self, index_map=self.index_map.batched(count))  # type: ignore[type-var]

    def checking(self, check: Checking) -> Self:
        return replace(self, index_map=replace(self.index_map, check=check))  # type: ignore[type-var]

    @property
    def fixed(self) -> frozenset[str]:
        index_map, lengths = self.index_map, self.lengths
        most = index_map.resized({name: length_class(length) for name, length in lengths.items()})
        if max(most.count, most.rows("source"), most.rows("target")) >= _ROUNDED_BELOW:
            return frozenset(lengths)
        # A padding row was checked against the table's length, and may have been counted from its end.
        ends = {"source.rows": index_map.source, "target.rows": index_map.target}
        padded = (
            name
            for name, end in ends.items()
            if isinstance(end, Ids) and (end.ignored, end.frozen) != (None, None)
        )
        return super().fixed.union(padded)

    @property
    def _routing(self) -> dict[str, ArraySpec]:
        """The inputs that every problem here ends with."""
        return self.index_map.inputs | {
            factor.name: self.index_map.array(factor.side, factor.dtype, per_row=factor.per_row)
            for factor in self.factors
        }

    @property
    def _elements(self) -> dict[str, str]:
        """The input, if any, that makes this derivative depend on its statistic's own operand."""
        return {factor.name: factor.statistic for factor in self.factors if factor.holds_elements}

    @property
    def _means(self) -> tuple[str, ...]:
        return tuple(factor.name for factor in self.factors if factor.name == "means")

    @property
    def _total_weights(self) -> list[DType]:
        return [factor.dtype for factor in self.factors if factor.is_total_weight]

    def _refuse_second_derivatives(self, names: Collection[str]) -> None:
        """A weighted mean's derivatives take its sums of weights for constants, which holds only once.

        PyTorch and JAX therefore differentiate it as a quotient; see `frameworks.weighted_mean`.
        """
        for op in (op for name, op in self._elements.items() if name in names):
            raise TypeError(
                f"reduce={op!r} has no second derivative. "
                f"Write it as {reduction_named(op, 'table').spelled_out}."
            )
        moving = ("x", "means") if self._means else ("weights",) if self._total_weights else ()
        if any(name in moving for name in names):
            raise TypeError(
                "a weighted mean's gradient from poolkit.vjp cannot be differentiated again. "
                "Use PyTorch's or JAX's own derivatives of the mean."
            )


@dataclass(frozen=True)
class GatherScatter(TableProblem):
    """Each row of `out` reduces, in link order, the terms `scale * weights[i] * x[source row]` of its links.

    Under "max" and "min" the first extreme wins, or the last NaN; under "set" the last link wins. An element
    that no link reaches is `fill`, and its index and winner are -1. If the gather-scatter `accumulates`, the
    old contents of `out` come before every link instead, with -1 as their number.

    With the divisor "weights" a link counts as its weight rather than as 1, both in a mean and in the
    output "counts". A mean whose weights add up to 0 is then `fill`.
    """

    index_map: IndexMap = field()
    op: str  # the name of a reduction
    source: DType
    result: DType
    weights: DType | None = None
    scale: float = 1
    accumulates: bool = False  # never with "mean", `skipna` or `indices`
    skipna: bool = False
    fill: float = field(default=0, compare=False)
    factors: tuple[MaskOrDivisor, ...] = ()  # but for masks, only with a "sum" that does not accumulate
    indices: bool = False  # also give the winner's source row, as int64
    winners: bool = False  # also give the winner's link number
    counts: bool = False  # also give the number of terms; see `counts_per_row`
    into: bool = False  # `out` is the caller's, so a bad id must be found before anything is written
    divisor: Literal["count", "weights"] = "count"  # "weights" needs weights, and a scale of 1
    ddof: float = 0
    records: bool = False  # also give a statistic's `table_records`
    _spelled: str = field(init=False, repr=False)  # compares where numbers would not: NaN and -0.0

    def __post_init__(self) -> None:
        reduction_named(self.op, "table")
        object.__setattr__(self, "_spelled", repr((self.fill, self.scale)))

    @property
    def reduction(self) -> type[ReductionTraits]:
        return reduction_named(self.op, "table")

    @property
    def constants(self) -> dict[str, float]:
        fill = {"fill": float(self.fill) if self.result.is_float else int(self.fill)}
        return (
            super().constants
            | fill
            | {name: float(getattr(self, name)) for name in self.reduction.parameters}
        )

    @property
    def fixed(self) -> frozenset[str]:
        return super().fixed.union(["fill"] * self.result.is_narrow_float)  # its range was checked

    @property
    def selects(self) -> bool:
        return self.reduction.selects

    @property
    def is_statistic(self) -> bool:
        """Neither a sum nor a selection. It has no weights or scale, and does not accumulate."""
        return self.reduction.table_signature is not None

    @property
    def masks(self) -> tuple[MaskOrDivisor, ...]:
        """The factors that leave out elements of `x`, which then are not counted either."""
        return tuple(factor for factor in self.factors if factor.is_mask and factor.side == "source")

    @property
    def has_gaps(self) -> bool:
        """Whether the columns of a row can have different numbers of terms."""
        return self.skipna or bool(self.masks)

    @property
    def record_dtypes(self) -> dict[str, DType]:
        return self.reduction.table_records(self.source, self.arithmetic, self.number_dtype)

    @property
    def is_scaled(self) -> bool:
        return self.weights is not None or self.scale != 1

    @property
    def is_copy(self) -> bool:
        """Whether this is a plain gather, which moves bits and needs no arithmetic."""
        plain = not (self.is_scaled or self.accumulates or self.skipna or self.factors or self.fill)
        alone = isinstance(self.index_map.target, Identity) and len(self.outputs) == 1
        return plain and alone and self.source == self.result

    @property
    def checks_first(self) -> bool:
        return self.into or self.accumulates

    @property
    def arithmetic(self) -> DType:
        """The type that terms are scaled and summed in. Integers stay exact wherever all factors are."""
        factors = [self.source] if self.weights is None else [self.source, self.weights]
        if self.divisor == "weights":  # only their ratios matter, so weights must not leave the range
            floats = [dtype for dtype in factors if dtype.is_float]
            return work_dtype(self.source, self.result, *floats) if floats else FLOAT64
        if self.accumulates:
            factors.append(self.result)
        divides = self.is_statistic or any(each.name == "counts" or each.statistic for each in self.factors)
        whole = self.scale % 1 == 0 and abs(self.scale) <= INT64.highest
        if divides or not whole or any(dtype.is_float for dtype in factors):
            return work_dtype(self.source, self.result, *self._total_weights)
        unsigned = self.scale >= 0 and all(dtype.family != "signed" for dtype in factors)
        return UINT64 if unsigned else INT64

    @property
    def compared(self) -> DType:
        """The type that a selecting gather-scatter rounds its terms to and compares them in."""
        return self.result if self.accumulates or self.is_scaled else self.source

    @property
    def number_dtype(self) -> DType:
        """The type of link numbers."""
        return INT32 if self.index_map.count <= INT32.highest else INT64

    @property
    def counts_per_row(self) -> bool:
        """Whether all columns of a row have the same count. If not, each has its own."""
        return not (self.has_gaps or (self.divisor == "weights" and self.index_map.head_axes))

    @property
    def count_dtype(self) -> DType:
        return self.arithmetic if self.divisor == "weights" else self.number_dtype

    @property
    def sides(self) -> dict[str, Side]:
        sides: dict[str, Side] = {"x": "source"}
        return sides | super().sides | dict.fromkeys(self.outputs, "target")

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        inputs = {"x": self.index_map.array("source", self.source)}
        if self.weights is not None:
            inputs["weights"] = self.index_map.per_head(self.weights)
        return inputs | self._routing

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        outputs = {"out": self.index_map.array("target", self.result)}
        if self.indices:
            outputs["indices"] = self.index_map.array("target", INT64)
        if self.winners:
            outputs["winners"] = self.index_map.array("target", self.number_dtype)
        if self.counts:
            outputs["counts"] = self.index_map.array("target", self.count_dtype, per_row=self.counts_per_row)
        if self.records:
            outputs |= {
                name: self.index_map.array("target", dtype) for name, dtype in self.record_dtypes.items()
            }
        return outputs

    @property
    def updates(self) -> bool:
        return self.accumulates

    def result_order(self, order: Order) -> Order:
        return self.index_map.target_order(order)

    @property
    def differentiable(self) -> tuple[str, ...]:
        """Here "out" stands for the old contents of `out`."""
        return ("x", *self._weights, *["out"] * self.accumulates, *self._means, *self._elements)

    @property
    def _weights(self) -> list[str]:
        return [] if self.weights is None else ["weights"]

    @property
    def _has_rivals(self) -> bool:
        """Whether a link can lose to another, or to the old contents."""
        return self.selects and (self.accumulates or not isinstance(self.index_map.target, Identity))

    def recording(self, names: Collection[str]) -> Self:
        self._refuse_second_derivatives(names)
        counts = self.counts or self.reduction.divides
        return replace(self, winners=self._has_rivals, counts=counts, records=self.is_statistic)

    def _saved(self, name: str) -> dict[str, MaskOrDivisor]:
        """The masks and divisors of this gather-scatter's derivatives for one operand, by the operand that
        each is read from.
        """
        if self._has_rivals:
            return {"winners": MaskOrDivisor("winners", "target", self.number_dtype)}
        saved: dict[str, MaskOrDivisor] = {factor.name: factor for factor in self.factors}
        if self.skipna:
            saved["x"] = MaskOrDivisor("not_nan", "source", self.source)
        if self.is_statistic:
            if self.reduction.shares_vary:
                elements = "not_nan" if self.skipna else "elements"
                saved["x"] = MaskOrDivisor(elements, "source", self.source, statistic=self.op)
            for record, dtype in self.record_dtypes.items():
                saved[record] = MaskOrDivisor(record, "target", dtype, statistic=self.op)
        if self.reduction.divides:
            saved["counts"] = MaskOrDivisor("counts", "target", self.count_dtype, per_row=self.counts_per_row)
        if name == "weights" and self.divisor == "weights":  # a weight pulls the mean towards its row
            if not self.result.is_float:
                raise TypeError(f"a mean in {self.result} has no gradient for its weights. Use a float out.")
            saved["out"] = MaskOrDivisor("means", "target", self.result)
        return saved

    def _linear(self, name: str, source: DType, result: DType, weights: DType | None) -> GatherScatter:
        """The sum that this gather-scatter amounts to for one operand, once its winners and counts are
        known.
        """
        factors = (*self._saved(name).values(),)
        linear = GatherScatter(self.index_map, "sum", source, result, weights, self.scale, factors=factors)
        return linear.checking("none")

    def _sources(self, name: str, *first: str) -> tuple[str, ...]:
        return (*first, *self.index_map.inputs, *self._saved(name))

    def _through_old_contents(self, seed: DType) -> Step:
        same_rows = replace(
            self.index_map, shape=self.index_map.row_shape("target"), source=Identity(), target=Identity()
        )
        kept = (MaskOrDivisor("kept", "target", self.number_dtype),) * self.selects
        problem = GatherScatter(same_rows, "sum", seed, derivative_dtype(self.result, seed), factors=kept)
        return Step(problem, (SEED, *["winners"] * self.selects))

    def gradient(self, name: str, seed: DType) -> Step:
        if name == "out":
            return self._through_old_contents(seed)
        if name == "weights":
            assert self.weights is not None
            factors = (*self._saved(name).values(),)
            problem = Dot(
                self.index_map, self.source, seed, derivative_dtype(self.weights, seed), self.scale, factors
            )
            return Step(problem.checking("none"), self._sources(name, "x", SEED))
        backward = self._linear(name, seed, derivative_dtype(self.source, seed), self.weights).reversed()
        return Step(backward, (SEED, *self._weights, *backward.index_map.inputs, *self._saved(name)))

    def tangent(self, name: str, seed: DType) -> Step:
        if name == "out":
            return self._through_old_contents(seed)
        result = derivative_dtype(self.result, seed)
        if name == "weights":
            return Step(self._linear(name, self.source, result, seed), self._sources(name, "x", SEED))
        return Step(self._linear(name, seed, result, self.weights), self._sources(name, SEED, *self._weights))

    def reversed(self) -> Self:
        """A sum along the same links in the other direction."""
        factors = tuple(factor.reversed() for factor in self.factors)
        return replace(self, index_map=self.index_map.reversed(), factors=factors)


@dataclass(frozen=True)
class Dot(TableProblem):
    """out[i] is `scale` times the inner product of x's row and y's row at the two ends of link i.

    This is the gradient of a gather-scatter's weights. Each head has its own, and a link that does not exist
    gives 0.
    """

    index_map: IndexMap = field()
    source: DType
    target: DType
    result: DType
    scale: float = 1
    factors: tuple[MaskOrDivisor, ...] = ()

    @property
    def arithmetic(self) -> DType:
        return work_dtype(self.source, self.target, self.result, *self._total_weights)

    @property
    def sides(self) -> dict[str, Side]:
        sides: dict[str, Side] = {"x": "source", "y": "target"}
        return sides | super().sides

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        array = self.index_map.array
        return {"x": array("source", self.source), "y": array("target", self.target)} | self._routing

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"out": self.index_map.per_head(self.result)}

    def result_order(self, order: Order) -> None:
        return None

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ("x", "y", *self._means)

    def recording(self, names: Collection[str]) -> Self:
        self._refuse_second_derivatives(names)
        return self

    def gradient(self, name: str, seed: DType) -> Step:
        other, source, own = (
            ("x", self.source, self.target) if name == "y" else ("y", self.target, self.source)
        )
        problem = GatherScatter(
            self.index_map, "sum", source, derivative_dtype(own, seed), seed, self.scale, factors=self.factors
        )
        if name == "x":
            problem = problem.reversed()
        return Step(problem, (other, SEED, *problem._routing))

    def tangent(self, name: str, seed: DType) -> Step:
        if name == "x":
            return Step(replace(self, source=seed), (SEED, "y", *self._routing))
        return Step(replace(self, target=seed), ("x", SEED, *self._routing))
