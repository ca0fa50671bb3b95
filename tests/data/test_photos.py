"""Photos as people keep them: any size and depth, in tables or pairs of arrays."""

import struct

import numpy as np
import pytest
from PIL import Image

from jaxdef import EvaluationWarning, load_data
from jaxdef.core.images import to_float
from jaxdef.data.classes import imagenet_classes, match_classes
from jaxdef.data.image_file import read_image
from jaxdef.data.rows import Rows

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.integers(0, 256, (6, 8, 8, 3), np.uint8)


def put(root, *names):
    """Each image is flat, and its value is its place among `names`."""
    for value, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), value).save(root / name, "PNG")
    return root


def classes_of(data):
    """By the place that each file had in `put`."""
    values = data.test.pixels[:, 0, 0, 0].tolist()
    return {x: data.class_names[y] for x, y in zip(values, data.test.labels, strict=True)}


@pytest.mark.parametrize(
    ("resize", "crop", "how"),
    [(24, 21, None), (17, 17, "bicubic"), (None, 31, None), (9, 12, None)],
)
def test_resizing_and_cropping_give_torchvisions_pixels(tmp_path, resize, crop, how):
    transforms = pytest.importorskip("torchvision.transforms")
    (tmp_path / "a").mkdir()
    for number, shape in enumerate([(40, 67), (53, 30, 3), (28, 28, 3), (24, 90, 4), (33, 34, 3)]):
        Image.fromarray(GENERATOR.integers(0, 256, shape, np.uint8)).save(
            tmp_path / f"a/{number}.png"
        )
    mode = transforms.InterpolationMode(how or "bilinear")
    steps = [transforms.Resize(resize, mode)] if resize else []
    theirs = transforms.Compose([*steps, transforms.CenterCrop(crop)])
    expected = [theirs(Image.open(x).convert("RGB")) for x in sorted(tmp_path.glob("a/*"))]
    found = load_data(tmp_path, resize=resize, crop=crop, interpolation=how).test.pixels
    np.testing.assert_array_equal(found, np.stack(expected), strict=True)


def test_arrays_and_training_images_are_resized_too(tmp_path, refused):
    arrays = {"x_test": IMAGES, "y_test": [0] * 6, "x_train": IMAGES / 255, "y_train": [1] * 6}
    np.savez(tmp_path / "a.npz", **arrays)
    data = load_data(tmp_path / "a.npz", resize=6, crop=4)
    assert data.train.pixels.shape == (6, 4, 4, 3)
    np.testing.assert_allclose(data.train.pixels, data.test.images, atol=1.1 / 255)
    with refused("--crop is 0"):
        load_data("sample", crop=0)


def tiff(data, bits, photometric=1, signed=False):
    tags = {256: 4, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 278: 1}
    tags |= {279: len(data), 339: 1 + signed}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, x) for tag, x in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x0a\0" + entries + bytes(4)


LEVELS = np.array([0, 85, 170, 255])


