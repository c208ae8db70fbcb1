"""Small calls through poolkit, and PyTorch's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import poolkit as pk
from poolkit.bench.peers import Options
from poolkit.bench.peers.pytorch import read, tensors
from poolkit.bench.trial import Call, Trial
from poolkit.bench.workloads.base import Arrays
from poolkit.bench.workloads.small import BAG, SmallCall
from poolkit.torch import functional


def pytorch(work: SmallCall, arrays: Arrays, options: Options, *, ours: bool = False) -> Iterator[Trial]:
    torch.set_num_threads(options.threads)
    library = functional if ours else torch.nn.functional
    if work.count:
        yield Trial(work.op, lookups(work, tensors(arrays), library), read)
        return
    array, x = arrays["x"], tensors(arrays)["x"]
    window: Any = (np.int64(2), np.int64(2))
    if ours and work.op != "functional":
        calls = {
            "dtype": lambda: pk.max_pool(array, (2, 2), dtype=np.float64),
            "post": lambda: pk.max_pool(array, (2, 2), post=[pk.post.relu()]),
            "numpy_window": lambda: pk.max_pool(array, window),
        }
        yield Trial("max_pool", calls[work.op])
        return
    calls = {
        "dtype": lambda: library.max_pool2d(x, 2).double(),
        "post": lambda: library.max_pool2d(x, 2).relu_(),
        "numpy_window": lambda: library.max_pool2d(x, window),
        "functional": lambda: library.max_pool2d(x, kernel_size=2, stride=2),
    }
    yield Trial("max_pool2d", calls[work.op], read)


poolkit = partial(pytorch, ours=True)


def lookups(work: SmallCall, data: dict[str, torch.Tensor], library: Any) -> Call:
    table, batches = data["table"].requires_grad_(work.train), []
    for count in data["counts"].tolist():
        ids, offsets = data["ids"][:count], torch.arange(0, count, BAG, device=table.device)
        if work.op == "embedding":
            batches.append((partial(library.embedding, ids, table), data["grad"][:count]))
        else:
            look_up = partial(library.embedding_bag, ids, table, offsets, mode="sum")
            batches.append((look_up, data["grad"][: len(offsets)]))
    upcoming = itertools.cycle(batches)

    def step() -> Any:
        look_up, grad = next(upcoming)
        rows = look_up()
        return (rows, *torch.autograd.grad(rows, table, grad)) if work.train else rows

    for _ in batches:  # training is judged once it is under way
        step()
    return step
