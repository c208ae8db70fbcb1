"""Training steps in PyTorch Geometric: as it is, on a CSR adjacency, and after `convert`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_torch_csr_tensor

from poolkit.bench.trial import Trial, median_of, wall_clock
from poolkit.bench.workloads.base import WrongResult
from poolkit.bench.workloads.program import GraphModel

_HEADS = 4
_GRAPHS = 4  # one for each step that is run
_CHECKED_NODES = 32
_LAYERS: dict[str, Callable[[int], Any]] = {
    "gcn": lambda width: GCNConv(width, width),
    "sage": lambda width: SAGEConv(width, width),
    "gat": lambda width: GATConv(width, width // _HEADS, _HEADS),
}


def _edge_lists(work: GraphModel) -> list[Tensor]:
    """Degrees follow power laws. No edge is a loop or a repeat, which CSR would treat otherwise."""
    generator, nodes = np.random.default_rng(0), work.size
    ranks = (nodes * generator.random((2, work.batch * 11 // 10)) ** [[2], [3]]).astype(np.int64)
    sources, targets = generator.permutation(nodes)[ranks]
    pairs = np.unique((sources * nodes + targets)[sources != targets])
    counts = (work.batch - step * (work.batch // 300) for step in range(_GRAPHS))
    return [torch.from_numpy(np.stack(np.divmod(generator.permutation(pairs)[:n], nodes))) for n in counts]


@torch.no_grad()
def _check(found: Tensor, layer: Any, x: Tensor, edge_index: Tensor) -> None:
    """Some rows, from the few edges that they depend on: all edges would set the peak memory."""
    (sources, targets), nodes = edge_index, torch.randint(len(x), (_CHECKED_NODES,))
    near = torch.cat([nodes, sources[torch.isin(targets, nodes)]])
    part = edge_index[:, torch.isin(targets, near)]
    kept, places = torch.unique(torch.cat([nodes, part.flatten()]), return_inverse=True)
    expected = layer(x[kept], places[len(nodes) :].view(2, -1))[places[: len(nodes)]]
    if not torch.allclose(found[nodes], expected, rtol=1e-3, atol=1e-4):
        raise WrongResult(f"the first layer is off by {(found[nodes] - expected).abs().max():.3g}")


def on_edge_list(work: GraphModel, *_: object, convert: bool = False, csr: bool = False) -> Iterator[Trial]:
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(_LAYERS[work.op](work.width) for _ in range(2))
    x, classes = torch.randn(work.size, work.width), torch.randint(work.width, (work.size,))
    graphs = _edge_lists(work)
    unchecked = [(copy.deepcopy(layers[0]), x, graphs[0])]
    if csr:  # built beforehand, at no charge
        graphs = [to_torch_csr_tensor(each.flip(0), size=work.size) for each in graphs]
    if convert:
        import poolkit.torch

        poolkit.torch.convert(layers)
    optimizer, upcoming = torch.optim.Adam(layers.parameters(), lr=0.01), itertools.cycle(graphs)

    def first_layer(graph: Tensor) -> Any:
        hidden = layers[0](x, graph)
        if unchecked:
            _check(hidden, *unchecked.pop())
        return hidden

    def step() -> None:
        graph = next(upcoming)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(layers[1](first_layer(graph).relu(), graph), classes)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    # PyTorch Geometric's own steps take seconds, so one is timed.
    yield Trial("training step", step, None, median_of(_GRAPHS - 1) if convert else wall_clock)


converted, on_csr = partial(on_edge_list, convert=True), partial(on_edge_list, csr=True)
