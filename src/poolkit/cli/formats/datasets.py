"""xarray's Zarr stores. Variables are streamed as arrays; xarray holds and writes the coordinates."""

from __future__ import annotations

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import poolkit as pk
from poolkit.cli.extras import needing
from poolkit.cli.formats import zarr_arrays
from poolkit.cli.job import Command, moves
from poolkit.cli.raster import Georeference, Move, Raster, among
from poolkit.cli.streaming import Streamer
from poolkit.frameworks.labelled.windows import NamedWindows


def _opened(folder: Path, is_whole: bool = True) -> Any:
    with needing("xarray", "a Zarr group with coordinates"):
        import xarray

    unnamed = [
        name for name, array in zarr_arrays.members(folder).items() if not all(zarr_arrays.names_of(array))
    ]
    if unnamed and is_whole:
        raise ValueError(f"its array {unnamed[0]!r} does not name its axes. Name one array's own folder.")
    warnings.filterwarnings("ignore", r"Object at \.poolkit-")  # the output, while it is being written
    return xarray.open_zarr(
        folder,
        chunks=None,
        drop_variables=unnamed,
        consolidated=False,
        decode_times=False,
        decode_timedelta=False,
        decode_coords="all",
    )


def read(path: Path, streamer: Streamer) -> Raster:
    """The largest variable, whose axes stand for those of the group."""
    variables = _opened(path).data_vars
    if not variables:
        raise ValueError(
            "it is a Zarr group with no variable. Name the folder of an array or of a group in it."
        )
    raster = zarr_arrays.read(path / max(variables, key=lambda name: variables[name].size), streamer)
    return replace(raster, native={**raster.native, "variables": list(variables)})


def _coordinates(data: Any, raster: Raster, windows: NamedWindows) -> Any:
    """A Dataset of the coordinates of the outputs."""
    old, geometry = data.coords.to_dataset(), windows.keywords(windows.dims) | {"axes": windows.dims}
    geometry.pop("edge", None)
    largest: Any = pk.adaptive_max_pool if "size" in geometry else pk.max_pool
    bare = [dim for dim in windows.dims if dim not in old.dims]  # numbered for the call, so that they exist
    new = largest(old.assign_coords({dim: range(data.sizes[dim]) for dim in bare}), **geometry).drop_vars(
        bare
    )
    for name, variable in old.variables.items():
        if variable.dims and variable.dims[0] in windows.moved and variable.ndim == 1:
            bounds = old.variables.get(variable.encoding.get("bounds"))
            if bounds is not None and bounds.shape[1:] == (2,):
                # A cell reaches from where its window's first began to where its last ended.
                ends, along = bounds.values, windows.keywords(variable.dims)
                along.pop("edge", None)
                signs = [-1.0, 1.0] if ends[0, 0] < ends[0, 1] else [1.0, -1.0]
                new[variable.encoding["bounds"]].values = largest(ends * signs, **along) * signs
        new[name].encoding |= among(variable.encoding, "bounds")
        if "GeoTransform" in variable.attrs:
            c, a, b, f, d, e = map(float, variable.attrs["GeoTransform"].split())
            steps = (moves(windows).get(raster.dim(role) or "", Move()) for role in "yx")
            a, b, c, d, e, f = Georeference(None, (a, b, c, d, e, f)).moved(*steps).transform or ()
            new[name].attrs = variable.attrs | {"GeoTransform": " ".join(map(str, (c, a, b, f, d, e)))}
    return new


def _save(coords: Any, folder: Path, version: int) -> None:
    for variable in coords.variables.values():
        variable.encoding = among(variable.encoding, "bounds")
    coords.to_zarr(folder, mode="w", zarr_format=version, consolidated=False)


def write_group(path: Path, raster: Raster, job: Command, nodata: float | None) -> Raster:
    """Pool each variable of the group that a raster is from. Gives that raster's result."""
    folder, version = raster.native["group"], zarr_arrays.version_of(raster)
    if inner := list(zarr_arrays.opened(folder).group_keys()):
        raise ValueError(
            f"{folder} holds the groups {inner} too, which would be lost. Pool its arrays one by one."
        )
    data, windows = _opened(folder), job.windows(raster.sizes)
    _save(_coordinates(data, raster, windows), path, version)
    zarr_arrays.zarr.open_group(path, mode="r+").attrs.put(zarr_arrays.opened(folder).attrs.asdict())
    for name, variable in data.data_vars.items():
        if set(variable.dims).isdisjoint(windows.dims):
            shutil.copytree(folder / name, path / name)
        elif variable.dtype.kind not in "biufcmM":
            raise ValueError(f"the variable {name!r} holds no numbers. Make it a coordinate, or drop it.")
        else:
            own = job.prepared(zarr_arrays.read(folder / name, job.streamer).hiding(nodata))
            zarr_arrays.write(
                path / name, job.result(own, windows), job.streamer, version, is_for_xarray=True
            )
    zarr_arrays.consolidate(path)
    return job.result(job.prepared(raster), windows)


def write_member(
    path: Path, place: Path, source: Raster, result: Raster, windows: NamedWindows, streamer: Streamer
) -> None:
    """Write an array that is to take a `place` in a group, and add its coordinates there.

    A dimension that the group has at another length gets its length as a suffix, or xarray would refuse all.
    """
    version = int(zarr_arrays.opened(place.parent).metadata.zarr_format)
    others = {name: array for name, array in zarr_arrays.members(place.parent).items() if name != place.name}
    taken = {pair for a in others.values() for pair in zip(zarr_arrays.names_of(a), a.shape, strict=True)}
    if not any(result.names) and not any(dim for dim, _ in taken):  # neither is xarray's
        zarr_arrays.write(path, result, streamer, version, is_for_xarray=False)
        return
    names = {
        dim: f"{dim}_{n}" for dim, n in result.sizes.items() if any(dim == d and n != m for d, m in taken)
    }
    coords, attrs = None, dict(result.attrs)
    folder = source.native.get("group")
    if folder and (
        zarr_arrays.members(folder, source.dims) or attrs.keys() & {"coordinates", "grid_mapping"}
    ):
        data = _opened(folder, is_whole=False)
        foreign = [name for name, c in data.coords.items() if c.dims and c.dims[0] not in source.dims]
        coords = _coordinates(data.drop_vars(foreign), source, windows)
        suffix = "_".join(str(result.sizes[dim]) for dim in names)
        for name, variable in coords.variables.items():
            if suffix and ("GeoTransform" in variable.attrs or not names.keys().isdisjoint(variable.dims)):
                names.setdefault(name, f"{name}_{suffix}")
        for variable in coords.variables.values():
            if bounds := variable.encoding.get("bounds"):
                variable.encoding["bounds"] = names.get(bounds, bounds)
        coords = coords.rename(among(names, *coords.variables, *coords.dims))
        for key in attrs.keys() & {"coordinates", "grid_mapping"}:
            attrs[key] = " ".join(names.get(name, name) for name in attrs[key].split())
    renamed = replace(result, names=tuple(names.get(dim, dim) for dim in result.dims), attrs=attrs)
    zarr_arrays.write(path, renamed, streamer, version, is_for_xarray=True)
    if coords is not None:
        _save(coords, path.with_name("coordinates"), version)
        for name in coords.variables:
            if not place.with_name(name).exists() and name != place.name:
                (path.with_name("coordinates") / name).rename(place.with_name(name))
