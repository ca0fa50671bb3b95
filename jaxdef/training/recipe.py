"""`Recipe`, the settings of the training loop, and the optimiser and schedules that it names."""

from typing import Any, Literal, Self

import jax
import numpy as np
import optax

from jaxdef.core.errors import InputError
from jaxdef.core.precision import TrainingPrecision, check_precision
from jaxdef.core.pytree import Pytree, require_range, static
from jaxdef.training.muon import muon

_OPTIMIZERS = "muon", "normalised-muon", "adam", "sgd"
_SCHEDULES = "one-cycle", "linear", "steps", "constant"
_LOOKAHEAD_STEPS = 5


class Recipe(Pytree, saved_as="recipe"):
    """Settings of the training loop. The defaults suit short runs.

    Args:
        epochs: Passes over the training images.
        batch_size: Images in each step. An epoch drops its last, partial batch.
        optimizer: `adam`; `sgd`, with momentum 0.9; or `muon`, which leaves biases and scales to
            Adam. `normalised-muon` has momentum 0.6, and holds each convolution's norm fixed.
        learning_rate: The highest rate of the schedule.
        schedule: `one-cycle` warms up and falls linearly; `linear` only falls; `steps` divides by
            10 at 60% and 90%; `constant` stays.
        weight_decay: An L2 penalty on kernels for `sgd` and `adam`; decoupled decay for `muon`.
        shift: Move each image by up to this many pixels.
        flip: Mirror half of the images.
        precision: The precision of convolutions and matrix products; weights stay in float32.
            `tensorfloat32` and `bfloat16` are quicker on accelerators.
        alternate: With `flip`, mirror each image in every second epoch, and not at random.
        lookahead: Every five steps, go back part of the way to an average of earlier weights.

    Example:
        >>> recipe = jaxdef.Recipe(epochs=30, shift=4, flip=True)
        >>> recipe.replace(optimizer="sgd", learning_rate=0.1).epochs
        30
    """

    epochs: int = 10
    batch_size: int = 64
    optimizer: Literal["muon", "normalised-muon", "adam", "sgd"] = static(default="muon")
    learning_rate: float = 0.01
    schedule: Literal["one-cycle", "linear", "steps", "constant"] = static(default="one-cycle")
    weight_decay: float = 0.0
    shift: int = static(default=0)
    flip: bool = static(default=False)
    precision: TrainingPrecision = static(default="float32")
    alternate: bool = static(default=False)
    lookahead: bool = static(default=False)

    @classmethod
    def fast(cls, epochs: int, **changes: Any) -> Self:
        """The most accuracy in few epochs, for `fast-cnn` and other networks with BatchNorm.

        It has normalised Muon at a rate of 0.12 that falls linearly, batches of 256, shifts of 2
        pixels, alternating flips and lookahead. That follows Jordan's "94% on CIFAR-10 in 3.29
        Seconds on a Single GPU" (2024), but without label smoothing, which would distort the
        confidences that defenses read.

        Args:
            epochs: Passes over the training images.
            **changes: Other fields, such as `flip=False` for digits.

        Returns:
            The recipe.

        Example:
            >>> jaxdef.Recipe.fast(8).optimizer
            'normalised-muon'
        """
        recipe = cls(epochs, 256, "normalised-muon", 0.12, "linear", shift=2, flip=True)
        return recipe.replace(**{"alternate": True, "lookahead": True} | changes)

    def __post_init__(self) -> None:
        require_range(self, "epochs", "batch_size", low=1)
        require_range(self, "learning_rate", "weight_decay", "shift", low=0)
        check_precision(self.precision, TrainingPrecision)
        for field, names in (("optimizer", _OPTIMIZERS), ("schedule", _SCHEDULES)):
            name = getattr(self, field)
            if name not in names:
                choices = f"{', '.join(names[:-1])} or {names[-1]}"
                raise InputError(f"no {field} is named {name!r}; use {choices}")


def rate_at(recipe: Recipe, fraction_done: float) -> np.float32:
    """The learning rate once this fraction of the steps has been taken."""
    factor = {
        "one-cycle": np.interp(fraction_done, [0, 0.1, 1], [0.1, 1, 0]),
        "linear": 1 - fraction_done,
        "steps": 0.1 ** sum(fraction_done >= drop for drop in (0.6, 0.9)),
        "constant": 1,
    }[recipe.schedule]
    return np.float32(recipe.learning_rate * factor)


def lookahead_rate_at(step: int, steps: int) -> np.float32:
    """How far lookahead's slow weights move towards the fast ones, which then restart from there.

    That happens every few steps and at the last. At any other step the rate is 0.
    """
    is_due = (step + 1) % _LOOKAHEAD_STEPS == 0 or step + 1 == steps
    if not is_due:
        return np.float32(0)
    return np.float32(1 - 0.95**_LOOKAHEAD_STEPS * (step / steps) ** 3)


def optimizer(recipe: Recipe, rate: Any) -> optax.GradientTransformation:
    """The recipe's optimiser at one learning rate, which may be traced."""
    if recipe.optimizer.endswith("muon"):
        return muon(rate, recipe.weight_decay, recipe.optimizer != "muon")
    penalty = optax.add_decayed_weights(
        recipe.weight_decay, mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    )
    return optax.chain(
        penalty, optax.adam(rate) if recipe.optimizer == "adam" else optax.sgd(rate, 0.9)
    )
