"""What the CPU table kernels promise beyond their values: widths, threads, accuracy, memory and safety."""

import operator
import re
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from cases.tables import OPERATIONS, assert_matches_reference, random_case
from cases.targets import use_target
from safety.guards import Guards
from safety.processes import run_python

import poolkit as pk
from poolkit.backends.cpu import program
from poolkit.backends.cpu.runtime import assembly
from poolkit.backends.cpu.table import schedule, stages
from poolkit.backends.cpu.target import TARGETS, host_targets
from poolkit.dispatch.cache import forget_plans

NEVER_IN_PLACE = {"IN_PLACE_BYTES": 0, "IN_PLACE_NARROW": 0}


@pytest.fixture
def at_thread_counts():
    before = pk.get_num_threads()

    def results(call):
        for count in (1, 2, 7):
            pk.set_num_threads(count)
            forget_plans()
            yield call()

    yield results
    pk.set_num_threads(before)


@pytest.fixture
def scheduled(monkeypatch):
    """Changes numbers of the schedule until the test ends."""

    def change(**numbers):
        for name, number in numbers.items():
            monkeypatch.setattr(schedule, name, number)
        forget_plans()

    yield change
    forget_plans()


@pytest.mark.parametrize("width", [1, 3, 7, 8, 9, 100, 128, 129, 2047, 2051])
def test_widths_around_vectors_and_blocks(width):
    rng = np.random.default_rng(width)
    table, ids = rng.integers(-9, 9, (20, width)).astype(np.float32), rng.integers(0, 20, (4, 5))
    np.testing.assert_array_equal(pk.gather(table, ids), table[ids])
    np.testing.assert_array_equal(pk.gather_pool(table, ids), table[ids].sum(1))
    expected = table.copy()
    np.add.at(expected, ids, table[ids])
    np.testing.assert_array_equal(pk.scatter(table, ids, table[ids]), expected)


@pytest.mark.parametrize("target", [target.name for target in host_targets()[1:]])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_narrower_vectors(target, operation):
    with use_target(target):
        assert_matches_reference(random_case(1, operation, inner=(21,), count=700))


@pytest.mark.parametrize(("target", "vector_add"), [("neon", "fadd\tv"), ("avx512", "zmm")])
def test_bags_compile_to_vectors_on_other_processors(target, vector_add):
    with mock.patch("poolkit.backends.cpu.current_target", lambda: TARGETS[target]):
        source = pk.explain(pk.gather_pool, np.zeros((4, 32), np.float32), [[0, 1]]).source
    assert vector_add in assembly(source.split("; bags\n")[1], TARGETS[target])


@pytest.mark.parametrize(
    ("dtype", "width"), [("float32", 4), ("float32", 100), ("float32", 132), ("uint8", 48)]
)
def test_streamed_results(monkeypatch, scheduled, dtype, width):
    monkeypatch.setattr(stages, "has_fast_streaming_stores", lambda: True)
    scheduled(STREAM_BYTES=0)
    table, ids = np.arange(9 * width).astype(dtype).reshape(9, width), np.arange(500) % 11 - 1
    expected = np.where(((ids >= 0) & (ids < 9))[:, None], table[ids % 9], 0)
    memory = np.ones(expected.size + 20, dtype)
    for start in range(17):  # one of these is aligned
        out = memory[start : start + expected.size].reshape(expected.shape)
        np.testing.assert_array_equal(pk.gather(table, ids, invalid="skip", out=out), expected)
        out[...] = 1
        pk.gather_pool(table, ids[:, None], reduce="max", invalid="skip", out=out)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("rows", "used"),
    [(3, 3), (2000, 2000), (3_000_000, 3_000_000), (3_000_000, 150)],
    ids=["all frequent", "one pass", "several passes", "one bucket outgrows scratch"],
)
def test_grouping_keeps_the_order_of_links(scheduled, rows, used):
    scheduled(
        **NEVER_IN_PLACE,
        DIRECT_STATE_BYTES=0,
        LINKS_PER_SLOT=4096 if used == 150 else schedule.LINKS_PER_SLOT,
    )
    assert_links_keep_their_order(np.random.default_rng(0).integers(0, used, 150_000), rows, is_direct=False)


