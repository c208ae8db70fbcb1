"""Properties of the generated programs that need no device and no compiler."""

import re
import subprocess
import sys

import numpy as np
import pytest

import poolkit as pk
from poolkit.backends.gpu.codegen.dialects import uses_float64
from poolkit.backends.gpu.codegen.symbolic import magic_number


def source(op, *args, **kwargs):
    return pk.explain(op, *args, backend="opencl", **kwargs).source


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def test_magic_numbers_divide_exactly_up_to_two_to_the_31():
    rng = np.random.default_rng(0)
    for divisor in [*range(1, 70), 2**30, 2**30 + 1, 2**31 - 1, *rng.integers(1, 2**31, 200).tolist()]:
        multiplier, shift = magic_number(divisor)
        top = (2**31 - 1) // divisor * divisor
        assert multiplier < 2**32
        for n in (0, divisor - 1, divisor, top - 1, top, 2**31 - 1):
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor


def test_new_sizes_and_constants_need_no_new_kernel():
    def pool(batch, side, slope):
        x = zeros(batch, 8, side, side)
        return source(pk.max_pool, x, (3, 3), stride=2, padding=1, post=[pk.post.relu(slope)])

    def bags(rows, count):
        return source(pk.gather_pool, zeros(rows, 64), zeros(count, 8, dtype=int))

    assert pool(2, 112, 0.1) == pool(5, 200, 0.3)
    assert bags(1000, 30) == bags(77, 5000)


def test_float32_work_needs_no_float64():
    x, ids = zeros(4, 3000), zeros(6, 2, dtype=int)
    assert not uses_float64(source(pk.avg_pool, x, axes=1, skipna=True))
    assert not uses_float64(source(pk.avg_pool, x, 1001, stride=1, axes=1, divisor=0.5))
    assert not uses_float64(source(pk.gather_pool, x, ids, reduce="mean"))
    assert uses_float64(source(pk.max_pool, x.astype(np.float64), 2, axes=1))


def test_the_work_of_a_sliding_window_hardly_grows_with_it():
    small, large = (len(source(pk.max_pool, zeros(10**6), window, stride=1)) for window in (101, 100_001))
    assert large < 4 * small


def test_explain_says_what_was_declined():
    text = str(pk.explain(pk.max_pool, zeros(256, 256), (31, 31), stride=8, backend="cuda"))
    assert "on cuda: separable" in text and "not tiles:" in text


@pytest.mark.parametrize(
    ("backend", "setup", "advice"),
    [
        ("cuda", "sys.modules['cuda.bindings'] = None", '"cuda" extra'),
        ("opencl", "sys.modules['pyopencl'] = None", '"opencl" extra'),
        ("cuda", "os.environ['CUDA_VISIBLE_DEVICES'] = ''", "The cuda back end"),
    ],
)
def test_a_missing_back_end_says_what_is_missing(backend, setup, advice):
    code = f"import os, sys; {setup}; import poolkit; poolkit.use_backend({backend!r}).__enter__()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert advice in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("count", "rows", "most"),
    [(50, 20, 3), (4096, 1000, 3), (4096, 2**30, 3), (32768, 65500, 6), (2**20, 2**24, 8), (2**25, 2**30, 8)],
)
def test_a_scatter_takes_few_launches_with_its_check_and_its_bags(count, rows, most):
    def spread(*shape, dtype=np.float32):
        return np.broadcast_to(dtype(0), shape)

    ids, offsets = spread(count, dtype=np.int64), spread(9, dtype=np.int64)
    calls = [pk.explain(pk.segment_pool, spread(count, 1), ids, count=rows, backend="cuda")]
    if rows <= 2**24:
        table = np.empty((rows, 1), np.float32)
        calls.append(pk.explain(pk.scatter, table, ids, spread(8, 1), offsets=offsets, backend="cuda"))
    for explanation in calls:
        assert len(re.search(r"launches: (.*)", repr(explanation))[1].split(", ")) <= most
