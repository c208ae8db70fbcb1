import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import poolkit as pk

pytest.importorskip("dask.array")
zarr = pytest.importorskip("zarr")

VOLUME = np.random.default_rng(0).standard_normal((14, 40, 50)).astype(np.float32)
OVERLAPPING = "--window 3x3x3 --stride 2 --padding 1 --memory 200K"


@pytest.fixture
def expected(tmp_path):
    np.save(tmp_path / "in.npy", VOLUME)
    with pk.use_backend("reference"):
        return pk.max_pool(VOLUME, (3, 3, 3), stride=2, padding=1)


@pytest.mark.parametrize("source", ["in.npy", "fortran.npy", "big-endian.npy", "in.zarr"])
@pytest.mark.parametrize("output", ["out.npy", "out.zarr"])
def test_a_streamed_result_equals_the_one_made_in_memory(command, expected, source, output):
    np.save("fortran.npy", np.asfortranarray(VOLUME))
    np.save("big-endian.npy", VOLUME.astype(">f4"))
    zarr.create_array("in.zarr", data=VOLUME, chunks=(5, 20, 25))
    command(f"pool {source} {output} {OVERLAPPING}")
    assert_array_equal(np.load(output) if output == "out.npy" else zarr.load(output), expected, strict=True)


def test_whole_axes_are_pooled_across_chunks(command, expected):
    command("pool in.npy out.npy --op avg --axes 0,1 --memory 200K")
    assert_allclose(np.load("out.npy"), VOLUME.mean((0, 1), keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (
            "--window 3x4 --stride 1 --padding same --edge wrap,mirror",
            {"window": (3, 4), "stride": 1, "padding": "same", "edge": ("wrap", "mirror")},
        ),
        (
            "--window 2x3 --padding 45x3 --edge reflect,nearest --ceil-mode",
            {"window": (2, 3), "padding": (45, 3), "edge": ("reflect", "nearest"), "ceil_mode": True},
        ),
        (
            "--window 3x3 --padding 12x0:1 --ceil-mode --divisor padded",
            {"window": (3, 3), "padding": (12, (0, 1)), "ceil_mode": True, "divisor": "padded"},
        ),
        (
            "--window 2x2 --dilation 3 --stride 5 --padding 2 --edge constant --cval 7",
            {"window": (2, 2), "dilation": 3, "stride": 5, "padding": 2, "edge": "constant", "cval": 7},
        ),
        ("--size 3x17x63", {"size": (3, 17, 63)}),
        ("--size 1x2x3", {"size": (1, 2, 3)}),
    ],
)
def test_pieces_give_the_whole_arrays_result(command, expected, options, keywords):
    command(f"pool in.npy out.npy --op avg {options} --memory 12K")
    with pk.use_backend("reference"):
        pool = pk.adaptive_avg_pool if "size" in keywords else pk.avg_pool
        assert_allclose(np.load("out.npy"), pool(VOLUME, **keywords), 1e-5, 1e-6, strict=True)


def test_every_reduction_pools_to_a_size(command, expected):
    command("pool in.npy out.npy --op median --size 3 --axes 0")
    assert_array_equal(np.load("out.npy"), [np.median(VOLUME[a:b], 0) for a, b in ((0, 5), (4, 10), (9, 14))])


def test_the_bits_do_not_depend_on_the_thread_count(command, expected):
    before, found = pk.get_num_threads(), set()
    try:
        for threads in (1, 2, 7):
            command(f"pool in.npy out.npy --op avg --window 5x5 --stride 1 --memory 200K --threads {threads}")
            found.add(Path("out.npy").read_bytes())
    finally:
        pk.set_num_threads(before)
    assert len(found) == 1


