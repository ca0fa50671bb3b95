"""An attack's step over a whole batch, for use inside a training step."""

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxdef.core.defense import Defense
from jaxdef.core.goals import Untargeted
from jaxdef.core.threats import Threat


def ascend(
    model: Defense,
    key: Array,
    images: Array,
    labels: Array,
    points: Array,
    threat: Threat,
    size: ArrayLike,
) -> Array:
    """Move `points` by `size` up the loss, staying within the threat's reach of `images`."""

    def loss(points: Array) -> Array:
        return jax.vmap(Untargeted.loss)(Untargeted(labels), model(key, points).scores).sum()

    moved = points + size * jax.vmap(threat.ascent)(jax.grad(loss)(points))
    return jax.lax.stop_gradient(jax.vmap(threat.project)(images, moved))
