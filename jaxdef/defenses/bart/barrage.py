"""BaRT's transform: choosing each image's random sequence of transforms, and running it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdef.adapters.detached import straight_through
from jaxdef.core.defense import Transform
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range
from jaxdef.core.runtime.policy import policy
from jaxdef.defenses.bart.dice import POOL, Dice
from jaxdef.defenses.bart.groups import Sampler, groups_for

MIN_SIDE = 8


class Barrage(Transform, saved_as="barrage"):
    """BaRT's transform: a random sequence of random image transforms for each image.

    Each image shuffles the groups below, takes one transform at random from each of the first
    `count`, and is clipped to [0, 1] after each. Its draws depend on the key and on its place in
    the batch, not on the batch's size. Images have 1 or 3 channels, and sides of at least 8.

    The gradient is the identity (straight-through), since most transforms have no useful one. So a
    gradient attack on BaRT is BPDA, and does not follow the pixels that a swirl or a zoom moves.

    Below, h is the image's side, and † marks a coin toss between treating the channels together
    and treating each by itself. Grayscale images omit groups 7 and 9.

    1. Precision: round to multiples of 1/s, for s from 8 to 200 †.
    2. JPEG, at quality 55 to 95.
    3. Swirl, with strength 0.01 to 2, any centre, and radius (10 to 200)·h/256.
    4. Noise: Gaussian or speckle, with variance 0.01; Poisson †; or salt, pepper or both, on 5% of
       the values.
    5. Fourier: for each channel draw k from 0 to 0.95, and zero the spectrum's rows and columns
       from kh to (1 − k)h. Half of the time, spare each of those coefficients with probability k.
       Scale all by 0.98 to 1.02.
    6. Zoom: crop (10 to 50)·h/256 from each side, or carve that many seams on one or both axes,
       and resize back.
    7. Colour space: offsets of up to (0.05, 0.25, 0.25) in HSV, 0.05 in XYZ, (5, 2, 2) in LAB or
       (0.05, 0.02, 0.02) in YUV.
    8. Contrast: equalisation with 40 to 256 bins; CLAHE with tiles of h/10 to h/6 and a clip of
       0.01 to 0.04 †; or a stretch between the percentiles 1 to 4 and 96 to 99 †.
    9. Grey: a random mix of the channels; that mix blended back, keeping at least 0.2 of the
       original; two channels replaced by their mix; or one moved 0.1 to 0.9 toward the other two.
    10. Denoise: Gaussian blur with σ 0.1 to 3 †; a median of radius 2 to 5 †; a mean of radius 2
        to 3 †; a bilateral mean of radius 2 to 20, within 5 to 20 levels; Chambolle's method with
        weight 0.05 to 0.25 †; Haar shrinkage, soft or hard, in RGB or YCbCr, with or without cycle
        spinning; or non-local means with patch 5 to 7, distance 6 to 11, and 0.6 to 1.15 times
        the estimated noise as its strength †.

    These ranges are those of the BUZZ authors' port to small images (MetaMain/BewareAdvML), not the
    paper's for ImageNet. Unlike in that port, per-channel precision changes every channel and not
    only the last; the random Fourier mask takes effect; both ends of each integer range and of each
    group are as likely as the rest; Chambolle's method and non-local means never treat the channels
    as a third spatial axis; and grayscale images get soft as well as hard shrinkage.

    On a CPU the images run one after another, each through only its own transforms. An accelerator
    computes every transform for the whole batch, and selects. Both draw the same parameters, and
    agree to rounding error except where that tips a quantiser such as JPEG's. A program that holds
    a `Barrage` takes several seconds longer to compile, but all settings share one program.

    Args:
        count: The transforms that each image gets. It is capped at the number of groups: 10 for
            colour images, and 8 for grayscale.
        at_most: Draw each image's count uniformly from 0 to the capped `count`. Use this in
            training, as `jaxdef.train(images, labels, transform=Barrage(4, at_most=True))`.

    Example:
        >>> bart = jaxdef.defenses.Preprocess(jaxdef.defenses.Barrage(4), model)
        >>> jax.eval_shape(bart, jax.random.key(0), images).label.shape
        (16,)

    Reference:
        Raff et al., "Barrage of Random Transforms for Adversarially Robust Defense", 2019.
    """

    count: int
    at_most: bool = False

    def __post_init__(self) -> None:
        require_range(self, "count", low=0)

    def __call__(self, key: Array, images: Array) -> Array:
        shape = jnp.shape(images)
        if len(shape) != 4 or shape[3] not in (1, 3) or min(shape[1:3]) < MIN_SIDE:
            raise InputError(
                f"BaRT got images of shape {shape}; pass (count, height, width, channels) with "
                f"1 or 3 channels and sides of at least {MIN_SIDE}"
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"BaRT got images of type {images.dtype}; pass floats in [0, 1]")
        in_turn = not policy().stacks_members
        return _transform_batch(key, images, self.count, self.at_most, sequential=in_turn)


def plan(key: Array, sizes: list[int], count: ArrayLike, at_most: ArrayLike) -> tuple[Array, Array]:
    """Draw one image's transforms, from groups of these sizes.

    The result is a transform's number for each round, counted through all the groups in order, and
    how many of those rounds to run.
    """
    order, pick, fraction = jax.random.uniform(key, (3, len(sizes)), jnp.float32)
    firsts = jnp.array([sum(sizes[:group]) for group in range(len(sizes))])
    chosen = firsts + (pick * jnp.array(sizes)).astype(jnp.int32)
    most = jnp.minimum(count, len(sizes))
    rounds = jnp.where(at_most, fraction[0] * (most + 1), most).astype(jnp.int32)
    return chosen[jnp.argsort(order)], rounds


def _run(sampler: Sampler, key: Array, pool: Array, image: Array) -> Array:
    """Apply one random transform, and clip the result."""
    return jnp.clip(sampler(Dice(key, pool), image), 0, 1).astype(jnp.float32)


@jax.jit  # So that the transforms are traced once, however many times batching revisits them.
def _transform_image(key: Array, image: Array, count: Array, at_most: Array) -> Array:
    """Draw and apply the transforms of one image, which has its channels first."""
    groups = groups_for(len(image))
    branches = [functools.partial(_run, sampler) for group in groups for sampler in group]
    keys = jax.random.split(key, len(groups) + 2)
    chosen, rounds = plan(keys[-1], [len(group) for group in groups], count, at_most)
    pools = jax.random.uniform(keys[-2], (len(groups), POOL), jnp.float32)

    def one_round(index: Array, image: Array) -> Array:
        return lax.switch(chosen[index], branches, keys[index], pools[index], image)

    # Accelerators' default precision would move pixels across the quantisers' steps.
    with jax.default_matmul_precision("highest"):
        return lax.fori_loop(0, rounds, one_round, image)


@functools.partial(jax.jit, static_argnames="sequential")
def _transform_batch(
    key: Array, images: Array, count: Array, at_most: Array, sequential: bool
) -> Array:
    """Transform NHWC images, each under its own key, with a straight-through gradient."""
    # A vmapped switch runs every branch. That suits an accelerator; a CPU does better to take
    # the images in turn, under this vmap and any that the caller adds.
    one = jax.custom_batching.sequential_vmap(_transform_image) if sequential else _transform_image
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(images)))
    frozen = straight_through(images)
    planes = jnp.clip(frozen, 0, 1).astype(jnp.float32).transpose(0, 3, 1, 2)
    planes = jax.vmap(one, (0, 0, None, None))(keys, planes, count, at_most)
    # `images - frozen` is exactly zero, and gives the result the identity as its gradient.
    return planes.transpose(0, 2, 3, 1) + (images - frozen)
