"""From broken images to the BUZZ paper's figures, and to paired differences between defenses.

β is the share of correctly classified images on which an attack fails. δ = p − p_d·min β, where p
is the undefended network's accuracy and p_d the defense's. Lower δ is better.
"""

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
"""Which images were broken, by threat model and then by attack.

Each array covers the first of the test images that the defense gets right. Lengths differ.
"""

PAPERS_THREAT_MODELS = "pure", "mixed", "boundary"
_NOT_BLACK_BOX = "white-box", "adaptive"
_REFERENCE = "buzz-8"


def _lowest(betas: Sequence[Estimate]) -> Estimate:
    """The lowest β that has any images. Of equal ones, that of the largest sample."""
    return min(betas, key=lambda beta: (beta.n == 0, beta.value, -beta.n))


def worst_case(attacks: Sequence[np.ndarray]) -> Estimate:
    """The share of images that no attack broke, in the sample where that is lowest.

    Attacks ran on different numbers of images. Each counts only in the samples that it covers, so
    that an image that it never saw is not taken for one that it failed on.
    """
    return _lowest(
        [
            proportion(~np.any([x[:count] for x in attacks if len(x) >= count], 0))
            for count in {*map(len, attacks)}
        ]
    )


def _groups(broken: Broken) -> Broken:
    """Add the threat model `all`, which joins the paper's three, if those are all present."""
    if not set(PAPERS_THREAT_MODELS) <= set(broken):
        return broken
    together = {
        f"{threat_model}/{attack}": images
        for threat_model in PAPERS_THREAT_MODELS
        for attack, images in broken[threat_model].items()
    }
    return broken | {"all": together}


def _black_box(broken: Broken) -> list[np.ndarray]:
    """The results of every attack whose attacker does not hold the defense."""
    return [y for name, x in broken.items() if name not in _NOT_BLACK_BOX for y in x.values()]


def score(
    results: Results,
    subject: str,
    broken: Broken,
    vanilla: Estimate,
    clean: Estimate,
    added: Collection[str] = (),
) -> None:
    """Add one defense's rows: β for each attack, and min β and δ for each threat model.

    `vanilla` and `clean` are p and p_d. `added` names the attacks that are not the paper's; if
    there are any, `paper_delta` gives δ without them.
    """

    def beta_and_delta(attacks: Collection[np.ndarray]) -> tuple[Estimate, Estimate]:
        beta = _lowest([proportion(~images) for images in attacks])
        return beta, delta_estimate(vanilla, clean, beta)

    for threat_model, attacks in _groups(broken).items():
        for attack, images in sorted(broken.get(threat_model, {}).items()):
            results.add(subject, threat_model, attack, "defense_accuracy", proportion(~images))
        beta, delta = beta_and_delta(attacks.values())
        unbroken = worst_case([*attacks.values()])
        results.add(subject, threat_model, "all", "defense_accuracy", beta)
        results.add(subject, threat_model, "all", "delta", delta)
        results.add(subject, threat_model, "all", "worst_case_accuracy", unbroken)
        names = {x: x.rpartition("/")[2].removesuffix("-targeted") for x in attacks}
        papers = [images for attack, images in attacks.items() if names[attack] not in added]
        if added and papers:
            results.add(subject, threat_model, "all", "paper_delta", beta_and_delta(papers)[1])
    if "all" in _groups(broken):
        results.add(subject, "all", "all", "worst_delta", beta_and_delta(_black_box(broken))[1])


class Attacked(NamedTuple):
    """One defense's results: the test images that it gets right, and those that were broken."""

    correct: np.ndarray
    broken: Broken

    def kept(self, attacks: Collection[np.ndarray], draws: np.ndarray) -> np.ndarray:
        """The accuracy under attack, p_d·min β, for each bootstrap draw of the test images."""
        right = np.flatnonzero(self.correct)
        betas = []
        for images in attacks:
            weights = draws[:, right[: len(images)]]
            counts = weights.sum(1)
            betas.append(np.where(counts > 0, weights @ ~images / np.maximum(counts, 1), 1))
        return draws @ self.correct / len(self.correct) * np.min(betas, 0)


def _compared(broken: Broken) -> dict[tuple[str, str], list[np.ndarray]]:
    """The attacks behind each lead, by threat model and metric."""
    found = {(name, "lead"): [*attacks.values()] for name, attacks in _groups(broken).items()}
    if ("all", "lead") in found:
        found["all", "worst_lead"] = _black_box(broken)
    return found


def add_leads(results: Results, subjects: dict[str, Attacked], seed: int) -> None:
    """Add how far each δ is below BUZZ-8's, resampling both over the same test images."""
    if _REFERENCE not in subjects:
        return
    reference = subjects[_REFERENCE]
    draws = resample(len(reference.correct), seed)
    theirs = _compared(reference.broken)
    for name, subject in subjects.items():
        for key, ours in _compared(subject.broken).items():
            if name == _REFERENCE or key not in theirs:
                continue
            n = min(_lowest([proportion(~x) for x in each]).n for each in (ours, theirs[key]))
            lead = from_draws(subject.kept(ours, draws) - reference.kept(theirs[key], draws), n)
            # Widen the interval, since a bootstrap gives none around a β of 0 or 1.
            low, high = lead.value - unseen_share(n), lead.value + unseen_share(n)
            lead = lead._replace(low=min(lead.low, low), high=max(lead.high, high))
            results.add(name, key[0], "all", key[1], lead)
