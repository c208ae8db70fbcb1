"""Table operations and their derivatives. Two problems cover them all, to any order."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from poolkit.spec.elements import FLOAT64, INT32, INT64, UINT64, Element, mean_element, work_element
from poolkit.spec.links import Links, Own, Side
from poolkit.spec.problem import SEED, ArraySpec, Order, Problem, Step

Reduce = Literal["sum", "mean", "max", "min", "set"]


@dataclass(frozen=True)
class Share:
    """An input of a derivative, read at one end of each link, that says how much of the link counts.

    winners: the link counts only where the value is its own number.
    kept:    only where the value is -1 (the winners of an update, where the old contents stayed).
    numbers: only where the value is not NaN.
    counts:  the link's term is divided by the value. A float is a sum of weights, and where it is 0 the
             link does not count.
    means:   the value is subtracted from `x` before anything else.

    Where a link does not count, not even a NaN passes along it.
    """

    name: Literal["winners", "kept", "numbers", "counts", "means"]
    side: Side
    element: Element
    per_row: bool = False

    @property
    def is_total_weight(self) -> bool:
        return self.name == "counts" and self.element.is_float

    def reversed(self) -> Share:
        return replace(self, side="source" if self.side == "target" else "target")


class TableProblem(Problem):
    """Work along links. Back ends check ids and offsets, since Python may be unable to read them."""

    links: Links
    shares: tuple[Share, ...]
    scale: float

    @property
    def sides(self) -> dict[str, Side]:
        """The side of each operand that has rows. The others are ids, offsets, or one value a link."""
        return {share.name: share.side for share in self.shares}

    @property
    def _routing(self) -> dict[str, ArraySpec]:
        """The inputs that every problem here ends with."""
        return self.links.inputs | {
            share.name: self.links.array(share.side, share.element, per_row=share.per_row)
            for share in self.shares
        }

    @property
    def _means(self) -> tuple[str, ...]:
        return tuple(share.name for share in self.shares if share.name == "means")

    @property
    def _total_weights(self) -> list[Element]:
        return [share.element for share in self.shares if share.is_total_weight]

    def _refuse_second_derivatives(self, names: Collection[str]) -> None:
        """A weighted mean's derivatives take its sums of weights for constants, which holds only once.

        PyTorch and JAX therefore differentiate it as a quotient; see `frameworks.weighted_mean`.
        """
        moving = ("x", "means") if self._means else ("weights",) if self._total_weights else ()
        if any(name in moving for name in names):
            raise TypeError(
                "a weighted mean's gradient from poolkit.vjp cannot be differentiated again. "
                "Use PyTorch's or JAX's own derivatives of the mean."
            )


@dataclass(frozen=True)
class Fold(TableProblem):
    """Each row of `out` reduces, in link order, the terms `scale * weights[i] * x[source row]` of its links.

    Under "max" and "min" the first extreme wins, or the last NaN; under "set" the last link wins. An
    element that no link reaches is `fill`, and its index and winner are -1. If the fold `accumulates`,
    the old contents of `out` come before every link instead, with -1 as their number.

    With the divisor "weights" a link counts as its weight rather than as 1, both in a mean and in the
    output "counts". A mean whose weights add up to 0 is then `fill`.
    """

    links: Links = field()
    op: Reduce
    source: Element
    result: Element
    weights: Element | None = None
    scale: float = 1
    accumulates: bool = False  # never with "mean", `skipna` or `indices`
    skipna: bool = False
    fill: float = field(default=0, compare=False)
    shares: tuple[Share, ...] = ()  # only with "sum", and only when it does not accumulate
    indices: bool = False  # also give the winner's source row, as int64
    winners: bool = False  # also give the winner's link number
    counts: bool = False  # also give the number of terms: per element under `skipna`, else per row
    into: bool = False  # `out` is the caller's, so a bad id must be found before anything is written
    divisor: Literal["count", "weights"] = "count"  # "weights" needs weights, and a scale of 1
    _spelled: str = field(init=False, repr=False)  # compares where numbers would not: NaN and -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelled", repr((self.fill, self.scale)))

    @property
    def selects(self) -> bool:
        return self.op in ("max", "min", "set")

    @property
    def is_scaled(self) -> bool:
        return self.weights is not None or self.scale != 1

    @property
    def is_copy(self) -> bool:
        """Whether this is a plain gather, which moves bits and needs no arithmetic."""
        plain = not (self.is_scaled or self.accumulates or self.skipna or self.shares or self.fill)
        alone = isinstance(self.links.target, Own) and len(self.outputs) == 1
        return plain and alone and self.source == self.result

    @property
    def checks_first(self) -> bool:
        return self.into or self.accumulates

    @property
    def arithmetic(self) -> Element:
        """The type that terms are scaled and summed in. Integers stay exact wherever all factors are."""
        factors = [self.source] if self.weights is None else [self.source, self.weights]
        if self.divisor == "weights":  # only their ratios matter, so weights must not leave the range
            floats = [element for element in factors if element.is_float]
            return work_element(self.source, self.result, *floats) if floats else FLOAT64
        if self.accumulates:
            factors.append(self.result)
        divides = any(share.name == "counts" for share in self.shares)
        whole = self.scale % 1 == 0 and abs(self.scale) <= INT64.highest
        if divides or not whole or any(element.is_float for element in factors):
            return work_element(self.source, self.result, *self._total_weights)
        unsigned = self.scale >= 0 and all(element.family != "signed" for element in factors)
        return UINT64 if unsigned else INT64

    @property
    def compared(self) -> Element:
        """The type that a selecting fold rounds its terms to and compares them in."""
        return self.result if self.accumulates or self.is_scaled else self.source

    @property
    def number_element(self) -> Element:
        """The type of link numbers."""
        return INT32 if self.links.count <= INT32.highest else INT64

    @property
    def count_element(self) -> Element:
        return self.arithmetic if self.divisor == "weights" else self.number_element

    @property
    def sides(self) -> dict[str, Side]:
        sides: dict[str, Side] = {"x": "source"}
        return sides | super().sides | dict.fromkeys(self.outputs, "target")

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        inputs = {"x": self.links.array("source", self.source)}
        if self.weights is not None:
            inputs["weights"] = self.links.per_link(self.weights)
        return inputs | self._routing

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        outputs = {"out": self.links.array("target", self.result)}
        if self.indices:
            outputs["indices"] = self.links.array("target", INT64)
        if self.winners:
            outputs["winners"] = self.links.array("target", self.number_element)
        if self.counts:
            outputs["counts"] = self.links.array("target", self.count_element, per_row=not self.skipna)
        return outputs

    @property
    def updates(self) -> bool:
        return self.accumulates

    def result_order(self, order: Order) -> Order:
        return self.links.target_order(order)

    def batched(self, count: int) -> Self:
        return replace(self, links=self.links.batched(count))

    @property
    def differentiable(self) -> tuple[str, ...]:
        """Here "out" stands for the old contents of `out`."""
        return ("x", *["weights"] * (self.weights is not None), *["out"] * self.accumulates, *self._means)

    @property
    def _has_rivals(self) -> bool:
        """Whether a link can lose to another, or to the old contents."""
        return self.selects and (self.accumulates or not isinstance(self.links.target, Own))

    def recording(self, names: Collection[str]) -> Self:
        self._refuse_second_derivatives(names)
        return replace(self, winners=self._has_rivals, counts=self.op == "mean")

    def _saved(self, name: str) -> dict[str, Share]:
        """The shares of this fold's derivatives for one operand, by the operand that each is read from."""
        if self._has_rivals:
            return {"winners": Share("winners", "target", self.number_element)}
        saved: dict[str, Share] = {share.name: share for share in self.shares}
        if self.skipna:
            saved["x"] = Share("numbers", "source", self.source)
        if self.op == "mean":
            saved["counts"] = Share("counts", "target", self.count_element, per_row=not self.skipna)
        if name == "weights" and self.divisor == "weights":  # a weight pulls the mean towards its row
            if not self.result.is_float:
                raise TypeError(f"a mean in {self.result} has no gradient for its weights. Use a float out.")
            saved["out"] = Share("means", "target", self.result)
        return saved

    def _linear(self, name: str, source: Element, result: Element, weights: Element | None) -> Fold:
        """The sum that this fold amounts to for one operand, once its winners and counts are known."""
        shares = (*self._saved(name).values(),)
        return Fold(self.links, "sum", source, result, weights, self.scale, shares=shares)

    def _sources(self, name: str, *first: str) -> tuple[str, ...]:
        return (*first, *self.links.inputs, *self._saved(name))

    def _through_old_contents(self, seed: Element) -> Step:
        same_rows = replace(self.links, shape=self.links.row_shape("target"), source=Own(), target=Own())
        kept = (Share("kept", "target", self.number_element),) * self.selects
        problem = Fold(same_rows, "sum", seed, _real(self.result, seed), shares=kept)
        return Step(problem, (SEED, *["winners"] * self.selects))

    def gradient(self, name: str, seed: Element) -> Step:
        if name == "out":
            return self._through_old_contents(seed)
        if name == "weights":
            assert self.weights is not None
            shares = (*self._saved(name).values(),)
            problem = Dot(self.links, self.source, seed, _real(self.weights, seed), self.scale, shares)
            return Step(problem, self._sources(name, "x", SEED))
        backward = self._linear(name, seed, _real(self.source, seed), self.weights).reversed()
        weights = ["weights"] * (self.weights is not None)
        return Step(backward, (SEED, *weights, *backward.links.inputs, *self._saved(name)))

    def tangent(self, name: str, seed: Element) -> Step:
        if name == "out":
            return self._through_old_contents(seed)
        result = _real(self.result, seed)
        if name == "weights":
            return Step(self._linear(name, self.source, result, seed), self._sources(name, "x", SEED))
        weights = ["weights"] * (self.weights is not None)
        return Step(self._linear(name, seed, result, self.weights), self._sources(name, SEED, *weights))

    def reversed(self) -> Self:
        """A sum along the same links in the other direction."""
        shares = tuple(share.reversed() for share in self.shares)
        return replace(self, links=self.links.reversed(), shares=shares)


