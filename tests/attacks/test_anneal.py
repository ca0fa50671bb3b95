import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds, LinearConstraint, milp

import jaxdef
from jaxdef import L2, Linf, attacks
from jaxdef.attacks.gradient.soft_relu import Softness, SoftReLUs
from jaxdef.testing.toy import toy_problem

KEY = jax.random.key(0)
Z = np.float32([-2, -0.5, 0.25, 1, -1, 3])
SIGNS = np.float32([1, 1, 1, -1, -1, -1])


def slopes(activation, helping, hindering):
    def apply(signs, x):
        total = (activation(x.reshape(1, -1)) * signs).sum(1)
        return jnp.stack([total, -total], 1)

    model = jaxdef.Classifier(apply, SIGNS)
    soft = SoftReLUs(model, Softness(jnp.float32(helping), jnp.float32(hindering)))
    image = Z.reshape(1, 2, 3, 1)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: soft(KEY, x).scores[0, 0]))(image)
    assert value == pytest.approx(model(KEY, image).scores[0, 0])
    return gradient.ravel() * SIGNS


@pytest.mark.parametrize(
    ("activation", "leak"),
    [
        (jax.nn.relu, 0),
        (jax.nn.relu6, 0),
        (lambda z: jnp.maximum(0, z), 0),
        (lambda z: jnp.where(z > 0, z, 0), 0),
        (lambda z: jax.nn.leaky_relu(z, 0.2), 0.2),
    ],
)
def test_a_rectifier_keeps_its_value_and_gets_the_stated_slope(activation, leak):
    width = np.where(SIGNS > 0, 0.5, 0.1) * np.sqrt((Z**2).mean())
    slope = 0.5 + 0.5 * Z / np.hypot(Z, width)
    np.testing.assert_allclose(slopes(activation, 0.5, 0.1), leak + (1 - leak) * slope, atol=1e-6)
    np.testing.assert_allclose(slopes(activation, 0, 0), np.where(Z > 0, 1, leak), atol=1e-6)


@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.elu, lambda z: jnp.maximum(z, 0.5)])
def test_other_activations_keep_their_gradient(activation):
    exact = jax.vmap(jax.grad(activation))(Z)
    np.testing.assert_allclose(slopes(activation, 0.5, 0.1), exact, atol=1e-6)


def hidden_layer(weights, images):
    first, bias, second, offset = weights
    return jax.nn.relu(images.reshape(len(images), -1) @ first + bias) @ second + offset


def least_margin(weights, image, radius):
    """Of class 0 over class 1, exactly. The variables are pixels, units, and their switches."""
    first, bias, second, offset = (np.float64(x) for x in weights)
    pixels, units = first.shape
    low, high = (np.clip(image.ravel() + x, 0, 1) for x in (-radius, radius))
    big, one, none = np.diag(np.abs(first).sum(0) + np.abs(bias)), np.eye(units), 0 * first.T
    rows = [
        LinearConstraint(np.hstack([-first.T, one, 0 * one]), lb=bias),
        LinearConstraint(np.hstack([-first.T, one, big]), ub=bias + big.diagonal()),
        LinearConstraint(np.hstack([none, one, -big]), ub=0),
    ]
    found = milp(
        np.r_[np.zeros(pixels), second[:, 0] - second[:, 1], np.zeros(units)],
        constraints=rows,
        integrality=np.arange(pixels + 2 * units) >= pixels + units,
        bounds=Bounds(np.r_[low, np.zeros(2 * units)], np.r_[high, [np.inf] * units, [1] * units]),
        options={"mip_rel_gap": 1e-6},
    )
    return found.fun + offset[0] - offset[1]


@pytest.fixture(scope="module")
def solved():
    """A network whose units are mostly off, and the least margin within 0.25 of each image."""
    generator = np.random.default_rng(0)
    first = generator.normal(size=(36, 12))
    weights = first, -0.5 * first.sum(0) - 4.5, generator.normal(size=(12, 2)), np.r_[11.0, 0]
    weights[1][0], weights[2][0] = weights[1][0] + 6, weights[2][0] / 10  # One is on, and weak.
    weights, images = jax.tree.map(
        np.float32, (weights, generator.uniform(0.3, 0.7, (16, 6, 6, 1)))
    )
    least = np.array([least_margin(weights, x, 0.25) for x in images])
    return jaxdef.Classifier(hidden_layer, weights), images, np.zeros(16, int), least


@pytest.mark.slow
def test_it_reaches_the_exact_least_margin_where_exact_gradients_stop_short(solved):
    model, images, labels, least = solved

    def excess(attack):
        scores = jaxdef.predict(
            model, jaxdef.craft(attack, model, images, labels, Linf(0.25))
        ).scores
        return scores[:, 0] - scores[:, 1] - least

    soft, exact = (excess(attacks.Anneal(revisits=0, softness=x)) for x in (0.3, 0.0))
    revisited = excess(attacks.Anneal(revisits=100))
    assert (exact > 1).sum() > (soft > 1).sum() and soft.mean() > revisited.mean()
    assert revisited.min() > -1e-3 and revisited.max() < 0.01


