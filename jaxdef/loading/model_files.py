"""Opens a model that another library has written to one file. Neither kind runs code."""

import os

from jaxdef.adapters import as_defense
from jaxdef.adapters.jax_models.keras_files import names_a_keras_file, open_keras_file
from jaxdef.adapters.onnx import names_onnx_file, open_onnx
from jaxdef.core.defense import Defense


def names_a_model_file(spec: str | os.PathLike[str]) -> bool:
    return names_onnx_file(spec) or names_a_keras_file(spec)


def open_model_file(spec: str | os.PathLike[str]) -> Defense:
    return open_onnx(spec) if names_onnx_file(spec) else as_defense(open_keras_file(spec))
