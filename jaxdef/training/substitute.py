"""Training a substitute on a defense's own labels, for the BUZZ paper's mixed attack.

`train_substitute` is Algorithm 1 of that paper's supplement. `refine_substitute` is a quicker and
stronger form, for an attacker who has a trained network already. Examples that are made on the
substitute are then transferred to the defense.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.adapters.refresh import refresh_model
from jaxdef.core.attack import Attack, GradientAttack, Objective, Probe, Task
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.errors import InputError
from jaxdef.core.images import check_images, to_float
from jaxdef.core.pytree import Pytree
from jaxdef.core.threats import Linf, Threat, clip_pixels
from jaxdef.engine.run import craft
from jaxdef.models.custom import Architecture, blueprint_of
from jaxdef.models.network import Network
from jaxdef.models.pretrained import Pretrained
from jaxdef.search.predict import map_images
from jaxdef.search.search_copy import SearchCopy
from jaxdef.training.loop import finish, fit_variables
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import Supervised

# Refining ends after this many rounds in a row that transfer no better than the best so far. One
# such round may be chance.
_PATIENCE = 2
# The first round's step, as a share of λ. A whole λ overshoots a plain network's boundary.
_FIRST_REACH = 0.25


class NoLabelsError(InputError):
    """The defense abstained on every query."""

    def __init__(self) -> None:
        super().__init__("the defense abstains on every image, so there are no labels")


class Substitute(Pytree, saved_as="substitute"):
    """The attacker's copy of a defense. See `train_substitute`.

    Args:
        network: The copy, to be attacked with `craft`.
        queries: How many images the defense was shown.
    """

    network: Network
    queries: int


class _Labels(Pytree):
    """A defense reduced to its label, for the batches of one that `map_images` passes."""

    defense: Defense

    def __call__(self, key: Array, images: Array) -> Array:
        return self.defense._label_of(key, images[0])[None]


class LabelOracle:
    """All that the attacker gets from the defense: labels, each one counted."""

    def __init__(self, defense: Defense, seed: int) -> None:
        self._defense, self._key, self.queries = defense, jax.random.key(seed), 0
        self._search_copy: SearchCopy | None = None

    def __call__(self, images: np.ndarray) -> np.ndarray:
        key = jax.random.fold_in(self._key, self.queries)
        self.queries += len(images)
        if self._search_copy is None:
            self._search_copy = SearchCopy.optimised(self._defense, images)
        labels, rewrite = _Labels(self._search_copy.defense), self._search_copy.rewrite
        return map_images(labels, images, key, rewrite=rewrite)

    def answered(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images on which the defense does not abstain, and its labels for them."""
        labels = self(images)
        return images[labels != ABSTAIN], labels[labels != ABSTAIN]


class _JacobianStep(GradientAttack):
    """Jacobian augmentation, written as a one-step attack so that the engine batches it."""

    size: float

    def init(self, key: Array, task: Task) -> Array:
        return task.image

    def step(self, objective: Objective, state: Array) -> tuple[Array, Probe]:
        probe = objective.probe(state, lambda scores: scores[objective.task.goal.label])
        return clip_pixels(state + self.size * jnp.sign(probe.gradient)), probe

    def done(self, task: Task, state: Array) -> Array:
        return jnp.array(True)

    def result(self, task: Task, state: Array) -> Array:
        return state


def jacobian_points(
    model: Model, images: np.ndarray, labels: np.ndarray, step: float
) -> np.ndarray:
    """x + λ·sign ∇ₓZ_label(x) for each image, clipped to the pixel range."""
    return craft(_JacobianStep(size=step), model, images, labels, Linf(1.0), precision="float32")


