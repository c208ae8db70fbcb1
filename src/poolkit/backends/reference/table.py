"""Table operations in plain NumPy: every link's term is built, then folded with `ufunc.at`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.bad_indices import check_links
from poolkit.backends.reference import statistics
from poolkit.backends.reference.rounding import divided, exact, quotients, rounded
from poolkit.spec.index_map import Bags, Ids, IndexMap, Side
from poolkit.spec.table import Dot, GatherScatter, TableProblem

Array = NDArray[Any]


def solve(problem: TableProblem, arrays: Mapping[str, Array]) -> None:
    check_links(problem.index_map, arrays)
    for position in np.ndindex(problem.index_map.batch):
        item = _Item(problem, {name: array[(*position, ...)] for name, array in arrays.items()})
        if isinstance(problem, Dot):
            _dot(problem, item)
        elif isinstance(problem, GatherScatter) and problem.is_statistic:
            _describe(problem, item)
        elif isinstance(problem, GatherScatter):
            (_select if problem.selects else _add)(problem, item)


class _Item:
    """One item of the batch: its arrays as (rows, columns) matrices, and the links that exist."""

    def __init__(self, problem: TableProblem, arrays: Mapping[str, Array]) -> None:
        self.problem, self.index_map, self.arrays = problem, problem.index_map, arrays
        sides: tuple[Side, ...] = ("source", "target")
        rows = {side: _rows(self.index_map, side, arrays) for side in sides}
        self.numbers = np.flatnonzero((rows["source"] >= 0) & (rows["target"] >= 0))
        self.rows = {side: rows[side][self.numbers] for side in sides}

    def _rows_first(self, name: str) -> tuple[Array, tuple[int, int]]:
        row_shape = self.index_map.row_shape(self.problem.sides[name])
        axes = range(len(self.index_map.outer), len(self.index_map.outer) + len(row_shape))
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

    def unmasked(self) -> Array:
        present = np.ones((len(self.numbers), self.index_map.columns), bool)
        for factor in self.problem.factors:
            if factor.name in ("where", "hidden"):
                present &= (self.linked(factor.name) != 0) == (factor.name == "where")
        return present

    def shared(self, terms: Array) -> tuple[Array, Array]:
        """The terms after their shares, and where they count."""
        present = self.unmasked()
        if shares := [factor for factor in self.problem.factors if factor.statistic]:
            read = {"x" if each.holds_elements else each.name: self.linked(each.name) for each in shares}
            terms = statistics.shared(shares[0].statistic, terms, read, self.numbers[:, None])
        for factor in self.problem.factors:
            values = self.linked(factor.name)
            if factor.name == "counts":
                terms = terms / values
                present &= values != 0
            elif factor.name == "not_nan":
                present &= ~np.isnan(values.astype(np.float64))
            elif factor.name in ("winners", "kept"):
                present &= values == (self.numbers[:, None] if factor.name == "winners" else -1)
        return terms, present


def _rows(index_map: IndexMap, side: Side, arrays: Mapping[str, Array]) -> Array:
    """Each link's row at one end, or -1."""
    end = index_map.end(side)
    if isinstance(end, Bags):
        if end.dtype is None:
            return np.repeat(np.arange(end.rows), index_map.shape[-1])
        offsets: Array = np.append(arrays["offsets"][: end.rows].astype(np.int64), index_map.count)
        return np.repeat(np.arange(end.rows), offsets[1:] - offsets[:-1])
    if not isinstance(end, Ids):
        return np.arange(index_map.count)
    ids = arrays[end.name].reshape(-1)
    rows = ids.astype(np.int64)
    if end.invalid == "wrap":
        rows = np.where(rows < 0, rows + end.rows, rows)
    return np.where((rows >= 0) & (rows < end.rows) & (rows != end.ignored), rows, -1)


def _widened(array: Array, problem: GatherScatter | Dot) -> Array:
    """As float64, or as Python's unbounded integers."""
    return exact(array).astype(np.float64 if problem.arithmetic.is_float else object)


def _x(problem: GatherScatter | Dot, item: _Item) -> Array:
    x = _widened(item.linked("x"), problem)
    return x - _widened(item.linked("means"), problem) if "means" in problem.inputs else x


def _weights(problem: GatherScatter, item: _Item) -> Array:
    """One column, or with heads a weight for every column."""
    index_map, weights = problem.index_map, item.arrays["weights"]
    if not index_map.head_axes:
        return _widened(weights.reshape(-1)[item.numbers, None], problem)
    within_head = (1,) * (len(index_map.inner) - index_map.head_axes)
    weights = weights.reshape(index_map.count, *(1,) * len(index_map.outer), *index_map.heads, *within_head)
    weights = np.broadcast_to(weights, (index_map.count, *index_map.outer, *index_map.inner))
    return _widened(weights.reshape(index_map.count, index_map.columns)[item.numbers], problem)


def _terms(problem: GatherScatter, item: _Item) -> Array:
    terms = _x(problem, item)
    if problem.weights is not None:
        terms = terms * _weights(problem, item)
    return terms * (problem.scale if problem.arithmetic.is_float else int(problem.scale))


