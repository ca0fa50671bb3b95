"""Choose each image's transforms and run them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdef.adapters.detached import straight_through
from jaxdef.core.defense import Transform
from jaxdef.core.errors import InputError
from jaxdef.core.policy import policy
from jaxdef.core.pytree import require_range
from jaxdef.defenses.bart.dice import POOL, Dice
from jaxdef.defenses.bart.groups import Sampler, groups_for

MIN_SIDE = 8


class Barrage(Transform, saved_as="barrage"):
    """BaRT's transform: a random sequence of random image transforms for each image.

    Each image shuffles the groups of transforms, and takes one from each of the first `count`. The
    ranges are those of the BUZZ authors' port to small images, not the paper's for ImageNet. The
    gradient is the identity (straight-through), since most transforms have no useful one.

    Args:
        count: Capped at the number of groups: 10 for colour images, 8 for grayscale.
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
    """For groups of these sizes: a transform's number for each round, and how many rounds to run.

    Transforms are numbered through all the groups in order.
    """
    order, pick, fraction = jax.random.uniform(key, (3, len(sizes)), jnp.float32)
    firsts = jnp.array([sum(sizes[:group]) for group in range(len(sizes))])
    chosen = firsts + (pick * jnp.array(sizes)).astype(jnp.int32)
    most = jnp.minimum(count, len(sizes))
    rounds = jnp.where(at_most, fraction[0] * (most + 1), most).astype(jnp.int32)
    return chosen[jnp.argsort(order)], rounds


def _run(sampler: Sampler, key: Array, pool: Array, image: Array) -> Array:
    return jnp.clip(sampler(Dice(key, pool), image), 0, 1).astype(jnp.float32)


@jax.jit  # So that the transforms are traced once, however many times batching revisits them.
def _transform_image(key: Array, image: Array, count: Array, at_most: Array) -> Array:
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
    # A vmapped switch runs every branch. That suits an accelerator; a CPU does better to take
    # the images in turn, under this vmap and any that the caller adds.
    one = jax.custom_batching.sequential_vmap(_transform_image) if sequential else _transform_image
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(images)))
    frozen = straight_through(images)
    planes = jnp.clip(frozen, 0, 1).astype(jnp.float32).transpose(0, 3, 1, 2)
    planes = jax.vmap(one, (0, 0, None, None))(keys, planes, count, at_most)
    # The bracket is exactly zero, and carries the identity gradient.
    return planes.transpose(0, 2, 3, 1) + (images - frozen)
