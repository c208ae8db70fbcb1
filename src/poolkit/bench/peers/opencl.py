"""poolkit and a plain copy on an OpenCL device, timed by the queue's own events."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array

from poolkit.arrays.opencl import default_device
from poolkit.bench.peers import Options, ours
from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.table import Table
from poolkit.bench.workloads.window import Window

_cl: Any = pyopencl


@functools.cache
def _queue() -> Any:
    context = default_device().queue.context
    return _cl.CommandQueue(context, properties=_cl.command_queue_properties.PROFILING_ENABLE)


def _event_clock(call: Call, repeats: int) -> float:
    start = _cl.enqueue_marker(_queue())
    for _ in range(repeats):
        call()
    end = _cl.enqueue_marker(_queue())
    end.wait()
    return float(end.profile.end - start.profile.end) / 1e9


def _on_device(array: Any) -> Any:
    return _cl.array.to_device(_queue(), array)


def through_poolkit(work: Window | Table, arrays: Arrays, options: Options) -> Iterator[Trial]:
    if isinstance(work, Table):
        call = ours.table_call(
            work, {name: _on_device(array) for name, array in arrays.items()}, invalid="skip"
        )
        yield Trial(f'{work.op}, invalid="skip"', call, lambda y: y.get(), _event_clock)
        return
    call = ours.window_call(work, {name: _on_device(work.stored(array)) for name, array in arrays.items()})
    yield Trial(f"{work.op}_pool", call, lambda y: work.logical(y.get()), _event_clock)


def copy(work: Window | Table, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """A device copy that moves as many bytes in all as the workload must."""
    half = np.ones(sum(map(sum, work.traffic(arrays))) // 2, np.uint8)
    source, result = _on_device(half), _on_device(half)
    yield Trial(
        "enqueue_copy", lambda: _cl.enqueue_copy(_queue(), result.data, source.data), None, _event_clock
    )
