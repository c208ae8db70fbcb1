"""What JAX and Dask have in common: their arrays cannot be written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from poolkit.spec.problem import Problem
from poolkit.spec.table import GatherScatter


def check_out(problem: Problem, out: Any, framework: str) -> None:
    """Accept only a scatter's table, whose new contents are returned."""
    if out is None:
        return
    if not (isinstance(problem, GatherScatter) and problem.accumulates and not problem.into):
        raise TypeError(f"out= cannot be used with {framework} arrays, which are immutable. Use the result.")
    if isinstance(out, np.ndarray):
        raise TypeError(
            f"a NumPy table cannot be updated in place from {framework} arrays. "
            f"Convert the table to {framework} and use the result, or convert the other arrays to NumPy."
        )
