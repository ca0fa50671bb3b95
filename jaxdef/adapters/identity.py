"""Whether a user's model, attack or threat is the same as before: one rule for every kind.

A part is known by what it computes now: a fresh trace, and the values that it reads. Where a trace
calls out to code that cannot be traced, that code is read, and the answers on probe images count
too. Taking the trace also drops whatever JAX has compiled from an earlier version of the part.
"""

import random
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.adapters import Function, adopt_modules
from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.hosted import Host, Hosted, hosted_parts, raising_host_errors
from jaxdef.core.attack import Answer, Attack, GradientAttack, Objective, QueryAttack, Task
from jaxdef.core.defense import Classifier, Defense, Detector, Transform, Verdict
from jaxdef.core.goals import Goal, Untargeted
from jaxdef.core.images import to_float
from jaxdef.core.pytree import Pytree, children_of, is_built_in, nodes_of
from jaxdef.core.threats import Linf, Threat
from jaxdef.storage.behaviour import Trace, answers, call_model, refresh_parts, refreshed_trace
from jaxdef.storage.contents import UnidentifiedError, is_from
from jaxdef.storage.identity import Identity

Shape = tuple[int, ...]

_PROBE_IMAGES = 4
# For tracing an attack where the model is not known.
_USUAL_CLASSES = 10
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator


def _is_users(kind: type) -> bool:
    """Whether instances of this class run a user's code."""
    is_own_class = issubclass(kind, Pytree) and not is_built_in(kind)
    return is_own_class or issubclass(kind, Classifier | Function | Hosted)


def _runs_users_code(tree: Any) -> bool:
    return any(_is_users(type(node)) for node in nodes_of(tree))


def _is_bridge(item: Any) -> bool:
    return is_from("jaxdef.adapters.pytorch.bridge", "Bridge", item)


def _describe_calls(functions: Any) -> str:
    """For comparing two traces in one process, where a model outside JAX is called live."""

    def by_address(item: Any) -> str | None:
        if _is_bridge(item):
            return str(id(item.module))
        if isinstance(item, BlackBox):
            return str(id(item._host))
        return str(id(item)) if isinstance(item, Host) else None

    return Identity(by_address).of(functions)


def refresh_function(function: Callable[..., Any], *arguments: Any) -> Trace:
    """Trace a function anew, and drop JAX's caches if their trace of it is out of date."""
    return refreshed_trace(function, *arguments, describe=_describe_calls)


def _gradient(part: Any, key: Array, images: Array) -> Array:
    def total(x: Array) -> Array:
        outputs = jax.tree.leaves(part(key, x))
        return jnp.stack([y.sum() for y in outputs if jnp.issubdtype(y.dtype, jnp.floating)]).sum()

    return jax.grad(total)(images)


def _image_type(shape: Shape) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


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
    for bridge in filter(_is_bridge, nodes_of(part)):
        bridge.forget()
    inputs = jax.random.key(0), _image_type((1, *image_shape))
    traces = [refresh_function(call_model, part, *inputs)]
    if gradient and traces[0].has_custom_derivative:
        traces.append(refresh_function(_gradient, part, *inputs))
    if traces[0].digest and not traces[0].was_cached:
        # Work on the whole may reuse programs of its parts, alone or in an ensemble.
        refresh_parts(call_model, _inner_parts(part), *inputs)
    return traces


def _inner_parts(whole: Any) -> Iterator[Any]:
    """A user's JAX models, transforms and detectors inside `whole`."""
    for node in nodes_of(whole):
        takes_images = isinstance(node, Defense | Transform | Detector)
        if takes_images and node is not whole and _is_users(type(node)) and not hosted_parts(node):
            yield node


class _AnyModel(Defense):
    """Stands in for the model while an attack is traced."""

    weights: Array

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(images.mean((1, 2)) @ self.weights)


def _attack_once(attack: Any, task: Task, key: Array) -> Any:
    """Call each of an attack's methods."""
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
    """Call each of a threat's methods."""
    distance = threat.distance(image, point)
    moves = threat.project(image, point), threat.sample(key, image), threat.ascent(point)
    return distance, threat.allows(distance), moves


def _users_parts(tree: Any) -> Iterator[Any]:
    """A user's attacks, threats, transforms and detectors, and whole models that run their code."""
    if isinstance(tree, Defense):
        if _runs_users_code(adopted := adopt_modules(tree)):
            yield adopted
        return
    if _is_users(type(tree)):
        yield adopt_modules(tree)
    for child in children_of(tree):
        yield from _users_parts(child)


