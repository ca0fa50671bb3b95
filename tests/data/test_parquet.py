"""Parquet files, with the names and the metadata that the Hugging Face Hub gives them."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from jaxdef import EvaluationWarning, load_data
from jaxdef.data.classes import imagenet_classes

pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


def write_parquet(path, images, labels, names=("dog", "cat"), column="img", **columns):
    cells = []
    for number, image in enumerate(images):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": f"{number}.png" if number else None})
    features = {"label": {"names": list(names), "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({column: cells, "label": labels, **columns}, metadata=metadata)
    parquet.write_table(table, path, row_group_size=max(3, len(images) // 2))


def write_shards(root, *stems):
    """Each has one image, which is its place among `stems` in `IMAGES`."""
    for number, stem in enumerate(stems):
        write_parquet(root / f"{stem}.parquet", IMAGES[[number]], [0])
    return root


def test_parquet_as_the_hub_ships_it(tmp_path, refused, monkeypatch):
    monkeypatch.setattr("jaxdef.data.parquet._ROWS_AT_ONCE", 2)
    write_parquet(tmp_path / "data/validation-00000-of-00002.parquet", IMAGES[:4], [1, 0, 1, 1])
    write_parquet(tmp_path / "data/validation-00001-of-00002.parquet", IMAGES[4:], [0, 0])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", IMAGES[:2], [-1, -1])
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", IMAGES[:1], [1])
    (tmp_path / "assets").mkdir()
    Image.fromarray(IMAGES[0]).save(tmp_path / "assets/teaser.png")
    data = load_data(tmp_path, classes=["cat", "dog"])
    assert data.test.labels.tolist() == [0, 1, 0, 0, 1, 1] and data.train.labels.tolist() == [0]
    assert data.test.files[:2].tolist() == ["validation-00000-of-00002.parquet#0", "1.png"]
    np.testing.assert_array_equal(data.test.pixels, IMAGES)
    lazy = load_data(tmp_path, lazy=True).test.pixels
    np.testing.assert_array_equal([lazy[2], lazy[0], lazy[5]], IMAGES[[2, 0, 5]])
    with refused("no single label"):
        load_data(tmp_path / "data/test-00000-of-00001.parquet")
    write_parquet(tmp_path / "two.parquet", IMAGES[:1], [0], mask=[b"x"])
    with refused("its columns are img, label, mask"):
        load_data(tmp_path / "two.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "two.parquet").read_bytes()[:-9])
    with refused("cut.parquet: .*damaged"):
        load_data(tmp_path / "cut.parquet")


@pytest.mark.parametrize(
    ("tested", "others"),
    [
        (["test-00000-of-00001"], ["test_blurred-00000-of-00001", "ood_test-00000-of-00001"]),
        (
            ["data/test-00000-of-00002-1f", "data/test-00001-of-00002-c3"],
            ["metadata", "data/train"],
        ),
        (["en/test/0000", "en/test/0001"], ["en/test_hard/0000", "en/train/0000"]),
        (["validation"], ["test_blurred", "train"]),
        (["mnist-test"], ["mnist-train"]),
        (["split=test/part-0"], ["split=train/part-0"]),
        (["part-0", "part-1"], []),
        (["testing"], ["training"]),
        (["testset"], ["trainset"]),
        (["test"], ["test_2"]),
        (["test_100", "test_200"], []),
    ],
)
def test_a_split_is_found_by_its_exact_name(tmp_path, tested, others):
    if tested[0].startswith("en/"):
        (tmp_path / "assets").mkdir()
        Image.fromarray(IMAGES[5]).save(tmp_path / "assets/teaser.png")
    data = load_data(write_shards(tmp_path, *tested, *others))
    np.testing.assert_array_equal(data.test.pixels, IMAGES[: len(tested)])


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        (["test-00000-of-00003", "test-00002-of-00003"], "only 2 of the 3 shards"),
        (["test/0000", "test/0002"], "only 2 of the 3 shards"),
        (["test-00000-of-00001", "test-00000-of-00002"], "different versions"),
        (["test_a", "test_b"], "test_a or test_b"),
        (["clean-00000-of-00001", "fog-00000-of-00001"], "only clean, fog"),
        (["a/test", "b/test"], "several data sets"),
    ],
)
def test_a_split_that_is_not_whole_or_not_clear_is_refused(tmp_path, refused, stems, message):
    with refused(message):
        load_data(write_shards(tmp_path, *stems))


def test_other_splits_and_other_shards_are_named(tmp_path):
    write_shards(tmp_path, "test", "fog-00000-of-00002")
    with pytest.warns(EvaluationWarning, match="left out: fog"):
        load_data(tmp_path)
    with pytest.warns(EvaluationWarning, match="one of 2 shards"):
        load_data(tmp_path / "fog-00000-of-00002.parquet")


def test_each_shard_has_its_own_class_names_and_columns(tmp_path):
    write_parquet(tmp_path / "test-0.parquet", IMAGES[:2], [0, 1])
    write_parquet(tmp_path / "test-1.parquet", IMAGES[2:4], [0, 1], ["cat", "eel"], "picture")
    write_parquet(tmp_path / "train.parquet", IMAGES[4:], [0, 1], ["eel", "dog"])
    data = load_data(tmp_path)
    assert [data.class_names[x] for x in data.test.labels] == ["dog", "cat", "cat", "eel"]
    assert [data.class_names[x] for x in data.train.labels] == ["eel", "dog"]
    np.testing.assert_array_equal(data.test.pixels, IMAGES[:4])


@pytest.mark.parametrize("machine", ["crane", "crane2"])
def test_imagenets_order_tells_its_two_cranes_apart(tmp_path, machine):
    words = [name.partition(" ")[2] for name in imagenet_classes()]
    names = [*words]
    names[517], names[0], names[1] = machine, words[1], words[0]
    write_parquet(file := tmp_path / "val.parquet", IMAGES[:4], [134, 517, 0, 2], names)
    assert load_data(file, classes="imagenet").test.labels.tolist() == [134, 517, 1, 2]
    assert load_data(file, classes=["none", *words]).test.labels.tolist() == [135, 518, 2, 3]
