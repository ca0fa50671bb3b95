"""The checks of one model and its sources against the data, before any attack runs."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries, users_parts
from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.goals import Untargeted
from jaxdef.data import Split
from jaxdef.data.sampling import across_classes
from jaxdef.diagnostics.setup import check_fit, check_setup
from jaxdef.evaluation.chunks import Chunk
from jaxdef.search.evaluator import Evaluator
from jaxdef.search.predict import Stream

_CHECKED_ON_SOURCES = 64
# Poor accuracy on a few images is looked at again on this many.
_SECOND_LOOK = 128
# A doubt that remains is settled on 256 photos, or on up to 1,024 small images.
_FEWEST_TO_SETTLE, _MOST_TO_SETTLE, _VALUES_TO_SETTLE = 256, 1024, 1 << 24
# On images this small, as MNIST's, a model may lose only a point or two without its normalisation.
# That shows only on many images, which cost little there.
_SMALL_IMAGE = 1024
_DOUBTS_OF_FIT = {
    *("normalisation", "double-normalisation", "near-chance", "unmatched-classes"),
    *("numeric-classes", "shifted-labels", "class-order"),
}


def _is_refused(found: list[Diagnostic]) -> bool:
    return any(x.handling == "refused" for x in found)


def _is_doubted(found: list[Diagnostic]) -> bool:
    return any(x.kind in _DOUBTS_OF_FIT and x.handling == "warned" for x in found)


def _does_poorly(evaluator: Evaluator, answers: np.ndarray) -> bool:
    """A model by name brings its own normalisation, so it is suspected less readily."""
    is_published = any(part._is_published() for part in hosted_parts(evaluator.defense))
    mistakes = (answers != np.asarray(evaluator.goals.label)) & (answers != ABSTAIN)
    return mistakes.mean() > (0.5 if is_published else 0.25)


def _fit_on_more(
    evaluator: Evaluator, pool: Split, count: int, ordered_names: Sequence[str]
) -> list[Diagnostic]:
    more = pool[across_classes(pool.labels, count)]
    if len(more) <= len(evaluator.images):
        return []
    images, goals = np.asarray(more.pixels), Untargeted(more.labels)  # type: ignore[arg-type]
    wider = Evaluator(evaluator.defense, images, goals, evaluator.seed, evaluator.batch_size)
    return check_fit(wider, wider.verdicts(images, Stream.CLEAN), ordered_names)


def check_model(
    chunk: Chunk, pool: Split, ordered_names: Sequence[str], is_limited: bool
) -> list[Diagnostic]:
    """`pool` holds images from the whole split, so that a small --limit hides no fault."""
    evaluator, baseline = chunk.evaluator, chunk.baseline
    found = check_setup(evaluator, baseline.clean, baseline.random, ordered_names)
    if _is_refused(found) or counts_queries(evaluator.defense):  # The user may pay for each image.
        return found
    later: list[Diagnostic] = []
    is_small = evaluator.images[0].size <= _SMALL_IMAGE and bool(users_parts(evaluator.defense))
    wants_many = is_limited and is_small
    if not wants_many and _does_poorly(evaluator, np.asarray(baseline.clean.label)):
        later = _fit_on_more(evaluator, pool, _SECOND_LOOK, ordered_names)
    if (wants_many or _is_doubted(found + later)) and not _is_refused(later):
        affordable = _VALUES_TO_SETTLE // evaluator.images[0].size
        count = min(max(affordable, _FEWEST_TO_SETTLE), _MOST_TO_SETTLE)
        later = _fit_on_more(evaluator, pool, count, ordered_names)
    if not _is_refused(later):
        return found
    return [x for x in found if x.kind not in _DOUBTS_OF_FIT] + later


def check_source(source: Defense, chunk: Chunk) -> list[Diagnostic]:
    """A source that does not belong to the data makes weak examples."""
    own = chunk.evaluator
    few = across_classes(np.asarray(own.goals.label), _CHECKED_ON_SOURCES)
    goals = jax.tree.map(lambda leaf: leaf[few], own.goals)
    evaluator = Evaluator(source, own.images[few], goals, own.seed, own.batch_size)
    return check_setup(evaluator, evaluator.verdicts(evaluator.images, Stream.CLEAN))
