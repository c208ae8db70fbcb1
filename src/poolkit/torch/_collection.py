"""Many embedding tables as one layer, whose backward pass may be their optimiser's step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

import poolkit as pk
from poolkit.api.update import state_shape
from poolkit.spec.arguments import integer
from poolkit.spec.update import RULES
from poolkit.torch import _table_batch, functional
from poolkit.torch._step import adam_constants, state_type, step_rows
from poolkit.torch._table_batch import BagGroup, joined, joined_parts, separate_parts

_INDEX_TYPES = (torch.int64, torch.int32)


class EmbeddingBagCollection(torch.nn.Module):
    """Bags from many tables in one call. Table t is `tables[t].weight`, and starts as `EmbeddingBag`'s does.

    Args:
        shapes: The rows and width of each table.
        mode: "sum", "mean" or, without an optimiser, "max".
        optimizer: "sgd", "adagrad", "rowwise_adagrad" or "adam", as in `poolkit.optim`. The backward pass
            then updates the tables and builds no gradient, and `state_dict` holds the optimiser's state.
        lr: The learning rate. Set the attribute between steps, or give `fused_optimizer` to a scheduler.
        eps: By default 1e-10 for Adagrad and 1e-8 for Adam.
        sparse: Without an optimiser, give the tables sparse gradients.

    >>> bags = EmbeddingBagCollection([(100, 4), (50, 2)], optimizer="adagrad")
    >>> pooled = bags(torch.tensor([7, 8, 99, 3]), torch.tensor([0, 2, 3, 3, 4]))
    >>> pooled.shape
    torch.Size([2, 6])
    >>> pooled.sum().backward()
    >>> bags.tables[1].sum[3].tolist()
    [1.0, 1.0]
    """

    tables: Any
    steps: Tensor

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        mode: str = "sum",
        *,
        optimizer: str | None = None,
        lr: float | Tensor = 0.01,
        eps: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        sparse: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if optimizer is not None and optimizer not in RULES:
            raise ValueError(f"optimizer={optimizer!r} is unknown. Choose from: {', '.join(RULES)}.")
        if mode not in ("sum", "mean", "max") or (mode == "max" and (optimizer or sparse)):
            raise ValueError(f"mode is {mode!r}. Choose 'sum', 'mean' or, with dense gradients, 'max'.")
        if not len(shapes) or not all(hasattr(shape, "__len__") and len(shape) == 2 for shape in shapes):
            raise ValueError(f"shapes is {shapes!r}. Give (rows, width) for each of one or more tables.")
        eps = (1e-8 if optimizer == "adam" else 1e-10) if eps is None else eps
        if not (lr >= 0 and eps >= 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"lr={lr} and eps={eps} must be at least 0, and betas={betas} two in [0, 1).")
        self.shapes = [(integer(rows, "rows", 1), integer(width, "width", 1)) for rows, width in shapes]
        self.mode, self.optimizer, self.eps, self.betas, self.sparse = mode, optimizer, eps, betas, sparse
        self._groups: list[dict[str, Any]] = [{"lr": lr}]
        self._scheduled: torch.optim.Optimizer | None = None
        self._rows: Tensor | None = None
        self.tables = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(*shape, mode=mode, sparse=sparse, device=device, dtype=dtype)
            for shape in self.shapes
        )
        table: Any
        for table in self.tables:
            for name in self._state:
                shape = state_shape(str(optimizer), table.weight.shape)
                table.register_buffer(name, table.weight.new_zeros(shape, dtype=state_type(table.weight)))
        if optimizer == "adam":
            self.register_buffer("steps", torch.zeros((), dtype=torch.int64, device=device))

    @property
    def _state(self) -> tuple[str, ...]:
        return RULES[self.optimizer].state if self.optimizer else ()

    @property
    def _group(self) -> dict[str, Any]:
        return (self._scheduled.param_groups if self._scheduled else self._groups)[0]

    @property
    def lr(self) -> Any:
        return self._group["lr"]

    @lr.setter
    def lr(self, lr: float | Tensor) -> None:
        self._group["lr"] = lr

    @property
    def fused_optimizer(self) -> torch.optim.Optimizer:
        """For schedulers: its one group holds the learning rate, and its `step` has nothing left to do."""
        if self.optimizer is None:
            raise ValueError("this collection has no optimizer. Give its parameters to one of your own.")
        if self._scheduled is None:
            self._scheduled = _FusedOptimizer(self.parameters(), {"lr": self.lr})
        return self._scheduled

    def extra_repr(self) -> str:
        return f"optimizer={self.optimizer!r}, lr={self.lr}" if self.optimizer else ""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and its like narrow the tables alone."""
        state = {id(getattr(table, name)) for table in self.tables for name in self._state}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in state:
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == state_type(probe) else tensor.to(probe.device, torch.float32)

        return super()._apply(convert, recurse)  # type: ignore[no-any-return,no-untyped-call]

    def forward(self, ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Any:
        """Each sample's bags side by side: (batch, the sum of the widths).

        Args:
            ids: 1-D: all of the first table's, sample by sample, then the second table's, and so on.
            offsets: tables x batch + 1 of them, from 0 to the number of ids.
            weights: A factor for each id, under "sum".
        """
        run = _outside_graphs if torch.compiler.is_dynamo_compiling() else EmbeddingBagCollection._forward
        return run(self, ids, offsets, weights)

    def _forward(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
        tables = [table.weight for table in self.tables]
        self._check(tables[0], ids, offsets, weights)
        if self.optimizer or not torch.is_grad_enabled():
            return _FusedBags.apply(self, ids, offsets, weights, *tables)  # type: ignore[no-untyped-call]
        pooled = []
        # A sparse gradient's size is its table's number of ids, which the host must wait for.
        if _table_batch.joins(tables[0]) and not self.sparse and len(offsets) > 1:
            for part in self._parts(tables, ids, offsets, weights):
                table = _JoinedTables.apply(*(tables[number] for number in part.tables))  # type: ignore[no-untyped-call]
                pooled.append(
                    part.by_sample(_pooling(part)(table, part.ids, part.offsets, self.mode)).flatten(1)
                )
            return torch.cat(pooled, 1)
        for table, part in zip(tables, separate_parts(tables, ids, offsets, weights), strict=True):
            options = {"mode": self.mode, "sparse": self.sparse, "per_sample_weights": part.weights}
            with _naming_table(self, part):
                pooled.append(functional.embedding_bag(part.ids, table, part.offsets[:-1], **options))  # type: ignore[arg-type]
        return torch.cat(pooled, 1)

    def _check(self, table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> None:
        for name, tensor in (("ids", ids), ("offsets", offsets)):
            if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_TYPES:
                raise TypeError(f"{name} must be a tensor of int64 or int32.")
            if tensor.dim() != 1 or tensor.device != table.device:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)} on {tensor.device}. It must be 1-D, and on "
                    f"{table.device} as the tables are."
                )
        if not len(offsets) or (len(offsets) - 1) % len(self.shapes):
            raise ValueError(
                f"offsets has {len(offsets)} entries. Give {len(self.shapes)} tables x batch + 1: the start "
                "of each bag, table by table, and then the number of ids."
            )
        if weights is not None and (self.mode != "sum" or weights.shape != ids.shape):
            raise ValueError("weights needs mode='sum' and the shape of ids.")

    def _parts(self, tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, weights: Any) -> list[BagGroup]:
        if not _table_batch.joins(tables[0]) or len(offsets) == 1:
            return separate_parts(tables, ids, offsets, weights)
        if self._rows is None or self._rows.device != ids.device:
            self._rows = torch.tensor([len(table) for table in tables], device=ids.device)
        return joined_parts(tables, self._rows, ids, offsets, weights)

    def _joined(self, part: BagGroup, name: str) -> Tensor:
        return joined([getattr(self.tables[number], name) for number in part.tables])

    def _step(self, parts: Sequence[BagGroup], grad: Tensor) -> None:
        assert self.optimizer
        constants = (self.lr,) if self.optimizer == "sgd" else (self.lr, self.eps)
        if self.optimizer == "adam":
            constants = adam_constants(self.lr, self.betas, self.eps, self.steps.add_(1))
        for part in parts:
            table, *state = (self._joined(part, name) for name in ("weight", *self._state))
            bags = part.bags_of(grad)
            if self.mode == "mean":
                bags = bags / part.offsets.diff().clamp_min(1).to(state_type(table))[:, None]
            links = part.ids, bags, part.offsets, part.weights
            step_rows(self.optimizer, table, state, links, constants, skips=part.is_joined)


