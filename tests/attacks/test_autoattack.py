"""AutoAttack and its own parts: FAB, and APGD in L1. Linear models give the exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, InputError, Linf
from jaxdef.attacks import APGDCE, APGDT, FAB, FGSM, Anneal, Auto, AutoAttack, Cascade
from jaxdef.attacks.autoattack import attacks_of
from jaxdef.attacks.cascade import named_members
from jaxdef.attacks.gradient.fab_projection import to_plane
from jaxdef.cli.evaluate import AttackFlags, _attacks
from jaxdef.testing.toy import toy_problem
from tests.attacks.linear_optima import ORDERS, THREATS, least, optima, problem

KEY = jax.random.key(0)


def probes(attack, model, task):
    """Every probe of one search."""
    state, step, found = attack.init(KEY, task), jax.jit(type(attack).step), []
    while not attack.done(task, state):
        state, probe = step(attack, jaxdef.Objective(task, KEY, model, KEY), state)
        found.append(probe)
    return found


@pytest.mark.parametrize("norm", ORDERS)
def test_fabs_projection_is_the_least_move_to_the_plane(norm):
    generator, project = np.random.default_rng(0), jax.jit(to_plane, static_argnums=0)
    point = generator.normal(0.5, 0.4, 200).clip(0, 1).astype(np.float32)
    normal = (generator.standard_t(2, 200) * (generator.random(200) < 0.9)).astype(np.float32)
    for rise in 0.01, -3.0, 40.0, -90.0:
        move = np.asarray(project(norm, point, normal, rise))
        assert move @ normal == pytest.approx(rise, rel=1e-3)
        assert np.abs(point + move - 0.5).max() <= 0.5 + 1e-6
        shortest = least(norm, np.float64(point), np.sign(rise) * np.float64(normal), abs(rise))
        assert np.linalg.norm(move, ORDERS[norm]) == pytest.approx(shortest, rel=1e-3)
    corner = np.where(normal == 0, point, normal > 0)
    np.testing.assert_allclose(point + project(norm, point, normal, 1e9), corner, atol=1e-6)
    assert not project(norm, point, 0 * normal, 1.0).any()


def test_fabs_steps_are_the_papers_toward_each_class_in_turn():
    toy, images, labels = toy_problem()
    image, label = images[0].ravel(), labels[0]
    task = jaxdef.Task(images[0], jaxdef.Untargeted(label), L2(), images[:0], 4)
    expected = []
    for rival in np.argsort((0.5 - image) @ toy.weights)[1:3]:
        normal, point = toy.weights[:, rival] - toy.weights[:, label], image
        for _ in range(3):
            own, direct = (
                -((x - 0.5) @ normal) * normal / (normal @ normal) for x in (point, image)
            )
            near, far = np.linalg.norm([own, direct], axis=1)
            alpha = min(near / (near + far), 0.1)
            point = (1 - alpha) * (point + 1.05 * own) + alpha * (image + 1.05 * direct)
            expected.append(point)
            if ((point - 0.5) @ toy.weights).argmax() != label:
                point = 0.1 * image + 0.9 * point
    found = [probe.point.ravel() for probe in probes(FAB(steps=3, classes=2), toy, task)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shrinks", "radii"), [(True, [3] * 7 + [2] * 7 + [1] * 9), (False, [1] * 21)]
)
def test_a_run_in_l1_has_three_radii_if_it_shrinks(shrinks, radii):
    toy, images, labels = problem()
    task = jaxdef.Task(images[0], jaxdef.Untargeted(labels[0]), L1(0.5), images[:0], 5)
    found = probes(APGDCE(steps=20, restarts=2, shrinks=shrinks), toy, task)
    multiples = [np.ceil(task.distance(probe.point) / 0.5 - 1e-3) for probe in found]
    assert multiples == radii * 2


@pytest.mark.parametrize(
    ("attack", "slack"), [(APGDT(classes=3), 1.25), (Anneal(steps=10, revisits=1), 1.03)]
)
def test_a_linear_model_is_broken_just_beyond_its_optimum_in_l1_and_never_within(attack, slack):
    toy, images, labels = toy_problem(8, (8, 8, 3))
    optimum = optima("l1", toy, images, labels).min(1)
    for factor in 0.99, slack:
        examples = jaxdef.perturb(attack, toy, KEY, images, labels, L1(factor * optimum))
        assert ((toy(KEY, examples).label != labels) == (factor > 1)).all()
        assert (jnp.abs(examples - images).sum((1, 2, 3)) <= 1.0001 * factor * optimum).all()


@THREATS
def test_the_budgets_are_the_authors(threat):
    ce, targeted, fab, square = attacks_of("standard", threat).attacks
    in_l1 = threat.name == "l1"
    assert (ce.steps, ce.restarts, ce.shrinks) == (100, 5 if in_l1 else 1, True)
    assert (targeted.steps, targeted.restarts, targeted.classes) == (100, 1, 5 if in_l1 else 9)
    assert (fab.steps, fab.classes, square.queries, square.nudges) == (100, 9, 5000, 0)
    random = named_members(attacks_of("rand", threat))
    assert list(random) == ["apgd-ce", "apgd-dlr"]
    assert {(x.draws, x.base.steps, x.base.shrinks) for x in random.values()} == {(20, 100, False)}


@pytest.mark.slow
def test_the_suite_leaves_exactly_the_robust_images_and_the_report_names_it(tmp_path):
    toy, images, labels = toy_problem(8, classes=10)
    distances = optima("l1", toy, images, labels).min(1)
    threat = L1(float(np.median(distances)))
    results = jaxdef.evaluate("autoattack", toy, images, labels, threat, out=tmp_path)
    names, given, _ = zip(*results.details["passes"], strict=True)
    assert names == ("apgd-ce", "apgd-t", "fab-t", "square") and given[-1] == 4
    with np.load(tmp_path / "adversarial" / "autoattack.npz") as found:
        np.testing.assert_array_equal(found["success"], distances < threat.eps)
        np.testing.assert_array_equal(found["queries"], np.where(found["success"], 0, 5000))
    page = (tmp_path / "report.html").read_text()
    assert "AutoAttack ran in its standard version: APGD-CE (5 runs)" in page
    assert "setting, the model can abstain, which is no success" in page  # The toy has a gate.


@pytest.mark.slow
def test_a_random_model_gets_the_rand_version_also_within_a_cascade():
    toy, images, labels = toy_problem(classes=2)
    attack = Cascade([AutoAttack()])
    outcome = jaxdef.run(attack, toy.replace(error_rate=0.1), images, labels, Linf(1e-3))
    assert [name for name, *_ in outcome.passes] == ["autoattack/apgd-ce", "autoattack/apgd-dlr"]
    version, differences = outcome.protocol
    assert "rand version" in version and "20 draws" in version
    assert "plain margin" in differences and "one fresh draw" in differences


def test_what_is_not_standard_is_said():
    toy, images, labels = toy_problem()
    outcome = jaxdef.run(AutoAttack(), toy, images, labels, Linf(0.2), eight_bit=True)
    assert outcome.passes == (("apgd-ce", 4, 4),)
    assert "only 4 classes" in outcome.protocol[1] and "8-bit" in outcome.protocol[1]
    assert not jaxdef.run(FGSM(), toy, images, labels, Linf(0.2)).protocol


def test_its_budgets_cannot_be_changed():
    for flags, message in [
        ({"queries": 100}, "standard ones"),
        ({"set": ("autoattack.steps=10",)}, "not one of: version"),
        ({"set": ("autoattack.version=plus",)}, "standard or rand"),
    ]:
        with pytest.raises(InputError, match=message):
            _attacks(AttackFlags(attacks=("autoattack",), **flags))
    toy, images, labels = toy_problem()
    with pytest.raises(InputError, match="autoattack"):
        jaxdef.craft(AutoAttack(), toy, images, labels, Linf(0.1))


@pytest.mark.slow
def test_auto_in_l1_leaves_exactly_the_robust_images():
    toy, images, labels = problem()
    distances = optima("l1", toy, images, labels).min(1)
    auto, threat = (
        Auto(effort="quick", queries=100, side_work="none"),
        L1(float(np.median(distances))),
    )
    outcome = jaxdef.run(auto, toy, images, labels, threat)
    np.testing.assert_array_equal(outcome.success, distances < threat.eps)
    assert {"square", "short-square"} & {name.split("+")[0] for name, *_ in outcome.passes}
