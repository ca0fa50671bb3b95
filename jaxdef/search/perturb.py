"""`perturb`: an attack as a pure function, for use inside a user's own programs.

It maps `step` over the whole batch, in one compiled loop that ends when the last image has. There
is no scheduler and no judge, and nothing runs on the host, so all of it can be traced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.black_box import mask_black_boxes
from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.adapters.search_copies import compile_hosted
from jaxdef.attacks.cascade import members
from jaxdef.attacks.query.packed import kept_to_region
from jaxdef.compiler import has_hard_steps_between_layers, until_finished
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal
from jaxdef.core.output.warnings import warn
from jaxdef.core.precision import Precision, check_precision
from jaxdef.core.pytree import as_arrays
from jaxdef.core.threats import Threat
from jaxdef.search import perturb_arguments as batch
from jaxdef.search.cascade import craft_in_turn
from jaxdef.search.compatibility import check_geometry, check_scores
from jaxdef.search.geometry import confine
from jaxdef.search.gradients import explaining_missing_gradient
from jaxdef.search.perturb_arguments import Batch
from jaxdef.search.search_copy import call_defense, in_search_precision, memory_for
from jaxdef.search.step import Job, Lane, Search, harvest_one, start_one, step_one
from jaxdef.search.user_loss import Loss, LossUse, with_loss


def with_search_copies(defense: Defense, image_shape: tuple[int, ...]) -> Defense:
    """The defense with each PyTorch or ONNX model as a JAX function of its present weights.

    A module that cannot be compiled stays as it is, with a warning.
    """
    no_images = np.zeros((0, *image_shape), np.float32)
    compiled, paths = compile_hosted(defense, call_defense, no_images)
    warn(
        f"{x.name} runs in {x.runtime}, through a host callback, because {x.reason.rstrip('.')}."
        for x in paths
        if not x.compiled
    )
    return compiled


def _each(function: Callable[..., Any], search: Search, own: list[Any], *rows: Any) -> Any:
    """Map over the images, each with its `own` leaves of the threat."""

    def one(own: list[Any], *row: Any) -> Any:
        return function(search.replace(threat=batch.with_leaves(search.threat, own)), *row)

    return jax.vmap(one)(own, *rows)


def _step(models: Search, arguments: Any, lanes: Lane) -> tuple[Lane, Array]:
    """One step of all images, in the form that `until_finished` takes."""
    rest, own, jobs = arguments
    lanes = _each(step_one, models.join(rest), own, jobs, lanes)
    return lanes, lanes.finished


def _ends_at_once(search: Search, own: list[Any], jobs: Job, lanes: Lane) -> bool:
    """Whether the attack is done after one step whatever its state, as FGSM is.

    It then needs no loop. That shows as `done` returning a constant under tracing.
    """
    known = []

    def ask(search: Search, job: Job, lane: Lane) -> None:
        with jax.ensure_compile_time_eval():
            done = search.attack.done(search.task(job), lane.state)
        known.append(not isinstance(done, jax.core.Tracer) and bool(done))

    jax.eval_shape(partial(_each, ask), search, own, jobs, lanes)
    return known[0]


def _search(
    search: Search,
    own: list[Any],
    jobs: Job,
    keys: Array,
    settled: Array,
    loss: Loss | None,
    labels: Array,
) -> Array:
    """One attack's examples. The loop does not wait for images that are `settled`."""
    use = LossUse()
    if loss:
        jobs = jobs._replace(goal=with_loss(jobs.goal, use, loss, labels))
    lanes = _each(start_one, search, own, jobs, keys)._replace(finished=settled)
    models, rest = search.split()
    once = _ends_at_once(search, own, jobs, lanes)
    lanes = until_finished(
        _step,
        models,
        (rest, own, jobs),
        lanes,
        settled,
        once=once,
        rewrite=search.rewrite,
        bfloat16=search.bfloat16,
    )
    if loss:
        use.check(search.attack)
    return _each(_example, search, own, jobs, lanes)


def _example(search: Search, job: Job, lane: Lane) -> Array:
    point, threat = harvest_one(search, job, lane).point, search.threat
    return point if threat._is_built_in else confine(threat, job.image, point, search.eight_bit)


