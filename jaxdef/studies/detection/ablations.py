"""What FRD's results depend on: the layer (Figure 5) and the attack's strength (Table 6)."""

from typing import Any

import numpy as np

from jaxdef.core.threats import Linf
from jaxdef.detectors.method import INCONSISTENT, Chosen, Method
from jaxdef.studies.detection.fitting import Fitted, by_attack, fit_each_choice
from jaxdef.studies.detection.protocol import WHITE_BOX, Examples, Measured, Protocol
from jaxdef.studies.detection.scoring import Scorer, Tests

# Each subject of Figure 5, with its training attack.
LAYERED = {"frd-base-pha": "pgd-linf", "frd-online-amp": "pgd-l2"}
SUBJECTS = (*LAYERED, "control-base", "control-online")
STRENGTHS = {f"{levels}/255": levels / 255 for levels in (2, 4, 6, 8)}


def _measure(protocol: Protocol, subject: str, examples: Examples) -> Measured:
    methods: dict[str, Method] = {x: protocol.study.method(x) for x in SUBJECTS}
    return protocol.measure("ablations", methods, examples)[subject]


def _tests(protocol: Protocol, subject: str, settings: list[str]) -> Tests:
    return {x: _measure(protocol, subject, protocol.examples("test", x)) for x in settings}


def _with_control(subject: str) -> tuple[str, str]:
    return subject, f"control-{subject.split('-')[1]}"


def _metric(subject: str, name: str) -> str:
    """The paper's rows keep a metric to themselves, so that they pivot without a subject."""
    return f"control_{name}" if subject.startswith("control") else name


def layers(scorer: Scorer) -> None:
    protocol = scorer.protocol
    for paper, attack in LAYERED.items():
        attacks = protocol.attacks_on(WHITE_BOX._replace(only=attack))
        examples = protocol.craft(f"fitting-{attack}", "fitting", WHITE_BOX, attacks)
        for subject in _with_control(paper):
            training = by_attack(_measure(protocol, subject, examples), [attack])
            validation = _measure(protocol, subject, protocol.examples("validation"))
            tests, method = (
                _tests(protocol, subject, scorer.settings),
                protocol.study.method(subject),
            )
            for heads in fit_each_choice(
                protocol, f"layers-{subject}", method, training, validation
            ):
                layer = "+".join(heads[attack].choice)
                name = f"{subject}-{'every-layer' if '+' in layer else layer}"
                scorer.areas(name, _metric(subject, "layer_auc"), heads, tests)


def at_each_strength(protocol: Protocol) -> Examples:
    pgd = protocol.preset.pgd_linf
    attacks: Any = {f"pgd-{round(eps * 255)}": (pgd, Linf(eps)) for eps in STRENGTHS.values()}
    examples = protocol.craft("fitting-strengths", "fitting", WHITE_BOX, attacks)
    names = dict(zip(attacks, STRENGTHS, strict=True))
    return examples._replace(attack=np.array([names[x] for x in examples.attack], str))


def balanced_rows(strength: np.ndarray, changed: np.ndarray, seed: int) -> np.ndarray:
    """For each strength, as many examples whose label reconstruction changes as it keeps."""
    generator, rows = np.random.default_rng(seed), []
    for name in np.unique(strength):
        cases = [np.flatnonzero((strength == name) & (changed == x)) for x in (False, True)]
        rows += [generator.choice(case, min(map(len, cases)), replace=False) for case in cases]
    return np.sort(np.concatenate(rows))


def strengths(scorer: Scorer) -> None:
    protocol, examples = scorer.protocol, at_each_strength(scorer.protocol)
    three_way = protocol.study.method("frd-base-pha").replace(three_way=True)
    labelling = {"changed": Chosen(three_way, (INCONSISTENT,))}
    changed = protocol.measure("consistency", labelling, examples)["changed"].adversarial[:, 0]
    sets = {name: np.flatnonzero(examples.attack == name) for name in STRENGTHS}
    sets["total"] = np.arange(len(changed))
    sets["ctr-balance"] = balanced_rows(examples.attack, changed, protocol.seed)
    for name in [name for name, rows in sets.items() if len(rows) < 2]:
        scorer.results.warnings.append(f"The training set {name} is empty, so it is left out.")
        del sets[name]
    for subject in _with_control("frd-base-pha"):
        measured, method = _measure(protocol, subject, examples), protocol.study.method(subject)
        training = {name: measured.rows(rows) for name, rows in sets.items()}
        validation = _measure(protocol, subject, protocol.examples("validation"))
        candidates = fit_each_choice(protocol, f"strengths-{subject}", method, training, validation)
        heads = Fitted.choosing(method, candidates).heads
        scorer.areas(
            subject,
            _metric(subject, "strength_auc"),
            heads,
            _tests(protocol, subject, scorer.settings),
        )
