"""A pyramid from the `poolkit` command and from ngff-zarr, with the same chunks and codec."""

from __future__ import annotations

import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarr

from poolkit.bench.peers import Options
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.labelled import CHUNK_SIDE, Pyramid

_NGFF_ZARR = """
import dask, dask.array, ngff_zarr, zarr
dask.config.set(num_workers={threads})
image = ngff_zarr.to_ngff_image(dask.array.from_zarr("in.zarr"), ["z", "y", "x"])
levels = ngff_zarr.to_multiscales(image, {factors}, ngff_zarr.Methods.DASK_BIN_SHRINK, {side}, cache=False)
ngff_zarr.to_ngff_zarr("out.zarr", levels, "0.5")
"""


def _trial(name: str, work: Pyramid, arguments: list[str]) -> Trial:
    """One run of a new interpreter, which is both checked and timed. Its files go with the trial."""
    folder = tempfile.TemporaryDirectory()

    @functools.cache
    def seconds() -> float:
        volume = Path(folder.name, "in.zarr")
        array = zarr.create_array(volume, shape=(work.size,) * 3, chunks=(CHUNK_SIDE,) * 3, dtype="uint16")
        array.blocks[0, 0, 0] = work.chunk()
        for index in list(itertools.product(map(str, range(work.size // CHUNK_SIDE)), repeat=3))[1:]:
            volume.joinpath("c", *index[:2]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(volume / "c/0/0/0", volume.joinpath("c", *index))
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder.name, check=True)
        return time.perf_counter() - start

    def levels() -> tuple[Any, ...]:
        seconds()
        group: Any = zarr.open_group(Path(folder.name, "out.zarr"), mode="r")
        return tuple(group[each["path"]] for each in group.attrs["ome"]["multiscales"][0]["datasets"])

    return Trial(name, levels, lambda level: level, lambda _, repeats: seconds() * repeats)


def command(work: Pyramid, arrays: Arrays, options: Options) -> Iterator[Trial]:
    line = f"-m poolkit pool in.zarr out.zarr --levels {work.batch} --memory {work.memory}"
    yield _trial("--levels", work, line.split())


def ngff_zarr(work: Pyramid, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """With no cap on its memory, and the quicker of its two ways to average blocks."""
    factors = [2**number for number in range(1, work.batch)]
    program = _NGFF_ZARR.format(threads=options.threads, factors=factors, side=CHUNK_SIDE)
    yield _trial("dask_bin_shrink", work, ["-c", program])
