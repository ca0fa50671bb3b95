"""The `patches` analysis (Equation 1, Figure 3): what each patch of a perturbation does alone.

A patch of the clean image is replaced by the adversarial one's pixels, its amplitudes or its
phases, and the change in the logits is measured.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Defense
from jaxdef.core.images import to_float
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import clip_pixels
from jaxdef.detectors.reconstruction.spectrum import join, split
from jaxdef.search.predict import map_images
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.stage import Passes, Stage

DOMAINS = "pixel", "amplitude", "phase"
# An image is cut into this many patches along each side.
_GRID = 8
# The paper's ξ: the least effect that a patch is given.
_FLOOR = 1e-3


def _to_patches(image: Array) -> Array:
    """Cut an image into (rows, columns, height, width, channels), repeating its edge to fit."""
    rows, columns = (math.ceil(side / _GRID) for side in image.shape[:2])
    spare = (0, -image.shape[0] % rows), (0, -image.shape[1] % columns), (0, 0)
    x = jnp.pad(image, spare, "edge")
    return x.reshape(len(x) // rows, rows, -1, columns, x.shape[-1]).swapaxes(1, 2)


def _to_image(patches: Array, shape: tuple[int, ...]) -> Array:
    """Undo `_to_patches`."""
    x = patches.swapaxes(1, 2)
    return x.reshape(x.shape[0] * x.shape[1], -1, shape[-1])[: shape[0], : shape[1]]


class PatchEffects(Pytree):
    """The effect of each patch, for pairs of a clean and an adversarial image.

    A pair's result has shape (domains, 2, rows, columns). The two are how far the patch lowers the
    true class's logit, and how far it raises the wrong class's.
    """

    model: Defense

    def _of_pair(self, key: Array, pair: Array) -> Array:
        clean, attacked = jax.vmap(_to_patches)(pair)
        flat = [x.reshape(-1, *x.shape[2:]) for x in (clean, attacked)]
        (amplitude, phase), (new_amplitude, new_phase) = map(split, flat)
        # Row i selects patch i alone.
        alone = jnp.eye(len(amplitude), dtype=bool)[..., None, None, None]
        before = self.model(key, pair)

        def effects(replacements: Array) -> Array:
            mixed = jnp.where(alone, clip_pixels(replacements), flat[0]).reshape(-1, *clean.shape)
            images = jax.vmap(lambda patches: _to_image(patches, pair.shape[1:]))(mixed)
            gains = (self.model(key, images).scores - before.scores[0])[:, before.label]
            return jnp.maximum(gains * jnp.array([-1, 1]), _FLOOR).T.reshape(2, *clean.shape[:2])

        kinds = flat[1], join(new_amplitude, phase), join(amplitude, new_phase)
        return jnp.stack([effects(kind) for kind in kinds])

    def __call__(self, key: Array, pairs: Array) -> Array:
        return jax.vmap(self._of_pair, (None, 0))(key, pairs)


def _effects(model: Defense, pairs: np.ndarray) -> np.ndarray:
    return map_images(PatchEffects(model), to_float(pairs), jax.random.key(0), 1)


def run(scorer: Scorer) -> None:
    """Measure the patches of a few PGD examples in each setting."""
    protocol, results = scorer.protocol, scorer.results
    for setting in scorer.settings:
        triples = protocol.pgd_examples(setting).triples
        rows = np.argsort(triples.source, kind="stable")[: protocol.preset.patch_images]
        pairs = np.stack([triples.clean[rows], triples.adversarial[rows]], 1)
        if not len(pairs):
            continue
        victim = protocol.study.victim
        stage = Stage(
            f"patches-{setting}",
            partial(_effects, victim, pairs),
            cost=[Passes(victim, len(pairs) * len(DOMAINS) * _GRID**2)],
            placeholder=partial(np.zeros, (len(pairs), len(DOMAINS), 2, _GRID, _GRID)),
        )
        effects = protocol.study._perform(stage)
        results.arrays[f"patches/{setting}"] = effects.sum(2).astype(np.float16)
        results.details.setdefault("mean_patch_effects", {})[setting] = {
            domain: dict(zip(("suppression", "promotion"), means.round(4).tolist(), strict=True))
            for domain, means in zip(DOMAINS, effects.mean((0, 3, 4), dtype=float), strict=True)
        }
