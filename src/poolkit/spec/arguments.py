"""Checks that turn the geometric arguments of a pooling call into a Geometry."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from poolkit.spec.axis import Axis, Edge
from poolkit.spec.footprint import Footprint
from poolkit.spec.geometry import Geometry
from poolkit.spec.problem import Shape
from poolkit.spec.sizes import ceil_div

Integers = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

MOST_POOLED_AXES = 16
# Keeps every position, and every product of two of them that a kernel forms, within 64 bits.
LONGEST_REACH = 2**40
MOST_TAPS = 2**56
WIDEST_REPEAT = 2**16  # past the axis's own length; a gradient visits every copy of an element
MOST_REPEATS = 2**26  # the same for all axes together, whose costs multiply
PADDING_NAMES = ("valid", "same", "same_lower", "causal")


def integer(value: Any, argument: str, least: int | None = None) -> int:
    is_array = getattr(value, "ndim", 0) > 0
    if isinstance(value, bool | np.bool_) or is_array or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}.")
    number = operator.index(value)
    if least is not None and not least <= number <= LONGEST_REACH:
        raise ValueError(f"{argument} must be at least {least} and at most 2**40, not {number}.")
    return number


def check_constant(value: Any, argument: str) -> None:
    """Refuse a 0-d array that is more than a number: its mask, unit or derivative would be lost."""
    if np.any(getattr(value, "mask", False)) or hasattr(value, "unit") or hasattr(value, "units"):
        raise TypeError(f"{argument} is {value!r}, whose mask or unit would be lost. Pass a bare number.")
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor):
        has_tangent = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
        varies = has_tangent or (value.requires_grad and torch.is_grad_enabled())
    else:
        varies = jax and isinstance(value, jax.core.Tracer)
    if varies:
        raise TypeError(f"{argument} is a constant, so it cannot be traced or learnt. Pass a Python number.")


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def per_axis(value: Any, argument: str, count: int) -> list[Any]:
    if not is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{argument}={value!r} has {len(value)} entries for {count} pooled axes. "
            "Give one for each, or a single value for all."
        )
    return list(value)


def lengths(value: Any, argument: str, count: int, least: int = 1) -> list[int]:
    entries = per_axis(value, argument, count)
    return [entry if is_symbolic(entry) else integer(entry, argument, least) for entry in entries]


def is_symbolic(size: Any) -> bool:
    """Whether PyTorch is tracing this size. Comparing it with a limit would constrain the symbol."""
    return type(size).__name__ == "SymInt"


def pooled_axes(axes: Any, sizes: Any, argument: str, shape: Shape) -> list[int]:
    """The axes, from 0 and in the caller's order. Without them, `sizes` says how many trail."""
    rank = len(shape)
    if axes is None:
        if sizes is None:
            raise ValueError(f"give {argument}, or axes to pool the whole of, such as axes=(-2, -1).")
        if not is_sequence(sizes) and rank != 1:
            raise ValueError(
                f"{argument}={sizes!r} is ambiguous for an array of shape {shape}. Write {argument}="
                f"({sizes},) for the last axis or {argument}=({sizes}, {sizes}) for the last two, "
                "or give axes."
            )
        count = len(sizes) if is_sequence(sizes) else 1
        if count > rank:
            raise ValueError(f"{argument}={sizes!r} has more entries than shape {shape} has axes. Drop some.")
        axes = range(rank - count, rank)
    numbers = [integer(axis, "axes") for axis in (axes if is_sequence(axes) else [axes])]
    for number in numbers:
        if not -rank <= number < rank:
            raise np.exceptions.AxisError(
                f"axes holds {number}, but an array of shape {shape} has axes {-rank} to {rank - 1}."
            )
    numbers = [number % rank for number in numbers]
    if len(set(numbers)) != len(numbers):
        raise ValueError(f"axes={axes!r} names an axis twice. Name each once.")
    if len(numbers) > MOST_POOLED_AXES:
        raise ValueError(f"axes has {len(numbers)} entries; the limit is {MOST_POOLED_AXES}. Pool in steps.")
    return numbers


