"""The BUZZ study from start to finish: each chosen defense under each threat model that applies."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from jaxdef.adapters.access import why_no_gradient
from jaxdef.core.errors import InputError
from jaxdef.core.metrics import Estimate, proportion
from jaxdef.core.threats import L2
from jaxdef.engine.zones import buffer_zone_map
from jaxdef.report.attack_settings import count_queries
from jaxdef.report.results import Results
from jaxdef.studies.buzz.defenses import variant
from jaxdef.studies.buzz.protocol import Protocol, Subject
from jaxdef.studies.buzz.scoring import PAPERS_THREAT_MODELS, Attacked, Broken, add_leads, score
from jaxdef.studies.buzz.study import ADDITIONS, BuzzStudy
from jaxdef.studies.buzz.suitability import MADE_FOR, obstacles_in
from jaxdef.studies.buzz.threat_models import (
    THREAT_MODELS,
    WHITE_BOX,
    ThreatModel,
    Transferred,
)
from jaxdef.studies.entries import (
    Attacks,
    Entries,
    attack_named,
    choose,
    describe_attack,
    is_ready,
    paired,
    spellings,
)
from jaxdef.studies.paper_figures import beside, buzz_figures
from jaxdef.studies.planning import Plan
from jaxdef.studies.stage import Passes, Stage
from jaxdef.training.substitute import NoLabelsError

# In a ranking of more defenses than these, only these get a buffer-zone map.
_MAPPED = "vanilla", "vanillat-0.95", "buzz-2", "buzz-4", "buzz-8"


def _accuracy_drop(vanilla_correct: np.ndarray, correct: np.ndarray) -> Estimate:
    """γ, the clean accuracy that a defense loses, with a paired normal interval."""
    lost = vanilla_correct.astype(float) - correct
    mean = float(lost.mean())
    reach = float(1.96 * lost.std() / np.sqrt(len(lost)))
    return Estimate(mean, mean - reach, mean + reach, len(lost))


def _map_zones(protocol: Protocol, subjects: list[Subject]) -> None:
    """Map each defense's labels around the test image that the most defenses get right."""
    study, results = protocol.study, protocol.results
    number = np.sum([subject.correct for subject in subjects], 0).argmax()
    image, label = protocol.test.pixels[number], int(protocol.test.labels[number])
    extent = 1.5 * study.preset.radius * image.size**0.5
    results.details["zones"] = {"test_image": int(number), "label": label, "extent": extent}
    points = study.preset.zone_points
    for name, defense, *_ in subjects:
        if why_no_gradient(defense, image.shape):  # One axis of the map is the gradient.
            continue
        stage = Stage(
            f"zones-{name}",
            partial(buffer_zone_map, defense, image, label, extent, points=points, seed=study.seed),
            cost=[Passes(defense, points**2)],
            placeholder=lambda: np.zeros((points, points), int),
        )
        results.arrays[f"zones/{name}"] = study._perform(stage, remember=True)


def _chosen_attacks(study: BuzzStudy, wanted: Entries) -> tuple[dict[str, Any], set[str]]:
    """The attacks by name, and the names of those that came only as part of a group.

    In a list, `paper` and `newer` stand for groups. By default both are chosen.
    """
    groups = {"paper": study.attacks, "newer": study.newer_attacks}
    names = [*groups] if wanted is None else [wanted] if isinstance(wanted, str) else wanted
    grouped: dict[str, Any] = {}
    if isinstance(names, list | tuple) and any(x in [*groups] for x in names):
        grouped = {x: y for name in groups if name in names for x, y in groups[name].items()}
        names = [x for x in names if x not in [*groups]]
        if not names:
            return grouped, {*grouped}
    built_in = study.attacks | study.newer_attacks
    named = choose("attack", names, built_in, study._open, attack_named)
    return grouped | named, grouped.keys() - named.keys()


