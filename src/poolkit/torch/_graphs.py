"""Message passing in PyTorch Geometric's layers, as fused gather-scatters: no row is built for each edge.

This module is imported only once the user has imported that library. Each `forward` here gives the results of
the layer's own, with edges in the same order, so that caches, attention weights and dropout line up too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch_geometric import nn as geometric

import poolkit as pk
from poolkit.torch._drop_in import are_plain, never_waiting

gather, scatter = never_waiting(pk.gather), never_waiting(pk.scatter)
segment_pool, segment_softmax = never_waiting(pk.segment_pool), never_waiting(pk.segment_softmax)

_VERSION = tuple(int(part) for part in torch_geometric.__version__.split(".")[:2])
_OLDEST = (2, 6)  # the layers had other attributes before
_REDUCTIONS = {
    geometric.aggr.SumAggregation: "sum",
    geometric.aggr.MeanAggregation: "mean",
    geometric.aggr.MaxAggregation: "max",
    geometric.aggr.MinAggregation: "min",
}
_STEPS = ("propagate", "message", "aggregate", "update", "edge_updater", "edge_update")
_STEP_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("_pre", "")
]
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BLOCK_ELEMENTS = 1 << 18  # of the edges' rows that are compared at a time, which stay in the cache


class _NotCovered(Exception):
    """Raised before a call has had any effect, so that the layer's own `forward` can take it."""


class _Graph(NamedTuple):
    """The edges of one call, and how the layer aggregates along them."""

    edge_index: Tensor
    source_side: int  # the row of `edge_index` that messages leave from
    target_count: int
    reduce: str

    @property
    def sources(self) -> Tensor:
        return self.edge_index[self.source_side]

    @property
    def targets(self) -> Tensor:
        return self.edge_index[1 - self.source_side]

    def aggregate(self, x: Tensor, weights: Tensor | None = None, axis: int = -2) -> Tensor:
        """A new tensor that no derivative reads, so it may be added to in place."""
        if self.reduce in ("max", "min"):
            extremes: Tensor = _SharedExtreme.apply(x, self)  # type: ignore[no-untyped-call]
            return extremes.clone()
        if weights is not None:
            x = x.to(torch.promote_types(x.dtype, weights.dtype))
        return self.pool(x, self.reduce, weights=weights, divisor="count", axis=axis)

    def pool(self, x: Tensor, reduce: str, **options: Any) -> Tensor:
        pooled: Tensor = segment_pool(
            x, self.targets, reduce, ids=self.sources, count=self.target_count, **options
        )
        return pooled


