"""Converted layers of PyTorch Geometric, against the same layers as they came."""

import copy
import logging
import pickle
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
geometric = pytest.importorskip("torch_geometric")

from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphConv, SAGEConv, to_hetero  # noqa: E402

from poolkit.torch import convert, revert  # noqa: E402

NODES, OTHERS, EDGES, WIDTH = 11, 7, 53, 8


def gin(**options):
    return GINConv(torch.nn.Linear(WIDTH, 4), eps=0.3, **options)


def edges(sources=NODES, targets=NODES):
    """With repeats, one self-loop or more, and a last target that nothing reaches."""
    edge_index = torch.stack([torch.randint(sources, (EDGES,)), torch.randint(targets - 1, (EDGES,))])
    edge_index[:, 5] = 2
    return edge_index


def features(*shape):
    return torch.randn(*shape, WIDTH, dtype=torch.float64, requires_grad=True)


def weights():
    return torch.rand(EDGES, dtype=torch.float64, requires_grad=True)


def outcome(layer, *args, **kwargs):
    """The result, every gradient, and the names of the operators that ran."""
    flat = [each for arg in args for each in (arg if isinstance(arg, tuple) else [arg])]
    torch.manual_seed(1)
    with torch.profiler.profile() as profile:
        result = layer(*args, **kwargs)
        leaves = [each for each in (*flat, *layer.parameters()) if getattr(each, "requires_grad", False)]
        out = result[0] if isinstance(result, tuple) else result
        gradients = torch.autograd.grad(out, leaves, torch.randn_like(out), allow_unused=True)
    return result, gradients, {event.name for event in profile.events()}


def assert_same(layer, *args, is_taken=True, **kwargs):
    layer = layer.double()
    if getattr(layer, "bias", None) is not None:
        torch.nn.init.normal_(layer.bias)
    *found, operators = outcome(convert(copy.deepcopy(layer)), *args, **kwargs)
    torch.testing.assert_close(found, [*outcome(layer, *args, **kwargs)[:2]], rtol=1e-10, atol=1e-12)
    assert bool(operators & {"Poolkit", "_SharedExtreme"}) == is_taken
    assert not is_taken or "aten::index_select" not in operators


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


PLAIN = {
    "gcn": lambda **more: GCNConv(WIDTH, 4, **more),
    "sage": lambda **more: SAGEConv(WIDTH, 4, **more),
    "graph": lambda **more: GraphConv(WIDTH, 4, **more),
    "gin": gin,
    "gat": lambda **more: GATConv(WIDTH, 4, heads=2, **more),
}
each_kind = pytest.mark.parametrize("kind", PLAIN)


@each_kind
@pytest.mark.parametrize("options", [{}, {"flow": "target_to_source"}, {"aggr": "mean"}], ids=str)
def test_outputs_and_gradients_are_equal(kind, options):
    is_taken = not (kind == "gat" and "flow" in options)
    assert_same(PLAIN[kind](**options), features(NODES), edges(), is_taken=is_taken)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gcn", {"improved": True}),
        ("gcn", {"add_self_loops": False, "bias": False}),
        ("gcn", {"normalize": False}),
        ("sage", {"project": True, "normalize": True}),
        ("sage", {"root_weight": False, "aggr": "sum"}),
        ("gin", {"train_eps": True}),
        ("gat", {"concat": False, "residual": True}),
        ("gat", {"dropout": 0.5, "residual": True}),
        ("gat", {"add_self_loops": False, "bias": False, "negative_slope": 0.5}),
    ],
    ids=str,
)
def test_with_each_option(kind, options):
    assert_same(PLAIN[kind](**options), features(NODES), edges())


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gcn", {}), ("gcn", {"improved": True}), ("gcn", {"normalize": False}), ("graph", {"aggr": "mean"})],
    ids=str,
)
def test_with_edge_weights(kind, options):
    assert_same(PLAIN[kind](**options), features(NODES), edges(), weights())


@pytest.mark.parametrize("out_channels", [WIDTH - 1, WIDTH, WIDTH + 1])
def test_whether_rows_narrow_or_widen(out_channels):
    assert_same(SAGEConv(WIDTH, out_channels), features(NODES), edges())
    assert_same(GraphConv(WIDTH, out_channels), features(NODES), edges(), weights())


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_ties_share_the_gradient_of_an_extreme(aggr):
    x = torch.randint(-1, 2, (NODES, WIDTH)).double().requires_grad_()
    assert_same(SAGEConv(WIDTH, 4, aggr), x, edges())


@pytest.mark.parametrize("kind", ["sage", "graph", "gin", "gat"])
def test_bipartite_graphs(kind):
    x, others, edge_index = features(NODES), features(OTHERS), edges(NODES, OTHERS)
    assert_same(PLAIN[kind](), (x, others), edge_index)
    assert_same(PLAIN[kind](), (x, None), edge_index, size=(NODES, OTHERS))
    assert_same(PLAIN[kind](), (x, None), edge_index)


def test_attention_with_two_projections_returns_its_weights():
    layer, x = GATConv((WIDTH, WIDTH), 3, heads=3), (features(NODES), features(OTHERS))
    assert_same(layer, x, edges(NODES, OTHERS), return_attention_weights=True)
    assert_same(layer, x[0], edges().int(), return_attention_weights=False)


@pytest.mark.parametrize("kind", ["gcn", "sage"])
def test_a_batch_of_features_on_one_graph(kind):
    assert_same(PLAIN[kind](), features(2, NODES), edges())


def test_a_cached_normalisation_is_shared_with_the_layer_itself():
    layer, x, edge_index = convert(GCNConv(WIDTH, 4, cached=True).double()), features(NODES), edges()
    first = layer(x, edge_index)
    torch.testing.assert_close(layer(x, edges()), first)
    torch.testing.assert_close(revert(layer)(x, edges()), first)


