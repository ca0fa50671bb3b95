"""Each check against a class with the one fault that it is there for."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import ABSTAIN, L2, InputError, Linf, Verdict
from jaxdef.detectors import Method
from jaxdef.testing import check_defense, check_detector, check_threat, defenses, detectors

IMAGES = np.random.default_rng(0).random((8, 4, 4, 1), np.float32)
IMAGES[:, 0, 0] = 0
WEIGHTS = np.random.default_rng(1).normal(size=(16, 3)).astype(np.float32)
COUNTER, GENERATOR = itertools.count(), np.random.default_rng(2)


def scores(images):
    return (images.reshape(len(images), -1) - 0.5) @ WEIGHTS


def plain(images):
    return Verdict.from_logits(scores(images))


def brightness(images):
    return images.mean((1, 2, 3))


def stateful(images):
    shape = jax.ShapeDtypeStruct((), np.float32)
    return images + jax.pure_callback(lambda _: np.float32(next(COUNTER)), shape, images)


def backwards(images):
    return 2 * jax.lax.stop_gradient(images) - images


class Defense(jaxdef.Defense):
    answer: Callable = jaxdef.static()

    def __call__(self, key, images):
        return self.answer(images)


class Detector(jaxdef.Detector):
    answer: Callable = jaxdef.static()

    def __call__(self, key, images):
        return self.answer(images)


class Features(Method):
    answer: Callable = jaxdef.static()

    def __call__(self, key, images):
        return self.answer(images)


def relabelled(label):
    return lambda x: plain(x)._replace(label=label(plain(x).label))


DEFENSES = [
    ("shapes", "must return a Verdict", scores),
    ("shapes", "signed integer", relabelled(lambda x: x.astype(float))),
    ("shapes", "margins of 1 images", lambda x: plain(x)._replace(margins=brightness(x))),
    ("shapes", "jnp.where for if", lambda x: plain(x if x.sum() > 0 else -x)),
    ("purity", "each time that it is traced", lambda x: plain(x + GENERATOR.random())),
    ("purity", "keeps state", lambda x: plain(stateful(x))),
    ("finite", "scores are NaN", lambda x: plain(jnp.log(x))),
    ("finite", "margins are NaN", lambda x: plain(x).gate(jnp.sqrt(-brightness(x)))),
    ("batch_independence", "the others", lambda x: plain(x - x.mean(0))),
    (
        "batch_independence",
        "fixed seed",
        lambda x: plain(x + jax.random.normal(jax.random.key(0), x.shape)),
    ),
    ("labels", "neither classes", relabelled(lambda x: x + 3)),
    ("labels", "no margin is negative", relabelled(lambda x: jnp.where(x == 0, ABSTAIN, x))),
    ("labels", "answers where", lambda x: plain(x)._replace(margins=-brightness(x)[:, None])),
    ("labels", "highest score", relabelled(lambda x: (x + 1) % 3)),
    ("logits", "probabilities", lambda x: Verdict.from_logits(jax.nn.softmax(scores(x)))),
    ("gradients", "not finite", lambda x: plain(jnp.sqrt(x))),
    ("gradients", "lead is zero", lambda x: plain(jax.lax.stop_gradient(x))),
    ("gradients", "gate 0 is zero", lambda x: plain(x).gate(jax.lax.stop_gradient(brightness(x)))),
    ("gradients", "falls along", lambda x: plain(backwards(x))),
]


@pytest.mark.parametrize(("check", "cause", "answer"), DEFENSES, ids=[x[1] for x in DEFENSES])
def test_a_broken_defense(check, cause, answer):
    with pytest.raises(AssertionError, match=f"Defense fails {check}: .*{cause}"):
        check_defense(Defense(answer), IMAGES, skip=set(defenses.CHECKS) - {check})


DETECTORS = [
    ("shapes", r"shape \(1, 3\)", Detector(scores)),
    ("shapes", "return a float", Detector(lambda x: brightness(x) > 0.5)),
    ("shapes", "dict of feature groups", Features(scores)),
    ("shapes", "group 'mean'", Features(lambda x: {"mean": brightness(x)})),
    ("purity", "traced", Detector(lambda x: brightness(x) + GENERATOR.random())),
    ("finite", "NaN or infinite", Features(lambda x: {"log": jnp.log(x[:, 0, 0])})),
    ("batch_independence", "the others", Detector(lambda x: brightness(x) - x.mean())),
    ("varies", "the same", Detector(lambda x: 0 * brightness(x))),
    ("direction", "AUC is 0.00", Detector(lambda x: -brightness(x))),
    ("gradients", "not finite", Detector(lambda x: brightness(jnp.sqrt(x)))),
    ("gradients", "is zero", Features(lambda x: {"all": jax.lax.stop_gradient(scores(x))})),
]


@pytest.mark.parametrize(("check", "cause", "detector"), DETECTORS, ids=[x[1] for x in DETECTORS])
def test_a_broken_detector(check, cause, detector):
    brighter = (IMAGES + 3) / 4 if check == "direction" else None
    with pytest.raises(AssertionError, match=f"fails {check}: .*{cause}"):
        check_detector(detector, IMAGES, adversarial=brighter, skip=set(detectors.CHECKS) - {check})


def test_sound_ones_pass_even_if_random_or_rounded():
    class Noisy(jaxdef.Defense):
        def __call__(self, key, images):
            noisy = jnp.round(7 * images + jax.random.normal(key, images.shape)) / 7
            return plain(noisy).gate(brightness(noisy) - 0.45)

    check_defense(Noisy(), IMAGES)
    check_detector(Detector(brightness), IMAGES, adversarial=(IMAGES + 3) / 4)


def box(self, image, point):
    return Linf(self.eps).project(image, point)


THREATS = [
    ("shapes", r"distance gives shape \(1,\)", {"distance": lambda _, x, y: (y - x).max((0, 1))}),
    ("shapes", "are traced", {"project": lambda t, x, y: x + (y - x) * min(t.eps, 1)}),
    ("distance", "itself is not 0", {"distance": lambda _, x, y: jnp.abs(y - x).max() + 0.01}),
    ("distance", "negative", {"distance": lambda _, x, y: (y - x).sum()}),
    ("projection", "outside", {"project": lambda t, x, y: y.clip(x - t.eps, x + t.eps)}),
    ("projection", "exceeds eps", {"project": lambda _, x, y: Linf(0.2).project(x, y)}),
    ("projection", "idempotent", {"project": lambda t, x, y: box(t, x, (x + y) / 2)}),
    ("agreement", "cannot reach", {"project": lambda t, x, y: Linf(t.eps / 2).project(x, y)}),
    ("sample", "outside the threat", {"sample": lambda _, k, x: jax.random.uniform(k, x.shape)}),
    ("sample", "ignores its key", {"sample": lambda _, k, x: x}),
    ("ascent", "not finite", {"ascent": lambda _, g: g / jnp.abs(g)}),
    ("ascent", "against", {"ascent": lambda _, g: -jnp.sign(g)}),
    ("ascent", "poor use", {"ascent": lambda _, g: g / 100}),
]


# Every fourth case is in the quick suite.
THREAT_CASES = [
    pytest.param(*case, id=case[1], marks=[pytest.mark.slow] if place % 4 else [])
    for place, case in enumerate(THREATS)
]


@pytest.mark.parametrize(("check", "cause", "methods"), THREAT_CASES)
def test_a_broken_threat(check, cause, methods):
    with pytest.raises(AssertionError, match=f"Broken fails {check}: .*{cause}"):
        check_threat(type("Broken", (Linf,), methods)(0.1), IMAGES)


def test_what_cannot_be_checked_is_refused():
    for check, message in (
        (lambda: check_defense(scores, IMAGES, skip=["gradient"]), "no check is named"),
        (lambda: check_defense(scores, IMAGES[:1]), "at least two"),
        (lambda: check_detector(brightness, IMAGES), "jaxdef.Detector"),
        (lambda: check_threat(L2()), "finite"),
    ):
        with pytest.raises(InputError, match=message):
            check()
