"""Checks that turn the arguments of a table call into a GatherScatter. The values of ids are left to the
kernels.
"""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from poolkit.api.coercion import as_array, as_maskable, as_out, has_masked_chunks, is_masked, spec_of
from poolkit.api.pool_checks import checked_fill, result_dtype, with_mask
from poolkit.api.table_masks import masks_of, split_mask, without_segments
from poolkit.dispatch.call import Call
from poolkit.dispatch.frameworks import framework_of, solve_with
from poolkit.formulas.table_statistics import STATISTICS
from poolkit.spec.arguments import LONGEST_REACH, integer, is_symbolic
from poolkit.spec.dtypes import BOOL, DType, mean_dtype, sum_dtype
from poolkit.spec.index_map import Bags, End, Identity, Ids, IndexMap
from poolkit.spec.problem import Shape
from poolkit.spec.reduction import reduction_named
from poolkit.spec.table import GatherScatter


class _Table(NamedTuple):
    """An array, with its shape cut at the axis that ids count along."""

    array: Any
    dtype: DType
    outer: Shape
    rows: int
    inner: Shape
    hidden: Any = None  # the mask of a masked array, whose data is `array`

    def index_map(self, shape: Shape, source: End, target: End) -> IndexMap:
        return IndexMap(shape, source, target, self.outer, self.inner)


class PoolingOptions(NamedTuple):
    """The arguments that say how a bag or a segment is reduced, unchecked."""

    reduce: Any
    weights: Any
    divisor: Any
    skipna: Any
    fill: Any
    return_indices: Any
    out: Any
    where: Any
    ddof: Any


def describe_gather(
    table: Any, ids: Any, axis: Any, invalid: Any, out: Any, accumulate: Any, padding_id: Any
) -> Call:
    table = _maskable_table(table, "table", axis)
    ids, source = _ids(ids, "ids", table.rows, invalid)
    if padding_id is not None:
        source = replace(source, frozen=_padding_row(padding_id, table.rows))
    index_map = table.index_map(tuple(ids.shape), source, Identity())
    if accumulate and out is None:
        raise ValueError("accumulate=True adds into out, which is None. Pass out, or leave accumulate out.")
    result = _result_dtype(
        out, index_map, table.dtype, takes_mask=table.hidden is not None and not accumulate
    )
    masks = masks_of(table.array, table.hidden, None)
    op: Any = "sum" if accumulate else "set"
    problem = GatherScatter(
        index_map,
        op,
        table.dtype,
        result,
        accumulates=bool(accumulate),
        factors=(*masks,),
        into=out is not None,
    )
    operands = {"table": "x", "out": "out"} if accumulate else {"table": "x"}
    call = Call(problem, (table.array, ids, *masks.values()), out, operands=operands)
    if table.hidden is None or accumulate:
        return call
    lookup, arrays = GatherScatter(index_map, "set", BOOL, BOOL, fill=1), (table.hidden, ids)
    (hidden,) = solve_with(framework_of(arrays).bind, lookup, arrays)
    return replace(call, present=lambda outputs: with_mask(outputs[0], hidden), read_values=True)


def describe_scatter(
    table: Any,
    ids: Any,
    rows: Any,
    reduce: Any,
    axis: Any,
    invalid: Any,
    scale: Any,
    offsets: Any,
    weights: Any,
) -> Call:
    _check_choice(reduce, "reduce", ("sum", "max", "min", "set"))
    table = _table(as_out(_unmasked(table, "table"), "table"), "table", axis)
    ids, target = _ids(ids, "ids", table.rows, invalid)
    shape = tuple(ids.shape)
    source: End = Identity()
    if offsets is not None:
        offsets, source = _offsets(offsets, shape)
    index_map = table.index_map(shape, source, target)

    operands = {"table": "out", "rows": "x"}
    expected = index_map.array("source", table.dtype).shape
    if isinstance(rows, numbers.Real) and expected:
        rows = np.broadcast_to(np.asarray(rows), expected)
        del operands["rows"]
    rows = as_array(_unmasked(rows, "rows"), "rows")
    found = spec_of(rows, "rows")
    if found.shape != expected:
        raise ValueError(
            f"rows has shape {found.shape}; it must be {expected}, a row of the table for each "
            f"{'id' if offsets is None else 'bag'}."
        )
    weights, weight_dtype, index_map = _weights(weights, index_map, reduce)
    if weights is not None:
        operands["weights"] = "weights"
    if is_jax_scale := type(scale).__module__.startswith("jax") and getattr(scale, "shape", None) == ():
        # It may be traced, and only an operand can be.
        weights = (
            scale.__array_namespace__().broadcast_to(scale, shape) if weights is None else scale * weights
        )
        weight_dtype, scale = spec_of(weights, "scale").dtype, 1
        operands.pop("weights", None)
    problem = GatherScatter(
        index_map, reduce, found.dtype, table.dtype, weight_dtype, _scale(scale), accumulates=True
    )
    return Call(
        problem, _given(rows, weights, offsets, ids), table.array, operands=operands, read_values=is_jax_scale
    )


