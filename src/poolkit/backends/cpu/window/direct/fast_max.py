"""Float maxima and minima in a third of the instructions, exact unless `needs_exact` says otherwise.

The exact rules (the last NaN, the first of two zeros) cost more than the comparison itself, and real data
rarely needs them. So these reductions ignore them, and only note whether they could have mattered.
"""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Sequence

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.formulas.emitter import TRUTH, Emitter, ScalarType, Value, storage
from poolkit.formulas.reductions import Reduction, State, extreme_magnitude, stored_extreme
from poolkit.spec.dtypes import DType


class FastMax(Reduction):
    """Every element must be shown to `watch`, and every result pass through `finalize`."""

    position: ScalarType | None = None

    def __init__(self, k: VectorEmitter, dtype: DType, largest: bool, lanes: int) -> None:
        self.k, self.dtype, self.largest = k, dtype, largest
        self._bits = storage(dtype).signed
        self._lanes = min(lanes & -lanes, k.target.vector_bytes // dtype.size)
        self._sign = -1 << (dtype.bits - 1)
        # Only AVX-512 has registers for truth values. Elsewhere LLVM would pack and unpack them every time.
        ty = TRUTH if k.target.name == "avx512" else self._bits
        self._flags = k.variable(k.constant(0, ty), self._lanes)

    @abstractmethod
    def watch(self, elements: Sequence[Value]) -> None: ...

    @abstractmethod
    def finalize(self, state: State, is_result: Value | None) -> State:
        """The winner and any position. `is_result` tells the lanes that hold one, if not all do."""

    def needs_exact(self) -> Value:
        flags = self._flags.get()
        return self.k.any(flags if flags.type == TRUTH else flags < 0)

    def _registers(self, values: Sequence[Value]) -> list[Value]:
        return [
            self.k.shuffle(value, [(first + lane) % value.lanes for lane in range(self._lanes)])
            for value in values
            for first in range(0, value.lanes, self._lanes)
        ]

    def _flag(self, truths: Sequence[Value]) -> None:
        flags = self._flags.get()
        marks = [truth if flags.type == TRUTH else -truth.to(flags.type) for truth in truths]
        self._flags.set(flags | functools.reduce(operator.or_, marks))


class FastMaxWide(FastMax):
    """The processor's own maximum of float32 or float64, which drops NaN and keeps the earlier of two zeros.

    Taps that come in any order have no earlier one, so then every negative zero is flagged. With a `position`
    and `gaps` between taps, so is a result that no element has beaten, whose position may be an absent tap's.
    """

    def __init__(
        self,
        k: VectorEmitter,
        dtype: DType,
        largest: bool,
        lanes: int,
        *,
        position: ScalarType | None,
        in_order: bool,
        gaps: bool,
    ) -> None:
        super().__init__(k, dtype, largest, lanes)
        self.position, self._in_order, self._gaps = position, in_order, gaps
        self._worst = stored_extreme(k, dtype, high=not largest)

    @property
    def commutes(self) -> bool:
        return not self._in_order

    def start(self, k: Emitter) -> State:
        return (self._worst, k.constant(-1, self.position)) if self.position else (self._worst,)

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return (stored, position) if position is not None else (stored,)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        beats = later[0] > earlier[0] if self.largest else later[0] < earlier[0]
        best = (k.maximum if self.largest else k.minimum)(later[0], earlier[0])
        return (best, k.select(beats, later[1], earlier[1])) if self.position else (best,)

    def only(self, k: Emitter, present: Value, state: State) -> State:
        # A ceiling made once for many rows, where a blend would cost twice as much on each.
        ceiling = k.select(present, stored_extreme(k, self.dtype, high=self.largest), self._worst)
        return ((k.minimum if self.largest else k.maximum)(state[0], ceiling), *state[1:])

    def watch(self, elements: Sequence[Value]) -> None:
        parts = self._registers(elements)
        self._flag([self.k.either_is_nan(*(parts[at : at + 2] * 2)[:2]) for at in range(0, len(parts), 2)])
        if not self._in_order:
            lowest = functools.reduce(self.k.minimum, (part.view(self._bits) for part in parts))
            self._flag([lowest.eq(self._sign)])

    def finalize(self, state: State, is_result: Value | None) -> State:
        if self.position and self._gaps:
            best = state[0] if is_result is None else self.k.select(is_result, state[0], 0)
            self._flag([part.eq(self._worst) for part in self._registers([best])])
        return state


class FastMaxNarrow(FastMax):
    """Integer comparisons of a narrow float's bits, which order positive numbers and reverse negative ones.

    The state is the highest bits, which win if they have the wanted sign, and the lowest, which win if not.
    Highest is by signed order for a maximum and by unsigned for a minimum: the wanted sign comes last.
    """

    def __init__(self, k: VectorEmitter, dtype: DType, largest: bool, lanes: int) -> None:
        super().__init__(k, dtype, largest, lanes)
        self._order, self._other_order = (self._bits, self._bits.unsigned)[:: 1 if largest else -1]
        # In each order NaN of one sign is highest. Results show one sign, and this keeps the other.
        self._highest = k.variable(k.constant(0, self._other_order), self._lanes)

    def start(self, k: Emitter) -> State:
        return self.lift(k, stored_extreme(k, self.dtype, high=not self.largest))

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return stored.view(self._order), stored.view(self._bits)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        return k.maximum(earlier[0], later[0]), k.minimum(earlier[1], later[1])

    def watch(self, elements: Sequence[Value]) -> None:
        parts = [part.view(self._other_order) for part in self._registers(elements)]
        self._highest.set(functools.reduce(self.k.maximum, parts, self._highest.get()))

    def finalize(self, state: State, is_result: Value | None) -> State:
        highest, lowest = state
        for high, low in zip(self._registers([highest]), self._registers([lowest]), strict=True):
            is_zero_tie = high.eq(0) & low.eq(self._sign) if self.largest else high.eq(self._sign)
            self._flag([self._is_nan(high), is_zero_tie])
        has_wanted_sign = highest >= 0 if self.largest else highest.view(self._bits) < 0
        return (self.k.select(has_wanted_sign, highest.view(self._bits), lowest).view(self._bits.unsigned),)

    def needs_exact(self) -> Value:
        return super().needs_exact() | self.k.any(self._is_nan(self._highest.get()))

    def _is_nan(self, highest: Value) -> Value:
        return highest > extreme_magnitude(self.dtype) - (0 if highest.type.is_signed else self._sign)
