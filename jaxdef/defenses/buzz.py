"""BUZZ: networks behind secret transforms, which must agree (Mahmood et al.)."""

import dataclasses
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.core.defense import Transform
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images
from jaxdef.core.pytree import static
from jaxdef.core.secrecy import HoldsSecret
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.defenses.vote import Vote
from jaxdef.models.custom import Architecture
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import train

Family = Literal["affine", "offset"]

# For each number of members, the sides of their images in the paper.
SIZES = {1: (32,), 2: (32, 104), 4: (32, 48, 72, 96), 8: (32, 40, 48, 64, 72, 80, 96, 104)}


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """The (new, old) matrix that resizes one axis bicubically.

    It uses Keys's kernel with a = −0.75, aligns the corners, and repeats the edges.
    """
    positions = np.linspace(0, old - 1, new)[:, None]
    taps = np.floor(positions).astype(int) + np.arange(-1, 3)
    t = np.abs(positions - taps)
    weights = np.where(t <= 1, 1.25 * t**3 - 2.25 * t**2 + 1, -0.75 * (t**3 - 5 * t**2 + 8 * t - 4))
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


class SecretTransform(Transform, HoldsSecret, saved_as="secret-transform"):
    """BUZZ's secret: resize(X·A + b), on pixels centred at zero, without clipping.

    Make one with `SecretTransform.draw`. The BUZZ study draws its secrets from its recorded seed,
    which anyone can do again, so `jaxdef.save` and `jaxdef.load` refuse a defense that holds one.

    Example:
        >>> secret = jaxdef.defenses.SecretTransform.draw((28, 28, 1), 40)
        >>> secret(jax.random.key(0), images).shape
        (16, 40, 40, 1)

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement, C.
    """

    _matrix: np.ndarray | None
    _offset: np.ndarray
    _shape: tuple[int, int] = static()
    _from_study: bool = dataclasses.field(default=False, kw_only=True, metadata={"static": True})

    @property
    def _is_public(self) -> bool:
        return self._from_study

    def __repr__(self) -> str:
        origin = ", from a study's public seed" if self._from_study else ""
        return f"SecretTransform(to {self._shape[0]}×{self._shape[1]}{origin})"

    @classmethod
    def draw(
        cls,
        image_shape: tuple[int, ...],
        size: int,
        *,
        family: Family | None = None,
        seed: int | None = None,
    ) -> Self:
        """Draw a secret.

        Args:
            image_shape: The height, width and channels of the images that it will take.
            size: The output's side. Images larger than 32 pixels are scaled by size/32.
            family: `affine` (the paper's for Fashion-MNIST, and the default for gray images) has
                A and b from N(0, 0.1²) and resizes bicubically. `offset` (for CIFAR-10) has no A,
                b from U(−0.5, 0.5) at 35% of the positions, and resizes to the nearest pixel.
            seed: With none, the secret comes from the system's entropy.

        Returns:
            The transform.
        """
        height, width, channels = image_shape
        generator = np.random.default_rng(None if seed is None else [seed, size])
        shape = (size * max(height, 32) // 32, size * max(width, 32) // 32)
        match family or ("affine" if channels == 1 else "offset"):
            case "affine":
                matrix = generator.normal(0, 0.1, (width, width)).astype(np.float32)
                offset = generator.normal(0, 0.1, (height, width, 1))
                return cls(matrix, offset.astype(np.float32), shape)
            case "offset":
                chosen = generator.permutation(height * width) < round(0.35 * height * width)
                offset = generator.uniform(-0.5, 0.5, height * width) * chosen
                return cls(None, offset.reshape(height, width, 1).astype(np.float32), shape)
        raise InputError(f"no family of transforms is named {family!r}; use affine or offset")

    def __call__(self, key: Array, images: Array) -> Array:
        if images.shape[1:3] != self._offset.shape[:2]:
            raise InputError(
                f"the defense takes images of size {self._offset.shape[:2]}, but these have size "
                f"{images.shape[1:3]}; use data of the shape that it was trained on"
            )
        sides = list(zip(images.shape[1:3], self._shape, strict=True))
        if self._matrix is None:
            rows, columns = (np.arange(new) * old // new for old, new in sides)
            return (images + self._offset)[:, rows][:, :, columns]
        mixed = jnp.einsum("nhwc,wv->nhvc", images - 0.5, self._matrix) + self._offset
        rows, columns = (bicubic_matrix(old, new) for old, new in sides)
        return jnp.einsum("ih,nhwc,jw->nijc", rows, mixed, columns) + 0.5


def train_member(
    images: np.ndarray,
    labels: ArrayLike,
    secret: SecretTransform,
    arch: Architecture,
    recipe: Recipe,
    num_classes: int | None,
    seed: int,
) -> Preprocess:
    """Train one network behind a secret transform, and return the two together."""
    network = train(
        images, labels, arch, recipe, transform=secret, num_classes=num_classes, seed=seed
    )
    return Preprocess(secret, network)


def train_buzz(
    images: ArrayLike,
    labels: ArrayLike,
    members: int = 8,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(),
    *,
    family: Family | None = None,
    num_classes: int | None = None,
    seed: int = 0,
    secret_seed: int | None = None,
) -> Vote:
    """Train BUZZ: networks behind secret transforms, which must agree or the image is rejected.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        labels: Their classes.
        members: 1, 2, 4 or 8.
        arch: Each member's architecture, as in `jaxdef.train`. The transforms give images of 32 to
            104 pixels a side, so an NNX module must take any size.
        recipe: As in `jaxdef.train`.
        family: As in `SecretTransform.draw`.
        num_classes: As in `jaxdef.train`.
        seed: For the first weights and the order of the images.
        secret_seed: With none, the secrets come from the system's entropy.

    Returns:
        A unanimous `Vote`. `.replace(threshold=6)` loosens it, and `.replace(voters=4)` gives the
        randomised BUZZ. With one member it is Guo et al.'s defense.

    Example:
        >>> recipe = jaxdef.Recipe(1, optimizer="adam")
        >>> buzz = jaxdef.defenses.train_buzz(train.pixels, train.labels, 1, recipe=recipe)
        >>> jaxdef.predict(buzz, images).label.shape
        (16,)

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement, C.
    """
    if members not in SIZES:
        raise InputError(f"the paper defines BUZZ with 1, 2, 4 or 8 members, not {members}")
    images = check_images(images)
    trained = []
    for size in SIZES[members]:
        secret = SecretTransform.draw(images.shape[1:], size, family=family, seed=secret_seed)
        trained.append(train_member(images, labels, secret, arch, recipe, num_classes, seed + size))
    return Vote(trained)
