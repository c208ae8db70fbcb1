"""Table operations in plain NumPy: every link's term is built, then folded with `ufunc.at`."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.bad_links import check_links
from poolkit.backends.base import Kernel
from poolkit.backends.reference.rounding import divided, exact, quotients, rounded
from poolkit.spec.links import Bags, Ids, Links, Side
from poolkit.spec.problem import Problem, Strides
from poolkit.spec.table import Dot, Fold, TableProblem

Array = NDArray[Any]


def prepare(problem: Problem, strides: Mapping[str, Strides]) -> Kernel:
    assert isinstance(problem, TableProblem)
    source = functools.partial(inspect.getsource, sys.modules[__name__])
    launch = functools.partial(_solve, problem)
    return Kernel("reference", "the reference back end was asked for", source, lambda: launch)


def _solve(problem: TableProblem, *operands: Array) -> None:
    arrays = dict(zip((*problem.inputs, *problem.outputs), operands, strict=True))
    check_links(problem.links, arrays)
    for position in np.ndindex(problem.links.batch):
        item = _Item(problem, {name: array[(*position, ...)] for name, array in arrays.items()})
        with np.errstate(all="ignore"):
            if isinstance(problem, Dot):
                _dot(problem, item)
            elif isinstance(problem, Fold):
                (_select if problem.selects else _add)(problem, item)


class _Item:
    """One item of the batch: its arrays as (rows, columns) matrices, and the links that exist."""

    def __init__(self, problem: TableProblem, arrays: Mapping[str, Array]) -> None:
        self.problem, self.links, self.arrays = problem, problem.links, arrays
        sides: tuple[Side, ...] = ("source", "target")
        rows = {side: _rows(self.links, side, arrays) for side in sides}
        self.numbers = np.flatnonzero((rows["source"] >= 0) & (rows["target"] >= 0))
        self.rows = {side: rows[side][self.numbers] for side in sides}

    def _rows_first(self, name: str) -> tuple[Array, tuple[int, int]]:
        row_shape = self.links.row_shape(self.problem.sides[name])
        axes = range(len(self.links.outer), len(self.links.outer) + len(row_shape))
        moved = np.moveaxis(self.arrays[name], axes, range(len(axes)))
        return moved, (math.prod(row_shape), math.prod(moved.shape[len(axes) :]))

    def matrix(self, name: str) -> Array:
        moved, shape = self._rows_first(name)
        return moved.reshape(shape)

    def write(self, name: str, matrix: Array) -> None:
        if name in self.problem.outputs:
            moved, _ = self._rows_first(name)
            moved[...] = matrix.reshape(moved.shape)

    def linked(self, name: str) -> Array:
        """An operand's row at its end of each link."""
        return self.matrix(name)[self.rows[self.problem.sides[name]]]

    def shared(self, terms: Array) -> tuple[Array, Array]:
        """The terms after their shares, and where they count."""
        present = np.ones(terms.shape, bool)
        for share in self.problem.shares:
            values = self.linked(share.name)
            if share.name == "counts":
                terms = terms / values
                present &= values != 0
            elif share.name == "numbers":
                present &= ~np.isnan(values.astype(np.float64))
            elif share.name != "means":
                present &= values == (self.numbers[:, None] if share.name == "winners" else -1)
        return terms, present


def _rows(links: Links, side: Side, arrays: Mapping[str, Array]) -> Array:
    """Each link's row at one end, or -1."""
    end = links.end(side)
    if isinstance(end, Bags):
        if end.element is None:
            return np.repeat(np.arange(end.rows), links.shape[-1])
        offsets: Array = arrays["offsets"].astype(np.int64)
        return np.repeat(np.arange(end.rows), offsets[1:] - offsets[:-1])
    if not isinstance(end, Ids):
        return np.arange(links.count)
    ids = arrays[end.name].reshape(-1)
    rows = ids.astype(np.int64)
    if end.invalid == "wrap":
        rows = np.where(rows < 0, rows + end.rows, rows)
    return np.where((rows >= 0) & (rows < end.rows) & (rows != end.ignored), rows, -1)


