"""The training loop, which every network in jaxdef goes through.

`fit` runs one compiled step for each batch, with the batch split over the devices. An epoch drops
its last, partial batch. Inside a stage the state is saved after each epoch, so a stopped run
resumes with the same result. Training ends with an error if the loss diverges.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.compiler import run_training_step
from jaxdef.core.images import to_float
from jaxdef.core.output.progress import progress
from jaxdef.core.precision import with_products_in
from jaxdef.core.pytree import Pytree, as_arrays
from jaxdef.core.runtime import hosts
from jaxdef.core.runtime.backend import compiled
from jaxdef.core.runtime.devices import ROWS, WHOLE, constrain, explaining_oom, mesh_of, place
from jaxdef.core.runtime.programs import make_room_for
from jaxdef.models.layers import Variables
from jaxdef.storage.cache.journal import Journal
from jaxdef.training.divergence import LossWatch
from jaxdef.training.recipe import Recipe, lookahead_rate_at, optimizer, rate_at

_BATCH_SETTING = "the recipe's batch_size"
# Reading the losses waits for the device, so it is done only after this many steps.
_STEPS_BETWEEN_READS = 20

State = tuple[Variables, Any, Variables | None]
"""The variables, the optimiser's moments, and lookahead's slow variables."""


class Trainer(Pytree):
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
        """What training returns, such as a `Network`, made from the final variables."""
        raise NotImplementedError


def augment(
    key: Array, images: Array, shift: int, flip: bool, mirrored: Array | None = None
) -> Array:
    """Move and mirror each image at random, filling the edges by reflection.

    `mirrored` says which images to mirror, in place of a random choice.
    """
    if not (shift or flip):
        return images
    shift_key, flip_key = jax.random.split(key)
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * shift + 1)
    rows, columns = (
        jnp.pad(jnp.arange(size), shift, "reflect")[corners[:, [axis]] + jnp.arange(size)]
        for axis, size in enumerate(images.shape[1:3])
    )
    if flip:
        if mirrored is None:
            mirrored = jax.random.bernoulli(flip_key, shape=(len(images),))
        columns = jnp.where(mirrored[:, None], images.shape[2] - 1 - columns, columns)
    return jax.vmap(lambda x, down, across: x[down[:, None], across])(images, rows, columns)


def _differentiate(precision: str, weights: tuple[Variables, Trainer], *arguments: Array) -> Any:
    """`((loss, batch_stats), gradients)` for the key, inputs and labels in `arguments`."""
    variables, trainer = weights

    def loss(params: Variables) -> tuple[Array, Variables]:
        return trainer.loss({**variables, "params": params}, *arguments)

    chosen = partial(with_products_in, "bfloat16", loss) if precision == "bfloat16" else loss
    return jax.value_and_grad(chosen, has_aux=True)(variables["params"])


def _lookahead_average(rate: Array, slow: Array, fast: Array) -> Array:
    """Move a slow weight part of the way to the fast one. Counters and keys are just copied."""
    if not jnp.issubdtype(fast.dtype, jnp.floating):
        return fast
    return (slow + rate * (fast - slow)).astype(fast.dtype)


# Each call takes one step, since on a CPU a convolution's gradient is far slower inside a loop.
@partial(compiled, static_argnums=0, donate_argnums=1)
def _step(
    mesh: Mesh | None,
    state: State,
    trainer: Trainer,
    recipe: Recipe,
    rates: tuple[Array, Array],
    key: Array,
    step: Array,
    batch: tuple[Array, Array, Array | None],
) -> tuple[State, Array]:
    """Take one step, and return the new state and the loss.

    `rates` are the learning rate and lookahead's rate. `batch` is the images, their labels, and
    which of them to mirror if that is not random.
    """
    variables, moments, slow = state
    rate, lookahead_rate = rates
    augment_key, loss_key = jax.random.split(jax.random.fold_in(key, step))
    # XLA shards the step as the batch is sharded, so BatchNorm still sees all of it.
    images, labels, mirrored = constrain(batch, mesh, ROWS)
    inputs = augment(augment_key, images, recipe.shift, recipe.flip, mirrored)
    differentiate = partial(_differentiate, recipe.precision)
    if mesh is None:  # XLA cannot shard the kernels of jaxdef's compiler.
        differentiate = partial(run_training_step, differentiate)
    # JAX's own default is TF32 on a GPU, and bfloat16 on a TPU.
    with jax.default_matmul_precision("highest" if recipe.precision == "float32" else "high"):
        (value, stats), gradients = differentiate((variables, trainer), loss_key, inputs, labels)
        updates, moments = optimizer(recipe, rate).update(gradients, moments, variables["params"])
    variables = {"params": optax.apply_updates(variables["params"], updates), "batch_stats": stats}
    if recipe.lookahead:
        slow = jax.tree.map(partial(_lookahead_average, lookahead_rate), slow, variables)
        variables = optax.tree.where(lookahead_rate > 0, slow, variables)
    return constrain(((variables, moments, slow), value), mesh, WHOLE)


@compiled
def _start(variables: Variables, recipe: Recipe) -> State:
    """The first state. It copies the variables, since each step donates its state's buffers."""
    fast, slow = jax.tree.map(jnp.copy, (variables, variables if recipe.lookahead else None))
    return fast, optimizer(recipe, 0.0).init(variables["params"]), slow


