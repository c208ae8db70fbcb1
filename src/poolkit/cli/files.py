"""Which format a path has, reading arrays from it, and replacing an output only once the new one is whole."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

IMAGE_FORMATS = ("png", "jpeg", "tiff")
_SUFFIXES = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".tif": "tiff",
    ".tiff": "tiff",
}
_SIGNATURES = {b"\x93NUMPY": "npy", b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"II": "tiff", b"MM": "tiff"}


@dataclass(frozen=True)
class InputFile:
    """`array` is in memory for an image, memory-mapped for .npy, and a Zarr array for Zarr."""

    array: Any
    format: str
    has_channels: bool = False
    profile: bytes | None = None


def output_format(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot tell what format to give {path}. End its name in {', '.join(_SUFFIXES)}.")
    return _SUFFIXES[path.suffix.lower()]


def _is_zarr_array(path: Path) -> bool:
    marker = path / "zarr.json"
    if marker.is_file():
        return bool(json.loads(marker.read_bytes()).get("node_type") == "array")
    return (path / ".zarray").is_file()


def _input_format(path: Path) -> str:
    """By content, since a name is often wrong or missing."""
    if path.is_dir():
        if not _is_zarr_array(path):
            raise ValueError(
                "it is a folder but not a Zarr array; in a Zarr group, name the array's own folder"
            )
        return "zarr"
    with path.open("rb") as file:
        start = file.read(8)
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    raise ValueError("it is not a .npy, PNG, JPEG or TIFF file" if start else "it is empty")


def _open_zarr(path: Path) -> Any:
    from poolkit.cli.streaming import zarr

    array = zarr.open_array(path, mode="r")
    description = {**array.metadata.to_dict(), "attributes": None, "dimension_names": None}
    if "pickle" in str(description).lower():
        raise ValueError("its chunks are pickles, which could run code")
    return array


def _read(path: Path) -> InputFile:
    name = _input_format(path)
    if name == "npy":
        return InputFile(np.lib.format.open_memmap(path, mode="r"), name)  # refuses pickled objects
    if name == "zarr":
        return InputFile(_open_zarr(path), name)
    from poolkit.cli import images

    picture = images.read_tiff(path) if name == "tiff" else images.read_png_or_jpeg(path)
    return InputFile(picture.pixels, name, picture.has_channels, picture.profile)


def read(path: Path) -> InputFile:
    try:
        return _read(path)
    except Exception as error:  # decoders raise all sorts of things at damaged files
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def replacing(path: Path, folder: bool = False) -> Iterator[Path]:
    """Gives a path to write to. What is there takes `path`'s place if the block ends without an error."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not (_is_zarr_array(target) if folder else target.is_file()):
        raise ValueError(f"will not replace {path}, which is not a {'Zarr array' if folder else 'file'}")
    try:
        with tempfile.TemporaryDirectory(prefix=".poolkit-", dir=target.parent) as staging:
            new, old = Path(staging, "new" + path.suffix.lower()), Path(staging, "old")
            yield new
            if target.exists():
                shutil.copymode(target, new)
            try:
                if target.is_dir():
                    target.rename(old)  # a folder cannot be replaced in one step
                new.replace(target)
            except BaseException:
                if old.exists():
                    old.rename(target)
                raise
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