class _SharedExtreme(torch.autograd.Function):
    """A maximum or minimum whose gradient is split among ties, as `Tensor.scatter_reduce` splits it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: _Graph) -> Tensor:
        extremes, ctx.graph = graph.pool(x, graph.reduce, axis=-2), graph
        ctx.save_for_backward(x, extremes, graph.edge_index)
        return extremes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, extremes, _ = ctx.saved_tensors
        x, extremes, graph = x.detach(), extremes.detach(), ctx.graph
        work = torch.promote_types(x.dtype, torch.float32)
        block = max(_BLOCK_ELEMENTS * x.shape[-2] // x.numel(), 1)

        def winners() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for sources, targets in zip(graph.sources.split(block), graph.targets.split(block), strict=True):
                yield sources, targets, gather(x, sources, axis=-2).eq_(gather(extremes, targets, axis=-2))

        ties = (extremes == 0).to(work)  # PyTorch counts the zeros that its result starts from
        for _, targets, wins in winners():
            scatter(ties, targets, wins, axis=-2)
        shares, total = grad / ties, torch.zeros_like(x, dtype=work)
        for sources, targets, wins in winners():
            scatter(total, sources, gather(shares, targets, axis=-2).mul_(wins), axis=-2)
        return total.to(x.dtype), None


def reason_to_leave(layer: Any) -> str | None:
    """For a layer with one of `FORWARDS`. Most of these can change, so each call asks again."""
    if type(layer) not in _LAYERS:
        return "it is a subclass"
    if _VERSION < _OLDEST:
        return "PyTorch Geometric is older than {}.{}".format(*_OLDEST)
    if type(layer.aggr_module) not in _REDUCTIONS:
        return f"it aggregates with {layer.aggr_module}"
    if layer.explain:
        return "it is being explained"
    if any(map(vars(layer).get, _STEP_HOOKS)) or not _is_bare(layer.aggr_module):
        return "its message passing has hooks"
    owners = (getattr(getattr(layer, step), "__module__", None) or "" for step in _STEPS)
    if not all(owner.startswith("torch_geometric.") for owner in owners):
        return "a step of its message passing was replaced"
    return None


def _is_bare(module: torch.nn.Module) -> bool:
    """Whether nothing would notice if a module were not called."""
    own = vars(module)
    return "forward" not in own and not any(
        own[hooks] or getattr(torch_module, f"_global{hooks}") for hooks in _MODULE_HOOKS
    )


def _graph(layer: Any, x: Any, edge_index: Any, weights: Any, size: Any, is_weighted: bool) -> _Graph:
    """Whatever looks wrong is not covered either, so that the layer raises its own errors."""
    pair = (x, x) if isinstance(x, Tensor) else x
    if type(pair) not in (tuple, list) or len(pair) != 2 or type(edge_index) is not Tensor:
        raise _NotCovered
    side, reduce = int(layer.flow != "source_to_target"), _REDUCTIONS[type(layer.aggr_module)]
    features = [each for each in pair if each is not None]
    floats = features if weights is None else [*features, weights]
    if not (
        pair[0] is not None
        and not (side and pair is x)  # its two ways to propagate disagree on which of a pair is the source
        and all(isinstance(each, Tensor) and each.is_floating_point() for each in floats)
        and are_plain([*floats, edge_index])
        and all(each.ndim > 1 and layer.node_dim in (-2, each.ndim - 2) for each in features)
        and edge_index.dtype in (torch.int64, torch.int32)
        and edge_index.shape[:-1] == (2,)
        and (weights is None or weights.shape == edge_index.shape[1:])
        and not (is_weighted and reduce in ("max", "min"))
    ):
        raise _NotCovered
    counts = [None if each is None else each.shape[-2] for each in pair]
    if size is not None:
        if len(size) != 2 or any(None not in both and both[0] != both[1] for both in zip(counts, size)):  # noqa: B905
            raise _NotCovered
        counts = [given if own is None else own for own, given in zip(counts, size, strict=True)]
    return _Graph(edge_index, side, pair[0].shape[-2] if counts[1] is None else counts[1], reduce)


def _plus(fresh: Tensor, term: Tensor | None) -> Tensor:
    """In place where that gives the same: a new tensor of this size costs more than the addition."""
    if term is None:
        return fresh
    fits = term.dtype == fresh.dtype and term.shape == fresh.shape[fresh.ndim - term.ndim :]
    return fresh.add_(term) if fits else fresh + term


def _is_matrix_product(linear: Any, x: Tensor) -> bool:
    """Whether `linear(x)` is no more than a product and a bias, which nothing watches, wraps or casts."""
    return (
        type(linear) is geometric.Linear
        and _is_bare(linear)
        and are_plain([x, linear.weight, linear.bias])
        and (x.ndim, x.dtype) == (2, linear.weight.dtype)
        and not torch.is_autocast_enabled(x.device.type)
    )


def _neighbours_and_root(
    graph: _Graph, pair: Any, weights: Tensor | None, linear: Any, root_linear: Any
) -> Tensor:
    """linear(the aggregate of the sources) + root_linear(the targets), unless the last two are absent."""
    x, roots = pair
    commutes = graph.reduce in ("sum", "mean") and (weights is None or weights.dtype == x.dtype)
    if (
        commutes
        and _is_matrix_product(linear, x)
        and len(x) * len(linear.weight) <= graph.target_count * x.shape[1]
    ):
        # With the product first the rows are no larger, and no aggregate is kept for the backward pass.
        out = _plus(graph.aggregate(functional.linear(x, linear.weight), weights), linear.bias)
        is_ours = True
    else:
        out = linear(neighbours := graph.aggregate(x, weights))
        is_ours = _is_matrix_product(linear, neighbours)
    if root_linear is None or roots is None:
        return out
    if is_ours and _is_matrix_product(root_linear, roots) and out.dtype == roots.dtype:
        return _plus(out.addmm_(roots, root_linear.weight.T), root_linear.bias)
    return out + root_linear(roots)  # type: ignore[no-any-return]


def _with_self_loops(edge_index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The edges that are no loops and then a loop at each node; and which of the old edges were loops."""
    is_loop = edge_index[0] == edge_index[1]
    if is_loop.any():
        edge_index = gather(edge_index, (~is_loop).nonzero()[:, 0], axis=1)
    loops = torch.arange(count, device=edge_index.device).expand(2, -1)
    return torch.cat([edge_index, loops], 1), is_loop


