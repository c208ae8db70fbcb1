"""A table kernel's view of its operands: tasks, rows, columns, and the two ends of a link.

Ids and offsets are the caller's memory and may change at any moment. So each is checked or clamped in the
register that it is used from, whatever an earlier step found.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.table import schedule
from poolkit.backends.cpu.table.layout import LayoutSignature
from poolkit.formulas.emitter import I64, TRUTH, ScalarType, Value, storage
from poolkit.formulas.table import named_row
from poolkit.spec.index_map import Bags, Identity, Ids, Side
from poolkit.spec.sizes import CACHE_LINE, floor_log2

BAD_LINKS = 1  # the status for a bad id or offset

# For a link: its row at one end, and whether it exists (None if every link does).
Cursor = Callable[[Value], tuple[Value, Value | None]]
Rows = Mapping[Side, Value]  # at the ends of one link


class Columns(NamedTuple):
    """One vector of a row. The last overlaps its neighbour, so no access needs a mask or leaves the row."""

    number: Index
    first: Index
    repeats: Index  # how many of its first lanes the vector before it has too


def groups(k: VectorEmitter, begin: Index, end: Value, size: int) -> Iterator[list[Value]]:
    """`for group in groups(...):` emits its body for `size` positions at a time, then for one at a time."""
    if size > 1:
        whole = begin + (k.maximum(end - begin, 0) & -size)
        with k.loop(begin, whole, size) as first:
            yield [first + number for number in range(size)]
        begin = whole
    with k.loop(begin, end) as position:
        yield [position]


class Frame:
    def __init__(self, k: VectorEmitter, signature: LayoutSignature, temporaries: Sequence[str]) -> None:
        self.k, self.signature = k, signature
        self.operands = {operand.name: operand for operand in signature.operands}
        self._origins = {
            name: k.operand(position) for position, name in enumerate((*self.operands, *temporaries))
        }
        self._temporaries = temporaries
        self.links = k.parameter("links")
        self._bases = dict(self._origins)
        self.plane = k.index(0)
        self.width = k.index(signature.width or 0)
        self._streams = False
        self._upcoming: Sequence[Rows] = ()

    # Tasks

    @contextlib.contextmanager
    def tasks(self, *, planes: bool = True) -> Iterator[Value]:
        """Loop over the kernel's tasks, and yield which of the "units" of its item and plane each is."""
        k, signature = self.k, self.signature
        digits = ["units", *self._plane_digits * planes, *["items"] * (signature.batch_axes > 0)]
        with self._counting(k.begin, k.end, digits) as at:
            self._bases = dict(self._origins)
            if planes:
                self._move_to_plane(at)
            if signature.batch_axes:
                self._move("batch", signature.batch_axes, at["items"], list(self.operands))
                for name in self._temporaries:
                    self._bases[name] += at["items"] * k.parameter(f"{name}.bytes")
            yield at["units"]

    @contextlib.contextmanager
    def each_plane(self) -> Iterator[None]:
        """Loop over the planes, inside a task that has all of them."""
        if not self._plane_digits:
            yield
            return
        k, bases = self.k, dict(self._bases)
        planes = k.parameter("planes")
        with k.when(planes > 0), self._counting(k.index(0), planes, self._plane_digits) as at:
            self._move_to_plane(at)
            yield
        self._bases = bases

    @property
    def _plane_digits(self) -> list[str]:
        return ["blocks"] * (self.signature.width is None) + ["runs"] * (self.signature.plane_axes > 0)

    @contextlib.contextmanager
    def _counting(self, begin: Value, end: Value, bases: Sequence[str]) -> Iterator[dict[str, Value]]:
        """Loop over numbers, and yield the digits of each by the names of their bases, lowest first.

        Carries take the place of divisions, which would cost more than a plane of a few links does.
        """
        k, first, rest = self.k, [], begin
        sizes = [k.parameter(name) for name in bases[:-1]]
        for size in sizes:
            first.append(rest % size)
            rest //= size
        digits = k.variable((*first, rest))
        with k.loop(begin, end, entered=True):
            *lower, highest = digits.get()
            yield dict(zip(bases, (*lower, highest), strict=True))
            following, carry = [], k.index(1)
            for digit, size in zip(lower, sizes, strict=True):
                wraps = (digit + carry).eq(size)
                following.append(k.select(wraps, 0, digit + carry))
                carry = wraps.to(I64)
            digits.set((*following, highest + carry))

    def _move_to_plane(self, at: Mapping[str, Value]) -> None:
        k = self.k
        names = [name for name, operand in self.operands.items() if operand.side]
        self.plane = at.get("runs", k.index(0))
        self._move("plane", self.signature.plane_axes, self.plane, names)
        if self.signature.width is None:
            block, blocks = at["blocks"], k.parameter("blocks")
            self.plane = self.plane * blocks + block
            first = block * k.parameter("block")
            self.width = k.select(block < blocks - 1, k.parameter("block"), k.parameter("width") - first)
            for name in names:
                self._bases[name] += first * k.parameter(f"{name}.run")

    def _move(self, kind: str, axes: int, flat: Value, names: Sequence[str]) -> None:
        for axis, position in self._positions(flat, axes, kind):
            for name in names:
                self._bases[name] += position * self.k.parameter(f"{name}.{kind}{axis}")

    def _positions(self, flat: Value, axes: int, sizes: str) -> Iterator[tuple[int, Value]]:
        for axis in reversed(range(1, axes)):
            size = self.k.parameter(f"{sizes}{axis}")
            yield axis, flat % size
            flat //= size
        if axes:
            yield 0, flat

    def span(self, unit: Value, total: Value) -> tuple[Value, Value]:
        """A unit's share of `total` things, at "unit_size" a unit. The last units may have none."""
        size = self.k.parameter("unit_size")
        return self.k.minimum(unit * size, total), self.k.minimum(unit * size + size, total)

    def temporary(self, name: str) -> Pointer:
        return self._bases[name]

    # Rows and columns

    def row(self, name: str, number: Value) -> Pointer:
        operand, address = self.operands[name], self._bases[name]
        if operand.side is None and operand.spacing == "dense":
            return address + number * operand.dtype.size
        for axis, position in self._positions(number, operand.row_axes, f"{name}.size"):
            address += position * self.k.parameter(f"{name}.stride{axis}")
        return address

    def scalar(self, name: str, number: Value) -> Value:
        return self.k.load(self.row(name, number), storage(self.operands[name].dtype))

    def columns(self) -> Iterator[Columns]:
        """`for columns in frame.columns():` emits its body for every vector of a row, unrolled or looped."""
        k, width, lanes = self.k, self.signature.width, self.signature.lanes
        if width is not None:
            for number, first in enumerate(range(0, width, lanes)):
                yield Columns(number, min(first, width - lanes), max(0, first + lanes - width))
            return
        with k.loop(0, self.width, lanes, entered=True) as start:
            within = k.minimum(start, self.width - lanes)
            self._prefetch(self._upcoming, within, lanes)
            yield Columns(start >> floor_log2(lanes), within, start - within)

    def load(self, name: str, row: Value, columns: Columns) -> Value:
        k, operand, lanes = self.k, self.operands[name], self.signature.lanes
        ty, address = storage(operand.dtype), self.row(name, row)
        if operand.spacing == "repeated":
            return k.splat(k.load(address, ty), lanes)
        if operand.spacing == "dense":
            return k.load(address + k.index(columns.first) * ty.size, ty, lanes)
        return k.join([k.load(lane, ty) for lane in self._lane_addresses(name, address, columns)])

    def store(self, name: str, row: Value, columns: Columns, value: Value) -> None:
        k, operand = self.k, self.operands[name]
        address, value = self.row(name, row), k.splat(value, self.signature.lanes)
        if operand.spacing == "repeated":
            k.store(address, k.lane(value, 0))
        elif operand.spacing == "strided":
            for number, lane in enumerate(self._lane_addresses(name, address, columns)):
                k.store(lane, k.lane(value, number))
        elif self._streams and name == "out":
            self._stream(address + k.index(columns.first) * value.type.size, value, columns)
        else:
            k.store(address + k.index(columns.first) * value.type.size, value)

    def _lane_addresses(self, name: str, row: Pointer, columns: Columns) -> list[Pointer]:
        stride = self.k.parameter(f"{name}.run")
        first = row + stride * columns.first
        return [first + stride * lane for lane in range(self.signature.lanes)]

    def streaming(self) -> Iterator[bool]:
        """Emit the loop's body twice: once storing "out" past the cache, for when the plan asks for that."""
        k, out = self.k, self.operands["out"]
        if (
            out.spacing != "dense"
            or ((self.signature.width or 0) | self.signature.lanes) * out.dtype.size % 16
        ):
            yield False
            return
        bits = self._bases["out"].number() | self.width * out.dtype.size
        for axis in range(out.row_axes):
            bits |= k.parameter(f"out.stride{axis}")
        for streams in k.branches(k.parameter("streams").ne(0) & (bits & 15).eq(0)):
            self._streams = streams
            yield streams
            if streams:
                k.fence()

    def _stream(self, address: Pointer, value: Value, columns: Columns) -> None:
        # Sixteen bytes at a time, which is all the alignment that most rows have, and as fast as memory.
        lanes = 16 // value.type.size
        for first in range(columns.repeats if isinstance(columns.repeats, int) else 0, value.lanes, lanes):
            self.k.stream(
                address + first * value.type.size, self.k.shuffle(value, range(first, first + lanes))
            )

    @contextlib.contextmanager
    def prefetching(self, *upcoming: Rows) -> Iterator[None]:
        """Ask for rows that are needed soon. Any row is safe, even one outside its array.

        Wide rows are asked for a vector at a time, by the block's own loop over columns.
        """
        if self.signature.width is None:
            self._upcoming = upcoming
        else:
            self.prefetch(upcoming)
        yield
        self._upcoming = ()

    def prefetching_source(
        self, links: Sequence[Value], cached_bytes: int
    ) -> contextlib.AbstractContextManager[None]:
        """`prefetching` for the source's upcoming rows; narrow ones only if they miss the cache."""
        if self.signature.width is None:
            return self.prefetching(*self.upcoming(links, "source"))
        with self.if_uncached("source", cached_bytes):
            self.prefetch(self.upcoming(links, "source"))
        return contextlib.nullcontext()

    def if_uncached(
        self, name: str, cached_bytes: int = schedule.CACHED_BYTES
    ) -> contextlib.AbstractContextManager[None]:
        """Guards prefetches, which cost more than they hide where rows stay in the cache."""
        return self.k.when(self.k.parameter(f"{name}.footprint") > cached_bytes)

    def prefetch(self, upcoming: Sequence[Rows]) -> None:
        """Ask at once for narrow rows, or for the start of wide ones."""
        self._prefetch(upcoming, 0, self.signature.width or self.signature.lanes)

    def _prefetch(self, upcoming: Sequence[Rows], first: Index, columns: int) -> None:
        for name, operand in self.operands.items():
            size, side = operand.dtype.size, operand.side
            if side is None or (operand.spacing != "dense" and self.signature.width is None):
                continue
            starts = [
                self.row(name, rows[side]) + self.k.index(first) * size for rows in upcoming if side in rows
            ]
            last = (columns - 1) * size if operand.spacing == "dense" else 0
            offsets = [*range(0, last + 1, CACHE_LINE)]
            if self.signature.width is not None and last not in offsets:
                offsets.append(last)  # a row seldom starts where a line does
            for offset, start in itertools.product(offsets, starts):
                self.k.prefetch(start + offset, write=name == "out")

    def upcoming(self, links: Sequence[Value], *sides: Side) -> list[dict[Side, Value]]:
        """For consecutive links, the rows that are needed shortly at ends that have ids or a row a link."""
        k = self.k
        first = k.minimum(links[0] + k.parameter("prefetch_links"), self.links - len(links))
        upcoming: list[dict[Side, Value]] = [{} for _ in links]
        for (number, rows), side in itertools.product(enumerate(upcoming), sides):
            end = self.signature.end(side)
            if isinstance(end, Ids):
                rows[side] = named_row(k, end, self.scalar(end.name, first + number), self.rows(side))[0]
            elif isinstance(end, Identity) and self.fills_lines:
                rows[side] = first + number
        return upcoming

    def prefetch_streams(self, link: Value) -> None:
        """Ask for ids and narrow rows that are read in order. The processor alone would fall behind."""
        source, target = self.signature.source, self.signature.target
        names = [end.name for end in (source, target) if isinstance(end, Ids)]
        for name in names + ["x"] * (isinstance(source, Identity) and not self.fills_lines):
            self.k.prefetch(self.row(name, link + schedule.STREAM_LINKS))

    @property
    def fills_lines(self) -> bool:
        """Whether a row takes a cache line or more. Only then do consecutive rows gain by a prefetch."""
        x = self.operands["x"]
        if self.signature.width is None:
            return x.spacing == "dense"
        return self.signature.width * x.dtype.size >= CACHE_LINE

    def reader(self, rows: Rows, columns: Columns) -> Callable[[str], Value]:
        """Reads each operand at its own end of a link."""

        def read(name: str) -> Value:
            side = self.operands[name].side
            assert side is not None
            return self.load(name, rows[side], columns)

        return read

    def link_reader(self, link: Value, rows: Rows) -> Callable[[str], Value]:
        """Reads what has one value for a whole link."""

        def read(name: str) -> Value:
            side = self.operands[name].side
            return self.scalar(name, link if side is None else rows[side])

        return read

    def arguments(self, types: Mapping[str, ScalarType]) -> dict[str, Value]:
        return {name: self.k.parameter(name, ty) for name, ty in types.items()}

    # Links

    def rows(self, side: Side) -> Value:
        return self.k.parameter(f"{side}.rows")

    def bag_start(self, side: Side, bag: Value) -> Value:
        """The first link of a bag; the number of links for the bag after the last."""
        k, end = self.k, self.signature.end(side)
        if not isinstance(end, Bags):
            return bag
        if end.dtype is None:
            return bag * k.parameter("bag_links")
        return k.minimum(k.maximum(self.offset(side, bag), 0), self.links)

    def offset(self, side: Side, bag: Value) -> Value:
        """As the caller gave it, and so not fit to choose an address."""
        k, end, bags = self.k, self.signature.end(side), self.rows(side)
        if isinstance(end, Bags) and end.open_ended:
            return k.select(bag < bags, self.scalar("offsets", k.minimum(bag, bags - 1)).to(I64), self.links)
        return self.scalar("offsets", bag).to(I64)

    def first_bag(self, side: Side, reaches: Callable[[Value], Value]) -> Value:
        """The first bag that `reaches` holds for, as it does for all later ones; else the number of bags."""
        k = self.k
        bounds = k.variable((k.index(0), self.rows(side)))
        with k.repeat() as search:
            low, high = bounds.get()
            search.leave_if(low >= high)
            middle = (low + high) >> 1
            is_reached = reaches(middle)
            bounds.set((k.select(is_reached, low, middle + 1), k.select(is_reached, middle, high)))
        return bounds.get()[0]

    def bag_of(self, side: Side, link: Value) -> Value:
        """There must be a bag, as there is wherever there is a link."""
        after = self.first_bag(side, lambda bag: self.bag_start(side, bag) > link)
        return self.k.maximum(after - 1, 0)

    def cursor(self, side: Side, first_link: Value) -> Cursor:
        """Finds the rows at one end of links that are visited in order, from `first_link` on."""
        k, end = self.k, self.signature.end(side)
        if isinstance(end, Ids):
            return lambda link: self._named_row(side, end, link)
        if not isinstance(end, Bags):
            return lambda link: (link, None)
        current = k.variable(self.bag_of(side, first_link))

        def advance(link: Value) -> tuple[Value, None]:
            with k.repeat() as walk:
                following = current.get() + 1
                walk.leave_if((self.bag_start(side, following) > link) | (following >= self.rows(side)))
                current.set(following)
            return current.get(), None

        return advance

    def _named_row(self, side: Side, end: Ids, link: Value) -> tuple[Value, Value | None]:
        k = self.k
        row, is_inside = named_row(k, end, self.scalar(end.name, link), self.rows(side))
        exists = is_inside if end.invalid == "skip" else None
        if exists is None:
            k.fail_if(~is_inside, BAD_LINKS)
        if end.ignored is None:
            return row, exists
        return row, row.ne(k.parameter(f"{side}.ignored")) & (
            k.constant(True, TRUTH) if exists is None else exists
        )

    def when(self, condition: Value | None) -> contextlib.AbstractContextManager[None]:
        """`k.when`, where None stands for true."""
        return contextlib.nullcontext() if condition is None else self.k.when(condition)
