"""PyTorch's own operations, oneDNN through PyTorch, and poolkit on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from poolkit.bench.peers import Options, direct
from poolkit.bench.trial import Call, Skipped, Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.table import STEP_SCALE, Table
from poolkit.bench.workloads.window import Window

Tensors = dict[str, torch.Tensor]
Pooling = Callable[[torch.Tensor], Any]


def tensors(arrays: Arrays, device: str = "cpu") -> Tensors:
    def tensor(array: Array) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return {name: tensor(array).to(device) for name, array in arrays.items()}


def read(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().to_dense().cpu()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def timed_step(pool: Pooling, x: torch.Tensor, grad: torch.Tensor | None) -> Call:
    """Inference, or with `grad` a forward and a backward pass."""
    if grad is None:
        return partial(pool, x)
    x = x.detach().requires_grad_()

    def step() -> tuple[torch.Tensor, ...]:
        result = pool(x)
        return result, *torch.autograd.grad(result, x, grad)

    return step


def _pooling(steps: list[Window], rank: int, library: Any = functional) -> Pooling:
    """`steps` in PyTorch's spelling, with leading unit axes up to `rank`."""
    calls = []
    for step in steps:
        extra = rank - step.rank
        keywords: dict[str, Any] = {"kernel_size": (1,) * extra + step.window}
        keywords |= {"stride": (1,) * extra + step.stride, "padding": (0,) * extra + step.padding}
        if step.op == "avg" and any(step.padding):
            keywords["count_include_pad"] = False
        calls.append(partial(getattr(library, f"{step.op}_pool{rank}d"), **keywords))
    if len(calls) == 1:
        return calls[0]

    def pool(x: torch.Tensor) -> torch.Tensor:
        for call in calls:
            x = call(x)
        return x

    return pool


def reader(work: Window) -> Callable[[torch.Tensor], Array]:
    def without_unit_axis(tensor: torch.Tensor) -> Array:
        array = read(tensor)
        return array[:, :, 0] if array.ndim > len(work.shape) else array

    return without_unit_axis


def as_2d(tensor: torch.Tensor | None, work: Window) -> Any:
    """A series as an image of one row, with the strides that PyTorch knows as that layout."""
    if tensor is None or work.rank > 1:
        return tensor
    if work.layout == "last":
        return tensor.transpose(1, 2).unsqueeze(1).permute(0, 3, 1, 2)
    return tensor.unsqueeze(2)


def _require_type(work: Window, x: torch.Tensor) -> None:
    try:
        _pooling([work], max(2, work.rank))(as_2d(x.new_zeros((1, 1, *work.window)), work))
    except NotImplementedError as error:
        raise Skipped(str(error)) from None


def window_trials(work: Window, data: Tensors, options: Options) -> Iterator[Trial]:
    x, grad = data["x"], data.get("grad")
    _require_type(work, x)
    # The channels-last kernel counts positions in the element's own type, and so refuses 8-bit planes.
    refused = x.dtype == torch.uint8 and work.layout == "last"
    for suffix, steps in direct.ways(work, options):
        if refused:
            pool, image = _pooling(steps, max(2, work.rank)), as_2d(x, work)
            yield Trial(
                "contiguous, max_pool", partial(lambda f, x: f(x.contiguous()), pool, image), reader(work)
            )
        elif work.rank > 1 or (work.layout == "first" and x.is_floating_point()):
            name = f"{work.op}_pool{work.rank}d{suffix}"
            yield Trial(name, timed_step(_pooling(steps, work.rank), x, grad), read)
        else:
            call = timed_step(_pooling(steps, 2), as_2d(x, work), as_2d(grad, work))
            yield Trial(f"{work.op}_pool2d on one row", call, reader(work))
    if work.op == "avg" and work.window == work.shape[2:] and not any(work.padding):
        yield Trial(
            "mean", timed_step(lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True), x, grad), read
        )
    if x.dtype == torch.uint8 and work.rank == 2 and x.is_cpu:
        quantized = torch._make_per_tensor_quantized_tensor(x, 1.0, 0)
        yield Trial("quantized max_pool2d", partial(_pooling([work], 2), quantized), read)


def _adding(first: str, index: torch.Tensor, table: Call, rows: Call) -> dict[str, Call]:
    # With an expanded index, scatter_add_ sorts and uses every thread.
    spread = index[:, None].expand_as(rows())
    return {
        f"{first}index_add_": lambda: table().index_add_(0, index, rows()),
        f"{first}scatter_add_": lambda: table().scatter_add_(0, spread, rows()),
    }


def table_trials(work: Table, data: Tensors) -> Iterator[Trial]:
    table, ids = data["table"], data["ids"]
    calls: dict[str, Call] = {}
    if work.op == "gather":
        calls["index_select"] = partial(torch.index_select, table, 0, ids)
        if table.ndim == 1:
            calls["gather"] = partial(torch.gather, table, 0, ids)
    elif work.op == "gather_pool":
        calls["embedding_bag"] = partial(
            functional.embedding_bag, ids, table, data["offsets"], mode=work.reduce, include_last_offset=True
        )
    elif work.op == "scatter":
        calls = _adding("", ids, lambda: table, lambda: data["rows"])
    elif work.op == "bag_step":
        rows, first = data["rows"], "repeat_interleave, "
        calls = _adding(first, ids, lambda: table, lambda: (rows * STEP_SCALE).repeat_interleave(work.bag, 0))
    else:
        zeros, taken = partial(table.new_zeros, work.result_shape), partial(table.index_select, 0, ids)
        calls = _adding("index_select, ", data["segments"], zeros, taken)
    for name, call in calls.items():
        yield Trial(name, call, read)


def pytorch(work: Window | Table, arrays: Arrays, options: Options) -> Iterator[Trial]:
    data = tensors(arrays)
    return table_trials(work, data) if isinstance(work, Table) else window_trials(work, data, options)


def blocked(work: Window, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """oneDNN on data that a convolution has left in its preferred layout. Reordering is not timed."""
    if work.shape[1] == 1:
        raise Skipped("one channel cannot fill a block")
    if work.dtype != "float32" and not (
        work.dtype == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        raise Skipped(f"PyTorch has no blocked {work.dtype} pooling on this processor")
    rank = max(2, work.rank)

    def through_convolution(tensor: torch.Tensor) -> Any:
        channels = tensor.shape[1]
        identity = torch.ones(channels, 1, *(1,) * rank, dtype=tensor.dtype).to_mkldnn()
        return getattr(functional, f"conv{rank}d")(as_2d(tensor, work).to_mkldnn(), identity, groups=channels)

    data = {name: through_convolution(tensor) for name, tensor in tensors(arrays).items()}
    for suffix, steps in direct.ways(work, options):
        yield Trial(
            f"blocked{suffix}", timed_step(_pooling(steps, rank), data["x"], data.get("grad")), reader(work)
        )


def through_poolkit(work: Window, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import poolkit.torch

    data = tensors(arrays)
    pool = _pooling([work], work.rank, poolkit.torch.functional)
    yield Trial("poolkit.torch.functional", timed_step(pool, data["x"], data.get("grad")), read)
