"""Outside programs are written against these names, so a change to them must be deliberate.

After an addition, `python tests/safety/test_interface.py` rewrites interface.txt.
"""

import importlib
import inspect
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("interface.txt")
COMPAT = [f"poolkit.compat.{name}" for name in ("mocha", "onednn", "paddle", "tiny_dnn", "torch7")]
# Each with a module that it needs.
MODULES = {
    **dict.fromkeys(
        ["poolkit", "poolkit.cache", "poolkit.ndimage", "poolkit.optim", "poolkit.post", *COMPAT], "numpy"
    ),
    **dict.fromkeys(
        ["poolkit.torch", "poolkit.torch.functional", "poolkit.torch.nn", "poolkit.torch.optim"], "torch.nn"
    ),
    "poolkit.jax": "jax.numpy",
    **dict.fromkeys(["poolkit.onnx", "poolkit.onnx.backend"], "onnx.helper"),
}


def interface(module_name):
    """A line for each public name. Classes give none of their own signature: PyTorch's are PyTorch's."""
    module = importlib.import_module(module_name)
    lines = []
    for name in sorted(module.__all__):
        value, spelled = getattr(module, name), ""
        if inspect.isroutine(value):
            parameters = inspect.signature(value).parameters.values()
            spelled = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        lines.append(f"{module_name}: {name}{spelled}")
    return lines


@pytest.mark.parametrize("module", MODULES)
def test_public_names_and_signatures_are_unchanged(module):
    pytest.importorskip(MODULES[module])
    assert interface(module) == [
        line for line in PINNED.read_text().splitlines() if line.startswith(f"{module}:")
    ]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for module in MODULES for line in interface(module)))
