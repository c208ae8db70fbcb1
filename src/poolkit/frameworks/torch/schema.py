"""The saved form of a problem: JSON text, with its symbolic sizes in a list beside it.

`torch.export` files hold this text, so what it calls each kind, field and word is permanent.

- Add a problem or a field to `_RECORDS`, and a word to `_WORDS`. A field's default is what older text means.
- To rename a field or a factor in the code, give its saved name in `_KEYS` or `_FACTORS`.
- To change what existing text means, raise `VERSION` and upgrade the older text, as `_from_version_1` does.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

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


def _fields(required: str, **defaults: Any) -> dict[str, Any]:
    """What text without each field means, or `...` if it must be there."""
    return dict.fromkeys(required.split(), ...) | defaults


_POOL = _fields(
    "geometry op source result",
    divisor="valid",
    p=2.0,
    where=None,
    skipna=False,
    min_count=1,
    fill=None,
    post=[],
    post_arrays=[],
    indices=None,
    argmax=None,
    counts=None,
    threshold=None,
    no_winner="none",
    record_dtype=None,
    ddof=0,
    cval=0,
    weights=None,
    q=0.5,
    method="linear",
)
_TABLE = _fields(
    "index_map op source result",
    weights=None,
    scale=1,
    accumulates=False,
    skipna=False,
    fill=0,
    factors=[],
    indices=False,
    winners=False,
    counts=False,
    into=False,
    divisor="count",
    ddof=0,
    records=False,
)
_AXIS = _fields("size window stride outputs", dilation=1, before=0, after=0, edge="omit", adaptive=False)
_LINKS = _fields("shape source target", outer=[], inner=[], batch=[], head_axes=0, check="wait")
_UNPOOL = _fields("shape axes size reduce dtype index", check="wait")
_RECORDS: dict[str, tuple[type, dict[str, Any]]] = {
    "array": (ArraySpec, _fields("shape dtype")),
    "axis": (Axis, _AXIS),
    "geometry": (Geometry, _fields("shape axes windows", keepdims=True, batch=0, footprint=None)),
    "footprint": (Footprint, _fields("shape cells")),
    "post_op": (PostStep, _fields("name", constants=[])),
    "pool": (Pool, _POOL),
    "pool_gradient": (PoolGradient, _fields("pool seed result")),
    "pool_tangent": (PoolTangent, _fields("pool seed result")),
    "unpool": (Unpool, _UNPOOL),
    "unpool_gradient": (UnpoolGradient, _UNPOOL),
    "identity": (Identity, {}),
    "ids": (Ids, _fields("name dtype rows", invalid="raise", ignored=None, frozen=None)),
    "bags": (Bags, _fields("rows", dtype=None, open_ended=False)),
    "index_map": (IndexMap, _LINKS),
    "factor": (MaskOrDivisor, _fields("name side dtype", per_row=False, statistic="")),
    "gather_scatter": (GatherScatter, _TABLE),
    "row_dot": (Dot, _fields("index_map source target result", scale=1, factors=[])),
}
_KEYS = {"op": "reduction", "reduce": "reduction", "argmax": "argmax_taps", "record_dtype": "slopes"}
# The strings that a field may hold, by its name in one kind or in all.
_WORDS = {
    "check": "wait trap none",
    "reduce": "set sum",
    "edge": "omit constant wrap reflect mirror nearest",
    "pool.op": "max min sum avg weighted_avg avg_by_weights lp var std quantile order_statistic mode",
    "pool.divisor": "valid padded window",
    "no_winner": "none zero first",
    "method": "linear lower higher nearest midpoint",
    "invalid": "raise skip wrap",
    "factor.name": "where hidden elements pivots residues scales peaks masses lower upper "
    "winner_mask kept_mask nan_mask divisor mean",
    "side": "source target",
    "statistic": " var std median logsumexp",  # the first is empty
    "gather_scatter.op": "sum mean max min set var std median logsumexp",
    "gather_scatter.divisor": "count weights",
}
_FACTORS = {
    "winner_mask": "winners",
    "kept_mask": "kept",
    "nan_mask": "not_nan",
    "divisor": "counts",
    "mean": "means",
}
_KINDS = {cls: kind for kind, (cls, _) in _RECORDS.items()}


def _words(kind: str, field: str) -> dict[str, str] | None:
    """From each saved word to ours. None if any string will do."""
    words, renamed = _WORDS.get(f"{kind}.{field}", _WORDS.get(field)), _FACTORS if kind == "factor" else {}
    return {word: renamed.get(word, word) for word in words.split(" ")} if words else None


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
            for name, default in _RECORDS[kind][1].items():
                entry = saved(getattr(value, name), _words(kind, name))
                if repr(entry) != repr(default):  # as text, which tells -0.0 from 0
                    record[_KEYS.get(name, name)] = entry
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
        entries = {name: value.pop(_KEYS.get(name, name), default) for name, default in fields.items()}
        if value:
            raise _too_new(f"uses {next(iter(value))!r}")
        if absent := [_KEYS.get(name, name) for name, entry in entries.items() if entry is ...]:
            raise ValueError(f"this program is damaged: its {kind} has no {absent[0]}. Export it again.")
        part = cls(**{name: built(entry, _words(kind, name)) for name, entry in entries.items()})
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
