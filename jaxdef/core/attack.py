"""The two kinds of attack, and what the engine shows them.

An attack is a state machine for one image, whose state is any pytree of arrays with fixed shapes.
The engine batches it, calls the model, counts its steps and judges its result. A `GradientAttack`
is given an `Objective` to differentiate. A `QueryAttack` never holds the model, and gets an
`Answer` for each point that it asks about.
"""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.eight_bit import onto_grid, rounded
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Goal, Targeted
from jaxdef.core.jpeg import Jpeg
from jaxdef.core.pytree import Pytree, is_built_in, require_range, static
from jaxdef.core.threats import Threat
from jaxdef.core.traits import Traits


class Task(Pytree):
    """All that an attacker is told about one image. The engine makes it.

    Args:
        image: the clean image, as (height, width, channels).
        goal: an `Untargeted` or a `Targeted`.
        threat: how far the image may move.
        starts: images whose true class would meet the goal: as many as the attack's `num_starts`.
        num_classes: of the model.
        eight_bit: whether the defense is shown only multiples of 1/255.
        codec: with `survive`, the compression that each point passes through on its way to the
            defense. It is a differentiable function of one image, which the engine applies.
        region: under a `Masked` threat, the pixels that may change, as (height, width, 1). The
            `threat` is then the one inside it. `Objective` and the methods below keep to it.

    Example:
        >>> goal = jaxdef.Untargeted(labels[0])
        >>> task = jaxdef.Task(images[0], goal, jaxdef.Linf(0.1), images[:0], num_classes=10)
        >>> round(float(task.distance(task.project(images[0] + 1))), 3)
        0.1
    """

    image: Array
    goal: Goal
    threat: Threat
    starts: Array
    num_classes: int = static()
    eight_bit: bool = static(default=False)
    codec: Jpeg | None = None
    region: Array | None = None

    def _confine(self, point: Array) -> Array:
        """The point, with the image's own pixels outside any region."""
        return point if self.region is None else jnp.where(self.region, point, self.image)

    def distance(self, point: Array) -> Array:
        """How far a point lies from the image.

        Args:
            point: an image of the same shape.

        Returns:
            The threat's distance.
        """
        return self.threat.distance(self.image, self._confine(point))

    def project(self, point: Array) -> Array:
        """Bring a point within the threat.

        Args:
            point: an image of the same shape.

        Returns:
            A point that the attacker may show.
        """
        return self._confine(self.threat.project(self.image, self._confine(point)))

    def snap(self, point: Array) -> Array:
        """What the defense is shown for a point, before any compression.

        Args:
            point: an image of the same shape.

        Returns:
            The point itself, or with `eight_bit` an 8-bit image that does not leave the radius. In
            L∞ each value is rounded. In other threats that could erase a small change, so its
            length is kept and spent on its largest values.
        """
        point = self._confine(point)
        return onto_grid(self.threat, self.image, point) if self.eight_bit else point

    def _compressed(self, point: Array) -> Array:
        """What reaches the defense of a point that has been snapped."""
        return point if self.codec is None else self.codec(point)

    def _shown(self, point: Array) -> Array:
        """The point snapped and compressed. Gradients pass through the snapping unchanged."""
        point = self._confine(point)
        if self.eight_bit:
            fixed = jax.lax.stop_gradient(point)
            point = self.snap(fixed) + (point - fixed)
        return self._compressed(point)

    @property
    def _rival_classes(self) -> int:
        """How many classes an attack could aim at: the target, or else every wrong class."""
        return 1 if isinstance(self.goal, Targeted) else self.num_classes - 1

    def _probe_around(self, point: Array, probe: Array) -> Array:
        """`point + probe`. With `eight_bit` each is rounded alone, so a small probe survives."""
        return self.snap(point) + rounded(probe) if self.eight_bit else point + probe


def finite(gradient: Array) -> Array:
    """The gradient with NaN as 0 and infinities as ±1e15, so that no step can become NaN."""
    return jnp.nan_to_num(gradient, posinf=1e15, neginf=-1e15)


class Probe(NamedTuple):
    """A gradient attack's evaluation of the defense at one point. See `Objective` for an example.

    Args:
        point: the image that was evaluated.
        achieved: whether the defense's label there meets the goal.
        scores: the defense's logits there.
        loss: the value that was differentiated.
        gradient: of the loss, with respect to the point. It is always finite.
    """

    point: Array
    achieved: Array
    scores: Array
    loss: Array
    gradient: Array


