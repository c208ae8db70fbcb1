"""What the table functions mean, on every back end, against worked values and NumPy."""

import ml_dtypes
import numpy as np
import pytest

import poolkit as pk

nan, inf = np.nan, np.inf
TABLE = np.array([[1, -2], [3, -4], [5, -6]], np.float32)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.usefixtures("backend")
class TestGather:
    @pytest.mark.parametrize("axis", [0, 1, -1])
    def test_is_numpy_take(self, axis):
        table = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
        ids = np.array([[3, 0, 3], [1, 2, 0]])
        np.testing.assert_array_equal(
            pk.gather(table, ids, axis=axis), np.take(table, ids, axis), strict=True
        )

    def test_one_id_drops_the_axis(self):
        assert pk.gather(TABLE, 2).tolist() == [5, -6]

    def test_policies_for_ids_outside(self):
        assert pk.gather(TABLE, [-1, 1, 3], invalid="skip").tolist() == [[0, 0], [3, -4], [0, 0]]
        assert pk.gather(TABLE, [-1, -3], invalid="wrap").tolist() == [[5, -6], [1, -2]]

    def test_accumulating_leaves_a_skipped_row_alone(self):
        out = floats([10, 10], [-0.0, nan])
        assert pk.gather(TABLE, [1, 9], invalid="skip", out=out, accumulate=True) is out
        assert out.tobytes() == floats([13, 6], [-0.0, nan]).tobytes()

    def test_keeps_every_bit(self):
        table = np.array([0x7F800001, 0xFFC01234, 0x80000000], np.uint32).view(np.float32)
        assert pk.gather(table, [2, 0, 1]).tobytes() == table[[2, 0, 1]].tobytes()

    def test_out_may_be_the_table(self):
        table = TABLE.copy()
        assert pk.gather(table, [2, 0, 1], out=table).tolist() == TABLE[[2, 0, 1]].tolist()

    def test_padding_row_is_read_but_gets_no_gradient(self):
        rows, backward = pk.vjp(pk.gather, TABLE, [0, 1, 1, 2], padding_id=-1)
        assert rows[3].tolist() == [5, -6]
        assert backward(np.ones_like(rows)).tolist() == [[1, 1], [2, 2], [0, 0]]


@pytest.mark.usefixtures("backend")
class TestScatter:
    @pytest.mark.parametrize(("invalid", "expected"), [("wrap", [2, 0, 5]), ("skip", [2, 0, 0])])
    def test_negative_ids(self, invalid, expected):
        ids, table = np.array([-1, 0, -1]), np.zeros(3, np.float32)
        assert pk.scatter(table, ids, floats(1, 2, 4), invalid=invalid) is table
        assert (table.tolist(), ids.tolist()) == (expected, [-1, 0, -1])

    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
    def test_half_precision_rounds_once(self, dtype):
        table = pk.scatter(np.zeros((2, 3), dtype), np.ones(4096, int), np.ones((4096, 3), dtype))
        assert table.tolist() == [[0] * 3, [4096] * 3]

    def test_the_old_row_wins_ties_and_alone_gets_the_gradient(self):
        table, rows = floats(5, 1, 7), floats(5, 2, 2)
        result, backward = pk.vjp(pk.scatter, table, [0, 1, 1], rows, "max", wrt=("table", "rows"))
        assert (result.tolist(), table.tolist()) == ([5, 2, 7], [5, 1, 7])
        assert [each.tolist() for each in backward(floats(1, 2, 3))] == [[1, 0, 3], [0, 2, 0]]

    def test_the_last_to_set_a_row_wins(self):
        assert pk.scatter(floats(9, 9, 9), [2, 0, 2], floats(1, 2, 3), "set").tolist() == [2, 9, 3]

    def test_a_bag_step_is_the_gradient_of_bags(self):
        ids, offsets, weights = [0, 2, 2, 1], [0, 2, 2, 4], floats(1, 2, 3, 4)
        grad = floats([1, 2], [nan, nan], [4, 8])
        table = pk.scatter(TABLE.copy(), ids, grad, scale=-0.5, offsets=offsets, weights=weights)
        assert (table - TABLE).tolist() == [[-0.5, -1], [-8, -16], [-7, -14]]

    def test_integers_are_summed_exactly_and_then_saturate(self):
        assert pk.scatter(np.int8([100, 100]), [0, 0, 1], np.int8([100, -100, 100])).tolist() == [100, 127]
        big = np.int64([2**62 + 1])
        assert pk.scatter(big.copy(), [0, 0], np.int64([2**62, -(2**62)])).tolist() == big.tolist()

    @pytest.mark.parametrize("dtype", [np.float16, np.float32])
    @pytest.mark.parametrize(("count", "rows"), [(2, 4), (5000, 4), (5000, 40_000)])
    def test_negative_zero_stays_and_other_rows_keep_their_bits(self, dtype, count, rows):
        table = np.full((rows, 20), -0.0, dtype)
        table.view(f"u{table.itemsize}")[1::4] = np.array(inf, dtype).view(f"u{table.itemsize}") + 1  # NaN
        ids = 2 * np.random.default_rng(0).zipf(1.5, count) % rows
        assert pk.scatter(table.copy(), ids, np.full((count, 20), -0.0, dtype)).tobytes() == table.tobytes()

    def test_one_number_serves_every_id(self):
        assert pk.scatter(np.zeros(3, np.int64), [2, 0, 2], 1).tolist() == [1, 0, 2]


