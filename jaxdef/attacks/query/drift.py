"""Stochastic approximation with wide probes, which averages a defense's noise as it goes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.reliability import is_reliable, weigh
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import L2, Linf, clip_pixels
from jaxdef.core.traits import Traits

# The sum of the steps may pass the radius by this factor, so that a sure sign outlasts some noise.
_SLACK = 1.5
# In probes: until the steps shrink, until the tiles have halved, and between tests of the example.
_SETTLING, _REFINING, _BETWEEN_TESTS = 300, 3000, 32
# The rate of success at which the reach rests: at twice the radius or more, and within the radius.
_FAR_RATE, _NEAR_RATE = 0.5, 0.75
_REACH_STEP, _LEAST_REACH = 0.05, 0.25
# Wider probes than this many radii would wash out a start image.
_WIDEST_ON_A_START = 1.5
# With scores, probes widen until their variance is this many times that of a repeated query.
_SIGNAL_TO_NOISE, _WIDTHS = 2.5, (0.5, 4.0)


class _State(NamedTuple):
    change: Array
    """The sum of the steps, in pixels."""
    size: Array
    """A pixel's typical change at the threat's radius."""
    reach: Array
    """The search's radius over the threat's."""
    limit: Array
    """The reach at which the next start is taken."""
    starts: Array
    width: Array
    """A probe's change to a pixel, over `size`."""
    probes: Array
    mean: Array
    variance: Array
    noise: Array
    """The variance of the loss at one point."""
    last: Array
    tests: Array
    """One more than the queries of the running test of the example; 0 between tests."""
    evidence: Array


def _tiles(key: Array, shape: tuple[int, ...], probes: Array) -> Array:
    """Random signs on a shifted grid of squares. Coarse ones survive blurs, shifts and noise."""
    grid_key, sign_key = jax.random.split(key)
    scale, *shifts = jax.random.uniform(grid_key, (3,))
    finest = -jnp.minimum(probes / _REFINING, 1)
    side = jnp.floor((max(shape[:2]) / 8) ** 0.5 * 2 ** (finest + scale * (2 - finest)))
    side = jnp.maximum(side, 1).astype(jnp.int32)
    signs = jax.random.rademacher(sign_key, shape, jnp.float32)
    for axis, shift in enumerate(shifts):
        cells = (jnp.arange(shape[axis]) + (shift * side).astype(jnp.int32)) // side
        signs = jnp.take(signs, cells, axis, mode="clip")
    return signs


def _within(task: Task, change: Array, reach: Array) -> Array:
    widest = 1 if isinstance(task.threat, Linf) else jnp.inf
    threat = task.threat.replace(eps=jnp.minimum(task.threat.eps * reach, widest))
    return threat.project(task.image, clip_pixels(task.image + change))


def _noise_limit(size: Array) -> Array:
    """The reach at which noise has covered the image."""
    return jnp.maximum(1.5 / size, 2)


class _Drifting(QueryAttack):
    step_size: float = 0.06

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "step_size", low=1e-4, high=1)

    def traits(self) -> Traits:
        return (
            super()
            .traits()
            .replace(trusts_single_answers=False, geometry="with probes that move every pixel")
        )

    def init(self, key: Array, task: Task) -> _State:
        count, zero, one = jnp.array(0), jnp.array(0.0), jnp.array(1.0)
        signs = _tiles(key, task.image.shape, count)
        if isinstance(task.threat, L2):
            size = task.threat.eps / task.image.size**0.5
        else:
            size = jnp.abs(task.project(task.image + signs) - task.image).max()
        size = jnp.maximum(size, 1e-9)
        # No noise would be taken for a given class.
        limit = zero if isinstance(task.goal, Targeted) else _noise_limit(size)
        change = size / 2 * signs
        return _State(
            change, size, one, limit, count, one, count, zero, zero, zero, zero, count, count
        )

    def _amplitude(self, task: Task, state: _State) -> Array:
        # A smaller change would be rounded away.
        return jnp.maximum(state.width * state.size, 1 / 255 if task.eight_bit else 0)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        probe = self._amplitude(task, state) * _tiles(key, task.image.shape, state.probes)
        probed = task._probe_around(_within(task, state.change, state.reach), probe)
        return jnp.where(state.tests > 0, self.result(task, state), probed)

    def _step(self, task: Task, state: _State, point: Array, gain: Array) -> _State:
        """Move along the probe, by how much better than usual its answer was."""
        probe = point - task.snap(_within(task, state.change, state.reach))
        rate = self.step_size / jnp.sqrt(1 + state.probes / _SETTLING)
        change, bound = state.change + rate * gain * probe, _SLACK * state.reach
        if isinstance(task.threat, L2):
            change = _within(task, change, bound) - task.image
        else:
            change = jnp.clip(change, -bound * state.size, bound * state.size)
        due = ((state.probes + 1) % _BETWEEN_TESTS == 0) & (state.reach < 2)
        return state._replace(change=change, probes=state.probes + 1, tests=due.astype(jnp.int32))

    def done(self, task: Task, state: _State) -> Array:
        return is_reliable(state.evidence)

    def result(self, task: Task, state: _State) -> Array:
        return task.project(clip_pixels(task.image + state.change / jnp.minimum(state.reach, 1)))


def _running(average: Array, value: Array, count: Array, memory: int) -> Array:
    return average + (value - average) / jnp.minimum(count + 1, memory)


