"""Every peer gives the right answer to small versions of its rows. Nothing here depends on a time."""

import importlib
from dataclasses import replace
from functools import partial

import pytest

from poolkit.bench import runner
from poolkit.bench.peers import PEERS, Options
from poolkit.bench.results import Timing
from poolkit.bench.sections import BenchRow, Section, sections
from poolkit.bench.trial import Skipped, wall_clock
from poolkit.bench.worker import measure
from poolkit.bench.workloads.everyday import Everyday
from poolkit.bench.workloads.filters import Filter
from poolkit.bench.workloads.labelled import Field, Pyramid
from poolkit.bench.workloads.program import ColdCalls, FirstResult, Model, Recommender
from poolkit.bench.workloads.small import SmallCall
from poolkit.bench.workloads.table import Table
from poolkit.bench.workloads.window import Window

OPTIONS = Options(threads=2, seconds=1e-4)
STEM = Window.of("max", (2, 8, 12, 12), (3, 3), 2, 1)
BOX = Window.of("avg", (1, 2, 20, 20), (7, 7), 1, 3)
BINS = Window.of("avg", (1, 1, 16, 24), (4, 4))
SERIES = Window.of("max", (2, 8, 30), (5,), 1)
BYTES = replace(STEM, dtype="uint8", layout="last")
TRAINED = [replace(STEM, train=True, layout="last"), replace(BOX, train=True)]
TABLES = [
    Table("gather", (50,), 40, "uniform"),
    Table("scatter", (50, 8), 40, "zipf"),
    Table("gather_pool", (50, 8), 40, "zipf", 4, "mean"),
    Table("segment_pool", (50, 8), 40, "zipf", segments=30),
    Table("bag_step", (50, 8), 40, "uniform", 4),
]
MISSING = [
    Everyday("masked_mean", (3, 12, 8), dtype="float32"),
    Everyday("holed_raster", (8, 16), 4, "float32"),
    Everyday("trailing_mean", (99,), 5, "float32"),
]
SMOOTH = Filter("median", (40, 50), (7, 7), "uint8")
SKY = Filter("median", (20, 30), (5, 5), nan=0.02)
SPECTRA = Filter("median", (6, 80), (1, 9))
ROLLING = Filter("median", (200,), (6,), "float64", "causal")
DECILE = Filter("quantile", (200,), (21,), "float64", "causal", q=0.1)
LABELS = Filter("mode", (12, 12, 12), (2, 2, 2), "uint32", 0, 2)
DISKS = [Filter("min", (20, 30), dtype="uint16", disk=3), Filter("max", (20, 30), disk=2)]
SPREADS = [Filter("std", (200,), (10,), "float64", "causal"), Filter("var", (20, 30), (5, 5))]
MODELS = [Model("vgg", 1, 32), Model("unet3d", 1, 8)]
FUSED = [Recommender(op, True, 2, 50, 8, 4) for op in ("sgd", "adagrad", "rowwise_adagrad")]
RECOMMENDERS = [Recommender(op, False, 2, 50, 8, 4) for op in ("sgd", "adagrad", "adam")]
FIELDS = [
    Field("std", "coarsen", (2, 8, 12), (1, 4, 4)),
    Field("median", "rolling", (12, 3, 4), (5, 1, 1), (6, 3, 4)),
]
ROWS = {
    "poolkit": [*TRAINED, replace(BINS, post=True), *TABLES, *MISSING, *DISKS, *SPREADS],
    "poolkit-torch": [*TRAINED, *MODELS, *FUSED, *RECOMMENDERS],
    "poolkit-jax": TRAINED,
    "poolkit-dask": [BINS],
    "poolkit-opencl": [TRAINED[0], TABLES[0]],
    "torch": [*TRAINED, BYTES, replace(SERIES, layout="last"), *TABLES, *MISSING[:2], RECOMMENDERS[2]],
    "fbgemm": FUSED,
    "onednn": [replace(STEM, train=True), BOX, SERIES],
    "onnxruntime": [STEM, BOX, BYTES],
    "openvino": [STEM, BOX, BYTES],
    "jax": [*TRAINED, *TABLES],
    "numpy": [*TABLES, *MISSING],
    "opencv": [STEM, BOX, BINS, SERIES, BYTES, SMOOTH, *DISKS, *SPREADS],
    "scipy": [STEM, BOX, SERIES, SMOOTH, SPECTRA, ROLLING, DECILE, *DISKS, *SPREADS],
    "skimage": [BINS],
    "bottleneck": [BOX, SERIES, MISSING[2], SKY, SPECTRA, ROLLING, SPREADS[0]],
    "diplib": [SMOOTH, SPECTRA, DECILE, Filter("median", (9, 10, 3), (3, 3, 3), "uint16"), *DISKS, *SPREADS],
    "polars": [SPECTRA, ROLLING, DECILE, SPREADS[0]],
    "tinybrain": [LABELS],
    "dask": [BINS],
    "poolkit-xarray": FIELDS,
    "xarray": FIELDS,
    "poolkit-command": [Pyramid("avg", 3, 128)],
}