def _fools(defense: Defense, key: Array, point: Array, goal: Goal, settled: Array) -> Array:
    """Whether the point meets its goal. A `BlackBox` is not asked about a `settled` image."""
    return settled | goal.achieved(mask_black_boxes(defense, settled)(key, point[None]).label[0])


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _perturb(
    classes: int,
    loss: Loss | None,
    eight_bit: bool,
    precision: Precision,
    attacks: list[Attack],
    defense: Defense,
    given: Batch,
) -> Array:
    """The traced part of `perturb`. An image whose values are not valid comes back as NaN."""
    attacks, defense, given = jax.lax.stop_gradient((attacks, defense, given))
    images, goals = given.pixels(), given.goals()
    search_keys, trial_keys = _keys_by_turn(given.keys(), len(attacks))
    traced = jax.jit(call_defense).trace(defense, search_keys[0][0], images[:1]).jaxpr
    rewrite = not has_hard_steps_between_layers(traced)

    def search(turn: int, settled: Array) -> tuple[Array, Array]:
        attack, keys = attacks[turn], search_keys[turn]
        searched, bfloat16 = in_search_precision(attack, defense, precision, rewrite)
        shared = Search(
            attack=attack,
            defense=searched,
            bfloat16=bfloat16,
            threat=given.threat,
            key=None,  # type: ignore[arg-type]
            stop_early=np.False_,
            stretch=np.False_,
            curve_queries=np.zeros(0, np.int32),
            num_classes=classes,
            eight_bit=eight_bit,
            mesh=None,
            rewrite=rewrite,
            memory=memory_for(attack, defense, images.shape[1:]),
        )
        jobs = Job(None, images, goals, given.draw_starts(keys, attack.num_starts))
        found = _search(shared, given.own_leaves(), jobs, keys, settled, loss, given.labels)
        return found, (found != images).any((1, 2, 3))

    def settle(turn: int, examples: Array, settled: Array) -> Array:
        return jax.vmap(partial(_fools, defense))(trial_keys[turn], examples, goals, settled)

    valid = given.valid(classes, all(x.minimal for x in attacks), eight_bit)
    examples = craft_in_turn(len(attacks), ~valid, search, settle, jnp.where)
    return jax.lax.stop_gradient(jax.vmap(jnp.where)(valid, examples, jnp.nan * images))


def _keys_by_turn(keys: Array, turns: int) -> tuple[dict[int, Array], dict[int, Array]]:
    """For each turn of a cascade, the images' keys for its search, and for the trial before it."""
    search_keys, trial_keys = {0: keys}, {}
    for turn in range(1, turns):
        # No step of an attack folds in so large a number.
        unused = jax.vmap(jax.random.fold_in, (0, None))(keys, np.uint32(2**32 - 1))
        trial_keys[turn], keys = jax.vmap(jax.random.split, out_axes=1)(unused)
        search_keys[turn] = keys
    return search_keys, trial_keys


