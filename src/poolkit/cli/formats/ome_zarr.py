"""OME-Zarr images and labels. ngff-zarr reads the metadata of every version; 0.4 and 0.5 are written."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.extras import needing
from poolkit.cli.formats import zarr_arrays
from poolkit.cli.job import Command
from poolkit.cli.lazy import Read, Region, clipped, grown, shrunk
from poolkit.cli.raster import SAMPLES, Raster, Spacing, among, brightest, filled
from poolkit.cli.streaming import Streamer
from poolkit.frameworks.labelled.windows import NamedWindows
from poolkit.spec.problem import Shape

_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_CHUNK_SIDES = {2: 512, 3: 128}  # by the number of axes in space
_LARGEST_BLOCK = 32 << 20


def _attributes(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of a group that are OME's, and the others."""
    attrs = zarr_arrays.opened(path).attrs.asdict()
    ome = attrs.pop("ome", None) or {
        n: attrs.pop(n) for n in ("multiscales", "omero", "image-label", "labels") if n in attrs
    }
    return ome, attrs


def read(path: Path, streamer: Streamer) -> Raster:
    """The level of full resolution."""
    with needing("ome", "OME-Zarr"):
        import ngff_zarr

    pyramid: Any = ngff_zarr.from_ngff_zarr(path)
    if "multiscales" not in _attributes(path)[0]:  # bioformats2raw's wrapper, around its one image
        path = path / "0"
    (ome, others), image = _attributes(path), pyramid.images[0]
    dims, units = tuple(image.dims), image.axes_units or {}
    spacing = {
        dim: Spacing(image.scale.get(dim, 1), units.get(dim), image.translation.get(dim, 0)) for dim in dims
    }
    multiscale = ome["multiscales"][0]
    types = {axis["name"]: axis.get("type") for axis in multiscale.get("axes", ()) if isinstance(axis, dict)}
    space = [dim for dim in dims if types.get(dim) == "space"]
    roles = {dim: kind[0] for dim, kind in types.items() if kind in ("time", "channel")}
    if not set(space) <= set("xyz"):
        roles |= zip(reversed(space), "xyz", strict=False)
    raster = zarr_arrays.read(path / multiscale["datasets"][0]["path"], streamer)
    labels = tuple(each.get("label") for each in ome.get("omero", {}).get("channels", ()))
    return replace(
        raster,
        names=dims,
        roles=roles,
        spacing=spacing,
        channel_names=() if None in labels else labels,
        is_labels="image-label" in ome,
        native={**raster.native, "ome_zarr": (path, ome, others)},
    )


def with_roles(raster: Raster) -> Raster:
    """With each axis one of t, c, z, y and x. Those that do not say take what is left, from the end."""
    roles = {dim: raster.role(dim) for dim in raster.dims}
    spare = [role for role in _TYPES if role not in roles.values()]
    names = list(raster.dims)
    for number, dim in reversed(list(enumerate(raster.dims))):
        if roles[dim] not in _TYPES and spare:
            names[number] = raster.names[number] or spare[-1]
            roles[names[number]] = spare.pop()
    found = [roles[name] for name in names]
    if len(set(found) & set(_TYPES)) != len(found) or not {"x", "y"} <= set(found):
        raise ValueError(
            f"OME-Zarr holds images over time, channels and 2 or 3 axes of space, not {raster.dims}"
        )
    spacing = dict.fromkeys(names, Spacing(1)) | dict(raster.spacing)
    return replace(raster, names=tuple(names), roles=roles, spacing=spacing)


def _in_order(raster: Raster) -> Raster:
    """With time first, then channels, then space, as the format requires."""
    order = sorted(range(len(raster.dims)), key=lambda n: min("tczyx".index(raster.role(raster.dims[n])), 2))
    names = tuple("c" if raster.dims[n] == SAMPLES else raster.dims[n] for n in order)
    spacing = {"c": Spacing(1), **raster.spacing}
    return replace(raster, values=raster.values.transposed(order), names=names, spacing=spacing)


