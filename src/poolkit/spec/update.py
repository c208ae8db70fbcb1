"""An optimiser's step on the rows of a table: a scatter whose last step is a rule rather than an addition."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from poolkit.spec.dtypes import FLOAT32, DType
from poolkit.spec.index_map import Side
from poolkit.spec.problem import ArraySpec
from poolkit.spec.table import GatherScatter


class RuleTraits(NamedTuple):
    state: tuple[str, ...] = ()  # the arrays that it keeps, by PyTorch's names
    constants: tuple[str, ...] = ()  # beside the learning rate
    per_row: bool = False  # the state has one element a row, which depends on the row's whole gradient


RULES = {
    "sgd": RuleTraits(),
    "adagrad": RuleTraits(("sum",), ("eps",)),
    "rowwise_adagrad": RuleTraits(("sum",), ("eps",), per_row=True),
    "adam": RuleTraits(("exp_avg", "exp_avg_sq"), ("eps", "decay1", "decay2")),
}


class Rule(NamedTuple):
    """All of an optimiser that a kernel's code depends on."""

    name: str
    state: DType = FLOAT32
    # The type of an input "rate" that takes the place of the constant `lr`. A replayed CUDA graph keeps its
    # constants, but reads its arrays afresh.
    rate: DType | None = None

    @property
    def traits(self) -> RuleTraits:
        return RULES[self.name]

    @property
    def constants(self) -> tuple[str, ...]:
        return ("lr",) * (self.rate is None) + self.traits.constants


@dataclass(frozen=True)
class Update(GatherScatter):
    """Each row of `out` that has links moves by a rule, as does its state. g is the sum of its links' terms.

        sgd              out -= lr g
        adagrad          sum += g^2; out -= lr g / (sqrt(sum) + eps)
        rowwise_adagrad  the same, with the row's mean of g^2
        adam             exp_avg += decay1 (g - exp_avg); exp_avg_sq += decay2 (g^2 - exp_avg_sq);
                         out -= lr exp_avg / (sqrt(exp_avg_sq) + eps)

    Adam's bias correction is part of `lr`. Ids name the targets, `op` is "sum", and there is no batch.
    """

    accumulates: bool = True
    rule: Rule = field(kw_only=True)
    lr: float = 0.0
    eps: float = 0.0
    decay1: float = 0.0
    decay2: float = 0.0

    @property
    def constants(self) -> dict[str, float]:
        return {name: float(getattr(self, name)) for name in ("scale", *self.rule.constants)}

    @property
    def mutated(self) -> tuple[str, ...]:
        return self.rule.traits.state

    @property
    def rule_inputs(self) -> dict[str, ArraySpec]:
        """Those that the last step alone reads."""
        rule, array = self.rule, self.index_map.array
        inputs = dict.fromkeys(self.mutated, array("target", rule.state, per_row=rule.traits.per_row))
        return inputs | ({"rate": array("target", rule.rate, per_row=True)} if rule.rate else {})

    @property
    def inputs(self) -> dict[str, ArraySpec]:
        return super().inputs | self.rule_inputs

    @property
    def sides(self) -> dict[str, Side]:
        return super().sides | dict.fromkeys(self.rule_inputs, "target")

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ()

    def recording(self, names: Collection[str]) -> Self:
        raise TypeError("an optimiser's step has no derivative.")
