"""Pools an array on disk into another, a few blocks at a time, through Dask."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import poolkit as pk
from poolkit.spec.sizes import round_up

try:
    import dask
    import dask.array
    import dask.optimization
    import zarr
except ImportError as error:
    raise ImportError(f"streaming needs {error.name}. Install poolkit with its `dask` extra.") from None

__all__ = ["stream", "zarr"]

_dask: Any = dask
# A block in flight holds its chunk while it is mapped and once copied, parts of its neighbours,
# the span that is joined from those, and its result.
_CHUNKS_A_BLOCK = 8
_LARGEST_CHUNK = 32 << 20  # larger ones are no faster, and make the progress bar coarse
_BLOCKS_A_WORKER = 2


@dataclass(frozen=True)
class NpyFile:
    """Maps a .npy file for one access at a time, so that pages once touched do not stay in the process."""

    path: Path
    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    offset: int
    order: Literal["C", "F"]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored_dtype.newbyteorder("=")

    def __getitem__(self, span: Any) -> NDArray[Any]:
        return np.array(self._mapped("r")[span], self.dtype, order="K")

    def __setitem__(self, span: Any, block: NDArray[Any]) -> None:
        self._mapped("r+")[span] = block

    def _mapped(self, mode: Literal["r", "r+"]) -> NDArray[Any]:
        # Not `np.load`: it parses the header with `ast`, which is not thread-safe in Python 3.11.
        return np.memmap(self.path, self.stored_dtype, mode, self.offset, self.shape, self.order)

    @classmethod
    def of(cls, mapped: Any) -> NpyFile:
        order: Literal["C", "F"] = "F" if np.isfortran(mapped) else "C"
        return cls(Path(mapped.filename), mapped.shape, mapped.dtype, mapped.offset, order)

    @classmethod
    def create(cls, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], fortran: bool) -> NpyFile:
        mapped = np.lib.format.open_memmap(path, "w+", dtype, shape, fortran)
        if hasattr(os, "posix_fallocate"):
            # A full disk is an error now, but would be a crash when a mapped page is written.
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        return cls.of(mapped)


def chunk_shape(shape: Sequence[int], unit: Sequence[int], elements: int, fortran: bool) -> tuple[int, ...]:
    """The most whole units within `elements`, filling the axes that are contiguous on disk first."""
    chunk = [max(1, min(pair)) for pair in zip(shape, unit, strict=True)]
    for axis in range(len(shape)) if fortran else reversed(range(len(shape))):
        chunk[axis] = max(1, min(shape[axis], chunk[axis] * max(1, elements // math.prod(chunk))))
    return tuple(chunk)


@contextlib.contextmanager
def _scheduler(name: str) -> Iterator[tuple[Callable[..., Any], int]]:
    """A function that computes keys of a graph, and how many tasks it runs at once."""
    workers = pk.get_num_threads()
    if name == "synchronous":
        yield _dask.get, 1
    elif name == "threads":
        yield functools.partial(_dask.threaded.get, num_workers=workers), workers
    elif name == "processes":
        with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield functools.partial(_dask.multiprocessing.get, pool=pool, chunksize=1), workers
    elif ":" in name:
        import distributed

        cluster: Any = distributed
        with cluster.Client(name, set_as_default=False) as client:
            yield client.get, max(1, sum(client.nthreads().values()))
    else:
        raise ValueError(f"--scheduler {name} is not threads, processes, synchronous or a cluster's address")


def _store(block: NDArray[Any], target: Any, block_info: Any = None) -> NDArray[Any]:
    target[tuple(slice(*span) for span in block_info[0]["array-location"])] = block
    return np.empty((0,) * block.ndim)


def stream(
    array: Any,
    output: Path,
    pool: Callable[[Any], Any],
    spans: Callable[[], Mapping[int, int]],
    memory: int,
    scheduler: str,
) -> Any:
    """Write `pool(array)` to a .npy file or Zarr folder, and return it as a lazy array.

    `array` is a mapped .npy file or a Zarr array. `spans` gives the least that a chunk should cover of each
    pooled axis. About `memory` bytes of data are held at once.
    """
    mapped = isinstance(array, np.memmap)
    fortran = mapped and np.isfortran(array)
    stored = (1,) * array.ndim if mapped else array.chunks
    if mapped:
        array = NpyFile.of(array)

    def pooled(chunks: Any) -> Any:
        meta = np.empty((0,) * array.ndim, array.dtype)
        return pool(_dask.array.from_array(array, chunks, name=False, meta=meta))

    itemsize = max(array.dtype.itemsize, pooled(-1).dtype.itemsize)  # this checks the arguments too
    unit = [round_up(spans().get(axis, 1), length) for axis, length in enumerate(stored)]
    least = math.prod(chunk_shape(array.shape, unit, 0, fortran)) * itemsize * _CHUNKS_A_BLOCK
    if least > memory:
        need = -(-least >> 20)
        raise ValueError(f"these windows and stored chunks need --memory {need}M or more, not {memory} bytes")

    with _scheduler(scheduler) as (compute, workers):
        at_once = min(workers * _BLOCKS_A_WORKER, memory // least)
        chunk_bytes = min(_LARGEST_CHUNK, memory // (at_once * _CHUNKS_A_BLOCK))
        result = pooled(chunk_shape(array.shape, unit, chunk_bytes // itemsize, fortran))
        if output.suffix == ".zarr":
            # Each stored chunk must have one writer.
            chunks = tuple(max(1, length) for length in result.chunksize)
            result = result.rechunk(chunks)
            target: Any = zarr.create_array(output, shape=result.shape, dtype=result.dtype, chunks=chunks)
        else:
            target = NpyFile.create(output, result.shape, result.dtype, fortran)
        meta = np.empty((0,) * result.ndim)
        stores = result.map_blocks(_store, target, meta=meta)
        graph = dict(stores.__dask_graph__())
        blocks = np.ndindex(stores.numblocks[::-1] if fortran else stores.numblocks)
        keys = [(stores.name, *(block[::-1] if fortran else block)) for block in blocks]
        # Given the whole graph, Dask would keep every chunk that a later block overlaps, which for a volume
        # is whole planes. Reading those chunks again keeps to the cap.
        with tqdm(total=len(keys), unit="block", leave=False, disable=None) as progress:
            for start in range(0, len(keys), at_once):
                batch = keys[start : start + at_once]
                compute(_dask.optimization.cull(graph, batch)[0], batch)
                progress.update(len(batch))
    return result
