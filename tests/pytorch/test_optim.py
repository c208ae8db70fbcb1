"""poolkit.torch.optim against PyTorch's own optimisers."""

import copy
import inspect
import io
import pickle

import pytest

torch = pytest.importorskip("torch")

import poolkit.torch  # noqa: E402
from poolkit.torch import optim  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SETTINGS = [
    ("SGD", {"lr": 0.05}),
    ("SGD", {"lr": 0.01, "momentum": 0.5}),
    ("SGD", {"lr": torch.tensor(0.001), "maximize": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    ("Adagrad", {"lr": torch.tensor(0.01), "maximize": True}),
    ("SparseAdam", {"lr": 0.02, "betas": (0.8, 0.99)}),
    ("SparseAdam", {"maximize": True}),
]


class Model(torch.nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.bags = torch.nn.EmbeddingBag(200, 12, sparse=True, padding_idx=3, dtype=dtype)
        self.rows = torch.nn.Embedding(9, 12, sparse=True, dtype=dtype)
        self.unused = torch.nn.Embedding(2, 2, sparse=True, dtype=dtype)
        self.top = torch.nn.Linear(12, 1, dtype=dtype)

    def loss(self, step):
        random = torch.Generator().manual_seed(step)
        ids = torch.randint(200, (16, 1 + step % 7), generator=random)
        pooled = self.bags(ids) + self.rows(ids[:, 0] % 9) * self.bags(ids[:, :1])
        return (self.top(pooled) - ids[:, :1] % 2).square().mean()

    def learnt_by(self, name):
        return [p for key, p in self.named_parameters() if name != "SparseAdam" or "top" not in key]


def train(model, optimiser, steps, scheduler=None):
    for step in steps:
        model.zero_grad()
        model.loss(step).backward()
        optimiser.step()
        if scheduler:
            scheduler.step()


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_100_scheduled_steps_give_pytorchs_weights_and_state(name, settings):
    found = []
    for model, library in ((Model(), torch.optim), (poolkit.torch.convert(Model()), optim)):
        optimiser = getattr(library, name)(model.learnt_by(name), **copy.deepcopy(settings))
        train(model, optimiser, range(100), torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 120))
        found.append((model.state_dict(), optimiser.state_dict()))
    (weights, state), (own_weights, own_state) = found
    torch.testing.assert_close(own_weights, weights, rtol=1e-6, atol=1e-7)
    assert own_state["param_groups"] == state["param_groups"]
    if "momentum" not in settings:  # whose state is sparse
        torch.testing.assert_close(own_state["state"], state["state"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", optim.__all__)
def test_pytorchs_arguments_come_first_and_its_checkpoints_load_both_ways(name):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    listed = [
        [(p.name, p.kind, p.default) for p in inspect.signature(c).parameters.values()]
        for c in (ours, theirs)
    ]
    assert listed[0][: len(listed[1])] == listed[1]
    whole, model = Model(), Model()
    train(whole, theirs(whole.learnt_by(name)), range(9))
    state = None
    for first, kind in ((0, theirs), (3, ours), (6, theirs)):
        optimiser = kind(model.learnt_by(name))
        if state:
            optimiser.load_state_dict(state)
        train(model, optimiser, range(first, first + 3))
        state = saved(optimiser.state_dict())
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("Adagrad", {}), ("Adagrad", {"rowwise": True}), ("SparseAdam", {"capturable": True})],
)
def test_a_checkpoint_resumes_exactly_with_float32_state(name, settings, dtype):
    whole, resumed = (poolkit.torch.convert(Model(dtype)) for _ in range(2))
    first, second = (getattr(optim, name)(model.learnt_by(name), **settings) for model in (whole, resumed))
    train(whole, first, range(5))
    resumed.load_state_dict(saved(whole.state_dict()))
    second.load_state_dict(saved(first.state_dict()))
    train(whole, first, range(5, 10))
    train(resumed, second, range(5, 10))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert {each.dtype for each in second.state[resumed.bags.weight].values()} == {torch.float32}


def test_rowwise_adagrad_keeps_a_sum_a_row_for_tables_alone():
    model, plain = Model(), Model()
    optimiser = optim.Adagrad(model.parameters(), lr=0.1, rowwise=True)
    before = model.bags.weight.detach().clone()
    train(model, optimiser, [4])
    train(plain, torch.optim.Adagrad(plain.parameters(), lr=0.1), [4])
    g = model.bags.weight.grad.to_dense()
    total = g.square().mean(1, keepdim=True)
    torch.testing.assert_close(optimiser.state[model.bags.weight]["sum"], total)
    torch.testing.assert_close(model.bags.weight.detach(), before - 0.1 * g / (total.sqrt() + 1e-10))
    torch.testing.assert_close(model.top.state_dict(), plain.top.state_dict())

    model.bags.weight.grad = g  # as when something else uses the whole table
    optimiser.step()
    torch.testing.assert_close(optimiser.state[model.bags.weight]["sum"], 2 * total)


def test_closures_and_hooks_run_once_and_the_optimiser_pickles():
    model, calls = Model(), []
    torch.optim.SGD(model.parameters())  # which wraps PyTorch's own step in the hooks
    optimiser = optim.SGD(model.parameters(), lr=0.1)
    assert type(pickle.loads(pickle.dumps(optimiser))) is optim.SGD
    optimiser.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        (loss := model.loss(0)).backward()
        return loss

    assert optimiser.step(closure) > model.loss(0)
    assert calls == ["closure", "hook"]


@pytest.mark.parametrize(("name", "spoilt"), [("Adagrad", 0), ("SparseAdam", 0), ("SparseAdam", 1)])
def test_a_bad_index_changes_no_table_and_no_state(name, spoilt):
    tables = [torch.nn.Parameter(torch.ones(4, 2)) for _ in range(2)]
    optimiser = getattr(optim, name)(tables)
    for table in tables:
        table.grad = torch.sparse_coo_tensor([[1, 2]], torch.ones(2, 2), (4, 2), check_invariants=False)
    optimiser.step()
    before = [table.detach().clone() for table in tables], saved(optimiser.state_dict())["state"]
    tables[spoilt].grad._indices()[0, 1] = 4
    with pytest.raises(IndexError):
        optimiser.step()
    torch.testing.assert_close((tables, optimiser.state_dict()["state"]), before, rtol=0, atol=0)


def test_a_rate_in_a_tensor_is_read_by_the_kernel_at_each_step(backend):
    table, lr = torch.nn.Parameter(torch.zeros(4, 8)), torch.tensor(0.5)
    optimiser = optim.Adagrad([table], lr=lr, eps=0, rowwise=True)
    for size in (3.0, 4.0):
        table.grad = torch.sparse_coo_tensor([[2]], torch.full((1, 8), size), (4, 8), check_invariants=False)
        optimiser.step()
        lr.fill_(5)
    assert table[:, 0].tolist() == [0, 0, -4.5, 0]
