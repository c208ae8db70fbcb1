"""EmbeddingBagCollection against a list of PyTorch's bags with its optimisers, and against FBGEMM."""

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")

from poolkit.torch import _table_batch  # noqa: E402
from poolkit.torch.nn import EmbeddingBagCollection  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SHAPES, BATCH = [(50, 8), (7, 8), (300, 12), (20, 8)], 6
THEIRS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}


@pytest.fixture(params=["separate", "joined"])
def layout(request, monkeypatch):
    """Tables are joined on CUDA, by code that serves any device."""
    monkeypatch.setattr(_table_batch, "joins", lambda _: request.param == "joined")
    return request.param


def made(*args, **settings):
    torch.manual_seed(0)
    return EmbeddingBagCollection(SHAPES, *args, **settings)


def batch_of(step, dtype=torch.float64):
    """Ids, offsets, and what the result is pulled towards."""
    random = torch.Generator().manual_seed(step)
    lengths = torch.randint(5, (len(SHAPES), BATCH), generator=random)
    ids = [
        torch.randint(rows, (int(n),), generator=random)
        for (rows, _), n in zip(SHAPES, lengths.sum(1), strict=True)
    ]
    offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    return torch.cat(ids), offsets, torch.randn(BATCH, 36, generator=random).to(dtype)


def by_pytorch(tables, mode, ids, offsets, weights=None, sparse=False):
    pooled = []
    for number, table in enumerate(tables):
        own = offsets[number * BATCH : (number + 1) * BATCH + 1]
        links = slice(own[0], own[-1])
        options = {
            "mode": mode,
            "sparse": sparse,
            "per_sample_weights": weights if weights is None else weights[links],
        }
        pooled.append(torch.nn.functional.embedding_bag(ids[links], table, own[:-1] - own[0], **options))
    return torch.cat(pooled, 1)


def copies(bags):
    return [torch.nn.Parameter(table.detach().clone()) for table in bags.parameters()]


def train(bags, steps, dtype=torch.float64):
    for ids, offsets, goal in (batch_of(step, dtype) for step in steps):
        (bags(ids, offsets) - goal).square().sum().backward()


@pytest.mark.parametrize(("mode", "sparse"), [("sum", True), ("mean", False), ("max", False)])
def test_without_an_optimiser_results_and_gradients_are_pytorchs(mode, sparse, layout):
    bags, (ids, offsets, seed) = made(mode, sparse=sparse, dtype=torch.float64), batch_of(0)
    expected = by_pytorch(tables := copies(bags), mode, ids, offsets)
    torch.testing.assert_close(found := bags(ids, offsets), expected)
    with torch.inference_mode():
        torch.testing.assert_close(bags(ids.int(), offsets.int()), expected)
    torch.autograd.backward([found, expected], [seed, seed])
    for ours, theirs in zip(bags.parameters(), tables, strict=True):
        assert ours.grad.is_sparse == sparse
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad)


@pytest.mark.parametrize(("rule", "mode"), [("sgd", "sum"), ("adagrad", "mean"), ("adam", "sum")])
def test_100_scheduled_steps_give_pytorchs_tables(rule, mode, layout):
    bags = made(mode, optimizer=rule, lr=0.02, dtype=torch.float64)
    optimisers = [THEIRS[rule](tables := copies(bags), lr=0.02), bags.fused_optimizer]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 30, 0.5) for each in optimisers]
    for step in range(100):
        ids, offsets, goal = batch_of(step)
        (by_pytorch(tables, mode, ids, offsets, sparse=True) - goal).square().sum().backward()
        train(bags, [step])
        for each in (*optimisers, *schedulers):
            each.step()
        optimisers[0].zero_grad()
    torch.testing.assert_close([*bags.parameters()], tables)
    assert bags.lr == 0.02 / 8
    assert all(table.grad is None for table in bags.parameters())


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad"])
def test_100_steps_give_fbgemms_tables(rule):
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    bags = made(optimizer=rule, lr=0.02, eps=1e-8)
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for shape in SHAPES],
        optimizer=fbgemm.OptimType[f"EXACT_{rule.upper()}"],
        learning_rate=0.02,
        eps=1e-8,
    )
    for table, own in zip(theirs.split_embedding_weights(), bags.parameters(), strict=True):
        table.copy_(own.detach())
    for layer in (bags, theirs):
        train(layer, range(100), torch.float32)
    torch.testing.assert_close([*bags.parameters()], theirs.split_embedding_weights(), rtol=1e-4, atol=1e-5)


def test_weights_get_their_gradient_from_the_tables_before_the_step_and_frozen_tables_stay(layout):
    bags, (ids, offsets, seed) = made(optimizer="sgd", lr=0.5, dtype=torch.float64), batch_of(1)
    tables, weights = copies(bags), [torch.linspace(-1, 2, len(ids)).double().requires_grad_() for _ in "ab"]
    bags.tables[1].requires_grad_(False)
    bags(ids, offsets, weights[0]).backward(seed)
    by_pytorch(tables, "sum", ids, offsets, weights[1]).backward(seed)
    torch.testing.assert_close(weights[0].grad, weights[1].grad)
    expected = [table - 0.5 * table.grad * (number != 1) for number, table in enumerate(tables)]
    torch.testing.assert_close([*bags.parameters()], expected)


@pytest.mark.parametrize("rule", ["rowwise_adagrad", "adam"])
def test_a_checkpoint_of_16_bit_tables_resumes_exactly(rule, layout):
    whole, resumed = made(optimizer=rule).bfloat16(), made(optimizer=rule, dtype=torch.bfloat16)
    train(whole, range(5), torch.bfloat16)
    resumed.load_state_dict(whole.state_dict())
    for bags in (twin := copy.deepcopy(whole), resumed, whole):
        train(bags, range(5, 10), torch.bfloat16)
    for bags in (twin, resumed):
        torch.testing.assert_close(bags.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert {each.dtype for each in whole.tables.buffers()} == {torch.float32}


def test_a_bad_id_or_offset_raises_before_anything_changes(layout):
    bags, (ids, offsets, seed) = made(optimizer="adam", dtype=torch.float64), batch_of(2)
    before, at = copy.deepcopy(bags.state_dict()), int(offsets[BATCH])
    for bad in (7, -1):  # though rows of the joined table
        with pytest.raises((IndexError, RuntimeError), match=rf"id 0 of table 1 is {bad}|outside its table"):
            bags(ids.index_fill(0, torch.tensor(at), bad), offsets)
    with pytest.raises((ValueError, RuntimeError), match="offsets"):
        bags(ids[:-1], offsets)
    with pytest.raises(ValueError, match="4 tables x batch"):
        bags(ids, offsets[:-1])
    pooled = bags(ids, offsets)
    ids[-1] = 20
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pooled.backward(seed)
    torch.testing.assert_close(bags.state_dict(), before, rtol=0, atol=0)


def test_no_ids_and_no_samples(layout):
    for rule, batch in itertools.product((None, "adagrad"), (0, 3)):
        pooled = made(optimizer=rule)(torch.zeros(0, dtype=torch.int64), torch.zeros(4 * batch + 1).long())
        pooled.sum().backward()
        assert pooled.tolist() == [[0] * 36] * batch


def test_a_compiled_model_still_learns():
    eager, bags = (made(optimizer="sgd", dtype=torch.float64) for _ in "ab")
    train(eager, range(2))
    train(torch.compile(lambda *links: bags(*links) + 0, backend="eager"), range(2))
    torch.testing.assert_close(bags.state_dict(), eager.state_dict())
