"""Opens a `.keras` file on the JAX backend, without running any code that it holds or names.

Keras's own safe mode can be turned off for a whole process, and has had gaps. So the file's
configuration is first checked here, and may name only Keras's own layers and their settings.
"""

import contextlib
import importlib.util
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdef.adapters.jax_models.from_keras import require_jax_backend
from jaxdef.core.errors import InputError, cause_of

# The parts of Keras whose functions and classes a model may name, as in `keras.src.layers`.
_FUNCTION_PARTS = "activations", "losses", "metrics", "ops"
_CLASS_PARTS = (
    *("constraints", "dtype_policies", "engine", "initializers", "layers", "models", "optimizers"),
    *("quantizers", "regularizers", *_FUNCTION_PARTS),
)
# The classes among those that run code, or read a file that the configuration names.
_REFUSED_CLASSES = frozenset(
    """__lambda__ Lambda TorchModuleWrapper TFSMLayer JaxLayer FlaxLayer StringLookup IntegerLookup
    IndexLookup TextVectorization""".split()  # noqa: SIM905
)
_MOST_CONFIG_BYTES = 1 << 26


def names_a_keras_file(spec: str | os.PathLike[str]) -> bool:
    """Whether it has the suffix of a Keras file, in today's format or the older HDF5 one."""
    return os.fspath(spec).endswith((".keras", ".h5", ".hdf5")) and not Path(spec).is_dir()


@contextlib.contextmanager
def _on_jax() -> Iterator[None]:
    """If Keras is first imported in this block, it takes JAX as its backend."""
    before = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "jax"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("KERAS_BACKEND", None)
        else:
            os.environ["KERAS_BACKEND"] = before


def keras_defaulting_to_jax() -> contextlib.AbstractContextManager[None]:
    """For a user's file: Keras takes JAX if its own default, TensorFlow, is not installed."""
    has_backend = "KERAS_BACKEND" in os.environ or importlib.util.find_spec("tensorflow")
    return contextlib.nullcontext() if has_backend else _on_jax()


def _is_allowed(entry: dict[str, Any]) -> bool:
    """Whether a class or function of the configuration is one of Keras's harmless ones."""
    name, module = entry["class_name"], entry.get("module", "keras")
    if name in _REFUSED_CLASSES or entry.get("registered_name") in _REFUSED_CLASSES:
        return False
    if name == "function" and module == "builtins":  # Keras looks it up among its activations.
        return True
    package, part, *_ = *(x for x in str(module).split(".") if x != "src"), None
    if package != "keras":
        return False
    if name == "function" or name[:1].islower():  # Keras also takes a function in a class's place.
        return part in _FUNCTION_PARTS
    # The public `keras.applications` holds functions that download weights, and no layers.
    return part in (None, *_CLASS_PARTS) or module.startswith("keras.src.applications.")


def _foreign_parts(config: Any) -> Iterator[str]:
    """The names of the classes and functions in a configuration that may not be loaded."""
    if isinstance(config, list):
        for item in config:
            yield from _foreign_parts(item)
    elif isinstance(config, dict):
        if "class_name" in config and not _is_allowed(config):
            yield str(config["config" if config["class_name"] == "function" else "class_name"])
        yield from _foreign_parts([*config.values()])


def _check_config(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            config = json.loads(file.read(_MOST_CONFIG_BYTES))
        # With `compile=False`, Keras drops the model's optimiser, losses and metrics unread.
        foreign = next(_foreign_parts(config | {"compile_config": None}), None)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a model in Keras 3's format, or is damaged. If it is in the older HDF5 "
            "format, which can hold code, open it with Keras and save it again as net.keras"
        ) from error
    if foreign:
        raise InputError(
            f"{path} holds {foreign!r}, which is not one of Keras's plain layers, and loading it "
            "could run code. If you trust the file, load it yourself in a file.py:function"
        )


def open_keras_file(spec: str | os.PathLike[str]) -> Any:
    """The Keras model in a file."""
    path = Path(spec).absolute()
    if not path.is_file():
        raise InputError(f"there is no file {spec}")
    _check_config(path)
    if importlib.util.find_spec("keras") is None:
        raise InputError(f"{spec} needs Keras; run pip install keras")
    with _on_jax():
        import keras
    require_jax_backend()
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras and h5py raise many kinds.
        raise InputError(f"Keras cannot open {spec} ({cause_of(error)})") from error
