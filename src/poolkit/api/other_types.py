"""Complex numbers as pairs of reals, and times as integers, so that no kernel has to know either."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from poolkit.api.coercion import as_maskable, as_zero_filled, is_masked
from poolkit.frameworks import OPERATIONS
from poolkit.spec.arguments import checked_footprint, is_sequence, pooled_axes

Arguments = dict[str, Any]
NAT = -(2**63)

# The reductions that each kind has, by the function's name or its `reduce`.
_ORDERED = {"gather", "set", "max", "min", "median", "quantile", "mode"}
_LINEAR = {"gather", "set", "sum", "avg", "mean"}
_KINDS = {
    "c": (_LINEAR, "Pool its abs(), or its real and imaginary parts."),
    "m": (_ORDERED | _LINEAR, 'Divide it by a unit first, such as np.timedelta64(1, "s").'),
    "M": (_ORDERED, "Subtract an origin first."),
}
_GEOMETRY = ("window", "size", "footprint", "axes", "stride", "dilation", "padding", "edge", "ceil_mode")
_GROUPING = ("keepdims", "where", "ids", "offsets", "segments", "count", "axis", "invalid", "padding_id")
_signature = functools.cache(inspect.signature)


def kind_of(array: Any) -> str | None:
    """NumPy's letter for a complex or a time type; None for any other."""
    if isinstance(array, list | tuple):
        return kind_of(array[0]) if array else None
    dtype = np.dtype(complex) if type(array) is complex else getattr(array, "dtype", None)
    kind = "c" if getattr(dtype, "is_complex", False) is True else getattr(dtype, "kind", None)
    return kind if kind in _KINDS else None


