"""The `onnx.backend` interface. Pooling and Gather nodes run on poolkit, the rest on `onnx.reference`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict
from onnx.reference import ReferenceEvaluator

import poolkit as pk
from poolkit.onnx.operators import ops

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A graph that is ready to run any number of times."""

    def __init__(
        self, evaluator: ReferenceEvaluator, inputs: Sequence[str], outputs: Sequence[str], device: str
    ) -> None:
        self._evaluator = evaluator
        self._inputs = list(inputs)
        self._outputs = list(outputs)
        self._result = namedtupledict("Outputs", self._outputs)
        self._device = device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take one array, a list in the graph's order or a dict by name. Outputs index by place or name."""
        with pk.use_backend("cuda") if self._device.startswith("CUDA") else nullcontext():
            return self._result(*self._evaluator.run(self._outputs, self._by_name(inputs)))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, Mapping):
            if missing := [name for name in self._inputs if name not in inputs]:
                raise ValueError(f"inputs has {list(inputs)} but lacks {missing}.")
            return dict(inputs)
        values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
        if len(values) != len(self._inputs):
            raise ValueError(f"inputs has {len(values)} arrays, but the graph takes {self._inputs}.")
        return dict(zip(self._inputs, values, strict=True))


class PoolkitBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """True for "CPU", and for "CUDA" where poolkit can use a CUDA device."""
        if device not in ("CUDA", "CUDA:0"):
            return device in ("CPU", "CPU:0")
        try:
            with pk.use_backend("cuda"):
                return True
        except (ImportError, RuntimeError):
            return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device is usable and every node of the model has an implementation."""
        try:
            ReferenceEvaluator(model, new_ops=ops)
        except NotImplementedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Check a model and load its weights."""
        cls._require(device)
        super().prepare(model, device, **kwargs)
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value.name for value in graph.input if value.name not in weights]
        outputs = [value.name for value in graph.output]
        return PreparedModel(ReferenceEvaluator(model, new_ops=ops), inputs, outputs, device)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on its inputs.

        >>> node = onnx.helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2], strides=[2])
        >>> run_node(node, [np.array([[[1.0, 3.0, 4.0, 2.0]]])])["y"]
        array([[[3., 4.]]])
        """
        cls._require(device)
        super().run_node(node, inputs, device, outputs_info, **kwargs)
        opsets = {node.domain: kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        evaluator = ReferenceEvaluator(node, opsets=opsets, new_ops=ops)
        named_inputs, named_outputs = (
            [name for name in names if name] for names in (node.input, node.output)
        )
        return PreparedModel(evaluator, named_inputs, named_outputs, device).run(inputs)

    @classmethod
    def _require(cls, device: str) -> None:
        if not cls.supports_device(device):
            raise ValueError(f"device={device!r} is not available. Use 'CPU'; `poolkit info` lists the GPUs.")


is_compatible = PoolkitBackend.is_compatible
prepare = PoolkitBackend.prepare
run_model = PoolkitBackend.run_model
run_node = PoolkitBackend.run_node
supports_device = PoolkitBackend.supports_device
