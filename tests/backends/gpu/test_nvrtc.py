"""NVIDIA's own compiler takes every family for three generations of GPU. It needs no device."""

import functools
import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from backends.gpu.families import FAMILIES

import poolkit as pk
from poolkit.arrays.cuda.driver import CudaError
from poolkit.backends import reference
from poolkit.backends.gpu.codegen.dialects import spell
from poolkit.backends.gpu.codegen.fusion import SEPARATOR
from poolkit.backends.gpu.program import Limits
from poolkit.backends.gpu.runtime import nvrtc
from poolkit.backends.gpu.runtime.runner import program_for
from poolkit.backends.gpu.table import sort
from poolkit.dispatch.cache import forget_plans

pytest.importorskip("cuda.bindings.nvrtc")


def program_of(problem, strides, limits):
    symbolic = tuple(
        name for name, length in problem.lengths.items() if length > 1 and name not in problem.fixed
    )
    steps = tuple(strides[name] for name in (*problem.inputs, *problem.outputs))
    return program_for(problem, symbolic, steps, limits, ())[0]


@functools.cache
def kernels_of(name, capability=90):
    """The text of each kernel, and the names of its parts, for the problems that a family's call brings."""
    forget_plans()
    with (
        mock.patch.object(reference, "prepare", wraps=reference.prepare) as prepare,
        pk.use_backend("reference"),
    ):
        FAMILIES[name].call()
    limits = Limits(capability=capability)
    with mock.patch.object(sort, "ROUNDS_ALONE", (1,) if FAMILIES[name].threads else sort.ROUNDS_ALONE):
        programs = [program_of(*call.args[:2], limits) for call in prepare.call_args_list]
    return {
        kernel.text: set(kernel.name.split(SEPARATOR)) for program in programs for kernel in program.kernels
    }


def named_kernels(name, capability=90):
    return [
        text
        for text, parts in kernels_of(name, capability).items()
        if parts & {*FAMILIES[name].kernels.split()}
    ]


@functools.cache
def compiled(text, architecture):
    """Beside a driver NVRTC has a cache of its own, and a hit there would leave no log."""
    return nvrtc.compile_source(spell(text, "cuda"), architecture, "--ptxas-options=-v", "--no-cache")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_what_its_call_runs(name):
    assert set(FAMILIES[name].kernels.split()) <= set().union(*kernels_of(name).values())


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_compiles_without_spills_or_float_atomics(name, architecture):
    for text in named_kernels(name, int(architecture[3:])):
        result = compiled(text, architecture)
        assert result.cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", result.log)) == {"0"}, result.log
        assert not re.search(rb"\b(atom|red)\.\S*f(16|32|64)", result.ptx)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_vectorised])
def test_a_main_family_loads_16_bytes_at_once(name):
    ptx = b"".join(compiled(text, "sm_90").ptx for text in named_kernels(name))
    assert re.search(rb"ld\.global\S*\.(v4\.[ubf]32|v2\.[ubf]64)", ptx)


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        (np.float16, b"set.gt.u32.f16x2"),
        (ml_dtypes.bfloat16, b"set.gt.u32.bf16x2"),
        (np.int16, b"max.s16x2"),
        (np.uint8, b"max.u16x2"),
    ],
)
def test_narrow_maxima_use_packed_instructions(dtype, instruction):
    source = pk.explain(pk.max_pool, np.zeros((2, 8, 32), dtype), (2, 2), backend="cuda").source
    assert instruction in nvrtc.compile_source(source, "sm_90").ptx


def test_the_sort_ranks_by_votes_with_few_barriers():
    for text in named_kernels("scatter") + named_kernels("segments"):
        if "sort_block" in text or "sort_pass" in text:
            ptx = compiled(text, "sm_90").ptx
            assert b"vote.sync.ballot" in ptx and ptx.count(b"bar.sync") <= 7


def test_an_image_is_compiled_once_and_then_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path))
    source = pk.explain(pk.max_pool, np.zeros(8, np.float32), 2, backend="cuda").source
    first = nvrtc.image(source, "sm_90")
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert nvrtc.image(source, "sm_90") == first


def test_a_device_newer_than_the_compiler_gets_ptx_and_an_older_one_an_error(monkeypatch):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", "off")
    assert nvrtc.architecture_for(90) == "sm_90"
    image = nvrtc.image("__global__ void nothing() {}", nvrtc.architecture_for(990))
    assert b".entry" in image and image.endswith(b"\0")
    with pytest.raises(CudaError, match="cuda12"):
        nvrtc.architecture_for(20)


def test_a_driver_from_an_earlier_major_version_is_named():
    nvrtc.check_driver(99_000)
    with pytest.raises(CudaError, match="supports CUDA 11"):
        nvrtc.check_driver(11_080)
