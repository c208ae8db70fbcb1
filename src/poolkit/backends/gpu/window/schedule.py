"""The size of each thread's tile, and whether it goes through shared memory, from shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit.backends.base import Declined
from poolkit.backends.gpu.program import VECTOR_BYTES, GpuProgram, Setting
from poolkit.backends.gpu.window.tiling import Body, Staging, ThreadTiling, launch_direct
from poolkit.spec.sizes import ceil_div

MOST_REGISTERS = 104  # of loaded data in the smallest tile; a 5x5 window over four channels fits
GROWN_REGISTERS = 80  # a tile grows only within this, which leaves a multiprocessor 512 threads or more
GROWN_ELEMENTS = 144  # loaded by one tile, however narrow: each takes a register once it is unpacked
MOST_OUTPUTS = 64
GROWN_OUTPUTS = 32
LONGEST_SIDE = 4  # longer tiles share little more
BYTES_IN_FLIGHT = 64  # for each thread: with 1,000 threads a multiprocessor, twice what hides HBM's latency
MOST_WASTE = 1.15  # of work on a last, partial tile


@dataclass(frozen=True)
class TileSchedule:
    tiling: ThreadTiling
    staging: Staging | None = None

    def add_to(self, program: GpuProgram, name: str, setting: Setting, body: Body) -> None:
        tile = "x".join(map(str, self.tiling.tile))
        if self.staging:
            program.launches.append(self.staging.launch(f"{name}_staged", body))
            memory = f"shared, {self.staging.bands_per_block} bands a block"
        else:
            program.launches.append(launch_direct(f"{name}_direct", self.tiling, setting, body))
            memory = "global, through the L1 cache"
        program.schedule = {**program.schedule, "tile": tile, "memory": memory}


def schedule_tiles(
    tiling_of: Callable[[Sequence[int]], ThreadTiling],
    smallest: Sequence[int],
    setting: Setting,
    *,
    fixed: int | None = None,
) -> TileSchedule:
    """`smallest` is the least tile, which only ever doubles. The dimension `fixed` keeps its length."""
    if math.prod(smallest) > MOST_OUTPUTS:
        raise Declined("the stride is too long to unroll")
    scalar = tiling_of(smallest)
    if fixed is None and _registers(scalar, packed=False) > MOST_REGISTERS:
        raise Declined("a window does not fit in registers")
    if fixed == len(smallest) - 1:
        return TileSchedule(scalar)

    wide, is_full_width = _widen(tiling_of, smallest)
    if not is_full_width and fixed is None:
        try:
            tiling = _grow(tiling_of, scalar, staged=True)
            return TileSchedule(tiling, Staging(tiling, setting))
        except Declined:
            pass
    return TileSchedule(wide if fixed is not None else _grow(tiling_of, wide, staged=False))


def _registers(tiling: ThreadTiling, *, packed: bool) -> int:
    sizes = [tiling.space.layouts[name].type.size for name in tiling.gathered]
    return tiling.elements_read * sum(size if packed else max(size, 4) for size in sizes) // 4


def _widen(
    tiling_of: Callable[[Sequence[int]], ThreadTiling], smallest: Sequence[int]
) -> tuple[ThreadTiling, bool]:
    """Lengthen the tile along the last dimension into vectors, and say whether memory allowed it in full."""
    tiling = tiling_of(smallest)
    source, target = (tiling.space.layouts[names[0]] for names in (tiling.gathered, tiling.written))
    while True:
        read, written = tiling.reach[-1].step * source.type.size, tiling.tile[-1] * target.type.size
        # A thread's stores should be one piece: two would each fill half of every 32-byte sector.
        if written % VECTOR_BYTES == 0 or (read % VECTOR_BYTES == 0 and written == VECTOR_BYTES // 2):
            break
        longer = tiling_of([*tiling.tile[:-1], 2 * tiling.tile[-1]])
        is_too_big = _registers(longer, packed=True) > MOST_REGISTERS or math.prod(longer.tile) > MOST_OUTPUTS
        if is_too_big or longer.elements_read > 2 * GROWN_ELEMENTS or _lanes(longer.tile[-1]) > target.vector:
            return tiling, False
        tiling = longer
    is_aligned = _lanes(tiling.tile[-1]) <= target.vector or target.vector * target.type.size == VECTOR_BYTES
    is_read_wide = source.vector * source.type.size >= math.gcd(read, VECTOR_BYTES) or read < written
    return tiling, is_aligned and is_read_wide and written <= VECTOR_BYTES


def _lanes(length: int) -> int:
    return length & -length


def _grow(
    tiling_of: Callable[[Sequence[int]], ThreadTiling], tiling: ThreadTiling, *, staged: bool
) -> ThreadTiling:
    """Lengthen the other dimensions: first where windows overlap, then until enough loads are in flight."""
    space, smallest = tiling.space, tiling.tile
    written_size = space.layouts[tiling.written[0]].type.size

    def longer(dimension: int, factor: int = 2) -> ThreadTiling:
        tile, size = list(tiling.tile), tiling.own[dimension].size
        tile[dimension] *= factor
        if (factor == 2 and tile[dimension] > LONGEST_SIDE) or math.prod(tile) > GROWN_OUTPUTS:
            return tiling
        if ceil_div(size, tile[dimension]) * tile[dimension] > MOST_WASTE * size:
            return tiling
        larger = tiling_of(tile)
        fits = _registers(larger, packed=not staged) <= GROWN_REGISTERS
        return larger if fits and larger.elements_read <= GROWN_ELEMENTS else tiling

    outer = range(len(smallest) - 2, -1, -1)
    for dimension in [d for d in outer if space.axes[d].overlaps] * 2:
        tiling = longer(dimension)
    if staged and not space.dimensions[-1].is_idle:
        tiling = longer(-1, 3)  # odd, so that a warp's threads read different banks
    for dimension in [] if staged else [d for d in outer for _ in range(2)]:
        if max(tiling.bytes_read, math.prod(tiling.tile) * written_size) < BYTES_IN_FLIGHT:
            tiling = longer(dimension)
    return tiling