@pytest.mark.usefixtures("backend")
class TestBags:
    def test_empty_bags(self):
        pooled, indices = pk.gather_pool(TABLE, [0, 1, 2], [0, 2, 2, 3, 3], "max", return_indices=True)
        assert pooled.tolist() == [[3, -2], [0, 0], [5, -6], [0, 0]]
        assert indices.tolist() == [[1, 0], [-1, -1], [2, 2], [-1, -1]]
        assert pk.gather_pool(TABLE, [], [0, 0], "mean", fill=7).tolist() == [[7, 7]]

    def test_a_wider_row_stride(self):
        table = np.arange(12, dtype=np.float32).reshape(3, 4)[:, :2]
        assert pk.gather_pool(table, [[0, 1], [2]]).tolist() == [[4, 6], [8, 9]]

    def test_consecutive_rows(self):
        assert pk.gather_pool(TABLE, None, [0, 1, 3]).tolist() == [[1, -2], [8, -10]]

    def test_a_weighted_mean_can_divide_by_the_ids_that_count(self):
        pooled, backward = pk.vjp(
            pk.gather_pool,
            *(TABLE, [[0, 9, 2]], None, "mean"),
            weights=floats([1, 100, 3]),
            divisor="count",
            invalid="skip",
            wrt=("table", "weights"),
        )
        assert pooled.tolist() == [[8, -10]]
        table_grad, weight_grad = backward(floats([2, 4]))
        assert table_grad.tolist() == [[1, 2], [0, 0], [3, 6]]
        assert weight_grad.tolist() == [[-3, 0, -7]]

    def test_a_weighted_mean_divides_by_the_weights_that_count(self):
        pooled, backward = pk.vjp(
            pk.gather_pool,
            *(TABLE, [[0, 9, 2]], None, "mean"),
            weights=floats([1, 100, 3]),
            invalid="skip",
            wrt=("table", "weights"),
        )
        assert pooled.tolist() == [[4, -5]]
        table_grad, weight_grad = backward(floats([2, 4]))
        assert table_grad.tolist() == [[0.5, 1], [0, 0], [1.5, 3]]
        assert weight_grad.tolist() == [[1.5, 0, -0.5]]

    @pytest.mark.parametrize("skipna", [False, True])
    def test_weights_that_add_up_to_zero_leave_a_bag_empty(self, skipna):
        pooled, backward = pk.vjp(
            pk.gather_pool,
            *(TABLE, [[0, 1], [1, 2]], None, "mean"),
            weights=floats([2, -2], [0, 0]),
            skipna=skipna,
            wrt=("table", "weights"),
        )
        np.testing.assert_array_equal(pooled, np.full((2, 2), nan if skipna else 0))
        assert not any(each.any() for each in backward(floats([1, nan], [inf, 1])))

    def test_a_weighted_mean_leaves_out_the_weight_of_each_nan(self):
        pooled, backward = pk.vjp(
            pk.gather_pool,
            *(floats([1, nan, nan], [5, 7, nan]), [[0, 1]], None, "mean"),
            weights=floats([3, 1]),
            skipna=True,
            wrt=("table", "weights"),
        )
        np.testing.assert_array_equal(pooled, [[2, 7, nan]])
        table_grad, weight_grad = backward(floats([4, 4, 4]))
        assert (table_grad.tolist(), weight_grad.tolist()) == ([[3, 0, 0], [1, 4, 0]], [[-1, 3]])

    def test_only_the_ratios_of_weights_matter_to_a_mean(self):
        weights = np.array([[1e-60, 3e-60], [1e60, 3e60]])
        assert pk.gather_pool(TABLE, [[0, 2]] * 2, reduce="mean", weights=weights).tolist() == [[4, -5]] * 2
        whole = pk.gather_pool(np.int64([2**40, 0]), [[0, 1]], reduce="mean", weights=[[2**60, 3 * 2**60]])
        assert whole.tolist() == [2**38]

    @pytest.mark.parametrize(("reduce", "empty"), [("sum", 0), ("mean", nan), ("max", nan), ("min", nan)])
    def test_nothing_left_under_skipna(self, reduce, empty):
        table, bags = floats(nan, 2), [[0], [], [0, 1]]
        np.testing.assert_array_equal(
            pk.gather_pool(table, bags, None, reduce, skipna=True), [empty, empty, 2]
        )
        assert pk.gather_pool(table, bags, None, reduce, skipna=True, fill=0).tolist() == [0, 0, 2]

    def test_an_integer_result_under_skipna_has_no_nan(self):
        assert pk.gather_pool([3], [[], [0]], reduce="max", skipna=True).tolist() == [0, 3]

    def test_a_padding_row_is_left_out(self):
        assert pk.gather_pool(TABLE, [[0, 1], [1, 1]], reduce="mean", padding_id=1).tolist() == [
            [1, -2],
            [0, 0],
        ]

    @pytest.mark.parametrize("width", [1, 33])
    def test_ties_nan_and_infinity(self, width):
        table = np.repeat(floats(2, 2, nan, nan, -inf, -inf)[:, None], width, 1)
        bags = [[1, 0], [3, 0, 2, 1], [5, 4]]
        (pooled, indices), backward = pk.vjp(pk.gather_pool, table, bags, reduce="max", return_indices=True)
        np.testing.assert_array_equal(pooled[:, -1], [2, nan, -inf])
        assert indices[:, -1].tolist() == [1, 2, 5]
        assert backward(np.ones_like(pooled))[:, -1].tolist() == [0, 1, 1, 0, 0, 1]

    def test_a_row_named_twice_wins_once(self):
        pooled, backward = pk.vjp(pk.gather_pool, TABLE, [[2, 2]], reduce="max")
        assert backward(np.ones_like(pooled)).tolist() == [[0, 0], [0, 0], [1, 1]]

    def test_skipna_counts_each_element(self):
        table = floats([1, nan], [nan, nan], [5, nan])
        pooled, backward = pk.vjp(pk.gather_pool, table, [[0, 1, 2]], reduce="mean", skipna=True, fill=-1)
        assert pooled.tolist() == [[3, -1]]
        assert backward(floats([2, 2])).tolist() == [[1, 0], [0, 0], [1, 0]]

    def test_integer_results(self):
        table = np.uint8([200, 255])
        total, mean = (pk.gather_pool(table, [[0, 1]], reduce=reduce) for reduce in ("sum", "mean"))
        assert (total.dtype, total[0], mean.dtype, mean[0]) == (np.uint64, 455, np.float32, 227.5)

    def test_one_connection_table_serves_every_sample(self):
        x = np.random.default_rng(0).standard_normal((19, 6), np.float32)
        pooled = pk.gather_pool(x, [[0, 5], [1, 2, 3]], reduce="max", axis=-1)
        np.testing.assert_array_equal(pooled, np.stack([x[:, [0, 5]].max(1), x[:, 1:4].max(1)], 1))


