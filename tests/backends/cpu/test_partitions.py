"""Large problems are cut finely enough for a large machine. Only plans are made, so nothing is computed."""

import numpy as np
import pytest

import poolkit as pk
from poolkit.backends.cpu.program import KernelLaunch
from poolkit.backends.cpu.runtime.job import COST_PER_THREAD
from poolkit.system import threads

THREADS = 64
SLIDING = {"stride": 1, "padding": "same"}
DISK = np.hypot(*np.ogrid[-7:8, -7:8]) <= 7
LINKS = 8_000_000


def blank(*shape, dtype=np.float32):
    return np.empty(shape, dtype)  # never touched, so never mapped


IDS = blank(LINKS, dtype=np.int32)
CALLS = {
    "direct": lambda: (pk.max_pool, blank(1, 3, 4096, 4096), (2, 2), {}),
    "separable": lambda: (pk.avg_pool, blank(4096, 4096), (31, 31), SLIDING),
    "series": lambda: (pk.avg_pool, blank(50_000_000), 5000, {"stride": 1, "padding": "causal"}),
    "small planes": lambda: (pk.avg_pool, blank(256, 512, 7, 7), (7, 7), {}),
    "footprint": lambda: (pk.max_pool, blank(4096, 4096), {"footprint": DISK, **SLIDING}),
    "small median": lambda: (pk.median_pool, blank(4096, 4096), (3, 3), SLIDING),
    "large median": lambda: (pk.median_pool, blank(4096, 4096), (31, 31), SLIDING),
    "median of bytes": lambda: (pk.median_pool, blank(4096, 4096, dtype=np.uint8), (31, 31), SLIDING),
    "mode": lambda: (pk.mode_pool, blank(256, 256, 256, dtype=np.uint32), (2, 2, 2), {}),
    "gather": lambda: (pk.gather, blank(1000, 8), IDS, {}),
    "bags": lambda: (pk.gather_pool, blank(1000, 8), IDS, blank(1001, dtype=np.int32), {}),
    "scatter": lambda: (pk.scatter, blank(1_000_000, 8), IDS, blank(LINKS, 8), {}),
    "scatter into 10 rows": lambda: (pk.scatter, blank(10, 8), IDS, blank(LINKS, 8), {}),
    "elements into 10 groups": lambda: (pk.segment_pool, blank(LINKS), IDS, {"count": 10}),
    "elements into 10,000 rows": lambda: (pk.scatter, blank(10_000), IDS, blank(LINKS), {}),
    "scatter into 10,000 rows": lambda: (pk.scatter, blank(10_000, 8), IDS, blank(LINKS, 8), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_costliest_launch_has_work_for_64_threads(name, monkeypatch):
    monkeypatch.setattr(threads.limit, "value", THREADS)  # large windows cut tiles for the threads there are
    launches = []
    monkeypatch.setattr(KernelLaunch, "source", lambda launch: launches.append(launch) or "")
    *arguments, options = CALLS[name]()
    _ = pk.explain(*arguments, **options).source
    costliest = max((each for each in launches if each.tasks), key=lambda each: each.cost)
    assert costliest.tasks >= THREADS
    assert costliest.cost >= THREADS * COST_PER_THREAD
