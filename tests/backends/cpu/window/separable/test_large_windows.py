"""The large-window kernels against the reference, with every operand and the scratch between guard pages."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from cases.targets import use_target
from cases.windows import (
    Case,
    assert_same_bits,
    channels_last,
    on_reference,
    pick,
    random_case,
    random_values,
)
from safety.guards import Guards

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.arrays.memory import HOST
from poolkit.backends.base import Declined
from poolkit.backends.cpu.runtime import assembly
from poolkit.backends.cpu.target import TARGETS, host_targets
from poolkit.backends.cpu.window import separable, short_rows
from poolkit.backends.cpu.window.nest import Nest
from poolkit.backends.cpu.window.separable import scatter, schedule
from poolkit.dispatch.cache import forget_plans
from poolkit.dispatch.plan import plan_for
from poolkit.frameworks import host
from poolkit.spec.axis import Axis
from poolkit.spec.dtypes import FLOAT32, dtype_of
from poolkit.spec.geometry import Geometry
from poolkit.spec.window import Pool, PoolGradient


@pytest.fixture
def used(monkeypatch):
    """Sends even small windows to this family, and lists the kernels that it gave."""
    kernels = []

    def prepare(problem, strides, target):
        kernels.append(separable.prepare_any(Nest.of(problem, strides), target))
        return kernels[-1]

    monkeypatch.setattr(separable, "prepare", prepare)
    monkeypatch.setattr(short_rows, "FEWEST_PLANES", np.inf)
    forget_plans()
    yield kernels
    forget_plans()


@pytest.fixture
def random_tiles(monkeypatch):
    """Each new plan gets tiles of other sizes, so that small arrays have seams too."""
    rng = np.random.default_rng(1)

    def choose(largest, grains, cost):
        sides = zip(largest.sizes, grains, strict=True)
        sizes = (min(size, grain * int(rng.integers(1, 2 + size // grain))) for size, grain in sides)
        return replace(largest, sizes=tuple(sizes))

    monkeypatch.setattr(schedule, "cheapest_tiling", choose)
    monkeypatch.setattr(scatter, "cheapest_tiling", choose)


@pytest.fixture
def guards():
    with Guards().installed() as installed:
        yield installed


def case_of(op, shape, window, dtype="float32", layout=np.asarray, **options):
    rng = np.random.default_rng(math.prod(shape))
    x = random_values(rng, shape, dtype, plain=True)
    if x.dtype.kind == "f" and op != "lp":  # in some tiles only, so that plain and careful merges both run
        x.flat[rng.integers(x.size // 3, size=4)] = [np.nan, np.nan, -np.inf, -0.0]
    options = {"stride": 1, "padding": [(length // 2,) * 2 for length in window], **options}
    return Case(f"{op}_pool", layout(x), window, options, math.prod(window))


def check_on_both_sides(guards, check):
    for side in ("front", "back"):
        guards.use(side)
        forget_plans()
        check()


PLANE, SIGNAL, SMALL_PLANES = (30, 300), (2, 1500), (2, 19, 9, 11)
CASES = {
    "plane": case_of("max", PLANE, (7, 31)),
    "plane with indices": case_of("min", PLANE, (6, 18), return_indices=True),
    "box": case_of("avg", PLANE, (5, 51)),
    "signal": case_of("max", SIGNAL, (333,), padding=0),
    "trailing mean": case_of("avg", SIGNAL, (250,), padding="causal", skipna=True),
    "channels last": case_of("max", (1, 70, 4, 65), (7, 5), layout=channels_last, return_indices="window"),
    "small planes": case_of("max", SMALL_PLANES, (7, 7), return_indices="window"),
    "small planes, channels last": case_of("max", (18, 61, 5, 6), (5, 5), layout=channels_last),
    "strided": case_of("sum", PLANE, (9, 20), stride=(2, 3), ceil_mode=True),
}
MORE_CASES = {
    "column-major ties": case_of("max", (90, 40), (9, 7), layout=np.asfortranarray),
    "column-major indices": case_of("max", (90, 40), (9, 7), "int8", np.asfortranarray, return_indices=True),
    "colour image": case_of("max", (1, 3, 12, 300), (5, 9), "uint8", channels_last),
    "colour mean": case_of("avg", (1, 3, 12, 120), (5, 9), "uint8", channels_last, divisor="padded"),
    "volume": case_of("avg", (9, 10, 40), (3, 5, 7), "float64"),
    "volume with argmax taps": case_of("max", (9, 10, 40), (3, 5, 7), "float16", return_indices="window"),
    "time and features": case_of("sum", (2, 400, 40), (300,), axes=1, padding=0),
    "dilated": case_of("max", PLANE, (4, 9), dilation=(3, 5), return_indices=True),
    "dilated sum": case_of("sum", PLANE, (4, 9), "bfloat16", dilation=(4, 2), stride=(1, 3)),
    "wrapped": case_of("max", PLANE, (5, 21), edge="wrap", return_indices=True),
    "reflected mean": case_of("avg", PLANE, (5, 21), edge=("mirror", "reflect")),
    "nearest with gaps": case_of("avg", PLANE, (5, 21), edge="nearest", skipna=True, min_count=40),
    "masked": case_of("min", PLANE, (5, 9), where=np.arange(300) % 37 > 11, return_indices=True),
    "wider than the data": case_of("max", (5, 9, 6), (21, 33), skipna=True),
    "windows in the padding": case_of("avg", (6, 200), (3, 9), padding=[(9, 7), (150, 140)]),
    "short positions": case_of("max", (700, 20), (50, 9), "uint16", stride=(3, 1), return_indices=True),
    "long positions": case_of(
        "min", (20, 400), (3, 190), "uint8", np.asfortranarray, return_indices="window"
    ),
    "long integers": case_of("sum", (9, 60), (5, 9), "int64"),
    "small planes of bytes": case_of("min", SMALL_PLANES, (5, 9), "uint8", return_indices=True),
    "small planes, strided": case_of("avg", SMALL_PLANES, (4, 5), "float16", stride=(2, 1), dilation=(1, 2)),
    "small volumes": case_of("max", (9, 4, 5, 6), (3, 3, 5), "float64", ceil_mode=True, stride=(1, 2, 1)),
    "small volumes, channels last": case_of(
        "min", (2, 33, 3, 4, 5), (3, 3, 3), "bfloat16", channels_last, stride=(2, 1, 1), return_indices=True
    ),
    "small planes, mean of channels": case_of("avg", (1, 40, 6, 7), (5, 4), layout=channels_last),
    "small planes, wide windows": case_of("max", (5, 18, 19), (19, 17), dilation=(1, 2), padding=(9, 16)),
    "small planes whose cells share cache sets": case_of(
        "max", (2, 512, 9, 8), (5, 5), layout=channels_last, return_indices="window"
    ),
    "short lines": case_of("sum", (21, 30), (12,), "int16"),
    "short masked rows": case_of("max", SMALL_PLANES, (7, 7), skipna=True, return_indices="window"),
}


@pytest.mark.parametrize("target", [target.name for target in host_targets()])
@pytest.mark.parametrize("name", CASES)
def test_main_kernels_on_every_target(name, target, used, random_tiles, guards):
    with use_target(target):
        check_on_both_sides(guards, CASES[name].check_forward)
        check_on_both_sides(guards, CASES[name].check_backward)
    assert len(used) == 6


@pytest.mark.parametrize("name", MORE_CASES)
def test_layouts_types_and_geometry(name, used, random_tiles, guards):
    check_on_both_sides(guards, MORE_CASES[name].check_forward)
    check_on_both_sides(guards, MORE_CASES[name].check_backward)
    assert len(used) == 6


@pytest.mark.parametrize("p", [1, 2, 3])
def test_norms(p, used):
    case_of("lp", (12, 70), (5, 9), p=p).check_forward()
    assert used


@pytest.mark.parametrize("window", [8, 9, 10, 11, 100])
@pytest.mark.parametrize("masks", [{}, {"skipna": True, "min_count": 5}])
def test_variances_on_either_side_of_a_block(window, masks, used, random_tiles, guards):
    case = case_of("std", (3, 901), (2, window), "float64", **masks)
    check_on_both_sides(guards, case.check_forward)
    assert len({case.forward()[0].tobytes() for _ in range(3) if not forget_plans()}) == 1


def test_post_ops_read_the_old_result_once(used, random_tiles, guards):
    rng = np.random.default_rng(0)
    post = [pk.post.add(rng.normal(size=(12, 1))), pk.post.mul(rng.normal(size=203)), pk.post.accumulate(0.5)]
    x, old = rng.normal(size=(2, 12, 203)).astype(np.float32)
    options = {"stride": 1, "padding": "same", "post": post}
    expected = on_reference(pk.avg_pool, x, (5, 9), out=old.copy(), **options)
    guards.use("back")
    np.testing.assert_allclose(pk.avg_pool(x, (5, 9), out=old, **options), expected, atol=1e-5)
    assert used


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 600))]
)
def test_random_calls(seed, used, random_tiles, guards, monkeypatch):
    monkeypatch.setattr(schedule, "LEAST_POLYPHASE", (1, 6, 2**30)[seed // 3 % 3])
    rng, backward = np.random.default_rng(seed), seed % 3 == 0
    features = ["large"] * (seed % 4 < 3) + [
        name for name in ("types", "layouts", "geometry") if rng.random() < 0.6
    ]
    features += [name for name in ("edges", "masks", "post") if rng.random() < 0.3]
    case = random_case(rng, features, differentiable=backward)
    guards.use(("front", "back")[seed % 5 % 2])
    (case.check_backward if backward else case.check_forward)()


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_random_small_planes(seed, used, guards):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 12, 2) if seed % 3 else rng.integers(2, 6, 3)
    window = rng.integers(2, 7, len(sizes))
    case = case_of(
        rng.choice(["max", "max", "min", "avg", "sum"]),
        (rng.choice([1, 2, 20]), rng.integers(16, 140), *sizes),
        tuple(window.tolist()),
        str(rng.choice(["float32", "float32", "float64", "float16", "bfloat16"])),
        (np.asarray, channels_last)[seed % 2],
        stride=tuple(rng.choice([1, 1, 2], len(sizes)).tolist()),
    )
    with use_target(rng.choice([target.name for target in host_targets()])):
        guards.use(("front", "back")[seed // 2 % 2])
        case.check_forward()
        case.check_backward()
    assert used


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_random_long_rows_in_registers_of_any_width(seed, used, random_tiles, guards, monkeypatch):
    rng = np.random.default_rng(seed)
    target = replace(host_targets()[0], vector_bytes=(16, 32, 64)[seed % 3])
    monkeypatch.setattr("poolkit.backends.cpu.current_target", lambda: target)
    monkeypatch.setattr(schedule, "LEAST_POLYPHASE", 1)
    outer = rng.integers(2, 5, rng.integers(3)).tolist()
    window = (*outer, int(rng.integers(5, (16, 120)[seed % 2])))
    op, dtype = pick(rng, ["max", "min", "sum", "avg"]), pick(rng, ["float32", "float64", "float16", "uint8"])
    options = pick(
        rng, [{}, {"skipna": True}, {"edge": "wrap"}, {"return_indices": True} if op == "max" else {}]
    )
    padding = [tuple(rng.integers(0, 2 * length, 2).tolist()) for length in window]
    shape = (*(length + 1 for length in outer), int(rng.integers(130, 600)))
    case = case_of(op, shape, window, dtype, padding=padding, **options)
    guards.use(("front", "back")[seed // 2 % 2])
    case.check_forward()
    if op in ("sum", "avg") and dtype != "uint8":
        case.check_backward()
    assert used


@pytest.mark.parametrize("length", [191, 192, 193, 223, 224, 225, 511, 512, 513, 543, 544, 545])
def test_rows_that_end_before_on_and_after_a_vector(length, used, guards):
    check_on_both_sides(guards, case_of("max", (3, length), (2, 31)).check_forward)
    assert used


@pytest.mark.parametrize("target", [target.name for target in host_targets()])
@pytest.mark.parametrize(("op", "dtype"), [("avg", "float64"), ("min", "uint8"), ("max", "int16")])
def test_windows_that_leave_any_part_of_a_block_over(op, dtype, target, used, random_tiles, guards):
    with use_target(target):
        for window in (*range(5, 13), *range(16, 25), 63, 64, 250):
            guards.use(("front", "back")[window % 2])
            case_of(op, (2100,), (window,), dtype, padding=[(window // 3, window - 1)]).check_forward()
    assert len(used) == 20


@pytest.mark.parametrize("skew", [0, 1])
def test_streamed_results_at_any_alignment(skew, used, monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_BYTES", 0)
    monkeypatch.setattr(schedule, "has_fast_streaming_stores", lambda: True)
    x = np.random.default_rng(0).normal(size=1500).astype(np.float32)
    memory = np.zeros(1500, np.float32)
    out = memory[-memory.ctypes.data % 64 // 4 + skew :][:1401]
    pk.max_pool(x, 100, stride=1, out=out)
    assert_same_bits(out, np.lib.stride_tricks.sliding_window_view(x, 100).max(axis=1))
    assert "nontemporal" in used[0].source()


def test_a_window_of_minus_infinity_names_its_first_element(used):
    _, indices = pk.max_pool(
        np.full((9, 200), -np.inf, np.float32), (5, 9), stride=1, padding=(2, 4), return_indices=True
    )
    rows, columns = np.indices((9, 200))
    np.testing.assert_array_equal(indices, np.maximum(rows - 2, 0) * 200 + np.maximum(columns - 4, 0))


def test_a_huge_value_changes_only_its_own_windows():
    x = np.ones((300, 400), np.float32)
    x[40, 50] = 1e30
    sums = pk.sum_pool(x, (21, 31), stride=1)
    assert (sums[20:41, 20:51] == np.float32(1e30)).all()
    sums[20:41, 20:51] = 21 * 31
    assert (sums == 21 * 31).all()


def test_long_sums_do_not_drift():
    x = np.random.default_rng(0).uniform(1, 2, 300_000).astype(np.float32)
    running = np.concatenate([[0], np.cumsum(x, dtype=np.float64)])
    np.testing.assert_allclose(
        pk.sum_pool(x, 100_000, stride=1), running[100_000:] - running[:-100_000], rtol=5e-7
    )


def test_float_sums_have_the_same_bits_under_any_tiling(random_tiles):
    x = np.random.default_rng(0).normal(size=(120, 700)).astype(np.float32)
    results = set()
    for _ in range(6):
        forget_plans()
        y, backward = pk.vjp(pk.avg_pool, x, (11, 21), stride=1, padding="same")
        results.add(y.tobytes() + backward(x).tobytes())
    forget_plans()
    assert len(results) == 1


@pytest.fixture
def threads():
    before = pk.get_num_threads()
    yield lambda count: (pk.set_num_threads(count), forget_plans())
    pk.set_num_threads(before)
    forget_plans()


def test_gradients_of_maxima_have_the_same_bits_at_any_thread_count(threads):
    x, results = np.random.default_rng(0).normal(size=(600, 700)).astype(np.float32), set()
    for count in (1, 2, 7, 64):
        threads(count)
        results.add(pk.vjp(pk.max_pool, x, (11, 11), stride=1, padding=5)[1](x).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("planes", "method"), [(1, "(scatter)"), (5, "(scatter in planes)")])
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_argmax_taps_that_name_no_present_tap_give_no_gradient(dtype, planes, method, used, guards):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    grad = rng.integers(1, 5, (planes, 12, 40)).astype(np.float32)
    argmax = rng.choice([*range(50), -1, limits.min, limits.max, limits.min + 3], grad.shape).astype(dtype)
    axes = tuple(Axis.sliding(size, 7, 1, before=3, after=3) for size in grad.shape[1:])
    pool = Pool(Geometry(grad.shape, (1, 2), axes), "max", FLOAT32, FLOAT32, argmax=dtype_of(argmax.dtype))
    expected = np.zeros((planes, 18, 46), np.float32)
    plane, rows, columns = valid = np.nonzero((argmax >= 0) & (argmax < 49))
    down, across = np.divmod(argmax[valid], 7)
    np.add.at(expected, (plane, rows + down, columns + across), grad[valid])
    guards.use("back")
    (found,) = host.solve(PoolGradient(pool, FLOAT32, FLOAT32), [grad, argmax])
    np.testing.assert_array_equal(found, expected[:, 3:-3, 3:-3])
    assert used[0].name.endswith(method)


def explained(shape, window, op=pk.max_pool, dtype=np.float32, **options):
    return pk.explain(op, np.empty(shape, dtype), window, **{"stride": 1, "padding": "same", **options})


LARGE_CALLS = [
    ((8192, 8192), (101, 101), {}),
    ((16_000_000,), (1001,), {}),
    ((256, 256, 256), (15, 15, 15), {}),
    ((8, 200, 200, 256), (31, 31), {"axes": (1, 2)}),
    ((4000, 6000, 3), (51, 51), {"axes": (0, 1), "dtype": np.uint8}),
    ((32, 512, 20, 20), (13, 13), {"dtype": ml_dtypes.bfloat16}),
]


@pytest.mark.parametrize(("shape", "window", "options"), LARGE_CALLS)
def test_large_calls_have_small_scratch_and_work_for_64_threads(shape, window, options, threads):
    threads(64)
    kernel = explained(shape, window, **options)._kernel
    assert kernel.name.startswith("large")
    assert kernel.schedule["scratch"] <= 1 << 20
    assert kernel.schedule["tasks"] >= 128


def test_small_or_separate_windows_are_left_to_the_direct_kernels():
    assert "windows" in repr(explained((512, 512), (2, 2))).partition("not large")[2]
    assert explained((512, 512), (32, 32), stride=32).kernel.startswith("direct")


def test_even_a_short_window_across_long_rows_reads_each_row_once():
    assert explained((365, 1000), 7, pk.avg_pool, axes=0).kernel.startswith("large")


@pytest.mark.parametrize("window", [10**8 + 1, 2**31 - 1])
def test_a_window_far_longer_than_the_data_is_not_laid_out(window):
    assert explained((100,), (window,), pk.sum_pool)._kernel.schedule["scratch"] <= 4096
    assert explained((100,), (15,), pk.sum_pool, dilation=window // 15).kernel.startswith("direct")


@pytest.mark.parametrize("op", [pk.max_pool, pk.avg_pool])
def test_a_vast_window_over_as_much_data_is_not_left_to_the_direct_kernels(op):
    x = np.empty(2**28, np.float32)  # never touched
    pool = describe_call(op, x, 2**28, stride=1, padding="causal").problem.recording(["x"])
    for problem in (pool, pool.gradient("x", pool.result).problem):
        strides = [(spec.dtype.size,) for spec in problem.inputs.values()]
        assert plan_for(problem, "cpu", HOST, strides).kernel.name.startswith("large")


def test_what_is_not_covered_is_declined_with_a_reason(monkeypatch):
    reasons = []

    def prepare(problem, strides, target):
        try:
            return separable.prepare_any(Nest.of(problem, strides), target)
        except Declined as reason:
            reasons.append(str(reason))
            raise

    monkeypatch.setattr(separable, "prepare", prepare)
    monkeypatch.setattr(short_rows, "FEWEST_PLANES", np.inf)
    forget_plans()
    case_of("lp", (12, 20), (5, 5)).check_backward()
    forget_plans()
    assert reasons == ["an element's share differs from window to window"]


@pytest.mark.parametrize("name", ["avx512", "neon"])
@pytest.mark.parametrize(("shape", "window"), [((500, 900), (31, 31)), ((64, 20, 20), (13, 13))])
def test_other_processors_get_vector_code(name, shape, window, monkeypatch):
    monkeypatch.setattr("poolkit.backends.cpu.current_target", lambda: TARGETS[name])
    explanation = explained(shape, window, pk.avg_pool)
    code = assembly(explanation.source, TARGETS[name])
    assert explanation.kernel.startswith("large")
    assert {"avx512": "zmm", "neon": ".4s"}[name] in code
    assert "\tcall" not in code
    assert "\tbl\t" not in code
