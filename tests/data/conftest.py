"""Small data sets in the official formats."""

import gzip
import io
import struct
import tarfile
from contextlib import contextmanager

import numpy as np
import pytest

from jaxdef.core.errors import InputError


def py2_pickle(value):
    """Pickle as Python 2 did for the official CIFAR files, which Python 3 cannot."""

    def dump(item):
        if isinstance(item, str):
            return dump(item.encode())
        if isinstance(item, bytes):
            return b"T" + struct.pack("<i", len(item)) + item
        if isinstance(item, int):
            return b"J" + struct.pack("<i", item)
        if isinstance(item, list):
            return b"](" + b"".join(map(dump, item)) + b"e"
        if isinstance(item, dict):
            return b"}q\x01(" + b"".join(dump(k) + dump(v) for k, v in item.items()) + b"u"
        return (
            b"cnumpy.core.multiarray\n_reconstruct\nq\x02cnumpy\nndarray\nK\x00\x85U\x01b\x87R"
            + (b"(K\x01" + b"".join(map(dump, item.shape)) + b"\x86")
            + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
            + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
            + (b"\x89" + dump(item.tobytes()) + b"tb")
        )

    return b"\x80\x02" + dump(value) + b"."


class Official:
    """Ten training and three test images, as the files of each format."""

    pixels = np.random.default_rng(0).integers(0, 256, (13, 32, 32, 3), np.uint8)
    gray = pixels[:, :28, :28, :1]
    labels = np.arange(13) * 7 % 10

    def idx(self):
        def encode(array):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            return header + array.astype(np.uint8).tobytes()

        files = {}
        for prefix, rows in ("train", slice(10)), ("t10k", slice(10, None)):
            files[f"{prefix}-images-idx3-ubyte"] = encode(self.gray[rows, ..., 0])
            files[f"{prefix}-labels-idx1-ubyte"] = encode(self.labels[rows])
        return files

    def idx_gz(self):
        return {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in self.idx().items()}

    def cifar(self, folder):
        hundred, binary = "100" in folder, "bin" in folder
        names = [f"class_{n}" for n in range(100 if hundred else 10)]
        batches = {"train": slice(10), "test": slice(10, None)}
        if not hundred:
            batches = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
            batches["test_batch"] = slice(10, None)
        planes = self.pixels.transpose(0, 3, 1, 2).reshape(13, -1)
        if binary:
            labels = [np.full(13, 19), self.labels] if hundred else [self.labels]
            records = np.column_stack([*labels, planes]).astype(np.uint8)
            files = {f"{name}.bin": records[rows].tobytes() for name, rows in batches.items()}
            meta = "fine_label_names.txt" if hundred else "batches.meta.txt"
            files[meta] = "\n".join([*names, "", ""]).encode()
        else:
            fine = "fine_" * hundred
            files = {
                name: py2_pickle({"data": planes[r], f"{fine}labels": self.labels[r].tolist()})
                for name, r in batches.items()
            }
            files["meta" if hundred else "batches.meta"] = py2_pickle({f"{fine}label_names": names})
        return {f"{folder}/{name}": data for name, data in files.items()}

    def tar(self, files):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return gzip.compress(buffer.getvalue(), mtime=0)

    def write(self, folder, files):
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder

    def check(self, data, gray=False):
        pixels = self.gray if gray else self.pixels
        for split, rows in (data.train, slice(10)), (data.test, slice(10, None)):
            np.testing.assert_array_equal(split.pixels, pixels[rows], strict=True)
            np.testing.assert_array_equal(split.labels, self.labels[rows].astype("i4"), strict=True)


@pytest.fixture(scope="session")
def official():
    return Official()


@pytest.fixture(scope="session")
def refused():
    """Expect one line that matches a pattern and ends in a remedy."""

    @contextmanager
    def expect(pattern):
        with pytest.raises(InputError, match=pattern) as caught:
            yield
        assert "\n" not in str(caught.value)
        assert "; " in str(caught.value)

    return expect
