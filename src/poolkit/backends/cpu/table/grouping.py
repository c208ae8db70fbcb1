"""A stable radix sort of links by target row, with the heavy hitters set apart. Its time follows the links.

1. A sample of the ids names the *frequent* rows, and gives each a slot.
2. Each chunk of links is split into the links to frequent rows and, by counting, buckets of the rest.
3. Each bucket is collected from all chunks and radix-sorted, inside the cache, into one list.

Only step 2 takes rows from the caller's ids, and it reads each id once. Everything after it works on
checked copies, called entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, Variable, VectorEmitter
from poolkit.backends.cpu.table.frame import Frame, groups
from poolkit.backends.cpu.table.layout import LayoutSignature
from poolkit.backends.cpu.table.links import cursor
from poolkit.backends.cpu.table.schedule import CHANCE_HITS, SLOT_BITS, SORT_SCRATCH_LINKS, LinkGrouping
from poolkit.formulas.emitter import I64, U16, U32, U64, ScalarType, Value
from poolkit.formulas.windows import both
from poolkit.spec.index_map import Identity
from poolkit.spec.sizes import CACHE_LINE

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: its multiples spread evenly
# Entries are counted in groups, loads first. A load that may alias an earlier store has to wait for that
# store's address, so one entry at a time would make one long chain of such waits.
_GROUP = 8


class IntegerArray(NamedTuple):
    """An array of integers in a kernel's own memory. All but `load` work in I64."""

    k: VectorEmitter
    address: Pointer
    type: ScalarType = I64

    def load(self, position: Index, lanes: int = 1) -> Value:
        return self.k.load(self.after(position), self.type, lanes)

    def get(self, position: Index) -> Value:
        return self.load(position).to(I64)

    def set(self, position: Index, value: Index) -> None:
        self.k.store(self.after(position), self.k.index(value).to(self.type))

    def after(self, count: Index) -> Pointer:
        return self.address + self.k.index(count) * self.type.size

    def fill(self, count: Value, value: int) -> None:
        self.k.fill(self.address, count, self.k.constant(value, self.type))

    def take(self, positions: Sequence[Value]) -> list[Value]:
        """Count one more at each position, and give the counts before."""
        counts = []
        for position in positions:
            counts.append(self.get(position))
            self.set(position, counts[-1] + 1)
        return counts

    def counts_to_starts(self, count: Value, first: Index = 0) -> None:
        total = self.k.variable(self.k.index(first))
        with self.k.loop(0, count) as position:
            start = total.get()
            total.set(start + self.get(position))
            self.set(position, start)


def entry_bytes(signature: LayoutSignature) -> int:
    return 8 if isinstance(signature.source, Identity) else 16


class Entries(NamedTuple):
    """A list of links: a key (row or slot) above the link's number, and then any source row."""

    frame: Frame
    address: Pointer

    def after(self, count: Index) -> Pointer:
        return self.address + self.frame.k.index(count) * entry_bytes(self.frame.signature)

    def key(self, position: Value) -> Value:
        k = self.frame.k
        return (k.load(self.after(position), U64) >> k.parameter("link_bits", U64)).view(I64)

    def link(self, position: Value) -> Value:
        k = self.frame.k
        return k.load(self.after(position), I64) & ((k.index(1) << k.parameter("link_bits")) - 1)

    def source(self, position: Value) -> Value:
        if isinstance(self.frame.signature.source, Identity):
            return self.link(position)
        return self.frame.k.load(self.after(position) + 8, I64)

    def set(self, position: Value, key: Value, link: Value, source: Value) -> None:
        k = self.frame.k
        k.store(self.after(position), key << k.parameter("link_bits") | link)
        if not isinstance(self.frame.signature.source, Identity):
            k.store(self.after(position) + 8, source)

    def prefetch(self, position: Value, count: int, *, write: bool = False) -> None:
        for offset in range(0, count * entry_bytes(self.frame.signature), CACHE_LINE):
            self.frame.k.prefetch(self.after(position) + offset, write=write)

    def copy(self, places: Sequence[Value], origin: Entries, positions: Sequence[Value]) -> None:
        k, words = self.frame.k, entry_bytes(self.frame.signature) // 8
        entries = [k.load(origin.after(position), I64, words) for position in positions]
        for place, entry in zip(places, entries, strict=True):
            k.store(self.after(place), entry)


def sorted_entries(frame: Frame) -> tuple[Entries, Value]:
    """With their number."""
    return Entries(frame, frame.temporary("sorted")), frame.k.load(frame.temporary("total"), I64)


def temporary_bytes(signature: LayoutSignature, plan: LinkGrouping, links: int) -> dict[str, int]:
    entries = links * entry_bytes(signature)
    sizes = {
        "cells": 8 << plan.cell_bits,  # by a row's hash: the row above its slot, or -1
        "frequent": 8 * plan.slots,  # by slot: the row, or -1
        "starts": 2 * plan.chunks * ((1 << plan.bucket_bits) + 1),  # by chunk: the bounds of its buckets
        "split": entries,
        "sorted": entries,
        "spare": entries if links > SORT_SCRATCH_LINKS else 0,  # untouched unless a bucket outgrows scratch
        "total": 8,  # of the sorted entries
    }
    return dict.fromkeys(sizes, 0) if plan.is_direct else sizes


