"""An attack as a pure function, for use inside a user's own programs."""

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
from jaxdef.adapters.black_box import muted
from jaxdef.adapters.hosted import hosted_parts, raising_host_errors
from jaxdef.adapters.pytorch.search_copies import compile_modules
from jaxdef.attacks.cascade import members
from jaxdef.compiler import has_hard_steps_between_layers, until_finished
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal
from jaxdef.core.precision import InBfloat16, Precision, check_precision
from jaxdef.core.pytree import as_arrays
from jaxdef.core.threats import Threat
from jaxdef.core.warnings import warn
from jaxdef.search import perturb_arguments as batch
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.geometry import confine
from jaxdef.search.own_loss import Loss, LossUse, with_loss
from jaxdef.search.perturb_arguments import Batch
from jaxdef.search.problem import check_gradient, check_scores
from jaxdef.search.search_model import memory_for
from jaxdef.search.step import Job, Lane, Search, harvest_one, start_one, step_one


def _answer(defense: Defense, key: Array, images: Array) -> Verdict:
    return defense(key, images)


def with_twins(defense: Defense, image_shape: tuple[int, ...]) -> Defense:
    """PyTorch modules become JAX functions of their weights as they are now."""
    twin, paths = compile_modules(defense, _answer, np.zeros((0, *image_shape), np.float32))
    warn(
        [
            f"{x.name} runs in PyTorch, through a host callback, because {x.reason.rstrip('.')}."
            for x in paths
            if not x.compiled
        ]
    )
    return twin


def _each(function: Callable[..., Any], search: Search, own: list[Any], *rows: Any) -> Any:
    """Map over the images, each with its `own` leaves of the threat."""

    def one(own: list[Any], *row: Any) -> Any:
        return function(search.replace(threat=batch.with_leaves(search.threat, own)), *row)

    return jax.vmap(one)(own, *rows)


def _step(models: Search, arguments: Any, lanes: Lane) -> tuple[Lane, Array]:
    rest, own, jobs = arguments
    lanes = _each(step_one, models.join(rest), own, jobs, lanes)
    return lanes, lanes.finished


def _ends_at_once(search: Search, own: list[Any], jobs: Job, lanes: Lane) -> bool:
    """Whether the attack is done after a step whatever its state, as FGSM is."""
    known = []

    def ask(search: Search, job: Job, lane: Lane) -> None:
        with jax.ensure_compile_time_eval():
            done = search.attack.done(search.task(job), lane.state)
        known.append(not isinstance(done, jax.core.Tracer) and bool(done))

    jax.eval_shape(partial(_each, ask), search, own, jobs, lanes)
    return known[0]


def _search(
    search: Search, own: list[Any], jobs: Job, keys: Array, settled: Array, loss: Any
) -> Array:
    """One attack's examples. The loop does not wait for images that are `settled`."""
    use = LossUse()
    if loss:
        jobs = jobs._replace(goal=with_loss(jobs.goal, use, *loss))
    lanes = _each(start_one, search, own, jobs, keys)._replace(finished=settled)
    (models, rest), once = search.split(), _ends_at_once(search, own, jobs, lanes)
    lanes = until_finished(
        _step, models, (rest, own, jobs), lanes, settled, once=once, rewrite=search.rewrite
    )
    if loss:
        use.check(search.attack)
    return _each(_example, search, own, jobs, lanes)


def _example(search: Search, job: Job, lane: Lane) -> Array:
    point, threat = harvest_one(search, job, lane).point, search.threat
    return point if threat._is_norm_ball else confine(threat, job.image, point, search.eight_bit)


