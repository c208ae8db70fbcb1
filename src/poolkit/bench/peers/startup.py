"""First calls, each timed inside a new interpreter."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Workload
from poolkit.bench.workloads.program import ColdCalls, FirstResult
from poolkit.bench.workloads.window import Window

_FIRST_RESULT = """
import time
start = time.perf_counter()
{statements}
print(time.perf_counter() - start)
"""

# Imports and the thread pool are charged to `first_result`; a first call of another kind gets them done.
_COLD_CALLS = """
import time
import numpy as np
{prepare}
data = np.random.default_rng(0).standard_normal({elements}, np.float32)
total = 0
for op, shape, window, stride, padding, axes in {calls}:
    x = data[: np.prod(shape)].reshape(shape)
    start = time.perf_counter()
    result = {call}
    total += time.perf_counter() - start
    corner = [slice(0, 1)] * x.ndim
    for axis, k, p in zip(axes, window, padding):
        corner[axis] = slice(0, k - p)
    truth = x[tuple(corner)].max() if op == "max" else x[tuple(corner)].mean()
    assert abs(np.asarray(result).flat[0] - truth) < 1e-4, "the result is wrong"
print(total)
"""


def _seconds_printed(program: str, cache: str) -> float:
    # An installed package has its bytecode; a checkout gets it from the call that is checked.
    environment = {**os.environ, "POOLKIT_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return float(done.stdout.split()[-1])


def _own_clock(call: Call, repeats: int) -> float:
    return sum(float(call()) for _ in range(repeats))


def _first_result(name: str, statements: str) -> Trial:
    # The checking call fills this cache. It is removed when the trial is dropped.
    cache = tempfile.TemporaryDirectory()
    program = _FIRST_RESULT.format(statements=statements)
    return Trial(name, lambda: _seconds_printed(program, cache.name), None, _own_clock)


def _cold_calls(name: str, work: ColdCalls, prepare: str, call: str) -> Trial:
    def stored_shape(w: Window) -> tuple[int, ...]:
        return (w.shape[0], *w.shape[2:], w.shape[1]) if w.layout == "last" else w.shape

    calls = [(w.op, stored_shape(w), w.window, w.stride, w.padding, w.axes) for w in work.calls]
    elements = f"max(np.prod(call[1]) for call in {calls})"
    program = _COLD_CALLS.format(prepare=prepare, elements=elements, calls=calls, call=call)

    def run() -> float:
        with tempfile.TemporaryDirectory() as cache:
            return _seconds_printed(program, cache)

    return Trial(name, run, None, _own_clock)


def poolkit(work: Workload, *_: object) -> Iterator[Trial]:
    if isinstance(work, FirstResult):
        call = f"pk.max_pool(np.ones({work.call.shape}, np.float32), {work.call.window})"
        yield _first_result("import and call", f"import numpy as np, poolkit as pk\nassert {call}.min() == 1")
    elif isinstance(work, ColdCalls):
        prepare = "import poolkit as pk\npk.min_pool(np.ones((1024, 1024)), (2, 1))"
        call = "getattr(pk, op + '_pool')(x, window, stride=stride, padding=padding[0], axes=axes)"
        yield _cold_calls("compiles included", work, prepare, call)


def pytorch(work: Workload, *_: object) -> Iterator[Trial]:
    if isinstance(work, ColdCalls) and len(work.calls) > 1:
        prepare = "import torch\ntorch.max_pool2d(torch.ones(4, 512, 512), 2)"
        call = "torch.max_pool2d(torch.from_numpy(x), window, stride, padding)"
        yield _cold_calls("max_pool2d", work, prepare, call)


def numba(work: Workload, *_: object) -> Iterator[Trial]:
    if isinstance(work, FirstResult):
        yield _first_result("import alone", "import numba")
