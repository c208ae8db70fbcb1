"""The same bits at every thread count, from plans that were made at that count."""

import numpy as np
import pytest

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.dispatch.cache import forget_plans
from poolkit.frameworks import host
from poolkit.spec.dtypes import FLOAT32


def solved_afresh(problem, inputs):
    forget_plans()
    return host.solve(problem, inputs)


@pytest.mark.parametrize(
    ("op", "shape", "window", "options"),
    [
        (pk.avg_pool, (100, 100, 32), (11, 11), {"axes": (0, 1), "dilation": 69}),
        (pk.avg_pool, (100, 100, 32), (11, 11), {"axes": (0, 1), "dilation": 69, "edge": "wrap"}),
        (pk.avg_pool, (100, 100, 32), (11, 11), {"axes": (0, 1), "dilation": 62, "edge": "wrap"}),
        (pk.sum_pool, (600, 700), (31, 9), {"dilation": (3, 1)}),
        (pk.max_pool, (600, 700), (31, 31), {}),
    ],
)
def test_results_and_gradients_do_not_depend_on_the_thread_count(op, shape, window, options):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    pool = describe_call(op, x, window, stride=1, padding="same", **options).problem.recording(["x"])
    step, found, before = pool.gradient("x", FLOAT32), set(), pk.get_num_threads()
    try:
        for count in (1, 2, 3, 16):
            pk.set_num_threads(count)
            operands = dict(zip(pool.outputs, solved_afresh(pool, [x]), strict=True)) | {"seed": x}
            (dx,) = solved_afresh(step.problem, [operands[name] for name in step.sources])
            found.add(hash((operands["out"].tobytes(), dx.tobytes())))
    finally:
        pk.set_num_threads(before)
    assert len(found) == 1
