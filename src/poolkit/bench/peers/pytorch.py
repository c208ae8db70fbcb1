"""PyTorch's own operations, oneDNN through PyTorch, and poolkit on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from poolkit.bench.peers import Options, direct, models, recommenders, startup
from poolkit.bench.trial import Call, Skipped, Trial
from poolkit.bench.workloads.base import Array, Arrays, Workload
from poolkit.bench.workloads.missing import Missing
from poolkit.bench.workloads.program import Model, Recommender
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


def _on_copy(pool: Pooling, x: torch.Tensor) -> Any:
    return pool(x.contiguous())


def window_trials(work: Window, data: Tensors, options: Options) -> Iterator[Trial]:
    x, grad = data["x"], data.get("grad")
    _require_type(work, x)
    # The channels-last kernel counts positions in the element's own type, and so refuses 8-bit planes.
    refused = x.dtype == torch.uint8 and work.layout == "last"
    for suffix, steps in direct.ways(work, options):
        if refused:
            pool = _pooling(steps, max(2, work.rank))
            yield Trial("contiguous, max_pool", partial(_on_copy, pool, as_2d(x, work)), reader(work))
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


def _adders(
    index: torch.Tensor, width: int
) -> dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]:
    # With an expanded index, scatter_add_ sorts and uses every thread.
    spread = index[:, None].expand(-1, width)
    return {
        "index_add_": lambda table, rows: table.index_add_(0, index, rows),
        "scatter_add_": lambda table, rows: table.scatter_add_(0, spread, rows),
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
        calls = {
            name: partial(add, table, data["rows"]) for name, add in _adders(ids, table.shape[1]).items()
        }
    elif work.op == "bag_step":
        for name, add in _adders(ids, table.shape[1]).items():
            calls[f"repeat_interleave, {name}"] = partial(_bag_step, add, table, data["rows"], work.bag)
    else:
        for name, add in _adders(data["segments"], table.shape[1]).items():
            calls[f"index_select, {name}"] = partial(_aggregate, add, table, ids, work.result_shape)
    for name, call in calls.items():
        yield Trial(name, call, read)


def _bag_step(add: Callable[..., Any], table: torch.Tensor, rows: torch.Tensor, bag: int) -> Any:
    return add(table, (rows * STEP_SCALE).repeat_interleave(bag, 0))


def _aggregate(
    add: Callable[..., Any], table: torch.Tensor, ids: torch.Tensor, shape: tuple[int, ...]
) -> Any:
    return add(table.new_zeros(shape), table.index_select(0, ids))


def _missing_trials(work: Missing, data: Tensors) -> Iterator[Trial]:
    x, k = data["x"], work.window
    if work.op == "masked_mean":
        mask = data["mask"]
        yield Trial("multiply, sum", lambda: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), read)
        yield Trial(
            "bmm", lambda: torch.bmm(mask[:, None].float(), x)[:, 0] / mask.sum(1, keepdim=True), read
        )
    elif work.op == "holed_raster":
        rows, columns = work.result_shape
        yield Trial(
            "roll, nanmean", lambda: x.roll(k // 2, 1).view(rows, k, columns, k).nanmean((1, 3)), read
        )


def trials(work: Workload, arrays: Arrays, options: Options) -> Iterator[Trial]:
    torch.set_num_threads(options.threads)
    if isinstance(work, Window):
        yield from window_trials(work, tensors(arrays), options)
    elif isinstance(work, Table):
        yield from table_trials(work, tensors(arrays))
    elif isinstance(work, Missing):
        yield from _missing_trials(work, tensors(arrays))
    elif isinstance(work, Recommender):
        yield recommenders.pytorch(work)
    elif isinstance(work, Model):
        yield models.trial(work, convert=False)
    else:
        yield from startup.pytorch(work)


def blocked(work: Window, arrays: Arrays, options: Options) -> Iterator[Trial]:
    """oneDNN on data that a convolution has left in its preferred layout. Reordering is not timed."""
    if work.shape[1] == 1:
        raise Skipped("one channel cannot fill a block")
    if work.dtype != "float32" and not (
        work.dtype == "bfloat16" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        raise Skipped(f"PyTorch has no blocked {work.dtype} pooling on this processor")
    torch.set_num_threads(options.threads)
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


def through_poolkit(work: Window | Model | Recommender, arrays: Arrays, options: Options) -> Iterator[Trial]:
    import poolkit.torch

    torch.set_num_threads(options.threads)
    if isinstance(work, Recommender):
        yield recommenders.through_poolkit(work)
        return
    if isinstance(work, Model):
        yield models.trial(work, convert=True)
        return
    data = tensors(arrays)
    pool = _pooling([work], work.rank, poolkit.torch.functional)
    yield Trial("poolkit.torch.functional", timed_step(pool, data["x"], data.get("grad")), read)
