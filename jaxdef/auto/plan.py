"""`Auto`'s second step: which attacks to run on which kind of model, and on which images.

A plan is a list of `Pass`es. Making one runs nothing, so it can be printed, tested and reordered.
"""

from typing import Literal, NamedTuple

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.attacks.gradient.apgd import APGDCE, APGDT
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
from jaxdef.attacks.wrapper import innermost
from jaxdef.auto.near_misses import NearMisses
from jaxdef.auto.probe import Findings
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.threats import L2, Linf, Threat

Images = Literal["all", "masked"] | NearMisses
"""Which of the unbroken images a pass gets: all of them, those whose gradients seem masked because
a query attack did better than the gradient attacks, or the near misses."""

# A pass on near misses may spend this much whatever the number of images: half a minute on a core.
_SPARE_FLOPS = 1.5e12
# Below this side, BSR's shuffling of blocks leaves too little of the object.
_LEAST_SIDE_FOR_BSR = 64
_REMEDIES = {
    "eot": "averaged each gradient over {draws} random draws",
    "bpda": "gave the hard steps a substitute derivative",
    "weighted": "added the gates' margins to the loss",
    "orthogonal": "climbed the loss and the gates' margins by turns",
}


class Pass(NamedTuple):
    """One attack of a plan."""

    name: str
    """As `Outcome.passes` lists it."""
    attack: Attack
    images: Images = "all"
    remedy: str = ""
    """How it is adapted to the model, for the report."""


