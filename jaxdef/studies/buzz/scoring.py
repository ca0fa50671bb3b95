"""From broken images to β and δ, and to paired differences between defenses."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxdef.core.metrics import (
    Estimate,
    delta_estimate,
    from_draws,
    proportion,
    resample,
    unseen_share,
)
from jaxdef.report.results import Results

Broken = dict[str, dict[str, np.ndarray]]
"""By threat model and attack. Each covers the first of the images that the defense gets right."""

PAPERS_THREAT_MODELS = "pure", "mixed", "boundary"
_INSIDERS = "white-box", "adaptive"
_REFERENCE = "buzz-8"


def _lowest(betas: Sequence[Estimate]) -> Estimate:
    return min(betas, key=lambda beta: (beta.n == 0, beta.value, -beta.n))


def worst_case(attacks: Sequence[np.ndarray]) -> Estimate:
    """The share that no attack broke, in the sample where that is lowest.

    An attack counts only in samples that it covers: to have missed an image is not to fail on it.
    """
    return _lowest(
        [
            proportion(~np.any([x[:count] for x in attacks if len(x) >= count], 0))
            for count in {*map(len, attacks)}
        ]
    )


def _groups(broken: Broken) -> Broken:
    """The threat models, and `all` if the paper's three are there."""
    if not set(PAPERS_THREAT_MODELS) <= set(broken):
        return broken
    each = ((x, attack, y) for x in PAPERS_THREAT_MODELS for attack, y in broken[x].items())
    return broken | {"all": {f"{x}/{attack}": images for x, attack, images in each}}


def _black_box(broken: Broken) -> list[np.ndarray]:
    return [y for name, x in broken.items() if name not in _INSIDERS for y in x.values()]


def score(
    results: Results,
    subject: str,
    broken: Broken,
    vanilla: Estimate,
    clean: Estimate,
    added: Collection[str] = (),
) -> None:
    """`added` names the attacks that are not the paper's."""

    def beta_and_delta(attacks: Collection[np.ndarray]) -> tuple[Estimate, Estimate]:
        beta = _lowest([proportion(~images) for images in attacks])
        return beta, delta_estimate(vanilla, clean, beta)

    for threat_model, attacks in _groups(broken).items():
        for attack, images in sorted(broken.get(threat_model, {}).items()):
            results.add(subject, threat_model, attack, "defense_accuracy", proportion(~images))
        figures = *beta_and_delta(attacks.values()), worst_case([*attacks.values()])
        metrics = "defense_accuracy", "delta", "worst_case_accuracy"
        for metric, estimate in zip(metrics, figures, strict=True):
            results.add(subject, threat_model, "all", metric, estimate)
        names = {x: x.rpartition("/")[2].removesuffix("-targeted") for x in attacks}
        if added and (papers := [y for x, y in attacks.items() if names[x] not in added]):
            results.add(subject, threat_model, "all", "paper_delta", beta_and_delta(papers)[1])
    if "all" in _groups(broken):
        results.add(subject, "all", "all", "worst_delta", beta_and_delta(_black_box(broken))[1])


class Attacked(NamedTuple):
    correct: np.ndarray
    broken: Broken

    def kept(self, attacks: Collection[np.ndarray], draws: np.ndarray) -> np.ndarray:
        """p_d·min β under each draw of the test images."""
        right, betas = np.flatnonzero(self.correct), []
        for images in attacks:
            weights = draws[:, right[: len(images)]]
            counts = weights.sum(1)
            betas.append(np.where(counts > 0, weights @ ~images / np.maximum(counts, 1), 1))
        return draws @ self.correct / len(self.correct) * np.min(betas, 0)


def _compared(broken: Broken) -> dict[tuple[str, str], list[np.ndarray]]:
    """The attacks behind each lead, by threat model and metric."""
    found = {(name, "lead"): [*attacks.values()] for name, attacks in _groups(broken).items()}
    return found | ({("all", "worst_lead"): _black_box(broken)} if ("all", "lead") in found else {})


def add_leads(results: Results, subjects: dict[str, Attacked], seed: int) -> None:
    """How far each δ is below BUZZ-8's. Both are resampled over the same test images."""
    if (reference := subjects.get(_REFERENCE)) is None:
        return
    draws, theirs = resample(len(reference.correct), seed), _compared(reference.broken)
    for name, subject in subjects.items():
        for key, ours in _compared(subject.broken).items():
            if name == _REFERENCE or key not in theirs:
                continue
            n = min(_lowest([proportion(~x) for x in each]).n for each in (ours, theirs[key]))
            lead = from_draws(subject.kept(ours, draws) - reference.kept(theirs[key], draws), n)
            # A bootstrap sees no doubt in a β of 0 or 1.
            low, high = lead.value - unseen_share(n), lead.value + unseen_share(n)
            lead = lead._replace(low=min(lead.low, low), high=max(lead.high, high))
            results.add(name, key[0], "all", key[1], lead)
