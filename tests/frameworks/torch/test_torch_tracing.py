"""torch.compile, torch.export and the operators under them."""

import io
import subprocess
import sys

import pytest

import poolkit as pk

torch = pytest.importorskip("torch")

from cases.pytorch import CASES, IDS, case  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import poolkit.torch  # noqa: E402

assert_close = torch.testing.assert_close
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def with_gradients(function, *tensors):
    y = function(*tensors)
    return y, torch.autograd.grad(y.square().sum(), [each for each in tensors if each.requires_grad])


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.Flatten()
    )


def small_network_on_poolkit():
    """Through poolkit's own functions, since a compiler is shown PyTorch's operator for a stand-in."""

    def pools(x):
        x = pk.max_pool(x, (3, 3), stride=2, padding=1)
        return pk.adaptive_avg_pool(pk.avg_pool(x, (2, 2)), (3, 3)).flatten(1)

    return nn.Sequential(small_network()[0], Lambda(pools))


# These take the same route through the compiler as another case.
SIBLINGS = ("min_with_indices", "sum_skipna", "lp", "std", "adaptive_max", "scatter_max", "bag_max")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SIBLINGS else name for name in CASES]
)
def test_compiled_whole_with_gradients(name):
    function, tensors = case(name, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_close(with_gradients(compiled, *tensors), with_gradients(function, *tensors))


def test_one_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    plain = small_network()
    compiled = torch.compile(small_network_on_poolkit(), fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 3, 18, 22), (5, 3, 24, 21), (4, 3, 29, 36)]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(with_gradients(compiled, x), with_gradients(plain, x))
    assert counter.frame_count == 1


def test_one_graph_serves_every_number_of_ids_and_bags():
    counter = CompileCounterWithBackend("aot_eager")

    def ours(table, ids, offsets):
        return pk.gather_pool(table, ids, offsets, "mean", padding_id=1)

    def theirs(table, ids, offsets):
        return nn.functional.embedding_bag(ids, table, offsets, include_last_offset=True, padding_idx=1)

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    table = torch.randn(9, 4, requires_grad=True)
    for count in (12, 14, 20):
        arguments = table, torch.randint(9, (count,)), torch.arange(0, count + 1, 2)
        assert_close(with_gradients(compiled, *arguments), with_gradients(theirs, *arguments))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_inductor(layout):
    compiled = torch.compile(small_network_on_poolkit(), fullgraph=True, dynamic=True)
    for shape in [(2, 3, 18, 22), (5, 3, 24, 21)]:
        x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
        assert_close(with_gradients(compiled, x), with_gradients(small_network(), x))


def test_compiled_writes_reach_their_target():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(table, rows, out, bias):
        pk.scatter(table, IDS, rows, scale=-0.5)
        return pk.max_pool(rows, (1,), out=out, post=[pk.post.add(bias), pk.post.linear(2.0, 1.0)])

    table, rows, out = torch.zeros(5, 3), torch.randn(5, 3), torch.empty(5, 3)
    step(table, rows, out, torch.ones(3))
    assert_close(table, torch.zeros(5, 3).index_add_(0, IDS, rows, alpha=-0.5))
    assert_close(out, 2 * (rows + 1) + 1)


def test_lists_and_numbers_beside_compiled_tensors():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x):
        return pk.max_pool(pk.gather(x, [3, 0]), 2, post=[pk.post.add(0.5)])

    assert function(torch.arange(4.0)).tolist() == [3.5]


def test_a_call_that_reads_values_breaks_the_graph_and_still_runs():
    compiled = torch.compile(lambda x: pk.segment_pool(x, IDS), backend="aot_eager")
    assert compiled(torch.ones(5)).tolist() == [1, 1, 0, 2, 1]


def test_compiled_transforms():
    function, (x,) = case("max")
    forward_ad = torch.autograd.forward_ad

    def derivatives(x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.sin()))).tangent
        gradients = torch.vmap(torch.func.grad(lambda x: function(x).sum()))(x[None])
        return tangent, torch.func.jvp(function, (x,), (x.cos(),))[1], gradients

    assert_close(torch.compile(derivatives, fullgraph=True, backend="aot_eager")(x), derivatives(x))


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq"])
def test_compiled_embeddings_keep_their_gradient_options(option):
    def look_up(functional):
        return lambda table: functional.embedding(IDS, table, **{option: True})

    compiled = torch.compile(look_up(poolkit.torch.functional), fullgraph=True, backend="aot_eager")
    table = torch.randn(5, 3, requires_grad=True)
    assert_close(with_gradients(compiled, table), with_gradients(look_up(nn.functional), table))


@pytest.mark.slow  # imports the compiler afresh
def test_the_first_call_of_a_process_can_be_a_compiled_one():
    script = """
import torch, poolkit
pool = torch.compile(lambda x: poolkit.max_pool(x, 2), fullgraph=True, backend="eager")
assert pool(torch.arange(4.0)).tolist() == [1, 3]
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_compiled_call_still_reports_a_bad_id():
    look_up = torch.compile(lambda table, ids: pk.gather(table, ids), fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match="9"):
        look_up(torch.ones(3, 2), torch.tensor([0, 9]))


@pytest.mark.parametrize("name", CASES)
def test_an_exported_program_has_its_gradients(name):
    function, tensors = case(name)
    exported = torch.export.export(Lambda(function), tensors).module()
    _, others = case(name, seed=1, requires_grad=True)
    assert_close(with_gradients(exported, *others), with_gradients(function, *others))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_shapes_saves_and_loads(strict):
    auto = torch.export.Dim.AUTO
    program = torch.export.export(
        small_network_on_poolkit(),
        (torch.randn(2, 3, 18, 22),),
        dynamic_shapes=[{0: torch.export.Dim("batch"), 2: auto, 3: auto}],
        strict=strict,
    )
    assert sum("poolkit" in str(node.target) for node in program.graph.nodes) == 3
    torch.export.save(program, file := io.BytesIO())
    x = torch.randn(5, 3, 24, 21)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), small_network()(x))


def test_transforms_of_an_exported_program_work_or_raise():
    function, (x,) = case("max")
    exported = torch.export.export(Lambda(function), (x,)).module()
    with torch.autograd.forward_ad.dual_level():
        dual = exported(torch.autograd.forward_ad.make_dual(x, x))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, function(x))
    with pytest.raises(RuntimeError):
        torch.func.jvp(exported, (x,), (x,))


def test_a_graph_refuses_tensors_that_it_was_not_traced_for():
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: pk.max_pool(x, 2))(torch.ones(64))
    assert graph(torch.arange(64.0))[-1] == 63
    with pytest.raises(ValueError, match="traced for"):
        graph(torch.ones(4))


@pytest.mark.parametrize("name", ["max", "masked_mean", "unpool", "scatter_sum", "bag_mean"])
def test_opcheck(name):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "poolkit":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    function, tensors = case(name, requires_grad=name != "scatter_sum")
    with Recorder():
        function(*tensors)
    assert len(calls) == (2 if name == "bag_mean" else 1)  # a weighted mean is a quotient of two sums
    for operator, args in calls:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}
