"""What happens at each tap and at each output of a window, whatever loops a back end puts around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from poolkit.formulas import elementary
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, I64, Emitter, ScalarType, Value, storage
from poolkit.formulas.integers import long_to_float, long_to_integer
from poolkit.formulas.post import apply_post
from poolkit.formulas.reductions import Counted, Extremum, LongTotal, Norm, Reduction, State, is_nan
from poolkit.formulas.signature import Arguments, WindowSignature
from poolkit.spec.axis import Edge
from poolkit.spec.dtypes import BOOL, FLOAT64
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


def is_unmasked(k: Emitter, signature: WindowSignature, read: Reader) -> Value | None:
    """Whether `where` and `skipna` let an element through; None if there is neither."""
    present = read("where").ne(0) if signature.where else None
    return both(present, ~is_nan(read("x"), signature.source) if signature.skipna else None)


def lift_tap(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    reduction: Reduction,
    read: Reader,
    position: Value | None,
) -> State:
    """The state of one tap that geometry says is present. `position` is its tap number, if one is tracked."""
    x = read("x")
    present = is_unmasked(k, signature, lambda name: x if name == "x" else read(name))
    if signature.source == BOOL:
        x = k.minimum(x, 1)  # any non-zero byte is true
    if signature.no_winner:
        threshold = arguments["threshold"]
        beats = widen(k, x, signature.source, signature.comparable_type) > threshold
        if signature.no_winner == "first":
            x = k.select(beats, x, narrow(k, threshold, signature.source))
        else:
            present = both(present, beats)
    state = reduction.lift(k, x, position)
    return state if present is None else reduction.only(k, present, state)


def finish_window(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    reduction: Reduction,
    state: State,
    *,
    read: Reader,
    taps: Callable[[str], Value],
    locate: Callable[[Value], Value],
) -> dict[str, Value]:
    """The values to store, by output name.

    `read` gives post0, post1, ... and the old "out". `taps` counts, in `signature.count_type`, the taps that
    geometry calls "valid", "padded" or "window". `locate` turns a tap number into a flat position of any
    integer type; see `tap_numbers`. Each is called only if it is needed.
    """
    count = None
    if isinstance(reduction, Counted):
        count, state, reduction = state[0], state[1:], reduction.inner
    elif signature.needs_count:
        count = taps("valid")
    is_short = count <= arguments["fewest"] if count is not None and signature.has_short_windows else None
    divisor = None
    if signature.divisor in ("integer", "number"):
        divisor = arguments["divisor"]
    elif signature.divisor:
        divisor = count if signature.divisor == "valid" else taps(signature.divisor)

    if signature.post:
        x = _value(k, signature, reduction, state, divisor).to(signature.work)
        if is_short is not None:
            x = k.select(is_short, arguments["fill"].to(x.type), x)
        out = narrow(k, _apply_post_ops(k, signature, arguments, x, read), signature.result)
    else:
        out = _stored_value(k, signature, reduction, state, divisor)
        if is_short is not None:
            fill = arguments["fill"]
            out = k.select(
                is_short, narrow(k, fill, signature.result) if signature.result.is_float else fill, out
            )

    outputs = {"out": out}
    if signature.slopes:
        outputs["scales"], outputs["slopes"] = _scale_and_slope(k, signature, reduction, state)
    if signature.counts and count is not None:
        outputs["counts"] = count.to(storage(signature.counts))
    for name, dtype in (("indices", signature.indices), ("argmax", signature.argmax)):
        if dtype:
            winner = (locate(k.maximum(state[-1], 0)) if name == "indices" else state[-1]).to(storage(dtype))
            none = 0 if signature.no_winner in ("zero", "first") else -1
            outputs[name] = winner if is_short is None else k.select(is_short, none, winner)
    return outputs


def tap_numbers(
    k: Emitter, signature: WindowSignature, tap_number: Value, windows: Sequence[Value], ty: ScalarType
) -> list[Value]:
    """A row-major tap number split into one for each axis, given the axes' windows in `ty`."""
    rest, arguments = tap_number.to(ty), []
    for window in reversed(windows[1:]):
        if signature.most_taps < 2**31:
            # Vector units divide only floats; with the half added, the quotient is never off by one.
            real = F32 if signature.most_taps < 2**19 else F64
            quotient = ((rest.to(real) + 0.5) * (1 / window.to(real))).to(ty)
        else:
            quotient = rest // window
        arguments.append(rest - quotient * window)
        rest = quotient
    return [rest, *reversed(arguments)][: len(windows)]


def _stored_value(
    k: Emitter, signature: WindowSignature, reduction: Reduction, state: State, divisor: Value | None
) -> Value:
    if isinstance(reduction, Extremum) and signature.source == signature.result:
        return state[0]
    if isinstance(reduction, LongTotal) and not signature.result.is_float and signature.divisor != "number":
        whole = None if divisor is None else k.maximum(divisor.to(I64), 1)
        return long_to_integer(k, state, whole, signature.result)
    return narrow(k, _value(k, signature, reduction, state, divisor), signature.result)


