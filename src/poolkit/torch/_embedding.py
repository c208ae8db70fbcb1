"""PyTorch's embeddings as calls to poolkit's table operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import Binding
from poolkit.frameworks.derivatives import Derivative, Mode
from poolkit.frameworks.torch import autograd, direct, operators
from poolkit.spec.index_map import Bags, Identity, Ids
from poolkit.spec.problem import Order, Problem
from poolkit.spec.table import GatherScatter
from poolkit.torch._drop_in import RefusedError, drop_in, trapping

_INDEX_TYPES = (torch.int64, torch.int32)
_sparse_rows = torch.ops.aten.embedding_sparse_backward.default


@drop_in
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """Look up rows of `weight`, as `torch.nn.functional.embedding` does.

    >>> import torch
    >>> embedding(torch.tensor([1, 0]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[3.0, 4.0], [1.0, 2.0]]
    """
    padding = _check_table(input, weight, padding_idx)
    return _look_up(_describe_rows, weight, input, max_norm, norm_type, scale_grad_by_freq, sparse, padding)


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
) -> Any:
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
    if offsets is None if input.dim() == 1 else offsets is not None or input.dim() != 2:
        raise RefusedError(f"input has {input.dim()} axes. Give 2-D ids alone, or 1-D ids with offsets.")
    if offsets is not None and (offsets.dim() != 1 or offsets.dtype not in _INDEX_TYPES):
        raise RefusedError("offsets must be 1-D, and int64 or int32.")
    bags = offsets, mode, weights, include_last_offset
    return _look_up(
        _describe_bags, weight, input, max_norm, norm_type, scale_grad_by_freq, sparse, padding, *bags
    )


def _look_up(
    describe: Callable[..., Call],
    weight: Tensor,
    ids: Tensor,
    max_norm: float | None,
    norm_type: float,
    by_frequency: bool,
    sparse: bool,
    *rest: Any,
) -> Any:
    """The call itself; or its result, if there is more to do than a route can."""
    is_learning = weight.requires_grad and torch.is_grad_enabled()
    if max_norm is None and not (by_frequency and is_learning):
        return describe(weight, ids, sparse and is_learning, *rest)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    if by_frequency and is_learning:
        flat = ids.reshape(-1)
        counts = pk.segment_pool(torch.ones_like(flat), flat, count=weight.shape[0], invalid="skip")
        weight = _DividedGradient.apply(weight, counts.clamp_min(1))  # type: ignore[no-untyped-call]
    return dispatch(describe, (weight, ids, sparse and is_learning, *rest), {})


def _describe_rows(weight: Tensor, ids: Tensor, sparse: bool, padding: int | None) -> Call:
    call = trapping(describe_call(pk.gather, weight, ids, padding_id=padding))
    return replace(call, order=tuple(range(ids.dim() + 1)), bind=_bind_sparse if sparse else call.bind)


def _describe_bags(
    weight: Tensor,
    ids: Tensor,
    sparse: bool,
    padding: int | None,
    offsets: Tensor | None,
    mode: str,
    weights: Tensor | None,
    has_last: bool,
) -> Call:
    closed = offsets
    if offsets is not None and not has_last:
        closed = offsets[:1].expand(len(offsets) + 1)  # the checks see only its shape and type
    elif offsets is not None and len(offsets) < 2:
        raise RefusedError("the last offset is short of the ids.")
    call = describe_call(pk.gather_pool, weight, ids, closed, mode, weights=weights, padding_id=padding)
    call.order, call.bind = (0, 1), _bind_sparse if sparse else call.bind
    if closed is not offsets:
        problem = cast(GatherScatter, call.problem)
        bags = replace(cast(Bags, problem.index_map.target), open_ended=True)
        call.problem = replace(problem, index_map=replace(problem.index_map, target=bags))
        call.inputs = (*call.inputs[:-1], offsets)
    elif offsets is not None:
        call.bind = functools.partial(_bind_refusing_short_offsets, call.bind)
    return trapping(call)


def _bind_refusing_short_offsets(bind: Any, *arguments: Any) -> Binding:
    """PyTorch lets the last offset stop short of the ids, which only a kernel's check can find."""
    binding: Binding = bind(*arguments)

    def run(*operands: Any) -> Sequence[Any]:
        try:
            return binding.run(*operands)
        except ValueError:
            if 0 <= operands[-1][-1] < len(operands[-2]):
                raise RefusedError("the last offset is short of the ids.") from None
            raise

    return binding._replace(run=run)


def _check_table(ids: Tensor, weight: Tensor, padding_idx: int | None) -> int | None:
    """Return the padding row, counted from the start."""
    if weight.dim() != 2:
        raise RefusedError(f"weight has shape {tuple(weight.shape)}. It must be (rows, width).")
    if ids.dtype not in _INDEX_TYPES:
        raise RefusedError(f"input holds {ids.dtype}. Ids must be int64 or int32.")
    if padding_idx is None:
        return None
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise RefusedError(f"padding_idx is {padding_idx}. It must name one of the {rows} rows.")
    return padding_idx + rows if padding_idx < 0 else padding_idx


class _DividedGradient(torch.autograd.Function):
    """The table itself, with each row of its gradient divided by a count."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (counts,) = ctx.saved_tensors
        if not grad.is_sparse:
            return grad / counts[:, None], None
        rows = grad._indices()
        values = grad._values() / counts[rows[0], None]
        return torch.sparse_coo_tensor(rows, values, grad.shape, check_invariants=False), None


def _bind_sparse(problem: Problem, inputs: Sequence[Tensor], out: None, order: Order | None) -> Binding:
    return autograd.bind(problem, order, inputs, operators.compute, direct.bind, _derive_sparse)


def _derive_sparse(problem: Problem, mode: Mode, name: str, *orders: Order | None) -> Derivative:
    return (_SparseGradient if name == "x" else autograd.TensorDerivative).of(problem, mode, name, *orders)


class _SparseGradient(autograd.TensorDerivative):
    """A row for each id, which is the gradient that the rows would have if they had been gathered first."""

    def __init__(self, problem: GatherScatter, mode: Mode, name: str, *orders: Order | None) -> None:
        index_map, ids = problem.index_map, cast(Ids, problem.index_map.source)
        super().__init__(
            replace(problem, index_map=replace(index_map, source=Identity())), mode, name, None, orders[1]
        )
        self._is_bags, self._table_rows = not problem.is_copy, list(problem.arguments).index("source.rows")
        self._padding = next(row for row in (ids.ignored, ids.frozen, -1) if row is not None)
        self.sources = (*self.sources, ids.name)

    def take(self, arguments: Sequence[Any], arrays: tuple[Any, ...]) -> Any:
        others, sources, ids = [*arguments], arrays[:-1], arrays[-1]
        rows = others.pop(self._table_rows)
        values = super().take(others, sources) if self._is_bags else sources[0]
        return _sparse_rows(values, ids, rows, self._padding, False)
