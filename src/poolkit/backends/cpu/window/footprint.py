"""A footprint as data that a kernel reads, so that one kernel serves every footprint."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.cpu.codegen.emitter import Pointer, VectorEmitter
from poolkit.backends.cpu.program import Constant
from poolkit.backends.cpu.window.nest import Nest, NestValues
from poolkit.formulas.axes import chord_overlap
from poolkit.formulas.emitter import I64, U8, Value
from poolkit.spec.footprint import chords


def ranked_mask(nest: Nest) -> NDArray[np.bool_]:
    """The taps that count, with an axis for each of the nest's pooled ones, in row-major order."""
    ranked = sorted((dim.rank, dim.axis.window) for dim in nest.dims if dim.rank is not None)
    shape, footprint = [window for _, window in ranked], nest.pool.geometry.footprint
    return footprint.mask.reshape(shape) if footprint else np.ones(shape, bool)


def words(rows: object) -> Constant:
    return Constant(np.array(rows, np.int64).tobytes())


def read_row(k: VectorEmitter, table: Pointer, row: Value, width: int) -> list[Value]:
    """Of a table made by `words`."""
    return [k.load(table + row * (width * I64.size) + column * I64.size, I64) for column in range(width)]


def footprint_operands(nest: Nest) -> list[Constant]:
    """What `FootprintValues` reads. They follow the problem's own operands."""
    mask = np.atleast_1d(ranked_mask(nest))
    runs = chords(mask)
    return [Constant(mask.tobytes()), words([len(runs), mask.sum(), *runs.ravel()])]


class FootprintValues:
    OPERANDS = 2

    def __init__(self, nest: NestValues) -> None:
        self.k, self._nest = nest.k, nest
        self._mask, self._chords = (nest.k.operand(len(nest.dtypes) + n) for n in range(self.OPERANDS))

    def has(self, tap_number: Value) -> Value:
        k = self.k
        cells = [k.load(self._mask + k.lane(tap_number, lane), U8) for lane in range(tap_number.lanes)]
        return k.shuffle(cells, range(len(cells))).ne(0)

    def count(self, ranges: Mapping[int, tuple[Value, Value]], model: Value) -> Value:
        """The taps in a range along each pooled axis, in the type and the lanes of `model`."""
        k, ty, pooled = self.k, model.type, self._nest.pooled
        length, whole = read_row(k, self._chords, k.index(0), 2)
        if not pooled:
            return whole.to(ty)
        bounds = [(ranges[n][0].to(ty), ranges[n][1].to(ty)) for n in pooled]
        lengths = [self._nest.axes[n].window.to(ty) for n in pooled]
        is_cut = (last - first < window for (first, last), window in zip(bounds, lengths, strict=True))
        total = k.variable(whole.to(ty), model.lanes)
        with k.when(k.any(functools.reduce(operator.or_, is_cut))):
            total.set(k.constant(0, ty))
            with k.loop(0, length, entered=True) as number:
                chord = read_row(k, self._chords + 2 * I64.size, number, len(pooled) + 1)
                total.set(total.get() + chord_overlap(k, [word.to(ty) for word in chord], bounds))
        return total.get()
