"""PixelVAE and FreqVAE: one VAE, applied to pixels, to the amplitude or to the phase."""

from typing import Any, Literal, get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.defense import Transform
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.pytree import Pytree, static
from jaxdef.core.threats import clip_pixels
from jaxdef.detectors.reconstruction.spectrum import join, polar, split
from jaxdef.models.layers import Variables, fold, initialise
from jaxdef.models.vae import VAE, Refiner, Shortcut
from jaxdef.search.predict import map_images
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe

Domain = Literal["pixel", "amplitude", "phase"]

# Added to an amplitude before its log is taken.
_AMPLITUDE_FLOOR = 0.01
# The images from which the mean and the principal components are estimated.
_STATISTICS_IMAGES = 12_000


def _check_domain(domain: str) -> None:
    if domain not in get_args(Domain):
        raise InputError(f"no domain is named {domain!r}; use pixel, amplitude or phase")


class _Coding(Pytree, saved_as="vae-coding"):
    """How a domain is shown to the VAE, and how the VAE's output becomes an image again."""

    domain: Domain = static()
    latent: int = static()
    mean: Any
    """Over the training images: of each pixel, or of the log amplitude at each frequency."""
    shortcut: Shortcut | None = None
    floor: float = 0.0
    """Subtracted from a decoded amplitude. It is 0 in older checkpoints, which trained so."""

    def __post_init__(self) -> None:
        _check_domain(self.domain)

    def encode(self, images: Array) -> Array:
        """Turn images into the VAE's input."""
        if self.domain == "pixel":
            return (images - self.mean) * 4
        amplitude, phase = split(images)
        if self.domain == "amplitude":  # Raw amplitudes span orders of magnitude.
            coded = _log(amplitude) - self.mean
        else:  # An angle wraps around; its cosine and sine do not.
            coded = jnp.concatenate([phase.real, phase.imag], -1)
        return jnp.fft.fftshift(coded, (1, 2))  # Neighbouring frequencies become neighbours.

    def __call__(self, key: Array, images: Array) -> Array:
        return self.encode(images)

    def decode(self, output: Array, images: Array) -> Array:
        """Turn the VAE's output into images, taking what it does not rebuild from `images`."""
        chex.assert_equal_shape_prefix([output, images], 3)
        if self.domain == "pixel":
            return output / 4 + self.mean
        amplitude, phase = split(images)
        output = jnp.fft.ifftshift(output, (1, 2))
        if self.domain == "amplitude":
            return join(jax.nn.relu(jnp.exp(output + self.mean) - self.floor), phase)
        cosine, sine = jnp.split(output, 2, -1)
        return join(amplitude, polar(cosine + 1e-6, sine)[1])


def _log(amplitude: Array) -> Array:
    return jnp.log(amplitude + _AMPLITUDE_FLOOR)


class Reconstruction(Transform, saved_as="reconstruction"):
    """A trained VAE as a transform. It decodes the mean of each image's code, with no sampling."""

    coding: _Coding
    params: Variables
    refiner: Variables | None = None

    def _unclipped(self, images: Array) -> Array:
        """The reconstruction before it is clipped to the pixel range."""
        coding, vae = self.coding, VAE(self.coding.latent, train=False)
        if images.shape[1:] != coding.mean.shape:
            raise InputError(
                f"the VAE takes images of shape {coding.mean.shape}, but these have shape "
                f"{images.shape[1:]}; train one on data of that shape"
            )
        output, _ = vae.apply({"params": self.params}, coding.encode(images), coding.shortcut)
        rebuilt = coding.decode(output, images)
        if self.refiner is None:
            return rebuilt
        refined = jnp.asarray(Refiner().apply({"params": self.refiner}, rebuilt))
        if coding.domain == "pixel":
            return refined
        # Refining changes the whole spectrum, so restore the part that this VAE does not rebuild.
        amplitude, phase = split(refined)
        own_amplitude, own_phase = split(images)
        is_amplitude = coding.domain == "amplitude"
        return join(amplitude, own_phase) if is_amplitude else join(own_amplitude, phase)

    def __call__(self, key: Array, images: Array) -> Array:
        return clip_pixels(self._unclipped(images))


