"""The sentence that gives an attack's figure as soon as it stands, long before the tables."""

from jaxdef.core.diagnostic import allowing
from jaxdef.evaluation.attack_threat_pairs import Pair
from jaxdef.evaluation.chunk_results import join_outcomes
from jaxdef.evaluation.model_evaluation import ModelEvaluation


def verdict_sentence(evaluation: ModelEvaluation, pair: Pair) -> str:
    """What the pair's finished stages have left correct, and whether that is inconclusive."""
    outcome = join_outcomes([stage.result.outcome for stage in evaluation.finished[pair]])
    outcome = outcome._diagnosed(allowing(outcome.diagnostics, evaluation.settings.allow))
    correct = outcome.correct
    figure = f"{correct.sum():,} of {len(correct):,} images ({correct.mean():.1%})"
    cell = f"{evaluation.subject} at {pair.threat_name}"
    if outcome.inconclusive:
        return f"Verdict on {cell}: inconclusive, since {pair.name} proved too weak."
    return f"Verdict on {cell}: {pair.name} leaves {figure} correct."
