"""What happens at each tap and at each output of a window, whatever loops a back end puts around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from poolkit.formulas import elementary
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, I64, Emitter, Kind, Value, storage
from poolkit.formulas.integers import long_to_float, long_to_integer
from poolkit.formulas.post import apply_post
from poolkit.formulas.recipe import Numbers, Recipe
from poolkit.formulas.reductions import Counted, Extremum, LongTotal, Norm, Reduction, State, is_nan
from poolkit.spec.axis import Edge
from poolkit.spec.elements import BOOL, FLOAT64
from poolkit.spec.post import SIGNATURES

Reader = Callable[[str], Value]  # loads the named operand at the current place, as it is stored


def both(a: Value | None, b: Value | None) -> Value | None:
    """`a & b`, where None stands for true."""
    return b if a is None else a if b is None else a & b


def source_position(k: Emitter, edge: Edge, position: Value, size: Value) -> Value:
    """The element that a signed position, on the data or any distance off it, stands for under `edge`."""
    if edge in ("omit", "nearest"):
        return k.minimum(k.maximum(position, 0), size - 1)
    period = size if edge == "wrap" else size * 2 if edge == "reflect" else k.maximum(size * 2 - 2, 1)
    phase = position % period
    phase = k.select(phase < 0, phase + period, phase)
    return phase if edge == "wrap" else k.select(phase < size, phase, period - phase - int(edge == "reflect"))


def is_unmasked(k: Emitter, recipe: Recipe, read: Reader) -> Value | None:
    """Whether `where` and `skipna` let an element through; None if there is neither."""
    present = read("where").ne(0) if recipe.where else None
    return both(present, ~is_nan(read("x"), recipe.source) if recipe.skipna else None)


def lift_tap(
    k: Emitter, recipe: Recipe, numbers: Numbers, reduction: Reduction, read: Reader, position: Value | None
) -> State:
    """The state of one tap that geometry says is present. `position` is its tap number, if one is tracked."""
    x = read("x")
    present = is_unmasked(k, recipe, lambda name: x if name == "x" else read(name))
    if recipe.source == BOOL:
        x = k.minimum(x, 1)  # any non-zero byte is true
    if recipe.beyond:
        threshold = numbers["beyond"]
        beats = widen(k, x, recipe.source, recipe.comparable_kind) > threshold
        if recipe.beyond == "first":
            x = k.select(beats, x, narrow(k, threshold, recipe.source))
        else:
            present = both(present, beats)
    state = reduction.lift(k, x, position)
    return state if present is None else reduction.only(k, present, state)


def finish_window(
    k: Emitter,
    recipe: Recipe,
    numbers: Numbers,
    reduction: Reduction,
    state: State,
    *,
    read: Reader,
    taps: Callable[[str], Value],
    locate: Callable[[Value], Value],
) -> dict[str, Value]:
    """The values to store, by output name.

    `read` gives post0, post1, ... and the old "out". `taps` counts, in `recipe.count_kind`, the taps that
    geometry calls "valid", "padded" or "window". `locate` turns a tap number into a flat position of any
    integer kind; see `tap_numbers`. Each is called only if it is needed.
    """
    count = None
    if isinstance(reduction, Counted):
        count, state, reduction = state[0], state[1:], reduction.inner
    elif recipe.needs_count:
        count = taps("valid")
    is_short = count <= numbers["fewest"] if count is not None and recipe.has_short_windows else None
    divisor = None
    if recipe.divisor in ("integer", "number"):
        divisor = numbers["divisor"]
    elif recipe.divisor:
        divisor = count if recipe.divisor == "valid" else taps(recipe.divisor)

    if recipe.post:
        x = _value(k, recipe, reduction, state, divisor).to(recipe.work)
        if is_short is not None:
            x = k.select(is_short, numbers["fill"].to(x.kind), x)
        out = narrow(k, _apply_post_ops(k, recipe, numbers, x, read), recipe.result)
    else:
        out = _stored_value(k, recipe, reduction, state, divisor)
        if is_short is not None:
            fill = numbers["fill"]
            out = k.select(is_short, narrow(k, fill, recipe.result) if recipe.result.is_float else fill, out)

    outputs = {"out": out}
    if recipe.slopes:
        outputs["scales"], outputs["slopes"] = _scale_and_slope(k, recipe, reduction, state)
    if recipe.counts and count is not None:
        outputs["counts"] = count.to(storage(recipe.counts))
    for name, element in (("indices", recipe.indices), ("codes", recipe.codes)):
        if element:
            winner = (locate(k.maximum(state[-1], 0)) if name == "indices" else state[-1]).to(
                storage(element)
            )
            none = 0 if recipe.beyond in ("zero", "first") else -1
            outputs[name] = winner if is_short is None else k.select(is_short, none, winner)
    return outputs


def tap_numbers(k: Emitter, recipe: Recipe, code: Value, windows: Sequence[Value], kind: Kind) -> list[Value]:
    """A row-major tap number split into one for each axis, given the axes' windows in `kind`."""
    rest, numbers = code.to(kind), []
    for window in reversed(windows[1:]):
        if recipe.most_taps < 2**31:
            # Vector units divide only floats; with the half added, the quotient is never off by one.
            real = F32 if recipe.most_taps < 2**19 else F64
            quotient = ((rest.to(real) + 0.5) * (1 / window.to(real))).to(kind)
        else:
            quotient = rest // window
        numbers.append(rest - quotient * window)
        rest = quotient
    return [rest, *reversed(numbers)][: len(windows)]


