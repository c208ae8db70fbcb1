"""The manual's examples run, its links lead somewhere, and its reference matches the docstrings."""

import doctest
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import poolkit as pk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>> " in path.read_text("utf-8")]
OPTIONAL = "torch|torch_geometric|jax|onnx|onnxscript|onnxruntime|dask|distributed|zarr|xarray|pandas"
OPTIONAL += "|pyopencl|scipy|skimage|cv2|PIL"


def python_blocks(page):
    """The page with all but its Python blanked, so that a traceback's line numbers are the page's."""
    code, inside = [], False
    for line in page.read_text("utf-8").splitlines():
        is_fence = line.startswith("```")
        code.append(line if inside and not is_fence else "")
        inside = line == "```python" if is_fence else inside
    return "\n".join(code)


def anchors(page):
    """Of its headings, as GitHub spells them."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def skip_if_a_package_is_absent(error):
    if absent := re.search(rf"No module named '({OPTIONAL})'", str(error)):
        pytest.skip(f"needs {absent[1]}")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page).strip()], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run(page, tmp_path, require_backend):
    if 'use_backend("opencl")' in python_blocks(page):
        require_backend("opencl")
    # In a new process, as a reader would run them: some change settings.
    program = f"exec(compile({python_blocks(page)!r}, {str(page)!r}, 'exec'))"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode:
        skip_if_a_package_is_absent(done.stderr)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: str(path.relative_to(ROOT / "src/poolkit")))
def test_the_examples_in_docstrings_give_what_they_show(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(source.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        skip_if_a_package_is_absent(error)
        raise
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(
        module, extraglobs={"np": np, "pk": pk}, optionflags=flags, verbose=False
    )
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_reference_is_current():
    pytest.importorskip("torch.nn")
    pytest.importorskip("onnx.helper")
    script = runpy.run_path(str(ROOT / "scripts/build_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "run `make reference`"
