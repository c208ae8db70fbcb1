"""The benchmark's sections: which rows each has, and who runs them."""

from __future__ import annotations

import functools
import itertools
import math
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np

from poolkit.backends.cpu.target import host_targets
from poolkit.bench.workloads.base import Workload
from poolkit.bench.workloads.everyday import Everyday
from poolkit.bench.workloads.filters import Filter
from poolkit.bench.workloads.labelled import Field, Pyramid
from poolkit.bench.workloads.program import ColdCalls, FirstResult, GraphModel, Model, Recommender
from poolkit.bench.workloads.small import SmallCall
from poolkit.bench.workloads.table import Table
from poolkit.bench.workloads.window import Window

DEFAULT_SECTIONS = ("network", "narrow", "science", "table", "table_steps", "latency")
WINDOW_SIDES = (3, 5, 9, 15, 31, 51, 101)
MEDIAN_SIDES = (3, 5, 7, 9, 11, 15, 21, 31, 51, 75, 101)
SMALL_LOOKUPS = ((32, 16), (200, 32), (200, 128), (1000, 64))  # ids and width
SWEEP_ROWS = 240
IMAGE_SIZES = 200

_POST_ROWS = ("resnet_stem_b32", "inception_branch", "densenet_shrink")
_LARGE_RESULTS = ("resnet_stem_b32", "inception_branch", "temporal_overlap", "token_lookup", "feature_lookup")
_COMPILED_ROWS = ("resnet_stem_b32", "inception_branch", "densenet_shrink", "yolo_spp", "temporal_overlap")

_FRAMEWORKS = ("torch", "onednn", "onnxruntime", "openvino", "jax")
_IMAGING = ("opencv", "scipy", "skimage", "bottleneck")
_FILTERS = ("opencv", "diplib", "scipy", "bottleneck", "polars", "numbagg", "tinybrain")
_DEVICE_PEERS = {
    "cuda": ("copy-cuda", "torch-cuda", "torch-cuda-deterministic", "cudnn", "cupy"),
    "opencl": ("copy-opencl",),
}


@dataclass(frozen=True)
class BenchRow:
    name: str
    work: Workload

    @property
    def layout(self) -> str:
        """Empty where the array has only one."""
        return self.work.layout if isinstance(self.work, Window) and self.work.shape[1] > 1 else ""

    @property
    def mode(self) -> str:
        if not isinstance(self.work, Window):
            return ""
        return "train" if self.work.train else "post" if self.work.post else "infer"


@dataclass(frozen=True)
class Section:
    """`peers` starts with the form of poolkit that the section is about."""

    name: str
    rows: tuple[BenchRow, ...]
    peers: tuple[str, ...]


@functools.cache
def _listed() -> dict[str, dict[str, dict[str, Any]]]:
    text = resources.files("poolkit.bench.workloads").joinpath("workloads.toml").read_text("utf-8")
    return tomllib.loads(text)


def _listed_rows(section: str, kind: type[Any]) -> tuple[BenchRow, ...]:
    return tuple(
        BenchRow(name, kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}))
        for name, fields in _listed()[section].items()
    )


def _window_rows(section: str, *, train: bool = False, **changes: Any) -> tuple[BenchRow, ...]:
    """Each listed row in each of its layouts. With `train`, only the rows that are also trained."""
    return tuple(
        BenchRow(name, Window.of(**{**fields, **changes, "train": train, "layout": layout}))
        for name, fields in _listed()[section].items()
        if fields.get("train") or not train
        for layout in (("first", "last") if fields["shape"][1] > 1 else ("first",))
    )