@dataclass(frozen=True)
class Dot(TableProblem):
    """out[i] is `scale` times the inner product of x's row and y's row at the two ends of link i.

    This is the gradient of a fold's weights. A link that does not exist gives 0.
    """

    links: Links = field()
    source: Element
    target: Element
    result: Element
    scale: float = 1
    shares: tuple[Share, ...] = ()

    @property
    def arithmetic(self) -> Element:
        return work_element(self.source, self.target, self.result, *self._total_weights)

    @property
    def sides(self) -> dict[str, Side]:
        sides: dict[str, Side] = {"x": "source", "y": "target"}
        return sides | super().sides

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        rows = {"x": self.links.array("source", self.source), "y": self.links.array("target", self.target)}
        return rows | self._routing

    @property
    def outputs(self) -> dict[str, ArraySpec]:
        return {"out": self.links.per_link(self.result)}

    def result_order(self, order: Order) -> None:
        return None

    def batched(self, count: int) -> Self:
        return replace(self, links=self.links.batched(count))

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ("x", "y", *self._means)

    def recording(self, names: Collection[str]) -> Self:
        self._refuse_second_derivatives(names)
        return self

    def gradient(self, name: str, seed: Element) -> Step:
        other, source, own = (
            ("x", self.source, self.target) if name == "y" else ("y", self.target, self.source)
        )
        problem = Fold(self.links, "sum", source, _real(own, seed), seed, self.scale, shares=self.shares)
        if name == "x":
            problem = problem.reversed()
        return Step(problem, (other, SEED, *problem._routing))

    def tangent(self, name: str, seed: Element) -> Step:
        if name == "x":
            return Step(replace(self, source=seed), (SEED, "y", *self._routing))
        return Step(replace(self, target=seed), ("x", SEED, *self._routing))


def _real(element: Element, seed: Element) -> Element:
    """The type of a derivative that lines up with an array of `element`."""
    return element if element.is_float else mean_element(seed)
