"""Optimisers in plain NumPy and float64, as their papers write them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from poolkit.backends.bad_indices import check_links
from poolkit.backends.reference.rounding import exact, rounded
from poolkit.backends.reference.table import Array, summed_terms
from poolkit.spec.update import Update


def solve(problem: Update, arrays: Mapping[str, Array]) -> None:
    check_links(problem.index_map, arrays)
    rows, g = summed_terms(problem, arrays)
    if not g.size:
        return
    at = {
        name: exact(arrays[name][rows]).astype(np.float64).reshape(len(rows), -1)
        for name in ("out", *problem.rule_inputs)
    }
    rate, name = at.pop("rate", problem.lr), problem.rule.name
    if name == "sgd":
        at["out"] -= rate * g
    elif name in ("adagrad", "rowwise_adagrad"):
        at["sum"] += g**2 if name == "adagrad" else np.mean(g**2, axis=1, keepdims=True)
        at["out"] -= rate * g / (np.sqrt(at["sum"]) + problem.eps)
    elif name == "adam":
        at["exp_avg"] = (1 - problem.decay1) * at["exp_avg"] + problem.decay1 * g
        at["exp_avg_sq"] = (1 - problem.decay2) * at["exp_avg_sq"] + problem.decay2 * g**2
        at["out"] -= rate * at["exp_avg"] / (np.sqrt(at["exp_avg_sq"]) + problem.eps)
    else:
        raise NotImplementedError(f"the reference has no rule {name!r}")
    for name, values in at.items():
        dtype = problem.result if name == "out" else problem.rule.state
        arrays[name][rows] = rounded(values, dtype).reshape(len(rows), *arrays[name].shape[1:])
