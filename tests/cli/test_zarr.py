import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

zarr = pytest.importorskip("zarr")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
AVERAGE = "--op avg --window 2x2"


@pytest.fixture(params=[2, 3], ids=["v2", "v3"])
def weather(request, command):
    """A store as xarray writes it, decoded again."""
    rng = np.random.default_rng(0)
    heat = rng.uniform(250, 300, (4, 6, 3))
    heat[:2, :2], heat[3, 3] = np.nan, np.nan
    lat = np.linspace(50.1, 49.8, 4, dtype=np.float32)
    data = xr.Dataset(
        {
            "heat": (("lat", "lon", "time"), heat, {"units": "K"}),
            "rain": (("lat", "lon"), np.where(rng.random((4, 6)) < 0.3, np.nan, 0)),
            "index": ("time", [0, 2, 1]),
        },
        {
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "lon": np.arange(6.0),
            "time": xr.date_range("2030", periods=3),
        },
        {"title": "weather"},
    )
    packed = {
        "dtype": "int16",
        "scale_factor": 0.01,
        "add_offset": 270,
        "_FillValue": -9999,
        "chunks": (2, 3, 1),
    }
    data.to_zarr("in.zarr", zarr_format=request.param, encoding={"heat": packed})
    return xr.open_zarr("in.zarr").load()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["_FillValue", "missing_value"])
def test_a_declared_value_is_missing(command, version, name):
    values = np.float32([[10, 20, -9999, -9999], [30, -9999, -9999, -9999]])
    zarr.create_array("in.zarr", data=values, zarr_format=version, attributes={name: -9999})
    command(f"pool in.zarr out.zarr {AVERAGE}")
    assert zarr.load("out.zarr").tolist() == [[20, -9999]]
    command("pool out.zarr out.npy --window 1x1")
    assert_array_equal(np.load("out.npy"), [[20, np.nan]])


def test_a_plain_fill_value_is_only_a_background(command):
    zarr.create_array("in.zarr", data=np.uint8([[0, 0], [0, 8]]), zarr_format=2, fill_value=0)
    command(f"pool in.zarr out.zarr {AVERAGE}")
    assert zarr.load("out.zarr").tolist() == [[2]]
    command(f"pool in.zarr out.zarr {AVERAGE} --nodata 0")
    assert zarr.load("out.zarr").tolist() == [[8]]


def test_an_array_keeps_its_storage_and_attributes(command, weather):
    command("pool in.zarr/heat out.zarr --window 2x2")
    old, new = zarr.open_array("in.zarr/heat"), zarr.open_array("out.zarr")
    assert new.shape == (2, 3, 3) and dict(new.attrs).items() >= dict(old.attrs).items()
    rest = {"shape": None, "attributes": None}
    assert new.metadata.to_dict() | rest == old.metadata.to_dict() | rest


def test_shards_and_codecs_carry_over(command):
    values = np.arange(64 * 64, dtype="i4").reshape(64, 64)
    old = zarr.create_array(
        "in.zarr", data=values, chunks=(4, 8), shards=(16, 16), compressors=zarr.codecs.GzipCodec()
    )
    command(f"pool in.zarr out.zarr {AVERAGE} --memory 40K")
    new = zarr.open_array("out.zarr")
    assert (new.chunks, new.shards, new.compressors) == (old.chunks, old.shards, old.compressors)
    assert_array_equal(new, values.reshape(32, 2, 32, 2).mean((1, 3)))


@pytest.mark.parametrize(("op", "method"), [("avg", "mean"), ("max", "max"), ("std", "std"), ("sum", "sum")])
def test_a_store_is_pooled_as_coarsen_pools_it(command, weather, op, method):
    command(f"pool in.zarr out.zarr --op {op} --window 2x2")
    found, windows = xr.open_zarr("out.zarr", consolidated=True), weather.coarsen(lat=2, lon=2)
    expected = getattr(windows, method)().where(windows.count() > 0).assign(index=weather["index"])
    xr.testing.assert_allclose(found, expected, atol=1e-4)
    assert (found.attrs, found.heat.attrs, found.lat.attrs) == (
        weather.attrs,
        weather.heat.attrs,
        weather.lat.attrs,
    )
    assert_array_equal(found.lat, expected.lat)


@pytest.mark.parametrize("name", ["coarse.zarr", "coarse"])
def test_a_store_that_is_written_into_still_opens(command, weather, name):
    command(f"pool in.zarr/heat in.zarr/{name} {AVERAGE}")
    found = xr.open_zarr("in.zarr", consolidated=True)
    expected = weather.heat.coarsen(lat=2, lon=2).mean().rename(lat="lat_2", lon="lon_3")
    xr.testing.assert_allclose(found[name], expected)
    xr.testing.assert_identical(found[list(weather)], weather)


def test_another_store_gets_the_coordinates(command, weather):
    weather[["index"]].to_zarr(
        "other.zarr",
        zarr_format=2 if "filters" in weather.heat.encoding else 3,
        encoding={"index": {}, "time": {}},
    )
    command(f"pool in.zarr/heat other.zarr/heat {AVERAGE}")
    xr.testing.assert_allclose(xr.open_zarr("other.zarr").heat, weather.heat.coarsen(lat=2, lon=2).mean())


def test_a_picture_survives_a_stay_in_zarr(command):
    image = pytest.importorskip("PIL.Image")
    image.fromarray(np.uint8([[[255, 0, 0, 255], [0, 255, 0, 0]]])).save("in.png")
    command("pool in.png out.zarr --window 1")
    command("pool out.zarr out.png --op avg --window 1x2")
    assert image.open("out.png").getpixel((0, 0)) == (255, 0, 0, 128)


def test_a_plain_group_stays_plain(command):
    zarr.create_group("in.zarr", zarr_format=2).create_array("a", data=np.ones((4, 4), "u1"), fill_value=1)
    command("pool in.zarr/a in.zarr/b --window 2x2")
    new = zarr.open_array("in.zarr/b")
    assert (new[:].tolist(), new.fill_value, dict(new.attrs)) == ([[1, 1], [1, 1]], 1, {})


def test_a_map_keeps_its_place_and_its_cells_their_bounds(command):
    pytest.importorskip("rioxarray")
    rasterio = pytest.importorskip("rasterio")
    x = np.arange(4) * 30.0 + 15
    data = xr.Dataset(
        {"height": (("y", "x"), np.ones((4, 4)))}, {"y": -x, "x": ("x", x, {"bounds": "edges"})}
    )
    data["edges"] = ("x", "end"), np.stack([x - 15, x + 15], 1)
    data = data.rio.write_crs("EPSG:32633").rio.write_transform()
    data.to_zarr("in.zarr")
    command(f"pool in.zarr out.zarr {AVERAGE}")
    found = xr.open_zarr("out.zarr", decode_coords="all")
    assert found.edges.values.tolist() == [[0, 60], [60, 120]]
    assert_allclose(list(map(float, found.spatial_ref.GeoTransform.split())), [0, 60, 0, 0, 0, -60])
    command(f"pool in.zarr/height out.tif {AVERAGE}")
    with rasterio.open("out.tif") as out:
        assert (out.crs, out.transform) == (found.rio.crs, found.rio.transform())
        assert out.crs == "EPSG:32633"


def test_a_store_is_never_replaced_by_a_part_of_itself(refusal, weather):
    assert "holds the input" in refusal("pool in.zarr/heat in.zarr --levels 2")
    assert "Name the folder of one" in refusal("pool in.zarr out.npy --window 2")
