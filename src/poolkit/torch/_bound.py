"""A method of one layer, which lies in that layer's `__dict__` and so leaves its class alone."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame
from torch._guards import TracingContext
from torch.nn import Module


class Bound:
    """Like `types.MethodType(function, layer)`, which could not be pickled and would form a cycle.

    In a cycle, a dropped layer would keep its table until the next garbage collection, and `DataParallel`
    drops a replica at every step. So the layer is held weakly, and its attributes strongly: as the layer
    goes, its methods leave those attributes, which then last only as long as a caller holds a method.
    """

    def __init__(self, function: Callable[..., Any], layer: Module) -> None:
        self.function, self._kind, self._attributes = function, type(layer), vars(layer)
        self._reference = weakref.ref(layer, functools.partial(_let_go, vars(layer)))

    def layer(self) -> Module:
        layer = self._reference()
        if layer is None:
            layer = object.__new__(self._kind)
            layer.__dict__ = self._attributes
        return layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.layer(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.layer())


class BoundForward(Bound):
    """Passes for the class's own `forward` with tools that read its source, such as TorchScript."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Dynamo traces `__call__` instead: its guards on a method need a real one.
        return type(self) if TracingContext.try_get() else types.MethodType

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        layer = self.layer()
        return type(layer).forward.__get__(layer)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class CompiledForward(BoundForward):
    """For layers of other libraries, whose `forward` Dynamo does compile when it meets one by itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.layer(), *args, **kwargs)


# After a graph break, Dynamo leaves PyTorch's own layers uncompiled. It would compile this one frame for
# every layer, up to its limit. `torch.compiler.disable` would import the compiler, and break the graph.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(Bound.__call__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))


def unbind(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the bound methods out of a layer's attributes, in place. Another tool's `forward` stays."""
    for name in ("forward", "__reduce_ex__", "_replicate_for_data_parallel"):
        if isinstance(attributes.get(name), Bound):
            del attributes[name]
    return attributes


def _let_go(attributes: dict[str, Any], _: object) -> None:
    unbind(attributes)
