"""Training the conditional flow from which CG-Attack draws its perturbations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.attacks.query.cg import Flow
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Untargeted
from jaxdef.core.images import check_images, check_labels
from jaxdef.core.threats import Linf, clip_pixels
from jaxdef.models.glow import Glow, draw_latents, latent_shapes
from jaxdef.models.layers import Variables, initialise
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe

# A surrogate that is fooled by this margin adds no more to the gradient.
_ENOUGH_MARGIN = -20
# The weight of the density in the loss.
# At 0.01 the flow learns to ignore its latent, and is then worse than an untrained one.
_DENSITY_WEIGHT = 1.0


def untrained_flow(image_shape: tuple[int, ...], steps: int, width: int, seed: int) -> Flow:
    """A flow with its first weights. See `train_flow` for the arguments."""
    latents = [jnp.zeros((1, *shape)) for shape in latent_shapes(image_shape)]
    variables = initialise(Glow(steps, width), seed, latents, jnp.zeros((1, *image_shape)))
    return Flow(variables["params"], image_shape, steps, width)


class _FlowTrainer(Trainer):
    """Lowers the surrogates' margins on the flow's samples, while keeping the samples diverse."""

    untrained: Flow
    surrogates: tuple[Defense, ...]
    threat: Linf

    def init(self, seed: int) -> Variables:
        return {"params": self.untrained.params, "batch_stats": {}}

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        latent_key, model_key = jax.random.split(key)
        change, log_det = self.finish(variables)(draw_latents(latent_key, inputs), inputs)
        # The attack takes the sign of the change. That has no gradient, so training uses softsign.
        squashed = change / (1 + jnp.abs(change))
        points = clip_pixels(inputs + self.threat.eps * squashed)
        margin = jax.vmap(Untargeted.margin)
        margins = [margin(Untargeted(labels), x(model_key, points).scores) for x in self.surrogates]
        # The perturbations' log-density, less a constant. It keeps them from all being the same.
        density = (2 * jnp.log1p(jnp.abs(change)).sum((1, 2, 3)) - log_det) / inputs[0].size
        fooling = jnp.maximum(jnp.stack(margins), _ENOUGH_MARGIN).mean()
        return fooling + _DENSITY_WEIGHT * density.mean(), {}

    def finish(self, variables: Variables) -> Flow:
        return self.untrained.replace(params=variables["params"])


def train_flow(
    surrogates: Sequence[Model],
    images: ArrayLike,
    labels: ArrayLike,
    threat: Linf,
    recipe: Recipe = Recipe(1, 16, "adam", 0.001),
    *,
    steps: int = 2,
    width: int = 32,
    seed: int = 0,
) -> Flow:
    """Train a flow whose samples lower the surrogates' margins, for `attacks.CGAttack`.

    The paper's has 8 `steps` a level and couplings of `width` 256, and each step has its own
    network of the image, where here they share one. This flow has no DCT. Its loss weighs the
    samples' density far more than the authors' script does; without that, the flow ignores its
    latent and the search cannot move it.

    Args:
        surrogates: Trained models that give gradients, such as those from `jaxdef.train`.
        images: Training images, NHWC, as uint8 or as floats in [0, 1].
        labels: Their classes.
        threat: The L∞ ball that the attack will search.
        recipe: How to train the flow.
        steps: Coupling layers at each level.
        width: Channels in each coupling.
        seed: For the first weights, the order of the images and the samples.

    Returns:
        The flow, for `CGAttack(flow=…)`.

    Example:
        >>> flow = jaxdef.train_flow([model], images, labels, jaxdef.Linf(0.1), steps=1, width=4)
        >>> attack = jaxdef.attacks.CGAttack(flow=flow)

    Reference:
        Feng et al., "Boosting Black-Box Attack with Partially Transferred Conditional Adversarial
        Distribution", 2022.
    """
    if not isinstance(threat, Linf) or jnp.isinf(threat.eps) or min(steps, width) < 1:
        raise InputError("the flow needs a finite Linf radius, and steps and width of at least 1")
    if not isinstance(surrogates, Sequence) or not surrogates:
        raise InputError("pass the surrogates as a list of one or more models")
    images, models = check_images(images), tuple(map(as_defense, surrogates))
    classes = min(count_classes(model, images.shape[1:]) for model in models)
    trainer = _FlowTrainer(untrained_flow(images.shape[1:], steps, width, seed), models, threat)
    return fit(trainer, images, check_labels(labels, len(images), classes), recipe, seed)
