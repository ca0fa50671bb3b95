"""Small networks that tell clean images from an anchor's adversarial examples.

They learn from the changes that fool a robust network, which are large. An attacker can hide such a
change from a detector whose gradient they have, but seldom from one with other weights.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxdef.attacks import BIM, FGSM
from jaxdef.core.defense import Defense
from jaxdef.core.images import to_bytes, to_float
from jaxdef.core.threats import L2, TINY
from jaxdef.defenses.ensemble import Ensemble
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.defenses.rnd import RandomNoise
from jaxdef.engine.run import craft
from jaxdef.models.network import Network
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train

ARCH = "fast-cnn-narrow"
# A detector learns from the examples of so many images, and is shown so many images in all.
_ATTACKED, _SHOWN = 16_000, 64_000
# Larger batches would leave it too few steps.
_BATCH = 256
# Examples are made for this many pixel values at a time, to bound the memory.
_VALUES_AT_ONCE = 2**25
# The deviations, in pixels, of the blurs that changes get in turn. A smooth change hides best.
_BLURS = 0.0, 0.7, 1.2
# The range of a change's root mean square before it is cut to the radius, in radii.
_SIZES = 0.4, 3.0
# How far an example moves to evade earlier detectors, as a share of the distance to a corner.
_EVASION, _EVASION_STEPS = 0.22, 3


def detector_recipe(recipe: Recipe, images: int) -> Recipe:
    """The anchor's recipe, in float32, and with no more epochs than a detector needs."""
    needed = math.ceil(_SHOWN / (2 * min(images, _ATTACKED)))
    sizes = {"epochs": min(recipe.epochs, needed), "batch_size": min(recipe.batch_size, _BATCH)}
    return recipe.replace(**sizes, precision="float32")


def _changes(
    anchor: Defense, images: np.ndarray, labels: np.ndarray, radius: float, seed: int
) -> np.ndarray:
    """The anchor's gradients, each blurred, scaled at random, and cut to the radius."""
    from scipy.ndimage import gaussian_filter  # Slow to import.

    if isinstance(anchor, Preprocess) and isinstance(anchor.transform, RandomNoise):
        anchor = anchor.defense  # Averaging over its noise would cost eight gradients an image.
    step = L2(0.2 * radius * images[0].size ** 0.5)  # Short, so that little of it is clipped.
    changes = craft(FGSM(), anchor, images, labels, step, precision="float32") - images
    for turn, blur in enumerate(_BLURS):
        rows = slice(turn, None, len(_BLURS))
        changes[rows] = gaussian_filter(changes[rows], (0, blur, blur, 0))
    low, high = np.log(_SIZES)
    sizes = np.exp(np.random.default_rng(seed).uniform(low, high, (len(images), 1, 1, 1)))
    present = np.sqrt(np.square(changes).mean((1, 2, 3), keepdims=True))
    changes *= radius * sizes / np.maximum(present, TINY)
    return changes.clip(-radius, radius)


def examples_of(
    anchor: Defense,
    earlier: Sequence[Defense],
    images: np.ndarray,
    labels: np.ndarray,
    radius: float,
    seed: int,
) -> np.ndarray:
    """Examples against the anchor within the radius, which also evade the `earlier` detectors."""
    images = to_float(images)
    examples = (images + _changes(anchor, images, labels, radius, seed)).clip(0, 1)
    if not earlier:
        return examples
    reach = _EVASION * radius * images[0].size ** 0.5
    attack = BIM(steps=_EVASION_STEPS, step_size=reach / _EVASION_STEPS)
    flagged = np.ones(len(images), int)
    examples = craft(attack, Ensemble(earlier), examples, flagged, L2(reach), precision="float32")
    return examples.clip(images - radius, images + radius)


def train_detector(
    images: np.ndarray,
    labels: np.ndarray,
    anchor: Defense,
    earlier: Sequence[Defense],
    radius: float,
    arch: str,
    recipe: Recipe,
    seed: int,
) -> Network:
    """Train a network whose class 0 is a clean image, and whose class 1 is one of `examples_of`."""
    chosen = np.random.default_rng(seed).permutation(len(images))[:_ATTACKED]
    parts = [images[chosen]]
    chunks = min(len(chosen), math.ceil(parts[0].size / _VALUES_AT_ONCE))
    for number, rows in enumerate(np.array_split(chosen, chunks)):
        examples = examples_of(anchor, earlier, images[rows], labels[rows], radius, seed + number)
        parts.append(to_bytes(examples) if images.dtype == np.uint8 else examples)
    return train(np.concatenate(parts), np.repeat([0, 1], len(chosen)), arch, recipe, seed=seed)
