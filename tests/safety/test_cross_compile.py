"""Every kernel family compiles for processors that this one is not, and uses their vectors."""

import re
from unittest import mock

import pytest
from safety.families import FAMILIES

import poolkit as pk
from poolkit.backends import cpu, reference
from poolkit.backends.cpu import target as targets
from poolkit.backends.cpu.runtime import assembly
from poolkit.dispatch.cache import forget_plans

VECTOR_REGISTER = {
    "neon": r"\bv\d+\.(16b|8h|4s|2d)\b|\bq\d+\b",
    "avx512": r"%zmm",
    "sse": r"ps\s.*%xmm|\bp\w+\s.*%xmm",
}
# The guard-page test has already compiled, linked and run the host's own.
_HOST = {target.name for target in targets.host_targets()}
TARGETS = [pytest.param(name, marks=[pytest.mark.slow] * (name in _HOST)) for name in VECTOR_REGISTER]
CALL = r"^\s+(?:bl|b|callq|jmp)\s+([A-Za-z_]\w*)"
IN_EVERY_C_LIBRARY = {"memcpy", "memmove", "memset"}


def kernels_for(family, target):
    """The reference runs the call, which shows the problems in it, gradients included."""
    forget_plans()
    with mock.patch.object(reference, "prepare", wraps=reference.prepare) as spy, pk.use_backend("reference"):
        family.case(family.usual).run()
    with mock.patch.object(cpu, "current_target", lambda: targets.TARGETS[target]):
        return [cpu.prepare(*call.args) for call in spy.call_args_list]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_call_reaches_the_family_that_it_stands_for(name):
    found = " ".join(kernel.name for kernel in kernels_for(FAMILIES[name], "avx2"))
    assert all(expected in found for expected in FAMILIES[name].kernels), found


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FAMILIES)
def test_kernels_use_vectors_and_need_no_runtime_library(name, target):
    for kernel in kernels_for(FAMILIES[name], target):
        modules = re.split(r"(?m)^(?=define )", kernel.source())[1:]
        assert modules
        code = "\n".join(assembly(module, targets.TARGETS[target]) for module in modules)
        assert set(re.findall(CALL, code, re.MULTILINE)) <= IN_EVERY_C_LIBRARY, kernel.name
        assert re.search(VECTOR_REGISTER[target], code) or not FAMILIES[name].is_vectorised, kernel.name
