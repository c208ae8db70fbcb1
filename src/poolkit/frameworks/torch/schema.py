"""The saved form of a problem: JSON text, with its symbolic sizes in a list beside it.

`torch.export` files hold this text, so every string below is permanent. The classes and the keywords are
private, and may be renamed freely.

- To add a problem, a field or a word, add it to `_RECORDS`. A new field's default is what older text means.
- To change what existing text means, raise `VERSION` and upgrade the older text, as `_from_version_1` does.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import DTYPES, DType
from poolkit.spec.footprint import Footprint
from poolkit.spec.geometry import Geometry
from poolkit.spec.index_map import Bags, Identity, Ids, IndexMap
from poolkit.spec.post import PostStep
from poolkit.spec.problem import ArraySpec, Problem
from poolkit.spec.table import Dot, GatherScatter, MaskOrDivisor
from poolkit.spec.unpool import Unpool, UnpoolGradient
from poolkit.spec.window import Pool, PoolGradient, PoolTangent

VERSION = 2


class _Field(NamedTuple):
    key: str
    default: Any = ...  # what text without the key means; `...` if it must be there
    words: Mapping[str, str] | None = None  # the strings that it may hold: saved word -> ours


def _words(*same: str, **ours: str) -> dict[str, str]:
    return {word: word for word in same} | ours


def _fields(**fields: _Field | str) -> dict[str, _Field]:
    return {name: _Field(field) if isinstance(field, str) else field for name, field in fields.items()}


_STATISTICS = ("var", "std", "median", "logsumexp")
_CHECK = _Field("check", "wait", _words("wait", "trap", "none"))
_POOL_DERIVATIVE = _fields(pool="pool", seed="seed", result="result")
_UNPOOL = _fields(
    shape="shape",
    axes="axes",
    size="size",
    reduce=_Field("reduction", words=_words("set", "sum")),
    dtype="dtype",
    index="index",
    check=_CHECK,
)
_RECORDS: dict[str, tuple[type, dict[str, _Field]]] = {
    "array": (ArraySpec, _fields(shape="shape", dtype="dtype")),
    "axis": (
        Axis,
        _fields(
            size="size",
            window="window",
            stride="stride",
            outputs="outputs",
            dilation=_Field("dilation", 1),
            before=_Field("before", 0),
            after=_Field("after", 0),
            edge=_Field("edge", "omit", _words("omit", "constant", "wrap", "reflect", "mirror", "nearest")),
            adaptive=_Field("adaptive", False),
        ),
    ),
    "geometry": (
        Geometry,
        _fields(
            shape="shape",
            axes="axes",
            windows="windows",
            keepdims=_Field("keepdims", True),
            batch=_Field("batch", 0),
            footprint=_Field("footprint", None),
        ),
    ),
    "footprint": (Footprint, _fields(shape="shape", cells="cells")),
    "post_op": (PostStep, _fields(name="name", constants=_Field("constants", []))),
    "pool": (
        Pool,
        _fields(
            geometry="geometry",
            op=_Field(
                "reduction",
                words=_words(
                    "max",
                    "min",
                    "sum",
                    "avg",
                    "weighted_avg",
                    "avg_by_weights",
                    "lp",
                    "var",
                    "std",
                    "quantile",
                    "order_statistic",
                    "mode",
                ),
            ),
            source="source",
            result="result",
            divisor=_Field("divisor", "valid", _words("valid", "padded", "window")),
            p=_Field("p", 2.0),
            where=_Field("where", None),
            skipna=_Field("skipna", False),
            min_count=_Field("min_count", 1),
            fill=_Field("fill", None),
            post=_Field("post", []),
            post_arrays=_Field("post_arrays", []),
            indices=_Field("indices", None),
            argmax=_Field("argmax_taps", None),
            counts=_Field("counts", None),
            threshold=_Field("threshold", None),
            no_winner=_Field("no_winner", "none", _words("none", "zero", "first")),
            record_dtype=_Field("slopes", None),
            ddof=_Field("ddof", 0),
            cval=_Field("cval", 0),
            weights=_Field("weights", None),
            q=_Field("q", 0.5),
            method=_Field("method", "linear", _words("linear", "lower", "higher", "nearest", "midpoint")),
        ),
    ),
    "pool_gradient": (PoolGradient, _POOL_DERIVATIVE),
    "pool_tangent": (PoolTangent, _POOL_DERIVATIVE),
    "unpool": (Unpool, _UNPOOL),
    "unpool_gradient": (UnpoolGradient, _UNPOOL),
    "identity": (Identity, {}),
    "ids": (
        Ids,
        _fields(
            name="name",
            dtype="dtype",
            rows="rows",
            invalid=_Field("invalid", "raise", _words("raise", "skip", "wrap")),
            ignored=_Field("ignored", None),
            frozen=_Field("frozen", None),
        ),
    ),
    "bags": (Bags, _fields(rows="rows", dtype=_Field("dtype", None), open_ended=_Field("open_ended", False))),
    "index_map": (
        IndexMap,
        _fields(
            shape="shape",
            source="source",
            target="target",
            outer=_Field("outer", []),
            inner=_Field("inner", []),
            batch=_Field("batch", []),
            head_axes=_Field("head_axes", 0),
            check=_CHECK,
        ),
    ),
    "factor": (
        MaskOrDivisor,
        _fields(
            name=_Field(
                "name",
                words=_words(
                    *("where", "hidden", "elements", "pivots", "residues", "scales"),
                    *("peaks", "masses", "lower", "upper"),
                    winner_mask="winners",
                    kept_mask="kept",
                    nan_mask="not_nan",
                    divisor="counts",
                    mean="means",
                ),
            ),
            side=_Field("side", words=_words("source", "target")),
            dtype="dtype",
            per_row=_Field("per_row", False),
            statistic=_Field("statistic", "", _words("", *_STATISTICS)),
        ),
    ),
    "gather_scatter": (
        GatherScatter,
        _fields(
            index_map="index_map",
            op=_Field("reduction", words=_words("sum", "mean", "max", "min", "set", *_STATISTICS)),
            source="source",
            result="result",
            weights=_Field("weights", None),
            scale=_Field("scale", 1),
            accumulates=_Field("accumulates", False),
            skipna=_Field("skipna", False),
            fill=_Field("fill", 0),
            factors=_Field("factors", []),
            indices=_Field("indices", False),
            winners=_Field("winners", False),
            counts=_Field("counts", False),
            into=_Field("into", False),
            divisor=_Field("divisor", "count", words=_words("count", "weights")),
            ddof=_Field("ddof", 0),
            records=_Field("records", False),
        ),
    ),
    "row_dot": (
        Dot,
        _fields(
            index_map="index_map",
            source="source",
            target="target",
            result="result",
            scale=_Field("scale", 1),
            factors=_Field("factors", []),
        ),
    ),
}
_KINDS = {cls: kind for kind, (cls, _) in _RECORDS.items()}


def encode(problem: Problem) -> tuple[str, list[Any]]:
    sizes: list[Any] = []

    def saved(value: Any, words: Mapping[str, str] | None = None) -> Any:
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"is": "size", "number": len(sizes) - 1}
        if isinstance(value, DType):
            return {"is": "dtype", "name": value.name}
        if isinstance(value, bytes):
            return {"is": "bytes", "hex": value.hex()}
        if kind := _KINDS.get(type(value)):
            record = {"is": kind}
            for name, field in _RECORDS[kind][1].items():
                entry = saved(getattr(value, name), field.words)
                if repr(entry) != repr(field.default):  # as text, which tells -0.0 from 0
                    record[field.key] = entry
            return record
        if isinstance(value, tuple):
            return [saved(entry) for entry in value]
        if words and isinstance(value, str):
            return {ours: word for word, ours in words.items()}[value]
        return value

    text = json.dumps({"version": VERSION} | saved(problem), separators=(",", ":"))
    # Double quotes do not survive every code generator that a graph passes through.
    return text.replace('"', "`"), sizes


def decode(text: str, sizes: Sequence[Any]) -> Problem:
    """Builds poolkit's own descriptions and nothing else, whatever the text says."""

    def built(value: Any, words: Mapping[str, str] | None = None) -> Any:
        if isinstance(value, list):
            return tuple(map(built, value))
        if words and isinstance(value, str):
            return _look_up(words, value)
        if not isinstance(value, dict):
            return value
        kind = value.pop("is")
        if kind == "size":
            return sizes[value["number"]]
        if kind == "bytes":
            return bytes.fromhex(value["hex"])
        if kind == "dtype":
            return _look_up(DTYPES, value["name"])
        cls, fields = _look_up(_RECORDS, kind)
        entries = {name: value.pop(field.key, field.default) for name, field in fields.items()}
        if value:
            raise _too_new(f"uses {next(iter(value))!r}")
        if absent := [fields[name].key for name, entry in entries.items() if entry is ...]:
            raise ValueError(f"this program is damaged: its {kind} has no {absent[0]}. Export it again.")
        part = cls(**{name: built(entry, fields[name].words) for name, entry in entries.items()})
        # Over a symbolic length the longest adaptive window was only bounded. Now it may be known.
        return Axis.spanning(part.size, part.outputs) if isinstance(part, Axis) and part.adaptive else part

    record = json.loads(text.replace("`", '"'))
    version = record.pop("version", 1)
    if version not in range(1, VERSION + 1):
        raise _too_new(f"is in format {version}")
    problem: Problem = built(_from_version_1(record) if version == 1 else record)
    return problem


