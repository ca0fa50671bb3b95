"""Makes sure that JAX runs a user's model, attack or threat as it is now, and not as it once was.

JAX reuses a trace even after a global that it read has changed. So `run`, `craft`, `judge`,
`predict` and `evaluate` first trace the user's parts afresh, down through any inner `jax.jit`. If a
trace differs from the one that JAX holds, all of JAX's caches are cleared. New weights in a
`Classifier`, in a pytree's fields or in a PyTorch module change no trace, and keep their compiled
programs. Built-in networks are not traced. `perturb` is an ordinary JAX function, and makes no such
check.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.conversion import Function, adopt_modules
from jaxdef.adapters.hosted import Host, Hosted, hosted_parts
from jaxdef.adapters.probing import call_model
from jaxdef.adapters.pytorch import is_bridge, is_wrapped_module, refresh_module
from jaxdef.core.attack import Answer, Attack, GradientAttack, Objective, QueryAttack, Task
from jaxdef.core.defense import Classifier, Defense, Detector, Transform, Verdict
from jaxdef.core.goals import Goal, Untargeted
from jaxdef.core.pytree import Pytree, children_of, is_built_in, nodes_of
from jaxdef.core.threats import Threat
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.fingerprints.stale_traces import refresh_parts, refreshed_trace
from jaxdef.storage.fingerprints.traces import Trace

Shape = tuple[int, ...]

# The number of classes to trace an attack with, where the model is not known.
_USUAL_CLASSES = 10


def is_users_class(kind: type) -> bool:
    """Whether instances of this class run a user's code."""
    is_own_class = issubclass(kind, Pytree) and not is_built_in(kind)
    return is_own_class or issubclass(kind, Classifier | Function | Hosted)


def _runs_users_code(tree: Any) -> bool:
    return any(is_users_class(type(node)) for node in nodes_of(tree))


def _describe_callbacks(functions: Any) -> str:
    """Fingerprint a trace's callbacks, for comparing two traces within one process.

    A hosted model counts by its address alone: it is called live, so an edit to it is never stale.
    """

    def by_address(item: Any) -> str | None:
        if is_bridge(item):
            return str(id(item.module))
        if isinstance(item, BlackBox):
            return str(id(item._host))
        return str(id(item)) if isinstance(item, Host) else None

    return Identity(by_address).of(functions)


def refresh_function(function: Callable[..., Any], *arguments: Any) -> Trace:
    """Trace a function anew, and drop JAX's caches if their trace of it is out of date."""
    return refreshed_trace(function, *arguments, describe=_describe_callbacks)


def _gradient(part: Any, key: Array, images: Array) -> Array:
    """Differentiate the sum of a part's outputs, so that its custom derivatives are traced."""

    def total(x: Array) -> Array:
        outputs = jax.tree.leaves(part(key, x))
        return jnp.stack([y.sum() for y in outputs if jnp.issubdtype(y.dtype, jnp.floating)]).sum()

    return jax.grad(total)(images)


def _image_type(shape: Shape) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def refresh_gradient(part: Any, image_shape: Shape) -> Trace:
    """`refresh_function` for a part's gradient. For a PyTorch module, it tries a backward pass."""
    return refresh_function(_gradient, part, jax.random.key(0), _image_type((1, *image_shape)))


def refresh_model(part: Any, image_shape: Shape, gradient: bool = True) -> list[Trace]:
    """Trace a model, transform or detector anew, and drop JAX's caches if they are out of date.

    Call it once at the start of any work on a user's part. It asks a `BlackBox` nothing.

    Args:
        part: a pytree that is called with a key and a batch of images.
        image_shape: of one image.
        gradient: whether the work may differentiate the part.

    Returns:
        The traces, of which there are none if the part runs no user's code.
    """
    part = adopt_modules(part)
    if not _runs_users_code(part):
        return []
    for bridge in filter(is_bridge, nodes_of(part)):
        refresh_module(bridge, image_shape)
    inputs = jax.random.key(0), _image_type((1, *image_shape))
    traces = [refresh_function(call_model, part, *inputs)]
    # A lone module's derivative is traced only if it stays in PyTorch, which the search copy shows.
    if gradient and traces[0].has_custom_derivative and not is_wrapped_module(part):
        traces.append(refresh_gradient(part, image_shape))
    if traces[0].digest and not traces[0].was_cached:
        # The whole is new to JAX, but it may hold stale programs of the parts, from earlier work.
        refresh_parts(call_model, _inner_parts(part), *inputs)
    return traces


