import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

rasterio = pytest.importorskip("rasterio")
tifffile = pytest.importorskip("tifffile")
from rasterio.enums import ColorInterp  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PLACE = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500000, 0, -30, 4000000)}
AVERAGE = "pool in.tif out.tif --op avg --window 2x2"


def created(bands, **profile):
    bands = np.array(bands, ndmin=3)
    count, height, width = bands.shape
    file = rasterio.open("in.tif", "w", "GTiff", width, height, count, dtype=bands.dtype, **PLACE | profile)
    file.write(bands)
    return file


def holed(dtype, nodata):
    return np.array([[10, 20, nodata, nodata], [30, nodata, nodata, nodata]], dtype)


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("int16", -9999), ("float32", -9999), ("uint8", 0), ("float32", np.nan), ("float32", -3.4028235e38)],
)
@pytest.mark.parametrize(("op", "value"), [("avg", 20), ("min", 10), ("median", 20), ("sum", 60)])
def test_nodata_is_left_out_and_stays_nodata(command, dtype, nodata, op, value):
    created(holed(dtype, nodata), nodata=nodata).close()
    command(f"{AVERAGE} --op {op}")
    with rasterio.open("out.tif") as out:
        assert out.read(1, masked=True).tolist() == [[value, None]]
        assert op == "sum" or np.allclose(out.nodata, nodata, equal_nan=True)


def test_missing_data_stays_missing_in_other_formats(command, refusal):
    image = pytest.importorskip("PIL.Image")
    created(holed("uint8", 255), nodata=255).close()
    command("pool in.tif out.npy --op avg --window 2")
    assert_array_equal(np.load("out.npy"), [[20, np.nan]])
    command("pool in.tif out.png --op avg --window 2")
    assert np.asarray(image.open("out.png")).tolist() == [[[20, 255], [0, 0]]]
    assert "missing data" in refusal("pool in.tif out.jpg --window 2")


@pytest.mark.parametrize(("dtype", "op"), [("int16", "avg"), ("float32", "avg"), ("float32", "sum")])
def test_a_true_value_never_turns_into_nodata(command, dtype, op):
    created(np.array([[-1, 1], [1, -1]], dtype), nodata=0).close()
    command(f"{AVERAGE} --op {op}")
    with rasterio.open("out.tif") as out:
        assert out.read_masks(1).all() and abs(out.read(1)) <= 1


def test_a_mask_band_is_missing_data(command):
    with created([holed("uint8", 99)] * 3) as file:
        file.write_mask(holed("uint8", 0) > 0)
    command(AVERAGE)
    with rasterio.open("out.tif") as out:
        assert out.read(masked=True).tolist() == [[[20, None]]] * 3 and out.nodata is None


@pytest.mark.parametrize(
    ("options", "transform"),
    [
        ("--window 2x2", (60, 0, 500000, 0, -60, 4000000)),
        ("--window 2x3", (90, 0, 500000, 0, -60, 4000000)),
        ("--window 3 --stride 1 --padding same", (30, 0, 500000, 0, -30, 4000000)),
        ("--window 3 --stride 1", (30, 0, 500030, 0, -30, 3999970)),
        ("--window 3 --stride 2 --padding 1", (60, 0, 499985, 0, -60, 4000015)),
        ("--size 4x5", (72, 0, 500000, 0, -45, 4000000)),
        ("--window 6x12", (360, 0, 500000, 0, -180, 4000000)),
        ("--axes x", (360, 0, 500000, 0, -30, 4000000)),
    ],
)
def test_each_output_lies_on_its_window(command, options, transform):
    created(np.zeros((6, 12), "u1")).close()
    command(f"pool in.tif out.tif {options}")
    with rasterio.open("out.tif") as out:
        assert out.crs == PLACE["crs"]
        assert_allclose(out.transform[:6], transform, 1e-12)


def test_control_points_follow_the_pixels(command):
    points = [rasterio.control.GroundControlPoint(r, c, 10 + c, 50 - r) for r, c in ((0, 0), (0, 8), (4, 2))]
    created(np.zeros((4, 8), "u1"), transform=None, gcps=points).close()
    command(AVERAGE)
    with rasterio.open("out.tif") as out:
        assert [(p.row, p.col, p.x) for p in out.gcps[0]] == [(0, 0, 10), (0, 4, 18), (2, 1, 12)]
        assert out.gcps[1] == PLACE["crs"]


