"""Pool a .npy, Zarr, PNG, JPEG or TIFF file."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import poolkit as pk
from poolkit.backends.choice import BACKENDS
from poolkit.cli import files, values
from poolkit.cli.files import IMAGE_FORMATS, InputFile
from poolkit.spec.sizes import ceil_div
from poolkit.system import machine

_GEOMETRY = ("stride", "dilation", "padding", "edge", "ceil_mode")
_OWN_OPTIONS = {"divisor": "avg", "p": "lp"}
_USUAL_CAP = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take "-2,-1" and "-inf" for options.
    parser._negative_number_matcher = re.compile(r"-(\d|\.\d|inf)")
    add, integers = parser.add_argument, values.one_or_each(values.integers)
    add("input", type=Path, metavar="IN")
    add("output", type=Path, metavar="OUT", help="its extension chooses the format")
    add(
        "--op",
        type=values.operation,
        default="max",
        choices=("max", "min", "avg", "sum", "lp"),
        help="default: max",
    )
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--window", type=values.integers, metavar="3x3", help="without it, all of --axes is pooled")
    shape("--size", type=values.integers, metavar="HxW", help="adaptive max or avg pooling to this size")
    add(
        "--axes",
        type=values.integers,
        metavar="0,1",
        help="default: an image's height and width, else the last",
    )
    add("--stride", type=integers, help="default: the window")
    add("--dilation", type=integers)
    add("--padding", type=values.padding, help="1, 1x2, 0:1x0:1 (before:after), same, same_lower or causal")
    add(
        "--edge",
        type=values.one_or_each(values.names),
        help="omit (default), wrap, reflect, mirror or nearest",
    )
    add("--ceil-mode", action="store_true", default=None, help="keep a last, partial window")
    add(
        "--divisor",
        type=values.number_or_word,
        help="of an average: valid (default), padded, window or a number",
    )
    add("--p", type=float, help="the norm of lp (default: 2)")
    add("--skipna", action="store_true", default=None, help="leave NaN out")
    add("--min-count", type=int, metavar="N", help="windows with fewer elements give --fill")
    add("--fill", type=values.number_or_word)
    add("--dtype", type=values.element_type, help="the result's type, such as uint8 or float32")
    add("--backend", choices=tuple(BACKENDS), default="cpu")
    add("--threads", type=values.positive(int))
    add("--memory", type=values.byte_size, metavar="512M", help="stream .npy or Zarr, holding this much data")
    add(
        "--scheduler",
        help="stream with Dask's threads, processes or synchronous scheduler, or a cluster's address",
    )


def _pooled_axes(source: InputFile, is_image: bool, arguments: argparse.Namespace) -> tuple[int, ...]:
    shape, lengths = source.array.shape, arguments.window or arguments.size or ()
    if arguments.axes:
        return tuple(arguments.axes)
    end = len(shape) - source.has_channels
    if len(lengths) > end:
        raise ValueError(f"{len(lengths)} lengths are too many for {arguments.input}, of shape {shape}")
    if is_image and (lengths or end >= 2):
        return tuple(range(end - max(min(2, end), len(lengths)), end))
    if not lengths:
        raise ValueError("give --window, --size, or the --axes to pool whole")
    if len(lengths) == 1 < len(shape):
        n = lengths[0]
        raise ValueError(
            f"{n} is ambiguous for shape {shape}: write {n}x{n} for two axes, or add --axes -1 for one"
        )
    return tuple(range(end - len(lengths), end))


def _operation(arguments: argparse.Namespace, axes: tuple[int, ...], dtype: Any) -> Callable[[Any], Any]:
    names = (*_GEOMETRY, *_OWN_OPTIONS, "skipna", "min_count", "fill")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    for name, op in _OWN_OPTIONS.items():
        if name in given and arguments.op != op:
            raise ValueError(f"--{name} goes with --op {op}, not {arguments.op}")
    function, lengths = f"{arguments.op}_pool", arguments.window or arguments.size
    if arguments.size:
        if arguments.op not in ("max", "avg") or given.keys() & _GEOMETRY:
            raise ValueError(
                "--size chooses the windows by itself, for --op max or avg; use --window instead"
            )
        function = f"adaptive_{function}"
    if lengths:
        given["size" if arguments.size else "window"] = lengths * len(axes) if len(lengths) == 1 else lengths
    return functools.partial(getattr(pk, function), axes=axes, dtype=dtype, **given)


def _spans(arguments: argparse.Namespace, axes: tuple[int, ...], shape: tuple[int, ...]) -> dict[int, int]:
    """What a window covers of each pooled axis, rounded up to whole strides."""

    def each(value: Any) -> Any:
        return np.broadcast_to(value, len(axes))

    if arguments.size:
        spans = ceil_div(np.take(shape, axes), each(arguments.size))
    else:
        window = each(arguments.window or 1)
        stride = each(arguments.stride or window)
        spans = ceil_div((window - 1) * each(arguments.dilation or 1) + 1, stride) * stride
    return {axis % len(shape): int(span) for axis, span in zip(axes, spans, strict=True)}


def _write(path: Path, name: str, result: Any, source: InputFile) -> None:
    if name == "npy":
        np.save(path, np.ascontiguousarray(result), allow_pickle=False)
    elif name == "zarr":
        from poolkit.cli.streaming import zarr

        zarr.create_array(path, data=result)
    else:
        from poolkit.cli import images

        getattr(images, f"write_{name}")(path, images.Picture(result, source.has_channels, source.profile))


def _should_stream(source: InputFile, written_as: str, arguments: argparse.Namespace) -> bool:
    asked = arguments.memory is not None or arguments.scheduler is not None
    if source.format in IMAGE_FORMATS or written_as in IMAGE_FORMATS:
        if asked:
            raise ValueError("--memory and --scheduler stream only .npy and Zarr; an image is held whole")
        return False
    return bool(asked or source.format == "zarr" or source.array.nbytes > machine.usable_memory() // 4)


def run(arguments: argparse.Namespace) -> None:
    written_as = files.output_format(arguments.output)
    source = files.read(arguments.input)
    array = source.array
    is_image = source.format in IMAGE_FORMATS or written_as in IMAGE_FORMATS
    if source.format not in IMAGE_FORMATS and is_image and array.ndim == 3 and array.shape[2] <= 4:
        source = replace(source, has_channels=True)
    dtype = arguments.dtype
    if dtype is None and written_as in IMAGE_FORMATS and arguments.op == "avg" and array.dtype.kind in "iu":
        dtype = array.dtype.newbyteorder("=")  # a picture stays a picture
    axes = _pooled_axes(source, is_image, arguments)
    pool = _operation(arguments, axes, dtype)
    if arguments.threads:
        pk.set_num_threads(arguments.threads)

    with files.replacing(arguments.output, written_as == "zarr") as path, pk.use_backend(arguments.backend):
        if _should_stream(source, written_as, arguments):
            from poolkit.cli.streaming import stream

            memory = (
                min(_USUAL_CAP, machine.usable_memory() // 4)
                if arguments.memory is None
                else arguments.memory
            )
            spans = functools.partial(_spans, arguments, axes, array.shape)
            result = stream(array, path, pool, spans, memory, arguments.scheduler or "threads")
        else:
            result = pool(np.asarray(array))
            _write(path, written_as, result, source)
    ends = (arguments.input, array), (arguments.output, result)
    print(" -> ".join(f"{name} {data.shape} {data.dtype.name}" for name, data in ends))
