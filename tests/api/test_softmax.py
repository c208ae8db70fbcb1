"""`segment_softmax`, against a softmax of each segment by itself."""

import numpy as np
import pytest

import poolkit as pk

RNG = np.random.default_rng(0)
X, SEED = RNG.standard_normal((2, 30, 3), np.float32)
OFFSETS = np.array([0, 1, 1, 12, 30])
SORTED = np.repeat(np.arange(4), np.diff(OFFSETS))
SHUFFLED = RNG.permutation(SORTED)
each_form = pytest.mark.parametrize(
    ("form", "segments"), [({"segments": SHUFFLED, "count": 5}, SHUFFLED), ({"offsets": OFFSETS}, SORTED)]
)


def expected(x, segments, seed=SEED):
    """The result and the gradient."""
    y, gradient = np.empty((2, *x.shape))
    for rows in (segments == each for each in np.unique(segments)):
        powers = np.exp(x[rows].astype(float) - x[rows].max(0))
        y[rows] = powers / powers.sum(0)
        gradient[rows] = y[rows] * (seed[rows] - (y[rows] * seed[rows]).sum(0))
    return y, gradient


def assert_close(found, wanted):
    np.testing.assert_allclose(np.array([np.asarray(each) for each in found]), wanted, 1e-5, 1e-6)


@each_form
def test_each_segment_has_its_own_softmax_and_gradient(backend, form, segments):
    y, backward = pk.vjp(pk.segment_softmax, X, **form)
    assert np.array_equal(y, pk.segment_softmax(X, **form)) and y.dtype == np.float32
    result, y[...] = y.copy(), 0
    assert_close([result, backward(SEED)], expected(X, segments))


@each_form
def test_along_another_axis(form, segments):
    y, backward = pk.vjp(pk.segment_softmax, X.T, **form, axis=-1, wrt=["x"])
    assert_close([y.T, backward(SEED.T)[0].T], expected(X, segments))


def test_lengths_may_change_between_calls():
    for rows in (200, 201, 203):
        x, segments = np.zeros(rows), np.arange(rows) // 100
        wanted = 1 / np.bincount(segments)[segments]
        assert np.array_equal(pk.segment_softmax(x, segments), wanted)
        assert np.array_equal(pk.segment_softmax(x, offsets=np.array([0, 100, 200, rows])), wanted)


def test_large_values_lose_nothing_and_minus_infinity_has_no_share(backend):
    x = np.float32([1e6, 1e6 + 1, -np.inf, -1e30, np.nan, 0])
    share = 1 / (1 + np.e)
    np.testing.assert_allclose(
        pk.segment_softmax(x, [0, 0, 0, 1, 2, 2]), [share, 1 - share, 0, 1, np.nan, np.nan], 1e-6
    )


@pytest.mark.parametrize(
    ("dtype", "result"), [("float16", "float16"), ("uint8", "float32"), ("int64", "float64")]
)
def test_results_have_the_types_of_a_mean(dtype, result):
    x = abs(3 * X).astype(dtype)
    y = pk.segment_softmax(x, SHUFFLED)
    assert y.dtype == result
    np.testing.assert_allclose(y, expected(x, SHUFFLED)[0], np.finfo(result).eps * 4, 1e-7)


@pytest.mark.parametrize("shape", [(0,), (0, 2), (3, 0)])
def test_an_empty_array_gives_an_empty_result(shape):
    assert pk.segment_softmax(np.zeros(shape), np.zeros(shape[0], int)).shape == shape


@pytest.mark.parametrize(
    ("error", "message", "form"),
    [
        (ValueError, "segment_softmax: give either", {}),
        (ValueError, "give either", {"segments": SORTED, "offsets": OFFSETS}),
        (ValueError, "have 4 segments", {"offsets": OFFSETS, "count": 3}),
        (ValueError, "offsets", {"offsets": OFFSETS[:-1]}),
        (IndexError, "segments", {"segments": SORTED, "count": 3}),
    ],
)
def test_mistakes_are_named(error, message, form):
    with pytest.raises(error, match=message):
        pk.segment_softmax(X, **form)


@each_form
def test_pytorch(form, segments):
    torch = pytest.importorskip("torch")
    form = {name: torch.tensor(each) if name != "count" else each for name, each in form.items()}

    def softmax(x):
        return pk.segment_softmax(x, **form)

    for function in (softmax, torch.compile(softmax, backend="aot_eager", fullgraph=True)):
        y = function(x := torch.tensor(X, requires_grad=True))
        assert_close([y.detach(), *torch.autograd.grad(y, x, torch.tensor(SEED))], expected(X, segments))
    assert torch.autograd.gradgradcheck(softmax, x.double(), fast_mode=True)


@each_form
def test_jax(form, segments):
    jax = pytest.importorskip("jax")
    y, backward = jax.vjp(jax.jit(lambda x: pk.segment_softmax(x, **form)), X)
    assert_close([y, *backward(SEED)], expected(X, segments))


@each_form
def test_dask(form, segments):
    da = pytest.importorskip("dask.array")
    y, backward = pk.vjp(pk.segment_softmax, da.from_array(X, (16, 2)), **form)
    assert isinstance(y, da.Array)
    assert_close(da.compute(y, backward(SEED), scheduler="sync"), expected(X, segments))


@each_form
def test_arrays_on_a_device(require_backend, form, segments):
    require_backend("opencl")
    import pyopencl.array

    queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))
    y, backward = pk.vjp(pk.segment_softmax, pyopencl.array.to_device(queue, X), **form)
    assert_close([y.get(), backward(SEED).get()], expected(X, segments))


def test_pandas_keeps_its_labels():
    pd = pytest.importorskip("pandas")
    y = pk.segment_softmax(pd.Series([1.0, 7.0, 1.0], list("abc")), [0, 1, 0])
    assert y.to_dict() == {"a": 0.5, "b": 1, "c": 0.5}


@pytest.mark.parametrize("dtype", ["complex64", "m8[s]"])
def test_complex_numbers_and_times_are_refused(dtype):
    with pytest.raises(TypeError, match="segment_softmax"):
        pk.segment_softmax(np.ones(2, dtype), [0, 0])


def test_segments_may_cover_several_axes():
    y = pk.segment_softmax(X.reshape(5, 6, 3), SHUFFLED.reshape(5, 6))
    np.testing.assert_allclose(y.reshape(30, 3), expected(X, SHUFFLED)[0], 1e-5)
