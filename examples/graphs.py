"""Train three graph networks with and without `convert`, and compare the losses and the times.

pip install ".[torch]" torch-geometric
python examples/graphs.py

The graph is synthetic, so nothing is downloaded: most edges join two nodes of one class, and a node's own
features say little about its class. Each step drops a random tenth of the edges.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn
from torch_geometric.nn import GAT, GCN, GraphSAGE

import poolkit.torch

CLASSES, WIDTH, DEGREE, STEPS = 8, 64, 20, 10


def communities(nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, edges and classes."""
    labels = torch.arange(nodes) % CLASSES
    sources, anywhere = torch.randint(nodes - CLASSES, (2, nodes * DEGREE))
    alike = anywhere - labels[anywhere] + labels[sources]
    targets = torch.where(torch.rand(sources.shape) < 0.7, alike, anywhere)
    x = 0.2 * torch.randn(CLASSES, WIDTH)[labels] + torch.randn(nodes, WIDTH)
    return x, torch.stack([sources, targets]), labels


def train(model: nn.Module, x: Tensor, graphs: list[Tensor], labels: Tensor) -> tuple[Tensor, float]:
    """The losses, and the seconds of a typical step. poolkit's first also compiles its kernels."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    losses, seconds = [], []
    for edge_index in graphs:
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x, edge_index), labels)
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.detach())
    return torch.stack(losses), statistics.median(seconds)


def compare(model: nn.Module, x: Tensor, graphs: list[Tensor], labels: Tensor) -> None:
    converted = poolkit.torch.convert(copy.deepcopy(model))  # the one line
    expected, before = train(model, x, graphs, labels)
    losses, after = train(converted, x, graphs, labels)
    print(f"{type(model).__name__}\n{'step':>5} {'PyG':>9} {'poolkit':>9}")
    for step in range(0, STEPS, 3):
        print(f"{step:5} {expected[step]:9.5f} {losses[step]:9.5f}")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    print(f"The losses agree: the largest difference is {(losses - expected).abs().max():.1e}.")
    print(f"A step took {before * 1e3:.0f} ms, and takes {after * 1e3:.0f} ms: {before / after:.1f}x.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=20_000)
    torch.manual_seed(0)
    x, edge_index, labels = communities(parser.parse_args().nodes)
    graphs = [edge_index[:, torch.rand(edge_index.shape[1]) < 0.9] for _ in range(STEPS)]
    sizes = (WIDTH, WIDTH, 2, CLASSES)  # in, hidden, layers, out
    for model in (GCN(*sizes), GraphSAGE(*sizes), GAT(*sizes, heads=4)):
        compare(model, x, graphs, labels)