def _look_up(known: Mapping[str, Any], word: str) -> Any:
    if word not in known:
        raise _too_new(f"uses {word!r}")
    return known[word]


def _too_new(reason: str) -> ValueError:
    return ValueError(
        f"this program was saved by a newer poolkit: it {reason}, which this one (format {VERSION}) "
        "cannot read. Upgrade poolkit, or export the program again."
    )


_VERSION_1_KINDS = {
    "size": "size",
    "element": "dtype",
    "ArraySpec": "array",
    "Axis": "axis",
    "Geometry": "geometry",
    "PostStep": "post_op",
    "Pool": "pool",
    "PoolGradient": "pool_gradient",
    "PoolTangent": "pool_tangent",
    "Unpool": "unpool",
    "UnpoolGradient": "unpool_gradient",
    "Own": "identity",
    "Ids": "ids",
    "Bags": "bags",
    "Links": "index_map",
    "Share": "factor",
    "Fold": "gather_scatter",
    "Dot": "row_dot",
}
_VERSION_1_KEYS = {
    "element": "dtype",
    "op": "reduction",
    "reduce": "reduction",
    "codes": "argmax_taps",
    "beyond": "threshold",
    "missing": "no_winner",
    "links": "index_map",
    "shares": "factors",
}
_VERSION_1_FACTORS = {
    "winners": "winner_mask",
    "kept": "kept_mask",
    "numbers": "nan_mask",
    "counts": "divisor",
}


def _from_version_1(value: Any) -> Any:
    """The same text in version 2's words, with the defaults of version 1 spelled out."""
    if isinstance(value, list):
        return [_from_version_1(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    record = {_VERSION_1_KEYS.get(key, key): _from_version_1(entry) for key, entry in value.items()}
    kind = record["is"] = _look_up(_VERSION_1_KINDS, record["is"])
    if kind == "factor":
        record["name"] = _VERSION_1_FACTORS[record["name"]]
    if kind == "pool" and record["fill"] is None:
        result, reduction = DTYPES[record["result"]["name"]], record["reduction"]
        if result.is_float and (record["skipna"] or record["min_count"] not in (0, 1)):
            record["fill"] = math.nan
        else:
            record["fill"] = result.extreme(high=reduction == "min") if reduction in ("max", "min") else 0
    return record