def train_substitute(
    model: Model,
    images: ArrayLike,
    arch: Architecture = "small-cnn",
    recipe: Recipe = Recipe(epochs=2),
    *,
    rounds: int = 4,
    step: float = -0.1,
    seed: int = 0,
) -> Substitute:
    """Copy a defense from its labels alone, doubling the images between rounds.

    Each image x gives a new one, x + λ·sign ∇ₓZ_label(x), by the copy's logit for the defense's
    label. Images on which the defense abstains are dropped.

    Args:
        model: The defense, which is only asked for labels.
        images: The attacker's first images. They need no labels.
        arch: The copy's architecture, as in `jaxdef.train`.
        recipe: The training of each round, which continues from the round before.
        rounds: How many times the defense is asked, and the copy trained.
        step: λ. The default, −0.1, steps towards the boundary as the authors' code does. The
            paper's Algorithm 1 has +0.1, which steps away from it and gives a far weaker attack.
        seed: For the first weights, the order of the images and a random defense's draws.

    Returns:
        A `Substitute`. Attack its `network` with `craft`.

    Example:
        >>> copy = jaxdef.train_substitute(model, train.pixels[:64], rounds=2)
        >>> copy.queries
        128

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplement, Algorithm 1.
    """
    if rounds < 1:
        raise InputError(f"a substitute needs at least 1 round, not {rounds}")
    defense, new = as_defense(model), to_float(check_images(images))
    refresh_model(defense, new.shape[1:], gradient=False)
    oracle = LabelOracle(defense, seed)
    trainer = Supervised(blueprint_of(arch, new.shape[1:], count_classes(defense, new.shape[1:])))
    variables = trainer.init(seed)
    known, labels = new[:0], np.zeros(0, np.int32)
    for number in range(rounds):
        new, answers = oracle.answered(new)
        known, labels = np.concatenate([known, new]), np.concatenate([labels, answers])
        if not len(known):
            raise NoLabelsError
        variables = fit_variables(trainer, variables, known, labels, recipe, seed + number)
        network = finish(trainer, variables)
        if number < rounds - 1:
            new = jacobian_points(network, known, labels, step)
    return Substitute(network, oracle.queries)


def _count_transfers(
    oracle: LabelOracle,
    network: Network,
    images: np.ndarray,
    labels: np.ndarray,
    attacks: Sequence[tuple[Attack, Threat]],
) -> int:
    """How many of the network's examples get a class from the defense other than their label."""
    total = 0
    for attack, threat in attacks:
        answers = oracle(craft(attack, network, images, labels, threat, precision="float32"))
        total += int(((answers != labels) & (answers != ABSTAIN)).sum())
    return total


def refine_substitute(
    defense: Defense,
    start: Pretrained,
    images: np.ndarray,
    held_out: np.ndarray,
    attacks: Sequence[tuple[Attack, Threat]],
    recipe: Recipe,
    *,
    round_images: int,
    most_rounds: int,
    step: float,
    seed: int,
) -> Substitute:
    """Train the attacker's network on a defense's labels, until its transfer stops improving.

    Each round takes the next `round_images` of the images, makes a new point from each by Algorithm
    1's step, and trains on the defense's labels for both. Points near the defense's boundary teach
    the most. So the step starts short, and doubles up to `step` while most points keep their label.
    Each round is then tested: `attacks` run on the copy, and their examples of the `held_out`
    images are shown to the defense.

    Returns:
        The copy of the round that broke the most. Its queries include those of the tests.
    """
    refresh_model(defense, images.shape[1:], gradient=False)
    oracle, trainer = LabelOracle(defense, seed), Supervised(start)
    tested = oracle.answered(to_float(held_out))
    assert start.variables is not None
    variables, network = start.variables, finish(trainer, start.variables)
    size, reach = min(round_images, len(images)), _FIRST_REACH
    best, most_broken, best_round = network, -1, 0
    for number in range(most_rounds):
        chosen = np.arange(number * size, (number + 1) * size) % len(images)
        seeds, labels = oracle.answered(to_float(images[chosen]))
        if not (len(seeds) and len(tested[0])):
            raise NoLabelsError
        points = jacobian_points(network, seeds, labels, reach * step)
        answers = oracle(points)
        if (answers == labels).mean() > 0.5:
            reach = min(2 * reach, 1)
        known = np.concatenate([seeds, points[answers != ABSTAIN]])
        labels = np.concatenate([labels, answers[answers != ABSTAIN]])
        variables = fit_variables(trainer, variables, known, labels, recipe, seed + number)
        network = finish(trainer, variables)
        broken = _count_transfers(oracle, network, *tested, attacks)
        if broken > most_broken:
            best, most_broken, best_round = network, broken, number
        elif number - best_round >= _PATIENCE:
            break
    return Substitute(best, oracle.queries)
