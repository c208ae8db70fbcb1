"""A converted layer leaves to PyTorch the calls that are too small to gain."""

import pytest

torch = pytest.importorskip("torch")

from cases.pytorch import poolkit_events  # noqa: E402

from poolkit.torch import convert  # noqa: E402

nn = torch.nn


def ids(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape) % 9


@pytest.mark.parametrize(
    ("layer", "small", "large"),
    [
        (nn.MaxPool2d(2), *(torch.ones(8, side, side, requires_grad=True) for side in (8, 64))),
        (nn.Embedding(9, 768), ids(16), ids(512)),
        (nn.Embedding(9, 768).requires_grad_(False), ids(512), ids(4096)),
        (nn.Embedding(9, 768, sparse=True), ids(512), ids(4096)),
    ],
    ids=["pool", "dense", "frozen", "sparse"],
)
def test_only_the_large_call_runs_on_poolkit(layer, small, large):
    expected = layer(small), layer(large)
    convert(layer)
    assert not poolkit_events(lambda: layer(small))
    assert poolkit_events(lambda: layer(large))
    torch.testing.assert_close((layer(input=small), layer(input=large)), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_bags_of_any_size_run_on_poolkit(sparse):
    layer = convert(nn.EmbeddingBag(9, 4, sparse=sparse))
    assert poolkit_events(lambda: layer(ids(2, 3)))
