"""Which attacks suit a defense: some are made for randomness, abstentions or a memory."""

from collections.abc import Collection

import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.search.judge import Judge
from jaxdef.search.problem import make_goals
from jaxdef.search.search_copy import SearchCopy, initial_memory
from jaxdef.search.settings import Settings

RANDOM, ABSTAINS, REMEMBERS = "random", "abstains", "remembers"
MADE_FOR = {"drift": RANDOM, "far-side": ABSTAINS, "blinded": REMEMBERS}
MADE_FOR |= dict.fromkeys(("past-gates", "past-gates-retried"), ABSTAINS)
"""The obstacle that each of these attacks is made for. Without it, the attack adds nothing."""

_ASKED_IMAGES = 16


def _answers_at_random(defense: Defense, images: np.ndarray) -> bool:
    any_goals = make_goals(np.zeros(len(images), int), None, len(images), 2)
    return Judge(defense, images, any_goals, Settings()).is_random


def obstacles_in(defense: Defense, images: np.ndarray, answers: Collection[int] = ()) -> set[str]:
    """What a defense puts in an attack's way, as its traced program shows.

    A model outside JAX has no such program. It is asked about a few of the `images`, and is known
    to abstain if it did so among its earlier `answers`.
    """
    images = images[:_ASKED_IMAGES]
    copy = SearchCopy.optimised(defense, images)
    is_hosted = bool(hosted_parts(defense))
    present = {
        RANDOM: copy.draws_at_random or (is_hosted and _answers_at_random(defense, images)),
        ABSTAINS: copy.has_gates or ABSTAIN in answers,
        REMEMBERS: bool(initial_memory(copy.defense, images.shape[1:])),
    }
    return {name for name, found in present.items() if found}
