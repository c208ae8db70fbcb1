"""LLVM IR text to machine code, for any target."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm

from poolkit.backends.cpu.target import Target
from poolkit.system.critical import critical_section

_lock = threading.RLock()


@contextlib.contextmanager
def using_llvm() -> Iterator[None]:
    """Surrounds every use of LLVM. As a decorator it also covers the finalisers of the function's locals."""
    with critical_section(), _lock:
        yield


@using_llvm()
def object_code(ir: str, target: Target, effort: int = 2) -> bytes:
    """A position-independent object file. `effort` is the code generator's optimisation level."""
    with _optimised(ir, target) as module:
        return bytes(_machine(target, effort).emit_object(module))


@using_llvm()
def assembly(ir: str, target: Target) -> str:
    """The same code as text. The host need not be able to run it."""
    with _optimised(ir, target) as module:
        return str(_machine(target, 2).emit_assembly(module))


@functools.cache
def _machine(target: Target, effort: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    model = "large" if "windows" in target.triple else "small"  # LLVM's linker there scatters the sections
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=effort, reloc="pic", codemodel=model
    )


@contextlib.contextmanager
def _optimised(ir: str, target: Target) -> Iterator[Any]:
    # A context of its own, because the global one keeps every constant and type for good. Functions get no
    # "min-legal-vector-width" attribute: only with one does LLVM split 512-bit vectors in two.
    context = llvm.create_context()
    try:
        module = llvm.parse_assembly(ir, context)
    except BaseException:
        context.detach()  # the traceback may hold a module, whose finaliser would crash without its context
        raise
    with context, module:
        machine = _machine(target, 2)
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        _simplify(module, machine)
        yield module


def _simplify(module: Any, machine: Any) -> None:
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        _passes().run(module, builder)


@functools.cache  # llvmlite never frees a pass manager
def _passes() -> Any:
    """Generators vectorise, unroll, share and hoist for themselves: GVN or all of -O1 gained them nothing."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes
