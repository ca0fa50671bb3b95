import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest

from jaxdef.data import load_data


def test_sample_is_small_credited_and_balanced_in_every_prefix():
    data = load_data("sample")
    assert (data.name, data.image_shape, data.num_classes) == ("sample", (28, 28, 1), 10)
    assert data.class_names[9] == "Ankle boot"
    np.testing.assert_array_equal(data.test.labels, np.arange(2000) % 10)
    np.testing.assert_array_equal(data.train.labels, np.arange(9000) % 10)
    assert not set(map(bytes, data.test.pixels)) & set(map(bytes, data.train.pixels))
    folder = files("jaxdef.data") / "sample"
    assert sum(len(file.read_bytes()) for file in folder.iterdir()) <= 5_000_000
    assert "Zalando SE" in (folder / "LICENSE").read_text()


@pytest.mark.parametrize(
    ("index", "labels"), [(slice(1, 3), [1, 2]), (np.array([4, 0]), [4, 0]), (5, [5])]
)
def test_indexing_gives_a_split(index, labels):
    test = load_data("sample").test
    part = test[index]
    assert (len(part), part.labels.tolist()) == (len(labels), labels)
    assert part.images.dtype == np.float32
    np.testing.assert_allclose(part.images, test.pixels[labels] / 255, rtol=1e-6)


def test_name_is_never_a_full_path(official, tmp_path, monkeypatch):
    monkeypatch.chdir(official.write(tmp_path / "mine", official.idx()))
    assert load_data(".").name == load_data(f"{tmp_path}/mine/").name == "mine"


def test_unknown_sources(tmp_path, refused):
    for source in "cifar-10", "":
        with refused("no such file.*cifar10"):
            load_data(source)
    (tmp_path / "x.csv").touch()
    with refused(r"x\.csv: this is not"):
        load_data(tmp_path / "x.csv")


def test_several_data_sets_in_one_root(official, tmp_path, refused):
    official.write(tmp_path, official.cifar("cifar-100-python"))
    official.write(tmp_path / "FashionMNIST" / "raw", official.idx())
    with refused("several.*FashionMNIST.*cifar-100-python"):
        load_data(tmp_path)


def test_import_is_light():
    code = "import sys, jaxdef.data; print({'jax', 'PIL', 'tensorflow_datasets'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
