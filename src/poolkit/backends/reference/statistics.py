"""The variance, deviation, log-sum-exp and median of one bag, in plain NumPy, and their derivatives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolkit.backends.reference.rounding import distances, divided, exact, quotients, rounded
from poolkit.spec.table import GatherScatter

Array = NDArray[Any]


def of(problem: GatherScatter, x: Array, present: Array, numbers: Array) -> dict[str, Array]:
    """The result and the records, from (links, columns) matrices in which every column has an element."""
    if problem.op == "median":
        return _median(problem, x, present, numbers)
    if problem.op == "logsumexp":
        x = np.where(present, x.astype(np.float64), -np.inf)
        peaks = x.max(axis=0)
        masses = np.where(present, _decay(x, peaks), 0).sum(axis=0)
        return {"out": rounded(peaks + np.log(masses), problem.result), "peaks": peaks, "masses": masses}
    if problem.op not in ("var", "std"):
        raise NotImplementedError(f"the reference has no table reduction {problem.op!r}")
    counts = present.sum(axis=0)
    pivots = x[present.argmax(axis=0), np.arange(x.shape[1])].astype(problem.record_dtypes["pivots"].numpy)
    gaps = np.where(present, distances(x, pivots), 0)
    residues, freedom = gaps.sum(axis=0) / counts, counts - problem.ddof
    out = np.where(present, (gaps - residues) ** 2, 0).sum(axis=0) / np.where(freedom > 0, freedom, np.nan)
    out, scales = (out, freedom / 2) if problem.op == "var" else (np.sqrt(out), freedom * np.sqrt(out))
    scales = np.where(freedom > 0, scales, 0)
    return {"out": rounded(out, problem.result), "pivots": pivots, "residues": residues, "scales": scales}


def shared(op: str, terms: Array, read: Mapping[str, Array], numbers: Array) -> Array:
    """Each link's terms times its shares, given the records and the elements "x" at its ends."""
    if op == "median":
        halves = (read["lower"] == numbers).astype(int) + (read["upper"] == numbers)
        return np.where(halves > 0, terms * (halves / 2), 0)
    x = exact(read["x"])
    if op == "logsumexp":
        return np.asarray(terms * _decay(x.astype(read["peaks"].dtype), read["peaks"]) / read["masses"])
    shares = (distances(x, read["pivots"]) - read["residues"]) / read["scales"]
    return np.where(read["scales"] == 0, 0, terms * shares)


def _decay(x: Array, peaks: Array) -> Array:
    return np.asarray(np.exp(np.where(x == peaks, 0, x.astype(np.float64) - peaks)))


def _median(problem: GatherScatter, x: Array, present: Array, numbers: Array) -> dict[str, Array]:
    order, counts = np.lexsort((x, ~present), axis=0), present.sum(axis=0)
    columns = np.arange(x.shape[1])
    has_nan = (present & (x != x)).any(axis=0)  # they sort last, and the last takes the gradient
    lower, upper = (
        order[np.where(has_nan, counts - 1, n), columns] for n in ((counts - 1) // 2, counts // 2)
    )
    low, high = (
        x[each, columns].astype(np.float64 if x.dtype.kind == "f" else object) for each in (lower, upper)
    )
    if x.dtype.kind == "f":
        middle = np.where(np.isinf(low + high), low / 2 + high / 2, (low + high) / 2)
    elif problem.result.is_float:
        middle = quotients(low + high, np.array(2), problem.result)
    else:
        middle = divided(low + high, np.array(2, object))
    return {"out": rounded(middle, problem.result), "lower": numbers[lower], "upper": numbers[upper]}
