import zipfile

import numpy as np
import pytest

from jaxdef.data import load_data

X = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
Y = np.array([2, 0, 1, 2])


@pytest.fixture
def load(tmp_path):
    def save_and_load(**arrays):
        np.savez(tmp_path / "my set.npz", **arrays)
        return load_data(tmp_path / "my set.npz")

    return save_and_load


@pytest.mark.parametrize(
    ("x", "clean"),
    [
        (X, X),
        (X / 255, X),
        ((X / 255).astype(">f4"), X),
        (np.asfortranarray(X), X),
        (X.transpose(0, 3, 1, 2), X),
        (X[..., 0], X[..., :1]),
        (X[:, None, ..., 0], X[..., :1]),
    ],
)
def test_image_layouts(load, x, clean):
    test = load(x_test=x, y_test=Y).test
    assert test.pixels.dtype in (np.uint8, np.float32)
    np.testing.assert_array_equal(test.images, clean / np.float32(255), strict=True)


@pytest.mark.parametrize("y", [Y[:, None], Y * 1.0, np.eye(3)[Y], np.eye(3, dtype=bool)[Y]])
def test_label_layouts(load, y):
    data = load(X_test=X, Y_TEST=y)
    assert (data.name, data.class_names) == ("my set.npz", ("0", "1", "2"))
    np.testing.assert_array_equal(data.test.labels, Y.astype(np.int32), strict=True)


def test_classes_that_the_test_split_lacks_still_count(load):
    assert load(x_test=X, y_test=np.eye(5)[Y]).num_classes == 5
    assert load(x_test=X, y_test=Y, x_train=X, y_train=Y + 1).num_classes == 4
    names = [name.encode() for name in "abcé"]
    assert load(x_test=X, y_test=Y, class_names=names).class_names == tuple("abcé")


def test_no_training_split(load, refused):
    data = load(x_test=X, y_test=Y)
    with refused("no training split.*x_train"):
        _ = data.train


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_test": X * 1.0}, "pixels range"),
        ({"x_test": X / 128 - 1}, "pixels range"),
        ({"x_test": X * np.nan}, "NaN"),
        ({"x_test": X.astype(int)}, "int64"),
        ({"x_test": X[:0], "y_test": Y[:0]}, "no images"),
        ({"x_test": X.reshape(4, -1)}, r"shape \(4, 90\)"),
        ({"x_test": np.zeros((4, 5, 5, 5))}, "1 or 3 channels"),
        ({"x_test": np.zeros((4, 2, 8193))}, "limit"),
        ({"x_test": X.astype(object)}, "never unpickled"),
        ({"X_test": X}, "twice"),
        ({"y_test": Y[:3]}, "4 images"),
        ({"y_test": Y - 1}, "image 1 has label -1"),
        ({"y_test": Y / 2}, "label 0.5"),
        ({"y_test": Y * 2**40}, "whole numbers"),
        ({"y_test": Y.astype(str)}, "class numbers"),
        ({"y_test": np.full((4, 2), 0.5)}, "not one-hot"),
        ({"class_names": ["a", "b"]}, "2 are named"),
        ({"class_names": "abc"}, "one name a class"),
        ({"x_train": X}, "no y_train"),
        ({"x_train": X[:, :4], "y_train": Y}, "one size"),
    ],
)
def test_wrong_arrays(load, refused, change, message):
    with refused(f"my set.npz: .*{message}"):
        load(**{"x_test": X, "y_test": Y} | change)


def test_truncated(tmp_path, refused):
    path = tmp_path / "cut.npz"
    np.savez(path, x_test=X, y_test=Y)
    path.write_bytes(path.read_bytes()[:-40])
    with refused("cut.npz: .*truncated"):
        load_data(path)


@pytest.mark.parametrize(("count", "message"), [(10**6, "limit"), (50_000, "too short")])
def test_declared_size_is_checked_and_admits_imagenet(tmp_path, refused, count, message):
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, 224, 224, 3)}
    np.savez(tmp_path / "big.npz", y_test=Y)
    with zipfile.ZipFile(tmp_path / "big.npz", "a") as npz, npz.open("x_test.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with refused(message):
        load_data(tmp_path / "big.npz")
