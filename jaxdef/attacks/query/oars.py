"""OARS (Feng et al., 2023) for Square: queries that differ enough to pass a stateful defense."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.attacks.query.scores import is_better, score_loss
from jaxdef.attacks.query.square import HALVE_AFTER
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.pytree import require_range, select
from jaxdef.core.threats import clip_pixels
from jaxdef.core.traits import Traits

# The most squares in a query, and their most area together, as a multiple of the image's.
_MOST_SQUARES, _MOST_AREA = 128, 4.0


def adapt_spread(spread: Array, rejected: Array | bool, share: Array | float) -> Array:
    """Widen after a rejection and narrow after an answer, to settle where `share` are rejected."""
    return spread * jnp.exp(0.25 * (rejected - share))


class _State(NamedTuple):
    point: Array
    loss: Array
    achieved: Array
    answered: Array
    """The queries that were not rejected. Only these advance Square's schedule."""
    spread: Array
    """The area that a query's squares must have together, as a share of the image."""


class OARS(QueryAttack, saved_as="oars"):
    """Square in L∞, adapted to a defense that rejects queries which resemble earlier ones.

    Until its first rejection it repaints one square at a time. A rejected query is drawn again with
    more squares, and an answered one lets the next have a few less, so that the share of rejected
    queries settles at `rejections`.

    The paper bisects for the number of squares and their least side once, before the search. This
    adapts both throughout, as the defense's history grows, never gives up, and starts with smaller
    squares. Wide steps cannot refine an example, so it levels off before `Square` does on a bare
    network. It does not hide from a service that closes an account at its first rejection. For
    other attacks than Square, see `Blinded`.

    Args:
        queries: the most for each image, rejected ones included.
        initial_area: the first squares' share of the image; it halves on Square's schedule.
        rejections: the share of rejected queries to settle at. A higher one allows finer steps.

    Example:
        >>> guarded = jaxdef.defenses.Blacklight(model, history=100)
        >>> attack = jaxdef.attacks.OARS(queries=100)
        >>> outcome = jaxdef.run(attack, guarded, images, labels, jaxdef.Linf(0.1))
        >>> bool(outcome.abstained_queries.sum() < 0.7 * outcome.queries.sum())
        True

    Reference:
        Feng, Hooda, Mangaokar, Fawaz, Jha and Prakash, "Stateful Defenses for Machine Learning
        Models Are Not Yet Secure Against Black-box Attacks", 2023.
    """

    norms = ("linf",)
    needs_scores = True

    initial_area: float = 0.015
    rejections: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "initial_area", low=0, high=1)
        require_range(self, "rejections", low=0.01, high=0.99)

    def traits(self) -> Traits:
        return super().traits().replace(geometry="over squares of one colour")

    def init(self, key: Array, task: Task) -> _State:
        signs = jax.random.rademacher(key, task.image.shape[1:], jnp.float32)
        stripes = task.project(task.image + task.threat.eps * signs)
        return _State(stripes, jnp.array(jnp.inf), jnp.array(False), jnp.array(0), jnp.array(0.0))

    def _area(self, task: Task, state: _State) -> Array:
        """One square's share of the image, on Square's schedule. It is at least a pixel."""
        area = self.initial_area * 0.5 ** jnp.sum(state.answered > jnp.array(HALVE_AFTER))
        return jnp.maximum(area, 1 / task.image[..., 0].size)

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        height, width, channels = task.image.shape
        # Cover `spread` with as many squares as it takes, and enlarge them if there are too few.
        pixels = state.spread * height * width
        side = jnp.round(jnp.sqrt(self._area(task, state) * height * width))
        side = jnp.maximum(side, jnp.ceil(jnp.sqrt(pixels / _MOST_SQUARES)))
        side = jnp.clip(side, 1, max(1, min(height, width) - 1))
        used = jnp.arange(_MOST_SQUARES) < jnp.maximum(jnp.round(pixels / side**2), 1)

        draws = jax.random.uniform(key, (_MOST_SQUARES, 2 + channels))

        def covered(places: Array, length: int) -> Array:
            offsets = jnp.arange(length) - jnp.floor(places * (length - side + 1))[:, None]
            return ((offsets >= 0) & (offsets < side)).astype(jnp.float32)

        # Where squares overlap, the sign of their colours' sum decides.
        colours = jnp.where(used[:, None], draws[:, 2:] - 0.5, 0)
        strips = covered(draws[:, 1], width)[:, :, None] * colours[:, None]
        paint = jnp.sign(jnp.tensordot(covered(draws[:, 0], height), strips, (0, 0)))

        def repaint(paint: Array) -> Array:
            painted = task.snap(clip_pixels(task.image + task.threat.eps * paint))
            return jnp.where(paint != 0, painted, state.point)

        unchanged = jnp.abs(repaint(paint) - state.point).max() < 1e-7  # That would waste a query.
        candidate = task.project(repaint(jnp.where(unchanged, -paint, paint)))
        return jnp.where((state.answered == 0) & (state.spread == 0), state.point, candidate)

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        rejected = jnp.asarray(answer.abstained)
        loss = score_loss(task.goal, answer.scores)
        better = is_better(loss, answer.achieved, state.loss, state.achieved)
        found = state._replace(point=point, loss=loss, achieved=answer.achieved)
        # The spread is 0 until the first rejection, which sets it to one square's area.
        spread = jnp.maximum(state.spread, jnp.where(rejected, self._area(task, state), 0))
        return select(better & ~rejected, found, state)._replace(
            answered=state.answered + ~rejected,
            spread=jnp.minimum(adapt_spread(spread, rejected, self.rejections), _MOST_AREA),
        )

    def result(self, task: Task, state: _State) -> Array:
        return state.point
