"""Whatever a tool makes of a model, it makes of the converted one."""

import copy
from functools import partial

import pytest

import poolkit as pk

torch = pytest.importorskip("torch")

from cases.pytorch import poolkit_events  # noqa: E402
from torch.utils import checkpoint  # noqa: E402

import poolkit.torch  # noqa: E402
from poolkit.torch import convert  # noqa: E402

nn = torch.nn
assert_close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.randn(3, 2, 8, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(24).reshape(3, 8) * 5 % 11


@pytest.fixture(autouse=True)
def at_any_size():
    """These models are too small to gain, so that `convert` would otherwise leave their calls to PyTorch."""
    with pk.use_backend("cpu"):
        yield


def cnn():
    pools = nn.MaxPool2d(2), nn.ReLU(), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(nn.Conv2d(2, 4, 1), *pools, nn.Flatten(), nn.Linear(4, 2))


def words(**options):
    return nn.Sequential(nn.Embedding(11, 8, **options), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(32, 2))


def bags(**options):
    return nn.Sequential(nn.EmbeddingBag(11, 8, **options), nn.Linear(8, 2))


MODELS = {
    "cnn": (cnn, IMAGES),
    "words": (words, IDS),
    "bags": (bags, IDS),
    "sparse words": (partial(words, sparse=True), IDS),
    "sparse bags": (partial(bags, sparse=True, mode="sum"), IDS),
}


def on(*names):
    names = names or MODELS
    return pytest.mark.parametrize(("make", "x"), [MODELS[name] for name in names], ids=list(names))


def assert_same(tool, make, *inputs):
    def outcome(switch):
        torch.manual_seed(0)
        return tool(switch(make()), *inputs)

    assert_close(outcome(convert), outcome(lambda model: model))


def trained(model, x, forward=None):
    y = (forward or model)(x)
    y.square().sum().backward()
    return y, [each.grad.to_dense() for each in model.parameters()]


def test_deep_lift_keeps_its_rule_for_max_pooling():
    attr = pytest.importorskip("captum.attr")
    model = convert(nn.Sequential(nn.MaxPool1d(2), nn.Flatten()))
    found = attr.DeepLift(model).attribute(torch.tensor([[[1.0, 4.0]]]), torch.tensor([[[3.0, 0.0]]]), 0)
    assert found.flatten().tolist() == [0, 1]


@pytest.mark.parametrize("method", ["DeepLift", "IntegratedGradients", "GuidedBackprop", "LRP"])
def test_captum(method):
    explain = getattr(pytest.importorskip("captum.attr"), method)
    make = (lambda: cnn()[:5]) if method == "LRP" else cnn  # it has no rule for Flatten
    target = (0, 0, 0) if method == "LRP" else 0
    assert_same(lambda model: explain(model).attribute(IMAGES.clone(), target=target), make)


@on("cnn", "words")
@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
def test_opacus(make, x, mode):
    grad_sample = pytest.importorskip("opacus.grad_sample")

    def per_sample_gradients(model):
        grad_sample.wrap_model(model, mode)(x).square().sum().backward()
        return [each.grad_sample for each in model.parameters()]

    # Opacus sets a global flag, which importing PyTorch's own test utilities forbids.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        assert_same(per_sample_gradients, make)


@on("cnn", "words")
def test_per_sample_gradients(make, x):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    def gradients(model):
        call_for_per_sample_grads(model)(x).square().sum().backward()
        return [each.grad_sample for each in model.parameters()]

    assert_same(gradients, make)


def test_torchao():
    ao = pytest.importorskip("torchao.quantization")

    def quantised(model):
        config = ao.IntxWeightOnlyConfig(weight_dtype=torch.int4)
        ao.quantize_(model, config, lambda layer, name: type(layer) is nn.Embedding)
        assert type(model[0].weight) is not nn.Parameter
        return model(IDS)

    assert_same(quantised, words)


@on("words", "bags")
def test_dynamic_quantisation(make, x):
    ao = torch.ao.quantization

    def quantised(model):
        model = ao.quantize_dynamic(model, {type(model[0]): ao.float_qparams_weight_only_qconfig})
        assert model[0].weight().is_quantized
        return model(x)

    assert_same(quantised, make)


def test_static_quantisation():
    ao = torch.ao.quantization

    def quantised(model):
        model = ao.QuantWrapper(model).eval()
        model.qconfig = ao.default_qconfig
        model = ao.prepare(model)
        model(IMAGES)
        return ao.convert(model)(IMAGES)

    assert_same(quantised, cnn)


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_dtensor(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    def row_wise(model):
        parallel.parallelize_module(model, mesh, {"0": parallel.RowwiseParallel(input_layouts=Replicate())})
        y, (table, *others) = trained(model, IDS)
        return y, table.full_tensor(), others

    assert_same(row_wise, words)
    sharded = distribute_tensor(IMAGES, mesh, [Shard(0)])
    assert_same(lambda pool: pool(sharded).full_tensor(), partial(nn.MaxPool2d, 2))


@on("words", "bags")
@pytest.mark.parametrize("convert_first", [True, False])
def test_fsdp2(mesh, make, x, convert_first):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def gradients(model):
        y, found = trained(sharded(model) if convert_first else model, x)
        return y, [each.full_tensor() for each in found]

    assert_same(gradients, make if convert_first else lambda: sharded(make()))
    model = sharded(convert(make())) if convert_first else convert(sharded(make()))
    assert "embedding" in poolkit_events(lambda: model(x))[0].name


@on()
@pytest.mark.parametrize("policy", [None, "MUST_SAVE", "PREFER_RECOMPUTE"])
def test_checkpointing(make, x, policy):
    options = {"use_reentrant": False}
    if policy:
        options["context_fn"] = partial(
            checkpoint.create_selective_checkpoint_contexts,
            lambda *_, **__: checkpoint.CheckpointPolicy[policy],
        )
    assert_same(lambda model: trained(model, x, partial(checkpoint.checkpoint, model, **options)), make)


@on()
def test_fx(make, x):
    assert_same(lambda model: trained(copy.deepcopy(torch.fx.symbolic_trace(model)), x), make)


@on()
def test_the_profiler_names_and_times_each_layer(make, x):
    model = convert(make())
    with torch.no_grad():
        events = poolkit_events(lambda: model(x))
    layers = [type(layer).__name__ for layer in model if type(layer).__name__ in poolkit.torch.nn.__all__]
    assert [event.name.replace("_", "") for event in events] == [
        f"poolkit::{name.lower()}" for name in layers
    ]
    assert all(event.cpu_time_total > 0 for event in events)


@on("cnn", "words", "bags")
def test_a_vectorised_jacobian(make, x):
    def jacobian(model):
        y = model(x).flatten()
        return torch.autograd.grad(y, list(model.parameters()), torch.eye(len(y)), is_grads_batched=True)

    assert_same(jacobian, make)


def test_a_vectorised_hessian():
    def hessian(model):
        return torch.autograd.functional.hessian(
            lambda x: model(x).square().sum(), IMAGES[:1], vectorize=True
        )

    assert_same(hessian, cnn)


def test_transforms_and_forward_mode():
    def derivatives(model):
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(IMAGES, IMAGES.cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return tangent, torch.func.jacrev(model)(IMAGES), torch.func.functionalize(model)(IMAGES)

    assert_same(derivatives, cnn)


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result / 2 if function is nn.functional.embedding else result


def test_an_override_of_any_operand_is_honoured():
    table = torch.randn(11, 4)
    layer = convert(nn.Embedding.from_pretrained(table.as_subclass(Halving)))
    for rows in (
        layer(IDS),
        poolkit.torch.functional.embedding(IDS, weight=table.as_subclass(Halving)),
        poolkit.torch.nn.Embedding.from_pretrained(table)(IDS.as_subclass(Halving)),
    ):
        assert rows.tolist() == (table[IDS] / 2).tolist()


def test_modes_see_pytorchs_own_functions():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    for mode in (Functions, Operators):
        seen = []
        for model in (cnn(), convert(cnn())):
            seen.append([])
            with mode():
                model(IMAGES)
        assert seen[0] == seen[1] != []


@on()
def test_a_default_device_does_not_turn_poolkit_off(make, x):
    def forward(model):
        with torch.device("meta"):
            return model(x)

    assert poolkit_events(partial(forward, convert(make())))
    assert_same(forward, make)


@pytest.mark.parametrize(
    ("make", "x", "read"),
    [
        (
            partial(nn.MaxPool2d, 2),
            lambda: torch.quantize_per_tensor(IMAGES, 0.1, 128, torch.quint8),
            torch.dequantize,
        ),
        (partial(nn.MaxPool2d, 2), IMAGES.to_mkldnn, torch.Tensor.to_dense),
        (partial(nn.MaxPool2d, 2), partial(IMAGES.to, "meta"), torch.Tensor.size),
        (partial(nn.AvgPool2d, 2), lambda: (IMAGES * 1j).conj().imag, torch.clone),
        (partial(nn.AvgPool2d, 2), lambda: IMAGES[:0], torch.clone),
        (partial(nn.Embedding.from_pretrained, IMAGES[0, 0] * 1j), lambda: IDS % 8, torch.clone),
        (
            partial(nn.Embedding, 11, 4),
            lambda: torch.nested.nested_tensor([IDS[0], IDS[1, :3]]),
            torch.unbind,
        ),
        (partial(nn.Embedding, 11, 4, device="meta"), IDS.clone, torch.Tensor.size),
    ],
    ids=["quantised", "oneDNN", "meta", "negated", "empty", "complex", "nested", "two devices"],
)
def test_other_kinds_of_tensor_get_pytorchs_result(make, x, read):
    assert_same(lambda layer: read(layer(x())), make)
