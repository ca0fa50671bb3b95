"""PRD and FRD: how a network's activations move under reconstruction."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Defense, Transform, require_kind
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import RETIRED_CLASSES, static
from jaxdef.detectors.bank import shared
from jaxdef.detectors.layers import checked_extractor, layers_and_scores, model_of, pool
from jaxdef.detectors.method import INCONSISTENT, Chosen, Groups, Method
from jaxdef.detectors.reconstruction.autoencoder import domain_of

# For each value of `compare`: the features of a layer, before they are averaged over positions.
_COMPARISONS = {
    "absolute": lambda before, after: [jnp.abs(after - before)],
    "signed": lambda before, after: [jnp.abs(after - before), after - before],
    "concatenated": lambda before, after: [before, after],
}


class ActivationChange(Method, saved_as="activation-change"):
    """|M(x̂) − M(x)| at each layer of a network M, for any reconstruction x̂ of the image x.

    This is the general form of `PRD` and `FRD`. Each layer's change is averaged over positions, and
    `fit` chooses one layer or all.

    Args:
        extractor: M. The guarded classifier gives the paper's "base" variant, and any other model
            its "online" one. Pass `Layers` to choose the layers.
        reconstruction: A `Transform` from x to x̂.
        compare: `absolute` is the paper's Algorithm 1. `concatenated` gives M(x) and M(x̂) side by
            side, as the authors' code does. `signed` adds the mean of M(x̂) − M(x), and is our own.
        three_way: As in the authors' code, make a third class of the normal images whose label
            the reconstruction changes.

    Example:
        >>> class Rounding(jaxdef.Transform):
        ...     def __call__(self, key, images):
        ...         return jnp.round(images * 7) / 7
        >>> method = jaxdef.detectors.ActivationChange(model, Rounding())
        >>> "features" in method(jax.random.key(0), images)
        True

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    extractor: Any
    reconstruction: Transform
    compare: Literal["absolute", "signed", "concatenated"] = static(default="absolute")
    three_way: bool = static(default=False)

    def __post_init__(self) -> None:
        require_kind(self.reconstruction, Transform)
        object.__setattr__(self, "extractor", checked_extractor(self.extractor))
        if self.compare not in _COMPARISONS:
            raise InputError(f"compare is {self.compare!r}; use {', '.join(_COMPARISONS)}")
        if self.three_way and not isinstance(model_of(self.extractor), Defense):
            raise InputError("three_way needs labels; use a classifier as the extractor")

    def _compare(self, before: Array, after: Array) -> Array:
        if before.shape != after.shape and self.compare != "concatenated":
            raise InputError(
                f"a layer has shape {before.shape[1:]} on an image and {after.shape[1:]} on its "
                "reconstruction; make the reconstruction keep the image's shape"
            )
        parts = _COMPARISONS[self.compare](before, after)
        return jnp.concatenate([pool(part) for part in parts], -1)

    def __call__(self, key: Array, images: Array) -> Groups:
        rebuilt = shared(type(self.reconstruction).__call__, self.reconstruction, key, images)
        before, old_scores = layers_and_scores(self.extractor, key, images)
        after, new_scores = layers_and_scores(self.extractor, key, rebuilt)
        groups = {name: self._compare(before[name], after[name]) for name in before}
        if self.three_way:
            groups[INCONSISTENT] = (old_scores.argmax(-1) != new_scores.argmax(-1))[:, None]
        return groups


class PRD(ActivationChange):
    """Pixel reconstruction detection: how far a pixel VAE moves a network's activations.

    The defaults are the paper's Algorithm 1. For the paper's VAE too, see `shortcut` in
    `train_vae`. A checkpoint holds it as the `ActivationChange` that it equals.

    Args:
        extractor: The guarded classifier for PRD-base, or any other model for PRD-online.
        reconstruction: `train_vae(images, "pixel")`, or `train_cd_vae(images, labels)`.
        compare: As in `ActivationChange`.
        three_way: As in `ActivationChange`.

    Example:
        >>> vae = jaxdef.detectors.train_vae(train.pixels[:128], "pixel", latent=16)
        >>> method = jaxdef.detectors.PRD(model, vae)  # For `fit`.
        >>> "features" in jax.jit(method)(jax.random.key(0), images)
        True

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    # It only adds a check, so it shares ActivationChange's checkpoints and stage digests.
    _saved_name = ActivationChange._saved_name

    def __post_init__(self) -> None:
        _require_domain(self, ("pixel",), "train_vae(images, 'pixel')")
        super().__post_init__()


class FRD(ActivationChange):
    """Frequency reconstruction detection: how far a VAE of the spectrum moves the activations.

    The defaults are the paper's Algorithm 1. For the paper's VAE too, see `shortcut` in
    `train_vae`. A checkpoint holds it as the `ActivationChange` that it equals.

    Args:
        extractor: The guarded classifier for FRD-base, or any other model for FRD-online.
        reconstruction: `train_vae(images, "amplitude")` for FRD (amp), `train_vae(images, "phase")`
            for FRD (pha), or a `JointReconstruction` of the two for FRD (joint).
        compare: As in `ActivationChange`.
        three_way: As in `ActivationChange`.

    Example:
        >>> vae = jaxdef.detectors.train_vae(train.pixels[:128], "phase", latent=16)
        >>> method = jaxdef.detectors.FRD(model, vae)  # For `fit`.
        >>> "features" in jax.jit(method)(jax.random.key(0), images)
        True

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    _saved_name = ActivationChange._saved_name

    def __post_init__(self) -> None:
        wanted = "train_vae(images, 'amplitude' or 'phase'), or a JointReconstruction of both"
        _require_domain(self, ("amplitude", "phase", "joint"), wanted)
        super().__post_init__()


def _require_domain(method: ActivationChange, domains: tuple[str, ...], wanted: str) -> None:
    """Refuse a reconstruction that is not one of jaxdef's VAEs in these domains."""
    domain = domain_of(method.reconstruction)
    if domain not in domains:
        found = f"in the {domain} domain" if domain else f"a {type(method.reconstruction).__name__}"
        raise InputError(
            f"{type(method).__name__}'s reconstruction is {found}; pass {wanted}. "
            "ActivationChange takes any Transform"
        )


# The class that the first checkpoints name, which read one layer.
RETIRED_CLASSES["activation-difference"] = lambda extractor, reconstruction, layer: Chosen(
    ActivationChange(extractor, reconstruction), (layer,)
)
