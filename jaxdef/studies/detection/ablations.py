"""The `layers` and `strengths` analyses: what FRD's results depend on (Figure 5 and Table 6)."""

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
    """One subject's features. All of `SUBJECTS` are measured together, as one bank."""
    methods: dict[str, Method] = {x: protocol.study.method(x) for x in SUBJECTS}
    return protocol.measure("ablations", methods, examples)[subject]


def _tests(protocol: Protocol, subject: str, settings: list[str]) -> Tests:
    return {x: _measure(protocol, subject, protocol.examples("test", x)) for x in settings}


def _with_control(subject: str) -> tuple[str, str]:
    """A subject, and the control that has the same extractor."""
    return subject, f"control-{subject.split('-')[1]}"


def _metric(subject: str, name: str) -> str:
    """The metric's name. Controls get their own, so that a table can select the paper's rows."""
    return f"control_{name}" if subject.startswith("control") else name


def layers(scorer: Scorer) -> None:
    """Fit FRD and its control at each layer of the extractor, and add their AUCs."""
    protocol = scorer.protocol
    for paper, attack in LAYERED.items():
        attacks = protocol.attacks_on(WHITE_BOX._replace(only=attack))
        examples = protocol.craft(f"fitting-{attack}", "fitting", WHITE_BOX, attacks)
        for subject in _with_control(paper):
            training = by_attack(_measure(protocol, subject, examples), [attack])
            validation = _measure(protocol, subject, protocol.examples("validation"))
            tests = _tests(protocol, subject, scorer.settings)
            method = protocol.study.method(subject)
            candidates = fit_each_choice(
                protocol, f"layers-{subject}", method, training, validation
            )
            for heads in candidates:
                layer = "+".join(heads[attack].choice)
                name = f"{subject}-{'every-layer' if '+' in layer else layer}"
                scorer.add_areas(name, _metric(subject, "layer_auc"), heads, tests)


def at_each_strength(protocol: Protocol) -> Examples:
    """White-box PGD examples at each of `STRENGTHS`, with the strength as the attack's name."""
    pgd = protocol.preset.pgd_linf
    attacks: Any = {f"pgd-{round(eps * 255)}": (pgd, Linf(eps)) for eps in STRENGTHS.values()}
    examples = protocol.craft("fitting-strengths", "fitting", WHITE_BOX, attacks)
    names = dict(zip(attacks, STRENGTHS, strict=True))
    return examples._replace(attack=np.array([names[x] for x in examples.attack], str))


def balanced_rows(strength: np.ndarray, changed: np.ndarray, seed: int) -> np.ndarray:
    """At each strength, choose as many examples that change label under reconstruction as not."""
    generator, rows = np.random.default_rng(seed), []
    for name in np.unique(strength):
        cases = [np.flatnonzero((strength == name) & (changed == x)) for x in (False, True)]
        rows += [generator.choice(case, min(map(len, cases)), replace=False) for case in cases]
    return np.sort(np.concatenate(rows))


def strengths(scorer: Scorer) -> None:
    """Fit FRD and its control to each strength, to all, and to a balanced sample of them."""
    protocol = scorer.protocol
    examples = at_each_strength(protocol)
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
        measured = _measure(protocol, subject, examples)
        method = protocol.study.method(subject)
        training = {name: measured.rows(rows) for name, rows in sets.items()}
        validation = _measure(protocol, subject, protocol.examples("validation"))
        candidates = fit_each_choice(protocol, f"strengths-{subject}", method, training, validation)
        heads = Fitted.choosing(method, candidates).heads
        scorer.add_areas(
            subject,
            _metric(subject, "strength_auc"),
            heads,
            _tests(protocol, subject, scorer.settings),
        )