def _buckets(k: VectorEmitter) -> Value:
    return k.index(1) << k.parameter("bucket_bits")


def cell_of(k: VectorEmitter, row: Value) -> Value:
    return (row.view(U64) * _GOLDEN >> (64 - k.parameter("cell_bits", U64))).view(I64)


def _starts(frame: Frame, chunk: Value) -> IntegerArray:
    return IntegerArray(frame.k, frame.temporary("starts") + chunk * (_buckets(frame.k) + 1) * 2, U16)


def _bucket_part(frame: Frame, chunk: Value, bucket: Value) -> tuple[Value, Value]:
    """Where in "split" a chunk has the entries of a bucket."""
    origin, starts = chunk * frame.k.parameter("chunk_links"), _starts(frame, chunk)
    return origin + starts.get(bucket), origin + starts.get(bucket + 1)


def frequent_part(frame: Frame, chunk: Value) -> tuple[Value, Value]:
    """Where in "split" a chunk has the entries of frequent rows: before its buckets."""
    origin = chunk * frame.k.parameter("chunk_links")
    return origin, origin + _starts(frame, chunk).get(0)


def sampled_link(number: Value, stretch: Value) -> Value:
    """One from a stretch of links, at a place that no period in the ids is likely to follow."""
    return number * stretch + ((number.view(U64) * _GOLDEN >> 40).view(I64) * stretch >> 24)


def sample_scratch_bytes(plan: LinkGrouping) -> int:
    return 8 * plan.samples + (16 << plan.cell_bits)


def emit_sample(frame: Frame) -> None:
    k = frame.k
    samples, slots = k.parameter("samples"), k.parameter("slots")
    cells = k.index(1) << k.parameter("cell_bits")
    drawn = IntegerArray(k, k.scratch)
    leaders = IntegerArray(k, drawn.after(samples))
    leads = IntegerArray(k, leaders.after(cells))
    with frame.tasks(planes=False):
        lookup, frequent = (IntegerArray(k, frame.temporary(name)) for name in ("cells", "frequent"))
        lookup.fill(cells, -1)
        frequent.fill(slots, -1)
        leads.fill(cells, 0)

        stretch, find = frame.links // samples, cursor(frame, "target", k.index(0))
        with k.loop(0, samples) as number:
            row, exists = find(sampled_link(number, stretch))
            drawn.set(number, row if exists is None else k.select(exists, row, -1))

        # A majority vote in each cell: its leader gains by its own samples and loses by those of other rows.
        with k.loop(0, samples) as number:
            row = drawn.get(number)
            cell = cell_of(k, row)
            leader = k.select(leads.get(cell).eq(0), row, leaders.get(cell))
            leaders.set(cell, leader)
            leads.set(cell, leads.get(cell) + k.select(leader.eq(row), k.index(1), -1))

        # Slots go to the clearest leads first.
        used, bar = k.variable(k.index(0)), k.variable(samples >> 4)
        with k.forever():
            least = k.maximum(bar.get(), k.parameter("least_hits"))
            with k.loop(0, cells) as cell, k.when(leads.get(cell) >= least, rarely=True):
                row, slot = leaders.get(cell), used.get()
                with k.when((row >= 0) & (slot < slots)):
                    lookup.set(cell, row << SLOT_BITS | slot)
                    frequent.set(slot, row)
                    leads.set(cell, 0)
                    used.set(slot + 1)
            k.break_if(used.get().eq(0) & (least < 2 * CHANCE_HITS))  # the ids are spread evenly
            k.break_if(least.eq(k.parameter("least_hits")) | used.get().eq(slots))
            bar.set(least >> 1)


def split_scratch_bytes(signature: LayoutSignature, plan: LinkGrouping) -> int:
    return plan.chunk_links * entry_bytes(signature) + 4 * ((1 << plan.bucket_bits) + 1)


def emit_split(frame: Frame) -> None:
    k, buckets = frame.k, _buckets(frame.k)
    rare = Entries(frame, k.scratch)
    counts = IntegerArray(k, rare.after(k.parameter("chunk_links")), U32)

    def bucket(position: Value) -> Value:
        # The bits above the first digit: neighbouring rows stay together, and any wide range is spread.
        return rare.key(position) >> k.parameter("digit_bits") & (buckets - 1)

    with frame.tasks(planes=False) as chunk:
        begin, end = frame.span(chunk, frame.links)
        split = Entries(frame, Entries(frame, frame.temporary("split")).after(begin))
        frequent_count, rare_count = _part_links(frame, begin, end, split, rare)
        counts.fill(buckets + 1, 0)
        for group in groups(k, 0, rare_count, _GROUP):
            # The last loop writes all over these lines, which the processor would not foresee.
            split.prefetch(frequent_count + group[0], len(group), write=True)
            counts.take([bucket(position) for position in group])
        counts.counts_to_starts(buckets + 1, frequent_count)
        with k.loop(0, buckets + 1) as part:
            _starts(frame, chunk).set(part, counts.get(part))
        for group in groups(k, 0, rare_count, _GROUP):
            split.copy(counts.take([bucket(position) for position in group]), rare, group)


