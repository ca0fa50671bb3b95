"""Sparse PGD (Zhong et al., 2024) in L0, followed by swaps of pixels that its gradient guides."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.gradient.rivals import ANY_CLASS, Rivals, loss_toward
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.attacks.sparse_moves import far_corners, free_pixels, linear_gain, log_uniform, scaled
from jaxdef.core.attack import GradientAttack, Objective, Probe, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.sparse_threats import changed_pixels, largest
from jaxdef.core.traits import Traits

# While it descends: a colour's step, and the share of a pixel's summed gains that each step keeps.
_COLOUR_STEP, _GAIN_DECAY = 0.25, 0.85
# Each step's softness is drawn within this factor of the usual one.
_SOFTNESS_SPREAD = 3.0
# At first, a point that gives up this share of the run's gain is accepted one time in e.
_TEMPERATURE = 0.05
# This share of the moves leave less to chance, and some almost nothing.
_GREEDIER = 0.25
# The shares of swaps that ignore the gradient's colours, and of values that go against them.
_BLIND_COLOURS, _FLIPPED = 0.2, 0.1
# Each refusal of a pixel lowers the logarithm of its odds by this much, which fades at this rate.
_REFUSAL_COST, _REFUSAL_DECAY = 0.5, 0.99
# The least weight of a pixel that might enter, and of one that might stay, beside the greatest.
_LEAST_GAIN, _LEAST_HOLD = 1e-3, 0.1


class _Held(NamedTuple):
    """The point that a run's swaps start from."""

    point: Array
    loss: Array
    gradient: Array


class _Run(NamedTuple):
    point: Array
    """The next to probe."""
    step: Array
    rival: Array
    clean_loss: Array
    held: _Held
    colours: Array
    """For every pixel, the colour that descent would give it."""
    gains: Array
    """For every pixel, the fading sum of what that colour would gain."""
    refusals: Array
    """For every pixel, the fading count of refused swaps that brought it in."""


class _State(NamedTuple):
    run: _Run
    runs_done: Array
    rivals: Rivals


def _is_opening(run: _Run) -> Array:
    """Whether this is the very first move, which goes straight to a linear model's optimum."""
    return (run.step == 0) & (run.rival == ANY_CLASS)


def _recoloured(draws: Draws, held: _Held, changed: Array) -> Array:
    """The held point, with some of the values that its gradient most disagrees with turned over."""
    wanted = (held.gradient > 0).astype(jnp.float32)
    regret = changed[..., None] * held.gradient * (wanted - held.point)
    bar = draws.uniform() * jnp.sqrt(draws.uniform(*regret.shape))
    return jnp.where(regret > bar * regret.max(), wanted, held.point)


