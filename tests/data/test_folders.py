import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.data import load_data
from jaxdef.data.classes import match_classes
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
        (Image.fromarray(GRAY[..., 0].astype(np.uint16) * 257), GRAY / np.float32(255)),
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
        (["one/a/1.png", "one/b/1.png", "two/a/1.png", "two/b/1.png"], "at either level"),
        (["set/a/1.png", "set/b/1.png"], "at either level"),
        (["seg_test/a/1.png", "seg_train/a/1.png"], "at either level"),
        ([f"{x}/{y}/1.png" for x in "abc" for y in ("images", "masks")], "masks/ beside"),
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
    monkeypatch.setattr("jaxdef.data.safe_reading.MAX_BYTES", RGB.size)
    (save(tmp_path, "a/1.png") / "a/2.png").touch()
    with refused("limit"):
        load_data(tmp_path)


def test_images_are_found_at_any_depth_and_under_any_suffix(tmp_path):
    names = ["a/1/2/3/4/5/6/deep.png", "a/bare", "a/scan.0001", "b/site/x.png.bak"]
    save(tmp_path, *names, "b/.hidden.png", format="PNG")
    (tmp_path / "a/1/up").symlink_to(tmp_path)
    (tmp_path / "a/notes.txt").write_text("BM is no bitmap")
    (tmp_path / "a/scan.dcm").write_bytes(bytes(128) + b"DICM")
    os.mkfifo(tmp_path / "b/pipe.png")
    with pytest.warns(jaxdef.EvaluationWarning, match=r"3 files, such as .*scan.dcm, were left"):
        test = jaxdef.load_data(tmp_path).test
    assert (test.files.tolist(), test.labels.tolist()) == (names, [0, 0, 0, 1])


@pytest.mark.parametrize("split", ["", "train/"])
def test_junk_folders_make_no_class(tmp_path, split):
    save(tmp_path, *(f"{x}{y}/1.png" for x in {split, split and "test/"} for y in "bd"))
    junk = "@eaDir/t.png", "$RECYCLE.BIN/t.png", "__MACOSX/b/t.png", "b/@eaDir/1.png/t.png"
    root = save(tmp_path / split, *junk)
    for name in "__pycache__", "lost+found", "New folder (2)", "annotations":
        (root / name).mkdir()
    (root / "annotations/1.xml").touch()
    with pytest.warns(jaxdef.EvaluationWarning, match="annotations holds no images"):
        data = jaxdef.load_data(tmp_path)
    assert (data.class_names, data.test.labels.tolist()) == (("b", "d"), [0, 1])


@pytest.mark.parametrize(("outputs", "labels"), [(2, [0, 1]), (3, [0, 2]), (None, [0, 2])])
def test_an_empty_folder_is_a_class_if_the_model_has_room_for_it(tmp_path, outputs, labels):
    (save(tmp_path, "a/1.png", "c/1.png") / "b").mkdir()
    data = match_classes(load_data(tmp_path), None, (), outputs)
    assert data.test.labels.tolist() == labels
    assert bool(data._warnings) == (outputs != 3)


def test_a_folder_without_images_is_a_class_if_the_model_has_an_output_for_it(tmp_path):
    save(tmp_path, "ant/a.png", "recycler/a.png")
    (tmp_path / "bee").mkdir()
    (tmp_path / "bee/README.txt").write_text("No test images yet.")
    for outputs, labels in ((2, [0, 1]), (3, [0, 2])):
        data = match_classes(load_data(tmp_path), None, outputs=outputs)
        assert data.test.labels.tolist() == labels
        assert any("no class" in note for note in data._warnings) == (outputs == 2)


def test_backups_and_masks_do_not_pass_for_images(tmp_path, refused):
    save(tmp_path, "a/1.png", "a/1.png~", "b/1.png", "b/1.png.bak", "b/2.png.bak", format="PNG")
    data = load_data(tmp_path)
    assert data.test.files.tolist() == ["a/1.png", "b/1.png", "b/2.png.bak"]
    assert "2 files" in data._warnings[0]
    with refused("masks/ beside other images"):
        load_data(save(tmp_path, "a/masks/1.png", "b/masks/1.png"))


def test_invisible_characters_in_a_folders_name_make_no_class(tmp_path):
    save(tmp_path, "train/sea lion/1.png", "train/sea\xa0lion/1.png", "train/seal/1.png")
    data = load_data(save(tmp_path, "test/sea\u202flion /1.png", "test/seal\u200b/1.png"))
    assert data.class_names == ("sea lion", "seal")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 0, 1], [0, 1])


def test_images_beside_the_splits_and_a_folder_behind_a_name_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "sample", "test/a/1.png", "test_hard/a/1.png")
    with pytest.warns(jaxdef.EvaluationWarning, match="left out: test_hard"):
        jaxdef.load_data("./sample")
    with pytest.warns(jaxdef.EvaluationWarning, match=r"pass \./sample"):
        jaxdef.load_data("sample")
