"""The choices behind a sliding kernel: lanes, passes, tiles and scratch, from an estimate of its cycles."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from poolkit.backends.base import Declined
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target, has_fast_streaming_stores
from poolkit.backends.cpu.window.direct.layout import PREFETCHED_FROM
from poolkit.backends.cpu.window.footprint import words
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.doubling import (
    MOST_TERMS,
    doubling_cost,
    doublings_for,
    pass_terms,
)
from poolkit.backends.cpu.window.separable.polyphase import PHASE_BYTES
from poolkit.backends.cpu.window.separable.row_van_herk import BLOCKS, block_length
from poolkit.backends.cpu.window.separable.sliding import emit_sliding
from poolkit.backends.cpu.window.separable.source_sink import (
    RowMethod,
    SlidingSignature,
    sliding_reduction,
    tap_counts_needed,
)
from poolkit.backends.cpu.window.separable.tiling import (
    MOST_SCRATCH,
    ScratchLayout,
    TileSignature,
    Tiling,
    bundle_of,
    cheapest_tiling,
    check_scratch,
    imbalance_factor,
    lanes_for,
    prefetch_distances,
    spill_factor,
)
from poolkit.formulas.axes import AXIS_ARGUMENTS, AxisSignature
from poolkit.formulas.emitter import F32, F64, I16, I32, I64, ScalarType
from poolkit.formulas.monoids import Extremum, Monoid, Total
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import FLOAT64, work_dtype
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.window import PoolGradient
from poolkit.system.machine import usable_cores
from poolkit.system.threads import get_num_threads

ROW_BUFFER_BYTES = 20 << 10  # leaves the first cache room for the rows that pass through it
VAN_HERK_BYTES = 192 << 10  # and the second
SLICE_BYTES = 2560  # lets all the passes work in the first cache, which pays unless streams then break off
MOST_FOLDED_SLICES = 5  # cheaper to merge for each output than to keep prefixes and suffixes of
LEAST_POLYPHASE = 32  # registers in a row, since the steps at its ends are slow
LEAST_VAN_HERK = 8  # taps along the row
STREAMED_BYTES = 32 << 20  # when operands outgrow the last cache, storing to it only costs a read
MOST_LANES = 256
# Estimates in cycles: for a register of states in a van Herk pass, for a term of a doubling pass, and to
# start a loop.
VAN_HERK_CYCLES, TERM_CYCLES, LOOP_CYCLES = 4.0, 0.6, 25.0
# For a register in each pass along the row, less its doublings; and its penalty beyond the first cache.
ROW_CYCLES = {None: (2.0, 0.3), "doubling": (2.0, 0.3), "polyphase": (7.0, 0.1), "van Herk": (8.0, 0.05)}
BREAK_CYCLES = 120.0  # lost wherever a stream of addresses breaks off, and its hardware prefetch with it


_cores = functools.cache(usable_cores)


def planned_threads() -> int:
    """Plans outlive `set_num_threads`, so tiles suit at least every core."""
    return max(get_num_threads(), _cores())


def transposed(axis: Axis) -> Axis:
    """The windows of outputs over each element, with the outputs spread `axis.stride` apart."""
    size, before = (axis.outputs - 1) * axis.stride + 1, axis.extent - 1 - axis.before
    after = axis.size + axis.extent - 1 - before - size
    return Axis(size, axis.window, 1, axis.size, axis.dilation, before, after)


def coordinate_type(nest: Nest) -> ScalarType:
    """Wide enough for flat positions, and for tap numbers counted on across the whole array."""
    axes = [dim.axis for dim in nest.dims if dim.rank is not None]
    reach = math.prod(
        axis.size + abs(axis.before) + abs(axis.after) + axis.extent + axis.stride for axis in axes
    )
    return I32 if reach < 2**29 else I64


class Schedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest = nest
        self.target = target
        self.signature = WindowSignature.of(nest.pool)
        self.is_gradient = isinstance(nest.problem, PoolGradient)
        *dims, channels = nest.dims
        self.channels = channels.axis.size
        self.slides = [(transposed(dim.axis) if self.is_gradient else dim.axis).trimmed() for dim in dims]
        self.spreads = [dim.axis.stride if self.is_gradient else 1 for dim in dims]
        self.van_herk_axes = [number for number, dim in enumerate(dims[:-1]) if dim.rank is not None]
        if any(self.spreads[n] > 1 and self.slides[n].dilation > 1 for n in self.van_herk_axes):
            raise Declined("under both stride and dilation, the outputs over an element are not neighbours")
        check_scratch(self.slides[-1].extent * self.channels, nest.bytes_moved)
        self.bundle = bundle_of(nest)
        tiled = (*self.van_herk_axes, self.bundle, len(dims) - 1)
        self.largest = [axis.outputs if number in tiled else 1 for number, axis in enumerate(self.slides)]
        self._choose_state()
        self._choose_lanes()
        self._choose_row_pass()
        # Another family would round differently, so whether this one declines must not depend on the threads.
        self.tiling = self._choose_tiling(threads=1)
        scratch = self._scratch(TileSignature.of(nest, self.signature, self.lanes, self.bundle)).bytes
        check_scratch(scratch, nest.bytes_moved)
        self._check_worthwhile()
        # The passes group their terms by position, so tiles change no bits. Each thread has its own scratch.
        if scratch <= MOST_SCRATCH:
            self.tiling = self._choose_tiling(planned_threads())

    def _choose_state(self) -> None:
        signature, dtypes = self.signature, self.nest.dtypes
        # A doubling pass adds a few terms, but a van Herk pass adds up to a window of them one after another.
        chain = sum(self.slides[n].window for n in self.van_herk_axes)
        chain += 2 * self.slides[-1].window.bit_length()
        self.chain = 1 if chain <= LONGEST_FLOAT32_SUM else LONGEST_FLOAT32_SUM + 1
        ranks = [dim.rank for dim in self.nest.dims if dim.rank is not None]
        needs_order = signature.selects and signature.source.is_float and ranks != sorted(ranks)
        self.position = self.shares = None
        if signature.reports_winner or needs_order:
            self.position = I64 if signature.source.size == 8 else coordinate_type(self.nest)
            if signature.source.size <= 2 and (sizes := self._sizes_for_short_positions()):
                self.position, self.largest = I16, sizes
        if self.is_gradient:
            self.shares = F64 if self.chain > 1 or work_dtype(dtypes["dy"], dtypes["dx"]) == FLOAT64 else F32
        self._type_state(None)

    def _type_state(self, row_pass: RowMethod) -> None:
        k, signature = VectorEmitter(self.target), self.signature
        arguments = {name: k.constant(1, ty) for name, ty in signature.formula.argument_types.items()}
        if self.shares:
            monoid: Monoid = Total(self.nest.dtypes["dy"], self.shares)
        else:
            monoid = sliding_reduction(signature, arguments, self.chain, self.position, row_pass)
        self.types = [part.type for part in monoid.start(k)]
        self.state_bytes = sum(ty.size for ty in self.types)
        self.may_overlap, self.is_heavy = isinstance(monoid, Extremum), monoid.is_costly

    def _sizes_for_short_positions(self) -> list[int] | None:
        """Tiles across which positions fit in 16 bits, unless such tiles are too small."""
        ranks = {number: dim.rank for number, dim in enumerate(self.nest.dims) if dim.rank is not None}
        sizes, weight = list(self.largest), 1
        if self.nest.pool.geometry.taps >= 2**15:
            return None
        for number in sorted(ranks, key=ranks.__getitem__, reverse=True):
            axis, is_row = self.slides[number], number == len(self.slides) - 1
            fitting = (2**15 // len(ranks) // weight - axis.window) // axis.stride - is_row * MOST_LANES
            if fitting < min(axis.outputs, max(3 * axis.window // axis.stride, 1, is_row * 1024)):
                return None
            sizes[number], weight = min(sizes[number], fitting), weight * self.nest.dims[number].axis.window
        return sizes

    def _choose_lanes(self) -> None:
        row, signature = self.slides[-1], self.signature
        low, high = row.present
        if self.bundle is not None:
            # A run that is lengthened to a vector would reach into the next member of its bundle.
            low, high = max(low, row.start(0)), min(high, row.stop(row.outputs - 1))
        run = min(row.outputs, ceil_div(high - low, self.spreads[-1])) * self.channels
        if run < 1:
            raise Declined("no window reaches the data")
        widest = max(ty.size for ty in self.types)
        is_plain = len(self.types) == 1 and not signature.post
        is_plain &= all(dtype.size <= widest for dtype in self.nest.dtypes.values())
        unroll = 1 if self.is_heavy or len(self.types) > 2 else 4 if is_plain else 2
        self.width = self.target.vector_bytes // widest
        self.lanes = lanes_for(run, self.width, unroll)
        self.least = ceil_div(self.lanes, self.channels)

    def _choose_row_pass(self) -> None:
        """With its `block` of taps, and the `doublings` that it makes over taps or over totals."""
        row, terms = self.slides[-1], self.slides[-1].window
        is_plain = self.bundle is None and row.stride * row.dilation * self.spreads[-1] * self.channels == 1
        phases = 8 if row.window >= {1: 16, 2: 64}.get(len(self.types), math.inf) else 4  # as registers allow
        self.phase_pitch = PHASE_BYTES * self.width // self.target.vector_bytes
        fitting = ((self.phase_pitch - 3 * self.lanes) * phases - row.window) & -phases * self.width
        shortest = phases + 1 if len(self.types) == 1 else MOST_TERMS + 1
        is_long = row.outputs >= LEAST_POLYPHASE * self.width and self.lanes >= self.width
        self.row_pass: RowMethod = None if self.nest.dims[-2].rank is None else "doubling"
        self.block = self.grain = 1
        if is_plain and self.is_heavy and row.window >= LEAST_VAN_HERK:
            self.row_pass, self.block, terms = "van Herk", block_length(row.window), 1
            self.grain = BLOCKS * self.block
        elif is_plain and is_long and not self.is_heavy and shortest <= row.window < fitting:
            self.row_pass, self.block, terms = "polyphase", phases, max(row.window // phases - 1, 1)
            self.grain, self.largest[-1] = phases * self.width, min(self.largest[-1], fitting)
            self._type_state(self.row_pass)
        most_terms = 3 if self.is_heavy else MOST_TERMS
        self.doublings = doublings_for(terms, may_overlap=self.may_overlap, most_terms=most_terms)
        self.keeps_taps = any(doubling.taps for doubling in self.doublings)

    def _choose_tiling(self, threads: int) -> Tiling:
        *outer, row = lengths = tuple(axis.outputs for axis in self.slides)
        grain = row if self.bundle is not None else self.lanes // math.gcd(self.lanes, self.channels)

        def elapsed(tiling: Tiling) -> float:
            cycles = self.cycles(tiling)
            return cycles * imbalance_factor(cycles, tiling.tasks, threads)

        whole = Tiling(lengths, tuple(self.largest), self.least)
        return cheapest_tiling(whole, [*[1] * len(outer), math.lcm(grain, self.grain)], elapsed)

    def _check_worthwhile(self) -> None:
        taps = math.prod(min(axis.window, axis.present[1] - axis.present[0]) for axis in self.slides)
        if self.cycles(self.tiling) > 2 * taps * math.prod(self.tiling.lengths) * self.channels + 1e7:
            raise Declined("windows span far more positions than they have elements")

    # Sizes under a tiling

    def _members(self, tiling: Tiling) -> int:
        return 1 if self.bundle is None else tiling.sizes[self.bundle]

    def _row_buffer_cells(self, tiling: Tiling) -> int:
        return (tiling.longest_row - 1) * self.slides[-1].stride + self.slides[-1].extent

    def _slice_states(self, tiling: Tiling, number: int) -> int:
        """In a slice of the van Herk pass along an axis."""
        rows = self._members(tiling) * math.prod(tiling.sizes[n] for n in self.van_herk_axes if n > number)
        return rows * round_up(tiling.longest_row * self.channels, self.lanes)

    def _slots(self, number: int) -> int:
        axis, spread = self.slides[number], self.spreads[number]
        low, high = axis.present
        held = min(axis.window, ceil_div(max(high - low, 0), axis.dilation))
        return ceil_div(held, spread) if axis.overlaps else 1

    def _slices_read(self, number: int, outputs: int) -> float:
        axis = self.slides[number]
        spanned = min((outputs - 1) * axis.stride + axis.extent, axis.present[1] - axis.present[0])
        return max(min(spanned, outputs * axis.window) / self.spreads[number], 1)

    def cycles(self, tiling: Tiling) -> float:
        """An estimate for all tiles together."""
        registers = self.state_bytes / self.target.vector_bytes * self.channels * self._members(tiling)
        row = self.slides[-1]
        cells = (tiling.sizes[-1] - 1) * row.stride + row.extent
        row_buffer = cells * registers * self.target.vector_bytes * (1 + self.keeps_taps)
        steps, penalty = ROW_CYCLES[self.row_pass]
        steps += doubling_cost(self.doublings) * TERM_CYCLES / self.block
        steps *= spill_factor(row_buffer, ROW_BUFFER_BYTES, penalty)
        work = cells * registers * steps + LOOP_CYCLES * (len(self.doublings) + 3)
        if self.nest.bytes_moved < STREAMED_BYTES or not self.van_herk_axes:
            work *= spill_factor(cells * registers * self.target.vector_bytes, SLICE_BYTES, 0.25)
        elif tiling.counts[-1] > 1:
            work += 2 * BREAK_CYCLES * self._members(tiling)
        outputs = tiling.sizes[-1] * registers
        held = 0.0
        for number in reversed(self.van_herk_axes):
            work += outputs * VAN_HERK_CYCLES + LOOP_CYCLES * 2
            work *= self._slices_read(number, tiling.sizes[number])
            outputs *= tiling.sizes[number]
            held += self._slice_states(tiling, number) * self.state_bytes * (self._slots(number) + 2)
        work += outputs * VAN_HERK_CYCLES + LOOP_CYCLES * 8
        tiles = math.prod(length / size for length, size in zip(tiling.lengths, tiling.sizes, strict=True))
        if self.bundle is not None:
            held += 2 * self.nest.bytes_moved / tiles  # this bundle, and the next one on its way in
        return tiles * work * spill_factor(held, VAN_HERK_BYTES, 0.15)

    # The launch

    def launch(self) -> KernelLaunch:
        nest, tiling = self.nest, self.tiling
        tile = TileSignature.of(nest, self.signature, self.lanes, self.bundle)
        scratch = self._scratch(tile)
        distances = prefetch_distances(nest, tile, tiling) if nest.bytes_moved >= PREFETCHED_FROM else {}
        result = "dx" if self.is_gradient else "out"
        if tile.spacing(result) == "dense" and self._streams(result):
            tile = replace(tile, streamed=result)
            distances.pop(result, None)
        paces = self._paces(name for name in distances if name in ("x", "out", "dy", "dx"))
        signature = SlidingSignature(
            replace(tile, prefetched=tuple(name for name in distances if name not in paces)),
            tuple(map(self._axis_signature, range(len(self.slides)))),
            self.row_pass,
            self.block if self.row_pass == "polyphase" else 1,
            tuple(paces.items()),
            self.chain,
            self.position,
            coordinate_type(nest) if self.signature.indices else I32,
            self.shares,
        )
        interior, passes = nest.dims[-2].axis.interior, self._passes(scratch.parameters)
        most = max(map(len, passes), default=0)
        arguments = nest.parameters(self.signature) | tiling.parameters(nest) | scratch.parameters
        arguments |= {f"{name}.ahead": distance for name, distance in distances.items()}
        arguments |= {"interior.start": interior.start, "interior.stop": interior.stop}
        arguments |= {"least cells": self.least, "passes": len(passes), "pass words": most + 1}
        for number, axis in enumerate(self.slides):
            arguments |= {f"slide.{name}{number}": getattr(axis, name) for name in AXIS_ARGUMENTS}
            arguments[f"van_herk{number}.period"] = axis.dilation // math.gcd(axis.stride, axis.dilation)
        arguments["first tap"] = nest.pool.geometry.first_busy_tap
        table = words([[len(row) - 1, *row] + [0] * (most - len(row)) for row in passes])
        operands = [*range(len(nest.dtypes)), table]
        cost = max(nest.bytes_moved, 4 * self.cycles(tiling))
        return KernelLaunch(
            emit_sliding, signature, arguments, self.target, tiling.tasks, cost, scratch.bytes, operands
        )

    def _axis_signature(self, number: int) -> AxisSignature:
        axis = self.slides[number]
        signature = AxisSignature.of(axis, largest_known=1)
        is_short = number in self.van_herk_axes and axis.overlaps and axis.window <= MOST_FOLDED_SLICES
        return replace(signature, window=axis.window) if is_short and len(self.types) == 1 else signature

    def _passes(self, places: Mapping[str, int]) -> list[list[int]]:
        row, block = self.slides[-1], self.block
        step = row.dilation * self.channels
        if self.row_pass != "polyphase":
            return pass_terms(self.doublings, places["taps.at"], places["windows.at"], step)
        # A middle is the last tap of its own block, the whole blocks after that, and the taps left over.
        totals = places["phases.at"] + block * self.phase_pitch + 1
        passes = pass_terms(self.doublings, totals, places["middles.at"], 1)
        reach, *wholes = passes.pop() if passes else [0] + [totals] * (row.window >= 2 * block)
        rest = (self._tap(places, tap) for tap in range(row.window - row.window % block, row.window))
        return [*passes, [reach, self._tap(places, block - 1), *wholes, *rest]]

    def _tap(self, places: Mapping[str, int], tap: int) -> int:
        """Where one of the first window's taps lies among the phases."""
        return places["phases.at"] + tap % self.block * self.phase_pitch + tap // self.block

    def _states(self, cells: int, margin: int) -> ScratchLayout:
        """Every `RowBuffer`, counted in states and not in bytes."""
        states = ScratchLayout()
        places, pitch = states.parameters, round_up(cells * self.channels, self.lanes)
        length = (pitch * self._members(self.tiling) + self.grain) * bool(self.row_pass)
        states.add("taps", length, margin)
        places |= {"row buffer pitch": pitch, "windows.at": places["taps.at"]}
        if self.row_pass == "polyphase":
            states.add("phases", (self.block + 1) * self.phase_pitch)
            states.add("middles", self.phase_pitch)
            window = self.slides[-1].window
            places |= {f"lead{n}.at": self._tap(places, window + n) for n in range(self.block - 1)}
        elif self.keeps_taps or self.spreads[-1] > 1 or self.row_pass == "van Herk":
            states.add("windows", length, margin)
        slices = [self._slice_states(self.tiling, number) for number in self.van_herk_axes]
        line = CACHE_LINE * self.width // self.target.vector_bytes
        for number, size in zip(self.van_herk_axes, slices, strict=True):
            # An odd number of lines, so that slices do not compete for the same sets of the cache.
            pitch = places[f"van_herk{number}.pitch"] = (ceil_div(size + self.grain, line) | 1) * line
            states.add(f"van_herk{number}", pitch * (self._slots(number) + 1))
        places["empty states"] = max(slices, default=0)
        states.add("empty", places["empty states"])
        return states

    def _scratch(self, tile: TileSignature) -> ScratchLayout:
        scratch, members = ScratchLayout(), self._members(self.tiling)
        cells, margin = self._row_buffer_cells(self.tiling), (self.least + 1) * self.channels
        states = self._states(cells, margin)
        scratch.parameters |= states.parameters | {"row buffer cells": cells + 2 * self.least}
        for part, ty in enumerate(self.types):
            scratch.add(f"states{part}", states.bytes * ty.size)
        if self.row_pass == "van Herk":
            scratch.add("suffixes", self.grain * self.state_bytes)

        run = (cells + 2 * self.least) * self.channels
        tables = dict.fromkeys(tap_counts_needed(self.signature), self.signature.count_type)
        if self.position and self.row_pass:
            tables |= dict.fromkeys(("positions", "origins", "cells"), self.position)
        for name, ty in tables.items():
            scratch.add(name, run * ty.size, margin * ty.size)
        scratch.add_stages(self.nest, list(filter(tile.is_staged, self.nest.dtypes)), run, members)
        if "accumulate" in self.signature.post:
            scratch.parameters["out.pitch"] = run * self.signature.result.size
            scratch.add("old out", run * self.signature.result.size * members)
        return scratch

    def _streams(self, result: str) -> bool:
        if self.nest.bytes_moved < STREAMED_BYTES or self.bundle is not None or self.nest.pool.updates:
            return False
        is_aligned = all(dim.strides[result] % self.target.vector_bytes == 0 for dim in self.nest.dims[:-2])
        return is_aligned and has_fast_streaming_stores()

    def _paces(self, names: Iterable[str]) -> dict[str, int]:
        """The bytes to prefetch at each step of each pass, of operands that are read a long row at a time."""
        if self.bundle is not None or len(self.van_herk_axes) > 1 or self.row_pass in (None, "van Herk"):
            return {}
        passes = 2 if self.row_pass == "polyphase" else 1 + len(self.doublings)
        return {name: ceil_div(self.lanes * self.nest.dtypes[name].size, passes) for name in names}