class PrincipalComponents(Transform, saved_as="principal-components"):
    """The best linear autoencoder of a domain, which a VAE of its size should beat."""

    coding: _Coding

    def __call__(self, key: Array, images: Array) -> Array:
        coding, linear = self.coding, self.coding.shortcut
        assert linear
        output = linear.decode(linear.encode(coding.encode(images)))
        return clip_pixels(coding.decode(output, images))


def principal_components(
    images: np.ndarray, domain: Domain, latent: int, seed: int
) -> PrincipalComponents:
    """Fit a linear autoencoder with `latent` components to all of the images."""
    return PrincipalComponents(coding_for(images, domain, latent, True, seed, len(images)))


class JointReconstruction(Transform, saved_as="joint-reconstruction"):
    """The rebuilt amplitude with the rebuilt phase, for FRD (joint).

    This follows the paper. The authors' code keeps the original phase, and so equals FRD (amp).

    Args:
        amplitude: The result of `train_vae(images, "amplitude")`.
        phase: The result of `train_vae(images, "phase")`.

    Example:
        >>> from jaxdef.detectors import JointReconstruction, train_vae
        >>> vaes = [train_vae(train.pixels[:128], x, latent=16) for x in ("amplitude", "phase")]
        >>> jax.jit(JointReconstruction(*vaes))(jax.random.key(0), images).shape
        (16, 28, 28, 1)

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    amplitude: Reconstruction
    phase: Reconstruction

    def __post_init__(self) -> None:
        for domain in ("amplitude", "phase"):
            if domain_of(getattr(self, domain)) != domain:
                raise InputError(f"{domain} must be the result of train_vae(images, {domain!r})")

    def __call__(self, key: Array, images: Array) -> Array:
        amplitude = split(self.amplitude._unclipped(images))[0]
        return clip_pixels(join(amplitude, split(self.phase._unclipped(images))[1]))


def domain_of(reconstruction: object) -> str | None:
    """`pixel`, `amplitude`, `phase` or `joint`; None for anything but our VAEs."""
    if isinstance(reconstruction, Reconstruction):
        return reconstruction.coding.domain
    return "joint" if isinstance(reconstruction, JointReconstruction) else None


class VaeTrainer(Trainer):
    """Trains a VAE on the error of its images, whatever its domain, and a weighted KL term."""

    coding: _Coding
    kl_weight: float

    def init(self, seed: int) -> Variables:
        images = jax.ShapeDtypeStruct((1, *self.coding.mean.shape), jnp.float32)
        example = jax.eval_shape(_Coding.encode, self.coding, images)
        return initialise(VAE(self.coding.latent, train=True), seed, example, self.coding.shortcut)

    def rebuild(self, variables: Variables, key: Array, images: Array) -> tuple[Array, Array, Any]:
        """Images from sampled codes, the weighted KL term, and the new `batch_stats`."""
        coding = self.coding
        (output, divergence), updates = VAE(coding.latent, train=True).apply(
            variables,
            coding.encode(images),
            coding.shortcut,
            rngs={"latent": key},
            mutable=["batch_stats"],
        )
        penalty = self.kl_weight * divergence.mean() / (3 * coding.latent)
        return coding.decode(output, images), penalty, updates["batch_stats"]

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        rebuilt, penalty, batch_stats = self.rebuild(variables, key, inputs)
        return 5 * jnp.mean((rebuilt - inputs) ** 2) + penalty, batch_stats

    def finish(self, variables: Variables) -> Reconstruction:
        return Reconstruction(self.coding, fold(variables["params"], variables["batch_stats"]))


class _RefinerTrainer(Trainer):
    """Trains the refiner that follows a VAE, whose own weights stay fixed."""

    vae: Reconstruction

    def init(self, seed: int) -> Variables:
        return initialise(Refiner(), seed, jnp.zeros((1, *self.vae.coding.mean.shape)))

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        return 5 * jnp.mean((self.finish(variables)._unclipped(inputs) - inputs) ** 2), {}

    def finish(self, variables: Variables) -> Reconstruction:
        return self.vae.replace(refiner=variables["params"])


def coding_for(
    images: np.ndarray,
    domain: Domain,
    latent: int,
    shortcut: bool,
    seed: int,
    count: int = _STATISTICS_IMAGES,
) -> _Coding:
    """Measure a domain's mean, and if `shortcut` its principal components, on `count` images."""
    _check_domain(domain)
    sample = to_float(images[:count])
    most = min(len(sample), sample[0].size) if shortcut else np.inf
    if not 1 <= latent <= most:
        raise InputError(f"latent is {latent}; the images' count and size allow from 1 to {most}")
    amplitude = split(jnp.asarray(sample[:2000]))[0]
    coding = _Coding(
        domain, latent, np.asarray((sample if domain == "pixel" else _log(amplitude)).mean(0))
    )
    if domain == "amplitude":
        coding = coding.replace(floor=_AMPLITUDE_FLOOR)
    if not shortcut:
        return coding
    coded = map_images(coding, sample, jax.random.key(0))
    # By Parseval's theorem, an error in a log amplitude or a phase counts as much as the amplitude.
    weights = np.fft.fftshift(np.asarray(amplitude).mean(0), (0, 1)) + np.float32(_AMPLITUDE_FLOOR)
    if domain == "pixel":
        weights = np.ones_like(weights)
    elif domain == "phase":  # Its cosine and its sine.
        weights = np.tile(weights, 2)
    return coding.replace(shortcut=Shortcut.of(coded, weights, latent, seed))