def _normalised(
    layer: Any, graph: _Graph, weights: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The edges, and their weights over the roots of the degrees at both ends (Kipf and Welling)."""
    if layer.add_self_loops:
        edge_index, is_loop = _with_self_loops(graph.edge_index, graph.target_count)
        if weights is not None:  # a loop that was there keeps its weight
            loops = weights.new_full((graph.target_count,), 2.0 if layer.improved else 1.0)
            loops[graph.edge_index[0][is_loop]] = weights[is_loop]
            weights = torch.cat([weights[~is_loop], loops])
        graph = graph._replace(edge_index=edge_index)
    if weights is None:
        weights = torch.ones(graph.edge_index.shape[1], dtype=dtype, device=graph.edge_index.device)
    roots = segment_pool(weights, graph.targets, count=graph.target_count).pow(-0.5)
    roots = roots.masked_fill(roots == torch.inf, 0)
    first, second = graph.edge_index
    return graph.edge_index, gather(roots, first) * weights * gather(roots, second)


def _gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise _NotCovered
    cached = layer._cached_edge_index if layer.normalize and isinstance(edge_index, Tensor) else None
    edge_index, weights = cached or (edge_index, edge_weight)
    graph = _graph(layer, x, edge_index, weights, None, layer.normalize or weights is not None)
    if layer.normalize and not cached:
        edge_index, weights = _normalised(layer, graph, weights, x.dtype)
        graph = graph._replace(edge_index=edge_index)
        if layer.cached:
            layer._cached_edge_index = edge_index, weights
    return _plus(graph.aggregate(layer.lin(x), weights), layer.bias)


def _sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
    graph = _graph(layer, x, edge_index, None, size, False)
    pair = (x, x) if isinstance(x, Tensor) else x
    if layer.project and hasattr(layer, "lin"):
        if graph.source_side:  # this makes a pair
            raise _NotCovered
        pair = layer.lin(pair[0]).relu(), pair[1]
    out = _neighbours_and_root(graph, pair, None, layer.lin_l, layer.lin_r if layer.root_weight else None)
    return functional.normalize(out, dim=-1) if layer.normalize else out


def _graph_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
    graph = _graph(layer, x, edge_index, edge_weight, size, edge_weight is not None)
    pair = (x, x) if isinstance(x, Tensor) else x
    return _neighbours_and_root(graph, pair, edge_weight, layer.lin_rel, layer.lin_root)


def _gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    graph = _graph(layer, x, edge_index, None, size, False)
    pair = (x, x) if isinstance(x, Tensor) else x
    out = graph.aggregate(pair[0])
    return layer.nn(_plus(out, None if pair[1] is None else (1 + layer.eps) * pair[1]))


def _scores(x: Tensor, *attention: Tensor) -> tuple[Tensor, ...]:
    """(x * each).sum(-1), as one product with a block-diagonal matrix, which builds nothing of x's size."""
    heads = x.shape[1]
    if x.dtype != attention[0].dtype or torch.is_autocast_enabled(x.device.type):  # it would round them
        return tuple((x * each).sum(-1) for each in attention)
    diagonal = torch.eye(heads, dtype=x.dtype, device=x.device)[..., None]
    blocks = (torch.cat(attention)[:, None] * diagonal).flatten(2).flatten(0, 1)
    return functional.linear(x.flatten(1), blocks).chunk(len(attention), 1)


def _gat(
    layer: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: bool | None = None,
) -> Any:
    graph = _graph(layer, x, edge_index, None, size, True)
    first, second = (x, x) if isinstance(x, Tensor) else x
    is_flat = first.ndim == 2 and (second is None or second.ndim == 2)
    # Earlier versions took False to ask for the weights too.
    is_unclear = return_attention_weights is False and _VERSION < (2, 8)
    if edge_attr is not None or graph.source_side or not is_flat or is_unclear or None in (size or ()):
        raise _NotCovered

    residual = None if layer.res is None or second is None else layer.res(second)
    shape = (-1, layer.heads, layer.out_channels)
    rows = [(layer.lin_src if layer.lin is None else layer.lin)(first).view(shape)]
    if layer.lin is not None and isinstance(x, Tensor):
        scores = _scores(rows[0], layer.att_src, layer.att_dst)
    else:
        scores = _scores(rows[0], layer.att_src)
        if second is not None:
            rows.append((layer.lin_dst if layer.lin is None else layer.lin)(second).view(shape))
            scores += _scores(rows[1], layer.att_dst)
    if layer.add_self_loops:
        loops = min(map(len, rows) if size is None else size)
        graph = graph._replace(edge_index=_with_self_loops(edge_index, loops)[0])

    logits = functools.reduce(_plus, map(gather, scores, graph.edge_index))
    logits = functional.leaky_relu(logits, layer.negative_slope)
    attention = segment_softmax(logits, graph.targets, count=graph.target_count)
    attention = functional.dropout(attention, layer.dropout, layer.training)
    out = graph.aggregate(rows[0], attention, axis=0)

    out = out if layer.concat else out.mean(1)
    for term in (residual, layer.bias):
        out = _plus(out, None if term is None else term.unflatten(-1, out.shape[1:]))
    out = out.flatten(1)  # last, since adding to a view in place would copy the gradient
    return (out, (graph.edge_index, attention)) if return_attention_weights else out


def _or_its_own(ours: Callable[..., Any]) -> Callable[..., Any]:
    names = frozenset(ours.__code__.co_varnames[1 : ours.__code__.co_argcount])

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) <= len(names) and names >= kwargs.keys() and not reason_to_leave(layer):
            try:
                return ours(layer, *args, **kwargs)
            except _NotCovered:
                pass
        return type(layer).forward(layer, *args, **kwargs)

    return forward


_LAYERS: dict[Any, Callable[..., Any]] = {
    geometric.GCNConv: _gcn,
    geometric.SAGEConv: _sage,
    geometric.GraphConv: _graph_conv,
    geometric.GINConv: _gin,
    geometric.GATConv: _gat,
}
FORWARDS = {kind.forward: _or_its_own(ours) for kind, ours in _LAYERS.items()}
