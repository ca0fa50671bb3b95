"""Training the weights that several networks then start from."""

from numpy.typing import ArrayLike

from jaxdef.core.defense import Transform
from jaxdef.models.custom import Architecture
from jaxdef.models.pretrained import Pretrained
from jaxdef.training.loop import fit_variables
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import Supervised, training_inputs


def pretrain(
    images: ArrayLike,
    labels: ArrayLike,
    arch: Architecture,
    recipe: Recipe,
    num_classes: int,
    seed: int,
    transform: Transform | None = None,
) -> Pretrained:
    """Train a built-in architecture as `train` does, and return its weights as a starting point.

    Any trainer takes the result as its `arch`.
    """
    images, labels, blueprint = training_inputs(images, labels, arch, num_classes, transform)
    trainer = Supervised(blueprint, transform)
    variables = fit_variables(trainer, trainer.init(seed), images, labels, recipe, seed)
    return Pretrained(blueprint.arch, blueprint.image_shape, num_classes, variables=variables)
