"""Merging vectors of states, with fewer instructions until a tile shows a value that needs care."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.formulas.emitter import Emitter, Value
from poolkit.formulas.reductions import Counted, Extremum, Reduction, State


@dataclass(frozen=True)
class PlainExtremum(Extremum):
    """A float extremum that is exact while every element is ordinary: see `is_unusual`."""

    masked: bool = False

    def _displaces(self, k: Emitter, earlier: State, later: State) -> Value:
        return self._beats(later[0], earlier[0])

    def merge(self, k: Emitter, earlier: State, later: State) -> State:
        best = (k.maximum if self.largest else k.minimum)(later[0], earlier[0])
        if not self.position:
            return (best,)
        # Comparing bits runs on other ports than comparing floats, and keeps LLVM from making `best` a blend.
        bits = best.type.signed
        return best, k.select(best.view(bits).eq(earlier[0].view(bits)), earlier[1], later[1])

    def is_unusual(self, k: Emitter, state: State) -> Value:
        """A NaN, or an element whose position would be lost because it equals the state of no elements."""
        if not self.position:
            return state[0].is_nan()
        start = k.constant(-math.inf if self.largest else math.inf, state[0].type)
        unbeaten = ~self._beats(state[0], start)
        return unbeaten & (state[1] >= 0) if self.masked else unbeaten


class Merger:
    """A reduction on vectors of `lanes` states. Pass every new state to `watch` before it is merged."""

    def __init__(self, k: VectorEmitter, reduction: Reduction, lanes: int, *, masked: bool = False) -> None:
        self.k = k
        self.reduction = reduction
        self.lanes = lanes
        self.empty = tuple(k.splat(part, lanes) for part in reduction.start(k))
        self.types = [part.type for part in self.empty]
        self.vector_bytes = lanes * sum(ty.size for ty in self.types)
        inner = reduction.inner if isinstance(reduction, Counted) else reduction
        self._plain: PlainExtremum | None = None
        if isinstance(inner, Extremum) and inner.dtype.is_float and not inner.dtype.is_narrow_float:
            self._plain = PlainExtremum(inner.dtype, inner.largest, inner.position, masked=masked)
        self._careful = k.variable(k.index(0))

    def relax(self) -> None:
        """Forget what was seen, when no earlier state will be merged again."""
        self._careful.set(self.k.index(0))

    def watch(self, state: State) -> None:
        k, plain = self.k, self._plain
        if plain is None:
            return
        state = state[isinstance(self.reduction, Counted) :]
        # Register by register, or LLVM would pack the truth values of all of them into one.
        width = min(self.lanes, k.target.vector_bytes // state[0].type.size)
        pieces = (range(first, first + width) for first in range(0, self.lanes, width))
        truths = (plain.is_unusual(k, tuple(k.shuffle(part, piece) for part in state)) for piece in pieces)
        with k.when(k.any(functools.reduce(operator.or_, truths)), rarely=True):
            self._careful.set(k.index(1))

    def variants(self) -> Iterator[Reduction]:
        """`for reduction in variants():` emits the loop's body for each reduction that may be needed."""
        if self._plain is None:
            yield self.reduction
            return
        plain = Counted(self._plain, self.types[0]) if isinstance(self.reduction, Counted) else self._plain
        for careful in self.k.branches(self._careful.get().ne(0), rarely=True):
            yield self.reduction if careful else plain

    def merge(self, terms: Sequence[Callable[[], State]], *, in_order: bool = True) -> State:
        """Each term is loaded just when it is needed, which spares registers."""
        if len(terms) == 1:
            return terms[0]()
        merged = self.k.variable(self.empty)
        for reduction in self.variants():
            merge = functools.partial(reduction.merge if in_order else reduction.merge_any_order, self.k)
            merged.set(functools.reduce(merge, (term() for term in terms)))
        return merged.get()

    def load(self, address: Pointer) -> State:
        """A vector of states whose parts lie one after another."""
        return tuple(
            self.k.load(at, ty, self.lanes) for at, ty in zip(self._parts(address), self.types, strict=True)
        )

    def store(self, address: Pointer, state: State) -> None:
        for at, part in zip(self._parts(address), state, strict=True):
            self.k.store(at, self.k.splat(part, self.lanes))

    def _parts(self, address: Pointer) -> list[Pointer]:
        sizes = [ty.size * self.lanes for ty in self.types]
        return [address + sum(sizes[:number]) for number in range(len(sizes))]
