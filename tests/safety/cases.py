"""A call of a public function, and the check that the CPU back end answers it as the reference does."""

import ctypes
import functools
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

import poolkit as pk
from poolkit.api.public import describe_call
from poolkit.frameworks import host
from poolkit.spec.dtypes import dtype_of
from poolkit.spec.post import PostOp

REFUSALS = (ValueError, TypeError, IndexError)


@dataclass
class Case:
    function: str
    arguments: dict
    wrt: tuple = ()  # if any, the call goes through `vjp` and takes these gradients
    may_be_refused: bool = False
    is_exact: bool = True  # integer results must be equal; if not, they may be rounded the other way
    seed_layout: object = field(default=np.asarray, repr=False)

    def __str__(self):
        listed = ", ".join(f"{name}={_describe(value)}" for name, value in self.arguments.items())
        return f"{self.function}({listed})" + (f" wrt {self.wrt}" if self.wrt else "")

    @property
    def written(self):
        return None if self.wrt else self.arguments.get("table" if self.function == "scatter" else "out")

    def run(self):
        function = getattr(pk, self.function)
        if not self.wrt:
            result = function(**self.arguments)
            return list(result) if isinstance(result, tuple) else [result]
        result, backward = pk.vjp(function, wrt=self.wrt, **self.arguments)
        results = list(result) if isinstance(result, tuple) else [result]
        seed = (np.arange(results[0].size) % 7 - 3).reshape(results[0].shape).astype(results[0].dtype)
        return [*results, *backward(self.seed_layout(seed))]


class Tangent(Case):
    """The forward derivative along x + 1, which only frameworks ask for."""

    def run(self):
        x = self.arguments["x"]
        problem = describe_call(getattr(pk, self.function), **self.arguments).problem.recording(["x"])
        step = problem.tangent("x", dtype_of(x.dtype))
        operands = dict(zip(problem.outputs, host.solve(problem, [x]), strict=True), x=x, seed=x + 1)
        return host.solve(step.problem, [operands[name] for name in step.sources])


OPTIMISERS = {
    "sgd": pk.optim.SGD,
    "adagrad": pk.optim.Adagrad,
    "rowwise_adagrad": functools.partial(pk.optim.Adagrad, rowwise=True),
    "adam": pk.optim.Adam,
}


@dataclass
class OptimiserStep(Case):
    """On the arguments of a scatter, and from a state that is not zero. Gives the table and that state."""

    rule: str = "sgd"

    def __str__(self):
        return f"{self.rule} in place of {super().__str__()}"

    def run(self):
        options = dict(self.arguments)
        optimiser = OPTIMISERS[self.rule](options.pop("table"), 0.5)
        for array in optimiser.state.values():
            array.flat = np.arange(array.size) % 5 + 1
        optimiser.step(options.pop("ids"), options.pop("rows"), **options)
        return [optimiser.table, *optimiser.state.values()]


def check(case, guards, sides=("front", "back", None)):
    """The reference's answer or its error, the same bits from each side, and no other byte changed."""
    with pk.use_backend("reference"), np.errstate(all="ignore"):
        expected = outcome_of(case)
    first = None
    for side in sides:
        guards.use(side)
        found = outcome_of(case)
        if isinstance(expected, Exception) or isinstance(found, Exception):
            assert repr(found) == repr(expected), (
                f"{found!r:.300} where the reference gives {expected!r:.300}"
            )
        elif first is None:
            first = found
            for number, (result, wanted) in enumerate(zip(found, expected, strict=True)):
                _assert_close(case, number, result, wanted)
        else:
            for a, b in zip(found, first, strict=True):
                assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), "two runs gave different bits"


def outcome_of(case):
    """Copies of the results, or the error. The arguments are then put back as they were."""
    owners = [_owner(value) for value in case.arguments.values() if isinstance(value, np.ndarray)]
    before = [ctypes.string_at(owner.ctypes.data, owner.nbytes) for owner in owners]
    written = case.written if isinstance(case.written, np.ndarray) else None
    old = None if written is None else written.copy()
    try:
        outcome = [result.copy() for result in case.run()]
    except REFUSALS as error:
        if not case.may_be_refused:
            raise
        outcome = error
    else:
        if written is not None:
            written[...] = old
    after = [ctypes.string_at(owner.ctypes.data, owner.nbytes) for owner in owners]
    assert after == before, f"memory outside the result changed (outcome: {outcome!r:.200})"
    return outcome


def _assert_close(case, number, result, wanted):
    assert (type(result), result.shape, result.dtype) == (type(wanted), wanted.shape, wanted.dtype)
    assert np.array_equal(np.ma.getmaskarray(result), np.ma.getmaskarray(wanted)), "the masks differ"
    result, wanted = np.asarray(result), np.asarray(wanted)
    if result.tobytes() == wanted.tobytes():
        return
    dtype = dtype_of(result.dtype)
    if not dtype.is_float and (case.is_exact or number > 0):
        wrong = result != wanted
    else:
        given = [a for a in case.arguments.values() if isinstance(a, np.ndarray)]
        tolerance = 1e-11 if all(a.dtype.name == "float64" for a in (given[0], result)) else 3e-5
        if dtype.is_narrow_float:
            tolerance = 1.01 * float(ml_dtypes.finfo(dtype.numpy).eps)
        with np.errstate(all="ignore"):
            a, b = result.astype(float), wanted.astype(float)
            floor = tolerance * max(abs(case.arguments.get("scale") or 1), 1) if dtype.is_float else 1
            wrong = ~np.isclose(a, b, tolerance, floor, equal_nan=True)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"output {number} is {result[at]}, not {wanted[at]}, at {at} ({wrong.sum()} of {wrong.size})"
        )


def _owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _describe(value):
    if isinstance(value, np.ndarray):
        masked = "masked " if isinstance(value, np.ma.MaskedArray) else ""
        return f"<{masked}{value.dtype} {value.shape} strides {value.strides}>"
    if isinstance(value, list) and value and isinstance(value[0], PostOp):
        return str([(str(op.step), *map(_describe, op.operands)) for op in value])
    return repr(value)
