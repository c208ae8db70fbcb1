"""Derivatives and batching, against finite differences and against each other."""

import weakref

import pytest

import poolkit as pk

torch = pytest.importorskip("torch")

from cases.pytorch import CASES, IDS, case  # noqa: E402

F = torch.nn.functional
assert_close = torch.testing.assert_close
every_case = pytest.mark.parametrize("name", CASES)
twice_differentiable = pytest.mark.parametrize("name", [name for name in CASES if name not in ("lp", "std")])


@every_case
def test_gradcheck_in_both_modes(name):
    assert torch.autograd.gradcheck(*case(name, requires_grad=True), check_forward_ad=True)


@twice_differentiable
def test_second_derivatives(name):
    assert torch.autograd.gradgradcheck(*case(name, requires_grad=True), check_fwd_over_rev=True)


@every_case
def test_jacobians_of_torch_func_match_autograd(name):
    function, tensors = case(name)
    expected = torch.autograd.functional.jacobian(function, tensors)
    assert all(each.any() for each in expected)
    every = tuple(range(len(tensors)))
    assert_close(torch.func.jacrev(function, every)(*tensors), expected)
    assert_close(torch.func.jacfwd(function, every)(*tensors), expected)


@twice_differentiable
def test_hessians_of_torch_func_match_autograd(name):
    function, tensors = case(name)

    def loss(*tensors):
        return function(*tensors).pow(3).sum()

    with pk.use_backend("reference"):
        expected = torch.autograd.functional.hessian(loss, tensors)
        assert_close(torch.func.hessian(loss, tuple(range(len(tensors))))(*tensors), expected)


@every_case
def test_vmap_matches_a_loop_and_passes_gradients_out(name):
    function, tensors = case(name, batch=(3,), requires_grad=True)
    looped = torch.stack([function(*each) for each in zip(*tensors, strict=True)])
    mapped = torch.vmap(function, in_dims=-1)(*(tensor.movedim(0, -1) for tensor in tensors))
    assert_close(mapped, looped)
    assert_close(*(torch.autograd.grad(y.square().sum(), tensors) for y in (mapped, looped)))


def test_vmap_over_ids_with_one_table():
    table, ids = torch.randn(5, 3), torch.stack([IDS, IDS.flip(0)])
    assert_close(torch.vmap(lambda each: pk.gather(table, each))(ids), table[ids])


def test_max_pooling_keeps_a_byte_an_output_and_not_its_input():
    x = torch.randn(2, 8, 8, requires_grad=True) * 2
    y, alive = pk.max_pool(x, (2, 2)), weakref.ref(x)
    del x
    assert alive() is None
    assert [(each.dtype, each.shape) for each in y.grad_fn.saved_tensors] == [(torch.uint8, y.shape)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [6, 400])
def test_a_result_can_be_changed_in_place_and_the_gradient_keeps_the_layout(dtype, side):
    x = torch.randn(2, 8, side, side).to(dtype).contiguous(memory_format=torch.channels_last).requires_grad_()
    (ours,) = torch.autograd.grad(pk.avg_pool(x, (2, 2)).mul_(2).sum(), x)
    (theirs,) = torch.autograd.grad(F.avg_pool2d(x, 2).mul_(2).sum(), x)
    assert_close(ours, theirs, check_stride=True)


def test_out_takes_over_the_history():
    x, out = torch.tensor([1.0, 3.0, 2.0, 0.0], requires_grad=True), torch.empty(2)
    assert pk.max_pool(x, 2, out=out) is out
    out.sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


def test_checkpointing():
    from torch.utils.checkpoint import checkpoint

    function, (x,) = case("max", requires_grad=True)
    expected = torch.autograd.grad(function(x).sum(), x)
    assert_close(torch.autograd.grad(checkpoint(function, x, use_reentrant=False).sum(), x), expected)


def test_missing_derivatives_raise_rather_than_give_zero():
    def fused(x):
        return pk.max_pool(x, 2, post=[pk.post.relu()]).sum()

    def norm(x):
        return pk.lp_pool(x, 2).sum()

    x = torch.tensor([1.0, -2.0, 3.0, 4.0])
    for ask in (
        lambda: fused(x.clone().requires_grad_()),
        lambda: torch.func.grad(fused)(x),
        lambda: torch.func.jvp(fused, (x,), (x,)),
        lambda: torch.vmap(fused)(x[None].clone().requires_grad_()),
    ):
        with pytest.raises(TypeError, match="not differentiable"):
            ask()
    for hessian in (torch.func.hessian(norm), lambda x: torch.autograd.functional.hessian(norm, x)):
        with pytest.raises(TypeError, match="no second derivative"):
            hessian(x)
    assert torch.vmap(fused)(x[None]).tolist() == [5]
