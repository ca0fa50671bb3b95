"""Carrying out a cascade: attack after attack on the survivors, and `Auto`'s checks on them."""

import jax
import numpy as np

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.cascade import Cascade, Pass
from jaxdef.auto.near_misses import near_misses
from jaxdef.auto.probe import survey
from jaxdef.core.attack import Attack, GradientAttack, QueryAttack
from jaxdef.core.diagnostic import Diagnostic, allowing
from jaxdef.core.progress import say
from jaxdef.core.threat_models import strongest
from jaxdef.core.warnings import announce
from jaxdef.search import warning_signs as search
from jaxdef.search.attempt import Baseline
from jaxdef.search.best_examples import Survivors
from jaxdef.search.compatibility import check_geometry
from jaxdef.search.evaluator import BROKEN
from jaxdef.search.geometry import distances, widest_radius
from jaxdef.search.gradients import check_gradient, follows_true_gradient
from jaxdef.search.outcome import Outcome, worst_case
from jaxdef.search.predict import Stream
from jaxdef.search.problem import Problem

_OTHER_RADII = (0.25, 0.5, 2.0)
_UNBOUNDED_IMAGES = 8
# With sound gradients too, a query attack comes nearer to a few goals. More is masking.
_NEARER_BY_CHANCE, _TIE = 0.2, 1e-3
# Further apart than the places in any user's cascade.
_TURNS_A_ROUND = 1 << 16


class _Record:
    """Runs attacks on the survivors, and notes what each did."""

    def __init__(self, survivors: Survivors) -> None:
        self.survivors, self.no_start = survivors, np.ones(len(survivors.harm), bool)
        self.passes: list[tuple[str, int, int]] = []
        self.attacks: list[Attack] = []
        self.diagnostics: list[Diagnostic] = []
        self.gained = 0
        """Images that query attacks broke after gradient attacks had failed."""

    def attack(self, name: str, attack: Attack, numbers: np.ndarray, turn: int) -> Outcome:
        survivors, lead = self.survivors, (self.attacks or [attack])[0]
        left, before = len(survivors.numbers()), survivors.harm.copy()
        # Narrower lanes would cost an attack like the first its compiled program.
        alike = jax.tree.structure(attack) == jax.tree.structure(lead)  # type: ignore[operator]
        outcome = survivors.attack(attack, numbers, survivors.radius, not alike, turn)
        if not self.attacks:
            self.first = outcome
        if isinstance(attack, QueryAttack) and self.used_gradients():
            # Under a random defense, a little more harm may be luck.
            self.gained += int(((survivors.harm == BROKEN) & (before <= BROKEN / 2)).sum())
        self.attacks.append(attack)
        self.passes.append((name, len(numbers), left - len(survivors.numbers())))
        say("  {}: of {} images, it broke {}".format(*self.passes[-1]))
        self.no_start &= outcome.no_start
        return outcome

    def note(self, diagnostics: list[Diagnostic]) -> None:
        self.diagnostics += diagnostics
        announce(diagnostics)

    def used_gradients(self) -> bool:
        return any(isinstance(x, GradientAttack) for x in self.attacks)

    def is_idle(self, numbers: np.ndarray) -> bool:
        """The first attack runs even on no images, so that there is an outcome."""
        return bool(self.attacks) and not len(numbers)


def _run_auto(record: _Record, auto: Auto, prefix: str = "", turn: int = 0) -> None:
    survivors, problem = record.survivors, record.survivors.problem
    access, found = survey(problem, survivors.baseline, auto.access)
    record.note(found)
    nearest, masked = np.full(len(survivors.harm), np.inf), np.zeros(len(survivors.harm), bool)
    for place, (name, attack, which, nearness) in enumerate(auto._choose(access, problem.threat)):
        numbers, own_turn = survivors.numbers(), turn
        left, numbers = len(numbers), numbers[masked[numbers]] if which == "masked" else numbers
        if which == "near-misses":
            numbers = near_misses(survivors, nearest, nearness, attack)
            own_turn += place * _TURNS_A_ROUND  # Or each round would retrace the one before.
        if record.is_idle(numbers):
            continue
        outcome = record.attack(prefix + name, attack, numbers, own_turn)
        if not isinstance(attack, QueryAttack):
            nearest = np.minimum(nearest, survivors.gaps(outcome, numbers))
        elif access.gradients or access.hard_steps:
            masked |= survivors.gaps(outcome, numbers) < nearest - _TIE
            masked |= bool(record.gained or masked.sum() > _NEARER_BY_CHANCE * left)


def check_later_gradients(problem: Problem, attacks: list[Attack]) -> None:
    """Refuse now what would fail only after earlier attacks had spent their queries."""
    if any(map(follows_true_gradient, attacks[1:])):
        check_gradient(problem.searched.defense, problem.images.shape[1:])


