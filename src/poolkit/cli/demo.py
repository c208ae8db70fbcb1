"""Pool a photograph, check and time the result, and save a picture of it."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import poolkit as pk
from poolkit.cli import files
from poolkit.cli.extras import needing
from poolkit.cli.job import IMAGES

PHOTOGRAPH = Path(__file__).with_name("astronaut.jpg")
CREDIT = "Astronaut Eileen Collins. Photograph: NASA, public domain (https://flic.kr/p/r9qvLn)."
_WINDOW = 8
_MARGIN, _CAPTION = 8, 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("poolkit-demo.png"), help="default: poolkit-demo.png"
    )


def _side_by_side(panels: dict[str, NDArray[Any]]) -> Any:
    from PIL import Image, ImageDraw

    height, width, _ = next(iter(panels.values())).shape
    sheet = Image.new("RGB", (len(panels) * (width + _MARGIN) + _MARGIN, height + 2 * _CAPTION), "white")
    pen = ImageDraw.Draw(sheet)
    for n, (title, pixels) in enumerate(panels.items()):
        left = _MARGIN + n * (width + _MARGIN)
        sheet.paste(
            Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _CAPTION)
        )
        pen.text((left, 5), title, "black", font_size=16)
    pen.text((_MARGIN, height + _CAPTION + 6), CREDIT, "gray", font_size=13)
    return sheet


def run(arguments: argparse.Namespace) -> None:
    from poolkit.bench.trial import Trial

    with needing("image", "the demo"):
        from PIL import Image

    if files.output_format(arguments.out) not in IMAGES:
        raise ValueError(f"--out {arguments.out} must be a PNG, JPEG or TIFF file")
    with Image.open(PHOTOGRAPH) as image:
        photo = np.asarray(image)
    print(f"{CREDIT}\nPooling its {photo.shape} {photo.dtype} pixels in {_WINDOW}x{_WINDOW} windows:")

    height, width, channels = photo.shape
    tiles = photo.reshape(height // _WINDOW, _WINDOW, width // _WINDOW, _WINDOW, channels)
    in_numpy: dict[Callable[..., Any], Callable[[], Any]] = {
        pk.max_pool: lambda: tiles.max((1, 3)),
        pk.avg_pool: lambda: tiles.mean((1, 3)).round().astype(photo.dtype),
    }
    panels = {"input": photo}
    for pool, plain in in_numpy.items():
        call = functools.partial(pool, photo, (_WINDOW, _WINDOW), axes=(0, 1), dtype=photo.dtype)
        result, expected = call(), plain()
        if not np.array_equal(result, expected):
            raise RuntimeError(f"{pool.__name__} differs from NumPy at {np.sum(result != expected)} values")
        seconds, numpy_seconds = (statistics.median(Trial("", each).samples(0.1)) for each in (call, plain))
        print(
            f"  {pool.__name__}: {seconds * 1e3:.3f} ms, equal to NumPy's reshape and reduce "
            f"({numpy_seconds * 1e3:.1f} ms) and {numpy_seconds / seconds:.0f} times as fast"
        )
        panels[f"{pool.__name__}, {_WINDOW}x{_WINDOW}"] = result

    with files.replacing(arguments.out) as path:
        _side_by_side(panels).save(path)
    print(f"Saved {arguments.out}. `poolkit bench` compares with tuned libraries.")
