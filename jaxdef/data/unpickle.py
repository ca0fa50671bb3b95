"""Reads CIFAR's pickles without importing or calling anything that they name."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError

_ARRAY_PARTS = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
}
# The ways in which a damaged pickle fails.
_DAMAGED = (pickle.UnpicklingError, AttributeError, LookupError, OverflowError, TypeError)


class _Inert:
    """Records the arguments meant for NumPy's constructors, which are unsafe on untrusted input."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        """The uint8 array that the recorded state describes."""
        _, shape, dtype, fortran, data = self.state
        if dtype.args[0] not in (b"u1", "u1"):
            raise TypeError("the pixels are not bytes")
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    """Refuses every global except the parts of a NumPy array, for which it gives `_Inert`."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_PARTS:
            raise InputError(
                f"the pickle asks to run {module}.{name}, which no official CIFAR file does; "
                "pass the official files or an .npz"
            )
        return _Inert


def unpickle(data: bytes) -> dict[str, Any]:
    """Return a pickled dictionary of plain values and uint8 arrays."""
    # pickle allocates memory by the lengths and memo indices that a file declares. Check both
    # first: `genops` fails on a length that exceeds the data.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
            raise ValueError("a memo index is out of range")
    try:
        loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        contents = {}
        for key, value in loaded.items():
            name = key.decode() if isinstance(key, bytes) else key
            contents[name] = value.to_array() if isinstance(value, _Inert) else value
        return contents
    except _DAMAGED as error:
        raise ValueError(error) from error
