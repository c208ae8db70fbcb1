import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from poolkit.bench import sections, workloads
from poolkit.bench.peers import PEERS, floor
from poolkit.bench.workloads.base import WrongResult
from poolkit.bench.workloads.table import Table
from poolkit.bench.workloads.window import Window

STEM = Window.of("max", (2, 4, 9, 9), (3, 3), 2, 1, train=True)


def test_every_section_names_known_peers_and_distinct_rows():
    for backend in ("cpu", "cuda", "opencl"):
        for section in sections.sections(backend).values():
            assert set(section.peers) <= PEERS.keys()
            assert section.peers[0].startswith("poolkit")
            assert len({(row.name, row.layout, row.mode) for row in section.rows}) == len(section.rows) > 0


def test_network_rows_run_in_both_layouts_and_train_where_listed():
    rows = sections.sections()["network"].rows
    text = Path(workloads.__file__).with_name("workloads.toml").read_text()
    trained = [name for name, row in tomllib.loads(text)["network"].items() if row.get("train")]
    assert sum(row.mode == "train" for row in rows) == 2 * len(trained) > 0
    assert {(row.layout, row.mode) for row in rows if row.name == "resnet_stem_b1"} == {
        ("first", "infer"),
        ("last", "infer"),
    }


def test_the_sweep_is_the_same_every_time_and_varied():
    works = [row.work for row in sections.sections()["sweep"].rows]
    assert works == [row.work for row in sections.sections()["sweep"].rows]
    assert {work.rank for work in works} == {1, 2, 3}
    assert len({work.dtype for work in works}) == 5
    assert all(min(work.result_shape) > 0 for work in works)


def test_a_result_that_is_slightly_wrong_is_caught():
    work = Window.of("avg", (1, 2, 4, 4), (2, 2))
    arrays = work.arrays(aligned=False)
    (expected,) = work.expected(arrays)
    result = arrays["x"].reshape(1, 2, 2, 2, 2, 2).mean((3, 5))
    expected.check(result)
    with pytest.raises(WrongResult, match="shape"):
        expected.check(result[..., :1])
    result[0, 1, 1, 1] += 0.01
    with pytest.raises(WrongResult, match=r"at \(0, 1, 1, 1\)"):
        expected.check(result)


def test_traffic_counts_each_byte_that_must_move_once():
    assert STEM.traffic(STEM.arrays(False)) == [(2592, 800), (800, 2592)]
    work = Table("scatter", (10, 4), 3, "uniform")
    arrays = work.arrays(False) | {"ids": np.array([7, 7, 2])}
    assert work.traffic(arrays) == [(2 * 16 + 3 * 8 + 3 * 16, 2 * 16)]


def test_channels_last_inputs_are_stored_that_way():
    work = replace(STEM, layout="last")
    x = work.arrays(aligned=True)["x"]
    assert x.shape == STEM.shape
    assert work.stored(x).flags.c_contiguous
    assert x.ctypes.data % 64 == 0


@pytest.mark.parametrize("loop", floor.LOOPS, ids=str)
@pytest.mark.parametrize(("read", "written"), [(3_000_000, 1_100_000), (9_000, 100_000)])
def test_the_floor_reads_and_writes_every_byte(loop, read, written):
    sweep = floor.Pass(read, written, threads=2)
    assert read <= sweep.source.size < read + 2048
    assert written <= sweep.result.size < written + 2048
    call = sweep.call(loop)
    sweep.result.fill(0)
    call()
    assert (sweep.result == 1).all()
    if written > read:
        # What is stored is the OR of what was loaded, and here the last stores follow the last load.
        for position in (0, 4001, sweep.source.size - 1):
            sweep.source.fill(0)
            sweep.source[position] = 2
            call()
            assert sweep.result[-64:].max() == 2
