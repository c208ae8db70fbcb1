"""What problems, schedules and frameworks may ask of a reduction, so that none of them knows one by name.

The reductions themselves are the subclasses in `formulas`, which add the arithmetic that kernels emit.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from numpy.typing import NDArray

from poolkit.spec.dtypes import FLOAT64, DType, mean_dtype

if TYPE_CHECKING:
    from poolkit.spec.window import Pool

Use = Literal["window", "table"]
# The result over a stretch of each window: "out", "counts", and any records.
Partial = Mapping[str, NDArray[Any]]


class ReductionTraits:
    """The defaults promise nothing, so they are right for any monoid. Defining a subclass registers it."""

    window_op: ClassVar[str]  # its name in a Pool, if windows have it
    table_op: ClassVar[str]  # and in a GatherScatter
    parameters: ClassVar[tuple[str, ...]] = ()  # the fields of Pool that its kernels take at run time
    is_monoid: ClassVar[bool] = True  # if not, kernels that merge states decline it
    selects: ClassVar[bool] = False  # the result is one of the elements, whose share is 1
    overwrites: ClassVar[bool] = False  # that element is the last; or else an extreme,
    largest: ClassVar[bool] = False  # and this says which
    interpolates: ClassVar[bool] = False  # the result lies between two elements, whose tap numbers it records
    has_derivative: ClassVar[bool] = True
    is_linear: ClassVar[bool] = False  # the result is the sum of the elements, perhaps divided
    shares_vary: ClassVar[bool] = True  # derivatives read the elements, as neither of those two kinds do
    is_curved: ClassVar[bool] = True  # where shares vary, they do so with x, and not with weights alone
    divides: ClassVar[bool] = False  # by the problem's `divisor`
    needs_count: ClassVar[bool] = False  # its last step reads the number of elements
    zero_is_neutral: ClassVar[bool] = False  # an absent tap may be read as an element of 0
    has_empty_value: ClassVar[bool] = False  # so min_count may be 0
    fills_nan: ClassVar[bool] = False  # a short window's float result is NaN, and not 0
    heavy_parts: ClassVar[int] = 2  # the 64-bit parts of a state that is too costly to unroll; else 0
    table_signature: ClassVar[Any] = None  # for a table statistic, the class that has its arithmetic
    spelled_out: ClassVar[str] = "sums"  # how to write it so that it has second derivatives

    def __init_subclass__(cls) -> None:
        for use, known in REDUCTIONS.items():
            if name := vars(cls).get(f"{use}_op"):
                known[name] = cls

    @classmethod
    def result_dtype(cls, source: DType) -> DType:
        return mean_dtype(source)

    @classmethod
    def default_fill(cls, result: DType) -> float:
        """For short windows, unless missing data call for NaN."""
        return math.nan if cls.fills_nan and result.is_float else 0

    @classmethod
    def records(cls, source: DType, work: DType) -> dict[str, DType]:
        """The outputs beside the result that derivatives read. With none, they read the result."""
        return {}

    @classmethod
    def table_records(cls, source: DType, work: DType, number: DType) -> dict[str, DType]:
        """As `records`, for a table statistic. `number` is the type of link numbers."""
        return {}

    @classmethod
    def needs_records(cls, pool: Pool) -> bool:
        return bool(cls.records(pool.source, pool.result))

    @classmethod
    def partial(cls, pool: Pool) -> dict[str, Any]:
        """The fields that differ in the Pool of a stretch, beside its float64 result and its fill."""
        return {"record_dtype": FLOAT64} if cls.records(pool.source, FLOAT64) else {}

    @classmethod
    def combine(cls, pool: Pool, a: Partial, b: Partial) -> Partial:
        """Two stretches as one, less the counts. Selections and sums need none: tables share theirs."""
        raise NotImplementedError(f"{pool.op}_pool needs each window in one chunk. Rechunk the array.")

    @classmethod
    def conclude(cls, pool: Pool, whole: Partial) -> Partial:
        """The unrounded "out", and any records, once all stretches are combined."""
        return whole


REDUCTIONS: dict[Use, dict[str, type[ReductionTraits]]] = {"window": {}, "table": {}}


def reduction_named(name: str, use: Use) -> type[ReductionTraits]:
    if name not in REDUCTIONS[use]:
        raise ValueError(f"there is no {use} reduction {name!r}. Choose from: {', '.join(REDUCTIONS[use])}.")
    return REDUCTIONS[use][name]
