"""How a direct kernel cuts its rows into tasks, and how it treats memory. Threads play no part in it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from poolkit.backends.cpu.target import has_fast_streaming_stores
from poolkit.backends.cpu.window.direct.plans import Fit, Lanes
from poolkit.backends.cpu.window.nest import Nest
from poolkit.spec.axis import Axis
from poolkit.spec.sizes import CACHE_LINE, ceil_div

LARGEST_KNOWN = 12  # windows, strides and dilations up to this are constants in the code
LARGEST_SHUFFLED_STRIDE = 8  # beyond it a vector of outputs takes more shuffles than it saves
MOST_CHANNELS = 7  # an innermost axis this short may be folded into the one outside it
ENOUGH_TASKS = 512  # eight for each of 64 threads
SEGMENT_BYTES = (2048, 65536)  # of a row's source: enough to pay for a task, and little enough for L2
GROUP_BYTES = 32 << 10  # what is done again after `needs_exact`, while it is still in the cache
SHORT_ROW_BYTES = 2048  # a band of such rows is a tile that L1 holds, along with the next one
WIDE_ROW_BYTES = 1024  # of channels; a walk down such rows falls in few of the cache's sets
TILE_BYTES = 8192
LONG_BAND = 4  # each long row is a stream of addresses, and the hardware follows few
SWEPT_LANES = 2048  # whose states stay in L1 between sweeps
PREFETCH_BYTES = 2048
PREFETCHED_FROM = 1 << 20  # bytes moved; less is usually in the cache
READAHEAD_FROM = 24 << 20  # bytes moved; less is in the last cache, from which `Readahead` is slower
LARGEST_SLAB = 256 << 10  # of a source that is in use at once, for L2 to hold it and the next
STREAMED_FROM = 32 << 20  # bytes moved; a result's start then leaves the cache before anything reads it
STREAMED_SHARE = 12  # a result that is less of the bytes moved than one in this gains nothing
STAGED_BYTES = (8192, 32 << 10)  # of a result: what a group aims at, and the most that a task may have


def lane_axis(nest: Nest, lead: str) -> tuple[int, int]:
    """The axis along which vectors lie, and the channels in each of its cells."""
    last = len(nest.dims) - 1
    inner = nest.dims[last]
    is_short = inner.axis.size <= 4 or inner.axis.size * nest.dtypes[lead].size < 16
    if last and inner.rank is None and is_short and inner.axis.size <= MOST_CHANNELS:
        outer = nest.dims[last - 1].axis
        if outer.dilation == 1 and outer.size and nest.spacing(lead, last - 1) == "dense":
            return last - 1, inner.axis.size
    return last, 1


def widest_step(per_register: int, registers: int, channels: int) -> int:
    """In cells."""
    return max(per_register * registers // (1 if channels == 1 else 2 if channels < 4 else 4), 1)


def step_cells(length: int, per_register: int, registers: int, channels: int, *, may_overhang: bool) -> int:
    """The step that covers a row soonest, where a step costs one register's work beyond its own."""
    widest = widest_step(per_register, registers, channels)
    per_register = max(per_register // channels, 1)
    longest = 2 * length - 1 if may_overhang and length < per_register else length
    choices = [1 << bits for bits in range(max(min(longest, widest), 1).bit_length())]
    if length >= 8 * choices[-1]:
        return choices[-1]  # long rows share one kernel whatever their length
    return min(choices, key=lambda cells: ceil_div(length, cells) * (max(cells / per_register, 1) + 1))


def is_small(axis: Axis) -> bool:
    """Whether shuffles can bring each tap of a vector of windows into place."""
    is_known = max(axis.window, axis.dilation) <= LARGEST_KNOWN and not axis.adaptive
    return is_known and axis.stride <= LARGEST_SHUFFLED_STRIDE


def can_roll(axis: Axis) -> bool:
    """Whether the rows under a window can wait in registers for the next."""
    is_regular = not axis.adaptive and axis.dilation == 1 and not axis.repeats
    return is_regular and max(axis.window, axis.stride) <= LARGEST_KNOWN and axis.before >= 0


def has_short_rows(nest: Nest, lead: str, number: int) -> bool:
    return number >= 0 and 0 < abs(nest.dims[number].strides[lead]) <= SHORT_ROW_BYTES


def prefers_memory_order(nest: Nest, lead: str, band: Axis) -> bool:
    """Whether rows of channels pay for their own set-up, and a band would save too few loads."""
    row = nest.dims[-1].axis
    is_wide = row.is_identity and row.size * nest.dtypes[lead].size >= WIDE_ROW_BYTES
    return is_wide and band.window <= 2 * band.stride + 1


@dataclass(frozen=True)
class Level:
    """One axis of the grid of tasks: `count` parts of `size` cells, the last of which ends at `length`."""

    length: int
    size: int
    count: int

    @classmethod
    def single(cls, length: int) -> Level:
        return cls(length, 1, length)

    def cells(self, part: int) -> tuple[int, int]:
        return part * self.size, self.length if part == self.count - 1 else (part + 1) * self.size


@dataclass(frozen=True)
class Overrun:
    """Loads that run off their rows, by up to `cells` at either end."""

    operands: list[str]
    cells: int
    reads: Callable[[int, int, int], tuple[int, int]]  # the positions that cells [a, b) of axis n depend on


class TaskLayout:
    """`lengths` are the cells that the kernel writes along each walked axis, and then along the lanes'.

    `lead` is the operand that is as large as the source, and `spans` its elements for each of those cells.
    """

    def __init__(
        self,
        nest: Nest,
        lead: str,
        lengths: list[int],
        spans: list[int],
        channels: int,
        cells: int,
        band_axis: int | None,
        *,
        sweeps: bool = False,
    ) -> None:
        self.nest, self._lead, self._spans = nest, lead, spans
        self._dim, self._channels, self._cells, self._band_axis = len(lengths) - 1, channels, cells, band_axis
        self._levels = [
            self._bands(number, length) if number == band_axis else Level.single(length)
            for number, length in enumerate(lengths[:-1])
        ]
        self._levels.append(self._segments(lengths[-1], sweeps))
        self.tasks = math.prod(level.count for level in self._levels)
        if nest.batch:
            self._follow_batch()
        first, last = self._levels[-1].cells(self._levels[-1].count - 1)
        self.scratch_bytes = 0
        self.steps = ceil_div(last - first, cells)  # the most in any task

    def _follow_batch(self) -> None:
        """A smaller batch drops the last tasks, if each item has whole ones, or shortens the only one."""
        outer = self._levels[0]
        if outer.count > 1 and outer.length // self.nest.batch % outer.size == 0:
            self.tasks = self.nest.with_batch(self.tasks)
        elif outer.count == 1 and (self._dim or outer.length >= 2 * self._cells):
            self.tasks = self.nest.with_batch(self.tasks, 0)
        else:
            self.nest = replace(self.nest, batch=0)

    def _dividing(self, number: int, length: int, size: int, step: int) -> int:
        """Along the batch: a size, of at least half of this one, that cuts each item into whole tasks."""
        if number or not self.nest.batch or size >= length:
            return size
        sizes = range(size, (size - 1) // 2, -step)
        return next((each for each in sizes if length // self.nest.batch % each == 0), size)

    def _bands(self, number: int, length: int) -> Level:
        most = LONG_BAND
        if has_short_rows(self.nest, self._lead, number):
            row_bytes = abs(self.nest.dims[number].strides[self._lead]) * self._spans[number]
            most = max(TILE_BYTES // row_bytes, most)
        size = self._dividing(number, length, ceil_div(length, ceil_div(length, most)), 1)
        return Level(length, size, ceil_div(length, size))

    def _segments(self, length: int, sweeps: bool) -> Level:
        cell_bytes = self.nest.dtypes[self._lead].size * self._channels * self._spans[-1]
        fewest, most = (size // cell_bytes for size in SEGMENT_BYTES)
        rows = math.prod(level.count for level in self._levels)
        tasks = ENOUGH_TASKS
        if sweeps:  # each row of taps is a new stream of addresses, which must be long to pay
            tasks, most = ENOUGH_TASKS // 8, min(most, SWEPT_LANES // self._channels)
        size = min(max(length * rows // tasks, fewest), most)
        size = self._dividing(self._dim, length, max(size // self._cells, 1) * self._cells, self._cells)
        return Level(length, size, max(length // size, 1))

    def finish(self, overrun: Overrun | None, *, is_plain: bool = True) -> tuple[Lanes, dict[str, int]]:
        """What the kernel is generated for, and the runtime arguments that it is given.

        A plain kernel finishes each step in one go: it neither sweeps nor splits its windows.
        """
        nest, row = self.nest, self._levels[-1]
        spacings = {name: nest.spacing(name, self._dim) for name in nest.dtypes}
        dense = [name for name in nest.dtypes if spacings[name] == "dense"]
        unchecked = [name for name in dense if overrun and name in overrun.operands]
        safe = self._safe_tasks(overrun, unchecked) if overrun else range(self.tasks)
        if 8 * len(safe) < 7 * self.tasks:  # checking every load is then cheaper than so much careful work
            unchecked, safe = [], range(self.tasks)
        fit: Fit = "segments" if row.count > 1 else "steps" if row.length > self._cells else "step"
        group = max(GROUP_BYTES * self.tasks // max(nest.bytes_of(self._lead), 1), 1)
        result, streamed, staging = next(iter(nest.problem.outputs)), [], {}
        if result in dense and self._should_stream(result):
            if self._has_whole_lines(result):
                streamed = [result]
            elif is_plain and (staging := self._staging(result)):
                group = max(STAGED_BYTES[0] // staging["staged.part"], 1)
                # A row's last segment is longer, and a run has part of a line at either end.
                self.scratch_bytes = 2 * (group * staging["staged.part"] + CACHE_LINE)
        staged = result if staging else None
        ahead = self._prefetches([name for name in dense if name not in (*streamed, staged)])
        slab = self._slab() if is_plain and self._lead in ahead else None
        readahead = self._lead if slab is not None and slab <= LARGEST_SLAB else None
        if readahead:
            ahead[readahead] += slab or 0
        elif slab and nest.dims[-1].axis.is_identity:  # far rows of channels are streams enough unaided
            del ahead[self._lead]
        band = Level.single(1) if self._band_axis is None else self._levels[self._band_axis]
        has_few_steps = self._band_axis is not None and row.length <= 4 * self._cells
        lanes = Lanes(
            self._dim,
            self._channels,
            self._cells,
            "short" if row.length < self._cells else fit,
            self._band_axis,
            row.length <= self._cells or has_few_steps or band.size > LONG_BAND,
            tuple(spacings.items()),
            tuple(unchecked),
            tuple(ahead),
            readahead,
            tuple(streamed),
            staged,
        )
        return lanes, {
            "tasks": self.tasks,
            "group": group,
            "safe_begin": safe.start,
            "safe_end": nest.with_batch(safe.stop, getattr(self.tasks, "slope", 0)),
            "band": band.size,
            "bands": band.count,
            "segment": row.size,
            "segments": row.count if self._dim or row.count == 1 else self.tasks,
            "steps": self.steps,
            **staging,
            "pace": (nest.bytes_of(self._lead) << 8) // max(self.tasks, 1),
            **{f"{name}.ahead": distance for name, distance in ahead.items()},
        }

    def _safe_tasks(self, overrun: Overrun, names: list[str]) -> range:
        """Tasks that are far enough from both ends of each operand along at least one axis."""
        begin, end = 0, self.tasks
        for name in names:
            cell_bytes = self._channels * self.nest.dtypes[name].size
            strides = [dim.strides[name] for dim in self.nest.dims[: self._dim]] + [cell_bytes]
            last_near_front = first_near_back = 0
            for number, (level, stride) in enumerate(zip(self._levels, strides, strict=True)):
                front, back = 0, 0
                if level.count > 1 or stride < 0:
                    if stride <= 0:
                        return range(0)
                    margin = ceil_div(overrun.cells * cell_bytes, stride)
                    front, back = self._parts_near_ends(overrun, name, number, margin)
                last_near_front = last_near_front * level.count + front
                first_near_back = first_near_back * level.count + back
            begin, end = max(begin, last_near_front + 1), min(end, first_near_back)
        return range(begin, end)

    def _parts_near_ends(self, overrun: Overrun, name: str, number: int, margin: int) -> tuple[int, int]:
        """The last part that reads within `margin` positions of an axis's start; the first near its end."""
        level, length = self._levels[number], self.nest.length(name, self.nest.dims[number])
        parts = range(level.count)

        def reads(part: int) -> tuple[int, int]:
            low, high = overrun.reads(number, *level.cells(part))
            return min(low, length - 1), max(high, 1)

        front = bisect.bisect_left(parts, margin, key=lambda part: reads(part)[0])
        back = bisect.bisect_right(parts, length - margin, key=lambda part: reads(part)[1])
        return max(front - 1, 0), min(back, level.count - 1)

    def _should_stream(self, name: str) -> bool:
        nest = self.nest
        is_large = STREAMED_FROM <= nest.bytes_moved <= STREAMED_SHARE * nest.bytes_of(name)
        is_read = any(step.reads_out for step in nest.pool.post)
        return is_large and not is_read and has_fast_streaming_stores()

    def _has_whole_lines(self, name: str) -> bool:
        """Whether each step writes whole cache lines. Streaming a part of one is very slow."""
        nest = self.nest
        cell_bytes = self._channels * nest.dtypes[name].size
        step = self._cells * cell_bytes * (self._spans[-1] if name == self._lead else 1)
        row = nest.length(name, nest.dims[self._dim]) * cell_bytes
        if nest.batch and not self._dim:
            row //= nest.batch
        sizes = [step, row, *(dim.strides[name] for dim in nest.dims[: self._dim])]
        return all(size % CACHE_LINE == 0 for size in sizes)

    def _staging(self, name: str) -> dict[str, int]:
        """The arguments of `StagedResult`, if tasks write short runs of the result, one after another."""
        nest, number = self.nest, self._dim if self._band_axis is None else self._band_axis
        if nest.spacing(name, 0) != "dense" or any(level.count > 1 for level in self._levels[number + 1 :]):
            return {}
        level, lengths = self._levels[number], [nest.length(name, dim) for dim in nest.dims[number:]]
        cell_bytes = math.prod(lengths[1:]) * nest.dtypes[name].size
        part = min(level.size * (self._spans[number] if name == self._lead else 1), lengths[0])
        part = lengths[0] if level.count == 1 else part
        # The only task along a batch is shortened with it.
        if not 0 < part * cell_bytes <= STAGED_BYTES[1] or (nest.batch and not number and level.count == 1):
            return {}
        sizes = {"whole": lengths[0] * cell_bytes, "parts": level.count, "part": part * cell_bytes}
        return {f"staged.{key}": size for key, size in sizes.items()}

    def _prefetches(self, names: list[str]) -> dict[str, int]:
        """For each operand that comes from memory, how many bytes to look ahead."""
        nest, number, whole = self.nest, self._band_axis, self.nest.bytes_of(self._lead)
        if nest.bytes_moved < PREFETCHED_FROM or not whole:
            return {}
        names = [name for name in names if 32 * nest.bytes_of(name) >= whole]
        if number is None or not has_short_rows(nest, self._lead, number):
            return {name: max(PREFETCH_BYTES * nest.bytes_of(name) // whole, 512) for name in names}
        dim = nest.dims[number]

        def tile(name: str) -> int:
            rows = self._levels[number].size * (1 if nest.problem.is_pooled(name) else self._spans[number])
            return max(min(rows, nest.length(name, dim)), 1) * abs(dim.strides[name])

        # Steps cross a tile in any order, so each asks for its own place in a later tile.
        return {name: ceil_div(2 * PREFETCH_BYTES, tile(self._lead)) * tile(name) for name in names}

    def _slab(self) -> int | None:
        """If tasks read all of a large, dense source: the bytes of it that are in use at once."""
        nest, lead = self.nest, self._lead
        is_large = nest.bytes_moved >= READAHEAD_FROM and lead in nest.problem.inputs
        if (
            not is_large
            or nest.spacing(lead, 0) != "dense"
            or any(d.axis.stride > d.axis.window for d in nest.dims)
        ):
            return None
        walked = zip(nest.dims, self._levels[:-1], strict=False)
        return sum(((n.size - 1) * d.axis.stride + d.axis.extent - 1) * d.strides[lead] for d, n in walked)
