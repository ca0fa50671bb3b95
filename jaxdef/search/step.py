"""One image's search, as pure functions: `start_one`, `step_one` and `harvest_one`.

They wrap the attack's own state machine. They ask the defense on a query attack's behalf, count its
queries, and remember the closest success. `lane` and `perturb` map them over a batch.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxdef.adapters.black_box import mask_black_boxes
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.attack import Answer, Attack, GradientAttack, Objective, QueryAttack, Task
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.eight_bit import reaches_grid, rounds_each_value
from jaxdef.core.goals import Goal
from jaxdef.core.jpeg import Jpeg
from jaxdef.core.masked import region_of, unmasked
from jaxdef.core.pytree import Pytree, select, static
from jaxdef.core.runtime.policy import policy
from jaxdef.core.stateful import Memory, with_memory
from jaxdef.core.threats import TINY, Threat, clip_pixels

# A guess at the largest batch that leaves an accelerator idle. A step that can make only one query,
# as in a bisection, wastes the rest of its points, so all lanes together stay within this.
_IDLE_POINTS, _IDLE_VALUES = 256, 1 << 21


class Search(Pytree):
    """What all lanes share."""

    attack: Attack
    defense: Defense
    threat: Threat
    key: Array
    stop_early: Any
    """Finish at the first success within the radius."""
    stretch: Any
    """Push results out to the radius: a random defense's closest success is a chance draw."""
    curve_queries: Any
    """The query counts at which the closest success so far is recorded."""
    num_classes: int = static()
    eight_bit: bool = static()
    mesh: Mesh | None = static()
    rewrite: bool = static()
    """Whether the compiler may rewrite the model."""
    memory: Memory = ()
    """The defense's state for a new attacker; empty if it keeps none, or is not queried."""
    bfloat16: bool = static(default=False)
    """Whether the compiler uses its bfloat16 kernels."""
    codec: Jpeg | None = None
    """The compression between each point and the defense."""

    def split(self) -> tuple["Search", "Search"]:
        """Its models, whose weights the compiler prepares, and all the rest.

        Each of the two has None where the other has a value.
        """

        def keep(models: bool) -> Search:
            return jax.tree.map(
                lambda x: x if _is_model(x) == models else None, self, is_leaf=_is_model
            )

        return keep(True), keep(False)

    def join(self, rest: "Search") -> "Search":
        """Undo `split`."""

        def either(model: Any, other: Any) -> Any:
            return other if model is None else model

        return jax.tree.map(either, self, rest, is_leaf=lambda x: x is None or _is_model(x))

    def task(self, job: "Job") -> Task:
        threat, region = unmasked(self.threat), region_of(self.threat)
        shared = self.num_classes, self.eight_bit, self.codec, region
        return Task(job.image, job.goal, threat, job.starts, *shared)


def _is_model(node: Any) -> bool:
    return isinstance(node, Defense)


class Job(NamedTuple):
    """The image in a lane."""

    number: Any
    """Its place in the whole data, which its random key follows from."""
    image: Any
    goal: Goal
    starts: Any


class Lane(NamedTuple):
    """One image's search so far."""

    state: Any
    """The attack's own."""
    memory: Memory
    """A stateful defense's state for this attacker."""
    key_data: Array
    """The image's key, as plain numbers that the journal can save."""
    steps: Array
    """For a query attack, its queries."""
    finished: Array
    closest: Array
    """The closest point that met the goal, even beyond the radius.

    If none has, it is a gradient attack's point of least margin, and else the image.
    """
    closest_distance: Array
    """Infinite until a point has met the goal."""
    curve: Array
    """The closest distance at each of the search's `curve_queries`."""
    had_gradient: Array
    """Whether any step's gradient was non-zero."""
    abstained_queries: Array
    closest_scores: Array
    """A gradient attack's scores at `closest`, or NaN before its first step. Else it is empty."""


class Found(NamedTuple):
    """What a finished lane hands to the judge. The last six fields are the lane's."""

    point: Any
    """The attack's result, within the threat."""
    fallback: Any
    """The lane's `closest`, which is a success only if the threat allows `closest_distance`."""
    steps: Any
    closest_distance: Any
    curve: Any
    had_gradient: Any
    abstained_queries: Any
    closest_scores: Any


def start_one(search: Search, job: Job, key: Array) -> Lane:
    """A new search. The attack's `init` draws from 0 folded into `key`."""
    classes = search.num_classes if isinstance(search.attack, GradientAttack) else 0
    lane = Lane(
        state=search.attack.init(jax.random.fold_in(key, 0), search.task(job)),
        memory=search.memory,
        key_data=jax.random.key_data(key),
        steps=jnp.array(0),
        finished=jnp.array(False),
        closest=job.image,
        closest_distance=jnp.array(jnp.inf),
        curve=jnp.full(len(search.curve_queries), jnp.inf),
        had_gradient=jnp.array(False),
        abstained_queries=jnp.array(0),
        closest_scores=jnp.full(classes, jnp.nan, jnp.float32),
    )
    # Strip weak types, to avoid a retrace after the first step.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), lane)