@pytest.mark.parametrize(("rows", "count"), [(7, 255), (7, 5000), (30_000, 40_001), (15_000, 150_001)])
def test_small_tables_need_no_grouping(scheduled, rows, count):
    scheduled(**NEVER_IN_PLACE)
    ids = np.random.default_rng(0).zipf(1.3, count) % (rows - 1)  # long sums, short ones, and an unused row
    assert_links_keep_their_order(ids, rows, is_direct=True)


def assert_links_keep_their_order(ids, rows, *, is_direct):
    numbers, table = np.arange(len(ids), dtype=np.float32), np.full(rows, -1, np.float32)
    assert ("table is small" in str(pk.explain(pk.scatter, table, ids, numbers))) == is_direct
    last = table.copy()
    np.maximum.at(last, ids, numbers)
    np.testing.assert_array_equal(pk.scatter(table.copy(), ids, numbers, "set"), last)
    np.testing.assert_array_equal(
        pk.scatter(table, ids, np.ones_like(numbers)), np.bincount(ids, minlength=rows) - 1
    )


@pytest.mark.parametrize("operation", ["scatter", "segment_pool"])
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_through_frequent_and_rare_rows(scheduled, operation, seed):
    scheduled(**NEVER_IN_PLACE, DIRECT_STATE_BYTES=0)
    assert_matches_reference(random_case(seed, operation, count=5000))


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_through_direct_chunks(scheduled, seed):
    scheduled(**NEVER_IN_PLACE, CHUNK_LINKS=(1024, 1024))
    assert_matches_reference(random_case(seed, "scatter", count=5000))


@pytest.mark.parametrize("operation", ["scatter", "segment_pool"])
@pytest.mark.parametrize("seed", range(2))
def test_random_calls_through_private_copies(scheduled, operation, seed):
    scheduled(COPY_LINKS=8)
    assert_matches_reference(random_case(seed, operation, inner=(seed + 1,), count=5000))


IN_PLACE = {  # the shape of the table, the axis and number of the ids, and the chunks that they make
    "one chunk": ((200_000,), 0, 70_001, 1),
    "planes": ((40, 3000), 1, 3001, 1),
    "two copies": ((30_011,), 0, 70_001, 2),
    "copies of planes": ((3, 501), 1, 70_001, 4),
    "rows of three": ((501, 3), 0, 150_001, 8),
}


@pytest.mark.parametrize("reduce", ["sum", "max", "segments"])
@pytest.mark.parametrize("name", IN_PLACE)
def test_narrow_rows_are_folded_in_place_or_into_copies(at_thread_counts, name, reduce):
    (shape, axis, count, chunks), rng = IN_PLACE[name], np.random.default_rng(0)
    ids, table = rng.zipf(1.1, count) % shape[axis], rng.standard_normal(shape, np.float32)
    rows = rng.standard_normal((*shape[:axis], count, *shape[axis + 1 :]), np.float32)
    expected = table.astype(np.float64) * (reduce != "segments")
    (np.maximum if reduce == "max" else np.add).at(expected, (*[slice(None)] * axis, ids), rows)

    def call(run):
        if reduce == "segments":
            return run(pk.segment_pool, rows, ids, count=shape[axis], axis=axis)
        return run(pk.scatter, table.copy(), ids, rows, reduce, axis=axis)

    assert re.search(rf"in place \(.*chunks: {chunks}\n", str(call(pk.explain)), re.DOTALL)
    results = list(at_thread_counts(lambda: call(operator.call)))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=0 if reduce == "max" else 1e-4)


@pytest.mark.parametrize("count", [1000, 70_000], ids=["in place", "copies"])
def test_rows_that_no_id_names_keep_their_bits(count):
    bits = np.array([0x7F800001, 0x80000000, 0x80000000, 0, 0xFFC00123] * 9, np.uint32)
    ids, table = np.full(count, 2), bits.view(np.float32).copy()
    ids[::2] = -1
    pk.scatter(table, ids, np.full(count, -0.0, np.float32), invalid="skip")
    assert table.view(np.uint32).tolist() == bits.tolist()


