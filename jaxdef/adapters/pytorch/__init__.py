"""A `torch.nn.Module` as a defense: as given, over a bridge, and as its twin, compiled to JAX.

Only this package imports PyTorch.
"""

from jaxdef.adapters.pytorch.compiled import CompiledModule
from jaxdef.adapters.pytorch.model import TorchModel

__all__ = ["CompiledModule", "TorchModel"]
