"""The variance, deviation, log-sum-exp and median of bags and segments.

Each is a class of traits, with how Dask joins two shards, and a signature, with what kernels emit.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from poolkit.formulas import elementary
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, I32, I64, Emitter, ScalarType, Value
from poolkit.formulas.monoids import LongTotal, State, is_nan
from poolkit.formulas.ranks import from_key, highest_key, key_type, tie_key, to_key
from poolkit.formulas.table import Arguments, Link, Reader, TableSignature, long_quotient
from poolkit.formulas.variance import ShiftedSums, Variance, is_long_integer, signed_distance
from poolkit.formulas.windows import both, stored_argument
from poolkit.spec.dtypes import DType
from poolkit.spec.reduction import Partial, ReductionTraits
from poolkit.spec.table import GatherScatter, MaskOrDivisor

STATISTICS = ("var", "std", "median", "logsumexp")


@dataclass(frozen=True)
class StatisticSignature(TableSignature, ABC):
    @staticmethod
    @abstractmethod
    def shared(
        k: Emitter, term: Value, factors: Sequence[MaskOrDivisor], read: Reader, number: Value
    ) -> Value:
        """A derivative's term times its link's share, from the records and elements among `factors`."""

    @property
    def argument_types(self) -> dict[str, ScalarType]:
        return super().argument_types | dict.fromkeys(self.reduction.parameters, F64)

    def _outputs(
        self, k: Emitter, arguments: Arguments, stored: Value, count: Value, **records: Value
    ) -> dict[str, Value]:
        out = k.select(count.eq(0), stored_argument(k, arguments["fill"], self.result), stored)
        return {"out": out, "counts": count.to(self.number), **records}


def _element(k: Emitter, factors: Sequence[MaskOrDivisor], read: Reader, ty: ScalarType) -> Value:
    (factor,) = (each for each in factors if each.holds_elements)
    return widen(k, read(factor.name), factor.dtype, ty)


class _OneLink(tuple[Value, ...]):
    """A state that is known to hold no more than one element."""


@dataclass(frozen=True)
class VarianceSignature(StatisticSignature):
    """Links are summed about the first element of their piece, and pieces are merged about their mean."""

    def _sums(self, *, recentres: bool = False) -> ShiftedSums:
        return ShiftedSums(self.source, recentres and not is_long_integer(self.source))

    def start(self, k: Emitter) -> State:
        return self._sums().start(k)

    def lift(self, k: Emitter, link: Link, read: Reader) -> State:
        x = read("x")
        return _OneLink(self._unless_absent(k, self._sums().lift(k, x), x, read))

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        return self._sums(recentres=not isinstance(later, _OneLink)).merge(k, earlier, later)

    def carry(self, k: Emitter, earlier: State, later: State) -> tuple[State, State]:
        return self.merge(k, earlier, later), self.start(k)

    def _value_and_scale(self, k: Emitter, variance: Value, freedom: Value) -> tuple[Value, Value]:
        return variance, freedom * 0.5

    def finish(self, k: Emitter, arguments: Arguments, state: State, links: Value) -> dict[str, Value]:
        count = state[0]
        pivot, residue, squares, _ = self._sums().spread(k, state, k.maximum(count, 1))
        freedom = count - arguments["ddof"]
        value, scale = self._value_and_scale(k, squares / freedom, freedom)
        if pivot.type.is_float and pivot.type != self.type:
            residue += pivot - pivot.to(self.type).to(F64)
            pivot = pivot.to(self.type)
        stored = narrow(k, k.select(freedom > 0, value, math.nan), self.result)
        scale = k.select(freedom > 0, scale, 0).to(self.type)
        return self._outputs(
            k, arguments, stored, count, pivots=pivot, residues=residue.to(self.type), scales=scale
        )

    @staticmethod
    def shared(
        k: Emitter, term: Value, factors: Sequence[MaskOrDivisor], read: Reader, number: Value
    ) -> Value:
        pivot, scale, ty = read("pivots"), read("scales").to(term.type), term.type
        distance = signed_distance(k, _element(k, factors, read, pivot.type), pivot).to(ty)
        return k.select(scale.eq(0), 0, term * ((distance - read("residues").to(ty)) / scale))


@dataclass(frozen=True)
class DeviationSignature(VarianceSignature):
    def _value_and_scale(self, k: Emitter, variance: Value, freedom: Value) -> tuple[Value, Value]:
        deviation = k.call("sqrt", variance)
        return deviation, freedom * deviation


def _gap(k: Emitter, x: Value, peak: Value) -> Value:
    """x - peak, which is 0 for two equal infinities."""
    return k.select(x.eq(peak), 0, x - peak)


@dataclass(frozen=True)
class LogSumExpSignature(StatisticSignature):
    """The online form (Milakov and Gimelshein): the peak, the mass sum(exp(x - peak)), and any count."""

    def start(self, k: Emitter) -> State:
        count = [k.constant(0, self.number)] * self.has_gaps
        return k.constant(-math.inf, self.type), k.constant(0, self.type), *count

    def lift(self, k: Emitter, link: Link, read: Reader) -> State:
        x, count = read("x"), [k.constant(1, self.number)] * self.has_gaps
        return self._unless_absent(
            k, (widen(k, x, self.source, self.type), k.constant(1, self.type), *count), x, read
        )

    def _merged(self, k: Emitter, earlier: State, later: State) -> tuple[State, Value]:
        """With what rounding took from the mass."""
        rises, decay = later[0] > earlier[0], elementary.decay(k, _gap(k, later[0], earlier[0]))
        old, new = earlier[1] * k.select(rises, decay, 1), later[1] * k.select(rises, 1, decay)
        counts = (a + b for a, b in zip(earlier[2:], later[2:], strict=True))
        return (k.select(rises, later[0], earlier[0]), old + new, *counts), (old - (old + new)) + new

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        return self._merged(k, earlier, later)[0]

    def carry(self, k: Emitter, earlier: State, later: State) -> tuple[State, State]:
        merged, lost = self._merged(k, earlier, later)
        return merged, (merged[0], lost, *self.start(k)[2:])

    def finish(self, k: Emitter, arguments: Arguments, state: State, links: Value) -> dict[str, Value]:
        peak, mass = state[:2]
        stored = narrow(k, peak + elementary.log(k, mass), self.result)
        return self._outputs(
            k, arguments, stored, state[2] if self.has_gaps else links, peaks=peak, masses=mass
        )

    @staticmethod
    def shared(
        k: Emitter, term: Value, factors: Sequence[MaskOrDivisor], read: Reader, number: Value
    ) -> Value:
        peak = read("peaks")
        share = elementary.exp(k, _gap(k, _element(k, factors, read, peak.type), peak)) / read("masses")
        return term * share.to(term.type)


class Keyed(NamedTuple):
    """A link's element. The two flags are 0 or 1, in the key's type."""

    key: Value  # the highest, where the element is absent
    is_present: Value
    is_nan: Value  # and present


@dataclass(frozen=True)
class MedianSignature(StatisticSignature):
    """It has no states. A kernel finds the keys of the two `middle_ranks` in any way, for `conclude`."""

    @property
    def key_type(self) -> ScalarType:
        """Signed, and wide enough for counts and link numbers too."""
        return I64 if self.source.size == 8 or self.number == I64 else I32

    @property
    def highest_key(self) -> int:
        return highest_key(self.key_type)

    @property
    def lowest_key(self) -> int:
        """Keys lie less than 2 ** source.bits above this."""
        return -(1 << (self.source.bits - 1))

    @property
    def _bias(self) -> int:
        return 0 if key_type(self.source).is_signed else self.lowest_key

    def keyed(self, k: Emitter, read: Reader, exists: Value | None = None) -> Keyed:
        x, ty = read("x"), self.key_type
        key, present = to_key(k, x, self.source).to(ty) + self._bias, both(self.present(x, read), exists)
        nan = is_nan(x, self.source).to(ty) if self.source.is_float and not self.skipna else k.constant(0, ty)
        if present is None:
            return Keyed(key, k.constant(1, ty), nan)
        return Keyed(k.select(present, key, self.highest_key), present.to(ty), nan & present.to(ty))

    def tied(self, k: Emitter, key: Value) -> Value:
        return tie_key(k, key, self.source)

    def middle_ranks(self, k: Emitter, count: Value) -> tuple[Value, Value]:
        return (k.maximum(count, 1) - 1) >> 1, count >> 1

    def conclude(
        self, k: Emitter, arguments: Arguments, keys: Sequence[Value], count: Value, has_nan: Value
    ) -> dict[str, Value]:
        source, result = self.source, self.result
        low, high = (from_key((key - self._bias).to(key_type(source)), source) for key in keys)
        if is_long_integer(source):
            sums = LongTotal(source)
            total = sums.merge(k, sums.lift(k, low), sums.lift(k, high))
            return self._outputs(k, arguments, long_quotient(k, total, k.constant(2, I64), result), count)
        is_exact_in_float32 = self.type == F32 and (result.is_float if source.is_float else source.size <= 2)
        a, b = (widen(k, each, source, F32 if is_exact_in_float32 else F64) for each in (low, high))
        middle = k.select(abs(a + b) < math.inf, (a + b) * 0.5, a * 0.5 + b * 0.5)
        stored = narrow(k, k.select(has_nan.ne(0), math.nan, middle), result)
        return self._outputs(k, arguments, stored, count)

    @staticmethod
    def shared(
        k: Emitter, term: Value, factors: Sequence[MaskOrDivisor], read: Reader, number: Value
    ) -> Value:
        is_lower, is_upper = (each.eq(number.to(each.type)) for each in map(read, ("lower", "upper")))
        return k.select(is_lower | is_upper, k.select(is_lower & is_upper, term, term * 0.5), 0)


class Statistic(ReductionTraits):
    """A shard's result is a `Partial` of the reduction `partial_op`, with float64 "out" and records."""

    partial_op: str

    @classmethod
    def join(cls, a: Partial, b: Partial) -> dict[str, Any]:
        """Two shards as one, less the counts. Either may be empty, and is then all zeros."""
        raise NotImplementedError

    @classmethod
    def joined(cls, problem: GatherScatter, whole: Partial) -> dict[str, Any]:
        """The unrounded "out" and the records, once all shards are joined."""
        raise NotImplementedError


