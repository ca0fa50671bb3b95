"""TtBA (Wang et al., 2025): a label-only search in L2 that allows for the boundary's curvature."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.boundary_walk import (
    PROBE,
    BoundaryWalk,
    add_probe,
    past_boundary,
    select_phase,
)
from jaxdef.attacks.query.ttba_probes import probe_direction
from jaxdef.core.attack import Answer, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, select, static
from jaxdef.core.threats import TINY, clip_pixels, unit

# The phases: try start images, descend toward the image until the boundary, probe for its normal,
# and search for the width of the paper's "bridge": the angle through which the change can turn
# toward the normal, at a constant length, before it fails.
_START, _DESCEND, _PROBE, _BRIDGE = 0, 1, PROBE, 3
# One start in this many is noise, and the others are images.
_NOISE_EVERY = 9
# A start must be this much closer than the best so far, and is measured only this finely.
_START_GAIN = 0.06
# The range of a bridge's angle, in radians.
_NARROWEST, _WIDEST = 0.02, 1.2
# The most queries in one descent.
_MAX_TRIALS = 20
# How much a unanimous vote changes `_State.lift`.
_LIFT_RATE = 3.0


class _Bracket(NamedTuple):
    """A search for the largest number that succeeds: it doubles a guess, and then bisects."""

    low: Array
    high: Array
    trial: Array

    @classmethod
    def around(cls, guess: Array | float) -> "_Bracket":
        return cls(jnp.array(0.0), jnp.array(jnp.inf), jnp.asarray(guess, jnp.float32))

    def after(self, achieved: Array, limit: float) -> "_Bracket":
        """The bracket once its trial has been answered. No trial goes beyond `limit`."""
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
    """The last bridge's angle, where the next search for one begins."""
    gain: Array
    """The share of the distance that the last descent took off, where the next begins."""
    lift: Array
    """How far outward the probes are centred, in units of a probe's spread along one direction."""
    signed_sum: Array
    """With the next two fields, the estimate of the normal; see `boundary_walk`."""
    plain_sum: Array
    votes: Array


def _length(change: Array) -> Array:
    return jnp.linalg.norm(change.ravel())


def _enter(phase: int, state: _State, **changes: object) -> _State:
    """The state at the beginning of a phase."""
    return state._replace(phase=jnp.array(phase), spent=jnp.array(0), **changes)  # type: ignore[arg-type]


def _turned(task: Task, state: _State, angle: Array) -> Array:
    """The point after turning the change toward `state.aim`, keeping its length."""
    change = state.point - task.image
    return task.image + jnp.cos(angle) * change + jnp.sin(angle) * _length(change) * state.aim


