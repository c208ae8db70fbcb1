import ast
import mmap
from pathlib import Path

import numpy as np

from poolkit.system import host


def public_names(body, within=""):
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from public_names(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield within + node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)


def test_every_system_offers_the_same():
    sources = [Path(host.__file__).with_name(name).read_text("utf-8") for name in ("posix.py", "windows.py")]
    posix, windows = (
        {name for name in public_names(ast.parse(text).body) if name.lstrip("(")[0] != "_"}
        for text in sources
    )
    assert posix == windows
    assert {"cores", "NativeCalls.start_thread"} < posix


def test_mapped_memory_counts_towards_the_peak():
    size = 4096 * mmap.PAGESIZE
    np.frombuffer(host.map_memory(size), np.uint8)[:] = 1
    assert size < host.peak_memory() < host.physical_memory()
