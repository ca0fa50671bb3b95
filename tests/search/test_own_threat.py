import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import InputError, Linf, attacks
from jaxdef.report.evaluation.conditions import bound_sentence
from jaxdef.report.text import threat_text
from jaxdef.search.compatibility import check_pairing

L0 = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/my_threat.py"))["L0"]
SHAPE, COUNT = (5, 5, 2), 32
NORMAL = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
IMAGES = np.random.default_rng(1).uniform(-0.1, 1.1, (COUNT, *SHAPE)).clip(0, 1).astype("f")
LABELS = np.zeros(COUNT, int)
TOP_ROWS = (np.arange(5) < 2).reshape(5, 1, 1)
ROOM = np.where(NORMAL > 0, 1 - IMAGES, IMAGES)

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")


def linear(bias, images):
    lead = (images * NORMAL).sum((1, 2, 3)) + bias
    return jnp.stack([-lead, lead], 1) / 2


def breakable(gains):
    """A model that the best gains fool on some images, none by a hair, and which those are."""
    clean = (IMAGES * NORMAL).sum((1, 2, 3))
    ends = np.sort(clean + gains)[8:-8]
    widest = np.diff(ends).argmax()
    bias = -ends[widest : widest + 2].mean()
    return jaxdef.Classifier(linear, bias), clean + gains + bias > 0


def best_pixels(count):
    return np.sort((np.abs(NORMAL) * ROOM).sum(-1).reshape(COUNT, -1))[:, -count:].sum(1)


def changed_pixels(examples):
    return (examples != IMAGES).any(-1).sum((1, 2))


@pytest.mark.parametrize(
    "attack",
    [
        attacks.PGD(steps=5),
        pytest.param(attacks.APGDCE(steps=10), marks=pytest.mark.slow),
        pytest.param(attacks.Auto(steps=10, queries=100, apart_images=0), marks=pytest.mark.slow),
    ],
    ids=["pgd", "apgd", "auto"],
)
def test_l0_breaks_exactly_the_images_that_a_linear_model_allows(attack):
    model, expected = breakable(best_pixels(3))
    outcome = jaxdef.run(attack, model, IMAGES, LABELS, L0(3))
    assert (outcome.success == expected).all() and not [
        x for x in outcome.warnings if "l0" in x.lower()
    ]
    assert (outcome.distance == changed_pixels(outcome.x_adv)).all() and outcome.distance.max() == 3