@each_kind
def test_second_derivatives(kind):
    layer, edge_index = convert(PLAIN[kind]().double()), edges()
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edge_index), features(NODES), fast_mode=True)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_same_types(kind, dtype):
    layer, x, edge_index = PLAIN[kind](), features(NODES).to(dtype), edges()
    with torch.autocast("cpu"):
        expected = layer(x, edge_index)
        torch.testing.assert_close(convert(layer)(x, edge_index), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("layer", [*PLAIN.values(), lambda: SAGEConv(WIDTH, 4, "max")])
def test_nothing_has_a_row_for_each_edge(layer, monkeypatch):
    monkeypatch.setattr("poolkit.torch._graphs._BLOCK_ELEMENTS", 1000)
    layer, edge_index = convert(layer().double()), torch.randint(NODES, (2, 1000))
    with torch.profiler.profile(record_shapes=True) as profile:
        layer(features(NODES), edge_index).sum().backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert 1000 < max(torch.Size(shape).numel() for shape in shapes if int in map(type, shape)) < 2100


class Doubling(SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def test_what_is_not_covered_runs_as_before(caplog):
    x, edge_index = features(NODES), edges()
    adjacency = geometric.utils.to_torch_csr_tensor(edge_index, weights().detach(), NODES)
    with caplog.at_level(logging.INFO, "poolkit.torch"):
        assert_same(Doubling(WIDTH, 4), x, edge_index, is_taken=False)
        assert_same(SAGEConv(WIDTH, 4, ["mean", "std"]), x, edge_index, is_taken=False)
    assert "it is a subclass" in caplog.text and "it aggregates with MultiAggregation" in caplog.text
    assert_same(GATConv(WIDTH, 4, edge_dim=WIDTH), x, edge_index, features(EDGES), is_taken=False)
    assert_same(GraphConv(WIDTH, 4, "max"), x, edge_index, weights(), is_taken=False)
    assert_same(gin(flow="target_to_source"), (x, features(NODES)), edge_index, is_taken=False)
    assert_same(GCNConv(WIDTH, 4), x, adjacency, is_taken=False)
    assert_same(SAGEConv(WIDTH, 4), x, geometric.EdgeIndex(edge_index), is_taken=False)
    assert_same(GATConv(WIDTH, 4), x, edge_index[:, :0], is_taken=False)


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_message_forward_hook,
        lambda layer: layer.register_propagate_forward_hook,
        lambda layer: layer.aggr_module.register_forward_hook,
        lambda layer: layer.lin_l.register_forward_hook,
        lambda layer: layer.lin_r.register_forward_hook,
    ],
)
def test_hooks_that_are_added_later_still_run(register):
    layer, x, edge_index = SAGEConv(WIDTH, 4).double(), features(NODES), edges()
    converted = convert(copy.deepcopy(layer))
    for each in (layer, converted):
        register(each)(lambda module, inputs, out: 3 * out)
    torch.testing.assert_close(converted(x, edge_index), layer(x, edge_index))


def test_a_replaced_step_still_runs():
    layer, x = convert(gin().double()), features(NODES)
    layer.message = lambda x_j: 0 * x_j
    torch.testing.assert_close(layer(x, edges()), layer.nn((1 + layer.eps) * x))


def test_an_explainer_masks_the_edges():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    layer, x, edge_index = convert(gin().double()), features(NODES), edges()
    before = layer(x, edge_index)
    set_masks(layer, torch.zeros(EDGES), edge_index, apply_sigmoid=False)
    torch.testing.assert_close(layer(x, edge_index), layer.nn((1 + layer.eps) * x))
    clear_masks(layer)
    again, _, operators = outcome(layer, x, edge_index)
    assert torch.equal(again, before) and "Poolkit" in operators


@each_kind
def test_bad_arguments_raise(kind):
    layer, x, edge_index = convert(PLAIN[kind]().double()), features(NODES), edges()
    for bad in (NODES, -1):
        edge_index[:, 0] = torch.tensor([bad, 0])
        with pytest.raises(IndexError):
            layer(x, edge_index)
    if kind != "gcn":
        with pytest.raises(ValueError, match="expected size"):
            layer(x, edges(), size=(NODES + 1, NODES))


def test_a_lazy_heterogeneous_model():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = SAGEConv((-1, -1), 4)

        def forward(self, x, edge_index):
            return self.layer(x, edge_index)

    links = {("a", "to", "b"): edges(NODES, OTHERS), ("b", "to", "a"): edges(OTHERS, NODES)}
    x = {"a": features(NODES).float(), "b": features(OTHERS).float()}
    model = to_hetero(convert(Model()), (list(x), list(links)))
    with torch.profiler.profile() as profile:
        found = model(x, links)
    assert [event.name for event in profile.events()].count("Poolkit") == 2
    torch.testing.assert_close(found, revert(model)(x, links))


def test_the_compiler_sees_the_layer_itself():
    layer, x, edge_index = convert(SAGEConv(WIDTH, 4).double()), features(NODES), edges()
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, edge_index), layer(x, edge_index))


def test_only_a_pickle_of_its_layers_imports_the_library():
    script = """if True:
        import pickle, sys, torch, poolkit.torch
        poolkit.torch.convert(torch.nn.MaxPool1d(2))
        assert "torch_geometric" not in sys.modules
        out = pickle.load(sys.stdin.buffer)(torch.ones(2, 8), torch.tensor([[0], [1]]))
        assert "Poolkit" in out.grad_fn.next_functions[0][0].name()
    """
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(convert(PLAIN["gcn"]())), check=True)