@pytest.mark.usefixtures("backend")
class TestSegments:
    def test_count_defaults_to_the_largest_plus_one(self):
        assert pk.segment_pool(TABLE, [3, 0, 3], "mean").tolist() == [[3, -4], [0, 0], [0, 0], [3, -4]]

    @pytest.mark.parametrize(("count", "width"), [(9, 1), (5000, 40)])
    def test_a_weighted_mean_is_numpy_average(self, count, width):
        rng = np.random.default_rng(0)
        x, weights = rng.random((count, width), np.float32), rng.random(count, np.float32)
        segments = np.arange(count) % 3
        expected = [np.average(x[n::3].astype(float), 0, weights[n::3]) for n in range(3)]
        np.testing.assert_allclose(pk.segment_pool(x, segments, "mean", weights=weights), expected, 2e-6)

    def test_an_edge_list(self):
        pooled, indices = pk.segment_pool(
            TABLE, [1, 1, 0], "min", ids=[2, 0, 1], count=3, return_indices=True
        )
        assert pooled.tolist() == [[3, -4], [1, -6], [0, 0]]
        assert indices.tolist() == [[1, 1], [0, 2], [-1, -1]]


@pytest.mark.usefixtures("kernel_backend")
class TestLongChainsInGradients:
    """Added one after another, this many float32 tenths would be off by a hundredth."""

    COUNT = 1 << 21

    @pytest.mark.parametrize("rows", [1, 200_000, 3_000_000])
    def test_a_row_that_every_id_names(self, rows):
        picked, backward = pk.vjp(pk.gather, np.zeros(rows, np.float32), np.zeros(self.COUNT, np.int32))
        assert backward(np.full_like(picked, 0.1))[0] == pytest.approx(self.COUNT / 10, rel=1e-5)

    def test_the_weight_of_a_wide_row(self):
        table = np.full((1, 8 * self.COUNT + 1), 0.1, np.float32)
        pooled, backward = pk.vjp(pk.gather_pool, table, [[0]], weights=floats([1]), wrt="weights")
        assert backward(np.ones_like(pooled))[0, 0] == pytest.approx(table.size / 10, rel=1e-5)


