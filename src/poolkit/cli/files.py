"""Which format a path has, and replacing an output only once the new one is whole."""

from __future__ import annotations

import contextlib
import importlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.raster import Raster
from poolkit.cli.streaming import Streamer

MOST_ELEMENTS = 2**44
_SUFFIXES = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".tif": "tiff",
    ".tiff": "tiff",
}
_SIDECARS = (".aux.xml", ".ovr", ".msk")  # GDAL takes these for part of the file whose name they extend


def format_named(name: str) -> Any:
    """A module of `formats`. Each imports its own libraries."""
    return importlib.import_module(f"poolkit.cli.formats.{name}")


def _is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_in_group(path: Path) -> bool:
    return _kind(path.resolve().parent) == "Zarr group"


def output_format(path: Path) -> str:
    if path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if is_in_group(path):
        return "zarr"
    raise ValueError(f"cannot tell what format to give {path}. End its name in {', '.join(_SUFFIXES)}.")


def read(path: Path, streamer: Streamer) -> Raster:
    """The format is told by content, since a name is often wrong or missing."""
    try:
        raster = _read(path.resolve(), streamer)
        if math.prod(raster.values.shape) > MOST_ELEMENTS:
            raise ValueError(f"it declares the shape {raster.values.shape}; the limit is 2**44 elements")
    except Exception as error:  # decoders raise all sorts of things at damaged files
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return raster


def _read(path: Path, streamer: Streamer) -> Raster:
    if path.is_dir():
        if not _is_zarr(path):
            raise ValueError("it is a folder, but not a Zarr array or group")
        name = format_named("zarr_arrays").kind_of(path)
    else:
        with path.open("rb") as file:
            is_npy = file.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)
        name = "npy" if is_npy else "pictures" if format_named("pictures").is_picture(path) else "tiff"
    raster: Raster = format_named(name).read(path, streamer)
    return raster


@contextlib.contextmanager
def replacing(path: Path, kind: str = "file") -> Iterator[Path]:
    """Gives a path to write to. What is there takes `path`'s place if the block ends without an error.

    `kind` is "file", "Zarr array" or "Zarr group", and only another of that kind is replaced.
    """
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and kind != _kind(target):
        raise ValueError(f"will not replace {path}, which is not a {kind}")
    try:
        with tempfile.TemporaryDirectory(prefix=".poolkit-", dir=target.parent) as staging:
            new, old = Path(staging, "new" + path.suffix.lower()), Path(staging, "old")
            yield new
            if is_replaced := target.exists():
                shutil.copymode(target, new)
            try:
                if target.is_dir():
                    target.rename(old)  # a folder cannot be replaced in one step
                new.replace(target)
            except BaseException:
                if old.exists() and not target.exists():
                    old.rename(target)
                raise
            for suffix in _SIDECARS if _SUFFIXES.get(new.suffix) == "tiff" else ():
                if Path(f"{new}{suffix}").exists():
                    Path(f"{new}{suffix}").replace(f"{target}{suffix}")
                elif is_replaced:
                    Path(f"{target}{suffix}").unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _kind(path: Path) -> str:
    if _is_zarr(path):
        return "Zarr group" if format_named("zarr_arrays").is_group(path) else "Zarr array"
    return "file" if path.is_file() else "folder"
