"""What the command's options do to a raster: which axes are pooled, and what the result then means."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from poolkit.cli.pieces import Pooler, pooled
from poolkit.cli.raster import SAMPLES, Move, Raster, without
from poolkit.cli.streaming import Streamer
from poolkit.frameworks.labelled.windows import NamedWindows

PICTURES = ("png", "jpeg")
IMAGES = (*PICTURES, "tiff")
_BLENDS = ("avg", "median", "quantile")
_WITHIN_RANGE = (*_BLENDS, "max", "min", "mode")  # these commute with a positive scale and an offset
_SYNONYMS = {"band": "c", "channel": "c", "time": "t"}
_RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")


@dataclass(frozen=True)
class Command:
    op: str
    options: Mapping[str, Any]  # of the reduction
    geometry: Mapping[str, Any]  # `window` or `size` holds a length for each axis, or one for all
    axes: Sequence[int | str] | None
    written_as: str
    backend: str
    streamer: Streamer

    @property
    def lengths(self) -> Sequence[int]:
        return self.geometry.get("size") or self.geometry.get("window") or ()

    def on_axes_of(self, raster: Raster) -> Command:
        """With the axes named, so that it can serve other arrays that share some of them."""
        dims = [_named(raster, axis) for axis in self.axes] if self.axes else self._usual_dims(raster)
        return replace(self, axes=dims)

    def windows(self, sizes: Mapping[Any, int]) -> NamedWindows:
        geometry = {**self.geometry, "axes": self.axes}
        if len(self.lengths) == 1:
            geometry["size" if "size" in geometry else "window"] = self.lengths[0]
        return NamedWindows(sizes, geometry)

    def prepared(self, raster: Raster) -> Raster:
        """The values that are to be pooled, given the operation and what the output can hold."""
        if self.op != "mode" or raster.samples > 1:
            raster = raster.looked_up()
        if self.written_as in PICTURES or ((raster.bits or 8) < 8 and "geotiff" not in raster.native):
            raster = raster.stretched()
        if self.written_as != "tiff":
            raster = raster.in_rgb()
        if raster.packing:
            scale, is_by_sample = raster.packing[0], np.ndim(raster.packing[0]) > 0
            has_room = (self.written_as == "zarr" and not is_by_sample) or (
                self.written_as == "tiff" and raster.geo
            )
            has_numbers = self.options.keys() & {"fill", "cval"} or self.geometry.get("edge") == "constant"
            mixes = is_by_sample and SAMPLES in (self.axes or ())
            if not (has_room and self._keeps_range and np.all(scale > 0)) or has_numbers or mixes:
                raster = raster.unpacked()
        return raster

    def reduction(self, raster: Raster, keeps_type: bool = False) -> Pooler:
        options, dtype = dict(self.options), raster.values.dtype
        if keeps_type or (self.written_as in IMAGES and self.op in _BLENDS and dtype.kind in "iu"):
            options.setdefault("dtype", dtype)  # a picture stays a picture
        if raster.nodata is not None and options.get("fill") == raster.nodata:
            del options["fill"]
        weighs = self.op == "avg" and raster.alpha == "straight" and SAMPLES not in (self.axes or ())
        return Pooler(self.op, options, self.backend, weighs)

    def result(self, raster: Raster, windows: NamedWindows, keeps_type: bool = False) -> Raster:
        """The pooling of a prepared raster, which runs as its values are read."""
        reduction = self.reduction(raster, keeps_type)
        values = pooled(raster.values, reduction, windows.keywords(raster.dims), self.streamer.memory)
        raster = replace(raster.moved(moves(windows)), values=values)
        if any(raster.role(str(dim)) == "c" for dim in windows.moved):
            raster = replace(raster, colours=None, alpha=None, profile=None, channel_names=())
        if self._keeps_range:
            return raster
        attrs = without(raster.attrs, *_RANGES)
        if self.op == "var" and attrs.get("units"):
            attrs["units"] = f"({attrs['units']})^2"
        # The old nodata may well be a true sum or deviation.
        return replace(
            raster, attrs=attrs, nodata=math.nan if values.dtype.kind == "f" and values.is_masked else None
        )

    @property
    def _keeps_range(self) -> bool:
        return self.op in _WITHIN_RANGE and self.options.get("divisor", "valid") == "valid"

    def _usual_dims(self, raster: Raster) -> list[str]:
        """The plane, then depth, then the last of the others; never channels."""
        count, shape = len(self.lengths), raster.values.shape
        plane = [dim for dim in (raster.dim("x"), raster.dim("y")) if dim]
        others = [dim for dim in reversed(raster.dims) if dim not in plane and raster.role(dim) != "c"]
        dims = plane + sorted(others, key=lambda dim: raster.role(dim) != "z")
        if count > len(dims):
            hint = f" Its channels are pooled only if --axes names them, from {raster.dims}."
            raise ValueError(
                f"{count} lengths are too many for shape {shape}." + hint * (len(dims) < len(shape))
            )
        if len(plane) == 2:
            count = max(count, 2)
        elif not count:
            raise ValueError("give --window, --size, or the --axes to pool whole")
        elif count == 1 < len(dims):
            n = self.lengths[0]
            raise ValueError(
                f"{n} is ambiguous for shape {shape}: write {n}x{n} for two axes, or add --axes -1 for one"
            )
        return sorted(dims[:count], key=raster.dims.index)


def moves(windows: NamedWindows) -> dict[str, Move]:
    found = {}
    for dim in windows.moved:
        axis, keywords = windows.axes[dim], windows.keywords([dim])
        if keywords.get("window") is None:
            factor = axis.size / axis.outputs
            found[str(dim)] = Move(factor, (factor - 1) / 2)
        else:
            (factor,) = keywords.get("stride", keywords["window"])  # a lone window's Axis forgets its stride
            found[str(dim)] = Move(factor, axis.start(0) + (axis.extent - 1) / 2)
    return found


def _named(raster: Raster, axis: int | str) -> str:
    dims = raster.dims
    if isinstance(axis, int):
        found = dims[axis] if -len(dims) <= axis < len(dims) else None
    else:
        found = axis if axis in dims else {dim.lower(): dim for dim in dims}.get(axis.lower())
        found = found or raster.dim(_SYNONYMS.get(axis.lower(), axis.lower()))
    if found is None:
        raise ValueError(f"there is no axis {axis} in shape {raster.values.shape}, whose axes are {dims}")
    return found