def call_other(op: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Any:
    data, arguments = _checked(op, args, kwargs)
    return (_call_complex if kind_of(arguments[data]) == "c" else _call_times)(op, data, arguments)


def plain_arguments(op: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Those of the call that does the work."""
    data, arguments = _checked(op, args, kwargs)
    if kind_of(arguments[data]) == "c":
        return _real_calls(op, data, arguments)[-1]
    return _integer_call(op, data, arguments)


def complex_vjp(vjp: Callable[..., Any], op: Any, wrt: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Every share is real, so a gradient's two parts go back separately."""
    data, arguments = _checked(op, args, kwargs)
    if kind_of(arguments[data]) != "c" or wrt not in (None, data):
        raise TypeError(f"vjp: of {arguments[data].dtype}, only complex data have a gradient. Convert it.")
    _, backward = vjp(op, **_real_calls(op, data, arguments)[-1])
    result = _call_complex(op, data, arguments | {"out": None} if "out" in arguments else arguments)
    return result, lambda grad: _joined(backward(_pairs(as_zero_filled(grad, "grad") + 0j)))


def _reduction(op: Callable[..., Any], arguments: Arguments) -> str:
    default = _signature(op).parameters.get("reduce")
    own = op.__name__.removeprefix("adaptive_").removesuffix("_pool")
    return own if default is None else arguments.get("reduce", default.default)


def _checked(op: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> tuple[str, Arguments]:
    """The name of the data, and every argument by name."""
    arguments = dict(_signature(op).bind(*args, **kwargs).arguments)
    data = next(iter(arguments))
    x = arguments[data] = as_maskable(arguments[data], data)
    known, way_out = _KINDS[str(kind_of(x))]
    if (reduction := _reduction(op, arguments)) not in known:
        raise TypeError(f"{data} holds {x.dtype}, which has no {reduction}. {way_out}")
    if arguments.get("post"):
        raise TypeError(f"post-ops need real numbers, not {x.dtype}. Apply them to the result instead.")
    for name in ("out", "dtype"):
        given = arguments.get(name)
        if given is not None and kind_of(given if name == "out" else _example(given)) != kind_of(x):
            raise TypeError(
                f"{name} must be of the same kind as {data}, {x.dtype}. Convert the result instead."
            )
    return data, arguments


def _example(dtype: Any) -> Any:
    return np.empty(0, str(dtype).removeprefix("torch.") if "torch" in str(type(dtype)) else dtype)


def _namespace(array: Any) -> Any:
    """The module that has `where` for an array. NumPy hands Dask's and CuPy's arrays on."""
    package = type(array).__module__.partition(".")[0]
    name = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}.get(package)
    return sys.modules[name] if name else np


def _where(condition: Any, a: Any, b: Any) -> Any:
    """`b` is an array, and keeps its mask."""
    if _is_dask(b):
        return sys.modules["dask.array"].core.elemwise(_where, condition, a, b, dtype=b.dtype)
    chosen = _namespace(b).where(condition, a, b)
    return np.ma.MaskedArray(chosen, np.ma.getmask(b)) if is_masked(b) else chosen


def _is_dask(array: Any) -> bool:
    return hasattr(type(array), "__dask_graph__")


# Complex numbers


def _pairs(z: Any) -> Any:
    """With a last axis for the two parts: a view, where the framework has such a thing."""
    xp = _namespace(z)
    if _is_dask(z):
        return z.map_blocks(_pairs, new_axis=z.ndim, chunks=(*z.chunks, (2,)), meta=_pairs(z._meta))
    if is_masked(z):
        return np.ma.MaskedArray(_pairs(z.data), np.ma.getmaskarray(z)[..., None].repeat(2, -1))
    if xp is np:
        return z[..., None].view(z.real.dtype)
    return (
        xp.view_as_real(z.resolve_conj()) if hasattr(xp, "view_as_real") else xp.stack([z.real, z.imag], -1)
    )


def _joined(pairs: Any) -> Any:
    xp = _namespace(pairs)
    if _is_dask(pairs):
        meta = _joined(np.zeros_like(pairs._meta, shape=(*[0] * (pairs.ndim - 1), 2)))
        return pairs.rechunk({pairs.ndim - 1: 2}).map_blocks(_joined, drop_axis=pairs.ndim - 1, meta=meta)
    if is_masked(pairs):
        return np.ma.MaskedArray(_joined(pairs.data), np.ma.getmaskarray(pairs)[..., 0])
    if xp is np:
        pairs = pairs if pairs.strides[-1] == pairs.itemsize else pairs.copy()
        return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
    if hasattr(xp, "view_as_complex"):
        return xp.view_as_complex(pairs if pairs.stride(-1) == 1 else pairs.contiguous())
    return sys.modules["jax"].lax.complex(pairs[..., 0], pairs[..., 1])


def _real_calls(op: Callable[..., Any], data: str, arguments: Arguments) -> list[Arguments]:
    """One call; or, if `fill` or `cval` has unequal parts, one for each part of the result."""
    z, real = arguments[data], dict(arguments)
    is_window = "axes" in _signature(op).parameters
    if is_window:
        name = "size" if "size" in arguments else "window"
        sizes, axes = arguments.get(name), arguments.get("axes")
        if arguments.get("footprint") is not None:
            sizes = checked_footprint(arguments["footprint"], sizes, axes, tuple(z.shape)).shape
        real["axes"] = pooled_axes(axes, sizes, name, tuple(z.shape))
    else:
        (real["axis"],) = pooled_axes(arguments.get("axis", 0), None, "axis", tuple(z.shape))
    for name in ("where", "weights")[: 1 + is_window]:
        if arguments.get(name) is not None:
            real[name] = as_zero_filled(arguments[name], name)[..., None]
    real[data] = _pairs(z)
    if arguments.get("skipna"):  # a number is missing if either part is
        real[data] = _where((z != z)[..., None], np.nan, real[data])
    if "rows" in arguments:
        rows = as_maskable(arguments["rows"], "rows")
        real["rows"] = _pairs(rows if kind_of(rows) else rows + 0j)
    if arguments.get("out") is not None:
        real["out"] = _pairs(arguments["out"])
    if arguments.get("dtype") is not None:
        real["dtype"] = _example(arguments["dtype"]).real.dtype
    numbers = {name: complex(arguments[name]) for name in ("fill", "cval") if arguments.get(name) is not None}
    parts = [{name: getattr(number, part) for name, number in numbers.items()} for part in ("real", "imag")]
    return [real | part for part in parts[: 1 + (str(parts[0]) != str(parts[1]))]]


def _call_complex(op: Callable[..., Any], data: str, arguments: Arguments) -> Any:
    real, *imaginary = _real_calls(op, data, arguments)
    pairs = op(**real)
    if imaginary:
        out = imaginary[0].pop("out", None)
        other = op(**imaginary[0] | ({} if out is None or "reduce" in real else {"dtype": out.dtype}))
        if _is_dask(pairs) or _namespace(pairs).__name__ == "jax.numpy":
            pairs = _where(np.array([False, True]), other, pairs)
        else:
            pairs[..., 1] = other[..., 1]
    for name in (data, "out"):
        if pairs is real.get(name):  # it was written in place
            return arguments[name]
    return _joined(pairs)


# Times


def _integers(times: Any) -> Any:
    return times.view(np.dtype(np.int64).newbyteorder(times.dtype.byteorder))


def _ticks(value: Any, argument: str, dtype: np.dtype[Any]) -> int:
    try:
        time = np.array(value, dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} must be a time, as {dtype} is, not {value!r}.") from error
    return int(_integers(time))


def _integer_call(op: Callable[..., Any], data: str, arguments: Arguments) -> Arguments:
    parameters, x = _signature(op).parameters, arguments[data]
    wanted = arguments.get("dtype") if arguments.get("out") is None else arguments["out"].dtype
    x = x if wanted is None or wanted == x.dtype else x.astype(wanted)
    plain = arguments | {data: _integers(x)}
    if "rows" in arguments:
        if _reduction(op, arguments) != "set":
            raise TypeError('times can only be scattered with reduce="set". Use segment_pool, and then set.')
        plain["rows"] = _integers(as_maskable(arguments["rows"], "rows").astype(x.dtype))
    if arguments.get("out") is not None:
        plain["out"] = _integers(arguments["out"])
    if "dtype" in parameters:
        plain["dtype"] = np.int64
    if "fill" in parameters:
        is_missing = "window" in parameters and (arguments.get("skipna") or arguments.get("min_count", 1) > 1)
        default = 0 if _reduction(op, arguments) == "sum" and not is_missing else NAT
        plain["fill"] = (
            default if arguments.get("fill") is None else _ticks(arguments["fill"], "fill", x.dtype)
        )
    if "cval" in arguments:
        plain["cval"] = _ticks(arguments["cval"], "cval", x.dtype)
    if plain.pop("skipna", False):
        present, where = plain[data] != NAT, arguments.get("where")
        plain["where"] = present if where is None else present & (as_zero_filled(where, "where") != 0)
        if plain.get("cval") == NAT and "edge" in plain:
            edges = plain["edge"] if is_sequence(plain["edge"]) else [plain["edge"]]
            kept = ["omit" if edge == "constant" else edge for edge in edges]
            plain["edge"] = kept if is_sequence(plain["edge"]) else kept[0]
    return plain


def _call_times(op: Callable[..., Any], data: str, arguments: Arguments) -> Any:
    x, out, plain = arguments[data], arguments.get("out"), _integer_call(op, data, arguments)
    found = op(**plain)
    ticks, *indices = found if isinstance(found, tuple) else (found,)
    if ticks is plain[data]:
        return x
    if spoilt := _spoilt(op, data, arguments, plain):
        is_spoilt, *firsts = spoilt
        ticks = _where(is_spoilt, NAT, ticks)
        indices = [_where(is_spoilt, *pair) for pair in zip(firsts, indices, strict=True)]
    if out is not None:
        plain["out"][...] = ticks
    times = ticks.view(np.dtype(arguments.get("dtype") or x.dtype).newbyteorder("=")) if out is None else out
    return (times, *indices) if indices else times


def _spoilt(op: Callable[..., Any], data: str, arguments: Arguments, plain: Arguments) -> tuple[Any, ...]:
    """The results that a NaT reaches, with its indices if they were asked for. Nothing if there is none."""
    shared = {name: plain[name] for name in (*_GEOMETRY, *_GROUPING, "return_indices") if name in plain}
    if op.__name__ == "gather":  # which gives 0 for an id that it skips
        ones = np.broadcast_to(True, plain[data].shape)
        return (~op(ones, **shared),) if plain.get("invalid") == "skip" else ()
    missing, is_padded = plain[data] == NAT, plain.get("cval") == NAT
    if arguments.get("skipna") or not (is_padded or _is_dask(missing) or missing.any()):
        return ()
    if "reduce" in _signature(op).parameters:
        any_of: Callable[..., Any] = functools.partial(op, reduce="max")
    else:
        any_of = OPERATIONS["adaptive_max_pool" if "size" in plain else "max_pool"]
        shared |= {"min_count": plain.get("min_count", 1)} | ({"cval": True} if is_padded else {})
    found = any_of(missing, fill=False, **shared)
    return found if isinstance(found, tuple) else (found,)
