"""The choices that shape a direct kernel. The schedules make them; the emitters only read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.nest import NestSignature
from poolkit.formulas.emitter import ScalarType, Value
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.nest import Spacing

# What a row is: less than one step, exactly one, several in one task, or several tasks.
Fit = Literal["short", "step", "steps", "segments"]
# Along the lanes' axis, vectors lie across outputs (its taps "unrolled" or "looped") or across "taps",
# whose number may be "uneven".
ForwardMethod = Literal["unrolled", "looped", "taps", "uneven"]


@dataclass(frozen=True)
class Lanes:
    """How vectors lie. Axes before `dim` are walked one position at a time; one after it holds channels."""

    dim: int
    channels: int
    cells: int  # along `dim` in one step: a power of two, and less than twice what a row has
    fit: Fit
    # A task may be a band of rows along this axis. Each step then goes down the whole band before the next
    # begins, so that its masks are made once and its rows can stay in registers.
    band_axis: int | None
    keeps_masks: bool  # every step is masked, because a copy of its code without masks would not pay
    spacings: tuple[tuple[str, Spacing], ...]
    # Operands, by how the fast path treats them. Loads run off the rows of `unchecked` ones freely.
    unchecked: tuple[str, ...]
    prefetched: tuple[str, ...]
    readahead: str | None  # one of those, which tasks use in about the order of memory
    streamed: tuple[str, ...]
    staged: str | None  # a result that is streamed through a buffer

    @property
    def count(self) -> int:
        return self.cells * self.channels

    @property
    def is_one_step(self) -> bool:
        return self.fit in ("short", "step")

    def spread(self, k: VectorEmitter, numbers: Sequence[int], ty: ScalarType) -> Value:
        """A constant with one number for each cell."""
        return k.vector([number for number in numbers for _ in range(self.channels)], ty)

    def numbers(self, k: VectorEmitter, ty: ScalarType) -> Value:
        return self.spread(k, range(self.cells), ty)

    def pick(self, k: VectorEmitter, values: Value | Sequence[Value], cells: Sequence[int]) -> Value:
        """`shuffle`, by whole cells. One lane stands for any number."""
        if isinstance(values, Value) and values.lanes == 1:
            return values
        return k.shuffle(values, [cell * self.channels + c for cell in cells for c in range(self.channels)])


@dataclass(frozen=True)
class Direct:
    nest: NestSignature
    signature: WindowSignature
    lanes: Lanes

    def known(self, number: int | None = None) -> tuple[int, int, int]:
        """The window, stride and dilation of an axis (the lanes' by default) that has them as constants."""
        axis = self.nest.axes[self.lanes.dim if number is None else number]
        assert axis.window and axis.stride and axis.dilation
        return axis.window, axis.stride, axis.dilation


@dataclass(frozen=True)
class Forward(Direct):
    method: ForwardMethod
    tap_cells: int  # for "taps" and "uneven": the taps in a vector
    absent_taps: tuple[int, ...]  # for "unrolled": those that some output lacks
    unrolled_axes: tuple[int, ...]  # walked axes whose taps need no loop
    rolls: bool  # rows that windows share along the band are reduced once, and kept
    repeats_taps: bool  # an absent tap may stand for its neighbour, as in a maximum of no empty window
    in_order: bool  # taps are merged in row-major order
    fast_max: bool
    chain: int  # see WindowSignature.float_sum_type
    index_type: ScalarType
    # Take the first pooled axis a few taps at a time, sweeping the whole row for each few.
    sweeps: bool = False
    # For few outputs of many taps: this axis is cut into parts, reduced by separate tasks and then joined.
    split_axis: int | None = None
    joins: bool = False

    @property
    def has_exact_path(self) -> bool:
        """Whether the careful loops, which share no rows, would be slow enough to repay a third copy."""
        return self.fast_max and self.method == "unrolled" and not self.signature.reports_winner


@dataclass(frozen=True)
class Backward(Direct):
    # "phases": a cell is one stride of elements, which read outputs as vectors and are then interleaved.
    # "spread": a cell is one element, and each output is repeated across the elements that it covers.
    method: Literal["phases", "spread"]
    lead: int  # for "phases": the padding before the data, modulo the stride
    ragged: bool  # the last step of a row has more elements than the row has left
    always_inside: bool  # for "phases": cells and outputs correspond, so that no step reads off the row
    divides_last: bool  # overlapping averages: add first, and divide each element once
    readers: tuple[int, ...]  # if loops over windows are unrolled: the most over an element, by axis
    sum_type: ScalarType
    offset_type: ScalarType  # for "spread": holds a position relative to a window
