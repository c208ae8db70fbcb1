"""TIFF through tifffile: pictures, stacks of pages, slides, ImageJ hyperstacks and OME-TIFF."""

from __future__ import annotations

import contextlib
import functools
import logging
import logging.handlers
import math
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.extras import needing
from poolkit.cli.files import format_named
from poolkit.cli.formats import microscopy
from poolkit.cli.formats.pictures import upright
from poolkit.cli.lazy import Lazy, RawFile, Region, blocks, whole
from poolkit.cli.raster import SAMPLES, Raster, Spacing
from poolkit.cli.streaming import Streamer

with needing("image", "TIFF"):
    import tifffile
    from PIL import Image

_COLOURS, _EXTRA = tifffile.PHOTOMETRIC, tifffile.EXTRASAMPLE
# Without metadata tifffile groups pages by encoding, out of order and under one palette and orientation.
_GUESSED_SERIES = ("generic", "uniform")
_PREVIEWS = ("thumbnail", "label", "macro", "overview", "map", "label image", "macro image")
_MISSING = re.compile("zeroed|missing files|failed to read|corrupted file|out of range|expected .* frames")
_GDAL_NODATA = 42113
_GEO_TAGS = {33550, 33922, 34264, 34735, 50844}
_GDAL_TAGS = {42112, _GDAL_NODATA}
_TEXT_TAGS = ("DocumentName", "Make", "Model", "DateTime", "Artist", "HostComputer", "Copyright")
_UNITS = {tifffile.RESUNIT.INCH: "inch", tifffile.RESUNIT.CENTIMETER: "centimeter"}
_LOSSLESS = ("LZW", "ADOBE_DEFLATE", "DEFLATE", "ZSTD", "LZMA", "PACKBITS")
_TILE = (256, 256)
_LARGEST_CLASSIC = 2**32 - 2**28  # less room for tags, and for data that compression makes larger


@contextlib.contextmanager
def _logged_damage_raises() -> Iterator[None]:
    """tifffile logs damage, and gives zeros or the pages that it could read."""
    logger, records = logging.getLogger("tifffile"), logging.handlers.BufferingHandler(1 << 30)
    logger.addHandler(records)
    try:
        yield
    finally:
        logger.removeHandler(records)
    for record in records.buffer:
        if record.levelno >= logging.ERROR or _MISSING.search(record.getMessage()):
            raise ValueError(record.getMessage().replace("Missing data are zeroed", ""))


class _OpenFile:
    """Stays open while it is in use. Another process opens it afresh."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._chunked: tuple[int, Any] = (-1, None)
        self.tiff = tifffile.TiffFile(path)
        self.tiff.filehandle.set_lock(True)
        self.parts = _main_parts(self.tiff)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.path, self.path.stat().st_mtime_ns)

    def __del__(self) -> None:
        if hasattr(self, "tiff"):
            self.tiff.close()

    def read(self, number: int, region: Region) -> Any:
        part = self.parts[number]
        with self._lock:  # tifffile loads pages, and opens companion files, as it goes
            if region == whole(part.shape):
                return part.asarray(maxworkers=1)
            if self._chunked[0] != number:
                store = part.aszarr(level=0) if isinstance(part, tifffile.TiffPageSeries) else part.aszarr()
                self._chunked = number, format_named("zarr_arrays").open_by_whole_chunks(store)
            array = self._chunked[1]
        return array[region]


@functools.lru_cache(maxsize=1)
def _reopened(path: Path, changed: int) -> _OpenFile:
    """A cluster's worker outlives a run, and the file may have been replaced since."""
    return _OpenFile(path)


def _main_parts(tiff: Any) -> list[Any]:
    """The series or pages that are not masks, previews or smaller copies of the largest."""
    parts: list[Any] = list(tiff.series)
    if all(each.kind in _GUESSED_SERIES for each in parts):
        parts = [page.aspage() for page in tiff.pages]
    parts = [part for part in parts if not part.keyframe.is_mask]
    named = ((part, (getattr(part, "name", "") or "").lower()) for part in parts)
    parts = [part for part, name in named if not part.keyframe.is_reduced and name not in _PREVIEWS] or parts
    if not parts:
        raise ValueError("it holds no image")
    height, width = max(
        ((part.keyframe.imagelength, part.keyframe.imagewidth) for part in parts), key=math.prod
    )

    def is_copy(page: Any) -> bool:
        return bool(
            2 * page.imagewidth <= width + 1 and abs(page.imagelength - height * page.imagewidth / width) <= 1
        )

    return [part for part in parts if width == 1 or not is_copy(part.keyframe)]


