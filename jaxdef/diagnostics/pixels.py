"""Signs that the model wants its pixels in another form."""

import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxdef.adapters.access import counts_queries, users_parts
from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.adapters.normalisation import normalisations_in
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.images import looks_channels_first, to_float
from jaxdef.diagnostics.evidence import Change
from jaxdef.diagnostics.labels import is_near_chance
from jaxdef.diagnostics.pixel_forms import UNCHANGED, Form, forms_for
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.predict import Stream

# With fewer mistakes to mend, not even a warning could be borne out.
_FEWEST_MISTAKES = 6
# Every form is tried on a few mistakes, and the best few on more, with as many right images.
_FIRST_MISTAKES, _BEST_FORMS, _SECOND_IMAGES = 8, 4, 16
# The forms that still look better are tested on this many images, until the evidence is clear.
_SAMPLE_SIZES = 128, 512, 2048
_IMAGES_AT_ONCE = 128
# A jump mends this share of the mistakes, or gains this share of all the images.
_MENDED_SHARE, _GAINED_SHARE = 0.2, 0.1
# A form that leaves the accuracy below this is not the one that the model was trained on.
_LEAST_ACCURACY = 0.25
# A smaller gain counts if the true class also stands out more on most images, by this many
# deviations of an image's scores.
_SMALL_GAIN, _SMALL_MENDED_SHARE, _CLEAR_MARGIN = 3, 0.1, 0.02


def check_layout(defense: Defense, shape: tuple[int, ...]) -> list[Diagnostic]:
    if not looks_channels_first(shape):
        return []
    if any(not isinstance(part, BlackBox) for part in hosted_parts(defense)):
        raise InputError(
            f"images of shape {shape} seem to have their channels first; pass them as NHWC, as "
            "images.permute(0, 2, 3, 1) or np.moveaxis(images, 1, -1) gives. A PyTorch module "
            "still gets NCHW"
        )
    return [Diagnostic("channels-first", {}, {"shape": str(shape)})]


def _margins(scores: ArrayLike, labels: np.ndarray) -> np.ndarray:
    """The true class's lead over the next, in deviations of the scores, so at any scale."""
    scores = np.nan_to_num(np.asarray(scores, np.float64), posinf=0, neginf=0)
    is_true = np.arange(scores.shape[1]) == labels[:, None]
    leads = scores[is_true] - np.where(is_true, -np.inf, scores).max(1)
    return leads / (scores.std(1) + 1e-30)


