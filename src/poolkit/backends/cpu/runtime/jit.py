"""Getting machine code into this process: from memory, else from disk, else from its generator."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from poolkit import cache
from poolkit.backends.cpu.runtime import foreign
from poolkit.backends.cpu.runtime.compiler import object_code, using_llvm
from poolkit.backends.cpu.runtime.ir_builder import ModuleBuilder
from poolkit.backends.cpu.target import Target, host_targets
from poolkit.system import host
from poolkit.system.finalisers import Finaliser

KERNELS_KEPT = 1024
_GENERATORS = ("spec", "formulas", "backends/cpu", "system")
_COMPILER = "backends/cpu/runtime/compiler.py"
# ORC keeps a little of each library that it has unloaded, until the linker itself goes.
_LIBRARIES_PER_LINKER = 256


class Compiled:
    """Loaded machine code, which stays loaded for as long as this object lives."""

    __slots__ = ("__weakref__", "_finaliser", "address", "symbols")

    @using_llvm()
    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        while _unused:
            _unused.pop().unload()
        library = _Library(code, exports, imports or {})
        self.symbols = {name: int(library.tracker[name]) for name in exports}
        self.address = self.symbols[exports[0]]
        # A finaliser may run inside LLVM's own calls, so it only takes note.
        self._finaliser = Finaliser(functools.partial(_unused.append, library))


def compile_kernel(key: str, emit: Callable[[], str], target: Target) -> Compiled:
    """The function `@kernel` of the IR that `emit` gives. `key` must say all that this IR depends on."""
    with using_llvm():
        kernel = _kernels.pop((key, target), None)
        if kernel is None:
            if not any(target.name == each.name for each in host_targets()):
                raise ValueError(f"this processor cannot run {target.name} code. `assembly` cross-compiles.")
            kernel = Compiled(cached_code(key, emit, target), ["kernel"])
        _kernels[key, target] = kernel
        if len(_kernels) > KERNELS_KEPT:
            _kernels.popitem(last=False)
        return kernel


def load_module(
    key: str,
    emit: Callable[[ModuleBuilder], None],
    exports: Sequence[str],
    imports: Mapping[str, int] | None = None,
    effort: int = 2,
) -> Compiled:
    """Code that is no kernel, and may call into Python. It is never unloaded."""

    def generate() -> str:
        emit(module := ModuleBuilder())
        return str(module)

    foreign.check_layouts()
    key = f"{key} {foreign.TYPE_OFFSET} {foreign.PAYLOAD_OFFSET} {foreign.ITEMS_OFFSET}"
    code = Compiled(
        cached_code(key, generate, host_targets()[-1], effort),
        exports,
        {**foreign.IMPORTS, **(imports or {})},
    )
    foreign.keep_forever(code)
    return code


def cached_code(key: str, emit: Callable[[], str], target: Target, effort: int = 2) -> bytes:
    """Object code, filed under its key, which saves generating it, and under its IR, which outlasts edits."""

    def through_disk(name: str, version: str | None, make: Callable[[], bytes]) -> bytes:
        if version is None:
            return make()
        entry = f"{version} {llvm.llvm_version_info} {target} {effort} {name}"
        code = cache.read(entry)
        if code is None:
            cache.write(entry, code := make())
        return code

    def generate() -> bytes:
        ir = emit()
        return through_disk(ir, cache.source_version(_COMPILER), lambda: object_code(ir, target, effort))

    return through_disk(key, cache.source_version(*_GENERATORS), generate)


class _Linker:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.engine = llvm.create_lljit_compiler(use_jit_link=host.USES_JIT_LINK, suppress_errors=True)
        self.linked = 0


class _Library:
    _newest_linker: _Linker | None = None

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        linker = _Library._newest_linker
        if linker is None or linker.linked == _LIBRARIES_PER_LINKER:
            linker = _Library._newest_linker = _Linker()
        linker.linked += 1
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in {**host.imports_of(code), **imports}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        try:
            self.tracker: Any = builder.link(linker.engine, f"library{linker.linked}")
        except RuntimeError as error:
            raise RuntimeError(f"a generated kernel needs a symbol that is missing: {error}") from None
        self._linker = linker

    def unload(self) -> None:
        self.tracker.close()


_kernels: OrderedDict[tuple[str, Target], Compiled] = OrderedDict()
_unused: list[_Library] = []
