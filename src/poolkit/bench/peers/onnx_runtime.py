"""ONNX Runtime, on a graph that holds only the pooling."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import onnxruntime
from onnx import helper

from poolkit.bench.peers import Options, direct
from poolkit.bench.peers.imaging import require
from poolkit.bench.trial import Skipped, Trial
from poolkit.bench.workloads.base import Array, Arrays
from poolkit.bench.workloads.window import Window


def _node(step: Window, source: str, result: str) -> Any:
    if step.op == "avg" and step.window == step.shape[2:] and not any(step.padding):
        return helper.make_node("GlobalAveragePool", [source], [result])
    geometry: dict[str, Any] = {"kernel_shape": step.window, "strides": step.stride, "pads": step.padding * 2}
    if step.layout == "last":
        return helper.make_node("NhwcMaxPool", [source], [result], domain="com.microsoft", **geometry)
    return helper.make_node("MaxPool" if step.op == "max" else "AveragePool", [source], [result], **geometry)


def _model(steps: list[Window], x: Array) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [_node(step, f"x{n}", f"x{n + 1}") for n, step in enumerate(steps)],
        "pool",
        [helper.make_tensor_value_info("x0", element, x.shape)],
        [helper.make_tensor_value_info(f"x{len(steps)}", element, None)],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def trials(work: Window, arrays: Arrays, options: Options) -> Iterator[Trial]:
    require(work, "float32", "float16", "uint8")
    if work.layout == "last" and work.dtype != "uint8":
        raise Skipped("pools only 8-bit data channels-last")
    onnxruntime.disable_telemetry_events()
    x = work.stored(arrays["x"])
    levels = onnxruntime.GraphOptimizationLevel
    # The highest level reorders to a blocked layout and back, which does not always pay.
    for name, level in (("plain", levels.ORT_ENABLE_EXTENDED), ("all optimisations", levels.ORT_ENABLE_ALL)):
        for suffix, steps in direct.ways(work, options):
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = options.threads
            settings.graph_optimization_level = level
            session = onnxruntime.InferenceSession(
                _model(steps, x), settings, providers=["CPUExecutionProvider"]
            )
            yield Trial(name + suffix, partial(session.run, None, {"x0": x}), lambda ys: work.logical(ys[0]))
