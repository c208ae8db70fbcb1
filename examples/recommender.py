"""Train a click model three ways, and compare the losses and the time of a step.

pip install ".[torch]"
python examples/recommender.py

The first is plain PyTorch. The second adds `convert` and takes Adagrad from `poolkit.torch.optim`. The third
has one `EmbeddingBagCollection`, whose backward pass updates its tables. The data are synthetic, so nothing
is downloaded.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn

import poolkit.torch

WIDTH, LONGEST_BAG, LR = 32, 19, 0.05
EPS = 1e-5  # with the default, a gradient that is only rounding would make a full first step

Batch = tuple[Tensor, Tensor, Tensor]


def draw(tables: int, rows: int, samples: int) -> Batch:
    """Ids table by table, skewed as popularity is; offsets; and clicks, which the first table explains."""
    lengths = torch.randint(1, LONGEST_BAG + 1, (tables * samples,))
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    ids = (rows * torch.rand(int(offsets[-1])) ** 4).long()
    liked = torch.segment_reduce(
        (ids[: offsets[samples]] < rows // 16).float(), "mean", lengths=lengths[:samples]
    )
    return ids, offsets, (liked > 0.5).float()


class Bags(nn.ModuleList):
    """What PyTorch's own layers need to take the same input as a collection."""

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        samples = (len(offsets) - 1) // len(self)
        bounds = offsets.unfold(0, samples + 1, samples)
        return torch.cat(
            [bag(ids[b[0] : b[-1]], b[:-1] - b[0]) for bag, b in zip(self, bounds, strict=True)], 1
        )


def train(
    bags: nn.Module, top: nn.Module, optimiser: torch.optim.Optimizer, batches: list[Batch]
) -> tuple[Tensor, float]:
    losses, seconds = [], []
    for ids, offsets, clicks in batches:
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(top(bags(ids, offsets))[:, 0], clicks)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.detach())
    return torch.stack(losses), statistics.median(seconds)


def main(tables: int, rows: int, samples: int, steps: int) -> None:
    torch.manual_seed(0)
    batches = [draw(tables, rows, samples) for _ in range(steps)]
    first_rows = [0.01 * torch.randn(rows, WIDTH) for _ in range(tables)]
    first_top = nn.Linear(tables * WIDTH, 1)

    def plain_bags() -> Bags:
        return Bags(
            nn.EmbeddingBag.from_pretrained(w.clone(), False, mode="sum", sparse=True) for w in first_rows
        )

    runs = {}
    bags, top = plain_bags(), copy.deepcopy(first_top)
    optimiser = torch.optim.Adagrad([*bags.parameters(), *top.parameters()], LR, eps=EPS)
    runs["PyTorch"] = train(bags, top, optimiser, batches)

    bags, top = poolkit.torch.convert(plain_bags()), copy.deepcopy(first_top)
    optimiser = poolkit.torch.optim.Adagrad([*bags.parameters(), *top.parameters()], LR, eps=EPS)
    runs["converted"] = train(bags, top, optimiser, batches)

    shapes, top = [(rows, WIDTH)] * tables, copy.deepcopy(first_top)
    collection = poolkit.torch.nn.EmbeddingBagCollection(shapes, optimizer="adagrad", lr=LR, eps=EPS)
    for table, values in zip(collection.tables, first_rows, strict=True):
        table.weight.data.copy_(values)
    runs["collection"] = train(collection, top, torch.optim.Adagrad(top.parameters(), LR, eps=EPS), batches)

    expected, usual = runs["PyTorch"]
    print(f"{'step':>10}", *(f"{name:>10}" for name in runs))
    for step in (*range(0, steps - 1, 10), steps - 1):
        print(f"{step:10}", *(f"{losses[step]:10.5f}" for losses, _ in runs.values()))
    print(f"{'ms a step':>10}", *(f"{seconds * 1e3:10.1f}" for _, seconds in runs.values()))
    print(f"{'speed':>10}", *(f"{usual / seconds:9.1f}x" for _, seconds in runs.values()))
    for losses, _ in runs.values():
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    largest = max((losses - expected).abs().max() for losses, _ in runs.values())
    print(f"The losses agree: the largest difference is {largest:.1e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("tables", 8), ("rows", 100_000), ("samples", 2048), ("steps", 50)):
        parser.add_argument(f"--{name}", type=int, default=default)
    torch.sparse.check_sparse_tensor_invariants.disable()  # as they are by default, but with a warning
    main(**vars(parser.parse_args()))