@pytest.mark.parametrize("count", [1000, 70_000], ids=["in place", "copies"])
@pytest.mark.parametrize("bad", ["ids", "segments"])
def test_a_late_bad_id_leaves_out_as_it_was(count, bad):
    links, out = {"ids": np.arange(count) % 9, "segments": np.arange(count) % 9}, np.ones(9, np.float32)
    links[bad][-1] = 9
    with pytest.raises(IndexError):
        pk.segment_pool(np.ones(9, np.float32), count=9, out=out, **links)
    with pytest.raises(IndexError):
        pk.scatter(out, links[bad], np.ones(count, np.float32))
    assert out.tolist() == [1] * 9


def test_a_segment_sum_in_place_keeps_a_late_long_sum_accurate_and_gives_way_to_a_fill():
    ids, rows = np.r_[1:20_000, np.zeros(5000, int)], np.ones(24_999, np.float32)
    rows[19_999] = 2**24
    sums = pk.segment_pool(rows, ids, count=20_001)
    assert sums[0] >= 2**24 + 4700
    assert sums[1:].tolist() == [1] * 19_999 + [0]
    for fill in (0.0, -0.0, 7):
        sums = pk.segment_pool(rows[:2], ids[:2], count=3, fill=fill)
        assert sums.tobytes() == np.array([fill, 1, 1], np.float32).tobytes()


