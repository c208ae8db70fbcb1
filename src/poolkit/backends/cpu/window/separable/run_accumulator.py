"""A run-merging accumulator: scatter-adds gradients to their winners in few scalar additions.

Neighbouring windows mostly share a winner. So each lane sums a run of outputs with one winner in a register,
and lists the entry (the winner's key and the sum) only when the run ends. Listed entries are added to the
totals one by one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.window.separable.packing import LEAST_PACKED_BYTES, Packer
from poolkit.backends.cpu.window.separable.tiles import Tile, divide
from poolkit.backends.cpu.window.separable.tiling import ScratchLayout
from poolkit.formulas.emitter import I32, U32, ScalarType, Value
from poolkit.spec.sizes import round_up

# Neighbouring entries often share a winner too, and each addition to it would wait for the one before.
INTERLEAVE = 8
STREAM_LENGTH = 24  # not a power of two, which would share cache sets; but a block is whole vectors
NO_WINNER = -1  # the key of a winner that has no total

Entries = tuple[Value, Value]  # keys and shares


def argmax_tap(k: VectorEmitter, stored: Value, ty: ScalarType) -> Value:
    """A caller's own argmax taps may hold anything, and must not wrap into range as they narrow."""
    if stored.type.bits > ty.bits:
        stored = k.minimum(stored.view(stored.type.unsigned), (1 << ty.bits) - 1)
    return stored.to(ty)


@dataclass(frozen=True)
class AccumulatorSignature:
    lanes: int
    share: ScalarType
    total: ScalarType

    def reserve(self, scratch: ScratchLayout, totals: int, listed: int) -> None:
        """`listed` is the most entries between two calls of `RunAccumulator.add_blocks`."""
        scratch.parameters["totals"] = totals
        scratch.add("totals", round_up(totals + self.lanes, self.lanes) * self.total.size)
        for name, ty in (("keys", I32), ("shares", self.share)):
            scratch.add(name, (listed + 2 * self.lanes + INTERLEAVE * STREAM_LENGTH) * ty.size)


class RunAccumulator:
    """`locate` turns listed keys into offsets among the totals, or NO_WINNER. Else keys are offsets."""

    def __init__(
        self, tile: Tile, signature: AccumulatorSignature, locate: Callable[[Value], Value] | None = None
    ) -> None:
        k = self.k = tile.k
        self.signature = signature
        self._locate = locate
        self.totals = tile.region("totals")
        self._columns = (tile.region("keys"), I32), (tile.region("shares"), signature.share)
        self._waiting = k.variable(k.index(0))
        self._width = min(signature.lanes, k.target.vector_bytes // signature.share.size)
        self._packer = Packer(k) if self._width * signature.share.size >= LEAST_PACKED_BYTES else None
        self.nothing = (
            k.splat(k.constant(NO_WINNER, I32), signature.lanes),
            k.splat(k.constant(0, signature.share), signature.lanes),
        )

    def clear(self) -> None:
        k, lanes, total = self.k, self.signature.lanes, self.signature.total
        with k.loop(0, k.parameter("totals") + lanes, lanes, entered=True) as element:
            k.store(self.totals + element * total.size, k.splat(k.constant(0, total), lanes))

    def load(self, address: Pointer) -> Entries:
        keys, shares = self.k.load_parts(address, (I32, self.signature.share), self.signature.lanes)
        return keys, shares

    def follow(self, held: Entries, new: Entries) -> Entries:
        """What to hold next. Entries whose winner has changed are listed."""
        stays = held[0].eq(new[0])
        self.list(held, ~stays)
        return new[0], self.k.select(stays, held[1] + new[1], new[1])

    def list(self, entries: Entries, wanted: Value | None = None) -> None:
        k, width = self.k, self._width
        wanted = entries[0] > NO_WINNER if wanted is None else wanted & (entries[0] > NO_WINNER)
        for first in range(0, self.signature.lanes, width):
            kept, *piece = (k.shuffle(part, range(first, first + width)) for part in (wanted, *entries))
            count, packed = self._packed(kept, *piece)
            waiting = self._waiting.get()
            for (column, ty), part in zip(self._columns, packed, strict=True):
                k.store(column + waiting * ty.size, part)
            self._waiting.set(waiting + count)

    def _packed(self, kept: Value, keys: Value, shares: Value) -> tuple[Value, Entries]:
        """How many entries to list, and vectors that start with them. Unpacked, they are all or none."""
        k, packer = self.k, self._packer
        if packer:
            return packer.count(kept), (packer.pack(kept, keys), packer.pack(kept, shares))
        unwanted = NO_WINNER if self._locate else self._spares(kept.lanes)
        return k.select(k.any(kept), k.index(kept.lanes), 0), (k.select(kept, keys, unwanted), shares)

    def _spares(self, lanes: int) -> Value:
        """Totals that nothing reads."""
        return self.k.vector(range(lanes), I32) + self.k.parameter("totals", I32)

    def _locate_first(self, count: Value) -> None:
        if self._locate is None:
            return
        k, lanes, (keys, _) = self.k, self.signature.lanes, self._columns[0]
        with k.loop(0, count * I32.size, lanes * I32.size) as at:
            offsets = self._locate(k.load(keys + at, I32, lanes))
            k.store(keys + at, k.select(offsets < 0, self._spares(lanes), offsets))

    def add_blocks(self) -> None:
        """Add as many whole interleaved blocks as are waiting, and move the other entries to the front."""
        k, lanes = self.k, self.signature.lanes
        waiting, block = self._waiting.get(), INTERLEAVE * STREAM_LENGTH
        with k.when(waiting >= block):
            done = divide(waiting, k.index(block)) * block
            self._locate_first(done)
            with (
                k.loop(0, done, block, entered=True) as first,
                k.loop(first, first + STREAM_LENGTH, entered=True) as entry,
            ):
                for stream in range(INTERLEAVE):
                    self._add(entry, stream * STREAM_LENGTH)
            with k.loop(0, waiting - done, lanes) as entry:
                for column, ty in self._columns:
                    place = column + entry * ty.size
                    k.store(place, k.load(place + done * ty.size, ty, lanes))
            self._waiting.set(waiting - done)

    def add_all(self) -> None:
        self._locate_first(self._waiting.get())
        with self.k.loop(0, self._waiting.get()) as entry:
            self._add(entry, 0)
        self._waiting.set(self.k.index(0))

    def _add(self, entry: Value, skipped: int) -> None:
        k, total = self.k, self.signature.total
        offset, share = (
            k.load(column + entry * ty.size + skipped * ty.size, ty) for column, ty in self._columns
        )
        address = self.totals + k.index(offset.view(U32)) * total.size
        k.store(address, k.load(address, total) + share.to(total))
