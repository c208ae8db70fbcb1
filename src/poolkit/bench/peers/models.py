"""Whole PyTorch models, for the time and memory of a step before and after `convert`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from poolkit.bench.trial import Trial, median_of
from poolkit.bench.workloads.base import WrongResult
from poolkit.bench.workloads.program import Model

Example = tuple[nn.Module, tuple[Tensor, ...], Tensor]  # a model, its inputs and their classes


def _stack(work: Model, widths: tuple[int, ...], side: int, after: Callable[[int], list[Any]]) -> Example:
    layers: list[nn.Module] = []
    for before, width in itertools.pairwise((3, *widths)):
        layers += [nn.Conv2d(before, width, 3, padding=1), *after(width), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Linear(width * side**2, 10))
    return model, (torch.randn(work.batch, 3, work.size, work.size),), torch.randint(10, (work.batch,))


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32)) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            return nn.Sequential(nn.Conv3d(before, after, 3, padding=1), nn.ReLU(inplace=True))

        rising = list(itertools.pairwise(reversed(widths)))
        self.down = nn.ModuleList(itertools.starmap(block, itertools.pairwise((1, *widths))))
        self.pool = nn.MaxPool3d(2)
        self.up = nn.ModuleList(nn.ConvTranspose3d(before, after, 2, 2) for before, after in rising)
        self.merge = nn.ModuleList(block(2 * after, after) for _, after in rising)
        self.classify = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Any:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(self.pool(levels[-1]) if levels else x))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), levels.pop()], 1))
        return self.classify(x)


def _unet3d(work: Model) -> Example:
    space = (work.size,) * 3
    return UNet3d(), (torch.randn(work.batch, 1, *space),), torch.randint(2, (work.batch, *space))


class BertEmbeddings(nn.Module):
    WIDTH, TOKENS = 768, 128

    def __init__(self, words: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, self.WIDTH, padding_idx=0)
        self.positions = nn.Embedding(self.TOKENS, self.WIDTH)
        self.sentences = nn.Embedding(2, self.WIDTH)
        self.norm = nn.LayerNorm(self.WIDTH)
        self.classify = nn.Linear(self.WIDTH, 2)

    def forward(self, ids: Tensor, sentences: Tensor) -> Any:
        rows = self.words(ids) + self.positions(torch.arange(self.TOKENS)) + self.sentences(sentences)
        return self.classify(self.norm(rows).mean(1))


def _bert(work: Model) -> Example:
    shape = (work.batch, BertEmbeddings.TOKENS)
    inputs = torch.randint(work.size, shape), torch.randint(2, shape)
    return BertEmbeddings(work.size), inputs, torch.randint(2, (work.batch,))


_EXAMPLES: dict[str, Callable[[Model], Example]] = {
    "vgg": lambda work: _stack(work, (32, 64, 128, 256, 256), 2, lambda _: [nn.ReLU(inplace=True)]),
    "cnn": lambda work: _stack(work, (16, 32, 64), 1, lambda width: [nn.BatchNorm2d(width), nn.ReLU()]),
    "unet3d": _unet3d,
    "bert": _bert,
}


def pytorch(work: Model, *_: object, convert: bool = False) -> Iterator[Trial]:
    torch.manual_seed(0)
    model, inputs, classes = _EXAMPLES[work.op](work)
    model.train(work.train)

    def loss(forward: Callable[..., Tensor]) -> Any:
        return nn.functional.cross_entropy(forward(*inputs), classes)

    @torch.no_grad()
    def infer() -> float:
        return float(loss(forward))

    def step() -> float:
        optimizer.zero_grad()
        value = loss(forward)
        value.backward()
        optimizer.step()
        return float(value.detach())

    with torch.no_grad():
        unconverted = float(loss(model))
    if convert:
        import poolkit.torch

        model = poolkit.torch.convert(model)
    forward = torch.compile(model, fullgraph=True) if work.compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    name, call = ("training step", step) if work.train else ("inference", infer)
    if not math.isclose(first := call(), unconverted, rel_tol=1e-4):
        raise WrongResult(f"the first loss is {first}, not {unconverted}")
    yield Trial(name, call, None, median_of(5))


through_poolkit = partial(pytorch, convert=True)
