"""Merging vectors of states, by `FastMax` until a tile shows a value that needs the exact rules."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterator, Sequence

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.fast_max import FastMax, WideWatcher, has_fast_max
from poolkit.formulas.emitter import I64, Value
from poolkit.formulas.monoids import Counted, Monoid, State


class Merger:
    """A reduction on vectors of `lanes` states. Pass every new state to `watch` before it is merged."""

    def __init__(self, k: VectorEmitter, reduction: Monoid, lanes: int, *, masked: bool = False) -> None:
        self.k, self.reduction, self.lanes, self._masked = k, reduction, lanes, masked
        self.empty = tuple(k.splat(part, lanes) for part in reduction.start(k))
        self.types = [part.type for part in self.empty]
        self.vector_bytes = lanes * sum(ty.size for ty in self.types)
        inner = self.inner = reduction.inner if isinstance(reduction, Counted) else reduction
        self._fast: FastMax | None = None
        self._speculative: Monoid = reduction
        if has_fast_max(inner):
            self._fast = FastMax(inner.dtype, inner.largest, inner.position, compares_bits=True)
            self._speculative = self._fast if inner is reduction else Counted(self._fast, self.types[0])
        self._needs_exact = k.variable(k.index(0))

    def relax(self) -> None:
        """Forget what was seen, when no earlier state will be merged again."""
        self._needs_exact.set(self.k.index(0))

    def watch(self, *states: State) -> None:
        k, fast, first = self.k, self._fast, int(isinstance(self.reduction, Counted))
        if fast is None:
            return
        # Register by register, or LLVM would pack the truth values of all of them into one.
        width = min(self.lanes, k.target.vector_bytes // self.types[first].size)
        pieces = [range(lane, lane + width) for lane in range(0, self.lanes, width)]
        registers = (
            tuple(k.shuffle(part, piece) for part in state[first:]) for state in states for piece in pieces
        )
        truths = (fast.needs_exact(k, register, masked=self._masked) for register in registers)
        # Once one is seen, the next would only be a branch to mispredict.
        with (
            k.when(self._needs_exact.get().eq(0)),
            k.when(k.any(functools.reduce(operator.or_, truths)), rarely=True),
        ):
            self._needs_exact.set(k.index(1))

    def variants(self) -> Iterator[Monoid]:
        """`for reduction in variants():` emits the loop's body for each reduction that may be needed."""
        if self._fast is None:
            yield self.reduction
            return
        for exact in self.k.branches(self._needs_exact.get().ne(0), rarely=True):
            yield self.reduction if exact else self._speculative

    def attempts(self) -> Iterator[tuple[Monoid, Callable[[Sequence[Value]], None]]]:
        """Emits work that may be repeated: by `FastMax`, with what is to watch its elements, then exactly."""
        k = self.k
        if self._fast is None or self._fast.position:  # which would gain too little for twice the code
            yield self.reduction, lambda _: None
            return
        with k.when(self._needs_exact.get().eq(0)):
            watcher = WideWatcher(k, self._fast, self.lanes)
            yield self._speculative, watcher.watch
            self._needs_exact.set(watcher.needs_exact().to(I64))
        with k.when(self._needs_exact.get().ne(0), rarely=True):
            yield self.reduction, lambda _: None

    def load(self, address: Pointer) -> State:
        """A vector of states whose parts lie one after another."""
        return self.k.load_parts(address, self.types, self.lanes)

    def store(self, address: Pointer, state: State) -> None:
        self.k.store_parts(address, state, self.lanes)


class RowBuffer:
    """States in scratch, from the `first` on. Each part has its own plane, so a vector may start at any."""

    def __init__(self, merger: Merger, first: Value, skipped: int = 0) -> None:
        self._k, self._lanes, self._types = merger.k, merger.lanes, merger.types
        planes = (merger.k.scratch + merger.k.parameter(f"states{n}.at") for n in range(len(merger.types)))
        self._starts = [
            at + first * ty.size + skipped * ty.size for at, ty in zip(planes, merger.types, strict=True)
        ]
        self.unread: Container[int] = ()  # parts that need not be stored

    def load(self, element: Value, lanes: int | None = None) -> State:
        planes = zip(self._starts, self._types, strict=True)
        return tuple(self._k.load(at + element * ty.size, ty, lanes or self._lanes) for at, ty in planes)

    def store(self, element: Value, state: State) -> None:
        for number, (at, part) in enumerate(zip(self._starts, state, strict=True)):
            if number not in self.unread:
                self._k.store(at + element * part.type.size, part)
