"""Zarr arrays, with the attributes by which xarray and GeoZarr name axes, missing data, packing and place."""

from __future__ import annotations

import base64
import itertools
import math
import re
import struct
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.extras import needing
from poolkit.cli.lazy import Lazy, Region, clipped, shrunk
from poolkit.cli.raster import SAMPLES, Georeference, Raster, Spacing, holds, role_of
from poolkit.cli.streaming import Streamer
from poolkit.spec.problem import Shape

with needing("dask", "Zarr"):
    import zarr

__all__ = ["zarr"]

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # xarray's, in version 2
_LARGEST_CHUNK = 16 << 20

# Each worker has one chunk in flight, which is what --memory allows for.
zarr.config.set({"async.concurrency": 1})


def lazy(array: Any) -> Lazy:
    return Lazy.chunked(partial(_read, array), array.shape, array.dtype.newbyteorder("="), array.chunks)


def _read(array: Any, region: Region) -> Any:
    try:
        return array[region].astype(array.dtype.newbyteorder("="), copy=False)
    except Exception as error:  # codecs raise all sorts of things at damaged chunks
        raise ValueError(f"cannot read {array.store.root / array.path}: {error}") from error


class _CopyingStore(zarr.storage.LocalStore):
    """Each chunk that is read is also written, as it is, to another array."""

    target: Any

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is not None and key[-1].isdecimal():
            index = tuple(map(int, re.findall(r"\d+", key)))
            await (self.target.store_path / self.target.metadata.encode_chunk_key(index)).set(chunk)
        return chunk


def copying(raster: Raster, target: Any) -> Lazy | None:
    """The raster's values, whose reading fills `target` with no encoding, if that stores them alike."""
    source = raster.native.get("zarr")
    if source is None or source.shards or raster.values.is_masked:
        return None
    ignored = dict.fromkeys(("attributes", "dimension_names", "chunk_key_encoding", "dimension_separator"))
    is_unpacked = not raster.packing and source.attrs.keys() & {"scale_factor", "add_offset"}
    if is_unpacked or source.metadata.to_dict() | ignored != target.metadata.to_dict() | ignored:
        return None
    store = _CopyingStore(source.store.root, read_only=True)
    store.target = target
    return lazy(zarr.open_array(store, mode="r"))


def opened(path: Path) -> Any:
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Group):
        return zarr.open_group(path, mode="r", use_consolidated=False)
    if "pickle" in str({**node.metadata.to_dict(), "attributes": None, "dimension_names": None}).lower():
        raise ValueError("its chunks are pickles, which could run code")
    return node


def is_group(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", "zarr.json")) and isinstance(
        zarr.open(path, mode="r"), zarr.Group
    )


def kind_of(path: Path) -> str:
    """The module that reads a Zarr folder."""
    if not is_group(path):
        return "zarr_arrays"
    is_ome = opened(path).attrs.keys() & {"ome", "multiscales", "bioformats2raw.layout", "plate"}
    return "ome_zarr" if is_ome else "datasets"


def names_of(array: Any) -> tuple[str | None, ...]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS)
    return tuple(names or [None] * array.ndim)


def members(folder: Path, names: Iterable[str] | None = None) -> dict[str, Any]:
    """The arrays of a group, or those of some names that it has."""
    paths = sorted(folder.iterdir()) if names is None else [folder / name for name in names if name]
    paths = [path for path in paths if (path / "zarr.json").exists() or (path / ".zarray").exists()]
    return {path.name: opened(path) for path in paths if not is_group(path)}


def _pyramid_above(path: Path) -> dict[str, Any] | None:
    """OME-Zarr's description of the image that an array is a level of."""
    for folder in itertools.takewhile(is_group, path.parents):
        attrs = opened(folder).attrs.asdict()
        if pyramids := attrs.get("ome", attrs).get("multiscales"):
            return pyramids[0] if isinstance(pyramids, list) else None
    return None


def _number(value: Any) -> Any:
    """JSON has no NaN, so xarray writes a float's bytes, and others its name."""
    if not isinstance(value, str):
        return value
    return struct.unpack("<d", base64.b64decode(value))[0] if value.endswith("=") else float(value)


