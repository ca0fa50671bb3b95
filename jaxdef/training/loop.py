"""The training loop."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxdef.core.backend import compiled
from jaxdef.core.errors import InputError
from jaxdef.core.images import to_float
from jaxdef.core.progress import progress
from jaxdef.core.pytree import Pytree, as_arrays
from jaxdef.models.layers import Variables
from jaxdef.training.recipe import Recipe, optimizer, rate_at


class Learner(Pytree):
    """What to train: starting variables, a loss, and the product made from the variables."""

    def init(self, seed: int) -> Variables:
        """A dict of `params` and `batch_stats`."""
        raise NotImplementedError

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Any]:
        """The batch's loss, and the new `batch_stats`."""
        raise NotImplementedError

    def finish(self, variables: Variables) -> Any:
        raise NotImplementedError


def augment(key: Array, images: Array, shift: int, flip: bool) -> Array:
    """Move and mirror each image at random, filling the edges by reflection."""
    shift_key, flip_key = jax.random.split(key)
    if flip:
        mirrored = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    if shift:
        padded = jnp.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)), "reflect")
        corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * shift + 1)
        size = images.shape[1:]
        images = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (*at, 0), size))(padded, corners)
    return images


# One step a call: on a CPU, a convolution's gradient is several times slower inside a loop.
@partial(compiled, donate_argnums=0)
def _step(
    state: tuple[Variables, Any],
    learner: Learner,
    recipe: Recipe,
    rate: Array,
    key: Array,
    step: Array,
    batch: tuple[Array, Array],
) -> tuple[tuple[Variables, Any], Array]:
    variables, moments = state
    augment_key, loss_key = jax.random.split(jax.random.fold_in(key, step))
    inputs = augment(augment_key, batch[0], recipe.shift, recipe.flip)

    def loss(params: Variables) -> tuple[Array, Variables]:
        return learner.loss({**variables, "params": params}, loss_key, inputs, batch[1])

    (value, batch_stats), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    updates, moments = optimizer(recipe, rate).update(gradients, moments, variables["params"])
    params = optax.apply_updates(variables["params"], updates)
    return ({"params": params, "batch_stats": batch_stats}, moments), value


@compiled
def _start(variables: Variables, recipe: Recipe) -> tuple[Variables, Any]:
    return jax.tree.map(jnp.copy, variables), optimizer(recipe, 0.0).init(variables["params"])


def fit_variables(
    learner: Learner,
    variables: Variables,
    inputs: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe,
    seed: int,
) -> Variables:
    """Train onward from `variables`. uint8 inputs are read as pixels."""
    generator = np.random.default_rng(seed)
    batch_size = min(int(recipe.batch_size), len(inputs))
    steps_per_epoch = len(inputs) // batch_size
    total = int(recipe.epochs) * steps_per_epoch
    state, constants = _start(variables, recipe), as_arrays((learner, recipe))
    key = jax.random.key(seed)
    with progress("training", total) as report:
        for step in range(total):
            epoch, position = divmod(step, steps_per_epoch)
            if position == 0:
                order = generator.permutation(len(inputs))
            chosen = order[position * batch_size : (position + 1) * batch_size]
            batch = to_float(inputs[chosen]), labels[chosen]
            state, loss = _step(state, *constants, rate_at(recipe, step / total), key, step, batch)
            if step % 20 == 0 or step == total - 1:  # Reading the loss waits for the device.
                if not np.isfinite(loss):
                    raise InputError(
                        f"training diverged in epoch {epoch + 1}: the loss is {loss}; lower the "
                        f"learning rate from {recipe.learning_rate:g}"
                    )
                report(step + 1)
    return state[0]


@compiled
def finish(learner: Learner, variables: Variables) -> Any:
    return learner.finish(variables)


def fit(learner: Learner, inputs: np.ndarray, labels: np.ndarray, recipe: Recipe, seed: int) -> Any:
    """Train from scratch, and return the learner's product."""
    return finish(learner, fit_variables(learner, learner.init(seed), inputs, labels, recipe, seed))
