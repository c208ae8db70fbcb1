"""One step of an optimiser's rule on a table and its state. The optimisers' classes keep that state."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from poolkit.api.coercion import as_out, is_masked, spec_of
from poolkit.api.table_checks import describe_scatter
from poolkit.arrays.device import device_of
from poolkit.dispatch.call import Call, dispatch
from poolkit.dispatch.frameworks import framework_named
from poolkit.spec.dtypes import FLOAT32, DType
from poolkit.spec.problem import Shape
from poolkit.spec.table import GatherScatter
from poolkit.spec.update import RULES, Rule, Update

Links = tuple[Any, Any, Any, Any]  # ids, gradients, offsets and weights


def update(
    rule: str,
    table: Any,
    state: Sequence[Any],
    links: Links,
    invalid: str,
    *constants: Any,
    scale: float = 1.0,
) -> None:
    """`constants` are the rate, which is a float or an array with one a row, and then the rule's own."""
    lr, *own = constants
    dispatch(_describe, (rule, table, invalid, scale, lr, tuple(own), *links, *state), {})


def _describe(
    name: str, table: Any, invalid: str, scale: float, lr: Any, constants: Sequence[float], *arrays: Any
) -> Call:
    ids, grads, offsets, weights, *state = arrays
    table, traits = checked_table(table, name), RULES[name]
    try:
        call = describe_scatter(table, ids, grads, "sum", 0, invalid, scale, offsets, weights)
    except (ValueError, TypeError) as error:
        if str(error).startswith("rows "):
            error.args = (f"grads{str(error).removeprefix('rows')}",)
        raise
    scatter = call.problem
    assert isinstance(scatter, GatherScatter)
    if scatter.index_map.head_axes:
        raise ValueError(f"weights must have the shape of ids, {scatter.index_map.shape}: one for each id.")
    rates = [] if isinstance(lr, float) else [lr]
    types = [spec_of(each[0], "state").dtype if each else None for each in (state, rates)]
    problem = Update(
        *(scatter.index_map, "sum", scatter.source, scatter.result, scatter.weights, scale),
        rule=Rule(name, types[0] or FLOAT32, types[1]),
        lr=0.0 if rates else lr,
        **dict(zip(traits.constants, constants, strict=True)),  # type: ignore[arg-type]
    )
    for (operand, spec), array in zip(problem.rule_inputs.items(), (*state, *rates), strict=True):
        if (found := spec_of(array, operand)) != spec or not spec.dtype.is_float:
            raise ValueError(
                f"the optimiser's {operand} is {found.dtype} {found.shape}, which does not suit a table of "
                f"shape {tuple(table.shape)}: it must be floats of one type, shaped {spec.shape}."
            )
    call = Call(problem, (*call.inputs, *state, *rates), table)
    if tensors := [array for array in call.arrays if _is_tensor(array)]:
        call.bind = framework_named("torch").bind_unseen(tensors)  # type: ignore[attr-defined]
    return call


def checked_table(table: Any, rule: str) -> Any:
    table = as_out(table, "table")
    if not (isinstance(table, np.ndarray) or _is_tensor(table) or device_of(table)):
        raise TypeError(
            f"table is a {type(table).__module__}.{type(table).__name__}, which cannot be updated in place. "
            "Pass a NumPy, PyTorch, CuPy or PyOpenCL array."
        )
    shape, dtype = spec_of(table, "table")
    if is_masked(table) or not getattr(table.dtype, "isnative", True):
        raise TypeError("table is masked, or not in the machine's byte order. Pass a plain array.")
    if not dtype.is_float or dtype.size < 2:
        raise TypeError(f"table holds {dtype}. It must be float16, bfloat16, float32 or float64.")
    if not shape or (RULES[rule].per_row and len(shape) > 2):
        raise ValueError(f"table has shape {shape}. Reshape it to (rows, width).")
    return table


def state_dtype(table: DType) -> DType:
    """In 16 bits a sum of squares would stop growing after some hundreds of steps."""
    return FLOAT32 if table.is_narrow_float else table


def state_shape(rule: str, table: Shape) -> Shape:
    return (table[0], *[1] * (len(table) - 1)) if RULES[rule].per_row else tuple(table)


def adam_step_size(lr: Any, betas: Sequence[float], steps: Any) -> Any:
    """With the bias correction for a step, counted from 1. Numbers and tensors alike."""
    return lr * (1 - betas[1] ** steps) ** 0.5 / (1 - betas[0] ** steps)


def is_captured(table: Any) -> bool:
    """Whether work on the table now goes into a CUDA graph, whose replays keep every constant."""
    device = device_of(table)
    if device is None or device.backend != "cuda":
        return False
    from poolkit.arrays.cuda import driver

    with driver.on_device(device.handle):  # type: ignore[arg-type]
        return driver.is_capturing(device.stream([table]))


def zeros_beside(table: Any, shape: Shape, dtype: DType) -> Any:
    """An array of the table's kind, on its device."""
    if _is_tensor(table):
        return table.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    # NumPy would start a large array 16 bytes into a cache line, and each row would then take one line more.
    size, alignment = math.prod(shape) * dtype.size, 128
    raw = np.zeros(size + alignment, np.uint8)
    zeros = np.ndarray(shape, dtype.numpy, raw, -raw.ctypes.data % alignment)
    device = device_of(table)
    return zeros if device is None else device.release(device.upload(zeros), table)


def _is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)
