"""Fingerprints a user's model, attack or threat by what it computes now, for a stage's key.

The rule is the same however the part was given. What must stay equal is:

- for JAX code, a fresh trace of it and of any custom derivative, and every value that it reads;
- for a PyTorch module that compiles, a fresh record of its operators and the tensors that they
  read. The record must give the module's own answers on probe images;
- for any other module or callback, its code and all that the code reaches, and its exact answers on
  four probe images, unless those do not repeat;
- for a `BlackBox`, which is never probed, its `version`.

Another version of JAX may trace differently, and then the cached work is done again.
"""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.conversion import as_defense
from jaxdef.adapters.hosted import Host, hosted_parts, raising_host_errors
from jaxdef.adapters.probing import answers
from jaxdef.adapters.pytorch import graphs_and_weights, is_bridge
from jaxdef.adapters.refresh import editable_parts, is_users_class, refresh_any
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.images import to_float
from jaxdef.core.pytree import is_built_in, nodes_of
from jaxdef.core.threats import Linf, Threat
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.fingerprints.contents import ChoosesFingerprint, UnidentifiedError, is_from
from jaxdef.storage.fingerprints.objects import Identity

_PROBE_IMAGES = 4
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator


def _outline(structure: Any) -> list[Any]:
    """jaxdef's classes in a tree structure, with their static settings.

    A trace does not show these, but attacks choose their method by them.
    """
    found: list[Any] = []
    node = structure.node_data()
    if node:
        kind, settings = node
        found.append([base for base in kind.__mro__ if is_built_in(base)])
        if is_built_in(kind) and not is_users_class(kind):
            found.append(settings)
    return [*found, *map(_outline, structure.children())]


class Behaviour(ChoosesFingerprint):
    """Stands for a user's part among a stage's inputs. Its fingerprint is equal between processes.

    Making one refreshes JAX's traces of the part. The rest of the work, such as running it on probe
    images, waits until a key needs the fingerprint.
    """

    def __init__(self, part: Any, images: np.ndarray, threat: Threat = Linf(0.1)) -> None:
        self._part = part
        self._images = to_float(np.asarray(images[:_PROBE_IMAGES]))
        self._traces = refresh_any(part, images.shape[1:], threat)
        bridges = filter(is_bridge, nodes_of(part))
        self._input_shapes = {id(bridge.module): [*bridge.known_traits()] for bridge in bridges}
        self._has_black_box = False
        self._has_untraced_module = False

    def _fingerprinted(self) -> dict[str, Any]:
        if isinstance(self._evidence, UnidentifiedError):
            raise self._evidence
        return {"evidence": self._evidence}

    def _substitute(self, item: Any) -> Any:
        """What to hash in place of an object that a callback reaches, or None for the object."""
        if isinstance(item, Host):
            return "host"
        self._has_black_box |= isinstance(item, BlackBox)
        # Ignore a random generator's state: it need not be seeded, and only changes the draws.
        if isinstance(item, _GENERATORS) or is_from("torch", "Generator", item):
            return type(item).__name__
        if not is_bridge(item):
            return None
        shapes = self._input_shapes.get(id(item.module))
        traced = graphs_and_weights(item, shapes, self._images) if shapes else None
        if traced:
            return traced
        self._has_untraced_module = True
        return item.module

    def _answers(self) -> Any:
        """A digest of the model's verdicts on the probe images, or None if they do not repeat."""

        def ask() -> list[Verdict]:
            with raising_host_errors(hosted_parts(self._part)):
                return [answers(self._part, image[None]) for image in self._images]

        first, second = (Identity().of(ask()) for _ in range(2))
        return first if first == second else None

    @cached_property
    def _evidence(self) -> Any:
        """The values to hash, or an `UnidentifiedError` if a callback cannot be inspected."""
        if not (self._traces and self._traces[0].digest):
            return self._part
        leaves, structure = jax.tree.flatten(self._part)
        found = [_outline(structure), Identity().of(leaves), [x.digest for x in self._traces]]
        identity = Identity(self._substitute)
        found.append(identity.of([trace.callbacks for trace in self._traces]))
        if identity.unidentified:
            return UnidentifiedError(identity.unidentified[0])
        has_unseen_code = identity.meets_users_code or self._has_untraced_module
        # Never probe a BlackBox, whose queries may cost money. Its version identifies it.
        if has_unseen_code and isinstance(self._part, Defense) and not self._has_black_box:
            found.append(self._answers())
        return found


def behaviours_in(inputs: Any) -> list[Behaviour]:
    """A `Behaviour` for each user's part among a stage's inputs, probed on its first images."""
    nodes = list(nodes_of(inputs))
    arrays = (x for x in nodes if isinstance(x, np.ndarray) and x.ndim == 4 and len(x))
    parts = list(editable_parts(inputs))
    # A convolution's kernel has four axes too, so skip the arrays inside models and attacks.
    holders = [x for x in nodes if isinstance(x, Defense | Attack)]
    weights = {id(x) for x in nodes_of(holders)}
    images = next((x for x in arrays if id(x) not in weights), None)
    if images is None:
        return []
    threat = next((x for x in nodes if isinstance(x, Threat)), Linf(0.1))
    return [Behaviour(part, images, threat) for part in {id(x): x for x in parts}.values()]


def stage_cache(folder: Path | None) -> Stages:
    """A stage cache whose inputs and results may hold users' models. None stores nothing."""
    return Stages(folder, behaviours_in, as_defense)