def test_bands_keep_their_meaning(command):
    bands = np.random.default_rng(0).integers(0, 255, (4, 4, 6), np.uint8)
    with created(bands, photometric="RGB", alpha="UNSPECIFIED", compress="lzw") as file:
        file.descriptions, file.units = ("r", "g", "b", "infrared"), ["W"] * 4
        file.scales, file.offsets = (0.5, 1, 2, 3), (1, 0, 0, -5)
        file.update_tags(sensor="one", AREA_OR_POINT="Point")
        file.update_tags(4, wavelength="842", STATISTICS_MEAN="5")
    command(AVERAGE)
    tiles = bands.reshape(4, 2, 2, 3, 2)
    with rasterio.open("in.tif") as source, rasterio.open("out.tif") as out:
        for name in ("descriptions", "units", "scales", "offsets", "colorinterp", "compression", "bounds"):
            assert getattr(out, name) == getattr(source, name)
        assert ColorInterp.alpha not in out.colorinterp
        assert (out.tags(), out.tags(4)) == (source.tags(), {"wavelength": "842"})
        assert_array_equal(out.read(), tiles.mean((2, 4)).round())
    command(f"{AVERAGE} --op sum")
    with rasterio.open("out.tif") as out:
        assert_array_equal(out.read(4) * out.scales[3] + out.offsets[3], (tiles[3] * 3.0 - 5).sum((1, 3)))


def test_an_alpha_band_weighs_the_colours(command):
    created(np.uint8([[[255, 0]], [[0, 255]], [[0, 0]], [[255, 0]]]), photometric="RGB", alpha="YES").close()
    command("pool in.tif out.tif --op avg --window 1x2")
    with rasterio.open("out.tif") as out:
        assert out.read().ravel().tolist() == [255, 0, 0, 128] and out.colorinterp[3] == ColorInterp.alpha


def test_land_cover_keeps_its_classes_and_colours(command):
    with created(np.uint8([[3, 0, 0, 0], [0, 0, 0, 0]]), nodata=0) as file:
        file.write_colormap(1, {3: (10, 200, 30, 255)})
    command(f"{AVERAGE} --op mode")
    with rasterio.open("out.tif") as out:
        assert out.read(1, masked=True).tolist() == [[3, None]] and out.colormap(1)[3] == (10, 200, 30, 255)
    command(AVERAGE)
    with rasterio.open("out.tif") as out:
        assert out.read()[:, 0, 0].tolist() == [10, 200, 30, 64]


def test_tiles_stream_and_the_place_survives_zarr(command):
    pytest.importorskip("zarr")
    heights = np.random.default_rng(0).integers(-1, 3, (2, 200, 300)).astype(np.float32)
    created(heights, nodata=-1, tiled=True, blockxsize=32, blockysize=32).close()
    command("pool in.tif half.zarr --window 2 --memory 500K")
    command("pool half.zarr out.tif --window 2 --memory 500K")
    with rasterio.open("out.tif") as out:
        assert (out.crs, out.res, out.nodata) == (PLACE["crs"], (120, 120), -1)
        assert_array_equal(out.read(), heights.reshape(2, 50, 4, 75, 4).max((2, 4)))
    command("pool in.tif out.tif --window 2 --memory 500K")
    assert_array_equal(
        tifffile.imread("out.tif"), heights.reshape(2, 100, 2, 150, 2).max((2, 4)).transpose(1, 2, 0)
    )


def test_a_truncated_file_is_refused(refusal, tmp_path):
    created(np.ones((64, 64), "f4"), tiled=True, blockxsize=16, blockysize=16).close()
    (tmp_path / "in.tif").write_bytes((tmp_path / "in.tif").read_bytes()[:-2000])
    assert "cannot read in.tif" in refusal(AVERAGE)


def test_without_rasterio_the_extra_is_named(refusal, monkeypatch):
    created(np.zeros((2, 2), "u1")).close()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.delitem(sys.modules, "poolkit.cli.formats.geotiff", raising=False)
    assert "`geo` extra" in refusal(AVERAGE)
