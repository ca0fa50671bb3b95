"""Opens a published model by name: `timm:NAME`, `hf:NAME`, or such a model's folder.

`files` downloads and checks the files. `from_timm` and `from_hf` load them, and return a PyTorch
module with its normalisation inside (`normalised`) and a description of its inputs (`card`).
"""

import importlib.util
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxdef.adapters.named import files
from jaxdef.adapters.named.card import Card
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    import torch

# The packages that each prefix needs. jaxdef's pip extra of the same name installs them.
_PACKAGES = {"timm": ("timm", "torch"), "hf": ("transformers", "torch", "torchvision")}


class NamedModel(NamedTuple):
    """A published model, ready to use. `name` is its short name for tables."""

    name: str
    module: "torch.nn.Module"
    """From NCHW pixels in [0, 1] to logits."""
    card: Card


class Source(NamedTuple):
    """Where an open module came from. A checkpoint records this in the module's place."""

    spec: str
    """Opens it again from any working directory: a repository on the Hub, or an absolute path."""
    card: Card


_SOURCES: "weakref.WeakKeyDictionary[Any, Source]" = weakref.WeakKeyDictionary()


def source_of(module: Any) -> Source | None:
    """Where a PyTorch module came from, if `open_named` made it."""
    return None if module is None else _SOURCES.get(module)


def _split(spec: str) -> tuple[str | None, str]:
    """The spec's prefix, or None if it has no known one, and the rest."""
    prefix, colon, name = spec.partition(":")
    return (prefix, name) if colon and prefix in _PACKAGES else (None, spec)


def is_named(spec: str | os.PathLike[str]) -> bool:
    """Whether `open_named` is the way to open this spec."""
    prefix, name = _split(os.fspath(spec))
    # A user may keep a config.json of their own beside a checkpoint of ours.
    is_ours = any(Path(name, place, "jaxdef.json").is_file() for place in (".", "model"))
    return prefix is not None or (Path(name, files.CONFIG).is_file() and not is_ours)


def _require(library: str, spec: str) -> None:
    """Refuse, with the command to run, if a package that the library needs is not installed."""
    missing = [x for x in _PACKAGES[library] if importlib.util.find_spec(x) is None]
    if missing:
        raise InputError(
            f"{spec} needs {missing[0]}; run pip install '.[{library}]' in jaxdef's clone, or "
            f"pip install {' '.join(_PACKAGES[library])}"
        )


def _folder_of(spec: str) -> tuple[str, str, Path]:
    """The model's short name, its full spec and its local folder, downloading it if need be.

    As in both libraries, a local folder takes precedence over a model of that name on the Hub.
    """
    prefix, name = _split(spec)
    folder = Path(name).expanduser()
    if (folder / files.CONFIG).is_file():
        return folder.resolve().name, str(folder.resolve()), folder
    if prefix is None or not name or name.startswith((".", "/", "~")):
        raise InputError(
            f"{spec} names neither a model on the Hub nor a folder with {files.CONFIG}"
        )
    _require(prefix, spec)
    if prefix == "timm" and "/" not in name:
        from jaxdef.adapters.named.from_timm import repository_of

        name = repository_of(name)
    return name.rpartition("/")[2], f"{prefix}:{name}", files.download(name)


def _device() -> "torch.device":
    """JAX's GPU if PyTorch can use it too, and otherwise the CPU."""
    import torch

    device = jax.local_devices()[0]
    if device.platform == "gpu" and torch.cuda.is_available():
        return torch.device("cuda", device.local_hardware_id)
    return torch.device("cpu")


def open_named(spec: str | os.PathLike[str], needs_head: bool = True) -> NamedModel:
    """Load a model by name, in evaluation mode, and on the GPU if JAX and PyTorch share one.

    A model with no trained classification head is refused. If `needs_head` is false it is accepted,
    and gives its features in place of logits.
    """
    spec = os.fspath(spec)
    name, full_spec, folder = _folder_of(spec)
    library = files.library_of(folder)
    files.check(folder, spec)
    _require(library, spec)
    if library == "timm":
        from jaxdef.adapters.named.from_timm import load
    else:
        from jaxdef.adapters.named.from_hf import load
    try:
        module, card, has_head = load(folder)
    except InputError as error:
        raise InputError(f"{spec}: {error}") from None
    except Exception as error:  # Both libraries raise many kinds for files that they cannot use.
        cause = " ".join(str(error).split("\n")[:2])[:200].strip()
        raise InputError(
            f"{_PACKAGES[library][0]} cannot load {spec} ({type(error).__name__}: {cause}); check "
            "its files, or upgrade that package"
        ) from error
    if needs_head and not has_head:
        raise InputError(
            f"{spec} has no trained classification head, so its labels would be random; name a "
            "fine-tuned model, or use it as an extractor with jaxdef.load(..., features=True)"
        )
    _SOURCES[module] = Source(full_spec, card)
    return NamedModel(name, module.to(_device()).eval(), card)
