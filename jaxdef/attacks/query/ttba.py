"""TtBA (Wang et al., 2025): a label-only search in L2 that allows for the boundary's curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.normal_sums import with_probe, with_probes
from jaxdef.attacks.query.probes import probe_direction
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.threats import TINY, clip_pixels, unit
from jaxdef.core.traits import Traits

_START, _DESCEND, _PROBE, _BRIDGE = range(4)
# One start in this many is noise, and the others are images.
_NOISE_EVERY = 9
# A start must be this much closer than the best so far, and is measured only this finely.
_START_GAIN = 0.06
_NARROWEST, _WIDEST = 0.02, 1.2
_MAX_TRIALS = 20
# How far a unanimous vote moves the next probes, in units of their reach along any one direction.
_LIFT_RATE = 3.0


class _Bracket(NamedTuple):
    """A search for the largest number that succeeds: it doubles a guess, and then bisects."""

    low: Array
    high: Array
    trial: Array

    @classmethod
    def around(cls, guess: Array | float) -> "_Bracket":
        return cls(jnp.array(0.0), jnp.array(jnp.inf), jnp.asarray(guess, jnp.float32))

    def told(self, achieved: Array, limit: float) -> "_Bracket":
        low, high = select(achieved, (self.trial, self.high), (self.low, self.trial))
        middle = (low + jnp.minimum(high, limit)) / 2
        return _Bracket(low, high, jnp.where(jnp.isinf(high), jnp.minimum(2 * low, middle), middle))


class _State(NamedTuple):
    phase: Array
    spent: Array
    """Queries made in this phase."""
    iteration: Array
    starts_tried: Array
    found: Array
    point: Array
    """The closest success, before any rounding to 8 bits; the image until one is `found`."""
    aim: Array
    """On the bridge, the unit vector to turn toward. In a descent, the change to shrink."""
    bracket: _Bracket
    """On the bridge, of the angle turned. In a descent, of the share taken off."""
    angle: Array
    gain: Array
    """With `angle`, what the last two searches found, and so where the next begin."""
    lift: Array
    signed_sum: Array
    plain_sum: Array
    votes: Array


def _length(change: Array) -> Array:
    return jnp.linalg.norm(change.ravel())


def _enter(phase: int, state: _State, **changes: object) -> _State:
    return state._replace(phase=jnp.array(phase), spent=jnp.array(0), **changes)  # type: ignore[arg-type]


def _turned(task: Task, state: _State, angle: Array) -> Array:
    change = state.point - task.image
    return task.image + jnp.cos(angle) * change + jnp.sin(angle) * _length(change) * state.aim


class TtBA(QueryAttack, saved_as="ttba"):
    """Turns toward the boundary's estimated normal, two thirds of the way to where that fails.

    The turn keeps its distance from the image, and so spans a bridge over the boundary; from there
    it descends. Unlike the paper's, it starts from the closest of many rays toward images of other
    classes, searches coarsely around its last results, and weights its probes: toward brightness,
    the centre, and the places that it has changed already.

    Args:
        queries: the most for each image, those for a start included.
        initial_probes: iteration t makes this many probes times √t. The paper's is 30.
        probe_length: as a share of the current distance. By default it follows the last bridge,
            from 0.03 where the boundary is sharply curved to 0.2 where it is flat.
        band: how many of the lowest frequencies the probes hold, each way. By default 48, or a
            quarter of the side if that is more; so all of a small image's.

    Example:
        >>> attack = jaxdef.attacks.TtBA(queries=50)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L2())
        >>> bool(outcome.correct.mean() < (outcome.clean_prediction == labels).mean())
        True

    Reference:
        Wang, Zuo, Huang and Chen, "TtBA: Two-third Bridge Approach for Decision-Based Adversarial
        Attack", 2025.
    """

    norms = ("l2",)
    minimal = True
    num_starts = 32

    initial_probes: int = 15
    probe_length: float | None = None
    band: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_probes", low=1, high=10**6)
        require_range(self, "probe_length", low=1e-6, high=1)
        if self.band is not None and not (isinstance(self.band, int) and self.band >= 1):
            raise InputError(f"TtBA's band is {self.band!r}; it must be a whole number, at least 1")

    def traits(self) -> Traits:
        return super().traits().replace(geometry="with probes that move every pixel")

    def init(self, key: Array, task: Task) -> _State:
        zeros, zero = jnp.zeros_like(task.image), jnp.array(0)
        return _State(
            phase=jnp.array(_START),
            spent=zero,
            iteration=zero,
            starts_tried=zero,
            found=jnp.array(False),
            point=task.image,
            aim=zeros,
            bracket=_Bracket.around(0.5),
            angle=jnp.array(0.5),
            gain=jnp.array(0.1),
            lift=jnp.array(0.0),
            signed_sum=zeros,
            plain_sum=zeros,
            votes=zero,
        )

    def _probes(self, state: _State) -> Array:
        return (self.initial_probes * jnp.sqrt(jnp.maximum(state.iteration, 1))).astype(jnp.int32)

    def _probe_share(self, state: _State) -> Array:
        if self.probe_length is not None:
            return jnp.asarray(self.probe_length)
        return jnp.clip(state.angle / 3, 0.03, 0.2)

    def _all_starts(self) -> int:
        return self.num_starts * _NOISE_EVERY // (_NOISE_EVERY - 1)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        # After two probes for each value, what is left to find lies where the weights are low.
        made = 2 / 3 * self._probes(state) * jnp.maximum(state.iteration, 1)
        lean = jnp.minimum(1, 2 * task.image.size / made)
        direction = probe_direction(key, task.image, state.point, self.band, lean)
        change, root = state.point - task.image, task.image.size**0.5
        distance, tried = _length(change), state.starts_tried

        is_noise = (tried % _NOISE_EVERY == 0) | (tried >= self._all_starts())
        other = task.starts[(tried - tried // _NOISE_EVERY - 1) % self.num_starts]
        ray = jnp.where(is_noise, root / 2 * direction, other - task.image)
        reach = jnp.where(state.found, (1 - _START_GAIN) * distance, jnp.inf)
        start = task.image + ray * jnp.minimum(1, reach / jnp.maximum(_length(ray), TINY))

        length = self._probe_share(state) * distance
        if task.eight_bit:  # A shorter probe would be rounded away.
            length = jnp.maximum(length, 0.5 / 255 * root)
        outward = change / jnp.maximum(distance, TINY)
        probe = task._probe_around(state.point, length * (direction + state.lift / root * outward))

        lower = task.image + (1 - state.bracket.trial) * state.aim
        turned = _turned(task, state, state.bracket.trial)
        return jax.lax.select_n(state.phase, start, lower, probe, turned)

    def _has_independent_queries(self) -> bool:
        return type(self) is TtBA  # A subclass may choose each probe from the last answer.

    def _independent_queries(self, state: _State) -> Array:
        return jnp.where(state.phase == _PROBE, self._probes(state) - state.spent, 1)

    def _tell_early(self, state: _State, points: Array, answers: Answer, told: Array) -> _State:
        return with_probes(state, points, answers, told)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        state = state._replace(spent=state.spent + 1)
        outcomes = (
            self._after_start(task, state, point, answer.achieved),
            self._after_descent(task, state, answer.achieved),
            self._after_probe(task, state, point, answer.achieved),
            self._after_bridge(task, state, answer.achieved),
        )
        new = jax.tree.map(lambda *cases: jax.lax.select_n(state.phase, *cases), *outcomes)

        # A small budget is not all spent on starts.
        wanted = jnp.minimum(self._all_starts(), 2 + self.queries // 20)
        chosen = (new.phase == _START) & new.found & (new.starts_tried >= wanted)
        finely = {"aim": new.point - task.image, "bracket": _Bracket.around(_START_GAIN / 2)}
        return select(chosen, _enter(_DESCEND, new, iteration=jnp.array(1), **finely), new)

    def _after_start(self, task: Task, state: _State, point: Array, achieved: Array) -> _State:
        state = state._replace(starts_tried=state.starts_tried + 1)
        bracket = _Bracket.around(jnp.where(state.found, 2 * _START_GAIN, 0.5))
        landed = _enter(_DESCEND, state, point=point, aim=point - task.image, bracket=bracket)
        return select(achieved, landed._replace(found=jnp.array(True)), state)

    def _after_descent(self, task: Task, state: _State, achieved: Array) -> _State:
        lower = clip_pixels(task.image + (1 - state.bracket.trial) * state.aim)
        low, high, _ = bracket = state.bracket.told(achieved, limit=1.0)
        state = state._replace(point=jnp.where(achieved, lower, state.point), bracket=bracket)

        # The probes must straddle the boundary, and a flat one gives a gain of about angle² / 9.
        fine = jnp.minimum(2 * self._probe_share(state) / task.image.size**0.5, state.angle**2 / 32)
        tolerance = jnp.where(state.iteration == 0, _START_GAIN, fine)
        ended = (high - low <= tolerance * (1 - low)) | (state.spent >= _MAX_TRIALS)
        zeros, gain = jnp.zeros_like(lower), jnp.clip(low, fine, 0.5)
        probing = _enter(_PROBE, state, signed_sum=zeros, plain_sum=zeros, votes=jnp.array(0))
        after = select(state.iteration == 0, _enter(_START, state), probing._replace(gain=gain))
        return select(ended, after, state)

    def _after_probe(self, task: Task, state: _State, point: Array, achieved: Array) -> _State:
        state = with_probe(state, jnp.where(achieved, 1, -1), point - state.point)
        mean_vote = state.votes / self._probes(state)
        # Centring the answers lowers the variance, unless they all agree.
        centre = jnp.where(jnp.abs(state.votes) < self._probes(state), mean_vote, 0)
        normal = state.signed_sum - centre * state.plain_sum
        # A value that sits with the image's at an end of the range can leave it only one way.
        blocked = (state.point == task.image) & (task.image == jnp.where(normal > 0, 1, 0))
        normal, change = jnp.where(blocked, 0, normal), state.point - task.image
        along = jnp.vdot(normal, change) / jnp.maximum(jnp.vdot(change, change), TINY)
        turning = _enter(
            _BRIDGE,
            state,
            aim=unit(normal - along * change),
            bracket=_Bracket.around(state.angle),
            # Curvature and clipping tilt the votes much as they did in the last iteration.
            lift=state.lift - _LIFT_RATE * mean_vote,
        )
        return select(state.spent >= self._probes(state), turning, state)

    def _after_bridge(self, task: Task, state: _State, achieved: Array) -> _State:
        low, high, _ = bracket = state.bracket.told(achieved, limit=jnp.pi / 2)
        ended = (high <= 1.5 * low) | (high < _NARROWEST / 2) | (low >= _WIDEST)
        angle = jnp.clip((low + high) / 2, _NARROWEST, _WIDEST)
        descending = _enter(
            _DESCEND,
            state,
            iteration=state.iteration + 1,
            aim=clip_pixels(_turned(task, state, 2 / 3 * angle)) - task.image,
            bracket=_Bracket.around(state.gain),
            angle=angle,
        )
        return select(ended, descending, state._replace(bracket=bracket))

    def result(self, task: Task, state: _State) -> Array:
        if task.eight_bit:
            return state.point
        # A point this near the boundary could flip with float32 rounding on another device.
        return state.point + 1e-4 * (state.point - task.image)
