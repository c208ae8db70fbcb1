"""OpenVINO, on a graph that holds only the pooling."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from poolkit.bench.peers import Options, direct
from poolkit.bench.peers.imaging import require
from poolkit.bench.trial import Trial
from poolkit.bench.workloads.base import Array, Arrays, element_type
from poolkit.bench.workloads.window import Window

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "uint8": "u8", "uint16": "u16"}


@functools.cache
def _openvino() -> tuple[Any, Any, Any]:
    # Its model converter, which is not needed here, reports every import to a telemetry service.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino
    import openvino.opset13

    return openvino, openvino.opset13, openvino.Core()


def _trial(name: str, work: Window, steps: list[Window], x: Array, threads: int) -> Trial:
    openvino, ops, core = _openvino()
    element = getattr(openvino.Type, _TYPES[work.dtype])
    node = parameter = ops.parameter(x.shape, element)
    if work.layout == "last":
        node = ops.transpose(node, np.array([0, x.ndim - 1, *work.axes]))
    for step in steps:
        pads, window, stride = list(step.padding), list(step.window), list(step.stride)
        if step.op == "max":
            node = ops.max_pool(node, stride, [1] * step.rank, pads, pads, window).output(0)
        else:
            node = ops.avg_pool(node, stride, pads, pads, window, exclude_pad=True).output(0)
    if work.layout == "last":
        node = ops.transpose(node, np.array([0, *range(2, x.ndim), 1])).output(0)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "EXECUTION_MODE_HINT": "ACCURACY",
    }
    request = core.compile_model(openvino.Model([node], [parameter]), "CPU", settings).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x.view(f"u{x.itemsize}"), openvino.Shape(x.shape), element))

    def read(result: Array) -> Array:
        return work.logical(result.view(element_type(work.dtype)))

    # The request keeps its result's memory between calls, which spares OpenVINO an allocation and a copy.
    return Trial(name, lambda: request.infer(share_outputs=True)[0], read)


def trials(work: Window, arrays: Arrays, options: Options) -> Iterator[Trial]:
    require(work, *_TYPES)
    for suffix, steps in direct.ways(work, options):
        yield _trial(f"infer{suffix}", work, steps, work.stored(arrays["x"]), options.threads)
