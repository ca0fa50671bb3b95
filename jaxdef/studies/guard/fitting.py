"""Fits MRD to what an inbox holds, and sets a threshold that suits every form of clean image.

Clean images, noisy ones and examples all pass through the same forms, so the marks that JPEG or
resizing leave say nothing about which kind an image is.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxdef.adapters.model_records import holds_users_model
from jaxdef.attacks import Square
from jaxdef.core.defense import ABSTAIN, Defense, Transform
from jaxdef.core.threats import Linf
from jaxdef.data.dataset import Split
from jaxdef.defenses import Guard
from jaxdef.detectors import MRD, FittedDetector
from jaxdef.detectors.bank import measurer
from jaxdef.detectors.heads import ADVERSARIAL, NORMAL, cross_fit_head
from jaxdef.detectors.inbox import LOSSLESS, forms_for, in_form
from jaxdef.detectors.learned import Table, side_by_side
from jaxdef.detectors.method import Chosen
from jaxdef.detectors.mixture import basic_mixture, diverse, mixed_examples, noise_levels, pgd
from jaxdef.detectors.mrd import Blur, Mirror
from jaxdef.detectors.triples import in_own_depth, with_noise
from jaxdef.search.predict import predict
from jaxdef.search.settings import Settings
from jaxdef.studies.guarding import HEAD_RECIPE, RunStage, require_examples

FEWEST_IMAGES = 100
_FOLDS = 4
# The head takes at least this many steps, however few the images are.
_FEWEST_STEPS = 300
# An image with more values than this gets less work, since each pass through its model is dear.
_LARGE_IMAGE = 96 * 96 * 3
# The mirror is enough by itself if the model keeps its label for this share of so many images.
_KEPT_IN_MIRROR, _MIRRORED_IMAGES = 0.7, 48
# In how many forms each clean image, each noisy one and each example is shown.
_COPIES = {"clean": 3, "noisy": 1, "example": 2}


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a guard is to expect, and how much work goes into fitting and measuring it."""

    radius: float
    forms: tuple[str, ...]
    is_large: bool
    seed: int

    @classmethod
    def of(cls, images: Any, radius: float, seed: int, lossless: bool = False) -> Self:
        forms = (LOSSLESS,) if lossless else tuple(forms_for(images))
        return cls(radius, forms, images[0].size > _LARGE_IMAGE, seed)

    @property
    def square(self) -> Square:
        return Square(queries=60 if self.is_large else 200)

    @property
    def smallest_radius(self) -> float:
        """An eighth of the radius, but one level of an 8-bit image if the radius allows that."""
        return min(max(self.radius / 8, 1 / 255), self.radius)

    def settings(self, images: np.ndarray) -> Settings:
        return Settings(eight_bit=images.dtype == np.uint8, seed=self.seed)


