"""BPDA inside loops, branches and custom derivatives, and behind ranks and one-hot outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.adapters import as_defense
from jaxdef.attacks.gradient.adaptive import WithBPDA
from jaxdef.attacks.gradient.bpda import has_hard_steps, with_surrogate_gradients
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(8)
KEY = jax.random.key(0)
SLOPE = np.asarray(TOY.weights[:, 0]).reshape(IMAGES.shape[1:])


def linear(images):
    return (images.reshape(len(images), -1) - 0.5) @ TOY.weights


def rounded(x):
    return jnp.round(x * 16) / 16


def surrogate_gradient(model, of_class=0):
    """Each image's gradient, taken under vmap as attacks take it. Also checks the values."""
    defense = as_defense(model)

    def score(image):
        return with_surrogate_gradients(defense, KEY, image[None], reattach=True).scores[
            0, of_class
        ]

    def both(image):
        return model(image[None])[0, of_class], *jax.value_and_grad(score)(image)

    exact, value, gradient = jax.jit(jax.vmap(both))(IMAGES)
    np.testing.assert_allclose(value, exact, atol=1e-5)
    return np.asarray(gradient)


def with_backward(forward, backward):
    function = jax.custom_vjp(lambda x: forward(x))
    function.defvjp(lambda x: (forward(x), None), lambda _, g: (backward(g),))
    return function


def with_tangent(forward, tangent):
    function = jax.custom_jvp(forward)
    function.defjvp(lambda x, t: (forward(*x), tangent(*t)))
    return function


def in_integer_state(x):
    def add(total, _):
        return total + (x * 64).astype(int), None

    return lax.scan(add, jnp.zeros(x.shape, int), length=2)[0] / 128


def in_levels(x):
    return (x * 16).astype(int)


def thermometer(x):
    """The count of a one-hot code's running sum. Levels start at 1, to keep clear of the ends."""
    return (16 - jax.nn.one_hot(in_levels(x) + 1, 19).cumsum(-1).sum(-1)) / 16


HIDDEN_STEPS = {
    "thermometer": thermometer,
    "integer maximum": lambda x: jnp.stack([in_levels(x), in_levels(x) - 1]).max(0) / 16,
    "integer sort": lambda x: jnp.sort(jnp.stack([in_levels(x), in_levels(x) - 1]), 0)[1] / 16,
    "integer product": lambda x: in_levels(x) @ jnp.eye(x.shape[-1], dtype=int) / 16,
    "scan": lambda x: lax.fori_loop(0, 3, lambda _, y: rounded(y), x),
    "map": lambda x: lax.map(jax.checkpoint(lambda y: (y * 255).astype(jnp.uint8)), x) / 255,
    "integer state": in_integer_state,
    "while": lambda x: lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, rounded(s[1])), (0, x)
    )[1],
    "cond": lambda x: lax.cond(x.mean() > 0.5, rounded, lambda y: y, x),
    "cond in scan": lambda x: lax.map(lambda y: lax.cond(y.sum() > 0, rounded, jnp.sin, y), x),
    "detached in scan": lambda x: lax.map(lambda y: lax.stop_gradient(rounded(y)), x),
    "zero backward": with_backward(rounded, jnp.zeros_like),
    "reversed backward": with_backward(lambda x: x, jnp.negative),
    "tiny backward": with_backward(lambda x: x, lambda g: 1e-9 * g),
    "nan backward": with_backward(lambda x: x, lambda g: jnp.nan * g),
    "shuffled tangent": with_tangent(rounded, lambda t: t[:, ::-1]),
    "library function": with_tangent(jnp.abs, jnp.negative),
}


@pytest.mark.parametrize("name", HIDDEN_STEPS)
def test_a_hidden_step_keeps_its_value_and_gets_the_identitys_gradient(name):
    def model(x):
        return linear(HIDDEN_STEPS[name](x))

    assert has_hard_steps(as_defense(model), IMAGES.shape[1:])
    np.testing.assert_allclose(surrogate_gradient(model), SLOPE + 0 * IMAGES, rtol=1e-4)