class _Trial:
    """Shows the model other forms of the images that it answered, in a fixed random order.

    Abstentions are left out, since larger pixels may just make a model sure enough to answer.
    """

    def __init__(self, evaluator: Evaluator, clean: Verdict) -> None:
        answers, self.scores = np.asarray(clean.label), np.asarray(clean.scores)
        self.evaluator, self.labels = evaluator, np.asarray(evaluator.goals.label)
        self.answers, self.right = answers, answers == self.labels
        answered = np.flatnonzero(answers != ABSTAIN)
        self.rows = np.random.default_rng(0).permutation(answered)[: _SAMPLE_SIZES[-1]]
        self.forms = forms_for(to_float(evaluator.images[self.rows[:_IMAGES_AT_ONCE]]))
        # Another form must take the place of the user's --normalise, so that one is undone.
        given = normalisations_in(evaluator.defense)
        self.given = given[0] if len(given) == 1 else None
        if self.given:
            self.forms.insert(0, UNCHANGED)
        self._known: dict[str, dict[int, tuple[bool, float]]] = defaultdict(dict)
        """By form and image: whether the answer was right, and its margin."""

    def right_with(self, form: Form, rows: np.ndarray) -> np.ndarray:
        """Whether each of these images is classified rightly in this form."""
        known = self._known[form.description]
        new = np.array([x for x in rows if x not in known], int)
        for start in range(0, len(new), _IMAGES_AT_ONCE):
            part = new[start : start + _IMAGES_AT_ONCE]
            inputs = form.normalisation(to_float(self.evaluator.images[part]))
            inputs = self.given.undo(inputs) if self.given else inputs
            verdict, labels = self.evaluator.verdicts(inputs, Stream.REPEAT), self.labels[part]
            results = zip(verdict.label == labels, _margins(verdict.scores, labels), strict=True)
            known.update(zip(part, results, strict=True))
        return np.array([known[x][0] for x in rows], bool)

    def change(self, form: Form, rows: np.ndarray) -> Change:
        return Change.between(self.right[rows], self.right_with(form, rows))

    def change_of_margins(self, form: Form, rows: np.ndarray) -> Change:
        """The images on which the true class stands out more in this form, and less.

        Every image takes part, so this needs far fewer than the accuracy does.
        """
        self.right_with(form, rows)
        after = np.array([self._known[form.description][x][1] for x in rows])
        rise = after - _margins(self.scores[rows], self.labels[rows])
        return Change(int((rise > _CLEAR_MARGIN).sum()), int((rise < -_CLEAR_MARGIN).sum()))

    def evidence(self, form: Form, rows: np.ndarray) -> list[Change]:
        """The tests that speak for this form, if its gain is large enough for them to count."""
        change, mistakes, found = self.change(form, rows), (~self.right[rows]).sum(), []
        # A needless --normalise is a likely slip, and a network may do fairly well despite it.
        share = _SMALL_MENDED_SHARE if form is UNCHANGED else _MENDED_SHARE
        if change.net >= min(share * mistakes, _GAINED_SHARE * len(rows)):
            found.append(change)
        if form.centres and change.net >= max(_SMALL_GAIN, _SMALL_MENDED_SHARE * mistakes):
            found.append(self.change_of_margins(form, rows))
        return found

    def promising_forms(self) -> list[Form]:
        """A cheap first look, which usually leaves a healthy model no form to test."""
        right, mistakes = self.rows[self.right[self.rows]], self.rows[~self.right[self.rows]]

        def first_mended(form: Form) -> int:
            return self.right_with(form, mistakes[:_FIRST_MISTAKES]).sum()

        def may_gain(form: Form) -> bool:
            mended = self.right_with(form, mistakes[:_SECOND_IMAGES]).mean()
            # One loss is forgiven, since even the true form misses some images.
            losses = (~self.right_with(form, right[:_SECOND_IMAGES])).sum() - 1
            return mended * len(mistakes) > losses * max(len(right) / _SECOND_IMAGES, 1)

        best = sorted(self.forms, key=first_mended, reverse=True)[:_BEST_FORMS]
        kept = {x.description for x in best if first_mended(x) and may_gain(x)}
        return [x for x in self.forms if x.description in kept]

    def helps_the_classes(self, form: Form, rows: np.ndarray) -> bool:
        """Pixels that drive the model to the commonest class gain images, but no mean recall."""
        _, classes, sizes = np.unique(self.labels[rows], return_inverse=True, return_counts=True)
        gains = np.bincount(classes, self.right_with(form, rows).astype(int) - self.right[rows])
        return len(sizes) > 1 and (gains / sizes).sum() > 0

    def unsteady_answers(self, rows: np.ndarray) -> int:
        """How many answers another draw changes. Larger pixels may just drown a defense's noise."""
        again = self.evaluator.verdicts(self.evaluator.images, Stream.REPEAT, rows).label
        return int((again != self.answers[rows]).sum())

    def diagnostic(self, form: Form, rows: np.ndarray, handling: str) -> Diagnostic:
        before, after = self.right[rows].mean(), self.right_with(form, rows).mean()
        facts: dict[str, Any] = {"before": float(before), "after": float(after)}
        if form is UNCHANGED:
            return Diagnostic("double-normalisation", {"checked": len(rows)}, facts, handling)
        facts |= {"form": form.description, "flag": form.flag, "arguments": form.arguments}
        return Diagnostic("normalisation", {"checked": len(rows)}, facts, handling)


def _best_form(trial: _Trial) -> list[Diagnostic]:
    sizes = sorted({min(x, len(trial.rows)) for x in _SAMPLE_SIZES})
    log_tests = math.log((len(trial.forms) + sum(x.centres for x in trial.forms)) * len(sizes))
    forms = trial.promising_forms()
    for rows in (trial.rows[:size] for size in sizes):
        forms = [x for x in forms if trial.change(x, rows).net > 0]
        if not forms:
            return []
        most = max(trial.change(x, rows).net for x in forms)
        form = next(x for x in forms if trial.change(x, rows).net >= most - math.sqrt(most) / 2)
        change, evidence = trial.change(form, rows), trial.evidence(form, rows)
        if any(x.is_decisive(log_tests) for x in evidence):
            is_explained = not trial.helps_the_classes(form, rows)
            is_explained = is_explained or change.net <= 2 * trial.unsteady_answers(rows)
            return [trial.diagnostic(form, rows, "warned" if is_explained else "refused")]
    if trial.right_with(form, rows).mean() < _LEAST_ACCURACY:
        return []
    is_likely = any(x.is_suggestive() for x in (change, *evidence))
    return [trial.diagnostic(form, rows, "warned")] if is_likely else []


def check_scaling(evaluator: Evaluator, clean: Verdict) -> list[Diagnostic]:
    labels, answers = np.asarray(evaluator.goals.label), np.asarray(clean.label)
    mistakes, defense = ((answers != labels) & (answers != ABSTAIN)).sum(), evaluator.defense
    if mistakes < _FEWEST_MISTAKES or not users_parts(defense):
        return []
    # A service is paid for each image, so it gets odd ones only if all else is in vain.
    if counts_queries(defense) and not is_near_chance(labels, answers, clean.scores.shape[1]):
        return []
    is_published = any(part._is_published() for part in hosted_parts(defense))
    if is_published and 2 * mistakes < len(labels):  # It brings its own normalisation.
        return []
    try:
        return _best_form(_Trial(evaluator, clean))
    except Exception:  # The model may refuse pixels outside [0, 1].
        jax.effects_barrier()
        return []