@pytest.mark.parametrize("rows", [3, 100, 1500])
def test_many_long_sums_in_place_do_not_drift(rows):
    """One after another, 2,000 tenths are already off by 2e-5."""
    ids = np.random.default_rng(0).integers(0, rows, 3_000_000, np.int32) * 601
    sums = pk.segment_pool(np.broadcast_to(np.float32(0.1), len(ids)), ids, count=2_000_000)
    np.testing.assert_allclose(sums, np.bincount(ids, minlength=len(sums)) / 10, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"], ids=["in place", "alone"])
def test_planes_are_not_written_before_the_last_id_is_checked(dtype):
    table, ids = np.zeros((64, 1000), dtype), np.arange(1001)
    with pytest.raises(IndexError, match="1000"):
        pk.scatter(table, ids, np.ones((64, 1001), dtype), axis=1)
    assert not table.any()


@pytest.mark.parametrize("period", [1, 2, 16, 17, 64])
def test_a_long_sum_among_rare_rows_is_set_aside(period):
    """One after another, ones would not move a float32 of 2**24."""
    table, ids = np.full(200_000, 2**24, np.float32), np.arange(1000 * period) + 1
    ids[period // 3 :: period] = 0
    assert pk.scatter(table, ids, np.ones(len(ids), np.float32))[0] >= 2**24 + 700


def test_long_bags_across_the_tasks_that_share_them(scheduled):
    scheduled(PIECES_TASK_BYTES=3 * schedule.PIECE_LINKS * (4 + schedule.LINK_BYTES))  # three pieces a task
    lengths = [511, 512, 0, 513, 1, 767, 5000, 0, 0, 256, 1024, 3, 600]
    offsets = np.cumsum([0, *lengths])
    x = np.random.default_rng(0).integers(-9, 9, offsets[-1]).astype(np.float32)
    assert pk.gather_pool(x, None, offsets).tolist() == [bag.sum() for bag in np.split(x, offsets[1:-1])]


@pytest.mark.parametrize("position", [1, 8, 9, 4095, 4096, 4099])
def test_an_offset_that_falls_is_found_anywhere(position):
    offsets = np.arange(0, 8202, 2)
    offsets[position] += 3
    with pytest.raises(ValueError, match=rf"offsets\[{position}\]"):
        pk.gather_pool(np.zeros(8200, np.float32), None, offsets)


@pytest.mark.parametrize("shape", [(3001, 5), (3, 1500, 5, 2)])
def test_threads_that_start_in_the_middle_of_the_planes(at_thread_counts, shape):
    table = np.random.default_rng(0).integers(-9, 9, (*shape, 20)).astype(np.float32)[..., :17]
    axis, ids = shape.index(5), np.array([[4, 0, 4], [1, 2, 0]])
    for gathered, pooled in at_thread_counts(
        lambda: (pk.gather(table, ids, axis=axis), pk.gather_pool(table, ids, axis=axis))
    ):
        np.testing.assert_array_equal(gathered, table.take(ids, axis))
        np.testing.assert_array_equal(pooled, gathered.sum(axis + 1))


def test_large_calls_have_tasks_for_many_threads():
    table, ids = np.broadcast_to(np.float32(0), (1 << 20, 64)), np.zeros(1 << 20, np.int64)
    for call in [
        (pk.gather, table, ids),
        (pk.gather_pool, table, ids, [0, len(ids)]),
        (pk.segment_pool, table, ids + len(ids) - 1),
    ]:
        tasks = dict(re.findall(r"(\w[\w ]*) \((\d+) tasks", str(pk.explain(*call))))
        heavy = tasks.keys() - {"check offsets", "sample", "frequent rows"}
        assert min(int(tasks[stage]) for stage in heavy) >= 64, tasks


def test_one_row_has_the_same_bits_at_any_thread_count(at_thread_counts):
    rows = np.tile(np.array([1e8, 1, -1e8], np.float32), 1_000_000)
    ids = np.zeros(len(rows), np.int64)
    for call in (
        lambda: pk.scatter(np.zeros(1, np.float32), ids, rows),
        lambda: pk.gather_pool(rows, None, [0, len(rows)]),
    ):
        assert len({result.tobytes() for result in at_thread_counts(call)}) == 1


def test_skewed_rows_have_the_same_bits_at_any_thread_count(at_thread_counts):
    rng = np.random.default_rng(0)
    ids, rows = rng.zipf(1.2, 200_000) % 50_000, rng.standard_normal((200_000, 8), np.float32)
    results = list(at_thread_counts(lambda: pk.scatter(np.zeros((50_000, 8), np.float32), ids, rows)))
    assert len({result.tobytes() for result in results}) == 1
    expected = np.bincount(ids, rows[:, 5], 50_000)
    np.testing.assert_allclose(results[0][:, 5], expected, atol=1e-3)


@pytest.mark.parametrize("rows", [50, 50_000])
def test_means_and_their_gradients_have_the_same_bits_at_any_thread_count(at_thread_counts, rows):
    rng = np.random.default_rng(0)
    table, grad = rng.standard_normal((2, rows, 8), np.float32)
    (ids, segments), weights = rng.zipf(1.2, (2, 100_000)) % rows, rng.random(100_000, np.float32)

    def call():
        means, backward = pk.vjp(
            pk.segment_pool,
            table,
            segments,
            "mean",
            count=rows,
            ids=ids,
            weights=weights,
            wrt=("x", "weights"),
        )
        return tuple(each.tobytes() for each in (means, *backward(grad)))

    assert len(set(at_thread_counts(call))) == 1


def test_a_row_with_a_fifth_of_the_links_is_shared_out(scheduled):
    """No task may be left with that row: it must get a slot, and so be folded by every chunk."""
    scheduled(**NEVER_IN_PLACE)
    ids = np.random.default_rng(0).integers(0, 1_000_000, 1 << 20)
    ids[::5] = 77
    arguments = np.zeros(1_000_000, np.float32), ids, np.ones(len(ids), np.float32)
    with Guards().installed() as guards:
        guards.use("front")
        pk.scatter(*arguments)
    named = {each.name: array.view(np.int64) for each, array in guards.temporaries.items()}
    assert named["frequent"][0] == 77
    assert named["total"][0] <= np.count_nonzero(ids != 77)
    assert int(re.search(r"\n  chunks: (\d+)", repr(pk.explain(pk.scatter, *arguments)))[1]) >= 64


@pytest.mark.parametrize("numbers", [{}, NEVER_IN_PLACE], ids=["in place", "grouped"])
def test_long_sums_keep_their_accuracy(scheduled, numbers):
    scheduled(**numbers)
    count = 1 << 22
    tenths = np.broadcast_to(np.float32(0.1), count)
    total = pytest.approx(count / 10, rel=1e-5)
    assert pk.gather_pool(tenths, None, [0, count])[0] == total
    assert pk.scatter(np.zeros(1, np.float32), np.zeros(count, np.int32), tenths)[0] == total
    # Too few links to be sampled, in too large a table to be direct: this row comes from the sorted list.
    table = pk.scatter(np.zeros(10_000, np.float32), np.zeros(4000, np.int32), tenths[:4000])
    assert table[0] == pytest.approx(400, rel=5e-6)


def test_counts_never_cause_a_recompile():
    keys = []

    def run(rows, count):
        table, ids = np.ones((rows, 5), np.float32), np.zeros(count, np.int64)
        with mock.patch.object(program, "compile_kernel", wraps=program.compile_kernel) as compile_kernel:
            forget_plans()
            pk.scatter(table, ids, pk.gather(table, ids))
            pk.gather_pool(table, ids, np.linspace(0, count, rows + 1).astype(int))
        keys.append({call.args[0] for call in compile_kernel.call_args_list})

    for rows, count in [(1, 1), (7, 300), (100_000, 500_000)]:
        run(rows, count)
    assert keys[0] == keys[1] == keys[2] != set()


def test_extra_memory_follows_the_ids():
    rng = np.random.default_rng(0)
    table, ids = np.zeros((200_000, 64), np.float32), rng.integers(0, 200_000, 50_000, np.int32)
    rows, offsets = np.ones((len(ids), 64), np.float32), np.arange(0, len(ids) + 1, 1000)
    for call, bytes_per_id in [
        (lambda: pk.scatter(table, ids, rows), 64),
        (lambda: pk.gather_pool(table, ids, offsets), 3),
    ]:
        call()
        pk.release_memory()
        with mock.patch("poolkit.arrays.recycling._capacity", lambda: 0):
            tracemalloc.start()
            call()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert 0 < peak < bytes_per_id * len(ids)


def test_a_sparse_file_far_larger_than_memory(tmp_path):
    rows = 1 << 33  # 256 GiB, of which a few pages are touched
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 8))
    ids = np.array([rows - 1, 5, 1 << 32, rows - 1])
    assert pk.scatter(table, ids, np.ones((4, 8), np.float32)) is table
    assert pk.gather(table, ids)[:, 0].tolist() == [2, 1, 1, 2]
    pooled, indices = pk.gather_pool(table, ids[None, 1:], reduce="max", return_indices=True)
    assert (pooled[0, 0], indices[0, 0]) == (2, rows - 1)
    (tmp_path / "table").unlink()


