"""Vector access to one operand along the innermost loop, whatever its strides and however near its ends."""

from __future__ import annotations

from collections.abc import Callable

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.window.direct.plans import Lanes
from poolkit.backends.cpu.window.nest import NestValues
from poolkit.formulas.emitter import U64, Value, storage
from poolkit.formulas.windows import source_position
from poolkit.spec.sizes import CACHE_LINE
from poolkit.spec.window import WindowProblem

Loader = Callable[[int, int], Value]  # from an offset and a count, in cells

# One run of addresses gets two thirds of the bandwidth that several do, however far ahead it is prefetched.
READAHEAD_STREAMS = 5
READAHEAD_BYTES = 1 << 16  # that they share: enough for each to pay, and a small part of L2


class Readahead:
    """Prefetches a dense operand from end to end, at the pace that tasks use it, in whatever order they do.

    Line i brings in line i + (i * c mod L), where (c + 1) * streams = 1 mod L. That is every line once, and
    consecutive ones belong to different ascending streams.
    """

    def __init__(self, nest: NestValues, name: str) -> None:
        self.k, self._name, self._address = nest.k, name, nest.addresses[name]
        self._cursor = nest.k.carried(nest.k.index(0))

    def keep_pace(self, task: Value) -> None:
        """Steps overlap and tasks are uneven, so the cursor is held near each task's share of the operand."""
        k, pace = self.k, self.k.parameter("pace")  # in 256ths of a byte
        low, high = (each * pace >> 8 & -CACHE_LINE for each in (task, task + 1))
        self._cursor.set(k.clamp(self._cursor.get(), low, high))

    def advance(self, size: int) -> None:
        k, at = self.k, self._cursor.get()
        self._cursor.set(at + size)
        line = at & -CACHE_LINE if size % CACHE_LINE else at
        factor = pow(READAHEAD_STREAMS, -1, READAHEAD_BYTES // CACHE_LINE) - 1
        address = self._address + k.parameter(f"{self._name}.ahead") + line
        for offset in range(0, size, CACHE_LINE):
            k.prefetch(
                address + ((line * factor + offset * factor) & (READAHEAD_BYTES - 1)) + offset, level=2
            )


class Row:
    """A row of cells along one axis. A cell is one element, or the few channels of a pixel.

    `Lanes` says how the fast path treats it. A `careful` row is always checked, and takes no hints.
    """

    def __init__(self, nest: NestValues, name: str, lanes: Lanes, *, careful: bool) -> None:
        self.k, self._nest, self.name, self._dim = nest.k, nest, name, lanes.dim
        self.type, self.channels = storage(nest.dtypes[name]), lanes.channels
        self.spacing, self.cell_bytes = dict(lanes.spacings)[name], lanes.channels * self.type.size
        self._checked = careful or name not in lanes.unchecked
        self._prefetched = name in lanes.prefetched and not careful
        self._streamed = name in lanes.streamed and not careful
        self.readahead = Readahead(nest, name) if name == lanes.readahead and not careful else None
        axis, pooled = nest.axes[lanes.dim], WindowProblem.is_pooled(name)
        self._length = axis.outputs if pooled else axis.size
        self._edge = axis.signature.edge if axis.signature.repeats and not pooled else "omit"

    def span(self, base: Pointer, first: Value, cells: int, *, inside: bool = True) -> Loader:
        """Cells [first, first + cells) of the row at `base`. One lane stands for an operand that repeats.

        Unless `inside`, they may reach off the row. Such cells hold what the axis's edge puts there, or
        under "omit" anything. No byte outside the operand is touched either way.
        """
        k = self.k
        if self.spacing == "repeated":
            return lambda offset, count: k.load(base, self.type)
        address = (self._copy if self.spacing == "strided" else self._dense)(base, first, cells, inside)
        return lambda offset, count: k.load(
            address + offset * self.cell_bytes, self.type, count * self.channels
        )

    def _dense(self, base: Pointer, first: Value, cells: int, inside: bool) -> Pointer:
        k, address = self.k, base + first * self.cell_bytes
        if inside or (self._edge == "omit" and not self._checked):
            return address
        if self._edge == "omit":
            # Reading on into a neighbouring row is harmless, so only the operand's two ends need the copy.
            lowest = self._nest.addresses[self.name] + k.parameter(f"{self.name}.low")
            offset, room = address - lowest, k.parameter(f"{self.name}.bytes") - cells * self.cell_bytes
        else:
            offset, room = first, self._length - cells
        chosen = k.variable(address)
        with k.when(offset.to(U64) >= k.maximum(room + 1, 0).to(U64), rarely=True):
            chosen.set(self._copy(base, first, cells, inside))
        return chosen.get()

    def load(self, base: Pointer, first: Value, cells: int, *, inside: bool = True) -> Value:
        return self.span(base, first, cells, inside=inside)(0, cells)

    def prefetch(self, base: Pointer, first: Value, cells: int, *, write: bool = False) -> None:
        """Ask for the cells that will take the place of these a little later."""
        if cells * self.cell_bytes < CACHE_LINE // 4:  # such steps are slow enough for the hardware to lead
            return
        if self.readahead:
            self.readahead.advance(cells * self.cell_bytes)
        elif self._prefetched:
            address = base + self.k.parameter(f"{self.name}.ahead") + first * self.cell_bytes
            for offset in range(0, cells * self.cell_bytes, CACHE_LINE):
                self.k.prefetch(address + offset, write=write)

    def store(self, base: Pointer, first: Value, cells: int, value: Value, kept: Value | None = None) -> None:
        """If `kept` is given, only that many of the cells are stored: at least half of them."""
        k, address = self.k, base + first * self.cell_bytes
        value = k.splat(value, cells * self.channels)
        self.prefetch(base, first, cells, write=True)
        if self.spacing != "dense":
            buffer = k.stack(cells * self.cell_bytes)
            k.store(buffer, value)
            with k.loop(0, cells if kept is None else kept, entered=True) as cell:
                for element, slot in self._elements(base, first + cell, buffer, cell):
                    k.store(element, k.load(slot, self.type))
        elif kept is not None:
            k.store_first(address, value, kept * self.channels)
        elif self._streamed:
            for is_aligned in k.branches((self._nest.addresses[self.name].number() & (CACHE_LINE - 1)).eq(0)):
                k.store_in_order(address, value, stream=is_aligned)
        else:
            k.store_in_order(address, value)

    def _copy(self, base: Pointer, first: Value, cells: int, inside: bool) -> Pointer:
        k = self.k
        buffer = k.stack(cells * self.cell_bytes)
        with k.loop(0, cells, entered=True) as cell:
            position = k.variable(first + cell)
            if not inside:
                with k.when(position.get().to(U64) >= self._length.to(U64)):
                    position.set(source_position(k, self._edge, position.get(), self._length))
            for address, slot in self._elements(base, position.get(), buffer, cell):
                k.store(slot, k.load(address, self.type))
        return buffer

    def _elements(
        self, base: Pointer, position: Value, buffer: Pointer, cell: Value
    ) -> list[tuple[Pointer, Pointer]]:
        """For each channel of a cell, its address in the array and in the buffer."""
        address = base + position * self._nest.stride(self.name, self._dim)
        slot = buffer + cell * self.cell_bytes
        step = self._nest.stride(self.name, self._dim + 1) if self.channels > 1 else 0
        return [(address + step * c, slot + c * self.type.size) for c in range(self.channels)]
