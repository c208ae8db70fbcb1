"""Reads a lazy array block by block on several workers, holding no more than a cap."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

import poolkit as pk
from poolkit.cli.extras import needing
from poolkit.cli.lazy import Lazy, Region, blocks, clipped, grown, shrunk, whole
from poolkit.cli.pieces import stopping
from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div, round_up
from poolkit.system import machine

_USUAL_CAP = 1 << 30


@dataclass(frozen=True)
class Streamer:
    """Without a `cap`, the usual one is exceeded where a file's chunks or a whole picture need more."""

    cap: int | None = None
    scheduler: str = "threads"

    @property
    def memory(self) -> int:
        return min(_USUAL_CAP, machine.usable_memory() // 4) if self.cap is None else self.cap

    def check(self, need: int, what: str) -> None:
        if self.cap is not None and need > self.cap:
            enough = min(4 * need, need + (256 << 20))  # the pieces grow with the cap
            raise ValueError(f"{what} need --memory {ceil_div(enough, 1 << 20)}M, not {self.cap} bytes")
        if need > machine.usable_memory():
            raise ValueError(f"{what} need {need >> 20:,} MiB at once, which is more than this machine has")

    def store(self, values: Lazy, target: Any, unit: Shape | None = None) -> None:
        """Workers write to `target` themselves. Each `unit`, such as a stored chunk, has one writer."""
        size = values.dtype.itemsize
        encoding = 0 if unit is None else 3 * math.prod(unit) * size
        unit = unit or (1,) * values.ndim
        shape = clipped(list(map(round_up, values.chunks, unit)), values.shape)
        shape = shrunk(shape, lambda shape: math.prod(shape) * values.weight <= self.memory // 8, unit)
        cost = values.overhead + math.prod(shape) * values.weight + encoding
        self.run(functools.partial(_store, values.read, target), values.shape, shape, cost)

    def run(self, task: Callable[[Region], Any], shape: Shape, block: Shape, cost: int) -> None:
        """Run a task, which holds `cost` bytes, on each block of an array."""
        with self._results(task, shape, block, cost) as results:
            collections.deque(results, 0)

    def in_order(
        self, values: Lazy, unit: Shape
    ) -> contextlib.AbstractContextManager[Iterator[tuple[Region, Any]]]:
        """Blocks of whole units, such that the units come in row-major order."""
        most = min(math.prod(values.chunks), self.memory // 16 // values.weight)
        shape = grown(unit, values.shape, lambda shape: math.prod(shape) <= most)
        held = math.prod(shape) * values.weight
        return self._results(values.read, values.shape, shape, values.overhead + 3 * held)

    def load(self, values: Lazy) -> Any:
        self.check(3 * values.nbytes, "a picture and its encoder, which are held whole,")
        array = values.empty(values.shape)
        with self.in_order(values, (1,) * values.ndim) as results:
            for region, block in results:
                array[region] = block
        return array

    @contextlib.contextmanager
    def _results(
        self, task: Callable[[Region], Any], shape: Shape, block: Shape, cost: int
    ) -> Iterator[Iterator[tuple[Region, Any]]]:
        """Nothing is running any more once the `with` block has ended, however it ends."""
        self.check(cost, "these windows and stored chunks")
        count = math.prod(map(ceil_div, shape, block))
        bar = tqdm(total=count, unit="block", leave=False, disable=None)

        def results(executor: Any, at_once: int) -> Iterator[tuple[Region, Any]]:
            running: collections.deque[tuple[Region, Any]] = collections.deque()
            regions = blocks(whole(shape), block)
            for _ in range(count):
                while len(running) < at_once and (region := next(regions, None)) is not None:
                    running.append((region, executor.submit(task, region)))
                yield running[0][0], running.popleft()[1].result()
                bar.update()

        # The rest of the cap is for what the allocators keep of the memory that tasks have freed.
        most = max(1, min(count, self.memory * 2 // 3 // max(cost, 1)))
        pk.set_recycling(max_bytes=self.memory // 16)
        try:
            with bar, _executor(self.scheduler, most) as (executor, workers):
                yield results(executor, min(most, 2 * workers))  # one that waits keeps a worker from idling
        finally:
            pk.set_recycling()


def _store(read: Callable[[Region], Any], target: Any, region: Region) -> None:
    target[region] = read(region)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command answers Ctrl-C for all
    pk.set_num_threads(1)
    pk.set_recycling(False)


@contextlib.contextmanager
def _executor(name: str, most: int) -> Iterator[tuple[concurrent.futures.Executor, int]]:
    workers = 1 if name == "synchronous" else min(most, pk.get_num_threads())
    if name in ("threads", "synchronous"):
        stopping.clear()
        with concurrent.futures.ThreadPoolExecutor(workers) as threads:
            try:
                yield threads, workers
            except BaseException:
                stopping.set()
                raise
    elif name == "processes":
        others = set(multiprocessing.active_children())
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(workers, context, _start_worker) as processes:
            try:
                yield processes, workers
            except BaseException:
                for process in set(multiprocessing.active_children()) - others:
                    process.kill()
                raise
    elif ":" in name:
        with needing("dask", "a cluster"):
            import distributed

        cluster: Any = distributed
        with (
            cluster.Client(name, set_as_default=False) as client,
            client.get_executor(pure=False) as executor,
        ):
            yield executor, max(1, sum(client.nthreads().values()))
    else:
        raise ValueError(f"--scheduler {name} is not threads, processes, synchronous or a cluster's address")
