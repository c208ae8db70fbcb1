"""What the chord kernel computes at a tap and at an output: a pooling, its tangent, or a sum's gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.separable.source_sink import sliding_reduction
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, U8, Value, storage
from poolkit.formulas.monoids import Counted, Monoid, State, Total
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, Arguments, WindowSignature
from poolkit.formulas.windows import (
    Reader,
    apply_divisor,
    apply_share,
    finish_window,
    is_unmasked,
    lift_padding,
    lift_tap,
)
from poolkit.spec.dtypes import FLOAT64, DType


class Callbacks(NamedTuple):
    """The callbacks of `finish_window`, for one vector of outputs."""

    read: Reader
    taps: Callable[[str], Value]
    locate: Callable[[Value], Value]
    on_padding: Callable[[Value], Value]


class ChordArithmetic(ABC):
    """Tables hold *entries*. Those are states of `reduction`, unless a tap's state depends on its window."""

    reduction: Monoid
    has_states = True

    def __init__(
        self,
        k: VectorEmitter,
        signature: WindowSignature,
        arguments: Arguments,
        dtypes: Mapping[str, DType],
        *,
        is_long: bool,
        tracks: bool,
    ) -> None:
        self.k, self.signature, self.arguments, self.dtypes = k, signature, arguments, dtypes
        self.position = signature.position_type if tracks else None
        is_wide = is_long or signature.formula.has_steep_shares or FLOAT64 in dtypes.values()
        self.type = F64 if is_wide else F32
        self.reduction = self._reduction(LONGEST_FLOAT32_SUM + is_long)

    def _reduction(self, chain: int) -> Monoid:
        return Total(FLOAT64, self.type)

    @abstractmethod
    def lift(self, read: Reader) -> State: ...

    def absent(self) -> State:
        return self.reduction.start(self.k)

    def padding(self) -> State:
        return self.absent()

    def state(self, entry: State, tap_number: Value, read: Reader) -> State:
        """Of a run that begins at this tap. `read` gives what its window saved."""
        return entry

    @abstractmethod
    def finish(self, state: State, window: Callbacks) -> dict[str, Value]: ...


class ChordPooling(ChordArithmetic):
    """An entry's position counts from its own first tap."""

    def _reduction(self, chain: int) -> Monoid:
        return sliding_reduction(self.signature, self.arguments, chain, self.position)

    @property
    def _first(self) -> Value | None:
        return self.k.constant(0, self.position) if self.position else None

    def lift(self, read: Reader) -> State:
        return lift_tap(self.k, self.signature, self.arguments, self.reduction, read, self._first)

    def padding(self) -> State:
        return lift_padding(self.k, self.signature, self.arguments, self.reduction, self._first)

    def state(self, entry: State, tap_number: Value, read: Reader) -> State:
        if not self.position:
            return entry
        return (*entry[:-1], self.k.select(entry[-1] < 0, -1, entry[-1] + tap_number.to(self.position)))

    def finish(self, state: State, window: Callbacks) -> dict[str, Value]:
        if isinstance(self.reduction, Counted):
            state = (state[0].to(self.signature.count_type), *state[1:])
        return finish_window(
            self.k, self.signature, self.arguments, self.reduction, state, **window._asdict()
        )


class ChordTangent(ChordArithmetic):
    def lift(self, read: Reader) -> State:
        dx = widen(self.k, read("dx"), self.dtypes["dx"], self.type)
        present = is_unmasked(self.k, self.signature, read)
        return (dx if present is None else self.k.select(present, dx, 0),)

    def finish(self, state: State, window: Callbacks) -> dict[str, Value]:
        total, tied = apply_divisor(self.signature, self.arguments, state[0], window.read, window.taps)
        total = total if tied is None else self.k.select(tied, total, 0)
        return {"dy": narrow(self.k, total, self.dtypes["dy"])}


class SharedTangent(ChordTangent):
    """Where shares vary, an entry is one tap: its seed, whether it is present, its element and weight."""

    has_states = False

    @property
    def _names(self) -> list[str]:
        return [name for name in ("x", "weights") if name in self.dtypes]

    def lift(self, read: Reader) -> State:
        present = is_unmasked(self.k, self.signature, read)
        flag = self.k.constant(1, U8) if present is None else present.to(U8)
        return *super().lift(read), flag, *map(read, self._names)

    def absent(self) -> State:
        types = self.type, U8, *(storage(self.dtypes[name]) for name in self._names)
        return tuple(self.k.constant(0, ty) for ty in types)

    def state(self, entry: State, tap_number: Value, read: Reader) -> State:
        dx, present, *operands = entry
        own = dict(zip(self._names, operands, strict=True))
        term = apply_share(
            self.k, self.signature, self.arguments, dx, lambda n: own[n] if n in own else read(n)
        )
        return (self.k.select(present.ne(0), term, 0),)


class SumGradient(ChordArithmetic):
    """The taps are the outputs over an element."""

    def lift(self, read: Reader) -> State:
        k, signature = self.k, self.signature
        dy = widen(k, read("dy"), self.dtypes["dy"], self.type)
        # Counts were saved if they matter. If not, a window over an element has enough.
        share, tied = apply_divisor(
            signature, self.arguments, dy, read, lambda _: k.constant(1, signature.count_type)
        )
        return (share if tied is None else k.select(tied, share, 0),)

    def finish(self, state: State, window: Callbacks) -> dict[str, Value]:
        present = is_unmasked(self.k, self.signature, window.read)
        total = state[0] if present is None else self.k.select(present, state[0], 0)
        return {"dx": narrow(self.k, total, self.dtypes["dx"])}
