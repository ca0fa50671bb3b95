"""8-bit examples, against the exact optimum of a linear model on the grid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, InputError, Linf, attacks
from jaxdef.core.eight_bit import onto_grid

SHAPE, KEY = (12, 12, 3), jax.random.key(0)
DRAWS = np.random.default_rng(0)
NORMAL = DRAWS.laplace(size=SHAPE).astype(np.float32)
PIXELS = DRAWS.integers(60, 190, (1, *SHAPE), np.uint8)
IMAGES, LABELS = PIXELS / np.float32(255), np.zeros(1, int)
# The squared radius in levels. It allows a third of a level in each value, as 0.5 does on ImageNet.
BUDGET = 48
EPS = BUDGET**0.5 / 255

snap = jax.jit(jax.vmap(onto_grid, (None, 0, 0)))


class OwnL2(jaxdef.Threat):
    def distance(self, image, point):
        return L2().distance(image, point)

    def project(self, image, point):
        return L2(self.eps).project(image, point)


def best_gain(budget):
    """The most that w·δ can be over whole levels with ‖δ‖² ≤ budget, by dynamic programming."""
    best = np.zeros(budget + 1)
    for weight in np.abs(NORMAL).ravel():
        before = best.copy()
        for size in range(1, int(budget**0.5) + 1):
            best[size**2 :] = np.maximum(best[size**2 :], before[: -(size**2)] + weight * size)
    return best[-1] / 255


def linear(needed, images):
    lead = ((images - IMAGES) * NORMAL).sum((1, 2, 3)) - needed
    return jnp.stack([-lead, lead], 1)


def needing(gain):
    return jaxdef.Classifier(linear, np.float32(gain))


def assert_on_grid(examples):
    np.testing.assert_allclose(examples * 255, np.round(examples * 255), atol=1e-3)


@pytest.mark.parametrize("kind", [Linf, L2, L1, OwnL2])
def test_any_point_comes_onto_the_grid_within_the_radius_and_stays_there(kind):
    draws = np.random.default_rng(1)
    images = draws.integers(-20, 275, (64, *SHAPE)).clip(0, 255) / np.float32(255)
    images[:8] = 200 / np.float32(255)  # The values' rounding errors then add up.
    changes = draws.normal(size=images.shape) * 10 ** draws.uniform(-4, 0, (64, 1, 1, 1))
    changes[::2] = np.sign(changes[::2]) * np.abs(changes[::2]).mean((1, 2, 3), keepdims=True)
    for eps in 0.0, 0.6 / 255, 7 / 255, 0.1, 1.0:
        threat = kind(eps)
        points = jax.vmap(threat.project)(images, np.float32(images + changes))
        found = snap(threat, images, points)
        assert_on_grid(found)
        assert threat.allows(jax.vmap(threat.distance)(images, found)).all()
        assert found.min() >= 0 and found.max() <= 1
        np.testing.assert_allclose(snap(threat, images, found), found, atol=1e-6)


@pytest.mark.parametrize("budget", [1, 5, BUDGET, 400])
def test_the_steepest_change_becomes_the_best_on_the_grid(budget):
    threat = L2(budget**0.5 / 255)
    found = snap(threat, IMAGES, IMAGES + threat.eps * NORMAL / np.linalg.norm(NORMAL))
    assert ((found - IMAGES) * NORMAL).sum() > 0.985 * best_gain(budget)


@pytest.mark.parametrize(("threat", "moved"), [(L2(EPS), BUDGET), (L1(30 / 255), 30)])
def test_equal_values_still_use_the_whole_radius(threat, moved):
    point = threat.project(IMAGES[0], IMAGES[0] + np.sign(NORMAL))
    levels = np.round(255 * (snap(threat, IMAGES, point[None]) - IMAGES))
    assert (levels * np.sign(NORMAL)).sum() == np.abs(levels).sum() == moved


@pytest.mark.parametrize(("threat", "share"), [(L2(EPS), 0.98), (OwnL2(EPS), 0.93)])
def test_pgd_breaks_what_an_eight_bit_image_can_and_nothing_else(threat, share):
    for needed, breaks in (share, True), (1.001, False):
        model = needing(needed * best_gain(BUDGET))
        outcome = jaxdef.run(attacks.PGD(), model, PIXELS, LABELS, threat, eight_bit=True)
        assert outcome.success.tolist() == [breaks]
        assert_on_grid(outcome.x_adv)


def test_a_transferred_example_is_as_strong_as_the_grid_allows():
    examples = jaxdef.craft(attacks.MIM(), needing(1), PIXELS, LABELS, L2(EPS), eight_bit=True)
    assert ((examples - IMAGES) * NORMAL).sum() > 0.98 * best_gain(BUDGET)


@pytest.mark.parametrize(
    ("attack", "most"),
    [
        (attacks.DeepFool(), 1.05),
        pytest.param(attacks.HopSkipJump(queries=3000), 1.3, marks=pytest.mark.slow),
        pytest.param(attacks.FMN(), 1.03, marks=pytest.mark.slow),
        pytest.param(attacks.TtBA(queries=3000), 1.7, marks=pytest.mark.slow),
    ],
)
def test_the_least_distance_is_near_the_least_on_the_grid(attack, most):
    model = needing(0.999 * best_gain(BUDGET))
    starts = np.uint8(PIXELS + 20 * np.sign(NORMAL)), LABELS + 1
    found = jaxdef.perturb(attack, model, KEY, PIXELS, LABELS, L2(), starts=starts, eight_bit=True)
    assert_on_grid(found)
    assert model(KEY, found).label == 1 and np.linalg.norm(found - IMAGES) < most * EPS


@pytest.mark.slow
def test_a_random_search_adds_up_steps_that_are_under_a_level():
    attack, model = attacks.Square(queries=2000), needing(1)
    found = jaxdef.perturb(attack, model, KEY, PIXELS, LABELS, L2(EPS), eight_bit=True)
    assert ((found - IMAGES) * NORMAL).sum() > 0.5 * best_gain(BUDGET)


@pytest.mark.slow
def test_images_off_the_grid_are_attacked_if_the_radius_reaches_it():
    offsets = np.random.default_rng(2).uniform(-0.5, 0.5, IMAGES.shape)
    images, model = np.float32(IMAGES + offsets / 255), needing(1)

    def fgsm(threat):
        return jaxdef.perturb(attacks.FGSM(), model, KEY, images, LABELS, threat, eight_bit=True)

    furthest = np.where(NORMAL > 0, np.floor(255 * images + 2), np.ceil(255 * images - 2))
    np.testing.assert_allclose(255 * fgsm(Linf(2 / 255)), furthest, atol=1e-3)
    # Rounding alone takes 6 levels of the 9. Nothing of the same length gains more than `best`.
    found = fgsm(L2(9 / 255))
    options = np.round(255 * images + np.linspace(0, 1, 2000).reshape(-1, 1, 1, 1) * NORMAL) / 255
    best = options[np.linalg.norm((options - images).reshape(2000, -1), axis=1) <= 9 / 255][-1]
    assert_on_grid(found)
    assert np.linalg.norm(found - images) <= 9 / 255
    assert ((found - images) * NORMAL).sum() > 0.97 * ((best - images) * NORMAL).sum() > 0
    with pytest.raises(InputError, match="rounding them would alone exceed the radius"):
        fgsm(L2(5 / 255))
    assert jnp.isnan(jax.jit(fgsm)(L2(5 / 255))).all()

    outcome = jaxdef.run(attacks.PGD(), model, images, LABELS, L2(9 / 255), eight_bit=True)
    assert_on_grid(outcome.x_adv)
    assert ((outcome.x_adv - images) * NORMAL).sum() > 0.97 * ((best - images) * NORMAL).sum()
    with pytest.raises(InputError, match="exceed the radius"):
        jaxdef.craft(attacks.PGD(), model, images, LABELS, L2(5 / 255), eight_bit=True)
