"""The extremum of narrow floats for processors whose lanes are 32 bits wide whatever they hold."""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.formulas.convert import widen
from poolkit.formulas.emitter import F32, Emitter, Value
from poolkit.formulas.monoids import Extremum, State, stored_extreme


@dataclass(frozen=True)
class WidenedExtremum(Extremum):
    """As `Extremum`, but the key is the element in float32, which costs one instruction and not seven."""

    def start(self, k: Emitter) -> State:
        position = k.constant(-1, self.position) if self.position else None
        return self.lift(k, stored_extreme(k, self.dtype, high=not self.largest), position)

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        state = stored, widen(k, stored, self.dtype, F32)
        return (*state, position) if self.position and position is not None else state

    def _displaces(self, k: Emitter, earlier: State, later: State) -> Value:
        return self._beats(later[1], earlier[1]) | later[1].is_nan()
