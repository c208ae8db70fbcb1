"""A call for each family of CPU kernels, at any length of the axis that it runs along."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from safety.cases import Case, OptimiserStep, Tangent

import poolkit as pk
from poolkit.spec.dtypes import DTYPES


class Family(NamedTuple):
    kernels: tuple[str, ...]  # the names that `explain` gives, at the usual length
    case: Callable[[int], Case]
    usual: int = 67
    is_vectorised: bool = True


def data(*shape, dtype="float32"):
    data_type = DTYPES[dtype]
    return np.random.default_rng(shape).integers(0, 9, shape).astype(data_type.numpy)


def ids(count, rows):
    """The first row and the last are both among them, and one is frequent."""
    drawn = np.random.default_rng(count).integers(0, rows, count)
    drawn[1::3], drawn[-1] = 0, rows - 1
    return drawn


def skewed_ids(count, rows):
    return ids(count, rows) // ids(count, 300).clip(1) ** 2


def pool(op, x, *, backward=False, **options):
    return Case(f"{op}_pool", {"x": x, **options}, ("x",) * backward)


def table(function, *wrt, **arguments):
    return Case(function, arguments, wrt)


def attention(heads, width):
    edges = {"ids": ids(60, 9), "segments": ids(60, 7), "weights": data(60, heads)}
    return table("segment_pool", "x", "weights", x=data(9, heads, width), **edges)


def optimiser_step(rule, rows, width, dtype="float32"):
    arguments = {
        "table": data(rows, width, dtype=dtype),
        "ids": skewed_ids(5000, rows),
        "rows": data(5000, width),
    }
    return OptimiserStep("scatter", arguments, rule=rule)


STEM = {"window": (3, 3), "stride": 2, "padding": 1}
WIDE = {"window": (13, 13), "stride": 1, "padding": 6}
DISK = {"footprint": np.hypot(*np.mgrid[-4:5, -4:5]) <= 4, "stride": 1, "padding": 4}
FAMILIES = {
    "rows": Family(("unrolled", "phases"), lambda n: pool("max", data(2, 5, n), backward=True, **STEM)),
    "channels": Family(
        ("pooling (inner)", "gradient (inner)"),
        lambda n: pool("avg", data(2, 5, 6, n), axes=(1, 2), backward=True, **STEM),
    ),
    "many planes": Family(
        ("unrolled", "phases"), lambda n: pool("max", data(40, 5, n), backward=True, **STEM)
    ),
    "stride 1": Family(
        ("unrolled",), lambda n: pool("avg", data(2, 9, n), window=(3, 3), stride=1, padding=1)
    ),
    "colour image": Family(
        ("unrolled",), lambda n: pool("max", data(4, n, 3, dtype="uint8"), axes=(0, 1), **STEM)
    ),
    "indices": Family(
        ("unrolled",), lambda n: pool("min", data(2, 3, n, dtype="float16"), return_indices=True, **STEM)
    ),
    "dilated": Family(
        ("looped",), lambda n: pool("sum", data(2, n + 70), window=(3,), stride=1, dilation=35)
    ),
    "whole rows": Family(("taps", "spread"), lambda n: pool("avg", data(19, n), axes=-1, backward=True)),
    "one long row": Family(("taps",), lambda n: pool("sum", data(300_000 + n), axes=0)),
    "masked and wrapped": Family(
        ("unrolled",),
        lambda n: pool(
            "avg", data(3, n, dtype="bfloat16"), where=data(n) > 2, edge="wrap", skipna=True, **STEM
        ),
    ),
    "post-ops": Family(
        ("unrolled",),
        lambda n: pool(
            "max",
            data(2, 4, 2 * n, dtype="float8_e4m3fn"),
            window=(2, 2),
            dtype="float32",
            post=[pk.post.add(data(n)), pk.post.gelu_erf(), pk.post.round()],
        ),
    ),
    "norm": Family(
        ("direct",), lambda n: pool("lp", data(2, 2 * n, dtype="float64"), window=(2,), p=3, backward=True)
    ),
    "variance": Family(("direct",), lambda n: pool("var", data(2, 2 * n), window=(2,), backward=True)),
    "long masked variance": Family(("taps",), lambda n: pool("var", data(300_000 + n), axes=0, skipna=True)),
    "large deviation": Family(("passes",), lambda n: pool("std", data(40, n), ddof=1, **WIDE)),
    "adaptive": Family(
        ("direct",), lambda n: pool("adaptive_max", data(7, n), size=3, axes=0, backward=True)
    ),
    "adaptive rows": Family(  # which end inside a vector
        ("spread",), lambda n: pool("adaptive_avg", data(4, n + 6), size=(4,), backward=True)
    ),
    "large maximum": Family(("passes", "scatter"), lambda n: pool("max", data(40, n), backward=True, **WIDE)),
    "large mean": Family(("passes",), lambda n: pool("avg", data(40, n), backward=True, **WIDE)),
    "rolling": Family(
        ("passes",), lambda n: pool("min", data(n + 300), window=101, stride=1, return_indices=True)
    ),
    "rolling mean": Family(
        ("series",), lambda n: pool("avg", data(2, n + 2200), window=(2100,), stride=1, padding="causal")
    ),
    "large in small planes": Family(
        ("planes", "scatter in planes"), lambda n: pool("max", data(n, 20, 20), backward=True, **WIDE)
    ),
    "sums in small planes": Family(
        ("short rows (pooling)", "short rows (gradient)"),
        lambda n: pool("avg", data(256 + n, 7, 9), backward=True, **STEM),
    ),
    "large and wrapped": Family(
        ("passes, then a fold",), lambda n: pool("sum", data(40, n + 60), edge="wrap", backward=True, **WIDE)
    ),
    "weights": Family(
        ("direct",), lambda n: pool("avg", data(5, n), weights=1 + data(n), backward=True, **STEM)
    ),
    "footprint": Family(("chords",), lambda n: pool("min", data(2, 12, n, dtype="uint8"), **DISK)),
    "footprint over channels": Family(
        ("chords",),
        lambda n: pool("avg", data(9, n, 3), axes=(0, 1), where=data(n, 1) > 2, backward=True, **DISK),
    ),
    "strided footprint": Family(
        ("chords", "direct gradient"),
        lambda n: pool("std", data(9, n), edge="reflect", backward=True, **DISK | {"stride": 2}),
    ),
    "footprint's tangent": Family(("chords",), lambda n: Tangent("lp_pool", {"x": data(9, n), **DISK})),
    "constant edge": Family(
        ("unrolled",), lambda n: pool("avg", data(5, n), edge="constant", cval=2, **STEM)
    ),
    "winners beside a constant": Family(
        ("chords", "scatter"),
        lambda n: pool("max", data(40, n), edge="constant", cval=8, backward=True, **WIDE),
    ),
    "rolling median": Family(
        ("sorted windows",), lambda n: pool("median", data(n + 3000), window=40, stride=1, padding="causal")
    ),
    "large median of bytes": Family(
        ("histograms",), lambda n: pool("median", data(40, n, dtype="uint8"), **WIDE)
    ),
    "large median": Family(("ranks by columns",), lambda n: pool("median", data(40, n), skipna=True, **WIDE)),
    "median over a disk": Family(
        ("ranks by chords",),
        lambda n: pool(
            "median", data(30, n), footprint=np.hypot(*np.ogrid[-7:8, -7:8]) <= 7, stride=1, padding=7
        ),
    ),
    "long quantile": Family(
        ("ranks by chords",),
        lambda n: pool("quantile", data(n + 900, dtype="float64"), window=301, stride=1, q=0.1),
    ),
    "small median": Family(
        ("selection network",), lambda n: pool("median", data(5, n, dtype="uint8"), **STEM | {"stride": 1})
    ),
    "short rolling median": Family(
        ("sorted runs",), lambda n: pool("median", data(n), window=9, stride=1, padding=4, skipna=True)
    ),
    "strided quantile": Family(
        ("sorted taps", "phases"), lambda n: pool("quantile", data(5, n), q=0.3, backward=True, **STEM)
    ),
    "label pyramid": Family(
        ("sorted taps",), lambda n: pool("mode", data(2, 2, 2 * n, dtype="uint32"), window=(2, 2, 2))
    ),
    "median of rows": Family(("bisected taps",), lambda n: pool("median", data(n, 70), axes=1)),
    "median of all": Family(
        ("radix selection",), lambda n: pool("median", data(40_000 + n), axes=0), is_vectorised=False
    ),
    "median's tangent": Family(("direct",), lambda n: Tangent("median_pool", {"x": data(5, n), **STEM})),
    "tangent": Family(("direct",), lambda n: Tangent("max_pool", {"x": data(2, 5, n), **STEM})),
    "unpool": Family(
        ("unpool", "unpool_gradient"),
        lambda n: table("unpool", "values", values=data(n), indices=ids(n, 2 * n), size=2 * n),
        is_vectorised=False,
    ),
    "gather rows": Family(("copy rows",), lambda n: table("gather", table=data(9, n), ids=ids(40, 9))),
    "gather elements": Family(
        ("copy rows",), lambda n: table("gather", table=data(50), ids=ids(n, 50)), is_vectorised=False
    ),
    "gather and add": Family(
        ("gather",),
        lambda n: table("gather", table=data(9, n), ids=ids(20, 9), out=data(20, n), accumulate=True),
    ),
    "bags": Family(
        ("bags", "grouped scatter", "row products"),
        lambda n: table(
            "gather_pool",
            *("table", "weights"),
            table=data(9, n),
            ids=ids(9000, 9),
            offsets=np.array([0, 3, 3, 40, 9000]),
            weights=data(9000),
        ),
    ),
    "weighted mean": Family(
        ("bags", "grouped scatter", "row products"),
        lambda n: table(
            "gather_pool",
            *("table", "weights"),
            table=data(9, n),
            ids=ids(700, 9),
            offsets=np.array([0, 3, 3, 40, 700]),
            reduce="mean",
            weights=1 + abs(data(700)),
        ),
    ),
    "heads": Family(("grouped scatter", "row products"), lambda n: attention(3, n)),
    "heads of whole vectors": Family(("grouped scatter", "row products"), lambda n: attention(n // 2, 16)),
    "softmax": Family(
        ("grouped scatter", "copy rows"),
        lambda n: table("segment_softmax", "x", x=data(50, n), segments=ids(50, 7)),
    ),
    "softmax of runs": Family(
        ("bags", "copy rows"),
        lambda n: table("segment_softmax", x=data(50, n), offsets=np.array([0, 3, 3, 50])),
    ),
    "scatter": Family(
        ("grouped scatter",),
        lambda n: table("scatter", table=data(20_000, n), ids=ids(9000, 20_000), rows=data(9000, n)),
    ),
    "skewed scatter": Family(
        ("grouped scatter",),
        lambda n: table("scatter", table=data(20_000, n), ids=skewed_ids(9000, 20_000), rows=data(9000, n)),
    ),
    "adam": Family(("grouped scatter",), lambda n: optimiser_step("adam", 9000, n)),
    "row-wise adagrad": Family(
        ("grouped scatter",), lambda n: optimiser_step("rowwise_adagrad", 9000, 3 * n, "bfloat16")
    ),
    "short scatter": Family(
        ("grouped scatter",),
        lambda n: table("scatter", table=data(300, n), ids=ids(20, 300), rows=data(20, n)),
    ),
    "small table": Family(  # with fewer rows than slots
        ("grouped scatter",),
        lambda n: table("scatter", table=data(300, 5), ids=ids(40_000 + n, 300), rows=data(40_000 + n, 5)),
        is_vectorised=False,
    ),
    "private copies": Family(
        ("grouped scatter",),
        lambda n: table("scatter", table=data(n, 3), ids=ids(40_000 + n, n), rows=data(40_000 + n, 3)),
    ),
    "variance of segments": Family(
        ("grouped scatter", "gather"),
        lambda n: table(
            "segment_pool", "x", x=data(600, n), segments=ids(600, 7), reduce="var", where=data(n) > 1
        ),
    ),
    "median of segments": Family(
        ("medians", "gather"),
        lambda n: table("segment_pool", "x", x=data(400, n), segments=ids(400, 9), reduce="median"),
    ),
    "median of long bags": Family(
        ("medians",),
        lambda n: table(
            "gather_pool",
            table=data(70_000 + n),
            ids=None,
            offsets=np.array([0, 0, n, 70_000 + n]),
            reduce="median",
        ),
        is_vectorised=False,
    ),
    "segments": Family(
        ("grouped scatter",),
        lambda n: table(
            "segment_pool", x=data(50, n), segments=ids(50, 7), reduce="max", return_indices=True
        ),
    ),
}