class Objective(Pytree):
    """A gradient attack's view of the defense, for one image and one step. The engine makes it.

    Args:
        task: the image, goal and threat.
        key: fresh at every step, for the attack's own draws.

    Example:
        >>> class UpTheMargin(jaxdef.attacks.FGSM):
        ...     def step(self, objective, point):
        ...         task = objective.task
        ...         probe = objective.probe(point, lambda scores: -task.goal.margin(scores))
        ...         return task.project(point + jnp.sign(probe.gradient)), probe
        >>> jaxdef.craft(UpTheMargin(), model, images, labels, jaxdef.Linf(0.1)).shape
        (16, 28, 28, 1)
    """

    task: Task
    key: Array
    _defense: Defense
    _defense_key: Array

    def verdict(self, point: Array) -> Verdict:
        """The defense's differentiable answer.

        Args:
            point: one image.

        Returns:
            Its verdict, without a batch axis.
        """
        shown = self.task._shown(point)[None]
        return jax.tree.map(lambda leaf: leaf[0], self._defense(self._defense_key, shown))

    def probe(self, point: Array, loss: Callable[[Array], Array] | None = None) -> Probe:
        """Differentiate a loss at a point.

        Args:
            point: one image.
            loss: a function of its scores; by default, the goal's loss. One that returns a vector
                gives a gradient for each entry.

        Returns:
            The scores, the loss and its gradient, and whether the goal is met.
        """

        def evaluate(x: Array) -> tuple[Array, Verdict]:
            verdict = self.verdict(x)
            return (loss or self.task.goal.loss)(verdict.scores), verdict

        value, pull_back, verdict = jax.vjp(evaluate, point, has_aux=True)
        if value.ndim:
            basis = jnp.eye(value.size, dtype=value.dtype).reshape(-1, *value.shape)
            gradient = jax.vmap(pull_back)(basis)[0].reshape(*value.shape, *point.shape)
        else:  # `jacrev` would trace the whole backward pass once more, under a `vmap` of one.
            (gradient,) = pull_back(jnp.ones_like(value))
        achieved = self.task.goal.achieved(verdict.label)
        return Probe(point, achieved, verdict.scores, value, finite(gradient))


class Answer(NamedTuple):
    """What a query attack learns from one query. See `QueryAttack` for an example.

    Args:
        achieved: whether the defense's label meets the goal.
        scores: the defense's logits. None unless the attack declares `needs_scores`.
        abstained: whether the defense refused to answer.
    """

    achieved: Array
    scores: Array | None
    abstained: Array | bool = False


class Attack(Pytree):
    """The base of `GradientAttack` and `QueryAttack`, with all that an attack declares.

    A subclass may set `norms`, `minimal`, `num_starts`, `needs_scores` and `threat_model`, and
    override `traits`, `estimate_steps` and `map_surrogate`. The engine reads nothing else, so a
    subclass's own fields may have any other name.
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    """The threats that it supports, by name. With both of these it also takes users' threats."""
    minimal: ClassVar[bool] = False
    """Whether it seeks the closest success, and so needs no finite radius."""
    num_starts: ClassVar[int] = 0
    """How many images of other classes it wants in `task.starts`."""
    needs_scores: ClassVar[bool] = False
    """Whether a query attack is given the logits in `answer.scores`."""
    _chooses_attacks: ClassVar[bool] = False
    """Whether it picks other attacks as it goes, as `Auto` does. Only `run` can carry that out."""
    # Settings are passed by keyword, since a new one in a base class would shift all positions.
    _keywords_only = True

    def __init_subclass__(cls, saved_as: str | None = None) -> None:
        for name in "traits", "estimate_steps", "map_surrogate":
            if name in inspect.get_annotations(cls):
                raise InputError(
                    f"{cls.__name__}'s field {name} would hide a method of every attack; rename it"
                )
        super().__init_subclass__(saved_as)

    @property
    def threat_model(self) -> str:
        """What the attacker is given, as tables name it. A subclass may set it to another name.

        A `boundary` attacker gets the label of each query, and a `score-based` one its scores too.
        A `white-box` attacker has the gradients, and an `adaptive` one also the defense's design.
        """
        return "white-box"

    def traits(self) -> Traits:
        """What the engine needs to know to schedule the attack and to check its results.

        To declare a trait, override this and return `super().traits().replace(...)`. It may be
        called while the attack's fields are traced, so do not branch on their values.

        Returns:
            The attack's `Traits`.
        """
        return Traits()

    def estimate_steps(self) -> int:
        """Roughly how much work one image takes, for dry runs and for budgets of work.

        Returns:
            The number of steps or queries, if the search does not stop early.
        """
        traits = self.traits()
        return int(traits.queries or traits.run_steps or 1)

    def map_surrogate(self, change: Callable[[Defense], Defense]) -> Self:
        """Let the engine optimise a model that the attack holds, as it does the defense.

        Args:
            change: takes a model, and returns a quicker one with the same answers.

        Returns:
            The attack with `change` applied to its surrogate model; by default, the attack itself.
        """
        return self

    def init(self, key: Array, task: Task) -> Any:
        """Begin a search.

        Args:
            key: for the attack's own draws.
            task: the image, goal and threat.

        Returns:
            The first state: any pytree of arrays, whose shapes stay fixed.
        """
        raise NotImplementedError

    def done(self, task: Task, state: Any) -> Array:
        """Whether to stop. The engine asks after each step.

        Args:
            task: the image, goal and threat.
            state: the search so far.

        Returns:
            Whether the search is over, as a boolean array of no axes.
        """
        raise NotImplementedError

    def result(self, task: Task, state: Any) -> Array:
        """The attack's best image so far.

        Args:
            task: the image, goal and threat.
            state: the search so far.

        Returns:
            An image, which the engine projects onto the threat.
        """
        raise NotImplementedError


