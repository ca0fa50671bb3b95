"""Makes a `torch.nn.Module` into a defense, and compiles it to JAX for the search.

A module is run in two ways. The module itself, called from JAX through the `bridge`, gives every
verdict. Its search copy, a `CompiledModule`, is the same computation in JAX operations. That goes
through `jaxdef.compiler` like any JAX model, and can be sharded, run in bfloat16 and given
surrogate gradients. If a module cannot be compiled, the search uses the bridge too. The results are
then as valid but come more slowly, and hard steps get no surrogate gradient.

`pipeline` makes the search copy, in three separate stages:

1. `recording` watches two forward passes on single images, and writes down the ATen operators as a
   `graph`. Whatever does not depend on the image is left to PyTorch, and becomes a weight. Both
   recordings must be equal, and nothing that the module can read may have changed.
2. `conversion` runs that graph in JAX, with a rule for each operator. An operator without a rule is
   recorded through PyTorch's own decomposition of it, if there is one.
3. `verification` compares the outputs and input gradients with the module's, on a few images.

Each run records the module again, so it may be changed between runs. An unchanged module keeps its
search copy, which holds a copy of the weights for as long as the module lives. New weights reuse
the programs that are already compiled.

A defended module often cuts its own gradient, and often cannot be compiled. `inspection` watches it
run, says where the cuts are, and offers differentiable stand-ins. `mending` does that work.

The rest of jaxdef imports only the names in `__all__`, and only from here. Importing this package
does not import PyTorch.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxdef.adapters.hosted import Hosted
from jaxdef.adapters.pytorch.drafts import showing_drafts
from jaxdef.adapters.pytorch.inspection import inspect_modules, with_cuts_mended, with_shared_draws
from jaxdef.adapters.pytorch.mending.results import COSTLY, Finding, Inspection, Surrogate
from jaxdef.adapters.pytorch.search_copies import ModulePath, compile_modules

__all__ = [
    "COSTLY",
    "Finding",
    "Inspection",
    "ModulePath",
    "Surrogate",
    "compile_modules",
    "graphs_and_weights",
    "inspect_modules",
    "is_bridge",
    "is_compiled_module",
    "is_wrapped_module",
    "module_in",
    "prepend_normalisation",
    "refresh_module",
    "showing_drafts",
    "with_cuts_mended",
    "with_shared_draws",
    "wrap_module",
]


def _is_instance(item: object, module: str, class_name: str) -> bool:
    """`isinstance` without an import: a class that was never imported has no instances."""
    found = getattr(sys.modules.get(f"{__name__}.{module}"), class_name, None)
    return found is not None and isinstance(item, found)


def wrap_module(module: Any) -> Hosted:
    """A `torch.nn.Module` as a defense that JAX programs can call and differentiate."""
    from jaxdef.adapters.pytorch.model import TorchModel

    return TorchModel.of(module)


def is_wrapped_module(item: object) -> bool:
    """Whether `item` is a defense that `wrap_module` made."""
    return _is_instance(item, "model", "TorchModel")


def module_in(wrapped: Any) -> Any:
    """The `torch.nn.Module` that `wrap_module` was given."""
    return wrapped._bridge.module


def is_compiled_module(item: object) -> bool:
    """Whether `item` is a module compiled to JAX, which a search runs in the module's place."""
    return _is_instance(item, "conversion.compiled_module", "CompiledModule")


def prepend_normalisation(wrapped: Any, normalisation: Any) -> Hosted:
    """A wrapped module that first applies a `Normalisation`.

    The step is written in PyTorch, so that it is recorded and converted with the rest.
    """
    from jaxdef.adapters.pytorch.normalised import NormalisedModule

    return wrap_module(NormalisedModule(module_in(wrapped), normalisation))


def is_bridge(item: object) -> bool:
    """Whether `item` is the object through which JAX calls a module, which is its `.module`."""
    return _is_instance(item, "bridge", "Bridge")


def refresh_module(bridge: Any, image_shape: tuple[int, ...]) -> None:
    """Begin a run: drop what is known of a bridge's module, unless the module is unchanged."""
    from jaxdef.adapters.pytorch.pipeline import recognise

    bridge.forget()
    # Work on another thread, which is outside any JAX trace that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(recognise, bridge.module, tuple(image_shape)).result()


def graphs_and_weights(
    bridge: Any, shapes: Sequence[tuple[int, ...]], images: np.ndarray
) -> tuple[list[str], Any] | None:
    """What a module computes now, for a cache key: a digest of each graph, and the weights.

    There is one graph for each shape of input in `shapes`. The result is None if the module cannot
    be compiled, or if it answers otherwise when it is judged than when it is recorded.
    """
    from jaxdef.adapters.pytorch.pipeline import graphs_and_weights

    return graphs_and_weights(bridge, shapes, images)
