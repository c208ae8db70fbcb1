"""How a public function enters a `torch.compile` graph. Dynamo imports this when it meets the first one.

Dynamo records the call whole, without reading poolkit's Python. The stage after it runs that Python on fake
tensors with symbolic sizes, and keeps the operators that come out.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from poolkit.frameworks import OPERATIONS
from poolkit.frameworks.torch.autograd import has_tangent
from poolkit.spec.post import PostOp, PostStep


def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A graph takes only tensors, numbers and containers of them, so post-ops travel in pieces.
    post = kwargs.get("post") or ()
    steps = [
        (op.step.name, op.step.constants, op.operands)
        for op in ([post] if isinstance(post, PostOp) else post)
    ]
    # A graph cannot read an array that is a setting, so that call runs between two graphs.
    run = _replay if isinstance(kwargs.get("footprint"), (np.ndarray, torch.Tensor)) else _whole
    return run(name, args, {key: value for key, value in kwargs.items() if key != "post"}, steps)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _whole(name: str, args: Any, kwargs: Any, steps: Any) -> Any:
    return _replay(name, args, kwargs, steps)


# After a graph break this runs for real, and Dynamo must not meet the public function a second time.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _replay(name: str, args: Any, kwargs: Any, steps: Any) -> Any:
    args, kwargs, steps = tree_map_only(torch.SymFloat, float, (args, kwargs, steps))
    if steps:
        kwargs = {**kwargs, "post": [PostOp(PostStep(op, tuple(a)), tuple(y)) for op, a, y in steps]}
    with _noticing_tangents(tree_leaves((args, kwargs, steps))):
        return OPERATIONS[name](*args, **kwargs)


@contextlib.contextmanager
def _noticing_tangents(arguments: Iterable[Any]) -> Iterator[None]:
    """A graph enters forward mode without telling PyTorch's Python side, which is where poolkit looks."""
    level = forward_ad._current_level
    tensors = [] if torch.compiler.is_exporting() else [a for a in arguments if isinstance(a, torch.Tensor)]
    if torch._C._are_functorch_transforms_active() or any(map(has_tangent, tensors)):
        forward_ad._current_level = 0
    try:
        yield
    finally:
        forward_ad._current_level = level
