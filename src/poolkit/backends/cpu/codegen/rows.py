"""Vector access to one operand along the innermost loop, whatever its strides and however near its ends."""

from __future__ import annotations

from dataclasses import dataclass

from poolkit.backends.cpu.codegen.emitter import Pointer
from poolkit.backends.cpu.window.nest import Nest, NestValues
from poolkit.formulas.emitter import U64, ScalarType, Value, storage
from poolkit.formulas.windows import source_position
from poolkit.spec.nest import Spacing
from poolkit.spec.sizes import CACHE_LINE
from poolkit.spec.window import WindowProblem

# One run of addresses gets two thirds of the bandwidth that several do, however far ahead it is prefetched.
READAHEAD_STREAMS = 5
READAHEAD_BYTES = 1 << 16  # that they share: enough for each to pay, and a small part of L2


def spacing(nest: Nest, name: str, lane_dim: int) -> Spacing:
    """How an operand lies along axis `lane_dim` and the channel axis inside it, if there is one."""
    steps = [(dim.strides[name], nest.length(name, dim)) for dim in nest.dims[lane_dim:]]
    expected = nest.dtypes[name].size
    for stride, length in reversed(steps):
        if length > 1 and stride != expected:
            return "strided" if any(stride for stride, _ in steps) else "repeated"
        expected *= length
    return "dense"


@dataclass(frozen=True)
class Span:
    """Consecutive cells that can be loaded as vectors: in the array itself, or in a copy on the stack."""

    row: Row
    address: Pointer

    def load(self, offset: int, cells: int) -> Value:
        """One lane alone stands for an operand that repeats."""
        row = self.row
        if row.spacing == "repeated":
            return row.k.load(self.address, row.type)
        return row.k.load(self.address + offset * row.cell_bytes, row.type, cells * row.channels)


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
        k, pace = self.k, self.k.parameter(f"{self._name}.pace")  # in 256ths of a byte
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

    Unless `checked`, the caller vouches that the operand goes on for as far as it reads off the row.
    """

    def __init__(
        self,
        nest: NestValues,
        name: str,
        dim: int,
        channels: int,
        spacing: Spacing,
        *,
        checked: bool,
        prefetched: bool,
        readahead: bool,
        streamed: bool,
    ) -> None:
        self.k = nest.k
        self.name = name
        self.type: ScalarType = storage(nest.dtypes[name])
        self.channels = channels
        self.spacing = spacing
        self.cell_bytes = channels * self.type.size
        self._nest = nest
        self._dim = dim
        self._checked, self._prefetched, self._streamed = checked, prefetched, streamed
        self.readahead = Readahead(nest, name) if readahead else None
        axis = nest.axes[dim]
        pooled = WindowProblem.is_pooled(name)
        self._length = axis.outputs if pooled else axis.size
        self._edge = axis.signature.edge if axis.signature.repeats and not pooled else "omit"

    def span(self, base: Pointer, first: Value, cells: int, *, inside: bool = True) -> Span:
        """Cells [first, first + cells) of the row at `base`.

        Unless `inside`, they may reach off the row. Such cells hold what the axis's edge puts there, or
        under "omit" anything. No byte outside the operand is touched either way.
        """
        k = self.k
        if self.spacing == "repeated":
            return Span(self, base)
        if self.spacing == "strided":
            return Span(self, self._copy(base, first, cells, inside))
        address = base + first * self.cell_bytes
        if inside or (self._edge == "omit" and not self._checked):
            return Span(self, address)
        if self._edge == "omit":
            # Reading on into a neighbouring row is harmless, so only the operand's two ends need the copy.
            lowest = self._nest.addresses[self.name] + k.parameter(f"{self.name}.low")
            offset, room = address - lowest, k.parameter(f"{self.name}.bytes") - cells * self.cell_bytes
        else:
            offset, room = first, self._length - cells
        chosen = k.variable(address)
        with k.when(offset.to(U64) >= k.maximum(room + 1, 0).to(U64), rarely=True):
            chosen.set(self._copy(base, first, cells, inside))
        return Span(self, chosen.get())

    def load(self, base: Pointer, first: Value, cells: int) -> Value:
        return self.span(base, first, cells).load(0, cells)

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
        address, slot = (
            base + position * self._nest.stride(self.name, self._dim),
            buffer + cell * self.cell_bytes,
        )
        step = self._nest.stride(self.name, self._dim + 1) if self.channels > 1 else 0
        return [(address + step * c, slot + c * self.type.size) for c in range(self.channels)]
