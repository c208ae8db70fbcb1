"""A tile inside its kernel: its bounds, its loops, and vector access to the runs of its operands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.backends.cpu.window.separable.tiling import TileSignature
from poolkit.formulas.emitter import U64, ScalarType, Value, storage
from poolkit.spec.sizes import CACHE_LINE

OuterIndex = Mapping[int, Value]  # an index along each axis outside the row


@dataclass(frozen=True)
class Spot:
    """One vector of a bundle of runs."""

    member: Value  # of the bundle
    element: Value  # its first lane's offset in the run
    number: Value  # counts vectors in the order of the loops
    repeated: Value  # leading lanes that the vector before it covered too


def divide(a: Value, b: Value) -> Value:
    """Of numbers that are not negative."""
    return (a.to(U64) // b.to(U64)).to(a.type)


def divide_up(a: Value, b: Value) -> Value:
    return a if b.text == "1" else divide(a + b - 1, b)


def is_below(number: Value, limit: Value) -> Value:
    """Whether a signed number lies in [0, limit)."""
    return number.view(number.type.unsigned) < limit.view(limit.type.unsigned)


def store_result(k: VectorEmitter, address: Pointer, vector: Value, *, is_streamed: bool) -> None:
    """Only what is aligned can be streamed."""
    mask = min(vector.lanes * vector.type.size, k.target.vector_bytes) - 1
    for streams in k.branches((address.number() & mask).eq(0)) if is_streamed else [False]:
        (k.stream if streams else k.store)(address, vector)


class Tile:
    """Make one at the top of the kernel. Within `each`, `first` and `count` are the task's bounds."""

    def __init__(self, k: VectorEmitter, signature: TileSignature) -> None:
        self.k = k
        self.signature = signature
        self.lanes = signature.lanes
        self.nest = NestValues(k, signature.nest, signature.pooling)
        self.row = len(signature.nest.axes) - 2
        self.channels = self.nest.axes[-1].size if signature.folded else k.index(1)
        self.first: dict[int, Value] = {}
        self.count: dict[int, Value] = {}

    @contextlib.contextmanager
    def each(self) -> Iterator[None]:
        k = self.k
        with k.loop(k.begin, k.end, entered=True) as task:
            rest = task
            for number in range(self.row, 0, -1):
                tiles, size = k.parameter(f"tiles{number}"), k.parameter(f"tile{number}")
                outer = divide(rest, tiles)
                index, rest = rest - outer * tiles, outer
                first = self.first[number] = index * size
                self.count[number] = k.select(index + 1 < tiles, size, k.parameter(f"length{number}") - first)
            # A smaller batch than was planned shortens the outermost axis, and leaves the last tasks idle.
            size, least = k.parameter("tile0"), k.parameter("least0")
            self.first[0] = rest * size
            left = k.parameter("length0") - self.first[0]
            self.count[0] = k.select(left >= size + least, size, left)
            with k.when(left >= least):
                yield

    def region(self, name: str) -> Pointer:
        return self.k.scratch + self.k.parameter(f"{name}.at")

    @property
    def member_count(self) -> Value:
        return self.k.index(1) if self.signature.bundle is None else self.count[self.signature.bundle]

    @contextlib.contextmanager
    def members(self) -> Iterator[Value]:
        if self.signature.bundle is None:
            yield self.k.index(0)
            return
        with self.k.loop(0, self.member_count, entered=True) as member:
            yield member

    def vectors(self, cells: Value) -> Value:
        """How many spots `spots` visits."""
        return divide_up(cells * self.channels, self.k.index(self.lanes)) * self.member_count

    @contextlib.contextmanager
    def spots(self, cells: Value) -> Iterator[Spot]:
        """Cover runs of at least one vector. The last vector moves back to end with the run."""
        k = self.k
        elements, number = cells * self.channels, k.variable(k.index(0))
        last = elements - self.lanes
        with self.members() as member, k.loop(0, elements, self.lanes, entered=True) as wanted:
            element, current = k.minimum(wanted, last), number.get()
            yield Spot(member, element, current, wanted - element)
            number.set(current + 1)

    def widened(self, first: Value, last: Value, low: Value, high: Value) -> tuple[Value, Value]:
        """The first cell and the length of a run within [low, high) that holds [first, last) and a vector."""
        k = self.k
        least = k.parameter("least cells")
        start = k.maximum(k.minimum(first, high - least), low)
        return start, k.maximum(last - start, least)


