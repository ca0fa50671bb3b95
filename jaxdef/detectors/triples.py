"""What detectors learn from and are tested on: a clean, a noisy and an adversarial image."""

import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.core.attack import Attack
from jaxdef.core.defense import ABSTAIN
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, is_eight_bit, to_bytes, to_float
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Threat
from jaxdef.engine.run import craft
from jaxdef.search.predict import Stream, map_images, stream_key


class Triples(Pytree, saved_as="triples"):
    """A clean, a noisy and an adversarial version of each source image.

    The victim gets each clean and noisy image right, and each adversarial one wrong. All three are
    uint8 if the sources had 8 bits, and otherwise float32.

    Args:
        clean: The source images that were kept.
        noisy: Each with random noise.
        adversarial: The examples.
        source: The number of each row's source among the images given.

    Example:
        See `make_triples`.

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    clean: np.ndarray
    noisy: np.ndarray
    adversarial: np.ndarray
    source: np.ndarray = None  # type: ignore[assignment]  # Absent from the first checkpoints.


def in_own_depth(images: np.ndarray) -> np.ndarray:
    """Convert images to uint8 if that loses nothing, and otherwise to float32.

    Examples and noise are made in the same type, so that a detector cannot tell them by rounding.
    """
    return to_bytes(images) if is_eight_bit(images) else to_float(images)


def with_noise(
    clean: np.ndarray, adversarial: np.ndarray, seed: int, sigma: float | None = None
) -> np.ndarray:
    """Add Gaussian noise, or with no `sigma`, each example's own perturbation, shuffled.

    The shuffled perturbation also gets random signs.
    """
    generator = np.random.default_rng(seed)
    in_bytes = clean.dtype == np.uint8
    white = 255 if in_bytes else 1
    if sigma is not None:
        noise = white * sigma * generator.standard_normal(clean.shape, np.float32)
        noise = np.rint(noise) if in_bytes else noise
    else:
        signed = np.int16 if in_bytes else np.float32
        changes = (adversarial.astype(signed) - clean).reshape(len(clean), -1)
        shuffled = generator.permuted(changes, axis=1)
        noise = shuffled * generator.choice(np.array([-1, 1], np.int16), changes.shape)
    return np.clip(clean + noise.reshape(clean.shape), 0, white).astype(clean.dtype)


def triples_from(
    victim: Model,
    clean: np.ndarray,
    labels: np.ndarray,
    examples: np.ndarray,
    seed: int,
    noise: float | None = None,
) -> Triples:
    """Add a noisy image to each example, and keep the triples where only the example fools."""
    adversarial = to_bytes(examples) if clean.dtype == np.uint8 else examples
    noisy = with_noise(clean, adversarial, seed, noise)
    victim, key = as_defense(victim), stream_key(seed=0, stream=Stream.CLEAN)
    count_classes(victim, clean.shape[1:])
    kept = np.arange(len(clean))
    # Filter by one kind of image at a time, asking only about the rows that are left.
    for images, fooling in ((adversarial, True), (noisy, False), (clean, False)):
        if len(kept):
            answers = map_images(victim, images, key, indices=kept, like=images).label
            right = answers == labels[kept]
            kept = kept[~right & (answers != ABSTAIN) if fooling else right]
    return Triples(clean[kept], noisy[kept], adversarial[kept], kept)


def make_triples(
    attack: Attack,
    victim: Model,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    *,
    surrogate: Model | None = None,
    noise: float | None = None,
    seed: int = 0,
) -> Triples:
    """Make a detector's data: attack each image, and keep those where the victim is fooled.

    Args:
        attack: It runs whole, with no early stop.
        victim: The model that must get the clean and noisy images right, and the examples wrong.
        images: Sources that the victim did not train on. If they have 8 bits, so will the
            examples.
        labels: Their classes.
        threat: The changes that are allowed, such as `Linf(8 / 255)`.
        surrogate: Attack this model in the victim's place, which gives black-box examples.
        noise: The σ of Gaussian noise, as in the authors' code. By default a noisy image has its
            example's own perturbation, shuffled and with random signs, and so as strong in every
            norm before clipping.
        seed: For the attack and the noise.

    Returns:
        The triples that were kept, which may be none.

    Example:
        >>> attack, threat = jaxdef.attacks.FGSM(), jaxdef.Linf(0.1)
        >>> made = jaxdef.detectors.make_triples(attack, model, images, labels, threat)
        >>> bool((jaxdef.predict(model, made.adversarial).label != labels[made.source]).all())
        True

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """
    if noise is not None and not 0 <= noise < np.inf:
        raise InputError(f"noise is {noise}; pass a σ of at least 0, on pixels in [0, 1]")
    clean, attacked = in_own_depth(check_images(images)), victim if surrogate is None else surrogate
    eight_bit = clean.dtype == np.uint8
    examples = craft(
        attack, attacked, clean, labels, threat, eight_bit=eight_bit, seed=seed, precision="float32"
    )
    return triples_from(victim, clean, np.asarray(labels), examples, seed, noise)