def _window_size_rows() -> Iterator[BenchRow]:
    for op, train, side in itertools.product(("max", "avg"), (False, True), WINDOW_SIDES):
        work = Window.of(op, (1, 1, 1024, 1024), (side, side), 1, side // 2, train=train)
        yield BenchRow(f"{op}_{side}x{side}", work)


def _median_size_rows() -> Iterator[BenchRow]:
    for dtype, side in itertools.product(("uint8", "uint16", "float32"), MEDIAN_SIDES):
        yield BenchRow(f"{dtype}_{side}x{side}", Filter("median", (1024, 1024), (side, side), dtype))


def _field_rows(on_dask: bool) -> Iterator[BenchRow]:
    """Daily values on a grid of one degree. On Dask there are four chunks of days."""
    for name, days, window in (
        ("coarsen_4x4", 120, (1, 4, 4)),
        ("rolling_30_days", 120, (30, 1, 1)),
        ("rolling_5x5", 16, (1, 5, 5)),
    ):
        for op in ("mean", "std", "median"):
            chunks = (days // 4, 180, 360) if on_dask else ()
            yield BenchRow(
                f"{name}_{op}", Field(op, name.partition("_")[0], (days, 180, 360), window, chunks)
            )


def _small_rows() -> Iterator[BenchRow]:
    for spelling in ("dtype", "post", "numpy_window", "functional"):
        yield BenchRow(f"tiny_{spelling}", SmallCall(spelling))
    for op, train in itertools.product(("embedding", "embedding_bag"), (False, True)):
        for count, width in SMALL_LOOKUPS:
            yield BenchRow(f"{op}_{count}x{width}{'_train' * train}", SmallCall(op, count, width, train))


def _host_rows() -> Iterator[BenchRow]:
    """So little work that a device keeps up with the host. Batches and counts change from call to call."""
    tiny = Window.of("max", (1, 8, 8, 8), (2, 2))
    for work in (tiny, replace(tiny, train=True), replace(tiny, post=True)):
        yield BenchRow("tiny", work)
    yield BenchRow("new_batches", replace(tiny, shape=(64, 8, 8, 8)))
    for op, train in itertools.product(("embedding", "embedding_bag"), (False, True)):
        yield BenchRow(f"{op}{'_train' * train}", SmallCall(op, 200, 32, train))
    for op, bag in (("gather", 1), ("gather_pool", 10), ("scatter", 1), ("bag_step", 10)):
        yield BenchRow(op, Table(op, (10_000, 8), 2000, "uniform", bag))
    yield BenchRow("scatter_large", Table("scatter", (1_000_000, 1), 150_000, "uniform"))


def _random_window(generator: np.random.Generator) -> Window:
    def pick(*choices: Any) -> Any:
        return choices[generator.integers(len(choices))]

    def between(low: float, high: float) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    rank = pick(1, 2, 2, 2, 3)
    side = pick(2, 2, 3, 3, 3, 4, 5) if rank == 3 else pick(2, 2, 3, 3, 3, 4, 5, 7, 9)
    channels = pick(1, 3, between(4, 512), 2 ** between(3, 9))
    elements = between(2e5, 3e6)
    longest = max(side, (elements / channels) ** (1 / rank))
    space = [max(side, between(min(7, longest), longest)) for _ in range(rank)]
    batch = max(1, elements // (channels * math.prod(space)))
    op = pick("max", "avg")
    dtype = pick(*("float32",) * 4, "float64", "float16", "bfloat16", "uint8" if op == "max" else "float32")
    layout = pick("first", "last") if channels > 1 else "first"
    stride, padding = pick(1, 2, side), pick(0, side // 2)
    return Window.of(
        op, (batch, channels, *space), (side,) * rank, stride, padding, dtype=dtype, layout=layout
    )


def _sweep_rows() -> Iterator[BenchRow]:
    generator = np.random.default_rng(2718)
    for _ in range(SWEEP_ROWS):
        work = _random_window(generator)
        shape = "x".join(map(str, work.shape))
        yield BenchRow(
            f"{work.op}_{shape}_k{work.window[0]}s{work.stride[0]}p{work.padding[0]}_{work.dtype}", work
        )


def _startup_rows(network: tuple[BenchRow, ...]) -> Iterator[BenchRow]:
    yield BenchRow("first_result", FirstResult(Window.of("max", (1, 8, 32, 32), (2, 2))))
    sizes = np.random.default_rng(0).choice(700 * 700, IMAGE_SIZES, replace=False)
    shapes = [(1, 3, 300 + size // 700, 300 + size % 700) for size in sizes.tolist()]
    yield BenchRow("image_sizes", ColdCalls(tuple(Window.of("max", shape, (3, 3), 2, 1) for shape in shapes)))
    for row in _named(network, *_COMPILED_ROWS):
        # So little data that the first call's time is the compiler's.
        assert isinstance(row.work, Window)
        call = replace(row.work, shape=(2, 64, *row.work.shape[2:]))
        yield BenchRow(f"compile_{row.name}_{row.layout}", ColdCalls((call,)))


def _named(rows: tuple[BenchRow, ...], *names: str) -> tuple[BenchRow, ...]:
    return tuple(row for row in rows if row.name in names)


def sections(backend: str = "cpu") -> dict[str, Section]:
    """Every section that `backend` has, by name."""
    inference, training = _window_rows("network"), _window_rows("network", train=True)
    narrow, science, latency = map(_window_rows, ("narrow", "science", "latency"))
    table, steps = _listed_rows("table", Table), _listed_rows("table_steps", Table)
    small = latency + tuple(_small_rows()) * (backend == "cpu")
    core = zip(DEFAULT_SECTIONS, (inference + training, narrow, science, table, steps, small), strict=True)
    if backend != "cpu":
        on_device = dict(core)
        if backend == "cuda":
            on_device |= {name: _listed_rows(name, Filter) for name in ("rank", "shapes")}
        peers = (f"poolkit-{backend}", *_DEVICE_PEERS[backend])
        found = [Section(name, rows, peers) for name, rows in on_device.items()]
        if backend == "cuda":
            found.append(Section("host", tuple(_host_rows()), ("poolkit-cuda-host", "torch-cuda-host")))
        return {section.name: section for section in found}

    ours = ("poolkit", "floor")
    imaging, tables = _FRAMEWORKS + _IMAGING, ("torch", "numpy", "jax")
    rivals = (_FRAMEWORKS, imaging, imaging, tables, tables, _FRAMEWORKS)
    found = [Section(name, rows, ours + peers) for (name, rows), peers in zip(core, rivals, strict=True)]

    fused = _named(inference + _window_rows("network", post=True), *_POST_ROWS)
    usual = _named(
        inference + science, "resnet_stem_b32", "densenet_shrink", "temporal_overlap", "peak_find_31"
    )
    tenfold = tuple(BenchRow(f"{row.name}_x10", row.work.scaled(10)) for row in usual)
    large_results = _named(inference + training + table, *_LARGE_RESULTS)
    planes = tuple(
        row for train in (False, True) for row in _window_rows("planes", train=train) if row.layout == "first"
    )
    narrower = tuple(f"poolkit-{target.name}" for target in host_targets()[1:])
    found += [
        Section("missing", _listed_rows("missing", Everyday), (*ours, "torch", "numpy", "bottleneck")),
        Section(
            "everyday", _listed_rows("everyday", Everyday), (*ours, "numpy", "torch", "bottleneck", "opencv")
        ),
        Section("planes", planes, (*ours, "torch", "onednn", "onnxruntime")),
        Section("post", fused, ("poolkit",)),
        Section("window_size", tuple(_window_size_rows()), (*ours, "opencv", "scipy")),
        Section("rank", _listed_rows("rank", Filter), (*ours, *_FILTERS)),
        Section("shapes", _listed_rows("shapes", Filter), (*ours, *_FILTERS[:-1])),
        Section("median_size", tuple(_median_size_rows()), ("poolkit", "opencv")),
        Section("torch", training + latency, ("poolkit-torch", "poolkit", "torch")),
        Section("jax", training, ("poolkit-jax", "poolkit", "jax")),
        Section("dask", _named(science, "bin_4x4", "volume_pyramid"), ("poolkit-dask", "dask")),
        Section("xarray", tuple(_field_rows(on_dask=False)), ("poolkit-xarray", "xarray")),
        Section("xarray_dask", tuple(_field_rows(on_dask=True)), ("poolkit-xarray", "xarray")),
        Section(
            "pyramid", (BenchRow("volume_2GiB", Pyramid("avg", 5, 1024)),), ("poolkit-command", "ngff-zarr")
        ),
        Section("models", _listed_rows("models", Model), ("poolkit-torch", "torch")),
        Section("graphs", _listed_rows("graphs", GraphModel), ("poolkit-pyg", "pyg", "pyg-csr")),
        Section("embeddings", _listed_rows("embeddings", Recommender), ("poolkit-torch", "fbgemm")),
        Section("recommenders", _listed_rows("recommenders", Recommender), ("poolkit-torch", "torch")),
        Section("compiled", _listed_rows("compiled", Model), ("poolkit-torch", "torch")),
        Section("sweep", tuple(_sweep_rows()), (*ours, "torch")),
        Section("tenfold", usual + tenfold, ours),
        Section("startup", tuple(_startup_rows(inference)), ("poolkit", "torch", "numba")),
        Section("targets", inference + training + narrow + science + table, (*ours, *narrower)),
        Section("recycling", large_results, ("poolkit", "poolkit-unrecycled")),
    ]
    return {section.name: section for section in found}
