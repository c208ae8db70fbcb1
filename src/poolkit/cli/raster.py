"""A file's array with what it means: named axes, position, colours, packing, and what is missing."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from poolkit.cli.lazy import Lazy

SAMPLES = "s"  # the name of a picture's last axis, which holds each pixel's colours

_ROLES = {
    "x": "x lon long longitude rlon nlon xc easting col column columns width west_east",
    "y": "y lat latitude rlat nlat yc northing row rows height south_north",
    "z": "z depth lev level plev altitude bottom_top",
    "c": "c s ch channel channels band bands rgb rgba colour color wavelength variable",
    "t": "t time",
}
_METRES = {
    "meter": 1,
    "inch": 0.0254,
    "centimeter": 1e-2,
    "millimeter": 1e-3,
    "micrometer": 1e-6,
    "nanometer": 1e-9,
    "angstrom": 1e-10,
}


def role_of(dim: str) -> str:
    """Which of x, y, z, c (channels) and t a dimension's name stands for, if any."""
    name = re.sub(r"_\d+$", "", dim.lower())
    return next((role for role, names in _ROLES.items() if name in names.split()), "")


class Move(NamedTuple):
    """Along one axis, output i is centred on element `shift + factor * i`."""

    factor: float = 1
    shift: float = 0

    @property
    def corner(self) -> float:
        """Where the first output begins, from where the first element does."""
        return self.shift + (1 - self.factor) / 2


class Spacing(NamedTuple):
    step: float
    unit: str | None = None  # as OME-Zarr spells it, where it has the unit
    origin: float = 0  # the centre of the first element

    def per(self, unit: str) -> float | None:
        """The elements in one unit of length, if the step is a length."""
        return _METRES[unit] / (_METRES[self.unit] * abs(self.step)) if self.unit in _METRES else None


@dataclass(frozen=True)
class Georeference:
    crs: str | None  # as well-known text
    # x = a * column + b * row + c and y = d * column + e * row + f, at the corners of pixels.
    transform: tuple[float, ...] | None
    gcps: tuple[dict[str, Any], ...] = ()  # ground control points
    rpcs: dict[str, Any] | None = None  # a satellite's rational polynomial coefficients

    def moved(self, rows: Move, columns: Move) -> Georeference:
        transform, rpcs = self.transform, self.rpcs and dict(self.rpcs)
        if transform:
            step = [[columns.factor, 0, columns.corner], [0, rows.factor, rows.corner], [0, 0, 1]]
            transform = tuple((np.reshape(transform, (2, 3)) @ step).ravel().tolist())
        gcps = tuple(
            point | {n: (point[n] - m.corner) / m.factor for n, m in (("row", rows), ("col", columns))}
            for point in self.gcps
        )
        for name, move in (("line", rows), ("samp", columns)):
            if rpcs:
                rpcs[f"{name}_off"] = (rpcs[f"{name}_off"] - move.shift) / move.factor
                rpcs[f"{name}_scale"] /= move.factor
        return Georeference(self.crs, transform, gcps, rpcs)


@dataclass(frozen=True)
class Raster:
    values: Lazy
    names: tuple[str | None, ...]  # of the axes, where the file has them
    roles: Mapping[str, str] = field(default_factory=dict)  # where the file states them
    spacing: Mapping[str, Spacing] = field(default_factory=dict)
    geo: Georeference | None = None
    nodata: float | None = None  # what stands in the file for a missing value
    packing: tuple[Any, Any] | None = None  # a scale and an offset, or one of each for each sample
    colours: Literal["rgb", "cmyk"] | None = None  # of the first samples
    alpha: Literal["straight", "premultiplied"] | None = None  # the last sample
    palette: Any = None  # rows of RGB or RGBA, which the values name
    bits: int | None = None  # of a sample, if it does not fill its type
    profile: bytes | None = None  # ICC
    channel_names: tuple[str, ...] = ()
    is_labels: bool = False
    attrs: Mapping[str, Any] = field(default_factory=dict)
    native: Mapping[str, Any] = field(default_factory=dict)  # what only a writer of the same format uses

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(name or f"dim_{number}" for number, name in enumerate(self.names))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.values.shape, strict=True))

    @property
    def samples(self) -> int:
        """The length of the axis of samples, or 0 without one."""
        return self.values.shape[-1] if self.names[-1:] == (SAMPLES,) else 0

    def role(self, dim: str) -> str:
        return self.roles.get(dim, role_of(dim))

    def dim(self, role: str) -> str | None:
        return next((dim for dim in reversed(self.dims) if self.role(dim) == role), None)

    def spacing_of(self, role: str) -> Spacing | None:
        return self.spacing.get(self.dim(role) or "")

    def mapped(self, function: Any, *arguments: Any, by_pixel: bool = False, **changes: Any) -> Raster:
        """With `function(*arguments, block)` for its values, and the `changes` to what they then mean."""
        values = self.values.mapped(functools.partial(function, *arguments), by_pixel)
        return replace(self, values=values, **changes)

    def hiding(self, *sentinels: Any) -> Raster:
        """With these values missing, and NaN too. One that the type cannot hold matches nothing."""
        dtype = self.values.dtype
        held = [np.array(each).astype(dtype)[()] for each in sentinels if holds(dtype, each)]
        return self.mapped(_hidden, held, nodata=held[0].item()) if held else self

    def unpacked(self) -> Raster:
        if self.packing is None:
            return self
        nodata, by_pixel = math.nan if self.values.is_masked else None, np.ndim(self.packing[0]) > 0
        return self.mapped(_unpacked, *self.packing, by_pixel=by_pixel, packing=None, nodata=nodata)

    def looked_up(self) -> Raster:
        """With colours in place of a palette's classes. What is missing becomes transparent."""
        if self.palette is None:
            return self
        names, values = self.names, self.values
        if not self.samples:
            names, values = (*names, SAMPLES), values.transposed((*range(values.ndim), None))
        values = values.mapped(functools.partial(_looked_up, self.palette), by_pixel=True)
        alpha: Any = "straight" if values.shape[-1] == 4 else None
        return replace(
            self, values=values, names=names, colours="rgb", alpha=alpha, palette=None, nodata=None, bits=None
        )

    def stretched(self) -> Raster:
        """With white at the top of the type, for formats that do not know how many bits are used."""
        if self.bits is None or self.palette is not None:
            return self
        return self.mapped(_stretched, self.bits, bits=None, nodata=None)

    def in_rgb(self) -> Raster:
        """With the colours of a screen, and straight alpha."""
        raster = self
        if self.alpha == "premultiplied":
            raster = raster.mapped(_straightened, by_pixel=True, alpha="straight")
        if self.colours == "cmyk":
            raster = raster.mapped(_without_ink, by_pixel=True, colours="rgb", profile=None)
        return raster

    def filled(self) -> Raster:
        """With `nodata` where data are missing, and nowhere else. One is chosen if there is none."""
        values = self.values
        if not values.is_masked:
            return self
        nodata: Any = self.nodata if holds(values.dtype, self.nodata) else spare_value(values.dtype)
        return self.mapped(filled, nodata, nodata=nodata)

    def moved(self, moves: Mapping[str, Move]) -> Raster:
        """In the same place on a new grid."""
        spacing = dict(self.spacing)
        for dim in spacing.keys() & moves.keys():
            (step, unit, origin), (factor, shift) = spacing[dim], moves[dim]
            spacing[dim] = Spacing(step * factor, unit, origin + step * shift)
        geo = self.geo and self.geo.moved(*(moves.get(self.dim(role) or "", Move()) for role in "yx"))
        return replace(self, spacing=spacing, geo=geo)


