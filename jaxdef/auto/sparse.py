"""`Auto`'s attacks in `L0` and for a `Patch`.

Each threat has one gradient attack, which runs ever longer on ever fewer images. All those passes
share one compiled program. A sparse search has many more local optima than one in a ball, so they
take more steps than the usual passes do.
"""

import numpy as np

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.patch_pgd import PatchPGD
from jaxdef.attacks.gradient.sparse_pgd import SparsePGD
from jaxdef.attacks.query.blinded import Blinded
from jaxdef.attacks.query.patch_rs import PatchRS
from jaxdef.attacks.query.prune import Prune
from jaxdef.attacks.query.repeated import Repeated
from jaxdef.attacks.query.sparse_rs import SparseRS
from jaxdef.auto.allowance import EVERY_IMAGE, Allowance
from jaxdef.auto.probe import Findings
from jaxdef.auto.repertoire import BY_YIELD, Repertoire, Search, divide_up
from jaxdef.core.attack import GradientAttack, QueryAttack
from jaxdef.core.sparse_threats import Patch

# The searches on near misses, by effort: a name's prefix, a multiple of `Auto.steps`, and images.
_NEAR_MISSES = {
    "quick": [("", 3, Allowance(0.2, 2, margin=0.25))],
    "standard": [
        ("long-", 12, Allowance(0.4, 4, per_break=10, margin=0.6)),
        ("longer-", 30, Allowance(0.15, 2, per_break=4, margin=0.2)),
    ],
    "thorough": [
        ("long-", 20, Allowance(1, 0, unknown_too=True)),
        ("longer-", 60, Allowance(0.4, 8, per_break=10, margin=0.5)),
        ("longest-", 200, Allowance(0.1, 4, per_break=4, margin=0.15)),
    ],
}
# The main search gets every image that is left of a few hundred, and the nearer half of more.
_MOST_IMAGES = Allowance(share=0.5, fewest=128, per_break=50, unknown_too=True)


def _adapted(attack: QueryAttack, findings: Findings) -> QueryAttack:
    if findings.stateful:
        return Blinded(base=attack)
    return Repeated(base=attack) if findings.random else attack


class SparseRepertoire(Repertoire):
    """`Auto`'s attacks within a threat that `is_sparse`."""

    full_queries = 60, 10

    def _attack(self, gradients: int) -> GradientAttack:
        """The gradient attack, with about this many steps. A larger radius gets longer runs."""
        radius = float(np.asarray(self.threat.eps))
        if isinstance(self.threat, Patch):
            steps = max(min(int(np.clip(3 * radius, 8, 30)), gradients // 2), 1)
            one_round = PatchPGD(steps=steps, places=int(np.clip(gradients // 8, 1, 5)), rounds=1)
            return one_round.replace(rounds=max(gradients // (one_round.estimate_steps() - 1), 1))
        runs = max(gradients // int(np.clip(8 * radius, 100, 400)), 1)
        return SparsePGD(steps=max(gradients // runs, 2), runs=runs)

    def _search(self, prefix: str, gradients: int, images: Allowance = EVERY_IMAGE) -> Search:
        attack = self._attack(gradients)
        return Search(f"{prefix}{attack._saved_name}", attack, images)

    def gradient_searches(self, auto: Auto, findings: Findings) -> list[Search]:
        if auto.effort == "quick":
            searches = [self._search("short-", divide_up(auto.steps, 2))]
        else:
            images = BY_YIELD if findings.hindered else _MOST_IMAGES
            images = EVERY_IMAGE if auto.effort == "thorough" else images
            main = self._search("", (2 if findings.random else 4) * auto.steps, images)
            searches = [self._search("short-", auto.steps), main._replace(is_main=True)]
        for prefix, multiple, images in _NEAR_MISSES[auto.effort] if auto.restarts else []:
            gradients = divide_up(multiple * auto.steps * auto.restarts, Auto.restarts)
            searches.append(self._search(prefix, gradients, images))
        return searches

    def radius_to_check_scores(self) -> float:
        """Changed pixels are at the ends of their range already, so it takes four times as many."""
        return float(np.asarray(self.threat.eps)) * (2 if isinstance(self.threat, Patch) else 4)

    def short_on_surrogate(self, steps: int, is_exact: bool) -> Search:
        return self._search("short-", steps)

    def full_on_surrogate(self, steps: int) -> Search:
        return self._search("", steps)

    def restarts_on_surrogate(self, auto: Auto, steps: int, runs: int) -> Search:
        return self._search("long-", min(runs * steps, 6 * auto.steps))

    def by_scores(self, findings: Findings) -> QueryAttack:
        return _adapted(PatchRS() if isinstance(self.threat, Patch) else SparseRS(), findings)

    def by_labels(self, findings: Findings) -> QueryAttack:
        return _adapted(Prune(), findings)

    def last_by_queries(self, findings: Findings) -> None:
        return None

    def by_transfer(self, auto: Auto, image_shape: tuple[int, ...]) -> GradientAttack:
        return self._attack((1 if auto.effort == "quick" else 3) * auto.steps)

    def guided_by_sources(self) -> None:
        return None