class GradientAttack(Attack):
    """An attack that differentiates the defense.

    Subclass it, and define `init`, `step`, `done` and `result` for one image. Settings are fields.

    Example:
        >>> class TwoSteps(jaxdef.GradientAttack):
        ...     def init(self, key, task):
        ...         return task.image, 0
        ...     def step(self, objective, state):
        ...         task, probe = objective.task, objective.probe(state[0])
        ...         move = task.threat.eps / 2 * task.threat.ascent(probe.gradient)
        ...         return (task.project(probe.point + move), state[1] + 1), probe
        ...     def done(self, task, state):
        ...         return state[1] >= 2
        ...     def result(self, task, state):
        ...         return state[0]
        >>> bool(jaxdef.run(TwoSteps(), model, images, labels, jaxdef.Linf(0.2)).success.any())
        True
    """

    def traits(self) -> Traits:
        # A user's class, even a subclass of a built-in attack, may have gradients of its own.
        return Traits(gradient="exact" if is_built_in(type(self)) else "unknown")

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        """Probe the defense, and take one step.

        Args:
            objective: the task, a fresh key, and the way to probe the defense.
            state: the search so far.

        Returns:
            The next state, and the probe that led to it.
        """
        raise NotImplementedError


class QueryAttack(Attack):
    """An attack that only asks. It never holds the defense, and the engine counts its queries.

    Subclass it, and define `init`, `ask`, `tell` and `result` for one image. It learns only whether
    each query met the goal or was refused, unless the class sets `needs_scores = True`.

    Args:
        queries: the most queries for each image. It is a hard limit.

    Example:
        >>> class Guess(jaxdef.QueryAttack):
        ...     def init(self, key, task):
        ...         return task.image
        ...     def ask(self, key, task, best):
        ...         return task.threat.sample(key, task.image)
        ...     def tell(self, task, best, point, answer):
        ...         return jnp.where(answer.achieved, point, best)
        ...     def result(self, task, best):
        ...         return best
        >>> outcome = jaxdef.run(Guess(queries=5), model, images, labels, jaxdef.Linf(0.01))
        >>> int(outcome.queries.max())
        5
    """

    queries: int = 10_000

    def __post_init__(self) -> None:
        require_range(self, "queries", low=1, high=2**31 - 1)

    @property
    def threat_model(self) -> str:
        return "score-based" if self.needs_scores else "boundary"

    def traits(self) -> Traits:
        return Traits(
            queries=self.queries,
            needs_start=self.minimal,
            # A user's class may repeat its queries, so it gets no warning.
            trusts_single_answers=is_built_in(type(self)),
        )

    def ask(self, key: Array, task: Task, state: Any) -> Array:
        """Choose a query.

        Args:
            key: fresh for each query.
            task: the image, goal and threat.
            state: the search so far.

        Returns:
            The next image to show to the defense.
        """
        raise NotImplementedError

    def tell(self, task: Task, state: Any, point: Array, answer: Answer) -> Any:
        """Learn from a query.

        Args:
            task: the image, goal and threat.
            state: as `ask` was given it.
            point: the query, clipped to the pixel range. The defense was shown `task.snap(point)`,
                which differs only with `eight_bit` outside L∞, where rounding loses small steps.
            answer: what the defense made of it.

        Returns:
            The next state.
        """
        raise NotImplementedError

    def done(self, task: Task, state: Any) -> Array:
        return jnp.array(False)

    # An attack whose next queries do not depend on each other's answers may define the three
    # methods below. On an accelerator, the engine then asks about many points in one step.

    def _has_independent_queries(self) -> bool:
        """Whether the next two methods are defined."""
        return False

    def _independent_queries(self, state: Any) -> Array:
        """How many queries `ask` can choose from this state before it needs an answer."""
        raise NotImplementedError

    def _tell_early(self, state: Any, points: Array, answers: Answer, told: Array) -> Any:
        """Take the answers that `told` marks, as `tell` would. A step's last goes to `tell`."""
        raise NotImplementedError
