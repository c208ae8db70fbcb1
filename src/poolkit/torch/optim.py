"""Stand-ins for the optimisers of `torch.optim` that take sparse gradients.

Each is a subclass with the same arguments, results and `state_dict`. A sparse gradient is never coalesced:
its rows are sorted, summed and applied in one pass. Every other parameter goes to PyTorch's own step.

>>> bag = torch.nn.EmbeddingBag.from_pretrained(torch.zeros(3, 1), freeze=False, mode="sum", sparse=True)
>>> bag(torch.tensor([[2, 0, 2]])).sum().backward()
>>> SGD(bag.parameters(), lr=0.5).step()
>>> bag.weight.tolist()
[[-0.5], [0.0], [-1.0]]
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import _get_scalar_dtype

from poolkit.api.update import is_captured, state_shape
from poolkit.frameworks.torch.direct import has_own_memory
from poolkit.spec.update import RULES
from poolkit.torch._drop_in import has_kernels
from poolkit.torch._step import adam_constants, counted, state_type, step_rows

__all__ = ["SGD", "Adagrad", "SparseAdam"]

Group = dict[str, Any]

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)


class _OnRows(torch.optim.Optimizer):
    """Comes before one of PyTorch's optimisers, and takes from it the parameters that are tables."""

    _STATE: tuple[str, ...] = ()

    def _takes(self, table: Tensor, group: Group) -> bool:
        """Whether the kernels give what PyTorch would. What it refuses is left to it too."""
        grad = table.grad
        if grad is None or not grad.is_sparse or grad.sparse_dim() != 1:
            return False
        if any(map(group.get, ("momentum", "weight_decay", "differentiable", "fused"))):
            return False
        return table.dtype in _FLOATS and has_kernels(table) and has_own_memory(table)

    def _step_table(self, table: Tensor, group: Group) -> None:
        raise NotImplementedError

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups, tables, others = self.param_groups, [], []
        for group in groups:
            others.append({**group, "params": []})
            for parameter in group["params"]:
                if self._takes(parameter, group):
                    tables.append((parameter, group))
                elif parameter.grad is not None:
                    others[-1]["params"].append(parameter)
        for table, _ in tables[1:]:  # the first one's kernel checks before it writes
            _check_rows(table)
        for table, group in tables:
            self._step_table(table, group)
        if any(group["params"] for group in others):
            own: Any = super().step.__func__  # type: ignore[attr-defined]
            self.param_groups = others
            try:
                # PyTorch wraps the step of each class that it has made in the hooks, which have run.
                (own.__wrapped__ if getattr(own, "hooked", False) else own)(self)
            finally:
                self.param_groups = groups
        return loss

    def _apply(self, rule: str, table: Tensor, group: Group, constants: Sequence[Any]) -> None:
        grad, state = table.grad, []
        assert grad is not None
        for name in RULES[rule].state:
            if self.state[table][name].dtype in _HALVES:  # as PyTorch's own made it
                self.state[table][name] = self.state[table][name].float()
            state.append(self.state[table][name])
        if grad.is_sparse:
            ids, rows = grad._indices()[0], grad._values()
        else:
            ids, rows = torch.arange(len(table), device=table.device), grad
        scale = -1.0 if group.get("maximize") else 1.0
        step_rows(rule, table, state, (ids, rows, None, None), constants, scale=scale)

    def _next_step(self, table: Tensor, group: Group) -> Any:
        """Its number, from 1."""
        state = self.state[table]
        if not group.get("capturable"):
            if is_captured(table):
                raise RuntimeError("a CUDA graph would repeat one step's size. Pass capturable=True.")
        elif not isinstance(state["step"], Tensor) or state["step"].device != table.device:
            state["step"] = torch.full((), float(state["step"]), device=table.device)
        return state["step"] + 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, but that would round the float32 state of a 16-bit table to 16 bits."""
        final: list[dict[str, Any]] = []  # after any other hooks
        with self.register_load_state_dict_pre_hook(lambda _, saved: final.append(saved)):
            super().load_state_dict(state_dict)
        numbers, parameters = (
            itertools.chain.from_iterable(group["params"] for group in groups)
            for groups in (final[0]["param_groups"], self.param_groups)
        )
        for number, parameter in zip(numbers, parameters, strict=True):
            saved = final[0]["state"].get(number, {})
            for name in self._STATE:
                if parameter.dtype in _HALVES and name in saved and saved[name].dtype == torch.float32:
                    self.state[parameter][name] = saved[name].to(parameter.device)


def _check_rows(table: Tensor) -> None:
    """PyTorch does not check a sparse gradient's indices, which may even be the caller's own ids."""
    grad = table.grad
    if grad is not None and grad.is_sparse and grad.is_cpu and grad._nnz():
        lowest, highest = map(int, grad._indices()[0].aminmax())
        if lowest < 0 or highest >= len(table):
            raise IndexError(
                f"a sparse gradient names row {lowest if lowest < 0 else highest} of a table of {len(table)} "
                "rows. Leave a lookup's ids as they are until the step."
            )


class SGD(_OnRows, torch.optim.SGD):
    """`torch.optim.SGD`. Momentum makes every row move at every step, and is left to PyTorch."""

    def _step_table(self, table: Tensor, group: Group) -> None:
        self._apply("sgd", table, group, [group["lr"]])


class Adagrad(_OnRows, torch.optim.Adagrad):
    """`torch.optim.Adagrad`.

    Args:
        rowwise: A table, which is a 2-D parameter whose first gradient is sparse, keeps one sum for each
            row. That grows by the mean of the row's squared gradient. A group may set this for itself.
        capturable: Count a table's steps on its device, as `lr_decay` needs in a CUDA graph.
    """

    _STATE = RULES["adagrad"].state

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
        capturable: bool = False,
    ) -> None:
        # With no parameters at first, since PyTorch would give each a sum of its own size.
        settings = lr, lr_decay, weight_decay, initial_accumulator_value, eps, foreach
        super().__init__(
            [{"params": []}], *settings, maximize=maximize, differentiable=differentiable, fused=fused
        )
        own = {name: True for name, is_on in (("rowwise", rowwise), ("capturable", capturable)) if is_on}
        torch.optim.Optimizer.__init__(self, params, self.defaults | own)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if group.get("rowwise") and (group["weight_decay"] or group["differentiable"] or group["fused"]):
            self.param_groups.pop()
            raise ValueError("rowwise=True does not go with weight_decay, differentiable or fused.")
        for parameter in group["params"]:
            if not (group.get("rowwise") and parameter.dim() == 2):
                self._start(parameter, group)

    def _start(self, parameter: Tensor, group: Group, rule: str | None = None) -> None:
        """PyTorch's state, or that of a table under one of the rules."""
        first = self.defaults["initial_accumulator_value"]
        if rule is None:
            total = torch.full_like(parameter, complex(first, first) if parameter.is_complex() else first)
        else:
            total = parameter.new_full(state_shape(rule, parameter.shape), first, dtype=state_type(parameter))
        kind = _get_scalar_dtype(is_fused=group["fused"])  # type: ignore[no-untyped-call]
        step = torch.zeros((), dtype=kind, device=parameter.device if group["fused"] else "cpu")
        self.state[parameter] = {"step": step, "sum": total}

    def share_memory(self) -> None:
        if not all(self.state.get(each) for group in self.param_groups for each in group["params"]):
            raise RuntimeError("under rowwise=True a sum takes its shape at its first step. Step once first.")
        super().share_memory()

    def _takes(self, table: Tensor, group: Group) -> bool:
        takes = super()._takes(table, group)
        if table.grad is None:
            return False
        if not self.state.get(table):
            is_rowwise = group.get("rowwise") and table.grad.is_sparse
            self._start(table, group, "rowwise_adagrad" if is_rowwise else None)
        elif takes and self.state[table]["sum"].dtype in _HALVES and not self.state[table]["step"]:
            self._start(table, group, "adagrad")
        return takes or self._rule(table) == "rowwise_adagrad"  # which PyTorch cannot stand in for

    def _rule(self, table: Tensor) -> str:
        return "adagrad" if self.state[table]["sum"].shape == table.shape else "rowwise_adagrad"

    def _step_table(self, table: Tensor, group: Group) -> None:
        lr = group["lr"]
        if group["lr_decay"] or group.get("capturable"):
            lr = lr / (1 + (counted(self._next_step(table, group)) - 1) * group["lr_decay"])
        self._apply(self._rule(table), table, group, (lr, group["eps"]))
        self.state[table]["step"] += 1


class SparseAdam(_OnRows, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`.

    Args:
        capturable: Count a table's steps on its device, as a CUDA graph needs.
    """

    _STATE = RULES["adam"].state

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize)
        if capturable:
            for settings in (self.defaults, *self.param_groups):
                settings.setdefault("capturable", True)

    def _step_table(self, table: Tensor, group: Group) -> None:
        if not (state := self.state[table]):
            state["step"] = 0
            state |= {name: torch.zeros_like(table, dtype=state_type(table)) for name in self._STATE}
        constants = adam_constants(group["lr"], group["betas"], group["eps"], self._next_step(table, group))
        self._apply("adam", table, group, constants)
        state["step"] += 1
