"""What ImageJ, OME and tifffile itself say of a TIFF's axes, voxels and channels, as tifffile gives it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from poolkit.cli.raster import Raster, Spacing, without

_SYMBOLS = {
    "meter": "m",
    "centimeter": "cm",
    "millimeter": "mm",
    "micrometer": "µm",
    "nanometer": "nm",
    "angstrom": "Å",
    "inch": "in",
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
}
_UNITS = {symbol: name for name, symbol in _SYMBOLS.items()} | {"sec": "second"}
_UNITS |= dict.fromkeys(("um", "micron", "microns", "μm", "\\u00B5m"), "micrometer")
_OME_STEPS = {"x": "PhysicalSizeX", "y": "PhysicalSizeY", "z": "PhysicalSizeZ", "t": "TimeIncrement"}
_OME_TYPES = ("bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_IMAGEJ_STEPS = {"z": ("spacing", "zunit"), "t": ("finterval", "tunit")}
_IMAGEJ_COUNTS = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "ROI", "Overlays")


def described(raster: Raster, tiff: Any, part: Any) -> Raster:
    kind = getattr(part, "kind", None)
    if kind == "ome":
        return _from_ome(raster, tiff, part)
    if tiff.is_imagej:
        return _from_imagej(raster, tiff.imagej_metadata, part.keyframe)
    if kind == "svs" and (
        step := tifffile.tifffile.svs_description_metadata(part.keyframe.description).get("MPP")
    ):
        return replace(raster, spacing=dict.fromkeys("xy", Spacing(step, "micrometer")))
    if kind == "shaped":
        attrs = without(tiff.shaped_metadata[0], "shape", "axes", "truncated")
        steps = {dim: Spacing(*each) for dim, each in attrs.pop("axis_spacing", {}).items()}
        return replace(raster, attrs={**raster.attrs, **attrs}, spacing={**raster.spacing, **steps})
    return raster


def _unit(symbol: Any) -> str | None:
    return _UNITS.get(symbol, symbol) if symbol not in (None, "pixel") else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _from_imagej(raster: Raster, metadata: dict[str, Any], page: Any) -> Raster:
    unit = metadata.get("unit")
    steps: dict[str, Any] = dict(zip("xy", (1 / (count or 1) for count in page.resolution), strict=True))
    steps |= {"z": metadata.get("spacing", 1), "t": metadata.get("finterval")}
    spacing = {}
    for dim, step in steps.items():
        if dim in raster.dims and step is not None:
            symbol = metadata.get(f"{dim}unit", "sec" if dim == "t" else unit)
            spacing[dim] = Spacing(step, _unit(symbol), -step * metadata.get(f"{dim}origin", 0))
    kept = without(metadata, *_IMAGEJ_COUNTS)
    shown = {"photometric": page.photometric, "colormap": page.colormap}
    return replace(
        raster, spacing=spacing, native={"imagej": (kept, shown, raster.sizes, raster.values.dtype)}
    )


def _from_ome(raster: Raster, tiff: Any, part: Any) -> Raster:
    images = _listed(tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"])
    image = next((each for each in images if str(each.get("Name")) == part.name), images[0])
    pixels = image["Pixels"]
    spacing = dict(raster.spacing) | {
        dim: Spacing(float(pixels[name]), _unit(pixels.get(f"{name}Unit", "s" if dim == "t" else "µm")))
        for dim, name in _OME_STEPS.items()
        if name in pixels and dim in raster.dims
    }
    channels = [without(each, "ID", "SamplesPerPixel") for each in _listed(pixels.get("Channel"))]
    channels = [{n: v for n, v in each.items() if not isinstance(v, dict | None)} for each in channels]
    kept = {name: image[name] for name in ("Name", "Description", "AcquisitionDate") if image.get(name)}
    names = tuple(str(each["Name"]) for each in channels) if all("Name" in each for each in channels) else ()
    planes = {
        tuple(each.get(f"The{letter}", 0) for letter in "TCZ"): each for each in _listed(pixels.get("Plane"))
    }
    native = {**raster.native, "ome": (kept, channels, planes, raster.sizes)}
    return replace(raster, spacing=spacing, channel_names=names, native=native)


def settings(raster: Raster, is_ome: bool) -> dict[str, Any]:
    """The arguments of `imwrite` that describe the axes. A type that a dialect lacks gets tifffile's own."""
    letters = [
        dim if len(dim) == 1 else raster.role(dim) or "q"
        for dim in raster.dims[: None if raster.samples != 1 else -1]
    ]
    axes = "".join(letters).upper()
    if not axes.removesuffix("S").endswith("YX"):
        axes = "Q" * (len(axes) - 2 - (raster.samples > 1)) + "YX" + "S" * (raster.samples > 1)
    dtype = raster.values.dtype.name
    if is_ome and dtype not in _OME_TYPES:
        raise ValueError(f"OME-TIFF cannot hold {dtype}. Choose a type with --dtype, or write a plain .tif.")
    suits_imagej = dtype in (_IMAGEJ_TYPES if raster.samples < 2 else ("uint8",)) and set(axes) <= set(
        "TZCYXS"
    )
    if "imagej" in raster.native and suits_imagej and not is_ome:
        return _for_imagej(raster, axes)
    if (is_ome or raster.native.keys() & {"ome", "ome_zarr"}) and dtype in _OME_TYPES:
        return _for_ome(raster, axes)
    attrs = without(raster.attrs, "Description")
    if raster.spacing.keys() - set("xy"):
        attrs["axis_spacing"] = dict(raster.spacing)
    return {"metadata": attrs | {"axes": axes}, "ome": False}


