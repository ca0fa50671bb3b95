"""Which black-box attacks `Auto` runs on which kind of model."""

from typing import Literal, NamedTuple

from jaxdef.attacks.cascade import Pass
from jaxdef.attacks.query.adba import ADBA
from jaxdef.attacks.query.bidirectional import Bidirectional
from jaxdef.attacks.query.blinded import Blinded
from jaxdef.attacks.query.drift import Drift, ScoreDrift
from jaxdef.attacks.query.hsja import HopSkipJump
from jaxdef.attacks.query.oars import OARS
from jaxdef.attacks.query.prior import PriorGuided
from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.square import Square
from jaxdef.attacks.query.ttba import TtBA
from jaxdef.attacks.transfer.bsr import BSR
from jaxdef.attacks.transfer.variance import VarianceTuning
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.threats import L2, Linf, Threat

Effort = Literal["quick", "standard", "thorough"]
# Below this side, shuffling blocks leaves too little of the object.
_LEAST_SIDE_FOR_BSR = 64


class Access(NamedTuple):
    """What a model offers to an attacker."""

    gradients: bool
    """Whether its true gradient is of any use."""
    hard_steps: bool
    """Whether surrogate gradients are, and differ from the true ones."""
    scores: bool
    random: bool
    gates: bool
    stateful: bool = False
    asleep: bool = False
    """Whether its gradients showed only once its ReLUs were softened."""


def _is_ball(threat: Threat, kind: type) -> bool:
    return isinstance(threat, kind) and threat._is_norm_ball


def _by_scores(access: Access, threat: Threat) -> QueryAttack:
    if access.stateful:
        return OARS() if _is_ball(threat, Linf) else Blinded(base=Square())
    return ScoreDrift() if access.random else Square(fit_schedule=True)


def _by_labels(access: Access, threat: Threat) -> QueryAttack:
    attack = ADBA() if _is_ball(threat, Linf) else TtBA() if _is_ball(threat, L2) else RayS()
    if access.stateful:
        return Blinded(base=attack)
    return Drift() if access.random else attack


def _name(attack: Attack) -> str:
    parts = getattr(attack, "base", None), attack
    return "+".join(str(x._saved_name) for x in parts if x is not None)


def query_passes(access: Access, threat: Threat, queries: int, effort: Effort) -> list[Pass]:
    """Most breaks a second first. Together they ask at most 80% of `queries` for each image."""
    by_labels, differentiable = _by_labels(access, threat), access.gradients or access.hard_steps
    if access.scores:
        by_scores = _by_scores(access, threat)
        # Misleading scores spoil the gradients too, and only labels show that.
        short = [(by_scores, 4), *[(by_labels, 2)] * differentiable]
        full = [(by_scores, 34), (by_labels, 30)]
        if not (access.random or access.stateful):
            # Without gradients the sweep makes the short attack four more times.
            full.append((Bidirectional(), 10 if differentiable else 6))
    else:
        short, full = [(by_labels, 4)], [(by_labels, 76)]
        if not (access.random or access.stateful):  # Those leave nothing of a bisection.
            full = [(by_labels, 46), (HopSkipJump(), 30)]

    def with_share(attack: QueryAttack, share: int) -> QueryAttack:
        return attack.replace(queries=max(queries * share // 100, 1))

    if effort == "quick":  # Each attack is another program to compile.
        short, full = short[:1], [(x, share // 4) for x, share in full[:2]]
    images: Literal["masked", "all"] = "masked" if differentiable and not access.asleep else "all"
    return [
        *(Pass(f"short-{_name(x)}", with_share(x, share)) for x, share in short),
        *(Pass(_name(x), with_share(x, share), images) for x, share in full),
    ]


def apart_queries(queries: int) -> int:
    """Of `Auto`'s queries, those for each attacker that is measured apart."""
    return queries // 10


def apart_attacks(access: Access, threat: Threat, queries: int) -> dict[str, QueryAttack]:
    """By threat model, the weakest first."""
    attacks = {"boundary": _by_labels(access, threat)}
    if access.scores:
        attacks["score-based"] = _by_scores(access, threat)
    return {name: x.replace(queries=apart_queries(queries)) for name, x in attacks.items()}


def attacks_with_sources(
    image_shape: tuple[int, ...], scores: bool, queries: int, effort: Effort
) -> dict[str, Attack]:
    """What an attacker adds who has other models: transfer, and queries that they guide."""
    copies = 5 if effort == "quick" else 20
    large = min(image_shape[:2]) >= _LEAST_SIDE_FOR_BSR
    attacks: dict[str, Attack] = {
        "transfer": BSR(copies=copies) if large else VarianceTuning(neighbours=copies)
    }
    if scores:
        attacks["prior"] = PriorGuided(queries=apart_queries(queries))
    return attacks
