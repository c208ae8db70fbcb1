"""PNG and JPEG, which are held whole. Pillow does all but PNG's samples, which it would cut to 8 bits."""

from __future__ import annotations

import io
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from poolkit.cli.extras import needing
from poolkit.cli.lazy import Lazy
from poolkit.cli.raster import SAMPLES, Raster, Spacing, among, brightest
from poolkit.cli.streaming import Streamer

with needing("image", "an image"):
    import imagecodecs
    from PIL import ExifTags, Image, ImageOps, ImageSequence, PngImagePlugin, UnidentifiedImageError

MOST_PIXELS = 2**32
_FORMATS = ("PNG", "JPEG")
_JPEG_LONGEST_SIDE = 65500
_JPEG_QUALITY = 95
_JPEG_PIXELS_A_BYTE = 1024  # twice what a bit for each 8x8 block gives
_TAGS: Any = ExifTags.Base
Image.MAX_IMAGE_PIXELS = None  # large rasters are what this command is for


def is_picture(path: Path) -> bool:
    try:
        Image.open(path, formats=_FORMATS).close()
    except UnidentifiedImageError:
        return False
    return True


def upright(raster: Raster, pixels: Any, orientation: int) -> Raster:
    """A raster with these pixels, turned as an EXIF or TIFF orientation says."""
    marks = Image.fromarray(np.array([[0, 1], [2, 3]], np.uint8))
    marks.getexif()[_TAGS.Orientation] = orientation
    (first, right), _ = np.asarray(ImageOps.exif_transpose(marks)).tolist()  # where the corners come from
    y, x = (raster.dims.index(dim) for dim in "yx")
    pixels = np.flip(pixels, tuple(axis for axis, bit in ((y, 2), (x, 1)) if first & bit))
    if abs(right - first) == 1:
        return replace(raster, values=Lazy.of(pixels))
    spacing = {{"x": "y", "y": "x"}.get(dim, dim): each for dim, each in raster.spacing.items()}
    return replace(raster, values=Lazy.of(pixels.swapaxes(y, x)), spacing=spacing)


def read(path: Path, streamer: Streamer) -> Raster:
    with Image.open(path, formats=_FORMATS) as image:
        is_png = image.format == "PNG"  # the further frames of a camera's JPEG are previews
        count = image.width * image.height * (getattr(image, "n_frames", 1) if is_png else 1)
        if count > MOST_PIXELS:
            raise ValueError(f"it declares {count:,} pixels; the limit for PNG and JPEG is 2**32")
        if not is_png and count > _JPEG_PIXELS_A_BYTE * path.stat().st_size:
            raise ValueError(
                f"it is too short to hold the {image.width}x{image.height} pixels that it declares"
            )
        streamer.check(count * (4 if image.mode == "L" else 12), "its pixels, which are held whole,")
        image.verify()  # decoding alone skips PNG's checksums
    with Image.open(path, formats=_FORMATS) as image:
        pixels, palette = _png_pixels(path, image) if is_png else (np.asarray(_plain(image)), None)
        is_animated = is_png and getattr(image, "n_frames", 1) - image.info.get("default_image", 0) > 1
        samples = pixels.shape[-1] if pixels.ndim - is_animated == 3 else 0
        exif, info = image.getexif(), cast(dict[str, Any], image.info)
        dpi, texts = info.get("dpi") or (0, 0), getattr(image, "text", {}).items()
        raster = Raster(
            Lazy.of(pixels),
            ("t",) * is_animated + ("y", "x") + (SAMPLES,) * bool(samples),
            spacing={dim: Spacing(1 / float(n), "inch") for dim, n in zip("xy", dpi, strict=True) if n > 0},
            colours="rgb" if samples > 2 else None,
            alpha="straight" if samples in (2, 4) else None,
            palette=palette,
            profile=None if image.mode == "CMYK" else info.get("icc_profile"),
            attrs={name: text for name, text in texts if not name.startswith(("XML:", "Raw profile"))},
            native={"picture": (_lasting_exif(exif), among(info, "gamma", "chromaticity", "srgb"))},
        )
        return upright(raster, pixels, exif.get(_TAGS.Orientation, 1))


