from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

tifffile = pytest.importorskip("tifffile")
pytest.importorskip("PIL")

ZCYX = np.broadcast_to(np.uint16([100, 3000])[:, None, None], (4, 2, 6, 8))


def save_for_imagej():
    metadata = {"axes": "ZCYX", "spacing": 2.0, "unit": "um", "mode": "composite", "Info": "fixed cells"}
    tifffile.imwrite("in.tif", ZCYX, imagej=True, resolution=(4, 4), metadata=metadata)


def test_an_imagej_stack_keeps_its_channels_and_doubles_its_voxels(command):
    save_for_imagej()
    command("pool in.tif out.tif --op avg --window 2x2x2")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages[0].resolution) == ("ZCYX", (2, 2))
        assert tiff.imagej_metadata.items() >= {"spacing": 4, "unit": "um", "Info": "fixed cells"}.items()
        assert_array_equal(tiff.asarray(), ZCYX[::2, :, ::2, ::2], strict=True)


def test_channels_are_pooled_only_by_name(command, refusal):
    save_for_imagej()
    assert "channels are pooled only if" in refusal("pool in.tif out.tif --window 2x2x2x2")
    command("pool in.tif out.tif --op sum --axes C,z")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.series[0].axes, tiff.asarray().max()) == ("ZCYX", 4 * 3100)


@pytest.mark.parametrize("output", ["out.tif", "out.ome.tif"])
def test_an_ome_tiff_keeps_its_voxels_channels_and_stage_position(command, output):
    metadata = {
        "axes": "ZCYX",
        "Name": "cells",
        "PhysicalSizeX": 0.25,
        "PhysicalSizeY": 0.25,
        "PhysicalSizeZ": 900,
        "PhysicalSizeZUnit": "nm",
        "Channel": {"Name": ["DAPI", "GFP"]},
        "Plane": {"PositionX": [17.0] * 8},
    }
    tifffile.imwrite("in.ome.tif", ZCYX, metadata=metadata, compression="zlib")
    command(f"pool in.ome.tif {output} --op avg --window 2x2x2")
    with tifffile.TiffFile(output) as tiff:
        image = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
        pixels = image["Pixels"]
        assert (image["Name"], tiff.series[0].axes) == ("cells", "ZCYX")
        assert [pixels[f"PhysicalSize{end}"] for end in ("X", "Y", "Z", "ZUnit")] == [0.5, 0.5, 1800, "nm"]
        assert [channel["Name"] for channel in pixels["Channel"]] == ["DAPI", "GFP"]
        assert [plane["PositionX"] for plane in pixels["Plane"]] == [17] * 4
        assert_array_equal(tiff.asarray(), ZCYX[::2, :, ::2, ::2])


def test_a_missing_companion_file_is_named(command, refusal):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    for z in range(2):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0">'
            '<Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8" SizeX="4" SizeY="4" '
            f'SizeZ="2" SizeC="1" SizeT="1"><Channel ID="Channel:0:0"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(
            f"z{z}.ome.tif", np.full((4, 4), 10 + z, "u1"), description=description, metadata=None
        )
    command("pool z0.ome.tif out.npy --window 4x4")
    assert np.load("out.npy").ravel().tolist() == [10, 11]
    Path("z1.ome.tif").unlink()
    assert "z1.ome.tif" in refusal("pool z0.ome.tif out.npy --window 4x4")


def test_a_truncated_imagej_stack_is_refused(refusal):
    save_for_imagej()
    with tifffile.TiffFile("in.tif") as tiff:
        end = tiff.series[0].dataoffset + ZCYX.nbytes // 2
    Path("in.tif").write_bytes(Path("in.tif").read_bytes()[:end])
    assert "cannot read in.tif" in refusal("pool in.tif out.tif --window 2")