@pytest.mark.usefixtures("backend")
class TestEmptyArrays:
    def test_no_ids(self):
        assert pk.gather(TABLE, []).shape == (0, 2)
        assert pk.scatter(TABLE.copy(), [], np.zeros((0, 2), np.float32)).tolist() == TABLE.tolist()
        assert pk.gather_pool(TABLE, [], [0]).shape == (0, 2)
        assert pk.segment_pool(TABLE[:0], []).shape == (0, 2)
        assert pk.vjp(pk.gather, TABLE, [])[1](TABLE[:0]).tolist() == [[0, 0]] * 3

    def test_no_rows_or_no_columns(self):
        assert pk.gather(TABLE[:0], [0], invalid="skip").tolist() == [[0, 0]]
        assert pk.gather_pool(TABLE[:, :0], [[0, 1]]).shape == (1, 0)


@pytest.mark.usefixtures("backend")
class TestBadValues:
    @pytest.mark.parametrize(
        ("bad", "invalid"),
        [(3, "raise"), (-1, "raise"), (2**32, "raise"), (3, "wrap"), (-4, "wrap"), (-(2**63), "wrap")],
    )
    def test_a_bad_id_is_named_and_nothing_is_written(self, bad, invalid):
        ids = np.zeros(5000, np.int64)
        ids[-2] = bad
        rows = np.ones((5000, 2), np.float32)
        for written, call in {
            "table": lambda out: pk.scatter(out[:3], ids, rows, invalid=invalid),
            "gathered": lambda out: pk.gather(TABLE, ids, invalid=invalid, out=out),
            "bags": lambda out: pk.gather_pool(TABLE, ids, [0, 1, 5000], invalid=invalid, out=out[:2]),
            "segments": lambda out: pk.segment_pool(rows, ids, invalid=invalid, out=out[:3]),
            "nothing": lambda out: pk.gather(TABLE, ids, invalid=invalid),
        }.items():
            out = np.full((5000, 2), 7, np.float32)
            with pytest.raises(IndexError, match=rf'\[4998\] is {bad}, .*invalid="skip"'):
                call(out)
            assert (out == 7).all(), written

    def test_the_largest_unsigned_id_does_not_wrap(self):
        with pytest.raises(IndexError, match=str(2**64 - 1)):
            pk.gather(TABLE, np.array([2**64 - 1], np.uint64), invalid="wrap")

    @pytest.mark.parametrize(
        "offsets", [[0, 9, 1, 3], [1, 2, 2, 3], [0, 1, 2, 2], [0, 1, 2, 4], [0, -1, 2, 3]]
    )
    def test_bad_offsets(self, offsets, backend):
        out, invalid = (
            TABLE.copy(),
            "raise" if backend in ("cuda", "opencl") else "skip",
        )  # a GPU would clamp them
        with pytest.raises(ValueError, match=r"offsets\["):
            pk.gather_pool(TABLE, [0, 1, 2], offsets, invalid=invalid, out=out)
        with pytest.raises(ValueError, match=r"offsets\["):
            pk.scatter(out, [0, 1, 2], TABLE, offsets=offsets)
        assert out.tolist() == TABLE.tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pk.gather(TABLE, [0.0]), TypeError, "ids must be integers, not float64"),
        (lambda: pk.gather(TABLE, [True]), TypeError, "positions where it is true"),
        (lambda: pk.gather(TABLE, [0], axis=2), IndexError, "axis=2"),
        (lambda: pk.gather(TABLE, [0], invalid="clip"), ValueError, "invalid='clip'"),
        (lambda: pk.gather(TABLE, [0], accumulate=True), ValueError, "Pass out"),
        (lambda: pk.gather(TABLE, [0], out=np.zeros(2)), ValueError, r"must have the result's, \(1, 2\)"),
        (lambda: pk.gather(TABLE, [0], padding_id=3), IndexError, "padding_id=3"),
        (lambda: pk.gather(TABLE[:0], [0]), IndexError, "0 rows"),
        (lambda: pk.gather(TABLE, np.ma.array([0])), TypeError, "mask would be lost"),
        (lambda: pk.scatter([0.0], [0], [1.0]), TypeError, "table must be an array"),
        (lambda: pk.scatter(np.broadcast_to(TABLE, (3, 2)), [0], TABLE[:1]), ValueError, "read-only"),
        (lambda: pk.scatter(TABLE.copy(), [0], TABLE), ValueError, r"rows has shape \(3, 2\)"),
        (lambda: pk.scatter(TABLE.copy(), [0], TABLE[:1], "mean"), ValueError, "reduce='mean'"),
        (lambda: pk.scatter(TABLE.copy(), [0], TABLE[:1], scale="2"), TypeError, "scale must be a number"),
        (lambda: pk.gather_pool(TABLE, [0, 1]), ValueError, "must be 2-D"),
        (lambda: pk.gather_pool(TABLE, [[0]], "max"), TypeError, "Write reduce='max'"),
        (lambda: pk.gather_pool(TABLE, [[0]], [0, 1]), ValueError, "must be 1-D"),
        (lambda: pk.gather_pool(TABLE, [0], [0]), ValueError, "one entry more"),
        (lambda: pk.gather_pool(TABLE, None), ValueError, "needs offsets"),
        (lambda: pk.gather_pool(TABLE, [[0]], reduce="max", weights=[[1]]), ValueError, "weights do not go"),
        (lambda: pk.gather_pool(TABLE, [[0]], weights=[1]), ValueError, "one weight for each id"),
        (lambda: pk.gather_pool(TABLE, [[0], []], weights=[[], [1]]), ValueError, "other lengths"),
        (lambda: pk.gather_pool(TABLE, [[0]], return_indices=True), ValueError, "no winners"),
        (lambda: pk.gather_pool(TABLE, [[0]], divisor="sum"), ValueError, "divisor='sum'"),
        (lambda: pk.gather_pool([1, 2], [[0]], fill=0.5), ValueError, "fill=0.5"),
        (lambda: pk.segment_pool(TABLE, [0, 1]), ValueError, "each of the 3 rows"),
        (lambda: pk.segment_pool(TABLE, [0, 1, 1], count=-1), ValueError, "count must be at least 0"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_result_keeps_the_memory_order_of_the_table():
    table = np.asfortranarray(np.ones((5, 4), np.float32))
    assert pk.gather(table, [0, 1, 2]).flags.f_contiguous
    assert pk.gather(table.T, [[0, 1], [2, 3]], axis=1).flags.c_contiguous
