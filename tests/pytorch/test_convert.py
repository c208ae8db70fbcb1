"""Switching a model's layers, keeping the switch through copies, and getting back out."""

import base64
import copy
import functools
import gc
import inspect
import json
import logging
import pickle
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest

import poolkit as pk

torch = pytest.importorskip("torch")

from cases.pytorch import poolkit_events  # noqa: E402

import poolkit.torch  # noqa: E402
from poolkit.torch import convert, revert  # noqa: E402

nn = torch.nn
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def at_any_size():
    """These models are too small to gain, so that `convert` would otherwise leave their calls to PyTorch."""
    with pk.use_backend("cpu"):
        yield


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4, padding_idx=0)
        self.pools = nn.Sequential(
            nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        )
        self.bags = nn.EmbeddingBag(11, 4)
        self.decoder = nn.Linear(4, 11)
        self.decoder.weight = self.bags.weight = self.words.weight

    def forward(self, ids):
        return self.decoder(self.pools(self.words(ids).transpose(1, 2)) + self.bags(ids))


IDS = torch.arange(24).reshape(3, 8) % 11


def runs_on_poolkit(layer, *inputs):
    return bool(poolkit_events(lambda: layer(*inputs)))


@pytest.mark.parametrize("name", [name for name in poolkit.torch.nn.__all__ if "pool" in name.lower()])
def test_each_layer_matches_its_original(name):
    dims = int(name[-2])
    x = torch.rand(2, 3, *[6] * dims)
    arguments = {
        "Max": (3, 2, 1, 1, True, True),
        "Avg": (3, 2, 1, True, False),
        "LPP": (2, 3, 2),
        "Ada": (4,),
    }
    layer = getattr(nn, name)(*((2,) if "Unpool" in name else arguments[name[:3]]))
    inputs = getattr(nn, f"MaxPool{dims}d")(2, return_indices=True)(x) if "Unpool" in name else (x,)
    expected = layer(*inputs)
    assert type(convert(layer)) is getattr(nn, name)
    assert runs_on_poolkit(layer, *inputs)
    assert_close(layer(*inputs), expected)


def test_parameters_ties_hooks_and_keys_survive():
    model, seen = Tagger(), []
    model.pools[0].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert convert(model) is model
    assert repr(model) == repr(original)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert model.decoder.weight is model.words.weight is model.bags.weight
    assert list(model.state_dict()) == list(original.state_dict())
    for each in (model, original):
        each(IDS).square().sum().backward()
    assert_close(model.words.weight.grad, original.words.weight.grad)
    assert seen == [(3, 4, 4)] * 2
    model.words.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0)
    assert not model.words(IDS).any()
    assert len(poolkit_events(lambda: model(IDS))) == 5
    assert not runs_on_poolkit(original, IDS)


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.MaxPool1d):
        def forward(self, x):
            return 2 * super().forward(x)

    x, swapped = torch.tensor([[1.0, 3.0]]), convert(nn.MaxPool1d(2))
    swapped.__class__ = Doubled
    assert convert(Doubled(2))(x).item() == swapped(x).item() == 6


def test_the_log_names_what_was_switched_and_what_was_left(caplog):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    with caplog.at_level(logging.INFO, "poolkit"):
        convert(nn.Sequential(Scaled(3, 4), nn.ReLU(), nn.MaxPool1d(2)))
    assert caplog.messages == [
        "left 0 (Scaled): its class has a forward of its own",
        "switched 2 (MaxPool1d)",
        "convert switched 1 of the layers of Sequential",
    ]


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match="model is a dict"):
        convert({})


def replicate(layer):
    """What DataParallel does for each device."""
    replica = layer._replicate_for_data_parallel()
    replica.weight = layer.weight.clone()
    return replica


def pickled(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled, replicate])
def test_a_copy_is_switched_and_reads_its_own_attributes(duplicate):
    layer = convert(nn.EmbeddingBag(11, 4, mode="sum"))
    twin = duplicate(duplicate(layer))
    twin.mode = "max"
    assert type(twin) is nn.EmbeddingBag
    assert runs_on_poolkit(twin, IDS)
    assert_close(twin(IDS), layer.weight[IDS].amax(1))
    revert(twin)
    assert runs_on_poolkit(layer, IDS)
    assert not runs_on_poolkit(twin, IDS)


@pytest.mark.parametrize("duplicate", [lambda layer: layer, copy.deepcopy, pickled, replicate])
def test_a_dropped_layer_frees_its_table_at_once(duplicate):
    gc.disable()
    try:
        layer = duplicate(convert(nn.Embedding(11, 4)))
        table = weakref.ref(layer.weight)
        del layer
        assert table() is None
    finally:
        gc.enable()


