"""`Auto`'s second step: which attacks to run on which kind of model, and on which images.

A plan is a list of `Pass`es. Making one runs nothing, so it can be printed, tested and reordered.
The attacks come from the threat's `Repertoire`.
"""

from typing import NamedTuple

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.wrapper import innermost
from jaxdef.auto.allowance import EVERY_IMAGE, Allowance
from jaxdef.auto.l1 import L1Repertoire
from jaxdef.auto.probe import Findings
from jaxdef.auto.repertoire import BY_YIELD, Repertoire, Search
from jaxdef.auto.sparse import SparseRepertoire
from jaxdef.core.attack import Attack, QueryAttack
from jaxdef.core.masked import unmasked
from jaxdef.core.sparse_threats import is_sparse
from jaxdef.core.threats import L1, Threat

# A short query attack checks sound gradients on a sample. Hidden breaks may lie among the farthest
# images, since a gradient that is masked gains nothing.
_CHECK = Allowance(share=0.05, fewest=32, per_break=50, unknown_too=True, mixed=True)
# A full query attack then gets only the images that the short ones have earned for it.
_EARNED = Allowance(share=0, fewest=0, per_break=16, unknown_too=True, mixed=True)
# With fewer queries than this, `FarSide` spends too many on choosing its start, and ADBA is used.
_FEWEST_FOR_FAR_SIDE = 500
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


def repertoire_for(threat: Threat) -> Repertoire:
    """The attacks for this threat. Nothing else in a plan depends on the threat."""
    threat = unmasked(threat)
    if isinstance(threat, L1) and threat._is_norm_ball:
        return L1Repertoire(threat)
    if is_sparse(threat):
        return SparseRepertoire(threat)
    return Repertoire(threat)


def plan(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """All the passes on the search copy, in their order."""
    on_gradients = gradient_passes(auto, findings, threat) if findings.own_gradients else []
    return on_gradients + query_passes(auto, findings, threat)


def _adapted(search: Search, draws: int, gates: str, bpda: bool) -> Pass:
    """The search under `Adaptive` if the model calls for that, named as in `apgd-ce+eot+bpda`."""
    name, base, images, _ = search
    in_use = {"eot": draws > 1, "bpda": bpda, gates: gates != "ignore"}
    if not any(in_use.values()):
        return Pass(name, base, images)
    parts = [part for part, used in in_use.items() if used]
    remedy = ", and ".join(_REMEDIES[part].format(draws=draws) for part in parts)
    attack = Adaptive(base=base, draws=draws, bpda=bpda, gates=gates)  # type: ignore[arg-type]
    return Pass("+".join([name, *parts]), attack, images, remedy)


def gradient_passes(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """The passes on the search copy's gradient, cheapest first. The sweep repeats the first."""
    usual_draws = auto.draws if findings.random else 1
    gates, bpda, passes = "weighted" if findings.gates else "ignore", findings.hard_steps, []
    for search in repertoire_for(threat).gradient_searches(auto, findings):
        # Only the main search gets more draws: the longer ones take too many steps to afford them.
        draws = max(findings.draws, usual_draws) if search.is_main else usual_draws
        passes.append(_adapted(search, draws, gates, bpda))
        if search.is_main and findings.gates:  # A gate's gradient may mislead, so one does without.
            passes += [_adapted(search, draws, other, bpda) for other in ("orthogonal", "ignore")]
        if search.is_main and bpda and findings.gradients:  # So may BPDA's.
            passes.append(_adapted(search, draws, gates, bpda=False))
    return passes


def _name(attack: Attack) -> str:
    """Such as `square`, or `square+blinded` for a wrapper."""
    inner = innermost(attack)
    return "+".join(str(x._saved_name) for x in ([attack] if inner is attack else [inner, attack]))


def _query_allowances(auto: Auto, findings: Findings) -> tuple[Allowance, Allowance]:
    """The images for the short query attacks, and for the full ones."""
    if not findings.differentiable or findings.dead_relus:
        return EVERY_IMAGE, EVERY_IMAGE
    wide = EVERY_IMAGE if auto.effort == "thorough" else BY_YIELD
    if findings.masked:
        return wide, wide
    return wide if findings.hindered or auto.effort == "thorough" else _CHECK, _EARNED


def _for_budget(findings: Findings, queries: int) -> Findings:
    """The findings, less any refusals if an attack by labels has too few queries to cross them."""
    return findings._replace(refuses=findings.refuses and queries >= _FEWEST_FOR_FAR_SIDE)


def query_passes(auto: Auto, findings: Findings, threat: Threat) -> list[Pass]:
    """Short runs and then full ones, those with the most breaks a second first.

    The numbers are percentages of `auto.queries`. They add up to at most 80, which leaves a tenth
    for each weaker attacker.
    """
    repertoire = repertoire_for(threat)
    least = auto.queries * repertoire.full_queries[1] // (400 if auto.effort == "quick" else 100)
    findings = _for_budget(findings, least)
    by_labels, last = repertoire.by_labels(findings), repertoire.last_by_queries(findings)
    # The short runs are what finds refusals, so that finding must not add another.
    short_by_labels = repertoire.by_labels(findings._replace(refuses=False))
    if findings.scores:
        by_scores = repertoire.by_scores(findings)
        short = [(by_scores, 4)]
        full = list(zip((by_scores, by_labels), repertoire.full_queries, strict=True))
        if findings.differentiable and (auto.effort == "thorough" or not findings.honest_scores):
            # Misleading scores spoil the gradients too, and only labels show that.
            short.append((short_by_labels, 2))
        if last:
            # Without gradients, the sweep repeats the short attack four times.
            full.append((last, 10 if findings.differentiable else 6))
    else:
        short = [(short_by_labels, 4)]
        share = 66 if repertoire.crosses_refusals(findings) else 46
        full = [(by_labels, share), (last, 76 - share)] if last else [(by_labels, 76)]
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
    repertoire, queries = repertoire_for(threat), weaker_attacker_queries(auto.queries)
    attacks = {"boundary": repertoire.by_labels(_for_budget(findings, queries))}
    if findings.scores:
        attacks["score-based"] = repertoire.by_scores(findings)
    return {name: attack.replace(queries=queries) for name, attack in attacks.items()}


def attacks_with_sources(
    attack: Attack, threat: Threat, image_shape: tuple[int, ...], has_scores: bool
) -> dict[str, Attack]:
    """What `Auto` adds for an attacker who has other models: transfer, and queries that they guide.

    Any other attack adds nothing.
    """
    if not isinstance(attack, Auto):
        return {}
    repertoire = repertoire_for(threat)
    added: dict[str, Attack] = {"transfer": repertoire.by_transfer(attack, image_shape)}
    if has_scores and attack.access != "labels" and (guided := repertoire.guided_by_sources()):
        added["prior"] = guided.replace(queries=weaker_attacker_queries(attack.queries))
    return added
