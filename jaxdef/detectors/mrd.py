"""MRD, this library's own detector: every layer, the logits and the spectrum together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Transform, require_kind
from jaxdef.detectors.bank import shared
from jaxdef.detectors.layers import checked_extractor, layers_and_scores, pool
from jaxdef.detectors.method import Choice, Groups, Method

_BLOCK, _TOP_CLASSES = 8, 5
# Added to each energy before its log: the variance of rounding to 8 bits, below which all is noise.
_FLOOR = 1 / (12 * 255**2)


class Blur(Transform, saved_as="binomial-blur"):
    """The 3×3 binomial filter."""

    def __call__(self, key: Array, images: Array) -> Array:
        x = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        x = (x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]) / 4
        return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 4


def _cosines(size: int) -> np.ndarray:
    """The orthonormal DCT-II. Over three channels it gives brightness and two opponent colours."""
    basis = np.cos(np.pi * np.outer(np.arange(size), np.arange(size) + 0.5) / size)
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def block_spectrum(images: Array) -> Array:
    """Each frequency's energy over 8×8 blocks: the log of its mean, and the mean of its log.

    The second is dominated by the flat blocks, where a perturbation stands out most.
    """
    count, height, width, channels = images.shape
    tall, wide = min(_BLOCK, height), min(_BLOCK, width)
    whole = images[:, : height // tall * tall, : width // wide * wide]
    blocks = whole.reshape(count, -1, tall, width // wide, wide, channels)
    bases = map(_cosines, (tall, wide, channels))
    energy = jnp.einsum("nyixjc,ui,vj,dc->nyxuvd", blocks, *bases) ** 2 + _FLOOR
    energy = energy.reshape(count, -1, tall * wide * channels)
    return jnp.concatenate([jnp.log(energy.mean(1)), jnp.log(energy).mean(1)], -1)


class MRD(Method, saved_as="mrd"):
    """Multi-view reconstruction detection, which is this library's own.

    It needs no VAE, and so suits images of any size. One MLP with 256 hidden units sees three
    groups of features:

    - `layers`: each layer's mean activation, and its signed and absolute change under each
      reconstruction.
    - `logits`: the five leading classes' log-probabilities, before and after, and the margin.
    - `spectrum`: the energy at each frequency and opponent colour of the image's 8×8 blocks.

    Fit it to `mixed_triples`, since examples of one attack teach it only that attack.

    Args:
        extractor: The guarded classifier, or `Layers` of it.
        reconstructions: `Transform`s, such as the results of `train_vae`. The default is a 3×3
            blur, which needs no training.

    Example:
        >>> groups = jax.jit(jaxdef.detectors.MRD(model))(jax.random.key(0), images)
        >>> sorted(groups), groups["logits"].shape
        (['layers', 'logits', 'spectrum'], (16, 11))
    """

    head = "narrow-mlp"

    extractor: Any
    reconstructions: Sequence[Transform] = (Blur(),)

    def __post_init__(self) -> None:
        given: Any = self.reconstructions
        given = tuple(given) if isinstance(given, list | tuple) else (given,)
        for reconstruction in given:
            require_kind(reconstruction, Transform)
        object.__setattr__(self, "reconstructions", given)
        object.__setattr__(self, "extractor", checked_extractor(self.extractor))

    def __call__(self, key: Array, images: Array) -> Groups:
        before, scores = layers_and_scores(self.extractor, key, images)
        layers, all_scores = [*map(pool, before.values())], [scores]
        for reconstruction in self.reconstructions:
            rebuilt = shared(type(reconstruction).__call__, reconstruction, key, images)
            after, new_scores = layers_and_scores(self.extractor, key, rebuilt)
            changes = [after[name] - x for name, x in before.items()]
            layers += [pool(x) for change in changes for x in (change, jnp.abs(change))]
            all_scores.append(new_scores)
        groups = {"layers": jnp.concatenate(layers, -1), "spectrum": block_spectrum(images)}
        if scores is None:
            return groups
        # Sort the classes by the model's own ranking, so that the head need not learn each one.
        order = jax.lax.top_k(scores, min(_TOP_CLASSES, scores.shape[-1]))[1]
        ranked = [jnp.take_along_axis(jax.nn.log_softmax(x), order, -1) for x in all_scores]
        # The log of the margin exposes minimal attacks, which stop just past the boundary.
        margin = jnp.log(ranked[0][:, :1] - ranked[0][:, 1:2] + 1e-2)
        return groups | {"logits": jnp.concatenate([*ranked, margin], -1)}

    def choices(self, names: Choice) -> list[Choice]:
        return [names]
