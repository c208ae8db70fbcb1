import numpy as np
import pytest

import poolkit as pk

da = pytest.importorskip("dask.array")

import dask  # noqa: E402
from dask.callbacks import Callback  # noqa: E402
from frameworks.dask.chunkings import assert_same, chunked  # noqa: E402


def random_call(rng):
    """An operation, its arguments, and the names of those that have gradients."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def values(shape):
        array = rng.integers(-3, 4, shape).astype(dtype)  # many ties
        return np.where(rng.random(shape) < 0.1, np.nan, array).astype(dtype) if has_nan else array

    def ids(shape, rows):
        low, high = {"raise": (0, rows), "wrap": (-rows, rows), "skip": (-2, rows + 2)}[invalid]
        return rng.integers(low, high, shape, pick(np.int32, np.int64))

    dtype, invalid = pick("float32", "float64", "int32"), pick("raise", "wrap", "skip")
    has_nan = dtype != "int32" and rng.random() < 0.3
    outer, inner, rows, count = (
        pick((), (), (3,)),
        pick((), (4,), (2, 3)),
        int(rng.integers(1, 12)),
        pick(0, 7, 20),
    )
    table = values((*outer, rows, *inner))
    offsets = np.array([0, *sorted(rng.integers(0, count + 1, 4)), count])
    options = {"axis": len(outer), "invalid": invalid}
    name = pick("gather", "scatter", "gather_pool", "segment_pool")
    if name == "gather":
        return pk.gather, options | {"table": table, "ids": ids(pick((), (count,), (4, 3)), rows)}, ["table"]
    if name == "scatter":
        shape = pick((count,), (count,), (4, 3))
        options |= {"table": table, "ids": ids(shape, rows), "reduce": pick("sum", "max", "min", "set")}
        options |= {"offsets": offsets} if len(shape) == 1 and rng.random() < 0.4 else {}
        options["rows"] = values((*outer, *((5,) if "offsets" in options else shape), *inner))
        options["scale"] = pick(1, -2)
        smooth = ["table", "rows"]
    else:
        options |= {
            "reduce": pick("sum", "mean", "max", "min", "var", "std", "median", "logsumexp"),
            "skipna": pick(False, True),
            "fill": pick(0, 9, None),
        }
        options["return_indices"] = options["reduce"] in ("max", "min") and pick(False, True)
        shape, smooth = (count,), ["table" if name == "gather_pool" else "x"]
        options[smooth[0]] = table
        options["where"] = pick(None, None, rng.random(table.shape) < 0.7)
        options["ddof"] = pick(0, 1) if options["reduce"] in ("var", "std") else 0
        form = pick("ids", "ids", "rows", "matrix")
        if form == "rows":
            shape, offsets = (rows,), np.array([0, rows // 3, rows // 3, rows])
        elif form == "matrix" and name == "gather_pool":
            shape, offsets = (5, 3), None
        options["ids"] = None if form == "rows" else ids(shape, rows)
        options |= {"offsets": offsets} if name == "gather_pool" else {"segments": ids(shape, 6), "count": 6}
    if options["reduce"] in ("sum", "mean", "set") and rng.random() < 0.5:
        options["weights"] = rng.standard_normal(shape, np.float32)
        smooth.append("weights")
    return getattr(pk, name), options, smooth


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chunk_size", ["128MiB", "400B"])
def test_any_sharding_gives_the_result_and_gradients_of_the_whole_table(seed, chunk_size):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        op, options, smooth = random_call(rng)
        lazy = {
            name: chunked(rng, value)
            if isinstance(value, np.ndarray) and (name == smooth[0] or rng.random() < 0.6)
            else value
            for name, value in options.items()
        }
        with pk.use_backend("reference"), dask.config.set({"array.chunk-size": chunk_size}):
            expected, backward = pk.vjp(op, wrt=smooth, **options)
            assert_same(op(**lazy), expected, (op.__name__, lazy))
            grad = rng.standard_normal((expected[0] if isinstance(expected, tuple) else expected).shape)
            gradients = pk.vjp(op, wrt=smooth, **lazy)[1](chunked(rng, grad))
            assert_same(gradients, backward(grad), (op.__name__, lazy))


@pytest.mark.parametrize("skipna", [False, True])
def test_weights_may_cancel_within_a_shard_or_across_shards(skipna):
    x, weights = da.from_array(np.float32([1, 2, 4, 8, 16]), 2), np.float32([1, -1, 2, 3, -3])
    pooled = pk.segment_pool(x, [0, 0, 0, 1, 1], "mean", weights=weights, skipna=skipna)
    np.testing.assert_array_equal(pooled.compute(), [3.5, np.nan if skipna else 0])


@pytest.mark.parametrize("count", [2, 5000])
def test_a_scatter_keeps_negative_zero(count):
    table, rows = np.full(6, -0.0, np.float32), da.from_array(np.full(count, -0.0, np.float32), count // 2)
    assert (
        pk.scatter(da.from_array(table, 2), np.arange(count) % 3, rows).compute().tobytes() == table.tobytes()
    )


def test_vector_kernels_serve_the_shards():
    rng = np.random.default_rng(0)
    table, ids = rng.standard_normal((90, 16), np.float32), rng.integers(0, 90, (30, 4))
    sharded = da.from_array(table, (25, 16))
    assert_same(pk.gather(sharded, ids), table[ids])
    assert_same(pk.gather_pool(sharded, ids, reduce="max"), table[ids].max(1))
    assert_same(pk.gather_pool(table, da.from_array(ids, 7), reduce="mean"), table[ids].mean(1))
    updated = table.copy()
    np.add.at(updated, ids, 1)
    assert_same((pk.scatter(sharded, ids, 1.0), sharded), (updated, table))


def test_integer_sums_stay_exact_where_a_shard_overflows():
    huge = np.iinfo(np.int64).max
    rows, ids = da.from_array(np.array([huge] * 3 + [-huge] * 3 + [huge] * 2), 3), np.array([0] * 6 + [1] * 2)
    with pk.use_backend("reference"):
        assert pk.segment_pool(rows, ids).compute().tolist() == [0, huge]
        assert pk.scatter(da.from_array(np.array([5, -huge - 1])), ids, rows).compute().tolist() == [
            5,
            huge - 1,
        ]


def test_half_precision_scatters_round_once():
    rows = da.ones((4096, 1), dtype=np.float16, chunks=500)
    assert pk.scatter(da.zeros((1, 1), dtype=np.float16), np.zeros(4096, int), rows).compute().item() == 4096


def test_only_the_rows_needed_leave_a_shard():
    table = da.random.default_rng(0).random((4000, 8), chunks=(1000, 8)).persist()
    ids = np.tile([5, 2500, 3999], 1000)
    sent = []

    def note(key, result, *_):
        if key[0].startswith("take_rows"):
            sent.append(len(result))
        elif key[0].startswith("fold_shard"):
            sent.append(len(result.targets))

    with Callback(posttask=note):
        pk.gather(table, ids).compute(optimize_graph=False)
        assert sorted(sent) == [1, 1, 1]
        sent.clear()
        pk.gather_pool(table, ids.reshape(2, -1)).compute(optimize_graph=False)
        assert sorted(sent) == [2, 2, 2]


def test_ids_in_memory_load_only_the_shards_that_they_name():
    loaded = set()

    def load(block, block_id=None):
        loaded.add(block_id[0])
        return block

    table = da.arange(100.0, chunks=10).map_blocks(load, meta=np.empty(0))
    assert pk.gather(table, [5, -1], invalid="wrap").compute().tolist() == [5, 99]
    assert pk.gather_pool(table, [[5, 90, -1, 100]], invalid="skip").compute().tolist() == [95]
    assert loaded == {0, 9}
    with pytest.raises(IndexError, match="100"):
        pk.gather_pool(table, [[100]]).compute()


def test_a_gradient_is_sharded_like_its_table():
    table = da.zeros((40, 4), chunks=(15, 4))
    rows, backward = pk.vjp(pk.gather, table, [1, 39])
    assert backward(rows).chunks == table.chunks


def test_bad_ids_and_offsets_are_reported_at_compute_time():
    table, ids = da.zeros((6, 2), chunks=2), da.from_array(np.array([0, 1, 2, 3, 6]), 2)
    for lazy in (pk.gather(table, ids), pk.scatter(table, ids, 1.0), pk.gather_pool(table, ids, [0, 5])):
        with pytest.raises(IndexError, match=r"ids\[4\] is 6"):
            lazy.compute()
    bags = pk.gather_pool(table, [0, 1, 2], [0, 9, 1, 3])
    with pytest.raises(ValueError, match=r"offsets\[1\] is 9"):
        bags.compute()


def test_a_numpy_table_is_not_left_unchanged_in_silence():
    with pytest.raises(TypeError, match="cannot be updated in place"):
        pk.scatter(np.zeros(3), da.arange(2), np.ones(2))
