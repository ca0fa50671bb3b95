"""Reads an ONNX file, with the weights in its side files, into one self-contained model.

The file may come from a stranger, and it names its own side files. So they are read here, and only
from the model's folder. ONNX Runtime gets the result as bytes that refer to no file.
"""

import gzip
import math
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError, Message

from jaxdef.core.errors import InputError

# Protocol buffers cannot hold more.
_MOST_BYTES = 2**31 - 1
_GZIP_START = b"\x1f\x8b"
_LFS_START = b"version https://git-lfs"


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_START):
        raise InputError(
            f"{path} is a Git LFS pointer, and not the file that it stands for; run git lfs pull, "
            "or download the file itself"
        )


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} takes 2 GiB or more with its weights, which is too much to open")


def _read_bytes(path: Path) -> bytes:
    """The file's contents, unpacked if they are compressed."""
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size >= _MOST_BYTES:
        raise _too_large(path)
    content = path.read_bytes()
    if content.startswith(_GZIP_START):
        with gzip.open(path) as file:
            content = file.read(_MOST_BYTES)
    if len(content) >= _MOST_BYTES:
        raise _too_large(path)
    _refuse_lfs_pointer(path, content)
    return content


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth, since attributes, branches and functions can hold them too."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _tensors_in(part)


def _side_file(path: Path, location: str) -> Path:
    """The file that the model at `path` means by `location`, if it lies in the model's folder."""
    folder = path.parent.resolve()
    written = PureWindowsPath(location)  # It takes both kinds of slash for separators.
    is_plain = not (written.anchor or ".." in written.parts or "\0" in location)
    if not (is_plain and (folder / location).resolve().is_relative_to(folder)):
        raise InputError(
            f"{path} keeps weights in {location!r}, which is not a plain path inside its folder, "
            "or is a link that leads out of it; copy the model and its side files to one folder, "
            "or export it again"
        )
    if not (folder / location).is_file():
        raise InputError(
            f"{path} keeps weights in {location!r}, and there is no such file; put it beside the "
            "model"
        )
    return folder / location


def _read_weights(path: Path, tensor: onnx.TensorProto, room: int) -> bytes:
    """The bytes that a tensor keeps in a side file, of which there may be `room` at most."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    side_file = _side_file(path, str(place.get("location", "")))
    item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    start = int(place.get("offset", 0))
    length = int(place.get("length", 0)) or math.prod(tensor.dims) * item_bytes
    with side_file.open("rb") as file:
        _refuse_lfs_pointer(side_file, file.read(len(_LFS_START)))
        if min(start, length) < 0 or start + length > side_file.stat().st_size:
            raise InputError(
                f"{side_file} is too short to hold the weights {tensor.name!r}; it is damaged, or "
                "belongs to another model"
            )
        if length >= room:
            raise _too_large(path)
        file.seek(start)
        return file.read(length)


def _read(path: Path) -> onnx.ModelProto:
    content = _read_bytes(path)
    model, room = onnx.ModelProto.FromString(content), _MOST_BYTES - len(content)
    if not (model.graph.node and model.graph.output):
        raise DecodeError("it holds no graph")
    # ONNX Runtime can take its settings from here, and some of those name files.
    model.ClearField("metadata_props")
    for tensor in _tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weights = _read_weights(path, tensor, room)
            tensor.raw_data, room = weights, room - len(weights)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def read_model(path: Path) -> onnx.ModelProto:
    """The model in a file, with all of its weights inside it."""
    try:
        return _read(path)
    except InputError:
        raise
    except (DecodeError, EOFError, KeyError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is no ONNX model ({error}); download or export it again"
        ) from error
    except (OSError, RuntimeError) as error:  # A loop of links may give the latter.
        raise InputError(f"{path} cannot be read ({error})") from error
