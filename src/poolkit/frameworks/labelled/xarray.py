"""xarray's DataArray and Dataset, over any array that poolkit takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from poolkit.frameworks.labelled import each_result
from poolkit.frameworks.labelled.windows import NamedWindows
from poolkit.spec.axis import Axis

BARE = "its .data"


def pooled(op: Callable[..., Any], x: Any, arguments: dict[str, Any]) -> Any:
    is_dataset = isinstance(x, xr.Dataset)
    windows = NamedWindows(x.sizes, arguments, is_ordered=not is_dataset)
    if not is_dataset:
        results = _pooled_variable(op, x, windows, arguments)
        coords = _coordinates(x, windows)
        return each_result(lambda result: _array_like(x, result, coords), results)
    if arguments.get("out") is not None or arguments.get("return_indices"):
        raise TypeError("out and return_indices serve one array. Pass one variable of the Dataset.")
    variables = {}
    for name, array in x.data_vars.items():
        try:
            is_pooled = any(dim in array.dims for dim in windows.dims)
            variables[name] = _pooled_variable(op, array, windows, arguments) if is_pooled else array.variable
        except (TypeError, ValueError) as error:
            error.add_note(f"That is in the variable {name!r}.")
            raise
    return xr.Dataset(variables, _coordinates(x, windows), x.attrs)


def looked_up(op: Callable[..., Any], x: Any, arguments: dict[str, Any]) -> Any:
    """A table function. The dimensions of the ids, bags or segments take the place of those that it reads."""
    if isinstance(x, xr.Dataset):
        raise TypeError("a Dataset is not one table. Pass one of its variables, or use its map method.")
    segments, ids, axis = arguments.get("segments"), arguments.get("ids"), arguments.get("axis", 0)
    axis = x.dims.index(axis) if axis in x.dims else axis
    read = x.dims[axis:][: 1 if ids is not None else max(len(getattr(segments, "shape", ())), 1)]
    if isinstance(segments, xr.DataArray) and ids is None and set(segments.dims) <= set(x.dims):
        read, axis = segments.dims, 0 if segments.ndim > 1 else x.dims.index(segments.dims[0])
        x = x.transpose(*read, ...) if segments.ndim > 1 else x
        for name in ("segments", "weights"):
            if isinstance(arguments.get(name), xr.DataArray):
                dims = [dim for dim in x.dims if dim in read or dim in arguments[name].dims]
                arguments[name] = _aligned(arguments[name], name, x, dims)
    if isinstance(arguments.get("where"), xr.DataArray):
        arguments["where"] = _aligned(arguments["where"], "where", x, x.dims)
    given = {name: each.data if isinstance(each, xr.DataArray) else each for name, each in arguments.items()}
    results = op(x.data, **given | {"axis": axis})
    if op.__name__ == "segment_softmax":
        return _array_like(x, xr.Variable(x.dims, results, x.attrs), x.coords)

    at = x.dims.index(read[0])

    def labelled(result: Any) -> Any:
        count, coords = result.ndim - x.ndim + len(read), x.coords.to_dataset()
        labels = coords.drop_dims(read, errors="ignore")
        new: tuple[Hashable, ...]
        if segments is not None:
            new = (getattr(segments, "name", None) or "segment",)
            labels = labels.assign_coords({new[0]: np.arange(result.shape[at])})
        elif isinstance(ids, xr.DataArray) and arguments.get("offsets") is None:
            new = ids.dims[:count]
            labels = labels.assign_coords(
                ids.coords.to_dataset().drop_dims(ids.dims[count:], errors="ignore").coords
            )
        elif op.__name__ == "gather_pool":
            new = ("bag",)
        elif count > 1:
            raise TypeError("ids with several axes need names for them. Pass them as a DataArray.")
        else:
            new = read[:count]
        if op.__name__ == "gather" and arguments.get("invalid") != "skip" and read[0] in coords.dims:
            taken = coords.isel({read[0]: xr.Variable(new, np.asarray(ids))})
            labels = taken.assign_coords(labels.coords)
        dims = (*x.dims[:at], *new, *x.dims[at + len(read) :])
        return _array_like(x, xr.Variable(dims, result, x.attrs), labels.coords)

    return each_result(labelled, results)


def bare(x: Any) -> Any:
    return x.to_numpy()


def _array_like(x: Any, variable: Any, coords: Any) -> Any:
    array = xr.DataArray(variable, coords, name=x.name)
    array.encoding = _lasting_encoding(x)
    return array


def _lasting_encoding(x: Any) -> dict[str, Any]:
    """The link to the coordinate system. A stored type and its packing may not hold the new values."""
    return {name: x.encoding[name] for name in ("grid_mapping",) if name in x.encoding}


def _pooled_variable(op: Callable[..., Any], x: Any, windows: NamedWindows, arguments: dict[str, Any]) -> Any:
    dims = [dim for dim in x.dims if windows.keepdims or dim not in windows.dims]
    given = dict(arguments)
    for name, value in arguments.items():
        value = value[x.name] if isinstance(value, xr.Dataset) else value
        if name == "out" and isinstance(value, xr.DataArray):
            given[name] = value.transpose(*dims).data
        elif isinstance(value, xr.DataArray):
            given[name] = _aligned(value, name, x, x.dims)
    results = op(x.data, **given, **windows.keywords(x.dims))
    if type(results) is tuple:  # indices have none of the values' units
        return xr.Variable(dims, results[0], x.attrs), xr.Variable(dims, results[1])
    return xr.Variable(dims, results, x.attrs, _lasting_encoding(x))


def _aligned(operand: Any, argument: str, x: Any, dims: Sequence[Hashable]) -> Any:
    """A bare array with the labels of `x` in their order, and an axis for each of `dims`."""
    for dim in operand.dims:
        if dim not in dims:
            raise ValueError(
                f"{argument} has the dimension {dim!r}, which x lacks. Reduce it, or broadcast x."
            )
        if dim in operand.xindexes and dim in x.xindexes and not operand.indexes[dim].equals(x.indexes[dim]):
            positions = operand.indexes[dim].get_indexer(x.indexes[dim])
            if (positions < 0).any():
                lacking = x.indexes[dim][positions.argmin()]
                raise ValueError(f"{argument} has no label {lacking} along {dim!r}. Use its reindex_like(x).")
            operand = operand.isel({dim: positions})
    return operand.variable.set_dims(dims).data


def _coordinates(x: Any, windows: NamedWindows) -> Any:
    """Built with their indexes, since assigning them would align them, which takes longer than pooling."""
    moved, variables, indexes = set(windows.moved), {}, dict(x.xindexes)
    if not moved:
        return x.coords
    for name, variable in x.coords.variables.items():
        if moved.isdisjoint(variable.dims):
            variables[name] = variable
        elif not windows.keepdims:
            indexes.pop(name, None)
        elif name not in variables:
            old = indexes.pop(name, None)
            if isinstance(old, xr.indexes.PandasMultiIndex):
                index: Any = old.isel({old.dim: windows.firsts(old.dim)})
                new = index.create_variables(x.coords.variables)
            else:
                new = {name: _labels(variable, windows)}
                index = (
                    xr.indexes.PandasIndex.from_variables(new, options={})
                    if variable.dims == (name,)
                    else None
                )
                new = new if index is None else index.create_variables(new)
            variables |= new
            indexes |= {} if index is None else dict.fromkeys(new, index)
    return xr.Coordinates(variables, indexes)


def _labels(variable: Any, windows: NamedWindows) -> Any:
    moved = [dim for dim in windows.moved if dim in variable.dims]
    axis, data = windows.axes[moved[0]], variable.data
    has_mean = isinstance(data.dtype, np.dtype)  # categories and intervals are pandas' own types
    if has_mean and variable.ndim == 1 and data.dtype.kind in "fmM" and _tiles(axis):
        # xarray joins on exact labels, so these must be rounded just as `coarsen` rounds them.
        boundary = "pad" if axis.is_clipped else "trim"
        # `skipna` may have numbagg compile for seconds, and can change only sums that round or have gaps.
        skipna = axis.is_clipped or not _sums_exactly(data, axis.window)
        means = variable.coarsen({moved[0]: axis.window}, "mean", boundary, skipna=skipna).data
    else:
        means = windows.means(data, variable.dims) if has_mean else None
    if means is None:
        return variable.to_base_variable().isel({dim: windows.firsts(dim) for dim in moved})
    return xr.Variable(variable.dims, means, variable.attrs)


def _tiles(axis: Axis) -> bool:
    is_abutting = axis.stride == axis.window or axis.outputs == 1
    is_plain = not axis.adaptive and axis.dilation == 1 and axis.before == 0
    return (
        is_plain
        and is_abutting
        and axis.size > 0
        and abs(axis.size - axis.outputs * axis.window) < axis.window
    )


def _sums_exactly(labels: Any, count: int) -> bool:
    if not isinstance(labels, np.ndarray):
        return False
    if labels.dtype.kind != "f":
        return bool((labels == labels.astype(f"{labels.dtype.kind}8[s]")).all())
    step = np.spacing(abs(labels).max() * count)  # of the largest sum
    return bool(np.isfinite(step) and not np.fmod(labels, step).any())
