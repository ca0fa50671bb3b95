"""The settings of `Auto`. The package `jaxdef.auto` probes the model, plans and runs the plan."""

from typing import ClassVar, Literal, get_args

from jaxdef.attacks.cascade import Cascade
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.core.traits import Traits

Effort = Literal["quick", "standard", "thorough"]
SideWork = Literal["none", "fitting", "all"]


class Auto(Cascade, saved_as="auto"):
    """A cascade that chooses its attacks from what the model offers.

    It looks at a few clean images to learn whether the model has gradients, hard steps, scores,
    randomness, gates or state. It then runs gradient attacks that are adapted to those, then query
    attacks, and warns of signs that the evaluation has failed. It works in every built-in threat
    and in those of your own, with `run` and `evaluate` only. It is not AutoAttack: `Anneal` stands
    in for FAB and most of APGD-T. Its figure is an upper bound, and an attack written for your
    defense may do better.

    Each pass begins with a share of the unbroken images, and each break earns it more, so it ends
    once it stops paying. These are the gradient attacks, with the gradients that each takes for an
    image at the default settings:

    - `standard` gives every image `short-apgd-ce` (21) and `brief-anneal` (44). `apgd-ce` (101) and
      `short-anneal` (294) get the 15% that have the least share of their clean margin left, or 32.
      `anneal` (630) gets the nearest 8% if under half of the margin is left, and `long-anneal`
      (3,690) the nearest 2.5% if under 3% is; with `survive`, the nearest 8% if under 20% is. A
      network of under 10 MFLOP skips APGD, which would take longer to compile than to run.
    - If the model has randomness, gates, hard steps or a cut gradient, margins are a poor guide.
      `apgd-ce` and `short-anneal` then follow `short-apgd-ce` on at least 256 images, and go on
      while 1 in 200 falls. With gates, `apgd-ce` also runs as orthogonal PGD and with the gates
      ignored; with hard steps, also on the true gradient.
    - `quick` gives every image `brief-anneal` (44). `short-anneal` then gets those with under 10%
      of their margin left: the nearest tenth, or two.
    - `thorough` gives every image `short-apgd-ce`, `apgd-ce` and `short-anneal`. Its near misses
      get `anneal` (1,066) and `apgd-t` (304) under 30% of the margin, `long-anneal` under 10%,
      `longer-anneal` (10,250) under 5% and again under 3%, and `longest-anneal` (29,930) under 2%.
      Their share falls from an eighth of the unbroken images to 0.2%, but a small model gets as
      many as 1.5 TFLOP a pass pays for. Images with no margin to go by, under randomness or behind
      a gate, join the first three of these passes.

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
    `Bidirectional`; with labels alone, 46% and 30% for `HopSkipJump`. `quick` makes one short run,
    and two of a quarter of these shares. In L∞, if the model refuses any query of the short runs,
    and is neither random nor stateful, the full run by labels is `FarSide`'s. With labels alone it
    then has 66%, and `ADBA` follows with 10%. A run of under about 500 queries stays `ADBA`'s.

    After gradient attacks on a model with none of those obstacles, the short runs check 5% of the
    images, or 32: the nearest, the farthest and random ones. That by labels is skipped if the
    margin falls steadily toward the failed examples, and they break once lengthened. The full runs
    get the images on which a short one came clearly nearer to a break, and 16 more for each break.
    They get at least 256, and go on while 1 in 200 falls, if it came nearer on over a fifth, broke
    over a twentieth, or broke any behind an obstacle. `thorough` has every image in place of these
    samples.

    In L1, `brief-anneal` comes first and there is no short APGD. `short-anneal` follows, on the
    nearer half of the images or 64, and then `apgd-ce` and the searches on near misses. A random
    defense gets the query attacks under `Repeated`.

    In `L0` the gradient attack is `SparsePGD`, and for a `Patch` it is `PatchPGD`. Every image gets
    100 steps, and those that are left 400 (the nearer half, if there are over 256). The nearest 40%
    then get 1,200 if under 60% of the margin is left, and the nearest 15% get 3,000 if under 20%
    is. The attack by scores is `SparseRS` or `PatchRS`, whose full run has 60% of `queries`, and
    that by labels `Prune`, with 10%. A random defense gets them under `Repeated`. A sparse change
    cannot be lengthened, so the scores are checked on examples with four times as many pixels.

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
            another cascade. By default, `side_work` decides, up to 128.
        restarts: scales the searches on the near misses; 0 skips them.
        effort: which attacks run. `quick` is for a first look, and misses some narrow breaks.
            `standard` is for a figure to report, and misses breaks that take thousands of
            gradients to find. `thorough` looks for those too.
        apart_images: on this many images, also measure two weaker attackers, who have only labels
            or only scores, and a tenth of `queries` each; 0 skips that. By default, `side_work`
            decides, up to 16, 32 or 100 by the effort, and a `BlackBox` gets none, since its
            queries may cost money. The results are `Outcome.by_threat_model`. The queries are
            within `queries`, but not `Outcome.queries`.
        access: what the attacker may use of the model: `all` that it offers, its `scores`, or only
            its `labels`.
        side_work: how much of the naive attack, the sweep and the weaker attackers to run: what is
            `fitting` in a fifth of the run, in that order, `all` of it, or `none`.
            `Outcome.side_work` names what did not fit.

    Example:
        >>> auto = jaxdef.attacks.Auto(steps=10, queries=100, sweep_images=0)
        >>> outcome = jaxdef.run(auto, model, images, labels, jaxdef.Linf(0.5))
        >>> outcome.passes[0][0], bool(outcome.success.all())
        ('brief-anneal', True)

    Reference:
        Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
        Parameter-free Attacks", 2020.
    """

    _keywords_only = True
    _chooses_attacks = True
    attacks: ClassVar[tuple[Attack, ...]] = ()  # type: ignore[misc]
    names: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]
    norms = ("linf", "l2", "l1", "l0", "patch")
    minimal = False
    threat_model = "adaptive"  # At most. An outcome names what the model called for.

    steps: int = 100
    classes: int = 9
    draws: int = 8
    queries: int = 10_000
    sweep_images: int | None = None
    restarts: int = 16
    effort: Effort = static(default="standard")
    apart_images: int | None = None
    access: Literal["all", "scores", "labels"] = static(default="all")
    side_work: SideWork = static(default="fitting")

    def __post_init__(self) -> None:
        require_range(self, "steps", "classes", "draws", low=1)
        require_range(self, "queries", low=25, high=2**31 - 1)
        require_range(self, "sweep_images", "restarts", "apart_images", low=0)
        if self.effort not in get_args(Effort):
            raise InputError(f"effort is {self.effort!r}; use quick, standard or thorough")
        if self.access not in ("all", "scores", "labels"):
            raise InputError(f"access is {self.access!r}; use all, scores or labels")
        if self.side_work not in get_args(SideWork):
            raise InputError(f"side_work is {self.side_work!r}; use none, fitting or all")

    def traits(self) -> Traits:
        return Traits(gradient="adapted" if self.access == "all" else "none", queries=self.queries)