@pytest.mark.slow
def test_thorough_breaks_exactly_the_images_that_an_exact_solver_does(solved):
    model, images, labels, least = solved
    auto = attacks.Auto(effort="thorough", queries=25, sweep_images=0, apart_images=0)
    outcome = jaxdef.run(auto, model, images, labels, Linf(0.25))
    assert 2 < (least < 0).sum() < 13 and (outcome.success == (least < 0)).all()
    assert sum(broken for name, _, broken in outcome.passes if "anneal" in name) > 0


@pytest.mark.parametrize(
    ("threat", "dual", "targeted"), [(Linf(0.006), 1, True), (L2(0.035), 2, False)]
)
def test_on_a_linear_model_it_gains_what_the_dual_norm_allows(threat, dual, targeted):
    toy, images, labels = toy_problem(8)
    before, rows = jaxdef.predict(toy, images).scores, np.arange(8)
    reach = threat.eps * np.linalg.norm(toy.weights.T[labels, None] - toy.weights.T, dual, axis=2)
    best = np.where(reach > 0, before - before[rows, labels, None] + reach, -np.inf)
    targets, attack = best.argmax(1), attacks.Anneal(steps=20, revisits=3)
    found = jaxdef.craft(attack, toy, images, labels, threat, targets=targets if targeted else None)
    after = jaxdef.predict(toy, found).scores
    gained = (after - before)[rows, targets] - (after - before)[rows, labels]
    # A target must pass the other classes too, which may cost it some of its lead.
    assert np.median(gained / reach[rows, targets]) == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_each_class_gets_a_run_and_then_the_nearest_gets_the_most():
    scores = np.float32([3, 9, 8, 1, 5.5, 7])
    model = jaxdef.Classifier(lambda scores, x: scores + 0 * x.sum((1, 2, 3))[:, None], scores)
    image, attack = (
        np.full((3, 5, 1), 0.5, np.float32),
        attacks.Anneal(steps=1, classes=4, revisits=7),
    )
    task = jaxdef.Task(image, jaxdef.Untargeted(1), Linf(0.1), image[None][:0], 6)
    init, step = jax.jit(attacks.Anneal.init), jax.jit(attacks.Anneal.step)
    state, targets = init(attack, KEY, task), []
    while not attack.done(task, state):
        targets.append(int(state.run.best.target))
        state, _ = step(attack, jaxdef.Objective(task, KEY, model, KEY), state)
    assert len(targets) == attack.estimate_steps() and targets[2:10:2] == [2, 5, 4, 0]
    assert sorted(targets[10::2]) == [2, 2, 2, 2, 4, 5, 5]


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.2)])
def test_among_many_classes_it_aims_at_those_with_least_margin_for_their_slope(threat):
    # Classes 1 to 15 trail least, and cannot move. Class 16 trails further, and is within reach.
    offsets, weights = -np.arange(40, dtype=np.float32), np.zeros((4, 40), np.float32)
    offsets[16:] -= 100
    offsets[17:] -= 200
    weights[:, 16] = 400, -400, 400, -400

    def scores(images):
        return (images.reshape(len(images), -1) - 0.5) @ weights + offsets

    grey, attack = (
        np.full((4, 2, 2, 1), 0.5, np.float32),
        attacks.Anneal(steps=5, classes=2, revisits=0, softness=0.0),
    )
    outcome = jaxdef.run(attack, scores, grey, np.zeros(4, int), threat, stop_early=False)
    assert outcome.prediction.tolist() == [16] * 4
    assert outcome.queries.tolist() == [3 * 6 + 20] * 4


@pytest.mark.parametrize(
    "bad", [{"steps": 0}, {"classes": 0}, {"revisits": -1}, {"softness": -1.0}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(jaxdef.InputError, match=next(iter(bad))):
        attacks.Anneal(**bad)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
def test_a_pytorch_module_is_softened_if_it_is_compiled(compiled):
    torch = pytest.importorskip("torch")

    class Dormant(torch.nn.Module):
        """Its one unit is off wherever a search starts."""

        def forward(self, x):
            assert compiled or x.max() <= 1  # A condition on the image cannot be compiled.
            unit = torch.relu(x.mean((1, 2, 3)) - 0.57)
            return torch.stack([0.01 - unit, unit], 1)

    grey, attack = np.full((2, 8, 8, 1), 0.5, np.float32), attacks.Anneal(steps=5, revisits=0)
    labels = np.zeros(2, int)
    outcome = jaxdef.run(attack, Dormant().eval(), grey, labels, Linf(0.1), allow="zero-gradient")
    assert outcome.success.tolist() == [compiled] * 2


def test_it_returns_its_least_margin_however_large_the_logits_are():
    def model(x):
        lead = 1e5 * x.mean((1, 2, 3))
        return jnp.stack([lead, -lead], 1)

    grey, attack = np.full((2, 4, 4, 1), 0.5, np.float32), attacks.Anneal(steps=5, revisits=0)
    found = jaxdef.craft(attack, model, grey, np.zeros(2, int), Linf(0.1))
    np.testing.assert_allclose(found, 0.4, atol=1e-6)
