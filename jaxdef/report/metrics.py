"""What tables must know of each metric: its heading, whether it is a share, and what is best."""

from collections.abc import Sequence

from jaxdef.storage.runs.rows import INCONCLUSIVE, Row

_HEADINGS = {
    "correct_rate": "Robust accuracy",
    "wrong_rate": "Wrong answers",
    "abstained_rate": "Abstentions",
    "success_rate": "Attack success",
    "naive_correct_rate": "Accuracy under a naive attack",
    "auc": "AUC",
    "delta": "δ",
    "paper_delta": "δ under the paper's attacks",
    "gamma": "γ",
}
# Shares of the images, beside those whose names end in "rate" or "accuracy".
_SHARES = {
    *("delta", "paper_delta", "gamma", "no_start", "stalled", "refused_queries"),
    *("detection_rate_in_noise", "label_consistency", "predictions_kept", "triples_kept"),
}
_HIGHEST_IS_BEST = "correct_rate", "accuracy", "auc", "auc_on_attack", "detection_rate"
_LOWEST_IS_BEST = "wrong_rate", "success_rate", "evasion_rate", "delta", "gamma"


def metric_heading(metric: str) -> str:
    """A metric in words. That of an inconclusive figure says so."""
    if metric.startswith(INCONCLUSIVE):
        return f"Inconclusive {metric.removeprefix(INCONCLUSIVE).replace('_', ' ')}"
    words = metric.replace("_", " ").replace("auc", "AUC")
    return _HEADINGS.get(metric, words[:1].upper() + words[1:])


def subjects_heading(rows: Sequence[Row]) -> str:
    """What the rows' subjects are, as far as their metrics show."""
    if any("auc" in row.metric or "detection" in row.metric for row in rows):
        return "Detector"
    is_study = any(row.metric in ("delta", "gamma", "defense_accuracy") for row in rows)
    return "Defense" if is_study and not any(row.threat for row in rows) else "Model"


def is_share(metric: str) -> bool:
    """Whether people see the metric in per cent."""
    metric = metric.removeprefix(INCONCLUSIVE)
    return metric in _SHARES or metric.endswith(("_rate", "accuracy")) or "attack_test_" in metric


def merit(row: Row) -> float | None:
    """A number that is higher for the better defense; None if the figure cannot be ranked."""
    if row.is_inconclusive or row.metric.startswith("naive_"):
        return None
    if row.metric.endswith(_HIGHEST_IS_BEST):
        return row.value
    return -row.value if row.metric.endswith(_LOWEST_IS_BEST) else None
