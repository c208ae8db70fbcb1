"""A window problem's axes in the order of memory, merged where they can be: the loops that a kernel runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from poolkit.backends.base import Declined
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import Varying, as_word
from poolkit.formulas.axes import AXIS_ARGUMENTS, AxisSignature, AxisValues
from poolkit.formulas.emitter import F32, F64, I64, ScalarType, Value
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.classes import EXACT_UP_TO
from poolkit.spec.dtypes import FLOAT64, DType, work_dtype
from poolkit.spec.nest import Dim, Spacing, merged_dims, unpooled
from poolkit.spec.problem import Strides
from poolkit.spec.window import Pool, PoolDerivative, WindowProblem


@dataclass(frozen=True)
class Nest:
    problem: WindowProblem
    pool: Pool  # the problem itself, or the one that it is a derivative of
    dtypes: Mapping[str, DType]  # of the operands, in launch order
    dims: tuple[Dim, ...]  # outermost first
    batch: int = 0  # the planned batch, if it leads the outermost axis and a launch may bring a smaller one

    @classmethod
    def of(cls, problem: WindowProblem, strides: Mapping[str, Strides]) -> Nest:
        pool = problem.pool if isinstance(problem, PoolDerivative) else problem
        assert isinstance(pool, Pool)
        geometry, spread = problem.geometry, problem.spread(strides)
        windows = dict(zip(geometry.axes, geometry.windows, strict=True))
        dims = []
        for number, size in enumerate(geometry.shape):
            axis = windows.get(number, unpooled(size))
            counts_in_indices = number in windows and pool.indices is not None and problem is pool
            rank = number if counts_in_indices or not axis.is_identity else None
            dims.append(Dim(axis, rank, {name: steps[number] for name, steps in spread.items()}))
        lead = "dx" if "dx" in spread else "x"
        first = dims[0] if dims else None
        # An axis along which the source repeats goes outermost, where it needs no vectors.
        dims.sort(key=lambda dim: -abs(dim.strides[lead]) or -math.inf)
        dtypes = {name: spec.dtype for name, spec in {**problem.inputs, **problem.outputs}.items()}
        batch = problem.lengths.get("batch", 0)
        varies = (
            batch > EXACT_UP_TO
            and next(dim for dim in dims if dim.axis.size != 1 or dim.rank is not None) is first
        )
        return cls(
            problem,
            pool,
            dtypes,
            merged_dims(dims, keeps_tap_order=pool.selects or bool(pool.argmax or geometry.footprint)),
            batch * varies,
        )

    def check_monoid(self) -> None:
        if self.problem is self.pool and not self.pool.reduction.is_monoid:
            raise Declined("these kernels merge partial results, and this reduction has none")

    def with_batch(self, number: int, per_item: int | None = None) -> int:
        """A number that is proportional to the batch, or grows by `per_item` with it."""
        if not self.batch:
            return number
        return Varying(number, "batch", number // self.batch if per_item is None else per_item)

    def with_unit_dim(self) -> Nest:
        """With one more innermost axis, of length 1."""
        return replace(self, dims=(*self.dims, Dim(unpooled(1), None, dict.fromkeys(self.dtypes, 0))))

    def with_rows_joined(self) -> Nest:
        """If the last axis is pooled whole, with its rows end to end as one long row of windows."""
        if len(self.dims) < 2 or "indices" in self.dtypes:
            return self
        *dims, rows, inner = self.dims
        size, strides = inner.axis.size, dict(inner.strides)
        if rows.rank is not None or inner.rank is None or not inner.axis.is_whole:
            return self
        for name, stride in rows.strides.items():
            if self.problem.is_pooled(name):
                strides[name] = stride
            elif stride != strides[name] * size:
                return self
        return replace(
            self, dims=(*dims, Dim(Axis.sliding(rows.axis.size * size, size, size), inner.rank, strides))
        )

    def length(self, name: str, dim: Dim) -> int:
        return dim.axis.outputs if self.problem.is_pooled(name) else dim.axis.size

    def span(self, name: str) -> tuple[int, int]:
        """The offset of an operand's lowest byte from its address, and the bytes from there to its end."""
        reaches = [dim.strides[name] * max(self.length(name, dim) - 1, 0) for dim in self.dims]
        return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.dtypes[name].size

    def spacing(self, name: str, lane_dim: int) -> Spacing:
        """How an operand lies along axis `lane_dim` and the channel axis inside it, if there is one."""
        steps = [(dim.strides[name], self.length(name, dim)) for dim in self.dims[lane_dim:]]
        expected = self.dtypes[name].size
        for stride, length in reversed(steps):
            if length > 1 and stride != expected:
                return "strided" if any(stride for stride, _ in steps) else "repeated"
            expected *= length
        return "dense"

    def bytes_of(self, name: str) -> int:
        lengths = (self.length(name, dim) for dim in self.dims if dim.strides[name])
        return math.prod(lengths) * self.dtypes[name].size

    @property
    def bytes_moved(self) -> int:
        return sum(map(self.bytes_of, self.dtypes))

    def sum_type(self, axes: Iterable[Axis]) -> ScalarType:
        """For adding up the gradients of the outputs over an element, along these axes."""
        is_long = math.prod(axis.most_readers for axis in axes) > LONGEST_FLOAT32_SUM
        return F64 if is_long or work_dtype(self.dtypes["dy"], self.dtypes["dx"]) == FLOAT64 else F32

    def parameters(self, signature: WindowSignature) -> dict[str, int]:
        """Every size, stride and runtime argument, under the names that `NestValues` reads."""
        arguments, types = {}, signature.argument_types
        for name, number in signature.arguments(self.pool).items():
            word = as_word(float(number) if types[name].is_float else int(number))
            arguments[name] = Varying(word, name) if name in self.pool.constants else word
        for number, dim in enumerate(self.dims):
            arguments |= {f"{name}{number}": getattr(dim.axis, name) for name in AXIS_ARGUMENTS}
            arguments |= {f"{name}.stride{number}": stride for name, stride in dim.strides.items()}
        for name in self.dtypes:
            low, size = self.span(name)
            step = self.length(name, self.dims[0]) * self.dims[0].strides[name] // max(self.batch, 1)
            arguments[f"{name}.low"] = self.with_batch(low, min(step, 0))
            arguments[f"{name}.bytes"] = self.with_batch(size, abs(step))
        arguments |= {name: self.with_batch(arguments[name]) for name in ("size0", "outputs0")}
        return arguments

    def signature(self, largest_known: int) -> NestSignature:
        return NestSignature(
            tuple(self.dtypes.items()),
            tuple(AxisSignature.of(dim.axis, largest_known) for dim in self.dims),
            tuple(dim.rank for dim in self.dims),
        )


