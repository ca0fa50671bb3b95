"""The kernels for an attack's own arithmetic give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdef import L1, L2
from jaxdef.attacks.gradient.fab_projection import to_plane
from jaxdef.compiler import has_cpu_kernels, ops, optimised
from tests.compiler.guard_pages import guarding_kernels
from tests.compiler.support import assert_same, normal, steps_of

pytestmark = pytest.mark.skipif(not has_cpu_kernels(), reason="there are no kernels for this host")
SHAPE = 13, 15, 3


def images(count, seed=0):
    return np.clip(0.5 + 0.3 * normal(count, *SHAPE, seed=seed), 0, 1)


def projections(_, eps, images, points):
    def one(image, point):
        moves = [to_plane(x, image, point - 0.5, image[0, 0, 0] - 0.5) for x in ("linf", "l1")]
        return L1(eps).project(image, point), L2(eps).project(image, point), moves

    return jax.vmap(one)(images, points)


@pytest.mark.parametrize("count", [1, 13])
def test_projections_with_loops_become_one_kernel(count):
    arguments = None, np.float32(2.5), images(count), images(count, seed=1)
    steps = steps_of(projections, *arguments)
    assert steps.count(ops.KernelCall) == 1 and not {ops.Opaque, ops.Reduce} & set(steps)
    assert_same(projections, *arguments, tolerance=1e-4)


def special_cases(_, x, y):
    places = np.indices(SHAPE, np.int32)[1]
    counts = jnp.count_nonzero(x > 0.5, axis=(1, 2, 3), keepdims=True)
    by_image = {"axis": (1, 2, 3)}
    return (
        *(jnp.maximum(x, y), jnp.minimum(x, y), jnp.clip(x, 0, 1), jnp.sign(x), jnp.nan_to_num(x)),
        *(jnp.log1p(x), jax.lax.erf_inv(x), jnp.isfinite(x), x != y, (x > y) ^ (places < 4)),
        *(x.max(**by_image), x.min(**by_image), x.sum(**by_image), (x > 2).any(**by_image)),
        (x < 2).all(**by_image),
        jnp.where(places * 40 < counts, y * np.float32([1, 2, 3]), jnp.float32(counts)),
        (y - x).sum(1) * 2,  # XLA's part.
        y * y.sum(0) + y.sum((1, 2), keepdims=True),
    )


@pytest.mark.parametrize("any_machine", ["avx-512", "avx2"], indirect=True)
def test_each_operation_treats_special_values_rightly(any_machine):
    x, y = 2 * images(13) - 1, images(13, seed=1)
    x[0, 0, :4] = np.reshape(
        [np.nan, np.inf, -np.inf, 0, 1, -1, 1e-20, -1e-6, 3, -2, 1e30, 0.9999], (4, 3)
    )
    x[1, -1, -1, -1], y[2, 0, 0, 0] = np.inf, np.nan
    with np.errstate(invalid="ignore"):  # NumPy takes the extremes here, as XLA's may drop a NaN.
        expected = jax.jit(lambda: special_cases(None, x, y))()
    found = optimised(special_cases)(None, x, y)
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 2e-6 if ours.shape == x.shape else 1e-4
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def test_samples_match_and_no_access_strays():
    def samples(_, numbers, images):
        keys = jax.vmap(jax.random.key)(numbers)
        drawn = [jax.vmap(threat.sample)(keys, images) for threat in (L1(40.0), L2(3.0))]
        return drawn, jax.vmap(L1(2.0).project)(images, drawn[1]), drawn[0] > images

    with guarding_kernels() as drivers:
        assert_same(samples, None, np.arange(3), images(3), tolerance=1e-5)
    assert any(x.startswith("per_image") for x in drivers)


def test_a_large_image_of_equal_values_is_summed_closely():
    x = np.full((2, 224, 224, 3), 0.1, np.float32)
    found = optimised(lambda _, x: jnp.abs(x).sum((1, 2, 3)))(None, x)
    np.testing.assert_allclose(found, x[0].astype(float).sum(), rtol=2e-6)


def test_three_channels_are_not_taken_for_three_images():
    def normalised(_, x, mean):
        x = jnp.abs(x - mean) * mean.reshape(1, 1, 1, 3) + x.mean((0, 1, 2), keepdims=True)
        return x / (x * mean.reshape(3, 1, 1, 1)).sum((1, 2, 3), keepdims=True)

    assert_same(normalised, None, images(3), np.float32([0.2, 0.5, 0.9]), tolerance=1e-5)
