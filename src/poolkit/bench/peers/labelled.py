"""xarray's `coarsen` and `rolling`, and poolkit on the same DataArray."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray

import poolkit as pk
from poolkit.bench.peers import Options
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.labelled import DIMS, Field


def _labelled(work: Field, arrays: Arrays) -> Any:
    days, rows, columns = work.shape
    coords = {
        "time": np.datetime64("2000-01-01", "ns") + np.arange(days) * np.timedelta64(1, "D"),
        "lat": np.linspace(-89.5, 89.5, rows),
        "lon": np.linspace(0.5, 359.5, columns),
    }
    x = xarray.DataArray(arrays["x"], coords, DIMS)
    return x.chunk(dict(zip(DIMS, work.chunks, strict=True))) if work.chunks else x


def trials(work: Field, arrays: Arrays, options: Options) -> Iterator[Trial]:
    warnings.simplefilter("ignore", RuntimeWarning)  # of windows with no value
    x = _labelled(work, arrays)

    def call(**settings: Any) -> Any:
        with xarray.set_options(**settings):  # type: ignore[no-untyped-call]
            is_rolling = work.method == "rolling"
            windows = x.rolling(work.windows, min_periods=1) if is_rolling else x.coarsen(work.windows)
            return getattr(windows, work.op)().compute(num_workers=options.threads)

    # Only a window along one axis can go to these, and numbagg has no median.
    names = ("bottleneck", "numbagg")[: 2 - (work.op == "median")]
    helpers = [
        n for n in names if importlib.util.find_spec(n) and (work.method, len(work.windows)) == ("rolling", 1)
    ]
    for name in helpers:
        settings = {"use_bottleneck": name == "bottleneck", "use_numbagg": name == "numbagg"}
        yield Trial(f"rolling with {name}", functools.partial(call, **settings))
    if not helpers:
        yield Trial(work.method, call)


def through_poolkit(work: Field, arrays: Arrays, options: Options) -> Iterator[Trial]:
    x, pool = _labelled(work, arrays), getattr(pk, f"{'avg' if work.op == 'mean' else work.op}_pool")
    placement = {"stride": 1, "padding": "causal"} if work.method == "rolling" else {}
    yield Trial(
        pool.__name__,
        lambda: pool(x, work.windows, skipna=True, **placement).compute(num_workers=options.threads),
    )
