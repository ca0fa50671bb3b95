"""Checks that the model gets its pixels in the form that it was trained on.

If a model makes mistakes, each common form (`pixel_forms.py`) is tried on a few of them. Those that
look better are tried on more and more images, until a sign test (`evidence.py`) decides. A form
that is decisively better is a refusal that names the `--normalise` to pass, and one that is only
probably better is a warning. A missing normalisation that costs no accuracy cannot be seen.

Besides passing the test, a form must fix a fifth of the mistakes or gain a tenth of the images, and
raise the classes' mean recall. A network may do fairly well without its standardisation, so for
that a tenth of the mistakes is enough, if the true class's margin rises by the same test.
"""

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
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError
from jaxdef.core.images import looks_channels_first, to_float
from jaxdef.core.output.progress import say
from jaxdef.diagnostics.evidence import Change
from jaxdef.diagnostics.labels import is_near_chance
from jaxdef.diagnostics.pixel_forms import UNCHANGED, Form, forms_against_custom, forms_for
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream

# With fewer mistakes, even fixing them all would be too little evidence for a warning.
_FEWEST_MISTAKES = 6
# No form is tried on a module that errs on at most this share of the images, and whose every call
# costs more than this many gradients of its inner network, as a purifier's does.
_FEW_MISTAKES, _COSTLY = 0.25, 4
# Every form is tried on a few mistakes, and the best few on more, with as many right images.
_FIRST_MISTAKES, _BEST_FORMS, _SECOND_IMAGES = 8, 4, 16
# The forms that still look better are tested on this many images, until the evidence is clear.
_SAMPLE_SIZES = 128, 512, 2048
_IMAGES_AT_ONCE = 128
# A gain counts if it fixes this share of the mistakes, or amounts to this share of all images.
_FIXED_SHARE, _GAINED_SHARE = 0.2, 0.1
# A form that leaves the accuracy below this is not the one that the model was trained on.
_LEAST_ACCURACY = 0.25
# A smaller gain counts if the true class also stands out more on most images, by this many
# deviations of an image's scores.
_SMALL_GAIN, _SMALL_FIXED_SHARE, _CLEAR_MARGIN = 3, 0.1, 0.02


def check_channels_are_last(defense: Defense, shape: tuple[int, ...]) -> list[Diagnostic]:
    """Find images that look like NCHW. That is an error for PyTorch, and otherwise a warning."""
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
    """The true class's lead over the best other, in standard deviations of the image's scores."""
    scores = np.nan_to_num(np.asarray(scores, np.float64), posinf=0, neginf=0)
    is_true = np.arange(scores.shape[1]) == labels[:, None]
    leads = scores[is_true] - np.where(is_true, -np.inf, scores).max(1)
    return leads / (scores.std(1) + 1e-30)


