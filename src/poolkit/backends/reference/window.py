"""Window pooling and its derivatives: list each window's elements, then reduce the list.

Every operand is first made a matrix by `as_rows`. A block of windows then has the axes (row, output, tap).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.reference.post import apply_steps
from poolkit.backends.reference.ranks import modes, quantiles
from poolkit.backends.reference.rounding import distances, divided, exact, quotients, rounded, summable
from poolkit.backends.reference.taps import Taps, as_rows, blocks, write_rows
from poolkit.spec.dtypes import FLOAT64, work_dtype
from poolkit.spec.window import Pool, PoolDerivative, PoolGradient, PoolTangent, WindowProblem

Array = NDArray[Any]
Arrays = Mapping[str, Array]


def pool(problem: Pool, arrays: Arrays) -> None:
    given = _matrices(problem, arrays)
    found = {name: np.empty(given["out"].shape, spec.dtype.numpy) for name, spec in problem.outputs.items()}
    for rows, outputs, taps in blocks(problem.geometry, len(given["out"])):
        stored = _elements(problem, given, rows, taps)
        present = _present(problem, given, rows, taps)
        if problem.threshold is not None:
            beats = exact(stored) > problem.threshold
            stored = np.where(beats, stored, np.array(problem.threshold).astype(stored.dtype))
            present = present if problem.no_winner == "first" else present & beats
        counts = present.sum(-1)
        is_short = counts < problem.min_count
        block = {"counts": counts}
        if problem.op in ("max", "min"):
            winners = _winners(exact(stored), present, largest=problem.op == "max")
            values = np.take_along_axis(stored, winners[..., None], -1)[..., 0]
            none = -1 if problem.no_winner == "none" else 0
            for name, labels in (("indices", taps.cells), ("argmax", taps.numbers)):
                place = np.arange(len(labels)), winners
                block[name] = np.where(is_short | taps.constant[place], none, labels[place])
        elif problem.op in ("quantile", "order_statistic"):
            values, lower, upper, fractions = quantiles(problem, stored, present)
            values = values.astype(stored.dtype) if problem.selects else values
            each, is_whole = np.arange(len(taps.cells)), is_short | (lower == upper)
            is_none = is_short | taps.constant[each, lower]
            block["indices"] = np.where(is_none, -1, taps.cells[each, lower])
            block["argmax"] = np.where(is_none, -1, taps.numbers[each, lower])
            block["upper"] = np.where(is_whole | taps.constant[each, upper], -1, taps.numbers[each, upper])
            block["fractions"] = np.where(is_whole, 0, fractions)
        elif problem.op == "mode":
            values = modes(stored, present)
        elif problem.op == "lp":
            sizes = np.where(present, np.abs(exact(stored).astype(np.float64)), 0)
            values, block["scales"], block["slopes"] = _norms(sizes, problem.p)
        elif problem.op in ("var", "std"):
            block |= _spreads(problem, exact(stored), present)
            values = block["out"]
        elif problem.op == "weighted_avg":
            weights = np.where(present, _weights(given, rows, taps), 0)
            terms = np.where(present, weights * exact(stored).astype(np.float64), 0)
            block["totals"], block["scales"] = terms.sum(-1), weights.sum(-1)
            values, is_short = block["totals"] / block["scales"], is_short | (block["scales"] == 0)
        elif problem.op in ("sum", "avg"):
            terms = np.where(present, summable(stored), 0)
            values = _totals(problem, terms, _divisors(problem, taps, counts))
        else:
            raise NotImplementedError(f"the reference has no window reduction {problem.op!r}")
        operands = {name: matrix[rows, outputs] for name, matrix in given.items() if problem.is_pooled(name)}
        block["out"] = _finished(problem, values, is_short, operands)
        for name, matrix in found.items():
            matrix[rows, outputs] = block[name].astype(matrix.dtype)
    for name, matrix in found.items():
        _write(problem, name, arrays[name], matrix)


def gradient(problem: PoolGradient, arrays: Arrays) -> None:
    given = _matrices(problem, arrays)
    dx = np.zeros(given["dx"].shape)
    for rows, outputs, taps, is_tied, shares in _ties(problem, given):
        terms = shares * exact(given["dy"][rows, outputs]).astype(np.float64)[..., None]
        places = np.arange(len(is_tied))[:, None, None] * given["dx"].shape[1] + taps.cells
        np.add.at(dx[rows].reshape(-1), places[is_tied], np.broadcast_to(terms, is_tied.shape)[is_tied])
    _write(problem, "dx", arrays["dx"], rounded(dx, problem.result))


def tangent(problem: PoolTangent, arrays: Arrays) -> None:
    given = _matrices(problem, arrays)
    dy = np.zeros(given["dy"].shape)
    for rows, outputs, taps, is_tied, shares in _ties(problem, given):
        terms = shares * exact(_listed(given["dx"][rows], taps)).astype(np.float64)
        dy[rows, outputs] = np.where(is_tied, terms, 0).sum(-1)
    _write(problem, "dy", arrays["dy"], rounded(dy, problem.result))


def _matrices(problem: WindowProblem, arrays: Arrays) -> dict[str, Array]:
    geometry, matrices = problem.geometry, {}
    for name, array in arrays.items():
        is_pooled = problem.is_pooled(name)
        shape = geometry.result_shape if is_pooled else geometry.shape
        lacking = range(geometry.batch, geometry.batch + len(shape) - array.ndim)
        full = np.broadcast_to(np.expand_dims(array, tuple(lacking)), shape)
        matrices[name] = as_rows(_with_every_axis(problem, name, full), geometry.axes)
    return matrices


def _with_every_axis(problem: WindowProblem, name: str, array: Array) -> Array:
    is_squeezed = problem.is_pooled(name) and not problem.geometry.keepdims
    return np.expand_dims(array, problem.geometry.axes) if is_squeezed else array


def _write(problem: WindowProblem, name: str, array: Array, matrix: Array) -> None:
    write_rows(_with_every_axis(problem, name, array), problem.geometry.axes, matrix)


def _listed(matrix: Array, taps: Taps) -> Array:
    if matrix.size == 0:  # no tap is present, and there is not even an element to stand in for one
        return np.zeros((len(matrix), *taps.cells.shape), matrix.dtype)
    return matrix[:, taps.cells] if len(matrix) == 1 else np.ascontiguousarray(matrix[:, taps.cells])


def _elements(problem: Pool, given: Arrays, rows: slice, taps: Taps) -> Array:
    stored = _listed(given["x"][rows], taps)
    if not problem.geometry.has_constant_edge:
        return stored
    return np.where(taps.constant, rounded(np.array([problem.cval]), problem.source), stored)


def _weights(given: Arrays, rows: slice, taps: Taps) -> Array:
    return np.where(taps.constant, 1, exact(_listed(given["weights"][rows], taps)).astype(np.float64))


def _present(problem: Pool, given: Arrays, rows: slice, taps: Taps) -> Array:
    present = np.broadcast_to(taps.present, (len(next(iter(given.values()))[rows]), *taps.present.shape))
    if "where" in given:
        present = present & ((_listed(given["where"][rows], taps) != 0) | taps.constant)
    if problem.skipna and "x" in given:
        present = present & ~np.isnan(exact(_elements(problem, given, rows, taps)))
    return present


def _winners(values: Array, present: Array, *, largest: bool) -> Array:
    """Each window's last NaN, or else its first extreme, as a place in its list."""
    is_nan = present & np.isnan(values)
    extreme, opposite = (np.fmax, np.fmin) if largest else (np.fmin, np.fmax)
    best = extreme.reduce(np.where(present, values, opposite.reduce(values, None)), -1, keepdims=True)
    last_nan = values.shape[-1] - 1 - is_nan[..., ::-1].argmax(-1)
    return np.asarray(np.where(is_nan.any(-1), last_nan, (present & (values == best)).argmax(-1)))