@dataclass(frozen=True)
class NestSignature:
    """The part of a nest that a kernel is specialised on."""

    operands: tuple[tuple[str, DType], ...]
    axes: tuple[AxisSignature, ...]
    ranks: tuple[int | None, ...]


class _FastAxis(AxisValues):
    def quotient(self, distance: Value, step: Value) -> Value:
        # Several times quicker than an integer division. With the half added, it is exact below 2**50.
        return ((distance.to(F64) + 0.5) * (1 / step.to(F64))).to(I64)


def axis_parameters(
    k: VectorEmitter, number: int, ty: ScalarType = I64, prefix: str = ""
) -> Callable[[str], Value]:
    return lambda name: k.parameter(f"{prefix}{name}{number}", ty)


class NestValues:
    """A nest inside its kernel. Axes are known by their number in it."""

    def __init__(self, k: VectorEmitter, signature: NestSignature, pooling: WindowSignature) -> None:
        self.k = k
        self.dtypes = dict(signature.operands)
        self.addresses = {name: k.operand(position) for position, name in enumerate(self.dtypes)}
        self.arguments = {name: k.parameter(name, ty) for name, ty in pooling.argument_types.items()}
        self.axes = [_FastAxis(k, axis, I64, axis_parameters(k, n)) for n, axis in enumerate(signature.axes)]
        ranked = sorted((rank, number) for number, rank in enumerate(signature.ranks) if rank is not None)
        self.pooled = [number for _, number in ranked]  # in row-major order

    def stride(self, name: str, number: int) -> Value:
        return self.k.parameter(f"{name}.stride{number}")

    def count(self, outputs: Mapping[int, Value], counted: str) -> Value:
        """The taps of one output along several axes; see `AxisValues.count`."""
        counts = (self.axes[number].count(output, counted) for number, output in outputs.items())
        return math.prod(counts, start=self.k.index(1))

    def tap_weight(self, number: int) -> Value:
        """What one step along an axis adds to the tap number, if it is pooled."""
        later = self.pooled[self.pooled.index(number) + 1 :] if number in self.pooled else []
        return math.prod((self.axes[each].window for each in later), start=self.k.index(1))
