"""The base class of the modes that watch a module's ATen operators."""

from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import `torch._dynamo`, which would take seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