def _value(
    k: Emitter, signature: WindowSignature, reduction: Reduction, state: State, divisor: Value | None
) -> Value:
    """A window's result in whichever type holds it without a further rounding."""
    if isinstance(reduction, Extremum):
        return widen(k, state[0], signature.source, signature.comparable_type)
    if isinstance(reduction, Norm):
        return reduction.value(k, state)
    total = state[0]
    if isinstance(reduction, LongTotal):
        whole = None if divisor is None or divisor.type.is_float else k.maximum(divisor.to(I64), 1)
        total = long_to_float(k, state, whole, FLOAT64 if signature.post else signature.result)
        divisor = divisor if whole is None else None
    if signature.power == 2:
        return k.call("sqrt", total)
    if signature.power:
        return elementary.power(k, total, k.constant(1 / signature.power, F64))
    if divisor is None:
        return total
    if not total.type.is_float:
        # Small sums divide in float32 with no wrong rounding, provided that the divisor is small too.
        is_small = signature.largest_sum < 2**22 and signature.divisor not in ("integer", "number")
        rounds_twice = signature.result.is_narrow_float and not signature.post
        total = total.to(signature.work if is_small and not rounds_twice else F64)
    return total / divisor.to(total.type)


def _scale_and_slope(
    k: Emitter, signature: WindowSignature, reduction: Reduction, state: State
) -> tuple[Value, Value]:
    """What a norm's derivatives need of a window; see `PoolDerivative`."""
    assert signature.slopes
    ty = storage(signature.slopes)
    if isinstance(reduction, Norm):
        return state[0].to(ty), reduction.slope(k, state).to(ty)
    if not signature.power:  # at p = 1 every share is whole
        return k.constant(1, ty), k.constant(1, ty)
    # A plain sum of powers knows no largest magnitude. The norm serves, and the slope undoes its rounding.
    norm = _value(k, signature, reduction, state, None)
    scale = k.minimum(norm, signature.slopes.highest).to(ty)
    return scale, _whole_power(scale.to(F64) / norm, signature.power - 1).to(ty)


def _whole_power(x: Value, power: int) -> Value:
    return math.prod([x] * (power - 1), start=x)


def _apply_post_ops(
    k: Emitter, signature: WindowSignature, arguments: Arguments, x: Value, read: Reader
) -> Value:
    arrays = iter(enumerate(signature.post_dtypes))
    for step, name in enumerate(signature.post):
        constant_names, roles = SIGNATURES[name]
        constants = [arguments[f"post{step}.{number}"] for number in range(len(constant_names))]
        operands = [widen(k, read("out"), signature.result, x.type)] if name == "accumulate" else []
        for role, (number, dtype) in zip(roles, arrays, strict=False):
            # In float32, a tiny float64 `keep` would count as zero.
            ty = F64 if role == "keep" and dtype.size == 8 else x.type
            operands.append(widen(k, read(f"post{number}"), dtype, ty))
        x = apply_post(k, name, x, constants, operands)
    return x


def is_winner(tap_number: Value, tap: Value) -> Value:
    """Whether a stored argmax tap names this tap, given in any integer type wide enough to number the
    taps.
    """
    if tap_number.type.bits > tap.type.bits:
        return tap_number.eq(tap.to(tap_number.type))
    return tap_number.to(tap.type).eq(tap)


def output_divisor(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    ty: ScalarType,
    read: Reader,
    taps: Callable[[str], Value],
) -> tuple[Value | None, Value | None]:
    """For the derivatives of sums, averages and norms: an output's divisor in the float `ty` (None for 1),
    and whether it is tied to its taps at all (None for true). `read` gives "counts"; `taps` is as above."""

    def count() -> Value:
        return (
            read("counts").to(signature.count_type)
            if signature.counts and signature.is_masked
            else taps("valid")
        )

    is_tied = count() > arguments["fewest"] if signature.has_short_windows else None
    if signature.divisor in ("integer", "number"):
        return arguments["divisor"].to(ty), is_tied
    if signature.divisor:
        return (count() if signature.divisor == "valid" else taps(signature.divisor)).to(ty), is_tied
    return None, is_tied


def norm_share(k: Emitter, signature: WindowSignature, arguments: Arguments, x: Value, read: Reader) -> Value:
    """The derivative of a norm by one of its elements, in that float's type. It is 0 at 0.

    `read` gives the window's "scales" and "slopes" or, where there are none, its "out".
    """
    scale = read("scales").to(x.type) if signature.slopes else widen(k, read("out"), signature.result, x.type)
    ratio = abs(x) / scale
    if signature.exponent == 1:
        ratio = k.select(x.is_nan(), x, 1)
    elif signature.power:
        ratio = _whole_power(ratio, signature.power - 1)
    elif signature.exponent is None:
        ratio = elementary.power(k, ratio, (arguments["p"] - 1).to(x.type))
    elif signature.exponent != 2:
        ratio = k.select(ratio < 1, 0, ratio)
    if signature.slopes:
        ratio *= read("slopes").to(x.type)
    return k.select(x.eq(0) | scale.eq(0), 0, k.select(x < 0, -ratio, ratio))
