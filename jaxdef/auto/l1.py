"""`Auto`'s attacks in L1. They are the usual ones, where those have moves for this norm."""

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.attacks.query.blinded import Blinded
from jaxdef.attacks.query.repeated import Repeated
from jaxdef.attacks.query.square import Square
from jaxdef.attacks.query.ttba import TtBA
from jaxdef.auto.allowance import Allowance
from jaxdef.auto.probe import Findings
from jaxdef.auto.repertoire import NEAREST, Repertoire, Search, divide_up
from jaxdef.core.attack import GradientAttack, QueryAttack

# An L1 ball has many corners, and a brief attack's margins are a rougher guide than in L∞ or L2.
_NEARER_HALF = Allowance(share=0.5, fewest=64, per_break=100, unknown_too=True)


def _adapted(attack: QueryAttack, findings: Findings) -> QueryAttack:
    if findings.stateful:
        return Blinded(base=attack)
    return Repeated(base=attack) if findings.random else attack


class L1Repertoire(Repertoire):
    """`Auto`'s attacks within an L1 ball."""

    is_weak_by_labels = True

    def gradient_searches(self, auto: Auto, findings: Findings) -> list[Search]:
        """`Anneal` leads, since APGD needs a full run to find how sparse its steps should be."""
        brief = super().gradient_searches(auto.replace(effort="quick"), findings)[0]
        usual = {x.name: x for x in super().gradient_searches(auto, findings)}
        if auto.effort == "quick":
            return list(usual.values())
        short = usual["short-anneal"]
        if short.images == NEAREST:
            short = short._replace(images=_NEARER_HALF)
        placed = "short-apgd-ce", brief.name, short.name
        return [brief, short, *(x for name, x in usual.items() if name not in placed)]

    def short_on_surrogate(self, steps: int, is_exact: bool) -> Search:
        return Search("brief-anneal", Anneal(steps=divide_up(steps, 2), classes=1, revisits=0))

    def by_scores(self, findings: Findings) -> QueryAttack:
        return _adapted(Square(fit_schedule=True), findings)

    def by_labels(self, findings: Findings) -> QueryAttack:
        """It searches in L2, and its result is projected. That is weak in L1."""
        return _adapted(TtBA(), findings)

    def last_by_queries(self, findings: Findings) -> QueryAttack | None:
        return super().last_by_queries(findings) if findings.scores else None

    def by_transfer(self, auto: Auto, image_shape: tuple[int, ...]) -> GradientAttack:
        return Anneal(steps=divide_up(auto.steps, 5), classes=1, revisits=0)

    def guided_by_sources(self) -> None:
        return None
