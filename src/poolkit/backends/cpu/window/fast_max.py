"""Speculative float maxima and minima, in a third of the instructions. `needs_exact` tells when they err.

The exact rules (the last NaN, the first of two zeros) cost more than the comparison itself, and real data
rarely needs them. So these reductions ignore them, and only note whether they could have mattered.
"""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.formulas.emitter import TRUTH, Emitter, Value, storage
from poolkit.formulas.monoids import Extremum, Monoid, State, extreme_magnitude, stored_extreme
from poolkit.spec.dtypes import DType


def has_fast_max(reduction: Monoid) -> TypeGuard[Extremum]:
    return (
        isinstance(reduction, Extremum) and reduction.dtype.is_float and not reduction.dtype.is_narrow_float
    )


@dataclass(frozen=True)
class FastMax(Extremum):
    """The processor's own maximum of float32 or float64: it drops NaN, and keeps the earlier of two zeros."""

    in_order: bool = True
    # Comparing bits runs on other ports than comparing floats, and keeps LLVM from making the best a blend.
    compares_bits: bool = False

    @property
    def commutes(self) -> bool:
        return not self.in_order

    def _displaces(self, k: Emitter, earlier: State, later: State) -> Value:
        return self._beats(later[0], earlier[0])

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        best = (k.maximum if self.largest else k.minimum)(later[0], earlier[0])
        if not self.position:
            return (best,)
        if self.compares_bits:
            bits = best.type.signed
            return best, k.select(best.view(bits).eq(earlier[0].view(bits)), earlier[1], later[1])
        return best, k.select(self._displaces(k, earlier, later), later[1], earlier[1])

    def only(self, k: Emitter, present: Value, state: State) -> State:
        # A ceiling made once for many rows, where a blend would cost twice as much on each.
        ceiling = k.select(present, stored_extreme(k, self.dtype, high=self.largest), self.start(k)[0])
        return ((k.minimum if self.largest else k.maximum)(state[0], ceiling), *state[1:])

    def needs_exact(self, k: Emitter, state: State, *, masked: bool) -> Value:
        """Of one element: a NaN, or one whose position would be lost as it equals the start value."""
        if not self.position:
            return state[0].is_nan()
        unbeaten = ~self._beats(state[0], self.start(k)[0])
        return unbeaten & (state[1] >= 0) if masked else unbeaten


class Watcher(ABC):
    """Every element that `reduction` takes must be shown to `watch`, and every result pass `finalize`."""

    reduction: Monoid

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

    def settle(self) -> None:
        """Finish watching here. LLVM would do it after a step's stores, and spill every element."""
        flags = self._flags.get().to(self._bits)
        self.k.store_in_order(self.k.stack(flags.lanes * self._bits.size), flags)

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


class WideWatcher(Watcher):
    """Taps that come in any order have no earlier one, so then every negative zero is flagged.

    With `gaps` between taps, so is a result that no element has beaten: its position may be an absent tap's.
    """

    reduction: FastMax

    def __init__(self, k: VectorEmitter, reduction: FastMax, lanes: int) -> None:
        super().__init__(k, reduction.dtype, reduction.largest, lanes)
        self.reduction = reduction

    def watch(self, elements: Sequence[Value]) -> None:
        parts = self._registers(elements)
        self._flag([self.k.either_is_nan(*(parts[at : at + 2] * 2)[:2]) for at in range(0, len(parts), 2)])
        if not self.reduction.in_order:
            lowest = functools.reduce(self.k.minimum, (part.view(self._bits) for part in parts))
            self._flag([lowest.eq(self._sign)])

    def finalize(self, state: State, is_result: Value | None) -> State:
        if self.reduction.position and self.reduction.gaps:
            best = state[0] if is_result is None else self.k.select(is_result, state[0], 0)
            self._flag([part.eq(self.reduction.start(self.k)[0]) for part in self._registers([best])])
        return state


class NarrowFastMax(Watcher, Monoid):
    """Integer comparisons of a narrow float's bits, which order positive numbers and reverse negative ones.

    The state is the highest bits, which win if they have the wanted sign, and the lowest, which win if not.
    Highest is by signed order for a maximum and by unsigned for a minimum: the wanted sign comes last.
    """

    def __init__(self, k: VectorEmitter, dtype: DType, largest: bool, lanes: int) -> None:
        super().__init__(k, dtype, largest, lanes)
        self.reduction = self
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
