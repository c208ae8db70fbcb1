"""The reference is the oracle for every kernel, so it is itself held to other people's implementations."""

import itertools
import math

import numpy as np
import pytest
from cases.windows import EDGES, pick, random_case

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.backends.reference import taps
from poolkit.frameworks.host import solve as execute
from poolkit.spec.dtypes import FLOAT64
from poolkit.spec.problem import SEED

NUMPY_PADS = {"wrap": "wrap", "reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


@pytest.fixture(autouse=True)
def reference_in_small_blocks(monkeypatch):
    monkeypatch.setattr(taps, "BLOCK", 200)
    with pk.use_backend("reference"):
        yield


@pytest.mark.parametrize("seed", range(60))
def test_values_indices_and_gradients_match_pytorch(seed):
    functional = pytest.importorskip("torch.nn.functional")
    import torch

    rng = np.random.default_rng(seed)
    rank, kind = 1 + seed % 3, ["max", "avg", "adaptive_max", "adaptive_avg"][seed % 4]
    x = rng.integers(0, 4, (2, 2, *rng.integers(7, 11, rank))).astype(float)
    window = rng.integers(1, 5, rank).tolist()
    ours = {"return_indices": True} if "max" in kind else {}
    if "adaptive" not in kind:
        ours |= {"stride": rng.integers(1, 4, rank).tolist(), "ceil_mode": rng.random() < 0.5}
        ours |= {"padding": [int(rng.integers(length // 2 + 1)) for length in window]}
    if kind == "max":
        ours["dilation"] = int(rng.integers(1, 3))
        x[rng.random(x.shape) < 0.05] = np.nan
    theirs = dict(ours)
    if kind == "avg":
        theirs["count_include_pad"] = rng.random() < 0.5
        ours["divisor"] = "padded" if theirs["count_include_pad"] else "valid"

    tensor = torch.tensor(x, requires_grad=True)
    expected = getattr(functional, f"{kind}_pool{rank}d")(tensor, window, **theirs)
    found, backward = pk.vjp(getattr(pk, f"{kind}_pool"), x, window, **ours)
    if "max" in kind:
        np.testing.assert_array_equal(found[1], expected[1])
        found, expected = found[0], expected[0]
    grad = rng.random(found.shape)
    expected.backward(torch.tensor(grad))
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-14)
    np.testing.assert_allclose(backward(grad), tensor.grad, rtol=1e-14)


@pytest.mark.parametrize("edge", EDGES[1:])
@pytest.mark.parametrize("window", [(3, 5), (4, 2), (9, 11)])
def test_edges_match_scipy(edge, window):
    ndimage = pytest.importorskip("scipy.ndimage")
    x = np.random.default_rng(0).random((6, 7))
    filters = {pk.max_pool: "maximum_filter", pk.min_pool: "minimum_filter", pk.avg_pool: "uniform_filter"}
    for op, name in filters.items():
        found = op(x, window, stride=1, padding="same_lower", edge=edge)
        np.testing.assert_allclose(found, getattr(ndimage, name)(x, window, mode=edge), rtol=1e-13)


@pytest.mark.parametrize("seed", range(80))
def test_masks_edges_and_counts_match_plain_loops(seed):
    rng = np.random.default_rng(seed)
    x = rng.choice([np.nan, -2, -1, 1, 3], rng.integers(4, 7, 2))
    where, edges = rng.random(x.shape) < 0.8, [pick(rng, EDGES) for _ in "yx"]
    window, stride, dilation = (rng.integers(1, high, 2).tolist() for high in (3, 4, 4))
    padding, min_count = rng.integers(0, 8, (2, 2)).tolist(), int(rng.integers(1, 3))
    options = {"stride": stride, "dilation": dilation, "padding": padding, "edge": edges, "where": where}
    options |= {"skipna": True, "min_count": min_count, "fill": 9, "ceil_mode": rng.random() < 0.5}
    # For each axis, the element at each position of the padded array, or -1.
    sources = [
        np.pad(
            np.arange(size),
            pad,
            **({"constant_values": -1} if edge == "omit" else {"mode": NUMPY_PADS[edge]}),
        )
        for size, pad, edge in zip(x.shape, padding, edges, strict=True)
    ]
    smallest, indices = pk.min_pool(x, window, return_indices=True, **options)
    means, norms = pk.avg_pool(x, window, **options), pk.lp_pool(x, window, p=3, **options)
    for place in np.ndindex(means.shape):
        settings = zip(sources, place, stride, dilation, window, strict=True)
        cells = itertools.product(*(line[o * s :: d][:k] for line, o, s, d, k in settings))
        cells = [cell for cell in cells if min(cell) >= 0 and where[cell] and not math.isnan(x[cell])]
        expected = (9, -1, 9, 9)
        if len(cells) >= min_count:
            winner, values = min(cells, key=x.__getitem__), [x[cell] for cell in cells]
            expected = (
                x[winner],
                winner[0] * x.shape[1] + winner[1],
                np.mean(values),
                np.linalg.norm(values, 3),
            )
        assert (smallest[place], indices[place], means[place], norms[place]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(60))
def test_both_derivatives_match_finite_differences(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    case = random_case(rng, pick(rng, [["edges", "masks"], ["geometry"], ["adaptive", "masks"], ["whole"]]))
    op, options = getattr(pk, case.op), case.options | {"fill": 0}
    options.pop("return_indices", None)
    if options.get("p") == math.inf:
        options.pop("edge", None)  # a repeated element ties with itself, where the largest has no derivative
    monkeypatch.setattr(taps, "BLOCK", 20_000)
    x = (rng.permutation(case.x.size).reshape(case.x.shape) + 0.5) * 2 / case.x.size
    x *= rng.choice([-1, 1], x.shape)
    step, direction = 1e-4 / x.size, rng.uniform(-1, 1, x.shape)
    slope = (
        op(x + step * direction, case.window, **options) - op(x - step * direction, case.window, **options)
    ) / (2 * step)

    call = describe_call(op, x, case.window, **options)
    problem = call.problem.recording(["x"])
    arrays = dict(
        zip((*problem.inputs, *problem.outputs), (*call.inputs, *execute(problem, call.inputs)), strict=True)
    )

    def derivative(how, start):
        return execute(how.problem, [start if name == SEED else arrays[name] for name in how.sources])[0]

    tangent, grad = derivative(problem.tangent("x", FLOAT64), direction), rng.random(slope.shape)
    np.testing.assert_allclose(tangent, slope, rtol=1e-4, atol=1e-4 * np.abs(slope).max())
    gradient = derivative(problem.gradient("x", FLOAT64), grad)
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(grad, tangent))
