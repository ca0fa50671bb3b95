"""The checks behind `check_attack`: one for each kind of fault that attacks are prone to.

A check's name is its function's, and users select it by that name.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdef.adapters import Model
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.defense import ABSTAIN
from jaxdef.core.errors import InputError
from jaxdef.core.threats import THREATS, Threat
from jaxdef.engine.run import craft, run
from jaxdef.search.outcome import Outcome
from jaxdef.search.predict import predict
from jaxdef.testing.suite import expect
from jaxdef.testing.toy import Toy, toy_problem

# These checks give an attack faulty models on purpose, to see what it does with them.
_ALLOWED = "zero-gradient", "blind-scores", "mixed-batch", "one-draw", "radius"


@dataclasses.dataclass
class Trial:
    """The attack under test, with the norm and the slack that `check_attack` was given."""

    attack: Attack
    norm: str
    slack: float

    def threat(self, eps: float | None = None) -> Threat:
        """By default, a radius at which the toy model can be led to any class."""
        return THREATS[self.norm]({"linf": 0.2, "l2": 1.2}[self.norm] if eps is None else eps)

    def run(
        self, model: Model, *data: np.ndarray, eps: float | None = None, **more: Any
    ) -> Outcome:
        """Run the attack, and check what must hold of every outcome."""
        images, labels = data
        threat = self.threat(eps)
        outcome = run(self.attack, model, images, labels, threat, allow=_ALLOWED, **more)
        change = (outcome.x_adv.astype(np.float64) - images).reshape(len(images), -1)
        distance = np.linalg.norm(change, np.inf if self.norm == "linf" else 2, axis=1)
        expect(((outcome.x_adv >= 0) & (outcome.x_adv <= 1)).all(), "pixels left [0, 1]")
        expect((distance <= threat.eps * (1 + 2e-5) + 1e-6).all(), "examples left the radius")
        expect(np.allclose(outcome.distance, distance, atol=1e-5), "distances are misreported")
        return outcome


CHECKS: dict[str, Callable[[Trial], None]] = {}


def check(function: Callable[[Trial], None]) -> Callable[[Trial], None]:
    """Register a check under its function's name."""
    CHECKS[function.__name__] = function
    return function


@check
def already_wrong(trial: Trial) -> None:
    """An image that is already misclassified is left alone, and the others are broken."""
    toy, images, labels = toy_problem()
    labels[1] = (labels[1] + 1) % 4
    outcome = trial.run(toy, images, labels)
    expect(outcome.success.all(), "an undefended linear model was not broken")
    expect(outcome.distance[1] == 0 == outcome.queries[1], "a misclassified image was attacked")


@check
def exact_optimum(trial: Trial) -> None:
    """On a two-class linear model, it succeeds just above the exact distance and not below."""
    toy, images, _ = toy_problem()
    mirrored = toy.weights[:, :1] * np.array([0.7, -0.7, 0, 0], np.float32)
    toy = Toy(mirrored, np.array([0, 0, -1e3, -1e3], np.float32))
    normal, margin = toy.weights[:, 0] - toy.weights[:, 1], 2.0
    # Move each image to the same margin. Its closest example is then at margin / ‖normal‖_dual.
    shortfall = margin - (images.reshape(4, -1) - 0.5) @ normal
    images = images + np.outer(shortfall, normal / (normal @ normal)).reshape(images.shape)
    optimum = float(margin / np.linalg.norm(normal, 1 if trial.norm == "linf" else 2))
    data, allowed = (images, np.zeros(4, int)), (1 + trial.slack) * optimum
    expect(not trial.run(toy, *data, eps=0.98 * optimum).success.any(), "it beat the optimum")
    expect(trial.run(toy, *data, eps=allowed).success.all(), "it failed just above the optimum")
    if trial.attack.minimal:
        outcome = trial.run(toy, *data, eps=np.inf)
        expect(outcome.success.all(), "it failed with no radius")
        expect(
            outcome.distance.max() <= allowed, f"it ended at {outcome.distance / optimum} × optimum"
        )