class Drift(_Drifting, saved_as="drift"):
    """A label-only attack for random defenses, which raises the chance that a fresh draw is fooled.

    Each query adds a probe as large as the change so far. The change moves a little toward a probe
    that succeeds, and away from one that fails, so no single answer matters. The search's radius
    grows at each failure and shrinks at each success, which holds it where answers are uncertain.
    It ends once a sequential test shows that its example succeeds on nearly every draw.

    With a target, or if noise is never accepted, it starts from images of other classes. Probes go
    beyond the threat's radius; the example does not.

    Args:
        queries: the most for each image.
        step_size: the first steps, as a share of their probes. Later ones shrink as 1/√t.

    Example:
        >>> noisy = jaxdef.defenses.Preprocess(jaxdef.defenses.RandomNoise(), model)
        >>> attack = jaxdef.attacks.Drift(queries=300)
        >>> outcome = jaxdef.run(attack, noisy, images, labels, jaxdef.Linf(0.3))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'boundary')

    Reference:
        The method is this library's. It builds on Robbins and Monro, "A Stochastic Approximation
        Method", 1951.
    """

    num_starts = 8

    def traits(self) -> Traits:
        return super().traits().replace(needs_start=True)

    def _on_a_start(self, task: Task, state: _State) -> Array:
        """With no target, noise and start images take turns."""
        return (state.starts % 2 == 1) | (isinstance(task.goal, Targeted) & (state.starts > 0))

    def _restart(self, task: Task, state: _State, noise: Array) -> _State:
        turn = state.starts // (1 if isinstance(task.goal, Targeted) else 2)
        start, state = task.starts[turn % self.num_starts], state._replace(starts=state.starts + 1)
        far = jnp.clip(jnp.nan_to_num(task.distance(start) / task.threat.eps), 1, 1e6)
        change, reach, limit = select(
            self._on_a_start(task, state),
            (start - task.image, far, 3 * far),
            (state.size / 2 * noise, jnp.array(1.0), _noise_limit(state.size)),
        )
        return state._replace(change=change, reach=reach, limit=limit)

    def _steer(self, task: Task, state: _State, achieved: Array, noise: Array) -> _State:
        # Near the radius a higher rate is sought, or a mixture's hardest members would be left out.
        rate = jnp.interp(state.reach, jnp.array([1.0, 2.0]), jnp.array([_NEAR_RATE, _FAR_RATE]))
        reach = jnp.maximum(state.reach * jnp.exp(_REACH_STEP * (rate - achieved)), _LEAST_REACH)
        # Noise is scaled with the reach. A start image is only cut to it.
        change = state.change * jnp.where(self._on_a_start(task, state), 1, reach / state.reach)
        state = state._replace(change=change, reach=reach)
        state = select(reach > state.limit, self._restart(task, state, noise), state)
        widest = jnp.where(self._on_a_start(task, state), _WIDEST_ON_A_START, jnp.inf)
        return state._replace(width=jnp.minimum(state.reach, widest))

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        mean = _running(state.mean, answer.achieved, state.probes, 10)
        probed = self._step(task, state, point, 2 * (answer.achieved - mean))
        noise = jnp.sign(point - _within(task, state.change, state.reach))
        probed = self._steer(task, probed._replace(mean=mean), answer.achieved, noise)
        evidence = weigh(state.evidence, answer.achieved)
        tested = state._replace(evidence=evidence, tests=(state.tests + 1) * (evidence > 0))
        return select(state.tests > 0, tested, probed)


class ScoreDrift(_Drifting, saved_as="score-drift"):
    """A score-based attack for random defenses, such as RND, whose probes outweigh the noise.

    Each query adds a probe, and the change moves along it by how far the loss lay above its running
    mean. Probes widen, from half the radius to four times it, until they move the loss more than
    the defense's noise does. It ends once a sequential test shows that its example succeeds on
    nearly every draw. Probes go beyond the threat's radius; the example does not.

    Args:
        queries: the most for each image.
        step_size: the first steps, as a share of the radius. Later ones shrink as 1/√t.

    Example:
        >>> noisy = jaxdef.defenses.Preprocess(jaxdef.defenses.RandomNoise(), model)
        >>> attack = jaxdef.attacks.ScoreDrift(queries=300)
        >>> outcome = jaxdef.run(attack, noisy, images, labels, jaxdef.Linf(0.3))
        >>> bool(outcome.success.any()), outcome.threat_model
        (True, 'score-based')

    Reference:
        The method is this library's. It builds on Spall, "A One-Measurement Form of Simultaneous
        Perturbation Stochastic Approximation", 1997.
    """

    needs_scores = True

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        loss = task.goal.loss(answer.scores)
        # A refusal without scores counts a little below the mean.
        loss = jnp.where(jnp.isfinite(loss), loss, state.mean - jnp.sqrt(state.variance))
        mean = _running(state.mean, loss, state.probes, 10)
        variance = _running(state.variance, (loss - mean) ** 2, state.probes, 50)
        gain = jnp.clip((loss - mean) / jnp.sqrt(variance + 1e-20), -2.5, 2.5)
        probed = self._step(task, state, point, gain * state.size / self._amplitude(task, state))
        probed = probed._replace(mean=mean, variance=variance)

        # A test's first two queries measure the noise.
        rounds, second = state.probes // _BETWEEN_TESTS - 1, state.tests == 2
        noise = _running(state.noise, (loss - state.last) ** 2 / 2, rounds, 10)
        width = state.width * jnp.where(state.variance < _SIGNAL_TO_NOISE * noise, 1.2, 1 / 1.2)
        tested = state._replace(noise=noise, width=jnp.clip(width, *_WIDTHS))
        evidence = weigh(state.evidence, answer.achieved)
        tests = (state.tests + 1) * ((evidence > 0) | (state.tests == 1))
        tested = select(second, tested, state)._replace(last=loss, evidence=evidence, tests=tests)
        return select(state.tests > 0, tested, probed)