def train_vae(
    images: ArrayLike,
    domain: Domain,
    recipe: Recipe = Recipe(1, 64, "adam", 0.001),
    *,
    latent: int = 512,
    kl_weight: float = 0.1,
    shortcut: bool = True,
    refine: bool = False,
    seed: int = 0,
) -> Reconstruction:
    """Train the VAE that `PRD` or `FRD` reconstructs images with.

    The loss is 5·MSE + β·KL/(3·latent), with the error taken on pixels in every domain. Unlike the
    authors' code, the VAE sees log amplitudes and the phase's cosine and sine, not raw values, and
    its upsampling is sub-pixel, not transposed. The image is the real part of the inverse FFT, not
    its magnitude.

    Args:
        images: Clean training images.
        domain: `pixel` for PRD; `amplitude` or `phase` for FRD, which keeps the other as it is.
        recipe: How to train it.
        latent: The size of the code. With `shortcut`, at most the number of images.
        kl_weight: β. The authors' code names 0.1, and trains with 0.
        shortcut: Add a fixed linear path through the latent, the images' principal components.
            After one epoch it does nearly all the work. The paper's VAE lacks it, and needs tens
            of epochs.
        refine: Then train four more convolutions, for as many epochs, to restore detail from the
            rebuilt image alone. The paper's VAE lacks them; they let a short run beat PCA.
        seed: For the first weights, the order of the images and the sampled codes.

    Returns:
        A `Transform` that rebuilds images from the mean of their code.

    Example:
        >>> vae = jaxdef.detectors.train_vae(train.pixels[:128], "pixel", latent=16)
        >>> jax.jit(vae)(jax.random.key(0), images).shape
        (16, 28, 28, 1)

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """
    images = check_images(images)
    trainer = VaeTrainer(coding_for(images, domain, latent, shortcut, seed), kl_weight)
    labels = np.zeros(len(images), np.int32)  # `fit` needs some, and these trainers ignore them.
    vae = fit(trainer, images, labels, recipe, seed)
    return (
        fit(_RefinerTrainer(vae), images, labels, Recipe(recipe.epochs, 32), seed)
        if refine
        else vae
    )
