"""The stage that trains the mixed attacker's substitute on one defense's labels."""

from functools import partial
from typing import Any

from jaxdef.core.defense import Defense
from jaxdef.studies.buzz.defenses import substitute_start
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.placeholders import PlaceholderNetwork
from jaxdef.studies.stage import GRADIENT, TRAINING_STEP, Passes, Stage, passes_of
from jaxdef.training.substitute import Substitute, refine_substitute, train_substitute

# These test each round. BIM transfers best to defenses that abstain, and MIM to the others.
_TESTS = "bim", "mim"

Work = tuple[partial[Substitute], int, float]
"""The call that trains a substitute, its most queries, and its most passes through that."""


def _by_algorithm_1(study: BuzzStudy, defense: Defense) -> Work:
    preset = study.preset
    images, recipe = study.train.pixels[: preset.seed_images], preset.round_recipe
    call = partial(
        train_substitute, defense, images, preset.substitute_arch, recipe, rounds=preset.rounds
    )
    # The data double between rounds, so all rounds together train on twice the last one's.
    queries = len(images) * 2 ** (preset.rounds - 1)
    return call, queries, queries * (GRADIENT + 2 * recipe.epochs * TRAINING_STEP)


def _by_refining(study: BuzzStudy, defense: Defense) -> Work:
    preset = study.preset
    images, recipe = study.train.pixels[: preset.seed_images], preset.round_recipe
    # The last ones, since a study that measures on held-out images attacks the first.
    held_out = study.held_out.pixels[-preset.check_images :]
    tests = [study._attacks[name] for name in _TESTS]
    inputs = defense, substitute_start(study), images, held_out, tests, recipe
    call = partial(
        refine_substitute, *inputs, round_images=preset.round_images, most_rounds=preset.rounds
    )
    seeds = min(preset.round_images, len(images))
    queries = len(held_out) + preset.rounds * (2 * seeds + len(tests) * len(held_out))
    training = seeds * (GRADIENT + 2 * recipe.epochs * TRAINING_STEP)
    testing = len(held_out) * sum(passes_of(attack) for attack, _ in tests)
    return call, queries, preset.rounds * (training + testing)


def substitute_for(study: BuzzStudy, name: str, defense: Defense) -> Substitute:
    """Train the mixed attacker's substitute for the row `name`, as the preset says."""
    preset = study.preset
    call, queries, passes = (_by_refining if preset.refine else _by_algorithm_1)(study, defense)
    untrained: Any = PlaceholderNetwork(preset.substitute_arch, study.data.num_classes)
    stage = Stage(
        f"substitute-{name}",
        partial(call, step=preset.jacobian_step, seed=study._attacker().seed),
        cost=[Passes(defense, queries), Passes(preset.substitute_arch, passes)],
        placeholder=lambda: Substitute(untrained, queries),
    )
    return study._perform(stage, remember=True)
