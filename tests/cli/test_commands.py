import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import poolkit as pk
from poolkit.backends.cpu.target import current_target


def test_demo_saves_the_photograph_beside_its_max_and_average(command):
    image = pytest.importorskip("PIL.Image")
    printed = command("demo")
    assert printed.count("equal to NumPy's reshape and reduce") == 2
    assert "NASA, public domain" in printed
    sheet = np.asarray(image.open("poolkit-demo.png"))
    photo, largest, mean = (sheet[28:540, left : left + 512] for left in (8, 528, 1048))
    blocks = photo.reshape(64, 8, 64, 8, 3)
    assert np.array_equal(largest[::8, ::8], blocks.max((1, 3)))
    assert np.array_equal(mean[::8, ::8], blocks.mean((1, 3)).round())


def test_info_shows_threads_back_ends_and_cache(command):
    lines = dict(line.split(maxsplit=1) for line in command("info").splitlines())
    assert lines["threads"] == str(pk.get_num_threads())
    assert lines["cpu"].startswith(current_target().name)
    assert lines["cache"].startswith(pk.cache.directory() or "off")
    assert {"processor", "cuda", "opencl", "reference"} <= lines.keys()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_export_builds_a_library_that_loads(command):
    command("export mocha 'for julia'")
    assert ctypes.CDLL("./for julia/libmocha_pooling.so").max_pooling_fwd_float
    assert "mean_pooling_bwd_double" in Path("for julia/mocha_pooling.h").read_text()


def test_bench_writes_json_from_which_it_redraws_the_same_tables(command):
    printed = command("bench table --rows token_lookup --peers floor,numpy --scale 0.01 --seconds 0.001")
    (line,) = json.loads(Path("bench-results/results.json").read_text())["lines"]
    assert {peer: timing["status"] for peer, timing in line["timings"].items()} == dict.fromkeys(
        ("poolkit", "floor", "numpy"), "ok"
    )
    assert "Geometric means" in printed
    command("bench --redraw bench-results/results.json --out again")
    for path in Path("bench-results").iterdir():
        assert path.read_bytes() == Path("again", path.name).read_bytes()


def test_bench_names_the_choices_for_a_bad_filter(refusal):
    assert "Choose from: network" in refusal("bench netwerk")
    assert "there is no peer 'tensorflow'" in refusal("bench --peers tensorflow")
    assert "no row passes" in refusal("bench table --rows resnet")
