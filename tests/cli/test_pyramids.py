import numpy as np
import pytest
from numpy.testing import assert_array_equal

zarr = pytest.importorskip("zarr")
ngff_zarr = pytest.importorskip("ngff_zarr")
pytest.importorskip("jsonschema")

CZYX = np.random.default_rng(0).integers(0, 4000, (2, 5, 70, 51), np.uint16)


def halved(array, axes, reduce=lambda x, axes: x.mean(axes).round().astype(x.dtype)):
    steps = [min(2, n) if axis in axes else 1 for axis, n in enumerate(array.shape)]
    trimmed = array[tuple(slice(n - n % step) for n, step in zip(array.shape, steps, strict=True))]
    shape = [each for n, step in zip(array.shape, steps, strict=True) for each in (n // step, step)]
    return reduce(trimmed.reshape(shape), tuple(range(1, 2 * array.ndim, 2)))


def opened(path):
    return ngff_zarr.from_ngff_zarr(path, validate=True).images


def save_ome(path, array, version):
    dims = "czyx"[-array.ndim :]
    scale, units = {"z": 2, "y": 0.5, "x": 0.5}, dict.fromkeys("zyx", "micrometer")
    image = ngff_zarr.to_ngff_image(array, list(dims), scale, {"z": 0, "y": 0, "x": 10}, axes_units=units)
    ngff_zarr.to_ngff_zarr(path, ngff_zarr.to_multiscales(image, [], chunks=32), version)


@pytest.mark.parametrize("options", ["", "--memory 1M", "--memory 40K"])
def test_each_level_is_the_average_of_the_one_before(command, options):
    np.save("in.npy", CZYX)
    command(f"pool in.npy out.zarr --levels 4 {options}")
    expected, images = CZYX, opened("out.zarr")
    for image in images:
        assert_array_equal(image.data, expected, strict=True)
        expected = halved(expected, (1, 2, 3))
    assert [(each.scale["x"], each.translation["x"]) for each in images] == [
        (1, 0),
        (2, 0.5),
        (4, 1.5),
        (8, 3.5),
    ]
    assert [each.scale["z"] for each in images] == [1, 2, 4, 4]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("options", ["", "--dtype int32", "--memory 40K"])
def test_the_input_is_read_once(command, monkeypatch, version, options):
    zarr.create_array("in.zarr", data=CZYX[0], chunks=(2, 32, 32), zarr_format=version)
    reads, get = [], zarr.storage.LocalStore.get

    def counted(store, key, *arguments, **keywords):
        if store.root.name == "in.zarr" and key[-1].isdecimal():
            reads.append(key)
        return get(store, key, *arguments, **keywords)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    command(f"pool in.zarr out.zarr --levels 3 {options}")
    assert len(reads) == len(set(reads)) == 18
    assert_array_equal(opened("out.zarr")[0].data, CZYX[0])


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_group_keeps_its_version_voxels_channels_and_labels(command, version):
    labels = (CZYX[0] % 2).astype(np.uint8) * 9
    save_ome("in.zarr", CZYX, version)
    save_ome("in.zarr/labels/cells", labels, version)
    listing = (
        {"labels": ["cells"]} if version == "0.4" else {"ome": {"version": version, "labels": ["cells"]}}
    )
    zarr.create_group("in.zarr/labels", zarr_format=2 if version == "0.4" else 3, attributes=listing)
    command("pool in.zarr out.zarr --op avg --window 2x2x2")
    (image,), (cells,) = opened("out.zarr"), opened("out.zarr/labels/cells")
    assert_array_equal(image.data, halved(CZYX, (1, 2, 3), np.mean))
    assert_array_equal(cells.data, 9 * (halved(labels, (0, 1, 2), np.mean) > 4.5))
    assert (image.scale["z"], image.translation["x"], image.axes_units["y"]) == (4, 10.25, "micrometer")
    assert zarr.open_group("out.zarr").metadata.zarr_format == zarr.open_group("in.zarr").metadata.zarr_format
    command("pool in.zarr/labels/cells/scale0/image out.npy --op avg --window 2")  # 0 is no fill value here
    assert_array_equal(np.load("out.npy"), halved(labels, (1, 2), np.mean))
    command("pool in.zarr out.npy --window 2")
    assert_array_equal(np.load("out.npy"), halved(CZYX, (2, 3), np.max))


def test_pictures_put_their_colours_first_and_palettes_become_labels(command):
    image = pytest.importorskip("PIL.Image")
    rgb = (CZYX[0, :3] >> 4).astype(np.uint8)
    image.fromarray(rgb.transpose(1, 2, 0)).save("in.png")
    command("pool in.png out.zarr --levels 3")
    assert_array_equal(opened("out.zarr")[2].data, halved(halved(rgb, (1, 2)), (1, 2)))
    classes = image.fromarray(np.uint8([[0, 2], [2, 2]]))
    classes.putpalette([0, 0, 0, 1, 1, 1, 9, 8, 7])
    classes.save("in.png")
    command("pool in.png out.zarr --levels 2")
    attrs = zarr.open_group("out.zarr").attrs.asdict()
    ngff_zarr.validate(attrs, "0.5", "label")
    assert attrs["ome"]["image-label"]["colors"][2] == {"label-value": 2, "rgba": [9, 8, 7, 255]}
    assert np.asarray(opened("out.zarr")[1].data).tolist() == [[2]]


def test_missing_data_is_left_out_at_every_level(command):
    values = np.full((4, 4), -1, np.int16)
    values[0, 0], values[3, 2:] = 10, 20
    np.save("in.npy", values)
    command("pool in.npy out.zarr --levels 3 --nodata -1")
    assert [np.asarray(each.data).tolist() for each in opened("out.zarr")[1:]] == [
        [[10, -1], [-1, 20]],
        [[15]],
    ]
