"""Reads the data sets that have a name, through tensorflow-datasets (TFDS).

Without TensorFlow, TFDS can download the official files and read a copy that is already prepared,
but it cannot prepare one. So downloaded files go to this package's own readers.
"""

import threading
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.cifar import read_cifar
from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.idx import read_idx
from jaxdef.data.safe_reading import naming

NAMES = ("fashion_mnist", "cifar10", "cifar100")
# IDX files carry no names.
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_PROBE_SECONDS = 5.0


def read_named(name: str) -> Dataset:
    """Read TFDS's prepared copy if it can be read, and otherwise the official files."""
    import tensorflow_datasets as tfds

    root = Path(tfds.core.constants.get_default_data_dir()).expanduser()
    builder_class = tfds.builder_cls(name)
    prepared = root / name / str(builder_class.VERSION)
    if (prepared / "dataset_info.json").exists():
        with naming(prepared):
            builder = tfds.builder_from_directory(prepared)
        # TFRecord copies need TensorFlow. Their downloads are usually still cached.
        if builder.info.file_format in tfds.core.FileFormat.with_random_access():
            names = tuple(builder.info.features["label"].names)
            train = partial(_read_prepared, builder, "train")
            return Dataset(name, names, _read_prepared(builder, "test"), train, _by_name=True)
    files = _download(name, builder_class.url_infos, root / "downloads")
    if name == "fashion_mnist":
        return read_idx(files, name, name, FASHION_CLASSES)
    (archive,) = files.values()
    return read_cifar(archive, name)


def _read_prepared(builder: Any, part: str) -> Split:
    """Read one split of a prepared copy into memory."""
    with naming(builder.data_dir, RuntimeError):
        # TFDS shuffles as it prepares. CIFAR's ids restore the official order.
        examples = sorted(builder.as_data_source(part), key=lambda e: e.get("id", b""))
        pixels = np.stack([example["image"] for example in examples])
    labels = np.array([example["label"] for example in examples], np.int32)
    return Split(pixels, labels, np.arange(len(labels)))


def _download(name: str, url_infos: dict[str, Any], folder: Path) -> dict[str, Path]:
    """Return the official files by their names, checked against TFDS's checksums."""
    from tensorflow_datasets.core.download import download_manager, resource, util

    def cached(url: str) -> bool:
        file = resource.get_dl_fname(url, url_infos[url].checksum)
        return any(resource.is_locally_cached(f / file) for f in (folder / name, folder))

    try:
        missing = [url for url in url_infos if not cached(url)]
        if missing:
            _probe(missing[0])
        manager = download_manager.DownloadManager(
            download_dir=folder,
            dataset_name=name,
            url_infos=url_infos,
            force_checksums_validation=True,
        )
        paths = manager.download({info.filename: url for url, info in url_infos.items()})
    except (OSError, util.DownloadError, download_manager.NonMatchingChecksumError) as error:
        cause = str(error).partition("\n")[0].rstrip(":.")
        raise InputError(
            f"{name}: the download failed ({cause}); fetch {' '.join(url_infos)} another way and "
            "pass the path of the folder in place of the name, or use the built-in 'sample'"
        ) from error
    return {filename: Path(path) for filename, path in paths.items()}


def _probe(url: str) -> None:
    """Raise `OSError` unless the server answers soon. TFDS would retry for minutes."""
    import requests  # TFDS uses it too, so the same certificates and proxies apply.

    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=_PROBE_SECONDS) as response:
                # Leave a status below 500 to TFDS, which fails on it without retrying.
                if response.status_code >= 500:
                    response.raise_for_status()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    # In a thread, because a socket's timeout does not cover looking up the host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        failure = outcome.get(timeout=_PROBE_SECONDS)
    except Empty:
        failure = TimeoutError("timed out")
    if failure:
        root: BaseException = failure
        # Report the innermost error. The outer ones are cluttered with objects' reprs.
        while cause := root.__cause__ or root.__context__:
            root = cause
        raise OSError(str(root))