def without(entries: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


def among(entries: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: entries[name] for name in names if name in entries}


def holds(dtype: np.dtype[Any], value: Any) -> bool:
    if value is None or dtype.kind not in "iuf":
        return False
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return not math.isfinite(value) or math.isfinite(dtype.type(value))
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value))


def spare_value(dtype: np.dtype[Any]) -> float:
    if dtype.kind == "b":
        raise ValueError("bool has no value to spare for missing data. Choose another --dtype.")
    if dtype.kind not in "iu":
        return math.nan
    # GDAL reads nodata as a float64.
    return min(np.iinfo(dtype).max, 2**53) if dtype.kind == "u" else max(np.iinfo(dtype).min, -(2**53))


def brightest(dtype: np.dtype[Any]) -> int:
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def _hidden(sentinels: list[Any], block: Any) -> Any:
    data = np.ma.getdata(block)
    mask = (data != data) | np.ma.getmask(block)
    for sentinel in sentinels:
        mask |= data == sentinel
    return np.ma.MaskedArray(data, mask)


def filled(nodata: float, block: Any) -> Any:
    data = np.ma.getdata(block)
    # A true value that equals nodata moves aside, as in GDAL, whose comparison of floats is loose.
    if data.dtype.kind == "f":
        beside = nodata * (1 - 8 * float(np.finfo(data.dtype).eps)) or float(np.finfo(data.dtype).tiny)
    else:
        beside = nodata - 1 if nodata > 0 or nodata == brightest(data.dtype) else nodata + 1
    data = np.where(data == data.dtype.type(nodata), data.dtype.type(beside), data)
    data[np.ma.getmaskarray(block)] = nodata
    return data


def _unpacked(scale: Any, offset: Any, block: Any) -> Any:
    return block.astype(np.float64) * scale + offset


def _looked_up(palette: Any, block: Any) -> Any:
    classes = np.ma.getdata(block)[..., 0]
    if np.ma.isMaskedArray(block):
        is_missing = np.ma.getmaskarray(block)
        colours = palette[np.where(is_missing[..., 0], 0, classes)]
        alpha = colours[..., 3:] if palette.shape[1] == 4 else np.uint8(255)
        return np.concatenate([colours[..., :3], alpha * ~is_missing[..., :1]], -1)
    if block.shape[-1] == 1:
        return palette[classes]
    return np.concatenate([palette[classes, :3], block[..., 1:]], -1)


def _stretched(bits: int, block: Any) -> Any:
    return (block * (brightest(block.dtype) / (2**bits - 1))).round().astype(block.dtype)


def _rounded(values: Any, dtype: np.dtype[Any]) -> Any:
    return (values if dtype.kind == "f" else values.round().clip(0, brightest(dtype))).astype(dtype)


def _straightened(block: Any) -> Any:
    colours, alpha = block[..., :-1], block[..., -1:]
    gain = np.float32(brightest(block.dtype)) / np.where(alpha == 0, np.float32(np.inf), alpha)
    return np.concatenate([_rounded(colours * gain, block.dtype), alpha], -1)


def _without_ink(block: Any) -> Any:
    white = np.float32(brightest(block.dtype))
    light = (white - block[..., :3]) * (1 - block[..., 3:4] / white)
    return np.concatenate([_rounded(light, block.dtype), block[..., 4:]], -1)
