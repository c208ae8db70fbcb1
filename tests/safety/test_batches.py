"""A plan is made for a batch that is rounded up, and its kernels keep within the smaller ones it serves."""

import pytest
from safety.families import STEM, WIDE, data, pool, table
from safety.processes import run_python

import poolkit as pk
from poolkit.backends import cpu
from poolkit.dispatch.cache import forget_plans


def unpool(*shape, axis):
    indices = data(*shape, dtype="int64")
    return table("unpool", "values", values=data(*shape), indices=indices, size=(9,), axes=(axis,))


LAST = {"axes": (1, 2)}
CALLS = {
    "channels first": lambda n: pool("max", data(n, 3, 9, 19), backward=True, **STEM),
    "channels last": lambda n: pool("avg", data(n, 6, 5, 19), backward=True, **LAST, **STEM),
    "reversed batch": lambda n: pool("max", data(n, 9, 19)[::-1], backward=True, **STEM),
    "masked": lambda n: pool("avg", data(n, 9, 19), where=data(n, 1, 19) > 2, backward=True, **STEM),
    "rows in bands": lambda n: pool("max", data(n, 64, 35), window=(3,), stride=2, padding=1, backward=True),
    "one band": lambda n: pool("max", data(n, 35), window=(3,), stride=2, padding=1, backward=True),
    "global": lambda n: pool("avg", data(n, 64, 7, 7), axes=(2, 3), backward=True),
    "short rows": lambda n: pool("avg", data(n, 16, 5, 5), backward=True, **STEM),
    "joined rows": lambda n: pool("avg", data(n, 512, 3), axes=2, backward=True),
    "one short row": lambda n: pool("max", data(n, 3), axes=1, backward=True),
    "large, bundled": lambda n: pool("max", data(n, 8, 70), backward=True, **WIDE),
    "large, wide rows": lambda n: pool("avg", data(n, 8, 140), backward=True, **WIDE),
    "large, small planes": lambda n: pool("max", data(n, 14, 14), backward=True, **WIDE),
    "large, channels last": lambda n: pool("max", data(n, 8, 8, 16), backward=True, **LAST, **WIDE),
    "large median": lambda n: pool("median", data(n, 8, 20), **WIDE),
    "rolling median": lambda n: pool("median", data(n, 200), window=(30,), stride=1, padding="causal"),
    "unpool": lambda n: unpool(n, 3, 5, axis=2),
    "unpool, channels last": lambda n: unpool(n, 5, 3, axis=1),
}


def test_no_kernel_strays_beyond_a_smaller_batch():
    script = """
        from safety.cases import check
        from safety.guards import Guards
        from safety.test_batches import CALLS

        with Guards().installed() as guards:
            for name, call in CALLS.items():
                for batch in (33, 35):
                    print(name, batch, flush=True)
                    check(call(batch), guards, sides=("front", "back"))
        print("done")
    """
    assert run_python(script).endswith("done")


@pytest.mark.parametrize("name", CALLS)
def test_batches_of_one_class_share_their_plans(name, monkeypatch):
    forget_plans()
    with pk.use_backend("cpu"):
        CALLS[name](34).run()
        monkeypatch.setattr(cpu, "prepare", lambda *_: pytest.fail("planned again"))
        CALLS[name](33).run()