def fit_variables(
    trainer: Trainer,
    variables: Variables,
    inputs: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe,
    seed: int,
) -> Variables:
    """Train onward from `variables`. uint8 inputs are read as pixels."""
    make_room_for((trainer, variables), inputs.shape[1:])
    everything = trainer, variables, inputs, labels, recipe, seed
    together = hosts.share_work(everything)  # Whether several processes train this one network.
    hosted, mesh = hosted_parts(trainer), None
    if not hosted:  # A model outside JAX runs through callbacks, on one device.
        mesh = mesh_of(jax.devices() if together else jax.local_devices())
    journal, key = Journal(everything), jax.random.key(seed)
    state, epochs_done, watch = _start(variables, recipe), 0, LossWatch()
    saved = hosts.from_first(journal.state) if together else journal.state()
    if saved:
        form = jax.tree.structure((state, epochs_done, watch))
        state, epochs_done, watch = jax.tree.unflatten(form, saved)
    state, constants = place((state, as_arrays((trainer, recipe))), mesh, WHOLE)

    generator = np.random.default_rng(seed)
    # With `alternate`, an image is mirrored in the epochs of its own parity.
    parities = generator.integers(2, size=len(inputs)) if recipe.alternate else None
    size, epochs = min(int(recipe.batch_size), len(inputs)), int(recipe.epochs)
    steps = len(inputs) // size
    total = epochs * steps
    layout = WHOLE if mesh and size % mesh.size else ROWS
    with progress("training", total) as report, explaining_oom(size, _BATCH_SETTING):
        for epoch in range(epochs):
            # Finished epochs draw their order too, so that resuming changes no later one.
            order = generator.permutation(len(inputs))
            if epoch < epochs_done:
                continue
            losses = []
            for step, chosen in enumerate(order[: steps * size].reshape(steps, -1), epoch * steps):
                mirrored = None if parities is None else parities[chosen] == epoch % 2
                batch = place((to_float(inputs[chosen]), labels[chosen], mirrored), mesh, layout)
                rates = rate_at(recipe, step / total), lookahead_rate_at(step, total)
                with raising_host_errors(hosted):
                    state, loss = _step(mesh, state, *constants, rates, key, step, batch)
                    losses.append(jax.block_until_ready(loss) if hosted else loss)
                if len(losses) == _STEPS_BETWEEN_READS or step + 1 == (epoch + 1) * steps:
                    watch, losses = watch.updated(jax.device_get(losses)), []
                    watch.check(epoch + 1, recipe.learning_rate, at_end=step + 1 == total)
                    report(step + 1)
            if hosts.is_first() or not together:
                journal.offer((state, epoch + 1, watch), at_end=True)
    return jax.device_get(state[0])


@compiled
def finish(trainer: Trainer, variables: Variables) -> Any:
    """`trainer.finish`, as one compiled program."""
    return trainer.finish(variables)


def fit(trainer: Trainer, inputs: np.ndarray, labels: np.ndarray, recipe: Recipe, seed: int) -> Any:
    """Train from scratch, and return the trainer's product."""
    return finish(trainer, fit_variables(trainer, trainer.init(seed), inputs, labels, recipe, seed))
