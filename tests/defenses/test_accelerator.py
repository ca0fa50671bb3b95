"""Defenses under the accelerator's policy: stacked members, BaRT side by side, Odds's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import defenses
from jaxdef.attacks.gradient.bpda import with_surrogate_gradients
from jaxdef.compiler import operations, program_for
from jaxdef.core.runtime.policy import ACCELERATOR, CPU, using
from jaxdef.models.network import Blueprint

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).random((5, 8, 8, 1), np.float32)


@pytest.fixture(scope="module")
def networks():
    blueprint = Blueprint("small-cnn", (8, 8, 1), 3)
    network = jax.jit(blueprint.fold)(blueprint.init(0))

    def drawn(seed):
        normal = np.random.default_rng(seed).standard_normal
        params = jax.tree.map(lambda x: normal(x.shape, np.float32) / 8, network.params)
        return network.replace(params=params)

    return [drawn(seed) for seed in range(3)]


def answer(defense, key, images):
    return defense(key, images)


def convolutions(defense):
    traced = jax.jit(answer).trace(defense, KEY, IMAGES).jaxpr.jaxpr
    return sum(x.primitive.name == "conv_general_dilated" for x in operations(traced))


class Mine(jaxdef.Transform, saved_as="my-identity"):
    def __call__(self, key, images):
        return images


def users_model(network, images):
    return network(KEY, images).scores


@pytest.mark.cpu
def test_only_built_in_members_of_one_shape_are_stacked(networks):
    resized = [
        defenses.Preprocess(defenses.SecretTransform.draw((8, 8, 1), 8, family=x, seed=0), y)
        for x, y in zip(("affine", "offset"), networks, strict=False)
    ]
    users = [jaxdef.Classifier(users_model, x) for x in networks]
    behind_users = [defenses.Preprocess(Mine(), x) for x in networks]
    each = convolutions(networks[0])
    assert convolutions(defenses.Vote(networks)) == 3 * each
    with using(ACCELERATOR):
        for members, passes in [
            (networks, 1),
            ([networks[0], users[0], networks[1]], 2),
            (resized, 2),
            (users, 3),
            (behind_users, 3),
        ]:
            assert convolutions(defenses.Vote(members)) == passes * each


@pytest.mark.slow
@pytest.mark.parametrize("kind", [defenses.Vote, defenses.RandomMember, defenses.Ensemble])
def test_stacked_members_keep_their_verdicts_draws_and_surrogate_gradients(kind, networks):
    noisy = [defenses.Preprocess(defenses.RandomResize(), x) for x in networks]
    gated = [defenses.Threshold(x, 0.5) for x in networks]
    defense = kind([noisy[0], gated[0], noisy[1], networks[0], gated[2], noisy[2]])

    def total(images, defense):
        verdict = with_surrogate_gradients(defense, KEY, images)
        return verdict.scores[:, 0].sum() + (verdict.label == 1).sum(), verdict

    found = []
    for chosen in (CPU, ACCELERATOR):
        with using(chosen):
            found.append(jax.jit(jax.grad(total, has_aux=True))(IMAGES, defense))
    for in_turn, stacked in zip(*map(jax.tree.leaves, found), strict=True):
        np.testing.assert_allclose(stacked, in_turn, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_search_stacks_the_weights_once_and_finds_the_same_examples(networks):
    defense = defenses.Ensemble(networks)
    labels = jaxdef.predict(defense, IMAGES).label
    arguments = jaxdef.attacks.PGD(steps=2), defense, IMAGES, labels, jaxdef.L2(0.5)
    in_turn = jaxdef.craft(*arguments)
    with using(ACCELERATOR):
        np.testing.assert_allclose(jaxdef.craft(*arguments), in_turn, atol=1e-4)
        program = program_for(answer, defense, KEY, IMAGES)
    # A step is handed each weight with its members joined, and no member's own.
    assert not any(node.op == "weight" for node in program._prepared)


def test_bart_takes_images_in_turn_only_under_the_cpus_policy():
    for chosen in (CPU, ACCELERATOR):
        with using(chosen):
            traced = jax.jit(answer).trace(defenses.Barrage(1), KEY, IMAGES).jaxpr.jaxpr
        (call,) = (x for x in traced.eqns if x.primitive.name == "jit")
        loops = [x for x in call.params["jaxpr"].eqns if x.primitive.name == "scan"]
        assert bool(loops) == (chosen is CPU)


@pytest.mark.slow
def test_the_memory_of_oddss_gradient_does_not_grow_with_its_draws(networks):
    odds = defenses.OddsDetector.fit(networks[0], IMAGES, draws=2)

    def memory(draws):
        detector = odds.replace(_shifts=odds._shifts.replace(draws=draws))
        gradient = jax.jit(jax.grad(lambda x, detector: jnp.sum(detector(KEY, x))))
        return gradient.lower(IMAGES, detector).compile().memory_analysis().temp_size_in_bytes

    assert memory(256) < 1.1 * memory(32)
