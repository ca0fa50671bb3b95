"""Examples of many attacks, radii and source models, so that a detector learns no single one."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.attacks import MIM, PGD, DeepFool, InputDiversity
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, merged
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, check_labels, to_bytes
from jaxdef.core.output.warnings import warn
from jaxdef.core.threats import L2, Linf, Threat
from jaxdef.detectors.triples import Triples, in_own_depth, triples_from
from jaxdef.engine.run import craft_with_diagnostics
from jaxdef.search.settings import Settings

Mixture = Sequence[tuple[Attack, Threat]]


def fgsm(eps: float) -> tuple[Attack, Threat]:
    """FGSM as one step of `PGD`, so that the two share a program."""
    return PGD(steps=1, step_size=eps, start_radius=0.0), Linf(eps)


def pgd(eps: float) -> tuple[Attack, Threat]:
    return PGD(steps=8, step_size=eps / 3, start_radius=eps), Linf(eps)


def pgd_l2(eps: float, size: int) -> tuple[Attack, Threat]:
    """PGD in L2, with half the length of a change of `eps` to each of `size` values."""
    length = eps * math.sqrt(size) / 2
    return PGD(steps=5, step_size=length / 2, start_radius=0.0), L2(length)


def deepfool(overshoot: float) -> tuple[Attack, Threat]:
    return DeepFool(steps=8, overshoot=overshoot, candidates=2), L2()


def diverse(eps: float) -> tuple[Attack, Threat]:
    """The transfer attack that resizes its input, whose examples best survive a change of view."""
    return InputDiversity(base=MIM(steps=8), probability=0.7), Linf(eps)


def basic_mixture(radius: float, size: int) -> Mixture:
    """The 16 attacks of `mixed_triples`, for images of `size` values.

    They differ mostly in settings that are pytree leaves, so they need only three programs.
    """
    radii = radius / 4, radius / 2, radius, 2 * radius
    bounded = [x for eps in radii for x in (fgsm(eps), pgd(eps), pgd_l2(eps, size))]
    return [*bounded, *map(deepfool, (0.02, 0.5, 2.0, 6.0))]


def mixed_examples(
    models: Sequence[tuple[Defense, Mixture]],
    clean: np.ndarray,
    labels: np.ndarray,
    repeats: int,
    generator: np.random.Generator,
    settings: Settings,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each image `repeats` of each model's attacks. The first model is the victim.

    Returns:
        The number of each example's source image, and the unjudged examples.
    """
    parts = []
    for place, (model, mixture) in enumerate(models):
        # Each image gets `repeats` attacks in a row, starting from its turn.
        turns = repeats * generator.permutation(len(clean))
        diagnostics: list[Diagnostic] = []
        for number, (attack, threat) in enumerate(mixture):
            rows = np.flatnonzero((number - turns) % len(mixture) < repeats)
            if len(rows):
                inputs = attack, model, clean[rows], labels[rows], threat
                crafted, found = craft_with_diagnostics(*inputs, settings)
                parts.append((rows, to_bytes(crafted) if settings.eight_bit else crafted))
                diagnostics += found
        warn(x._within(f"Surrogate {place}") if place else x for x in merged(diagnostics, {}))
    rows, examples = (np.concatenate(x) for x in zip(*parts, strict=True))
    return rows, examples


def noise_levels(radius: float) -> list[float | None]:
    """The σ of each of eight equal shares of the noisy images. None is a shuffled perturbation."""
    return [None, None, None, None, *(radius * x for x in (0.25, 0.5, 1.0, 2.0))]


def mixed_triples(
    victim: Model,
    images: ArrayLike,
    labels: ArrayLike,
    radius: float = 8 / 255,
    *,
    surrogates: Sequence[Model] = (),
    repeats: int = 2,
    seed: int = 0,
) -> Triples:
    """Make a detector's data from FGSM, PGD in L∞ and L2, and DeepFool, each at four strengths.

    Half of the noisy images have their example's perturbation, shuffled. The others have Gaussian
    noise, with a σ of up to twice the radius.

    Args:
        victim: The model that must get the clean and noisy images right, and the examples wrong.
        images: Sources that the victim did not train on. If they have 8 bits, so will the
            examples.
        labels: Their classes.
        radius: In L∞. The attacks range from a quarter of it to twice it.
        surrogates: Other classifiers, whose examples are transferred to the victim. An
            adversarially trained one helps most, since its examples are the least like noise.
        repeats: How many of the 16 attacks each image gets on each model.
        seed: For the attacks and the noise.

    Returns:
        The triples that were kept. A source image may have several.

    Example:
        >>> made = jaxdef.detectors.mixed_triples(model, images, labels, 0.1)
        >>> bool((jaxdef.predict(model, made.adversarial).label != labels[made.source]).all())
        True
    """
    if not 0 < radius <= 0.5 or repeats < 1:
        raise InputError(
            f"the radius is {radius:g} and repeats is {repeats}; pass a radius above 0 and up to "
            "0.5, such as 8/255, and at least 1 repeat"
        )
    victim, clean = as_defense(victim), in_own_depth(check_images(images))
    eight_bit = clean.dtype == np.uint8
    labels = check_labels(labels, len(clean), int(np.max(labels)) + 1)
    generator = np.random.default_rng(seed)
    mixture = basic_mixture(radius, clean[0].size)
    models = [(model, mixture) for model in (victim, *map(as_defense, surrogates))]
    settings = Settings(eight_bit=eight_bit, seed=seed, precision="float32")
    rows, examples = mixed_examples(models, clean, labels, repeats, generator, settings)
    sigmas = noise_levels(radius)
    shares = np.array_split(generator.permutation(len(rows)), len(sigmas))
    kept = []
    for number, (sigma, share) in enumerate(zip(sigmas, shares, strict=True)):
        if len(share):
            sources = clean[rows[share]], labels[rows[share]]
            triples = triples_from(victim, *sources, examples[share], seed + number, sigma)
            kept.append(triples.replace(source=rows[share][triples.source]))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *kept)
