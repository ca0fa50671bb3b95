import subprocess
import sys

import numpy as np
import pytest
from scipy.special import softmax

import jaxdef
from jaxdef import BlackBox, InputError, Linf, attacks
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(5)


def logits(images):
    return (images.reshape(len(images), -1) - 0.5) @ TOY.weights


@pytest.mark.parametrize(
    ("attack", "returns", "function"),
    [
        (attacks.RayS(queries=60), "labels", lambda x: logits(x).argmax(1).tolist()),
        (attacks.Square(queries=60), "logits", logits),
        (attacks.Square(queries=60), "probabilities", lambda x: softmax(logits(x), 1)),
    ],
)
def test_it_finds_what_the_jax_model_finds_and_sees_only_counted_queries(attack, returns, function):
    seen = []

    def counting(images):
        seen.append(len(images))
        return function(images)

    expected = jaxdef.run(attack, TOY, IMAGES, LABELS, Linf(0.02))
    found = jaxdef.run(attack, BlackBox(counting, 4, returns), IMAGES, LABELS, Linf(0.02))
    assert len(set(found.queries)) > 1 and found.queries.tolist() == expected.queries.tolist()
    assert found.success.tolist() == expected.success.tolist()
    # Beside the attack's own: the clean images, the tests for randomness, the judge's, and the
    # clean images once more.
    at_boundary = (12 * (LABELS[0] != LABELS).sum() + 16) * (returns == "labels")
    assert sum(seen) == found.queries.sum() + 5 + 16 + at_boundary + 5 + 5


@pytest.mark.slow
def test_noise_that_changes_no_clean_label_is_still_noticed():
    generator = np.random.default_rng(0)
    box = BlackBox(lambda x: logits(x + generator.normal(0, 2e-4, x.shape)).argmax(1), 4)
    assert (jaxdef.predict(box, IMAGES.repeat(20, 0)).label == LABELS.repeat(20)).all()
    outcome = jaxdef.run(attacks.Auto(queries=25, sweep_images=0), box, IMAGES, LABELS, Linf(0.01))
    assert "random and gives no gradient" in outcome.warnings[0]


def test_minus_one_abstains():
    box = BlackBox(lambda x: np.where(logits(x).argmax(1) == LABELS[0], LABELS[0], -1), 4)
    outcome = jaxdef.run(attacks.RayS(queries=40), box, IMAGES[:1], LABELS[:1], Linf(0.5))
    assert not outcome.success.any() and outcome.no_start.all()
    assert (jaxdef.predict(box, IMAGES).label == np.where(LABELS[0] == LABELS, LABELS, -1)).all()


@pytest.mark.slow
def test_a_substitute_learns_from_it(sample, network):
    def labels(images):
        return (images.mean((1, 2, 3)) > 0.28).astype(int)

    recipe = jaxdef.Recipe(epochs=3)
    copy = jaxdef.train_substitute(
        BlackBox(labels, 10), sample.train.pixels[:300], recipe=recipe, rounds=1
    )
    test = sample.test[:64].images
    assert copy.queries == 300
    assert (jaxdef.predict(copy.network, test).label == labels(test)).mean() > 0.7


def test_its_own_error_comes_through_and_the_next_run_works():
    calls = []

    def flaky(images):
        calls.append(None)
        if len(calls) == 20:
            raise LookupError("the service is down")
        return logits(images).argmax(1)

    arguments = attacks.RayS(queries=20), BlackBox(flaky, 4), IMAGES, LABELS, Linf(0.001)
    with pytest.raises(LookupError, match="is down"):
        jaxdef.run(*arguments)
    assert len(calls) == 20 and (jaxdef.run(*arguments).queries == 20).all()


@pytest.mark.parametrize(
    ("attack", "box", "message"),
    [
        (attacks.PGD(), BlackBox(logits, 4, "logits"), "gives no gradients"),
        (attacks.Square(), BlackBox(lambda x: logits(x).argmax(1), 4), "gives only labels"),
        (attacks.RayS(), BlackBox(logits, 4), "return labels of shape"),
        (attacks.RayS(), BlackBox(lambda x: np.full(len(x), 4), 4), "the label 4"),
    ],
)
def test_misuse_is_named(attack, box, message):
    with pytest.raises(InputError, match=message):
        jaxdef.run(attack, box, IMAGES, LABELS, Linf(0.1))


ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jaxdef, numpy as np
box = jaxdef.BlackBox(lambda images: images.mean((1, 2)), 3, "logits")
images, labels = np.full((24, 224, 224, 3), (0, 1, 0), np.float32), np.ones(24, int)
outcome = jaxdef.run(jaxdef.attacks.RayS(queries=4), box, images, labels, jaxdef.Linf(0.1))
print(outcome.correct.sum())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="pins the process to a core")
def test_large_images_do_not_deadlock_on_one_core():
    assert subprocess.check_output([sys.executable, "-c", ONE_CORE], timeout=200) == b"24\n"
