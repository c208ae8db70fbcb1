"""NumPy's .npy, which holds values and nothing else."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from poolkit.cli.lazy import RawFile
from poolkit.cli.raster import Raster
from poolkit.cli.streaming import Streamer


def read(path: Path, streamer: Streamer) -> Raster:
    mapped: Any = np.lib.format.open_memmap(path, mode="r")  # refuses pickled objects
    order = range(mapped.ndim)[:: -1 if mapped.flags.fnc else 1]
    stored = RawFile(path, mapped.transpose(order).shape, mapped.dtype, mapped.offset)
    return Raster(stored.lazy().transposed(order), (None,) * mapped.ndim)


def write(path: Path, raster: Raster, streamer: Streamer) -> None:
    if raster.values.dtype.kind == "f":
        raster = replace(raster, nodata=math.nan)
    values = raster.filled().values
    offset = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape).offset
    if hasattr(os, "posix_fallocate"):
        # A full disk is an error now, but would be a crash when a mapped page is written.
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    streamer.store(values, RawFile(path, values.shape, values.dtype, offset))