def _norms(sizes: Array, p: float) -> tuple[Array, Array, Array]:
    """Each window's norm, its largest magnitude, and the share of an element of that magnitude."""
    largest = sizes.max(-1)
    if p == math.inf:
        return largest, largest, np.ones_like(largest)
    is_regular = (largest > 0) & (largest < math.inf)
    totals = np.where(is_regular, ((sizes / largest[..., None]) ** p).sum(-1), 1)
    # With a small p the root can overflow where the norm does not. Its own fourth root cannot.
    root, part = totals ** (1 / p), totals ** (0.25 / p)
    norms = np.where(root < math.inf, largest * root, largest * part * part * part * part)
    return norms, largest, totals ** (1 / p - 1)


def _spreads(problem: Pool, x: Array, present: Array) -> dict[str, Array]:
    """In two passes, over the distances from each window's first element."""
    pivots, counts = np.take_along_axis(x, present.argmax(-1)[..., None], -1), present.sum(-1)
    pivots = np.where(counts[..., None] > 0, pivots, 0)
    gaps = np.where(present, distances(x, pivots), 0)
    offsets, freedom = gaps.sum(-1) / np.maximum(counts, 1), counts - problem.ddof
    variances = np.where(present, (gaps - offsets[..., None]) ** 2, 0).sum(-1) / freedom
    out = variances if problem.op == "var" else np.sqrt(variances)
    scales = freedom / 2 if problem.op == "var" else freedom * out
    return {"out": out, "pivots": pivots[..., 0], "offsets": offsets, "scales": scales}


