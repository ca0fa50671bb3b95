"""CG-Attack (Feng et al., 2022): a search in the latent space of a flow trained on surrogates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.attacks.query import cmaes
from jaxdef.attacks.query.scores import is_better
from jaxdef.core.attack import Answer, QueryAttack, Task
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, require_range, select, static
from jaxdef.core.threats import clip_pixels
from jaxdef.core.traits import Traits


def _latent_shapes(task: Task) -> Any:
    from jaxdef.models.glow import latent_shapes  # Here, so that other attacks start without Flax.

    return latent_shapes(task.image.shape)


class Flow(Pytree, saved_as="flow"):
    """A conditional Glow that turns latents and an image into a change; `train_flow` makes it.

    A call returns the changes and the log-determinants of the map.
    """

    params: dict[str, Any]
    image_shape: tuple[int, ...] = static()
    steps: int = static()
    width: int = static()

    def __call__(self, latents: list[Array], images: Array) -> tuple[Array, Array]:
        from jaxdef.models.glow import Glow

        if images.shape[1:] != self.image_shape:
            raise InputError(
                f"the flow takes images of shape {self.image_shape}, but these have shape "
                f"{images.shape[1:]}; train one on data of that shape"
            )
        return Glow(self.steps, self.width).apply({"params": self.params}, latents, images)  # type: ignore[return-value]


class _State(NamedTuple):
    strategy: cmaes.Strategy
    started: Array
    """False for the first query, which is at z = 0 and is no sample of CMA-ES."""
    best: Array
    best_loss: Array
    achieved: Array


class CGAttack(QueryAttack, saved_as="cg"):
    """CG-Attack: a score-based search in L∞, guided by a flow that was trained on surrogate models.

    It queries x + ε·sign flow(z | x): first at z = 0, and then as CMA-ES moves the top latent. The
    flow and its other latents stay fixed. `evaluate` trains the flow on `--sources`, with the first
    15,000 training images. It differs from the paper as follows:

    - CMA-ES has a diagonal covariance. Over 768 dimensions, a full one hardly moves within 10,000
      queries.
    - The flow is smaller by default, its steps share one network of the image, and it has no DCT.
    - Its training weighs the density far more than the authors' script does, without which the
      search could not move it.

    Args:
        queries: the most for each image.
        flow: the result of `jaxdef.train_flow`.
        sigma: the search's first step size, in standard deviations of the latent.
        population: CMA-ES's queries in each generation.

    Example:
        See `jaxdef.train_flow`, whose result is passed as `flow`.

        >>> jaxdef.attacks.CGAttack(queries=500).threat_model
        'score-based'

    Reference:
        Feng, Wu, Fan, Liu, Li and Xia, "Boosting Black-Box Attack with Partially Transferred
        Conditional Adversarial Distribution", 2022.
    """

    norms = ("linf",)
    needs_scores = True

    flow: Flow | None = None
    sigma: float = 3.0
    population: int = static(default=20)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.flow, Flow | None):
            raise InputError("CGAttack's flow must be the result of jaxdef.train_flow")
        require_range(self, "sigma", low=0)
        require_range(self, "population", low=4)

    def traits(self) -> Traits:
        # Its flow needs the whole image, and each query changes all of any region.
        return super().traits().replace(geometry="the corners of an L∞ ball", reads_region=True)

    def init(self, key: Array, task: Task) -> _State:
        if self.flow is None:
            raise InputError("CGAttack has no flow; pass flow=jaxdef.train_flow(...)")
        size = int(np.prod(_latent_shapes(task)[0]))
        strategy = cmaes.start(key, size, self.sigma, self.population)
        return _State(strategy, jnp.array(False), task.image, jnp.array(jnp.inf), jnp.array(False))

    def ask(self, key: Array, task: Task, state: _State) -> Array:
        assert self.flow is not None
        top, *others = _latent_shapes(task)
        latent = jnp.where(state.started, cmaes.ask(state.strategy), 0).reshape(1, *top)
        change, _ = self.flow([latent, *(jnp.zeros((1, *x)) for x in others)], task.image[None])
        return clip_pixels(task.image + task.threat.eps * jnp.where(change[0] < 0, -1, 1))

    def tell(self, task: Task, state: _State, point: Array, answer: Answer) -> _State:
        assert answer.scores is not None
        loss = task.goal.margin(answer.scores)
        strategy = select(state.started, cmaes.tell(state.strategy, loss), state.strategy)
        better = is_better(loss, answer.achieved, state.best_loss, state.achieved)
        best = select(
            better, (point, loss, answer.achieved), (state.best, state.best_loss, state.achieved)
        )
        return _State(strategy, jnp.array(True), *best)

    def result(self, task: Task, state: _State) -> Array:
        return state.best
