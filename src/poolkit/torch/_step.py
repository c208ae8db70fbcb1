"""An optimiser's rule on one tensor. On CUDA nothing here waits for the device, so a graph can capture it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poolkit.api.update import Links, adam_step_size, state_dtype, update
from poolkit.frameworks.torch.direct import TORCH_TYPES
from poolkit.spec.dtypes import dtype_of


def state_type(table: Tensor) -> torch.dtype:
    return TORCH_TYPES[state_dtype(dtype_of(table.dtype))]


def adam_constants(lr: Any, betas: Sequence[float], eps: float, steps: int | Tensor) -> tuple[Any, ...]:
    size = adam_step_size(lr, betas, counted(steps))
    return size, eps, 1 - betas[0], 1 - betas[1]


def counted(steps: int | Tensor) -> Any:
    """A count on a device stays there."""
    return steps.double() if isinstance(steps, Tensor) and not steps.is_cpu else float(steps)


def step_rows(
    rule: str,
    table: Tensor,
    state: Sequence[Tensor],
    links: Links,
    constants: Sequence[Any],
    *,
    skips: bool = False,
    scale: float = 1.0,
) -> None:
    """`constants` are the rate and then the rule's own."""
    lr, *others = constants
    if isinstance(lr, Tensor) and lr.device == table.device:
        lr = lr.reshape(()).expand(len(table), *[1] * (table.dim() - 1))
    else:
        lr = float(lr)
    # The lookup has checked these ids. A second check is free on the CPU alone.
    invalid = "skip" if skips or table.is_cuda else "raise"
    update(rule, table, state, links, invalid, lr, *map(float, others), scale=scale)
