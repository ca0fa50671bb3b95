"""Reads labelled images, by name or from files, into a `Dataset`.

`load` picks the reader for a source: `named`, `npy`, `npz`, `idx`, `cifar`, `parquet` or `folders`.
The readers share `arrays` for raw arrays, and `photos` for encoded images. Afterwards `classes`
matches the labels to a model's outputs, and `sampling` chooses the images that a limit keeps.

Any file may be damaged or malicious. Reading one runs no code from it, extracts nothing to disk,
and checks sizes before allocating. Bad input raises an `InputError` of one line, which names the
file, the cause and the remedy.
"""

from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.load import load_data

__all__ = ["Dataset", "Split", "load_data"]
