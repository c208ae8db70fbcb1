"""How a large rank window is cut into tiles: boxes of outputs, each with the elements under its windows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.base import Declined
from poolkit.backends.cpu.window.footprint import ranked_mask
from poolkit.backends.cpu.window.nest import Nest
from poolkit.formulas.signature import WindowSignature
from poolkit.spec.axis import Axis, Edge
from poolkit.spec.dtypes import DType
from poolkit.spec.footprint import chords
from poolkit.spec.sizes import CACHE_LINE, ceil_div, round_up

_OVERRUN = 4 * CACHE_LINE  # vector loops run past the end of a buffer


@dataclass(frozen=True)
class Cut:
    """A pooled axis in tiles. Those of a dilated axis interleave, so that taps are neighbours in a tile."""

    dim: int  # its number in the nest
    axis: Axis
    outputs: int = 1  # of a tile

    @property
    def phases(self) -> int:
        """From one of a tile's outputs to the next, in the result."""
        return self.axis.dilation // math.gcd(self.axis.dilation, self.axis.stride)

    @property
    def step(self) -> int:
        """From one of a tile's windows to the next, in its cells."""
        return self.axis.stride // math.gcd(self.axis.dilation, self.axis.stride)

    @property
    def length(self) -> int:
        return (self.outputs - 1) * self.step + self.axis.window

    @property
    def tiles(self) -> int:
        outputs = self.axis.outputs
        return min(ceil_div(outputs, self.outputs * self.phases) * self.phases, outputs)

    def within(self, length: float) -> Cut:
        """Equal tiles, as few as are no longer than this, but of one window at least."""
        most = max(int(length - self.axis.window) // self.step + 1, 1)
        outputs = ceil_div(self.axis.outputs, self.phases)
        return replace(self, outputs=ceil_div(outputs, ceil_div(outputs, most)))


@dataclass(frozen=True)
class RankTileSignature:
    """What tiles fix in a kernel. Windows, sizes and strides are its arguments."""

    pooling: WindowSignature
    operands: tuple[tuple[str, DType], ...]
    dims: int
    cuts: tuple[tuple[int, Edge], ...]  # the last runs along a tile's rows
    is_strided: bool  # along the rows
    has_footprint: bool


@dataclass(frozen=True)
class RankTiling:
    nest: Nest
    cuts: tuple[Cut, ...]  # one to three
    chords: NDArray[np.int64] | None  # of a footprint: each one's first tap, then its length

    @classmethod
    def of(cls, nest: Nest) -> RankTiling:
        """With tiles of one output."""
        pool, dims = nest.pool, nest.dims
        in_tap_order = sorted(
            (n for n, dim in enumerate(dims) if dim.rank is not None), key=lambda n: dims[n].rank or 0
        )
        # Equal elements rank in the order of a tile's cells.
        order = in_tap_order if pool.argmax or pool.indices else sorted(in_tap_order)
        cuts = tuple(Cut(number, dims[number].axis) for number in order)
        if not 1 <= len(cuts) <= 3:
            raise Declined(f"tiles have up to 3 axes, and the window has {len(cuts)}")
        if any(cut.axis.adaptive or cut.step > cut.axis.window or not cut.axis.size for cut in cuts):
            raise Declined("tiles are for equal windows with no gaps between them")
        if not pool.geometry.footprint:
            return cls(nest, cuts, None)
        return cls(nest, cuts, chords(ranked_mask(nest).transpose([in_tap_order.index(n) for n in order])))

    @property
    def taps(self) -> int:
        if self.chords is None:
            return math.prod(cut.axis.window for cut in self.cuts)
        return int(self.chords[:, -1].sum())

    @property
    def chord_count(self) -> int:
        return self.taps // self.cuts[-1].axis.window if self.chords is None else len(self.chords)

    @property
    def cells(self) -> int:
        """Of a tile."""
        return math.prod(cut.length for cut in self.cuts)

    @property
    def outputs(self) -> int:
        """Of a tile."""
        return math.prod(cut.outputs for cut in self.cuts)

    @property
    def _counts(self) -> list[int]:
        """Of tiles, along each axis of the nest."""
        tiles = {cut.dim: cut.tiles for cut in self.cuts}
        return [tiles.get(number, dim.axis.size) for number, dim in enumerate(self.nest.dims)]

    @property
    def tiles(self) -> int:
        return math.prod(self._counts)

    def with_lengths(self, lengths: Sequence[float]) -> RankTiling:
        return replace(self, cuts=tuple(map(Cut.within, self.cuts, lengths)))

    def within(self, cells: int) -> RankTiling:
        """Tiles shaped like the window, which overlap least, and longer where another axis is short."""
        waiting = sorted(self.cuts, key=lambda cut: cut.within(cells).length / cut.axis.window)
        done, room = {}, float(cells)
        while waiting:
            scale = (room / math.prod(cut.axis.window for cut in waiting)) ** (1 / len(waiting))
            cut = waiting.pop(0)
            done[cut.dim] = cut.within(cut.axis.window * scale + 1e-6)
            room /= done[cut.dim].length
        return replace(self, cuts=tuple(done[cut.dim] for cut in self.cuts))

    @property
    def signature(self) -> RankTileSignature:
        return RankTileSignature(
            replace(WindowSignature.of(self.nest.pool), most_taps=2**31 - 1),  # one class serves all
            tuple(self.nest.dtypes.items()),
            len(self.nest.dims),
            tuple((cut.dim, cut.axis.edge) for cut in self.cuts),
            self.cuts[-1].step > 1,
            self.chords is not None,
        )

    def parameters(self, buffers: Mapping[str, int], tiles: int) -> tuple[dict[str, int], int]:
        """All that a tile reads, and the scratch that it needs for `tiles` at once and further buffers."""
        nest, pool, row = self.nest, self.nest.pool, self.cuts[-1]
        words = nest.parameters(WindowSignature.of(pool))
        words |= {"tiles": nest.with_batch(self.tiles), "taps": self.taps, "chords": self.chord_count}
        words |= {f"tiles{number}": count for number, count in enumerate(self._counts)}
        for cut in self.cuts:
            words |= {f"tile.{name}{cut.dim}": getattr(cut, name) for name in ("outputs", "phases", "step")}
        words["side"] = side = (round_up(row.length, 16) + 16) * tiles
        own = {
            "values": self.cells * pool.source.size,
            "flags": self.cells,
            "mask": row.length * nest.dtypes.get("where", pool.source).size,
            "chords": 8 * self.chord_count,
            **{f"sums{flag}": 4 * (self.cells + row.length) for flag in range(3)},
            **dict.fromkeys(("counts0", "counts1", "counts2"), 4 * side),
            **dict.fromkeys(("ranks", "places", "lefts", "cells"), 2 * 4 * side),
            **dict.fromkeys(("found", "bits"), 2 * 8 * side),
        }
        size = 0
        for name, count in {**own, **buffers}.items():
            words[f"{name}.at"] = size
            size += round_up(count, CACHE_LINE) + _OVERRUN + CACHE_LINE
        return words, size