def sliding_geometry(
    shape: Shape,
    window: Integers | None,
    *,
    footprint: Any = None,
    axes: Integers | None = None,
    stride: Integers | None = None,
    dilation: Integers = 1,
    padding: Padding = 0,
    edge: str | Sequence[str] = "omit",
    ceil_mode: bool = False,
    keepdims: bool = True,
) -> Geometry:
    if footprint is not None:
        footprint = checked_footprint(footprint, window, axes, shape)
        window = footprint.shape
    numbers = pooled_axes(axes, window, "window", shape)
    count = len(numbers)
    dilations = lengths(dilation, "dilation", count)
    edges = [_edge(choice) for choice in per_axis(edge, "edge", count)]
    pads = _padding(padding, count, stride)
    if window is None:
        if stride is not None or any(d != 1 for d in dilations) or any(pad != (0, 0) for pad in pads):
            raise ValueError("stride, dilation and padding need a window. Give one, or leave them out.")
        return checked_geometry(shape, {number: Axis.whole(shape[number]) for number in numbers}, keepdims)
    if not keepdims:
        raise ValueError(f"keepdims=False needs window=None, not {window!r}. Squeeze the result instead.")
    windows = lengths(window, "window", count)
    strides = windows if stride is None else lengths(stride, "stride", count)
    found = {}
    for number, taps, step, gap, pad, mode in zip(
        numbers, windows, strides, dilations, pads, edges, strict=True
    ):
        size, extent = shape[number], (taps - 1) * gap + 1
        if not is_symbolic(extent) and extent > LONGEST_REACH:
            raise ValueError(f"window {taps} with dilation {gap} spans more than 2**40 cells. Shrink one.")
        if isinstance(pad, str) and size == 0:
            found[number] = Axis(0, taps, step, 0, gap)
            continue
        before, after = _named_padding(pad, size, extent, step) if isinstance(pad, str) else pad
        rounds_up = bool(ceil_mode) and not isinstance(pad, str)  # a named padding fixes the output count
        found[number] = Axis.sliding(
            size, taps, step, dilation=gap, before=before, after=after, edge=mode, ceil_mode=rounds_up
        )
        if found[number].outputs < 1:
            spread = f" (spanning {extent} with dilation {gap})" if gap > 1 else ""
            raise ValueError(
                f"window {taps}{spread} does not fit axis {number} of an array of shape {shape}.\n"
                'Pad it (padding="same"), keep partial windows (ceil_mode=True), or choose other axes.'
            )
        if mode != "omit" and max(before, after) > size + WIDEST_REPEAT:
            raise ValueError(
                f"padding {(before, after)} is too wide for edge={mode!r}: the limit is the axis's length, "
                f'{size}, plus 2**16. Use less padding, or edge="omit".'
            )
        if size == 0 and found[number].repeats:
            raise ValueError(f'edge={mode!r} has nothing to repeat on the empty axis {number}. Use "omit".')
    _check_repeats([axis for axis in found.values() if axis.edge != "omit"])
    geometry = checked_geometry(shape, found, True)
    if footprint is None or footprint.count == geometry.taps:
        return geometry
    return replace(geometry, footprint=Footprint.of(footprint.mask.transpose(np.argsort(numbers))))


def checked_footprint(footprint: Any, window: Any, axes: Any, shape: Shape) -> Footprint:
    if window is not None:
        raise ValueError(f"footprint takes the place of window={window!r}. Give one or the other.")
    if not isinstance(footprint, Footprint):
        try:
            mask = np.ma.filled(footprint, False) if hasattr(footprint, "filled") else np.asarray(footprint)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                "footprint is a setting, so it cannot be traced, ragged or on a device. Pass a NumPy array."
            ) from error
        if mask.dtype != bool and mask.size:
            raise TypeError(f"footprint must be a bool array, not {mask.dtype}. Pass footprint != 0.")
        footprint = Footprint.of(mask)
    rank = len(footprint.shape)
    if not footprint.count:
        raise ValueError(f"footprint of shape {footprint.shape} is empty. Set at least one tap to True.")
    if axes is None and not 0 < rank <= len(shape):
        raise ValueError(
            f"footprint has {rank} axes, and the array has shape {shape}. Give it one for each axis to pool."
        )
    if axes is not None and rank != (len(axes) if is_sequence(axes) else 1):
        raise ValueError(f"footprint has {rank} axes for axes={axes!r}. Give it one for each of them.")
    return footprint  # type: ignore[no-any-return]


