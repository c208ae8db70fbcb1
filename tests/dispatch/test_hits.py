"""A call that finds a route does what it would have done if it had been checked afresh."""

import gc
import sys
from unittest import mock

import numpy as np
import pytest

import poolkit as pk
from poolkit.dispatch import cache


def outcome(call):
    try:
        return [(each.shape, each.dtype, each.tobytes()) for each in map(np.asarray, call())]
    except (ValueError, TypeError, IndexError) as error:
        return type(error), str(error)


def assert_same_afresh(call):
    found = outcome(call)
    with mock.patch.dict(cache.entries, clear=True):
        assert found == outcome(call)
    return isinstance(found, list)


def numpy_calls(rng):
    """Lengths of one class and constants that often coincide, so that keys collide. Some are mistakes."""
    rows, count, bags, other = rng.choice([65, 66, 67, 72], 4).tolist()
    other = rng.choice([count, count, other])
    a, b, c = ([20, 20.0, 21.0, 0.5, 1.5][at] for at in rng.integers(0, 5, 3))
    x, y = (rng.integers(1, 9, (length, 4)).astype(np.float32) for length in (rows, other))
    ids, offsets = rng.integers(0, 66, count), np.minimum(np.arange(bags) * 2, count)
    return [
        lambda: [pk.gather(x, ids, padding_id=-1)],
        lambda: [pk.gather(x, ids, out=y.copy())],
        lambda: [pk.scatter(x.copy(), ids, y, scale=a)],
        lambda: [pk.gather_pool(x, ids, offsets, fill=a)],
        lambda: [pk.segment_pool(y, ids, count=bags, fill=b)],
        lambda: [pk.vjp(pk.gather, x, ids)[1](y)],
        lambda: [pk.max_pool(x, (1,), padding=1, fill=a, post=[pk.post.linear(b, c)])],
        lambda: [pk.max_pool(x, (2,), post=[pk.post.add(a), pk.post.mul(b)])],
        lambda: [pk.avg_pool(x, (2,), padding=2, divisor=a, fill=b)],
        lambda: [pk.sum_pool(x, (2,), where=y > 2)],
        lambda: [pk.sum_pool(x, 2, axes=0, stride=1)],
    ]


def test_numpy_calls():
    rng = np.random.default_rng(0)
    worked = np.array([[*map(assert_same_afresh, numpy_calls(rng))] for _ in range(40)])
    assert worked.any(0).all()
    assert not worked.all()


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_with_changing_counts_match_pytorch(sparse):
    torch = pytest.importorskip("torch")
    from poolkit.torch import functional

    rng = np.random.default_rng(1)
    for _ in range(40):
        rows, count, bags = rng.choice([65, 66, 67], 3).tolist()
        table = torch.tensor(rng.integers(0, 9, (rows, 4)) * 1.0, requires_grad=True)
        ids, offsets = (
            torch.tensor(rng.integers(0, rows, count)),
            torch.tensor([0, *sorted(rng.integers(0, count, bags))]),
        )
        options = {"sparse": sparse, "padding_idx": [None, -1][rng.integers(2)]}
        results = []
        for library in (functional, torch.nn.functional):
            for y in (
                library.embedding(ids, table, **options),
                library.embedding_bag(ids, table, offsets, **options),
            ):
                (gradient,) = torch.autograd.grad(y, table, y.detach())
                assert gradient.is_sparse == sparse
                results += [y, gradient.to_dense()]
        torch.testing.assert_close(results[:4], results[4:])


def test_tensors_that_differ_only_in_what_dlpack_leaves_out():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1.0, 2.0])
    for _ in range(2):
        assert pk.max_pool(x, 2).tolist() == [2]
        assert pk.max_pool(torch._neg_view(x), 2).tolist() == [-1]
        assert pk.max_pool(torch._efficientzerotensor(2), 2).tolist() == [0]
        assert pk.max_pool(x.clone().requires_grad_(), 2).requires_grad
        with torch.no_grad():
            assert not pk.max_pool(x.clone().requires_grad_(), 2).requires_grad


def test_which_tensors_need_gradients_may_change_between_calls():
    torch = pytest.importorskip("torch")
    ids, offsets = torch.tensor([1, 0]), torch.tensor([0, 2])
    for wanted in [(True, False), (False, True), (True, True)] * 2:
        table, weights = map(torch.Tensor.requires_grad_, torch.tensor([[1.0, 10.0], [2.0, 3.0]]), wanted)
        pk.gather_pool(table, ids, offsets, weights=weights).backward()
        found = [each.grad.tolist() if each.requires_grad else None for each in (table, weights)]
        assert found == [[3, 2] if wanted[0] else None, [10, 1] if wanted[1] else None]


def test_hits_and_failures_keep_no_references():
    x, ids, scale = np.ones((300, 2), np.float32), np.arange(290), 0.25
    offsets, bad, long = np.arange(291), ids + 20, [0] * 40

    def run():
        for _ in range(200):
            pk.gather_pool(x, ids, offsets, fill=scale), pk.gather(x, long)
            try:
                pk.gather(x, bad)
            except IndexError:
                continue
        gc.collect()
        return [*map(sys.getrefcount, (x, ids, offsets, bad, long, scale, x.dtype))], sys.getallocatedblocks()

    run()
    (before, blocks), (after, later_blocks) = run(), run()
    assert before == after
    assert later_blocks - blocks < 100
