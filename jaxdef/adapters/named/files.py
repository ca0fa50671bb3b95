"""Downloads and checks a published model's files.

Only JSON and safetensors are accepted, since loading a pickle can run code.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from jaxdef.core.errors import InputError

CONFIG = "config.json"
# transformers looks for an image processor inside the first of these, and then in the second.
PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise InputError(f"{path} is damaged; save or download the model again")
    return settings


def library_of(folder: Path) -> str:
    """Which library wrote the folder's config: "timm" or "hf"."""
    config = read_json(folder / CONFIG)
    if "architecture" in config and config.get("model_type") != "timm_wrapper":
        return "timm"
    if "model_type" in config:
        return "hf"
    raise InputError(
        f"{folder / CONFIG} is neither timm's nor transformers'; pass a file.py:function that "
        "loads this model"
    )


def _shards(index: Path) -> list[str]:
    """The names of the weight files that an index lists."""
    names = sorted({str(name) for name in read_json(index).get("weight_map", {}).values()})
    if not names or any(Path(x).name != x or not x.endswith(".safetensors") for x in names):
        raise InputError(f"{index} must list safetensors files beside it; save the model again")
    return names


def _check_shards(folder: Path, spec: str) -> None:
    """Refuse a folder without a single weights file, unless it has a valid index of shards."""
    if library_of(folder) != "hf" or not (folder / _INDEX).is_file():
        raise InputError(
            f"{spec} has no {_WEIGHTS}, and pickled weights are never read; save them as "
            "safetensors, or pass a file.py:function that loads them"
        )
    _shards(folder / _INDEX)


def _names_other_files(config: dict[str, Any]) -> bool:
    """Whether a config points a library at other weights, or at another model's files.

    For a wrapped timm model, transformers passes `architecture` and `model_args` on to
    `timm.create_model`, which unpickles any `checkpoint_path`.
    """
    return (
        config.get("transformers_weights", _WEIGHTS) != _WEIGHTS
        or "checkpoint_path" in str(config.get("model_args"))
        or ":" in str(config.get("architecture"))
    )


def check(folder: Path, spec: str) -> None:
    """Refuse a folder from which a library might load weights other than its safetensors."""
    if not (folder / _WEIGHTS).is_file():
        _check_shards(folder, spec)
    if _names_other_files(read_json(folder / CONFIG)) or (folder / "adapter_config.json").exists():
        raise InputError(f"{spec} takes weights from other files; save it whole, as {_WEIGHTS}")


def _fetch(repository: str, name: str) -> Path | None:
    """The file in the Hub client's cache, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except errors.GatedRepoError:
        raise InputError(f"{repository} is gated; ask for access, then run hf auth login") from None
    except (errors.HFValidationError, errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
        # The client wraps some refusals in its error for a file that is not cached.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        refused = getattr(response, "status_code", None) in (401, 403, 404)
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            return None
        if refused or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"the Hub has no model {repository!r} that you may read; check the name, or run "
                "hf auth login"
            ) from None
        raise InputError(
            f"{repository} is not in the cache, and the Hub cannot be reached; connect, or name "
            "the model's local folder"
        ) from None


def _fetch_if_reachable(repository: str, name: str) -> None:
    """Fetch an optional file. Offline, a missing file looks like an uncached one, so both pass."""
    with contextlib.suppress(InputError):
        _fetch(repository, name)


def download(repository: str) -> Path:
    """Fetch a model's config and weights into the Hub client's cache, and return their folder."""
    config = _fetch(repository, CONFIG)
    if config is None:
        raise InputError(f"the Hub has no {CONFIG} for {repository!r}; check the name")
    is_transformers = library_of(config.parent) == "hf"
    if is_transformers:
        _fetch_if_reachable(repository, PREPROCESSOR)
        _fetch_if_reachable(repository, PROCESSOR)
    if (config.parent / _INDEX).is_file() or not _fetch(repository, _WEIGHTS):
        index = _fetch(repository, _INDEX) if is_transformers else None
        for shard in _shards(index) if index else ():
            _fetch(repository, shard)
    return config.parent