def _for_imagej(raster: Raster, axes: str) -> dict[str, Any]:
    kept, shown, sizes, dtype = raster.native["imagej"]
    changed = {dim for dim, size in raster.sizes.items() if sizes.get(dim) != size} - set("xy")
    stale = ("Labels",) * bool(changed) + ("LUTs", "Ranges") * ("c" in changed) + ("fps",) * ("t" in changed)
    metadata = without(kept, *stale) | {"axes": axes}
    for dim, (step, _, origin) in raster.spacing.items():
        if dim in _IMAGEJ_STEPS:
            metadata[_IMAGEJ_STEPS[dim][0]] = step
        if f"{dim}origin" in kept:
            metadata[f"{dim}origin"] = -origin / step
    resolution = [1 / raster.spacing[dim].step for dim in "xy"]
    found = {
        "imagej": True,
        "metadata": metadata,
        "resolution": resolution,
        "resolutionunit": "none",
        "description": None,
        "bigtiff": False,
    }
    return found | (shown if dtype == raster.values.dtype and not raster.samples else {})


def _for_ome(raster: Raster, axes: str) -> dict[str, Any]:
    kept, channels, planes, sizes = raster.native.get("ome", ({}, [], {}, {}))
    for spare in [letter for letter in "ZCT" if letter not in axes]:
        axes = spare.join(axes.rsplit("Q", 1))
    metadata = kept | {"axes": axes}
    for role, name in _OME_STEPS.items():
        if (spacing := raster.spacing_of(role)) and spacing.unit:
            metadata |= {name: spacing.step, f"{name}Unit": _SYMBOLS.get(spacing.unit, spacing.unit)}
    lengths = dict(zip(axes, raster.values.shape, strict=False))
    channels = channels or [{"Name": name} for name in raster.channel_names]
    if len(channels) == lengths.get("C", 1):
        metadata["Channel"] = channels
    if planes and set(axes) <= set("TCZYXS"):
        metadata["Plane"] = _planes(
            planes, sizes, {letter: lengths[letter] for letter in axes if letter in "TCZ"}
        )
    return {"ome": True, "metadata": metadata, "description": None}


def _planes(planes: dict[Any, Any], before: dict[str, int], after: dict[str, int]) -> list[dict[str, Any]]:
    """Each plane has the stage position and time of the first that went into it."""
    found = []
    for index in np.ndindex(*after.values()):
        old = {axis: n * before[axis.lower()] // after[axis] for axis, n in zip(after, index, strict=True)}
        plane = planes.get(tuple(old.get(axis, 0) for axis in "TCZ"), {})
        found.append({n: v for n, v in plane.items() if n.startswith(("Position", "DeltaT", "Exposure"))})
    return found
