"""What FRD's results depend on: the layer (Figure 5) and the attack's strength (Table 6)."""

import numpy as np

from jaxdef.core.threats import Linf
from jaxdef.detectors.learned import side_by_side
from jaxdef.detectors.method import INCONSISTENT, Chosen, Method
from jaxdef.studies.detection.bench import Bench, Examples, Measured
from jaxdef.studies.detection.fitting import Fitted, best_choice, by_attack, fit_each_choice
from jaxdef.studies.detection.scoring import Exams, Scorer

# Each subject of Figure 5, with its training attack.
_LAYERED = {"frd-base-pha": "pgd-linf", "frd-online-amp": "pgd-l2"}
STRENGTHS = {f"{levels}/255": levels / 255 for levels in (2, 4, 6, 8)}


def _measure(bench: Bench, subject: str, examples: Examples) -> Measured:
    methods: dict[str, Method] = {x: bench.zoo.method(x) for x in _LAYERED}
    return bench.measure("ablations", methods, examples)[subject]


def _exams(bench: Bench, subject: str, settings: list[str]) -> Exams:
    return {x: _measure(bench, subject, bench.examples("test", x)) for x in settings}


def _narrowed(exams: Exams, fitted: Fitted) -> Exams:
    return {
        setting: Measured(*(side_by_side(x, fitted.features.names) for x in exam[:3]), *exam[3:])  # type: ignore[call-arg]
        for setting, exam in exams.items()
    }


def layers(settings: list[str], scorer: Scorer) -> None:
    bench = scorer.bench
    for subject, attack in _LAYERED.items():
        triples = bench.triples("fitting", ("victim",), attack, *bench.preset.attacks()[attack])
        examples = Examples.joining(f"fitting-{attack}", "fitting", [(attack, triples)])
        lessons = by_attack(_measure(bench, subject, examples), [attack])
        validation = _measure(bench, subject, bench.examples("validation"))
        exams, method = _exams(bench, subject, settings), bench.zoo.method(subject)
        for fitted in fit_each_choice(bench, f"layers-{subject}", method, lessons, validation):
            layer = "+".join(fitted.features.names)
            name = f"{subject}-{'every-layer' if '+' in layer else layer}"
            scorer.areas(name, "layer_auc", fitted.heads, _narrowed(exams, fitted))


def at_each_strength(bench: Bench) -> Examples:
    attack = bench.preset.pgd_linf
    parts = [
        (name, bench.triples("fitting", ("victim",), f"pgd-{round(eps * 255)}", attack, Linf(eps)))
        for name, eps in STRENGTHS.items()
    ]
    return Examples.joining("fitting-strengths", "fitting", parts)


def balanced_rows(strength: np.ndarray, changed: np.ndarray, seed: int) -> np.ndarray:
    """For each strength, as many examples whose label reconstruction changes as it keeps."""
    generator, rows = np.random.default_rng(seed), []
    for name in np.unique(strength):
        cases = [np.flatnonzero((strength == name) & (changed == x)) for x in (False, True)]
        rows += [generator.choice(case, min(map(len, cases)), replace=False) for case in cases]
    return np.sort(np.concatenate(rows))


def strengths(settings: list[str], scorer: Scorer) -> None:
    bench, subject = scorer.bench, "frd-base-pha"
    examples, method = at_each_strength(bench), bench.zoo.method(subject)
    measured = _measure(bench, subject, examples)
    labelling = {subject: Chosen(method.replace(three_way=True), (INCONSISTENT,))}
    changed = bench.measure("consistency", labelling, examples)[subject].adversarial[:, 0]
    lessons = {name: measured.rows(measured.attack == name) for name in STRENGTHS}
    lessons["total"] = measured
    lessons["ctr-balance"] = measured.rows(balanced_rows(measured.attack, changed, bench.seed))
    for name in [name for name, lesson in lessons.items() if len(lesson.source) < 2]:
        scorer.results.warnings.append(f"The training set {name} is empty, so it is left out.")
        del lessons[name]
    validation = _measure(bench, subject, bench.examples("validation"))
    fitted = best_choice(fit_each_choice(bench, "strengths", method, lessons, validation))
    exams = _narrowed(_exams(bench, subject, settings), fitted)
    scorer.areas(subject, "strength_auc", fitted.heads, exams)