def _fools(defense: Defense, key: Array, point: Array, goal: Goal, settled: Array) -> Array:
    return settled | goal.achieved(muted(defense, settled)(key, point[None]).label[0])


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
    attacks, defense, given = jax.lax.stop_gradient((attacks, defense, given))
    images, keys, goals, own = given.pixels(), given.keys(), given.goals(), given.own_leaves()
    rewrite = not has_hard_steps_between_layers(
        jax.jit(_answer).trace(defense, keys[0], images[:1]).jaxpr
    )
    no_curve, own_loss = np.zeros(0, np.int32), loss and (loss, given.labels)
    settings = np.False_, np.False_, no_curve, classes, eight_bit, None, rewrite
    valid = given.valid(classes, all(x.minimal for x in attacks), eight_bit)
    examples, settled = images, ~valid
    for turn, attack in enumerate(attacks):
        if turn:
            judge_keys, keys = jax.vmap(jax.random.split, out_axes=1)(_unused(keys))
            settled = jax.vmap(partial(_fools, defense))(judge_keys, examples, goals, settled)
        halved = precision == "bfloat16" and isinstance(attack, GradientAttack)
        model = InBfloat16(defense) if halved else defense
        memory = memory_for(attack, defense, images.shape[1:])
        search = Search(attack, model, given.threat, None, *settings, memory)  # type: ignore[arg-type]
        jobs = Job(None, images, goals, given.draw_starts(keys, attack.num_starts))
        found = _search(search, own, jobs, keys, settled, own_loss)
        # An attack that gives up returns the image, which must not replace an example.
        replaces = ~settled & (found != images).any((1, 2, 3)) if turn else valid
        examples = jax.vmap(jnp.where)(replaces, found, examples if turn else jnp.nan * images)
    return jax.lax.stop_gradient(examples)


def _unused(keys: Array) -> Array:
    """Keys that no step of an attack has drawn from."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, np.uint32(2**32 - 1))


def _sharded_as(images: Array, function: Callable[..., Array], *arguments: Any) -> Array:
    """Attacks state no shardings, so explicit axes are left to the compiler meanwhile."""
    like = jax.typeof(images).sharding
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)),
    ]
    if not (mesh := next((x for x in meshes if x.explicit_axes), None)):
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


def _with_twin_surrogate(attack: Attack, image_shape: tuple[int, ...]) -> Attack:
    if not isinstance(surrogate := getattr(attack, "surrogate", None), Defense):
        return attack
    return attack.replace(surrogate=with_twins(surrogate, image_shape))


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
    Traced values cannot be refused, so an image comes back as NaN if its pixels, label, target or
    radius would have raised an `InputError`.

    Args:
        attack: a gradient attack, a query attack, or a `Cascade` of them. Not `Auto`.
        model: a `Defense`, a JAX function from images to logits, which may close over traced
            weights, or a Flax or PyTorch module.
        key: image `i` draws from `jax.random.fold_in(key, i)`. Or one key for each image.
        images: (count, height, width, channels), as floats in [0, 1] or as uint8.
        labels: each image's class. With a `loss`, also floats of shape (count, classes), whose
            largest entry is then the class.
        threat: its `eps` is one radius, or a vector with one for each image.
        targets: a wrong class to reach for each image; by default, any wrong class will do.
        loss: `loss(scores, label)` gives the number to raise for one image. With `targets`, it is
            given the target in place of the label. An attack that would ignore it is refused.
        starts: images and labels that boundary attacks may start from; by default, `images`.
        eight_bit: search on multiples of 1/255, within the radius; see `Task.snap`.
        precision: of a gradient attack's convolutions and matrix products.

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
    classes = count_classes(defense, shape)
    check_scores(attack, defense)
    given = Batch.of(key, images, labels, threat, targets, starts, classes, soft=loss is not None)
    if eight_bit:
        given.check_eight_bit()
    defense = with_twins(defense, shape)
    attacks = [_with_twin_surrogate(x, shape) for x in members(attack)]
    warn(check_geometry(attacks, threat))
    # A new object is traced anew: like a model's function, it may have changed since its last use.
    run = partial(_perturb, classes, loss and partial(loss), eight_bit, precision)
    hosted = hosted_parts((attacks, defense))
    try:
        with raising_host_errors(hosted):
            examples = _sharded_as(given.images, run, *as_arrays((attacks, defense, given)))
            return jax.block_until_ready(examples) if hosted else examples
    except Exception as error:
        # `Adaptive` may have gradients where the model has none.
        plain = any(isinstance(x, GradientAttack) and not hasattr(x, "surrogate") for x in attacks)
        if plain and not isinstance(error, InputError):
            check_gradient(defense, shape)
        raise
