import gzip
import pickle
import tarfile

import pytest

from jaxdef.data import load_data

FOLDERS = ["cifar-10-batches-bin", "cifar-10-batches-py", "cifar-100-binary", "cifar-100-python"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_packed_and_unpacked(official, tmp_path, folder):
    files = official.cifar(folder)
    archive = folder.replace("batches-bin", "binary").replace("batches-py", "python") + ".tar.gz"
    official.write(tmp_path / "both", files | {archive: official.tar(files)})
    official.write(tmp_path / "packed", {archive: official.tar(files)})
    official.write(tmp_path, {"plain.tar": gzip.decompress(official.tar(files))})
    for source in "both", f"both/{folder}", f"both/{archive}", "packed", "plain.tar":
        data = load_data(tmp_path / source)
        official.check(data)
        assert data.class_names[-1] == ("class_99" if "100" in folder else "class_9")


def test_pickles_saved_again_by_python_3(official, tmp_path):
    rows = official.pixels.transpose(0, 3, 1, 2).reshape(13, -1)
    batch = pickle.dumps({"data": rows, "labels": official.labels.tolist()}, protocol=4)
    data = load_data(official.write(tmp_path, {"test_batch": batch}))
    assert (data.test.pixels == official.pixels).all()


def test_a_pickle_never_runs_code(official, tmp_path, refused):
    batch = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    with refused(r"test_batch: .*os\.mkdir"):
        load_data(official.write(tmp_path, {"test_batch": batch}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("batch", [b"Nr\xff\xff\xff\x7f.", b"\x8e" + b"\0" * 5 + b"\1\0\0."])
def test_a_pickle_cannot_ask_for_memory(official, tmp_path, refused, batch):
    with refused("damaged"):
        load_data(official.write(tmp_path, {"test_batch": batch}))


def test_an_archive_writes_nothing(official, tmp_path, monkeypatch):
    files = official.cifar("../cifar-100-binary")
    monkeypatch.chdir(official.write(tmp_path / "in", {"a.tgz": official.tar(files)}))
    official.check(load_data("a.tgz"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tgz", "in"]


def test_archive_limits(official, tmp_path, refused, monkeypatch):
    member = tarfile.TarInfo("test.bin")
    member.size = 2**32
    archives = {
        "declared.tgz": gzip.compress(member.tobuf()),
        "padded.tgz": gzip.compress(bytes(2**22)),
        "many.tgz": official.tar({str(n): b"" for n in range(1001)}),
    }
    official.write(tmp_path, archives)
    with refused("limit of 512 MiB"):
        load_data(tmp_path / "declared.tgz")
    with refused("more than 1000 files"):
        load_data(tmp_path / "many.tgz")
    monkeypatch.setattr("jaxdef.data.safe_reading.MAX_CIFAR_BYTES", 2**20)
    with refused("limit of 1 MiB"):
        load_data(tmp_path / "padded.tgz")


def test_damaged_archives(official, tmp_path, refused):
    whole = official.tar(official.cifar(FOLDERS[0]))
    for data in whole[: len(whole) // 2], whole[:-8] + bytes(4) + whole[-4:]:
        with refused("a.tgz: .*damaged"):
            load_data(official.write(tmp_path, {"a.tgz": data}) / "a.tgz")


@pytest.mark.parametrize("folder", FOLDERS[:2])
def test_truncated_and_missing_batches(official, tmp_path, refused, folder):
    (batch,) = official.write(tmp_path, official.cifar(folder)).glob("*/data_batch_3*")
    batch.write_bytes(batch.read_bytes()[:-5])
    with refused("data_batch_3.*truncated"):
        load_data(tmp_path)
    batch.unlink()
    with refused("data_batch_3.*missing"):
        load_data(tmp_path)
