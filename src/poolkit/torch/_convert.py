"""Switching a model's layers to poolkit and back. A layer keeps its class, by which other tools look it up.

Pickles of converted models hold the names of the functions here and of the `Bound` classes, which must stay.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from poolkit.backends.choice import chosen_backend
from poolkit.system.critical import import_module
from poolkit.torch import nn
from poolkit.torch._bound import Bound, BoundForward, CompiledForward, unbind
from poolkit.torch._crossover import graph_gains, lookup_gains, pool_gains
from poolkit.torch._drop_in import is_watched

Model = TypeVar("Model", bound=Module)
Forward = Callable[..., Any]

_log = logging.getLogger("poolkit.torch")


class StandIn(NamedTuple):
    """All that `convert` knows of a kind of layer. The first two take the layer and `forward`'s arguments."""

    forward: Forward  # gives any call's result, through the layer's own library where poolkit cannot
    gains: Callable[..., bool]  # whether a call is large enough to be quicker that way
    reason_to_leave: Callable[[Module], str | None] = lambda layer: None


_PYTORCH_CLASSES: dict[type, type[Module]] = {
    getattr(nn, name): getattr(torch.nn, name) for name in nn.__all__ if hasattr(torch.nn, name)
}
_PYTORCH_LAYERS = tuple(_PYTORCH_CLASSES.values())
# By the class's `forward`, which also finds the subclasses that parametrisation and FSDP make.
_STAND_INS: dict[Forward, StandIn] = {
    theirs.forward: StandIn(vars(ours)["forward"], lookup_gains if ours is nn.Embedding else pool_gains)
    for ours, theirs in _PYTORCH_CLASSES.items()
}


def convert(model: Model) -> Model:
    """Make the model's pooling, embedding and graph layers run on poolkit, in place, and return it.

    The graph layers are PyTorch Geometric's GCNConv, SAGEConv, GraphConv, GINConv and GATConv.
    Each layer keeps its class, parameters and hooks. One with a `forward` of its own is left alone.
    The logger `poolkit.torch` says, at INFO, which layers were switched and which were left.

    >>> import torch
    >>> layer = convert(torch.nn.MaxPool1d(2))
    >>> type(layer) is torch.nn.MaxPool1d, layer(torch.tensor([[1.0, 5.0]]))
    (True, tensor([[5.]]))
    """
    count = 0
    _learn_graph_layers()
    for name, layer in _layers("convert", model):
        if reason := _reason_to_leave(layer):
            _log.info("left %s (%s): %s", name, type(layer).__name__, reason)
        elif type(layer).forward in _STAND_INS:
            _switch(layer)
            _log.info("switched %s (%s)", name, type(layer).__name__)
            count += 1
    _log.info("convert switched %d of the layers of %s", count, type(model).__name__)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and make layers from `poolkit.torch.nn` PyTorch's own.

    The model can then be pickled for a place where poolkit is absent.

    >>> import pickle, torch
    >>> b"poolkit" in pickle.dumps(revert(convert(torch.nn.MaxPool2d(2))))
    False
    """
    for _, layer in _layers("revert", model):
        unbind(vars(layer))
        kind = type(layer)
        if theirs := _PYTORCH_CLASSES.get(type_before_parametrizations(layer)):
            # Parametrisation makes a subclass to hold its properties, which copies of the layer share.
            is_ours = kind in _PYTORCH_CLASSES
            layer.__class__ = theirs if is_ours else type(kind.__name__, (theirs,), dict(vars(kind)))
    return model


def _learn_graph_layers() -> None:
    """There can be none unless the user has imported PyTorch Geometric, which takes seconds."""
    if sys.modules.get("torch_geometric"):
        graphs = import_module("poolkit.torch._graphs")
        for theirs, ours in graphs.FORWARDS.items():
            _STAND_INS.setdefault(theirs, StandIn(ours, graph_gains, graphs.reason_to_leave))


def _layers(caller: str, model: Module) -> Iterator[tuple[str, Module]]:
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{caller}: model is TorchScript, whose layers are fixed. Pass the original module.")
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.jit.ScriptModule):
            yield name or "the model", layer


def _reason_to_leave(layer: Module) -> str | None:
    """None for a layer that can be switched, and for one of a kind that poolkit has nothing for."""
    kind = type(layer)
    if kind.forward in _STAND_INS:
        is_wrapped = not isinstance(vars(layer).get("forward"), Bound | None)
        return (
            "another tool has replaced its forward"
            if is_wrapped
            else _STAND_INS[kind.forward].reason_to_leave(layer)
        )
    if issubclass(kind, tuple(_PYTORCH_CLASSES)):
        return "it is poolkit's already"
    if any(vars(base).get("forward") in _STAND_INS for base in kind.__mro__):
        return "its class has a forward of its own"
    return None


def _switch(layer: Module) -> Module:
    # Copying the attributes would leave the copy's methods bound to this layer, so copies are made here too.
    vars(layer).update(
        forward=(BoundForward if issubclass(type(layer), _PYTORCH_LAYERS) else CompiledForward)(
            _forward, layer
        ),
        __reduce_ex__=Bound(_reduce, layer),
        _replicate_for_data_parallel=Bound(_replicate, layer),
    )
    return layer


def _forward(layer: Module, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward  # looked up now, since a tool may have changed the class or patched it
    # Another tool's wrapper may still call this after `revert`.
    stand_in = None if is_watched() or "__reduce_ex__" not in layer.__dict__ else _STAND_INS.get(forward)
    if stand_in and (stand_in.gains(layer, *args, **kwargs) or chosen_backend.get()):
        return stand_in.forward(layer, *args, **kwargs)
    return forward(layer, *args, **kwargs)


def _reduce(layer: Module, protocol: int) -> tuple[Any, ...]:
    return _new_switched, (type(layer),), unbind(dict(layer.__getstate__()))  # type: ignore[no-untyped-call]


def _new_switched(kind: type[Module]) -> Module:
    _learn_graph_layers()
    return _switch(kind.__new__(kind))


def _replicate(layer: Module) -> Module:
    replica = type(layer)._replicate_for_data_parallel(layer)  # type: ignore[no-untyped-call]
    is_wrapped = "forward" in unbind(vars(replica))
    return replica if is_wrapped else _switch(replica)
