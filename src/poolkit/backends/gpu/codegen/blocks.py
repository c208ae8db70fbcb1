"""Reductions across the threads of a block."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import StateVariable
from poolkit.formulas.emitter import I32, Value
from poolkit.formulas.monoids import State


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
    slots = [
        [
            (part.type, k.shared(part.type.size * k.threads).at(k.thread, part.type.size))
            for part in total.get()
        ]
        for total in totals
    ]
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