class Ranking:
    """A choice of defenses, attacks and threat models, checked before anything is trained."""

    def __init__(
        self, study: BuzzStudy, defenses: Entries, attacks: Entries, threat_models: Entries
    ) -> None:
        self.study = study
        self.notes: list[str] = []
        preset, papers = study.preset, study.defenses

        chosen = choose("defense", defenses, papers, study._open, variant)
        # The names that the user has given to something other than what the paper means by them.
        self.redefined = {name for name, x in chosen.items() if x is not papers.get(name, x)}
        self.users_defenses = [
            name for name, x in chosen.items() if x is not (papers.get(name) or variant(name))
        ]
        self.defenses = {name: self._checked(name, entry) for name, entry in chosen.items()}

        chosen, grouped = _chosen_attacks(study, attacks)
        # These run only on defenses that have the obstacle. An attack that is named always runs.
        self._needs = {name: obstacle for name, obstacle in MADE_FOR.items() if name in grouped}
        self.attacks = {
            name: paired(name, entry, preset.radius, L2(), preset.queries)
            for name, entry in chosen.items()
        }
        # The attacks that are not the paper's.
        self.added = [name for name, x in self.attacks.items() if x is not study.attacks.get(name)]
        newer = study.newer_attacks
        self.users_attacks = [x for x in self.added if self.attacks[x] is not newer.get(x)]

        chosen = choose("threat model", threat_models, THREAT_MODELS, study._open, WHITE_BOX.get)
        if "adaptive" in chosen:
            raise InputError("adaptive is the name of attacks that know the design; rename it")
        self.redefined |= {name for name, x in chosen.items() if not isinstance(x, ThreatModel)}
        self.threat_models = {
            name: x if isinstance(x, ThreatModel) else Transferred(self._checked(name, x))
            for name, x in chosen.items()
        }
        self._spellings = spellings(defenses, attacks, threat_models)
        if threat_models is None and self._unused():
            self.threat_models |= WHITE_BOX
        if attacks is not None:
            self.notes += [
                f"{name} suits none of the chosen threat models, so it was not run. An attack on "
                "the defense itself needs a finite radius."
                for name in self._unused()
            ]

    def _checked(self, name: str, entry: Any) -> Any:
        """Check an entry now if it needs no training, so that a fault shows before any work."""
        if isinstance(entry, ADDITIONS):
            self.study._try(name, entry)
        elif is_ready(entry):
            return self.study._checked(name, entry, self.notes)
        return entry

    def _unused(self) -> list[str]:
        """The attacks that none of the chosen threat models takes."""
        takers = self.threat_models.values()
        return [name for name, x in self.attacks.items() if not any(y.takes(*x) for y in takers)]

    def _facing(self, obstacles: Collection[str] = ()) -> list[tuple[str, ThreatModel, Attacks]]:
        """Each threat model, with its name and its attacks on a defense with these obstacles."""
        unsuited = {name for name, needed in self._needs.items() if needed not in obstacles}
        suited = {name: pair for name, pair in self.attacks.items() if name not in unsuited}
        found = []
        for name, threat_model in self.threat_models.items():
            if attacks := {x: pair for x, pair in suited.items() if threat_model.takes(*pair)}:
                found.append((name, threat_model, attacks))
        return found

    def _rank(self, protocol: Protocol, subject: Subject, vanilla: np.ndarray) -> Broken:
        """Attack one defense, add its rows, and return which images were broken.

        `vanilla` marks the test images that the undefended network gets right.
        """
        name, correct = subject.name, subject.correct
        results = protocol.results
        broken: Broken = {}
        results.add(name, "clean", "none", "clean_accuracy", proportion(correct))
        results.add(name, "clean", "none", "gamma", _accuracy_drop(vanilla, correct))
        if not correct.any():
            results.warnings.append(f"{name} gets no clean image right, so it was not attacked.")
            labels = [label for label, _, _ in self._facing()]
            labels += ["all"] if set(PAPERS_THREAT_MODELS) <= set(labels) else []
            for label in labels:  # p_d is 0, so δ is p.
                results.add(name, label, "all", "delta", proportion(vanilla))
            return broken
        obstacles: Collection[str] = ()
        if self._needs:
            obstacles = obstacles_in(subject.defense, protocol.test.pixels, subject.labels)
        for label, threat_model, attacks in self._facing(obstacles):
            try:
                broken |= threat_model.run(protocol, label, subject, attacks)
            except NoLabelsError as error:
                results.warnings.append(f"{name} has no {label} figures: {error}.")
        score(results, name, broken, proportion(vanilla), proportion(correct), self.added)
        return broken

    def _measure(self, study: BuzzStudy) -> Results:
        """Run every stage of the protocol, on `self.study` or on a dry run's copy of it."""
        protocol = Protocol(study)
        vanilla = protocol.subject("vanilla", study.victim).correct
        attacked: dict[str, Attacked] = {}
        mapped = []
        for name, entry in self.defenses.items():
            defense = study.defense(entry, name)
            # A user's entry that had to be trained or built could not be checked until now.
            if not (is_ready(entry) or entry is study.defenses.get(name) or variant(name)):
                study._checked(name, defense, self.notes)
            subject = protocol.subject(
                name, defense, entry if name in self.users_defenses else None
            )
            if name in _MAPPED or len(self.defenses) <= len(_MAPPED):
                mapped.append(subject)
            attacked[name] = Attacked(subject.correct, self._rank(protocol, subject, vanilla))
        add_leads(protocol.results, attacked, study.seed)
        if mapped:
            _map_zones(protocol, mapped)
        return protocol.results

    def _beside_the_paper(self, results: Results) -> None:
        """Attach the paper's figure to each row that measures the same thing."""
        figures = buzz_figures(self.study.data.name)
        if self.added:  # Of the figures over all attacks, only `paper_delta` is still the paper's.
            deltas = {
                (*key[:3], "paper_delta"): x for key, x in figures.items() if key[3] == "delta"
            }
            figures = {key: x for key, x in figures.items() if "all" not in key} | deltas
        unlike = {*self.redefined, *self.added, *(f"{name}-targeted" for name in self.added)}
        results.rows = beside(results.rows, figures, unlike)

    def plan(self) -> Plan:
        """List the stages that `run` would compute, with estimates of their time."""
        return self.study._dry_run(self._measure)

    def run(self) -> Results:
        """Attack every defense, and return the figures with the settings that gave them."""
        results = self._measure(self.study)
        results.warnings[:0] = self.notes
        self._beside_the_paper(results)
        usual = THREAT_MODELS | WHITE_BOX
        users_sources = [name for name, x in self.threat_models.items() if x is not usual.get(name)]
        ran = {row.attack for row in results.rows}
        attacks = [name for name in self.attacks if name in ran or name not in self._needs]
        return self.study._finish(
            "buzz",
            results,
            defenses=list(self.defenses),
            attacks=attacks,
            threat_models=list(self.threat_models),
            own_attacks={name: describe_attack(*self.attacks[name]) for name in self.users_attacks},
            spellings=self._spellings,
            own_names=[*self.users_defenses, *users_sources],
            query_budgets={name: count_queries(self.attacks[name][0]) for name in self.added},
        )


