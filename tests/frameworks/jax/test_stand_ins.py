"""`poolkit.jax`, against Flax and `jax.ops`."""

import numpy as np
import pytest

import poolkit as pk

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

from poolkit import jax as ours  # noqa: E402

RNG = np.random.default_rng(0)
IDS = np.int32([3, 0, -1, 3, 9, 0, 3, 1, 3, -4])


def tying(*shape):
    return jnp.asarray(np.random.default_rng(shape).integers(-2, 3, shape), jnp.float32)


def assert_same(found, expected, x, *, is_taken=True):
    def with_gradient(function):
        def run(x):
            y, backward = jax.vjp(function, x)
            return y, *backward((jnp.arange(y.size) % 5).reshape(y.shape).astype(y.dtype))

        return jax.jit(run if jnp.issubdtype(x.dtype, jnp.floating) else lambda x: [function(x)])

    lowered = with_gradient(found).lower(x)
    assert ("custom_call @poolkit" in lowered.as_text()) == is_taken
    for a, b in zip(lowered.compile()(x), with_gradient(expected)(x), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float32(a), np.float32(b), *[1e-6 if x.itemsize > 2 else 0.04] * 2)


@pytest.fixture(scope="module")
def flax():
    return pytest.importorskip("flax.linen.pooling")


@pytest.mark.parametrize(
    ("name", "options"),
    [("max_pool", {}), ("min_pool", {}), ("avg_pool", {}), ("avg_pool", {"count_include_pad": False})],
)
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((2, 6, 7, 3), [(2, 3)]),
        ((6, 7, 3), [(3, 2), (2, 2), "SAME"]),
        ((2, 9, 1), [(2,), (2,), [(3, 1)]]),  # the first window is all padding
    ],
)
def test_pooling_is_flaxs(flax, name, options, shape, arguments):
    found, expected = (
        lambda x, each=each: getattr(each, name)(x, *arguments, **options) for each in (ours, flax)
    )
    assert_same(found, expected, tying(*shape))


@pytest.mark.parametrize("counts_padding", [True, False])
def test_an_average_has_flaxs_types(flax, counts_padding):
    found, expected = (
        lambda x, each=each: each.avg_pool(x, (3,), None, "SAME_LOWER", counts_padding)
        for each in (ours, flax)
    )
    assert_same(found, expected, tying(2, 6, 3).astype(jnp.bfloat16))
    assert_same(found, expected, tying(0, 6, 3), is_taken=False)


def test_padding_may_crop(flax):
    found, expected = (lambda x, each=each: each.avg_pool(x, (2,), (1,), [(-1, 1)]) for each in (ours, flax))
    assert_same(found, expected, tying(2, 6, 3), is_taken=False)


@pytest.mark.parametrize("arguments", [[(2, 2, 2)], [(2,), (1, 1)], [(2,), None, [(1, 1, 1)]]])
def test_a_window_that_does_not_match_is_named(arguments):
    with pytest.raises(ValueError, match=r"max_pool: .* window_shape"):
        ours.max_pool(tying(2, 6, 3), *arguments)


each_reduction = pytest.mark.parametrize("name", ["segment_sum", "segment_max", "segment_min"])


def both(name, *arguments, **options):
    return (lambda x, each=each: getattr(each, name)(x, *arguments, **options) for each in (ours, jax.ops))


@each_reduction
def test_segments_are_jaxs_with_ties_empty_segments_and_dropped_ids(name):
    x = tying(10, 2, 3).at[7, 0, :2].set(jnp.array([-jnp.inf, jnp.inf]))
    assert_same(*both(name, IDS, 5), x)
    for found, expected in zip(*(f(x) for f in both(name, IDS)), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("x", "ids", "options"),
    [
        (np.full(10, 100, np.int8), IDS, {}),
        (np.ones(10, np.float32), IDS, {"mode": "clip"}),
        (np.ones((0, 2), np.float32), IDS[:0], {}),
    ],
)
def test_the_rest_is_left_to_jax(x, ids, options):
    assert_same(*both("segment_sum", ids, 5, **options), jnp.asarray(x), is_taken=False)


def test_a_traced_count_is_refused_as_jax_refuses_it():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="num_segments"):
        jax.jit(ours.segment_sum)(tying(10), IDS)


def test_under_vmap_and_a_second_derivative():
    x = tying(2, 10)
    found, expected = (
        jax.vmap(jax.hessian(lambda x, f=f: (f(x) ** 3).sum()))(x) for f in both("segment_max", IDS % 3, 3)
    )
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_jaxs_own_operations(platform):
    def loss(x):
        return ours.segment_max(ours.avg_pool(ours.max_pool(x, (2,)), (2,)), IDS, 5).sum()

    text = jax.jit(jax.grad(loss)).trace(tying(10, 6, 3)).lower(lowering_platforms=(platform,)).as_text()
    assert "reduce_window" in text and "custom_call" not in text


@pytest.mark.parametrize(("reduce", "method"), [("sum", "add"), ("max", "max")])
def test_a_scatters_scale_may_be_traced(reduce, method):
    table, rows, ids = jnp.zeros((4, 3)), RNG.standard_normal((10, 3), np.float32), IDS % 4

    def found(scale):
        return pk.scatter(table, ids, rows, reduce, scale=scale)

    assert_same(found, lambda scale: getattr(table.at[ids], method)(scale * rows), jnp.float32(-0.5))
    for scale in (2.0, 3.0):
        np.testing.assert_allclose(found(jnp.float32(scale)), found(scale), 1e-6)


def test_a_traced_scale_multiplies_the_weights():
    step = jax.jit(lambda scale: pk.scatter(jnp.ones(2), [1, 1], [1.0, 2.0], scale=scale, weights=[3.0, 4.0]))
    assert step(-0.5).tolist() == [1, -4.5]
