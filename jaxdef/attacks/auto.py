"""The cascade's settings, and which attacks it runs on which kind of model."""

from typing import Literal, NamedTuple

from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.apgd import APGDCE, APGDT
from jaxdef.attacks.query.hsja import HopSkipJump
from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.square import Square
from jaxdef.core.attack import Attack, GradientAttack
from jaxdef.core.pytree import require_range


class Access(NamedTuple):
    """What a model offers to an attacker."""

    gradients: bool
    """Whether its true gradient is of any use."""
    hard_steps: bool
    """Whether surrogate gradients are, and differ from the true ones."""
    scores: bool
    random: bool
    gates: bool


class Pass(NamedTuple):
    name: str
    attack: Attack
    images: Literal["all", "near-misses", "masked"] = "all"
    """Of those left: where the gradient attacks nearly succeeded, or a query attack did better."""


class Auto(Attack, saved_as="auto"):
    """A cascade that fits itself to the model. Each attack gets only the images left unbroken.

    `jaxdef.run` carries it out, and looks for signs that the evaluation has failed.
    """

    steps: int = 100
    """Of each APGD run; a short run has a fifth as many."""
    classes: int = 9
    """APGD-T makes a short run at this many wrong classes, and a full one at the first third."""
    draws: int = 8
    """Of a random defense, for each gradient."""
    queries: int = 10_000
    """The most for each image, over all the query attacks together."""
    sweep_images: int = 128
    """Repeat the first, short attack on this many images at other radii; 0 skips that."""
    restarts: int = 16
    """Of the full APGD-T, on the few images that the gradient attacks have all but broken."""

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", "draws", low=1)
        require_range(self, "queries", low=25, high=2**31 - 1)
        require_range(self, "sweep_images", "restarts", low=0)

    def _gradient_passes(self, access: Access) -> list[Pass]:
        draws, few_steps = self.draws if access.random else 1, -(-self.steps // 5)
        cross_entropy = APGDCE(steps=self.steps)

        def adapt(name: str, base: GradientAttack, gates: str, bpda: bool) -> Pass:
            extras = ["eot"] * (draws > 1) + ["bpda"] * bpda + [gates] * (gates != "ignore")
            adapted = Adaptive(base=base, draws=draws, bpda=bpda, gates=gates)  # type: ignore[arg-type]
            return Pass("+".join([name, *extras]), adapted if extras else base)

        gates, bpda = "weighted" if access.gates else "ignore", access.hard_steps
        passes = [
            adapt("short-apgd-ce", APGDCE(steps=few_steps), gates, bpda),
            adapt("apgd-ce", cross_entropy, gates, bpda),
        ]
        if access.gates:  # A gate's gradient may mislead, so one attack does without it.
            passes += [adapt("apgd-ce", cross_entropy, x, bpda) for x in ("orthogonal", "ignore")]
        if bpda and access.gradients:  # So may a surrogate.
            passes += [adapt("apgd-ce", cross_entropy, gates, False)]
        targeted = APGDT(steps=self.steps, classes=-(-self.classes // 3))
        passes += [
            adapt("short-apgd-t", APGDT(steps=few_steps, classes=self.classes), gates, bpda),
            adapt("apgd-t", targeted, gates, bpda),
        ]
        if self.restarts:
            again = adapt("restarted-apgd-t", targeted.replace(restarts=self.restarts), gates, bpda)
            passes.append(again._replace(images="near-misses"))
        return passes

    def _passes(self, access: Access, norm: str) -> list[Pass]:
        """Cheapest first. The first is also the sweep's, and so may run five times."""
        kinds: dict[str, type] = {"hsja": HopSkipJump}
        if norm == "linf":
            kinds = {"square": Square, "rays": RayS} if access.scores else {"rays": RayS} | kinds
        shares = (50, 30) if len(kinds) == 2 else (80,)
        differentiable = access.gradients or access.hard_steps
        full = [
            Pass(
                name,
                kind(queries=self.queries * share // 100),
                "masked" if differentiable else "all",
            )
            for (name, kind), share in zip(kinds.items(), shares, strict=True)
        ]
        short = Pass(f"short-{full[0].name}", full[0].attack.replace(queries=self.queries // 25))
        return [*(self._gradient_passes(access) if differentiable else ()), short, *full]