def plan(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """All the passes on the search copy, in their order."""
    on_gradients = gradient_passes(auto, findings) if findings.own_gradients else []
    return on_gradients + query_passes(auto, findings, threat)


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _short_anneal(auto: Auto) -> Anneal:
    return Anneal(steps=_divide_up(auto.steps, 5), classes=auto.classes, revisits=4)


def _near_miss_searches(auto: Auto) -> list[tuple[str, GradientAttack, NearMisses]]:
    """Ever longer searches on ever fewer images. Each starts afresh."""

    def anneal(revisits: int) -> Anneal:
        steps = _divide_up(2 * auto.steps, 5)
        return Anneal(steps=steps, classes=auto.classes, revisits=revisits * auto.restarts)

    if not auto.restarts:
        return []
    if auto.effort == "quick":
        return [("short-anneal", _short_anneal(auto), NearMisses(0.1, 0.1, 2))]
    if auto.effort == "standard":
        return [("long-anneal", anneal(5), NearMisses(0.03, 0.05, 2))]
    wide = NearMisses(margin=0.3, share=0.125, fewest=4, unknown_too=True)
    # APGD-T adds another loss, on exact gradients.
    targeted = APGDT(steps=auto.steps, classes=_divide_up(auto.classes, 3))
    return [
        ("anneal", anneal(1), wide._replace(spare_flops=_SPARE_FLOPS / 4)),
        ("apgd-t", targeted, wide),
        ("long-anneal", anneal(5), NearMisses(0.1, 0.03, 2, _SPARE_FLOPS / 2, unknown_too=True)),
        ("longer-anneal", anneal(15), NearMisses(0.05, 0.01, 1, _SPARE_FLOPS)),
        ("longer-anneal-2", anneal(15), NearMisses(0.03, 0.005, 0, _SPARE_FLOPS)),
        ("longest-anneal", anneal(45), NearMisses(0.02, 0.002, 0, _SPARE_FLOPS)),
    ]


def gradient_passes(auto: Auto, findings: Findings) -> list[Pass]:
    """The passes on the search copy's gradient, cheapest first. The sweep repeats the first."""
    usual_draws = auto.draws if findings.random else 1

    def adapted(
        name: str,
        base: GradientAttack,
        images: Images = "all",
        gates: str = "weighted" if findings.gates else "ignore",
        bpda: bool = findings.hard_steps,
    ) -> Pass:
        """`base` under `Adaptive` if the model calls for that, named as in `apgd-ce+eot+bpda`."""
        # Only the full APGD runs get more draws: `Anneal` takes too many steps to afford them.
        draws = max(findings.draws, usual_draws) if name == "apgd-ce" else usual_draws
        in_use = {"eot": draws > 1, "bpda": bpda, gates: gates != "ignore"}
        if not any(in_use.values()):
            return Pass(name, base, images)
        parts = [part for part, used in in_use.items() if used]
        remedy = ", and ".join(_REMEDIES[part].format(draws=draws) for part in parts)
        attack = Adaptive(base=base, draws=draws, bpda=bpda, gates=gates)  # type: ignore[arg-type]
        return Pass("+".join([name, *parts]), attack, images, remedy)

    if auto.effort == "quick":  # Only `Anneal`, so that there is one program to compile.
        steps, classes = _divide_up(auto.steps, 10), _divide_up(auto.classes, 3)
        passes = [adapted("brief-anneal", Anneal(steps=steps, classes=classes, revisits=0))]
    else:
        apgd = APGDCE(steps=auto.steps)
        passes = [
            adapted("short-apgd-ce", APGDCE(steps=_divide_up(auto.steps, 5))),
            adapted("apgd-ce", apgd),
        ]
        if findings.gates:  # A gate's gradient may mislead, so one attack does without it.
            passes.append(adapted("apgd-ce", apgd, gates="orthogonal"))
            passes.append(adapted("apgd-ce", apgd, gates="ignore"))
        if findings.hard_steps and findings.gradients:  # So may BPDA's.
            passes.append(adapted("apgd-ce", apgd, bpda=False))
        passes.append(adapted("short-anneal", _short_anneal(auto)))
    return passes + [adapted(*search) for search in _near_miss_searches(auto)]


def _is_ball(threat: Threat, kind: type) -> bool:
    return isinstance(threat, kind) and threat._is_norm_ball


def _score_attack(findings: Findings, threat: Threat) -> QueryAttack:
    if findings.stateful:
        return OARS() if _is_ball(threat, Linf) else Blinded(base=Square())
    return ScoreDrift() if findings.random else Square(fit_schedule=True)


def _label_attack(findings: Findings, threat: Threat) -> QueryAttack:
    attack: QueryAttack = RayS()
    if _is_ball(threat, Linf):
        attack = ADBA()
    elif _is_ball(threat, L2):
        attack = TtBA()
    if findings.stateful:
        return Blinded(base=attack)
    return Drift() if findings.random else attack


def _name(attack: Attack) -> str:
    """Such as `square`, or `square+blinded` for a wrapper."""
    inner = innermost(attack)
    return "+".join(str(x._saved_name) for x in ([attack] if inner is attack else [inner, attack]))


def query_passes(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """Short runs and then full ones, those with the most breaks a second first.

    The numbers are percentages of `auto.queries`. They add up to at most 80, which leaves a tenth
    for each weaker attacker.
    """
    by_labels = _label_attack(findings, threat)
    # Randomness or state would spoil the bisections of HopSkipJump and Bidirectional.
    is_steady = not (findings.random or findings.stateful)
    if findings.scores:
        by_scores = _score_attack(findings, threat)
        short, full = [(by_scores, 4)], [(by_scores, 34), (by_labels, 30)]
        if findings.differentiable:
            # Misleading scores spoil the gradients too, and only labels show that.
            short.append((by_labels, 2))
        if is_steady:
            # Without gradients, the sweep repeats the short attack four times.
            full.append((Bidirectional(), 10 if findings.differentiable else 6))
    else:
        short = [(by_labels, 4)]
        full = [(by_labels, 46), (HopSkipJump(), 30)] if is_steady else [(by_labels, 76)]
    if auto.effort == "quick":  # Each attack is another program to compile.
        short, full = short[:1], [(attack, percent // 4) for attack, percent in full[:2]]

    def limited(attack: QueryAttack, percent: int) -> QueryAttack:
        return attack.replace(queries=max(auto.queries * percent // 100, 1))

    images: Images = "masked" if findings.differentiable and not findings.dead_relus else "all"
    return [
        *(Pass(f"short-{_name(attack)}", limited(attack, percent)) for attack, percent in short),
        *(Pass(_name(attack), limited(attack, percent), images) for attack, percent in full),
    ]


def weaker_attacker_queries(queries: int) -> int:
    """Of `Auto`'s queries, those that each weaker attacker gets."""
    return queries // 10


def weaker_attacks(auto: Auto, findings: Findings, threat: Threat) -> dict[str, QueryAttack]:
    """The attack of each weaker attacker, by threat model, the weakest first."""
    attacks = {"boundary": _label_attack(findings, threat)}
    if findings.scores:
        attacks["score-based"] = _score_attack(findings, threat)
    queries = weaker_attacker_queries(auto.queries)
    return {name: attack.replace(queries=queries) for name, attack in attacks.items()}


def attacks_with_sources(
    attack: Attack, image_shape: tuple[int, ...], has_scores: bool
) -> dict[str, Attack]:
    """What `Auto` adds for an attacker who has other models: transfer, and queries that they guide.

    Any other attack adds nothing.
    """
    if not isinstance(attack, Auto):
        return {}
    copies = 5 if attack.effort == "quick" else 20
    is_large = min(image_shape[:2]) >= _LEAST_SIDE_FOR_BSR
    added: dict[str, Attack] = {
        "transfer": BSR(copies=copies) if is_large else VarianceTuning(neighbours=copies)
    }
    if has_scores and attack.access != "labels":
        added["prior"] = PriorGuided(queries=weaker_attacker_queries(attack.queries))
    return added
