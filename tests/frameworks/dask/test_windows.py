import itertools

import numpy as np
import pytest
from safety.processes import run_python

import poolkit as pk

da = pytest.importorskip("dask.array")

from frameworks.dask.chunkings import assert_same, chunked  # noqa: E402

from poolkit.frameworks.dask import parts  # noqa: E402


@pytest.fixture(params=["assembled", "split"])
def wide_windows(request, monkeypatch):
    """Both ways to treat a window that spans several chunks. The reference compiles nothing."""
    if request.param == "split":
        monkeypatch.setattr(parts, "ASSEMBLED_BYTES", 0)
    with pk.use_backend("reference"):
        yield


def random_call(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = tuple(map(int, rng.integers(1, 14, rng.integers(1, 4))))
    axes = tuple(map(int, rng.permutation(len(shape))[: rng.integers(1, 3)]))
    x = rng.integers(-3, 4, shape).astype(pick("float32", "float64", "int16"))  # many ties
    if x.dtype.kind == "f" and rng.random() < 0.4:
        x[rng.random(shape) < 0.1] = np.nan
    name = pick("max", "max", "min", "avg", "avg", "sum", "lp", "var", "std", "adaptive_max", "adaptive_avg")
    options = {"axes": axes, "skipna": pick(False, False, True), "min_count": pick(1, 1, 3)}
    if name.startswith("adaptive"):
        options["size"] = tuple(map(int, rng.integers(1, 9, len(axes))))
    elif rng.random() < 0.2:
        options["keepdims"] = pick(False, True)
    else:
        options |= {
            "window": tuple(int(rng.integers(1, min(shape[axis], 7) + 1)) for axis in axes),
            "stride": pick(None, 1, 2, 5),
            "dilation": pick(1, 1, 2),
            "padding": [tuple(map(int, rng.integers(0, pick(1, 3, 3, 9), 2))) for _ in axes],
            "edge": [pick("omit", "omit", "omit", "wrap", "reflect", "mirror", "nearest") for _ in axes],
            "ceil_mode": pick(False, True),
        }
    if rng.random() < 0.3:
        options["where"] = rng.random([pick(size, 1) for size in shape][rng.integers(len(shape)) :]) < 0.7
    if name.endswith(("max", "min")):
        options["return_indices"] = pick(False, True, "window")
        options["fill"] = -9 if x.dtype.kind == "i" and options["min_count"] > 1 else None
    if name in ("var", "std"):
        options["ddof"] = pick(0, 1)
    if name == "avg":
        options["divisor"] = pick("valid", "padded", "window", 3)
    return getattr(pk, f"{name}_pool"), x, options


@pytest.mark.parametrize("seed", range(2))
def test_any_chunking_gives_the_result_and_gradient_of_the_whole_array(wide_windows, seed):
    rng = np.random.default_rng(seed)
    compared = 0
    for _ in range(40):
        op, x, options = random_call(rng)
        try:
            expected, backward = pk.vjp(op, x, **options)
        except ValueError:  # the dilated window does not fit
            continue
        lazy_x, lazy_options = chunked(rng, x), dict(options)
        if "where" in options and rng.random() < 0.5:
            lazy_options["where"] = chunked(rng, options["where"])
        context = (op.__name__, x.dtype, lazy_x.chunks, options)
        assert_same(op(lazy_x, **lazy_options), expected, context)

        grad = rng.standard_normal((expected[0] if isinstance(expected, tuple) else expected).shape)
        gradient = pk.vjp(op, lazy_x, **lazy_options)[1](chunked(rng, grad) if rng.random() < 0.8 else grad)
        assert gradient.chunks == lazy_x.chunks
        assert_same(gradient, backward(grad), context)
        compared += 1
    assert compared > 30


def test_strided_windows_do_not_restart_at_each_chunk():
    assert pk.max_pool(da.arange(12, chunks=4), 3).compute().tolist() == [2, 5, 8, 11]


@pytest.mark.parametrize("chunks", [(1, 16, 24), (2, 7, 40), (1, 2, 9)])
def test_vector_kernels_serve_the_blocks(chunks):
    x = np.random.default_rng(0).standard_normal((2, 16, 40), np.float32)
    options = {"stride": 2, "padding": 1, "return_indices": True}
    with pk.use_backend("reference"):
        expected = pk.max_pool(x, (3, 3), **options)
    assert_same(pk.max_pool(da.from_array(x, chunks), (3, 3), **options), expected)


def test_post_ops_fill_and_rounding_come_after_the_whole_window(wide_windows):
    rng = np.random.default_rng(0)
    x, bias = rng.integers(0, 100, (3, 20), np.uint8), rng.standard_normal(3, np.float32)
    options = {"axes": 1, "keepdims": False, "where": x > [[10], [50], [200]], "fill": 7, "dtype": "int8"}
    for op in (pk.avg_pool, pk.max_pool, pk.sum_pool):
        expected = op(x, post=[pk.post.mul(bias), pk.post.abs()], **options)
        post = [pk.post.mul(da.from_array(bias, 2)), pk.post.abs()]
        assert_same(op(da.from_array(x, (2, 3)), post=post, **options), expected)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integer_sums_stay_exact_where_a_chunk_overflows(wide_windows, dtype):
    limits = np.iinfo(dtype)
    x = np.array([[limits.max] * 3 + [limits.min] * 3, [limits.max - 2] * 6, [1, 2, 3, 4, 5, 0]], dtype)
    for op in (pk.sum_pool, pk.avg_pool):
        for result in (dtype, np.float64):
            assert_same(op(da.from_array(x, (1, 3)), axes=1, dtype=result), op(x, axes=1, dtype=result))


def test_narrow_floats_round_once(wide_windows):
    x = da.full(8192, 100, dtype=np.float16, chunks=1000)
    assert pk.avg_pool(x, axes=0).compute().tolist() == [100]


def test_global_pooling_never_assembles_the_array():
    x = da.ones((64, 256, 256), dtype=np.float32, chunks=(2, 256, 256))
    mean = pk.avg_pool(x, axes=0)
    reads = mean.__dask_graph__().get_all_dependencies().values()
    assert (mean.compute() == 1).all()
    assert max(sum(key[0] == x.name for key in keys) for keys in reads) == 1


def test_nothing_is_computed_until_asked():
    def refuse(block):
        raise RuntimeError("computed")

    x = da.zeros((8, 8), chunks=3).map_blocks(refuse, meta=np.empty((0, 0)))
    pooled, backward = pk.vjp(pk.max_pool, x, (2, 2))
    with pytest.raises(RuntimeError, match="computed"):
        backward(pooled).compute()


@pytest.mark.parametrize("reduce", ["set", "sum"])
def test_unpooling_and_its_gradient(wide_windows, reduce):
    rng = np.random.default_rng(0)
    values, indices = pk.max_pool(rng.standard_normal((5, 9, 8)), (3, 3), stride=2, return_indices=True)
    expected, backward = pk.vjp(pk.unpool, values, indices, (9, 8), reduce=reduce)
    full, lazy_backward = pk.vjp(
        pk.unpool, chunked(rng, values), chunked(rng, indices), (9, 8), reduce=reduce
    )
    grad = rng.standard_normal(expected.shape)
    assert_same((full, lazy_backward(chunked(rng, grad))), (expected, backward(grad)))


def test_empty_batches():
    assert_same(pk.max_pool(da.zeros((0, 3, 4, 4), chunks=2), (2, 2)), np.zeros((0, 3, 2, 2)))


def test_equal_calls_share_their_tasks_and_others_do_not():
    x = da.arange(12.0, chunks=5)
    assert pk.max_pool(x, 2).name == pk.max_pool(x, 2).name
    calls = [
        pk.max_pool(x, 2),
        pk.min_pool(x, 2),
        pk.max_pool(x + 1, 2),
        pk.max_pool(x, 2, min_count=3, fill=1),
    ]
    assert all(a.name != b.name for a, b in itertools.combinations(calls, 2))


def test_what_cannot_work_is_refused_with_a_way_out():
    x = da.arange(12.0, chunks=5)
    with pytest.raises(TypeError, match="immutable"):
        pk.max_pool(x, 2, out=da.zeros(6))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        pk.max_pool(x[x > 3], 2)


@pytest.mark.parametrize("pool", [pk.avg_pool, pk.max_pool, pk.sum_pool])
def test_masked_chunks_are_pooled_as_masked_arrays_are(wide_windows, pool):
    rng = np.random.default_rng(0)
    x = np.ma.MaskedArray(rng.standard_normal((5, 12)), rng.random((5, 12)) < 0.5)
    lazy, where = da.from_array(x, (2, 2)), rng.random(12) < 0.8
    pool(da.from_array(x.data, (2, 2)), (3,))  # must not be mistaken for the masked call
    hidden_by_meta = lazy.map_blocks(lambda block: block, meta=np.empty((0, 0)))
    for array, options in [
        (lazy, {}),
        (da.ma.masked_array(hidden_by_meta), {"where": where, "min_count": 2}),
    ]:
        expected, backward = pk.vjp(pool, x, (3,), **options)
        pooled, lazy_backward = pk.vjp(pool, array, (3,), **options)
        assert expected.mask.any()
        assert_same(da.ma.getmaskarray(pooled), expected.mask)
        assert_same(
            (da.ma.filled(pooled, 9), lazy_backward(pooled)), (expected.filled(9), backward(expected))
        )


class Metres(np.ndarray):
    unit = type("Unit", (), {"__str__": lambda self: "m"})()


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "hidden by meta"])
@pytest.mark.parametrize(
    ("convert", "named"),
    [
        (lambda block: np.ma.masked_less(block, 3), "MaskedArray, and the mask would be lost"),
        (lambda block: block.view(Metres), "Metres, whose unit 'm' would be lost"),
        (lambda block: pytest.importorskip("scipy.sparse").csr_array(block), "scipy.csr_array"),
    ],
    ids=["mask", "unit", "sparse"],
)
def test_chunks_that_are_more_than_numbers_are_refused_by_name(convert, named, is_declared):
    plain, meta = da.arange(12.0, chunks=6).reshape(6, 2), np.empty((0, 0))
    x = plain.map_blocks(convert, meta=meta)
    x._meta = convert(meta) if is_declared else meta
    calls = [
        lambda: pk.avg_pool(x, (3, 1)),  # whole chunks
        lambda: pk.avg_pool(x, (2, 1)),  # parts of chunks
        lambda: pk.gather(x, [0, 5]),
        lambda: pk.avg_pool(plain, (1, 1), post=pk.post.add(x)),
        lambda: pk.scatter(x, [5], np.ones((1, 2))),
    ]
    is_honoured = is_declared and "mask" in named
    for call in calls[3 * is_honoured :]:
        with pk.use_backend("reference"), pytest.raises(TypeError, match=named):
            call().compute(scheduler="synchronous")