def check_every_way(trials, work, timed=True):
    arrays, checked = work.arrays(aligned=True), 0
    for trial in trials(work, arrays, OPTIONS):
        trial.check(work.expected(arrays))
        assert not timed or trial.clock(trial.call, 1) >= 0
        checked += 1
    assert checked


@pytest.mark.parametrize("name", ROWS)
def test_every_way_of_a_peer_is_right(name, monkeypatch, require_backend):
    if name.endswith("-opencl"):
        require_backend("opencl")
    if not PEERS[name].is_installed():
        pytest.skip(f"needs {PEERS[name].packages}")
    for variable, value in PEERS[name].environment.items():
        monkeypatch.setenv(variable, value)
    for work in ROWS[name]:
        check_every_way(PEERS[name].trials, work)


@pytest.mark.parametrize("work", [Model("cnn", 2, 8, True, False), Model("bert", 1, 32, True)], ids=str)
def test_compiled_models_are_right(work, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor takes a minute
    check_every_way(PEERS["poolkit-torch"].trials, work)


@pytest.mark.parametrize("name", ["poolkit-cuda", "torch-cuda", "copy-cuda"])
def test_the_cuda_rows_are_right_on_host_tensors(name, monkeypatch):
    pytest.importorskip("torch.nn")
    cuda = importlib.import_module("poolkit.bench.peers.cuda")
    monkeypatch.setattr(cuda, "DEVICE", "cpu")
    monkeypatch.setattr(cuda, "event_clock", wall_clock)
    monkeypatch.setattr(cuda, "MOST_SETS", 3)
    for work in (TRAINED[0], *TABLES):
        check_every_way(PEERS[name].trials, work)


def test_a_window_that_would_take_seconds_waits_for_patience():
    direct = importlib.import_module("poolkit.bench.peers.direct")
    rolling = Window.of("max", (1, 1, 16_000_000), (1001,), 1)
    with pytest.raises(Skipped, match="--patient"):
        direct.ways(rolling, OPTIONS)
    assert direct.ways(rolling, replace(OPTIONS, patient=True)) == [("", [rolling])]


@pytest.mark.parametrize("work", [FirstResult(BINS), ColdCalls((STEM, BOX))], ids=["first result", "cold"])
def test_first_calls_run_in_a_new_interpreter(work):
    check_every_way(PEERS["poolkit"].trials, work, timed=False)


def test_a_row_that_fails_is_reported_and_the_rest_still_run():
    rows = BenchRow("too_wide", Window.of("max", (1, 1, 2), (3,))), BenchRow("bins", BINS)
    results = runner.run([Section("science", rows, ("poolkit",))], OPTIONS, {})
    assert [line.timings["poolkit"].status for line in results.lines] == ["failed", "ok"]


def test_a_model_takes_turns_with_its_original_and_each_keeps_its_own_peak(monkeypatch):
    pytest.importorskip("torch")
    peaks = {"poolkit-torch": 1, "torch": 2}

    def alone(peer, works, options):
        return [(work, Timing("ok", seconds=99, samples=1, peak_bytes=peaks[peer])) for work in works]

    monkeypatch.setattr(runner, "_run_peer", alone)
    (line,) = runner.run([Section("models", (BenchRow("vgg", MODELS[0]),), tuple(peaks))], OPTIONS, {}).lines
    assert {peer: timing.peak_bytes for peer, timing in line.timings.items()} == peaks
    assert line.timings["torch"].samples == line.timings["poolkit-torch"].samples > 1


def test_a_process_that_dies_is_reported_for_each_row(monkeypatch):
    monkeypatch.setattr(runner, "_WORKER", "raise SystemExit('no memory')")
    results = runner.run(
        [Section("science", (BenchRow("a", BINS), BenchRow("b", BOX)), ("poolkit",))], OPTIONS, {}
    )
    assert [timing.note for _, _, timing in results.faults()] == [
        "its process ended with status 1. no memory"
    ] * 2


@pytest.mark.parametrize("peer", ["poolkit", "torch"])
def test_small_calls(peer):
    pytest.importorskip("torch")
    lookups = [SmallCall("embedding", 16, 4), SmallCall("embedding_bag", 16, 4, train=True)]
    for work in (*map(SmallCall, ("dtype", "post", "numpy_window", "functional")), *lookups):
        check_every_way(PEERS[peer].trials, work, timed=False)


@pytest.mark.parametrize("peer", ["poolkit", "numpy", "torch", "bottleneck", "opencv"])
def test_everyday_calls_give_right_results(peer):
    if not PEERS[peer].is_installed():
        pytest.skip(f"needs {peer}")
    works = [row.work.scaled(0.01) for row in sections()["everyday"].rows]
    statuses = {measure(peer, work, OPTIONS).status for work in works}
    assert statuses - {"skipped"} == {"ok"}