def test_forward_is_still_a_method():
    forward = convert(nn.MaxPool1d(2)).forward  # and outlives the layer
    assert forward(input=torch.tensor([[1.0, 3.0]])).item() == 3
    assert inspect.signature(forward) == inspect.signature(nn.MaxPool1d(2).forward)


weight_norm = nn.utils.parametrizations.weight_norm


@pytest.mark.parametrize(
    "make",
    [
        lambda: weight_norm(convert(nn.Embedding(11, 4))),
        lambda: convert(weight_norm(nn.Embedding(11, 4))),
        lambda: weight_norm(poolkit.torch.nn.Embedding(11, 4)),
    ],
)
def test_a_parametrised_layer_is_copied_and_reverted(make):
    layer = make()
    twin = copy.deepcopy(layer)
    twin.parametrizations.weight.original0.data *= 2
    assert_close(twin(IDS), 2 * layer.weight[IDS])
    assert not runs_on_poolkit(revert(layer), IDS)
    assert runs_on_poolkit(twin, IDS)
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Embedding


def negated(forward, x):
    return -forward(x)


def test_another_tools_wrapper_of_forward_is_kept():
    x, before, after = torch.tensor([[1.0, 3.0]]), nn.MaxPool1d(2), convert(nn.MaxPool1d(2))
    for layer in (before, after):
        layer.forward = functools.partial(negated, layer.forward)
        assert convert(layer)(x).item() == copy.deepcopy(layer)(x).item() == -3
    assert runs_on_poolkit(pickled(after), x)
    assert revert(after)(x).item() == -3
    assert not runs_on_poolkit(after, x)


def test_a_pickle_from_commit_8d9c843_gives_the_results_that_it_gave():
    record = json.loads(Path(__file__).with_name("converted_by_8d9c843.json").read_text())
    model = pickle.loads(zlib.decompress(base64.b64decode("".join(record["pickle"]))))
    ids = torch.tensor(record["ids"])
    with torch.no_grad():
        assert model.bags(ids).tolist() == record["bags"]
        assert_close(model.pools(model.words(ids)), torch.tensor(record["pools"]), rtol=2e-7, atol=0)
    assert runs_on_poolkit(model.bags, ids)
    assert b"poolkit" not in pickle.dumps(revert(model))


def test_a_reverted_model_does_not_mention_poolkit():
    assert b"poolkit" not in pickle.dumps(revert(convert(Tagger())))


@pytest.mark.filterwarnings("ignore")
def test_fx_and_torchscript():
    model = convert(Tagger())
    assert torch.fx.symbolic_trace(model).code == torch.fx.symbolic_trace(Tagger()).code
    assert_close(torch.fx.symbolic_trace(model)(IDS), model(IDS))
    assert_close(torch.jit.script(model)(IDS), model(IDS))
    assert_close(torch.jit.trace(model, IDS)(IDS.flip(1)), model(IDS.flip(1)))


@pytest.mark.filterwarnings("ignore")
def test_a_converted_model_exports_to_standard_onnx():
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = convert(nn.Sequential(nn.Embedding(11, 6), nn.MaxPool2d(2), nn.AvgPool1d(2)).eval())
    proto = torch.onnx.export(model, (IDS,), dynamo=True, verbose=False).model_proto
    assert {"Gather", "MaxPool", "AveragePool"} <= {node.op_type for node in proto.graph.node}
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (result,) = session.run(None, {proto.graph.input[0].name: IDS.numpy()})
    np.testing.assert_allclose(result, model(IDS).detach(), rtol=1e-5)


def compiled_graph(model, *inputs):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(*inputs), model(*inputs))
    (graph,) = graphs
    return [node.target for node in graph.graph.nodes if node.op.startswith("call")]


def exported_graph(model, *inputs, strict):
    program = torch.export.export(model, inputs, strict=strict)
    assert_close(program.module()(*inputs), model(*inputs))
    return [node.target for node in program.graph.nodes], list(program.state_dict)


@pytest.mark.parametrize("make", [Tagger, lambda: nn.Embedding(11, 4)])
@pytest.mark.parametrize(
    "graph_of", [compiled_graph, *(functools.partial(exported_graph, strict=each) for each in (False, True))]
)
def test_compilers_see_the_graph_of_the_original(make, graph_of):
    assert graph_of(convert(make()), IDS) == graph_of(make(), IDS)


def test_a_graph_break_compiles_no_more_than_in_the_original():
    class Interrupted(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    graphs, x = [], torch.randn(1, 2, 16)
    model = convert(nn.Sequential(nn.MaxPool1d(2), Interrupted(), nn.AvgPool1d(2)))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(x), model(x))
    assert not graphs
