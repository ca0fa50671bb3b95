"""The barrage as a whole: its draws, its invariants, and its use under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxdef.core.errors import InputError
from jaxdef.core.runtime.backend import on_cpu
from jaxdef.core.runtime.policy import ACCELERATOR
from jaxdef.defenses.bart import Barrage, barrage
from jaxdef.defenses.bart.dice import POOL, Dice
from jaxdef.defenses.bart.groups import GROUPS, groups_for

KEY = jax.random.key(0)
SIZES = [len(group) for group in GROUPS.values()]
GREY = np.random.default_rng(0).uniform(size=(64, 12, 9, 1)).astype(np.float32)
# Optimising these programs would take far longer than running them.
OPTIONS = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    OPTIONS["xla_cpu_use_fusion_emitters"] = False
quick = functools.partial(jax.jit, compiler_options=OPTIONS)


@quick
def apply(transform, key, images):
    return transform(key, images)


def changed(result, images):
    return (np.asarray(result) != images).any((1, 2, 3))


@quick
def plans(count, at_most):
    keys = jax.random.split(KEY, 8000)
    return jax.vmap(lambda key: barrage.plan(key, SIZES, count, at_most))(keys)


def is_uniform(values, options):
    counts = np.bincount(values, minlength=options)
    return len(counts) == options and (options == 1 or stats.chisquare(counts).pvalue > 1e-3)


def test_grayscale_omits_the_colour_groups():
    assert len(groups_for(3)) == 10
    assert set(groups_for(3)) - set(groups_for(1)) == {GROUPS["colour"], GROUPS["grey"]}


def test_groups_are_shuffled_and_their_transforms_equally_likely():
    chosen, rounds = map(np.asarray, plans(4, False))
    groups = np.repeat(range(10), SIZES)[chosen]
    assert (rounds == 4).all()
    assert (np.sort(groups) == np.arange(10)).all()
    assert all(is_uniform(column, 10) for column in groups.T)
    for group, size in enumerate(SIZES):
        assert is_uniform(chosen[groups == group] - sum(SIZES[:group]), size)


@pytest.mark.parametrize(("count", "options"), [(0, 1), (3, 4), (99, 11)])
def test_at_most_draws_the_count_uniformly(count, options):
    assert is_uniform(plans(count, True)[1], options)


def test_dice_include_both_ends_and_deal_each_number_once():
    dice = Dice(KEY, np.array([0, 1 - 2.0**-23, 0.5] + [0.25] * (POOL - 3), np.float32))
    assert dice.integer(8, 200, (2,)).tolist() == [8, 200]
    assert dice.uniform(1, 3) == 2
    assert is_uniform(Dice(KEY, np.arange(400) / 400 + 1e-4).integer(0, 3, (400,)), 4)


@pytest.mark.slow
def test_counts_share_one_program():
    assert_array_equal(apply(Barrage(0), KEY, GREY), GREY)
    programs = apply._cache_size()
    assert changed(apply(Barrage(3), KEY, GREY), GREY).all()
    assert 0.3 < changed(apply(Barrage(1, at_most=True), KEY, GREY), GREY).mean() < 0.7
    assert_array_equal(apply(Barrage(10), KEY, GREY), apply(Barrage(8), KEY, GREY))
    assert changed(apply(Barrage(7), KEY, GREY), apply(Barrage(8), KEY, GREY)).mean() > 0.9
    assert apply._cache_size() == programs


def test_every_image_and_key_draws_afresh():
    copies = np.repeat(GREY[:1], len(GREY), axis=0)
    results = np.concatenate([apply(Barrage(4), key, copies) for key in jax.random.split(KEY)])
    assert len(np.unique(results, axis=0)) == len(results)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [GREY.shape, (64, 8, 8, 3)])
def test_results_stay_in_range_on_degenerate_images(shape):
    rng = np.random.default_rng(1)
    dot = np.zeros(shape)
    dot[:, 3, 3, 0] = 1
    flat = [np.full(shape, level) for level in (0, 1e-30, 0.5, 1)]
    for images in [*flat, dot, rng.integers(0, 2, shape), rng.uniform(size=shape)]:
        for count in (1, 2, 10):
            for key in jax.random.split(jax.random.key(count), 4):
                result = np.asarray(apply(Barrage(count), key, images.astype(np.float32)))
                assert (result.shape, result.dtype) == (shape, np.float32)
                assert ((result >= 0) & (result <= 1)).all()


@pytest.mark.slow
def test_the_accelerator_form_agrees(monkeypatch):
    batched = quick(lambda transform, key, images: transform(key, images))
    expected = {count: apply(Barrage(count), KEY, GREY) for count in (1, 3, 8)}
    monkeypatch.setattr(barrage, "policy", lambda: ACCELERATOR)
    assert "custom_vmap" not in str(batched.trace(Barrage(1), KEY, GREY).jaxpr)
    for count, sequential in expected.items():
        error = np.abs(batched(Barrage(count), KEY, GREY) - sequential).max((1, 2, 3))
        # Rounding error can tip a quantiser, and later rounds spread the difference.
        assert (error < 1e-3).mean() >= (1 if count == 1 else 0.9)


@pytest.mark.slow
def test_lanes_in_a_loop_and_the_identity_gradient():
    transform, keys = Barrage(2), jax.random.split(KEY, 3)

    def lane(key, image, steps):
        def step(state):
            result, pullback = jax.vjp(lambda x: transform(key, x[None])[0], image)
            return state[0] + 1, result, pullback(image)[0]

        zeros = jnp.zeros_like(image)
        return jax.lax.while_loop(lambda state: state[0] < steps, step, (0, zeros, zeros))[1:]

    arguments = keys, GREY[:3], np.array([1, 2, 3])
    lanes = quick(jax.vmap(lane))
    # Batching would turn the switch into a select, and so run every transform in every lane.
    assert ("stablehlo.case" in lanes.lower(*arguments).as_text()) == on_cpu()
    results, gradients = lanes(*arguments)
    assert_array_equal(gradients, GREY[:3])
    for key, image, result in zip(keys, GREY, results, strict=False):
        # The first image of a batch draws what it would draw alone.
        batch = np.concatenate([image[None], GREY[1:]])
        assert_allclose(result, apply(transform, key, batch)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((1, 8, 8, 2)), "1 or 3 channels"),
        (np.zeros((8, 8, 3)), "count, height"),
        (np.zeros((1, 7, 8, 1)), "at least 8"),
        (np.zeros((1, 8, 8, 1), np.uint8), "pass floats"),
    ],
)
def test_unusable_images_are_refused(images, message):
    with pytest.raises(InputError, match=message):
        Barrage(1)(KEY, images)


def test_a_negative_count_is_refused():
    with pytest.raises(InputError, match="count is -1"):
        Barrage(-1)
