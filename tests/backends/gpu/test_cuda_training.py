"""A training loop on PyTorch's CUDA tensors: on a GPU, or with CPU tensors on the stand-in driver."""

import contextlib
import copy
import gc
from unittest import mock

import numpy as np
import pytest
from backends.gpu.families import RING, numbers, skewed_ids
from backends.gpu.host_cuda import counter, switched_on

import poolkit as pk
from poolkit.arrays.cuda.driver import CudaError
from poolkit.backends.gpu.runtime import runner

pytest.importorskip("torch.nn")
import torch

import poolkit.torch
from poolkit.bench.peers.cuda import driver_calls
from poolkit.torch import functional

nn = torch.nn


@pytest.fixture
def put(device):
    def put(array, *, learns=False):
        return torch.tensor(array, device=device, requires_grad=learns)

    return put


def counts(call):
    """The launches and waits of a second call. PyTorch must not wait either, nor the stand-in see more."""
    call()
    with contextlib.ExitStack() as checks:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("error")
            checks.callback(torch.cuda.set_sync_debug_mode, "default")
            return driver_calls(call)
        before = counter("launches").value, counter("waits").value
        found = driver_calls(call)
    assert found == (counter("launches").value - before[0], counter("waits").value - before[1])
    return found


def gradient(result, x):
    return torch.autograd.grad(result, x, result.detach())[0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pool_gives_pytorchs_values_and_gradients_in_two_launches(put, layout, dtype):
    x = put(numbers(2, 8, 9, 16)).to(dtype, memory_format=layout).requires_grad_()
    ours, theirs = (library.max_pool2d(x, 3, 2, 1) for library in (functional, nn.functional))
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
    assert torch.equal(gradient(ours, x), gradient(theirs, x))
    assert counts(lambda: gradient(functional.max_pool2d(x, 3, 2, 1), x)) == (2, 0)


LOOKUPS = {
    "embedding": lambda f, ids, table, offsets: f.embedding(ids, table, padding_idx=3),
    "by frequency": lambda f, ids, table, offsets: f.embedding(ids, table, scale_grad_by_freq=True),
    "bags": lambda f, ids, table, offsets: f.embedding_bag(ids, table, offsets[:-1], mode="sum"),
    "maxima": lambda f, ids, table, offsets: f.embedding_bag(
        ids, table, offsets, mode="max", include_last_offset=True
    ),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_stand_in_for_a_lookup_never_waits(put, name):
    table = put(numbers(500, 4) + 0.01 * numbers(500, 1).cumsum(0), learns=True)
    arguments = put(skewed_ids(300, 500)), table, put([0, 7, 7, 300])
    ours, theirs = (LOOKUPS[name](library, *arguments) for library in (functional, nn.functional))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(gradient(ours, table), gradient(theirs, table), rtol=1e-4, atol=1e-3)
    launches, waits = counts(lambda: gradient(LOOKUPS[name](functional, *arguments), table))
    assert (launches, waits) == (7 if name == "by frequency" else 4, 0)


def test_unpooling_waits_only_in_poolkits_own_forward_pass(put):
    x = put(numbers(1, 2, 4), learns=True)
    indices = put([[[0, 2, 5, 7]] * 2])
    assert counts(lambda: gradient(functional.max_unpool1d(x, indices, 2), x))[1] == 0
    assert counts(lambda: gradient(pk.unpool(x, indices, (8,)), x))[1] == 1


@pytest.mark.parametrize(("invalid", "waits"), [("raise", 1), ("skip", 0)])
def test_poolkits_own_functions_wait_once_to_raise_and_never_in_backward(put, invalid, waits):
    table, weights = put(numbers(500, 4), learns=True), put(numbers(300), learns=True)
    ids, offsets, rows = put(skewed_ids(300, 500)), put([0, 7, 300]), put(numbers(300, 4), learns=True)
    for call, operands in [
        (lambda: pk.gather(table, ids, invalid=invalid), [table]),
        (
            lambda: pk.gather_pool(table, ids, offsets, weights=weights, reduce="mean", invalid=invalid),
            [table, weights],
        ),
        (lambda: pk.gather_pool(rows, None, offsets, invalid=invalid), [rows]),
        (lambda: pk.segment_pool(rows, ids, count=500, invalid=invalid), [rows]),
    ]:
        assert (
            counts(lambda call=call, operands=operands: torch.autograd.grad(call().sum(), operands))[1]
            == waits
        )


SEGMENTS = {"count": 5, "invalid": "skip"}
OPERATIONS = {
    "std": lambda x, ids: pk.std_pool(x, (3, 3), stride=1),
    "median": lambda x, ids: pk.median_pool(x, (3, 3), stride=1),
    "quantile": lambda x, ids: pk.quantile_pool(x, (9, 7), q=0.3, stride=1),
    "footprint": lambda x, ids: pk.max_pool(x, footprint=RING, stride=1),
    "weights": lambda x, ids: pk.avg_pool(x, (2, 2), weights=x * x + 1),
    "segment variance": lambda x, ids: pk.segment_pool(x, ids, "var", **SEGMENTS),
    "segment median": lambda x, ids: pk.segment_pool(x, ids, "median", **SEGMENTS),
    "segment logsumexp": lambda x, ids: pk.segment_pool(x, ids, "logsumexp", **SEGMENTS),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_statistics_and_their_gradients_never_wait(put, name):
    operation, host = OPERATIONS[name], (numbers(24, 16), skewed_ids(24, 5))
    x, ids = put(host[0], learns=True), put(host[1])
    np.testing.assert_allclose(operation(x, ids).detach().cpu(), operation(*host), 1e-5, 1e-5)
    assert counts(lambda: gradient(operation(x, ids), x))[1] == 0


@pytest.mark.parametrize("optimizer", [None, "rowwise_adagrad", "adam"])
def test_a_collection_of_tables_never_waits(put, device, optimizer):
    bags = poolkit.torch.nn.EmbeddingBagCollection(
        [(9, 4), (7, 4), (5, 2)], optimizer=optimizer, device=device
    )
    ids, offsets = put([8, 8, 0, 6, 1, 4]), put([0, 2, 3, 3, 5, 5, 6])
    tables = [table.weight for table in bags.tables]
    own = zip(tables, ids.split([3, 2, 1]), put([[0, 2], [0, 0], [0, 0]]), strict=True)
    expected = torch.cat([nn.functional.embedding_bag(i, t, o, mode="sum") for t, i, o in own], 1)
    torch.testing.assert_close(bags(ids, offsets), expected)
    if not optimizer:
        found = torch.autograd.grad(bags(ids, offsets), tables, expected.detach())
        torch.testing.assert_close(found, torch.autograd.grad(expected, tables, expected.detach()))

    def step():
        bags(ids, offsets).sum().backward()

    del expected
    assert counts(step)[1] == 0
    if optimizer and device == "cuda":  # the stand-in's graphs record none of PyTorch's own operators
        twin = copy.deepcopy(bags)
        captured(step)[0].replay()
        for _ in range(2):
            twin(ids, offsets).sum().backward()
        torch.testing.assert_close(bags.state_dict(), twin.state_dict())


def test_a_softmax_waits_once(put):
    x, ids, offsets = put(numbers(300, 4), learns=True), put(skewed_ids(300, 500)), put([0, 7, 300])
    assert counts(lambda: gradient(pk.segment_softmax(x, ids, count=500), x))[1] == 1
    assert counts(lambda: gradient(pk.segment_softmax(x, offsets=offsets), x))[1] == 1


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_message_passing_never_waits(put, device, name):
    torch.manual_seed(0)
    plain = getattr(pytest.importorskip("torch_geometric.nn"), name)(4, 4, add_self_loops=False).to(device)
    layer, x = poolkit.torch.convert(copy.deepcopy(plain)), put(numbers(500, 4), learns=True)
    edges = put(skewed_ids(600, 500).reshape(2, 300))
    with pk.use_backend("cuda"):  # however small the graph is
        launches, waits = counts(lambda: gradient(layer(x, edges), x))
        found = gradient(layer(x, edges), x)
    assert launches > 0 == waits
    torch.testing.assert_close(found, gradient(plain(x, edges), x), rtol=1e-3, atol=1e-2)


def test_new_counts_and_scalars_generate_no_code_and_take_nothing_from_the_driver(put, stand_in):
    table, x = put(numbers(500, 4)), put(numbers(64, 8))

    def step(n):
        pk.scatter(table, put(skewed_ids(n, 500)), put(numbers(n, 4)), scale=-1 / n, invalid="skip")
        pk.sum_pool(x[: n // 4], 2, axes=1, post=[pk.post.mul(n + 0.5)])

    step(200)
    before = counter("allocations").value, counter("waits").value
    with mock.patch.object(runner, "generate", side_effect=AssertionError), switched_on("is_dry"):
        for n in range(140, 256, 5):
            step(n)
    assert (counter("allocations").value, counter("waits").value) == before


@pytest.mark.parametrize("offsets", [[0, 2], [1, 2], [0, 9], [0, 3, 2]])
def test_a_bad_id_or_offset_stops_the_device_as_in_pytorch(put, stand_in, offsets):
    ids = put([0, 1, 5 if offsets == [0, 2] else 2])
    functional.embedding_bag(ids, put(numbers(5, 4)), put(offsets))
    with pytest.raises(CudaError, match="assertion has stopped"):
        pk.gather(put(numbers(5, 4)), put([0]))


def captured(step):
    """A graph of one call, and that call's result."""
    gc.collect()
    with contextlib.ExitStack() as warming:
        if torch.cuda.is_available():  # autograd's nodes must not be made on the default stream
            torch.cuda.synchronize()
            warming.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, step()


def test_a_converted_model_is_captured_with_its_backward_pass(put, device):
    plain = nn.Sequential(nn.Embedding(90, 8, device=device), nn.MaxPool2d(2))
    model, ids = poolkit.torch.convert(copy.deepcopy(plain)), put(skewed_ids(600, 90).reshape(2, 300))

    def step():
        with pk.use_backend("cuda"):  # however small the layers are
            result = model(ids)
        return result.detach(), gradient(result, model[0].weight)

    graph, (result, found) = captured(step)
    ids.copy_(ids.flip(1) // 2)
    graph.replay()
    expected = plain(ids)
    assert torch.equal(result, expected)
    torch.testing.assert_close(found, gradient(expected, plain[0].weight), rtol=1e-4, atol=1e-4)


def test_a_graph_replays_default_calls(put):
    x, table, ids = put(numbers(600, 16) * 0), put(numbers(90, 8) * 0), put(skewed_ids(600, 90))
    graph, _ = captured(lambda: pk.scatter(table, ids, pk.sum_pool(x, 2, axes=1, post=[pk.post.mul(3)])))
    x += 1
    graph.replay()
    assert torch.equal(table[:, 0], 6.0 * torch.bincount(ids, minlength=90))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_fused_optimiser_never_waits_and_replays_its_step(put, device, name):
    if name == "SparseAdam" and device == "cpu":
        pytest.skip("PyTorch's own operators count its steps, and the stand-in's graphs do not record those")
    plain = nn.Embedding(90, 8, sparse=True, device=device)
    layers = poolkit.torch.convert(copy.deepcopy(plain)), plain
    options = {} if name == "SGD" else {"capturable": name == "SparseAdam"}
    ours = getattr(poolkit.torch.optim, name)(layers[0].parameters(), lr=0.125, **options)
    theirs = getattr(torch.optim, name)(plain.parameters(), lr=0.125)
    ids, seed = put(skewed_ids(300, 90)), put(numbers(300, 8))

    def step(layer, optimiser):
        with pk.use_backend("cuda"):
            (layer.weight.grad,) = torch.autograd.grad(layer(ids), layer.weight, seed)
        optimiser.step()

    assert counts(lambda: step(layers[0], ours))[1] == 0
    graph, _ = captured(lambda: step(layers[0], ours))
    graph.replay()
    graph.replay()
    for _ in range(5):
        step(plain, theirs)
    torch.testing.assert_close(layers[0].weight, plain.weight, rtol=1e-4, atol=1e-4)
