"""Many small, dense planes, taken a *group* at a time by kernels that are specialised on their size.

With channels last, each lane takes a channel. With channels first, where rows are too short for vectors,
a vector holds a *strip* of a few columns from each of a few planes.
"""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.shuffles import SECTION_BYTES
from poolkit.backends.cpu.window.separable.tiles import CellRuns, Tile
from poolkit.backends.cpu.window.separable.tiling import ScratchLayout, TileSignature, Tiling
from poolkit.formulas.axes import AxisSignature, AxisValues
from poolkit.formulas.emitter import I32, Value, storage
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import CACHE_LINE, ceil_div, power_of_two_at_most, round_up

LONGEST_LINE = 64  # beyond it, rows fill vectors well enough
MOST_CELLS = 4096
MOST_PIECES = 4  # of a vector, from different planes: each costs a load and a store
CELL_BYTES = 512  # of channels in a group: a run long enough for memory to deliver at full speed
HELD_BYTES = 256 << 10  # well within the second cache
WAYS, WAY_BYTES = 8, 4096  # of the first cache
LEAST_GROUPS = 32  # not from the number of threads, on which no result may depend

LineStore = Callable[[int, Value], None]


@dataclass(frozen=True)
class PlaneGrouping:
    tile: TileSignature  # its row runs across planes or channels, and its lanes are the members of a group
    axes: tuple[Axis, ...]
    channels: int  # inside the planes
    side: int  # the columns of a strip
    lanes: int

    @classmethod
    def of(cls, nest: Nest, target: Target, sizes: Sequence[int]) -> PlaneGrouping | None:
        """For a kernel that holds numbers of these sizes for each element. None unless the planes suit."""
        if not _has_small_planes(nest):
            return None
        *outer, row = axes = tuple(dim.axis for dim in nest.dims if dim.rank is not None)
        across = _across(nest)
        lanes, available = target.vector_bytes // max(sizes), across.dims[-2].axis.size
        if nest.dims[-1].rank is None:
            channels, side, members = available, 1, lanes
            held = math.prod(map(line_length, axes)) * sum(sizes)
            planes = math.prod(dim.axis.size for dim in across.dims)
            most = min(
                CELL_BYTES // nest.pool.source.size, HELD_BYTES // held, planes // LEAST_GROUPS, channels
            )
            while 2 * members <= most and round_up(channels, 2 * members) <= 1.1 * round_up(channels, lanes):
                members *= 2
        else:
            shortest = min(math.prod(axis.size for axis in outer), row.size, row.outputs)
            channels, side = 1, min(SECTION_BYTES // max(sizes), power_of_two_at_most(shortest))
            members = min(lanes // side, MOST_PIECES)
            lanes = members * side
        tile = TileSignature.of(across, WindowSignature.of(nest.pool), members, None)
        return cls(tile, axes, channels, side, lanes) if members <= available else None

    @property
    def members(self) -> int:
        return self.tile.lanes

    @property
    def vectors(self) -> int:
        """That a group has for each strip."""
        return self.members * self.side // self.lanes

    def launch(
        self,
        emit: Callable[[VectorEmitter, Any], None],
        signature: object,
        nest: Nest,
        target: Target,
        scratch: ScratchLayout,
    ) -> KernelLaunch:
        across = _across(nest)
        lengths = tuple(dim.axis.size for dim in across.dims[:-1])
        tiling = Tiling(lengths, (*[1] * (len(lengths) - 1), self.members), self.members)
        arguments = across.parameters(self.tile.pooling) | tiling.parameters(nest) | scratch.parameters
        return KernelLaunch(
            emit, signature, arguments, target, tiling.tasks, 2 * nest.bytes_moved, scratch.bytes
        )


def line_length(axis: Axis) -> int:
    return max(axis.size, axis.outputs)


def _across(nest: Nest) -> Nest:
    return replace(nest, dims=tuple(dim for dim in nest.dims if dim.rank is None)).with_unit_dim()


def _has_small_planes(nest: Nest) -> bool:
    ranks = [dim.rank for dim in nest.dims]
    axes, first = [dim.axis for dim in nest.dims if dim.rank is not None], ranks.index(0)
    lines, in_order = [line_length(axis) for axis in axes], list(range(len(axes)))
    return (
        1 < len(axes) < len(ranks)
        and ranks[first:] in (in_order, [*in_order, None])
        and max(lines) <= LONGEST_LINE
        and math.prod(lines) <= MOST_CELLS
        and math.prod(axis.extent + axis.stride for axis in axes) < 2**19
        and all(axis.edge == "omit" for axis in axes)
        and all(nest.spacing(name, first) == "dense" for name in nest.dtypes)
    )


def constant_axis(k: VectorEmitter, axis: Axis) -> AxisValues:
    return AxisValues(k, AxisSignature.of(axis, 0), I32, lambda name: k.constant(getattr(axis, name), I32))


@contextlib.contextmanager
def each_group(tile: Tile, grouping: PlaneGrouping) -> Iterator[dict[str, Group]]:
    with tile.each(), tile.spots(tile.count[tile.row]) as spot:
        first = tile.first[tile.row] + spot.element
        layout = ChannelGroup if grouping.channels > 1 else StripGroup
        yield {name: layout(tile, grouping, name, first) for name in tile.nest.dtypes}


@dataclass(frozen=True)
class VectorLine:
    """Vectors along one axis, at fixed places along those inside it."""

    outputs: list[Value]  # along the axes between that one and the row
    row: Value  # the same, as one number
    strip: Value
    column: Value  # the strip's first. The last strip moves back to end with the row.
    vector: Value


@contextlib.contextmanager
def each_line(k: VectorEmitter, grouping: PlaneGrouping, lengths: Sequence[int]) -> Iterator[VectorLine]:
    """`lengths` are those of the axes inside the lines."""
    (*between, columns), side = lengths, grouping.side
    counts = (*between, ceil_div(columns, side), grouping.vectors)
    with k.loops([(0, count) for count in counts], entered=True) as (*outputs, strip, vector):
        row = k.index(0)
        for length, output in zip(between, outputs, strict=True):
            row = row * length + output
        yield VectorLine(outputs, row, strip, k.minimum(strip * side, columns - side), vector)


class Group(ABC):
    """One operand's planes in the current group, a line at a time. Every access prefetches as much again."""

    def __init__(self, tile: Tile, grouping: PlaneGrouping, name: str, first: Value) -> None:
        k = self.k = tile.k
        self.grouping = grouping
        self.type = storage(tile.nest.dtypes[name])
        self.cell_bytes = grouping.channels * self.type.size
        self.vector_bytes = grouping.lanes * self.type.size
        self.member_stride = tile.nest.stride(name, tile.row)
        self.origin = self.line = CellRuns(tile, {}, first, k.index(tile.lanes)).origin(name)
        distance = self.member_stride * tile.lanes
        if tile.row:
            is_last = first + tile.lanes >= k.parameter(f"length{tile.row}")
            wrapped = tile.nest.stride(name, tile.row - 1) - first * self.member_stride
            distance = k.select(is_last, wrapped, distance)
        self.next_group = self.origin + distance
        self.ahead = k.variable(self.next_group)

    def seek(self, cell: Value, vector: Value, step: int, end: int) -> None:
        """Go to the line that starts at `cell`. Lines start `step` cells apart, and below `end`."""
        self.line = self.origin + cell * self.cell_bytes + vector * self.vector_bytes

    @abstractmethod
    def load(self, skipped: Index) -> Value:
        """The vector that lies `skipped` cells after the line's first."""

    @abstractmethod
    def store(self, skipped: Index, vector: Value) -> None: ...

    @contextlib.contextmanager
    def storing(self, length: int, pitch: int, vector: Value, buffer: Pointer) -> Iterator[LineStore]:
        """For the vectors of a line, which lie `pitch` cells apart."""
        yield lambda position, value: self.store(position * pitch, value)


class ChannelGroup(Group):
    """It prefetches only one line ahead, since cells a power of two apart share a few sets of the cache."""

    def seek(self, cell: Value, vector: Value, step: int, end: int) -> None:
        super().seek(cell, vector, step, end)
        next_line, restart = self.line + step * self.cell_bytes, self.next_group + vector * self.vector_bytes
        restart += (cell + step - end) * self.cell_bytes
        self.ahead.set(cast(Pointer, self.k.select(cell + step < end, next_line, restart)))

    def load(self, skipped: Index) -> Value:
        return self.k.load(self._access(skipped), self.type, self.grouping.lanes)

    def store(self, skipped: Index, vector: Value) -> None:
        self.k.store(self._access(skipped), vector)

    @contextlib.contextmanager
    def storing(self, length: int, pitch: int, vector: Value, buffer: Pointer) -> Iterator[LineStore]:
        """Stores that would evict one another wait in the buffer, until they can go a cell at a time."""
        k, size, vectors, step = self.k, self.vector_bytes, self.grouping.vectors, pitch * self.cell_bytes
        if vectors == 1 or length * math.gcd(step, WAY_BYTES) < WAYS * WAY_BYTES:
            yield lambda position, value: self.store(position * pitch, value)
            return

        def hold(position: int, value: Value) -> None:
            self._access(position * pitch)
            k.store(buffer + (vector + position * vectors) * size, value)

        yield hold
        with k.when(vector.eq(vectors - 1)), k.loop(0, length, entered=True) as position:
            for number in range(vectors):
                value = k.load(buffer + (position * vectors + number) * size, self.type, self.grouping.lanes)
                k.store_in_order(self.line + position * step + (number + 1 - vectors) * size, value)

    def _access(self, skipped: Index) -> Pointer:
        offset = skipped * self.cell_bytes
        for line in range(self.vector_bytes - 1, -1, -CACHE_LINE):  # from the end, in case it is not aligned
            self.k.prefetch(self.ahead.get() + offset + line, level=2)
        return self.line + offset


class StripGroup(Group):
    """It prefetches the whole of the next group, in the order of memory."""

    _prefetched = 0

    def load(self, skipped: Index) -> Value:
        return self.k.join([self.k.load(at, self.type, self.grouping.side) for at in self._access(skipped)])

    def store(self, skipped: Index, vector: Value) -> None:
        side = self.grouping.side
        for member, at in enumerate(self._access(skipped)):
            self.k.store(at, self.k.shuffle(vector, range(member * side, (member + 1) * side)))

    def prefetch(self, size: int) -> None:
        ahead = self.ahead.get()
        for line in range(-self._prefetched % CACHE_LINE, size, CACHE_LINE):
            self.k.prefetch(ahead + line, level=2)
        self.ahead.set(ahead + size)
        self._prefetched += size

    def _access(self, skipped: Index) -> list[Pointer]:
        self.prefetch(self.vector_bytes)
        starts = (self.line + self.member_stride * member for member in range(self.grouping.members))
        return [start + skipped * self.cell_bytes for start in starts]