def _widened(array: Array, problem: Fold | Dot) -> Array:
    """As float64, or as Python's unbounded integers."""
    return exact(array).astype(np.float64 if problem.arithmetic.is_float else object)


def _x(problem: Fold | Dot, item: _Item) -> Array:
    x = _widened(item.linked("x"), problem)
    return x - _widened(item.linked("means"), problem) if "means" in problem.inputs else x


def _weights(fold: Fold, item: _Item) -> Array:
    return _widened(item.arrays["weights"].reshape(-1)[item.numbers, None], fold)


def _terms(fold: Fold, item: _Item) -> Array:
    terms = _x(fold, item)
    if fold.weights is not None:
        terms = terms * _weights(fold, item)
    return terms * (fold.scale if fold.arithmetic.is_float else int(fold.scale))


def _add(fold: Fold, item: _Item) -> None:
    terms, present = item.shared(_terms(fold, item))
    if fold.skipna:
        present &= ~np.isnan(item.linked("x").astype(np.float64))
    old, targets = item.matrix("out"), item.rows["target"]
    totals = _widened(old if fold.accumulates else np.zeros(old.shape, np.int64), fold)
    np.add.at(totals, targets, np.where(present, terms, 0))
    each = _weights(fold, item) if fold.divisor == "weights" else np.ones((len(targets), 1), np.int64)
    each = np.where(present, each, 0) if fold.skipna else each
    counts = np.zeros((len(old), each.shape[1]), each.dtype)
    np.add.at(counts, targets, each)
    has_terms = np.zeros(old.shape, bool)
    np.logical_or.at(has_terms, targets, present)
    if fold.op == "mean":
        has_terms &= counts != 0
        divisors = np.where(has_terms, counts, 1).astype(totals.dtype)
        if fold.arithmetic.is_float:
            totals = (totals / divisors).astype(np.float64)
        elif fold.result.is_float:
            totals = quotients(totals, divisors, fold.result)
        else:
            totals = divided(totals, divisors)
    empty = old if fold.accumulates else np.array(fold.fill, fold.result.dtype)
    item.write("out", np.where(has_terms, rounded(totals, fold.result), empty))
    item.write("counts", counts)


def _select(fold: Fold, item: _Item) -> None:
    terms = item.linked("x")
    if fold.is_scaled or fold.source != fold.compared:
        terms = rounded(_terms(fold, item) if fold.is_scaled else terms, fold.compared)
    old = item.matrix("out")
    best = old.copy() if fold.accumulates else np.zeros(old.shape, terms.dtype)
    winners, indices = np.full(old.shape, -1), np.full(old.shape, -1)
    for term, number, source, target in zip(terms, item.numbers, *item.rows.values(), strict=True):
        wins = np.ones(term.shape, bool)
        if fold.op != "set":
            wins = (term > best[target] if fold.op == "max" else term < best[target]) | (term != term)
            if not fold.accumulates:
                wins |= winners[target] < 0
        if fold.skipna:
            wins &= term == term
        best[target, wins], winners[target, wins], indices[target, wins] = term[wins], number, source
    if not fold.accumulates:
        if fold.compared != fold.result:
            best = rounded(best, fold.result)
        best = np.where(winners < 0, np.array(fold.fill, fold.result.dtype), best)
    for name, matrix in (("out", best), ("winners", winners), ("indices", indices)):
        item.write(name, matrix)


def _dot(dot: Dot, item: _Item) -> None:
    terms, present = item.shared(_x(dot, item) * _widened(item.linked("y"), dot))
    products = np.zeros(dot.links.count)
    products[item.numbers] = dot.scale * np.where(present, terms, 0).sum(axis=1)
    item.arrays["out"][...] = rounded(products, dot.result).reshape(dot.links.shape)
