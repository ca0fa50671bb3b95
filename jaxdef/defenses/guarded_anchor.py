"""The guarded anchor: a model and a robust network that must agree, behind secret detectors."""

import dataclasses
import inspect
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters import Model, as_defense
from jaxdef.adapters.access import count_classes, why_no_gradient
from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Untargeted
from jaxdef.core.images import check_images, check_labels
from jaxdef.core.pytree import require_range
from jaxdef.core.secrecy import HoldsSecret
from jaxdef.core.threats import Linf, Threat, clip_pixels
from jaxdef.defenses import example_detector
from jaxdef.defenses.anchor import train_anchor
from jaxdef.models.custom import Architecture
from jaxdef.search.predict import predict
from jaxdef.training.recipe import Recipe

DETECTORS, FALSE_ALARMS, DOUBT = 2, 0.04, 0.1
# The anchor's lead is measured this share of the attacker's radius away. An example lies within
# the radius of its clean image, so half of it reaches the point that lies midway between them.
LEAD_SHARE = 0.5
FEWEST_IMAGES = 200
# Added to the seed, so that in a study these networks start unlike the other rows'.
_ANCHOR_SEED = 600
# The thresholds are set on a tenth of the images, or on this many if that is fewer.
_MOST_SET_ASIDE = 2000


def new_secret_seed() -> int:
    """A seed from the system's entropy. JAX takes at most 63 bits, and offsets are added to it."""
    return secrets.randbits(62)


def _lead(scores: Array, classes: Array) -> Array:
    """How far the score of each image's class is above the best of the others."""
    own = jax.nn.one_hot(classes, scores.shape[-1], dtype=bool)
    return scores.sum(-1, where=own) - scores.max(-1, where=~own, initial=-jnp.inf)


def _attacked(model: Defense, key: Array, images: Array, classes: Array, radius: Any) -> Array:
    """The images after a step of FGSM against these classes. The step has no derivative."""

    def loss(x: Array) -> Array:
        return jax.vmap(Untargeted.loss)(Untargeted(classes), model(key, x).scores).sum()

    gradient = jax.grad(loss)(jax.lax.stop_gradient(images))
    # Without this second stop, BPDA would give `sign` and the choice of class a derivative.
    return clip_pixels(images + radius * jax.lax.stop_gradient(jnp.sign(gradient)))