class TableVariance(Statistic):
    """An element's share is its deviation from the mean, pivot + residue, over the scale."""

    table_op, partial_op, table_signature = "var", "var", VarianceSignature
    parameters = ("ddof",)
    spelled_out = "the mean of the squared distances from the gathered mean"

    @classmethod
    def table_records(cls, source: DType, work: DType, number: DType) -> dict[str, DType]:
        return {"pivots": source if is_long_integer(source) else work, "residues": work, "scales": work}

    @classmethod
    def join(cls, a: Partial, b: Partial) -> dict[str, Any]:
        both = Variance.combine(None, *({**each, "offsets": each["residues"]} for each in (a, b)))
        return {"out": both["out"], "pivots": both["pivots"], "residues": both["offsets"]}

    @classmethod
    def joined(cls, problem: GatherScatter, whole: Partial) -> dict[str, Any]:
        freedom = np.maximum(whole["counts"] - problem.ddof, 0)
        out = np.where(freedom > 0, whole["out"] * (whole["counts"] / freedom), np.nan)
        pivots, residues = whole["pivots"].astype(problem.record_dtypes["pivots"].numpy), whole["residues"]
        residues = residues + (whole["pivots"] - pivots)
        return {"out": out, "pivots": pivots, "residues": residues, "scales": freedom / 2}