def describe_gather_pool(
    table: Any, ids: Any, offsets: Any, axis: Any, invalid: Any, padding_id: Any, pooling: PoolingOptions
) -> Call:
    table = _maskable_table(table, "table", axis)
    if isinstance(offsets, str):
        raise TypeError(f"offsets={offsets!r} is not an array. Write reduce={offsets!r}.")
    if offsets is None and _is_ragged(ids):
        ids, offsets, weights = _flattened(ids, pooling.weights)
        pooling = pooling._replace(weights=weights)
    source: End
    if ids is None:
        _check_choice(invalid, "invalid", _POLICIES)
        if offsets is None:
            raise ValueError("ids=None pools consecutive rows, which needs offsets. Give offsets or ids.")
        if padding_id is not None:
            raise ValueError(f"padding_id={padding_id!r} needs ids. Give ids, or leave padding_id out.")
        shape: Shape = (table.rows,)
        source = Identity()
    else:
        ids, source = _ids(ids, "ids", table.rows, invalid)
        shape = tuple(ids.shape)
        if padding_id is not None:
            source = replace(source, ignored=_padding_row(padding_id, table.rows))
    if offsets is not None:
        offsets, bags = _offsets(offsets, shape)
    elif len(shape) == 2:
        bags = Bags(shape[0])
    else:
        raise ValueError(f"ids has shape {shape}. Without offsets it must be 2-D, with a bag in each row.")
    index_map = table.index_map(shape, source, bags)
    if ids is None and invalid == "skip":  # there are no ids to carry the policy
        index_map = replace(index_map, check="none")
    return _pooling("table", table, index_map, _given(ids, offsets), pooling)


