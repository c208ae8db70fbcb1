"""GeoTIFF, and any TIFF with nodata or a mask band, through rasterio."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.extras import needing
from poolkit.cli.lazy import Lazy, Region
from poolkit.cli.raster import SAMPLES, Georeference, Raster, Spacing, among, without
from poolkit.cli.streaming import Streamer

with needing("geo", "a TIFF with georeferencing, nodata or a mask band"):
    import rasterio
    import rasterio.control
    import rasterio.rpc
    from rasterio.enums import ColorInterp, MaskFlags
    from rasterio.windows import Window

_CACHE_BYTES = 4 << 20  # GDAL's default is a twentieth of the machine's memory
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_CMYK = (ColorInterp.cyan, ColorInterp.magenta, ColorInterp.yellow, ColorInterp.black)
_LOSSLESS = ("lzw", "deflate", "zstd", "lzma", "packbits")
_RESOLUTIONS = {"x": "TIFFTAG_XRESOLUTION", "y": "TIFFTAG_YRESOLUTION"}


@contextlib.contextmanager
def _opened(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)
    try:
        with (
            rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True, GDAL_ERROR_ON_LIBJPEG_WARNING=True),
            rasterio.open(path, mode, driver="GTiff", **profile) as file,
        ):
            yield file
    except rasterio.errors.RasterioIOError as error:
        raise ValueError(f"{error.__cause__ or error}") from error  # the cause has GDAL's own words


def _read(path: Path, is_masked: bool, region: Region) -> Any:
    rows, columns, *bands = region
    with _opened(path) as file:  # a dataset serves one thread at a time
        indexes = list(file.indexes[bands[0]]) if bands else 1
        block = file.read(indexes, window=Window.from_slices(rows, columns), masked=is_masked)
    return block.transpose(1, 2, 0) if bands else block


def read(path: Path, streamer: Streamer) -> Raster:
    with _opened(path) as file:
        bands = (file.count,) * (file.count > 1)
        flags = set(file.mask_flag_enums[0])
        is_masked = MaskFlags.all_valid not in flags
        reader = functools.partial(_read, path, is_masked)
        values = Lazy.chunked(reader, file.shape + bands, file.dtypes[0], file.block_shapes[0] + bands)
        values = replace(values, weight=values.weight + 3 * is_masked, is_masked=is_masked)
        kinds, tags, structure = file.colorinterp, file.tags(), file.tags(1, "IMAGE_STRUCTURE")
        palette = (
            np.array(list(file.colormap(1).values()), np.uint8) if kinds[0] == ColorInterp.palette else None
        )
        scale, offset = (
            each[0] if len({*zip(file.scales, file.offsets, strict=True)}) == 1 else np.array(each)
            for each in (file.scales, file.offsets)
        )
        is_premultiplied = file.tags(ns="IMAGE_STRUCTURE").get("ALPHA") == "PREMULTIPLIED"
        alpha: Any = "premultiplied" if is_premultiplied else "straight"
        per_band = {
            "colorinterp": kinds,
            "units": file.units,
            "tags": [
                {n: v for n, v in file.tags(band).items() if not n.startswith("STATISTICS_")}
                for band in file.indexes
            ],
        }
        raster = Raster(
            values,
            ("y", "x") + (SAMPLES,) * len(bands),
            spacing={
                dim: Spacing(1 / n) for dim, tag in _RESOLUTIONS.items() if (n := float(tags.pop(tag, 0)))
            },
            geo=_georeference(file),
            packing=(scale, offset) if np.any(scale != 1) or np.any(offset != 0) else None,
            colours="rgb" if kinds[:3] == _RGB else "cmyk" if kinds[:4] == _CMYK else None,
            alpha=alpha if kinds[-1] == ColorInterp.alpha else None,
            palette=palette if palette is None or palette[:, 3].min() < 255 else palette[:, :3],
            bits=int(structure["NBITS"]) if "NBITS" in structure and values.dtype.kind == "u" else None,
            channel_names=tuple(name or "" for name in file.descriptions) * any(file.descriptions),
            attrs=tags | ({"units": file.units[0]} if len(set(file.units)) == 1 and file.units[0] else {}),
            native={"geotiff": (dict(file.profile), per_band, flags == {MaskFlags.per_dataset})},
        )
        return raster.hiding(file.nodata)


def _georeference(file: Any) -> Georeference:
    points, crs = file.gcps
    crs = file.crs or crs
    return Georeference(
        crs.to_wkt(version="WKT2_2019") if crs else None,
        None if file.transform.is_identity else tuple(file.transform)[:6],
        tuple(point.asdict() for point in points),
        file.rpcs and file.rpcs.to_dict(),
    )


def _profile(raster: Raster, old: dict[str, Any]) -> dict[str, Any]:
    geo, (height, width, count) = raster.geo, raster.values.shape
    profile = among(old, "interleave", *("tiled", "blockxsize", "blockysize") * old.get("tiled", False))
    if "compress" in old:
        profile["compress"] = old["compress"] if old["compress"] in _LOSSLESS else "deflate"
    if geo:
        profile |= {
            "crs": geo.crs,
            "transform": geo.transform and rasterio.Affine(*geo.transform),
            "gcps": [rasterio.control.GroundControlPoint(**point) for point in geo.gcps] or None,
            "rpcs": geo.rpcs and rasterio.rpc.RPC(**geo.rpcs),
        }
    colours = "palette" if raster.palette is not None else raster.colours or "minisblack"
    return profile | {
        "height": height,
        "width": width,
        "count": count,
        "dtype": raster.values.dtype,
        "nodata": raster.nodata,
        "photometric": colours.upper(),
        "alpha": {"straight": "YES", "premultiplied": "PREMULTIPLIED", None: "UNSPECIFIED"}[raster.alpha],
        "bigtiff": "IF_SAFER",
    }


def _with_bands_last(raster: Raster) -> Raster:
    plane = [raster.dims.index(dim) for dim in map(raster.dim, "yx") if dim]
    others = [n for n in range(raster.values.ndim) if n not in plane]
    if len(plane) != 2 or len(others) > 1:
        raise ValueError(
            f"GeoTIFF holds bands of one map, but the result has the axes {raster.dims}. Write .zarr."
        )
    values = raster.values.transposed([*plane, others[0] if others else None])
    return replace(raster, values=values, names=("y", "x", SAMPLES))


def write(path: Path, raster: Raster, streamer: Streamer) -> None:
    old, per_band, has_mask_band = raster.native.get("geotiff", ({}, {}, False))
    has_mask_band = has_mask_band and raster.values.is_masked and old["nodata"] is None
    raster = _with_bands_last(raster)
    if has_mask_band or (raster.alpha and old.get("nodata") is None):
        raster = replace(raster, nodata=None)
    else:
        raster = raster.filled()
    values = raster.values
    values = values.mapped(np.uint8) if values.dtype == bool else values
    with _opened(path, "w", **_profile(replace(raster, values=values), old)) as file:
        _describe(file, raster, per_band if len(per_band.get("tags", ())) == file.count else {})
        with streamer.in_order(values, (*file.block_shapes[0], file.count)) as results:
            for (rows, columns, _), block in results:
                window = Window.from_slices(rows, columns)
                file.write(np.ma.filled(block, 0).transpose(2, 0, 1), window=window)
                if has_mask_band:
                    file.write_mask(~np.ma.getmaskarray(block).all(-1), window=window)


def _describe(file: Any, raster: Raster, per_band: dict[str, Any]) -> None:
    attrs = dict(raster.attrs)
    units = attrs.pop("units", None)
    if "geotiff" in raster.native:
        attrs |= {_RESOLUTIONS[dim]: 1 / spacing.step for dim, spacing in raster.spacing.items()}
    file.update_tags(**without(attrs, "bidx", "ns"))
    if raster.palette is not None:
        file.write_colormap(1, dict(enumerate(map(tuple, raster.palette.tolist()))))
    elif per_band and raster.colours != "cmyk":
        file.colorinterp = per_band["colorinterp"]
    file.units = [units or own or "" for own in per_band.get("units", [None] * file.count)]
    if raster.packing:
        file.scales, file.offsets = (np.broadcast_to(each, file.count).tolist() for each in raster.packing)
    if len(raster.channel_names) == file.count:
        file.descriptions = raster.channel_names
    for band, tags in enumerate(per_band.get("tags", ()), 1):
        file.update_tags(band, **tags)
