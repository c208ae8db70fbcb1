"""Every kernel family, on every target of the host, with its memory against a guard page at either end."""

import signal

import pytest
from safety.fuzz import fuzz
from safety.processes import run_python, start_python

from poolkit.backends.cpu.target import host_targets

SCRIPT = """
    from cases.targets import use_target
    from safety.cases import check
    from safety.families import FAMILIES
    from safety.guards import Guards

    with use_target({target!r}), Guards().installed() as guards:
        for name, family in FAMILIES.items():
            for length in {lengths}:
                print(name, length, flush=True)
                before = guards.launches
                check(family.case(length), guards, sides=("front", "back"))
                assert guards.launches > before
    print("done")
"""
each_target = pytest.mark.parametrize("target", [target.name for target in host_targets()])


@each_target
def test_no_kernel_strays_or_leaves_a_result_unwritten(target):
    assert run_python(SCRIPT.format(target=target, lengths=(3, 67))).endswith("done")


@pytest.mark.slow
@each_target
def test_nor_at_any_length_around_a_vector(target):
    for lengths in (range(1, 10), (15, 16, 17, 31, 32, 33), (63, 64, 65, 127, 128, 129)):
        assert run_python(SCRIPT.format(target=target, lengths=lengths)).endswith("done")


@pytest.mark.parametrize(
    ("side", "stray"), [("front", "operands[0][-1]"), ("back", "operands[0][5]"), ("back", "scratch[8]")]
)
def test_the_guards_catch_a_stray_read(side, stray):
    script = f"""
        import resource
        from backends.cpu.runtime.probes import compiled, launch
        from poolkit.backends.cpu.runtime import Job
        from safety.guards import Guards
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with Guards().installed() as guards:
            guards.use({side!r})
            kernel = compiled(lambda p, operands, parameters, begin, end, scratch: {stray})
            launch(Job(kernel, [], 1, scratch_bytes=64, cost=1), np.zeros(5))
    """
    with start_python(script) as process:
        process.communicate()
    assert -process.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_random_calls_match_the_reference():
    ran, kernels, failures = fuzz(first_seed=0, kinds=36, calls_of_a_kind=8)
    assert failures == []
    assert ran == 288 and kernels > 36
