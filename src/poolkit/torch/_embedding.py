"""PyTorch's embeddings as calls to poolkit's table operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import poolkit as pk
from poolkit.torch._drop_in import RefusedError, drop_in


@drop_in
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up rows of `weight`, as `torch.nn.functional.embedding` does.

    >>> import torch
    >>> embedding(torch.tensor([1, 0]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[3.0, 4.0], [1.0, 2.0]]
    """
    padding = _check_table(input, weight, padding_idx)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input.contiguous(), max_norm, norm_type)
    table = _table_to_read(weight, input, sparse) if scale_grad_by_freq or sparse else weight
    rows: Tensor = pk.gather(table, input, padding_id=padding).contiguous()
    if sparse and _is_learning(weight):
        return _with_sparse_gradient(rows, weight, input.reshape(-1), None, None, padding, scale_grad_by_freq)
    return rows


@drop_in
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Reduce bags of rows of `weight`, as `torch.nn.functional.embedding_bag` does.

    >>> import torch
    >>> embedding_bag(torch.tensor([[0, 1]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[2.0, 3.0]]
    """
    padding = _check_table(input, weight, padding_idx)
    if mode not in ("sum", "mean", "max") or (mode == "max" and (sparse or scale_grad_by_freq)):
        raise RefusedError(f"mode is {mode!r}. Choose 'sum', 'mean' or, with a plain dense gradient, 'max'.")
    weights = per_sample_weights
    if weights is not None and (
        mode != "sum" or weights.shape != input.shape or weights.dtype != weight.dtype
    ):
        raise RefusedError("per_sample_weights needs mode='sum', the shape of input and the type of weight.")
    has_own_gradient = (scale_grad_by_freq or sparse) and _is_learning(weight)
    ids, bounds, table = input, None, weight
    if has_own_gradient or offsets is not None or input.dim() != 2:
        ids, bounds = _flat_bags(input, offsets, include_last_offset)
        if weights is not None:
            weights = weights.reshape(-1)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    if has_own_gradient:
        table = _table_to_read(weight, ids, sparse)
    try:
        bags: Tensor = pk.gather_pool(table, ids, bounds, mode, weights=weights, padding_id=padding)
    except ValueError:
        if include_last_offset and bounds is not None and 0 <= bounds[-1] < ids.shape[0]:
            raise RefusedError("the last offset is short of the ids.") from None
        raise
    bags = bags.contiguous()
    if bounds is None or not (sparse and _is_learning(weight)):
        return bags
    owners = torch.repeat_interleave(bounds.diff(), output_size=ids.shape[0])
    if mode == "mean":
        counted = torch.ones_like(ids) if padding is None else ids != padding
        counts = pk.gather(pk.segment_pool(counted, owners, count=bags.shape[0]).clamp_min(1), owners)
        weights = counts.to(torch.promote_types(bags.dtype, torch.float32)).reciprocal()
    scales = None if weights is None else weights.detach()
    return _with_sparse_gradient(bags, weight, ids, owners, scales, padding, scale_grad_by_freq)


def _check_table(ids: Tensor, weight: Tensor, padding_idx: int | None) -> int | None:
    """Return the padding row, counted from the start."""
    if weight.dim() != 2:
        raise RefusedError(f"weight has shape {tuple(weight.shape)}. It must be (rows, width).")
    if ids.dtype not in (torch.int64, torch.int32):
        raise RefusedError(f"input holds {ids.dtype}. Ids must be int64 or int32.")
    if padding_idx is None:
        return None
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise RefusedError(f"padding_idx is {padding_idx}. It must name one of the {rows} rows.")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def _flat_bags(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, Tensor]:
    """Return 1-D ids and offsets that include the end of the last bag."""
    if ids.dim() == 2 and offsets is None:
        return ids.reshape(-1), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise RefusedError(f"input has {ids.dim()} axes. Give 2-D ids alone, or 1-D ids with 1-D offsets.")
    if include_last_offset:
        return ids, offsets
    if offsets.shape[0] == 0:
        return ids[:0], offsets.new_zeros(1)
    return ids, torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])


def _is_learning(weight: Tensor) -> bool:
    return weight.requires_grad and torch.is_grad_enabled()


def _table_to_read(weight: Tensor, ids: Tensor, sparse: bool) -> Tensor:
    """The table behind a sparse gradient, or else behind one that is divided by frequency."""
    if not _is_learning(weight):
        return weight
    if sparse:
        return weight.detach()
    return _DividedGradient.apply(weight, _frequencies(ids, weight.shape[0]))  # type: ignore[no-any-return, no-untyped-call]


def _frequencies(ids: Tensor, rows: int) -> Tensor:
    """How often each row is named, and at least 1."""
    flat = ids.reshape(-1)
    counts: Tensor = pk.segment_pool(torch.ones_like(flat), flat, count=rows)
    return counts.clamp_min(1)


class _DividedGradient(torch.autograd.Function):
    """The table itself, with each row of its gradient divided by a count."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.saved_tensors[0][:, None], None


class _SparseGradient(torch.autograd.Function):
    """Gives `weight` a sparse gradient from a result that was computed on a detached table.

    Id i contributed `scales[i] * weight[ids[i]]` to row `owners[i]` of the result.
    """

    @staticmethod
    def forward(
        ctx: Any,
        result: Tensor,
        weight: Tensor,
        ids: Tensor,
        owners: Tensor | None,
        scales: Tensor | None,
        padding: int | None,
        by_frequency: bool,
    ) -> Tensor:
        ctx.mark_dirty(result)  # else it comes back as a view, which could not be changed in place
        ctx.save_for_backward(ids, owners, scales)
        ctx.shape, ctx.padding, ctx.by_frequency = weight.shape, padding, by_frequency
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, owners, scales = ctx.saved_tensors
        values = grad.reshape(ids.shape[0], ctx.shape[1]) if owners is None else pk.gather(grad, owners)
        if scales is not None:
            values = values.mul_(scales[:, None])
        if ctx.by_frequency:
            values = values / pk.gather(_frequencies(ids, ctx.shape[0]), ids)[:, None]
        if ctx.padding is not None:
            kept = ids != ctx.padding
            ids, values = ids[kept], values[kept]
        sparse = torch.sparse_coo_tensor(ids[None].long(), values, ctx.shape, check_invariants=False)
        return grad, sparse, None, None, None, None, None


_with_sparse_gradient: Callable[..., Tensor] = _SparseGradient.apply
