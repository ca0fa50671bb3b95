import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from jaxdef.data import load_data
from jaxdef.data.image_file import read_image

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GRAY = RGB[..., :1]
COLOUR, MONO = Image.fromarray(RGB), Image.fromarray(GRAY[..., 0])


def save(root, *names, image=COLOUR, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, **options)
    return root


@pytest.mark.parametrize(
    ("image", "clean"),
    [
        (COLOUR.convert("RGBA"), RGB),
        (COLOUR.quantize(), RGB),
        (MONO.convert("LA"), GRAY),
        (MONO.convert("P"), GRAY),
        (Image.fromarray(GRAY[..., 0].astype(np.uint16) * 257), GRAY),
    ],
)
def test_modes(tmp_path, image, clean):
    save(tmp_path, "a.png", image=image)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), clean, strict=True)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path, "a.png", "a.JPG", image=Image.fromarray(np.rot90(RGB)), exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)
    assert read_image(tmp_path / "a.JPG").shape == RGB.shape


@pytest.mark.parametrize("test", ["test", "Val"])
def test_splits_share_class_numbers(tmp_path, test):
    save(tmp_path, "train/a b/1.JPG", "train/caf\u00e9/1.jpeg", "train/z/1.png")
    save(tmp_path, f"{test}/cafe\u0301/é 1.PNG", f"{test}/z/1.png", "train/.cache/1.png")
    for stray in ".DS_Store", "train/Thumbs.db", "train/z/Thumbs.db", "train/z/._1.png":
        (tmp_path / stray).write_text("x")
    data = load_data(tmp_path)
    assert data.class_names == ("a b", "caf\u00e9", "z")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2], [1, 2])
    np.testing.assert_array_equal(data.test.pixels, [RGB, RGB])


def test_class_folders_alone_even_one_called_train(tmp_path, refused):
    data = load_data(save(tmp_path, "bus/1.png", "train/1.png"))
    assert (data.class_names, len(data.test)) == (("bus", "train"), 2)
    with refused("no training split"):
        _ = data.train


@pytest.mark.parametrize(
    ("images", "clean"),
    [
        ([MONO, COLOUR], [GRAY.repeat(3, 2), RGB]),
        ([COLOUR, MONO], [RGB, GRAY.repeat(3, 2)]),
        ([MONO, MONO.convert("RGBA")], [GRAY, GRAY]),
        ([MONO.convert("RGB"), MONO], [GRAY, GRAY]),
        ([MONO.convert("RGB")], [GRAY.repeat(3, 2)]),
    ],
)
def test_mixed_channels(tmp_path, images, clean):
    for number, image in enumerate(images):
        save(tmp_path, f"test/a/{number}.png", f"train/a/{number}.png", image=image)
    data = load_data(tmp_path)
    for split in data.test, data.train:
        np.testing.assert_array_equal(split.pixels, np.array(clean), strict=True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["1.png"], "1.png: .*no class"),
        (["train/a/1.png"], "no test/"),
        (["train/1.png", "test/1.png"], "no test/"),
        (["train/a/1.png", "test/A/1.png"], "'A' has no training folder"),
        (["one/a/1.png", "two/a/1.png"], "holds another folder"),
    ],
)
def test_wrong_layouts(tmp_path, refused, names, message):
    with refused(message):
        load_data(save(tmp_path, *names))


@pytest.mark.parametrize(
    ("image", "message"), [(MONO.resize((4, 4)), "4×4.*8×6"), (COLOUR, "in colour")]
)
def test_training_images_are_checked_on_first_use(tmp_path, refused, image, message):
    save(tmp_path, "test/a/1.png", image=MONO)
    data = load_data(save(tmp_path, "train/a/2.png", image=image))
    with refused(f"2.png: .*{message}"):
        _ = data.train


def test_wrong_images(tmp_path, refused):
    save(tmp_path, "a/1.png")
    save(tmp_path, "a/2.png", image=COLOUR.resize((4, 4)))
    with refused("2.png: .*4×4.*1.png is 8×6"):
        load_data(tmp_path)
    whole = (tmp_path / "a/1.png").read_bytes()
    for data, message in (whole[:100], "truncated"), (b"", "not an image"):
        (tmp_path / "a/2.png").write_bytes(data)
        with refused(f"2.png: .*{message}"):
            load_data(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_size_is_checked_from_the_header(tmp_path, refused, side):
    path = save(tmp_path, "a.png") / "a.png"
    data = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">2I", side, side) + data[24:29]
    path.write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    with refused("limit of 8192"):
        read_image(path)


def test_total_size_is_checked_before_decoding(tmp_path, refused, monkeypatch):
    monkeypatch.setattr("jaxdef.data.guards.MAX_BYTES", RGB.size)
    (save(tmp_path, "a/1.png") / "a/2.png").touch()
    with refused("limit"):
        load_data(tmp_path)
