"""Window pooling and its derivatives."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from poolkit.spec.dtypes import INT32, INT64, DType, argmax_dtype, derivative_dtype, work_dtype
from poolkit.spec.geometry import Geometry
from poolkit.spec.post import PostStep
from poolkit.spec.problem import SEED, ArraySpec, Order, Problem, Shape, Step, Strides
from poolkit.spec.reduction import ReductionTraits, reduction_named

Divisor = Literal["valid", "padded", "window"] | float

_SOURCE_SIDE = frozenset({"x", "where", "weights", "dx"})


class WindowProblem(Problem):
    """Operands named x, where, weights and dx line up with the source; all others with the result."""

    geometry: Geometry

    @staticmethod
    def is_pooled(name: str) -> bool:
        return name not in _SOURCE_SIDE

    def spread(self, strides: Mapping[str, Strides]) -> dict[str, Strides]:
        """Each operand's byte strides along every axis of the source, broadcasting applied."""
        return {
            name: self.geometry.spread(spec.shape, strides[name], pooled=self.is_pooled(name))
            for name, spec in {**self.inputs, **self.outputs}.items()
        }


@dataclass(frozen=True)
class Pool(WindowProblem):
    """Reduce each window of x to out, and report on it in indices, argmax and counts.

    A window is *short* if it holds fewer than `min_count` elements: it gives `fill` and has no winner.
    """

    geometry: Geometry = field()
    op: str  # the name of a reduction
    source: DType
    result: DType
    divisor: Divisor = "valid"
    p: float = 2.0
    where: ArraySpec | None = None
    skipna: bool = False
    min_count: int = 1
    fill: float | None = field(default=None, compare=False)  # None: the default; see `fill_value`
    post: tuple[PostStep, ...] = ()
    post_arrays: tuple[ArraySpec, ...] = ()  # of all steps in order, as the inputs post0, post1, ...
    indices: DType | None = None  # the winner's flat position in the pooled axes; none is all ones
    argmax: DType | None = None  # the winner's tap number; none is all ones
    counts: DType | None = None  # the elements in each window
    # The classic kernels' maximum, in which only elements above `threshold` can win (so NaN never does).
    threshold: float | None = None
    # Without a winner: "none" as above; "zero" gives 0; "first" gives the first element, or else 0.
    no_winner: Literal["none", "zero", "first"] = "none"
    # For derivatives: the float type of the reduction's records, which are then outputs too.
    record_dtype: DType | None = None
    ddof: int = 0  # min_count is above it
    q: float = 0.5
    method: str = "linear"  # of a quantile, by NumPy's name
    cval: float = field(default=0, compare=False)  # what constant padding holds; it fits the source's type
    weights: ArraySpec | None = None  # of a weighted average; constant padding weighs 1
    _fill_text: str = field(init=False, repr=False)  # compares where numbers would not: NaN and -0.0

    def __post_init__(self) -> None:
        reduction_named(self.op, "window")
        object.__setattr__(self, "_fill_text", repr((self.fill, self.cval)))

    @property
    def reduction(self) -> type[ReductionTraits]:
        return reduction_named(self.op, "window")

    @property
    def records(self) -> dict[str, DType]:
        if not self.record_dtype:
            return {}
        upper = {"upper": self.argmax} if self.reduction.interpolates and self.argmax else {}
        return upper | self.reduction.records(self.source, self.record_dtype)

    @property
    def selects(self) -> bool:
        return self.reduction.selects

    @property
    def has_winners(self) -> bool:
        """Whether derivatives reach only the one or two taps that are recorded for each window."""
        return self.selects or self.reduction.interpolates

    @property
    def is_masked(self) -> bool:
        """Whether the data, and not geometry alone, decide which taps are present."""
        return (
            self.where is not None
            or self.skipna
            or (self.threshold is not None and self.no_winner != "first")
        )

    @property
    def has_short_windows(self) -> bool:
        fewest = 0 if self.is_masked else self.geometry.fewest_taps
        return self.min_count > fewest or self.weights is not None

    @property
    def fill_value(self) -> float:
        if self.fill is not None:
            return self.fill
        is_masked_mean = self.reduction.divides and self.where is not None
        if self.result.is_float and (self.skipna or self.min_count > 1 or is_masked_mean):
            return math.nan
        return self.reduction.default_fill(self.result)

    @property
    def count_dtype(self) -> DType:
        return INT32 if self.geometry.taps <= INT32.highest else INT64

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        inputs = {"x": ArraySpec(self.geometry.shape, self.source)}
        if self.where is not None:
            inputs["where"] = self.where
        if self.weights is not None:
            inputs["weights"] = self.weights
        return inputs | {f"post{number}": spec for number, spec in enumerate(self.post_arrays)}

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        shape = self.geometry.result_shape
        dtypes = {"out": self.result, "indices": self.indices, "argmax": self.argmax}
        dtypes |= {**self.records, "counts": self.counts}
        return {name: ArraySpec(shape, dtype) for name, dtype in dtypes.items() if dtype}

    @property
    def updates(self) -> bool:
        return any(step.name == "accumulate" for step in self.post)

    @property
    def lengths(self) -> dict[str, int]:
        return (
            {"batch": self.geometry.shape[0]} if self.geometry.shape and 0 not in self.geometry.axes else {}
        )

    @property
    def constants(self) -> dict[str, float]:
        constants = {"fill": float(self.fill_value) if self.result.is_float else int(self.fill_value)}
        if not isinstance(divisor := self.divisor, str):  # integers divide exactly by a whole one
            constants["divisor"] = (
                int(divisor) if 0 < divisor < 2**40 and divisor % 1 == 0 else float(divisor)
            )
        if self.geometry.has_constant_edge:
            constants["cval"] = float(self.cval) if self.source.is_float else int(self.cval)
        constants |= {name: float(getattr(self, name)) for name in self.reduction.parameters}
        for at, step in enumerate(self.post):
            constants |= {f"post{at}.{number}": constant for number, constant in enumerate(step.constants)}
        return constants

    def _changed(self, arguments: Mapping[str, Any]) -> Self:
        changes = {
            name: arguments[name]
            for name in ("fill", "divisor", "cval", *self.reduction.parameters)
            if name in arguments
        }
        post = (
            PostStep(
                step.name, tuple(arguments.get(f"post{at}.{n}", old) for n, old in enumerate(step.constants))
            )
            for at, step in enumerate(self.post)
        )
        pool, geometry = replace(self, post=tuple(post), **changes), self.geometry
        if "batch" not in arguments:
            return pool

        def resized(name: str, shape: Shape) -> Shape:
            rank = len(geometry.result_axes if self.is_pooled(name) else geometry.shape)
            has_batch = (len(shape) == rank or geometry.batch) and shape[0] == geometry.shape[0]
            return (arguments["batch"], *shape[1:]) if has_batch else shape

        return pool.reshaped(replace(geometry, shape=resized("x", geometry.shape)), resized)

    def reshaped(self, geometry: Geometry, shape_of: Callable[[str, Shape], Shape]) -> Self:
        """Over another geometry, given each further input's new shape from its name and its old one."""

        def new(name: str, spec: ArraySpec) -> ArraySpec:
            return ArraySpec(shape_of(name, spec.shape), spec.dtype)

        return replace(
            self,
            geometry=geometry,
            where=self.where and new("where", self.where),
            weights=self.weights and new("weights", self.weights),
            post_arrays=tuple(new(f"post{number}", spec) for number, spec in enumerate(self.post_arrays)),
        )

    @property
    def fixed(self) -> frozenset[str]:
        # The range of such a fill was checked, and min_count was set by ddof.
        checked = ["fill"] * self.result.is_narrow_float + ["ddof"] * (self.ddof > 0)
        checked += ["cval"] * self.source.is_narrow_float
        return frozenset(checked + ["q"] * ("q" in self.reduction.parameters))  # networks are pruned to it

    def result_order(self, order: Order) -> Order:
        return self.geometry.result_order(order)

    def batched(self, count: int) -> Pool:
        return self.reshaped(self.geometry.batched(count), lambda _, shape: (count, *shape))

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name != "where")

    @property
    def saved(self) -> tuple[str, ...]:
        """The operands that derivatives read."""
        if self.has_winners:
            return ("argmax", *self.records)
        counts_matter = self.min_count > 1 or (self.reduction.divides and self.divisor == "valid")
        is_irregular = self.is_masked or self.geometry.footprint is not None
        needed = {
            "x": self.skipna or self.reduction.shares_vary,
            "where": self.where is not None,
            "weights": self.weights is not None,
            "out": self.reduction.shares_vary and self.record_dtype is None,
            **dict.fromkeys(self.records, True),
            "counts": is_irregular and (counts_matter or self.counts is not None),
        }
        return tuple(name for name in needed if needed[name])

    def recording(self, names: Collection[str]) -> Pool:
        if self.post:
            raise TypeError(
                "post-ops are not differentiable. Pool without post= and apply them to the result instead."
            )
        if not self.reduction.has_derivative:
            raise TypeError(f"{self.op}_pool has no derivative. Use a quantile or an average instead.")
        if self.has_winners:
            record_dtype = None if self.selects else work_dtype(self.source, self.result)
            return replace(
                self, argmax=self.argmax or argmax_dtype(self.geometry.taps), record_dtype=record_dtype
            )
        pool = replace(self, counts=self.counts or self.count_dtype) if "counts" in self.saved else self
        if self.reduction.needs_records(self):
            weights = self.weights.dtype if self.weights else self.source
            return replace(pool, record_dtype=work_dtype(self.source, self.result, weights))
        return pool

    def gradient(self, name: str, seed: DType) -> Step:
        pool, dtype = self, self.inputs[name].dtype
        if name == "weights":  # it has the shape of x, whatever their own
            pool = replace(self, op="avg_by_weights")
        return Step(PoolGradient(pool, seed, derivative_dtype(dtype, seed)), (SEED, *self.saved))

    def tangent(self, name: str, seed: DType) -> Step:
        return _tangent_step(self, seed, derivative_dtype(self.result, seed))


