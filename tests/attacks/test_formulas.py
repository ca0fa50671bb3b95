"""Attacks against calculations by hand, in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, Linf, attacks

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.uniform(0.3, 0.7, (2, 4, 4, 3)).astype(np.float32)
NORMAL = GENERATOR.normal(size=(4, 4, 3)).astype(np.float32)
LABELS = np.zeros(2, int)


def two_classes(rival_score):
    def logits(images):
        rival = rival_score(images).sum((1, 2, 3))
        return jnp.stack([jnp.zeros_like(rival), rival], -1)

    return logits


wavy = two_classes(lambda x: jnp.sin(40 * x) * NORMAL - 10)
linear = two_classes(lambda x: (x - 0.5) * NORMAL - 0.05)
MARGINS = -np.asarray(linear(IMAGES))[:, 1]


def wavy_gradient(x):
    return 40 * np.cos(40 * x) * NORMAL


def test_two_mim_steps():
    x, velocity = IMAGES, 0
    for _ in range(2):
        gradient = wavy_gradient(x)
        velocity = 0.7 * velocity + gradient / np.abs(gradient).sum((1, 2, 3), keepdims=True)
        x = np.clip(x + 0.03 * np.sign(velocity), IMAGES - 0.05, IMAGES + 0.05)
    found = jaxdef.craft(
        attacks.MIM(steps=2, step_size=0.03, momentum=0.7), wavy, IMAGES, LABELS, Linf(0.05)
    )
    np.testing.assert_allclose(found, x, atol=1e-6)


def test_three_bim_steps():
    x = IMAGES
    for _ in range(3):
        x = np.clip(x + 0.02 * np.sign(wavy_gradient(x)), IMAGES - 0.05, IMAGES + 0.05)
    found = jaxdef.craft(attacks.BIM(steps=3, step_size=0.02), wavy, IMAGES, LABELS, Linf(0.05))
    np.testing.assert_allclose(found, x, atol=1e-6)


def test_straight_taig_integrates_from_black():
    model = two_classes(lambda x: jnp.sin(7 * x) * NORMAL)
    integral = IMAGES * sum(np.cos(7 * IMAGES * i / 4) * NORMAL for i in range(5))
    attack = attacks.TAIG(steps=1, step_size=0.01, segments=4, random_path=False)
    found = jaxdef.craft(attack, model, IMAGES, LABELS + 1, Linf(0.05))
    np.testing.assert_allclose(found, IMAGES - 0.01 * np.sign(integral), atol=1e-6)


def test_pgd_with_huge_steps_stays_inside():
    found = jaxdef.craft(attacks.PGD(steps=50, step_size=0.4), wavy, IMAGES, LABELS, Linf(0.4))
    assert np.abs(found - IMAGES).max() <= 0.4 + 1e-6
    assert found.min() == 0 and found.max() == 1


def test_restarts_keep_the_strongest_run():
    def reached(restarts):
        attack = attacks.PGD(steps=2, step_size=0.001, restarts=restarts)
        return wavy(jaxdef.craft(attack, wavy, IMAGES, LABELS, Linf(0.1)))[:, 1]

    assert (reached(30) > reached(1)).all()


def test_apgd_finds_an_interior_peak_that_fixed_steps_jump_over():
    peak = IMAGES[0] + 0.013
    model = two_classes(lambda x: -((x - peak) ** 2) - 1)
    found = jaxdef.craft(attacks.APGDCE(steps=100), model, IMAGES[:1], LABELS[:1], Linf(0.1))
    assert np.abs(found - peak).max() < 0.003


@pytest.mark.parametrize("overshoot", [0.02, 0.5])
@pytest.mark.parametrize(("threat", "dual"), [(L2(), 2), (Linf(), 1)])
def test_deepfool_overshoots_as_told(overshoot, threat, dual):
    outcome = jaxdef.run(attacks.DeepFool(overshoot=overshoot), linear, IMAGES, LABELS, threat)
    expected = (1 + overshoot) * MARGINS / np.linalg.norm(NORMAL.ravel(), dual)
    np.testing.assert_allclose(outcome.distance, expected, rtol=2e-3)


@pytest.mark.parametrize("radius", [np.inf, 5.0])
def test_cw_reaches_the_confidence_asked_for(radius):
    outcome = jaxdef.run(
        attacks.CW(steps=100, searches=6, initial_constant=0.1, confidence=1.0),
        linear,
        IMAGES,
        LABELS,
        L2(radius),
    )
    assert (linear(outcome.x_adv)[:, 1] >= 1).all()
    if np.isinf(radius):
        closest = (MARGINS + 1) / np.linalg.norm(NORMAL)
        np.testing.assert_allclose(outcome.distance, closest, rtol=0.02)


def test_ead_returns_the_cheapest_successful_iterate_of_fista():
    image, steps, constant, beta = IMAGES[0], 30, 0.5, 0.002
    point, ahead, successes = image, image, []
    for step in range(steps):
        if linear(point[None])[0, 1] >= 1e-4:
            successes.append(point - image)
        gradient = 2 * (ahead - image) - constant * (linear(ahead[None])[0, 1] < 1e-4) * NORMAL
        change = ahead - 0.01 * np.sqrt(1 - step / steps) * np.asarray(gradient) - image
        previous, point = point, image + np.sign(change) * np.maximum(np.abs(change) - beta, 0)
        ahead = point + step / (step + 3) * (point - previous)
    best = min(successes, key=lambda change: (change**2).sum() + beta * np.abs(change).sum())

    attack = attacks.EAD(
        steps=steps, searches=1, initial_constant=constant, beta=beta, abort_early=False
    )
    found = jaxdef.craft(attack, linear, IMAGES, LABELS, L2())
    np.testing.assert_allclose(found[0] - image, best, atol=1e-5)


def test_ead_trades_l2_for_sparsity():
    def change(beta):
        attack = attacks.EAD(steps=100, searches=6, initial_constant=0.1, beta=beta, rule="l1")
        outcome = jaxdef.run(attack, linear, IMAGES, LABELS, L1())
        assert outcome.success.all()
        return outcome.x_adv - IMAGES

    dense, sparse = change(0.0), change(0.01)
    assert np.abs(sparse).sum() < 0.9 * np.abs(dense).sum()
    assert (sparse == 0).mean() > 0.4 > (dense == 0).mean()