class _Trial:
    """Shows the model other forms of the images that it answered, in a fixed random order.

    Abstentions are left out, since larger pixels may just make a model sure enough to answer.
    """

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.labels = np.asarray(judge.goals.label)
        self.answers, self.scores = np.asarray(judge.clean.label), np.asarray(judge.clean.scores)
        self.right = self.answers == self.labels
        answered = np.flatnonzero(self.answers != ABSTAIN)
        self.rows = np.random.default_rng(0).permutation(answered)[: _SAMPLE_SIZES[-1]]
        self.forms = forms_against_custom(judge.defense, judge.images.shape[-1])
        self.forms += forms_for(to_float(judge.images[self.rows[:_IMAGES_AT_ONCE]]))
        # Another form must take the place of the user's --normalise, so that one is undone.
        given = normalisations_in(judge.defense)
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
            inputs = form.normalisation(to_float(self.judge.images[part]))
            inputs = self.given.undo(inputs) if self.given else inputs
            verdict = self.judge.verdicts(inputs, Stream.REPEAT, narrow=True)
            labels = self.labels[part]
            results = zip(verdict.label == labels, _margins(verdict.scores, labels), strict=True)
            known.update(zip(part, results, strict=True))
        return np.array([known[x][0] for x in rows], bool)

    def change(self, form: Form, rows: np.ndarray) -> Change:
        """How many of these images the form makes right, and how many wrong."""
        return Change.between(self.right[rows], self.right_with(form, rows))

    def change_of_margins(self, form: Form, rows: np.ndarray) -> Change:
        """The images on which the true class stands out more in this form, and less.

        Every image counts, and not only those whose answer changes, so far fewer are needed.
        """
        self.right_with(form, rows)
        after = np.array([self._known[form.description][x][1] for x in rows])
        rise = after - _margins(self.scores[rows], self.labels[rows])
        return Change(int((rise > _CLEAR_MARGIN).sum()), int((rise < -_CLEAR_MARGIN).sum()))

    def evidence(self, form: Form, rows: np.ndarray) -> list[Change]:
        """The changes to put to the sign test. There are none if the form's gain is too small."""
        change, mistakes = self.change(form, rows), (~self.right[rows]).sum()
        found = []
        # A needless --normalise is a likely mistake, and a network may do fairly well despite it.
        share = _SMALL_FIXED_SHARE if form is UNCHANGED else _FIXED_SHARE
        if change.net >= min(share * mistakes, _GAINED_SHARE * len(rows)):
            found.append(change)
        if form.centres and change.net >= max(_SMALL_GAIN, _SMALL_FIXED_SHARE * mistakes):
            found.append(self.change_of_margins(form, rows))
        return found

    def promising_forms(self) -> list[Form]:
        """The forms that look better on a few images. A healthy model usually has none."""
        right, mistakes = self.rows[self.right[self.rows]], self.rows[~self.right[self.rows]]

        def first_fixed(form: Form) -> int:
            return self.right_with(form, mistakes[:_FIRST_MISTAKES]).sum()

        def may_gain(form: Form) -> bool:
            fixed = self.right_with(form, mistakes[:_SECOND_IMAGES]).mean()
            # One loss is forgiven, since even the true form misses some images.
            losses = (~self.right_with(form, right[:_SECOND_IMAGES])).sum() - 1
            return fixed * len(mistakes) > losses * max(len(right) / _SECOND_IMAGES, 1)

        best = sorted(self.forms, key=first_fixed, reverse=True)[:_BEST_FORMS]
        kept = {x.description for x in best if first_fixed(x) and may_gain(x)}
        return [x for x in self.forms if x.description in kept]

    def raises_mean_recall(self, form: Form, rows: np.ndarray) -> bool:
        """Whether the gain is more than that of driving the model to the commonest class."""
        _, classes, sizes = np.unique(self.labels[rows], return_inverse=True, return_counts=True)
        gains = np.bincount(classes, self.right_with(form, rows).astype(int) - self.right[rows])
        return len(sizes) > 1 and (gains / sizes).sum() > 0

    def answers_changed_by_chance(self, rows: np.ndarray) -> int:
        """How many answers another draw changes. Larger pixels may just drown a defense's noise."""
        again = self.judge.verdicts(self.judge.images, Stream.REPEAT, rows, narrow=True).label
        return int((again != self.answers[rows]).sum())

    def diagnostic(self, form: Form, rows: np.ndarray, handling: str) -> Diagnostic:
        """A diagnostic that names the form, with the accuracy before and after it."""
        before, after = self.right[rows].mean(), self.right_with(form, rows).mean()
        facts: dict[str, Any] = {"before": float(before), "after": float(after)}
        if form is UNCHANGED:
            return Diagnostic("double-normalisation", {"checked": len(rows)}, facts, handling)
        facts |= {"form": form.description, "flag": form.flag, "arguments": form.arguments}
        return Diagnostic("normalisation", {"checked": len(rows)}, facts, handling)


def _best_form(trial: _Trial) -> list[Diagnostic]:
    """Test the promising forms on growing samples, and report the best if the evidence allows."""
    sizes = sorted({min(x, len(trial.rows)) for x in _SAMPLE_SIZES})
    log_tests = math.log((len(trial.forms) + sum(x.centres for x in trial.forms)) * len(sizes))
    forms = trial.promising_forms()
    for rows in (trial.rows[:size] for size in sizes):
        forms = [x for x in forms if trial.change(x, rows).net > 0]
        if not forms:
            return []
        most = max(trial.change(x, rows).net for x in forms)
        # Take the most customary of the forms that are within noise of the best.
        form = next(x for x in forms if trial.change(x, rows).net >= most - math.sqrt(most) / 2)
        change, evidence = trial.change(form, rows), trial.evidence(form, rows)
        if any(x.is_decisive(log_tests) for x in evidence):
            is_real = trial.raises_mean_recall(form, rows) and (
                change.net > 2 * trial.answers_changed_by_chance(rows)
            )
            return [trial.diagnostic(form, rows, "refused" if is_real else "warned")]
    if trial.right_with(form, rows).mean() < _LEAST_ACCURACY:
        return []
    is_likely = any(x.is_suggestive() for x in (change, *evidence))
    return [trial.diagnostic(form, rows, "warned")] if is_likely else []


def check_normalisation(judge: Judge) -> list[Diagnostic]:
    """Find a form of the pixels on which a user's own model does far better."""
    clean = judge.clean
    labels, answers = np.asarray(judge.goals.label), np.asarray(clean.label)
    mistakes, defense = ((answers != labels) & (answers != ABSTAIN)).sum(), judge.defense
    if mistakes < _FEWEST_MISTAKES or not users_parts(defense):
        return []
    # A service may charge for each image, so it is tried only if it is near chance.
    if counts_queries(defense) and not is_near_chance(labels, answers, clean.scores.shape[1]):
        return []
    is_published = any(part._is_published() for part in hosted_parts(defense))
    if is_published and 2 * mistakes < len(labels):  # It brings its own normalisation.
        return []
    if mistakes <= _FEW_MISTAKES * len(labels) and judge.inspection.forward_cost > _COSTLY:
        say("The model is accurate and slow to call, so other normalisations are not tried")
        return []
    try:
        return _best_form(_Trial(judge))
    except Exception:  # The model may refuse pixels outside [0, 1].
        jax.effects_barrier()
        return []