@pytest.mark.parametrize(
    "content",
    [
        tiff(bytes.fromhex("000555aaafff"), 12),
        tiff((LEVELS * 257).astype("<u2").tobytes(), 16),
        tiff(((255 - LEVELS) * 257).astype("<u2").tobytes(), 16, photometric=0),
        tiff((255 - LEVELS).astype("u1").tobytes(), 8, photometric=0),
        b"P5 4 1 65535\n" + (LEVELS * 257).astype(">u2").tobytes(),
        b"P5 4 1 4095\n" + (LEVELS * 4095 // 255).astype(">u2").tobytes(),
        b"P2 4 1 1023\n0 341 682 1023\n",
    ],
    ids=range(7),
)
def test_deep_and_inverted_gray_files(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    np.testing.assert_allclose(
        to_float(read_image(tmp_path / "a")).ravel(), LEVELS / 255, atol=1e-7
    )


@pytest.mark.parametrize("bits", [8, 16])
def test_signed_pixels_are_refused(tmp_path, refused, bits):
    (tmp_path / "a").write_bytes(tiff(bytes(bits // 2), bits, signed=True))
    with refused("signed"):
        read_image(tmp_path / "a")


TABLE = "file,label\n007.png,café noir\nb 1.JPEG,cat\nc.png,cat\n"


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        "file,label\n007.png,café\xa0noir\nb\xa01.JPEG,cat\u200b\nc.png,\ufeffcat\xa0\n".encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";").replace("\n", "\r").encode("cp1252"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", " ").partition("\n")[2].encode(),
        f"My labels,\n,\n{TABLE.replace(',', ' , ')},\n\n".encode(),
        ',Class,size,Image\n0,cat,4,"images\\c.png"\n1,cafe\u0301 noir,4,7\n2,cat,4,B 1\n'.encode(),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("error")
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    put(tmp_path / "val/images", "007.png", "b 1.JPEG", "c.png")
    (tmp_path / "table.csv").write_bytes(content)
    data = load_data(tmp_path / "val", labels=tmp_path / "table.csv")
    assert classes_of(data) == {0: "café noir", 1: "cat", 2: "cat"}
    assert data.test.files.tolist() == ["images/007.png", "images/b 1.JPEG", "images/c.png"]


@pytest.mark.parametrize(
    "table",
    [
        "val_0.JPEG 970\nval_1.JPEG 0\n",
        "val_0.JPEG\tn09193705\t0\t32\t44\t62\nval_1.JPEG\tn01440764\t52\t55\t57\t59\n",
        "ImageId,PredictionString\nval_1,n01440764 85 1 499 272 \nval_0,n09193705 1 2 3 4\n",
        "ImageId,x1,TrueLabel,TargetClass\nval_0,0.5,971,3\nval_1,0.0,1,4\n",
    ],
    ids=["caffe", "tiny-imagenet", "kaggle", "nips-2017"],
)
def test_imagenets_tables(tmp_path, table):
    (put(tmp_path, "val_0.JPEG", "val_1.JPEG") / "labels.txt").write_text(table)
    data = load_data(tmp_path, labels=tmp_path / "labels.txt", classes="imagenet")
    assert data.test.labels.tolist() == [970, 0] and "tench" in data.class_names[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("3\n4\n", "no row names one of the images"),
        ("a.png,1\na.png,2\n", "two classes"),
        ("a.png,1\nb.png,\n", "b.png has no class"),
        ("a.png,1,2\nb.png,2,1\n", "2 columns could hold"),
        ("a.png,1\nb.png,-1\n", "label -1"),
        ("a.png,1\nb.png,NA\n", "the class NA"),
        ("a.png,ant\nb.png,#REF!\n", "the class #REF!"),
        ("a.png,1,0,0,0,0\nb.png,0,1,0,0,0\n", "5 columns could hold"),
        ("file,x,y,kind\na.png,1,2,ant\n", "3 columns could hold"),
        ("a.png,1\nc.png,2\n", "could be x/c.png and y/c.png"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, refused, table, message):
    (put(tmp_path, "a.png", "b.png", "x/c.png", "y/c.png") / "t.csv").write_text(table)
    with refused(f"t.csv: .*{message}"):
        load_data(tmp_path, labels=tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("table", "classes"),
    [
        ("0.png,１０\n1.png,2\n", ["10", "2"]),
        (",id,label\n0,1,bee\n1,0,ant\n", ["ant", "bee"]),
        ("0.png Boeing 737\n1.png Boeing 747\n", ["Boeing 737", "Boeing 747"]),
        ("0.png 1.000000e+01\n1.png 2.000000e+00\n", ["10", "2"]),
    ],
)
def test_numbers_in_a_table_are_taken_for_what_they_are(tmp_path, table, classes):
    (put(tmp_path, "0.png", "1.png") / "t.csv").write_text(table)
    assert [*classes_of(load_data(tmp_path, labels=tmp_path / "t.csv")).values()] == classes


@pytest.mark.parametrize(
    "table", ["train/a.png,y\nval/b.png,x", "file,label,split\na,y,Train\nb,x,test"]
)
def test_a_table_may_hold_both_splits(tmp_path, table):
    (put(tmp_path, "train/a.png", "val/b.png") / "t.csv").write_text(table)
    data = load_data(tmp_path, labels=tmp_path / "t.csv")
    assert classes_of(data) == {1: "x"} and data.train.labels.tolist() == [1]


def test_a_slip_in_one_cell_does_not_renumber_the_classes_in_silence(tmp_path, refused):
    def load(*cells):
        table = put(tmp_path, *(f"{x}.png" for x in range(len(cells)))) / "t.csv"
        table.write_text("".join(f"{number}.png,{x}\n" for number, x in enumerate(cells)))
        return load_data(tmp_path, labels=table)

    with pytest.warns(EvaluationWarning, match="both Cat and cat"):
        load("cat", "Cat", "dog")
    with refused("'l' and the others have numbers"):
        load(*range(11), "l")
    assert load(*range(10), "X", "X").class_names[-1] == "X"


def test_what_a_table_leaves_out_is_said_and_an_unread_one_is_refused(tmp_path, refused):
    put(tmp_path / "images", "a.png", "b.png", "c.png")
    (tmp_path / "t.txt").write_text("a.png 1\nb.png 0\ngone.png 1\n")
    with pytest.warns(EvaluationWarning) as said:
        assert len(load_data(tmp_path, labels=tmp_path / "t.txt").test) == 2
    assert "1 of 3 images" in str(said[0].message) and "gone.png" in str(said[1].message)
    with refused("--labels .*t.txt"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "zebra\nGreat Dane, dog\ncafé\n".encode(),
        'zebra \r\n"Great Dane, dog"\r\ncafé\r\n\r\n'.encode("utf-8-sig"),
        "zebra;\r\nGreat Dane, dog;\r\ncafé;".encode("cp1252"),
        "zebra\nGreat Dane, dog\ncafé\n".encode("utf-16"),
    ],
    ids=range(4),
)
def test_a_class_file_gives_the_outputs_order(tmp_path, content):
    (tmp_path / "names.txt").write_bytes(content)
    put(tmp_path / "data", "café/a.png", "great_dane/a.png")
    data = load_data(tmp_path / "data", classes=tmp_path / "names.txt")
    assert data.test.labels.tolist() == [2, 1]
    assert data.class_names == ("zebra", "Great Dane, dog", "café")


def test_classes_by_number_by_wordnet_id_and_by_a_models_own_names(tmp_path, refused):
    def labels(*folders, classes=None, known=()):
        root = put(tmp_path / str(len([*tmp_path.iterdir()])), *(f"{x}/a.png" for x in folders))
        return match_classes(load_data(root), classes, known).test.labels.tolist()

    words = [name.partition(" ")[2] for name in imagenet_classes()]
    assert labels("02", "10", "3", classes="numeric") == [2, 10, 3]
    assert labels("10", "2", known=words) == [10, 2]
    assert labels("10", "2", known=["0", "1", "10", "2"]) == [2, 3]
    assert labels("n01440764", "n03126707", known=words) == [0, 517]
    assert labels("n01440764", "n03126707", known=["background", *words]) == [1, 518]
    assert labels("Cardigan", "cardigan_", "goldfish", classes="imagenet") == [264, 474, 1]
    assert labels("00", "01", "02", classes=["2", "0", "1"]) == [1, 2, 0]
    assert labels("T-shirt_top", known=["coat", "T-shirt/top"]) == [1]
    assert labels("ant", "car", "dog", known=["ant", "automobile", "dog"]) == [0, 1, 2]
    unnamed = [f"LABEL_{number}" for number in range(11)]
    assert labels("ant", "bee", known=unnamed[:2]) == [0, 1]
    assert labels(*range(11), known=unnamed) == [*range(11)]  # In ImageFolder's order: 0, 1, 10, 2.
    assert (
        labels("10", "3", known=unnamed) == labels("LABEL_10", "LABEL_3", known=unnamed) == [10, 3]
    )
    with refused("'crane' could be output 134 or 517"):
        labels("crane", "tench", classes="imagenet")
    with refused("'cow' is none of the 3"):
        labels("ant", "cow", known=["bee", "ant", "dog"])
    with refused("'ant' is not a number"):
        labels("1", "ant", classes="numeric")
    flat = put(tmp_path / "flat", "n01443537_goldfish.JPEG", "n01440764_18.JPEG")
    assert load_data(flat, classes="imagenet").test.labels.tolist() == [0, 1]


def test_a_limit_spans_class_folders(tmp_path):
    names = [
        f"{kind}/{i}.png"
        for kind, count in zip("abc", (8, 4, 1), strict=True)
        for i in range(count)
    ]
    few, more = (load_data(put(tmp_path, *names), limit=x).test for x in (3, 7))
    assert few.labels.tolist() == [0, 1, 2] and np.bincount(more.labels).tolist() == [4, 2, 1]
    assert set(few.indices) < set(more.indices)
    assert more.files.tolist() == [names[x] for x in more.indices]
    assert more.pixels[:, 0, 0, 0].tolist() == more.indices.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_large_arrays_stay_in_their_files(tmp_path, monkeypatch, save):
    monkeypatch.setattr("jaxdef.data.npy._LARGE_BYTES", 100)
    arrays, options = {"x_test": IMAGES.transpose(0, 3, 1, 2).copy(), "y_test": np.arange(6)}, {}
    if save:
        save(source := tmp_path / "a.npz", **arrays)
    else:
        for name, array in arrays.items():
            np.save(tmp_path / name, array)
        np.testing.assert_array_equal(load_data(tmp_path).test.pixels, IMAGES)
        source, options = tmp_path / "x_test.npy", {"labels": tmp_path / "y_test.npy"}
    test = load_data(source, lazy=True, **options).test
    assert isinstance(test.pixels, Rows) and test.pixels.shape == IMAGES.shape
    for rows in (slice(3, 5), [4, 0, 4]):
        np.testing.assert_array_equal(test[rows].images, IMAGES[rows] / np.float32(255))


def test_lazy_photos_are_read_only_when_asked_for(tmp_path, refused):
    put(tmp_path, "a/1.png", "a/3.png")
    Image.fromarray(IMAGES[0, :4, :4]).save(tmp_path / "a/0.png")
    (tmp_path / "a/2.png").write_text("no image")
    test = load_data(tmp_path, lazy=True).test
    assert test[[3, 1]].images.shape == (2, 4, 4, 3)
    with refused("2.png: this is not an image"):
        test.pixels.check()