def _plain(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        return image
    return image.convert(
        ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    )


def _png_pixels(path: Path, image: Any) -> tuple[Any, Any]:
    pixels = imagecodecs.png_decode(path.read_bytes())  # unlike Pillow, it objects if rows are missing
    if image.n_frames > 1:
        if pixels.dtype == np.uint16 and pixels.ndim == 3:
            raise ValueError(
                "an animated PNG of 16-bit colour cannot be decoded. Save its frames one by one."
            )
        hidden = int(image.default_image)  # a picture for viewers that cannot animate
        frames = [np.asarray(_plain(frame)) for frame in ImageSequence.Iterator(image)][hidden:]
        image.seek(0)
        return np.stack(frames) if len(frames) > 1 else frames[0], None
    if image.mode != "P":
        return pixels, None
    image.apply_transparency()
    mode = image.palette.mode
    return np.asarray(image), np.array(image.getpalette(mode), np.uint8).reshape(-1, len(mode))


def _lasting_exif(exif: Image.Exif) -> bytes:
    """All but what describes the old grid of pixels."""
    kept = Image.Exif()
    kept.load(exif.tobytes())
    stale = ("Orientation", "XResolution", "YResolution", "ResolutionUnit", "ImageWidth", "ImageLength")
    for name in (*stale, "ExifImageWidth", "ExifImageHeight"):
        kept.pop(_TAGS[name], None)
        if ExifTags.IFD.Exif in kept:
            kept.get_ifd(ExifTags.IFD.Exif).pop(_TAGS[name], None)
    return kept.tobytes() if kept else b""


def _pixels(raster: Raster, streamer: Streamer, name: str, types: tuple[str, ...]) -> Any:
    """As (height, width, samples). What is missing is transparent."""
    values = raster.values
    if values.dtype.name not in (*types, "bool"):
        raise ValueError(
            f"{name} holds {' or '.join(types)}, but the result is {values.dtype.name}. "
            "Write .npy or .tiff, or round and saturate it with --dtype."
        )
    if values.ndim - bool(raster.samples) != 2 or raster.samples > 4 or not values.nbytes:
        raise ValueError(
            f"{name} holds one image of up to 4 channels, but the result has shape {values.shape}. "
            "Write .npy or .tiff."
        )
    if raster.samples in (2, 4) and not raster.alpha:
        raise ValueError(
            f"{name} would take the last of these {raster.samples} bands for alpha. Write .tiff."
        )
    pixels = streamer.load(values).reshape(*values.shape[:2], -1)
    is_missing = np.ma.getmaskarray(pixels).all(-1, keepdims=True) if np.ma.is_masked(pixels) else None
    pixels = np.ma.filled(pixels, 0)
    pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
    if is_missing is None or raster.alpha:
        return pixels
    return np.concatenate([pixels, ~is_missing * pixels.dtype.type(brightest(pixels.dtype))], -1)


def _image(pixels: Any) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _settings(raster: Raster) -> dict[str, Any]:
    dpi = [spacing and spacing.per("inch") for spacing in map(raster.spacing_of, "xy")]
    found = {"icc_profile": raster.profile, "exif": raster.native.get("picture", (b"",))[0]}
    # Beyond JPEG's 16 bits a resolution is a microscope's, and means nothing to a viewer.
    return found | ({"dpi": dpi} if all(n and 0.5 < n < 2**16 for n in dpi) else {})


def write_png(path: Path, raster: Raster, streamer: Streamer) -> None:
    if raster.values.is_masked or raster.values.dtype != np.uint8:
        raster = raster.looked_up()
    pixels, chunks = _pixels(raster, streamer, "PNG", ("uint8", "uint16")), PngImagePlugin.PngInfo()
    colour = raster.native.get("picture", (b"", {}))[1]
    for name, chunk in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
        if name in colour:
            chunks.add(chunk, b"".join(struct.pack(">I", round(n * 1e5)) for n in np.ravel(colour[name])))
    if "srgb" in colour:
        chunks.add(b"sRGB", bytes([colour["srgb"]]))
    for name, text in raster.attrs.items():
        if isinstance(text, str) and name.isascii():
            chunks.add_text(name[:79], text)
    if pixels.dtype == np.uint8 or pixels.shape[-1] == 1:
        image = _image(pixels)
        if raster.palette is not None:
            image.putpalette(raster.palette[:256].tobytes(), "RGBA"[: raster.palette.shape[1]])
        image.save(path, "PNG", pnginfo=chunks, **_settings(raster))
        return
    # Pillow cannot write 16-bit colour, and libpng's wrapper no metadata: join the chunks of both.
    described, encoded = io.BytesIO(), bytes(imagecodecs.png_encode(pixels))
    Image.new("RGB", (1, 1)).save(described, "PNG", pnginfo=chunks, **_settings(raster))
    stream = PngImagePlugin.ChunkStream(described)
    described.seek(header := encoded.index(b"IDAT") - 4)
    while (found := stream.read())[0] != b"IDAT":
        described.seek(found[2] + 4, io.SEEK_CUR)
    path.write_bytes(encoded[:header] + described.getvalue()[header : found[1] - 8] + encoded[header:])


def write_jpeg(path: Path, raster: Raster, streamer: Streamer) -> None:
    pixels = _pixels(raster.looked_up(), streamer, "JPEG", ("uint8",))
    image = _image(pixels)
    if image.has_transparency_data and pixels[..., -1].min() < 255:
        raise ValueError("JPEG cannot hold the result's transparency or missing data. Write .png or .tiff.")
    if max(image.size) > _JPEG_LONGEST_SIDE:
        raise ValueError(f"JPEG cannot hold a side of {max(image.size)} pixels. Write .png or .tiff.")
    image.convert(image.mode.removesuffix("A")).save(path, "JPEG", quality=_JPEG_QUALITY, **_settings(raster))
