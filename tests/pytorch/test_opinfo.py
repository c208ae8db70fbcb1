"""PyTorch's own samples and error inputs, through poolkit."""

import random

import pytest

import poolkit as pk

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

from poolkit.torch import functional  # noqa: E402

STAND_INS = {
    f"nn.functional.{name}": getattr(functional, name)
    for name in functional.__all__
    if not name.startswith("lp_pool")  # PyTorch has no samples for these
} | {
    # The samples put the table first.
    "nn.functional.embedding": lambda weight, ids, **options: functional.embedding(ids, weight, **options),
    "nn.functional.embedding_bag": lambda weight, ids, **options: functional.embedding_bag(
        ids, weight, **options
    ),
    "index_select": lambda x, dim, ids, out=None: pk.gather(
        torch.atleast_1d(x), ids.reshape(-1), axis=dim, out=out
    ).reshape(x.index_select(dim, ids).shape),
    "index_add": lambda x, dim, ids, rows, alpha=1: pk.scatter(
        torch.atleast_1d(x).clone(), ids.reshape(-1), torch.atleast_1d(rows), axis=dim, scale=alpha
    ).reshape(x.shape),
}
# Importing PyTorch Geometric replaces this function with one that refuses scalars.
ORIGINALS = {"index_select": torch._C._VariableFunctions.index_select}
INFOS = [info for info in op_db if info.name in STAND_INS]
SAMPLES_ON_KERNELS = 8  # of each operation: nearly every sample needs kernels of its own

every_operation = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)


def samples_of(info, dtype=torch.float32, count=None):
    """Samples with gradients, and those that PyTorch offers only without them, such as `max_norm`."""
    torch.manual_seed(0)
    # `info.sample_inputs` would also search the call stack and reseed every device, which takes far longer.
    samples = list(info.sample_inputs_func(info, "cpu", dtype, dtype.is_floating_point))
    if "embedding" in info.name:
        samples += info.sample_inputs_func(info, "cpu", dtype, False)
    return samples if count is None else random.Random(0).sample(samples, min(count, len(samples)))


def outcome(function, sample):
    """The results, the arguments afterwards (`max_norm` rewrites the table) and the gradients."""
    leaves = []

    def own_copy(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        leaves.append(value.detach().clone().requires_grad_())
        return leaves[-1]

    args = [own_copy(value) for value in (sample.input, *sample.args)]
    results = function(*args, **{name: own_copy(value) for name, value in sample.kwargs.items()})
    result = results[0] if isinstance(results, tuple) else results
    if not leaves or (sample.kwargs.get("sparse") and sample.kwargs.get("scale_grad_by_freq")):
        return results, leaves  # PyTorch has no gradient to compare with
    seed = torch.linspace(-1, 2, result.numel()).to(result.dtype).reshape(result.shape)
    gradients = torch.autograd.grad(result, leaves, seed)
    return results, leaves, [(each.is_sparse, each.to_dense()) for each in gradients]


def departs_on_purpose(info, sample):
    """PyTorch's gradient is not the true one here; docs/pytorch.md lists both cases."""
    if "max_unpool" in info.name:
        planes = sample.args[0].flatten(start_dim=-int(info.name[-2])).sort().values
        return bool((planes.diff() == 0).any())
    return "bag" in info.name and sample.kwargs.get("scale_grad_by_freq")


def check(info, samples, **tolerance):
    assert samples
    for sample in samples:
        ours, theirs = (
            outcome(STAND_INS[info.name], sample),
            outcome(ORIGINALS.get(info.name, info.op), sample),
        )
        if departs_on_purpose(info, sample):
            ours, theirs = ours[:2], theirs[:2]
        torch.testing.assert_close(ours, theirs, **tolerance, msg=lambda text, s=sample: f"{text}\n{s}")


def test_every_stand_in_has_samples():
    assert {info.name for info in INFOS} == set(STAND_INS)


@every_operation
def test_all_samples_on_the_reference(info):
    with pk.use_backend("reference"):
        check(info, samples_of(info))


@every_operation
def test_a_share_of_the_samples_on_the_kernels(info):
    check(info, samples_of(info, count=SAMPLES_ON_KERNELS))


@pytest.mark.slow
@every_operation
def test_all_samples_on_the_kernels(info):
    check(info, samples_of(info))


@pytest.mark.parametrize(
    ("info", "dtype"),
    [
        pytest.param(info, dtype, id=f"{info.full_name}-{dtype}")
        for info in INFOS
        for dtype in (torch.float64, torch.int64)
        if info.supports_dtype(dtype, "cpu")
    ],
)
def test_other_types(info, dtype):
    with pk.use_backend("reference"):
        check(info, samples_of(info, dtype, count=SAMPLES_ON_KERNELS))


@pytest.mark.parametrize(
    "info", [info for info in INFOS if info.error_inputs_func], ids=lambda info: info.full_name
)
def test_error_inputs(info):
    for error in info.error_inputs_func(info, "cpu"):
        sample = error.sample_input
        # gather and scatter are poolkit's own functions, with poolkit's own errors.
        own = info.name.startswith("index_")
        with pytest.raises(ValueError if own else error.error_type, match=None if own else error.error_regex):
            STAND_INS[info.name](sample.input, *sample.args, **sample.kwargs)
