"""Finds the line of the user's code that is running, and what it was called through."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Self

import torch

_NOT_THE_USERS = {"jaxdef", "torch", "torchvision", "numpy", *sys.stdlib_module_names}
_LIBRARIES = {
    "PIL": "Pillow",
    "cv2": "OpenCV",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "scipy": "SciPy",
}


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def place() -> str:
    """The user's innermost function, as in " in `forward` (defended.py:38)", or an empty string."""
    for frame in _callers():
        code = frame.f_code
        is_generated = code.co_filename.startswith("<eval")  # By `torch.fx`.
        if _package(frame) not in _NOT_THE_USERS and not is_generated:
            named = [x for x in code.co_qualname.split(".") if not x.startswith("<")]
            function = named[-1] if named else "lambda"
            return f" in `{function}` ({Path(code.co_filename).name}:{frame.f_lineno})"
    return ""


def custom_function() -> str:
    """The name of the `torch.autograd.Function` that is running, or an empty string."""
    # Only such a function and inference mode turn forward-mode differentiation off.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return ""
    names = {kind.__name__ for kind in torch.autograd.Function.__subclasses__()}
    owners = (x.f_code.co_qualname.removesuffix(".forward").rpartition(".")[2] for x in _callers())
    return next((owner for owner in owners if owner in names), "autograd.Function")


def is_called_by_user() -> bool:
    """Whether the caller outside jaxdef is the user's code, and not PyTorch's."""
    return next(_package(x) for x in _callers() if _package(x) != "jaxdef") not in _NOT_THE_USERS


def is_leaving_block() -> bool:
    """Whether PyTorch is restoring a mode at the end of a `with` block."""
    for frame in _callers():
        if _package(frame) not in ("jaxdef", "torch"):
            break
        if frame.f_code.co_name == "__exit__":
            return True
    return False


class LibraryWatcher:
    """Notes which image libraries are called inside its `with` block, after `start`."""

    def __enter__(self) -> Self:
        self._earlier = sys.getprofile()
        self._seen: list[str] = []
        return self

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(self._earlier)

    def start(self) -> None:
        self._seen = []
        sys.setprofile(self._note)

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and _package(frame) in _LIBRARIES:
            is_jpeg = frame.f_globals["__name__"] == "PIL.JpegImagePlugin"
            if is_jpeg and frame.f_code.co_name == "_save":
                self._seen.insert(0, "Pillow's JPEG")
            elif not self._seen:
                self._seen.append(_LIBRARIES[_package(frame)])
        elif event == "c_call" and not self._seen:
            name = function.__name__
            if getattr(sys.modules.get("cv2"), name, None) is function:
                self._seen.append(f"OpenCV's `{name}`")

    def library(self) -> str:
        """The first library that was called since `start`, or else NumPy."""
        return self._seen[0] if self._seen else "NumPy"