def _check_repeats(axes: Sequence[Axis]) -> None:
    """Padding that repeats the data is visited cell by cell, so there must not be vastly more of it."""
    excess = [1 + max(axis.before - axis.size, 0) + max(axis.after - axis.size, 0) for axis in axes]
    if len(axes) > 1 and math.prod(excess) > MOST_REPEATS:
        raise ValueError(
            f"padding {[(axis.before, axis.after) for axis in axes]} is too wide for edge={axes[0].edge!r} "
            f"on axes of lengths {[axis.size for axis in axes]}: the cells past those lengths may multiply "
            'to 2**26. Pool one axis at a time, or use less padding or edge="omit".'
        )


def adaptive_geometry(shape: Shape, size: Integers, axes: Integers | None) -> Geometry:
    numbers = pooled_axes(axes, size, "size", shape)
    found = {}
    for number, outputs in zip(numbers, lengths(size, "size", len(numbers)), strict=True):
        if shape[number] == 0:
            raise ValueError(f"axis {number} of shape {shape} is empty, so it has no windows. Pool another.")
        if not is_symbolic(reach := shape[number] * outputs) and reach > 2**62:
            raise ValueError(f"size {outputs} is too large for an axis of {shape[number]}. Ask for fewer.")
        found[number] = Axis.spanning(shape[number], outputs)
    return checked_geometry(shape, found, True)


def checked_geometry(shape: Shape, found: dict[int, Axis], keepdims: bool) -> Geometry:
    axes = tuple(sorted(found))
    geometry = Geometry(shape, axes, tuple(found[number] for number in axes), bool(keepdims))
    if not is_symbolic(geometry.taps) and geometry.taps > MOST_TAPS:
        raise ValueError(f"window has {geometry.taps} taps; the limit is 2**56. Use a smaller one.")
    return geometry


def _edge(choice: Any) -> Edge:
    for edge in get_args(Edge):
        if isinstance(choice, str) and choice == edge:
            return edge  # type: ignore[no-any-return]
    raise ValueError(f"edge={choice!r} is unknown. Choose from: {', '.join(get_args(Edge))}.")


def _padding(padding: Any, count: int, stride: Any) -> list[tuple[int, int] | str]:
    if isinstance(padding, str):
        if padding not in PADDING_NAMES:
            raise ValueError(f"padding={padding!r} is unknown. Give numbers, or one of {PADDING_NAMES}.")
        if padding == "valid":
            return [(0, 0)] * count
        if stride is None:
            raise ValueError(
                f"padding={padding!r} needs an explicit stride: stride=1 keeps the length, and "
                "stride=window shrinks it."
            )
        return [padding] * count
    if count == 1 and is_sequence(padding) and len(padding) == 2:
        padding = [padding]
    pairs: list[tuple[int, int] | str] = []
    for entry in per_axis(padding, "padding", count):
        if is_sequence(entry) and len(entry) != 2:
            raise ValueError(f"padding holds {entry!r}. Each entry is an integer or a pair (before, after).")
        before, after = lengths(entry, "padding", 2, least=0)
        pairs.append((before, after))
    return pairs


def _named_padding(name: str, size: int, extent: int, stride: int) -> tuple[int, int]:
    if name == "causal":
        return extent - 1, 0
    total = max(0, (ceil_div(size, stride) - 1) * stride + extent - size)
    before = total // 2 if name == "same" else total - total // 2
    return before, total - before
