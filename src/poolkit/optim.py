"""Optimisers for embedding tables. A step reads and writes only the rows that its ids name, each once.

All three have the methods shown for `SGD`, and the attributes `table`, `lr`, `steps` and `state`.

>>> table = np.zeros((3, 2))
>>> pk.optim.SGD(table, lr=0.5).step([2, 0, 2], [[1.0, 2.0], [4.0, 4.0], [1.0, 0.0]])
>>> table.tolist()
[[-2.0, -2.0], [0.0, 0.0], [-1.0, -1.0]]
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from poolkit.api.coercion import as_array, spec_of
from poolkit.api.table import gather
from poolkit.api.update import (
    adam_step_size,
    checked_table,
    is_captured,
    state_dtype,
    state_shape,
    update,
    zeros_beside,
)
from poolkit.dispatch.frameworks import framework_of
from poolkit.spec.arguments import integer
from poolkit.spec.update import RULES

__all__ = ["SGD", "Adagrad", "Adam"]


class Optimizer:
    """Keeps the state of one rule for one table."""

    def __init__(self, rule: str, table: Any, lr: float) -> None:
        self._rule, self.table = rule, checked_table(table, rule)
        self.lr, self.steps = _number(lr, "lr"), 0
        shape, dtype = spec_of(self.table, "table")
        self.state = {
            name: zeros_beside(self.table, state_shape(rule, shape), state_dtype(dtype))
            for name in RULES[rule].state
        }

    def _constants(self, lr: float) -> tuple[float, ...]:
        """For the next step: its size, then the rule's own."""
        return (lr,)

    def step(
        self, ids: Any, grads: Any, *, offsets: Any = None, weights: Any = None, invalid: str = "raise"
    ) -> None:
        """Sum each distinct id's gradients, then update that row and its state in place.

        A bad id or offset raises before anything has changed.

        Args:
            grads: A row for each id: the gradient of `gather(table, ids)`.
            offsets: Bags of ids, as for `gather_pool`. `grads[b]` then goes to every id of bag b.
            weights: A factor for each id.
            invalid: As for `gather`.
        """
        state = [self.state[name] for name in RULES[self._rule].state]
        constants = self._constants(_number(self.lr, "lr"))
        update(self._rule, self.table, state, (ids, grads, offsets, weights), invalid, *constants)
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        """Copies of the state's arrays, with "steps" and "lr". The table is not among them."""
        copies = {name: framework_of([array]).copy(array) for name, array in self.state.items()}
        return {**copies, "steps": self.steps, "lr": self.lr}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from a `state_dict`, whose arrays may be NumPy's whatever the table's kind."""
        if set(saved) != (names := {*self.state, "steps", "lr"}):
            raise ValueError(f"the saved state has {sorted(saved)}, and this optimiser has {sorted(names)}.")
        steps, lr = integer(saved["steps"], "steps", least=0), _number(saved["lr"], "lr")
        arrays = {name: as_array(saved[name], name) for name in self.state}
        for name, array in arrays.items():
            if (shape := tuple(array.shape)) != (own := tuple(self.state[name].shape)):
                raise ValueError(f"the saved {name} has shape {shape}, and this optimiser's has {own}.")
        for name, array in arrays.items():
            gather(array, np.arange(array.shape[0]), out=self.state[name])  # a copy between any two kinds
        self.steps, self.lr = steps, lr


class SGD(Optimizer):
    """`row -= lr * g`, where g is the sum of the row's gradients in this step.

    Args:
        table: A NumPy, PyTorch, CuPy or PyOpenCL array of floats, with a row for each id.
        lr: The learning rate. The attribute may be changed between steps.
    """

    def __init__(self, table: Any, lr: float = 0.01) -> None:
        super().__init__("sgd", table, lr)


class Adagrad(Optimizer):
    """`sum += g**2`, then `row -= lr * g / (sqrt(sum) + eps)`. A 16-bit table has float32 state.

    Args:
        rowwise: Keep one sum for each row, which grows by the mean of `g**2`.
    """

    def __init__(self, table: Any, lr: float = 0.01, eps: float = 1e-10, rowwise: bool = False) -> None:
        self.eps = _number(eps, "eps")
        super().__init__("rowwise_adagrad" if rowwise else "adagrad", table, lr)

    def _constants(self, lr: float) -> tuple[float, ...]:
        return lr, float(self.eps)


class Adam(Optimizer):
    """As `torch.optim.SparseAdam`: only the rows named change, and steps count for the whole table."""

    def __init__(
        self, table: Any, lr: float = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        self.betas, self.eps = [_number(beta, "betas", below=1) for beta in betas], _number(eps, "eps")
        super().__init__("adam", table, lr)

    def _constants(self, lr: float) -> tuple[float, ...]:
        if is_captured(self.table):
            raise RuntimeError(
                "a CUDA graph would repeat one step's bias correction. Step outside the graph, or use "
                "poolkit.torch.optim.SparseAdam with capturable=True."
            )
        size = adam_step_size(lr, self.betas, self.steps + 1)
        return size, float(self.eps), 1.0 - self.betas[0], 1.0 - self.betas[1]


def _number(value: Any, argument: str, below: float = math.inf) -> float:
    if type(value) is not float:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{argument} must be a number, not {value!r}.")
    if not 0 <= (number := float(value)) < below:
        raise ValueError(f"{argument} must be at least 0 and below {below}, not {number}.")
    return number