def _objective(search: Search, task: Task, lane: Lane, number: Array, idle: Array) -> Objective:
    """The keys and the defense for the step or query of this number.

    A `BlackBox` is not asked on behalf of an `idle` lane.
    """
    fold = partial(jax.random.fold_in, jax.random.wrap_key_data(lane.key_data))
    attack_key, defense_key = jax.vmap(fold)(2 * number + jnp.arange(2))
    return Objective(task, attack_key, mask_black_boxes(search.defense, idle), defense_key)


def _ask(attack: QueryAttack, objective: Objective, state: Any) -> tuple[Array, Array]:
    """The query as the attack is told of it, and as the defense is shown it."""
    task = objective.task
    shown = task.snap(query := clip_pixels(attack.ask(objective.key, task, state)))
    return shown if rounds_each_value(task.threat) else query, shown


def _answer(
    attack: QueryAttack, objective: Objective, point: Array, memory: Memory = ()
) -> tuple[Memory, Answer]:
    """Ask the defense about one point, and pass on only what the attack has declared it needs."""
    task, defense, key = objective.task, objective._defense, objective._defense_key
    point = task._compressed(point)
    if not (memory or attack.needs_scores):
        label = defense._label_of(key, point)
        return memory, Answer(task.goal.achieved(label), None, label == ABSTAIN)
    if memory:
        memory, verdicts = with_memory(defense, key, memory, point[None])
    else:
        verdicts = defense(key, point[None])
    verdict = jax.tree.map(lambda leaf: leaf[0], verdicts)
    scores = verdict.scores if attack.needs_scores else None
    return memory, Answer(task.goal.achieved(verdict.label), scores, verdict.label == ABSTAIN)


def _vmap_width(job: Job) -> int:
    """The size of the `vmap` that is tracing this job's step."""
    sizes = [1]
    same = jax.custom_batching.custom_vmap(lambda x: x)

    @same.def_vmap
    def note(size: int, mapped: list[bool], x: Array) -> tuple[Array, bool]:
        sizes.append(size)
        return x, mapped[0]

    same(job.image)
    return sizes[-1]


