"""pandas' Series and DataFrame. Columns of one type go through one call, and NA is a mask."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from poolkit.frameworks.labelled import each_result
from poolkit.frameworks.labelled.windows import NamedWindows
from poolkit.spec.arguments import is_sequence

BARE = "its .to_numpy()"
_DIMS = ("index", "columns")
_NULLABLE = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}


def pooled(op: Callable[..., Any], x: Any, arguments: dict[str, Any]) -> Any:
    dims = _DIMS[: x.ndim]
    lengths: Any = arguments.get("window", arguments.get("size"))
    is_single = not isinstance(lengths, Mapping) and not (is_sequence(lengths) and len(lengths) > 1)
    if arguments.get("axes") is None and is_single and np.ndim(arguments.get("footprint", ())) < 2:
        arguments["axes"] = 0
    windows = NamedWindows(dict(zip(dims, x.shape, strict=True)), arguments)
    labels = [_labels(index, dim, windows) for dim, index in zip(dims, x.axes, strict=True)]
    if not windows.keepdims:
        labels = [None if dim in windows.dims else each for dim, each in zip(dims, labels, strict=True)]
    return _by_type(op, x, arguments | windows.keywords(dims), labels, "columns" in windows.dims)


def looked_up(op: Callable[..., Any], x: Any, arguments: dict[str, Any]) -> Any:
    """A table function, along the index."""
    if arguments.pop("axis", 0) not in (0, -x.ndim, "index"):
        raise ValueError("a pandas object is read along its index. Transpose it, or pass its .to_numpy().")
    segments, ids = arguments.get("segments", ()), arguments.get("ids")
    if np.ndim(arguments["ids"]) != 1 if op.__name__ == "gather" else np.ndim(segments) > 1:
        raise ValueError(f"ids and segments must have one axis to make an index of. Or pass {BARE}.")
    for name in ("segments", "weights"):
        if isinstance(arguments.get(name), pd.Series):
            operand = arguments[name]
            arguments[name] = bare(operand if ids is not None else _reindexed(operand, name, x.index))

    def index(length: int) -> Any:
        if op.__name__ == "segment_softmax":
            return x.index
        if op.__name__ != "gather":
            return pd.RangeIndex(length, name=getattr(segments, "name", None))
        positions = np.asarray(ids, np.int64)
        if arguments.get("invalid") != "skip":
            return x.index[positions]
        return x.index.to_series(index=range(len(x))).reindex(positions).pipe(pd.Index)

    return _by_type(op, x, arguments, [index, *x.axes[1:]], is_across=False)


def bare(x: Any) -> Any:
    """The values in their common type, masked where they are NA."""
    dtypes = set(x.dtypes) if x.ndim == 2 else {x.dtype}
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return x.to_numpy()
    if len(dtypes) == 1 and isinstance(zoned := next(iter(dtypes)), pd.DatetimeTZDtype):
        columns = [column.dt.tz_convert(None).to_numpy() for _, column in pd.DataFrame(x).items()]
        return np.array(columns, f"M8[{zoned.unit}]").T.reshape(x.shape)
    plain = [
        dtype if isinstance(dtype, np.dtype) else getattr(dtype, "numpy_dtype", None) for dtype in dtypes
    ]
    for dtype, found in zip(dtypes, plain, strict=True):
        if found is None:
            raise TypeError(f"a column of type {dtype} has no plain numbers. Convert it, or leave it out.")
    common = np.result_type(*plain)
    return np.ma.MaskedArray(x.to_numpy(common, na_value=np.zeros((), common)[()]), x.isna().to_numpy())


def _by_type(
    op: Callable[..., Any], x: Any, arguments: dict[str, Any], labels: list[Any], is_across: bool
) -> Any:
    """`labels` has, for each axis, the result's index, a function of its length, or None if it is dropped."""
    if arguments.get("out") is not None:
        raise TypeError(f"out cannot hold labels. Leave it out, or pass {BARE}.")
    arguments = {name: _aligned(value, name, x) for name, value in arguments.items()}
    groups: dict[Any, list[int]] = {}
    for position, dtype in enumerate(x.dtypes if x.ndim == 2 and not is_across else ()):
        groups.setdefault(dtype, []).append(position)

    def block(part: Any, given: dict[str, Any]) -> Any:
        dtypes = list(part.dtypes) if part.ndim == 2 else [part.dtype]
        zone = getattr(dtypes[0], "tz", None) if dtypes else None
        return each_result(lambda result: _frame(result, zone, labels), op(bare(part), **given))

    if len(groups) <= 1:
        return each_result(lambda frame: _like(x, frame, labels), block(x, arguments))
    parts = []
    for positions in groups.values():
        own = {
            name: np.asanyarray(value)[..., positions]
            for name in ("where", "weights")
            if np.shape(value := arguments.get(name, 0))[-1:] == x.shape[1:]
            and (np.ndim(value) > 1 or "axes" in arguments)
        }
        parts.append(block(x.iloc[:, positions], arguments | own))
    order = np.argsort(np.concatenate(list(groups.values())))
    return each_result(lambda *frames: _like(x, pd.concat(frames, axis=1).iloc[:, order], labels), *parts)