def read(path: Path, streamer: Streamer) -> Raster:
    with _logged_damage_raises():
        try:
            file = _OpenFile(path)
        except tifffile.TiffFileError as error:
            if "not a TIFF" in str(error):
                raise ValueError("it is not a .npy, PNG, JPEG or TIFF file") from None
            raise
        first = file.parts[0]
        is_single = len(file.parts) == 1 and first.size == first.keyframe.size
        is_geo = _is_for_gdal(path, file.tiff, first.keyframe, is_single)
    with _logged_damage_raises():  # apart, since the log names a missing file
        for part in file.parts:
            _check_whole(part, may_be_sparse=is_geo)
        rasters = [] if is_geo else [_part(file, number, streamer) for number in range(len(file.parts))]
    if is_geo:
        raster: Raster = format_named("geotiff").read(path, streamer)
        return raster
    if len(rasters) > 1 and not all(np.array_equal(each.palette, rasters[0].palette) for each in rasters):
        rasters = [each.looked_up() for each in rasters]
    if len({each.bits for each in rasters}) > 1:
        rasters = [each.stretched() for each in rasters]
    kinds = list(dict.fromkeys(f"{each.values.dtype} {each.values.shape}" for each in rasters))
    if len(kinds) != 1:
        raise ValueError(f"its pages must be alike, but they are {' and '.join(kinds)}")
    raster = microscopy.described(rasters[0], file.tiff, first)
    if len(rasters) > 1:
        names = ("r" if file.tiff.is_ome else None, *raster.names)
        raster = replace(raster, values=Lazy.stacked([each.values for each in rasters]), names=names)
    nodata = first.keyframe.tags.valueof(_GDAL_NODATA)
    return raster if nodata is None else raster.hiding(float(nodata))


def _is_for_gdal(path: Path, tiff: Any, page: Any, is_single: bool) -> bool:
    codes = set(page.tags.keys())
    sidecars = [path.with_suffix(end) for end in (".tfw", ".TFW", ".tifw", ".wld")]
    sidecars += [Path(f"{path}{end}") for end in (".aux.xml", ".msk")]
    if not is_single:
        if codes & _GEO_TAGS and page.is_geotiff:
            raise ValueError("it holds several georeferenced images. Extract one, or make bands of them.")
        return False
    has_mask = any(each.keyframe.is_mask for each in tiff.pages)
    is_plain = not (tiff.is_ome or tiff.is_imagej)
    return is_plain and bool(codes & (_GEO_TAGS | _GDAL_TAGS) or has_mask or any(map(Path.exists, sidecars)))


def _check_whole(part: Any, may_be_sparse: bool) -> None:
    if (start := getattr(part, "dataoffset", None)) is not None:
        if start + part.nbytes > part.parent.filehandle.size:
            raise ValueError("it ends before its pixels do")
        return
    pages: Any = part if isinstance(part, tifffile.TiffPageSeries) else [part]
    for page in pages:
        if page is None:
            raise ValueError("some of its planes are missing")
        file, counts = page.parent.filehandle, page.databytecounts
        if len(counts) < math.prod(page.keyframe.chunked) or not (may_be_sparse or all(counts)):
            raise ValueError(f"some strips or tiles of {file.name} are missing")
        if max(map(sum, zip(page.dataoffsets, counts, strict=True))) > file.size:
            raise ValueError(f"{file.name} ends before its pixels do")