class TableDeviation(TableVariance):
    table_op, table_signature = "std", DeviationSignature
    spelled_out = f"the root of {TableVariance.spelled_out}"

    @classmethod
    def joined(cls, problem: GatherScatter, whole: Partial) -> dict[str, Any]:
        variances = super().joined(problem, whole)
        out, scales = np.sqrt(variances["out"]), variances["scales"]
        return variances | {"out": out, "scales": np.where(scales > 0, 2 * scales * out, 0)}


class LogSumExp(Statistic):
    """An element's share is exp(x - peak) / mass: its softmax."""

    table_op, partial_op, table_signature = "logsumexp", "logsumexp", LogSumExpSignature
    spelled_out = "the maximum plus the logarithm of the sum of exp(x - maximum)"

    @classmethod
    def table_records(cls, source: DType, work: DType, number: DType) -> dict[str, DType]:
        return {"peaks": work, "masses": work}

    @classmethod
    def join(cls, a: Partial, b: Partial) -> dict[str, Any]:
        own = [np.where(each["counts"] > 0, each["peaks"], -np.inf) for each in (a, b)]
        peaks = np.maximum(*own)
        old, new = (np.exp(np.where(each == peaks, 0, each - peaks)) for each in own)
        return {"peaks": peaks, "masses": a["masses"] * old + b["masses"] * new}

    @classmethod
    def joined(cls, problem: GatherScatter, whole: Partial) -> dict[str, Any]:
        return {**whole, "out": whole["peaks"] + np.log(whole["masses"])}


class Median(Statistic):
    """It records the links of the two middle elements, of which equal ones rank in link order."""

    table_op, table_signature = "median", MedianSignature
    is_monoid, shares_vary = False, False

    @classmethod
    def table_records(cls, source: DType, work: DType, number: DType) -> dict[str, DType]:
        return {"lower": number, "upper": number}
