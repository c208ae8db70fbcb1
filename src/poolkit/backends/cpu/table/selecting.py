"""The keys of two neighbouring ranks in a list: radix selection, and then ranking by counting.

Neither step branches on the data, so no order of the keys is slow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.table.frame import groups
from poolkit.backends.cpu.table.grouping import IntegerArray
from poolkit.formulas.emitter import I64, TRUTH, Value
from poolkit.formulas.ranks import highest_key

COUNTED_KEYS = 40  # up to here, comparing every pair costs less than a histogram
DIGIT_BITS = (5, 11)  # a histogram has about a bin for every two keys, and stays in the first cache
HISTOGRAM_BYTES = 8 << DIGIT_BITS[1]
_TOGETHER = 4  # vectors that are ranked in one pass over the keys, or keys that are binned side by side


def rank_by_counting(
    k: VectorEmitter,
    count: Value,
    key_at: Callable[[Value], Value],
    candidates: Sequence[Value],
    ranks: Sequence[Value],
    best: Sequence[Value],
) -> tuple[Value, ...]:
    """`best`, lowered in each lane to any candidate that has no more keys above it than its rank allows."""
    ty, lanes = candidates[0].type, candidates[0].lanes
    above = k.variable((k.constant(0, ty),) * len(candidates), lanes)
    with k.loop(0, count, entered=True) as position:
        key = key_at(position)
        above.set(tuple(n + (key > each).to(ty) for n, each in zip(above.get(), candidates, strict=True)))
    for n, each in zip(above.get(), candidates, strict=True):
        best = [
            k.select(count.to(ty) - n > rank, k.minimum(old, each), old)
            for old, rank in zip(best, ranks, strict=True)
        ]
    return tuple(best)


def select_in_lanes(
    k: VectorEmitter, keys: Pointer, count: Value, ranks: Sequence[Value], lanes: int
) -> tuple[Value, ...]:
    """From `count` vectors, with a short list in each lane."""
    ty = ranks[0].type

    def key_at(position: Value) -> Value:
        return k.load(keys + position * (lanes * ty.size), ty, lanes)

    best = k.variable((k.constant(highest_key(ty), ty),) * len(ranks), lanes)
    with k.loop(0, count, _TOGETHER) as first:
        candidates = [key_at(k.minimum(first + n, count - 1)) for n in range(_TOGETHER)]
        best.set(rank_by_counting(k, count, key_at, candidates, ranks, best.get()))
    return best.get()


def select_in_list(
    k: VectorEmitter, keys: IntegerArray, count: Value, ranks: Sequence[Value], histogram: Pointer
) -> tuple[Value, ...]:
    """The list is overwritten. Whatever it holds, or comes to hold, nothing outside it is touched."""
    ty, lanes = keys.type, k.target.vector_bytes // keys.type.size
    highest = k.constant(highest_key(ty), ty)
    # The keys that are left, the number dropped below them, and the least of those dropped above.
    left = k.variable((count, k.index(0), highest))
    is_uniform = k.variable(k.constant(False, TRUTH))
    with k.loop(0, k.select(count > COUNTED_KEYS, k.index(ty.bits // DIGIT_BITS[0] + 1), 0)):
        size, below, successor = left.get()
        with k.when((size > COUNTED_KEYS) & ~is_uniform.get()):
            least, most = _extremes(k, keys, size, lanes)
            is_uniform.set(least.eq(most))
            with k.when(least.ne(most)):
                kept, dropped, following = _keep_bin(
                    k, keys, size, ranks[0].to(I64) - below, least, most, histogram
                )
                left.set((kept, below + dropped, k.minimum(successor, following)))

    size, below, successor = left.get()
    ranks = [rank - below.to(ty) for rank in ranks]
    found = k.variable((highest,) * len(ranks))
    for is_long in k.branches(size > COUNTED_KEYS, rarely=True):
        if is_long:  # and so all one key
            found.set(
                tuple(k.select(rank < size.to(ty), k.load(keys.address, ty), successor) for rank in ranks)
            )
            continue
        best = k.variable((successor,) * len(ranks), lanes)
        with k.loop(0, size, 2 * lanes) as first:
            # Single loads need not wait for the stores that wrote the list, as a vector would.
            halves = range(lanes), range(lanes, 2 * lanes)
            candidates = [
                k.join([keys.load(k.minimum(first + n, size - 1)) for n in half]) for half in halves
            ]
            best.set(rank_by_counting(k, size, keys.load, candidates, ranks, best.get()))
        found.set(tuple(_across(k, "smin", each) for each in best.get()))
    return found.get()


def _across(k: VectorEmitter, operation: str, vector: Value) -> Value:
    return k.intrinsic(f"vector.reduce.{operation}.v{vector.lanes}{vector.type}", vector.type, 1, vector)


def _extremes(k: VectorEmitter, keys: IntegerArray, count: Value, lanes: int) -> tuple[Value, Value]:
    """Of at least one whole vector."""
    first = k.load(keys.address, keys.type, lanes)
    extremes = k.variable((first, first))
    with k.loop(0, count, lanes, entered=True) as position:
        vector = keys.load(k.minimum(position, count - lanes), lanes)
        least, most = extremes.get()
        extremes.set((k.minimum(least, vector), k.maximum(most, vector)))
    least, most = extremes.get()
    return _across(k, "smin", least), _across(k, "smax", most)


def _keep_bin(
    k: VectorEmitter,
    keys: IntegerArray,
    count: Value,
    rank: Value,
    least: Value,
    most: Value,
    histogram: Pointer,
) -> tuple[Value, Value, Value]:
    """Cut the keys' range into bins, and move those of the bin that has `rank` to the front.

    Gives their number, the number in lower bins, and the least key in higher ones.
    """
    ty, bins = keys.type, IntegerArray(k, histogram, keys.type)
    bits = k.clamp(63 - k.count_bits("leading", count), *DIGIT_BITS)
    shift = k.maximum(ty.bits - k.count_bits("leading", most - least).to(I64) - bits, 0).to(ty.unsigned)
    last = (k.index(1) << bits) - 1

    def bin_of(key: Value) -> Value:
        return ((key - least).view(ty.unsigned) >> shift).to(I64) & last

    bins.fill(last + 1, 0)
    for group in groups(k, 0, count, _TOGETHER):
        bins.take([bin_of(keys.load(position)) for position in group])
    place = k.variable((k.index(0), k.index(0)))
    with k.forever():
        chosen, below = place.get()
        k.break_if((below + bins.get(chosen) > rank) | chosen.eq(last))
        place.set((chosen + 1, below + bins.get(chosen)))
    chosen, below = place.get()

    # Most vectors hold no key of the bin, and cost a comparison.
    lanes, unsigned = k.target.vector_bytes // ty.size, ty.unsigned
    start, width = least + (chosen.to(unsigned) << shift).view(ty), k.constant(1, unsigned) << shift
    kept, following = k.variable(k.index(0)), k.variable(k.constant(highest_key(ty), ty), lanes)
    for group in groups(k, 0, count, lanes):
        vector = keys.load(group[0], len(group))
        is_inside = (vector - start).view(unsigned) < width
        is_inside &= vector >= start
        following.set(
            k.select((vector > start) & ~is_inside, k.minimum(following.get(), vector), following.get())
        )
        with k.when(k.any(is_inside) if len(group) > 1 else None):
            for key in [keys.load(position) for position in group]:
                k.store(keys.after(kept.get()), key)
                kept.set(kept.get() + (((key - start).view(unsigned) < width) & (key >= start)).to(I64))
    return kept.get(), below, _across(k, "smin", following.get())
