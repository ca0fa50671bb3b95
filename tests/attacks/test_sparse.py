"""The attacks in L0 and for patches reach a linear model's optimum, and never pass it."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L0, Masked, Patch, attacks, defenses
from jaxdef.auto.lane_counts import LaneCounts
from jaxdef.auto.plan import attacks_with_sources, plan, weaker_attacks
from jaxdef.auto.probe import Findings
from jaxdef.core.goals import Untargeted
from jaxdef.search.compatibility import check_pairing
from jaxdef.search.judge import Judge
from jaxdef.search.problem import Problem
from jaxdef.search.settings import Settings
from jaxdef.search.starts import Starts
from tests.attacks.linear_regions import (
    COUNT,
    IMAGES,
    LABELS,
    MASK,
    best_pixels,
    best_square,
    breaks_the_even_images,
    needing,
)

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")


@pytest.mark.parametrize(
    ("attack", "threat", "gains", "share"),
    [
        (attacks.SparsePGD(steps=2, runs=1), L0(3), best_pixels(3), 0.999),
        (attacks.PatchPGD(rounds=1), Patch(3), best_square(3), 0.999),
        (attacks.SparseRS(queries=1500), Masked(L0(3), MASK), best_pixels(3, MASK), 0.999),
        (attacks.PatchRS(queries=1500), Masked(Patch(2), MASK), best_square(2, MASK), 0.6),
        (attacks.Prune(queries=1500), L0(4), best_pixels(4), 0.85),
        (attacks.Prune(queries=1500), Patch(3), best_square(3), 0.55),
    ],
    ids=["sparse-pgd", "patch-pgd", "sparse-rs", "patch-rs", "prune-l0", "prune-patch"],
)
def test_it_reaches_a_share_of_the_optimum_and_never_passes_it(attack, threat, gains, share):
    # With two classes a target changes nothing, and the optimum is an 8-bit image.
    options = {"targets": LABELS + 1, "eight_bit": True, "starts": (IMAGES, LABELS)}
    outcome = jaxdef.run(attack, needing(gains, share), IMAGES, LABELS, threat, **options)
    assert breaks_the_even_images(outcome) and outcome.distance.max() <= threat.eps
    np.testing.assert_allclose(outcome.x_adv * 255, np.round(outcome.x_adv * 255), atol=1e-3)


@pytest.mark.parametrize("threat", [L0(3), Patch(3), Masked(L0(3), MASK)], ids=lambda x: x.name)
@pytest.mark.parametrize("effort", ["quick", "standard", "thorough"])
def test_every_attack_that_auto_plans_fits_the_threat_and_the_budget(threat, effort):
    auto, plain = attacks.Auto(effort=effort), Findings(gradients=True, scores=True)
    hindered = plain._replace(random=True, gates=True, hard_steps=True)
    for findings in plain, hindered, Findings(scores=True, stateful=True), Findings(random=True):
        planned = [x.attack for x in plan(auto, findings, threat)]
        assert sum(x.traits().queries for x in planned) <= 0.8 * auto.queries
        planned += weaker_attacks(auto, findings, threat).values()
        for attack in *planned, *attacks_with_sources(auto, threat, (8, 8, 3), True).values():
            check_pairing(attack, threat)


@pytest.mark.cpu
def test_the_gradient_passes_on_a_few_images_share_one_narrow_program():
    def wide(weights, images):
        return jnp.tanh(images.reshape(len(images), -1) @ weights) @ weights[:2].T

    model = jaxdef.Classifier(wide, np.ones((IMAGES[0].size, 70_000), np.float32))
    judge, attack = Judge(model, IMAGES, Untargeted(LABELS), Settings()), attacks.SparsePGD()
    problem = Problem.prepare(judge, attack, L0(3), Starts(IMAGES, LABELS, IMAGES.shape[1:], 2))
    lanes = LaneCounts()
    assert [lanes.choose(problem, attack, count) for count in (16, 9, 2, 1)] == [2] * 4
    assert lanes.choose(problem, attacks.SparseRS(), 16) == 16


@pytest.mark.slow
def test_auto_sweeps_whole_radii_and_passes_a_hard_step():
    model = needing(best_pixels(3), 0.99)

    def rounding(images):
        return model(None, jnp.round(images * 255) / 255).scores

    auto = attacks.Auto(steps=40, queries=100, restarts=0, sweep_images=COUNT, side_work="none")
    outcome = jaxdef.run(auto, rounding, IMAGES, LABELS, L0(3))
    assert breaks_the_even_images(outcome) and outcome.passes[0][0] == "short-sparse-pgd+bpda"
    assert outcome.sweep[:, :2].tolist() == [[0, 1], [1, 1], [2, 1], [3, 0.5], [6, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("threat", "is_honest"), [(L0(4), True), (Patch(2), True), (L0(4), False)])
def test_auto_checks_by_labels_only_if_a_wider_radius_leaves_doubt(threat, is_honest):
    def scores(images):
        """Five white pixels fool it. If it misleads, its margin rises on the way there."""
        lead = (images - 0.5).sum((1, 2, 3)) - 4.5
        lead = lead if is_honest else jnp.where(lead < 0, -25 - lead, lead)
        return jnp.stack([0 * lead, lead], 1)

    auto = attacks.Auto(steps=20, queries=100, restarts=0, side_work="none")
    outcome = jaxdef.run(auto, scores, np.full_like(IMAGES, 0.5), LABELS, threat)
    names = [name for name, *_ in outcome.passes]
    assert "bpda" not in names[0] and ("short-prune" not in names) == is_honest
    assert not outcome.success.any()


@pytest.mark.slow
def test_auto_by_scores_alone_sees_through_noise():
    model = needing(best_square(2), 0.5)
    noisy = defenses.Preprocess(defenses.RandomNoise(0.002), model)
    auto = attacks.Auto(queries=2000, access="scores", side_work="none")
    outcome = jaxdef.run(auto, noisy, IMAGES, LABELS, Patch(2))
    assert outcome.success[::2].all() and outcome.distance.max() <= 2
    assert outcome.passes[0][0] == "short-patch-rs+repeated"
