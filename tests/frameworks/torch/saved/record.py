"""Records what the installed poolkit saves and computes: `python record.py version_N.jsonl`.

Run it once for each released format. version_1.jsonl is from commit 8d9c843, and is never recorded again.
"""

import io
import json
import sys
import zipfile
from math import nan

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import poolkit as pk
from poolkit.compat import mocha, onednn, torch7

torch.manual_seed(0)
IDS, OFFSETS = torch.tensor([3, 0, 3, 1, 2]), torch.tensor([0, 2, 2, 5])
MASK = torch.tensor([True, False, False, False, True, True])
GAPS = torch.tensor([[1, nan, nan, nan, 2, 5], [nan, 3, -1, 4, nan, nan]])
HOLES = torch.tensor([[1, nan], [nan, 2], [nan, 3], [nan, nan], [4, nan]])
WHOLE = torch.arange(-5, 7, dtype=torch.int16).reshape(2, 6)
X, TABLE, ROWS, W = (torch.randperm(n).reshape(-1, w) / 4 - 1 for n, w in [(12, 6), (8, 2), (10, 2), (5, 1)])
W = W[:, 0]

# name: (function, its arguments)
CALLS = {
    "max": (lambda x: pk.max_pool(x, (2, 2), stride=(1, 2), dilation=(1, 2), padding=1), X),
    "min with indices": (lambda x: pk.min_pool(x, (4,), ceil_mode=True, return_indices=True)[0], X),
    "max with taps": (lambda x: pk.max_pool(x, (2,), where=MASK, return_indices="window")[0], X),
    "min of empty windows": (lambda x: pk.min_pool(x, (2,), where=MASK), X),
    "avg of empty windows": (lambda x: pk.avg_pool(x, (2,), where=MASK), X),
    "avg of padding alone": (lambda x: pk.avg_pool(x, (2,), padding=2), X),
    "avg skipna": (lambda x: pk.avg_pool(x, (2,), skipna=True), GAPS),
    "avg min_count": (lambda x: pk.avg_pool(x, (3,), where=MASK, min_count=2), X),
    "avg padded": (lambda x: pk.avg_pool(x, (3,), padding=1, divisor="padded"), X),
    "avg window": (lambda x: pk.avg_pool(x, (4,), ceil_mode=True, divisor="window", where=MASK), X),
    "avg by a number": (lambda x: pk.avg_pool(x, axes=0, keepdims=False, divisor=-3), X),
    "sum with a fill": (lambda x: pk.sum_pool(x, (2,), where=MASK, fill=-0.0), X),
    "sum min_count 0": (lambda x: pk.sum_pool(x, (2,), skipna=True, min_count=0), GAPS),
    "wrap, reflect": (lambda x: pk.sum_pool(x, (3, 3), padding=1, edge=("wrap", "reflect")), X),
    "mirror, nearest": (lambda x: pk.sum_pool(x, (3, 3), padding=1, edge=("mirror", "nearest")), X),
    "lp": (lambda x: pk.lp_pool(x, (2,), p=3, where=MASK), X),
    "integer max min_count": (lambda x: pk.max_pool(x, (2,), where=MASK, min_count=2), WHOLE),
    "integer avg": (lambda x: pk.avg_pool(x, (2,), where=MASK), WHOLE),
    "bfloat16 sum": (lambda x: pk.sum_pool(x, (3,), dtype=torch.float64), X.bfloat16()),
    "batched": (torch.vmap(lambda x: pk.avg_pool(x, (2,), where=MASK)), X),
    "post-ops": (lambda x: pk.avg_pool(x, (2,), post=[pk.post.mul(x[0, :3]), pk.post.clip(0, 1)]), X),
    "post accumulate": (lambda x: pk.max_pool(x, (2,), out=x[:, :3] * 1, post=pk.post.accumulate(2)), X),
    "unpool": (lambda x: pk.unpool(x, torch.tensor([4, 0, 4, -1, 1]), (6,)), W),
    "unpool sum": (lambda x: pk.unpool(x, IDS, (4,), reduce="sum"), W),
    "mocha": (lambda x: mocha.max_pooling(x[None, None], (2, 1), (2, 1), (0, 0))[0], GAPS),
    "torch7": (lambda x: torch7.temporal_max_pooling(x, 2, 1)[0], HOLES),
    "gather": (lambda t: pk.gather(t, IDS - 1, invalid="wrap", padding_id=2), TABLE),
    "gather skip": (lambda t: pk.gather(t, IDS.int(), axis=1, invalid="skip"), TABLE),
    "gather into": (lambda t, old: pk.gather(t, IDS, out=old * 1, accumulate=True), TABLE, ROWS),
    "scatter": (lambda t, r, w: pk.scatter(t * 1, IDS, r, weights=w, scale=-0.5), TABLE, ROWS, W),
    "scatter max": (lambda t, r: pk.scatter(t * 1, IDS, r, "max"), TABLE, ROWS),
    "scatter bags": (lambda t, r: pk.scatter(t * 1, IDS, r, "set", offsets=OFFSETS), TABLE, ROWS[:3]),
    "weighted mean": (lambda t, w: pk.gather_pool(t, IDS, OFFSETS, "mean", weights=w), TABLE, W),
    "bags skipna": (lambda t: pk.gather_pool(t, None, OFFSETS, "max", skipna=True), HOLES),
    "bags 2-D": (lambda t: pk.gather_pool(t, IDS[:4].view(2, 2), padding_id=0), TABLE),
    "bags with a fill": (
        lambda t: pk.gather_pool(t, IDS, OFFSETS, "min", fill=7, return_indices=True)[0], TABLE
    ),
    "segments": (lambda x, w: pk.segment_pool(x, IDS, "mean", count=5, skipna=True, weights=w), HOLES, W),
    "batched segments": (torch.vmap(lambda x: pk.segment_pool(x, IDS, count=4)), ROWS.T),
    "onednn": (lambda x: onednn.pooling_forward(x[None], "max", (2,), (2,), (0,), (0,)), GAPS),
}  # fmt: skip


