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
NOT_BLACK_BOX = "white-box", "adaptive"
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
    """Add the threat model `all`, which joins every attacker who does not hold the defense.

    Without one of the paper's three it would flatter the defense, and is left out.
    """
    if not set(PAPERS_THREAT_MODELS) <= set(broken):
        return broken
    together = {
        f"{threat_model}/{attack}": images
        for threat_model, attacks in broken.items()
        for attack, images in attacks.items()
        if threat_model not in NOT_BLACK_BOX
    }
    return broken | {"all": together}


def _papers_alone(broken: Broken, added: Collection[str]) -> Broken:
    """The results of the paper's attacks in the paper's threat models."""
    return {
        name: {x: y for x, y in attacks.items() if x.removesuffix("-targeted") not in added}
        for name, attacks in broken.items()
        if name in PAPERS_THREAT_MODELS
    }


def score(
    results: Results,
    subject: str,
    broken: Broken,
    vanilla: Estimate,
    clean: Estimate,
    added: Collection[str] = (),
) -> None:
    """Add one defense's rows: β for each attack, and min β and δ for each threat model.

    `vanilla` and `clean` are p and p_d. `added` names the attacks that are not the paper's. Where
    those or other attackers count in δ, `paper_delta` gives it without them.
    """

    def beta_and_delta(attacks: Collection[np.ndarray]) -> tuple[Estimate, Estimate]:
        beta = _lowest([proportion(~images) for images in attacks])
        return beta, delta_estimate(vanilla, clean, beta)

    papers = _groups(_papers_alone(broken, added))
    for threat_model, attacks in _groups(broken).items():
        for attack, images in sorted(broken.get(threat_model, {}).items()):
            results.add(subject, threat_model, attack, "defense_accuracy", proportion(~images))
        beta, delta = beta_and_delta(attacks.values())
        unbroken = worst_case([*attacks.values()])
        results.add(subject, threat_model, "all", "defense_accuracy", beta)
        results.add(subject, threat_model, "all", "delta", delta)
        results.add(subject, threat_model, "all", "worst_case_accuracy", unbroken)
        if (fewer := papers.get(threat_model)) and (added or len(fewer) < len(attacks)):
            _, papers_delta = beta_and_delta(fewer.values())
            results.add(subject, threat_model, "all", "paper_delta", papers_delta)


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


def add_leads(results: Results, subjects: dict[str, Attacked], seed: int) -> None:
    """Add how far each δ is below BUZZ-8's, resampling both over the same test images."""
    if _REFERENCE not in subjects:
        return
    reference = subjects[_REFERENCE]
    draws = resample(len(reference.correct), seed)
    references = _groups(reference.broken)
    for name, subject in subjects.items():
        for threat_model, attacks in _groups(subject.broken).items():
            if name == _REFERENCE or threat_model not in references:
                continue
            ours, theirs = attacks.values(), references[threat_model].values()
            n = min(_lowest([proportion(~x) for x in each]).n for each in (ours, theirs))
            lead = from_draws(subject.kept(ours, draws) - reference.kept(theirs, draws), n)
            # Widen the interval, since a bootstrap gives none around a β of 0 or 1.
            low, high = lead.value - unseen_share(n), lead.value + unseen_share(n)
            lead = lead._replace(low=min(lead.low, low), high=max(lead.high, high))
            results.add(name, threat_model, "all", "lead", lead)