def test_ids_and_offsets_that_change_during_a_call_stay_inside_the_arrays():
    run_python(
        """
        import contextlib

        count = 40_000
        good_ids, good_offsets = np.arange(count) % 500, np.arange(0, count + 1, 1000)
        ids, offsets = good_ids.copy(), good_offsets.copy()
        memory = np.zeros((700, 4), np.float32)
        table, rows = memory[100:600], np.ones((count, 4), np.float32)
        done = threading.Event()

        def meddle():
            while not done.is_set():
                for array, good in ((ids, good_ids), (offsets, good_offsets)):
                    for wild in (550, 1 << 40):
                        array[1::3], array[2::3] = wild, -wild
                        array[...] = good

        meddler = threading.Thread(target=meddle)
        calls = [
            lambda invalid: pk.gather(table, ids, invalid=invalid, out=rows.copy()),
            lambda invalid: pk.scatter(table, ids, rows, invalid=invalid),
            lambda invalid: pk.scatter(table, ids, rows[:40], offsets=offsets, invalid=invalid),
            lambda invalid: pk.gather_pool(table, ids, offsets, invalid=invalid),
        ]
        for call in calls:
            call("raise"), call("skip")
        meddler.start()
        try:
            for _ in range(15):
                for call in calls:
                    for invalid in ("raise", "skip"):
                        with contextlib.suppress(IndexError, ValueError):
                            call(invalid)
        finally:
            done.set()
        assert table.any() and not memory[:100].any() and not memory[600:].any()
        """
    )
