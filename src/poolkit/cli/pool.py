"""Pool a .npy, Zarr, OME-Zarr, PNG, JPEG, TIFF or GeoTIFF file."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import poolkit as pk
from poolkit.backends.choice import BACKENDS
from poolkit.cli import files, values
from poolkit.cli.files import format_named
from poolkit.cli.job import IMAGES, PICTURES, Command
from poolkit.cli.raster import SAMPLES, Raster
from poolkit.cli.streaming import Streamer

_OPS = ("max", "min", "avg", "sum", "lp", "var", "std", "median", "quantile", "mode")
_PLACEMENT = ("stride", "dilation", "padding", "edge")
_OWN_OPTIONS = {
    "divisor": ("avg",),
    "p": ("lp",),
    "ddof": ("var", "std"),
    "q": ("quantile",),
    "method": ("median", "quantile"),
}
_MOST_LEVELS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take "-2,-1" and "-inf" for options.
    parser._negative_number_matcher = re.compile(r"-(\d|\.\d|inf)")
    add, integers = parser.add_argument, values.one_or_each(values.integers)
    add("input", type=Path, metavar="IN")
    add("output", type=Path, metavar="OUT", help="its extension chooses the format")
    add(
        "--op",
        type=values.operation,
        choices=_OPS,
        help="default: max; with --levels avg; for labels mode",
    )
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--window", type=values.integers, metavar="3x3", help="without it, all of --axes is pooled")
    shape("--size", type=values.integers, metavar="HxW", help="adaptive pooling to this size")
    add(
        "--axes",
        type=values.axes,
        metavar="y,x",
        help="names or numbers; default: the file's axes of space, else the last",
    )
    add("--stride", type=integers, help="default: the window")
    add("--dilation", type=integers)
    add("--padding", type=values.padding, help="1, 1x2, 0:1x0:1 (before:after), same, same_lower or causal")
    add(
        "--edge",
        type=values.one_or_each(values.names),
        help="omit (default), wrap, reflect, mirror, nearest or constant",
    )
    add("--cval", type=values.number_or_word, help="what constant padding holds (default: 0)")
    add("--ceil-mode", action="store_true", default=None, help="keep a last, partial window")
    add(
        "--divisor",
        type=values.number_or_word,
        help="of an average: valid (default), padded, window or a number",
    )
    add("--p", type=float, help="the norm of lp (default: 2)")
    add("--q", type=float, help="which quantile, from 0 to 1")
    add("--method", help="of a median or quantile: linear (default), lower, higher, nearest or midpoint")
    add("--ddof", type=int, help="of var and std: the divisor is the count less this (default: 0)")
    add("--nodata", type=values.number, help="a value that is missing, though the file does not say so")
    add("--skipna", action="store_true", default=None, help="leave NaN out")
    add("--min-count", type=int, metavar="N", help="windows with fewer elements give --fill")
    add("--fill", type=values.number_or_word)
    add("--dtype", type=values.element_type, help="the result's type, such as uint8 or float32")
    add(
        "--levels",
        type=values.positive(int),
        metavar="N",
        help="write an OME-Zarr pyramid of N levels, the input's first",
    )
    add("--backend", choices=tuple(BACKENDS), default="cpu")
    add("--threads", type=values.positive(int))
    add("--memory", type=values.byte_size, metavar="512M", help="the most data to hold at once (default: 1G)")
    add(
        "--scheduler",
        default="threads",
        help="threads (default), processes, synchronous, or a Dask cluster's address",
    )


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _job(arguments: argparse.Namespace, source: Raster, written_as: str, streamer: Streamer) -> Command:
    has_classes = source.is_labels or (arguments.levels and source.palette is not None)
    op = arguments.op or ("mode" if has_classes else "avg" if arguments.levels else "max")
    options = _given(arguments, *_OWN_OPTIONS, "cval", "skipna", "min_count", "fill", "dtype")
    for name, ops in _OWN_OPTIONS.items():
        if name in options and op not in ops:
            raise ValueError(f"--{name} goes with --op {' or '.join(ops)}, not {op}")
    if op == "quantile" and "q" not in options:
        raise ValueError("--op quantile needs --q, from 0 to 1")
    if arguments.size and _given(arguments, *_PLACEMENT, "ceil_mode", "cval"):
        raise ValueError("--size chooses the windows by itself; use --window instead")
    geometry, axes = _given(arguments, "window", "size", *_PLACEMENT, "ceil_mode"), arguments.axes
    if arguments.levels:
        if written_as != "zarr" or _given(arguments, "size", *_PLACEMENT) or arguments.levels > _MOST_LEVELS:
            raise ValueError(
                f"--levels writes a .zarr of up to {_MOST_LEVELS} levels, with windows that tile: "
                "give at most --window and --ceil-mode"
            )
        if op in ("sum", "lp", "var", "std") and "dtype" not in options and source.values.dtype.kind != "f":
            raise ValueError(
                f"all levels have one type, and {source.values.dtype} may not hold a {op}. Give --dtype."
            )
        if len(geometry.setdefault("window", (2,))) == 1 and not axes:
            axes = [dim for dim in source.dims if source.role(dim) in ("x", "y", "z")]
    return Command(op, options, geometry, axes, written_as, arguments.backend, streamer).on_axes_of(source)


def _as_image(source: Raster, written_as: str) -> Raster:
    """Given that the output is an image, with a plane and, if there are few channels, a picture's samples."""
    shape, dims = source.values.shape, source.dims
    if len(shape) < 2 or source.samples:
        return source
    has_plane = source.dim("x") and source.dim("y")
    channels = source.dim("c") if has_plane else dims[-1]
    if has_plane and shape[-1] == 1 and source.names[-1] is None:
        channels = dims[-1]
    # A TIFF keeps channels as pages if they come first, and a map keeps its bands.
    is_picture = written_as in PICTURES or (channels == dims[-1] and not source.geo)
    if len(shape) != 3 or not channels or source.sizes[channels] > 4 or not is_picture:
        return source if has_plane else replace(source, roles=dict(zip(dims[-2:], "yx", strict=True)))
    order = sorted(range(3), key=lambda n: dims[n] == channels)
    count, names = source.sizes[channels], (*(dims[n] for n in order[:2]), SAMPLES)
    return replace(
        source,
        values=source.values.transposed(order),
        names=names,
        roles=source.roles if has_plane else dict(zip(names, "yx", strict=False)),
        colours="rgb" if count > 2 else None,
        # In these formats a second or fourth channel with no name can be nothing else.
        alpha="straight" if count in (2, 4) and written_as in PICTURES and not has_plane else None,
    )


