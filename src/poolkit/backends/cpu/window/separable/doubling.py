"""Recursive doubling: a long window from shorter ones, in passes that number about its logarithm."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from poolkit.spec.sizes import ceil_div

MOST_TERMS = 6
PASS_COST = 1.5  # of a pass's store and loop, in loads


@dataclass(frozen=True)
class DoublingPass:
    """One pass. It merges windows of the pass before, and then single taps, at these offsets in taps."""

    windows: tuple[int, ...]
    taps: tuple[int, ...] = ()

    @property
    def terms(self) -> int:
        return len(self.windows) + len(self.taps)


def doubling_cost(doublings: tuple[DoublingPass, ...]) -> float:
    return sum(doubling.terms + PASS_COST for doubling in doublings)


@functools.lru_cache(maxsize=4096)
def doublings_for(
    window: int, *, may_overlap: bool, most_terms: int = MOST_TERMS
) -> tuple[DoublingPass, ...]:
    """The cheapest passes up to `window`. Terms `may_overlap` where meeting a tap twice does no harm."""
    if window == 1:
        return ()
    candidates = []
    for copies in range(2, min(window, most_terms) + 1):
        if may_overlap:
            below = ceil_div(window, copies)
            doubling = DoublingPass(tuple(min(copy * below, window - below) for copy in range(copies)))
        else:
            below = window // copies
            doubling = DoublingPass(
                tuple(range(0, copies * below, below)), tuple(range(copies * below, window))
            )
        if doubling.terms <= most_terms:
            candidates.append(
                (*doublings_for(below, may_overlap=may_overlap, most_terms=most_terms), doubling)
            )
    return min(candidates, key=doubling_cost)


# The stages of fused doubling, after stage 0, which is the taps themselves. Each merges terms, earliest
# first: an earlier stage's number, and by how many elements it is delayed.
Stages = tuple[tuple[tuple[int, int], ...], ...]


def fused_stages_for(window: int, step: int, lanes: int, *, may_overlap: bool) -> Stages:
    """For taps `step` elements apart. Windows double up to whole vectors; `doublings_for` does the rest."""
    stages: list[tuple[tuple[int, int], ...]] = []

    def stage(*terms: tuple[int, int]) -> int:
        stages.append(tuple((source, taps * step) for source, taps in terms))
        return len(stages)

    block = lanes // math.gcd(lanes, step)
    blocks, rest = divmod(window, block)
    doubled, length, remainder = 0, 1, None
    while True:
        if rest & length and not may_overlap:
            remainder = doubled if remainder is None else stage((remainder, length), (doubled, 0))
        if 2 * length > min(window, block):
            break
        doubled, length = stage((doubled, length), (doubled, 0)), 2 * length
    if may_overlap and window % length:
        doubled = stage((doubled, window % length), (doubled, 0))
    top, length = doubled, 1
    for doubling in doublings_for(max(blocks, 1), may_overlap=may_overlap):
        terms = [(top, first + length) for first in doubling.windows] + [
            (doubled, tap + 1) for tap in doubling.taps
        ]
        length = terms[-1][1]
        top = stage(*((source, (length - end) * block) for source, end in terms))
    if blocks and remainder is not None:
        stage((remainder, blocks * block), (top, 0))
    return tuple(stages)


def reach_of(stages: Stages) -> int:
    """The elements from a window's first tap to its last."""
    reaches = [0]
    for (source, delay), *_ in stages:
        reaches.append(reaches[source] + delay)
    return reaches[-1]


def longest_delays(stages: Stages, lanes: int) -> tuple[dict[int, int], dict[int, int]]:
    """By stage: of the delays that need a shuffle, and of those that are whole vectors."""
    shuffled: dict[int, int] = {}
    whole: dict[int, int] = {}
    for source, delay in sorted(term for terms in stages for term in terms if term[1]):
        (shuffled if delay % lanes else whole)[source] = delay
    return shuffled, whole