def _tangent_step(pool: Pool, seed: DType, result: DType) -> Step:
    if pool.reduction.is_linear and not pool.skipna:
        # Linear already, so the fast forward kernels serve.
        linear = replace(pool, source=seed, result=result, fill=0, cval=0, counts=None)
        return Step(linear, (SEED, *list(pool.inputs)[1:]))
    return Step(PoolTangent(pool, seed, result), (SEED, *pool.saved))


@dataclass(frozen=True)
class PoolDerivative(WindowProblem):
    """A linear map in which a tap and its output are tied by the tap's share in that output.

    For max and min the winner's share is 1; for a sum every element's is; for an average it is one over
    the divisor; where shares vary, the reduction has a formula. Absent taps and short windows have no tie
    at all, so not even a NaN passes through them.
    """

    pool: Pool  # a recording problem
    seed: DType
    result: DType

    @property
    def geometry(self) -> Geometry:  # type: ignore[override]
        return self.pool.geometry

    @property
    def _saved(self) -> dict[str, ArraySpec]:
        operands = self.pool.inputs | self.pool.outputs
        return {name: operands[name] for name in self.pool.saved}

    @property
    def lengths(self) -> dict[str, int]:
        return self.pool.lengths

    @property
    def constants(self) -> dict[str, float]:
        return self.pool.constants

    def _changed(self, arguments: Mapping[str, Any]) -> Self:
        return replace(self, pool=self.pool._changed(arguments))

    def batched(self, count: int) -> Self:
        return replace(self, pool=self.pool.batched(count))

    @property
    def _is_curved(self) -> bool:
        return self.pool.reduction.shares_vary and self.pool.reduction.is_curved

    @property
    def differentiable(self) -> tuple[str, ...]:
        seed = next(iter(self.inputs))
        return (seed, "x", "out") if self._is_curved else (seed,)

    def recording(self, names: Collection[str]) -> Self:
        if self._is_curved and {"x", "out"} & set(names):
            raise TypeError(
                f"{self.pool.op}_pool has no second derivative. "
                f"Write it as {self.pool.reduction.spelled_out}."
            )
        return self

    @abstractmethod
    def gradient(self, name: str, seed: DType) -> Step: ...

    def tangent(self, name: str, seed: DType) -> Step:
        self.recording([name])
        return Step(replace(self, seed=seed), (SEED, *self.pool.saved))


@dataclass(frozen=True)
class PoolGradient(PoolDerivative):
    """dx[i] is the sum of share * dy[o] over the taps that read element i."""

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        return {"dy": ArraySpec(self.geometry.result_shape, self.seed)} | self._saved

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"dx": ArraySpec(self.geometry.shape, self.result)}

    def result_order(self, order: Order) -> Order | None:
        return self.geometry.source_order(order)

    def gradient(self, name: str, seed: DType) -> Step:
        self.recording([name])
        return _tangent_step(self.pool, seed, self.seed)


@dataclass(frozen=True)
class PoolTangent(PoolDerivative):
    """dy[o] is the sum of share * dx[i] over the taps of output o."""

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        return {"dx": ArraySpec(self.geometry.shape, self.seed)} | self._saved

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"dy": ArraySpec(self.geometry.result_shape, self.result)}

    def result_order(self, order: Order) -> Order:
        return self.geometry.result_order(order)

    def gradient(self, name: str, seed: DType) -> Step:
        self.recording([name])
        return Step(PoolGradient(self.pool, seed, self.seed), (SEED, *self.pool.saved))
