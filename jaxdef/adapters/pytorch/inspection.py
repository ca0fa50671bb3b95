"""Looks inside the PyTorch modules of a defense, and gives stand-ins for a search to run on.

This file is imported whether or not PyTorch is installed, so it imports the rest only when needed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxdef.adapters.hosted import Hosted, ModelMemoryError, hosted_parts, with_hosted_replaced
from jaxdef.adapters.pytorch.mending.results import Inspection, Surrogate
from jaxdef.adapters.pytorch.search_copies import input_shapes
from jaxdef.core.defense import Defense
from jaxdef.core.errors import cause_of

T = TypeVar("T")
_WATCHED_IMAGES = 3


def _modules_in(defense: Defense) -> list[Any]:
    """The wrapped modules in a defense, other than stand-ins."""
    model = sys.modules.get("jaxdef.adapters.pytorch.model")
    return [x for x in hosted_parts(defense) if model and type(x) is model.TorchModel]


def _shapes(defense: Defense, image_shape: tuple[int, ...]) -> dict[Any, tuple[int, ...]]:
    """The shape of each module's input, by its bridge, for those that are given only one."""
    modules = _modules_in(defense)
    if not modules:
        return {}
    if isinstance(defense, Hosted):
        return {x._bridge: tuple(image_shape) for x in modules}
    shapes = input_shapes(defense, lambda tree, key, x: tree(key, x), image_shape)
    own = {x._bridge: shapes[x._bridge] for x in modules}
    return {bridge: next(iter(found)) for bridge, found in own.items() if len(found) == 1}


def _or_none(work: Callable[[], T]) -> T | None:
    """The work's result, or None if the module does something that a tape cannot follow.

    The search then runs on the module itself, which raises any error that is the module's own.
    """
    try:
        return work()
    except ModelMemoryError:
        raise
    except Exception:
        return None


def inspect_modules(
    defense: Defense, images: np.ndarray, *, known_to_draw: bool = False
) -> Inspection:
    """Watch the defense's PyTorch modules run, at the cost of about one forward pass.

    Args:
        defense: the model as given, and not its search copy.
        images: float32 images, of which the first three are used.
        known_to_draw: whether the modules were seen to draw random numbers on these images. From
            now on they are then called as random modules are, on all images.

    Returns:
        What keeps a plain gradient attack from working, and stand-ins for the whole defense. Both
        are empty for a JAX model and for a healthy module.
    """
    shapes = _shapes(defense, images.shape[1:])
    if not shapes or not len(images):
        return Inspection()
    from jaxdef.adapters.pytorch.mending.surrogates import inspect
    from jaxdef.adapters.pytorch.verification import trial_inputs

    sample = np.resize(np.asarray(images[:_WATCHED_IMAGES]), (_WATCHED_IMAGES, *images.shape[1:]))
    inspections = {}
    for bridge, shape in shapes.items():
        inputs = sample if shape == sample.shape[1:] else trial_inputs(shape, sample)[: len(sample)]
        if known_to_draw:
            bridge.note_draws(shape)
        try:
            inspections[bridge] = inspect(bridge, inputs)
        except ModelMemoryError:
            raise
        except Exception as error:  # As in `_or_none`, the search runs on the module itself.
            inspections[bridge] = Inspection(failure=cause_of(error))
    offers = {bridge: x.surrogates for bridge, x in inspections.items() if x.surrogates}

    def for_whole_defense(name: str) -> Surrogate:
        """Each module gives its stand-in of this name, or else its most thorough one."""
        chosen = {b: next((x for x in own if x.name == name), own[-1]) for b, own in offers.items()}

        def replace(part: Any) -> Any:
            surrogate = chosen.get(getattr(part, "_bridge", None))
            return surrogate and surrogate.build()

        return next(x for x in chosen.values() if x.name == name)._replace(
            cost=sum(x.cost for x in chosen.values()),
            is_random=any(x.is_random for x in chosen.values()),
            build=functools.cache(lambda: with_hosted_replaced(defense, replace)),
        )

    names = dict.fromkeys(x.name for own in offers.values() for x in own)
    return Inspection(
        tuple(dict.fromkeys(x for found in inspections.values() for x in found.findings)),
        tuple(sorted(map(for_whole_defense, names), key=lambda x: x.cost)),
        sum(x.forward_cost for x in inspections.values()),
        max(x.unit_flops for x in inspections.values()),
        next((x.failure for x in inspections.values() if x.failure), ""),
    )


def with_cuts_mended(
    defense: Defense, image_shape: tuple[int, ...], *, hard_steps: bool = True
) -> Defense | None:
    """The defense with a gradient through every cut in its uncompiled modules.

    It may be called in a trace.

    Args:
        defense: a search copy.
        image_shape: of one image.
        hard_steps: if false, only undo `no_grad`, `detach` and their like, and keep each module's
            own output. If true, a module that ends in a vote or a softmax gives the scores behind
            it.

    Returns:
        None if there is nothing to mend.
    """
    shapes = _shapes(defense, image_shape)
    if not shapes:
        return None
    from jaxdef.adapters.pytorch.mending.surrogates import mended_model

    def replace(part: Any) -> Hosted | None:
        bridge = getattr(part, "_bridge", None)
        if bridge not in shapes:
            return None
        return _or_none(lambda: mended_model(bridge, shapes[bridge], hard_steps=hard_steps))

    return with_hosted_replaced(defense, replace)


def with_shared_draws(defense: Defense) -> Defense:
    """A search copy whose random modules are called on whole batches, and not image by image.

    Different images may then share a draw, and an image's draw depends on its batch. Copies of one
    image still get different draws. That is sound for a search, and never for a verdict.
    """
    modules = _modules_in(defense)
    if not modules:
        return defense
    from jaxdef.adapters.pytorch.mending.bridges import SharedDrawsBridge

    def replace(part: Any) -> Hosted | None:
        if part not in modules or isinstance(part._bridge, SharedDrawsBridge):
            return None
        draws = any(traits.draws for traits in part._bridge.known_traits().values())
        return part.replace(_bridge=SharedDrawsBridge(part._bridge)) if draws else None

    return with_hosted_replaced(defense, replace) or defense
