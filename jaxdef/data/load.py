"""Choose the reader for a name or a path."""

import os
from pathlib import Path

from jaxdef.data.dataset import Dataset
from jaxdef.data.guards import naming
from jaxdef.data.idx import read_idx
from jaxdef.data.npz import read_npz

_SAMPLE = Path(__file__).parent / "sample" / "fashion_mnist.npz"


def load_data(source: str | os.PathLike[str]) -> Dataset:
    """Load `sample`, an .npz file or a folder of IDX files."""
    if source == "sample":
        return read_npz(_SAMPLE, "sample")
    path = Path(source)
    if not path.is_dir():
        return read_npz(path, path.name)
    with naming(path):
        files = {file.name: file for file in path.iterdir()}
    return read_idx(files, path, path.resolve().name)
