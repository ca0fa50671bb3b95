"""Abstentions are counted for each image, and a search that ends among them is marked."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, Verdict, attacks
from jaxdef.auto import weaker_attackers
from jaxdef.evaluation.chunk_results import columns_of, join_outcomes

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")


class Band(jaxdef.Defense):
    """Class 0 if darker than 0.4, class 1 if lighter than 0.6, and an abstention between."""

    def __call__(self, key, images):
        lead = images.mean((1, 2, 3)) - 0.5
        return Verdict.from_logits(jnp.stack([-lead, lead], 1)).gate(jnp.abs(lead) - 0.1)


class Script(jaxdef.QueryAttack):
    """Asks about even images of the given brightness, and ends at the first refusal if `shy`."""

    minimal = True
    levels: np.ndarray
    shy: bool = False

    def init(self, key, task):
        return 0, False

    def ask(self, key, task, state):
        return jnp.full_like(task.image, self.levels[state[0]])

    def tell(self, task, state, point, answer):
        return state[0] + 1, answer.abstained

    def done(self, task, state):
        return self.shy & state[1]

    def result(self, task, state):
        return task.image


class Unscored(jaxdef.Defense):
    """Its gate fails wherever `Band` abstains."""

    def __call__(self, key, images):
        verdict = Band()(key, images)
        return verdict.gate(jnp.sqrt(verdict.margins[:, 0]))


DARK = np.full((2, 2, 2, 1), 0.3, np.float32)


def outcome_of(levels, **settings):
    attack = Script(queries=len(levels), levels=np.float32(levels), **settings)
    return jaxdef.run(attack, Band(), DARK, np.array([0, 1]), Linf(0.35))


@pytest.mark.parametrize(
    ("levels", "refused", "stalled", "no_start"),
    [
        ([0.9, 0.5, 0.5, 0.5, 0.5, 0.3], 4, True, False),
        ([0.9, 0.5, 0.5, 0.5, 0.5, 0.8], 4, False, False),  # It was still gaining.
        ([0.9, 0.5, 0.3, 0.3, 0.3, 0.3], 1, False, False),
        ([0.5, 0.5, 0.5, 0.5, 0.5, 0.5], 6, False, True),
        ([0.5, 0.5, 0.5, 0.62, 0.5, 0.5], 3, False, False),  # It succeeded.
    ],
)
def test_refusals_are_counted_and_stalls_marked(levels, refused, stalled, no_start):
    outcome = outcome_of(levels)
    assert outcome.abstained_queries.tolist() == [refused, 0]
    assert outcome.stalled.tolist() == [stalled, False] and outcome.no_start[0] == no_start
    assert any("stalled among abstentions for 1 of 2" in x for x in outcome.warnings) == stalled

    sample = weaker_attackers._restricted(outcome, np.array([0]))
    assert sum("1 of 1 images" in x for x in sample.warnings) == stalled + no_start
    line = repr(outcome.replace(warnings=(), by_threat_model={"boundary": sample}))
    assert ("1 stalled" in line, "1 had no start" in line) == (stalled, no_start)


def test_weaker_attackers_are_tried_where_auto_forced_only_a_refusal():
    auto = attacks.Auto(
        access="scores", effort="quick", queries=400, sweep_images=0, apart_images=2
    )
    outcome = jaxdef.run(auto, Unscored(), DARK, np.array([0, 0]), Linf(0.25))
    by_labels = outcome.by_threat_model["boundary"]
    assert outcome.abstained.all() and by_labels.abstained.all()
    assert weaker_attackers._combined(
        by_labels, by_labels.replace(prediction=0 * outcome.label)
    ).abstained.all()
    assert sum("gave NaN" in x for x in outcome.warnings) == 1


def test_an_attack_is_told_of_a_refusal():
    assert outcome_of([0.3, 0.9, 0.3, 0.5, 0.3, 0.3], shy=True).queries[0] == 4


def test_chunks_are_joined():
    new = outcome_of([0.9, 0.5, 0.5, 0.5, 0.5, 0.3])
    assert columns_of(join_outcomes([new, new]))["abstained_queries"].tolist() == [4, 0, 4, 0]
