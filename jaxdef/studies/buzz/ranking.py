"""Runs the protocol on each defense, and turns broken images into β and δ."""

from typing import Any

import numpy as np

from jaxdef.adapters.access import why_no_gradient
from jaxdef.core.errors import InputError
from jaxdef.core.metrics import Estimate, proportion
from jaxdef.core.threats import L2
from jaxdef.engine.zones import buffer_zone_map
from jaxdef.report.entries import count_queries
from jaxdef.report.results import Results
from jaxdef.studies.buzz.defenses import variant
from jaxdef.studies.buzz.protocol import (
    THREAT_MODELS,
    WHITE_BOX,
    Attacks,
    Protocol,
    Subject,
    ThreatModel,
    Transferred,
)
from jaxdef.studies.buzz.scoring import Attacked, Broken, add_leads, score
from jaxdef.studies.buzz.study import ADDITIONS, BuzzStudy
from jaxdef.studies.entries import Entries, attack_named, choose, describe_attack, is_ready, paired
from jaxdef.studies.paper_figures import beside, buzz_figures
from jaxdef.studies.planning import Plan
from jaxdef.training.substitute import NoLabelsError

_MAPPED = "vanilla", "vanillat-0.95", "buzz-2", "buzz-4", "buzz-8"


def _accuracy_drop(vanilla_correct: np.ndarray, correct: np.ndarray) -> Estimate:
    """γ, with a normal interval on the paired differences."""
    lost = vanilla_correct.astype(float) - correct
    mean, reach = float(lost.mean()), float(1.96 * lost.std() / np.sqrt(len(lost)))
    return Estimate(mean, mean - reach, mean + reach, len(lost))


def _map_zones(protocol: Protocol, subjects: list[Subject]) -> None:
    study, results = protocol.study, protocol.results
    number = np.sum([subject.correct for subject in subjects], 0).argmax()
    image, label = protocol.test.pixels[number], int(protocol.test.labels[number])
    extent = 1.5 * study.preset.radius * image.size**0.5
    results.details["zones"] = {"test_image": int(number), "label": label, "extent": extent}
    options = {"points": study.preset.zone_points, "seed": study.seed}
    for name, defense, *_ in subjects:
        if not why_no_gradient(defense, image.shape):
            inputs = f"zones-{name}", buffer_zone_map, defense, image, label, extent
            results.arrays[f"zones/{name}"] = study.cached(*inputs, **options)


def _ungrouped(study: BuzzStudy, attacks: Entries) -> Entries:
    """In a list, `paper` and `newer` each stand for several attacks."""
    groups = {"paper": study.attacks, "newer": study.newer_attacks}
    names = [attacks] if isinstance(attacks, str) else attacks
    if not isinstance(names, list | tuple) or not any(x in [*groups] for x in names):
        return attacks
    others = [x for x in names if x not in [*groups]]
    chosen = {x: y for name, group in groups.items() if name in names for x, y in group.items()}
    return chosen | (
        choose("attack", others, study.attacks, study._open, attack_named) if others else {}
    )