class CellRuns:
    """The same run of cells in several operands, which vectors can read and write whatever the strides.

    Call `fetch` before reading and `flush` after writing. Staged source runs may reach into an edge.
    """

    def __init__(self, tile: Tile, place: OuterIndex, first: Value, cells: Value) -> None:
        self.tile = tile
        self.first = first
        self.cells = cells
        self._place = place
        self._starts: dict[str, tuple[Pointer, Value]] = {}

    def fetch(self, names: Sequence[str], written: Sequence[str] = ()) -> None:
        k, tile = self.tile.k, self.tile
        for name in (*names, *written):
            if tile.signature.is_staged(name):
                self._starts[name] = tile.region(name), k.parameter(f"{name}.pitch")
            else:
                skipped = self.first * tile.channels * self._type(name).size
                start = self._row(name) + (0 if self.tile.signature.spacing(name) == "repeated" else skipped)
                self._starts[name] = start, self._member_stride(name)
        for name in names:
            if name in written:
                # Kept apart from what is written, since the last vector of a run overlaps the one before.
                self._starts[f"old {name}"] = tile.region(f"old {name}"), k.parameter(f"{name}.pitch")
                self._copy(name, f"old {name}", inward=True)
            elif tile.signature.is_staged(name):
                self._copy(name, name, inward=True)

    def flush(self, names: Sequence[str]) -> None:
        for name in names:
            if self.tile.signature.is_staged(name):
                self._copy(name, name, inward=False)

    def address(self, name: str, spot: Spot) -> Pointer:
        start, step = self._starts[name]
        return start + spot.member * step + spot.element * self._type(name.removeprefix("old ")).size

    def read(self, name: str, spot: Spot) -> Value:
        k, ty = self.tile.k, self._type(name)
        if self.tile.signature.spacing(name) == "repeated":
            start, step = self._starts[name]
            return k.splat(k.load(start + spot.member * step, ty), self.tile.lanes)
        held = f"old {name}" if f"old {name}" in self._starts else name
        self._prefetch(name, spot)
        return k.load(self.address(held, spot), ty, self.tile.lanes)

    def write(self, name: str, spot: Spot, value: Value) -> None:
        k, is_streamed = self.tile.k, name == self.tile.signature.streamed
        self._prefetch(name, spot)
        store_result(k, self.address(name, spot), k.splat(value, self.tile.lanes), is_streamed=is_streamed)

    def _prefetch(self, name: str, spot: Spot) -> None:
        k, tile = self.tile.k, self.tile
        if name in tile.signature.prefetched:
            ahead = self.address(name, spot) + k.parameter(f"{name}.ahead")
            for offset in range(0, tile.lanes * self._type(name).size, CACHE_LINE):
                k.prefetch(ahead + offset, level=2)

    def origin(self, name: str) -> Pointer:
        """Where the first run starts in the operand itself."""
        return self._row(name) + self.first * self.tile.nest.stride(name, self.tile.row)

    def _type(self, name: str) -> ScalarType:
        return storage(self.tile.nest.dtypes[name])

    def _row(self, name: str) -> Pointer:
        tile = self.tile
        address = tile.nest.addresses[name]
        for number in range(tile.row):
            address += self._place.get(number, tile.first[number]) * tile.nest.stride(name, number)
        return address

    def _member_stride(self, name: str) -> Value:
        bundle = self.tile.signature.bundle
        return self.tile.k.index(0) if bundle is None else self.tile.nest.stride(name, bundle)

    def _copy(self, name: str, stage: str, *, inward: bool) -> None:
        k, tile, ty = self.tile.k, self.tile, self._type(name)
        axis, step = tile.nest.axes[tile.row], tile.nest.stride(name, tile.row)
        has_edge = tile.signature.reads_edge(name)
        start, pitch = self._starts[stage]
        cell_bytes = tile.channels * ty.size
        with tile.members() as member:
            row, copy = self._row(name) + member * self._member_stride(name), start + member * pitch
            done_from = done = k.index(0)
            if self.tile.signature.spacing(name) == "dense":
                done_from = k.maximum(-self.first, 0)
                inside = (
                    k.minimum(self.cells, axis.size - self.first) if has_edge else self.cells
                ) - done_from
                done = k.select(inside * tile.channels >= tile.lanes, inside, 0)
                length, vector = done * cell_bytes, tile.lanes * ty.size
                with k.loop(0, length, vector) as offset:
                    offset = k.minimum(offset, length - vector) + done_from * cell_bytes
                    k.store(copy + offset, k.load(row + self.first * cell_bytes + offset, ty, tile.lanes))
            with k.loop(0, self.cells - done) as number:
                cell = number + k.select(number < done_from, 0, done)
                position = k.variable(self.first + cell)
                if has_edge:
                    with k.when(position.get().to(U64) >= axis.size.to(U64)):
                        position.set(axis.source(position.get()))
                there, here = row + position.get() * step, copy + cell * cell_bytes
                with each_channel(tile) as channel:
                    ends = there + channel * tile.nest.stride(name, tile.row + 1), here + channel * ty.size
                    k.store(ends[inward], k.load(ends[not inward], ty))


@contextlib.contextmanager
def each_channel(tile: Tile) -> Iterator[Value]:
    if not tile.signature.folded:
        yield tile.k.index(0)
        return
    with tile.k.loop(0, tile.channels, entered=True) as channel:
        yield channel


class CellTable:
    """A number for each cell of a run, repeated over its channels. Refilled only when its key changes."""

    def __init__(self, tile: Tile, name: str, ty: ScalarType) -> None:
        self._tile = tile
        self._name = name
        self._type = ty
        self._key = tile.k.variable(tile.k.index(-2))

    def fill(
        self, spans: Sequence[tuple[Index, Value]], number: Callable[[Value], Value], key: Index = 0
    ) -> None:
        k, tile = self._tile.k, self._tile
        lanes = 1 if tile.signature.folded else min(tile.lanes, 8)
        with k.when(self._key.get().ne(k.index(key))):
            self._key.set(k.index(key))
            for span in spans:
                with k.loop(*span, lanes) as cell:
                    value = k.splat(number(k.vector(range(lanes), cell.type) + cell).to(self._type), lanes)
                    with each_channel(tile) as channel:
                        k.store(self._address(cell * tile.channels + channel), value)

    def read(self, element: Value) -> Value:
        return self._tile.k.load(self._address(element), self._type, self._tile.lanes)

    def _address(self, element: Value) -> Pointer:
        return self._tile.region(self._name) + element * self._type.size
