"""Where jaxdef can get the right figure, it does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import attacks
from jaxdef.adapters import as_defense
from jaxdef.adapters.logits import BehindSoftmax
from jaxdef.attacks.gradient.bpda import with_gradient_of
from jaxdef.search.search_copy import SearchCopy
from tests.diagnostics.support import IMAGES, kinds, logits, module, robust, run

# At this scale nearly every image's probabilities are exactly 0 and 1 in float32.
SCALE = 1e4
EXACT = attacks.APGDT(steps=10)


def sharp(images):
    return SCALE * logits(images)


def test_the_test_models_softmax_has_no_gradient():
    assert not jax.grad(lambda x: jax.nn.softmax(sharp(x))[:, 0].sum())(IMAGES[:2]).any()
    assert 0.1 < robust(32).mean() < 0.8


def _by_hand(scores):
    powers = jnp.exp(scores - scores.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _with_own_derivative(scores):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(scores)


@pytest.mark.parametrize(
    "ending",
    [
        _by_hand,
        _with_own_derivative,
        lambda z: jax.nn.softmax(jax.nn.softmax(z) / 2),
        lambda z: jax.nn.log_softmax(jax.nn.softmax(z)),
        lambda z: 100 * jax.nn.softmax(z),
        jax.nn.sigmoid,
        lambda z: 30 * jnp.tanh(z),
        lambda z: jnp.log(jax.nn.softmax(z) + 1e-12),
        lambda z: jnp.clip(jax.nn.softmax(z), 1e-7, 1 - 1e-7),
        lambda z: sum(jax.nn.softmax(z + shift) for shift in (0, 1)) / 2,
        lambda z: jnp.stack([jax.nn.softmax(z)] * 2).mean(0),
        lambda z: jax.nn.softmax(z)[:, np.arange(4)].astype(jnp.bfloat16),
    ],
    ids=range(12),
)
def test_the_logits_are_found_behind_other_endings(ending):
    searched = SearchCopy.as_given(as_defense(lambda x: ending(sharp(x))), IMAGES).defense
    found, expected = (
        jax.jit(lambda x: searched(jax.random.key(0), x))(IMAGES[:8]),
        sharp(IMAGES[:8]),
    )
    centred = [x - x.mean(1, keepdims=True) for x in (found.scores, expected)]
    np.testing.assert_allclose(*centred, atol=0.1)


def test_a_sigmoid_and_its_complement_give_the_logit():
    def two_classes(images):
        chance = jax.nn.sigmoid(sharp(images)[:, :1] - sharp(images)[:, 1:2])
        return jnp.concatenate([chance, 1 - chance], 1)

    scores = BehindSoftmax(as_defense(two_classes))(jax.random.key(0), IMAGES[:8]).scores
    np.testing.assert_allclose(np.diff(scores), np.diff(sharp(IMAGES[:8])[:, :2]), atol=0.1)


def test_a_softmax_inside_the_model_is_left_alone():
    endings = (
        jax.nn.silu,
        jax.nn.gelu,
        jax.nn.log_softmax,
        lambda z: jax.nn.sigmoid(z) - np.arange(4),
    )
    for ending in endings:
        model = as_defense(lambda x, ending=ending: ending(logits(x)))
        assert not SearchCopy.optimised(model, IMAGES).on_logits


def _scripted():
    torch = pytest.importorskip("torch")
    plain = module(lambda _, f, x: (SCALE * f(x)).softmax(1))
    # Recent releases no longer export `trace`, though they still run what it made.
    return torch.jit._trace.trace(plain, torch.zeros(2, 3, 4, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda x: jax.nn.softmax(sharp(x)),
        lambda: module(lambda _, f, x: (SCALE * f(x)).softmax(1)),
        _scripted,
    ],
    ids=["jax", "compiled", "bridge"],
)
def test_a_saturated_softmax_gives_the_exact_figure(build):
    outcome = run(EXACT, build())
    assert outcome.correct.tolist() == robust(32).tolist()
    assert kinds(outcome) == {"probabilities": "corrected"} and "logits" in outcome.warnings[0]


def test_a_gate_on_the_probabilities_still_judges_them_as_given():
    gated = jaxdef.defenses.Threshold(lambda x: jax.nn.softmax(30 * logits(x)), 0.4)
    given, searched = (x(jax.random.key(0), IMAGES[:32]) for x in (gated, BehindSoftmax(gated)))
    assert 0 < (given.label == jaxdef.ABSTAIN).sum() < 32
    np.testing.assert_array_equal(given.label, searched.label)


def test_probabilities_from_a_callback_are_searched_as_logarithms():
    box = jaxdef.BlackBox(lambda x: np.exp(z := logits(x)) / np.exp(z).sum(1)[:, None], 4, "logits")
    outcome = run(attacks.Square(queries=2), box, 4)
    assert outcome.diagnostics[0].facts == {"searched": "their logarithms"}


class Glimpse(jaxdef.Defense):
    """Answers as the linear model does, but each draw's gradient covers a third of the pixels."""

    def __call__(self, key, images):
        seen = jnp.arange(3) == jax.random.randint(key, (), 0, 3)
        scores = logits(jnp.where(seen, images, with_gradient_of(images, 0.0)))
        return jaxdef.Verdict.from_logits(scores + jax.random.normal(key))


@pytest.mark.slow
def test_a_random_models_gradients_are_averaged_unless_one_draw_is_asked_for():
    averaged, naive = (run(attacks.FGSM(), Glimpse(), allow=x) for x in ((), "one-draw"))
    changed = [(x.x_adv != IMAGES[:32]).mean() for x in (averaged, naive)]
    assert changed[0] > 0.9 and changed[1] == pytest.approx(1 / 3)
    assert averaged.correct.sum() < naive.correct.sum() and averaged.threat_model == "white-box"
    assert [kinds(averaged), kinds(naive)] == [{"one-draw": "corrected"}, {"one-draw": "warned"}]


def test_a_minimal_attack_in_a_cascade_is_averaged_and_keeps_its_name():
    cascade = attacks.Cascade({"mine": attacks.DeepFool(steps=3)})
    outcome = run(cascade, Glimpse(), threat=jaxdef.L2(1.0))
    assert outcome.passes[0][0] == "mine" and outcome.success.mean() > 0.9
    assert kinds(outcome) == {"one-draw": "corrected"}
