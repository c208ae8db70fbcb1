import numpy as np
import pytest

import poolkit as pk

xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")

POOLS = {
    "mean": pk.avg_pool,
    "sum": pk.sum_pool,
    "max": pk.max_pool,
    "std": pk.std_pool,
    "median": pk.median_pool,
}


@pytest.fixture
def rain():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((9, 10, 13)) < 0.1, np.nan, rng.random((9, 10, 13)))
    coords = {
        "time": pd.date_range("2030-01-01", periods=9),
        "lat": ("lat", np.linspace(-33.3, 41.7, 10), {"units": "degrees_north"}),
        "lon": np.arange(13),
        "height": (("lon", "lat"), rng.random((13, 10))),
        "model": "a",
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "rain", {"units": "mm"})


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected)
    assert (getattr(found, "name", None), found.attrs) == (getattr(expected, "name", None), expected.attrs)
    for name, index in expected.indexes.items():
        xr.testing.assert_identical(found[name].variable, expected[name].variable)
        assert found.indexes[name].equals(index)


@pytest.mark.parametrize("method", POOLS)
@pytest.mark.parametrize("boundary", ["trim", "pad"])
def test_results_equal_coarsen(rain, method, boundary):
    windows = {"lon": 4, "time": 2, "lat": 3}
    found = POOLS[method](rain, windows, skipna=True, ceil_mode=boundary == "pad")
    assert_same(found, getattr(rain.coarsen(windows, boundary=boundary), method)())


@pytest.mark.parametrize("method", POOLS)
@pytest.mark.parametrize(("padding", "center"), [("causal", False), ("same_lower", True)])
def test_results_equal_rolling(rain, method, padding, center):
    found = POOLS[method](rain, {"time": 4}, stride=1, padding=padding, skipna=True, min_count=3)
    with xr.set_options(use_numbagg=False):
        assert_same(found, getattr(rain.rolling(time=4, center=center, min_periods=3), method)())


def test_dask_stays_lazy(rain):
    array = pytest.importorskip("dask.array")
    found = pk.avg_pool(rain.chunk(lat=4, time=5), {"lat": 2}, skipna=True)
    assert isinstance(found.data, array.Array) and isinstance(found.height.data, array.Array)
    assert_same(found.compute(), rain.coarsen(lat=2).mean())


def test_a_dataset_pools_each_variable_along_the_dimensions_that_it_has(rain):
    data = xr.Dataset({"rain": rain, "zonal": rain.mean("lon"), "total": rain.sum(("lat", "lon"))})
    data.attrs["title"] = "weather"
    found = pk.max_pool(data, {"lat": 2, "lon": 3}, skipna=True)
    assert_same(found, data.coarsen(lat=2, lon=3, boundary="trim").max())
    with pytest.raises(ValueError, match="no order"):
        pk.max_pool(data, (2, 2))


def test_every_spelling_of_the_geometry_means_the_same(rain):
    expected = pk.max_pool(rain.data, (3, 2), stride=(1, 2), padding=((2, 0), (0, 0)), edge=("wrap", "omit"))
    named = {"stride": {"lat": 1}, "padding": {"lat": "causal"}, "edge": {"lat": "wrap"}}
    for found in (
        pk.max_pool(rain, {"lon": 2, "lat": 3}, **named),
        pk.max_pool(rain, (3, 2), **named),
        pk.max_pool(x=rain, window=(2, 3), axes=("lon", 1), **named),
    ):
        np.testing.assert_array_equal(found, expected)
        assert found.lat.equals(rain.lat) and found.lon.values.tolist() == [0.5, 2.5, 4.5, 6.5, 8.5, 10.5]


def test_labels_are_the_means_of_those_in_each_window():
    x = xr.DataArray(np.zeros(5), {"t": [0.0, 1, 4, 9, 16], "tag": ("t", list("abcde"))}, "t")
    padded = pk.max_pool(x, 3, stride=2, padding=1, edge="wrap")
    assert padded.t.values.tolist() == [0.5, 14 / 3, 12.5] and padded.tag.values.tolist() == list("abd")
    adaptive = pk.adaptive_max_pool(x, {"t": 2})
    assert adaptive.t.values.tolist() == [5 / 3, 29 / 3] and adaptive.tag.values.tolist() == list("ac")
    assert pk.max_pool(x, axes="t").t.values.tolist() == [6]
    assert not pk.max_pool(x, axes="t", keepdims=False).coords


