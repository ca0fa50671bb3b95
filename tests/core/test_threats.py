import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize

from jaxdef import L1, L2, InputError, Linf

SHAPE = (3, 4, 2)
ORDERS = {Linf: np.inf, L2: 2, L1: 1}
project = jax.jit(lambda threat, image, point: threat.project(image, point))


def pixels(low, high):
    return arrays(np.float32, SHAPE, elements=st.floats(low, high, width=32))


@pytest.mark.parametrize("kind", ORDERS)
@settings(max_examples=60)
@given(image=pixels(0, 1), point=pixels(-3, 3), eps=st.floats(0, 1))
def test_projection_lands_inside_and_then_stays(kind, image, point, eps):
    once = np.asarray(project(kind(eps), image, point))
    assert once.min() >= 0 and once.max() <= 1
    assert np.linalg.norm((once - image).ravel(), ORDERS[kind]) <= eps + 2e-6
    np.testing.assert_allclose(project(kind(eps), image, once), once, atol=2e-6)


@pytest.mark.parametrize("eps", [0.005, 0.05, 5.0])
def test_l1_projection_of_many_tiny_changes_stays_within_the_radius(eps):
    image = np.random.default_rng(0).uniform(0.5, 0.7, (224, 224, 3)).astype(np.float32)
    found = np.asarray(project(L1(eps), image, image + np.float32(0.25)))
    # Each value's share of the radius is rounded down to whole steps of 2⁻²⁴.
    assert eps - image.size * 2**-24 <= np.abs(found - image).sum(dtype=float) <= eps * (1 + 1e-5)


@pytest.mark.parametrize("eps", [0.5, 3.0])
def test_l1_projection_is_the_nearest_point_within_the_radius_and_the_pixel_range(eps):
    generator = np.random.default_rng(0)
    image = generator.normal(0.5, 0.5, SHAPE).clip(0, 1).astype(np.float32)
    point = image + generator.normal(0, 0.5, SHAPE).astype(np.float32)
    found = np.asarray(project(L1(eps), image, point))
    # A quadratic program in the rises and the falls of the pixels.
    wanted, ends = (point - image).ravel(), np.append(1 - image, image)
    moves = minimize(
        lambda x: np.sum((x[: image.size] - x[image.size :] - wanted) ** 2),
        np.zeros(len(ends)),
        bounds=[(0, end) for end in ends],
        constraints={"type": "ineq", "fun": lambda x: eps - x.sum()},
        tol=1e-12,
    ).x.reshape(2, *SHAPE)
    np.testing.assert_allclose(found, image + moves[0] - moves[1], atol=1e-4)
    assert np.abs(found - image).sum() == pytest.approx(eps, rel=1e-5)


@pytest.mark.parametrize("kind", ORDERS)
def test_samples_are_uniform_in_the_ball(kind):
    image, threat = jnp.full((1, 3, 1), 0.5), kind(0.2)
    keys = jax.random.split(jax.random.key(0), 4000)
    distances = jax.jit(jax.vmap(lambda k: threat.distance(image, threat.sample(k, image))))(keys)
    # In three dimensions, half the radius holds an eighth of the volume.
    assert distances.max() <= 0.2 + 1e-6
    assert np.mean(distances < 0.1) == pytest.approx(1 / 8, abs=0.02)


@pytest.mark.parametrize(("kind", "dual"), [(Linf, 1), (L2, 2), (L1, np.inf)])
@pytest.mark.parametrize("scale", [1, 1e-25])
def test_ascent_attains_the_dual_norm(kind, dual, scale):
    gradient = np.random.default_rng(0).normal(size=SHAPE)
    gain = np.vdot(kind(1.0).ascent(jnp.asarray(gradient * scale)), gradient)
    assert gain == pytest.approx(np.linalg.norm(gradient.ravel(), dual), rel=1e-5)


@pytest.mark.parametrize("kind", ORDERS)
def test_a_compiled_ascent_of_no_gradient_is_no_step(kind):
    assert (jax.jit(kind(1.0).ascent)(jnp.zeros(SHAPE)) == 0).all()


def test_float32_rounding_at_the_radius_counts_as_inside():
    threat, levels = Linf(8 / 255), np.arange(256, dtype=np.float32) / 255
    for sign in (1, -1):
        assert threat.allows(threat.distance(levels, levels + np.float32(sign * 8 / 255)))
    assert not threat.allows(8.01 / 255)


@pytest.mark.parametrize(("eps", "message"), [(8, "8/255"), (-0.1, "at least 0"), (np.nan, "nan")])
def test_bad_radii_are_refused(eps, message):
    with pytest.raises(InputError, match=message):
        Linf(eps)