def plain(value):
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype).removeprefix("torch."), "values": value.tolist()}
    return [plain(entry) for entry in value] if isinstance(value, list | tuple) else value


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.first = {}, None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = operator.namespace == "poolkit" and plain(args)
        results = operator(*args, **kwargs or {})
        if arguments:
            self.first = self.first or args
            record = {"operator": operator.__name__, "arguments": arguments}
            self.calls.setdefault(args[0], record | {"results": plain(results or args[-1:])})
        return results


def differentiate(function, *tensors):
    """Training graphs hold the calls that derivatives make."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    torch.autograd.grad(function(*leaves).sum(), leaves)
    with forward_ad.dual_level():
        function(forward_ad.make_dual(tensors[0].clone(), torch.ones_like(tensors[0])), *tensors[1:])


def gradients(text, sizes, order, tensors):
    """Of the operator itself, as training a loaded program takes them."""
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    result = torch.ops.poolkit.run(text, sizes, order, leaves)[0]
    return torch.autograd.grad(result.sum(), [leaf for leaf in leaves if leaf.requires_grad])


class Model(torch.nn.Module):
    def forward(self, x, mask, ids, weights):
        pooled = pk.avg_pool(x, (2,), where=mask)
        table = pk.scatter(pk.adaptive_max_pool(x, (4,)), ids[:1], x[:1, :4].detach(), "min")
        return pooled, pk.gather_pool(table, ids[None], reduce="mean", weights=weights[None])


def whole_program():
    auto = torch.export.Dim.AUTO
    example = torch.ones(3, 14), torch.ones(14).bool(), torch.arange(3), torch.ones(3)
    shapes = [{0: auto, 1: auto}, {0: auto}, {0: auto}, {0: auto}]
    program = torch.export.export(Model(), example, dynamic_shapes=shapes)
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO())
    archive = zipfile.ZipFile(file)
    arguments = X.clone().requires_grad_(), MASK, IDS % 2, W.clone().requires_grad_()
    results = program.module()(*arguments)
    return {
        "files": {name: archive.read(name).decode() for name in archive.namelist()},
        "arguments": plain(arguments),
        "results": plain(results),
        "gradients": plain(torch.autograd.grad([each.sum() for each in results], arguments[::3])),
    }


with open(sys.argv[1], "w") as file:
    for name, (function, *tensors) in CALLS.items():
        is_smooth = tensors[0].is_floating_point() and not name.startswith(("post", "onednn"))
        with Recorder() as recorder:
            function(*tensors)
            if is_smooth:
                differentiate(function, *tensors)
        case = {"name": name, "calls": list(recorder.calls.values())}
        if is_smooth and case["calls"][0]["operator"] == "run.default":
            case["gradients"] = plain(gradients(*recorder.first))
        print(json.dumps(case, separators=(",", ":")), file=file)
    print(json.dumps({"name": "program"} | whole_program(), separators=(",", ":")), file=file)
