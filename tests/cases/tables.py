"""Seeded random table calls, and the comparison of a back end with the reference on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import poolkit as pk
from poolkit.spec.dtypes import DTYPES

OPERATIONS = ("gather", "scatter", "gather_pool", "segment_pool")
STATISTICS = ("var", "std", "median", "logsumexp")
ID_TYPES = ("int64", "int64", "int32", "int16", "uint64", "uint16")
WIDTHS = ((), (1,), (3,), (7,), (8,), (9,), (2, 5), (33,), (100,), (129,), (300,), (2100,))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def rearranged(rng, array):
    """The same values behind other strides: permuted, reversed, or with gaps."""
    if rng.random() < 0.6 or array.ndim == 0:
        return array
    order = rng.permutation(array.ndim)
    steps = [pick(rng, (1, 1, 2, -1)) for _ in order]
    memory = np.zeros(
        [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype
    )
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


def values(rng, shape, dtype, *, nan=False):
    """Small whole numbers: their sums are exact in any order, and ties are common."""
    data_type = DTYPES[dtype]
    array = rng.integers(max(-4, data_type.lowest), min(4, data_type.highest) + 1, shape).astype(
        data_type.numpy
    )
    if nan and data_type.is_float:
        array = np.where(rng.random(shape) < 0.1, np.array(np.nan, data_type.numpy), array)
    return rearranged(rng, np.asarray(array))


def draw_ids(rng, shape, rows, invalid):
    dtype = np.dtype(pick(rng, ID_TYPES))
    ids = rng.zipf(1.3, shape) % rows if rng.random() < 0.5 else rng.integers(0, rows, shape)
    if invalid == "skip":
        ids = np.where(rng.random(shape) < 0.2, rng.choice([-1, rows, -rows - 3], shape), ids)
    elif invalid == "wrap" and dtype.kind == "i":
        ids = ids - rows * (rng.random(shape) < 0.5)
    return rearranged(rng, np.asarray(ids).astype(dtype))


def draw_offsets(rng, count):
    cuts = np.sort(rng.integers(0, count + 1, pick(rng, (0, 1, 5, 40))))
    return rearranged(rng, np.array([0, *cuts, count], pick(rng, ("int64", "int32"))))


@dataclass
class Case:
    op: Callable[..., Any]
    arguments: dict[str, Any]
    wrt: tuple[str, ...]

    def __repr__(self):
        def brief(value):
            return f"{value.dtype}{value.shape}/{value.strides}" if hasattr(value, "strides") else repr(value)

        arguments = ", ".join(f"{name}={brief(each)}" for name, each in self.arguments.items())
        return f"{self.op.__name__}({arguments})"

    def run(self):
        """All that the call returns, as a list. The arrays that it writes are put back afterwards."""
        written = self.arguments.get("table" if self.op is pk.scatter else "out")
        before = None if written is None else written.copy()
        result = self.op(**self.arguments)
        results = [np.array(each) for each in (result if isinstance(result, tuple) else [result])]
        if written is not None:
            written[...] = before
        return results

    def gradients(self):
        result, backward = pk.vjp(self.op, wrt=self.wrt, **self.arguments)
        result = result[0] if isinstance(result, tuple) else result
        dtype = result.dtype.name if DTYPES[result.dtype.name].is_float else "float32"
        return [result, *backward(values(np.random.default_rng(0), result.shape, dtype))]


def random_case(seed, operation, dtype="float32", *, count=None, inner=None) -> Case:
    rng = np.random.default_rng([seed, OPERATIONS.index(operation)])
    inner = pick(rng, WIDTHS) if inner is None else inner
    outer = pick(rng, ((), (), (), (3,), (19,), (2, 3))) if np.prod(inner) < 50 else ()
    if count is None:
        count = pick(rng, (0, 1, 6, 40, 40, 700, 700, 5000) if np.prod(inner + outer) < 400 else (1, 40, 600))
    rows, invalid = pick(rng, (1, 5, 37, 600)), pick(rng, ("raise", "skip", "wrap"))
    reduce = pick(rng, ("sum", "sum", "max", "min", "set" if operation == "scatter" else "mean"))
    shape = pick(rng, ((count,), (count,), (count // 3, 3), (2, count // 2)))
    has_nan = rng.random() < 0.3
    other_type = dtype if rng.random() < 0.8 else pick(rng, tuple(DTYPES))

    def array(*middle, dtype=dtype):
        return values(rng, (*outer, *middle, *inner), dtype, nan=has_nan)

    arguments: dict[str, Any] = {"axis": len(outer), "invalid": invalid}
    if operation == "gather":
        arguments |= {"table": array(rows), "ids": draw_ids(rng, shape, rows, invalid)}
        if rng.random() < 0.4:
            arguments |= {"out": array(*shape, dtype=other_type), "accumulate": rng.random() < 0.6}
        return Case(pk.gather, arguments, ("table",))

    if operation == "scatter":
        sources = shape
        if rng.random() < 0.3:
            shape, arguments["offsets"] = (count,), draw_offsets(rng, count)
            sources = (len(arguments["offsets"]) - 1,)
        arguments |= {"table": array(rows), "ids": draw_ids(rng, shape, rows, invalid)}
        arguments |= {"rows": array(*sources, dtype=other_type), "scale": pick(rng, (1, 1, 2, -0.5))}
        wrt: tuple[str, ...] = ("table", "rows")
    else:
        wrt = ("table",) if operation == "gather_pool" else ("x",)
        has_ids = rng.random() < (0.8 if operation == "gather_pool" else 0.5)
        if operation == "segment_pool" or not has_ids:
            shape = (count,)
        arguments[wrt[0]] = array(rows if has_ids else count)
        arguments["ids"] = draw_ids(rng, shape, rows, invalid) if has_ids else None
        targets = shape[0]
        if operation == "segment_pool":
            targets = pick(rng, (1, 9, 300))
            arguments |= {"segments": draw_ids(rng, shape, targets, invalid), "count": targets}
        elif len(shape) == 1:
            arguments["offsets"] = draw_offsets(rng, count)
            targets = len(arguments["offsets"]) - 1
        arguments |= {"skipna": rng.random() < 0.3, "fill": pick(rng, (0, 1, None))}
        arguments["return_indices"] = reduce in ("max", "min") and rng.random() < 0.5
        if rng.random() < 0.3:
            arguments["out"] = array(targets, dtype=other_type)
    if reduce not in ("max", "min") and rng.random() < 0.4:
        arguments["weights"] = values(rng, shape, pick(rng, (dtype, "float32")))
        if reduce == "mean":
            arguments["divisor"] = pick(rng, ("weights", "weights", "count"))
        is_rounded = "out" in arguments and not DTYPES[other_type].is_float
        if not (is_rounded and arguments.get("divisor") == "weights"):
            wrt += ("weights",)
    return Case(getattr(pk, operation), arguments | {"reduce": reduce}, wrt)


def statistic_case(seed, dtype="float32", **sizes) -> Case:
    """Of bags or segments: a statistic, or any reduction under a mask."""
    rng = np.random.default_rng([seed, len(OPERATIONS)])
    case = random_case(seed, pick(rng, ("gather_pool", "segment_pool")), dtype, **sizes)
    arguments, is_statistic = case.arguments, rng.random() < 0.75
    if is_statistic:
        arguments |= {"reduce": pick(rng, (*STATISTICS, "median")), "weights": None, "return_indices": False}
        arguments["ddof"] = pick(rng, (0, 1, 3)) if arguments["reduce"] in ("var", "std") else 0
        case.wrt = case.wrt[:1]
    if not is_statistic or rng.random() < 0.3:
        shape = [size if rng.random() < 0.8 else 1 for size in arguments[case.wrt[0]].shape]
        arguments["where"] = rearranged(
            rng, (rng.random(shape) < 0.6).astype(pick(rng, (bool, bool, "int32")))
        )
    return case


def assert_matches_reference(case: Case, *, gradients: bool = False) -> None:
    compute = case.gradients if gradients else case.run
    found = compute()
    with pk.use_backend("reference"):
        expected = compute()
    for result, truth in zip(found, expected, strict=True):
        assert (result.shape, result.dtype) == (truth.shape, truth.dtype), case
        dtype = DTYPES[truth.dtype.name]
        # Only a mean or a statistic can round, and its gradient then sums rounded terms.
        tolerance = 0.0
        reduce = case.arguments.get("reduce")
        if reduce in ("mean", "var", "std", "logsumexp") and dtype.is_float:
            tolerance = max(2.0**-dtype.mantissa, 2e-5)
        slack = reduce in ("var", "std", "logsumexp") and not dtype.is_float  # a half may round either way
        truth = truth.astype(np.float64)
        size = np.abs(truth[np.isfinite(truth)]).max(initial=4)
        np.testing.assert_allclose(
            result.astype(np.float64), truth, tolerance, tolerance * size + slack, err_msg=repr(case)
        )
