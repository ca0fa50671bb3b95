"""The guarded anchor's gates, thresholds and secrets, and the attack on a copy of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import ABSTAIN, Linf, attacks, defenses
from jaxdef.attacks.gradient.adaptive import WithBPDA
from jaxdef.defenses import GuardedAnchor
from jaxdef.defenses.example_detector import examples_of
from jaxdef.storage.checkpoints import codec


def pixels(*places):
    """A model whose logits are ten times these pixels of an image of one row."""
    return lambda images: 10 * images[:, 0, list(places), 0]


def as_images(rows):
    return np.asarray(rows, np.float32)[:, None, :, None]


def reading_pixels(**settings):
    return GuardedAnchor(pixels(2, 3), pixels(0, 1), [pixels(4, 5)], **settings)


def test_each_gate_alone_makes_it_abstain():
    images = as_images(
        [
            [0.1, 0.5, 0.2, 0.3, 0.5, 0.6],
            [0.4, 0.5, 0.2, 0.3, 0.5, 0.6],  # The anchor is unsure.
            [0.1, 0.5, 0.3, 0.2, 0.5, 0.6],  # The model disagrees.
            [0.1, 0.5, 0.2, 0.3, 0.5, 0.9],  # The detector objects.
        ]
    )
    verdict = jaxdef.predict(reading_pixels(least_lead=2.0, thresholds=[3.0]), images)
    assert verdict.label.tolist() == [1, ABSTAIN, ABSTAIN, ABSTAIN]
    expected = [[2, 1, 2], [-1, 1, 2], [2, -1, 2], [2, 1, -1]]
    np.testing.assert_allclose(verdict.margins, expected, atol=1e-5)


def test_the_lead_is_measured_after_a_step_against_the_anchors_class():
    images = as_images(
        [[0.1, 0.5, 0.2, 0.3, 1, 0], [0.9, 0.5, 0.3, 0.2, 1, 0], [0.7, 1, 0, 1, 1, 0]]
    )
    defense = reading_pixels(lead_radius=0.1, least_lead=1.5)
    verdict = jaxdef.predict(defense, images)
    # The step moves both of the anchor's pixels by the radius, which takes 2 off its lead.
    np.testing.assert_allclose(verdict.margins[:, 0], [0.5, 0.5, -0.5], atol=1e-5)
    assert verdict.label.tolist() == [1, 0, ABSTAIN]
    np.testing.assert_allclose(verdict.scores, 10 * images[:, 0, :2, 0])
    slopes = jax.grad(lambda x: defense(jax.random.key(0), x).margins[0, 0])(images)
    np.testing.assert_allclose(slopes[0, 0, :, 0], [-10, 10, 0, 0, 0, 0])


def test_bpda_leaves_the_gradient_of_the_lead_as_it_is():
    defense, images = reading_pixels(lead_radius=0.1), as_images([[0.1, 0.5, 0.2, 0.3, 1, 0]])
    slopes = jax.grad(lambda x: WithBPDA(defense)(jax.random.key(0), x).margins[0, 0])(images)
    np.testing.assert_allclose(slopes[0, 0, :, 0], [-10, 10, 0, 0, 0, 0])


def test_an_anchor_without_a_gradient_is_measured_at_the_image():
    images = as_images(np.random.default_rng(0).uniform(size=(200, 6)))
    given = images, np.zeros(200, int), pixels(2, 3), Linf(0.1)
    box = jaxdef.BlackBox(pixels(0, 1), num_classes=2, returns="logits")
    made = (
        defenses.train_guarded_anchor(*given, anchor=x, detectors=0) for x in (pixels(0, 1), box)
    )
    assert [x.lead_radius for x in made] == [0.05, None]


def test_a_model_that_abstains_is_a_veto():
    cautious = reading_pixels().replace(model=defenses.Threshold(pixels(2, 3), 0.9))
    images = as_images([[0, 1, 0.2, 0.3, 1, 0], [0, 1, 0.2, 0.9, 1, 0]])
    assert jaxdef.predict(cautious, images).label.tolist() == [ABSTAIN, 1]


def test_calibration_rejects_the_shares_asked_for():
    images = as_images(np.random.default_rng(0).uniform(size=(200, 6)))
    two = GuardedAnchor(pixels(2, 3), pixels(0, 1), [pixels(4, 5), pixels(3, 4)], least_lead=9.0)
    margins = jaxdef.predict(two.calibrated(images, false_alarms=0.1, doubt=0.25), images).margins
    assert (margins < 0).sum(0)[[0, 2, 3]].tolist() == [50, 10, 10]


def test_a_detectors_examples_stay_within_the_radius_and_evade_earlier_ones():
    images, labels = as_images(np.full((9, 6), 0.5)), np.zeros(9, int)
    plain = examples_of(pixels(0, 1), [], images, labels, 0.1, seed=0) - images
    evading = examples_of(pixels(0, 1), [pixels(4, 5)], images, labels, 0.1, seed=0) - images
    assert (plain[:, 0, 1] > plain[:, 0, 0]).all() and np.abs([plain, evading]).max() < 0.1 + 1e-6
    assert ((evading - plain)[:, 0, 4] > 0.03).all() and ((evading - plain)[:, 0, 5] < -0.03).all()


def test_past_gates_passes_a_stricter_original_and_adaptive_does_not():
    images, labels, ball = as_images([[0.55, 0.45, 0.55, 0.45, 0.5, 0.5]]), [0], Linf(0.3)
    copy, original = (reading_pixels(thresholds=[x]) for x in (0.5, -2.5))
    fooled = []
    for attack in attacks.PastGates(), attacks.Adaptive(base=attacks.MIM(steps=40), bpda=False):
        examples = jaxdef.craft(attack, copy, images, labels, ball)
        fooled.append([jaxdef.predict(x, examples).label.item() == 1 for x in (copy, original)])
    assert fooled == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"threat": jaxdef.L2(1.0)}, "pass a ball such as"),
        ({"threat": Linf()}, "pass a ball such as"),
        ({"doubt": 1.0}, "doubt is 1.0"),
        ({"detectors": -1}, "cannot be negative"),
        ({"labels": np.full(8, 2)}, "labels"),
        ({}, "there are 8 images"),
    ],
)
def test_bad_input_is_refused_before_any_training(changes, cause):
    given = {"images": jnp.zeros((8, 1, 6, 1)), "labels": np.zeros(8, int), "threat": Linf(0.1)}
    with pytest.raises(jaxdef.InputError, match=cause):
        defenses.train_guarded_anchor(**given | changes, model=pixels(0, 1))


def test_only_a_defense_with_secret_weights_is_saved_and_privately(network, tmp_path):
    defense = GuardedAnchor(network, network)
    with pytest.raises(jaxdef.InputError, match="comes from a study"):
        jaxdef.save(tmp_path / "row", defense.replace(_from_study=True))
    jaxdef.save(tmp_path / "mine", defense)
    assert (tmp_path / "mine").stat().st_mode & 0o077 == 0


def test_one_that_was_saved_without_a_lead_radius_gives_the_same_answers(network, right):
    """Version 0.5.0 had no such field, and measured the lead at the image."""
    structure, arrays = codec.encode(GuardedAnchor(network, network, least_lead=2.0))
    del structure["fields"]["lead_radius"]
    second, first = np.sort(jaxdef.predict(network, right.pixels).scores)[:, -2:].T
    margins = jaxdef.predict(codec.decode(structure, arrays), right.pixels).margins
    np.testing.assert_allclose(margins[:, 0], first - second - 2, atol=1e-4)
