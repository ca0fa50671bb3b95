"""The parts of `Recipe.fast` and `fast-cnn`, against references and closed forms."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy import linalg

from jaxdef import Recipe
from jaxdef.models import layers
from jaxdef.training import loop
from jaxdef.training.muon import muon


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (6, 20)])
def test_muons_first_step_is_optaxs(shape):
    def step(optimizer):
        params = normal(*shape)
        return jax.jit(optimizer.update)(params[::-1], optimizer.init(params), params)[0]

    axes = optax.contrib.MuonDimensionNumbers(tuple(range(len(shape) - 1)), len(shape) - 1)
    theirs = optax.contrib.muon(0.1, weight_decay=0.3, muon_weight_dimension_numbers=axes)
    np.testing.assert_allclose(step(muon(0.1, 0.3, False)), step(theirs), atol=2e-5)


def test_muon_stays_bounded_on_a_gradient_of_low_rank():
    gradient, optimizer = normal(576, 2) @ normal(2, 64), muon(1.0, 0.0, False)
    update = jax.jit(optimizer.update)(gradient, optimizer.init(gradient), gradient)[0]
    values = np.linalg.svd(update, compute_uv=False)
    assert 0.6 < values[1] <= values[0] < 1.3
    assert values[2] < 0.01


def test_normalised_muon_keeps_a_kernels_norm():
    kernel, optimizer = normal(3, 3, 4, 9), muon(0.2, 0.0, True)
    update = jax.jit(optimizer.update)(kernel[::-1], optimizer.init(kernel), kernel)[0]
    assert np.linalg.norm(kernel + update) == pytest.approx(3, rel=1e-5)


def test_batch_norm_and_its_gradients_are_flaxs():
    x = 2 + normal(6, 5, 4, 3)
    variables = {
        "params": {"scale": normal(3), "bias": normal(3)[::-1]},
        "batch_stats": {"mean": normal(3), "var": normal(3) ** 2},
    }

    def results(module):
        def loss(params, x):
            y, stats = module.apply(variables | {"params": params}, x, mutable="batch_stats")
            return jax.numpy.sin(y).sum(), stats

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), True))(variables["params"], x))

    theirs = results(nn.BatchNorm(use_running_average=False, momentum=0.9))
    for found, expected in zip(results(layers._BatchNorm()), theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_the_first_layer_whitens_by_the_patches_that_it_has_seen():
    images, module = normal(4, 9, 9, 1).cumsum(1), layers.WhitenedConv(True, 9)
    variables = layers.initialise(module, 0, images)
    variables["params"]["kernel"] = np.eye(9, dtype=np.float32).reshape(3, 3, 1, 9)
    step = jax.jit(lambda variables: module.apply(variables, images, mutable="batch_stats"))
    variables |= step(variables)[1]
    padded = np.pad(images[..., 0], ((0, 0), (1, 1), (1, 1)), "edge")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).reshape(-1, 9)
    covariance = patches.T @ patches / len(patches) + layers._WHITENING_EPSILON * np.eye(9)
    folded = jax.jit(layers.fold)(**variables)
    expected = linalg.inv(linalg.sqrtm(covariance))
    np.testing.assert_allclose(folded["kernel"].reshape(9, 9), expected, atol=1e-3)
    plain = module.clone(train=False).apply({"params": folded}, images)
    np.testing.assert_allclose(plain, step(variables)[0], atol=1e-4)


class Linear(loop.Trainer):
    """Its loss has the batch's mean image for a gradient."""

    def loss(self, variables, key, inputs, labels):
        return (variables["params"] * inputs.mean(0).ravel()).sum(), {
            "steps": variables["batch_stats"]["steps"] + 1
        }


def fitted(images, recipe):
    start = {"params": np.zeros(images[0].size, np.float32), "batch_stats": {"steps": np.int32(0)}}
    labels = np.zeros(len(images), np.int32)
    return loop.fit_variables(Linear(), start, images, labels, recipe, 0)


def test_alternating_flips_show_each_image_both_ways_in_two_epochs(monkeypatch):
    seen, images = [], np.linspace(0, 1, 24, dtype=np.float32).reshape(12, 1, 2, 1)

    def record(mesh, state, trainer, recipe, rates, key, step, batch):
        seen.extend(np.asarray(loop.augment(key, batch[0], 0, True, batch[2])))
        return state, np.float32(0.1)

    monkeypatch.setattr(loop, "_step", record)
    fitted(images, Recipe(2, 4, flip=True, alternate=True))
    assert {x.tobytes() for x in seen} == {x.tobytes() for x in (*images, *images[:, :, ::-1])}


def test_lookahead_follows_its_definition():
    recipe = Recipe(12, 1, "sgd", 0.01, "constant", lookahead=True)
    fast = slow = velocity = 0.0
    for step in range(12):
        velocity = 0.9 * velocity + 1
        fast -= 0.01 * velocity
        if step in (4, 9, 11):
            kept = 0.95**5 * (step / 12) ** 3
            fast = slow = kept * slow + (1 - kept) * fast
    found = fitted(np.ones((1, 1, 1, 1), np.float32), recipe)
    assert found["params"] == pytest.approx(fast, rel=1e-5) and found["batch_stats"]["steps"] == 12