def _divisors(problem: Pool, taps: Taps, counts: Array) -> Array:
    if problem.op != "avg":
        return np.array(1)
    if isinstance(problem.divisor, str):
        counted = {"valid": counts, "padded": taps.padded, "window": taps.whole}[problem.divisor]
        return np.asarray(np.maximum(counted, 1))
    is_count = problem.divisor == int(problem.divisor) and 0 < problem.divisor < 2**53
    return np.array(int(problem.divisor) if is_count else problem.divisor)


def _totals(problem: Pool, terms: Array, divisors: Array) -> Array:
    totals = terms.sum(-1)
    if problem.op == "avg" and not problem.source.is_float and divisors.dtype.kind == "i":
        if problem.result.is_float or problem.post:
            return quotients(totals, divisors, FLOAT64 if problem.post else problem.result)
        return divided(totals, divisors.astype(totals.dtype))
    return np.asarray(totals if problem.op == "sum" else totals.astype(np.float64) / divisors)


def _finished(problem: Pool, values: Array, is_short: Array, operands: Arrays) -> Array:
    fill = np.array([problem.fill_value])
    if not problem.post:
        keeps_bits = problem.selects and problem.source == problem.result and problem.result.is_float
        stored = values if keeps_bits else rounded(values, problem.result)
        return np.where(is_short, rounded(fill, problem.result), stored)
    is_integer_sum = problem.op == "sum" and not problem.source.is_float
    work = FLOAT64 if is_integer_sum else work_dtype(problem.source, problem.result)
    x = np.where(is_short, rounded(fill, work), rounded(values, work))
    arrays = (operands[f"post{number}"] for number in range(len(problem.post_arrays)))
    return rounded(apply_steps(problem.post, x, arrays, operands["out"], work), problem.result)


def _ties(problem: PoolDerivative, given: Arrays) -> Iterator[tuple[slice, slice, Taps, Array, Array]]:
    """For each block: which taps are tied to their outputs, and their shares."""
    forward = problem.pool
    for rows, outputs, taps in blocks(problem.geometry, len(given["dy"])):
        if forward.op in ("max", "min", "order_statistic"):
            is_winner = taps.numbers == given["argmax"][rows, outputs, None].astype(np.int64)
            yield rows, outputs, taps, taps.present & ~taps.constant & is_winner, np.array(1.0)
            continue
        if forward.op == "quantile":
            lower, upper, t = (given[name][rows, outputs, None] for name in forward.saved)
            is_lower, is_upper = (taps.numbers == each.astype(np.int64) for each in (lower, upper))
            is_tied = taps.present & ~taps.constant & (is_lower | is_upper)
            yield rows, outputs, taps, is_tied, np.where(is_upper, t, 1 - t)
            continue
        present = _present(forward, given, rows, taps)
        counts = present.sum(-1)
        if forward.op in ("sum", "avg"):
            shares = 1 / _divisors(forward, taps, counts)[..., None]
        elif forward.op in ("var", "std"):
            pivots, offsets, scales = (given[name][rows, outputs, None] for name in forward.records)
            deviations = distances(exact(_listed(given["x"][rows], taps)), pivots) - offsets
            shares = np.where(scales == 0, 0, deviations / scales)
        elif forward.op in ("weighted_avg", "avg_by_weights"):
            totals, scales = (given[name][rows, outputs, None].astype(np.float64) for name in forward.records)
            deviations = exact(_listed(given["x"][rows], taps)).astype(np.float64) - totals / scales
            own = _weights(given, rows, taps) if forward.op == "weighted_avg" else deviations
            shares, present = own / scales, present & (scales != 0)
        elif forward.op == "lp":
            x = exact(_listed(given["x"][rows], taps)).astype(np.float64)
            scales = exact(given["scales" if forward.record_dtype else "out"][rows, outputs, None])
            ratios = np.abs(x) / scales.astype(np.float64)
            powers = np.where(ratios < 1, 0, ratios) if forward.p == math.inf else ratios ** (forward.p - 1)
            powers = powers * given["slopes"][rows, outputs, None] if forward.record_dtype else powers
            shares = np.where((x == 0) | (scales == 0), 0, np.sign(x) * powers)
        else:
            raise NotImplementedError(f"the reference has no derivative of {forward.op!r}")
        yield rows, outputs, taps, present & ~taps.constant & (counts >= forward.min_count)[..., None], shares
