"""Quantiles by radix selection over bit planes, 32 taps an instruction.

A block transposes the keys under its windows into shared memory: one bitmap for each bit of a key. A thread
holds its window as bitmaps of *candidates*. From the top bit down, it counts those that have the bit, which
tells the result's bit, and drops those that differ. A footprint only changes the first candidates.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from poolkit.backends.base import Declined
from poolkit.backends.gpu.codegen.builder import Builder
from poolkit.backends.gpu.codegen.emitter import both
from poolkit.backends.gpu.codegen.memory import DevicePointer, Stride
from poolkit.backends.gpu.codegen.warps import warps_of
from poolkit.backends.gpu.program import WARP, GpuProgram, Setting
from poolkit.backends.gpu.window.ranks import CountingKernel, Found, fits_network, ranked_space
from poolkit.backends.gpu.window.space import Space
from poolkit.formulas.emitter import I32, U32, U64, Value
from poolkit.formulas.ranks import highest_key
from poolkit.spec.sizes import ceil_div, power_of_two_at_least
from poolkit.spec.window import Pool

MOST_WORDS = 112  # of candidates, which take two registers each
FEWEST_OUTPUTS = WARP // 2  # in a row
# Instructions: for a word of candidates and one bit; and for each tap and each level of a sorting network.
WORD_COST, GATE_COST = 6, 0.4


def bit_planes(program: GpuProgram, pool: Pool, setting: Setting) -> None:
    space = ranked_space(pool, setting)
    if "q" not in pool.reduction.parameters:
        raise Declined("a mode is no rank")
    last = space.axes[space.pooled[-1]] if space.pooled else None
    if last is None or last.outputs < FEWEST_OUTPUTS or setting.limits.threads < WARP:
        raise Declined("too few windows lie along a row")
    lines, taps = pool.geometry.taps // last.window, pool.geometry.counted_taps
    words = lines * ceil_div(last.extent, 32)
    if words > MOST_WORDS:
        raise Declined("a window's bitmaps do not fit in registers")
    selections = 1 if pool.selects or (taps % 2 and pool.q == 0.5) else 2
    cost = (selections * (words + 1) + 1) * WORD_COST * min(pool.source.bits, 32)
    if fits_network(pool) and cost > GATE_COST * taps * math.log2(2 * taps) ** 2:
        raise Declined("a selection network takes fewer instructions")
    BitPlaneKernel(pool, space, setting).add_to(program)


class BitPlaneKernel(CountingKernel):
    """The taps of the winners, where they are wanted, are still found by counting."""

    def __init__(self, pool: Pool, space: Space, setting: Setting) -> None:
        axes, threads, self._limits = space.axes, setting.limits.threads, setting.limits
        *outer, last = space.pooled
        rows = min(threads // WARP, power_of_two_at_least(axes[outer[-1]].outputs)) if outer else 1
        rows = rows if outer and axes[outer[-1]].overlaps else 1
        columns = min(threads // rows, max(power_of_two_at_least(axes[last].outputs), WARP))
        self._tile = [columns if d == last else rows if d in outer[-1:] else 1 for d in range(len(axes))]
        # The positions under a tile, with rows of whole words and one more that a shift may reach into.
        self._sides = [(self._tile[d] - 1) * axes[d].stride + axes[d].extent for d in outer]
        words = (columns - 1) * axes[last].stride // 32 + ceil_div(axes[last].extent, 32) + 1
        self._sides.append(32 * words)
        self._plane_bytes = math.prod(self._sides) // 8
        if (pool.source.bits + 2) * self._plane_bytes > setting.limits.shared_bytes:
            raise Declined("a tile's bit planes do not fit in shared memory")

        counts = [ceil_div(axis.outputs, length) for axis, length in zip(axes, self._tile, strict=True)]
        index = space.index(
            math.prod(counts),
            *(2 * (axes[d].size + n) for d, n in zip(space.pooled, self._sides, strict=True)),
        )
        k = Builder("pool_bit_planes", rows * columns, index, setting.alignments, roomy=True)
        self._corner = list(map(operator.mul, k.digits(k.block_number, counts), self._tile))
        self._own = dict.fromkeys(space.pooled, k.fixed(0)) | {last: k.as_index(k.thread & columns - 1)}
        if rows > 1:
            self._own[outer[-1]] = k.as_index(k.thread >> columns.bit_length() - 1)
        output = [at + self._own.get(d, 0) for d, at in enumerate(self._corner)]
        super().__init__(pool, space, setting, k, output, math.prod(counts))

    def _transpose(self) -> DevicePointer:
        """The planes: from a key's lowest bit to its highest, then presence, then NaN."""
        k, bits, warps = self.k, self.coding.type.bits, warps_of(self.k, self._limits)
        planes = warps.ballot_box((bits + 2) * self._plane_bytes)
        with k.loop(k.thread, k.constant(8 * self._plane_bytes, I32), k.threads, unroll=2) as place:
            positions, is_counted = {}, both()
            for d, offset in zip(self.space.pooled, k.digits(k.as_index(place), self._sides), strict=True):
                axis = self.windows.axes[d]
                positions[d], (low, high) = axis.start(self._corner[d]) + offset, axis.bounds("valid")
                is_counted = both(is_counted, positions[d] >= low, positions[d] < high)
            key, present = self.element(positions, is_counted)
            code = (key ^ self.coding.lowest).view(key.type.unsigned)
            votes = [*((code & 1 << bit).ne(0) for bit in range(bits)), self.truth(present)]
            for plane, vote in enumerate(votes + [key.eq(highest_key(key.type))] * self.coding.keeps_nan):
                warps.cast_vote(planes.at(place >> 5, 4).at(plane, self._plane_bytes), vote)
        k.barrier()
        return planes

    def _window(self) -> dict[int, int]:
        """A window's taps, as words by their number in a plane."""
        axes = [self.space.axes[d] for d in self.space.pooled]
        taps = np.zeros(self._sides, bool)
        spread = taps[tuple(slice(0, axis.extent, axis.dilation) for axis in axes)]
        spread[...] = self.space.footprint.mask.reshape(spread.shape) if self.space.footprint else True
        words = np.packbits(taps, bitorder="little").view("<u4").tolist()
        return {number: word for number, word in enumerate(words) if word}

    def find(self) -> Found:
        k, ty, window, planes = self.k, self.coding.type, self._window(), self._transpose()
        for d, axis in self.windows.axes.items():
            k.exit_unless(self._tile[d] == 1 or self.output[d] < axis.outputs)
        first = k.fixed(0)
        for d, side in zip(self.space.pooled, self._sides, strict=True):
            first = first * side + self._own[d] * self.space.axes[d].stride
        planes, shift = planes.at(first.to(I32) >> 5, 4), (first & 31).to(U64)

        def among(candidates: Sequence[Value], plane: Value | int) -> list[Value]:
            start = planes.at(plane, Stride(self._plane_bytes, 4))
            words = {n: start.at(n, 4).load(U32).to(U64) for n in sorted({*window, *(n + 1 for n in window)})}
            own = (((words[n + 1] << 32 | words[n]) >> shift).to(U32) for n in window)
            return list(map(operator.and_, own, candidates))

        def population(words: Sequence[Value]) -> Value:
            return functools.reduce(operator.add, map(k.count_ones, words)).to(self.signature.count_type)

        taps = [k.constant(word, U32) for word in window.values()]
        count = population(among(taps, ty.bits))
        low_rank, high_rank, fraction = self.ranks(count)
        low, high = (k.variable(k.constant(0, ty)) for _ in range(2))
        with k.loop(low_rank, high_rank + 1) as rank:
            candidates = [k.variable(word) for word in taps]  # absent taps sort last, so they may stay
            above, code = k.variable(self.pool.geometry.counted_taps - rank), k.variable(k.constant(0, ty))
            with k.loop(0, k.constant(ty.bits, I32)) as done:
                words = [word.get() for word in candidates]
                ones = among(words, ty.bits - 1 - done)
                is_one = population(ones) >= above.get()
                above.set(above.get() - k.select(is_one, k.constant(0, count.type), population(ones)))
                code.set(code.get() << 1 | is_one.to(ty))
                others = k.select(is_one, k.constant(0, U32), 0xFFFFFFFF)
                for variable, word, one in zip(candidates, words, ones, strict=True):
                    variable.set(one ^ (word & others))
            high.set(code.get() ^ self.coding.lowest)
            low.set(k.select(rank.eq(low_rank), high.get(), low.get()))
        largest = None
        if self.coding.keeps_nan:
            has_nan = functools.reduce(operator.or_, among(taps, ty.bits + 1)).ne(0)
            largest = k.select(has_nan, k.constant(highest_key(ty), ty), high.get())
        return self.found((low.get(), high.get()), (low_rank, high_rank), fraction, count, largest)
