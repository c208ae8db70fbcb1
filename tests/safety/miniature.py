"""Schedules shrunk until a small array takes the paths of a large one, on any processor."""

import contextlib
from unittest import mock

from poolkit.backends.cpu.table import schedule as table
from poolkit.backends.cpu.table import stages
from poolkit.backends.cpu.window.direct import forward_schedule, layout
from poolkit.backends.cpu.window.separable import schedule as large
from poolkit.dispatch.cache import forget_plans

_STREAMS = {"has_fast_streaming_stores": lambda: True}
_SETTINGS = {
    layout: {
        "STREAMED_FROM": 0,
        "PREFETCHED_FROM": 0,
        "READAHEAD_FROM": 0,
        "SEGMENT_BYTES": (256, 512),
        "GROUP_BYTES": 512,
    }
    | _STREAMS,
    forward_schedule: {"PART_BYTES": 256},
    large: {
        "STREAMED_BYTES": 0,
        "PREFETCHED_FROM": 0,
        "LEAST_POLYPHASE": 4,
        "ROW_BUFFER_BYTES": 4 << 10,
        "VAN_HERK_BYTES": 16 << 10,
    }
    | _STREAMS,
    table: {"STREAM_BYTES": 0, "TASK_BYTES": (256, 1024), "DIRECT_STATE_BYTES": 0, "COPY_LINKS": 8},
    stages: _STREAMS,
}


@contextlib.contextmanager
def miniature_schedules():
    """Streamed stores, prefetches, rows in segments, windows in parts, and scatters that sort."""
    with contextlib.ExitStack() as patches:
        for module, settings in _SETTINGS.items():
            patches.enter_context(mock.patch.multiple(module, **settings))
        forget_plans()
        patches.callback(forget_plans)
        yield
