"""MRD, this library's own detector: every layer, the logits and the spectrum together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Transform, require_kind
from jaxdef.core.pytree import static
from jaxdef.detectors.bank import shared
from jaxdef.detectors.layers import checked_extractor, layers_and_scores, pool
from jaxdef.detectors.method import Choice, Groups, Method

_BLOCK, _TOP_CLASSES, _COMPARED_CLASSES = 8, 5, 3
# Log-probabilities are cut off here, so that a class that is ruled out gives finite features.
_LEAST_LOG_PROBABILITY = -100.0
# Added to each energy before its log: the variance of rounding to 8 bits, below which all is noise.
_FLOOR = 1 / (12 * 255**2)


class Blur(Transform, saved_as="binomial-blur"):
    """The 3×3 binomial filter."""

    def __call__(self, key: Array, images: Array) -> Array:
        x = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        x = (x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]) / 4
        return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:]) / 4


class Mirror(Transform, saved_as="mirror"):
    """Swaps left and right. That loses nothing of a photo, but misplaces all of a perturbation."""

    def __call__(self, key: Array, images: Array) -> Array:
        return images[:, :, ::-1]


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


def layer_agreement(before: Array, after: Array) -> Array:
    """The logs of a pooled layer's energy in two views, and of the share of it that changes."""
    one, other, change = ((x**2).mean(-1) + 1e-12 for x in (before, after, after - before))
    return jnp.log(jnp.stack([one, other, change / (one + other) + 1e-6], -1))


def score_agreement(before: Array, after: Array) -> Array:
    """How two views' scores compare, in terms that name no class.

    Each view's leading classes are looked up in both. An attack pushes the true class far down the
    ranking, so it shows only among the leaders of the view that has undone the attack.
    """
    logs = [jnp.maximum(jax.nn.log_softmax(x), _LEAST_LOG_PROBABILITY) for x in (before, after)]
    centred = [x - x.mean(-1, keepdims=True) for x in logs]
    leaders = [jax.lax.top_k(x, min(_COMPARED_CLASSES, x.shape[-1]))[1] for x in logs]
    ranked = [jnp.take_along_axis(x, order, -1) for order in leaders for x in (*logs, *centred)]
    rise = centred[1] - centred[0]
    divergences = [(jnp.exp(p) * (p - q)).sum(-1) for p, q in (logs, logs[::-1])]
    sizes = [*divergences, *(x.var(-1) for x in (*centred, rise)), rise.max(-1), -rise.min(-1)]
    return jnp.concatenate([*ranked, jnp.log(jnp.abs(jnp.stack(sizes, -1)) + 1e-2)], -1)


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
        agreement: Add a fourth group of that name, as `jaxdef guard` does. It says how far each
            reconstruction moves the scores and each layer as a whole. It names no class or channel,
            so a few hundred images are enough to learn it.

    Example:
        >>> groups = jax.jit(jaxdef.detectors.MRD(model))(jax.random.key(0), images)
        >>> sorted(groups), groups["logits"].shape
        (['layers', 'logits', 'spectrum'], (16, 11))
    """

    head = "narrow-mlp"

    extractor: Any
    reconstructions: Sequence[Transform] = (Blur(),)
    agreement: bool = static(default=False)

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
        agreement = []
        for reconstruction in self.reconstructions:
            rebuilt = shared(type(reconstruction).__call__, reconstruction, key, images)
            after, new_scores = layers_and_scores(self.extractor, key, rebuilt)
            changes = [after[name] - x for name, x in before.items()]
            layers += [pool(x) for change in changes for x in (change, jnp.abs(change))]
            all_scores.append(new_scores)
            if self.agreement:
                agreement += [layer_agreement(pool(x), pool(after[n])) for n, x in before.items()]
                agreement += [] if scores is None else [score_agreement(scores, new_scores)]
        groups = {"layers": jnp.concatenate(layers, -1), "spectrum": block_spectrum(images)}
        if agreement:
            groups["agreement"] = jnp.concatenate(agreement, -1)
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