def _part_links(
    frame: Frame, begin: Value, end: Value, frequent: Entries, rare: Entries
) -> tuple[Value, ...]:
    """List the links that exist as frequent or as rare, and give the length of each list."""
    k = frame.k
    find_source, find_target = cursor(frame, "source", begin), cursor(frame, "target", begin)
    frequent_count, rare_count = k.variable(k.index(0)), k.variable(k.index(0))
    cells = IntegerArray(k, frame.temporary("cells"))

    def append(entries: Entries, count: Variable[Value], wanted: Value | None, *entry: Value) -> None:
        # An unwanted entry is written too, and then overwritten: no branch could be predicted.
        entries.set(count.get(), *entry)
        count.set(count.get() + (1 if wanted is None else wanted.to(I64)))

    for looks_up in k.branches(_has_frequent_rows(frame)):
        for group in groups(k, begin, end, _GROUP // 2 if looks_up else 1):
            links = [(link, *find_source(link), *find_target(link)) for link in group]
            found = [cells.get(cell_of(k, row)) if looks_up else None for *_, row, _ in links]
            for (link, source, has_source, row, has_target), cell in zip(links, found, strict=True):
                is_rare = exists = both(has_source, has_target)
                if cell is not None:
                    matches, slot = (cell >> SLOT_BITS).eq(row), cell & ((1 << SLOT_BITS) - 1)
                    append(frequent, frequent_count, both(exists, matches), slot, link, source)
                    is_rare = both(exists, ~matches)
                append(rare, rare_count, is_rare, row, link, source)
    return frequent_count.get(), rare_count.get()


def _has_frequent_rows(frame: Frame) -> Value:
    k = frame.k
    first = k.variable(k.index(-1))
    with k.when(k.parameter("slots") > 0):
        first.set(IntegerArray(k, frame.temporary("frequent")).get(0))
    return first.get() >= 0


def sort_scratch_bytes(signature: LayoutSignature, plan: LinkGrouping, links: int) -> int:
    return (8 << plan.digit_bits) + min(links, SORT_SCRATCH_LINKS) * entry_bytes(signature)


def emit_sort(frame: Frame) -> None:
    k = frame.k
    digit_bits, passes = k.parameter("digit_bits"), k.parameter("passes")
    digits = k.index(1) << digit_bits
    counts = IntegerArray(k, k.scratch)
    with frame.tasks(planes=False) as bucket:
        place = k.variable((k.index(0), k.index(0)))
        with k.loop(0, k.parameter("chunks")) as chunk:
            begin, end = _bucket_part(frame, chunk, bucket)
            before, within = place.get()
            place.set((before + begin - frequent_part(frame, chunk)[1], within + end - begin))
        first, size = place.get()
        with k.when(bucket.eq(_buckets(k) - 1)):
            k.store(frame.temporary("total"), first + size)

        # Passes alternate between two lists, and the last must end in the right one.
        home, spare = (Entries(frame, frame.temporary(name)).after(first) for name in ("sorted", "spare"))
        away = (
            k.select(size > SORT_SCRATCH_LINKS, spare.number(), counts.after(digits).number()) - home.number()
        )

        def side(passes_left: Value, home: Pointer = home, away: Value = away) -> Entries:
            return Entries(frame, home + away * (passes_left & 1))

        split, collected = Entries(frame, frame.temporary("split")), k.variable(k.index(0))
        with k.loop(0, k.parameter("chunks")) as chunk:
            begin, end = _bucket_part(frame, chunk, bucket)
            later = _bucket_part(frame, k.minimum(chunk + 2, k.parameter("chunks") - 1), bucket)[0]
            for group in groups(k, 0, end - begin, _GROUP):
                places = [collected.get() + position for position in group]
                if len(group) > 1:
                    split.prefetch(later + group[0], _GROUP)
                    Entries(frame, home).prefetch(places[0] + 16 * _GROUP, _GROUP, write=True)
                side(passes).copy(places, split, [begin + position for position in group])
            collected.set(collected.get() + end - begin)

        with k.loop(0, passes) as number:
            origin, result = side(passes - number), side(passes - number - 1)
            shift = k.select(number > 0, number * digit_bits + k.parameter("bucket_bits"), 0)
            counts.fill(digits, 0)
            for group in groups(k, 0, size, _GROUP):
                counts.take([origin.key(position) >> shift & (digits - 1) for position in group])
            counts.counts_to_starts(digits)
            for group in groups(k, 0, size, _GROUP):
                places = counts.take([origin.key(position) >> shift & (digits - 1) for position in group])
                result.copy(places, origin, group)