class GuardedAnchor(Defense, HoldsSecret, saved_as="guarded-anchor"):
    """Answers only if a robust network is sure, your model agrees, and no detector objects.

    A small change does not fool the robust network, which is called the anchor, and the detectors
    notice a large one. To see how sure the anchor is, the defense attacks it: an example's class is
    easier to shake than a clean image's. The secret is the weights of those networks, and an
    attacker who holds them does far better. Make one with `train_guarded_anchor`. The scores are
    the anchor's, and the margins are those of its lead, of your model, and then of each detector.

    Args:
        model: Your classifier, which must give the anchor's class.
        anchor: A robust classifier of the same classes.
        detectors: Classifiers of two classes, of which the second is an adversarial example.
        least_lead: The logit of the anchor's class must exceed all others by this much. It may be
            negative.
        thresholds: For each detector, the highest log-odds of an example that it accepts.
        lead_radius: The lead is measured after a step of FGSM of this L∞ radius against the
            anchor's class, which needs its gradient. With None, it is measured at the image.

    Example:
        >>> contrary = lambda x: -model(jax.random.key(0), x).scores
        >>> vetoed = jaxdef.defenses.GuardedAnchor(contrary, anchor=model)
        >>> bool((jaxdef.predict(vetoed, images).label == jaxdef.ABSTAIN).all())
        True

    Reference:
        The design is this library's. It abstains on disagreement as in Mahmood et al., "Buffer Zone
        based Defense against Adversarial Examples in Image Classification". Attacking the input at
        half the radius follows Tramèr, "Detecting Adversarial Examples Is (Nearly) As Hard As
        Classifying Them", 2022, but with one step and a fitted threshold.
    """

    model: Model
    anchor: Model
    detectors: Sequence[Model] = ()
    least_lead: float = 0.0
    thresholds: Sequence[float] = ()
    lead_radius: float | None = None
    _from_study: bool = dataclasses.field(
        default=False, kw_only=True, repr=False, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        require_range(self, "lead_radius", low=0)
        vars(self).update(
            model=as_defense(self.model),
            anchor=as_defense(self.anchor),
            detectors=tuple(map(as_defense, self.detectors)),
            thresholds=tuple(self.thresholds) or (0.0,) * len(self.detectors),
        )
        if len(self.thresholds) != len(self.detectors):
            raise InputError(
                f"there are {len(self.detectors)} detectors and {len(self.thresholds)} thresholds; "
                "pass one for each, or none"
            )

    @property
    def _is_public(self) -> bool:
        return self._from_study

    def calibrated(
        self, clean_images: ArrayLike, false_alarms: float = FALSE_ALARMS, doubt: float = DOUBT
    ) -> Self:
        """Set the thresholds to reject given shares of clean images.

        Args:
            clean_images: Images that neither the anchor nor the detectors were trained on.
            false_alarms: The most that the detectors reject together. Each gets an equal part.
            doubt: The share on which the anchor's lead is too small.

        Returns:
            A copy with new `least_lead` and `thresholds`.
        """
        check_shares(false_alarms, doubt)
        # With thresholds of 0, the margins are the lead and each detector's log-odds of "clean".
        # The anchor stands in for the model, which may be costly and needs no threshold.
        bare = self.replace(model=self.anchor, least_lead=0.0, thresholds=())
        margins = predict(bare, clean_images).margins
        own = margins[:, -2 - len(self.detectors) :]
        each = false_alarms / max(len(self.detectors), 1)
        return self.replace(
            least_lead=float(np.quantile(own[:, 0], doubt)),
            thresholds=[float(-np.quantile(x, each)) for x in own[:, 2:].T],
        )

    def __call__(self, key: Array, images: Array) -> Verdict:
        parts = [*map(as_defense, (self.anchor, self.model, *self.detectors))]
        keys = jax.random.split(key, 2 + len(self.detectors))
        verdict, vote, *alarms = (part(x, images) for part, x in zip(parts, keys, strict=True))
        if vote.scores.shape != verdict.scores.shape:
            raise InputError(
                f"the model has {vote.scores.shape[-1]} classes and the anchor has "
                f"{verdict.scores.shape[-1]}; they must agree"
            )
        scores, leading = verdict.scores, verdict.scores.argmax(-1)
        if self.lead_radius is not None:
            attacked = _attacked(parts[0], keys[0], images, leading, self.lead_radius)
            scores = parts[0](keys[0], attacked).scores
        verdict = verdict.gate(_lead(scores, leading) - self.least_lead)
        support = jnp.minimum(_lead(vote.scores, leading), vote.margins.min(-1, initial=jnp.inf))
        verdict = verdict.gate(support)
        for alarm, threshold in zip(alarms, self.thresholds, strict=True):
            verdict = verdict.gate(threshold - (alarm.scores[:, 1] - alarm.scores[:, 0]))
        return verdict


def check_shares(false_alarms: float, doubt: float) -> None:
    for name, share in (("false_alarms", false_alarms), ("doubt", doubt)):
        if not 0 <= share < 1:
            raise InputError(f"{name} is {share}; pass a share from 0 to below 1")


def train_parts(
    fit: Callable[..., Any],
    images: int,
    radius: float,
    arch: Architecture,
    recipe: Recipe,
    seed: int,
    *,
    detectors: int = DETECTORS,
    anchor: Defense | None = None,
) -> tuple[Defense, list[Defense]]:
    """Train the anchor, unless it is given, and then each detector against the earlier ones.

    `fit(name, trainer, **options)` calls a trainer on the training set, as `Study.fit` does, and
    `images` is the size of that set.
    """
    seed += _ANCHOR_SEED
    if anchor is None:
        anchor = fit(
            "noisy-anchor", train_anchor, radius=radius, arch=arch, recipe=recipe, seed=seed
        )
    options: dict[str, Any] = {"anchor": anchor, "radius": radius, "arch": example_detector.ARCH}
    options["recipe"] = example_detector.detector_recipe(recipe, images)
    trained: list[Defense] = []
    for number in range(1, detectors + 1):
        options |= {"earlier": tuple(trained), "seed": seed + 100 * number}
        trained.append(fit(f"detector-{number}", example_detector.train_detector, **options))
    return anchor, trained


def train_guarded_anchor(
    images: ArrayLike,
    labels: ArrayLike,
    model: Model,
    threat: Threat,
    arch: Architecture = "fast-cnn",
    recipe: Recipe = Recipe.fast(8),
    *,
    anchor: Model | None = None,
    detectors: int = DETECTORS,
    false_alarms: float = FALSE_ALARMS,
    doubt: float = DOUBT,
    seed: int | None = None,
) -> GuardedAnchor:
    """Protect a trained model against attackers who do not hold the defense's weights.

    The model is not changed. It gets a veto over an anchor, which is trained from scratch on
    one-step adversarial examples and sees each image with fresh noise. So the defense is never more
    accurate than that anchor. The first detector learns to notice examples against the anchor, and
    each later one learns from examples that evade those before it. `jaxdef protect` also measures
    the result.

    Args:
        images: Training images, NHWC, as uint8 or as floats in [0, 1]. A tenth of them, and at most
            2,000, are set aside for the thresholds.
        labels: Their classes.
        model: A trained classifier, in any of the supported frameworks.
        threat: The attacker's `Linf` ball.
        arch: The anchor's architecture, as in `jaxdef.train`. It may be your own Flax module.
        recipe: Trains the anchor, and for fewer epochs the detectors. The default mirrors images;
            for digits or text, pass `Recipe.fast(8, flip=False)`.
        anchor: A robust network that is trained already. Only the detectors are then trained. If
            its gradient is missing or zero, its lead is measured at the image, which is weaker.
        detectors: How many to train.
        false_alarms: The share of clean images that the detectors may reject.
        doubt: The share of clean images on which the anchor is too unsure to answer.
        seed: Decides all the new weights, and so is the secret. With none, it comes from the
            system's entropy.

    Returns:
        The defense. `jaxdef.save` stores it in a folder that only you can read.

    Example:
        >>> inputs = train.pixels, train.labels, model, jaxdef.Linf(0.1), "small-cnn"
        >>> protected = jaxdef.defenses.train_guarded_anchor(*inputs, jaxdef.Recipe(1), detectors=1)
        >>> jaxdef.predict(protected, images).margins.shape
        (16, 3)

    Reference:
        The anchor's training follows de Jorge et al., "Make Some Noise: Reliable and Efficient
        Single-Step Adversarial Training", 2022.
    """
    if type(threat) is not Linf or np.ndim(threat.eps) or not 0 < threat.eps <= 1:  # type: ignore[operator]
        raise InputError(f"the threat is {threat!r}; pass a ball such as jaxdef.Linf(8 / 255)")
    if detectors < 0:
        raise InputError(f"detectors is {detectors}; it cannot be negative")
    check_shares(false_alarms, doubt)
    images, model = check_images(images), as_defense(model)
    classes = count_classes(model, images.shape[1:])
    labels = check_labels(labels, len(images), classes)
    if len(images) < FEWEST_IMAGES:
        raise InputError(f"there are {len(images)} images; pass {FEWEST_IMAGES} or more")
    seed = new_secret_seed() if seed is None else seed
    order = np.random.default_rng(seed).permutation(len(images))
    aside, used = np.split(order, [min(len(images) // 10, _MOST_SET_ASIDE)])

    def fit(name: str, trainer: Callable[..., Any], **options: Any) -> Any:
        if "num_classes" in inspect.signature(trainer).parameters:
            options["num_classes"] = classes
        return trainer(images[used], labels[used], **options)

    design = len(used), float(threat.eps), arch, recipe, seed  # type: ignore[arg-type]
    given = None if anchor is None else as_defense(anchor)
    parts = train_parts(fit, *design, detectors=detectors, anchor=given)
    has_gradient = not why_no_gradient(parts[0], images.shape[1:])
    lead_radius = LEAD_SHARE * design[1] if has_gradient else None
    defense = GuardedAnchor(model, *parts, lead_radius=lead_radius)
    return defense.calibrated(images[aside], false_alarms, doubt)