def summed_terms(problem: GatherScatter, arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    """Without a batch: the target rows that have links, and a matrix of each one's sum."""
    item = _Item(problem, arrays)
    rows, places = np.unique(item.rows["target"], return_inverse=True)
    totals = np.zeros((len(rows), problem.index_map.columns))
    np.add.at(totals, places, _terms(problem, item))
    return rows, totals


def _add(problem: GatherScatter, item: _Item) -> None:
    terms, present = item.shared(_terms(problem, item))
    if problem.skipna:
        present &= ~np.isnan(item.linked("x").astype(np.float64))
    old, targets = item.matrix("out"), item.rows["target"]
    totals = _widened(old if problem.accumulates else np.zeros(old.shape, np.int64), problem)
    np.add.at(totals, targets, np.where(present, terms, 0))
    counts = _write_counts(problem, item, present)
    has_terms = np.zeros(old.shape, bool)
    np.logical_or.at(has_terms, targets, present)
    if _known(problem, "sum", "mean") == "mean":
        has_terms &= counts != 0
        divisors = np.where(has_terms, counts, 1).astype(totals.dtype)
        if problem.arithmetic.is_float:
            totals = (totals / divisors).astype(np.float64)
        elif problem.result.is_float:
            totals = quotients(totals, divisors, problem.result)
        else:
            totals = divided(totals, divisors)
    empty = old if problem.accumulates else np.array(problem.fill, problem.result.numpy)
    item.write("out", np.where(has_terms, rounded(totals, problem.result), empty))


def _known(problem: GatherScatter, *ops: str) -> str:
    if problem.op not in ops:
        raise NotImplementedError(f"the reference has no table reduction {problem.op!r}")
    return problem.op


def _select(problem: GatherScatter, item: _Item) -> None:
    op = _known(problem, "max", "min", "set")
    terms = item.linked("x")
    if problem.is_scaled or problem.source != problem.compared:
        terms = rounded(_terms(problem, item) if problem.is_scaled else terms, problem.compared)
    old = item.matrix("out")
    best = old.copy() if problem.accumulates else np.zeros(old.shape, terms.dtype)
    winners, indices = np.full(old.shape, -1), np.full(old.shape, -1)
    present = item.unmasked() & (terms == terms if problem.skipna else True)
    links = zip(terms, present, item.numbers, *item.rows.values(), strict=True)
    for term, counts, number, source, target in links:
        wins = np.ones(term.shape, bool)
        if op != "set":
            wins = (term > best[target] if op == "max" else term < best[target]) | (term != term)
            if not problem.accumulates:
                wins |= winners[target] < 0
        wins &= counts
        best[target, wins], winners[target, wins], indices[target, wins] = term[wins], number, source
    if not problem.accumulates:
        if problem.compared != problem.result:
            best = rounded(best, problem.result)
        best = np.where(winners < 0, np.array(problem.fill, problem.result.numpy), best)
    for name, matrix in (("out", best), ("winners", winners), ("indices", indices)):
        item.write(name, matrix)
    _write_counts(problem, item, present)


def _write_counts(problem: GatherScatter, item: _Item, present: Array) -> Array:
    each = _weights(problem, item) if problem.divisor == "weights" else np.ones((len(present), 1), np.int64)
    each = np.where(present, each, 0) if problem.has_gaps else each
    counts = np.zeros((problem.index_map.rows("target"), each.shape[1]), each.dtype)
    np.add.at(counts, item.rows["target"], each)
    item.write("counts", counts)
    return counts


def _describe(problem: GatherScatter, item: _Item) -> None:
    x = exact(item.linked("x"))
    present = item.unmasked() & (x == x if problem.skipna else True)
    shape = item.matrix("out").shape
    found = {name: np.zeros(shape, dtype.numpy) for name, dtype in problem.record_dtypes.items()}
    found["out"] = np.full(shape, problem.fill, problem.result.numpy)
    for target in np.unique(item.rows["target"]):
        own = item.rows["target"] == target
        columns = np.flatnonzero(present[own].any(axis=0))
        cells = np.ix_(own, columns)
        for name, row in statistics.of(problem, x[cells], present[cells], item.numbers[own]).items():
            found[name][target, columns] = row
    for name, matrix in found.items():
        item.write(name, matrix)
    _write_counts(problem, item, present)


def _dot(dot: Dot, item: _Item) -> None:
    terms, present = item.shared(_x(dot, item) * _widened(item.linked("y"), dot))
    index_map = dot.index_map
    outer, heads, width = map(
        math.prod, (index_map.outer, index_map.heads, index_map.inner[index_map.head_axes :])
    )
    terms = np.where(present, terms, 0).reshape(len(terms), outer, heads, width)
    products = np.zeros((index_map.count, heads))
    products[item.numbers] = dot.scale * terms.sum(axis=(1, 3))
    item.arrays["out"][...] = rounded(products, dot.result).reshape(index_map.shape + index_map.heads)