def split(images: Split, seed: int) -> tuple[Split, Split]:
    """Four fifths of the images to fit on and a fifth to measure on, in a random order."""
    images = dataclasses.replace(images, pixels=in_own_depth(np.asarray(images.pixels)))
    order = np.random.default_rng(seed).permutation(len(images))
    return images[order[len(order) // 5 :]], images[order[: len(order) // 5]]


def fools(model: Defense, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether the model as given answers each image with a wrong class."""
    answers = np.asarray(predict(model, images).label)
    return (answers != labels) & (answers != ABSTAIN)


def _views(model: Defense, images: np.ndarray, plan: Plan) -> tuple[Transform, ...]:
    """The mirror and the blur. Large images do without the blur, if their model allows."""
    if plan.is_large:
        some = images[:_MIRRORED_IMAGES]
        kept = predict(model, some).label == predict(model, some[:, :, ::-1]).label
        if kept.mean() >= _KEPT_IN_MIRROR:
            return (Mirror(),)
    return Blur(), Mirror()


def _craft(
    model: Defense, surrogates: Sequence[Defense], clean: np.ndarray, labels: np.ndarray, plan: Plan
) -> tuple[np.ndarray, np.ndarray]:
    """Attack the images that the model gets right. Return each example's source, and them all."""
    right, radius = np.flatnonzero(predict(model, clean).label == labels), plan.radius
    if not len(right):
        require_examples(0)
    shared = [*basic_mixture(radius, clean[0].size), diverse(radius / 2), diverse(radius)]
    own = [pgd(plan.smallest_radius), *((plan.square, Linf(x)) for x in (radius, 2 * radius))]
    models = [(model, shared + own), *((x, shared) for x in surrogates)]
    repeats, generator = 1 if plan.is_large else 2, np.random.default_rng(plan.seed)
    rows, examples = mixed_examples(
        models, clean[right], labels[right], repeats, generator, plan.settings(clean)
    )
    return right[rows], examples


def _noisy(clean: np.ndarray, examples: np.ndarray, plan: Plan) -> np.ndarray:
    """A noisy copy of each image, with the kinds of noise of `mixed_triples` in turn."""
    noisy, sigmas = clean.copy(), noise_levels(plan.radius)
    for number, sigma in enumerate(sigmas[: len(clean)]):
        share = slice(number, None, len(sigmas))
        noisy[share] = with_noise(clean[share], examples[share], plan.seed + number, sigma)
    return noisy


def _measure(
    method: MRD,
    model: Defense,
    images: tuple[np.ndarray, np.ndarray],
    made: tuple[np.ndarray, np.ndarray],
    plan: Plan,
) -> tuple[Table, Table]:
    """The features of all three kinds of image, and each row's `kind`, `form` and `source`.

    An example counts only in the forms in which it fools the model.
    """
    (clean, labels), (source, examples) = images, made
    generator = np.random.default_rng(plan.seed)
    half = generator.permutation(len(source))[::2]
    kinds = {
        "clean": (np.arange(len(clean)), clean),
        "noisy": (source[half], _noisy(clean[source[half]], examples[half], plan)),
        "example": (source, examples),
    }
    measure = measurer({"only": method}, clean, plan.seed)

    def parts() -> Iterator[tuple[Table, Table]]:
        for place, (kind, (sources, pixels)) in enumerate(kinds.items()):
            turns = generator.permutation(len(pixels))
            for number, form in enumerate(plan.forms):
                rows = np.flatnonzero((number - turns) % len(plan.forms) < _COPIES[kind])
                if not len(rows):
                    continue
                shown, own = in_form(pixels[rows], form, generator), sources[rows]
                if kind == "example":
                    kept = fools(model, shown, labels[own])
                    shown, own = shown[kept], own[kept]
                if len(own):
                    facts = {"kind": np.full(len(own), place), "form": np.full(len(own), number)}
                    yield measure(shown)["only"], facts | {"source": own}

    tables = list(parts())
    features, facts = (
        {name: np.concatenate([x[name] for x in column]) for name in column[0]}
        for column in zip(*tables, strict=True)
    )
    return features, facts


def balanced_rows(is_example: np.ndarray, forms: np.ndarray) -> np.ndarray:
    """Every row's number, with examples repeated until each form has as many.

    Fewer examples survive JPEG, from which the head would learn that JPEG means clean.
    """
    groups = [np.flatnonzero(is_example & (forms == x)) for x in np.unique(forms[is_example])]
    most = max(map(len, groups))
    return np.concatenate([np.flatnonzero(~is_example), *(np.resize(x, most) for x in groups)])


def _fit(
    features: Table, facts: Table, false_alarms: float, seed: int
) -> tuple[tuple[str, ...], tuple[Any, ...], float]:
    """The groups that the detector reads, its head, and its threshold."""
    is_clean, is_example = (facts["kind"] == [*_COPIES].index(x) for x in ("clean", "example"))
    require_examples(int(is_example.sum()))
    # With fewer images than channels, the head would only learn the images by heart.
    has_enough = len(np.unique(facts["source"])) >= features["layers"].shape[1]
    names = tuple(name for name in sorted(features) if name != "layers" or has_enough)
    rows = balanced_rows(is_example, facts["form"])
    labels = np.where(is_example, ADVERSARIAL, NORMAL).astype(np.int32)
    steps = max(len(rows) * (_FOLDS - 1) // _FOLDS // HEAD_RECIPE.batch_size, 1)
    recipe = HEAD_RECIPE.replace(epochs=max(HEAD_RECIPE.epochs, math.ceil(_FEWEST_STEPS / steps)))
    folds = facts["source"][rows] % _FOLDS
    inputs = side_by_side(features, names)[rows]
    head, scores = cross_fit_head(inputs, labels[rows], folds, recipe, seed)
    clean, forms = scores[is_clean[rows]], facts["form"][rows][is_clean[rows]]
    threshold = max(np.quantile(clean[forms == x], 1 - false_alarms) for x in np.unique(forms))
    return names, tuple(head), float(threshold)


def fit_guard(
    stage: RunStage,
    model: Defense,
    surrogates: Sequence[Defense],
    images: Split,
    plan: Plan,
    false_alarms: float,
) -> Guard:
    """Put MRD in front of a model, to reject at most `false_alarms` of clean images in any form."""
    clean, labels = np.asarray(images.pixels), images.labels
    method = MRD(model, _views(model, clean, plan), agreement=True)
    made = stage("examples", _craft, model, surrogates, clean, labels, plan)
    features, facts = stage("features", _measure, method, model, (clean, labels), made, plan)
    names, head, threshold = stage("detector", _fit, features, facts, false_alarms, plan.seed)
    shape = clean.shape[1:] if holds_users_model(method) else None
    mean, deviation, params = head
    detector = FittedDetector(Chosen(method, names), mean, deviation, params, shape)
    return Guard(model, detector, threshold)