@pytest.mark.parametrize(
    "stored",
    [
        {"tile": (16, 32), "compression": "zlib"},
        {},
        {"rowsperstrip": 3, "compression": "lzw"},
        {"imagej": True, "metadata": {"axes": "ZYX"}},
    ],
    ids=["tiles", "raw", "strips", "imagej"],
)
def test_a_tiff_streams_in_and_out(command, stored):
    tifffile = pytest.importorskip("tifffile")
    volume = np.random.default_rng(0).integers(0, 999, (4, 600, 550), np.uint16)
    tifffile.imwrite("in.tif", volume, photometric="minisblack", **stored)
    command("pool in.tif out.tif --window 2x2x2 --memory 1M")
    assert_array_equal(tifffile.imread("out.tif"), volume.reshape(2, 2, 300, 2, 275, 2).max((1, 3, 5)))


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGTERM to catch")
@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_sigterm_leaves_no_file_or_process(command, scheduler):
    psutil = pytest.importorskip("psutil")
    zarr.create_array("in.zarr", shape=(10**6, 10**6), chunks=(500, 500), dtype="u1", fill_value=1)
    line = f"-m poolkit pool in.zarr out.zarr --op sum --window 2x2 --memory 32M --scheduler {scheduler}"
    with subprocess.Popen([sys.executable, *line.split()], stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not any(Path().glob(".poolkit-*/new.zarr/c/*")):
                time.sleep(0.02)
            workers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
        assert process.communicate()[1] == b"poolkit: terminated\n"  # the pipe ends once all its holders have
    assert process.returncode == 143
    assert [path.name for path in Path().iterdir()] == ["in.zarr"]
    assert bool(workers) == (scheduler == "processes")


@pytest.mark.parametrize("scheduler", ["synchronous", "processes"])
def test_local_schedulers(command, expected, scheduler):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite("in.tif", VOLUME, tile=(16, 16))  # whose open file cannot be sent as it is
    command(f"pool in.tif out.npy {OVERLAPPING} --scheduler {scheduler}")
    assert_array_equal(np.load("out.npy"), expected)


def test_a_cluster_is_reached_by_its_address(command, expected):
    distributed = pytest.importorskip("distributed")
    settings = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "scheduler_port": 0,
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=1, processes=False, **settings) as cluster:
        command(f"pool in.npy out.npy {OVERLAPPING} --scheduler {cluster.scheduler_address}")
        assert cluster.workers[0].state.executed_count > 0
    assert_array_equal(np.load("out.npy"), expected)


def test_a_zarr_output_replaces_only_a_zarr_array(command, refusal, expected):
    zarr.create_array("out.zarr", data=VOLUME)
    command("pool in.npy out.zarr --window 3x3x3 --stride 2 --padding 1")
    assert_array_equal(zarr.load("out.zarr"), expected)
    Path("photos.zarr").mkdir()
    Path("photos.zarr/kept.txt").write_text("mine")
    assert "will not replace" in refusal(f"pool in.npy photos.zarr {OVERLAPPING}")


def test_refusals(refusal, expected):
    assert "need --memory 1M" in refusal("pool in.npy out.npy --op median --window 9x9x9 --memory 1K")
    assert "is not threads, processes" in refusal("pool in.npy out.npy --window 2x2 --scheduler fast")
    zarr.create_array("in.zarr", data=VOLUME, chunks=(7, 40, 50))
    Path("in.zarr/c/1/0/0").write_bytes(b"damaged")
    assert "cannot read" in refusal("pool in.zarr out.npy --window 2x2")
    zarr.create_array("vast.zarr", shape=(2**25, 2**25), dtype="u1")
    assert "the limit is 2**44" in refusal("pool vast.zarr out.npy --window 2x2")
    zarr.create_array("pickles.zarr", shape=(4,), dtype="f4", zarr_format=2, compressors={"id": "pickle"})
    assert "pickle" in refusal("pool pickles.zarr out.npy --window 2").partition("pickles.zarr")[2]


_MEASURE_GROWTH = """
import re, sys
from poolkit.cli import main
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
suffix, *options = sys.argv[1:]
assert main(["pool", f"in.{suffix}", *options, "--memory", "20K"]) == 0  # libraries are not data
before = peak()
assert main(["pool", f"large.{suffix}", *options, "--memory", "32M"]) == 0
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    ("line", "peaks"),
    [
        ("npy out.npy --window 3x3x3 --stride 2x1x1", np.s_[5:7, 998:1001, 998:1001]),
        ("npy out.npy --size 7x7x7", np.s_[3, 6, 3]),
        ("tif out.tif --window 2x2", np.s_[12, 500, 500]),
    ],
    ids=["overlapping", "size", "tiled"],
)
def test_an_array_six_times_the_cap_stays_within_it(command, expected, line, peaks):
    tifffile = pytest.importorskip("tifffile")
    large = np.lib.format.open_memmap("large.npy", "w+", np.float32, (24, 1024, 2048))
    large[12, 1000, 1000] = 7
    if line.startswith("tif"):
        tifffile.imwrite("in.tif", VOLUME[:2], tile=(16, 16), compression="zstd")
        tifffile.imwrite("large.tif", large, tile=(256, 256), compression="zstd")
    done = subprocess.run(
        [sys.executable, "-c", _MEASURE_GROWTH, *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) < 32 << 20 == large.nbytes // 6
    result = tifffile.imread("out.tif") if line.startswith("tif") else np.load("out.npy", mmap_mode="r")
    assert (result[peaks] == 7).all() and result.sum() == result[peaks].sum()
    for path in Path().iterdir():
        path.unlink()
