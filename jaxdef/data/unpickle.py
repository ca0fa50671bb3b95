"""Read CIFAR's pickles without importing or calling anything that they name."""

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
    """Stands in for NumPy's constructors, which would allocate or point wherever they are told."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        _, shape, dtype, fortran, data = self.state
        if dtype.args[0] not in (b"u1", "u1"):
            raise TypeError("the pixels are not bytes")
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _ARRAY_PARTS:
            raise InputError(
                f"the pickle asks to run {module}.{name}, which no official CIFAR file does; "
                "pass the official files or an .npz"
            )
        return _Inert


def unpickle(data: bytes) -> dict[str, Any]:
    """Return a pickled dictionary of plain values and uint8 arrays."""
    # pickle allocates by declared lengths and memo indices. This pass checks both.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count:
            raise ValueError("a memo index is out of range")
    try:
        loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
        return {
            key.decode() if isinstance(key, bytes) else key: (
                value.to_array() if isinstance(value, _Inert) else value
            )
            for key, value in loaded.items()
        }
    except _DAMAGED as error:
        raise ValueError(error) from error
