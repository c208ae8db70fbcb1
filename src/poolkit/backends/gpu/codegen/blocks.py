"""Reductions across the threads of a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import StateVariable
from poolkit.formulas.emitter import I32, Value
from poolkit.formulas.monoids import State

DIGIT_BITS = 2  # three counters stay in registers, and halve the passes

Element = TypeVar("Element")


def merge_team(
    k: Builder,
    totals: Sequence[StateVariable],
    merge: Callable[[State, State], State],
    member: Value,
    team: int,
    spacing: int,
) -> None:
    """Leave in member 0 the totals of a whole team, whose members are `spacing` threads apart.

    The tree's shape is fixed, and so are the bits of a sum. Every thread of the block must get here.
    """
    if team == 1:
        return
    types = ([part.type for part in total.get()] for total in totals)
    slots = [[(ty, k.shared(ty.size * k.threads).at(k.thread, ty.size)) for ty in own] for own in types]
    with k.loop(1, k.constant(team.bit_length(), I32)) as level:
        half = k.constant(team, I32) >> level
        # A member writes its slot once, as it drops out, so one barrier a level is enough.
        with k.when((member >= half) & (member < 2 * half)):
            for total, own in zip(totals, slots, strict=True):
                for part, (_, slot) in zip(total.get(), own, strict=True):
                    slot.store(part)
        k.barrier()
        with k.when(member < half):
            for total, own in zip(totals, slots, strict=True):
                partner = tuple(slot.at(half, spacing * ty.size).load(ty) for ty, slot in own)
                total.set(merge(total.get(), partner))


class Team(ABC, Generic[Element]):
    """`team` neighbouring threads that share some elements. Every member gets the result of a pass."""

    k: Builder
    team: int

    @property
    def member(self) -> Value:
        return self.k.thread if self.team == self.k.threads else self.k.thread & self.team - 1

    @abstractmethod
    def elements(self) -> Iterator[tuple[Element, Value]]:
        """Emit a loop over this member's share, and yield an element and its number in the body."""

    def fold(
        self, start: State, lift: Callable[[Element, Value], State], *merges: Callable[[Value, Value], Value]
    ) -> State:
        k, total = self.k, StateVariable(self.k, start)

        def merge(a: State, b: State) -> State:
            return tuple(each(x, y) for each, x, y in zip(merges, a, b, strict=True))

        for element, number in self.elements():
            total.set(merge(total.get(), lift(element, number)))
        if self.team == 1:
            return total.get()
        merge_team(k, [total], merge, self.member, self.team, 1)
        teams = k.threads // self.team
        own = k.thread >> self.team.bit_length() - 1 if teams > 1 else 0
        slots = [k.shared(teams * part.type.size).at(own, part.type.size) for part in start]
        with k.when(self.member.eq(0)):
            for slot, part in zip(slots, total.get(), strict=True):
                slot.store(part)
        k.barrier()
        return tuple(slot.load(part.type) for slot, part in zip(slots, start, strict=True))

    def bisect(
        self, lowest: Value, bits: int, rank: Value, is_below: Callable[[Element, Value, Value], Value]
    ) -> Value:
        """The largest of 2 ** bits numbers from `lowest` on that no more than `rank` elements are below."""
        k, ty, found = self.k, lowest.type, self.k.variable(lowest)
        with k.loop(0, k.fixed(bits), DIGIT_BITS) as done:
            # By way of the unsigned type, since the trials wrap around and a loop's index promises not to.
            step = (k.constant(1, ty.unsigned) << (bits - DIGIT_BITS - done).to(ty.unsigned)).view(ty)
            trials = [found.get() + step * digit for digit in range(1, 1 << DIGIT_BITS)]
            below = self.fold(
                (k.constant(0, rank.type),) * len(trials),
                lambda each, number: tuple(is_below(each, number, trial).to(rank.type) for trial in trials),
                *[Value.__add__] * len(trials),
            )
            for trial, count in zip(trials, below, strict=True):
                found.set(k.select(count > rank, found.get(), trial))
        return found.get()