def _sharded_as(images: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    """Call `function`, and shard its result as `images` are.

    Attacks state no shardings, so a mesh's explicit axes are left to the compiler meanwhile.
    """
    like = jax.typeof(images).sharding
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)),
    ]
    mesh = next((x for x in meshes if x.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=like.spec)
        try:
            return run(*arguments)
        except ValueError as error:
            if "should match the aval mesh" not in str(error):
                raise
            raise InputError(
                "the model or the loss closes over arrays that are sharded along explicit axes; "
                "pass the weights as jaxdef.Classifier(apply, params)"
            ) from error


def perturb(
    attack: Attack,
    model: Model,
    key: Array,
    images: ArrayLike,
    labels: ArrayLike,
    threat: Threat,
    *,
    targets: ArrayLike | None = None,
    loss: Callable[[Array, Array], Array] | None = None,
    starts: tuple[ArrayLike, ArrayLike] | None = None,
    eight_bit: bool = False,
    precision: Precision = "float32",
) -> Array:
    """Run the whole attack on a batch, as a pure JAX function.

    It works under `jit`, `vmap`, `scan`, `shard_map` and `grad`. Like `craft`, it judges nothing.
    The model sees each image as a batch of one, so pass a network in evaluation mode; an NNX or
    PyTorch module is put in that mode for you.

    One attack under the key `jax.random.fold_in(jax.random.key(seed), 1)` gives the examples of
    `craft(seed=seed)`, up to rounding. It differs from `craft` in these ways:

    - All images run at once, until the last has finished.
    - Traced values cannot be refused, so an image comes back as NaN if its pixels, label, target
      or radius would have raised an `InputError`.
    - A boundary attack's starts are chosen by their labels alone, without asking the model. With
      none of a suitable class, it may return the image.
    - It cannot check a rounded search against the model as given, so it rounds only if asked to.
    - On an accelerator, products follow `jax.default_matmul_precision`.
    - It does not warn of vanishing gradients, or of faults in your own threat.
    - Under your `jit`, an error in a `BlackBox` comes as JAX's own, which quotes it.

    For speed, call it inside your own `jit`. Outside, a plain function as the model, an NNX module
    or a `loss` is compiled at each call, since it may have changed. But your `jit` keeps the
    weights that a PyTorch module had when it was traced, so while PyTorch trains one, call this
    outside `jit`. On a CPU, `jax.lax.map` over several networks' weights is quicker than `vmap`.
    jaxdef's own CPU kernels are not used in an exported program, in one that `jit` splits over CPU
    devices, or for a model with side effects or with hard steps between its layers.

    Args:
        attack: a gradient attack, a query attack, or a `Cascade` of them. Not `Auto`.
        model: a `Defense`, a JAX function from images to logits, which may close over traced
            weights, or a Flax or PyTorch module. JAX's caches keep what a function closes over;
            `Classifier(apply, params)` avoids that, and is needed for explicitly sharded weights.
        key: image `i` draws from `jax.random.fold_in(key, i)`. Or one key for each image,
            as inside `shard_map`, where each device would count its own images from 0.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class. With a `loss`, also floats of shape (count, classes), whose
            largest entry is then the class.
        threat: its `eps` is one radius, or a vector with one for each image. For a whole threat
            for each image, stack them, so that every field has a row for each.
        targets: a wrong class to reach for each image; by default, any wrong class will do.
        loss: `loss(scores, label)` gives the number to raise for one image. With `targets`, it is
            given the target in place of the label. FGSM, BIM, PGD, MIM, APGD-CE, `Adaptive` on
            these, and Square with `targets` follow it. An attack that would ignore it is refused.
        starts: images and labels that boundary attacks may start from; by default, `images`.
        eight_bit: search on multiples of 1/255, within the radius; see `Task.snap`.
        precision: of a gradient attack's convolutions and matrix products. `auto` is float32.

    Returns:
        The examples, as float32 in [0, 1]. No gradient flows through them.

    Example:
        >>> def examples(eps):
        ...     attack, key = jaxdef.attacks.PGD(steps=3), jax.random.key(0)
        ...     return jaxdef.perturb(attack, model, key, images, labels, jaxdef.Linf(eps))
        >>> jax.jit(jax.vmap(examples))(jnp.array([0.01, 0.03])).shape
        (2, 16, 28, 28, 1)
    """
    check_precision(precision)
    if not (loss is None or callable(loss)):
        raise InputError(f"the loss is a {type(loss).__name__}; pass a function of (scores, label)")
    defense, images = as_defense(model), batch.checked_images(images)
    batch.check_attack(attack, threat)
    shape = images.shape[1:]
    threat._check_fits(shape)
    classes = count_classes(defense, shape)
    check_scores(attack, defense)
    given = Batch.of(key, images, labels, threat, targets, starts, classes, soft=loss is not None)
    if eight_bit:
        given.check_eight_bit()
    defense = with_search_copies(defense, shape)
    attacks = [
        x.map_surrogate(partial(with_search_copies, image_shape=shape)) for x in members(attack)
    ]
    warn(check_geometry(attacks, threat))
    attacks = [kept_to_region(x, threat) for x in attacks]
    if loss is not None:
        loss = partial(loss)  # A new object is traced anew: the loss may have changed since.
    run = partial(_perturb, classes, loss, eight_bit, precision)
    hosted = hosted_parts((attacks, defense))
    with explaining_missing_gradient(attacks, defense, shape), raising_host_errors(hosted):
        examples = _sharded_as(given.images, run, *as_arrays((attacks, defense, given)))
        return jax.block_until_ready(examples) if hosted else examples