class Ranking:
    """A choice of defenses, attacks and threat models, checked before anything is trained."""

    def __init__(
        self, study: BuzzStudy, defenses: Entries, attacks: Entries, threat_models: Entries
    ) -> None:
        self.study, self.notes, preset = study, list[str](), study.preset
        self.defenses = choose("defense", defenses, study.defenses, study._open, variant)
        self.own = {x for x, y in self.defenses.items() if y is not study.defenses.get(x, y)}
        self.users_defenses = [
            name
            for name, entry in self.defenses.items()
            if entry is not (study.defenses.get(name) or variant(name))
        ]
        self.defenses = {name: self._checked(name, x) for name, x in self.defenses.items()}
        self.attacks = {
            name: paired(name, entry, preset.radius, L2(), preset.queries)
            for name, entry in choose(
                "attack", _ungrouped(study, attacks), study.attacks, study._open, attack_named
            ).items()
        }
        self.added = [x for x, y in self.attacks.items() if y is not study.attacks.get(x)]
        chosen = choose("threat model", threat_models, THREAT_MODELS, study._open, WHITE_BOX.get)
        if "adaptive" in chosen:
            raise InputError("adaptive is the name of attacks that know the design; rename it")
        self.own |= {name for name, x in chosen.items() if not isinstance(x, ThreatModel)}
        self.threat_models = {
            name: x if isinstance(x, ThreatModel) else Transferred(self._checked(name, x))
            for name, x in chosen.items()
        }
        if threat_models is None and self._unused():
            self.threat_models |= WHITE_BOX
        self.notes += [
            f"{name} suits none of the chosen threat models, so it was not run. An attack on the "
            "defense itself needs a finite radius."
            for name in (self._unused() if attacks is not None else ())
        ]

    def _checked(self, name: str, entry: Any) -> Any:
        if isinstance(entry, ADDITIONS):
            self.study._try(name, entry)
        elif is_ready(entry):
            return self.study._checked(name, entry, self.notes)
        return entry

    def _unused(self) -> list[str]:
        takers = self.threat_models.values()
        return [name for name, x in self.attacks.items() if not any(y.takes(*x) for y in takers)]

    def _facing(self, defense: Any) -> list[tuple[str, ThreatModel, Attacks]]:
        """Each threat model that applies, with its attacks."""
        return [
            (name, threat_model, attacks)
            for name, threat_model in self.threat_models.items()
            if (attacks := {x: y for x, y in self.attacks.items() if threat_model.takes(*y)})
            and threat_model.applies_to(defense)
        ]

    def _mapped(self) -> list[str]:
        """The defenses that get a buffer-zone map: all of a few, or the usual ones of many."""
        return [x for x in self.defenses if len(self.defenses) <= len(_MAPPED) or x in _MAPPED]

    def plan(self) -> Plan:
        plan, preset, queries = Plan(self.study), self.study.preset, {}
        images = len(self.study.test[: preset.test_images])
        plan.add("clean-vanilla", images * plan.build(lambda study: study.victim)[1])
        for name, entry in self.defenses.items():
            defense, queries[name] = plan.build(BuzzStudy.defense, entry, name)
            plan.add(f"clean-{name}", images * queries[name])
            for label, threat_model, attacks in self._facing(defense):
                threat_model.plan(plan, label, name, queries[name], attacks)
        for name in self._mapped():
            plan.add(f"zones-{name}", preset.zone_points**2 * queries[name])
        return plan

    def _rank(self, protocol: Protocol, subject: Subject, vanilla: np.ndarray) -> Broken:
        (name, defense, correct, _), results, broken = subject, protocol.results, Broken()
        results.add(name, "clean", "none", "clean_accuracy", proportion(correct))
        results.add(name, "clean", "none", "gamma", _accuracy_drop(vanilla, correct))
        if not correct.any():
            results.warnings.append(f"{name} gets no clean image right, so it was not attacked.")
            for label, _, _ in self._facing(defense):  # p_d is 0, so δ is p.
                results.add(name, label, "all", "delta", proportion(vanilla))
            return broken
        for label, threat_model, attacks in self._facing(defense):
            try:
                broken |= threat_model.run(protocol, label, subject, attacks)
            except NoLabelsError as error:
                results.warnings.append(f"{name} has no {label} figures: {error}.")
        score(results, name, broken, proportion(vanilla), proportion(correct), self.added)
        return broken

    def run(self) -> Results:
        study, protocol, mapped = self.study, Protocol(self.study), []
        attacked: dict[str, Attacked] = {}
        vanilla, results = protocol.subject("vanilla", study.victim).correct, protocol.results
        for name, entry in self.defenses.items():
            defense = study.defense(entry, name)
            if not (is_ready(entry) or entry is study.defenses.get(name) or variant(name)):
                study._checked(name, defense, self.notes)
            subject = protocol.subject(name, defense)
            mapped += [subject] * (name in self._mapped())
            attacked[name] = Attacked(subject.correct, self._rank(protocol, subject, vanilla))
        add_leads(results, attacked, study.seed)
        if mapped:
            _map_zones(protocol, mapped)
        own = {x: describe_attack(*self.attacks[x]) for x in self.added}
        results.warnings[:0] = self.notes
        unlike, figures = (
            {*self.own, *own, *(f"{x}-targeted" for x in own)},
            buzz_figures(study.data.name),
        )
        if own:  # Of the figures over all attacks, only `paper_delta` is still the paper's.
            deltas = {(*x[:3], "paper_delta"): y for x, y in figures.items() if x[3] == "delta"}
            figures = {x: y for x, y in figures.items() if "all" not in x} | deltas
        results.rows = beside(results.rows, figures, unlike)
        names = {x: list(getattr(self, x)) for x in ("defenses", "attacks", "threat_models")}
        usual = THREAT_MODELS | WHITE_BOX
        threat_models = [x for x, y in self.threat_models.items() if y is not usual.get(x)]
        users = {
            "own_attacks": own,
            "own_names": [*self.users_defenses, *threat_models],
            "query_budgets": {x: count_queries(self.attacks[x][0]) for x in own},
        }
        return study._finish("buzz", results, **names, **users)


def rank_defenses(
    study: BuzzStudy,
    defenses: Entries = None,
    attacks: Entries = None,
    threat_models: Entries = None,
) -> Results:
    """Rank defenses by δ, the accuracy lost to the defense and to the attack together.

    Each choice is a mapping of names to entries, or a list of strings, or None for the paper's.
    A string is a built-in name, `file.py:function` or a checkpoint.

    Args:
        study: The images, budgets and victim.
        defenses: A model or `Defense` is attacked as it is. A linen module, or a function of
            images and labels, is trained first. A `Transform`, `Detector` or `detectors.Method`
            goes in front of the victim. A `FromStudy` builds any of these.
        attacks: An attack, a threat for PGD, or `(attack, threat)`. A gradient attack is
            transferred, untargeted and targeted; a query attack asks the defense itself. In a
            list, `paper` is the paper's eight, and `newer` is `study.newer_attacks`.
        threat_models: `pure`, `mixed`, `boundary`, `score-based`, `own-buzz`, `own-anchored`,
            and on request `white-box`. Any model may stand here, as a source that examples are
            transferred from.

    Returns:
        Clean accuracy and γ for each defense, β for each attack, and δ for each threat model.
        With `buzz-8` among the defenses, also each one's paired `lead` over it.

    Example:
        >>> study = jaxdef.studies.BuzzStudy("sample", victim=model, zone_points=3)
        >>> rows = {"vanilla": "vanilla", "mine": jaxdef.defenses.Threshold(model, 0.8)}
        >>> results = jaxdef.studies.rank_defenses(study, rows, ["fgsm"], ["white-box"])
        >>> [row.subject for row in results.select(metric="delta").rows]
        ['vanilla', 'mine']

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplementary material.
    """
    return study._run(Ranking(study, defenses, attacks, threat_models).run)
