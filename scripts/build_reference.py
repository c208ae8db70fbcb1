"""Writes docs/reference.md from the public docstrings. Run it with `make reference`."""

from __future__ import annotations

import importlib
import inspect
import operator
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = (
    "poolkit",
    "poolkit.optim",
    "poolkit.post",
    "poolkit.cache",
    "poolkit.ndimage",
    "poolkit.torch",
    "poolkit.torch.optim",
    "poolkit.jax",
    "poolkit.onnx.backend",
    *(f"poolkit.compat.{name}" for name in ("torch7", "mocha", "paddle", "tiny_dnn", "onednn")),
)


# Classes are listed by name, with the methods to describe. Other layers are PyTorch's, and so are their docs.
CLASSES = {
    "poolkit.optim": {"SGD": ("step", "state_dict", "load_state_dict"), "Adagrad": (), "Adam": ()},
    "poolkit.torch": {"nn.EmbeddingBagCollection": ("forward",)},
    "poolkit.torch.optim": {"SGD": (), "Adagrad": (), "SparseAdam": ()},
}


def _signature(function: Any) -> str:
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty)).replace("'", '"')


def _paragraph(text: str) -> str:
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    heading, _, entries = text.partition(":\n")
    if heading not in ("Args", "Returns", "Raises"):
        return text
    entries = inspect.cleandoc("\n" + entries)
    bullets = re.sub(r"^([\w*, ]+):", r"- `\1`:", re.sub(r"\n +", " ", entries), flags=re.MULTILINE)
    return bullets if heading == "Args" else f"{heading}:\n\n{bullets}"


def _markdown(documented: Any) -> Iterator[str]:
    return map(_paragraph, filter(None, (inspect.getdoc(documented) or "").split("\n\n")))


def _public_functions(module: Any) -> dict[str, Any]:
    """What `__all__` lists or else what the module defines, in the order of the source."""
    routines = inspect.getmembers(module, inspect.isroutine)
    members = {name: member for name, member in routines if (member.__module__ or "").startswith("poolkit")}
    if hasattr(module, "__all__"):
        members = {name: member for name, member in members.items() if name in module.__all__}
    else:
        members = {name: member for name, member in members.items() if member.__module__ == module.__name__}

    def place(name: str) -> tuple[bool, bool, str, int]:
        function = inspect.unwrap(members[name])
        home = function.__module__
        return home != "poolkit.api.pool", home != "poolkit.api.table", home, function.__code__.co_firstlineno

    return {name: members[name] for name in sorted(members, key=place) if not name.startswith("_")}


def _classes(module: Any) -> Iterator[tuple[str, Any]]:
    for name, methods in CLASSES.get(module.__name__, {}).items():
        yield name, (kind := operator.attrgetter(name)(module))
        for method in methods:
            yield f"{name}.{method}", types.MethodType(getattr(kind, method), kind)  # without `self`


def reference() -> str:
    parts = [
        "# Reference",
        "Built from the docstrings by `make reference`. In the examples, `np` is NumPy and `pk` is poolkit.",
    ]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", *_markdown(module)]
        for name, function in (*_public_functions(module).items(), *_classes(module)):
            parts += [f"### `{name}`", f"`{name}{_signature(function)}`", *_markdown(function)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
