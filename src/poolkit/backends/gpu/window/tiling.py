"""Hands a tile to each thread, straight from global memory or by way of shared memory."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.builder import NARROW_INDEX_LIMIT, Builder, split
from poolkit.backends.gpu.codegen.memory import Stride
from poolkit.backends.gpu.codegen.views import View, ViewLayout, open_views
from poolkit.backends.gpu.program import VECTOR_BYTES, GridLaunch, Setting
from poolkit.backends.gpu.window.patches import Patch, Reach
from poolkit.backends.gpu.window.space import Space
from poolkit.formulas.emitter import I32, U32, Value
from poolkit.spec.sizes import ceil_div

STRIP_LANES = 8  # threads across the channels: one 128-byte line
STAGED_BYTES = 24 * 1024  # leaves room for eight blocks on an H100's multiprocessor
FEWEST_STAGING_THREADS = 2 * VECTOR_BYTES  # one for each byte at the two unaligned ends

Views = Mapping[str, View]
Body = Callable[[Patch, Patch, Views, Views], None]  # takes own and reach, and what is read and written


@dataclass(frozen=True)
class ThreadTiling:
    """Each thread writes its `own` footprints, having read the `gathered` operands over `reach`."""

    space: Space
    own: tuple[Reach, ...]
    reach: tuple[Reach, ...]
    gathered: Sequence[str]
    beside: Sequence[str]  # other operands that are read
    written: Sequence[str]

    @property
    def counts(self) -> list[int]:
        return [footprint.tiles for footprint in self.own]

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple(footprint.step for footprint in self.own)

    @property
    def elements_read(self) -> int:
        return math.prod(len(footprint.offsets) for footprint in self.reach)

    @property
    def bytes_read(self) -> int:
        return self.elements_read * sum(self.space.layouts[name].type.size for name in self.gathered)

    def views(self, k: Builder) -> tuple[dict[str, View], dict[str, View]]:
        written = open_views(k, self.space.select(self.written), writable=True)
        return open_views(k, self.space.select([*self.gathered, *self.beside])), written


def launch_direct(name: str, tiling: ThreadTiling, setting: Setting, body: Body) -> GridLaunch:
    """Neighbouring threads take neighbouring tiles, and the L1 cache serves what their windows share."""
    *outer, lanes = tiling.counts
    threads, spots = setting.limits.threads, math.prod(outer)
    k = Builder(name, threads, tiling.space.index(spots * lanes + threads * lanes), setting.alignments)
    overlaps = tiling.space.dimensions[-1].is_idle and any(axis.overlaps for axis in tiling.space.axes)
    if overlaps and lanes % STRIP_LANES == 0 and min(lanes, threads) > STRIP_LANES:
        # Across all of many channels a block would span too few windows for them to share anything.
        group, strip = split(k.block_number, k.size(lanes // STRIP_LANES))
        thread = k.thread.to(k.index)
        spot = group * (threads // STRIP_LANES) + (thread >> STRIP_LANES.bit_length() - 1)
        k.exit_unless(spot < k.size(spots))
        tile = [*k.digits(spot, outer), strip * STRIP_LANES + (thread & STRIP_LANES - 1)]
        blocks = ceil_div(spots, threads // STRIP_LANES) * (lanes // STRIP_LANES)
    else:
        k.exit_unless(k.item < k.size(spots * lanes))
        tile, blocks = k.digits(k.item, tiling.counts), ceil_div(spots * lanes, threads)
    body(Patch(k, tiling.own, tile), Patch(k, tiling.reach, tile), *tiling.views(k))
    return k.launch(blocks)


class Staging:
    """A block copies a stretch of each dense operand to or from shared memory, 16 bytes a thread.

    Rows of any length then move at full width. The unit is a *band*: all tiles at one place along the
    outermost pooled dimension of one plane. A block takes consecutive bands, across planes if need be.
    """

    def __init__(self, tiling: ThreadTiling, setting: Setting) -> None:
        self._tiling, self._setting = tiling, setting
        if not tiling.space.active or setting.limits.threads < FEWEST_STAGING_THREADS:
            raise Declined("nothing is pooled, or the device's blocks are too small")
        self._dimension = d = min(tiling.space.active)
        rows = dict.fromkeys(tiling.gathered, tiling.reach) | dict.fromkeys(tiling.written, tiling.own)
        self._rows = {name: prints for name, prints in rows.items() if self._is_dense(name, prints)}
        largest = max(tiling.gathered[0], tiling.written[0], key=self._elements)
        if largest not in self._rows:
            raise Declined(f"{largest} is not a dense and aligned array of under 2 GiB with plain edges")
        self._bands, self._band_tiles = math.prod(tiling.counts[: d + 1]), math.prod(tiling.counts[d + 1 :])
        self.bands_per_block = self._choose_bands()
        tiles = self.bands_per_block * self._band_tiles
        self.threads = min(setting.limits.threads, ceil_div(tiles, 32) * 32)
        if tiles < min(64, self._bands * self._band_tiles):
            raise Declined("too few tiles fit in shared memory")
        if tiling.space.index(self._bands * self._band_tiles) != I32:
            raise Declined("the indices need 64 bits")

    def _elements(self, name: str) -> int:
        footprints = self._tiling.own if name in self._tiling.written else self._tiling.reach
        return math.prod(footprint.size for footprint in footprints)

    def _is_dense(self, name: str, footprints: Sequence[Reach]) -> bool:
        layout, rows = self._tiling.space.layouts[name], footprints[self._dimension]
        span = layout.type.size
        for footprint, stride in zip(reversed(footprints), reversed(layout.strides), strict=True):
            if footprint.size > 1 and stride != span:
                return False
            span *= footprint.size
        # No band may lie wholly off the data, or the stretches' length could not be bounded as it is.
        on_data = rows.offsets[-1] >= -1 and (rows.tiles - 1) * rows.step + rows.offsets[0] <= rows.size
        is_narrow = 0 < span < NARROW_INDEX_LIMIT
        return layout.alignment == VECTOR_BYTES and is_narrow and not rows.repeats and on_data

    def _row_bytes(self, name: str) -> int:
        inner = self._rows[name][self._dimension + 1 :]
        return self._tiling.space.layouts[name].type.size * math.prod(footprint.size for footprint in inner)

    def _capacity(self, name: str, bands: int) -> int:
        """Bytes for the longest stretch, rounded up so that nearby sizes share a kernel."""
        rows = self._rows[name][self._dimension]
        crossings = ceil_div(bands - 1, rows.tiles)
        length = (bands - 1) * rows.step + crossings * max(rows.size - rows.tiles * rows.step, 0)
        length = min(length + rows.offsets[-1] - rows.offsets[0] + 1, (crossings + 1) * rows.size)
        return ceil_div(length * self._row_bytes(name) + VECTOR_BYTES, 1024) * 1024

    def _choose_bands(self) -> int:
        room, threads = min(STAGED_BYTES, self._setting.limits.shared_bytes), self._setting.limits.threads
        fitting = bisect.bisect_right(
            range(1, 1 << 15), room, key=lambda bands: sum(self._capacity(name, bands) for name in self._rows)
        )
        # Whole turns of the block's threads, where there is room for one.
        turns = fitting * self._band_tiles // threads
        return min(max(turns * threads // self._band_tiles, 1) if turns else fitting, int(self._bands))

    def launch(self, name: str, body: Body) -> GridLaunch:
        tiling, d = self._tiling, self._dimension
        k = Builder(name, self.threads, I32, self._setting.alignments)
        per_block, band_tiles = k.size(self.bands_per_block), k.size(self._band_tiles)
        first = k.block_number * per_block
        end = k.minimum(first + per_block, k.size(self._bands))
        planes = k.size(tiling.counts[d])
        ends = split(first, planes), split(end - 1, planes)
        read, written = tiling.views(k)
        stretches = {name: self._stretch(k, name, *ends) for name in self._rows}
        loads = [stretches[name].move(inward=True) for name in tiling.gathered if name in stretches]
        for deposit in loads:  # only now, so that all loads are in flight together
            deposit()
        k.barrier()
        read |= {name: stretches[name].view for name in tiling.gathered if name in stretches}
        written |= {name: stretches[name].view for name in tiling.written if name in stretches}
        with k.loop(first * band_tiles + k.thread, end * band_tiles, self.threads) as item:
            tile = k.digits(item, tiling.counts)
            body(Patch(k, tiling.own, tile), Patch(k, tiling.reach, tile), read, written)
        k.barrier()
        for output in tiling.written:
            if output in stretches:
                stretches[output].move(inward=False)()
        return k.launch(ceil_div(self._bands, self.bands_per_block))

    def _stretch(
        self, k: Builder, name: str, first: tuple[Value, Value], last: tuple[Value, Value]
    ) -> _Stretch:
        rows = self._rows[name][self._dimension]
        size, row_bytes = k.size(rows.size), k.size(self._row_bytes(name))
        begin, end = (
            (plane * size + k.minimum(k.maximum(band * rows.step + offset, 0), size)) * row_bytes
            for (plane, band), offset in ((first, rows.offsets[0]), (last, rows.offsets[-1] + 1))
        )
        capacity = self._capacity(name, self.bands_per_block)
        return _Stretch(k, name, self._tiling.space.layouts[name], begin, end, capacity)


class _Stretch:
    """Bytes [begin, end) of an operand, mirrored in shared memory at the same offset modulo 16."""

    def __init__(
        self, k: Builder, name: str, layout: ViewLayout, begin: Value, end: Value, capacity: int
    ) -> None:
        self._type, origin = layout.type, begin & -VECTOR_BYTES
        self._shared, self._global = k.shared(capacity), k.buffer(name).at(origin, Stride(1, VECTOR_BYTES))
        self.view = View(k, layout, self._shared, origin)
        begin, end = begin - origin, end - origin
        head, tail = (begin + VECTOR_BYTES - 1) & -VECTOR_BYTES, end & -VECTOR_BYTES
        self._first = head + k.thread * VECTOR_BYTES
        self._vectors = [
            (turn, self._first < tail - turn) for turn in range(0, capacity, k.threads * VECTOR_BYTES)
        ]
        # The first threads each take an element before the whole vectors, and the next ones one after them.
        ahead = k.thread * self._type.size
        is_head = ahead < VECTOR_BYTES
        self._odd = k.select(is_head, begin + ahead, k.maximum(head, tail) + ahead - VECTOR_BYTES)
        self._has_odd = self._odd < k.select(is_head, k.minimum(head, end), end)

    def move(self, *, inward: bool) -> Callable[[], None]:
        """Start the loads, and return what stores them at the other end."""
        source, target = (self._global, self._shared) if inward else (self._shared, self._global)
        whole, single = Stride(1, VECTOR_BYTES), Stride(1, self._type.size)
        vectors = [
            source.at(self._first, whole).at(turn, 1).load_run(U32, 4, when=on) for turn, on in self._vectors
        ]
        odd = source.at(self._odd, single).load(self._type, when=self._has_odd)

        def deposit() -> None:
            for (turn, on), vector in zip(self._vectors, vectors, strict=True):
                target.at(self._first, whole).at(turn, 1).store_run(vector, when=on)
            target.at(self._odd, single).store(odd, when=self._has_odd)

        return deposit