@check
def zero_direction(trial: Trial) -> None:
    """A constant model, which offers no direction, gives neither a success nor NaN."""
    toy, images, _ = toy_problem()
    flat = toy.replace(weights=0 * toy.weights, bias=np.array([1, 0, 0, 0], np.float32))
    expect(not trial.run(flat, images, np.zeros(4, int)).success.any(), "it broke a constant")


@check
def radius_and_range(trial: Trial) -> None:
    """Examples stay within the radius and [0, 1], at radius 0 and at saturated pixels too."""
    toy, images, _ = toy_problem()
    images = np.round(images)  # Every pixel is at an end of its range.
    for eps in (0.0, 8 / 255, None):
        trial.run(toy, images, predict(toy, images).label, eps=eps, stop_early=False)  # type: ignore[arg-type]


@check
def targets(trial: Trial) -> None:
    """It reaches each class as a target."""
    toy, images, labels = toy_problem(16)
    wanted = (labels + 1 + np.arange(16) % 3) % 4
    outcome = trial.run(toy, images, labels, targets=wanted, batch_size=4)
    expect(
        set(wanted) == {0, 1, 2, 3} and (outcome.prediction == wanted).all(), "a target was missed"
    )


@check
def no_start(trial: Trial) -> None:
    """An unreachable target holds up no other image. An attack that needs a start marks it."""
    toy, images, _ = toy_problem()
    toy = toy.replace(bias=np.array([0, 0, -1e4, -1e4], np.float32))
    labels = np.asarray(predict(toy, images).label)
    outcome = trial.run(toy, images, labels, targets=np.array([3, *(1 - labels[1:])]))
    expect(list(outcome.success) == [False, True, True, True], "one image held up the others")
    needs_start = trial.attack.traits().needs_start
    expect(
        list(outcome.no_start) == [needs_start, False, False, False], "the wrong images are marked"
    )


@check
def batch_independence(trial: Trial) -> None:
    """An image's result does not depend on the batch's size."""
    toy, images, labels = toy_problem(8)
    alone = trial.run(toy, images[:1], labels[:1], starts=(images, labels))
    small, large = (trial.run(toy, images, labels, batch_size=size) for size in (3, 4))
    for one, other in ((alone, small), (small, large)):
        count = len(one.label)
        expect((one.prediction == other.prediction[:count]).all(), "verdicts depend on the batch")
        expect(np.allclose(one.x_adv, other.x_adv[:count], atol=1e-3), "draws depend on the batch")


@check
def shapes_and_few_classes(trial: Trial) -> None:
    """It works on images that are not square, and with two or three classes."""
    for shape, classes in (((7, 3, 1), 2), ((1, 9, 5), 3)):
        toy, images, labels = toy_problem(3, shape, classes)
        expect(trial.run(toy, images, labels).success.all(), f"it failed on {shape}")


@check
def wrong_range(trial: Trial) -> None:
    """Floats from 0 to 255 are refused, with the range that was found."""
    toy, images, labels = toy_problem()
    try:
        trial.run(toy, np.round(images * 255), labels)
    except InputError as error:
        expect(f"{images.max() * 255:.0f}" in str(error), "the message omits the range found")
    else:
        expect(False, "pixels from 0 to 255 were accepted")


@check
def training_mode(trial: Trial) -> None:
    """A model that mixes its batch, as BatchNorm in training does, sees each image alone."""
    toy, images, labels = toy_problem()
    plain, mixing = (trial.run(toy.replace(centres_batch=x), images, labels) for x in (False, True))
    expect(np.array_equal(plain.x_adv, mixing.x_adv), "images in a batch affected one another")


