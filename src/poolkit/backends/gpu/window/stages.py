"""The Source and Sink of a reducing pass: where a tap's state comes from, and where a window's goes.

Kernels know only these, so the same loops serve a pool, its tangent, and each pass of a separable one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition, StateVariable, both
from poolkit.backends.gpu.window.space import Windows, in_footprint
from poolkit.formulas.emitter import F32, F64, I32, I64, ScalarType, Value
from poolkit.formulas.monoids import Counted, Extremum, Monoid, State, is_nan, stored_extreme
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.formulas.widened import WidenedExtremum
from poolkit.formulas.windows import (
    Reader,
    finish_window,
    lift_padding,
    lift_tap,
    padding_element,
    with_padding,
)
from poolkit.spec.window import Pool


def runtime_arguments(
    k: Builder, signature: WindowSignature, pool: Pool, work: ScalarType | None = None
) -> dict[str, Value]:
    """The signature's runtime arguments, in float32 if the work is: a device may have no float64."""
    types = signature.argument_types
    if work == F32 or (work is None and signature.work == F32 and signature.source.is_float):
        types |= {name: F32 for name in ("fill", "divisor", "cval") if types.get(name) == F64}
    return k.arguments(signature.arguments(pool), types)


def beside_output(pool: Pool) -> list[str]:
    """The operands that are read once for each output."""
    return [name for name in pool.inputs if name.startswith("post")] + ["out"] * pool.updates


class Arithmetic:
    """A reduction, bound to one kernel."""

    def __init__(
        self, k: Builder, signature: WindowSignature, arguments: dict[str, Value], reduction: Monoid
    ) -> None:
        self.k, self.signature, self.arguments, self.reduction = k, signature, arguments, reduction
        inner = reduction.inner if isinstance(reduction, Counted) else reduction
        self.position = inner.position if isinstance(inner, Extremum) else None

    def merge(self, earlier: State, later: State) -> State:
        return self.reduction.merge(self.k, earlier, later)

    def merge_any_order(self, a: State, b: State) -> State:
        return self.reduction.merge_any_order(self.k, a, b)

    def only(self, present: Condition, state: State) -> State:
        if isinstance(present, Value):
            return self.reduction.only(self.k, present, state)
        return state if present else self.reduction.start(self.k)

    def renumbered(self, state: State, taps: int) -> State:
        """`moved`, for a state that is sure to have a winner."""
        return (*state[:-1], state[-1] + taps)

    def moved(self, state: State, taps: Value | int) -> State:
        """A state whose winner, if it has one, is numbered `taps` higher."""
        if self.position is None or (isinstance(taps, int) and taps == 0):
            return state
        amount = taps.to(self.position) if isinstance(taps, Value) else taps
        return (*state[:-1], self.k.select(state[-1] < 0, state[-1], state[-1] + amount))


@dataclass
class Method:
    """How a pool is reduced. All passes of a program share one, so that their states agree."""

    pool: Pool
    any_order: bool = False  # states may be merged out of row-major order
    # Absent taps hold the reduction's neutral element, and so need no test once they are loaded.
    neutral_padding: bool = False

    def bind(self, k: Builder) -> Arithmetic:
        signature = WindowSignature.of(self.pool)
        arguments = runtime_arguments(k, signature, self.pool)
        chain = min(self.pool.geometry.taps, LONGEST_FLOAT32_SUM)  # the schedules keep to this
        reduction = signature.reduction(
            arguments, any_order=self.any_order, gaps=not self.neutral_padding, chain=chain
        )
        inner = reduction.inner if isinstance(reduction, Counted) else reduction
        if isinstance(inner, Extremum):
            # Registers are 32 bits wide, and a tile numbers taps on beyond its first window.
            position = inner.position and (I32 if self.pool.geometry.taps < 2**24 else I64)
            family = WidenedExtremum if inner.dtype.is_narrow_float else Extremum
            inner = family(inner.dtype, inner.largest, position, inner.gaps)
        reduction = replace(reduction, inner=inner) if isinstance(reduction, Counted) else inner
        return Arithmetic(k, signature, arguments, reduction)

    @property
    def is_ordered(self) -> bool:
        shows_ties = self.pool.source.is_float or len(self.pool.outputs) > 1
        return self.pool.selects and shows_ties and not self.any_order

    @property
    def state_types(self) -> list[ScalarType]:
        k = Builder("unused", 1, I32, {})
        return [part.type for part in self.bind(k).reduction.start(k)]


def pads_neutrally(pool: Pool) -> bool:
    geometry = pool.geometry
    if (geometry.footprint or geometry.has_constant_edge) and (pool.indices or pool.argmax):
        return False  # the first tap on the data need not be the winner of a window of neutral elements
    return (pool.selects or pool.reduction.zero_is_neutral) and not pool.is_masked and pool.threshold is None