def read(path: Path, streamer: Streamer) -> Raster:
    array = opened(path)
    attrs, values, names = dict(array.attrs), lazy(array), names_of(array)
    declared = {name: attrs.pop(name) for name in ("_FillValue", "missing_value") if name in attrs}
    sentinels = [_number(each) for value in declared.values() for each in np.ravel(np.array(value, object))]
    is_xarrays = attrs.pop(_DIMENSIONS, None) is not None
    if pyramid := _pyramid_above(path):
        axes = [axis["name"] if isinstance(axis, dict) else axis for axis in pyramid.get("axes", ())]
        names = tuple(axes) if len(axes) == array.ndim and not any(names) else names
    # An array's fill value is only its background, unless it is NaN or the array is xarray's, in version 2.
    if (is_xarrays and not pyramid) or array.fill_value != array.fill_value:
        sentinels.insert(0 if "_FillValue" not in declared else len(sentinels), array.fill_value)
    if values.dtype.kind == "i" and attrs.pop("_Unsigned", None) == "true":
        values = values.mapped(np.dtype(f"u{values.dtype.itemsize}").type)
        sentinels = [int(each) % 256**values.dtype.itemsize for each in sentinels if each is not None]
    is_packed = attrs.keys() & {"scale_factor", "add_offset"}
    scale, offset = (
        float(np.ravel(attrs.pop(name, usual))[0]) for name, usual in (("scale_factor", 1), ("add_offset", 0))
    )
    crs, transform = attrs.pop("proj:wkt2", None), attrs.pop("spatial:transform", None)
    geo = Georeference(crs or attrs.get("proj:code"), transform and tuple(transform[:6]))
    raster = Raster(
        values,
        names,
        spacing={dim: Spacing(*each) for dim, each in attrs.pop("axis_spacing", {}).items()},
        geo=geo if crs or transform else None,
        packing=(scale, offset) if is_packed else None,
        colours=attrs.pop("sample_colours", None),
        alpha=attrs.pop("sample_alpha", None),
        attrs=attrs,
        native={"zarr": array, "missing": tuple(declared)},
    ).hiding(*sentinels)
    return _placed(raster, path.parent) if any(names) and is_group(path.parent) else raster


def _placed(raster: Raster, folder: Path) -> Raster:
    """With what the coordinates beside an array say."""
    arrays, roles, spacing = members(folder, (*raster.dims, raster.attrs.get("grid_mapping", ""))), {}, {}
    for dim in arrays.keys() & set(raster.dims):
        attrs, role = arrays[dim].attrs, role_of(dim)
        roles[dim] = {"degrees_east": "x", "degrees_north": "y"}.get(
            attrs.get("units"), str(attrs.get("axis", role)).lower()
        )
        if roles[dim] in ("x", "y", "z") and arrays[dim].size > 1 and arrays[dim].dtype.kind in "iuf":
            labels = arrays[dim][:].astype(np.float64) * attrs.get("scale_factor", 1) + attrs.get(
                "add_offset", 0
            )
            step = float(labels[-1] - labels[0]) / (len(labels) - 1)
            if step and np.allclose(np.diff(labels), step, rtol=1e-2, atol=0):
                spacing[dim] = Spacing(step, None, float(labels[0]))
    raster = replace(
        raster, roles=roles, spacing=spacing or raster.spacing, native={**raster.native, "group": folder}
    )
    mapping, x, y = arrays.get(raster.attrs.get("grid_mapping", "")), *map(raster.spacing_of, "xy")
    if mapping is None or not (x and y):
        return raster
    transform = (x.step, 0, x.origin - x.step / 2, 0, y.step, y.origin - y.step / 2)
    return replace(raster, geo=Georeference(mapping.attrs.get("crs_wkt"), transform))


def version_of(raster: Raster) -> int:
    return int(raster.native["zarr"].metadata.zarr_format) if "zarr" in raster.native else 3


def _storage(raster: Raster, version: int, chunks: Shape) -> dict[str, Any]:
    old = raster.native.get("zarr")
    is_reordered = old is not None and names_of(old) != raster.names and {*names_of(old)} == {*raster.names}
    if old is None or old.ndim != raster.values.ndim or is_reordered:
        return {"chunks": chunks}
    storage = {"chunks": old.chunks}
    if version != old.metadata.zarr_format:
        return storage
    storage |= {"shards": old.shards, "compressors": old.compressors or None}
    if old.dtype == raster.values.dtype:  # a filter may be bound to its type
        storage |= {"filters": old.filters or None} | ({"serializer": old.serializer} if version == 3 else {})
    if version == 2:
        return storage | {
            "order": old.order,
            "chunk_key_encoding": {"name": "v2", "separator": old.metadata.dimension_separator},
        }
    return storage | {"chunk_key_encoding": old.metadata.chunk_key_encoding}


