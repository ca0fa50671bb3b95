"""The attacks that `Auto` uses within one kind of threat.

`Repertoire` has those for L∞, L2 and users' threats. A threat that calls for others has a subclass,
which `plan.repertoire_for` lists. A repertoire only names attacks and their images: `plan` adapts
them to the model, and shares out the queries.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.attacks.gradient.apgd import APGDCE, APGDT
from jaxdef.attacks.gradient.mim import MIM
from jaxdef.attacks.query.adba import ADBA
from jaxdef.attacks.query.bidirectional import Bidirectional
from jaxdef.attacks.query.blinded import Blinded
from jaxdef.attacks.query.drift import Drift, ScoreDrift
from jaxdef.attacks.query.far_side import FarSide
from jaxdef.attacks.query.hsja import HopSkipJump
from jaxdef.attacks.query.oars import OARS
from jaxdef.attacks.query.prior import PriorGuided
from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.square import Square
from jaxdef.attacks.query.ttba import TtBA
from jaxdef.attacks.transfer.bsr import BSR
from jaxdef.attacks.transfer.variance import VarianceTuning
from jaxdef.auto.allowance import EVERY_IMAGE, Allowance
from jaxdef.auto.probe import Findings
from jaxdef.core.attack import GradientAttack, Objective, Probe, QueryAttack
from jaxdef.core.threats import L2, Linf, Threat

# Where margins are a guide, nearly all that a brief attack misses lie among the nearest tenth.
NEAREST = Allowance(share=0.15, fewest=32, per_break=100, unknown_too=True)
# Where they are not, a pass measures its yield on a sample, and goes on while 1 image in 200 falls.
BY_YIELD = Allowance(share=0.05, fewest=256, per_break=200, unknown_too=True, mixed=True)
# A pass on near misses may spend this much whatever the number of images: half a minute on a core.
_SPARE_FLOPS = 1.5e12
# Below this side, BSR's shuffling of blocks leaves too little of the object.
_LEAST_SIDE_FOR_BSR = 64


class Search(NamedTuple):
    """A gradient attack, before it is adapted to the model."""

    name: str
    base: GradientAttack
    images: Allowance = EVERY_IMAGE
    is_main: bool = False
    """Whether it gets all the draws that a random model needs, and is repeated with each other way
    to treat gates and hard steps. It should take about `Auto.steps` steps."""


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _short_anneal(auto: Auto) -> Anneal:
    return Anneal(steps=divide_up(auto.steps, 5), classes=auto.classes, revisits=4)


def _brief_anneal(auto: Auto) -> Anneal:
    return Anneal(steps=divide_up(auto.steps, 10), classes=divide_up(auto.classes, 3), revisits=0)


def _near_miss_searches(auto: Auto, findings: Findings) -> list[Search]:
    """Ever longer searches on ever fewer images. Each starts afresh."""

    def anneal(revisits: int) -> Anneal:
        steps = divide_up(2 * auto.steps, 5)
        return Anneal(steps=steps, classes=auto.classes, revisits=revisits * auto.restarts)

    if not auto.restarts:
        return []
    if auto.effort == "quick":
        return [Search("short-anneal", _short_anneal(auto), Allowance(0.1, 2, margin=0.1))]
    if auto.effort == "standard":
        revisiting = _short_anneal(auto).replace(revisits=divide_up(5 * auto.restarts, 4))
        nearest = Allowance(0.025, 2, per_break=2, margin=0.03)
        if findings.compressed:  # Restarts then break images that shorter runs left far away.
            nearest = Allowance(0.08, 4, per_break=8, margin=0.2)
        return [
            Search("anneal", revisiting, Allowance(0.08, 4, per_break=40, margin=0.5)),
            Search("long-anneal", anneal(5), nearest),
        ]

    def near(share: float, fewest: int, margin: float, spare: float = 1) -> Allowance:
        is_wide = margin >= 0.1
        return Allowance(share, fewest, 0, margin, spare * _SPARE_FLOPS, unknown_too=is_wide)

    # APGD-T adds another loss, on exact gradients.
    targeted = APGDT(steps=auto.steps, classes=divide_up(auto.classes, 3))
    return [
        Search("anneal", anneal(1), near(0.125, 4, margin=0.3, spare=1 / 4)),
        Search("apgd-t", targeted, near(0.125, 4, margin=0.3, spare=0)),
        Search("long-anneal", anneal(5), near(0.03, 2, margin=0.1, spare=1 / 2)),
        Search("longer-anneal", anneal(15), near(0.01, 1, margin=0.05)),
        Search("longer-anneal-2", anneal(15), near(0.005, 0, margin=0.03)),
        Search("longest-anneal", anneal(45), near(0.002, 0, margin=0.02)),
    ]


class _LongStepMIM(MIM):
    """MIM with steps of a quarter of the radius, which take it to the edge of the threat early."""

    def step(self, objective: Objective, state: Any) -> tuple[Any, Probe]:
        size = objective.task.threat.eps * jnp.maximum(0.25, 1 / self.steps)
        return MIM.step(self.replace(step_size=size), objective, state)


class Repertoire:
    """`Auto`'s attacks within `threat`."""

    full_queries = 34, 30
    """The percentages of `Auto.queries` for the full runs by scores and by labels, if both run."""
    is_weak_by_labels = False
    """Whether a figure that rests on `by_labels` alone is inconclusive."""

    def __init__(self, threat: Threat) -> None:
        self.threat = threat

    def _is_ball(self, kind: type) -> bool:
        return isinstance(self.threat, kind) and self.threat._is_norm_ball

    def gradient_searches(self, auto: Auto, findings: Findings) -> list[Search]:
        """Those on the search copy, cheapest first. The first gets every image, and the sweep."""
        short_apgd = Search("short-apgd-ce", APGDCE(steps=divide_up(auto.steps, 5)))
        apgd = Search("apgd-ce", APGDCE(steps=auto.steps), NEAREST, is_main=True)
        brief = Search("brief-anneal", _brief_anneal(auto))
        short = Search("short-anneal", _short_anneal(auto), NEAREST)
        if auto.effort == "quick":  # Only `Anneal`, so that there is one program to compile.
            searches = [brief]
        elif auto.effort == "standard" and not findings.hindered:
            searches = [brief, short] if findings.small else [short_apgd, brief, apgd, short]
        else:
            images = EVERY_IMAGE if auto.effort == "thorough" else BY_YIELD
            searches = [short_apgd, apgd._replace(images=images), short._replace(images=images)]
        return searches + _near_miss_searches(auto, findings)

    def radius_to_check_scores(self) -> float | None:
        """If a failed example cannot be lengthened until it breaks, a radius at which most fall."""
        return None

    def short_on_surrogate(self, steps: int, is_exact: bool) -> Search:
        """A surrogate's first attack. Its gradient `is_exact` if it is the defense's loss's own."""
        if is_exact:
            return Search("short-apgd-ce", APGDCE(steps=steps))
        # Momentum helps an example to transfer, and averages the noise of one draw a step.
        return Search("short-mim", _LongStepMIM(steps=steps))

    def full_on_surrogate(self, steps: int) -> Search:
        """A surrogate's second attack, of about this many steps."""
        return Search("apgd-ce", APGDCE(steps=steps))

    def restarts_on_surrogate(self, auto: Auto, steps: int, runs: int) -> Search:
        """A surrogate's last attack, of at most `runs` runs with `steps` steps each."""
        classes = min(auto.classes, runs - 1)
        revisits = min(runs - 1 - classes, 4)
        return Search("short-anneal", Anneal(steps=steps, classes=classes, revisits=revisits))

    def by_scores(self, findings: Findings) -> QueryAttack:
        """The attack that needs the model's scores."""
        if findings.stateful:
            return OARS() if self._is_ball(Linf) else Blinded(base=Square())
        return ScoreDrift() if findings.random else Square(fit_schedule=True)

    def crosses_refusals(self, findings: Findings) -> bool:
        """Whether the attack by labels is `FarSide`, which relies on answers that never change."""
        is_steady = not (findings.random or findings.stateful)
        return findings.refuses and is_steady and self._is_ball(Linf)

    def by_labels(self, findings: Findings) -> QueryAttack:
        """The attack that needs only its labels."""
        if self.crosses_refusals(findings):
            return FarSide()
        attack: QueryAttack = RayS()
        if self._is_ball(Linf):
            attack = ADBA()
        elif self._is_ball(L2):
            attack = TtBA()
        if findings.stateful:
            return Blinded(base=attack)
        return Drift() if findings.random else attack

    def last_by_queries(self, findings: Findings) -> QueryAttack | None:
        """An attack of another kind, to follow those two, if there is one."""
        if findings.random or findings.stateful:  # These would spoil its bisections.
            return None
        if findings.scores:
            return Bidirectional()
        return ADBA() if self.crosses_refusals(findings) else HopSkipJump()

    def by_transfer(self, auto: Auto, image_shape: tuple[int, ...]) -> GradientAttack:
        """The attack that makes its examples on other models."""
        copies = 5 if auto.effort == "quick" else 20
        is_large = min(image_shape[:2]) >= _LEAST_SIDE_FOR_BSR
        return BSR(copies=copies) if is_large else VarianceTuning(neighbours=copies)

    def guided_by_sources(self) -> QueryAttack | None:
        """The attack by scores that follows other models' gradients, if there is one."""
        return PriorGuided()
