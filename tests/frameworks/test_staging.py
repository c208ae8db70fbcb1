"""Table calls on arrays in the other byte order, or that overlap: the same values, at the cost of the ids."""

import tracemalloc

import numpy as np
import pytest
from cases.tables import OPERATIONS, random_case

import poolkit as pk

ROWS, WIDTH = 200_000, 8
IDS = np.array([ROWS - 1, 7, 7, 0, ROWS - 3, 99_999, 5, 7, ROWS - 10, 1])


def numbered(dtype):
    return (np.arange(ROWS * WIDTH) % 1009).astype(dtype).reshape(ROWS, WIDTH)


def peak_bytes(call):
    call()  # so that compiling is not counted
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_byte_order_changes_no_result_or_gradient(operation):
    for seed in range(40):
        case = random_case(seed, operation, count=seed % 7, inner=(3,))
        with pk.use_backend("reference"):
            expected = case.run() + case.gradients()
            case.arguments |= {
                name: array.astype(array.dtype.newbyteorder())
                for number, (name, array) in enumerate(case.arguments.items())
                if isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and (seed + number) % 4
            }
            for found, truth in zip(case.run() + case.gradients(), expected, strict=True):
                np.testing.assert_array_equal(found.astype(float), truth.astype(float), err_msg=repr(case))


@pytest.mark.parametrize(
    "call",
    [
        lambda table: pk.gather(table, IDS),
        lambda table: pk.gather(table[::2, ::2].T, IDS // 2, axis=1),
        lambda table: pk.gather_pool(table, IDS, [0, 4, 4, 10], "max", return_indices=True, padding_id=5),
        lambda table: pk.segment_pool(table, IDS % 3, ids=IDS),
        lambda table: pk.vjp(pk.gather_pool, table, [IDS], weights=[IDS], wrt="weights")[1](table[:1]),
        lambda table: pk.scatter(table, IDS, table[:10])[IDS],
    ],
)
def test_a_swapped_table_costs_what_its_ids_do(call, tmp_path):
    table = np.memmap(tmp_path / "table", np.dtype("f4").newbyteorder(), "w+", shape=(ROWS, WIDTH))
    table[...] = numbered("f4")
    np.testing.assert_array_equal(call(table), call(numbered("f4")))
    assert peak_bytes(lambda: call(table)) < table.nbytes // 20


def test_a_scatter_writes_only_the_named_rows_of_a_swapped_table(tmp_path):
    shared = np.memmap(tmp_path / "table", np.dtype("f4").newbyteorder(), "w+", shape=(ROWS, WIDTH))
    private = np.memmap(tmp_path / "table", shared.dtype, "c", shape=shared.shape)
    pk.scatter(private, [3], 1.0)
    shared[ROWS // 2] = 5  # shows through wherever `private` has not been written
    assert (private[3, 0], private[ROWS // 2, 0]) == (1, 5)


def test_a_bad_id_is_named_as_given_and_a_swapped_table_stays():
    table = np.zeros(100, np.dtype("f4").newbyteorder())
    with pytest.raises(IndexError, match=r"ids\[1\] is 100, outside \[0, 100\)"):
        pk.scatter(table, [3, 100], 1.0)
    assert not table.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda table, seen: pk.gather(seen, IDS, out=table[-10:]),
        lambda table, seen: pk.gather(seen, IDS, out=table[-10:], accumulate=True),
        lambda table, seen: pk.gather(seen, seen[:10, 0], out=table[:10]),
        lambda table, seen: pk.gather_pool(seen, IDS, [0, 4, 10], out=table[:2]),
        lambda table, seen: pk.segment_pool(seen, IDS % 2, "max", ids=IDS, out=table[:2]),
        lambda table, seen: pk.scatter(table, seen[:10, 1], seen[:10], weights=seen[:10, 2]),
    ],
)
def test_inputs_that_overlap_the_result_are_read_as_they_were(call):
    table, expected = numbered("i4"), numbered("i4")
    call(expected, numbered("i4"))
    call(table, table)
    np.testing.assert_array_equal(table, expected)
    table[...] = 0
    assert peak_bytes(lambda: call(table, table)) < table.nbytes // 20
