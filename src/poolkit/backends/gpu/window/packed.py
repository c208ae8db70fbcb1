"""Maxima and minima of 8- and 16-bit elements, for two neighbouring windows in the halves of one register.

Integers have an instruction for that. The floats' own (HMNMX2) orders the zeros and rewrites NaN, so floats
take a packed comparison, whose mask then selects the bits of the winner and its position alike.
"""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.window.patches import PatchValues
from poolkit.backends.gpu.window.stages import Arithmetic, Method
from poolkit.formulas.emitter import I32, U16, U32, Emitter, Value, storage
from poolkit.formulas.monoids import Extremum, State, stored_extreme

_BOTH_HALVES = 0x10001
# The first compute capability with the instructions.
_CAPABILITIES = {"float16": 53, "bfloat16": 90, "int16": 90, "uint16": 90, "int8": 90, "uint8": 90}


def can_pack(method: Method, capability: int) -> bool:
    pool = method.pool
    has_positions = len(pool.outputs) > 1  # which need a mask, and no comparison of integers gives one
    return (
        pool.selects
        and method.neutral_padding
        and capability >= _CAPABILITIES.get(pool.source.numpy.name, capability + 1)
        and (pool.source.is_float or not has_positions)
    )


def _pair(low: Value, high: Value) -> Value:
    """Each in the top of its half, where an 8-bit element has its sign in the right place."""
    bits = low.type.bits
    low, high = (each.view(each.type.unsigned).to(U32) for each in (low, high))
    return low << 16 - bits | high << 32 - bits


@dataclass(frozen=True)
class _PairedExtremum(Extremum):
    def start(self, k: Emitter) -> State:
        return (_pair(*[stored_extreme(k, self.dtype, high=not self.largest)] * 2),)

    def lift(self, k: Emitter, stored: Value, position: Value | None = None) -> State:
        return (stored,) if position is None else (stored, position * _BOTH_HALVES)

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        assert isinstance(k, Builder)
        if not self.dtype.is_float:
            name = f"{'max' if self.largest else 'min'}_{'s' if self.dtype.family == 'signed' else 'u'}16x2"
            return (k.define(U32, f"{name}({earlier[0].text}, {later[0].text})"),)

        def mask(test: str, a: Value, b: Value) -> Value:
            kind = "f16x2" if self.dtype.numpy.name == "float16" else "bf16x2"
            return k.define(U32, f"set_{test}_u32_{kind}({a.text}, {b.text})")

        beats = mask("gt", later[0], earlier[0]) if self.largest else mask("gt", earlier[0], later[0])
        takes = beats | mask("nan", later[0], later[0])
        return tuple(
            old ^ ((old ^ new) & takes.view(old.type)) for old, new in zip(earlier, later, strict=True)
        )


class Paired(Arithmetic):
    """A state is that of a window and of the next one along the last dimension."""

    def __init__(self, single: Arithmetic) -> None:
        own = single.reduction
        assert isinstance(own, Extremum)
        paired = _PairedExtremum(own.dtype, own.largest, own.position, own.gaps)
        super().__init__(single.k, single.signature, single.arguments, paired)
        self._single = own

    def renumbered(self, state: State, taps: int) -> State:
        return super().renumbered(state, taps * _BOTH_HALVES)

    def taps(self, taps: PatchValues, stride: int) -> PatchValues:
        """Each element that has one `stride` further on, with that one."""
        partners = {place: taps.get((*place[:-1], place[-1] + stride)) for place in taps}
        return {at: {"x": _pair(taps[at]["x"], other["x"])} for at, other in partners.items() if other}

    def half(self, state: State, number: int) -> State:
        ty, shift = storage(self._single.dtype), 16 * number
        stored = (state[0] >> shift + 16 - ty.bits).to(ty.unsigned).view(ty)
        position = (state[1] >> shift).to(U16).to(I32) if self.position else None
        return self._single.lift(self.k, stored, position)
