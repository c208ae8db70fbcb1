"""The weighted average of a window: sum(w x) / sum(w)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from poolkit.formulas.catalog import Folded, Folding, WindowReduction
from poolkit.formulas.convert import widen
from poolkit.formulas.emitter import F64, Emitter, Value, storage
from poolkit.formulas.monoids import Additive, Monoid, State
from poolkit.spec.dtypes import DType
from poolkit.spec.reduction import Partial

if TYPE_CHECKING:
    from poolkit.formulas.signature import Arguments, WindowSignature
    from poolkit.formulas.windows import Reader
    from poolkit.spec.window import Pool


@dataclass(frozen=True)
class WeightedTotal(Additive):
    """The sum of the weighted elements, and that of the weights. An element is lifted with weight 1."""

    dtype: DType
    type, parts = F64, 2

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return widen(k, stored, self.dtype, F64), k.constant(1, F64)


@dataclass(frozen=True)
class WeightedMean(WindowReduction):
    """An element's share is its weight over the window's. Weights that sum to 0 leave a window empty."""

    window_op = "weighted_avg"
    is_curved, fills_nan = False, True

    weights: DType

    @classmethod
    def of(cls, pool: Pool) -> Self:
        assert pool.weights
        return cls(pool.weights.dtype)

    def monoid(self, signature: WindowSignature, arguments: Arguments, folding: Folding) -> Monoid:
        return WeightedTotal(signature.source)

    def weighed(self, k: Emitter, state: State, read: Reader) -> State:
        weight = widen(k, read("weights"), self.weights, F64)
        return (*state[:-2], state[-2] * weight, weight)

    def is_empty(self, window: Folded) -> Value:
        return window.state[1].eq(0)

    def value(self, k: Emitter, window: Folded) -> Value:
        return window.state[0] / window.state[1]

    @classmethod
    def records(cls, source: DType, work: DType) -> dict[str, DType]:
        return {"totals": work, "scales": work}

    def record(self, k: Emitter, window: Folded) -> dict[str, Value]:
        assert window.signature.record_dtype
        total, scale = (part.to(storage(window.signature.record_dtype)) for part in window.state)
        return {"totals": total, "scales": scale}

    def shared(
        self, k: Emitter, signature: WindowSignature, arguments: Arguments, term: Value, read: Reader
    ) -> Value:
        """An empty window passes nothing on, not even the NaN that its own result has probably led to."""
        scale = read("scales")
        return k.select(scale.eq(0), 0, term * (self._numerator(k, signature, read) / scale).to(term.type))

    def _numerator(self, k: Emitter, signature: WindowSignature, read: Reader) -> Value:
        return widen(k, read("weights"), self.weights, read("scales").type)

    @classmethod
    def combine(cls, pool: Pool, a: Partial, b: Partial) -> Partial:
        return {name: a[name] + b[name] for name in ("totals", "scales")}

    @classmethod
    def conclude(cls, pool: Pool, whole: Partial) -> Partial:
        is_empty = whole["scales"] == 0
        return {**whole, "out": np.where(is_empty, pool.fill_value, whole["totals"] / whole["scales"])}


class MeanByWeights(WeightedMean):
    """The same average as a function of its weights, whose gradient has the shape of x."""

    window_op = "avg_by_weights"

    def _numerator(self, k: Emitter, signature: WindowSignature, read: Reader) -> Value:
        scale = read("scales")
        return widen(k, read("x"), signature.source, scale.type) - read("totals") / scale
