"""What the direct kernels do beyond the plain loops: guesses, unchecked loads, streaming, and their tasks."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import Case, channels_last
from safety.processes import run_python

import poolkit as pk
from poolkit.backends.cpu.runtime import assembly
from poolkit.backends.cpu.runtime.job import COST_PER_THREAD
from poolkit.backends.cpu.target import current_target, host_targets
from poolkit.backends.cpu.window.direct import layout
from poolkit.bench.peers.ours import arguments, operation
from poolkit.bench.sections import sections
from poolkit.dispatch.cache import forget_plans
from poolkit.system import threads

STEM = {"stride": 2, "padding": 1}
TARGETS = [target.name for target in host_targets()]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["max_pool", "min_pool"])
@pytest.mark.parametrize(
    ("lay_out", "window", "options"),
    [
        (np.asarray, (3, 3), STEM),
        (np.asarray, (3, 3), {"stride": 1, "padding": 1, "return_indices": "window"}),
        (channels_last, (3, 3), STEM),
        (np.asarray, None, {"axes": (2, 3)}),
    ],
    ids=["strided", "winners", "channels", "whole"],
)
def test_one_awkward_value_anywhere_is_noticed(dtype, op, lay_out, window, options):
    """Each call has a single reason to be flagged, so no other can send its group to the exact loops."""
    rng = np.random.default_rng(0)
    losing = -1 if op == "max_pool" else 1
    plain = lay_out((losing * rng.uniform(1, 9, (2, 20, 5, 37))).astype(dtype))
    patches = [[np.nan], [-np.nan], [0.0, -0.0], [-0.0, 0.0]]
    for patch, column in itertools.product(patches, [0, 1, 15, 16, 17, 31, 32, 35, 36]):
        x = plain.copy("K")
        for row, value in enumerate(patch, start=int(rng.integers(4))):
            x[1, 3, row, max(column - row % len(patch), 0)] = value
        Case(op, x, window, options).check_forward()
    plain[1, 3] = losing * np.inf
    Case(op, plain, window, options).check_forward()


@pytest.mark.parametrize("target", TARGETS[:2])
def test_unchecked_loads_stay_inside_arrays_of_many_rows(target):
    script = f"""
        from cases.targets import use_target
        from safety.cases import check
        from safety.families import data, pool
        from safety.guards import Guards

        windows = [
            dict(window=(3, 3), stride=2, padding=1),
            dict(window=(2, 3), stride=(3, 4), padding="causal"),
            dict(window=(3, 2), stride=1, padding=[(0, 4), (5, 0)], dilation=(1, 3)),
            dict(window=(1, 20), stride=(1, 9), padding=(0, 12)),
        ]
        with use_target({target!r}), Guards().installed() as guards:
            for options in windows:
                for shape in [(300, 3, 5), (90, 4, 13), (40, 3, 35), (1, 150, 70), (20, 3, 3000)]:
                    for op in ("max", "avg"):
                        check(pool(op, data(*shape), backward=True, **options), guards, ("front", "back"))
        print("done")
    """
    assert run_python(script).endswith("done")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("skew", [0, 4])
def test_streamed_results_are_right_at_any_alignment(monkeypatch, target, skew):
    monkeypatch.setattr(layout, "has_fast_streaming_stores", lambda: True)
    monkeypatch.setattr(layout, "STREAMED_FROM", 0)
    x = channels_last(np.random.default_rng(0).standard_normal((2, 64, 16, 18), np.float32))
    x[1, 5, 7, 7] = np.nan
    memory = np.zeros(x.nbytes, np.uint8)
    start = -memory.ctypes.data % 64 + skew
    out = memory[start : start + x.nbytes // 4].view(np.float32).reshape(2, 8, 9, 64).transpose(0, 3, 1, 2)
    with use_target(target):
        assert "nontemporal" in pk.explain(pk.max_pool, x, (3, 3), **STEM, out=out).source
        pk.max_pool(x, (3, 3), **STEM, out=out)
        Case("max_pool", x, (3, 3), STEM, 9).check_backward()
    with pk.use_backend("reference"):
        np.testing.assert_array_equal(out, pk.max_pool(x, (3, 3), **STEM))
    forget_plans()


def test_results_of_ragged_rows_are_streamed_rightly_and_within_bounds():
    script = """
        import poolkit as pk
        from poolkit.backends.cpu.window.direct import layout
        from safety.cases import check
        from safety.families import STEM, data, pool
        from safety.guards import Guards

        layout.has_fast_streaming_stores, layout.STREAMED_FROM = lambda: True, 0
        holed = data(35, 3, 9, 19)
        holed[::7, 1, 4, 5] = float("nan")
        assert "nontemporal" in pk.explain(pk.max_pool, holed, **STEM).source
        cases = [
            pool("max", holed, backward=True, **STEM),  # a batch that is smaller than its plan's
            pool("avg", data(2, 150, 70), window=(3, 3), stride=1, padding=1, backward=True),  # bands
            pool("max", data(3, 20_011), window=(3,), backward=True),  # segments
            pool("avg", data(900, 11, 13), backward=True, **STEM),  # threads whose ranges share lines
            pool("avg", data(33, 5, 6, 19), axes=(1, 2), backward=True, **STEM),
            pool("max", data(40, 35, 3, dtype="uint8"), axes=(0, 1), **STEM),
        ]
        with Guards().installed() as guards:
            for case in cases:
                check(case, guards, ("front", "back"))
        print("done")
    """
    assert run_python(script).endswith("done")


@pytest.mark.parametrize("channels", [24, 260])
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("stride", [1, 2])
def test_rows_of_channels_gather_from_each_window_over_them(op, channels, stride):
    x = channels_last(np.random.default_rng(0).standard_normal((2, channels, 7, 6), np.float32))
    Case(op, x, (3, 3), {"stride": stride, "padding": 1}).check_backward()


@pytest.mark.parametrize("lay_out", [np.asarray, channels_last])
def test_reading_ahead_changes_no_result(monkeypatch, lay_out):
    x = lay_out(np.random.default_rng(0).standard_normal((8, 32, 37, 37), np.float32))
    expected = pk.max_pool(x, (3, 3), **STEM)
    monkeypatch.setattr(layout, "READAHEAD_FROM", 0)
    forget_plans()
    assert re.search(r"prefetch.*i32 2,", pk.explain(pk.max_pool, x, (3, 3), **STEM).source)  # into L2
    np.testing.assert_array_equal(pk.max_pool(x, (3, 3), **STEM), expected)
    forget_plans()


def test_a_plane_rounds_alike_wherever_it_lies_in_the_batch():
    planes = np.tile(np.random.default_rng(0).standard_normal((1, 6, 9, 35), np.float32), (40, 1, 1, 1))
    for window in [(3, 3), (3, 3, 3), (2, 5)]:
        y, backward = pk.vjp(pk.avg_pool, planes, window, stride=1, padding=1)
        for result in (y, backward(y)):
            assert (result == result[7]).all()


def test_large_calls_have_enough_tasks_to_share_evenly_among_64_threads(monkeypatch):
    monkeypatch.setattr(threads.limit, "value", 64)  # large windows cut tiles for the threads there are
    forget_plans()
    for row in (row for name in ("network", "narrow", "science") for row in sections()[name].rows):
        work = row.work
        x = np.empty(work.stored(np.broadcast_to(0, work.shape)).shape, work.dtype)
        if x.nbytes >= 64 * COST_PER_THREAD:
            plan = pk.explain(operation(work), x, work.window, **arguments(work))
            tasks = int(re.search(r"tasks: (\d+)", repr(plan))[1])
            assert -(-tasks // 64) <= 1.25 * tasks / 64, row


def test_pixels_of_three_channels_stay_in_vectors():
    photo = np.zeros((99, 99, 3), np.uint8)
    code = assembly(
        pk.explain(pk.max_pool, photo, 3, axes=(0, 1), stride=1, padding=1).source, current_target()
    )
    assert not re.search("pinsrb|pextrb|umov", code)


@pytest.mark.skipif("avx2" not in TARGETS, reason="narrower vectors are aligned by the calling convention")
def test_no_spilled_vector_can_lie_across_two_pages():
    x = np.zeros((2, 28, 28, 64), np.float32)
    with use_target("avx2"):
        plan = pk.explain(pk.max_pool, x, 3, axes=(1, 2), stride=1, padding=1, return_indices="window")
        code = assembly(plan.source, current_target())
    assert set(re.findall(r"vmov(\w+)\s+%ymm\d+, -?\d*\(%rsp\)", code)) <= {"aps", "apd", "dqa"}
    assert re.search(r"and.\s+\$-32, %rsp", code)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("stride", "channels"), [(3, 4), (3, 3), (4, 2)])
def test_a_gradient_row_that_ends_one_element_into_a_stride_is_not_overrun(target, stride, channels):
    x = np.random.default_rng(0).normal(size=(2, channels, 3, 6 * stride + 1))
    with use_target(target):
        Case("max_pool", channels_last(x), (2, stride), {"padding": 1}).check_backward()
