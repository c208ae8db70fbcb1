"""A weighted mean's derivatives in PyTorch and JAX, against differences and each framework's own sums."""

import numpy as np
import pytest

import poolkit as pk

IDS, OFFSETS = np.array([0, 2, 1, 3, 2, 9]), np.array([0, 3, 3, 6])
TABLE = np.array([[1, 2], [-3, 0.5], [4, np.nan], [2, np.nan]])
WEIGHTS = np.array([0.5, 2, 1, 3, 0.25, 7])


def mean(table, weights, skipna):
    return pk.gather_pool(table, IDS, OFFSETS, "mean", weights=weights, skipna=skipna, fill=1, invalid="skip")


@pytest.mark.parametrize("skipna", [False, True])
def test_pytorch_to_second_order(skipna):
    torch = pytest.importorskip("torch")
    table = TABLE if skipna else np.nan_to_num(TABLE)
    tensors = [torch.tensor(each, requires_grad=True) for each in (table, WEIGHTS)]
    np.testing.assert_allclose(mean(*tensors, skipna).detach(), mean(table, WEIGHTS, skipna))
    assert torch.autograd.gradcheck(mean, (*tensors, skipna), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(mean, (*tensors, skipna), check_fwd_over_rev=True)
    assert torch.autograd.gradgradcheck(mean, (tensors[0], tensors[1].detach(), skipna))


@pytest.mark.parametrize(
    ("skipna", "size", "second"), [(True, 1, True), (True, 1e-25, False), (False, 1e25, False)]
)
def test_jax_to_second_order_and_at_any_size_of_weights(skipna, size, second):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def plain(table, weights, skipna):
        rows = table[IDS[:5]]
        counted = jnp.where(jnp.isnan(rows), 0, weights[:5, None])
        terms, bags = counted * jnp.nan_to_num(rows), np.float32([[1, 1, 1, 0, 0], [0] * 5, [0, 0, 0, 1, 1]])
        totals = bags @ counted
        return jnp.where(totals == 0, 1, bags @ terms / jnp.where(totals == 0, 1, totals))

    def derivatives(function, size):
        def loss(table, weights):
            return (function(table, size * weights, skipna) ** 2).sum()

        both = (jax.grad(loss, (0, 1)), jax.hessian(loss, (0, 1)))[: 2 if second else 1]
        return jax.tree.leaves([jax.jit(each)(*arguments) for each in both])

    arguments = np.float32(TABLE if skipna else np.nan_to_num(TABLE)), np.float32(WEIGHTS)
    for found, expected in zip(derivatives(mean, size), derivatives(plain, 1), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, equal_nan=False)