class TtBA(BoundaryWalk, saved_as="ttba"):
    """TtBA, the strongest attack here in L2 that needs only labels. It is minimal.

    It estimates the boundary's normal from random probes, and turns toward that at a constant
    distance from the image until the attack fails. The paper calls this arc a bridge. From two
    thirds of the way across, it descends toward the image. It differs from the authors' code
    (BUPTAIOC/TtBA) as follows:

    - It starts from the closest of up to 4 noise images and 32 images of other classes. One query
      rejects a start. Each image in flight holds those 32, which is 19 MB at 224 × 224.
    - Probes are weighted toward brightness, the centre, and the places changed so far. The weights
      fade after two probes for each value of the image.
    - The probes' votes are centred, and a lopsided vote moves the next probes toward the boundary.
    - Every query lies in [0, 1]. The authors' probes may leave that range.
    - Each search begins at its last result, and is only as fine as the probes need.
    - It always turns by two thirds of an angle. The authors mix two vectors, and go up to nine
      tenths of a narrow bridge.

    On an accelerator it may be asked many probes in one step, as `HopSkipJump` is.

    Args:
        queries: the most for each image, those for a start included.
        initial_probes: iteration t makes this many probes times √t. The paper's is 30.
        probe_length: a probe's length, as a share of the current distance. By default it is a third
            of the last bridge's angle, from 0.03 where the boundary is sharply curved to 0.2 where
            it is flat. The authors' length is fixed.
        band: how many of the lowest DCT frequencies the probes hold, each way. By default 48, or a
            quarter of the side if that is more, so that a small image keeps all.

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
        """A probe's length, as a share of the current distance."""
        if self.probe_length is not None:
            return jnp.asarray(self.probe_length)
        return jnp.clip(state.angle / 3, 0.03, 0.2)

    def _all_starts(self) -> int:
        """The number of starts to try: the images, and the noise between them."""
        return self.num_starts * _NOISE_EVERY // (_NOISE_EVERY - 1)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        # Fade the probes' weights after two probes for each value of the image, since what is left
        # to find then lies where the weights are low. `made` is about the probes so far.
        made = 2 / 3 * self._probes(state) * jnp.maximum(state.iteration, 1)
        weighting = jnp.minimum(1, 2 * task.image.size / made)
        direction = probe_direction(key, task.image, state.point, self.band, weighting)
        change, root = state.point - task.image, task.image.size**0.5
        distance, tried = _length(change), state.starts_tried

        # A start is cut to just under the best distance, so that one query rejects it.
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

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        state = state._replace(spent=state.spent + 1)
        outcomes = (
            self._after_start(task, state, point, answer.achieved),
            self._after_descent(task, state, answer.achieved),
            self._after_probe(task, state, point, answer.achieved),
            self._after_bridge(task, state, answer.achieved),
        )
        new = select_phase(state.phase, outcomes)

        # Once enough starts are tried, descend from the closest. A small budget tries fewer.
        wanted = jnp.minimum(self._all_starts(), 2 + self.queries // 20)
        chosen = (new.phase == _START) & new.found & (new.starts_tried >= wanted)
        descending = _enter(
            _DESCEND,
            new,
            iteration=jnp.array(1),
            aim=new.point - task.image,
            bracket=_Bracket.around(_START_GAIN / 2),
        )
        return select(chosen, descending, new)

    def _after_start(self, task: Task, state: _State, point: Array, achieved: Array) -> _State:
        """Descend from a start that succeeds, to measure how close its ray comes."""
        state = state._replace(starts_tried=state.starts_tried + 1)
        bracket = _Bracket.around(jnp.where(state.found, 2 * _START_GAIN, 0.5))
        landed = _enter(_DESCEND, state, point=point, aim=point - task.image, bracket=bracket)
        return select(achieved, landed._replace(found=jnp.array(True)), state)

    def _after_descent(self, task: Task, state: _State, achieved: Array) -> _State:
        """Narrow the descent. At its end, try more starts in iteration 0, and later probe."""
        lower = clip_pixels(task.image + (1 - state.bracket.trial) * state.aim)
        bracket = state.bracket.after(achieved, limit=1.0)
        low, high = bracket.low, bracket.high
        state = state._replace(point=jnp.where(achieved, lower, state.point), bracket=bracket)

        # End near enough to the boundary for the probes to straddle it, and finely enough to see
        # the gain of one iteration, which on a flat boundary is about angle² / 9.
        fine = jnp.minimum(2 * self._probe_share(state) / task.image.size**0.5, state.angle**2 / 32)
        tolerance = jnp.where(state.iteration == 0, _START_GAIN, fine)
        ended = (high - low <= tolerance * (1 - low)) | (state.spent >= _MAX_TRIALS)
        zeros, gain = jnp.zeros_like(lower), jnp.clip(low, fine, 0.5)
        probing = _enter(_PROBE, state, signed_sum=zeros, plain_sum=zeros, votes=jnp.array(0))
        after = select(state.iteration == 0, _enter(_START, state), probing._replace(gain=gain))
        return select(ended, after, state)

    def _after_probe(self, task: Task, state: _State, point: Array, achieved: Array) -> _State:
        """Count the vote. After the last, aim at the part of the normal across the change."""
        state = add_probe(state, jnp.where(achieved, 1, -1), point - state.point)
        mean_vote = state.votes / self._probes(state)
        normal = self._normal(state)
        # Drop the values that the normal would push out of the pixel range.
        blocked = (state.point == task.image) & (task.image == jnp.where(normal > 0, 1, 0))
        normal, change = jnp.where(blocked, 0, normal), state.point - task.image
        along = jnp.vdot(normal, change) / jnp.maximum(jnp.vdot(change, change), TINY)
        turning = _enter(
            _BRIDGE,
            state,
            aim=unit(normal - along * change),
            bracket=_Bracket.around(state.angle),
            # Curvature and clipping bias the votes alike in each iteration, so offset the bias.
            lift=state.lift - _LIFT_RATE * mean_vote,
        )
        return select(state.spent >= self._probes(state), turning, state)

    def _after_bridge(self, task: Task, state: _State, achieved: Array) -> _State:
        """Narrow the bridge's angle. Once it is known roughly, descend from two thirds of it."""
        bracket = state.bracket.after(achieved, limit=jnp.pi / 2)
        low, high = bracket.low, bracket.high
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
        return past_boundary(task, state.point)