def _stored(file: _OpenFile, number: int) -> Lazy:
    part = file.parts[number]
    page = part.keyframe
    start = part.dataoffset if isinstance(part, tifffile.TiffPageSeries) else page.dataoffsets[0]
    if start is not None and page.is_final and part.parent is file.tiff:
        return RawFile(file.path, part.shape, part.dtype.newbyteorder(file.tiff.byteorder), start).lazy()
    rows, columns = (
        (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
    )
    chunk = {
        "Y": rows,
        "X": columns,
        "S": page.samplesperpixel if page.planarconfig == 1 else 1,
        "Z": page.tiledepth,
    }
    chunks = tuple(chunk.get(letter, 1) for letter in _axes(part))
    return Lazy.chunked(functools.partial(file.read, number), part.shape, part.dtype, chunks)


def _axes(part: Any) -> str:
    """tifffile's letters, which an array that it saved with its shape alone may lack."""
    axes: str = part.axes
    return axes if ("Y" in axes and "X" in axes) or len(axes) < 2 else f"{axes[:-2]}YX"


def _part(file: _OpenFile, number: int, streamer: Streamer) -> Raster:
    """A series or page as a viewer shows it: upright, with 0 for black and the samples last."""
    page, axes, values = file.parts[number].keyframe, _axes(file.parts[number]), _stored(file, number)
    order = sorted(range(len(axes)), key=lambda n: axes[n] == "S")
    names = tuple(None if axes[n] in "QI" else axes[n].lower() for n in order)
    values, colours, bits = values.transposed(order), page.photometric, page.bitspersample
    # Only the JPEG decoder turns YCbCr into RGB.
    if colours == _COLOURS.CIELAB or (colours == _COLOURS.YCBCR and "JPEG" not in page.compression.name):
        return _through_pillow(file, number, names, streamer)
    is_lookup_table = file.tiff.is_imagej  # which only colours the intensities on screen
    has_palette = colours == _COLOURS.PALETTE and page.colormap is not None and not is_lookup_table
    # TIFF asks for 16-bit entries, but some programs write 8.
    palette = np.uint8(page.colormap.T >> 8 * int(page.colormap.max() > 255)) if has_palette else None
    if values.dtype == bool:
        values = values.mapped(functools.partial(np.ndarray.astype, dtype=np.uint8))
    if colours == _COLOURS.MINISWHITE and values.dtype.kind == "u" and not is_lookup_table:
        values = values.mapped(functools.partial(_inverted, bits, len(page.extrasamples)), SAMPLES in names)
    last = page.extrasamples[-1] if page.extrasamples and names[-1] == SAMPLES else None
    kind: Any = {_COLOURS.RGB: "rgb", _COLOURS.YCBCR: "rgb", _COLOURS.SEPARATED: "cmyk"}.get(colours)
    alpha: Any = {_EXTRA.UNASSALPHA: "straight", _EXTRA.ASSOCALPHA: "premultiplied"}.get(last)  # type: ignore[arg-type]
    attrs = {name: page.tags.valueof(name) for name in _TEXT_TAGS if name in page.tags}
    if page.description and not page.flags & {"shaped", "imagej", "ome", "svs"}:
        attrs["Description"] = page.description
    is_packed = values.dtype.kind == "u" and isinstance(bits, int) and bits < 8 * values.dtype.itemsize
    raster = Raster(
        values,
        names,
        spacing=_spacing(page),
        colours=kind if page.samplesperpixel - len(page.extrasamples) == {"cmyk": 4}.get(kind, 3) else None,
        alpha=alpha,
        palette=palette,
        bits=bits if is_packed else None,
        profile=page.tags.valueof("InterColorProfile"),
        attrs=attrs,
        native={"tiff": (page.compression.name, page.is_tiled and (page.tilelength, page.tilewidth))},
    )
    if (orientation := page.tags.valueof("Orientation", 1)) == 1:
        return raster
    streamer.check(2 * len(file.parts) * values.nbytes, "its turned pixels, which are held whole,")
    return upright(raster, values.read(whole(values.shape)), int(orientation))


def _inverted(bits: int, extras: int, block: Any) -> Any:
    inverted = block.dtype.type(2**bits - 1) - block
    return np.concatenate([inverted[..., :-extras], block[..., -extras:]], -1) if extras else inverted


def _through_pillow(
    file: _OpenFile, number: int, names: tuple[str | None, ...], streamer: Streamer
) -> Raster:
    part = file.parts[number]
    if len(names) != 3:
        raise ValueError("it holds a stack of Lab or YCbCr colours; convert it to RGB first")
    streamer.check(4 * len(file.parts) * part.nbytes, "its Lab or YCbCr pixels, which are held whole,")
    with Image.open(file.path) as image:
        image.seek(part.keyframe.index)
        return Raster(
            Lazy.of(np.asarray(image.convert("RGB"))), names, spacing=_spacing(part.keyframe), colours="rgb"
        )


def _spacing(page: Any) -> dict[str, Spacing]:
    unit = _UNITS.get(page.resolutionunit)
    if "XResolution" not in page.tags or not all(page.resolution) or (not unit and page.resolution == (1, 1)):
        return {}
    return {dim: Spacing(1 / count, unit) for dim, count in zip("xy", page.resolution, strict=True)}


def _resolution(raster: Raster) -> dict[str, Any]:
    x, y = map(raster.spacing_of, "xy")
    if not (x and y):
        return {}
    unit = "inch" if x.unit == "inch" else "centimeter"
    if x.per(unit) and y.per(unit):
        return {"resolution": (x.per(unit), y.per(unit)), "resolutionunit": unit}
    return {"resolution": (1 / abs(x.step), 1 / abs(y.step)), "resolutionunit": "none"}


def write(path: Path, raster: Raster, streamer: Streamer, is_ome: bool) -> None:
    if raster.values.ndim - bool(raster.samples) < 2 or not raster.values.nbytes:
        raise ValueError(f"TIFF holds images, but the result has shape {raster.values.shape}. Write .npy.")
    if raster.geo or "geotiff" in raster.native:
        format_named("geotiff").write(path, raster, streamer)
        return
    raster = raster.filled()
    values, samples = raster.values, raster.samples
    extras = [_EXTRA.UNSPECIFIED] * max(0, samples - {"rgb": 3, "cmyk": 4, None: 1}[raster.colours])
    if raster.alpha:
        extras[-1] = _EXTRA.UNASSALPHA if raster.alpha == "straight" else _EXTRA.ASSOCALPHA
    tags = [
        (name, "s", 0, str(raster.attrs[name]).encode(), True) for name in _TEXT_TAGS if name in raster.attrs
    ]
    compression, tile = raster.native.get("tiff", ("NONE", None))
    settings: dict[str, Any] = {
        "photometric": {"rgb": "rgb", "cmyk": "separated", None: "minisblack"}[raster.colours],
        "planarconfig": "contig" if samples > 1 else None,
        "extrasamples": extras or None,
        "iccprofile": raster.profile,
        "description": raster.attrs.get("Description"),
        "extratags": tags + [(_GDAL_NODATA, "s", 0, repr(raster.nodata), True)] * (raster.nodata is not None),
        "compression": None if compression == "NONE" else compression if compression in _LOSSLESS else "zlib",
        "tile": tile or None,
        "bigtiff": values.nbytes > _LARGEST_CLASSIC // (1 if compression == "NONE" else 2),
        **_resolution(raster),
    }
    if raster.palette is not None:
        colormap = np.zeros((3, 256**values.dtype.itemsize), np.uint16)
        colormap[:, : len(raster.palette)] = raster.palette[:, :3].T * np.uint16(257)
        settings |= {"photometric": "palette", "colormap": colormap}
    settings |= microscopy.settings(raster, is_ome)
    shape = values.shape[:-1] if samples == 1 else values.shape
    if 8 * values.nbytes <= min(streamer.memory, 1 << 28):
        tifffile.imwrite(path, streamer.load(values).reshape(shape), **settings)
        return
    # Strips that need encoding, as bits do, would be taken a whole page at a time.
    if (settings["compression"] or values.dtype == bool) and not settings["tile"]:
        settings["tile"] = _TILE
    rows = (*(settings["tile"] or (1, 1)), *[samples] * bool(samples))
    unit = (*[1] * (values.ndim - len(rows)), *rows)
    with streamer.in_order(values, unit) as results:
        data = _tiles(results, unit, len(rows)) if settings["tile"] else (block for _, block in results)
        tifffile.imwrite(path, data, shape=shape, dtype=values.dtype, maxworkers=1, **settings)


def _tiles(results: Iterator[tuple[Region, Any]], unit: Sequence[int], rank: int) -> Iterator[Any]:
    for _, block in results:
        for region in blocks(whole(block.shape), tuple(unit)):
            yield block[region].reshape(block[region].shape[-rank:])
