import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, Linf, attacks, defenses
from jaxdef.adapters import as_defense
from jaxdef.attacks.gradient.bpda import has_hard_steps, with_surrogate_gradients
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(8)
KEY = jax.random.key(0)


def linear(images):
    return (images.reshape(len(images), -1) - 0.5) @ TOY.weights


def on_the_host(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda x: np.round(x, 1), shape, x, vmap_method="expand_dims")


@pytest.mark.parametrize(
    "hard",
    [
        lambda x: jnp.round(x * 16) / 16,
        lambda x: jnp.floor(x * 8) / 8,
        lambda x: x // 0.125 * 0.125,
        lambda x: x - x % 0.125,
        lambda x: (x * 255).astype(jnp.uint8) / 255,
        lambda x: ((x * 255).astype(jnp.uint8) >> 4 << 4) / 255,
        lambda x: ((x * 255).astype(jnp.int32) // 16 * 16) / 255,
        lambda x: ((x * 255).astype(jnp.uint8) & 0xF0) / 255,
        lambda x: (x > 0.5).astype(jnp.float32),
        lambda x: jnp.where(x < 0.5, 0.0, 1.0),
        lambda x: jnp.sign(x - 0.5),
        lambda x: jnp.linspace(0, 1, 17)[(x * 16).astype(int)],
        lambda x: (x * 255).astype(jnp.uint8)[:, ::-1][:, np.arange(4)[::-1]] / 255,
        lambda x: jnp.pad((x * 255).astype(jnp.uint8), 1)[1:-1, 1:-1, 1:-1, 1:-1] / 255,
        lambda x: jnp.concatenate(jnp.split((x * 255).astype(jnp.uint8), 3, -1), -1) / 255,
        lambda x: jax.lax.dynamic_slice((x * 255).astype(int), jnp.zeros(4, int), x.shape) / 255,
        lambda x: (~(x < 0.5)).astype(jnp.float32),
        lambda x: ((x > -1) & (x > -2)) / 2,
        lambda x: ((x > 2) | (x > 3)) / 2,
        jax.checkpoint(lambda x: jnp.round(x * 16) / 16),
        on_the_host,
    ],
)
def test_a_hard_step_keeps_its_value_and_gets_the_identitys_gradient(hard):
    defense = as_defense(lambda x: linear(hard(x)))

    def score(x):
        return with_surrogate_gradients(defense, KEY, x).scores[:, 0].sum()

    value, gradient = jax.jit(jax.value_and_grad(score))(IMAGES)
    assert has_hard_steps(defense, IMAGES.shape[1:])
    exact = jax.jit(lambda x: linear(hard(x))[:, 0].sum())(IMAGES)
    np.testing.assert_allclose(value, exact, rtol=1e-5)
    np.testing.assert_allclose(gradient[0].ravel(), TOY.weights[:, 0], rtol=1e-4)


def test_smooth_defenses_have_no_hard_steps(network):
    resized = defenses.Preprocess(defenses.RandomResize(), network)
    for defense in (network, defenses.Vote([network, resized]), defenses.Threshold(network, 0.9)):
        assert not has_hard_steps(defense, (28, 28, 1))


def test_a_hard_vote_falls_only_to_surrogate_gradients():
    def counted_votes(images):
        members = [linear(images + shift).argmax(-1) for shift in (-0.01, 0.0, 0.01)]
        return jax.nn.one_hot(jnp.stack(members), 4).sum(0)

    labels, base = counted_votes(IMAGES).argmax(-1), attacks.BIM(steps=10)
    plain, adapted = (
        jaxdef.run(attack, counted_votes, IMAGES, labels, Linf(0.05), allow="zero-gradient")
        for attack in (base, attacks.Adaptive(base=base))
    )
    assert not plain.success.any() and adapted.success.all()


def test_a_surrogate_lends_its_gradients_to_a_black_box():
    box = jaxdef.BlackBox(
        lambda x: np.asarray(x.reshape(len(x), -1) - 0.5) @ TOY.weights, 4, "logits"
    )
    lent = attacks.Adaptive(base=attacks.FGSM(), surrogate=linear)
    expected = jaxdef.craft(attacks.FGSM(), linear, IMAGES, LABELS, L2(0.1))
    np.testing.assert_allclose(
        jaxdef.craft(lent, box, IMAGES, LABELS, L2(0.1)), expected, atol=1e-5
    )


def test_averaged_gradients_near_the_mean_models():
    class NoisyWeights(jaxdef.Defense):
        def __call__(self, key, images):
            weights = TOY.weights[:, :2] + 3 * jax.random.normal(key, (48, 2))
            return jaxdef.Verdict.from_logits(images.reshape(len(images), -1) @ weights)

    wanted = TOY.weights[:, 1] - TOY.weights[:, 0]

    def cosine(draws):
        attack = attacks.Adaptive(base=attacks.FGSM(), draws=draws)
        step = jaxdef.craft(attack, NoisyWeights(), IMAGES, 0 * LABELS, L2(0.1)) - IMAGES
        return (step.reshape(8, -1) @ wanted).mean() / 0.1 / np.linalg.norm(wanted)

    for draws in (1, 64):  # Each entry's noise has a variance of 18/draws.
        expected = (1 + 18 / draws / np.mean(wanted**2)) ** -0.5
        assert cosine(draws) == pytest.approx(expected, abs=0.1)


class Along(jaxdef.Detector):
    direction: np.ndarray

    def __call__(self, key, images):
        return (images.reshape(len(images), -1) - 0.5) @ self.direction


@pytest.mark.slow
@pytest.mark.parametrize("gates", ["weighted", "orthogonal"])
def test_wrong_and_accepted_is_found_where_geometry_allows_it(gates):
    """The class flips at x₀ > 0.1 and the gate shuts at x₀ − x₁ > 0.02: L2 distance 0.128."""
    weights, direction = np.zeros((48, 2), np.float32), np.zeros(48, np.float32)
    weights[0, 1], direction[:2] = 10, (20, -20)
    guard = defenses.Guard(
        TOY.replace(weights=weights, bias=np.float32([1, 0])), Along(direction), 0.4
    )
    images, base = np.full((4, 4, 4, 3), 0.5, np.float32), attacks.APGDCE()

    def outcome(attack, radius):
        return jaxdef.run(attack, guard, images, np.zeros(4, int), L2(radius))

    aware = attacks.Adaptive(base=base, gates=gates)
    assert outcome(base, 0.15).abstained.all()
    assert outcome(aware, 0.15).success.all() and not outcome(aware, 0.125).success.any()


@pytest.mark.slow
def test_a_model_that_jax_cannot_differentiate_or_batch_is_named():
    def looping(images):
        return linear(jax.lax.while_loop(lambda x: x.max() > 2, lambda x: x / 2, images))

    with pytest.raises(jaxdef.InputError, match=r"cannot be differentiated.*while_loop"):
        jaxdef.run(attacks.FGSM(), looping, IMAGES, LABELS, Linf(0.1))
    auto = attacks.Auto(queries=25, sweep_images=0)
    outcome = jaxdef.run(auto, looping, IMAGES, LABELS, Linf(0.1))
    assert outcome.success.all() and outcome.passes[0][0].endswith("+bpda")
    with pytest.raises(jaxdef.InputError, match="vmap_method"):
        jaxdef.predict(lambda x: linear(jax.pure_callback(np.round, x, x)), IMAGES)


def test_a_minimising_base_is_refused():
    with pytest.raises(jaxdef.InputError, match="within a radius"):
        attacks.Adaptive(base=attacks.CW())
