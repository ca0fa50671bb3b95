"""Reads `NAME=SPEC`, by which the command line gives a model or an attack a name for tables."""

from pathlib import Path

from jaxdef.adapters.named import is_named
from jaxdef.adapters.onnx import names_onnx_file
from jaxdef.loading.specs import names_a_function


def _is_on_disk(spec: str) -> bool:
    file = spec.rpartition(":")[0]  # A function's or an ONNX output's name may follow it.
    path = file if names_a_function(spec) or names_onnx_file(file) else spec
    try:
        return bool(path) and Path(path).exists()
    except (OSError, ValueError):  # It is too long for a path, or holds a null byte.
        return False


def split_name(text: str) -> tuple[str | None, str]:
    """The name, if one is given, and the spec.

    Both may hold an equals sign, as in `TRADES (β=6)=runs/lr=0.1/net`. So the spec is the longest
    ending that names a file or a folder, and otherwise what follows the last sign.
    """
    if "=" not in text or _is_on_disk(text):
        return None, text
    for place, character in enumerate(text):
        if character == "=" and _is_on_disk(text[place + 1 :]):
            return text[:place], text[place + 1 :]
    name, _, spec = text.rpartition("=")
    # Leave a missing path whole, so that the error quotes all that the user wrote.
    return (None, text) if "/" in spec and not is_named(spec) else (name, spec)
