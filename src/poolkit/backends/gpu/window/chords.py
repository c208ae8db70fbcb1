"""Large footprints, in time that follows their height and not their area (Urbach and Wilkinson).

A block takes a stretch of a few rows of outputs. For each line of input under them it makes, by doubling in
shared memory, the states of all runs of 1, 2, 4, ... elements. A chord is then a few of those *pieces*.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import Condition, StateVariable, both
from poolkit.backends.gpu.codegen.views import open_views, read_lanes, write_lanes
from poolkit.backends.gpu.program import VECTOR_BYTES, WARP, GpuProgram, Setting
from poolkit.backends.gpu.window.space import Space, Windows
from poolkit.backends.gpu.window.stages import Elements, Method, PoolResults
from poolkit.formulas.emitter import I32, Value
from poolkit.formulas.monoids import State
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM
from poolkit.spec.footprint import chords
from poolkit.spec.sizes import ceil_div, power_of_two_at_least, round_up

ROWS = 8  # of outputs for each thread, which share a line's doubling
FEWEST_OUTPUTS = WARP // 2  # in a row; with fewer, a team for each window wastes less
MOST_PIECES = 8192  # in the table, which OpenCL keeps in 64 KiB of constant memory


def _pieces(line: NDArray[np.bool_], span: int, *, may_overlap: bool) -> list[int]:
    """Places in the doubling tables, in order. Each table is `span` long, and the first holds no element."""
    places = []
    for start, length in chords(line).tolist():
        end, longest = start + length, 1 << length.bit_length() - 1
        while start < end:
            run = longest if may_overlap else 1 << (end - start).bit_length() - 1
            places.append(run.bit_length() * span + min(start, end - run))
            start += run
    return places


def _piece_table(mask: NDArray[np.bool_], rows: int, span: int, *, may_overlap: bool) -> NDArray[np.int64]:
    """By piece, plane and line. Each plane has empty lines around it, for the rows that a line misses."""
    planes = np.pad(np.atleast_2d(mask), [(0, 0)] * max(mask.ndim - 2, 0) + [(rows - 1,) * 2, (0, 0)])
    lines = [_pieces(line, span, may_overlap=may_overlap) for line in planes.reshape(-1, mask.shape[-1])]
    table = np.zeros((max(map(len, lines)), len(lines)), np.int64)
    for number, places in enumerate(lines):
        table[: len(places), number] = places
    return table.reshape(len(table), -1, planes.shape[-2])


def add_chords(program: GpuProgram, setting: Setting, space: Space, method: Method) -> None:
    if not space.footprint:
        raise Declined("there is no footprint")
    pool, axes = method.pool, space.axes
    *outer, last = pooled = space.pooled
    slides = {d for d in pooled if axes[d].stride == axes[d].dilation == 1}
    if last not in slides or axes[last].outputs < FEWEST_OUTPUTS:
        raise Declined("too few windows slide along a row")
    threads = min(setting.limits.threads, max(power_of_two_at_least(axes[last].outputs), WARP))
    rows = min(ROWS, power_of_two_at_least(axes[outer[-1]].outputs)) if slides & {*outer[-1:]} else 1
    mask = space.footprint.mask.reshape([axes[d].window for d in pooled])
    span = threads + axes[last].window - 1
    table = _piece_table(mask, rows, span, may_overlap=pool.selects and not pool.is_masked)
    levels = int(table.max()) // span
    shared_bytes = sum(round_up((levels + 1) * span * ty.size, VECTOR_BYTES) for ty in method.state_types)
    if table.size > MOST_PIECES or shared_bytes > setting.limits.shared_bytes:
        raise Declined("the footprint's tables do not fit")
    if not pool.selects and len(table) + levels + mask.size // axes[last].window > LONGEST_FLOAT32_SUM:
        raise Declined("a sum of so many lines would drift")

    tile = [threads if d == last else rows if d in outer[-1:] else 1 for d in range(len(axes))]
    counts = [ceil_div(axis.outputs, length) for axis, length in zip(axes, tile, strict=True)]
    k = Builder("pool_chords", threads, space.index(math.prod(counts), span), setting.alignments)
    corner = [at * length for at, length in zip(k.digits(k.block_number, counts), tile, strict=True)]
    kernel = _Chords(k, space, method, outer, last, corner, span, levels)
    totals = kernel.reduce(table, rows)

    sink, place = PoolResults(method), list(corner)
    written, beside = open_views(k, space.select(sink.outputs), writable=True), space.select(sink.operands)
    place[last] += k.as_index(k.thread)
    k.exit_unless(place[last] < k.size(axes[last].outputs))
    for row, total in enumerate(totals):
        if row:
            place[outer[-1]] += 1
            k.exit_unless(place[outer[-1]] < kernel.windows.axes[outer[-1]].outputs)
        (here,) = read_lanes(open_views(k, beside), place, 1)
        write_lanes(
            written, place, [sink.finish(kernel.a, total.get(), here.__getitem__, kernel.windows, place)]
        )
    program.launches.append(k.launch(math.prod(counts)))
    program.schedule = {"tile": f"{rows}x{threads}", "doublings": levels - 1, "pieces a line": len(table)}


class _Chords:
    def __init__(
        self,
        k: Builder,
        space: Space,
        method: Method,
        outer: list[int],
        last: int,
        corner: list[Value],
        span: int,
        levels: int,
    ) -> None:
        self.k, self.a, self.windows = k, method.bind(k), Windows(k, space)
        self._space, self._outer, self._last, self._corner = space, outer, last, corner
        self._span, self._levels, self._selects = span, levels, method.pool.selects
        self._source = Elements(method, sifts=False)
        self._views = open_views(k, space.select(self._source.operands))
        self._tables = [(ty, k.shared((levels + 1) * span * ty.size)) for ty in method.state_types]

    def _load(self, place: Value) -> State:
        return tuple(table.at(place, ty.size).load(ty) for ty, table in self._tables)

    def _store(self, place: Value, state: State, when: Condition = True) -> None:
        for (ty, table), part in zip(self._tables, state, strict=True):
            table.at(place, ty.size).store(part, when=when)

    def _places(self, count: int) -> list[tuple[Value, Condition]]:
        """This thread's share of the first places of a table."""
        k = self.k
        return [
            (k.thread + first, first + k.threads <= count or k.thread < count - first)
            for first in range(0, count, k.threads)
        ]

    def _double(self, taps: dict[int, Value]) -> None:
        """Fill the tables from the line under these taps. A winner is numbered by its place in the line."""
        k, a, span = self.k, self.a, self._span
        for place, present in self._places(span):
            coordinates, is_inside = list(self._corner), present
            for d, tap in (taps | {self._last: k.as_index(place)}).items():
                axis = self.windows.axes[d]
                position, (low, high) = axis.start(self._corner[d]) + tap * axis.dilation, axis.bounds()
                coordinates[d] = axis.source(position)
                present = both(present, position >= low, position < high)
            (here,) = read_lanes(self._views, coordinates, 1, present)
            self._store(place + span, self._source.lift(a, here.__getitem__, present, place), is_inside)
        k.barrier()
        for level in range(1, self._levels):
            half = 1 << level - 1
            for place, is_inside in self._places(span - 2 * half + 1):
                with k.when(is_inside):
                    halves = (self._load(place + level * span + offset) for offset in (0, half))
                    self._store(place + (level + 1) * span, a.merge(*halves))
            k.barrier()

    def reduce(self, table: NDArray[np.int64], rows: int) -> list[StateVariable]:
        k, a, (pieces, planes, lines) = self.k, self.a, table.shape
        nothing, piece_at = a.reduction.start(k), k.table(table.ravel().tolist())
        self._store(k.thread, nothing)
        totals = [StateVariable(k, nothing) for _ in range(rows)]
        *sides, width = (self._space.axes[d].window for d in (*self._outer, self._last))
        height = lines - 2 * (rows - 1)
        with k.loop(0, k.fixed(planes)) as plane, k.loop(0, k.fixed(height + rows - 1)) as line:
            self._double(dict(zip(self._outer, [*k.digits(plane, sides[:-1]), line], strict=False)))
            # A line is summed apart, so that no term goes through many additions.
            parts = totals if self._selects else [StateVariable(k, nothing) for _ in totals]
            with k.loop(0, k.fixed(pieces), unroll=2) as piece:
                for row, part in enumerate(parts):
                    place = piece_at((piece * planes + plane) * lines + line + (rows - 1 - row)).to(I32)
                    first_tap = ((plane * height + line - row) * width).to(I32)
                    part.set(a.merge(part.get(), a.moved(self._load(place + k.thread), first_tap - k.thread)))
            for total, part in zip(totals, parts, strict=True):
                if part is not total:
                    total.set(a.merge(total.get(), part.get()))
            k.barrier()
        return totals