def _frame(result: Any, zone: Any, labels: list[Any]) -> Any:
    """A bare result as a DataFrame, with length 1 along any axis that it lacks."""
    lengths = iter(result.shape)
    shape = [1 if each is None else next(lengths) for each in (*labels, None)[:2]]
    result = result.reshape(shape)
    if isinstance(result, np.ma.MaskedArray) and result.dtype.kind in "biuf":
        kind = _NULLABLE.get(result.dtype.kind, pd.arrays.IntegerArray)
        columns = zip(result.data.T, np.ma.getmaskarray(result).T, strict=True)
        return pd.DataFrame(
            {n: kind(data, mask.copy()) for n, (data, mask) in enumerate(columns)}, copy=False
        )
    frame = pd.DataFrame(result, copy=False)
    if zone is not None and result.dtype.kind == "M":
        return frame.apply(lambda column: column.dt.tz_localize("UTC").dt.tz_convert(zone))
    return frame


def _like(x: Any, frame: Any, labels: list[Any]) -> Any:
    index, columns = (*labels, None)[:2]
    if index is None and columns is None:
        return frame.iloc[0, 0]
    if index is not None:
        frame.index = index(len(frame)) if callable(index) else index
    if columns is not None:
        frame.columns = columns
    result = frame.iloc[0] if index is None else frame.iloc[:, 0] if columns is None else frame
    if result.ndim == 1:
        result.name = x.name if x.ndim == 1 else None
    result.attrs = copy.deepcopy(x.attrs)
    return result


def _aligned(operand: Any, argument: str, x: Any) -> Any:
    if argument not in ("where", "weights") or not isinstance(operand, pd.Series | pd.DataFrame):
        return operand
    operand = _reindexed(operand, argument, x.index)
    if operand.ndim == x.ndim == 2:
        operand = _reindexed(operand, argument, x.columns, axis=1)
    return bare(operand)[:, None] if operand.ndim < x.ndim else bare(operand)


def _reindexed(operand: Any, argument: str, index: Any, axis: int = 0) -> Any:
    if operand.axes[axis].equals(index):
        return operand
    positions = operand.axes[axis].get_indexer(index)
    if (positions < 0).any():
        raise ValueError(f"{argument} has no label {index[positions.argmin()]}. Reindex it, or pass {BARE}.")
    return operand.take(positions, axis=axis)


def _labels(index: Any, dim: str, windows: NamedWindows) -> Any:
    if dim not in windows.moved or not windows.keepdims:
        return index
    if zone := getattr(index, "tz", None):
        return _labels(index.tz_convert(None), dim, windows).tz_localize("UTC").tz_convert(zone)
    if isinstance(index.dtype, np.dtype):
        means = windows.means(index.to_numpy(), [dim]) if index.nlevels == 1 else None
    else:
        is_number = pd.api.types.is_numeric_dtype(index.dtype)
        means = windows.means(index.to_numpy(np.float64, na_value=np.nan), [dim]) if is_number else None
    return index[windows.firsts(dim)] if means is None else pd.Index(means, name=index.name)
