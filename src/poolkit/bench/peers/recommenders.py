"""Training steps of a recommender's tables: poolkit's, FBGEMM's table-batched bags, and PyTorch's."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poolkit.bench.trial import Call, Trial, wall_clock
from poolkit.bench.workloads.base import WrongResult
from poolkit.bench.workloads.program import Recommender

LR, EPS = 0.01, 1e-3  # an eps this large keeps the check well-conditioned where gradients cancel
_STEPS_TIMED = 3
_CLASSES = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "SparseAdam"}


class Batch:
    """Ids, table by table, with offsets over all tables; and each table's own."""

    def __init__(self, work: Recommender) -> None:
        self.lengths = torch.randint(1, work.longest + 1, (work.tables, work.batch))
        self.offsets = nn.functional.pad(self.lengths.flatten().cumsum(0), (1, 0))
        self.ids = torch.randint(work.rows, (int(self.offsets[-1]),))
        own_ids = self.ids.split(self.lengths.sum(1).tolist())  # type: ignore[no-untyped-call]
        self.by_table = list(zip(own_ids, self.lengths.cumsum(1) - self.lengths, strict=True))


Step = Callable[[Batch], tuple[Tensor, Any]]  # gives the pooled rows, and the gradient that they had


def _check(work: Recommender, step: Step, table: Tensor) -> None:
    """Two steps of the last table, against the rule as a formula."""
    expected = table.detach().double()
    first, second = torch.zeros_like(expected), torch.zeros_like(expected)
    for number in (1, 2):
        batch = Batch(work)
        pooled, grad = (each.detach()[:, -work.width :].double() for each in step(batch))
        ids, offsets = batch.by_table[-1]
        if not pooled.allclose(nn.functional.embedding_bag(ids, expected, offsets, mode="sum"), 1e-4, 1e-4):
            raise WrongResult(f"the bags of step {number} are wrong")
        rows = ids.unique()
        g = torch.zeros_like(expected).index_add_(0, ids, grad.repeat_interleave(batch.lengths[-1], 0))[rows]
        if work.op == "adam":
            first[rows], second[rows] = first[rows].lerp(g, 0.1), second[rows].lerp(g * g, 0.001)
            g = first[rows] / (second[rows].sqrt() + EPS) * (1 - 0.999**number) ** 0.5 / (1 - 0.9**number)
        elif work.op != "sgd":
            second[rows] += g * g if work.op == "adagrad" else g.square().mean(1, keepdim=True)
            g = g / (second[rows].sqrt() + EPS)
        expected[rows] -= LR * g
        if not table.detach().double().allclose(expected, 1e-5, 1e-5):
            raise WrongResult(f"the table is wrong after step {number}")


def _trial(name: str, work: Recommender, step: Step, tables: Sequence[Tensor]) -> Trial:
    with torch.no_grad():
        tables[0].normal_()
        for table in tables[1:]:
            table.copy_(tables[0])  # drawing them all would take longer than timing them
    _check(work, step, tables[-1])
    batches = [Batch(work)]

    def clock(call: Call, repeats: int) -> float:
        """No batch is met twice, and none is made on the clock."""
        times = []
        for _ in range(_STEPS_TIMED):
            batches[0] = Batch(work)
            times.append(wall_clock(call, 1))
        return statistics.median(times) * repeats

    return Trial(name, lambda: step(batches[0]), None, clock)


def _fused(name: str, work: Recommender, bags: nn.Module, tables: Sequence[Tensor]) -> Trial:
    grad = torch.randn(work.batch, work.tables * work.width)

    def step(batch: Batch) -> tuple[Tensor, Tensor]:
        (pooled := bags(batch.ids, batch.offsets)).backward(grad)
        return pooled, grad

    return _trial(name, work, step, tables)


def _whole_model(name: str, work: Recommender, convert: Callable[[Any], Any], optim: Any) -> Trial:
    """The bags, side by side, under a small perceptron. Under SparseAdam that has PyTorch's Adam."""
    empty = (torch.empty(work.rows, work.width) for _ in range(work.tables))
    bags = convert(
        nn.ModuleList(nn.EmbeddingBag.from_pretrained(each, False, mode="sum", sparse=True) for each in empty)
    )
    top = nn.Sequential(nn.Linear(work.tables * work.width, 64), nn.ReLU(), nn.Linear(64, 1))
    clicks, tables = torch.randint(2, (work.batch, 1)).float(), list(bags.parameters())
    kind, settings = getattr(optim, _CLASSES[work.op]), {} if work.op == "sgd" else {"eps": EPS}
    if work.op == "adam":
        optimisers = [kind(tables, lr=LR, **settings), torch.optim.Adam(top.parameters(), lr=LR / work.batch)]
    else:
        groups = [{"params": tables}, {"params": top.parameters(), "lr": LR / work.batch}]
        optimisers = [kind(groups, lr=LR, **settings)]

    def step(batch: Batch) -> tuple[Tensor, Any]:
        for optimiser in optimisers:
            optimiser.zero_grad()
        pooled = torch.cat([bag(*own) for bag, own in zip(bags, batch.by_table, strict=True)], 1)
        grads: list[Tensor] = []
        pooled.register_hook(grads.append)  # type: ignore[no-untyped-call]
        nn.functional.binary_cross_entropy_with_logits(top(pooled), clicks, reduction="sum").backward()  # type: ignore[no-untyped-call]
        for optimiser in optimisers:
            optimiser.step()
        return pooled, grads[0]

    return _trial(name, work, step, tables)


def pytorch(work: Recommender, *_: object) -> Iterator[Trial]:
    torch.manual_seed(0)
    yield _whole_model("torch.optim", work, lambda model: model, torch.optim)


def through_poolkit(work: Recommender, *_: object) -> Iterator[Trial]:
    import poolkit.torch as ours

    torch.manual_seed(0)
    if work.fused:
        shapes = [(work.rows, work.width)] * work.tables
        bags = ours.nn.EmbeddingBagCollection(shapes, optimizer=work.op, lr=LR, eps=EPS)
        yield _fused("EmbeddingBagCollection", work, bags, list(bags.parameters()))
    else:
        yield _whole_model("convert and poolkit.torch.optim", work, ours.convert, ours.optim)


def fbgemm(work: Recommender, *_: object) -> Iterator[Trial]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched

    torch.manual_seed(0)
    bags = batched.SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU)] * work.tables,
        optimizer=batched.OptimType[f"EXACT_{work.op.upper()}"],
        learning_rate=LR,
        eps=EPS,
    )
    yield _fused("table-batched bags", work, bags, bags.split_embedding_weights())