def test_chunks_whose_masks_hide_nothing_are_numbers():
    """As a netCDF file's are."""
    x = da.arange(6.0, chunks=3).map_blocks(np.ma.masked_invalid, meta=np.empty(0))
    assert_same(pk.max_pool(x, 2), np.array([1.0, 3, 5]))


def test_query_planning_is_refused_by_name():
    script = """
    import dask, pytest
    dask.config.set({"array.query-planning": True})
    import dask.array as da
    x = da.arange(12.0, chunks=4)
    for function, *arguments in [(pk.max_pool, x, 3), (pk.vjp, pk.scatter, x, [1], [2.0])]:
        with pytest.raises(NotImplementedError, match="array.query-planning"):
            function(*arguments)
    """
    run_python(script)


@pytest.mark.parametrize("options", [{"axes": 1}, {"window": (3, 4), "stride": 1, "padding": "same"}])
def test_ranks_assemble_their_windows(wide_windows, options):
    x = np.random.default_rng(0).integers(0, 5, (9, 40))
    chunked = da.from_array(x, chunks=(4, 7))
    np.testing.assert_array_equal(pk.mode_pool(chunked, **options).compute(), pk.mode_pool(x, **options))
    (found, lazy), (expected, eager) = (pk.vjp(pk.median_pool, a * 1.0, **options) for a in (chunked, x))
    np.testing.assert_array_equal(found.compute(), expected)
    np.testing.assert_array_equal(lazy(found).compute(), eager(expected))
