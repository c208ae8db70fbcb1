"""Sorting a tile in the same time whatever it holds: Batcher's bitonic sort, on vectors.

Each lane is sorted on its own, which needs no shuffle, and then neighbouring lanes are merged. So rank r ends
in lane r // vectors of vector r % vectors.
"""

from __future__ import annotations

from collections.abc import Sequence

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.scratch import Array
from poolkit.formulas.emitter import Value

GROUP = 8  # vectors that go through three stages in registers

_SORT = (
    *((0, 1), (2, 3), (4, 5), (6, 7), (0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    *((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)
_MERGE = tuple((a, a + distance) for distance in (4, 2, 1) for a in range(GROUP) if not a & distance)


def sort(k: VectorEmitter, words: Array, vectors: Value) -> None:
    """`vectors` is a power of two, and at least GROUP."""
    lanes = k.target.vector_bytes // words.type.size

    def sweep(network: Sequence[tuple[int, int]], distance: Value, run: Value) -> None:
        """Every second run is to descend, so its groups are taken backwards."""
        skipped = distance * (GROUP - 1) | run  # the bits that a group's first vector does not count through
        with k.loop(0, k.minimum(run + 1, vectors), run, entered=True) as odd:
            step = k.select(odd.eq(0), distance, -distance) * lanes
            start = words + k.select(odd.eq(0), 0, skipped) * lanes
            first = k.variable(k.index(0))
            with k.forever():
                places = [start + first.get() * lanes + step * n for n in range(GROUP)]
                held = [place.load(0, lanes) for place in places]
                for a, b in network:
                    held[a], held[b] = k.minimum(held[a], held[b]), k.maximum(held[a], held[b])
                for place, vector in zip(places, held, strict=True):
                    place[0] = vector
                first.set(((first.get() | skipped) + 1) & ~skipped)
                k.break_if(first.get() >= vectors)

    def merge(run: Value) -> None:
        distance = k.variable(run)
        with k.forever():
            distance.set(k.maximum(distance.get() >> 3, 1))  # a stage that is repeated changes nothing
            sweep(_MERGE, distance.get(), run)
            k.break_if(distance.get().eq(1))

    def exchange(vector: Value, partner: Value, bit: int) -> Value:
        """The greater of the two in the lanes that have this bit."""
        both = [k.minimum(vector, partner), k.maximum(vector, partner)]
        return k.shuffle(both, [lane + lanes * bool(lane & bit) for lane in range(lanes)])

    def swapped(vector: Value, bits: int) -> Value:
        return k.shuffle(vector, [lane ^ bits for lane in range(lanes)])

    sweep(_SORT, k.index(1), k.index(GROUP))
    run = k.variable(k.index(GROUP))
    with k.forever():
        k.break_if(run.get() >= vectors)
        run.set(run.get() * 2)
        merge(run.get())
    for level in range(lanes.bit_length() - 1):
        with k.loop(0, vectors >> 1, entered=True) as number:
            ends = words + number * lanes, words + (vectors - 1 - number) * lanes
            pair = [end.load(0, lanes) for end in ends]
            for end, own, other in zip(ends, pair, reversed(pair), strict=True):
                vector = exchange(own, swapped(other, (2 << level) - 1), 1 << level)
                for lower in reversed(range(level)):
                    vector = exchange(vector, swapped(vector, 1 << lower), 1 << lower)
                end[0] = vector
        merge(vectors)
