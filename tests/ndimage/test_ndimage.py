"""poolkit.ndimage beside SciPy, and where it differs on purpose."""

import inspect
from unittest import mock

import numpy as np
import pytest

from poolkit import ndimage
from poolkit.ndimage import _window

scipy = pytest.importorskip("scipy.ndimage")
IMAGE = np.random.default_rng(0).integers(0, 200, (13, 17)).astype(np.uint8)
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap"]


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_scipys(name):
    def spelled(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert spelled(ndimage) == spelled(scipy)


@pytest.mark.parametrize("name", [name for name in ndimage.__all__ if not name.endswith("1d")])
def test_random_calls_match_scipy_without_its_help(name):
    rng = np.random.default_rng(0)
    for number, mode in enumerate(MODES):
        size = rng.integers(2, 5, 2)
        options = {
            "mode": mode,
            "cval": 7,
            "origin": [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in size],
        }
        if name == "uniform_filter" or number % 2:
            options["size"] = size
        else:
            options["footprint"] = (rng.random(size) < 0.5) | np.eye(*size, dtype=bool)
        first = {"rank_filter": [-2], "percentile_filter": [30]}.get(name, [])
        image = IMAGE.astype(float) if name == "uniform_filter" else IMAGE
        with mock.patch.object(_window, "import_module", side_effect=AssertionError):
            found = getattr(ndimage, name)(image, *first, **options)
        expected = getattr(scipy, name)(image, *first, **options)
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)


def test_an_image_is_filtered_in_place():
    image = IMAGE.copy()
    assert ndimage.median_filter(image, 3, output=image) is image
    np.testing.assert_array_equal(image, scipy.median_filter(IMAGE, 3))


def test_a_sloping_structure_goes_to_scipy_and_without_it_is_refused():
    slope = np.arange(3.0)
    expected = scipy.grey_dilation(IMAGE[0], structure=slope)
    np.testing.assert_array_equal(ndimage.grey_dilation(IMAGE[0], structure=slope), expected)
    with (
        mock.patch.object(_window, "import_module", side_effect=ImportError),
        pytest.raises(NotImplementedError, match="needs SciPy"),
    ):
        ndimage.grey_dilation(IMAGE[0], structure=slope)


def test_the_deliberate_differences():
    assert ndimage.uniform_filter1d(np.uint8([0, 1, 1]), 3, mode="nearest").tolist() == [0, 1, 1]
    assert np.isnan(ndimage.median_filter([1, 2, np.nan, 4, 5], 3)).tolist() == [
        False,
        True,
        True,
        True,
        False,
    ]
    assert ndimage.rank_filter([5, 1, 9, 2, 7], 1, footprint=[1, 1, 0, 0, 1], mode="wrap").tolist() == [
        7,
        5,
        5,
        5,
        2,
    ]
    masked = np.ma.MaskedArray([1.0, 99.0, 3.0], [False, True, False])
    assert ndimage.maximum_filter(masked, 3).tolist() == [1, 3, 3]


@pytest.mark.parametrize("name", ["median_filter", "white_tophat"])
def test_a_labelled_array_gives_a_bare_one_as_in_scipy(name):
    for labelled in (pytest.importorskip("xarray").DataArray, pytest.importorskip("pandas").DataFrame):
        found = getattr(ndimage, name)(labelled(IMAGE), 3)
        assert type(found) is np.ndarray
        assert np.array_equal(found, getattr(scipy, name)(IMAGE, 3))