def find_count(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Give `segment_pool` its count where that is quick, so that the call has a route."""
    if kwargs.get("count") is None and kwargs.get("out") is None and len(args) > 1:
        segments = args[1]
        is_quick = type(segments) is np.ndarray and segments.dtype.kind in "iu" and segments.size
        if is_quick and (largest := int(segments.max())) < LONGEST_REACH:
            kwargs["count"] = max(largest + 1, 0)


def describe_segment_pool(
    x: Any, segments: Any, count: Any, axis: Any, ids: Any, invalid: Any, pooling: PoolingOptions
) -> Call:
    table = _maskable_table(x, "x", axis)
    if ids is None and (is_masked(segments) or has_masked_chunks(segments)):
        segments, where = without_segments(segments, pooling.where, table.array.shape, len(table.outer))
        pooling = pooling._replace(where=where)
    segments = _integers(segments, "segments")[0]
    source: End = Identity()
    if ids is None:
        further = max(len(segments.shape) - 1, 0)
        shape: Shape = (table.rows, *table.inner[:further])
        table = table._replace(inner=table.inner[further:])
    else:
        ids, source = _ids(ids, "ids", table.rows, invalid)
        shape = tuple(ids.shape)
    if not shape or tuple(segments.shape) != shape:
        each = (
            f"of the {math.prod(shape)} rows of x from axis {len(table.outer)} on"
            if ids is None
            else "of ids"
        )
        raise ValueError(
            f"segments has shape {tuple(segments.shape)}; it must be {shape or '1-D'}, "
            f"with an entry for each {each}."
        )
    read_values, out = False, pooling.out
    if count is not None:
        count = count if is_symbolic(count) else integer(count, "count", least=0)
    elif out is not None and len(as_out(out).shape) > len(table.outer):
        count = out.shape[len(table.outer)]
    else:
        count, read_values = _segment_count(segments), True
    index_map = table.index_map(shape, source, _ids(segments, "segments", count, invalid)[1])
    call = _pooling("x", table, index_map, _given(ids, segments), pooling)
    return replace(call, read_values=read_values)


def _pooling(
    argument: str, table: _Table, index_map: IndexMap, routing: tuple[Any, ...], pooling: PoolingOptions
) -> Call:
    reduce, weights, divisor, skipna, fill, return_indices, out, where, ddof = pooling
    _check_choice(divisor, "divisor", ("weights", "count"))
    _check_choice(reduce, "reduce", ("sum", "mean", "max", "min", *STATISTICS))
    reduction = reduction_named(reduce, "table")
    selects = reduction.selects
    if not isinstance(return_indices, bool | np.bool_):
        raise TypeError(f"return_indices must be True or False, not {return_indices!r}.")
    if return_indices and not selects:
        raise ValueError(f'reduce={reduce!r} has no winners for return_indices. Use "max" or "min".')
    ddof = integer(ddof, "ddof", least=0)
    if ddof and "ddof" not in reduction.parameters:
        raise ValueError(
            f'ddof={ddof} does not go with reduce={reduce!r}. Leave it out, or use "var" or "std".'
        )
    masks = masks_of(table.array, table.hidden, where)
    weights, weight_dtype, index_map = _weights(weights, index_map, reduce)
    default = table.dtype
    if reduction.divides or reduce in STATISTICS or (weight_dtype is not None and weight_dtype.is_float):
        default = mean_dtype(default)
    elif not selects:
        signed = weight_dtype is not None and weight_dtype.family == "signed" and not default.is_float
        default = sum_dtype(weight_dtype if weight_dtype and signed else default)
    result = _result_dtype(out, index_map, default, takes_mask=table.hidden is not None)
    if fill is None:
        fill = math.nan if (skipna or masks) and not reduction.has_empty_value and result.is_float else 0
    problem = GatherScatter(
        index_map,
        reduce,
        table.dtype,
        result,
        weight_dtype,
        skipna=bool(skipna) and table.dtype.is_float,
        fill=checked_fill(fill, result),
        factors=(*masks,),
        indices=bool(return_indices),
        counts=table.hidden is not None,
        ddof=ddof,
        into=out is not None,
        divisor=divisor if reduction.divides and weights is not None else "count",
    )
    operands = {argument: "x"} if weights is None else {argument: "x", "weights": "weights"}
    present = operator.itemgetter(0, 1) if return_indices else operator.itemgetter(0)
    call = Call(problem, (*_given(table.array, weights), *routing, *masks.values()), out, present, operands)
    return call if table.hidden is None else _masking_empty(call, problem)


def _masking_empty(call: Call, problem: GatherScatter) -> Call:
    def present(outputs: Any) -> Any:
        # `vjp` may add outputs, of which only the winners come before the counts.
        counts = outputs[-1 if problem.selects else 1]
        is_empty = counts == 0 if problem.divisor == "weights" else counts <= problem.ddof
        return call.present((with_mask(outputs[0], is_empty), *outputs[1:]))

    return replace(call, present=present)


_POLICIES = ("raise", "skip", "wrap")


def _given(*arrays: Any) -> tuple[Any, ...]:
    return tuple(array for array in arrays if array is not None)


def _check_choice(value: Any, argument: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument}={value!r} is unknown. Choose from: {', '.join(choices)}.")


def _unmasked(array: Any, argument: str) -> Any:
    if is_masked(array):
        raise TypeError(
            f"{argument} is a masked array, and its mask would be lost. Pass {argument}.filled(...); "
            'skipna=True leaves out NaN, and invalid="skip" leaves out negative ids.'
        )
    return array


def _table(array: Any, argument: str, axis: Any) -> _Table:
    shape, dtype = spec_of(array, argument)
    axis = integer(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        raise np.exceptions.AxisError(f"axis={axis} is not an axis of {argument}, which has shape {shape}.")
    axis %= len(shape)
    return _Table(array, dtype, shape[:axis], shape[axis], shape[axis + 1 :])


def _maskable_table(value: Any, argument: str, axis: Any) -> _Table:
    data, hidden = split_mask(as_maskable(value, argument))
    return _table(data, argument, axis)._replace(hidden=hidden)


def _integers(values: Any, argument: str) -> tuple[Any, DType]:
    array = as_array(_unmasked(values, argument), argument)
    if isinstance(values, list | tuple | range) and not array.size:
        array = array.astype(np.int64)  # NumPy takes an empty list for floats
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        raise TypeError(f"{argument} must be integers of at most 64 bits, not {reprlib.repr(values)}.")
    dtype = spec_of(array, argument).dtype
    if dtype.family not in ("signed", "unsigned"):
        way_out = "Pass the positions where it is true" if dtype.family == "bool" else "Convert them"
        raise TypeError(f"{argument} must be integers, not {dtype}. {way_out}.")
    return array, dtype


def _ids(values: Any, argument: str, rows: int, invalid: Any) -> tuple[Any, Ids]:
    _check_choice(invalid, "invalid", _POLICIES)
    ids, dtype = _integers(values, argument)
    if rows == 0 and invalid != "skip" and all(size > 0 for size in ids.shape):
        raise IndexError(f'{argument} is not empty, but there are 0 rows to name. Pass invalid="skip".')
    return ids, Ids(argument, dtype, rows, invalid)


def _offsets(values: Any, ids_shape: Shape) -> tuple[Any, Bags]:
    offsets, dtype = _integers(values, "offsets")
    shape = tuple(offsets.shape)
    if len(ids_shape) != 1:
        raise ValueError(f"ids has shape {ids_shape}; with offsets it must be 1-D. Flatten it.")
    if len(shape) != 1 or shape[0] < (2 if ids_shape[0] > 0 else 1):
        raise ValueError(
            f"offsets has shape {shape}; it must be 1-D, with one entry more than there are bags: "
            f"from 0 to the number of ids, {ids_shape[0]}."
        )
    return offsets, Bags(shape[0] - 1, dtype)


def _is_ragged(ids: Any) -> bool:
    if not isinstance(ids, list | tuple):
        return False
    return all(hasattr(bag, "__len__") for bag in ids) and len({len(bag) for bag in ids}) != 1


def _flattened(bags: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Ids, offsets and weights for bags of different lengths. Weights may be flat already."""
    lengths = [len(bag) for bag in bags]
    if _is_ragged(weights):
        if [len(bag) for bag in weights] != lengths:
            raise ValueError("weights has bags of other lengths than ids has. Give one weight for each id.")
        weights = [weight for bag in weights for weight in bag]
    return [each for bag in bags for each in bag], np.cumsum([0, *lengths]), weights


def _weights(values: Any, index_map: IndexMap, reduce: str) -> tuple[Any, DType | None, IndexMap]:
    """The index map comes back with the heads that the weights cover."""
    if values is None:
        return None, None, index_map
    if reduce in ("max", "min", *STATISTICS):
        raise ValueError(f"weights do not go with reduce={reduce!r}. Leave them out, or use a sum.")
    weights = as_array(_unmasked(values, "weights"), "weights")
    found = spec_of(weights, "weights")
    shape, inner = index_map.shape, index_map.inner
    index_map = replace(index_map, head_axes=max(len(found.shape) - len(shape), 0))
    if found.shape != shape + index_map.heads:
        heads = f", and may go on with the leading axes of a row, {inner}" if inner else ""
        raise ValueError(
            f"weights has shape {found.shape}; it must be {shape}, one weight for each id{heads}."
        )
    return weights, found.dtype, index_map


def _scale(scale: Any) -> float:
    if isinstance(scale, np.ndarray | np.generic) and scale.ndim == 0:
        scale = scale.item()
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {scale!r}. Multiply rows by it, or pass it as weights.")
    return int(scale) if isinstance(scale, numbers.Integral) else float(scale)


def _padding_row(padding_id: Any, rows: int) -> int:
    row = integer(padding_id, "padding_id")
    if not -rows <= row < rows:
        raise IndexError(f"padding_id={row} is not one of the table's {rows} rows. Name a row, or pass None.")
    return row + rows if row < 0 else row


def _segment_count(segments: Any) -> int:
    if 0 in segments.shape:
        return 0
    if str(segments.dtype).startswith("torch.uint"):
        segments = segments.double()  # PyTorch has no maximum for its wider unsigned types
    try:
        largest = int((segments if hasattr(segments, "max") else segments.get()).max())
    except TypeError as error:
        raise TypeError("segments cannot be read while it is traced, so give count.") from error
    return integer(max(largest + 1, 0), "the largest of segments plus one", least=0)


def _result_dtype(out: Any, index_map: IndexMap, default: DType, *, takes_mask: bool) -> DType:
    out = out if takes_mask else _unmasked(out, "out")
    return result_dtype(default, None, out, index_map.array("target", default).shape)