def _points_a_step(search: Search, job: Job) -> int:
    """How many queries one step may make at once, to fill an accelerator that has few lanes."""
    attack, most = search.attack, policy().probes_at_once
    if most == 1 or not (isinstance(attack, QueryAttack) and attack._has_independent_queries()):
        return 1
    # Such a model is not on the device, and may take no more than the user's batch size.
    if hosted_parts(search.defense):
        return 1
    if search.memory:  # Each answer depends on the queries before it.
        return 1
    room = min(_IDLE_POINTS, _IDLE_VALUES // job.image.size)
    return max(min(most, room // _vmap_width(job)), 1)


def _ask_many(
    search: Search, task: Task, lane: Lane, width: int
) -> tuple[Lane, tuple[Array, Array], Answer]:
    """Make up to `width` independent queries at once, and record all but the last in the lane.

    The last is returned as (query, point shown) with its answer, for the attack's usual `tell`.
    """
    attack, rows = search.attack, jnp.arange(width)
    assert isinstance(attack, QueryAttack)
    numbers = lane.steps + 1 + rows
    objective = partial(_objective, search, task, lane)
    ask = jax.vmap(lambda n: _ask(attack, objective(n, lane.finished), lane.state))
    queries, points = ask(numbers)
    distances = jax.vmap(task.distance)(points)

    # Nothing is asked beyond a point that could end the search, so every query made is counted.
    ends = (rows + 1 >= attack._independent_queries(lane.state)) | (numbers >= attack.queries)
    ends |= search.stop_early & jax.vmap(task.threat.allows)(distances)
    last = ends.at[-1].set(True).argmax()
    _, answers = jax.vmap(lambda n, idle, point: _answer(attack, objective(n, idle), point))(
        numbers, lane.finished | (rows > last), points
    )

    early = rows < last
    distances = jnp.where(early & answers.achieved & ~jnp.isnan(distances), distances, jnp.inf)
    nearest, within = distances.argmin(), numbers <= search.curve_queries[:, None]
    closest, distance = select(
        distances[nearest] < lane.closest_distance,
        (points[nearest], distances[nearest]),
        (lane.closest, lane.closest_distance),
    )
    lane = lane._replace(
        state=attack._tell_early(lane.state, queries, answers, early),
        steps=lane.steps + last,
        closest=closest,
        closest_distance=distance,
        curve=jnp.minimum(lane.curve, jnp.where(within, distances, jnp.inf).min(1)),
        abstained_queries=lane.abstained_queries + (early & answers.abstained).sum(),
    )
    return lane, (queries[last], points[last]), jax.tree.map(lambda leaf: leaf[last], answers)


def _query_step(search: Search, job: Job, lane: Lane) -> tuple[Lane, Array, Array]:
    """Ask, and tell the attack. Return the lane, the last point shown, and whether it succeeded."""
    attack, task = search.attack, search.task(job)
    assert isinstance(attack, QueryAttack)
    memory, width = lane.memory, _points_a_step(search, job)
    if width > 1:
        lane, (query, point), answer = _ask_many(search, task, lane, width)
    else:
        objective = _objective(search, task, lane, lane.steps + 1, lane.finished)
        query, point = _ask(attack, objective, lane.state)
        memory, answer = _answer(attack, objective, point, memory)
    lane = lane._replace(
        state=attack.tell(task, lane.state, query, answer),
        memory=memory,
        finished=lane.steps + 1 >= attack.queries,
        abstained_queries=lane.abstained_queries + answer.abstained,
    )
    return lane, point, answer.achieved


def _gradient_step(search: Search, job: Job, lane: Lane) -> tuple[Lane, Array, Array]:
    """Let the attack step. Return the lane, the point that it probed, and whether it succeeded."""
    attack, task = search.attack, search.task(job)
    assert isinstance(attack, GradientAttack)
    objective = _objective(search, task, lane, lane.steps + 1, lane.finished)
    state, probe = attack.step(objective, lane.state)
    point = task.snap(probe.point)
    achieved = probe.achieved & (point == clip_pixels(point)).all()
    had_gradient = lane.had_gradient | probe.gradient.any()
    lane = lane._replace(state=state, had_gradient=had_gradient)
    return _with_scores(task, lane, point, achieved, probe.scores), point, achieved


def _with_scores(task: Task, lane: Lane, point: Array, achieved: Array, scores: Any) -> Lane:
    """Record the scores of a closer success, or until there is one, of a smaller margin."""
    if jnp.shape(scores) != lane.closest_scores.shape:  # A user's attack may make its own `Probe`.
        return lane
    scores, least = jnp.asarray(scores, jnp.float32), task.goal.margin(lane.closest_scores)
    is_nearer = (lane.steps == 0) | (task.goal.margin(scores) < least)
    is_closest = jnp.where(
        achieved,
        task.distance(point) < lane.closest_distance,
        is_nearer & jnp.isinf(lane.closest_distance),
    )
    closest, scores = select(is_closest, (point, scores), (lane.closest, lane.closest_scores))
    return lane._replace(closest=closest, closest_scores=scores)


def step_one(search: Search, job: Job, before: Lane) -> Lane:
    """Take one step, record any closer success, and see whether the search is over.

    A lane that had already finished comes back unchanged.
    """
    task = search.task(job)
    take_step = _query_step if isinstance(search.attack, QueryAttack) else _gradient_step
    lane, point, achieved = take_step(search, job, before)

    steps, distance = lane.steps + 1, task.distance(point)
    closer = achieved & (distance < lane.closest_distance)
    closest, distance = select(closer, (point, distance), (lane.closest, lane.closest_distance))
    curve = jnp.where(search.curve_queries >= steps, distance, lane.curve)
    broken = search.stop_early & task.threat.allows(distance)
    stepped = lane._replace(
        steps=steps,
        finished=broken | lane.finished | search.attack.done(task, lane.state),
        closest=closest,
        closest_distance=distance,
        curve=curve,
    )
    # Exclude the defense's state from `select`, to avoid a copy at each step. A finished lane never
    # reads it again.
    kept = select(before.finished, before._replace(memory=()), stepped._replace(memory=()))
    return kept._replace(memory=lane.memory)


def harvest_one(search: Search, job: Job, lane: Lane) -> Found:
    """The attack's result, made safe to judge: finite, within the threat, and 8-bit if asked."""
    task = search.task(job)
    point = clip_pixels(search.attack.result(task, lane.state))
    point = jnp.where(jnp.isfinite(point).all(), point, task.image)
    distance = task.distance(point)
    stretched = task.image + (point - task.image) * (task.threat.eps / (distance + TINY))
    point = jnp.where(search.stretch, clip_pixels(stretched), point)
    point = task.snap(
        jnp.where(task.threat.allows(task.distance(point)), point, task.project(point))
    )
    if task.eight_bit:  # A small radius around an image that is not 8-bit may hold none that is.
        point = jnp.where(reaches_grid(task.threat, task.image), point, task.image)
    succeeded = task.threat.allows(lane.closest_distance)
    return Found(
        point=jnp.where(succeeded & search.stop_early, lane.closest, point),
        fallback=lane.closest,
        steps=lane.steps,
        closest_distance=lane.closest_distance,
        curve=lane.curve,
        had_gradient=lane.had_gradient,
        abstained_queries=lane.abstained_queries,
        closest_scores=lane.closest_scores,
    )
