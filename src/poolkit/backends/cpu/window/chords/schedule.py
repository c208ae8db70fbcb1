"""The choices behind the chord kernel: lanes, strips, bands and scratch. None of them changes a result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.base import Kernel
from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import Constant, KernelLaunch, kernel_of
from poolkit.backends.cpu.target import Target
from poolkit.backends.cpu.window.chords.arithmetic import (
    ChordArithmetic,
    ChordPooling,
    ChordTangent,
    SharedTangent,
    SumGradient,
)
from poolkit.backends.cpu.window.chords.kernel import ChordKernel, ChordSignature
from poolkit.backends.cpu.window.chords.tables import Tables, plan_tables
from poolkit.backends.cpu.window.footprint import footprint_operands, ranked_mask, words
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.schedule import coordinate_type, transposed
from poolkit.backends.cpu.window.separable.tiling import MOST_SCRATCH, ScratchLayout, lanes_for
from poolkit.formulas.emitter import I32, I64
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up
from poolkit.spec.window import Pool, PoolGradient

MOST_CELL_BYTES = 2048  # more channels than this are a row of their own
RING_BYTES = 160 << 10  # what the second cache holds beside the rows that pass through it
WIDEST_STRIP_BYTES = 4096  # of a table: doubling then works in the first cache
LEAST_STRIP_VECTORS = 8  # to pay for finding the pieces
LEAST_BAND = 16


def chords_kernel(nest: Nest, target: Target) -> Kernel:
    launch = _ChordSchedule(nest, target).launch()
    sizes = {name: launch.parameters[name] for name in ("strip", "band", "steps", "pieces")}
    reason = "a window merges its runs of taps along the row, each read from a table"
    schedule = {"target": target.name, **sizes, "tasks": launch.tasks, "scratch": launch.scratch_bytes}
    return kernel_of(nest.problem, "chords", reason, [launch], schedule, varies=False)


def _emit(k: VectorEmitter, signature: ChordSignature) -> None:
    ChordKernel(k, signature).emit()


def _with_channels(nest: Nest) -> Nest:
    nest = replace(nest if nest.dims else nest.with_unit_dim(), batch=0)
    *outer, last = nest.dims
    is_cell = last.rank is None and last.axis.size * nest.pool.source.size <= MOST_CELL_BYTES
    return nest if is_cell and outer and outer[-1].rank is not None else nest.with_unit_dim()


def _arithmetic(nest: Nest) -> type[ChordArithmetic]:
    if isinstance(nest.problem, Pool):
        return ChordPooling
    if isinstance(nest.problem, PoolGradient):
        return SumGradient
    return SharedTangent if nest.pool.reduction.shares_vary else ChordTangent


class _ChordSchedule:
    def __init__(self, nest: Nest, target: Target) -> None:
        nest = _with_channels(nest)
        self.target, self.pooling, self.arithmetic = target, WindowSignature.of(nest.pool), _arithmetic(nest)
        self.spacings = tuple((name, nest.spacing(name, len(nest.dims) - 2)) for name in nest.dtypes)
        is_gradient = self.arithmetic is SumGradient
        self.sources = tuple(name for name in nest.dtypes if nest.problem.is_pooled(name) == is_gradient)
        self.bytes_moved = nest.bytes_moved
        if is_gradient:
            nest = replace(nest, dims=tuple(replace(dim, axis=transposed(dim.axis)) for dim in nest.dims))
        self.nest = nest
        *self.dims, channels = nest.dims
        self.row, self.channels = self.dims[-1].axis, channels.axis.size
        self.outer = [dim for dim in self.dims[:-1] if dim.rank is not None]
        self.ranks = [dim.rank for dim in self.dims if dim.rank is not None]
        mask = ranked_mask(nest).transpose(self.ranks)
        mask = mask.reshape([dim.axis.window for dim in (*self.outer, self.dims[-1])])
        self.mask: NDArray[np.bool_] = np.flip(mask) if is_gradient else mask

    def _tables(self, width: int) -> Tables:
        may_overlap, doubles = self.pooling.selects and not self._counts, self.arithmetic.has_states
        return plan_tables(self.mask, self.row, width, may_overlap=may_overlap, doubles=doubles)

    @property
    def _counts(self) -> bool:
        return self.pooling.is_masked and self.pooling.needs_count

    def launch(self) -> KernelLaunch:
        nest, pooling, row, channels = self.nest, self.pooling, self.row, self.channels
        is_sorted = self.ranks == sorted(self.ranks)
        tracks = pooling.selects and (pooling.reports_winner or (pooling.source.is_float and not is_sorted))
        draft = self._tables(1)
        is_long = len(draft.pieces) + len(draft.steps) > LONGEST_FLOAT32_SUM and not pooling.selects
        k = VectorEmitter(self.target)
        arguments = {name: k.constant(1, ty) for name, ty in pooling.argument_types.items()}
        entry = self.arithmetic(k, pooling, arguments, nest.dtypes, is_long=is_long, tracks=tracks).absent()
        sizes = [part.type.size for part in entry]

        is_plain = (
            len(sizes) == 1 and not pooling.post and max(d.size for d in nest.dtypes.values()) <= sizes[0]
        )
        unroll = 1 if len(sizes) > 2 or pooling.formula.heavy_parts else 4 if is_plain else 2
        lanes = lanes_for(row.outputs * channels, self.target.vector_bytes // max(sizes), unroll)
        grain, least = lanes // math.gcd(lanes, channels), ceil_div(lanes, channels)
        slots = math.prod(dim.axis.window for dim in self.outer)
        strip = round_up(max(WIDEST_STRIP_BYTES // (max(sizes) * channels), 1), grain)
        narrowest = max(LEAST_STRIP_VECTORS * least, 2 * row.window)
        while (
            strip >= 2 * narrowest and slots * self._tables(strip).cells * channels * sum(sizes) > RING_BYTES
        ):
            strip = round_up(strip // 2, grain)
        strip = min(max(strip, round_up(narrowest, grain)), row.outputs)
        strips = (row.outputs - least) // strip + 1
        longest = max(strip, row.outputs - (strips - 1) * strip)
        # Doubling overruns a table by most of a vector.
        tables = self._tables(longest + least)
        slot = (ceil_div(tables.cells * channels * max(sizes), CACHE_LINE) | 1) * CACHE_LINE // max(sizes)

        scratch = ScratchLayout()
        for number, size in enumerate(sizes):
            scratch.add(f"part{number}", slots * slot * size, lanes * size)
        scratch.add("tags", slots * I64.size)
        scratch.add("places", len(tables.pieces) * I64.size)
        scratch.add("cells", longest * channels * I32.size)
        if scratch.bytes > max(MOST_SCRATCH, self.bytes_moved):  # and no other kernel takes these windows
            raise ValueError(
                f"windows of shape {self.mask.shape} need {scratch.bytes} bytes of tables for each thread. "
                "Use a smaller footprint, or pad the array with np.pad and pool boxes."
            )

        band_axis = self.outer[-1].axis if self.outer else None
        rows = band_axis.outputs if band_axis else 1
        band = max(LEAST_BAND, band_axis.window) if band_axis else 1
        outputs = math.prod(dim.axis.outputs for dim in self.dims)
        tasks = outputs // (rows * row.outputs) * strips * ceil_div(rows, band)
        runs, steps, lines, pieces = self._rows(tables)
        parameters = nest.parameters(pooling) | scratch.parameters
        parameters |= {"strip": strip, "strips": strips, "longest": longest, "slot": slot, "slots": slots}
        parameters |= {
            "band": band,
            "bands": ceil_div(rows, band),
            "weight": self._weight(self.dims[-1].rank),
        }
        parameters |= {"runs": len(runs), "steps": len(steps), "lines": len(lines), "pieces": len(pieces)}
        constants: list[Constant] = [*footprint_operands(nest), *map(words, (runs, steps, lines, pieces))]
        signature = ChordSignature(
            nest.signature(largest_known=1),
            pooling,
            self.arithmetic,
            self.sources,
            self.spacings,
            lanes,
            folded=channels > 1,
            in_order=is_sorted or not tracks,
            tracks=tracks,
            is_long=is_long,
            coordinate=coordinate_type(nest),
        )
        cost = self.bytes_moved + outputs * channels * sum(sizes) * (len(pieces) + 3 * len(steps)) // 4
        operands = [*range(len(nest.dtypes)), *constants]
        return KernelLaunch(_emit, signature, parameters, self.target, tasks, cost, scratch.bytes, operands)

    def _weight(self, rank: int | None) -> int:
        """What one tap along an axis adds to a tap number."""
        later = (dim for dim in self.dims if rank is not None and dim.rank is not None and dim.rank > rank)
        return math.prod(dim.axis.window for dim in later)

    def _rows(self, tables: Tables) -> tuple[Sequence[tuple[int, ...]], ...]:
        """What the kernel reads, with places in elements."""
        channels, windows = self.channels, self.mask.shape[:-1]
        weights = [self._weight(dim.rank) for dim in (*self.outer, self.dims[-1])]
        runs = [(start, extra, place * channels) for start, extra, place in tables.runs]
        steps = [(*(place * channels for place in step[:3]), *step[3:]) for step in tables.steps]
        pieces = [
            (place * channels, sum(map(math.prod, zip((*line, tap), weights, strict=True))))
            for line, tap, place in tables.pieces
        ]
        lines, first = [], 0
        for line, own in itertools.groupby(piece.line for piece in tables.pieces):
            ring = int(np.ravel_multi_index((*line[:-1], 0), windows)) if line else 0
            lines.append((*line, ring, first, first := first + len(list(own))))
        return runs, steps, lines, pieces