_outside_graphs = _disable_dynamo(EmbeddingBagCollection._forward)


@contextlib.contextmanager
def _naming_table(layer: EmbeddingBagCollection, part: BagGroup) -> Iterator[None]:
    """Words the error for a bad id by its table."""
    try:
        yield
    except IndexError:
        ids, number = part.ids, part.tables.start
        rows = layer.shapes[number][0]
        at = int(((ids < 0) | (ids >= rows)).byte().argmax())
        raise IndexError(
            f"id {at} of table {number} is {int(ids[at])}, outside [0, {rows}). "
            "Give each table's ids as its own rows, counted from 0."
        ) from None


def _pooling(part: BagGroup) -> Callable[..., Any]:
    invalid = "skip" if part.is_joined else "raise"
    return functools.partial(pk.gather_pool, weights=part.weights, invalid=invalid)


class _JoinedTables(torch.autograd.Function):
    """`torch.cat`, without the copy."""

    @staticmethod
    def forward(ctx: Any, *tables: Tensor) -> Tensor:
        ctx.lengths = [len(table) for table in tables]
        return joined(tables).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.split(ctx.lengths)  # type: ignore[no-untyped-call]


class _FusedBags(torch.autograd.Function):
    """The tables are inputs only so that autograd calls `backward`."""

    @staticmethod
    def forward(
        ctx: Any, layer: EmbeddingBagCollection, ids: Tensor, offsets: Tensor, weights: Any, *tables: Tensor
    ) -> Tensor:
        ctx.save_for_backward(ids, offsets, weights)
        ctx.layer, ctx.parts = layer, layer._parts(tables, ids, offsets, weights)
        batch = (len(offsets) - 1) // len(tables)
        result = tables[0].new_empty(batch, ctx.parts[-1].columns.stop)
        for part in ctx.parts:
            pool = _pooling(part)
            if part.is_joined:
                part.place(pool(layer._joined(part, "weight"), part.ids, part.offsets, layer.mode), result)
                continue
            with _naming_table(layer, part):
                pool(tables[part.tables.start], part.ids, part.offsets, layer.mode, out=part.bags_of(result))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which raises if the ids have changed since they were checked
        layer, (*_, wants_weights), learns = ctx.layer, ctx.needs_input_grad[:4], ctx.needs_input_grad[4:]
        if grad.stride(1) != 1:
            grad = grad.contiguous()
        by_weight = None
        if wants_weights:
            shares = [_weights_gradient(layer._joined(part, "weight"), part, grad) for part in ctx.parts]
            by_weight = torch.stack(shares).sum(0) if ctx.parts[0].is_joined else torch.cat(shares)
        if parts := [part for part in ctx.parts if learns[part.tables.start]]:
            layer._step(parts, grad)
        return None, None, None, by_weight, *[None] * len(learns)


def _weights_gradient(table: Tensor, part: BagGroup, grad: Tensor) -> Any:
    assert part.weights is not None
    with torch.enable_grad():
        weights = part.weights.detach().requires_grad_()
        bags = _pooling(part._replace(weights=weights))(table.detach(), part.ids, part.offsets)
    return torch.autograd.grad(bags, weights, part.bags_of(grad))[0]


class _FusedOptimizer(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return None if closure is None else closure()