def _inner_parts(whole: Any) -> Iterator[Any]:
    """A user's JAX models, transforms and detectors inside `whole`."""
    for node in nodes_of(whole):
        takes_images = isinstance(node, Defense | Transform | Detector)
        if (
            takes_images
            and node is not whole
            and is_users_class(type(node))
            and not hosted_parts(node)
        ):
            yield node


class _AnyModel(Defense):
    """Stands in for the model while an attack is traced."""

    weights: Array

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(images.mean((1, 2)) @ self.weights)


def _attack_once(attack: Any, task: Task, key: Array) -> Any:
    """Call each of an attack's methods, so that one trace covers them all."""
    state = jax.tree.map(jnp.asarray, attack.init(key, task))
    model = _AnyModel(jnp.ones((task.image.shape[-1], task.num_classes)))
    objective = Objective(task, key, model, key)
    if isinstance(attack, GradientAttack):
        state, seen = attack.step(objective, state)
    else:
        seen = attack.ask(key, task, state)
        verdict = objective.verdict(seen)
        scores = verdict.scores if attack.needs_scores else None
        answer = Answer(task.goal.achieved(verdict.label), scores, verdict.label < 0)
        state = attack.tell(task, state, seen, answer)
    return state, seen, attack.done(task, state), attack.result(task, state)


def _use_threat(threat: Threat, key: Array, image: Array, point: Array) -> Any:
    """Call each of a threat's methods, so that one trace covers them all."""
    distance = threat.distance(image, point)
    moves = threat.project(image, point), threat.sample(key, image), threat.ascent(point)
    return distance, threat.allows(distance), moves


def editable_parts(tree: Any) -> Iterator[Any]:
    """The parts of a tree that run a user's code.

    These are attacks, threats, transforms and detectors of a user's classes, and whole defenses
    that have a user's code anywhere inside.
    """
    if isinstance(tree, Defense):
        adopted = adopt_modules(tree)
        if _runs_users_code(adopted):
            yield adopted
        return
    if is_users_class(type(tree)):
        yield adopt_modules(tree)
    for child in children_of(tree):
        yield from editable_parts(child)


def _refresh_part(part: Any, task: Task) -> list[Trace]:
    """Refresh a threat, an attack or a model, and return its traces."""
    key, shape = jax.random.key(0), task.image.shape
    if isinstance(part, Threat):
        return [refresh_function(_use_threat, part, key, task.image, task.image)]
    if isinstance(part, Attack):
        starts = _image_type((part.num_starts, *shape))
        return [refresh_function(_attack_once, part, task.replace(starts=starts), key)]
    return refresh_model(part, shape)


def _task(shape: Shape, goal: Goal, threat: Threat, classes: int, eight_bit: bool) -> Task:
    """A task that holds shapes in place of images, which is enough for tracing."""
    return Task(_image_type(shape), goal, threat, _image_type((0, *shape)), classes, eight_bit)


def refresh_attack(
    attack: Attack | None,
    threat: Threat,
    image_shape: Shape,
    goals: Goal,
    num_classes: int = _USUAL_CLASSES,
    eight_bit: bool = False,
) -> None:
    """As `refresh_model`, for a user's attack or threat, and the models that an attack holds."""
    goal = jax.tree.map(lambda leaf: leaf[0], goals)
    task = _task(image_shape, goal, threat, num_classes, eight_bit)
    for part in editable_parts((attack, threat)):
        traces = _refresh_part(part, task)
        # If the attack cannot be traced without its real model, assume that it has changed.
        if isinstance(part, GradientAttack | QueryAttack) and not traces[0].digest:
            jax.clear_caches()


def refresh_any(part: Any, image_shape: Shape, threat: Threat) -> list[Trace]:
    """Refresh one of `editable_parts`, where the goal and the number of classes are not known."""
    goal = Untargeted(np.int32(0))  # type: ignore[arg-type]
    return _refresh_part(part, _task(image_shape, goal, threat, _USUAL_CLASSES, eight_bit=False))