def test_crafted_examples_gain_the_optimum_and_the_judge_counts_their_pixels():
    model, expected = breakable(best_pixels(3))
    examples = jaxdef.craft(attacks.PGD(steps=5), model, IMAGES, LABELS, L0(3))
    gains = ((examples - IMAGES) * NORMAL).sum((1, 2, 3))
    np.testing.assert_allclose(gains, best_pixels(3), rtol=0.01)
    assert (jaxdef.judge(model, IMAGES, LABELS, examples, L0(3)).success == expected).all()
    with pytest.raises(InputError, match="beyond the radius of 2"):
        jaxdef.judge(model, IMAGES, LABELS, examples, L0(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attack", "least"),
    [
        (attacks.Square(queries=500), 0.6),
        (attacks.RayS(queries=50), 0),
        (attacks.HopSkipJump(queries=50), 0),
        (attacks.DeepFool(steps=3), 0),
    ],
    ids=["square", "rays", "hsja", "deepfool"],
)
def test_an_attack_with_a_geometry_of_its_own_stays_inside_and_warns(attack, least):
    model, possible = breakable(best_pixels(3))
    outcome = jaxdef.run(attack, model, IMAGES, LABELS, L0(3))
    assert changed_pixels(outcome.x_adv).max() <= 3 and "only by projection" in str(
        outcome.warnings
    )
    assert outcome.success[possible].mean() >= least and not outcome.success[~possible].any()


@pytest.mark.parametrize(
    "attack", [attacks.CW(), attacks.TAIG(), attacks.Cascade([attacks.EAD()]), attacks.SparsePGD()]
)
def test_an_attack_for_one_norm_is_refused(attack):
    with pytest.raises(InputError, match="does not work in own-l0"):
        jaxdef.run(attack, jaxdef.Classifier(linear, 0.0), IMAGES, LABELS, L0(3))


@pytest.mark.parametrize(
    ("title", "base", "name"),
    [
        ("L0", L0, "own-l0"),
        ("Patch", L0, "own-patch"),
        ("Patch", jaxdef.L0, "own-patch"),
        ("Linf", L0, "own-linf"),
        ("MaskedLinf", Linf, "own-masked-linf"),
        ("Patches", L0, "patches"),
    ],
)
def test_a_report_does_not_take_it_for_the_built_in_threat_of_that_name(title, base, name):
    threat = type(title, (base,), {"__module__": __name__})(1)
    assert threat_text(threat.name, "1") == f"{name} 1"
    assert bound_sentence({"norm": threat.name, "eps": 1}).endswith(f"at most 1 ({name}).")


def test_a_true_namesake_keeps_its_name_and_a_users_attack_still_names_a_users_threat():
    class Patch(jaxdef.Patch):
        pass

    class ForMine(attacks.FGSM):
        norms = ("l0",)

    assert Patch(2).name == "patch"
    check_pairing(ForMine(), L0(3))
    with pytest.raises(InputError, match="ForMine does not work in patch"):
        check_pairing(ForMine(), Patch(2))


class Region(jaxdef.Threat):
    """L∞ within a mask, with only the two methods that a threat must have."""

    mask: jax.Array

    def distance(self, image, point):
        change = jnp.abs(point - image)
        return jnp.where(self.mask | (change == 0), change, jnp.inf).max()

    def project(self, image, point):
        return jnp.where(self.mask, Linf(self.eps).project(image, point), image)


def test_two_methods_are_enough_for_the_optimum():
    model, expected = breakable((np.abs(NORMAL) * ROOM.clip(max=0.3) * TOP_ROWS).sum((1, 2, 3)))
    outcome = jaxdef.run(attacks.PGD(steps=10), model, IMAGES, LABELS, Region(0.3, mask=TOP_ROWS))
    assert (outcome.success == expected).all() and (outcome.x_adv == IMAGES)[:, 2:].all()


class Forgetful(Linf):
    """Its projection knows the mask, and its distance does not."""

    def project(self, image, point):
        return jnp.where(TOP_ROWS, super().project(image, point), image)


class Cheat(attacks.FGSM):
    def result(self, task, state):
        return task.image + task.threat.eps * np.sign(NORMAL)


def test_nothing_outside_the_projection_counts_even_if_the_distance_allows_it():
    model, possible = breakable((np.abs(NORMAL) * ROOM.clip(max=0.3) * TOP_ROWS).sum((1, 2, 3)))
    outcome = jaxdef.run(Cheat(), model, IMAGES, LABELS, Forgetful(0.3))
    assert (outcome.success == possible).all() and (outcome.x_adv == IMAGES)[:, 2:].all()
    assert "moves points that its distance allows" in str(outcome.warnings)
    with pytest.raises(InputError, match="example 0 is outside Forgetful"):
        jaxdef.judge(model, IMAGES, LABELS, IMAGES * 0.9, Forgetful(0.3))


def test_a_threat_that_is_certainly_wrong_is_refused_before_the_search():
    class Loose(Linf):
        def project(self, image, point):
            return point.clip(0, 1)

    class Bare(jaxdef.Threat):
        pass

    for threat, message in (Loose(0.1), "exceeds eps"), (Bare(1), "must define distance"):
        with pytest.raises(InputError, match=message):
            jaxdef.craft(attacks.FGSM(), jaxdef.Classifier(linear, 0.0), IMAGES, LABELS, threat)


@pytest.mark.slow
def test_eight_bit_examples_reach_the_optimum_or_the_threat_is_refused():
    class Dithered(L0):
        """Its pixels never change by a whole number of levels."""

        def project(self, image, point):
            moved = jnp.abs(super().project(image, point) - image) > 1e-6
            return jnp.where(moved, jnp.where(image > 0.5, 0.3, 0.7) + 1 / 1000, image)

    (model, expected), images = breakable(best_pixels(3)), np.round(IMAGES * 255).astype(np.uint8)
    outcome = jaxdef.run(attacks.PGD(steps=5), model, images, LABELS, L0(3), eight_bit=True)
    assert (outcome.success == expected).all()
    assert (np.round(outcome.x_adv * 255) != images).any(-1).sum((1, 2)).max() == 3
    key, model_labels = jax.random.key(0), jaxdef.predict(model, images).label
    found = jaxdef.perturb(attacks.PGD(steps=5), model, key, images, LABELS, L0(3), eight_bit=True)
    assert (jaxdef.predict(model, found).label != model_labels).any()
    with pytest.raises(InputError, match="rounding to 8 bits"):
        jaxdef.run(attacks.FGSM(), model, images, LABELS, Dithered(3), eight_bit=True)
