"""`Auto`'s second step: which attacks to run on which kind of model, and on which images.

A plan is a list of `Pass`es. Making one runs nothing, so it can be printed, tested and reordered.
"""

from typing import NamedTuple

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
from jaxdef.auto.allowance import EVERY_IMAGE, Allowance
from jaxdef.auto.probe import Findings
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.threats import L2, Linf, Threat

# Where margins are a guide, nearly all that a brief attack misses lie among the nearest tenth.
_NEAREST = Allowance(share=0.15, fewest=32, per_break=100, unknown_too=True)
# Where they are not, a pass measures its yield on a sample, and goes on while 1 image in 200 falls.
_BY_YIELD = Allowance(share=0.05, fewest=256, per_break=200, unknown_too=True, mixed=True)
# A short query attack checks sound gradients on a sample. Hidden breaks may lie among the farthest
# images, since a gradient that is masked gains nothing.
_CHECK = Allowance(share=0.05, fewest=32, per_break=50, unknown_too=True, mixed=True)
# A full query attack then gets only the images that the short ones have earned for it.
_EARNED = Allowance(share=0, fewest=0, per_break=16, unknown_too=True, mixed=True)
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
    images: Allowance = EVERY_IMAGE
    remedy: str = ""
    """How it is adapted to the model, for the report."""
    follows_up: bool = False
    """Whether it is a full query attack, which also gets the images that the short ones earned."""


def plan(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """All the passes on the search copy, in their order."""
    on_gradients = gradient_passes(auto, findings) if findings.own_gradients else []
    return on_gradients + query_passes(auto, findings, threat)


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _short_anneal(auto: Auto) -> Anneal:
    return Anneal(steps=_divide_up(auto.steps, 5), classes=auto.classes, revisits=4)


def _brief_anneal(auto: Auto) -> Anneal:
    return Anneal(steps=_divide_up(auto.steps, 10), classes=_divide_up(auto.classes, 3), revisits=0)


def _near_miss_searches(auto: Auto) -> list[tuple[str, GradientAttack, Allowance]]:
    """Ever longer searches on ever fewer images. Each starts afresh."""

    def anneal(revisits: int) -> Anneal:
        steps = _divide_up(2 * auto.steps, 5)
        return Anneal(steps=steps, classes=auto.classes, revisits=revisits * auto.restarts)

    if not auto.restarts:
        return []
    if auto.effort == "quick":
        return [("short-anneal", _short_anneal(auto), Allowance(0.1, 2, margin=0.1))]
    if auto.effort == "standard":
        revisiting = _short_anneal(auto).replace(revisits=_divide_up(5 * auto.restarts, 4))
        return [
            ("anneal", revisiting, Allowance(0.08, 4, per_break=40, margin=0.5)),
            ("long-anneal", anneal(5), Allowance(0.025, 2, per_break=2, margin=0.03)),
        ]

    def near(share: float, fewest: int, margin: float, spare: float = 1) -> Allowance:
        is_wide = margin >= 0.1
        return Allowance(share, fewest, 0, margin, spare * _SPARE_FLOPS, unknown_too=is_wide)

    # APGD-T adds another loss, on exact gradients.
    targeted = APGDT(steps=auto.steps, classes=_divide_up(auto.classes, 3))
    return [
        ("anneal", anneal(1), near(0.125, 4, margin=0.3, spare=1 / 4)),
        ("apgd-t", targeted, near(0.125, 4, margin=0.3, spare=0)),
        ("long-anneal", anneal(5), near(0.03, 2, margin=0.1, spare=1 / 2)),
        ("longer-anneal", anneal(15), near(0.01, 1, margin=0.05)),
        ("longer-anneal-2", anneal(15), near(0.005, 0, margin=0.03)),
        ("longest-anneal", anneal(45), near(0.002, 0, margin=0.02)),
    ]


def gradient_passes(auto: Auto, findings: Findings) -> list[Pass]:
    """The passes on the search copy's gradient, cheapest first. The sweep repeats the first."""
    usual_draws = auto.draws if findings.random else 1

    def adapted(
        name: str,
        base: GradientAttack,
        images: Allowance = EVERY_IMAGE,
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

    short_apgd = adapted("short-apgd-ce", APGDCE(steps=_divide_up(auto.steps, 5)))
    brief, apgd = adapted("brief-anneal", _brief_anneal(auto)), APGDCE(steps=auto.steps)
    if auto.effort == "quick":  # Only `Anneal`, so that there is one program to compile.
        passes = [brief]
    elif auto.effort == "standard" and not findings.hindered:
        short = adapted("short-anneal", _short_anneal(auto), _NEAREST)
        with_apgd = [short_apgd, brief, adapted("apgd-ce", apgd, _NEAREST), short]
        passes = [brief, short] if findings.small else with_apgd
    else:
        images = EVERY_IMAGE if auto.effort == "thorough" else _BY_YIELD
        passes = [short_apgd, adapted("apgd-ce", apgd, images)]
        if findings.gates:  # A gate's gradient may mislead, so one attack does without it.
            passes.append(adapted("apgd-ce", apgd, images, gates="orthogonal"))
            passes.append(adapted("apgd-ce", apgd, images, gates="ignore"))
        if findings.hard_steps and findings.gradients:  # So may BPDA's.
            passes.append(adapted("apgd-ce", apgd, images, bpda=False))
        passes.append(adapted("short-anneal", _short_anneal(auto), images))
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


def _query_allowances(auto: Auto, findings: Findings) -> tuple[Allowance, Allowance]:
    """The images for the short query attacks, and for the full ones."""
    if not findings.differentiable or findings.dead_relus:
        return EVERY_IMAGE, EVERY_IMAGE
    wide = EVERY_IMAGE if auto.effort == "thorough" else _BY_YIELD
    if findings.masked:
        return wide, wide
    return wide if findings.hindered or auto.effort == "thorough" else _CHECK, _EARNED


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
        if findings.differentiable and (auto.effort == "thorough" or not findings.honest_scores):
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

    checked, followed = _query_allowances(auto, findings)
    return [
        *(Pass(f"short-{_name(x)}", limited(x, percent), checked) for x, percent in short),
        *(Pass(_name(x), limited(x, percent), followed, follows_up=True) for x, percent in full),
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
