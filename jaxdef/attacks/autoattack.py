"""AutoAttack's lists of attacks. `jaxdef.engine.suite` chooses one for a model, and reports it."""

from typing import ClassVar, Literal

from jaxdef.attacks.cascade import Cascade
from jaxdef.attacks.gradient.adaptive import over_draws
from jaxdef.attacks.gradient.apgd import APGDCE, APGDDLR, APGDT
from jaxdef.attacks.gradient.fab import FAB
from jaxdef.attacks.query.square import Square
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.masked import unmasked
from jaxdef.core.pytree import static
from jaxdef.core.threats import L1, Threat
from jaxdef.core.traits import Traits

Version = Literal["standard", "rand"]
STEPS, CLASSES, QUERIES, DRAWS = 100, 9, 5000, 20
# In L1, APGD-CE has this many runs, and APGD-T this many classes.
RUNS_IN_L1 = 5


class AutoAttack(Cascade, saved_as="autoattack"):
    """The standard suite that papers quote, in L∞, L2 or L1, with its authors' budgets.

    The `standard` version runs `APGDCE`, `APGDT` and `FAB` with 100 steps a run and 9 target
    classes, and then `Square` with 5,000 queries. Each gets all the images that are still unbroken.
    In L1, `APGDCE` has 5 runs and `APGDT` 5 classes, and their radius shrinks during a run. The
    `rand` version, for random models, is APGD on cross-entropy and then on the DLR loss, with each
    gradient averaged over 20 draws.

    The budgets cannot be changed, so that a figure under this name is always the standard one. For
    other budgets, put those attacks in a `Cascade`. `Outcome.protocol` says which version ran, and
    where the model or the settings made it differ from the authors'. It works with `run` and
    `evaluate` only. `Auto` is quicker, and adapts to defenses that mislead this suite.

    Args:
        version: `standard` or `rand`. By default it is `rand` if the model's answers are random.

    Example:
        >>> suite = jaxdef.attacks.AutoAttack()
        >>> outcome = jaxdef.run(suite, model, images, labels, jaxdef.Linf(0.5))
        >>> outcome.passes[0][0], bool(outcome.success.all())
        ('apgd-ce', True)

    Reference:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
        Parameter-free Attacks", 2020, and "Mind the Box: l1-APGD for Sparse Adversarial Attacks on
        Image Classifiers", 2021.
    """

    _keywords_only = True
    _chooses_attacks = True
    attacks: ClassVar[tuple[Attack, ...]] = ()  # type: ignore[misc]
    names: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]
    norms = ("linf", "l2", "l1")
    minimal = False
    threat_model = "white-box"

    version: Version | None = static(default=None)

    def __post_init__(self) -> None:
        if self.version not in (None, "standard", "rand"):
            raise InputError(f"AutoAttack's version is {self.version!r}; use standard or rand")

    def traits(self) -> Traits:
        return Traits(gradient="exact", queries=0 if self.version == "rand" else QUERIES)


def attacks_of(version: Version, threat: Threat) -> Cascade:
    """A version's attacks within a threat, under the names that its authors give them."""
    if version == "rand":
        runs = {"apgd-ce": APGDCE, "apgd-dlr": APGDDLR}
        return Cascade(
            {name: over_draws(x(steps=STEPS, shrinks=False), DRAWS) for name, x in runs.items()}
        )
    in_l1 = isinstance(unmasked(threat), L1)
    return Cascade(
        {
            "apgd-ce": APGDCE(steps=STEPS, restarts=RUNS_IN_L1 if in_l1 else 1),
            "apgd-t": APGDT(steps=STEPS, classes=RUNS_IN_L1 if in_l1 else CLASSES),
            "fab-t": FAB(steps=STEPS, classes=CLASSES),
            "square": Square(queries=QUERIES, initial_area=0.8, nudges=0.0, fit_schedule=False),
        }
    )
