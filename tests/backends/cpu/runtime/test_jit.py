import gc
import weakref
from collections import OrderedDict
from dataclasses import replace

import pytest
from backends.cpu.runtime.probes import program_of

from poolkit import cache
from poolkit.backends.cpu.runtime import Job, assembly, compile_kernel, jit
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder
from poolkit.backends.cpu.runtime.launcher import emit_runtime
from poolkit.backends.cpu.target import TARGETS, current_target


def returning(number):
    return f"define i64 @kernel(ptr, ptr, i64, i64, ptr) {{ ret i64 {number} }}"


def run(kernel):
    return program_of(Job(kernel, [], 1, cost=1), 0).launch()


def never(*_):
    raise AssertionError("this should have come from a cache")


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_kernels", OrderedDict())
    monkeypatch.setattr(cache, "source_version", lambda *paths: "1")


def test_a_kernel_is_generated_once_then_found_in_memory_then_on_disk():
    first = compile_kernel("seven", lambda: returning(7), current_target())
    assert compile_kernel("seven", never, current_target()) is first
    jit._kernels.clear()
    assert run(compile_kernel("seven", never, current_target())) == 7


def test_an_edited_generator_runs_again_and_only_changed_code_is_compiled(monkeypatch):
    for number in (1, 2):
        compile_kernel(str(number), lambda n=number: returning(n), current_target())
    jit._kernels.clear()
    monkeypatch.setattr(cache, "source_version", lambda *paths: "2" if "formulas" in paths else "1")
    assert run(compile_kernel("1", lambda: returning(3), current_target())) == 3
    monkeypatch.setattr(jit, "object_code", never)
    assert run(compile_kernel("2", lambda: returning(2), current_target())) == 2


def test_code_for_another_processor_or_llvm_is_not_used(monkeypatch):
    target = current_target()
    jit.cached_code("key", lambda: returning(1), replace(target, features=target.features + ",-crc32"))
    assert run(compile_kernel("key", lambda: returning(2), target)) == 2
    jit._kernels.clear()
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    assert run(compile_kernel("key", lambda: returning(3), target)) == 3


@pytest.mark.parametrize("offset", ["TYPE_OFFSET", "PAYLOAD_OFFSET", "ITEMS_OFFSET"])
def test_code_for_a_python_with_another_layout_is_not_used(monkeypatch, offset):
    def load(number):
        def kernel():
            return number

        return jit.load_module("module", lambda p: p.function(kernel), ["kernel"])

    with monkeypatch.context() as patch:
        patch.setattr(jit.foreign, "check_layouts", lambda: None)
        patch.setattr(jit.foreign, offset, 99)
        load(1)
    assert run(load(2)) == 2


def test_evicted_code_is_unloaded_only_when_no_job_uses_it(monkeypatch):
    monkeypatch.setattr(jit, "KERNELS_KEPT", 2)
    monkeypatch.setattr(jit, "_LIBRARIES_PER_LINKER", 3)
    monkeypatch.setattr(jit._Library, "_newest_linker", None)
    kernels = [compile_kernel(str(n), lambda n=n: returning(n), current_target()) for n in range(10)]
    launch = program_of(Job(kernels[1], [], 1, cost=1), 0).launch
    kernels = [weakref.ref(kernel) for kernel in kernels]
    gc.collect()
    compile_kernel("one more", lambda: returning(0), current_target())
    assert [n for n, kernel in enumerate(kernels) if kernel()] == [1, 9]
    assert launch() == 1


@pytest.mark.parametrize(
    "ir",
    [
        "declare i64 @absent()\ndefine i64 @kernel() { %x = call i64 @absent()\nret i64 %x }",
        "define i64 @misnamed() { ret i64 0 }",
        "define i64 @kernel() { %x = add i64 %x, 1\nret i64 %x }",
        "not IR",
    ],
)
def test_broken_code_raises_and_harms_nothing(ir):
    with pytest.raises(RuntimeError):
        compile_kernel("broken", lambda: ir, current_target())
    assert run(compile_kernel("sound", lambda: returning(5), current_target())) == 5


def test_code_that_the_host_cannot_run_is_refused():
    foreign = TARGETS["neon" if current_target().is_x86 else "sse"]
    with pytest.raises(ValueError, match="cannot run"):
        compile_kernel("foreign", never, foreign)


def test_512_bit_vectors_stay_whole_on_processors_that_prefer_256():
    ir = """define <16 x float> @kernel(ptr %p) {
        %x = load <16 x float>, ptr %p
        %y = fadd <16 x float> %x, %x
        ret <16 x float> %y }"""
    assert "zmm" in assembly(ir, replace(TARGETS["avx512"], cpu="skylake-avx512"))


@pytest.mark.parametrize(
    ("name", "triple", "sign"),
    [
        ("neon", "aarch64-unknown-linux-gnu", "FPCR"),
        ("neon", "arm64-apple-darwin23", "_launch:"),
        ("sse", "x86_64-pc-windows-msvc-elf", "__chkstk"),  # a frame of several pages must touch each in turn
    ],
)
def test_the_runtime_itself_compiles_for_other_platforms(name, triple, sign):
    target = replace(TARGETS[name], triple=triple)
    emit_runtime(module := ModuleBuilder(), target)
    assert sign in assembly(str(module), target)
