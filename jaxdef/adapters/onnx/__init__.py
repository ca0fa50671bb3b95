"""Makes an ONNX file into a defense, and converts its graph to JAX for the search.

ONNX Runtime gives every verdict, through `model.OnnxModel`. The search copy is the same graph in
the form that a PyTorch module is recorded in, so the two share their rules for layers, and the
compiler treats them alike. Neither this package nor that form needs PyTorch.

- Opening: `files` reads the file and its side files. `inputs` finds how the graph takes an image,
  and `outputs` where it gives its scores. `runtime` runs it.
- Converting: `translation` applies a rule from `operators` to each node, on the symbolic `tensors`.
  `one_image` narrows a fixed batch to one image.
- `search_copies` verifies the result against ONNX Runtime, and puts it in the model's place. A
  graph that cannot be converted stays as it is, with no gradient, and is attacked by queries.

The rest of jaxdef imports only from here. Importing this package imports neither `onnx` nor
`onnxruntime`.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxdef.adapters.hosted import Hosted
from jaxdef.adapters.pytorch import ModulePath
from jaxdef.core.errors import InputError

T = TypeVar("T")

_SPEC = re.compile(r"(?P<file>(?P<stem>.*?)\.onnx(?:\.gz)?)(?::(?P<output>.+))?", re.IGNORECASE)


def names_onnx_file(spec: Any) -> bool:
    """Whether the spec has the form `FILE.onnx` or `FILE.onnx.gz`, with or without `:OUTPUT`."""
    if not isinstance(spec, str | os.PathLike):
        return False
    return bool(_SPEC.fullmatch(os.fspath(spec))) and not Path(spec).is_dir()


def _parts(spec: str | os.PathLike[str]) -> re.Match[str]:
    parts = _SPEC.fullmatch(os.fspath(spec))
    assert parts
    return parts


def name_of_onnx_file(spec: str | os.PathLike[str]) -> str:
    """The name that tables show for it, which is the file's without its folder and suffix."""
    parts = _parts(spec)
    return "-".join(filter(None, (Path(parts["stem"]).name, parts["output"]))) or "model"


def open_onnx(spec: str | os.PathLike[str]) -> Hosted:
    """The model in the file that `spec` names."""
    for package in ("onnx", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"{spec} needs {package}; run pip install '.[onnx]' in jaxdef's clone, or "
                "pip install onnx onnxruntime"
            )
    from jaxdef.adapters.onnx.model import OnnxModel

    parts = _parts(spec)
    return OnnxModel.open(Path(parts["file"]).expanduser(), parts["output"])


def convert_graphs(
    tree: T, call: Callable[..., Any], image_shape: tuple[int, ...], exact: bool = False
) -> tuple[T, list[ModulePath]]:
    """Replace each ONNX model in a pytree by its search copy, where it has one.

    Args:
        tree: a defense, or any other pytree.
        call: `call(tree, key, batch)` is traced, to learn the shapes that each model is given.
        image_shape: of one image in that batch.
        exact: keep ONNX Runtime's answers, and take only the gradients from the copy.

    Returns:
        The tree with the models replaced, and a `ModulePath` for each model.
    """
    if f"{__name__}.model" not in sys.modules:  # Then no tree can hold such a model.
        return tree, []
    from jaxdef.adapters.onnx.search_copies import with_search_copies

    return with_search_copies(tree, call, image_shape, exact)
