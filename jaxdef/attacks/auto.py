"""Which attacks to run on which kind of model."""

from typing import ClassVar, Literal, get_args

from jaxdef.attacks.cascade import Cascade, Nearness, Pass
from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.attacks.gradient.apgd import APGDCE, APGDT
from jaxdef.auto.query_plan import Access, Effort, query_passes
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.threats import Threat

# A round may spend this much whatever the number of images: half a minute on a CPU core.
_SPARE_FLOPS = 1.5e12
_QUICK, _WIDE = Nearness(0.1, 0.1, 2), Nearness(0.3, 0.125, 4, _SPARE_FLOPS / 4, blind=True)
# Each round's name, its revisits for each of `restarts`, and its images.
_ROUNDS = {
    "standard": [("long-anneal", 5, Nearness(0.03, 0.05, 2))],
    "thorough": [
        ("anneal", 1, _WIDE),
        ("long-anneal", 5, Nearness(0.1, 0.03, 2, _SPARE_FLOPS / 2, blind=True)),
        ("longer-anneal", 15, Nearness(0.05, 0.01, 1, _SPARE_FLOPS)),
        ("longer-anneal-2", 15, Nearness(0.03, 0.005, 0, _SPARE_FLOPS)),
        ("longest-anneal", 45, Nearness(0.02, 0.002, 0, _SPARE_FLOPS)),
    ],
}


class Auto(Cascade, saved_as="auto"):
    """A cascade that chooses its attacks from what the model offers.

    `run` looks at a few clean images for gradients, hard steps, scores, randomness and gates. It
    runs APGD and `Anneal`, adapted to those, and then query attacks, and warns of signs that the
    evaluation has failed. It is not AutoAttack: `Anneal` stands in for FAB and most of APGD-T.

    Args:
        steps: of a full APGD run. Short runs have a fifth as many, and `Anneal`'s on near misses
            two fifths; `quick` begins with a tenth.
        classes: how many wrong classes get a run of their own; a third of them in APGD-T, and in
            `quick`'s first attack.
        draws: of a random defense, for each gradient.
        queries: the most for each image, over all the query attacks together.
        sweep_images: repeat the first attack on this many images at other radii; 0 skips that, as
            does a place inside another cascade.
        restarts: scales the searches on the few images that are all but broken; 0 skips them.
        effort: which attacks run. `quick` makes a few short runs, and misses some narrow breaks.
            `thorough` adds ever longer searches on the images that are nearest to a break.
        apart_images: measure the label-only and the score-based attacker apart on this many
            images; 0 skips that. By default it follows the effort and the model's cost.
        access: what the attacker may use of the model: `all` that it offers, its `scores`, or only
            its `labels`.

    Example:
        >>> auto = jaxdef.attacks.Auto(steps=10, queries=100, sweep_images=0)
        >>> outcome = jaxdef.run(auto, model, images, labels, jaxdef.Linf(0.5))
        >>> outcome.passes[0][0], bool(outcome.success.all())
        ('short-apgd-ce', True)

    Reference:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
        Parameter-free Attacks", 2020.
    """

    _keywords_only = True
    attacks: ClassVar[tuple[Attack, ...]] = ()  # type: ignore[misc]
    names: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]
    norms = ("linf", "l2")
    minimal = False
    _chooses_attacks = True
    threat_model = "adaptive"  # At most. An outcome names what the model called for.

    steps: int = 100
    classes: int = 9
    draws: int = 8
    queries: int = 10_000
    sweep_images: int = 128
    restarts: int = 16
    effort: Effort = static(default="standard")
    apart_images: int | None = None
    access: Literal["all", "scores", "labels"] = static(default="all")

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", "draws", low=1)
        require_range(self, "queries", low=25, high=2**31 - 1)
        require_range(self, "sweep_images", "restarts", low=0)
        if self.effort not in get_args(Effort):
            raise InputError(f"effort is {self.effort!r}; use quick, standard or thorough")
        if self.apart_images is not None:
            require_range(self, "apart_images", low=0)
        if self.access not in ("all", "scores", "labels"):
            raise InputError(f"access is {self.access!r}; use all, scores or labels")

    def _annealing(self, fifths: int, revisits: int) -> Anneal:
        return Anneal(steps=-(-self.steps * fifths // 5), classes=self.classes, revisits=revisits)

    def _last_searches(self) -> list[tuple[str, GradientAttack, Nearness]]:
        """Ever longer searches on ever fewer images. Each starts afresh."""
        rounds = _ROUNDS[self.effort] if self.restarts else ()
        return [(name, self._annealing(2, x * self.restarts), near) for name, x, near in rounds]

    def _gradient_passes(self, access: Access) -> list[Pass]:
        draws, third = self.draws if access.random else 1, -(-self.classes // 3)
        gates, bpda = "weighted" if access.gates else "ignore", access.hard_steps

        def adapt(name: str, base: GradientAttack, gates: str = gates, bpda: bool = bpda) -> Pass:
            extras = ["eot"] * (draws > 1) + ["bpda"] * bpda + [gates] * (gates != "ignore")
            adapted = Adaptive(base=base, draws=draws, bpda=bpda, gates=gates)  # type: ignore[arg-type]
            return Pass("+".join([name, *extras]), adapted if extras else base)

        near: list[tuple[str, GradientAttack, Nearness]]
        if self.effort == "quick":  # One compiled program.
            brief = Anneal(steps=-(-self.steps // 10), classes=third, revisits=0)
            passes = [adapt("brief-anneal", brief)]
            near = [("short-anneal", self._annealing(1, 4), _QUICK)] if self.restarts else []
        else:
            cross_entropy, near = APGDCE(steps=self.steps), self._last_searches()
            passes = [
                adapt("short-apgd-ce", APGDCE(steps=-(-self.steps // 5))),
                adapt("apgd-ce", cross_entropy),
            ]
            if access.gates:  # A gate's gradient may mislead, so one attack does without it.
                passes += [adapt("apgd-ce", cross_entropy, x) for x in ("orthogonal", "ignore")]
            if bpda and access.gradients:  # So may a surrogate.
                passes += [adapt("apgd-ce", cross_entropy, gates, False)]
            passes += [adapt("short-anneal", self._annealing(1, 4))]
        if self.effort == "thorough" and near:  # Another loss, on exact gradients.
            near.insert(1, ("apgd-t", APGDT(steps=self.steps, classes=third), _WIDE))
        return passes + [
            adapt(name, attack)._replace(images="near-misses", nearness=nearness)
            for name, attack, nearness in near
        ]

    def _choose(self, access: Access, threat: Threat) -> list[Pass]:
        """Cheapest first. The first is also the sweep's, and so may run five times."""
        differentiable = access.gradients or access.hard_steps
        return [
            *(self._gradient_passes(access) if differentiable else ()),
            *query_passes(access, threat, self.queries, self.effort),
        ]
