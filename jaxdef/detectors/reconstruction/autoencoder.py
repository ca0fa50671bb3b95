"""PixelVAE and FreqVAE: one VAE, applied to pixels, to the amplitude or to the phase."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Transform
from jaxdef.core.images import to_float
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.threats import clip_pixels
from jaxdef.detectors.reconstruction.spectrum import join, split
from jaxdef.models.layers import Variables, fold, initialise
from jaxdef.models.vae import VAE
from jaxdef.training.loop import Learner, fit
from jaxdef.training.recipe import Recipe

Domain = Literal["pixel", "amplitude", "phase"]

_AMPLITUDE_FLOOR = 0.01


class _Coding(Pytree, saved_as="vae-coding"):
    """How a domain is shown to the VAE, and how the VAE's output becomes an image again."""

    domain: Domain = static()
    latent: int = static()
    mean: Any
    """Over the training images: of each pixel, or of the log amplitude at each frequency."""

    def encode(self, images: Array) -> Array:
        if self.domain == "pixel":
            return (images - self.mean) * 4
        amplitude, phase = split(images)
        if self.domain == "amplitude":  # Raw amplitudes span orders of magnitude.
            coded = _log(amplitude) - self.mean
        else:  # An angle wraps around; its cosine and sine do not.
            coded = jnp.concatenate([jnp.cos(phase), jnp.sin(phase)], -1)
        return jnp.fft.fftshift(coded, (1, 2))  # Neighbouring frequencies become neighbours.

    def decode(self, output: Array, images: Array) -> Array:
        if self.domain == "pixel":
            return output / 4 + self.mean
        (amplitude, phase), output = split(images), jnp.fft.ifftshift(output, (1, 2))
        if self.domain == "amplitude":
            return join(jnp.exp(output + self.mean), phase)
        cosine, sine = jnp.split(output, 2, -1)
        return join(amplitude, jnp.arctan2(sine, cosine + 1e-6))


def _log(amplitude: Array) -> Array:
    return jnp.log(amplitude + _AMPLITUDE_FLOOR)


class Reconstruction(Transform, saved_as="reconstruction"):
    """Rebuilds images from the mean of their code."""

    coding: _Coding
    params: Variables

    def __call__(self, key: Array, images: Array) -> Array:
        vae = VAE(self.coding.latent, train=False)
        output, _ = vae.apply({"params": self.params}, self.coding.encode(images))
        return clip_pixels(self.coding.decode(output, images))


class _Reconstructing(Learner):
    coding: _Coding
    kl_weight: float
    image_shape: tuple[int, ...] = static()

    def init(self, seed: int) -> Variables:
        images = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        example = jax.eval_shape(_Coding.encode, self.coding, images)
        return initialise(VAE(self.coding.latent, train=True), seed, example)

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        (output, divergence), updates = VAE(self.coding.latent, train=True).apply(
            variables, self.coding.encode(inputs), rngs={"latent": key}, mutable=["batch_stats"]
        )
        error = jnp.mean((self.coding.decode(output, inputs) - inputs) ** 2)
        penalty = self.kl_weight * divergence.mean() / (3 * self.coding.latent)
        return 5 * error + penalty, updates["batch_stats"]

    def finish(self, variables: Variables) -> Reconstruction:
        return Reconstruction(self.coding, fold(variables["params"], variables["batch_stats"]))


def train_vae(
    images: np.ndarray,
    domain: Domain,
    recipe: Recipe,
    *,
    latent: int = 512,
    kl_weight: float = 0.1,
    seed: int = 0,
) -> Reconstruction:
    """Minimise 5·MSE + β·KL/(3·latent), with the error taken on pixels in every domain.

    `kl_weight` is β. The paper states 0.1; the authors' code trains with 0.
    """
    sample = jnp.asarray(to_float(images[:2000]))
    mean = (sample if domain == "pixel" else _log(split(sample)[0])).mean(0)
    coding = _Coding(domain, latent, np.asarray(mean))
    learner = _Reconstructing(coding, kl_weight, images.shape[1:])
    return fit(learner, images, np.zeros(len(images), np.int32), recipe, seed)
