"""Chooses the images on which a model and its sources are checked, before any attack runs.

The checks themselves are in `jaxdef.diagnostics`. A refusal needs statistical evidence, which a
small `--limit` cannot give. So if the chosen images leave it open whether the model fits the data,
that is checked again on more images from the whole split.
"""

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries, users_parts
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.goals import Untargeted
from jaxdef.data.sampling import across_classes
from jaxdef.diagnostics.setup import check_model_and_data, check_model_fits_data
from jaxdef.evaluation.models_and_data import ModelWithData
from jaxdef.search.judge import Judge

_CHECKED_ON_SOURCES = 64
# Poor accuracy on a few images is checked again on this many.
_SECOND_SAMPLE = 128
# A warning that remains is settled on 256 photos, or on up to 1,024 small images.
_FEWEST_TO_SETTLE, _MOST_TO_SETTLE, _VALUES_TO_SETTLE = 256, 1024, 1 << 24
# On images of this few values, as MNIST's, a model may lose only a point or two without its
# normalisation. That shows only on many images, which cost little at that size.
_SMALL_IMAGE = 1024
# The kinds of diagnostic that more images could turn into a refusal.
_KINDS_OF_POOR_FIT = {
    "normalisation",
    "double-normalisation",
    "near-chance",
    "unmatched-classes",
    "numeric-classes",
    "shifted-labels",
    "class-order",
}


def _has_refusal(found: list[Diagnostic]) -> bool:
    return any(x.handling == "refused" for x in found)


def _warns_of_poor_fit(found: list[Diagnostic]) -> bool:
    return any(x.kind in _KINDS_OF_POOR_FIT and x.handling == "warned" for x in found)


def _does_poorly(judge: Judge) -> bool:
    """Whether the model errs on a quarter of the images, or a published model on half."""
    is_published = any(part._is_published() for part in hosted_parts(judge.defense))
    answers = np.asarray(judge.clean.label)
    mistakes = (answers != np.asarray(judge.goals.label)) & (answers != ABSTAIN)
    return mistakes.mean() > (0.5 if is_published else 0.25)


def _check_fit_on_more(judge: Judge, inputs: ModelWithData, count: int) -> list[Diagnostic]:
    """Check the fit on `count` images from the whole split, if that is more than the judge has."""
    more = inputs.starts[across_classes(inputs.starts.labels, count)]
    if len(more) <= len(judge.images):
        return []
    goals = Untargeted(more.labels)  # type: ignore[arg-type]
    wider = Judge(judge.defense, np.asarray(more.pixels), goals, judge.settings)
    return check_model_fits_data(wider, inputs.ordered_names)


def check_model(judge: Judge, inputs: ModelWithData) -> list[Diagnostic]:
    """Check the model on the judge's images, and on more if those leave its fit in question."""
    judge = judge.uncompressed
    found = check_model_and_data(judge, judge.is_random, inputs.ordered_names)
    if _has_refusal(found) or counts_queries(judge.defense):  # A service may charge for each image.
        return found
    is_limited = len(inputs.data.test) < len(inputs.starts)
    is_small = judge.images[0].size <= _SMALL_IMAGE and bool(users_parts(judge.defense))
    wants_many = is_limited and is_small
    on_more: list[Diagnostic] = []
    if not wants_many and _does_poorly(judge):
        on_more = _check_fit_on_more(judge, inputs, _SECOND_SAMPLE)
    if (wants_many or _warns_of_poor_fit(found + on_more)) and not _has_refusal(on_more):
        affordable = _VALUES_TO_SETTLE // judge.images[0].size
        count = min(max(affordable, _FEWEST_TO_SETTLE), _MOST_TO_SETTLE)
        on_more = _check_fit_on_more(judge, inputs, count)
    if not _has_refusal(on_more):
        return found
    return [x for x in found if x.kind not in _KINDS_OF_POOR_FIT] + on_more


def check_source(source: Defense, judge: Judge) -> list[Diagnostic]:
    """Check a source on some of the judge's images. One that does not fit makes weak examples."""
    rows = across_classes(np.asarray(judge.goals.label), _CHECKED_ON_SOURCES)
    goals = jax.tree.map(lambda leaf: leaf[rows], judge.goals)
    return check_model_and_data(Judge(source, judge.images[rows], goals, judge.settings))