def test_model_calendars_and_stacked_dimensions(rain):
    pytest.importorskip("cftime")
    rain["time"] = xr.date_range("2030-02-26", periods=9, calendar="360_day", use_cftime=True)
    assert_same(pk.max_pool(rain, {"time": 2}, skipna=True), rain.coarsen(time=2, boundary="trim").max())
    stacked = rain.stack(cell=("lat", "lon"))
    assert pk.max_pool(stacked, {"cell": 13}).indexes["cell"].equals(stacked.indexes["cell"][::13])


def test_where_aligns_by_name_and_label(rain):
    mask = (rain.height > 0.5).isel(lat=slice(None, None, -1))
    found = pk.avg_pool(rain, {"lat": 5}, where=mask, skipna=True)
    assert_same(found, rain.where(rain.height > 0.5).coarsen(lat=5).mean())
    with pytest.raises(ValueError, match="where has no label 0 along 'lon'"):
        pk.avg_pool(rain, {"lat": 5}, where=mask[1:])


def test_weights_and_footprints_align_by_name(rain):
    area = np.cos(np.radians(rain.lat))
    found = pk.avg_pool(rain, axes=("lat", "lon"), keepdims=False, weights=area, skipna=True)
    xr.testing.assert_allclose(found, rain.weighted(area).mean(("lat", "lon")))
    taps = np.array([[1, 0, 1], [1, 1, 0]], bool)
    found = pk.sum_pool(rain, footprint=xr.DataArray(taps, dims=("lon", "time")), stride=1)
    np.testing.assert_array_equal(found, pk.sum_pool(rain.data, footprint=taps.T, axes=(0, 2), stride=1))


def test_indices_are_labelled_too(rain):
    values, indices = pk.max_pool(rain, axes="lon", keepdims=False, skipna=True, return_indices=True)
    assert_same(values, rain.max("lon", keep_attrs=True))
    assert indices.equals(rain.argmax("lon"))


def test_tables_keep_their_other_labels(rain):
    assert pk.gather(rain, [3, 0, 3], axis="lat").identical(rain.isel(lat=[3, 0, 3]))
    ids = xr.DataArray([[1, 2], [0, 4]], {"site": ["p", "q"]}, ("site", "near"))
    assert pk.gather(rain, ids, axis=-1).identical(rain.isel(lon=ids))
    bags = pk.gather_pool(rain, ids, axis="lon", skipna=True)
    xr.testing.assert_allclose(bags, rain.isel(lon=ids).sum("near"))
    zones = (rain.lon % 3).rename("zone")
    by_zone = pk.segment_pool(rain, zones[::-1], skipna=True)
    xr.testing.assert_allclose(by_zone, rain.groupby(zones).sum())


def test_segments_of_two_dimensions_at_a_negative_axis():
    x = xr.DataArray(np.arange(12.0).reshape(2, 2, 3), dims=("t", "y", "x"))
    found = pk.segment_pool(x, np.array([[0, 1, 1], [2, 2, 0]]), axis=-2)
    assert found.identical(xr.DataArray([[5, 3, 7], [17, 15, 19]], {"segment": [0, 1, 2]}, ("t", "segment")))


def test_refusals_name_the_way_out(rain):
    with pytest.raises(ValueError, match=r"no dimension 'x'\. Choose from \['time'"):
        pk.max_pool(rain, {"x": 2})
    with pytest.raises(ValueError, match="stride names"):
        pk.max_pool(rain, {"lat": 2}, stride={"lon": 1})
    with pytest.raises(ValueError, match="along 'lat', window 20 does not fit"):
        pk.max_pool(rain, {"lat": 20})
    for call in (
        lambda: pk.vjp(pk.max_pool, rain, (2, 2)),
        lambda: pk.scatter(rain, [0], 1.0),
        lambda: pk.max_pool(rain.data, (2, 2), where=rain > 0),
    ):
        with pytest.raises(TypeError, match=r"Pass its \.data"):
            call()
