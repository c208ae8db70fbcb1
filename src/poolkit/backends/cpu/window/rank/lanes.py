"""What the kernels with an output in each lane share: their tasks, their rows of keys, and their last step.

A task is a band of rows by a segment along them. Rows of the source are first staged in scratch as signed
keys, with padding, masks and strides resolved, so that selection itself is plain vector loads.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.codegen.emitter import Index, Pointer, VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.direct.walk import walk
from poolkit.backends.cpu.window.nest import Nest, NestSignature
from poolkit.backends.cpu.window.rank.elements import ElementReader, SourceRow, loose_signature, operands
from poolkit.formulas.axes import taps_between
from poolkit.formulas.emitter import I64, ScalarType, Value, storage
from poolkit.formulas.ranks import Picked, quantile_ranks
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.dtypes import DType
from poolkit.spec.nest import Dim, Spacing
from poolkit.spec.sizes import CACHE_LINE, ceil_div, power_of_two_at_most, round_up

ROWS_BYTES = 24 << 10  # all of a task's rows, which should stay in the first-level cache
LONGEST_PITCH = 4 << 10
LONGEST_HALO = 4096  # bytes
LONGEST_BAND = 32
LEAST_TASKS = 16
LARGEST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class LaneSignature:
    nest: NestSignature
    pooling: WindowSignature
    dim: int  # along which vectors lie
    has_channels: bool  # an unpooled axis inside it is folded in, so positions count elements and not cells
    band_axis: int | None
    lanes: int
    pitch: int  # of rows in scratch, in bytes
    spacings: tuple[tuple[str, Spacing], ...]
    has_absent_taps: bool
    stages_presence: bool  # each row of keys is followed by one of 0 and 1, where geometry cannot count
    count_type: ScalarType


@dataclass(frozen=True)
class LaneLayout:
    """A nest with the axis that vectors lie along."""

    nest: Nest
    target: Target
    dim: int
    channels: int = 1

    @classmethod
    def of(cls, nest: Nest, target: Target) -> LaneLayout:
        """The innermost axis that fills a vector, with short channels folded in if they can be."""
        nest = nest if nest.dims else nest.with_unit_dim()
        full = target.vector_bytes // nest.pool.source.size
        if nest.dims[-1].axis.outputs < 4 * full and (folded := cls.folded(nest, target)):
            return folded
        numbers = reversed(range(len(nest.dims)))
        return cls(nest, target, max(numbers, key=lambda n: min(nest.dims[n].axis.outputs, full)))

    @classmethod
    def folded(cls, nest: Nest, target: Target) -> LaneLayout | None:
        if len(nest.dims) < 2 or nest.pool.indices or nest.pool.argmax:
            return None
        *outer, cells, channels = nest.dims
        count = channels.axis.size
        if channels.rank is not None or cells.rank is None or cells.axis.stride != 1:
            return None
        if any(cells.strides[name] != count * step for name, step in channels.strides.items()):
            return None
        dims = (*outer, Dim(cells.axis, cells.rank, channels.strides))
        return cls(replace(nest, dims=dims), target, len(outer), count)

    @property
    def along(self) -> Dim:
        return self.nest.dims[self.dim]

    @property
    def length(self) -> int:
        return self.along.axis.outputs * self.channels

    @property
    def halo(self) -> int:
        """The keys that a row of outputs at stride 1 reads beyond its own length."""
        return (self.along.axis.extent - 1) * self.channels

    @property
    def taps(self) -> int:
        return self.nest.pool.geometry.counted_taps

    @property
    def has_absent_taps(self) -> bool:
        pool = self.nest.pool
        return (
            pool.where is not None
            or (pool.skipna and pool.source.is_float)
            or any(axis.lacks_taps for axis in pool.geometry.windows)
        )

    @property
    def stages_presence(self) -> bool:
        pool = self.nest.pool
        is_irregular = pool.is_masked or pool.geometry.footprint or pool.indices or pool.argmax
        return self.has_absent_taps and bool(is_irregular)

    def kernel(
        self,
        name: str,
        reason: str,
        emit: Callable[[VectorEmitter, Any], None],
        method: object,
        *,
        rows: int,
        gates: float,
        most_rows: int = 0,
        halo: int = 0,
        band_axis: int | None = None,
        parameters: Mapping[str, int] | None = None,
        spare_bytes: int = 0,
        fits_short_rows: bool = False,
    ) -> Kernel:
        """`emit` gets a LaneSignature and the `method`. It needs `rows` in scratch, of a segment and its
        `halo`, and takes about `gates` vector operations a step."""
        nest, size = self.nest, self.nest.pool.source.size
        lanes = self.target.vector_bytes // size
        lanes = min(lanes, max(power_of_two_at_most(self.length), 8)) if fits_short_rows else lanes
        slack = 2 * lanes  # loops over a row may overrun it by a vector
        pitch = min(power_of_two_at_most(3 * ROWS_BYTES // 2 // (most_rows or rows)), LONGEST_PITCH)
        while pitch < max(4 * halo, 2 * slack) * size:
            pitch *= 2
        pitch += slack * size + CACHE_LINE * (1 - slack * size // CACHE_LINE % 2)  # spread over cache sets
        room = (pitch // size - slack - halo) // lanes * lanes
        segment = round_up(ceil_div(self.length, ceil_div(self.length, room)), lanes)
        segments = ceil_div(self.length, segment)

        others = [n for n in range(len(nest.dims)) if n != self.dim]
        band_axis = others[-1] if band_axis is None and others else band_axis
        planes = math.prod(nest.dims[n].axis.outputs for n in others if n != band_axis)
        height = 1 if band_axis is None else nest.dims[band_axis].axis.outputs
        bands = min(
            max(ceil_div(height, LONGEST_BAND), ceil_div(LEAST_TASKS, planes * segments)), ceil_div(height, 4)
        )
        band = ceil_div(height, bands)
        bands = ceil_div(height, band)
        varies = bool(nest.batch) and 0 not in (self.dim, band_axis)
        nest = nest if varies else replace(nest, batch=0)

        pooling = WindowSignature.of(nest.pool)
        pooling = replace(pooling, most_taps=max(pooling.most_taps, 127))  # one class fewer to compile
        axis = self.along.axis
        signature = LaneSignature(
            loose_signature(nest, {self.dim: axis.stride} if axis.stride <= LARGEST_SHUFFLED_STRIDE else {}),
            pooling,
            self.dim,
            self.channels > 1,
            band_axis,
            lanes,
            pitch,
            tuple((name, _spacing(self.along.strides[name], dtype)) for name, dtype in nest.dtypes.items()),
            self.has_absent_taps,
            self.stages_presence,
            ScalarType("i", max(8 * size, 8 if self.taps < 127 else 16)),
        )
        arguments = nest.parameters(pooling) | dict(parameters or {})
        arguments |= {"channels": self.channels, "taps": self.taps}
        arguments |= {"segment": segment, "segments": segments, "band": band, "bands": bands}
        interior = axis.interior if axis.edge == "omit" else range(axis.outputs - axis.lacks_taps)
        arguments["whole.first"] = interior.start * self.channels
        arguments["whole.end"] = interior.stop * self.channels
        tasks = nest.with_batch(planes * bands * segments)
        work = planes * height * ceil_div(self.length, lanes) * gates
        launch = KernelLaunch(
            emit,
            (signature, method),
            arguments,
            self.target,
            tasks,
            nest.bytes_moved + 2 * work,
            rows * pitch + spare_bytes,
            operands(nest),
            title=name,
        )
        schedule = {"target": self.target.name, "lanes": lanes, "segment": segment, "tasks": tasks}
        return kernel_of(nest.problem, name, reason, [launch], schedule, varies=varies)


def _spacing(stride: int, dtype: DType) -> Spacing:
    return "dense" if stride == dtype.size else "strided" if stride else "repeated"


class Task(NamedTuple):
    coordinates: dict[int, Value]  # along every axis but the band's and the lanes'
    first: Value  # the segment's first output
    length: Value
    band: tuple[Value, Value]


class LaneRow(NamedTuple):
    coordinates: Mapping[int, Value]  # along every axis but the lanes'
    first: Value
    length: Value


class Ranks(NamedTuple):
    """Of a step's windows, in the signature's count type. One lane stands for all."""

    present: Value  # the count
    low: Value
    high: Value
    fraction: Value | None


class LaneKernel(ElementReader):
    def __init__(self, k: VectorEmitter, signature: LaneSignature) -> None:
        super().__init__(k, signature.nest, signature.pooling)
        self.signature, self.lanes, self.pitch = signature, signature.lanes, signature.pitch
        self.dim, self.axis = signature.dim, self.nest.axes[signature.dim]
        self.spacings = dict(signature.spacings)
        self.channels = k.parameter("channels") if signature.has_channels else k.index(1)
        self.tap_step = self.axis.dilation * self.channels
        self.outer = [number for number in self.nest.pooled if number != self.dim]
        self._accumulates = "accumulate" in self.pooling.post
        self.slot_bytes = self.pitch * (1 + signature.stages_presence)

    # Tasks

    @contextlib.contextmanager
    def tasks(self) -> Iterator[Task]:
        k, band_axis = self.k, self.signature.band_axis
        walked = [n for n in range(len(self.nest.axes)) if n not in (self.dim, band_axis)]
        lengths = [self.nest.axes[n].outputs for n in walked] + [k.parameter("bands")]
        lengths.append(k.parameter("segments"))
        root: tuple[Value, ...] = ()
        with walk(k.begin, k.end, lengths, root, lambda place, _, at: (*place, at)) as (place, _):
            *coordinates, band, segment = place
            first, top = segment * k.parameter("segment"), band * k.parameter("band")
            length = k.minimum(self.axis.outputs * self.channels - first, k.parameter("segment"))
            height = k.index(1) if band_axis is None else self.nest.axes[band_axis].outputs
            rows = top, k.minimum(top + k.parameter("band"), height)
            yield Task(dict(zip(walked, coordinates, strict=True)), first, length, rows)

    @contextlib.contextmanager
    def rows(self, task: Task) -> Iterator[LaneRow]:
        band_axis = self.signature.band_axis
        if band_axis is None:
            yield LaneRow(task.coordinates, task.first, task.length)
            return
        with self.k.loop(*task.band, entered=True) as row:
            yield LaneRow({**task.coordinates, band_axis: row}, task.first, task.length)

    def steps(
        self, row: LaneRow, *, splits: bool = False, begin_run: Callable[[Value], None] | None = None
    ) -> Iterator[tuple[Value, bool]]:
        """Cover a row in vectors. The last moves back to end with it, unless that would accumulate twice.

        If it `splits`, the loop's body is emitted twice: first for the runs of steps that are whole.
        `begin_run` is told of any step that may not follow on from the one before.
        """
        k, lanes = self.k, self.lanes
        last = row.length - 1 if self._accumulates else k.maximum(row.length - lanes, 0)
        position = k.variable(k.index(0))
        with k.forever():
            first = k.minimum(position.get(), last)
            position.set(first + lanes)
            if begin_run:
                begin_run(first)
            for is_run in k.branches(self.is_whole(row, first)) if splits else [True]:
                if is_run:
                    end = k.minimum(last, self._whole_end(row) - lanes) if splits else last
                    with k.loop(first, end + 1, lanes, entered=True) as at:
                        yield at, True
                        position.set(at + lanes)
                else:
                    yield first, False
            k.break_if(position.get() >= row.length)

    def first_position(self, row: LaneRow) -> Value:
        return row.first * self.axis.stride - self.axis.before * self.channels

    # Rows in scratch

    def keys(self, row: Pointer, at: Index = 0) -> Value:
        return self.k.load(row + at * self.key_type.size, self.key_type, self.lanes)

    def put(self, row: Pointer, at: Index, keys: Value) -> None:
        self.k.store(row + at * self.key_type.size, keys)

    def fill(self, row: Pointer, key: int) -> None:
        k = self.k
        with k.loop(0, self.pitch // self.key_type.size - self.lanes + 1, self.lanes, entered=True) as at:
            self.put(row, at, k.splat(k.constant(key, self.key_type), self.lanes))

    def stage(self, slot: Pointer, source: SourceRow, first: Value, count: Value) -> None:
        """The keys at `count` positions from `first`, a stride apart. It may write a vector beyond them."""
        k, axis, lanes = self.k, self.axis, self.lanes
        size, edge = axis.size * self.channels, axis.signature.edge
        limit = size if edge == "omit" else (axis.size + axis.after) * self.channels

        def reaching(position: Value) -> Value:
            """How many of the positions lie below this one."""
            return k.minimum(axis.strides_in(k.maximum(position - first + axis.stride - 1, 0)), count)

        def write(at: Value, element: tuple[Value, Value | None], width: int) -> None:
            key, present = element
            self.put(slot, at, k.splat(key, width))
            if self.signature.stages_presence:
                flag = k.constant(1, self.key_type) if present is None else present.to(self.key_type)
                self.put(slot + self.pitch, at, k.splat(flag, width))

        def repeat(begin: Index, end: Value, element: tuple[Value, Value | None]) -> None:
            with k.loop(begin, end, lanes) as at:
                write(at, element, lanes)

        # In order: absent or padding, data, padding, absent. A row off the data has none of them, or no data.
        end = k.select(source.is_absent, 0, reaching(limit))
        low = k.minimum(reaching(k.index(0)), end)
        high = k.maximum(k.minimum(reaching(size), end), low)
        if edge == "omit":
            repeat(0, low, self.absent)
        if self.pooling.has_cval:
            repeat(low if edge == "omit" else 0, k.select(source.is_padding, end, low), self.padding())
        with k.when(~source.is_padding if self.pooling.has_cval else None):
            self._stage_data(source, first, low, high, write)
            if edge == "constant":
                repeat(high, end, self.padding())
            elif edge != "omit":
                with k.loop(0, low + end - high) as number:
                    at = k.select(number < low, number, number - low + high)
                    position = self._repeated(first + at * axis.stride)
                    write(at, self.coding.element(k, self.reader(source, self.dim, position)), 1)
        if self.signature.has_absent_taps:
            repeat(end, count, self.absent)

    def _repeated(self, position: Value) -> Value:
        if not self.signature.has_channels:
            return self.axis.source(position)
        before = self.axis.before
        cell = self.axis.quotient(position + before * self.channels, self.channels) - before
        return position + (self.axis.source(cell) - cell) * self.channels

    def _stage_data(
        self,
        source: SourceRow,
        first: Value,
        low: Value,
        high: Value,
        write: Callable[[Value, tuple[Value, Value | None], int], None],
    ) -> None:
        k, lanes, stride = self.k, self.lanes, self.axis.signature.stride

        def one_by_one() -> None:
            with k.loop(low, high) as at:
                write(
                    at,
                    self.coding.element(k, self.reader(source, self.dim, first + at * self.axis.stride)),
                    1,
                )

        if stride is None or any(self.spacings[name] == "strided" for name in source.pointers):
            one_by_one()
            return

        def read(at: Value, name: str) -> Value:
            ty = storage(self.nest.dtypes[name])
            if self.spacings[name] == "repeated":
                return k.load(source.pointers[name], ty)
            # The last vector ends with the last element wanted, which may be the last in memory.
            address, back = source.pointers[name] + first * ty.size + at * (stride * ty.size), stride - 1
            starts = [*range(0, back * lanes, lanes), back * lanes - back]
            picks = [cell + back * (cell >= back * lanes) for cell in range(0, stride * lanes, stride)]
            return k.shuffle([k.load(address + start * ty.size, ty, lanes) for start in starts], picks)

        for is_long in k.branches(high - low >= lanes):
            if is_long:
                with k.loop(low, high - lanes, lanes) as at:
                    write(at, self.coding.element(k, functools.partial(read, at)), lanes)
                write(high - lanes, self.coding.element(k, functools.partial(read, high - lanes)), lanes)
            else:
                one_by_one()

    # Counts and ranks

    def is_whole(self, row: LaneRow, at: Value) -> Value:
        """Whether geometry gives all of a step's windows all their taps."""
        return (at >= self.k.parameter("whole.first") - row.first) & (at + self.lanes <= self._whole_end(row))

    def _whole_end(self, row: LaneRow) -> Value:
        k, most = self.k, self._count_across(row) * self.axis.window
        return k.select(most.eq(k.parameter("taps")), k.parameter("whole.end") - row.first, 0)

    def _count_across(self, row: LaneRow) -> Value:
        return self.nest.count({number: row.coordinates[number] for number in self.outer}, "valid")

    def count(self, row: LaneRow, at: Value) -> Value:
        """What geometry says."""
        k, axis, ty = self.k, self.axis, self.signature.count_type
        low, high = (bound * self.channels for bound in axis.bounds("valid"))
        iota, total = k.vector(range(self.lanes), ty), k.variable(k.constant(0, ty), self.lanes)
        across = self._count_across(row).to(ty)
        with k.loop(0, axis.window, entered=True) as tap:
            start = self.first_position(row) + at * axis.stride + tap * self.tap_step
            first, last = taps_between(k, start, low, high, k.index(self.lanes), axis.stride)
            total.set(total.get() + k.select((iota >= first.to(ty)) & (iota < last.to(ty)), across, 0))
        return total.get()

    def ranks(self, count: Value) -> Ranks:
        return Ranks(count, *quantile_ranks(self.k, self.pooling, self.nest.arguments, count))

    # Results

    def finish(self, row: LaneRow, at: Value, picked: Picked, count: Value, largest: Value | None) -> None:
        """Store a step's results, from keys. `largest` is each window's, where NaN propagates."""
        k, lanes = self.k, self.lanes
        kept = k.minimum(row.length - at if self._accumulates else row.length, lanes)

        def address(name: str) -> Pointer:
            is_dense = self.spacings[name] == "dense"
            stride = self.nest.dtypes[name].size if is_dense else self.nest.stride(name, self.dim)
            return self.address(name, row.coordinates) + row.first * stride + at * stride

        def move(name: str, buffer: Pointer, *, outwards: bool) -> None:
            ty = storage(self.nest.dtypes[name])
            with k.loop(0, kept, entered=True) as lane:
                ends = [address(name) + lane * self.nest.stride(name, self.dim), buffer + lane * ty.size]
                k.store(ends[not outwards], k.load(ends[outwards], ty))

        def read(name: str) -> Value:
            ty = storage(self.nest.dtypes[name])
            if self.spacings[name] == "repeated":
                return k.load(address(name), ty)
            buffer = k.stack(lanes * ty.size)
            chosen = k.variable(address(name))
            with k.when(kept < lanes if self.spacings[name] == "dense" else None, rarely=True):
                move(name, buffer, outwards=False)
                chosen.set(buffer)
            return k.load(chosen.get(), ty, lanes)

        outputs = {**row.coordinates, self.dim: k.vector(range(lanes), I64) + row.first + at}
        results = self.results(picked, count, largest, outputs, read)

        def store(names: Sequence[str], *, is_whole: bool) -> None:
            for name in names:
                value = k.splat(results[name], lanes)
                if is_whole:
                    k.store_in_order(address(name), value)
                else:
                    k.store(buffer := k.stack(lanes * value.type.size), value)
                    move(name, buffer, outwards=True)

        dense = [name for name in results if self.spacings[name] == "dense"]
        store([name for name in results if name not in dense], is_whole=False)
        for is_short in k.branches(kept < lanes, rarely=True) if dense else ():
            store(dense, is_whole=not is_short)

    def prefetch_next_row(self, row: LaneRow, at: Value, sources: Sequence[SourceRow]) -> None:
        """Into the second-level cache, while this row's keys fill the first."""
        band_axis, stride = self.signature.band_axis, self.axis.signature.stride

        def prefetch(name: str, start: Pointer, first: Value, step: int, rows: Index) -> None:
            size = self.nest.dtypes[name].size
            ahead = (
                row.length * step * size if band_axis is None else self.nest.stride(name, band_axis) * rows
            )
            for offset in range(0, self.lanes * step * size, CACHE_LINE):
                address = start + (first * size + ahead) + at * (step * size) + offset
                self.k.prefetch(address, write=name == "out", level=2)

        if self.spacings["out"] == "dense":
            prefetch("out", self.address("out", row.coordinates), row.first, 1, 1)
        if self.spacings["x"] == "dense" and stride:
            rows = 1 if band_axis is None else self.nest.axes[band_axis].stride
            for source in sources:
                prefetch("x", source.pointers["x"], self.first_position(row), stride, rows)