def _run_listed(record: _Record, passes: list[Pass]) -> None:
    survivors = record.survivors
    check_later_gradients(survivors.problem, [x.attack for x in passes])
    blind = 0
    for turn, (name, attack, *_) in enumerate(passes):
        if record.is_idle(numbers := survivors.numbers()):
            break
        if isinstance(attack, Auto):
            _run_auto(record, attack, f"{name}/", turn)
        elif isinstance(attack, GradientAttack):
            found = record.attack(name, attack, numbers, turn).diagnostics
            blind += any(x.kind == "zero-gradient" for x in found)
            # One blind attack does not spoil the figure, if another can see.
            record.note([x._within(name) for x in allowing(found, ["zero-gradient"])])
        else:  # Whether it found a start matters only if no other attack did.
            record.attack(name, attack, numbers, turn)
    if blind == len(passes):
        record.diagnostics.append(Diagnostic("zero-gradient"))


def _sweep(
    survivors: Survivors, attack: Attack, first: Outcome, numbers: np.ndarray
) -> tuple[dict[float, np.ndarray], list[Diagnostic]]:
    """Repeat the first attack at other radii. Return its predictions by radius, and doubts."""
    problem, radius, random = survivors.problem, survivors.radius, survivors.baseline.random
    widest = widest_radius(problem.threat, problem.images.shape[1:])
    predictions, successes = {}, {}
    for other in sorted({radius, *(min(radius * factor, widest) for factor in _OTHER_RADII)}):
        found = first if other == radius else survivors.attack(attack, numbers, other)
        predictions[other], successes[other] = found.prediction, found.success[numbers].sum()
    diagnostics = search.check_radii(successes, len(numbers), random)
    if np.isfinite(widest) and len(left := survivors.numbers()[:_UNBOUNDED_IMAGES]):
        unbounded = survivors.attack(attack, left, widest)
        diagnostics += search.check_unbounded(unbounded.success[left], random)
    return predictions, diagnostics


def _shares(predictions: dict[float, np.ndarray], labels: np.ndarray, random: bool) -> np.ndarray:
    """`Outcome.sweep`. An example within a smaller radius counts too, unless it may be luck."""
    answers, rows = np.array([x[: len(labels)] for x in predictions.values()]), []
    for place, radius in enumerate(predictions):
        within = answers[place if random else 0 : place + 1]
        rows.append([radius, *(x.mean() for x in worst_case(within, labels)), len(labels)])
    return np.array(rows)


def run_cascade(
    cascade: Cascade, problem: Problem, baseline: Baseline, stop_early: bool
) -> Outcome:
    survivors = Survivors(problem, baseline, stop_early)
    record, sweep_images = _Record(survivors), getattr(cascade, "sweep_images", 0)
    swept = survivors.numbers()[survivors.numbers() < sweep_images * (not problem.first)]
    if isinstance(cascade, Auto):
        _run_auto(record, cascade)
    else:
        _run_listed(record, cascade._passes())
    diagnostics = record.diagnostics + search.check_query_gain(record.gained)
    diagnostics += check_geometry(record.attacks, problem.threat)
    predictions: dict[float, np.ndarray] = {}
    first, left = record.first, len(survivors.numbers())
    if len(swept) and survivors.radius > 0:
        predictions, more = _sweep(survivors, record.attacks[0], first, swept)
        diagnostics += more
        if broken := left - len(survivors.numbers()):
            record.passes.append(("smaller radii", len(swept), broken))

    verdict = problem.verdicts(survivors.x_adv, Stream.JUDGE)
    diagnostics += [
        x for x in search.check_nan_gates(verdict) if all(x.kind != y.kind for y in diagnostics)
    ]
    prediction = np.asarray(verdict.label)
    success, sweep = np.asarray(problem.goals.achieved(prediction)), None
    if predictions:
        predictions = {0.0: first.clean_prediction, **predictions, survivors.radius: prediction}
        sweep = _shares(predictions, first.label[: int(sweep_images)], baseline.random)
    no_start, stalled = record.no_start & ~success, survivors.stalled() & ~success
    diagnostics += search.check_failed_queries(no_start, stalled)
    outcome = first.replace(
        x_adv=survivors.x_adv,
        prediction=prediction,
        success=success,
        distance=distances(problem.threat, problem.images, survivors.x_adv),
        queries=survivors.queries,
        no_start=no_start,
        curve_queries=np.zeros(0, np.int32),
        curve=np.zeros((len(success), 0), np.float32),
        passes=tuple(record.passes),
        threat_model=strongest(x.threat_model for x in record.attacks),
        sweep=sweep,
        vanished=survivors.vanished & ~success,
        abstained_queries=survivors.abstained_queries,
        stalled=stalled,
    )
    return outcome._diagnosed(diagnostics)
