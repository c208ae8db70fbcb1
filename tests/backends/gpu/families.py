"""One small call for each family of GPU kernels, which all four proofs share.

As a script it checks them on the back end that it is given, for Oclgrind and compute-sanitizer.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))

import ml_dtypes
import numpy as np
from safety.cases import OptimiserStep, Tangent

import poolkit as pk
from poolkit.backends.choice import backend_named
from poolkit.backends.gpu.table import sort
from poolkit.dispatch.cache import forget_plans
from poolkit.spec.dtypes import dtype_of


def numbers(*shape, dtype=np.float32, special=False):
    """Small integers, which tie often and add up exactly in any order."""
    rng = np.random.default_rng(shape)
    array = rng.integers(0 if np.dtype(dtype).kind == "u" else -6, 7, shape).astype(dtype)
    if special:
        array[rng.random(shape) < 0.02] = np.nan
        array[rng.random(shape) < 0.5] = -np.inf
    return array


def skewed_ids(count, rows):
    rng = np.random.default_rng(count)
    return np.where(rng.random(count) < 0.5, rows // 3, rng.integers(0, rows, count))


def with_gradient(op, *args, wrt=None, **kwargs):
    result, backward = pk.vjp(op, *args, wrt=wrt, **kwargs)
    results = result if isinstance(result, tuple) else (result,)
    gradients = backward(numbers(*results[0].shape, dtype=results[0].dtype))
    return (*results, *(gradients if isinstance(gradients, tuple) else (gradients,)))


def optimiser_step(rule):
    arguments = {"table": numbers(500, 8), "ids": skewed_ids(300, 500), "rows": numbers(300, 8)}
    return tuple(OptimiserStep("scatter", arguments, rule=rule).run())


@dataclass(frozen=True)
class Family:
    call: Callable[[], object]
    kernels: str  # the names of those that it must launch
    threads: int | None = None  # the most in a block, as if the device were small
    is_vectorised: bool = False  # its first such kernel loads 16 bytes at once


STEM = {"window": (3, 3), "stride": 2, "padding": 1}
BRANCH = {"window": (3, 3), "stride": 1, "padding": 1}
RING = abs(np.hypot(*np.mgrid[-4:5, -4:5]) - 3.5) < 1
DISK = np.hypot(*np.mgrid[-5:6, -5:6]) < 5.5

FAMILIES = {
    "channels first": Family(
        lambda: with_gradient(pk.max_pool, numbers(3, 9, 16, special=True), return_indices=True, **STEM),
        "pool_direct gradient_direct",
        is_vectorised=True,
    ),
    "channels last": Family(
        lambda: with_gradient(pk.avg_pool, numbers(2, 5, 4, 64), axes=(1, 2), **BRANCH),
        "pool_direct gradient_direct",
        is_vectorised=True,
    ),
    "odd rows": Family(
        lambda: with_gradient(pk.max_pool, numbers(13, 27, 27, special=True), (3, 3), stride=2),
        "pool_staged gradient_staged",
        is_vectorised=True,
    ),
    "colour image": Family(
        lambda: pk.avg_pool(numbers(21, 23, 3, dtype=np.uint8), (2, 2), axes=(0, 1), dtype=np.uint8),
        "pool_staged",
    ),
    "ragged signal": Family(
        lambda: pk.min_pool(
            numbers(203, dtype=np.float16), 3, stride=1, post=[pk.post.relu(), pk.post.add(1)]
        ),
        "pool_direct",
        is_vectorised=True,
    ),
    "large window": Family(
        lambda: with_gradient(pk.max_pool, numbers(1, 12, 12, special=True), (11, 11), stride=1, padding=5),
        "slide_direct gradient_direct",
        is_vectorised=True,
    ),
    "rolling mean": Family(
        lambda: with_gradient(pk.avg_pool, numbers(300), 120, stride=1, padding="causal"),
        "slide_direct pool_direct",
    ),
    "global": Family(
        lambda: pk.max_pool(numbers(2, 40000), axes=1, return_indices=True), "pool_teams", None, True
    ),
    "masked mean": Family(
        lambda: with_gradient(
            pk.avg_pool, numbers(2, 70, 8, dtype=ml_dtypes.bfloat16), axes=1, where=numbers(2, 70, 1) > 0
        ),
        "pool_teams gradient_loops",
        is_vectorised=True,
    ),
    "adaptive": Family(
        lambda: with_gradient(pk.adaptive_avg_pool, numbers(2, 7, 9, dtype=np.float64), (3, 4)),
        "pool_teams gradient_loops",
    ),
    "edges": Family(
        lambda: with_gradient(pk.sum_pool, numbers(2, 9), 3, stride=2, padding=4, axes=1, edge="reflect"),
        "pool_direct gradient_loops",
    ),
    "weighted windows": Family(
        lambda: with_gradient(
            pk.avg_pool, numbers(4, 8), (2, 2), weights=abs(numbers(8)), wrt=["x", "weights"]
        ),
        "pool_direct gradient_direct",
    ),
    "small footprint": Family(
        lambda: with_gradient(pk.avg_pool, numbers(2, 5, 8), footprint=RING[2:5, :3], stride=1, padding=1),
        "pool_direct gradient_direct",
    ),
    "footprint and constant": Family(
        lambda: with_gradient(
            pk.max_pool, numbers(9, 11), footprint=RING, stride=1, padding=4, edge="constant", cval=6
        ),
        "pool_teams",
    ),
    "sliding footprint": Family(
        lambda: pk.max_pool(
            numbers(11, 37, special=True), footprint=DISK, stride=1, padding=5, return_indices=True
        ),
        "pool_chords",
    ),
    "sliding footprint with a mask": Family(
        lambda: pk.avg_pool(
            numbers(4, 13, 19, 2),
            footprint=[DISK, ~DISK],
            axes=(0, 1, 2),
            stride=(2, 1, 1),
            padding=(0, 5, 5),
            edge=("omit", "reflect", "wrap"),
            where=numbers(13, 19, 1) > -3,
        ),
        "pool_chords",
    ),
    "small median": Family(
        lambda: with_gradient(pk.median_pool, numbers(5, 8, special=True), skipna=True, **BRANCH),
        "pool_ranks gradient_direct",
    ),
    "large median": Family(
        lambda: pk.median_pool(numbers(10, 35, dtype=np.uint8), footprint=DISK, stride=1, padding=5),
        "pool_bit_planes",
    ),
    "rolling quantile": Family(
        lambda: with_gradient(
            pk.quantile_pool, numbers(150, special=True), 70, q=0.7, stride=2, padding="causal", skipna=True
        ),
        "pool_bit_planes",
    ),
    "small mode": Family(lambda: pk.mode_pool(numbers(4, 4, 6, dtype=np.uint8), (2, 2, 2)), "pool_ranks"),
    "long quantile": Family(
        lambda: pk.quantile_pool(
            numbers(2, 1100, dtype=np.int8), axes=1, q=0.3, method="lower", return_indices=True
        ),
        "pool_ranks",
        threads=32,
    ),
    "long mode": Family(lambda: pk.mode_pool(numbers(3, 70, dtype=np.int32), axes=1), "pool_ranks"),
    "tangent": Family(
        lambda: tuple(Tangent("max_pool", {"x": numbers(2, 6), "window": (2,)}).run()), "pool_teams"
    ),
    "unpool": Family(
        lambda: with_gradient(pk.unpool, numbers(3, 20), skewed_ids(60, 31).reshape(3, 20) - 1, (30,)),
        "check_indices clear find_writers unpool unpool_gradient",
    ),
    "gather": Family(
        lambda: pk.gather(numbers(50, 12), skewed_ids(400, 50)), "check_links gather", None, True
    ),
    "bags": Family(
        lambda: pk.gather_pool(
            numbers(50, 8), skewed_ids(700, 52), [0, 0, 3, 650, 700], "mean", invalid="skip"
        ),
        "fold_bags fold_pieces",
        is_vectorised=True,
    ),
    "adam": Family(lambda: optimiser_step("adam"), "fold_runs fold_pieces", is_vectorised=True),
    "row-wise adagrad": Family(lambda: optimiser_step("rowwise_adagrad"), "fold_runs fold_pieces"),
    "scatter": Family(
        lambda: pk.scatter(numbers(500, 8), skewed_ids(300, 500), numbers(300, 8)),
        "fold_runs fold_pieces sort_block",
        is_vectorised=True,
    ),
    "medians in teams": Family(
        lambda: with_gradient(pk.segment_pool, numbers(300), skewed_ids(300, 3), "median"),
        "select_medians",
        threads=16,
    ),
    "masked medians of bags": Family(
        lambda: pk.gather_pool(
            numbers(9, 3, special=True),
            skewed_ids(20, 9),
            [0, 0, 3, 8, 20],
            "median",
            where=numbers(9, 3) > -3,
        ),
        "select_medians",
    ),
    "variance of bags": Family(
        lambda: with_gradient(pk.gather_pool, numbers(64, 2), None, np.arange(0, 65, 4), "var"), "fold_bags"
    ),
    "segments": Family(
        lambda: pk.segment_pool(
            numbers(900, 3, special=True), skewed_ids(900, 40), "max", return_indices=True
        ),
        "sort_count sort_pass clear_bounds mark_runs fold_rows",
        threads=32,
    ),
    "table gradient": Family(
        lambda: with_gradient(
            pk.gather_pool, numbers(300, 4), skewed_ids(60, 300), [0, 9, 60], padding_id=100
        ),
        "clear_rows fold_runs",
    ),
    "weights": Family(
        lambda: with_gradient(
            pk.gather_pool,
            numbers(9, 40),
            skewed_ids(11, 9),
            [0, 4, 11],
            weights=numbers(11),
            wrt=["weights"],
        ),
        "inner_product number_bags",
        is_vectorised=True,
    ),
    "weighted mean": Family(
        lambda: with_gradient(
            pk.gather_pool,
            *(numbers(9, 40), skewed_ids(11, 9), [0, 4, 4, 11], "mean"),
            weights=np.float32([1, 2, 4, 1, 3, -3, 0, 1, 1, 1, 1]),
            wrt=["table", "weights"],
        ),
        "fold_bags inner_product",
        is_vectorised=True,
    ),
}


@contextlib.contextmanager
def small_device(backend, threads, shared_bytes=4096):
    """Programs are made as for a device with these limits, on which few keys fill many blocks."""
    module = backend_named(backend)
    runtime = module.runtime_for(module.default_device().handle)
    limits = replace(runtime.limits, threads=threads, shared_bytes=shared_bytes)
    forget_plans()
    with mock.patch.object(runtime, "limits", limits), mock.patch.object(sort, "MOST_BLOCKS", 3):
        yield
    forget_plans()


def assert_same(found, expected):
    found, expected = (result if isinstance(result, tuple) else (result,) for result in (found, expected))
    for result, wanted in zip(found, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if dtype_of(result.dtype).is_float:
            tolerance = 8 * float(ml_dtypes.finfo(np.float64 if result.itemsize == 8 else np.float32).eps)
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), tolerance, 8 * tolerance)
        else:
            np.testing.assert_array_equal(result, wanted)


def check(family, backend):
    with pk.use_backend("reference"):
        expected = family.call()
    limited = small_device(backend, family.threads) if family.threads else contextlib.nullcontext()
    with pk.use_backend(backend), limited:
        assert_same(family.call(), expected)


if __name__ == "__main__":
    for name in sys.argv[2:] or FAMILIES:
        check(FAMILIES[name], sys.argv[1])
        print("checked", name, flush=True)
