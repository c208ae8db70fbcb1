"""When `series` beats doubling, and the blocks, tiles and scratch that it then has."""

from __future__ import annotations

import math

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.target import Target, has_fast_streaming_stores
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable.schedule import STREAMED_BYTES, planned_threads
from poolkit.backends.cpu.window.separable.series import SeriesSignature, emit_series
from poolkit.backends.cpu.window.separable.tiling import ScratchLayout
from poolkit.formulas.emitter import F32
from poolkit.formulas.signature import LONGEST_FLOAT32_SUM, WindowSignature
from poolkit.spec.sizes import ceil_div

BLOCK = 1024  # its suffixes stay in the first cache
FLOAT32_BLOCK = 256  # of a sum, whose error grows with it
BLOCK_COST = 64  # of starting one, in elements read
TILE = 1 << 16  # outputs
TILE_WINDOWS = 8  # a tile reads one window more than its own share
LONGEST_SERIES = 2**30  # with its padding: positions are counted in 32-bit lanes
LEAST_WINDOW = 2048  # the measured crossover with a pass over a row buffer


def series_launch(nest: Nest, target: Target) -> KernelLaunch | None:
    signature = WindowSignature.of(nest.pool)
    if not _is_series(nest, signature):
        return None
    k, axis = VectorEmitter(target), nest.dims[-1].axis.trimmed()
    longest = _longest_block(signature, axis.window - 1)
    # A term goes through an addition for each vector of a block, and the few of some scans.
    is_long = longest * F32.size // target.vector_bytes + 16 > LONGEST_FLOAT32_SUM
    chain = LONGEST_FLOAT32_SUM + is_long
    arguments = {name: k.constant(1, ty) for name, ty in signature.argument_types.items()}
    reduction = signature.reduction(arguments, chain=chain)
    types = [part.type for part in reduction.start(k)]
    lanes = target.vector_bytes // max(ty.size for ty in types)

    block = _block(axis.window - 1, longest // lanes * lanes, lanes)
    whole, rest = divmod(axis.window - 1 - block, block)
    blocks, rows = ceil_div(axis.outputs, block), math.prod(dim.axis.size for dim in nest.dims[:-1])
    tiles = _tiles(axis.outputs, axis.window, rows)
    tile = ceil_div(blocks, tiles)
    tiles = ceil_div(blocks, tile)

    scratch = ScratchLayout()
    scratch.add("suffixes", block * sum(ty.size for ty in types))
    for number, ty in enumerate(types):
        scratch.add(f"totals{number}", (tile + whole + lanes) * ty.size)
    parameters = nest.parameters(signature) | scratch.parameters
    parameters |= {"origin": axis.start(0), "block": block, "whole blocks": whole, "rest": rest}
    parameters |= {"blocks": blocks, "tile": tile, "tiles": tiles}
    is_streamed = nest.bytes_moved >= STREAMED_BYTES and has_fast_streaming_stores()
    series = SeriesSignature(nest.signature(largest_known=1), signature, chain, lanes, is_streamed)
    cost = max(nest.bytes_moved, rows * axis.outputs * 2 * sum(ty.size for ty in types))
    return KernelLaunch(
        emit_series, series, parameters, target, nest.with_batch(rows * tiles), cost, scratch.bytes
    )


def _is_series(nest: Nest, signature: WindowSignature) -> bool:
    """Whether windows slide one step at a time along the dense innermost axis alone."""
    *outer, row = nest.dims
    axis = row.axis
    return (
        nest.problem is nest.pool
        and not (signature.reports_winner or signature.post_dtypes or signature.reads_out)
        and all(dim.rank is None for dim in outer)
        and min(axis.size, axis.trimmed().window, axis.outputs) >= LEAST_WINDOW
        and axis.stride == axis.dilation == 1
        and axis.size + axis.outputs + axis.window + abs(axis.before) + abs(axis.after) < LONGEST_SERIES
        and all(row.strides[name] == dtype.size for name, dtype in nest.dtypes.items())
    )


def _longest_block(signature: WindowSignature, span: int) -> int:
    """It grows with the root of the window, so that a middle has fewer totals than a block has outputs."""
    adds_floats = signature.source.is_float and not signature.selects
    usual = min(BLOCK, FLOAT32_BLOCK) if adds_floats and signature.float_sum_type(1) == F32 else BLOCK
    return min(max(usual, 2 * math.isqrt(span)), span)


def _block(span: int, longest: int, lanes: int) -> int:
    """Whole vectors that leave little of the span over, since each block reads that rest once more."""
    return min(range(longest, longest // 2, -lanes), key=lambda block: (span % block + BLOCK_COST) / block)


def _tiles(outputs: int, window: int, rows: int) -> int:
    """In each row. Tiles are long beside a window, unless that would leave threads idle."""
    sharing = ceil_div(planned_threads(), rows)
    tiles = ceil_div(outputs, max(TILE, TILE_WINDOWS * window) * sharing) * sharing
    return min(tiles, ceil_div(outputs, max(window // TILE_WINDOWS, 8 * BLOCK)))