def _create(path: Path, raster: Raster, streamer: Streamer) -> Any:
    raster = _in_order(raster.filled())
    version, size = zarr_arrays.version_of(raster), raster.values.dtype.itemsize
    is_space = [_TYPES[raster.role(dim)] == "space" for dim in raster.dims]
    chunks = clipped([_CHUNK_SIDES[sum(is_space)] if each else 1 for each in is_space], raster.values.shape)
    chunks = shrunk(chunks, lambda shape: math.prod(shape) * size <= streamer.memory // 64)
    nested = {"chunk_key_encoding": {"name": "v2", "separator": "/"}} if version == 2 else {}
    return zarr_arrays.create(path, raster, version, chunks, False, **nested)


def write(path: Path, raster: Raster, job: Command, count: int | None) -> list[Raster]:
    """A pyramid of `count` levels, of which the raster is the first; or without a count, its pooling."""
    streamer = job.streamer
    group = zarr_arrays.zarr.create_group(path, zarr_format=zarr_arrays.version_of(raster))  # type: ignore[arg-type]
    first = raster if count else job.result(raster, job.windows(raster.sizes))
    if count and "dtype" in job.options:  # all levels have one type
        casting = replace(job, op="max", options={"dtype": job.options["dtype"]}, geometry={"window": (1,)})
        first = casting.result(first, casting.windows(first.sizes))
    levels, arrays = [first], [_create(path / "0", first, streamer)]
    if count in (None, 1):
        _store(first, arrays[0], streamer)
    for number in range(1, count or 1):
        windows = _windows(job, levels[-1])
        level = job.result(_read_back(levels[-1], arrays[-1]), windows, keeps_type=True)
        levels.append(level)
        arrays.append(_create(path / str(number), level, streamer))
        if number > 1 or not _store_both(first, level, arrays, job, windows):
            if number == 1:
                _store(first, arrays[0], streamer)
            _store(level, arrays[-1], streamer)
    group.attrs.put(_metadata([_in_order(level) for level in levels], job))
    if "ome_zarr" in raster.native and (raster.native["ome_zarr"][0] / "labels").is_dir():
        _write_labels(raster.native["ome_zarr"][0] / "labels", path / "labels", job, count)
    return levels


def _store(raster: Raster, array: Any, streamer: Streamer) -> None:
    zarr_arrays.store(_in_order(raster.filled()).values, array, streamer)


def _stored_order(raster: Raster) -> list[int]:
    """For each axis of a raster, its place in the file."""
    return [_in_order(raster).dims.index("c" if dim == SAMPLES else dim) for dim in raster.dims]


def _read_back(raster: Raster, array: Any) -> Raster:
    values = zarr_arrays.lazy(array).transposed(_stored_order(raster))
    return replace(raster, values=values).hiding(raster.filled().nodata)


def _windows(job: Command, raster: Raster) -> NamedWindows:
    """An axis that has become shorter than its window is pooled whole."""
    asked = dict(zip(job.axes or (), np.broadcast_to(job.lengths, len(job.axes or ())).tolist(), strict=True))
    window = {dim: min(length, raster.sizes[str(dim)]) for dim, length in asked.items() if dim in raster.dims}
    return NamedWindows(raster.sizes, {**job.geometry, "window": window})  # type: ignore[arg-type]


def _store_both(
    first: Raster, second: Raster, arrays: list[Any], job: Command, windows: NamedWindows
) -> bool:
    """Make the first two levels from each block as it is read, if the memory allows blocks that large."""
    values, order, streamer = first.values, _stored_order(first), job.streamer
    stored = [(arrays[0].shards or arrays[0].chunks)[n] for n in order]
    steps = tuple(windows.axes[dim].window if dim in windows.axes else 1 for dim in first.dims)
    coarser = [(arrays[1].shards or arrays[1].chunks)[n] * step for n, step in zip(order, steps, strict=True)]
    unit = [
        values.shape[-1] if dim == SAMPLES else math.lcm(a, b)
        for dim, a, b in zip(first.dims, stored, coarser, strict=True)
    ]
    weight = first.filled().values.weight + math.ceil(
        (values.dtype.itemsize + 16 * values.is_masked) / math.prod(steps)
    )
    most = min(_LARGEST_BLOCK, streamer.memory // 8)
    block = grown(unit, values.shape, lambda shape: math.prod(shape) * weight <= most)
    cost = math.prod(block) * weight + max(values.overhead, 3 * math.prod(stored) * values.dtype.itemsize)
    if cost > streamer.memory or job.backend != "cpu":
        return False
    pool = functools.partial(job.reduction(first, keeps_type=True), **windows.keywords(first.dims))
    copying = zarr_arrays.copying(first, arrays[0]) if order == sorted(order) else None
    fine = None if copying else functools.partial(_put, arrays[0], order, first.filled().nodata)
    coarse = functools.partial(_put, arrays[1], order, second.filled().nodata)
    task = functools.partial(_both, (copying or values).read, pool, steps, second.values.shape, fine, coarse)
    streamer.run(task, values.shape, block, cost)
    return True


def _put(array: Any, order: list[int], nodata: float | None, starts: list[int], block: Any) -> None:
    block, axes = block if nodata is None else filled(nodata, block), np.argsort(order)
    array[tuple(slice(starts[n], starts[n] + block.shape[n]) for n in axes)] = block.transpose(axes)


def _both(read: Read, pool: Any, steps: Shape, ends: Shape, fine: Any, coarse: Any, region: Region) -> None:
    """`fine` and `coarse` are `_put` for each level, and `ends` is the shape of the second."""
    block = read(region)
    if fine:
        fine([span.start for span in region], block)
    starts = [span.start // step for span, step in zip(region, steps, strict=True)]
    if all(map(operator.lt, starts, ends)):
        coarse(starts, pool(block))


def _metadata(levels: list[Raster], job: Command) -> dict[str, Any]:
    first = levels[0]
    _, old, others = first.native.get("ome_zarr", (None, {}, {}))
    axes = []
    for dim in first.dims:
        unit = first.spacing[dim].unit
        axes.append({"name": dim, "type": _TYPES[first.role(dim)]} | ({"unit": unit} if unit else {}))
    datasets = []
    for number, level in enumerate(levels):
        steps, _, origins = zip(*(level.spacing[dim] for dim in level.dims), strict=True)
        moves = {"scale": steps, "translation": origins}
        transforms = [{"type": kind, kind: list(map(float, each))} for kind, each in moves.items()]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    kept = among(old.get("multiscales", [{}])[0], "name", "coordinateTransformations")
    multiscale = {"name": "image"} | kept | {"axes": axes, "datasets": datasets, "type": job.op}
    multiscale["metadata"] = {"method": f"poolkit.{job.op}_pool"}
    ome = {"multiscales": [multiscale]} | among(old, "image-label")
    count = first.sizes.get(first.dim("c") or "", 1)
    if len(old.get("omero", {}).get("channels", ())) == count:
        ome["omero"] = old["omero"]
    elif first.colours or len(first.channel_names) == count:
        ome["omero"] = _channels(first, count)
    if first.palette is not None:
        rgba = [[*colour, 255][:4] for colour in first.palette.tolist()]
        ome["image-label"] = {"colors": [{"label-value": n, "rgba": each} for n, each in enumerate(rgba)]}
    elif job.op == "mode" and first.values.dtype.kind in "iu":
        ome.setdefault("image-label", {})
    if first.geo:
        others = others | {"proj:wkt2": first.geo.crs, "spatial:transform": first.geo.transform}
    if zarr_arrays.version_of(first) == 3:
        return {**others, "ome": {"version": "0.5", **ome}}
    multiscale["version"] = "0.4"
    return {**others, **ome}


def _channels(raster: Raster, count: int) -> dict[str, Any]:
    names = raster.channel_names or ("red", "green", "blue", *["alpha" if raster.alpha else "extra"] * count)
    colours = ["FF0000", "00FF00", "0000FF"] * bool(raster.colours) + ["FFFFFF"] * count
    top = brightest(raster.values.dtype)
    window = {"min": 0, "max": top, "start": 0, "end": top}
    return {"channels": [{"label": names[n], "color": colours[n], "window": window} for n in range(count)]}


def _write_labels(folder: Path, path: Path, job: Command, count: int | None) -> None:
    """An image's segmentations, each by its mode, so that they still lie on it."""
    old = zarr_arrays.opened(folder)
    zarr_arrays.zarr.create_group(path, zarr_format=old.metadata.zarr_format, attributes=old.attrs.asdict())
    for name in _attributes(folder)[0].get("labels", ()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"the labels {name!r} lie outside {folder}")
        labels = with_roles(read(folder / name, job.streamer))
        write(path / name, labels, replace(job, op="mode", options={}), count)
