"""Quantiles along one axis, with a stretch of a series in each lane and its window kept sorted.

One pass over the window takes out the element that leaves and puts in the one that enters, with no branch.
"""

from __future__ import annotations

from poolkit.backends.cpu.codegen.emitter import VectorEmitter
from poolkit.backends.cpu.window.rank.large.tile import Array, Found, Row, Side, Tile
from poolkit.backends.cpu.window.rank.large.tiling import TileSignature
from poolkit.formulas.emitter import I32, I64, U8, Value
from poolkit.formulas.ranks import from_key, highest_key, key_type

UNROLL = 4  # the sorted window is filled up to a multiple of this with highest keys


def emit(k: VectorEmitter, signature: TileSignature) -> None:
    source = signature.pooling.source
    ty = key_type(source).signed  # every processor compares those
    sign = (not key_type(source).is_signed) << (ty.bits - 1)
    lanes, highest = k.target.vector_bytes // ty.size, k.constant(highest_key(ty), ty)
    dim = signature.cuts[0][0]
    window, outputs = k.parameter(f"window{dim}"), k.parameter(f"tile.outputs{dim}")
    # These hold a vector a step. The keys follow a window of highest ones, which are the first to leave.
    leaving, ordered = Array.named(k, "keys", ty), Array.named(k, "ordered", ty)
    entering, irregular = leaving + window * lanes, Array.named(k, "irregular", U8)
    sides, row = [Side(k, 0), Side(k, 1)][: 1 + signature.pooling.formula.interpolates], Row((), k.index(0))
    pitch = k.parameter("side") // lanes

    with k.loop(k.begin, k.end) as task:
        first = task * lanes
        used = k.minimum(k.parameter("tiles") - first, lanes)
        leaving.fill(window * lanes, highest)
        ordered.fill((window + UNROLL + 1) * lanes, highest)
        irregular.fill(outputs, k.constant(0, U8))
        with k.loop(0, used) as lane:
            tile = Tile(k, signature, first + lane, lane * pitch)
            with k.when(tile.has_outputs):
                tile.read()
                tile.rank_row(row)
                with k.loop(0, tile.cells, tile.lanes, entered=True) as cell:
                    keys = tile.keys(cell, tile.lanes)[0].view(ty) ^ sign
                    for at in range(tile.lanes):
                        (entering + lane + cell * lanes)[at * lanes] = k.lane(keys, at)
                with k.when(tile.is_flagged), k.loop(0, tile.inner.outputs, tile.lanes) as output:
                    irregular[output] = irregular.load(output, tile.lanes) | tile.is_irregular(output).to(U8)

        usual = Tile(k, signature, first).usual_ranks
        with k.when(used > 0), k.loop(0, outputs + window - 1, entered=True) as cell:
            _replace(
                k, ordered, window, leaving.load(cell * lanes, lanes), entering.load(cell * lanes, lanes)
            )
            output = cell - window + 1
            with k.when(output >= 0):
                for is_irregular in k.branches(irregular[output].ne(0)):
                    if not is_irregular:
                        for side, rank in zip(sides, usual, strict=False):
                            side.array("found", ty)[output * lanes] = ordered.load(
                                rank.to(I64) * lanes, lanes
                            )
                        continue
                    with k.loop(0, used, entered=True) as lane:
                        for side in sides:
                            # A lane past its last output has no rank.
                            rank = k.clamp(side.array("ranks", I32)[lane * pitch + output].to(I64), 0, window)
                            side.array("found", ty)[output * lanes + lane] = ordered[rank * lanes + lane]

        with k.loop(0, used) as lane:
            tile = Tile(k, signature, first + lane, lane * pitch)

            def found(side: Side, output: Value) -> Found:
                keys = side.array("found", ty) + lane + output * lanes
                key = k.join([keys[at * lanes] for at in range(tile.lanes)]) ^ sign
                return Found(from_key(key.view(key_type(source)), source))

            with k.when(tile.has_outputs):
                tile.write_row(row, found)


def _replace(k: VectorEmitter, ordered: Array, window: Value, old: Value, new: Value) -> None:
    lanes = old.lanes
    state = k.variable((ordered.load(0, lanes), new))
    with k.loop(0, window * lanes, UNROLL * lanes, entered=True) as first:
        here, carried = state.get()
        for at in range(0, UNROLL * lanes, lanes):
            following = (ordered + first).load(at + lanes, lanes)
            kept = k.select(here < old, here, following)
            if (
                old.type.bits == 64 and k.target.name != "avx512"
            ):  # which has no minimum: one comparison serves
                is_below = kept < new
                lower, carried = k.select(is_below, kept, carried), k.select(is_below, new, kept)
            else:
                lower, carried = k.minimum(kept, carried), k.maximum(kept, new)
            (ordered + first)[at], here = lower, following
        state.set((here, carried))