class SparsePGD(GradientAttack, saved_as="sparse-pgd"):
    """A gradient attack in L0: sparse PGD, and then a search that swaps pixels.

    A run begins as sparse PGD does. It keeps a colour and a score for every pixel, shows the `eps`
    pixels of highest score, and moves all colours and scores by the gradient. That lasts `eps`
    steps, or half of the run if that is less.

    One pixel's change is too large for a gradient to predict well, so the rest of the run departs
    from the paper and tests each move. It swaps a few pixels for others, drawn by the gain that
    the gradient promises, or turns over some colours. A move is kept if it raises the loss, and
    early in a run also if it loses little. Gradients come from softened ReLUs, as in `Anneal`.

    The first run climbs the goal's loss, and each later one the lead of a class that came near.

    Args:
        steps: gradient steps in each run.
        runs: each starts afresh.
        softness: a ReLU's usual width, as a share of its layer's root mean square. It fades over a
            run, and 0 keeps the exact gradient.

    Example:
        >>> attack = jaxdef.attacks.SparsePGD(steps=20, runs=1)
        >>> outcome = jaxdef.run(attack, model, images, labels, jaxdef.L0(20))
        >>> bool(outcome.success.any()), bool(outcome.distance.max() <= 20)
        (True, True)

    Reference:
        Zhong, Huang and Liu, "Towards Efficient Training and Evaluation of Robust Models against
        l0 Bounded Adversarial Perturbations", 2024.
    """

    norms = ("l0",)

    steps: int = 100
    runs: int = 10
    softness: float = 0.6

    def __post_init__(self) -> None:
        require_range(self, "steps", low=2)
        require_range(self, "runs", low=1)
        require_range(self, "softness", low=0)

    def traits(self) -> Traits:
        return super().traits().replace(run_steps=self.steps, geometry="over sets of pixels")

    def estimate_steps(self) -> int:
        return int(self.runs * self.steps)

    def _fresh(self, colours: Array, task: Task, rival: Array) -> _Run:
        image, zero = task.image, jnp.array(0.0)
        blank = jnp.zeros(image.shape[:2])
        held = _Held(image, zero, jnp.zeros_like(image))
        return _Run(image, jnp.array(0), rival, zero, held, colours, blank, blank)

    def init(self, key: Array, task: Task) -> _State:
        run = self._fresh(far_corners(Draws(key), task.image), task, jnp.array(ANY_CLASS))
        return _State(run, jnp.array(0), Rivals.start(task))

    def _descends(self, task: Task, run: _Run) -> Array:
        return run.step < jnp.minimum(task.threat.eps, self.steps // 2)

    def _learn(self, task: Task, run: _Run, probe: Probe, draw: Array) -> tuple[_Run, Array]:
        """Take in a probe of the run's point. Also return whether that point is now held."""
        image, gradient = task.image, scaled(probe.gradient)
        clean_loss = jnp.where(run.step == 0, probe.loss, run.clean_loss)
        heat = jnp.where(self._descends(task, run), 0, _TEMPERATURE * (1 - run.step / self.steps))
        bar = run.held.loss + heat * jnp.abs(run.held.loss - clean_loss) * jnp.log(draw)
        accepted = (run.step <= 1) | (probe.loss > bar) | jnp.isnan(bar)
        held = select(accepted, _Held(run.point, probe.loss, gradient), run.held)
        refused = changed_pixels(image, run.point) & ~changed_pixels(image, held.point)
        colour_step = jnp.where(_is_opening(run), 1, _COLOUR_STEP)
        colours = jnp.clip(run.colours + colour_step * jnp.sign(gradient), 0, 1)
        return run._replace(
            clean_loss=clean_loss,
            held=held,
            colours=colours,
            gains=_GAIN_DECAY * run.gains + scaled((gradient * (colours - image)).sum(-1)),
            refusals=_REFUSAL_DECAY * run.refusals + refused,
        ), accepted

    def _propose(self, draws: Draws, task: Task, run: _Run, accepted: Array, far: Array) -> Array:
        """The next point: the pixels that stay, and others up to the radius."""
        image, count, held = task.image, task.threat.eps, run.held
        size, recolours, is_blind, chance = draws.uniform(4)
        chance = jnp.where(_is_opening(run), 1e-4, jnp.minimum(chance / _GREEDIER, 1))
        noise = chance * draws.gumbel(*image.shape[:2])
        changed, descends = changed_pixels(image, held.point), self._descends(task, run)

        # Half of the moves after an accepted one turn colours over, if any would change.
        recoloured = _recoloured(draws, held, changed)
        recolours = accepted & (recolours < 0.5) & (recoloured != held.point).any()
        swaps = jnp.where(recolours, 0, log_uniform(size, count / 2 * (1 - run.step / self.steps)))
        hold = jnp.maximum(scaled((held.gradient * (held.point - image)).sum(-1)), 0) + _LEAST_HOLD
        stay = largest(changed * hold * jnp.exp(-noise), count - swaps) & ~descends

        is_blind = is_blind < _BLIND_COLOURS
        flipped = draws.uniform(*image.shape) < chance * _FLIPPED
        colours = jnp.where(is_blind, far, (held.gradient > 0) ^ flipped)
        blind_gain = jnp.abs(held.gradient * (far - image))
        gain = scaled(jnp.where(is_blind, blind_gain, linear_gain(image, held.gradient)).sum(-1))
        # Halving the noise draws pixels by the square of their gain.
        odds = ~changed * (gain + _LEAST_GAIN) * jnp.exp((noise - _REFUSAL_COST * run.refusals) / 2)
        scores = (jnp.maximum(scaled(run.gains), 0) + _LEAST_GAIN) * jnp.exp(noise / 10)
        enter = largest(free_pixels(task) * jnp.where(descends, scores, odds), count - stay.sum())

        point = jnp.where(stay[..., None], jnp.where(recolours, recoloured, held.point), image)
        return jnp.where(enter[..., None], jnp.where(descends, run.colours, colours), point)

    def step(self, objective: Objective, state: _State) -> tuple[_State, Probe]:
        task, run, draws = objective.task, state.run, Draws(objective.key)
        spread, acceptance = draws.uniform(2)
        fade = 1 - 0.9 * run.step / self.steps
        width = self.softness * fade * _SOFTNESS_SPREAD ** (2 * spread - 1)
        soft = objective.replace(_defense=SoftReLUs(objective._defense, Softness(width, width)))
        probe = soft.probe(run.point, loss_toward(task, run.rival))

        far = far_corners(draws, task.image)
        run, accepted = self._learn(task, run, probe, acceptance)
        point = self._propose(draws, task, run, accepted, far)
        run, rivals = run._replace(point=point, step=run.step + 1), state.rivals.after(task, probe)
        rival, visited = rivals.choose(task)
        again = _State(self._fresh(far, task, rival), state.runs_done + 1, visited)
        return select(run.step >= self.steps, again, _State(run, state.runs_done, rivals)), probe

    def done(self, task: Task, state: _State) -> Array:
        return state.runs_done >= self.runs

    def result(self, task: Task, state: _State) -> Array:
        return state.rivals.strongest