def rank_defenses(
    study: BuzzStudy,
    defenses: Entries = None,
    attacks: Entries = None,
    threat_models: Entries = None,
) -> Results:
    """Rank defenses by δ, the accuracy lost to the defense and to the attack together.

    Each choice is a mapping of names to entries, or a list of strings, or None for the
    study's own. A string is a built-in name, `file.py:function` or a checkpoint.

    Args:
        study: The images, budgets and victim.
        defenses: A model or `Defense` is attacked as it is. A linen module, or a function of
            images and labels, is trained first. A `Transform`, `Detector` or `detectors.Method`
            goes in front of the victim. A `FromStudy` builds any of these.
        attacks: An attack, a threat for PGD, or `(attack, threat)`. A gradient attack is
            transferred, untargeted and targeted; a query attack asks the defense itself. In a
            list, `paper` is the paper's eight, and `newer` is `study.newer_attacks`, each on the
            defenses that it suits. By default both run.
        threat_models: `pure`, `mixed`, `boundary`, `score-based`, `own-copy`, and on request
            `white-box`. The `own-copy` attacker builds or trains each entry again under another
            seed. Any model may stand here, as a source that examples are transferred from.

    Returns:
        Clean accuracy and γ for each defense, β for each attack, and δ for each threat model. The
        threat model `all` covers every black-box attacker. With `buzz-8` among the defenses, each
        one also has its paired `lead` over that.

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