def _write(output: Path, source: Raster, job: Command) -> Raster:
    """One array."""
    prepared, streamer, kind = job.prepared(source), job.streamer, job.written_as
    windows = job.windows(prepared.sizes)
    result = job.result(prepared, windows)
    with files.replacing(output, "Zarr array" if kind == "zarr" else "file") as path:
        if kind == "zarr" and files.is_in_group(output):
            format_named("datasets").write_member(path, output.resolve(), prepared, result, windows, streamer)
        elif kind == "tiff":
            format_named("tiff").write(path, result, streamer, is_ome=output.stem.lower().endswith(".ome"))
        elif kind in PICTURES:
            getattr(format_named("pictures"), f"write_{kind}")(path, result, streamer)
        else:
            format_named("zarr_arrays" if kind == "zarr" else kind).write(path, result, streamer)
    return result


def run(arguments: argparse.Namespace) -> None:
    output, streamer = arguments.output, Streamer(arguments.memory, arguments.scheduler)
    written_as = files.output_format(output)
    if output.resolve() in arguments.input.resolve().parents:
        raise ValueError(f"will not replace {output}, which holds the input")
    source = files.read(arguments.input, streamer).hiding(arguments.nodata)
    is_ome = written_as == "zarr" and bool(
        arguments.levels or "ome_zarr" in source.native or output.stem.lower().endswith(".ome")
    )
    variables = source.native.get("variables", ())
    is_dataset = written_as == "zarr" and variables and not is_ome
    if len(variables) > 1 and not is_dataset:
        raise ValueError(
            f"{arguments.input} has the variables {', '.join(variables)}. Name the folder of one."
        )
    if written_as in IMAGES:
        source = _as_image(source, written_as)
    elif is_ome:
        source = format_named("ome_zarr").with_roles(source)
    job = _job(arguments, source, written_as, streamer)
    if arguments.threads:
        pk.set_num_threads(arguments.threads)

    if is_ome or is_dataset:
        with files.replacing(output, "Zarr group") as path:
            if is_ome:
                results = format_named("ome_zarr").write(path, job.prepared(source), job, arguments.levels)
            else:
                results = [format_named("datasets").write_group(path, source, job, arguments.nodata)]
    else:
        results = [_write(output, source, job)]
    if written_as == "zarr":
        format_named("zarr_arrays").refresh_groups(output.resolve())
    shapes = ", ".join(str(result.values.shape) for result in results)
    print(
        f"{arguments.input} {source.values.shape} {source.values.dtype.name} -> "
        f"{output} {shapes} {results[0].values.dtype.name}"
    )