def create(
    path: Path, raster: Raster, version: int, chunks: Shape, is_for_xarray: bool, **changes: Any
) -> Any:
    """An empty array for a filled raster. `chunks` serves if the raster is not from Zarr."""
    attrs, dtype, nodata = dict(raster.attrs), raster.values.dtype, raster.nodata
    old: Any = raster.native.get("zarr")
    keeps_fill = old is not None and (old.dtype == dtype or holds(dtype, old.fill_value))
    fill = old.fill_value if keeps_fill else dtype.type(0)
    if raster.packing:
        attrs["scale_factor"], attrs["add_offset"] = map(float, raster.packing)
    declared = raster.native.get("missing") or ()
    if nodata is not None:
        nodata = dtype.type(nodata).item()
        if "missing_value" in declared:
            attrs["missing_value"] = nodata
        # Where the array's own fill value will be read as missing, no attribute need say so.
        is_nan = nodata != nodata
        is_told = (
            (is_for_xarray or is_nan) if version == 2 else (is_nan and not is_for_xarray and old is not None)
        )
        if "_FillValue" in declared or not (declared or is_told):
            is_text = version == 3 and dtype.kind == "f"
            attrs["_FillValue"] = base64.b64encode(struct.pack("<d", nodata)).decode() if is_text else nodata
    if version == 2 and is_for_xarray:
        attrs[_DIMENSIONS], fill = list(raster.dims), nodata
    elif nodata is not None and (old is None or not declared):
        fill = nodata
    names = raster.dims if is_for_xarray else raster.names
    return zarr.create_array(
        path,
        shape=raster.values.shape,
        dtype=dtype,
        fill_value=fill,
        attributes=attrs,
        zarr_format=version,  # type: ignore[arg-type]
        dimension_names=names if version == 3 and any(names) else None,
        config={"write_empty_chunks": fill is None},
        **_storage(raster, version, chunks) | changes,
    )


def store(values: Lazy, array: Any, streamer: Streamer) -> None:
    streamer.store(values, array, array.shards or array.chunks)


def write(
    path: Path, raster: Raster, streamer: Streamer, version: int | None = None, is_for_xarray: bool = False
) -> None:
    """An array whose attributes hold its place; or, given its group's `version`, one beside coordinates."""
    raster = raster.filled()
    if version is None or "group" not in raster.native:
        place: dict[str, Any] = {"axis_spacing": dict(raster.spacing), "channel_names": raster.channel_names}
        place |= {"sample_colours": raster.colours, "sample_alpha": raster.alpha}
        if raster.geo:
            place |= {
                "proj:wkt2": "proj:code" not in raster.attrs and raster.geo.crs,
                "spatial:transform": raster.geo.transform,
            }
        raster = replace(
            raster, attrs={**raster.attrs, **{name: each for name, each in place.items() if each}}
        )
    if "geotiff" in raster.native and not (raster.colours or raster.alpha):
        raster = replace(raster, names=tuple("band" if name == SAMPLES else name for name in raster.names))
    values, most = raster.values, min(_LARGEST_CHUNK, streamer.memory // 32)
    chunks = shrunk(
        clipped(values.chunks, values.shape), lambda shape: math.prod(shape) * values.dtype.itemsize <= most
    )
    is_for_xarray = is_for_xarray or all(raster.names)
    store(values, create(path, raster, version or version_of(raster), chunks, is_for_xarray), streamer)


def consolidate(folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # that version 3 does not specify it, and of stray files
        zarr.consolidate_metadata(folder)


def refresh_groups(path: Path) -> None:
    """Bring the consolidated metadata of the groups around a path up to date."""
    for folder in path.parents:
        if not is_group(folder):
            return
        if zarr.open_group(folder, mode="r").metadata.consolidated_metadata is not None:
            consolidate(folder)


class _WholeChunks(zarr.storage.WrapperStore[Any]):
    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._store.get(key, prototype)


def open_by_whole_chunks(store: Any) -> Any:
    """Zarr asks for parts of uncompressed chunks, which tifffile refuses. It also takes a whole chunk."""
    return zarr.open_array(_WholeChunks(store), mode="r")
