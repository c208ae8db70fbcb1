"""The pooling shapes of oneDNN's benchdnn, read from ../shared/data/benchdnn if that folder is there."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from cases.windows import assert_close, assert_same_bits, on_reference

from poolkit.compat.onednn import pooling_backward, pooling_forward

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data" / "benchdnn"
ALGORITHMS = ["max", "avg_include_padding", "max", "avg_exclude_padding"]
MOST_TAPS = 500_000  # batch and channels shrink to keep a call near this


def problems():
    lines = (line for path in sorted(FOLDER.glob("shapes_*")) for line in path.read_text().splitlines())
    texts = (re.sub(r'n".*|#.*|[_\s]', "", line) for line in lines)
    return list(dict.fromkeys(text for text in texts if text))


def parse(text):
    """The logical sizes; the outputs; and kernel, strides, padding_l, padding_r and dilation."""
    keys = {key: int(number) for key, number in re.findall(r"([a-z]+)(-?\d+)", text)}
    named = "".join(axis for axis in "dhw" if f"i{axis}" in keys)
    axes = []
    for axis in {"h": "hh", "d": "ddd"}.get(named, named):
        size, window = keys[f"i{axis}"], keys[f"k{axis}"]
        stride, gap = keys.get(f"s{axis}", 1), keys.get(f"d{axis}", 0)
        extent = (gap + 1) * (window - 1) + 1
        outputs = keys.get(f"o{axis}") or int((size + 2 * keys.get(f"p{axis}", 0) - extent) / stride) + 1
        padding = (outputs - 1) * stride + extent - size
        left = keys.get(f"p{axis}", int(padding / 2) if f"o{axis}" in keys else 0)
        axes.append((size, outputs, window, stride, left, padding - left, gap))
    space, outputs, *geometry = zip(*axes, strict=True)
    return (keys.get("mb", 2), keys["ic"], *space), outputs, geometry


def check(text, algorithm, format):
    (batch, channels, *space), outputs, geometry = parse(text)
    planes = max(1, MOST_TAPS // max(math.prod(space), math.prod(outputs) * math.prod(geometry[0])))
    channels = min(channels, planes)
    dims = (min(batch, 2, planes // channels), channels, *space)
    shape = dims if format == "abx" else (dims[0], *space, channels)
    src = np.random.default_rng(0).integers(-9, 9, shape, np.int8).astype(np.float32)

    def run():
        dst, workspace = pooling_forward(src, algorithm, *geometry, format=format, training=True)
        grad = np.random.default_rng(1).integers(1, 9, dst.shape, np.int8).astype(np.float32)
        return dst, workspace, pooling_backward(grad, workspace, dims, algorithm, *geometry, format=format)

    found, expected = run(), on_reference(run)
    assert (found[0].shape[2:] if format == "abx" else found[0].shape[1:-1]) == outputs
    for pair in zip(found, expected, strict=True):
        if algorithm == "max":
            assert_same_bits(*pair)
        elif pair[0] is not None:
            assert_close(*pair, 2e-5)


@pytest.mark.parametrize(("number", "text"), list(enumerate(problems())))
def test_each_shape_in_one_algorithm_and_layout(kernel_backend, number, text):
    check(text, ALGORITHMS[number // 2 % 4], ["abx", "axb"][number % 2])


@pytest.mark.slow
@pytest.mark.parametrize("text", problems())
def test_each_shape_in_every_algorithm_and_layout(text):
    for algorithm in ALGORITHMS[1:]:
        check(text, algorithm, "abx")
        check(text, algorithm, "axb")
