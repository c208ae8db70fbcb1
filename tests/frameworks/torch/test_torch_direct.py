"""Tensors without gradients: types, layouts, writes and the kinds of tensor that have no plain memory."""

import numpy as np
import pytest

import poolkit as pk
from poolkit.spec.dtypes import DTYPES

torch = pytest.importorskip("torch")

from cases.pytorch import CASES, case  # noqa: E402

F = torch.nn.functional
assert_close = torch.testing.assert_close


@pytest.mark.parametrize("name", CASES)
def test_results_match_the_reference_on_every_call(name):
    function, tensors = case(name)
    with pk.use_backend("reference"):
        expected = function(*tensors)
    for _ in range(2):  # the second call finds everything prepared
        assert_close(function(*tensors), expected)


@pytest.mark.parametrize("name", DTYPES)
def test_every_type_comes_back_as_it_went_in(name):
    x = torch.tensor([0, 1, 0, 0]).to(getattr(torch, name))
    with pk.use_backend("reference"):
        assert_close(pk.max_pool(x, 2).double(), torch.tensor([1.0, 0.0]).double())
        assert pk.max_pool(x, 2).dtype == x.dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side", [6, 400])  # results from PyTorch's allocator, and recycled ones
def test_channels_last_stays_channels_last(dtype, side):
    x = torch.randn(2, 8, side, side).to(dtype).contiguous(memory_format=torch.channels_last)
    y = pk.max_pool(x, (2, 2))
    assert_close(y, F.max_pool2d(x, 2), check_stride=True)


def test_views_are_read_through_their_strides():
    base = torch.arange(48.0).reshape(4, 12)
    for x in (base[1:, 2::2], base.T, base[:1].expand(3, 12), (base * 1j).conj().imag):
        assert_close(pk.max_pool(x, (2,)), F.max_pool1d(x.contiguous(), 2))


def test_an_input_can_still_be_resized():
    x = torch.randn(600_000)
    pk.max_pool(x, 2, out=torch.empty(300_000))
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        pk.max_pool(x, 2)


def test_lists_and_numpy_arrays_mix_with_tensors():
    table = torch.arange(6.0).reshape(3, 2)
    for requires_grad in (False, True):
        table.requires_grad_(requires_grad)
        assert pk.gather(table, [2, 0]).tolist() == [[4, 5], [0, 1]]
        assert pk.gather(table, np.arange(3)[::-1]).tolist() == [[4, 5], [2, 3], [0, 1]]
    host = np.zeros(3)
    assert pk.scatter(host, torch.tensor([1]), torch.tensor([2.0])) is host
    assert host.tolist() == [0, 2, 0]


def test_a_remembered_call_notices_a_gradient_or_a_transform():
    x = torch.arange(4.0)
    for _ in range(3):
        pk.max_pool(x, 2)
    assert pk.max_pool(x.clone().requires_grad_(), 2).requires_grad
    assert torch.func.jvp(lambda x: pk.max_pool(x, 2), (x,), (x,))[1].tolist() == [1, 3]
    assert pk.max_pool(x.to("meta"), 2).is_meta


def test_any_number_of_pytorchs_threads_gives_the_same_bits():
    x, results = torch.randn(8, 256, 256), []
    for count in (2, 1):
        torch.set_num_threads(count)
        results.append(pk.avg_pool(x, (2, 2)))
    assert torch.equal(*results)
    assert_close(results[0], F.avg_pool2d(x, 2))


def test_empty_batches():
    assert pk.max_pool(torch.empty(0, 3, 4, 4), (2, 2)).shape == (0, 3, 2, 2)
    assert pk.gather(torch.ones(3, 2), torch.empty(0, dtype=torch.long)).shape == (0, 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda target: pk.max_pool(torch.ones(6), 2, out=target),
        lambda target: pk.scatter(target, torch.tensor([0]), torch.ones(1)),
    ],
)
def test_a_write_spoils_a_backward_pass_that_saved_the_target(write):
    target, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    product = (target * weight).sum()
    assert write(target) is target
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_optimiser_step_updates_a_parameter_in_place():
    table = torch.nn.Parameter(torch.zeros(3))
    with torch.no_grad():
        pk.scatter(table, torch.tensor([2, 2]), torch.tensor([1.0, 2.0]), scale=-1)
    assert table.tolist() == [0, 0, -3]


def test_a_leaf_that_needs_a_gradient_is_not_overwritten():
    table = torch.zeros(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        pk.scatter(table, torch.tensor([2]), torch.tensor([1.0]))
    assert table.tolist() == [0, 0, 0]


def test_a_bad_id_raises_and_leaves_the_table_alone():
    table = torch.zeros(3)
    with pytest.raises(IndexError, match="7"):
        pk.scatter(table, torch.tensor([0, 7]), torch.ones(2))
    with pytest.raises(IndexError, match="7"):
        pk.gather(table, torch.tensor([0, 7]))
    assert not table.any()


def test_meta_and_fake_tensors_get_shapes_and_strides():
    from torch._subclasses import FakeTensorMode

    def results(device):
        x = torch.empty(2, 3, 8, 8, device=device).contiguous(memory_format=torch.channels_last)
        return [(y.shape, y.stride(), y.dtype) for y in pk.max_pool(x, (2, 2), return_indices=True)]

    with FakeTensorMode():
        fake = results("cpu")
    assert fake == results("meta") == results("cpu")


def test_a_subclass_comes_back_as_itself():
    class Picture(torch.Tensor):
        pass

    y = pk.max_pool(torch.arange(4.0).as_subclass(Picture), 2)
    assert (type(y), y.tolist()) == (Picture, [1, 3])


def test_inference_mode_and_autocast_change_nothing():
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(pk.avg_pool(torch.arange(4.0), 2), torch.tensor([0.5, 2.5]))


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_raises():
    with pytest.raises(ValueError, match="cpu and meta"):
        pk.gather(torch.ones(4), torch.zeros(1, dtype=torch.long, device="meta"))
    with pytest.raises(TypeError, match="dense"):
        pk.max_pool(torch.ones(4).to_sparse(), 2)
    with pytest.raises(TypeError, match="which has no max"):
        pk.max_pool(torch.ones(4, dtype=torch.complex64), 2)
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.trace(lambda x: pk.max_pool(x, 2), torch.ones(4))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_unsigned_segments_give_their_count(dtype):
    assert pk.segment_pool(torch.ones(3), torch.tensor([2, 0, 2], dtype=dtype)).tolist() == [1, 0, 2]


def test_a_tensor_can_mask_a_masked_array_further():
    x = np.ma.masked_equal([1.0, 9.0, 5.0], 9)
    assert pk.max_pool(x, 3, where=torch.tensor([1, 1, 0])).tolist() == [1]


def test_a_constant_may_be_a_tensor_unless_it_wants_a_derivative():
    x, p = torch.tensor([3.0, 4.0]), torch.tensor(1.0)
    assert pk.lp_pool(x, 2, p=p).tolist() == [7]
    with pytest.raises(TypeError, match="p is a constant"):
        pk.lp_pool(x, 2, p=torch.nn.Parameter(p))
    with pytest.raises(TypeError, match="p is a constant"):
        torch.func.jvp(lambda p: pk.lp_pool(x, 2, p=p), (p,), (p,))
    with pytest.raises(TypeError, match="relu: a is a constant"):
        pk.post.relu(torch.nn.Parameter(p))