def _stored_value(
    k: Emitter, recipe: Recipe, reduction: Reduction, state: State, divisor: Value | None
) -> Value:
    if isinstance(reduction, Extremum) and recipe.source == recipe.result:
        return state[0]
    if isinstance(reduction, LongTotal) and not recipe.result.is_float and recipe.divisor != "number":
        whole = None if divisor is None else k.maximum(divisor.to(I64), 1)
        return long_to_integer(k, state, whole, recipe.result)
    return narrow(k, _value(k, recipe, reduction, state, divisor), recipe.result)


def _value(k: Emitter, recipe: Recipe, reduction: Reduction, state: State, divisor: Value | None) -> Value:
    """A window's result in whichever kind holds it without a further rounding."""
    if isinstance(reduction, Extremum):
        return widen(k, state[0], recipe.source, recipe.comparable_kind)
    if isinstance(reduction, Norm):
        return reduction.value(k, state)
    total = state[0]
    if isinstance(reduction, LongTotal):
        whole = None if divisor is None or divisor.kind.is_float else k.maximum(divisor.to(I64), 1)
        total = long_to_float(k, state, whole, FLOAT64 if recipe.post else recipe.result)
        divisor = divisor if whole is None else None
    if recipe.power == 2:
        return k.call("sqrt", total)
    if recipe.power:
        return elementary.power(k, total, k.constant(1 / recipe.power, F64))
    if divisor is None:
        return total
    if not total.kind.is_float:
        # Small sums divide in float32 with no wrong rounding, provided that the divisor is small too.
        is_small = recipe.largest_sum < 2**22 and recipe.divisor not in ("integer", "number")
        rounds_twice = recipe.result.is_narrow_float and not recipe.post
        total = total.to(recipe.work if is_small and not rounds_twice else F64)
    return total / divisor.to(total.kind)


def _scale_and_slope(k: Emitter, recipe: Recipe, reduction: Reduction, state: State) -> tuple[Value, Value]:
    """What a norm's derivatives need of a window; see `PoolDerivative`."""
    assert recipe.slopes
    kind = storage(recipe.slopes)
    if isinstance(reduction, Norm):
        return state[0].to(kind), reduction.slope(k, state).to(kind)
    if not recipe.power:  # at p = 1 every share is whole
        return k.constant(1, kind), k.constant(1, kind)
    # A plain sum of powers knows no largest magnitude. The norm serves, and the slope undoes its rounding.
    norm = _value(k, recipe, reduction, state, None)
    scale = k.minimum(norm, recipe.slopes.highest).to(kind)
    return scale, _whole_power(scale.to(F64) / norm, recipe.power - 1).to(kind)


def _whole_power(x: Value, power: int) -> Value:
    return math.prod([x] * (power - 1), start=x)


def _apply_post_ops(k: Emitter, recipe: Recipe, numbers: Numbers, x: Value, read: Reader) -> Value:
    arrays = iter(enumerate(recipe.post_elements))
    for step, name in enumerate(recipe.post):
        constant_names, roles = SIGNATURES[name]
        constants = [numbers[f"post{step}.{number}"] for number in range(len(constant_names))]
        operands = [widen(k, read("out"), recipe.result, x.kind)] if name == "accumulate" else []
        for role, (number, element) in zip(roles, arrays, strict=False):
            # In float32, a tiny float64 `keep` would count as zero.
            kind = F64 if role == "keep" and element.size == 8 else x.kind
            operands.append(widen(k, read(f"post{number}"), element, kind))
        x = apply_post(k, name, x, constants, operands)
    return x


def is_winner(code: Value, tap: Value) -> Value:
    """Whether a stored code names this tap, given in any integer kind wide enough to number the taps."""
    if code.kind.bits > tap.kind.bits:
        return code.eq(tap.to(code.kind))
    return code.to(tap.kind).eq(tap)


def output_divisor(
    k: Emitter, recipe: Recipe, numbers: Numbers, kind: Kind, read: Reader, taps: Callable[[str], Value]
) -> tuple[Value | None, Value | None]:
    """For the derivatives of sums, averages and norms: an output's divisor in the float `kind` (None for 1),
    and whether it is tied to its taps at all (None for true). `read` gives "counts"; `taps` is as above."""

    def count() -> Value:
        return read("counts").to(recipe.count_kind) if recipe.counts and recipe.is_masked else taps("valid")

    is_tied = count() > numbers["fewest"] if recipe.has_short_windows else None
    if recipe.divisor in ("integer", "number"):
        return numbers["divisor"].to(kind), is_tied
    if recipe.divisor:
        return (count() if recipe.divisor == "valid" else taps(recipe.divisor)).to(kind), is_tied
    return None, is_tied


def norm_share(k: Emitter, recipe: Recipe, numbers: Numbers, x: Value, read: Reader) -> Value:
    """The derivative of a norm by one of its elements, in that float's kind. It is 0 at 0.

    `read` gives the window's "scales" and "slopes" or, where there are none, its "out".
    """
    scale = read("scales").to(x.kind) if recipe.slopes else widen(k, read("out"), recipe.result, x.kind)
    ratio = abs(x) / scale
    if recipe.exponent == 1:
        ratio = k.select(x.is_nan(), x, 1)
    elif recipe.power:
        ratio = _whole_power(ratio, recipe.power - 1)
    elif recipe.exponent is None:
        ratio = elementary.power(k, ratio, (numbers["p"] - 1).to(x.kind))
    elif recipe.exponent != 2:
        ratio = k.select(ratio < 1, 0, ratio)
    if recipe.slopes:
        ratio *= read("slopes").to(x.kind)
    return k.select(x.eq(0) | scale.eq(0), 0, k.select(x < 0, -ratio, ratio))
