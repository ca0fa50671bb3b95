"""Sets PyTorch's global flags for precision and determinism during one call, and restores them.

A verdict is computed in full float32, whatever `allow_tf32`, `fp32_precision` or
`set_float32_matmul_precision` says. The user's cuDNN settings apply unless `JAXDEF_DETERMINISTIC`
is set. The flags are global, so other threads see them changed while the module runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jaxdef.core.runtime.backend import is_deterministic

# The private interface is used, as the public one cannot tell a set value from an inherited one.
_C: Any = torch._C
_PRODUCTS = [
    (backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")
]


def _restorer(product: tuple[str, str]) -> Callable[[], None]:
    """A function that restores one backend's present precision for one kind of product."""
    read = partial(_C._get_fp32_precision_getter, *product)
    write = partial(_C._set_fp32_precision_setter, *product)
    with contextlib.suppress(TypeError):  # Older versions have no `raw`.
        return partial(write, read(raw=True), raw=True)
    before = read()

    def restore() -> None:
        write("none")  # Inherit again, unless that gives another value than before.
        if read() != before:
            write(before)

    return restore


def _use_ieee() -> None:
    for product in _PRODUCTS:
        _C._set_fp32_precision_setter(*product, "ieee")


def _in_float32(stack: contextlib.ExitStack) -> None:
    """Turn off TF32 everywhere, and push the steps that undo this onto `stack`.

    PyTorch has an older and a newer set of flags. Both are set, since reading an older one raises
    an error while it disagrees with the newer.
    """
    for product in _PRODUCTS:
        stack.callback(_restorer(product))
    _use_ieee()
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    try:
        allowed = _C._get_cudnn_allow_tf32()
    except RuntimeError:  # It disagrees with `ieee`, so it must be true.
        allowed = True
    stack.callback(_C._set_cudnn_allow_tf32, allowed)
    _C._set_cudnn_allow_tf32(False)
    _use_ieee()  # Again, since setting the older flags overwrote the newer.


def _deterministically(stack: contextlib.ExitStack) -> None:
    """Choose deterministic kernels, with a warning for an operator that has none."""
    stack.callback(_C._set_cudnn_benchmark, _C._get_cudnn_benchmark())
    stack.callback(_C._set_cudnn_deterministic, _C._get_cudnn_deterministic())
    _C._set_cudnn_benchmark(False)
    _C._set_cudnn_deterministic(True)
    if not torch.are_deterministic_algorithms_enabled():
        # `use_deterministic_algorithms` would import PyTorch's compiler, and change its settings.
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(_C._set_deterministic_algorithms, False, warn_only=warns)
        _C._set_deterministic_algorithms(True, warn_only=True)


@contextlib.contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Use full float32 on every device, and deterministic kernels if they were asked for."""
    with contextlib.ExitStack() as stack:
        _in_float32(stack)
        if is_deterministic():
            _deterministically(stack)
        yield
