import struct

import pytest

from jaxdef.data import load_data

IMAGES = "t10k-images-idx3-ubyte"


@pytest.mark.parametrize("form", ["plain", "gzipped", "dotted", "unpacked by a browser"])
def test_forms(official, tmp_path, form):
    files = {
        "plain": official.idx(),
        "gzipped": official.idx_gz(),
        "dotted": {name.replace("-idx", ".idx"): data for name, data in official.idx().items()},
        "unpacked by a browser": {f"{name}.gz": data for name, data in official.idx().items()},
    }[form]
    official.check(load_data(official.write(tmp_path, files)), gray=True)


@pytest.mark.parametrize("level", [".", "FashionMNIST", "FashionMNIST/raw"])
def test_as_torchvision_leaves_them(official, tmp_path, level):
    official.write(tmp_path / "FashionMNIST" / "raw", official.idx() | official.idx_gz())
    official.check(load_data(tmp_path / level), gray=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:9], "truncated"),
        (lambda data: data + b"\0", "more than"),
        (lambda data: b"<html>", "not an IDX file"),
        (lambda data: data[:4] + struct.pack(">3I", 2**31, 28, 28), "limit"),
        (lambda data: data[:4] + struct.pack(">3I", 1, 9000, 1), "limit"),
    ],
)
def test_damage(official, tmp_path, refused, change, message):
    files = official.idx()
    with refused(f"{IMAGES}: .*{message}"):
        load_data(official.write(tmp_path, files | {IMAGES: change(files[IMAGES])}))


def test_missing_file(official, tmp_path, refused):
    (official.write(tmp_path, official.idx()) / "train-labels-idx1-ubyte").unlink()
    with refused("train labels is missing"):
        load_data(tmp_path)
