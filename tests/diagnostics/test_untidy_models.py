"""Softmaxes, detached parts and mistakes inside a model, or in a module that is not compiled."""

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import attacks, defenses
from jaxdef.adapters import as_defense
from jaxdef.adapters.normalisation import NAMED
from jaxdef.cli.evaluate import evaluate
from jaxdef.cli.normalise import parse_normalisation
from jaxdef.cli.repeated_flags import join_repeated_lists
from jaxdef.search.search_copy import SearchCopy
from tests.diagnostics.support import IMAGES, judge, kinds, logits, module, refusal, robust, run

KEY, FEW = jax.random.key(0), IMAGES[:4]
# At this scale nearly every image's probabilities are exactly 0 and 1 in float32.
SCALE = 1e4


def uncompiled(forward):
    def branching(torch, f, x):
        assert x.sum().item() > 0  # A value that leaves PyTorch keeps the module on the bridge.
        return forward(torch, f, x)

    return module(branching)


def searched_leads(model):
    """The differences between the scores that a search would follow, and their gradient."""
    defense = as_defense(model)
    jaxdef.predict(defense, FEW)
    searched = SearchCopy.as_given(defense, FEW).defense

    def lead(images):
        scores = searched(KEY, images).scores
        return scores[:, 0] - scores[:, 1]

    return jax.jit(lambda x: (lead(x), jax.grad(lambda y: lead(y).sum())(x)))(FEW)


def assert_searched_on_logits(model):
    expected = searched_leads(lambda x: SCALE * logits(x))
    for ours, theirs in zip(searched_leads(model), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0.01, atol=0.5)


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.log_softmax(1).exp(),
        lambda z: (z.softmax(1) + 1e-8).log(),
        lambda z: z.softmax(1).log_softmax(1),
        lambda z: z.softmax(1).softmax(1),
        lambda z: (z.softmax(1) + (z + 1).softmax(1)) / 2,
        lambda z: 100 * z[:, :, None].softmax(1).flatten(1),
        lambda z: z.sigmoid(),
    ],
    ids=range(7),
)
def test_the_logits_of_an_uncompiled_module_are_found_behind_its_ending(ending):
    assert_searched_on_logits(uncompiled(lambda _, f, x: ending(SCALE * f(x))))


def test_a_sigmoid_that_only_gates_the_logits_of_such_a_module_is_left_alone():
    defense = as_defense(uncompiled(lambda _, f, x: (f(x) - f(x).mean()) * f(1 - x).sigmoid()))
    judge(defense, 1, allow="mixed-batch")
    assert defense._without_softmax() is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: defenses.Vote([lambda x: jax.nn.softmax(SCALE * logits(x))] * 2),
        lambda: defenses.Ensemble([lambda x: jax.nn.softmax(SCALE * logits(x))] * 2, True),
        lambda: defenses.Ensemble([uncompiled(lambda _, f, x: (SCALE * f(x)).softmax(1))] * 2),
        lambda: defenses.Smoothing(lambda x: jax.nn.softmax(SCALE * logits(x)), 1e-9, draws=16),
    ],
    ids=["vote", "mean of probabilities", "uncompiled", "smoothing"],
)
def test_a_committee_is_searched_on_its_members_logits(build):
    assert_searched_on_logits(build())


def test_a_threshold_on_probabilities_is_refused():
    gated = defenses.Threshold(lambda x: jax.nn.softmax(30 * logits(x)), 0.9)
    assert refusal(judge, gated, 8).kind == "double-softmax"


def _frozen_branch(torch, f, x):
    with torch.no_grad():
        frozen = 2 * f(x)
    return frozen - f(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda x: jax.lax.stop_gradient(2 * logits(x)) - logits(x),
        lambda: module(_frozen_branch),
        lambda: uncompiled(lambda *x: (SCALE * _frozen_branch(*x)).softmax(1)),
    ],
    ids=["jax", "compiled", "bridge"],
)
def test_a_detached_branch_gives_the_exact_figure(build):
    outcome = run(attacks.APGDT(steps=10), build())
    assert outcome.correct.tolist() == robust(32).tolist()
    assert kinds(outcome)["detached"] == "corrected"


def test_a_cut_that_hides_a_hard_step_stays():
    def straight_through(x):
        return logits(jax.lax.stop_gradient((x * 255).round() / 255) + x - jax.lax.stop_gradient(x))

    outcome = run(attacks.FGSM(), straight_through)
    assert not outcome.diagnostics and outcome.correct.mean() < robust(32).mean() + 0.2


def test_softmaxes_and_our_own_straight_through_steps_are_no_cuts():
    for model in lambda x: jax.nn.log_softmax(logits(x)), defenses.AAA(logits):
        assert not SearchCopy.optimised(as_defense(model), FEW).has_detached_part


def test_batch_statistics_that_fail_on_one_image_are_refused_by_name():
    def normalised(torch, f, x):
        return torch.nn.functional.batch_norm(f(x), None, None, training=True)

    assert refusal(judge, module(normalised), 4).kind == "mixed-batch"


def test_subtracting_the_batchs_largest_logit_is_not_refused():
    for model in (
        module(lambda _, f, x: f(x) - f(x).max()),
        lambda x: logits(x) - logits(1 - x).max(),
    ):
        assert not judge(model, 8).diagnostics


def test_a_model_that_standardises_twice_is_refused_with_a_flag_that_fixes_it():
    mean, deviation, _ = map(np.array, NAMED["imagenet"])

    def twice(images):
        x = (images - mean) / deviation
        out_of_range = (jax.nn.relu(-x) + jax.nn.relu(x - 1)).mean((1, 2, 3))
        return logits(x) + 100 * out_of_range[:, None] * np.eye(4)[0]

    flag = refusal(judge, twice).facts["flag"].split()
    assert join_repeated_lists(evaluate, ["--normalise", *flag]) == ["--normalise", *flag]
    np.testing.assert_allclose(twice(parse_normalisation(flag)(FEW)), logits(FEW), atol=0.01)


def test_a_needless_normalisation_is_refused_though_it_costs_few_images():
    labels = logits(IMAGES).argmax(1)
    labels[::2] = np.random.default_rng(0).integers(0, 4, 200)
    shifted = jaxdef.normalised(logits, [0.1, 0, -0.1], 1)
    with_it = judge(shifted, labels=labels, allow="double-normalisation").diagnostics[0]
    assert with_it.facts["after"] - with_it.facts["before"] < 0.2 * (1 - with_it.facts["before"])
    assert refusal(judge, shifted, labels=labels).kind == "double-normalisation"


def test_a_normalisation_may_be_copied_from_code():
    found = parse_normalisation(["mean=[0.1,", "0.2,", "0.3],", "std=(1,2,3)"])
    np.testing.assert_allclose([found.mean, found.deviation], [[0.1, 0.2, 0.3], [1, 2, 3]])
