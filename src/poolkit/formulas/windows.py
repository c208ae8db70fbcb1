"""What happens at each tap and at each output of a window, whatever loops a back end puts around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from poolkit.formulas.catalog import Folded
from poolkit.formulas.convert import narrow, widen
from poolkit.formulas.emitter import F32, F64, U8, Emitter, ScalarType, Value, storage
from poolkit.formulas.monoids import Counted, Monoid, State, is_nan
from poolkit.formulas.post import apply_post
from poolkit.formulas.signature import Arguments, WindowSignature
from poolkit.spec.axis import Edge
from poolkit.spec.dtypes import BOOL, DType
from poolkit.spec.post import SIGNATURES

Reader = Callable[[str], Value]  # loads the named operand at the current place, as it is stored


def both(a: Value | None, b: Value | None) -> Value | None:
    """`a & b`, where None stands for true."""
    return b if a is None else a if b is None else a & b


def source_position(k: Emitter, edge: Edge, position: Value, size: Value) -> Value:
    """The element that a signed position, on the data or any distance off it, stands for under `edge`."""
    if edge in ("omit", "constant", "nearest"):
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
    reduction: Monoid,
    read: Reader,
    position: Value | None,
    *,
    is_padding: bool = False,
) -> State:
    """The state of one tap that geometry says is present. `position` is its tap number, if one is tracked."""
    x = read("x")
    present = is_unmasked(k, signature, lambda name: x if name == "x" else read(name))
    if signature.source == BOOL:
        x = k.minimum(x, 1)  # any non-zero byte is true
    if signature.no_winner:
        threshold = arguments["threshold"]
        beats = widen(k, x, signature.source, threshold.type) > threshold
        if signature.no_winner == "first":
            x = k.select(beats, x, narrow(k, threshold, signature.source))
        else:
            present = both(present, beats)
    state = reduction.lift(k, x, position)
    state = state if is_padding else signature.formula.weighed(k, state, read)
    return state if present is None else reduction.only(k, present, state)


def padding_element(k: Emitter, signature: WindowSignature, arguments: Arguments) -> Value:
    """What constant padding holds, as an element is stored."""
    return stored_argument(k, arguments["cval"], signature.source)


def stored_argument(k: Emitter, argument: Value, dtype: DType) -> Value:
    """Kernels take any float as a float64, and an integer in its own type."""
    return narrow(k, argument, dtype) if dtype.is_float else argument


def lift_padding(
    k: Emitter, signature: WindowSignature, arguments: Arguments, reduction: Monoid, position: Value | None
) -> State:
    """The state of one tap on constant padding, which has no mask or weight."""
    operands = {"x": padding_element(k, signature, arguments), "where": k.constant(1, U8)}
    return lift_tap(k, signature, arguments, reduction, operands.__getitem__, position, is_padding=True)


def with_padding(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    reduction: Monoid,
    state: State,
    taps: Callable[[str], Value],
) -> State:
    """The state of a window whose loops stepped over constant padding, with that padding merged in last.

    So it loses every tie, and this cannot serve where a winner is reported.
    """
    if not signature.has_cval:
        return state
    copies = taps("valid") - taps("read")
    one = lift_padding(k, signature, arguments, reduction, k.constant(0, state[-1].type))
    padding = reduction.only(k, copies > 0, reduction.repeated(k, one, copies))
    return reduction.merge(k, state, tuple(new.to(old.type) for new, old in zip(padding, state, strict=True)))


def finish_window(
    k: Emitter,
    signature: WindowSignature,
    arguments: Arguments,
    reduction: Monoid | None,
    state: State,
    *,
    read: Reader,
    taps: Callable[[str], Value],
    locate: Callable[[Value], Value],
    on_padding: Callable[[Value], Value] | None = None,
) -> dict[str, Value]:
    """The values to store, by output name.

    `read` gives post0, post1, ... and the old "out". `taps` counts, in `signature.count_type`, the taps that
    geometry calls "valid", "padded" or "window". `locate` turns a tap number into a flat position of any
    integer type; see `tap_numbers`. `on_padding` tells whether a tap number lies on constant padding. Each is
    called only if it is needed.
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

    window = Folded(signature, arguments, reduction, state, count, divisor)
    if is_short is not None and (is_empty := signature.formula.is_empty(window)) is not None:
        is_short |= is_empty
    if signature.post:
        x = signature.formula.value(k, window).to(signature.work)
        if is_short is not None:
            x = k.select(is_short, arguments["fill"].to(x.type), x)
        out = narrow(k, _apply_post_ops(k, signature, arguments, x, read), signature.result)
    else:
        out = signature.formula.stored_value(k, window)
        if is_short is not None:
            out = k.select(is_short, stored_argument(k, arguments["fill"], signature.result), out)

    outputs = {"out": out}
    if signature.record_dtype:
        outputs |= signature.formula.record(k, window)
    if signature.counts and count is not None:
        outputs["counts"] = count.to(storage(signature.counts))
    for name, dtype in (("indices", signature.indices), ("argmax", signature.argmax)):
        if dtype:
            winner = (locate(k.maximum(state[-1], 0)) if name == "indices" else state[-1]).to(storage(dtype))
            none = 0 if signature.no_winner in ("zero", "first") else -1
            if signature.has_cval and on_padding:
                winner = k.select(on_padding(k.maximum(state[-1], 0)), none, winner)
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


def winner_terms(signature: WindowSignature, term: Value, read: Reader) -> list[tuple[Value, Value]]:
    """Where a signature `has_winners`: each one's tap number as it is stored, and its part of `term`."""
    if signature.selects:
        return [(read("argmax"), term)]
    fraction = read("fractions").to(term.type)
    return [(read("argmax"), term * (1 - fraction)), (read("upper"), term * fraction)]


def apply_divisor(
    signature: WindowSignature, arguments: Arguments, term: Value, read: Reader, taps: Callable[[str], Value]
) -> tuple[Value, Value | None]:
    """An output's part in a derivative: the float `term` over its divisor, and whether it is tied to its taps
    at all (None for true). `read` gives "counts"; `taps` is as above."""
    if signature.has_winners:
        return term, None

    def count() -> Value:
        is_saved = signature.counts and (signature.is_masked or signature.has_footprint)
        return read("counts").to(signature.count_type) if is_saved else taps("valid")

    is_tied = count() > arguments["fewest"] if signature.has_short_windows else None
    if signature.divisor in ("integer", "number"):
        term /= arguments["divisor"].to(term.type)
    elif signature.divisor:
        term /= (count() if signature.divisor == "valid" else taps(signature.divisor)).to(term.type)
    return term, is_tied


def apply_share(
    k: Emitter, signature: WindowSignature, arguments: Arguments, term: Value, read: Reader
) -> Value:
    """A tap's part in a derivative. `read` gives its element "x", and what its window saved."""
    formula = signature.formula
    return formula.shared(k, signature, arguments, term, read) if formula.shares_vary else term


def tangent_term(
    k: Emitter, signature: WindowSignature, arguments: Arguments, dx: Value, read: Reader, tap: Value | None
) -> tuple[Value, Value | None]:
    """What a tap adds to its window's tangent, and whether it does (None for true)."""
    if signature.has_winners:
        assert tap is not None
        (winner, term), *others = winner_terms(signature, dx, read)
        is_tied = is_winner(winner, tap)
        for winner, own in others:
            term, is_tied = k.select(is_winner(winner, tap), own, term), is_tied | is_winner(winner, tap)
        return term, is_tied
    return apply_share(k, signature, arguments, dx, read), is_unmasked(k, signature, read)
