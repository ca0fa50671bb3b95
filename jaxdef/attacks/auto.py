"""The settings of `Auto`. The package `jaxdef.auto` probes the model, plans and runs the plan."""

from typing import ClassVar, Literal, get_args

from jaxdef.attacks.cascade import Cascade
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.traits import Traits

Effort = Literal["quick", "standard", "thorough"]


class Auto(Cascade, saved_as="auto"):
    """A cascade that chooses its attacks from what the model offers.

    It looks at a few clean images to learn whether the model has gradients, hard steps, scores,
    randomness, gates or state. It then runs gradient attacks that are adapted to those, then query
    attacks, and warns of signs that the evaluation has failed. It works in L∞, L2 and threats of
    your own, with `run` and `evaluate` only. It is not AutoAttack: `Anneal` stands in for FAB and
    most of APGD-T. Its figure is an upper bound, and an attack written for your defense may do
    better.

    The gradient attacks, with the gradients that each takes for an image at the default settings:

    - `standard` gives every unbroken image `short-apgd-ce` (21), `apgd-ce` (101) and `short-anneal`
      (294). With gates, `apgd-ce` also runs as orthogonal PGD and with the gates ignored; with hard
      steps, also on the true gradient. Then `long-anneal` (3,690) gets the near misses, which have
      under 3% of their clean margin left: the nearest twentieth of the unbroken images, or two.
    - `quick` gives every image `brief-anneal` (44). `short-anneal` then gets those with under 10%
      of their margin left: the nearest tenth, or two.
    - `thorough` begins as `standard`. Its near misses get `anneal` (1,066) and `apgd-t` (304) under
      30% of the margin, `long-anneal` under 10%, `longer-anneal` (10,250) under 5% and again under
      3%, and `longest-anneal` (29,930) under 2%. Their share falls from an eighth of the unbroken
      images to 0.2%, but a small model gets as many as 1.5 TFLOP a pass pays for. Images with no
      margin to go by, under randomness or behind a gate, join the first three of these passes.

    A PyTorch module that cuts its gradient, draws random numbers or purifies its input is first
    attacked through surrogates, such as its inner network alone. Each gets a short attack (20
    gradients), then `apgd-ce` and `short-anneal`, in the order of its breaks for its cost. `quick`
    runs only the short attack. One such pass may cost as much for an image as 30 × `steps`
    gradients of the inner network (5 × for `quick`, 300 × for `thorough`), so a costly surrogate
    takes fewer steps, and a costly model gets fewer queries. If the whole module compiles, only
    the short attack on its inner network comes first. Its other surrogates follow the gradient
    attacks above, as do those of a JAX defense around one classifier.

    The attack by scores is `Square`, and that by labels `ADBA` in L∞, `TtBA` in L2 and `RayS` in
    other threats. A random defense gets `ScoreDrift` and `Drift` instead, and a stateful one `OARS`
    or an attack under `Blinded`. Short runs come first, with 4% of `queries`, and after gradient
    attacks 2% more by labels. The full runs have 34% by scores, 30% by labels and up to 10% for
    `Bidirectional`; with labels alone, 46% and 30% for `HopSkipJump`. After gradient attacks, they
    get only the images on which a short run came nearer to a break, or all if one broke an image or
    came nearer on over a fifth. `quick` makes one short run, and two of a quarter of these shares.

    Against a random defense, it keeps the example that succeeds most often in 16 trial draws, and
    judges it on one fresh draw. So running many attacks adds no chance successes.

    Args:
        steps: of a full APGD run. Short runs have a fifth as many, and `Anneal`'s on near misses
            two fifths; `quick` begins with a tenth.
        classes: how many wrong classes get a run of their own; a third of them in APGD-T, and in
            `quick`'s first attack.
        draws: of a random defense, for each gradient. A noisy gradient gets up to four times as
            many in the longer attacks, and a surrogate's short attack takes one.
        queries: the most for each image, over all the query attacks together.
        sweep_images: repeat the first attack on this many images at ¼, ½ and 2 times the radius,
            for `Outcome.sweep` and two of the warnings. 0 skips that, as does a place inside
            another cascade. On a surrogate, it gets as many as fit in a fifth of the run.
        restarts: scales the searches on the near misses; 0 skips them.
        effort: which attacks run. `quick` is for a first look, and misses some narrow breaks.
            `standard` is for a figure to report, and misses breaks that take thousands of
            gradients to find. `thorough` looks for those too.
        apart_images: on this many images, also measure two weaker attackers, who have only labels
            or only scores, and a tenth of `queries` each; 0 skips that. The default is 16, 32 or
            100 by the effort, or as many as 1, 6 or 60 TFLOP pay for. There is no sample if that is
            under 8, nor for a `BlackBox`, whose queries may cost money. The results are
            `Outcome.by_threat_model`. The queries are within `queries`, but not `Outcome.queries`.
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
    _chooses_attacks = True
    attacks: ClassVar[tuple[Attack, ...]] = ()  # type: ignore[misc]
    names: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]
    norms = ("linf", "l2")
    minimal = False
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
        require_range(self, "sweep_images", "restarts", "apart_images", low=0)
        if self.effort not in get_args(Effort):
            raise InputError(f"effort is {self.effort!r}; use quick, standard or thorough")
        if self.access not in ("all", "scores", "labels"):
            raise InputError(f"access is {self.access!r}; use all, scores or labels")

    def traits(self) -> Traits:
        return Traits(gradient="adapted" if self.access == "all" else "none", queries=self.queries)
