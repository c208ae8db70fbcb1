"""poolkit, PyTorch, CuPy and a plain copy on a CUDA device, called as in a training loop.

PyTorch holds the data. Calls take turns on several sets of buffers, so that none finds its data in the L2
cache, and each set has another number of ids. Events time the device; the `host_` peers time the host alone.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import poolkit.torch
from poolkit.arrays.cuda import driver
from poolkit.bench.peers import Options, imaging, ours, small
from poolkit.bench.peers.pytorch import read, table_trials, tensors, timed_step, window_trials
from poolkit.bench.trial import Call, Skipped, Trial, wall_clock
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.filters import Filter
from poolkit.bench.workloads.small import SmallCall
from poolkit.bench.workloads.table import Table
from poolkit.bench.workloads.window import Window
from poolkit.spec.sizes import ceil_div

DEVICE = "cuda"
QUEUED_CALLS = 10  # between two events, so that the device does not wait for Python
CYCLED_BYTES = 256 << 20  # twice the largest L2 cache
FEWEST_SETS, MOST_SETS = 4, 64
_WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuMemAlloc", "cuMemFree")
# By the reduction, and whether it is over a disk.
_FILTERS = {
    ("median", False): "median_filter",
    ("max", True): "maximum_filter",
    ("min", True): "minimum_filter",
}

Work = Window | Table | Filter
Data = dict[str, Any]


def event_clock(call: Call, repeats: int) -> float:
    cuda: Any = torch.cuda
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats * QUEUED_CALLS):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / QUEUED_CALLS


def host_clock(call: Call, repeats: int) -> float:
    """From an empty queue, which these few launches cannot fill."""
    torch.cuda.synchronize()
    return wall_clock(call, repeats * QUEUED_CALLS) / QUEUED_CALLS


def driver_calls(call: Call) -> tuple[int, int]:
    """The kernels that poolkit launches in one call, and the times that it waits for the device."""
    with contextlib.ExitStack() as patches:
        launches, *waits = (
            patches.enter_context(mock.patch.object(driver.api(), name, wraps=getattr(driver.api(), name)))
            for name in ("cuLaunchKernel", *_WAITS)
        )
        call()
    return launches.call_count, sum(wait.call_count for wait in waits)


def _set_count(work: Work, arrays: Arrays) -> int:
    moved = sum(map(sum, work.traffic(arrays)))
    return min(max(ceil_div(CYCLED_BYTES, moved), FEWEST_SETS if isinstance(work, Table) else 1), MOST_SETS)


def _other_set(work: Work, first: Data, number: int, *, vary_batch: bool) -> Data:
    if not isinstance(work, Table):
        batch = len(first["x"]) - vary_batch * (number % ceil_div(len(first["x"]), 2))
        return {
            name: (each[:batch] if name in ("x", "grad") else each).clone() for name, each in first.items()
        }
    bags = max(work.bags - number, 1)  # the table is shared, but other rows of it are named
    lengths = {"ids": bags * work.bag, "segments": bags * work.bag, "rows": bags, "offsets": bags + 1}
    found = {name: first[name][:length].clone() for name, length in lengths.items() if name in first}
    shift = number * work.table[0] // MOST_SETS
    return found | {"table": first["table"], "ids": (found["ids"] + shift) % work.table[0]}


def _in_turn(calls: list[Call]) -> Call:
    """Results are kept for a whole turn, or else the allocator would give each the same memory."""
    upcoming, results = itertools.cycle(calls), collections.deque[Any](maxlen=len(calls))

    def call() -> Any:
        results.append(next(upcoming)())
        return results[-1]

    return call


def rotated(
    trials_on: Callable[[Data], Iterable[Trial]], work: Work, arrays: Arrays, *, on_host: bool = False
) -> Iterator[Trial]:
    """Each trial's first call is on the workload's own data, to be checked."""
    first = tensors(arrays, DEVICE)
    sets = [
        first,
        *(_other_set(work, first, n, vary_batch=on_host) for n in range(1, _set_count(work, arrays))),
    ]
    for versions in zip(*map(trials_on, sets), strict=True):
        calls = [trial.call for trial in versions]
        for call in calls[1:]:  # so that the allocator has its memory, and every class of length its plan
            call()
        if isinstance(work, Table) and work.updates_table:
            arrays["table"][...] = read(first["table"])
        yield replace(versions[0], call=_in_turn(calls), clock=host_clock if on_host else event_clock)


def _our_trials(work: Work, data: Data) -> Iterator[Trial]:
    if isinstance(work, Table):
        yield Trial(work.op, ours.table_call(work, data), read)
    elif isinstance(work, Filter):
        yield Trial(f"{work.op}_pool", ours.filter_call(work, data["x"]), read)
    elif work.post:
        yield Trial(f"{work.op}_pool", ours.window_call(work, data), read)
    else:  # tensors have their channels second, in either layout
        keywords = ours.arguments(replace(work, layout="first"))
        pool = functools.partial(ours.operation(work), window=work.window, **keywords)
        yield Trial(f"{work.op}_pool", timed_step(pool, data["x"], data.get("grad")), read)


def _pytorch_trials(work: Work, data: Data) -> Iterable[Trial]:
    if isinstance(work, Filter) or (isinstance(work, Window) and work.post):
        raise Skipped("has no such operation")
    if isinstance(work, Table):
        return table_trials(work, data)
    return window_trials(work, data, Options(1, patient=True))


def through_poolkit(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    return rotated(functools.partial(_our_trials, work), work, arrays)


def pytorch(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    return rotated(functools.partial(_pytorch_trials, work), work, arrays)


def deterministic_pytorch(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    if not isinstance(work, Table) or work.op in ("gather", "gather_pool"):
        raise Skipped("is compared on scatters only")
    torch.use_deterministic_algorithms(True)
    return pytorch(work, arrays, options)


def _host_trials(work: Work | SmallCall, arrays: Arrays, *, is_ours: bool) -> Iterator[Trial]:
    torch.set_num_threads(1)
    if isinstance(work, SmallCall):
        library = poolkit.torch.functional if is_ours else torch.nn.functional
        yield Trial(work.op, small.lookups(work, tensors(arrays, DEVICE), library), read, host_clock)
    else:
        trials_on = functools.partial(_our_trials if is_ours else _pytorch_trials, work)
        yield from rotated(trials_on, work, arrays, on_host=True)


def host_poolkit(work: Work | SmallCall, arrays: Arrays, options: Options) -> Iterator[Trial]:
    return (replace(trial, count=driver_calls) for trial in _host_trials(work, arrays, is_ours=True))


def host_pytorch(work: Work | SmallCall, arrays: Arrays, options: Options) -> Iterator[Trial]:
    return _host_trials(work, arrays, is_ours=False)


def copy(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """A device copy that moves as many bytes in all as the workload must."""
    half = sum(map(sum, work.traffic(arrays))) // 2
    pairs = torch.ones(
        _set_count(work, arrays), 2, ceil_div(half, 512) * 512, dtype=torch.uint8, device=DEVICE
    )
    calls: list[Call] = [functools.partial(result.copy_, source) for source, result in pairs]
    yield Trial("copy_", _in_turn(calls), None, event_clock)


def _ndimage_trial(cupy: Any, ndimage: Any, work: Filter, x: Any) -> Trial:
    if work.nan or work.stride != 1 or (work.op, bool(work.disk)) not in _FILTERS:
        raise Skipped("has no such filter")
    if work.op == "median" and not all(side % 2 for side in work.window):
        raise Skipped("does not average the middle two")
    name = _FILTERS[work.op, bool(work.disk)]
    window = {"footprint": cupy.asarray(work.footprint)} if work.disk else {"size": work.window}
    call = functools.partial(getattr(ndimage, name), x, mode="nearest", **window)
    return Trial(name, call, lambda y: work.delayed(cupy.asnumpy(y)), interior_only=not work.disk)


def cupy(work: Work, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """CuPy and PyTorch both start on the default stream, so PyTorch's events bracket CuPy's kernels."""
    import cupy
    from cupyx.scipy import ndimage

    from poolkit.bench.peers.plain_numpy import table_trial

    def trials_on(held: Data) -> Iterator[Trial]:
        data = {name: cupy.asarray(tensor) for name, tensor in held.items()}
        if isinstance(work, Table):
            yield replace(table_trial(cupy, work, data), read=cupy.asnumpy)
        elif isinstance(work, Filter):
            yield _ndimage_trial(cupy, ndimage, work, data["x"])
        else:
            yield imaging.filter_trial(ndimage, work, data["x"], cupy.asnumpy)

    if isinstance(work, Window):
        imaging.require(work, *imaging.FILTER_TYPES)
    return rotated(trials_on, work, arrays)