@pytest.mark.parametrize("batched", [False, True])
def test_a_while_loop_gets_the_derivative_of_the_steps_that_it_took(batched):
    """y ← 0.99·y + 0.01·x² from y = x, for 0 to 70 steps, which is more than the states kept."""
    counts = np.array([0, 1, 2, 31, 32, 33, 64, 70])

    def purify(x):
        count = jnp.asarray(counts)[(x == IMAGES).all((1, 2, 3)).astype(int).argmax()]

        def step(state):
            return state[0] + 1, 0.99 * state[1] + 0.01 * x**2, jax.random.split(state[2])[0]

        return lax.while_loop(lambda state: state[0] < count, step, (0, x, KEY))[1]

    kept = 0.99 ** counts.reshape(-1, 1, 1, 1)
    if batched:
        defense = as_defense(lambda x: linear(jax.vmap(purify)(x)))
        total = jax.grad(lambda x: with_surrogate_gradients(defense, KEY, x).scores[:, 0].sum())
        gradient = jax.jit(total)(IMAGES)
    else:
        gradient = surrogate_gradient(lambda x: linear(purify(x[0])[None]))
    np.testing.assert_allclose(gradient, SLOPE * (kept + (1 - kept) * 2 * IMAGES), rtol=1e-4)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: jax.nn.sigmoid(1e5 * (x - 0.5)),  # Its true derivative underflows.
        lambda x: -jnp.round(-x * 16) / 8 - jnp.sign(x + 1) * 3,  # Its surrogate points backwards.
        lambda x: x + jnp.sqrt(0 * x),  # Its true derivative is NaN.
    ],
)
def test_a_custom_derivative_that_helps_is_kept(forward):
    helped = with_backward(forward, lambda g: g)
    gradient = surrogate_gradient(lambda x: linear(helped(x)))
    np.testing.assert_allclose(gradient, SLOPE + 0 * IMAGES, rtol=1e-4)


def test_a_mask_that_only_chooses_among_values_keeps_the_true_gradient():
    def model(x):
        return linear(x * (x > 0.5))

    assert not has_hard_steps(as_defense(model), IMAGES.shape[1:])
    np.testing.assert_allclose(surrogate_gradient(model), SLOPE * (IMAGES > 0.5), rtol=1e-4)


def test_smooth_loops_and_correct_custom_derivatives_are_not_hard_steps():
    def model(x):
        x = lax.fori_loop(0, 2, lambda _, y: jax.nn.softplus(jax.nn.relu(y)), x)
        x = lax.cond(
            x.sum() > 0, jnp.sin, jnp.cos, with_backward(lambda y: 2 * y, lambda g: 2 * g)(x)
        )
        return linear(jnp.take_along_axis(x, jnp.argsort(x), -1))

    assert not has_hard_steps(as_defense(model), IMAGES.shape[1:])


DECISIONS = {
    "equal to the maximum": lambda z: 1.0 * (z == z.max(1, keepdims=True)),
    "argmin": lambda z: jax.nn.one_hot((-z).argmin(1), 4),
    "row of a table": lambda z: jnp.eye(4)[z.argmax(1)],
    "scatter": lambda z: jnp.zeros(z.shape).at[jnp.arange(len(z)), z.argmax(1)].set(1),
    "ranks": lambda z: 1.0 * z.argsort(1).argsort(1),
    "descending ranks": lambda z: -1.0 * jnp.argsort(z, 1, descending=True).argsort(1),
    "last of a sort": lambda z: jax.nn.one_hot(z.argsort(1)[:, -1], 4),
    "neighbours": lambda z: jax.nn.one_hot(
        jnp.array([3, 2, 1, 0, 3, 2, 1, 0])[lax.top_k(jnp.tile(z[:, ::-1], 2), 2)[1]], 4
    ).mean(1),
    "votes from a loop": lambda z: jax.nn.one_hot(
        lax.map(lambda scale: (scale * z).argmax(1), jnp.arange(1.0, 4)), 4
    ).sum(0),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_the_gradient_of_a_decision_raises_the_scores_behind_it(name):
    gradient = surrogate_gradient(lambda x: DECISIONS[name](linear(x)), of_class=1)
    # Write the gradient as a sum of the four scores' gradients.
    shares = np.linalg.lstsq(TOY.weights, gradient.reshape(8, -1).T)[0].T[LABELS != 1]
    assert (shares[:, 1] > 0).all() and (np.delete(shares, 1, 1) < 1e-5).all()


def test_adaptive_breaks_a_purifier_that_loops_until_it_converges():
    def purified(x):
        def step(y):
            return y + (rounded(x) - y) / 2

        return linear(lax.while_loop(lambda y: jnp.abs(step(y) - y).max() > 1e-3, step, 0 * x))

    attack = attacks.Adaptive(base=attacks.BIM(steps=10))
    assert jaxdef.run(attack, purified, IMAGES, LABELS, Linf(0.1)).success.all()


def test_a_mask_of_infinities_leaves_the_gradient_finite():
    def runner_up(images):
        scores = images.reshape(len(images), -1)
        is_first = jnp.arange(3) == scores.argmax(1, keepdims=True)
        return jax.nn.softmax(scores + jnp.where(is_first, -jnp.inf, 0))

    def second_score(model, images):
        return model(jax.random.key(0), images).scores[0, 1]

    model, images = as_defense(runner_up), np.float32([[[[0.9, 0.5, 0.2]]]])
    plain, surrogate = (jax.grad(second_score, 1)(x, images) for x in (model, WithBPDA(model)))
    assert plain.any()
    np.testing.assert_allclose(surrogate, plain, atol=1e-6)
