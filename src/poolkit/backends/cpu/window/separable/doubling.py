"""Recursive doubling: a long window from shorter ones, in passes that number about its logarithm."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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


def pass_terms(doublings: Sequence[DoublingPass], taps: int, windows: int, step: int) -> list[list[int]]:
    """For each pass: how far it reads beyond its last window, and then where each of its terms lies."""
    reach, rows = 0, []
    for number, doubling in enumerate(doublings):
        reach = doubling.taps[-1] if doubling.taps else doubling.windows[-1] + reach
        terms = [(windows if number else taps) + tap * step for tap in doubling.windows]
        rows.append([reach * step, *terms, *(taps + tap * step for tap in doubling.taps)])
    return rows