def _refresh_part(part: Any, task: Task) -> list[Trace]:
    key, shape = jax.random.key(0), task.image.shape
    if isinstance(part, Threat):
        return [refresh_function(_use_threat, part, key, task.image, task.image)]
    if isinstance(part, Attack):
        starts = _image_type((part.num_starts, *shape))
        return [refresh_function(_attack_once, part, task.replace(starts=starts), key)]
    return refresh_model(part, shape)


def _task(shape: Shape, goal: Goal, threat: Threat, classes: int, eight_bit: bool) -> Task:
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
    for part in _users_parts((attack, threat)):
        traces = _refresh_part(part, task)
        # An attack that needs its real model cannot be compared with its earlier self.
        if isinstance(part, GradientAttack | QueryAttack) and not traces[0].digest:
            jax.clear_caches()


def _outline(structure: Any) -> list[Any]:
    """jaxdef's classes in a tree, with their settings. Attacks choose their ways by these."""
    found: list[Any] = []
    if node := structure.node_data():
        kind, settings = node
        found.append([base for base in kind.__mro__ if is_built_in(base)])
        if is_built_in(kind) and not _is_users(kind):
            found.append(settings)
    return [*found, *map(_outline, structure.children())]


class Behaviour:
    """A part's identity, for a stage's key. It is equal between processes.

    Making one refreshes JAX's traces. The rest is worked out only if a key needs it.
    """

    def __init__(self, part: Any, images: np.ndarray, threat: Threat = Linf(0.1)) -> None:
        self._part, self._images = part, to_float(np.asarray(images[:_PROBE_IMAGES]))
        goal = Untargeted(np.int32(0))  # type: ignore[arg-type]
        task = _task(images.shape[1:], goal, threat, _USUAL_CLASSES, eight_bit=False)
        self._traces = _refresh_part(part, task)
        bridges = filter(_is_bridge, nodes_of(part))
        self._input_shapes = {id(bridge.module): [*bridge.known_forms()] for bridge in bridges}
        self._has_black_box = self._has_untraced_module = False

    def _stand_in(self, item: Any) -> Any:
        """What counts of an object that a trace calls out to, or None for all of it."""
        if isinstance(item, Host):
            return "host"
        self._has_black_box |= isinstance(item, BlackBox)
        # A generator need not be seeded, and another state of it only gives other draws.
        if isinstance(item, _GENERATORS) or is_from("torch", "Generator", item):
            return type(item).__name__
        if not _is_bridge(item):
            return None
        from jaxdef.adapters.pytorch.compiler import graphs_and_weights

        shapes = self._input_shapes.get(id(item.module))
        if shapes and (traced := graphs_and_weights(item, shapes, self._images)):
            return traced
        self._has_untraced_module = True
        return item.module

    def _answers(self) -> Any:
        """None if they do not repeat, as when the model draws from the system's entropy."""

        def ask() -> list[Verdict]:
            with raising_host_errors(hosted_parts(self._part)):
                return [answers(self._part, image[None]) for image in self._images]

        first, second = (Identity().of(ask()) for _ in range(2))
        return first if first == second else None

    @cached_property
    def identity(self) -> Any:
        """Values for `Identity` to hash."""
        if not (self._traces and self._traces[0].digest):
            return self._part
        leaves, structure = jax.tree.flatten(self._part)
        found = [_outline(structure), Identity().of(leaves), [x.digest for x in self._traces]]
        walk = Identity(self._stand_in)
        found.append(walk.of([trace.calls_out for trace in self._traces]))
        if walk.unidentified:
            return UnidentifiedError(walk.unidentified[0])
        has_unseen_code = walk.meets_users_code or self._has_untraced_module
        # A BlackBox's queries cost something, so its version stands for its answers.
        if has_unseen_code and isinstance(self._part, Defense) and not self._has_black_box:
            found.append(self._answers())
        return found


def behaviours_in(inputs: Any) -> list[Behaviour]:
    """Those of the users' parts among a stage's inputs, on the first images among them."""
    nodes = list(nodes_of(inputs))
    arrays = (x for x in nodes if isinstance(x, np.ndarray) and x.ndim == 4 and len(x))
    parts = list(_users_parts(inputs))
    holders = [x for x in nodes if isinstance(x, Defense | Attack)]
    weights = {id(x) for x in nodes_of(holders)}
    images = next((x for x in arrays if id(x) not in weights), None)
    if images is None:
        return []
    threat = next((x for x in nodes if isinstance(x, Threat)), Linf(0.1))
    return [Behaviour(part, images, threat) for part in {id(x): x for x in parts}.values()]
