"""ONNX operators as calls to poolkit. The evaluator finds each class by its name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.reference.op_run import OpRun

import poolkit as pk

Array = NDArray[Any]

AUTO_PADDING = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def space_axes(x: Array) -> tuple[int, ...]:
    if x.ndim < 3:
        raise ValueError(f"ONNX pools (batch, channels, *space), but the input has shape {x.shape}.")
    return tuple(range(2, x.ndim))


def padding_pairs(pads: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """ONNX lists every axis's start, then every axis's end."""
    if not pads:
        return [(0, 0)] * rank
    if len(pads) != 2 * rank:
        raise ValueError(f"pads={list(pads)} must have a start and an end for each of {rank} pooled axes.")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def geometry(x: Array, attributes: dict[str, Any]) -> dict[str, Any]:
    """A node's window attributes as poolkit's keywords."""
    axes = space_axes(x)
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    explicit = auto_pad == "NOTSET"
    if not explicit and auto_pad not in AUTO_PADDING:
        raise ValueError(f"auto_pad={auto_pad!r} must be NOTSET, {', '.join(AUTO_PADDING)}.")
    return {
        "window": tuple(attributes["kernel_shape"]),
        "axes": axes,
        "stride": tuple(attributes.get("strides") or ()) or 1,
        "dilation": tuple(attributes.get("dilations") or ()) or 1,
        "padding": padding_pairs(attributes.get("pads"), len(axes)) if explicit else AUTO_PADDING[auto_pad],
        # The standard's formulas for auto_pad give the same sizes with and without ceil_mode.
        "ceil_mode": explicit and bool(attributes.get("ceil_mode")),
    }


def whole_tensor_indices(indices: Array, shape: tuple[int, ...], column_major: bool) -> Array:
    """Positions within a plane as positions in the whole tensor. An empty window keeps -1."""
    space = shape[2:]
    found = indices >= 0
    if column_major:
        coordinates = np.unravel_index(np.maximum(indices, 0), space)
        indices = np.where(found, np.ravel_multi_index(coordinates, space, order="F"), -1)
    planes = np.arange(shape[0] * shape[1]).reshape(shape[:2] + (1,) * len(space))
    np.add(indices, planes * math.prod(space), out=indices, where=found)
    return indices


class MaxPool(OpRun):
    def _run(self, x: Array, **attributes: Any) -> tuple[Array, ...]:
        if len(self.output) == 1:
            return (pk.max_pool(x, **geometry(x, attributes)),)
        values, indices = pk.max_pool(x, return_indices=True, **geometry(x, attributes))
        return values, whole_tensor_indices(indices, x.shape, bool(attributes.get("storage_order")))


class AveragePool(OpRun):
    def _run(self, x: Array, **attributes: Any) -> tuple[Array]:
        # The standard's tests count the taps that ceil_mode puts past the padding; ONNX Runtime does not.
        divisor = "window" if attributes.get("count_include_pad") else "valid"
        return (pk.avg_pool(x, divisor=divisor, **geometry(x, attributes)),)


class LpPool(OpRun):
    def _run(self, x: Array, p: float = 2, **attributes: Any) -> tuple[Array]:
        return (pk.lp_pool(x, p=float(p), **geometry(x, attributes)),)


class GlobalMaxPool(OpRun):
    def _run(self, x: Array) -> tuple[Array]:
        return (pk.max_pool(x, axes=space_axes(x)),)


class GlobalAveragePool(OpRun):
    def _run(self, x: Array) -> tuple[Array]:
        return (pk.avg_pool(x, axes=space_axes(x)),)


class GlobalLpPool(OpRun):
    def _run(self, x: Array, p: float = 2) -> tuple[Array]:
        return (pk.lp_pool(x, axes=space_axes(x), p=float(p)),)


class MaxUnpool(OpRun):
    def _run(
        self, x: Array, indices: Array, output_shape: Array | None = None, **attributes: Any
    ) -> tuple[Array]:
        if indices.shape != x.shape:
            raise ValueError(f"MaxUnpool: indices of shape {indices.shape} must have x's shape {x.shape}.")
        shape = unpooled_shape(x, attributes) if output_shape is None else tuple(map(int, output_shape))
        if len(shape) != x.ndim:
            raise ValueError(f"MaxUnpool: output_shape {shape} must have x's {x.ndim} axes.")
        # An index may point into any plane, so the whole tensor is one axis.
        return (pk.unpool(x.reshape(-1), indices.reshape(-1), (math.prod(shape),)).reshape(shape),)


def unpooled_shape(x: Array, attributes: dict[str, Any]) -> tuple[int, ...]:
    rank = len(space_axes(x))
    strides = attributes.get("strides") or (1,) * rank
    padding = padding_pairs(attributes.get("pads"), rank)
    per_axis = zip(x.shape[2:], attributes["kernel_shape"], strides, padding, strict=True)
    return x.shape[:2] + tuple((size - 1) * step + window - sum(pad) for size, window, step, pad in per_axis)


class Gather(OpRun):
    def _run(self, data: Array, indices: Array, axis: int = 0) -> tuple[Array]:
        if data.dtype.kind in "OUSc":
            # poolkit has no strings or complex numbers, but it can choose their positions.
            positions = pk.gather(np.arange(data.shape[axis]), indices, invalid="wrap")
            return (np.asarray(np.take(data, positions, axis), data.dtype),)
        return (pk.gather(data, indices, axis=axis, invalid="wrap"),)


ops: list[type[OpRun]] = [each for each in OpRun.__subclasses__() if each.__module__ == __name__]
