"""The checks of one model and its sources against the data, before any attack runs."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxdef.adapters.access import counts_queries
from jaxdef.core.defense import ABSTAIN, Defense
from jaxdef.core.goals import Untargeted
from jaxdef.data import Split
from jaxdef.data.sampling import across_classes
from jaxdef.diagnostics import Diagnostic
from jaxdef.engine.checks import check_fit, check_setup
from jaxdef.engine.evaluator import Evaluator
from jaxdef.engine.predict import Stream
from jaxdef.evaluation.chunks import Chunk

_CHECKED_ON_SOURCES = 64
# A doubt is settled on 256 photos, or on up to 1,024 small images.
_FEWEST_TO_SETTLE, _MOST_TO_SETTLE, _VALUES_TO_SETTLE = 256, 1024, 1 << 24
_DOUBTS_OF_FIT = {
    *("normalisation", "double-normalisation", "near-chance", "unmatched-classes"),
    *("numeric-classes", "shifted-labels", "class-order"),
}


def _is_in_doubt(evaluator: Evaluator, answers: np.ndarray, found: list[Diagnostic]) -> bool:
    """Whether the model may not fit the data, though these images were too few to prove it."""
    if any(x.handling == "refused" for x in found) or counts_queries(evaluator.defense):
        return False
    mistakes = (answers != np.asarray(evaluator.goals.label)) & (answers != ABSTAIN)
    return mistakes.mean() >= 0.5 or any(x.kind in _DOUBTS_OF_FIT for x in found)


def _settled(
    evaluator: Evaluator, found: list[Diagnostic], pool: Split, ordered_names: Sequence[str]
) -> list[Diagnostic]:
    """The diagnostics, with a refusal in place of a doubt if more images from `pool` bear one."""
    count = np.clip(
        _VALUES_TO_SETTLE // evaluator.images[0].size, _FEWEST_TO_SETTLE, _MOST_TO_SETTLE
    )
    more = pool[across_classes(pool.labels, int(count))]
    if len(more) <= len(evaluator.images):
        return found
    images, goals = np.asarray(more.pixels), Untargeted(more.labels)  # type: ignore[arg-type]
    wider = Evaluator(evaluator.defense, images, goals, evaluator.seed, evaluator.batch_size)
    causes = check_fit(wider, wider.verdicts(images, Stream.CLEAN), ordered_names)
    if not any(x.handling == "refused" for x in causes):
        return found
    return [x for x in found if x.kind not in _DOUBTS_OF_FIT] + causes


def check_model(chunk: Chunk, pool: Split, ordered_names: Sequence[str]) -> list[Diagnostic]:
    """`pool` holds images from the whole split, so that a small --limit hides no fault."""
    evaluator, baseline = chunk.evaluator, chunk.baseline
    found = check_setup(evaluator, baseline.clean, baseline.random, ordered_names)
    if _is_in_doubt(evaluator, np.asarray(baseline.clean.label), found):
        return _settled(evaluator, found, pool, ordered_names)
    return found


def check_source(source: Defense, chunk: Chunk) -> list[Diagnostic]:
    """A source that does not belong to the data makes weak examples."""
    own = chunk.evaluator
    few = across_classes(np.asarray(own.goals.label), _CHECKED_ON_SOURCES)
    goals = jax.tree.map(lambda leaf: leaf[few], own.goals)
    evaluator = Evaluator(source, own.images[few], goals, own.seed, own.batch_size)
    return check_setup(evaluator, evaluator.verdicts(evaluator.images, Stream.CLEAN))