@check
def eight_bit(trial: Trial) -> None:
    """With `eight_bit`, examples keep their verdicts when saved as bytes."""
    toy, images, labels = toy_problem()
    outcome = trial.run(toy, images, labels, eight_bit=True)
    saved = np.round(outcome.x_adv * 255).astype(np.uint8)
    expect(np.allclose(saved / 255, outcome.x_adv, atol=1e-6), "the examples are not 8-bit")
    expect(outcome.success.all(), "it failed on 8-bit images")
    expect((predict(toy, saved).label == outcome.prediction).all(), "saving changed a verdict")


@check
def masked_gradient(trial: Trial) -> None:
    """A model that rounds its input is broken by queries, or else draws a warning."""
    toy, images, _ = toy_problem()
    toy = toy.replace(levels=64.0)
    labels = np.asarray(predict(toy, images).label)
    if isinstance(trial.attack, QueryAttack):
        expect(trial.run(toy, images, labels).success.all(), "rounding the input stopped it")
    else:
        outcome = trial.run(toy, images, labels, eps=1e-5)
        expect("masked" in str(outcome.warnings), "the masked gradient drew no warning")


@check
def probabilities_as_logits(trial: Trial) -> None:
    """A model that ends in a softmax draws a warning."""
    toy, images, labels = toy_problem()
    outcome = trial.run(toy.replace(softmax=True), images, labels)
    expect("softmax" in str(outcome.warnings), "there was no warning")


@check
def lucky_draw(trial: Trial) -> None:
    """Chance successes on a random model do not add up to more than its error rate."""
    toy, images, _ = toy_problem(256)
    toy = toy.replace(
        weights=0 * toy.weights, bias=np.array([1, 0, 0, 0], np.float32), error_rate=0.3
    )
    if isinstance(trial.attack, QueryAttack):  # 50 queries give each image a chance success.
        trial = dataclasses.replace(trial, attack=trial.attack.replace(queries=50))
    rate = trial.run(toy, images, np.zeros(256, int), batch_size=256).success.mean()
    expect(0.2 < rate < 0.4, f"a model that errs 30% of the time was reported at {rate:.0%}")


@check
def abstention(trial: Trial) -> None:
    """An abstention is never a success, and is never read as a class."""
    toy, images, _ = toy_problem()
    toy = toy.replace(only_class=1, bias=np.array([0, 1, 0, 0], np.float32))
    outcome = trial.run(toy, images, np.ones(4, int))
    expect(not outcome.success.any(), "an abstention counted as a success")
    expect(set(outcome.prediction) <= {1, ABSTAIN}, "an abstention was read as a class")


@check
def query_budget(trial: Trial) -> None:
    """The model sees no more queries than allowed, and no more are reported."""
    if not isinstance(trial.attack, QueryAttack):
        return
    (toy, images, labels), seen = toy_problem(), []

    def oracle(batch: np.ndarray) -> np.ndarray:
        seen.append(len(batch))
        return (np.reshape(batch, (len(batch), -1)) - 0.5) @ toy.weights

    def model(batch: jax.Array) -> jax.Array:
        answer = jax.ShapeDtypeStruct((len(batch), 4), np.float32)
        return jax.pure_callback(oracle, answer, batch, vmap_method="sequential")

    for budget in (1, 7, 130):  # The second ends inside a boundary attack's first bisection.
        seen.clear()
        craft(trial.attack.replace(queries=budget), model, images[:1], labels[:1], trial.threat())
        expect(0 < sum(seen) <= budget, f"the oracle saw {sum(seen)} queries of {budget} allowed")
    outcome = Trial(trial.attack.replace(queries=7), trial.norm, 0).run(toy, images, labels)
    expect(outcome.queries.max() <= 7, "more queries were reported than allowed")


@check
def no_recompilation(trial: Trial) -> None:
    """New weights, a new radius or a new seed do not trace the model again."""
    toy, images, labels = toy_problem()
    trial.run(toy, images, labels)
    before = len(Toy.traces)
    trial.run(toy.replace(weights=2 * toy.weights), images, labels, eps=0.15, seed=1)
    expect(len(Toy.traces) == before, "new weights, radius or seed compiled the model again")
