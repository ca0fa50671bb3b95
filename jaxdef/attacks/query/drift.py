"""Drift and ScoreDrift: query attacks for random defenses, by stochastic approximation.

Each query adds a wide random probe to the present change. The change then moves a little toward the
probes that did better than usual, so that the defense's noise averages out and no single answer
matters. Every 32 probes, the attack pauses to test its example; see `sequential_test`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.sequential_test import is_reliable, update_evidence
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.goals import Targeted
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import L2, Linf, clip_pixels
from jaxdef.core.traits import Traits

# The sum of the steps may pass the radius by this factor, so that a pixel whose sign is well
# established stays at the bound through a few noisy steps.
_SLACK = 1.5
# Numbers of probes: until the steps start to shrink, until the finest tiles have halved, and
# between tests of the example.
_SETTLING, _REFINING, _BETWEEN_TESTS = 300, 3000, 32
# `Drift` steers its reach toward these rates of success: at a reach of 2 or more, and of 1 or less.
_FAR_RATE, _NEAR_RATE = 0.5, 0.75
_REACH_STEP, _LEAST_REACH = 0.05, 0.25
# The most `width` while searching from a start image, which wider probes would wash out.
_WIDEST_ON_A_START = 1.5
# `ScoreDrift` widens its probes, within these widths, until the loss varies this many times as much
# between probes as between repeats of one query.
_SIGNAL_TO_NOISE, _WIDTHS = 2.5, (0.5, 4.0)


class _State(NamedTuple):
    change: Array
    """The sum of the steps, in pixel values."""
    size: Array
    """A pixel's typical change at the threat's radius."""
    reach: Array
    """The search's radius, as a multiple of the threat's. Only `Drift` moves it from 1."""
    limit: Array
    """The reach at which `Drift` gives up its start and takes the next."""
    starts: Array
    """How often it has done so."""
    width: Array
    """A probe's change to a pixel, as a multiple of `size`."""
    probes: Array
    """The probes made so far."""
    mean: Array
    """The running mean of the probes' successes or, with scores, of their losses."""
    variance: Array
    """The running variance of the probes' losses."""
    noise: Array
    """The variance of the loss between repeats of one query."""
    last: Array
    """The loss of the last query of a test."""
    tests: Array
    """One more than the queries of the running test of the example; 0 between tests."""
    evidence: Array
    """That of the sequential test."""


def _tiles(key: Array, shape: tuple[int, ...], probes: Array) -> Array:
    """A probe's signs: random, and constant on each square of a randomly shifted grid.

    Coarse squares survive a defense's blurs, shifts and noise. Finer ones join as `probes` grows.
    """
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
    """The image plus `change`, projected onto the threat at `reach` times its radius."""
    widest = 1 if isinstance(task.threat, Linf) else jnp.inf
    threat = task.threat.replace(eps=jnp.minimum(task.threat.eps * reach, widest))
    return threat.project(task.image, clip_pixels(task.image + change))


def _noise_limit(size: Array) -> Array:
    """The reach at which noise has covered the image."""
    return jnp.maximum(1.5 / size, 2)


class _Drifting(QueryAttack):
    """The probes and steps that both attacks share. Each defines `tell`, to rate an answer."""

    step_size: float = 0.06

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "step_size", low=1e-4, high=1)

    def traits(self) -> Traits:
        geometry = "with probes that move every pixel"
        return super().traits().replace(trusts_single_answers=False, geometry=geometry)

    def init(self, key: Array, task: Task) -> _State:
        count, zero, one = jnp.array(0), jnp.array(0.0), jnp.array(1.0)
        signs = _tiles(key, task.image.shape, count)
        if isinstance(task.threat, L2):
            size = task.threat.eps / task.image.size**0.5
        else:
            size = jnp.abs(task.project(task.image + signs) - task.image).max()
        size = jnp.maximum(size, 1e-9)
        # Noise is unlikely to reach a given target, so a limit of 0 moves straight to the starts.
        limit = zero if isinstance(task.goal, Targeted) else _noise_limit(size)
        return _State(
            change=size / 2 * signs,
            size=size,
            reach=one,
            limit=limit,
            starts=count,
            width=one,
            probes=count,
            mean=zero,
            variance=zero,
            noise=zero,
            last=zero,
            tests=count,
            evidence=count,
        )

    def _amplitude(self, task: Task, state: _State) -> Array:
        """A probe's change to a pixel: with `eight_bit`, at least one grey level."""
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
    """Update a mean of `count` values, which becomes a moving average of the last `memory`."""
    return average + (value - average) / jnp.minimum(count + 1, memory)


class Drift(_Drifting, saved_as="drift"):
    """A label-only attack for random defenses, which raises the chance that a fresh draw is fooled.

    One chance success can freeze `RayS` or `HopSkipJump` on a point that a fresh draw gets right.
    Here no single answer matters. Each query adds a probe of random tiles, as large as the change
    so far. The change moves a little toward a probe that succeeds, and away from one that fails.
    The search's radius grows at each failure and shrinks at each success, which holds it where
    answers are uncertain. With a target, or if noise is never accepted, it starts from images of
    other classes.

    Every 32 probes, Wald's sequential test asks whether the example succeeds on 99% of draws or on
    94%. The attack ends if it passes, which takes 90 successes or more. It needs a finite radius.
    Probes go beyond that radius; the example does not.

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
        """Whether it searches from a start image. With no target, noise takes every other turn."""
        return (state.starts % 2 == 1) | (isinstance(task.goal, Targeted) & (state.starts > 0))

    def _restart(self, task: Task, state: _State, noise: Array) -> _State:
        """Begin again from the next start image, or from `noise`."""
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
        """Grow the reach after a failure and shrink it after a success; restart at its limit."""
        # Seek a higher rate near the radius. At 50%, the search could settle for fooling only the
        # easier half of a defense that picks among several models.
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
        evidence = update_evidence(state.evidence, answer.achieved)
        tested = state._replace(
            evidence=evidence, tests=jnp.where(evidence > 0, state.tests + 1, 0)
        )
        return select(state.tests > 0, tested, probed)


class ScoreDrift(_Drifting, saved_as="score-drift"):
    """A score-based attack for random defenses, such as RND, whose probes outweigh the noise.

    Each query adds a probe of random tiles, and the change moves along it by how far the loss lay
    above its running mean. Probes widen, from half the radius to four times it, until they move the
    loss more than the defense's noise does.

    Every 32 probes, Wald's sequential test asks whether the example succeeds on 99% of draws or on
    94%. The attack ends if it passes, which takes 90 successes or more. It needs a finite radius.
    Probes go beyond that radius; the example does not.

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

        # A test always makes two queries of one point. Their difference measures the noise, and
        # the probes' width is adjusted to that.
        rounds, second = state.probes // _BETWEEN_TESTS - 1, state.tests == 2
        noise = _running(state.noise, (loss - state.last) ** 2 / 2, rounds, 10)
        width = state.width * jnp.where(state.variance < _SIGNAL_TO_NOISE * noise, 1.2, 1 / 1.2)
        tested = state._replace(noise=noise, width=jnp.clip(width, *_WIDTHS))
        evidence = update_evidence(state.evidence, answer.achieved)
        tests = jnp.where((evidence > 0) | (state.tests == 1), state.tests + 1, 0)
        tested = select(second, tested, state)._replace(last=loss, evidence=evidence, tests=tests)
        return select(state.tests > 0, tested, probed)