class Source(ABC):
    operands: Sequence[str]  # read at each tap; the first is the largest
    beside_output: Sequence[str] = ()  # read once for each output

    def filler(self, a: Arithmetic) -> float:
        """What the first operand reads as at an absent tap."""
        return 0

    @abstractmethod
    def lift(self, a: Arithmetic, read: Reader, present: Condition, tap: Value | int) -> State:
        """`read` gives the operands of both sorts, and `tap` is the tap's number."""


class Sink(ABC):
    operands: Sequence[str] = ()  # read once for each output
    outputs: Sequence[str]

    @abstractmethod
    def finish(
        self, a: Arithmetic, state: State, read: Reader, windows: Windows, output: Sequence[Value]
    ) -> dict[str, Value]: ...


class Elements(Source):
    """A pool's own input. Unless it `sifts`, the kernel must keep to the footprint by itself."""

    def __init__(self, method: Method, *, sifts: bool = True) -> None:
        self._method, self._footprint = method, method.pool.geometry.footprint if sifts else None
        self.operands = [name for name in method.pool.inputs if not Pool.is_pooled(name)]

    def filler(self, a: Arithmetic) -> float:
        pool = self._method.pool
        if not pool.selects:
            return 0
        extreme = pool.source.extreme(high=not pool.reduction.largest)
        if pool.source.is_narrow_float:
            return int(pool.source.numpy.type(extreme).view(f"u{pool.source.size}"))
        return extreme

    def lift(self, a: Arithmetic, read: Reader, present: Condition, tap: Value | int) -> State:
        position = None
        if a.position:
            position = tap.to(a.position) if isinstance(tap, Value) else a.k.constant(tap, a.position)
        state = lift_tap(a.k, a.signature, a.arguments, a.reduction, read, position)
        is_kept = in_footprint(a.k, self._footprint, tap)
        return a.only(both(self._method.neutral_padding or present, is_kept), state)


class PoolResults(Sink):
    """A pool's own outputs. The passes before have numbered the taps from `first_tap`."""

    def __init__(self, method: Method, first_tap: int = 0) -> None:
        self._method, self._first_tap = method, first_tap
        self.operands, self.outputs = beside_output(method.pool), list(method.pool.outputs)

    def finish(
        self, a: Arithmetic, state: State, read: Reader, windows: Windows, output: Sequence[Value]
    ) -> dict[str, Value]:
        k, pool, state = a.k, self._method.pool, a.moved(state, self._first_tap)
        if a.position and self._method.neutral_padding and any(w.before > 0 for w in pool.geometry.windows):
            # Padding can have come first only in a window that holds nothing but the neutral element.
            is_neutral = state[0].eq(stored_extreme(k, pool.source, high=not pool.reduction.largest))
            state = (*state[:-1], k.select(is_neutral, windows.first_tap(output).to(a.position), state[-1]))

        def taps(which: str) -> Value:
            return windows.count(output, which).to(a.signature.count_type)

        if a.signature.has_cval and a.signature.reports_winner:
            state = self._with_padding_in_order(a, state, windows, output, taps("valid") - taps("read"))
        else:
            state = with_padding(k, a.signature, a.arguments, a.reduction, state, taps)
        return finish_window(
            k,
            a.signature,
            a.arguments,
            a.reduction,
            state,
            read=read,
            taps=taps,
            locate=lambda tap: windows.locate(output, tap),
            on_padding=lambda tap: ~windows.is_within(output, tap, "read"),
        )

    def _with_padding_in_order(
        self, a: Arithmetic, state: State, windows: Windows, output: Sequence[Value], copies: Value
    ) -> State:
        """Of the taps on constant padding only the first can win, or the last if it is NaN."""
        assert a.position
        k, geometry, total = a.k, self._method.pool.geometry, StateVariable(a.k, state)
        is_reversed = is_nan(padding_element(k, a.signature, a.arguments), a.signature.source)
        with k.when(copies > 0):
            step = k.select(is_reversed, k.fixed(-1), 1)
            tap = k.variable(k.select(is_reversed, k.size(geometry.taps - 1), 0))
            with k.forever():
                at = tap.get()
                is_padding = windows.is_within(output, at, "valid") & ~windows.is_within(output, at, "read")
                is_found = both(is_padding, in_footprint(k, geometry.footprint, at))
                assert isinstance(is_found, Value)
                k.leave_unless(~is_found)
                tap.set(at + step)
            one = lift_padding(k, a.signature, a.arguments, a.reduction, tap.get().to(a.position))
            total.set(a.merge_any_order(state, a.reduction.repeated(k, one, copies)))
        return total.get()


class SavedStates(Source):
    """Unfinished states from an earlier pass, in one temporary for each part."""

    def __init__(self, names: Sequence[str]) -> None:
        self.operands = names

    def lift(self, a: Arithmetic, read: Reader, present: Condition, tap: Value | int) -> State:
        return a.only(present, a.moved(tuple(map(read, self.operands)), tap))


class SaveStates(Sink):
    def __init__(self, names: Sequence[str]) -> None:
        self.outputs = names

    def finish(
        self, a: Arithmetic, state: State, read: Reader, windows: Windows, output: Sequence[Value]
    ) -> dict[str, Value]:
        return dict(zip(self.outputs, state, strict=True))
