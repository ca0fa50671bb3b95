"""No level of a deep image, and no picture in an alpha channel, is lost in reading."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef import EvaluationWarning, load_data
from jaxdef.core.images import check_survives_rounding, for_display
from jaxdef.data.image_file import read_image

DEEP = np.random.default_rng(0).integers(0, 65536, (5, 7, 4), np.uint16)
SHADES = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)


def deep_png(samples):
    """Pillow cannot write these. Each row has the Sub filter, which depends on a pixel's size."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = samples.shape
    header = struct.pack(">2I5B", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = np.diff(samples.astype(">u2").view(np.uint8), axis=1, prepend=np.uint8(0))
    data = zlib.compress(b"".join(b"\x01" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + data, b"IEND")))


@pytest.mark.parametrize(("channels", "kept"), [(1, 1), (2, 1), (3, 3), (4, 3)])
def test_a_16_bit_png_keeps_every_level(tmp_path, channels, kept):
    (tmp_path / "a").write_bytes(deep_png(DEEP[..., :channels]))
    expected = DEEP[..., :kept] / np.float32(65535)
    np.testing.assert_array_equal(read_image(tmp_path / "a"), expected, strict=True)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("channels", [1, 3])
def test_a_16_bit_tiff_keeps_every_level(tmp_path, refused, channels, order, compression):
    write = pytest.importorskip("tifffile").imwrite
    path, options = tmp_path / "a.tif", {"byteorder": order, "compression": compression}
    write(path, DEEP[..., :channels].squeeze(), rowsperstrip=2, **options)
    np.testing.assert_array_equal(read_image(path), DEEP[..., :channels] / np.float32(65535))
    write(path, DEEP.T[:3], photometric="rgb", planarconfig="separate", **options)
    with refused("separate planes"):
        read_image(path)


def test_deep_ppm_and_floating_tiff_files_keep_every_level(tmp_path, refused):
    path, expected = tmp_path / "a", DEEP[..., :3] / np.float32(65535)
    for kind, body in (b"P6", DEEP[..., :3].astype(">u2").tobytes()), (b"P3", None):
        body = body or " ".join(map(str, DEEP[..., :3].ravel())).encode()
        path.write_bytes(kind + b" 7 5 65535\n" + body)
        np.testing.assert_array_equal(read_image(path), expected)
    Image.fromarray(expected[..., 0]).save(path, "TIFF")
    np.testing.assert_array_equal(read_image(path), expected[..., :1])
    Image.fromarray(255 * expected[..., 0]).save(path, "TIFF")
    with refused("range is unknown"):
        read_image(path)


@pytest.mark.parametrize("shallow", ["0.png", "2.png"])
def test_a_narrow_range_survives_resizing_beside_8_bit_files(tmp_path, shallow):
    (tmp_path / "a").mkdir()
    ramp = np.tile(1000 + 2 * np.arange(32, dtype=np.uint16), (32, 1))
    Image.fromarray(ramp).save(tmp_path / "a/1.png")
    Image.new("L", (32, 32), 51).save(tmp_path / "a" / shallow)
    test = load_data(tmp_path, resize=16, crop=12).test
    images = dict(zip(test.files, test.images, strict=True))
    # Each new pixel is centred between two of the ramp's.
    np.testing.assert_allclose(
        65535 * images["a/1.png"][0, :, 0], 1009 + 4 * np.arange(12), atol=0.01
    )
    np.testing.assert_allclose(images[f"a/{shallow}"], 0.2)


def test_a_narrow_range_is_stretched_for_display_and_never_rounded_away(refused):
    narrow = (1000 + SHADES[None].astype(np.float32)) / 65535
    np.testing.assert_array_equal(for_display(narrow, narrow)[0][0], SHADES)
    with refused("works in 8 bits"):
        check_survives_rounding(narrow, "the study")
    dark = SHADES[None] // 8
    np.testing.assert_array_equal(for_display(dark, dark / np.float32(255)), [dark, dark])


def test_a_detectors_triples_keep_the_depth_of_their_sources():
    def model(x):
        return (65535 * x.mean((1, 2)) - 1010) * np.array([-1, 1])

    images, threat = np.full((2, 8, 8, 1), 1000 / 65535, np.float32), jaxdef.Linf(20 / 65535)
    made = jaxdef.detectors.make_triples(jaxdef.attacks.FGSM(), model, images, [0, 0], threat)
    np.testing.assert_array_equal(made.clean, images)
    np.testing.assert_allclose(65535 * made.adversarial, 1020, atol=0.01)
    np.testing.assert_allclose(abs(65535 * made.noisy - 1000), 20, atol=0.01)


def with_alpha(colour, alpha=SHADES):
    return Image.fromarray(np.dstack([np.broadcast_to(np.uint8(colour), (16, 16, 3)), alpha]))


@pytest.mark.parametrize(
    ("image", "background"),
    [
        (with_alpha(0), "white"),
        (with_alpha(0).convert("LA"), "white"),
        (with_alpha(255), "black"),
        (with_alpha(255 * (SHADES > 0)), "black"),
        (with_alpha((SHADES > 250) * [200, 0, 0], 255 * (SHADES > 200).view(np.uint8)), "white"),
    ],
    ids=["black", "gray file", "white", "white on hidden black", "black and red"],
)
def test_a_picture_in_alpha_is_put_on_a_background(tmp_path, image, background):
    (tmp_path / "a").mkdir()
    image.save(tmp_path / "a/1.png")
    shown = Image.alpha_composite(Image.new("RGBA", (16, 16), background), image.convert("RGBA"))
    with pytest.warns(EvaluationWarning, match="lies in the alpha channel"):
        (found,) = load_data(tmp_path).test.pixels
    np.testing.assert_array_equal(found, np.asarray(shown)[..., : found.shape[2]])


@pytest.mark.filterwarnings("error")
def test_a_photo_with_transparent_parts_is_read_as_torchvision_reads_it(tmp_path):
    (tmp_path / "a").mkdir()
    photo = with_alpha(np.random.default_rng(0).integers(0, 256, (16, 16, 3)))
    photo.save(tmp_path / "a/1.png")
    np.testing.assert_array_equal(load_data(tmp_path).test.pixels[0], photo.convert("RGB"))


def test_pages_that_are_left_out_are_named(tmp_path):
    (tmp_path / "a").mkdir()
    first, second = (Image.new("L", (4, 4), value) for value in (7, 9))
    first.save(tmp_path / "a/1.tif", save_all=True, append_images=[second])
    with pytest.warns(EvaluationWarning, match="several frames or pages"):
        assert (load_data(tmp_path).test.pixels == 7).all()
