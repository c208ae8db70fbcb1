"""What `torch.export` files hold. saved/ has the text of each format, with the results that it gave."""

import dataclasses
import io
import json
import math
import zipfile
from pathlib import Path

import pytest

import poolkit as pk

torch = pytest.importorskip("torch")

import poolkit.torch  # noqa: E402
from poolkit.frameworks.torch import schema  # noqa: E402
from poolkit.spec.problem import Problem  # noqa: E402
from poolkit.spec.update import Update  # noqa: E402

SAVED = {
    f"{path.stem}: {case['name']}": case
    for path in sorted(Path(__file__).with_name("saved").glob("*.jsonl"))
    for case in map(json.loads, path.read_text().splitlines())
}
CALLS = {name: case["calls"] for name, case in SAVED.items() if "calls" in case}
PAIRS = (
    "{`version`:2,`is`:`pool`,`geometry`:{`is`:`geometry`,`shape`:[4],`axes`:[0],`windows`:[{`is`:`axis`,"
    "`size`:4,`window`:2,`stride`:2,`outputs`:2}]},`reduction`:`max`,`source`:{`is`:`dtype`,`name`:`float32`},"
    "`result`:{`is`:`dtype`,`name`:`float32`}}"
)


def live(value, requires_grad=False):
    if isinstance(value, dict):
        tensor = torch.tensor(value["values"], dtype=getattr(torch, value["dtype"]))
        return tensor.requires_grad_(requires_grad and tensor.is_floating_point())
    return [live(entry, requires_grad) for entry in value] if isinstance(value, list) else value


def assert_as_recorded(found, recorded):
    torch.testing.assert_close(list(found), live(recorded), equal_nan=True)


def gradients(results, tensors):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return torch.autograd.grad([result.sum() for result in results], leaves)


def run_pairs(text):
    return torch.ops.poolkit.run(text, [], [], [torch.tensor([1.0, 4, 3, 2])])[0].tolist()


@pytest.mark.parametrize("name", CALLS)
def test_saved_calls_give_the_results_that_they_gave(name):
    with pk.use_backend("reference"):
        for call in CALLS[name]:
            arguments = live(call["arguments"])
            results = getattr(torch.ops.poolkit, call["operator"].removesuffix(".default"))(*arguments)
            assert_as_recorded(results or arguments[-1:], call["results"])
        if "gradients" in SAVED[name]:
            arguments = live(CALLS[name][0]["arguments"], requires_grad=True)
            results = torch.ops.poolkit.run(*arguments)
            assert_as_recorded(gradients(results[:1], arguments[-1]), SAVED[name]["gradients"])


@pytest.mark.parametrize("name", sorted(SAVED.keys() - CALLS.keys()))
def test_a_saved_program_with_dynamic_shapes_loads_and_trains(name):
    case = SAVED[name]
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member, text in case["files"].items():
            archive.writestr(member, text)
    arguments = live(case["arguments"], requires_grad=True)
    results = torch.export.load(io.BytesIO(file.getvalue())).module()(*arguments)
    assert_as_recorded(results, case["results"])
    assert_as_recorded(gradients(results, arguments), case["gradients"])


def test_old_text_is_the_same_problem_when_saved_again():
    for call in (call for calls in CALLS.values() for call in calls):
        problem = schema.decode(*call["arguments"][:2])
        assert repr(schema.decode(*schema.encode(problem))) == repr(problem)


def test_the_text_is_as_documented():
    assert run_pairs(PAIRS) == [4, 3]
    assert schema.encode(schema.decode(PAIRS, [])) == (PAIRS, [])


@pytest.mark.parametrize("fill", [0, -0.0, math.nan, -math.inf, 2**63 - 1])
def test_numbers_are_saved_exactly(fill):
    problem = dataclasses.replace(schema.decode(PAIRS, []), fill=fill)
    assert repr(schema.decode(*schema.encode(problem)).fill) == repr(fill)


def test_the_operators_keep_their_signatures():
    assert [str(getattr(torch.ops.poolkit, name).default._schema) for name in ("run", "update")] == [
        "poolkit::run(str problem, SymInt[] sizes, int[] order, Tensor[] tensors) -> Tensor[]",
        "poolkit::update(str problem, SymInt[] sizes, Tensor[] inputs, Tensor(a!) out) -> ()",
    ]


def test_every_problem_and_field_has_a_saved_form():
    """A field that the schema lacked would silently take its default in a compiled or exported program."""

    def leaves(cls):
        traced = [sub for sub in cls.__subclasses__() if sub is not Update]  # which refuses tracers
        return {leaf for sub in traced for leaf in leaves(sub)} or {cls}

    records = dict(schema._RECORDS.values())
    assert {cls for cls in leaves(Problem) if cls.__module__.startswith("poolkit.")} <= set(records)
    for cls, fields in records.items():
        names = getattr(cls, "_fields", None) or [each.name for each in dataclasses.fields(cls) if each.init]
        assert set(fields) == set(names), cls


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("`version`:2", "`version`:99", "format 99"),
        ("`pool`", "`convolution`", "convolution"),
        ("`max`", "`kurtosis`", "kurtosis"),
        ("`float32`", "`float4`", "float4"),
        ("`stride`", "`skew`:1,`stride`", "skew"),
    ],
)
def test_text_from_a_newer_release_is_refused(old, new, named):
    with pytest.raises(ValueError, match=f"newer poolkit.*{named}.*Upgrade"):
        run_pairs(PAIRS.replace(old, new))


def test_text_that_lacks_a_field_is_refused():
    with pytest.raises(ValueError, match="axis has no stride"):
        run_pairs(PAIRS.replace("`stride`:2,", ""))
