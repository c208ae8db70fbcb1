import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
imagecodecs = pytest.importorskip("imagecodecs")
tifffile = pytest.importorskip("tifffile")

RGBA16 = np.random.default_rng(0).integers(0, 1 << 16, (12, 20, 4), np.uint16)
RGBA = (RGBA16 >> 8).astype(np.uint8)
RGB, GREY = RGBA[..., :3].copy(), RGBA[..., 0].copy()


def blocks(pixels):
    height, width, *channels = pixels.shape
    return pixels.reshape(height // 2, 2, width // 2, 2, *channels)


def assert_reads_as(command, name, pixels):
    command(f"pool {name} out.npy --window 2")
    assert_array_equal(np.load("out.npy"), blocks(pixels).max((1, 3)), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "channels", [0, slice(2), slice(3), slice(4)], ids=["grey", "grey-alpha", "rgb", "rgba"]
)
def test_depth_and_channels_survive_png_and_tiff(command, dtype, channels):
    pixels = np.ascontiguousarray(RGBA16[..., channels], dtype)
    expected = blocks(pixels).max((1, 3))
    Path("in.PNG").write_bytes(imagecodecs.png_encode(pixels))
    command("pool in.PNG out.png --window 2x2")
    assert_array_equal(imagecodecs.png_decode(Path("out.png").read_bytes()), expected, strict=True)
    command("pool in.PNG same.TIF --window 1")
    assert_array_equal(tifffile.imread("same.TIF"), pixels, strict=True)
    assert_reads_as(command, "same.TIF", pixels)


@pytest.mark.parametrize("name", ["in.png", "in.tiff"])
@pytest.mark.parametrize(("mode", "shown"), [("P", "RGB"), ("1", "L")])
def test_palettes_and_single_bits_are_pooled_as_the_colours_they_show(command, name, mode, shown):
    image = Image.fromarray(RGB).convert(mode)
    image.save(name)
    assert_reads_as(command, name, np.asarray(image.convert(shown)))


def test_a_tiff_with_a_palette_and_alpha_is_pooled_as_rgba(command):
    image = Image.fromarray(RGB).convert("P").convert("PA")
    image.putalpha(Image.fromarray(GREY))
    image.save("in.tif")
    assert_reads_as(command, "in.tif", np.asarray(image.convert("RGBA")))


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB"])
def test_a_tiff_in_another_colour_space_is_shown_in_rgb(command, mode):
    Image.fromarray(RGB).convert(mode).save("in.tif")
    command("pool in.tif out.png --window 1")
    with Image.open("in.tif") as image:
        assert_allclose(Image.open("out.png"), np.asarray(image.convert("RGB"), int), atol=1)


def test_cmyk_stays_cmyk_in_a_tiff(command):
    Image.frombytes("CMYK", (20, 12), RGBA.tobytes()).save("in.tif")
    command("pool in.tif out.tif --op avg --window 2")
    with Image.open("out.tif") as image:
        assert image.mode == "CMYK"
        assert_array_equal(image, blocks(RGBA).mean((1, 3)).round())


def test_a_transparent_palette_entry_becomes_alpha(command):
    image = Image.fromarray(RGB).quantize(2)
    image.save("in.png", transparency=0)
    assert_reads_as(command, "in.png", np.dstack([image.convert("RGB"), np.asarray(image) * np.uint8(255)]))


@pytest.mark.parametrize("name", ["in.JPG", "in.png", "in.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_image_is_pooled_upright(command, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(name, exif=exif)
    with Image.open(name) as image:
        assert_reads_as(command, name, np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize(
    ("stored", "shown", "settings"),
    [
        (RGB, RGB, {"compression": "lzw"}),
        (RGB, RGB, {"tile": (16, 16), "bigtiff": True}),
        (RGBA16, RGBA16, {"byteorder": ">"}),
        (RGB.transpose(2, 0, 1), RGB, {"planarconfig": "separate", "photometric": "rgb"}),
        (~GREY, GREY, {"photometric": "miniswhite"}),
        (GREY / np.float32(7), GREY / np.float32(7), {}),
    ],
)
def test_how_a_tiff_is_stored_does_not_matter(command, stored, shown, settings):
    tifffile.imwrite("in.tif", stored, **settings)
    assert_reads_as(command, "in.tif", shown)


@pytest.mark.parametrize("writer", ["pillow", "page by page", "stack"])
def test_each_page_of_a_tiff_is_pooled(command, refusal, writer):
    pages = RGBA.transpose(2, 0, 1)[:3]  # three grey pages must not be taken for colours
    if writer == "pillow":
        first, *others = map(Image.fromarray, pages)
        first.save("in.tif", save_all=True, append_images=others)
    else:
        for part in [pages] if writer == "stack" else pages:
            tifffile.imwrite("in.tif", part, append=True, photometric="minisblack")
    command("pool in.tif out.tif --window 2x2")
    with tifffile.TiffFile("out.tif") as tiff:
        assert_array_equal(
            [page.asarray() for page in tiff.pages], [blocks(page).max((1, 3)) for page in pages]
        )
    command("pool in.tif out.npy --window 3x1x1")
    assert_array_equal(np.load("out.npy")[0], pages.max(0))
    assert "holds one image" in refusal("pool in.tif out.png --window 2x2")


def test_each_page_keeps_its_place_and_its_own_tags(command):
    palette = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
    with tifffile.TiffWriter("grey.tif") as grey, tifffile.TiffWriter("palettes.tif") as palettes:
        grey.write(GREY, metadata=None)
        grey.write(GREY // 2, metadata=None, compression="zlib")
        grey.write(GREY[::-1, ::-1] // 3, metadata=None, extratags=[(274, "H", 1, 3)])  # upside down
        grey.write(255 - GREY // 4, metadata=None, photometric="miniswhite")
        palettes.write(GREY, metadata=None, colormap=palette)
        palettes.write(GREY, metadata=None, colormap=palette[:, ::-1])
    command("pool grey.tif out.npy --window 1")
    assert_array_equal(np.load("out.npy"), [GREY // n for n in (1, 2, 3, 4)])
    command("pool palettes.tif out.npy --window 1")
    assert_array_equal(np.load("out.npy")[..., 0], [GREY, 255 - GREY])


def test_pages_of_different_sizes_are_refused(refusal):
    for page in (GREY, GREY[:4]):
        tifffile.imwrite("in.tif", page, append=True)
    assert "pages must be alike" in refusal("pool in.tif out.tif --window 2")


@pytest.mark.parametrize("name", ["in.npy", "in.png"])
def test_an_average_written_as_an_image_keeps_the_type(command, name):
    np.save("in.npy", RGB)
    Image.fromarray(RGB).save("in.png")
    command(f"pool {name} out.png --op avg --window 2x2")
    assert_array_equal(Image.open("out.png"), blocks(RGB).mean((1, 3)).round().astype(np.uint8), strict=True)


def test_jpeg_output_is_close_and_keeps_the_colour_profile(command):
    Image.new("RGBA", (32, 16), (200, 30, 90, 255)).save("in.png", icc_profile=b"a profile")
    command("pool in.png out.jpeg --window 2")
    with Image.open("out.jpeg") as image:
        assert (image.format, image.size, image.info["icc_profile"]) == ("JPEG", (16, 8), b"a profile")
        assert np.abs(np.asarray(image) - np.array([200, 30, 90])).max() <= 2


@pytest.mark.parametrize(
    ("pixels", "line", "words"),
    [
        (RGB, "out.png --op sum", "the result is uint64"),
        (RGBA16, "out.jpg", "JPEG holds uint8"),
        (RGBA, "out.jpg", "transparency"),
    ],
)
def test_a_result_that_the_format_cannot_hold_is_refused(refusal, pixels, line, words):
    tifffile.imwrite("in.tif", pixels)
    assert words in refusal(f"pool in.tif {line} --window 2")


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.tif"])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.9])
def test_a_truncated_image_is_refused(refusal, name, share):
    image = Image.fromarray(RGB)
    image.save(name, **({"save_all": True, "append_images": [image, image]} if name == "in.tif" else {}))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * share)])
    assert f"cannot read {name}" in refusal(f"pool {name} out.npy --window 2")


@pytest.mark.parametrize("name", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_alpha_weighs_the_colours_of_an_average(command, name, dtype):
    top = np.iinfo(dtype).max
    red, unseen_green = [top, 0, 0, top], [0, top, 0, 0]
    pixels = np.array([[red, unseen_green, unseen_green, unseen_green]] * 2, dtype)
    imagecodecs.imwrite("in.png", pixels)
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    command(f"pool in.{name} out.png --op avg --window 2x2")
    assert imagecodecs.imread("out.png").tolist() == [[[top, 0, 0, top // 2 + 1], unseen_green]]


def test_premultiplied_alpha_is_not_weighed_twice(command):
    pixels = np.uint8([[[200, 0, 0, 200], [0, 50, 0, 50]]])
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    for name in ("out.tif", "out.png"):
        command(f"pool in.tif {name} --op avg --window 1x2")
        assert Image.open(name).getpixel((0, 0)) == (204, 51, 0, 125)


def test_a_band_that_is_not_alpha_never_becomes_alpha(command, refusal):
    tifffile.imwrite("in.tif", RGBA, photometric="rgb", extrasamples=["unspecified"])
    command("pool in.tif out.tif --op avg --window 2")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.pages[0].extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,)
        assert_array_equal(tiff.asarray(), blocks(RGBA).mean((1, 3)).round())
    assert "for alpha" in refusal("pool in.tif out.png --window 2")


@pytest.mark.parametrize("name", ["out.png", "out.tif"])
def test_a_mode_keeps_the_classes_and_their_palette(command, name):
    image = Image.fromarray(np.uint8([[2, 2, 0, 1], [0, 2, 1, 1]]))
    image.putpalette([9, 8, 7, 200, 0, 0, 0, 0, 200])
    image.save("in.png")
    command(f"pool in.png {name} --op mode --window 2")
    with Image.open(name) as out:
        assert (out.mode, np.asarray(out).tolist()) == ("P", [[2, 1]])
        assert out.getpalette()[:9] == image.getpalette()


@pytest.mark.parametrize(("bits", "white"), [(2, 255), (4, 255), (12, 65535)])
def test_white_stays_white_at_any_depth(command, bits, white):
    rows = np.full((2, 4 * bits // 8), 255, np.uint8)
    tifffile.imwrite("in.tif", rows, metadata=None)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.pages[0].tags["BitsPerSample"].overwrite(bits)
        tiff.pages[0].tags["ImageWidth"].overwrite(4)
    command("pool in.tif out.png --op avg --window 2x2")
    assert np.asarray(Image.open("out.png")).tolist() == [[white, white]]


@pytest.mark.parametrize("source", ["in.tif", "in.png", "in.jpg"])
@pytest.mark.parametrize("output", ["out.tif", "out.png", "out.jpg"])
def test_the_resolution_follows_the_pixels(command, source, output):
    Image.fromarray(RGB).save(source, dpi=(600, 600))
    command(f"pool {source} {output} --op avg --window 2x4")
    assert_allclose(np.array(Image.open(output).info["dpi"], float), (150, 300), 1e-3)


def test_sixteen_bit_colour_keeps_its_profile(command):
    tifffile.imwrite(
        "in.tif", RGBA16[..., :3], iccprofile=b"a profile", resolution=(100, 100), resolutionunit="inch"
    )
    command("pool in.tif out.png --window 2")
    assert Image.open("out.png").info["icc_profile"] == b"a profile"
    assert_array_equal(imagecodecs.imread("out.png"), blocks(RGBA16[..., :3]).max((1, 3)))


def test_a_photograph_keeps_its_exif_but_for_the_orientation(command):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a maker"})
    exif.get_ifd(0x8825)[1] = "N"
    Image.fromarray(RGB).save("in.jpg", exif=exif)
    command("pool in.jpg out.jpg --window 2")
    kept = Image.open("out.jpg").getexif()
    assert (kept[0x010F], kept.get_ifd(0x8825), kept.get(0x0112)) == ("a maker", {1: "N"}, None)


@pytest.mark.parametrize("count", [1, 2])
def test_an_animations_hidden_picture_is_no_frame(command, count):
    frames = [GREY // n for n in range(2, 2 + count)]
    Image.fromarray(GREY).save(
        "in.png", save_all=True, default_image=True, append_images=[*map(Image.fromarray, frames)]
    )
    command("pool in.png out.npy --window 1")
    assert_array_equal(np.load("out.npy"), np.squeeze(frames))


@pytest.mark.parametrize("kind", ["thumbnail", "flagged", "subifds", "svs"])
def test_the_main_image_is_told_from_its_smaller_copies(command, kind):
    plain = {
        "metadata": None,
        "description": "Aperio Image Library\n20x12|MPP = 0.25" if kind == "svs" else None,
    }
    with tifffile.TiffWriter("in.tif") as tiff:
        tiff.write(RGB, tile=(16, 16), subifds=1 if kind == "subifds" else None, **plain)
        tiff.write(RGB[::4, ::4], subfiletype=int(kind in ("flagged", "subifds")), **plain)
    assert_reads_as(command, "in.tif", RGB)


def png_declaring(side, colour_type):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, colour_type, 0, 0, 0))
    palette = chunk(b"PLTE", bytes(3)) * (colour_type == 3)
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + palette
        + chunk(b"IDAT", zlib.compress(bytes(side + 1)))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(("side", "colour_type"), [(30, 0), (30, 3), (30000, 0), (30000, 3)])
def test_a_png_with_rows_missing_is_refused(refusal, side, colour_type):
    Path("in.png").write_bytes(png_declaring(side, colour_type))
    assert "cannot read in.png" in refusal("pool in.png out.png --window 2")


def test_a_declared_size_that_cannot_be_true_is_refused(refusal):
    Path("in.png").write_bytes(png_declaring(70000, 0))
    assert "the limit for PNG and JPEG is 2**32" in refusal("pool in.png out.png --window 2")
    Image.fromarray(GREY).save("in.jpg")
    content = (
        Path("in.jpg").read_bytes().replace(struct.pack(">HH", 12, 20), struct.pack(">HH", 30000, 30000))
    )
    Path("in.jpg").write_bytes(content)
    assert "too short" in refusal("pool in.jpg out.png --window 2")
    tifffile.imwrite("in.tif", GREY, metadata=None, compression="zlib")
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageLength"].overwrite(30000)
    assert "cannot read in.tif" in refusal("pool in.tif out.png --window 2")


PNGSUITE = Path(os.environ.get("POOLKIT_PNGSUITE", Path(__file__).parents[3] / "shared/data/pngsuite"))


@pytest.mark.skipif(not PNGSUITE.is_dir(), reason="needs PngSuite's images")
def test_all_of_pngsuite_reads_and_writes_as_pypng_says(command):
    png = pytest.importorskip("png")

    def shown(path):
        """As fractions of white."""
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # which says only how many of the bits were measured
        width, height, rows, info = reader.asDirect()
        return np.array([list(row) for row in rows]).reshape(height, width, -1) / (
            2 ** info["bitdepth"] - 1
        ), info.get("gamma")

    for path in sorted(PNGSUITE.glob("*.png")):
        command(f"pool {path} out.png --window 1")
        (found, gamma), (expected, old_gamma) = shown(Path("out.png")), shown(path)
        assert_allclose(found, expected, atol=1e-9, err_msg=path.name)
        assert gamma == old_gamma
