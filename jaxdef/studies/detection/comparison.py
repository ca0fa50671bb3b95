"""The detection study from start to finish: the main comparison (Table 2), then the analyses."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.metrics import mean_of
from jaxdef.defenses import Guard
from jaxdef.report.attack_settings import count_queries
from jaxdef.report.results import Results
from jaxdef.studies.detection import (
    ablations,
    adaptive,
    parts,
    patches,
    real_attacks,
    shared_source,
    transfers,
)
from jaxdef.studies.detection.detectors import COMPARISONS, DETECTORS, VARIANTS
from jaxdef.studies.detection.fitting import Fitted, fit_methods
from jaxdef.studies.detection.gains import add_gains
from jaxdef.studies.detection.protocol import Protocol
from jaxdef.studies.detection.scoring import NoScorer, Scorer
from jaxdef.studies.detection.study import THREAT_MODELS, DetectionStudy, Sources
from jaxdef.studies.entries import (
    Entries,
    attack_named,
    choose,
    describe_attack,
    is_ready,
    paired,
    spellings,
)
from jaxdef.studies.paper_figures import beside, detection_figures
from jaxdef.studies.planning import Plan
from jaxdef.studies.presets import check_names

# The analyses that follow the main comparison, other than those that repeat it (`COMPARISONS`).
_FOLLOWING = {
    "shared-source": shared_source.run,
    "real-attacks": real_attacks.run,
    "newer-attacks": real_attacks.run_newer,
    "adaptive": adaptive.run,
    "patches": patches.run,
    "layers": ablations.layers,
    "strengths": ablations.strengths,
    "transfers": transfers.run,
    "umap": transfers.embed,
}
ANALYSES = (*COMPARISONS, *_FOLLOWING)


def _in_order(chosen: dict[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """Put the paper's entries first and in its order, so that cache keys ignore the user's."""
    return {name: chosen[name] for name in usual if name in chosen} | chosen


def _settings_with_examples(protocol: Protocol, results: Results) -> list[str]:
    """Make each setting's test examples, and return the settings in which some fool the victim.

    It also adds, for each attack, the share of its source images that gave a triple.
    """
    settings = []
    images = len(protocol.splits["test"])
    for setting, sources in protocol.threat_models.items():
        examples = protocol.examples("test", setting)
        if not len(examples.attack):
            results.warnings.append(f"No {setting} example fooled the victim, so it is left out.")
            continue
        settings.append(setting)
        for attack in protocol.attacks_on(sources):
            models = range(len(sources.models))
            rows = [protocol.attacked("test", sources, x, attack) for x in models]
            tried = np.bincount(np.concatenate(rows), minlength=images)
            kept = np.bincount(examples.triples.source[examples.attack == attack], minlength=images)
            share = mean_of(kept[tried > 0] / tried[tried > 0])
            results.add("victim", setting, attack, "triples_kept", share)
    if not settings:
        raise InputError("no attack fooled the victim on a test image; raise radius with --set")
    return settings


def _fit(protocol: Protocol, bank: str, entries: Mapping[str, Any]) -> dict[str, Fitted]:
    """Build each entry's method, and fit its detectors."""
    methods = {name: protocol.study.method(entry, name) for name, entry in entries.items()}
    return fit_methods(protocol, bank, methods)


def _compare(scorer: Scorer, bank: str, fitted: dict[str, Fitted]) -> None:
    """Score fitted detectors on every setting's test examples, and record what each chose."""
    protocol = scorer.protocol
    chosen = {name: detectors.features for name, detectors in fitted.items()}
    bank = f"{bank}-chosen"
    tests = {
        x: protocol.measure(bank, chosen, protocol.examples("test", x)) for x in scorer.settings
    }
    calibration, clean = (protocol.of_clean(bank, chosen, x) for x in ("calibration", "unfiltered"))
    for subject, detectors in fitted.items():
        own = {setting: test[subject] for setting, test in tests.items()}
        scorer.add_detectors(subject, detectors, own, calibration[subject], clean[subject])
        best = detectors.heads[detectors.best]
        scorer.results.details.setdefault("chosen", {})[subject] = {
            "features": best.choice,
            "training_attack": detectors.best,
            "validation_auc": round(best.validation, 4),
            "mean_validation_auc": round(detectors.validation, 4),
            "settings": {name: x.choice for name, x in detectors.heads.items()},
        }


class Comparison:
    """A choice of detectors, attacks, threat models and analyses, checked before any training."""

    def __init__(
        self,
        study: DetectionStudy,
        detectors: Entries,
        attacks: Entries,
        threat_models: Entries = None,
        analyses: Sequence[str] = (),
    ) -> None:
        analyses = [analyses] if isinstance(analyses, str) else analyses
        check_names("analysis", analyses, ANALYSES)
        self.study = study
        self.notes: list[str] = []
        self.analyses = [name for name in ANALYSES if name in analyses]
        preset = study.preset

        self.detectors = _in_order(
            choose("detector", detectors, DETECTORS, study._open, VARIANTS.get), DETECTORS
        )
        taken = {row for analysis in self.analyses for row in COMPARISONS.get(analysis, ())}
        for name, entry in self.detectors.items():
            if is_ready(entry):
                study._try(name, study.method(entry, name))
            if name in taken:
                raise InputError(
                    f"an analysis has the rows {', '.join(sorted(taken))}; rename {name}"
                )
        reference_labels = study.train.labels[: preset.reference_images]
        missing = set(range(study.data.num_classes)) - set(reference_labels)
        if missing and DETECTORS["kd-bu"] in self.detectors.values():
            raise InputError(
                f"kd-bu's reference images lack the class {study.data.class_names[min(missing)]!r};"
                " raise reference_images and train_images with --set, or leave kd-bu out"
            )

        chosen = _in_order(
            choose("attack", attacks, study.attacks, study._open, attack_named), study.attacks
        )
        limits = preset.radius, preset.minimal_threat, preset.queries
        pairs = {name: paired(name, entry, *limits) for name, entry in chosen.items()}
        if any(attack._chooses_attacks for attack, _ in pairs.values()):
            raise InputError(
                "auto needs the verdicts of its target, so its examples do not transfer"
            )

        chosen = choose("threat model", threat_models, THREAT_MODELS, study._open)
        sources = {
            name: self._sources(name, x) for name, x in _in_order(chosen, THREAT_MODELS).items()
        }
        self.protocol = Protocol(study, pairs, sources)
        self._spellings = spellings(detectors, attacks, threat_models)

    def _sources(self, name: str, entry: Any) -> Sources:
        """A threat model from an entry, which is one model or a mapping of several."""
        if isinstance(entry, Sources):
            return entry
        models = choose(
            "source", entry if isinstance(entry, Mapping) else {name: entry}, {}, self.study._open
        )
        return Sources(
            {
                source: self.study._checked(source, model, self.notes) if is_ready(model) else model
                for source, model in models.items()
            }
        )

    @cached_property
    def fitted(self) -> dict[str, Fitted]:
        """The main comparison's detectors, which `run` and `guards` share."""
        return _fit(self.protocol, "main", self.detectors)

    def guards(self) -> dict[str, Guard]:
        """The victim behind each method's best detector."""
        chosen = {name: detectors.features for name, detectors in self.fitted.items()}
        features = self.protocol.of_clean("main-chosen", chosen, "calibration")
        return {name: x.guard(self.study, features[name]) for name, x in self.fitted.items()}

    def _measure(self, scorer: Scorer, fit_main: Callable[[], dict[str, Fitted]]) -> None:
        """Run every stage of the protocol, for a real run or a dry one."""
        scorer.settings = _settings_with_examples(scorer.protocol, scorer.results)
        scorer.fitted = fit_main()
        _compare(scorer, "main", scorer.fitted)
        fitted = dict(scorer.fitted)
        for name in self.analyses:
            if name in COMPARISONS:
                more = _fit(scorer.protocol, name, COMPARISONS[name])
                _compare(scorer, name, more)
                fitted |= more
            else:
                _FOLLOWING[name](scorer)
        add_gains(scorer, {name: x.method for name, x in fitted.items()})
        parts.describe_networks(scorer)
        parts.describe_reconstructions(scorer)

    def plan(self) -> Plan:
        """List the stages that `run` would compute if every attack succeeded, with their times."""

        def measure(study: DetectionStudy) -> None:
            protocol = Protocol(study, self.protocol.attacks, self.protocol.threat_models)
            self._measure(NoScorer(protocol), lambda: _fit(protocol, "main", self.detectors))

        return self.study._dry_run(measure)

    def run(self) -> Results:
        """Compare the detectors, and return the figures with the settings that gave them."""
        study, protocol = self.study, self.protocol
        scorer = Scorer(protocol)
        self._measure(scorer, lambda: self.fitted)
        results = scorer.results
        results.warnings[:0] = self.notes

        chosen: dict[str, dict[str, Any]] = {
            "detectors": self.detectors,
            "attacks": protocol.attacks,
            "threat_models": protocol.threat_models,
        }
        usual = DETECTORS | VARIANTS | study.attacks | THREAT_MODELS
        users = {
            name for kind in chosen.values() for name, x in kind.items() if x is not usual.get(name)
        }
        # The paper's means are over its five settings and its six training attacks.
        is_complete = [*protocol.attacks, *scorer.settings] == [*study.attacks, *THREAT_MODELS]
        means_are_the_papers = is_complete and users <= set(self.detectors)
        unlike = users if means_are_the_papers else users | {"all"}
        results.rows = beside(results.rows, detection_figures(study.data.name), unlike)

        own = {name: pair for name, pair in protocol.attacks.items() if name in users}
        return study._finish(
            "detection",
            results,
            **{kind: list(entries) for kind, entries in chosen.items()},
            analyses=self.analyses,
            own_attacks={name: describe_attack(*pair) for name, pair in own.items()},
            spellings=self._spellings,
            own_names=sorted(users),
            query_budgets={name: count_queries(attack) for name, (attack, _) in own.items()},
        )


def compare_detectors(
    study: DetectionStudy,
    detectors: Entries = None,
    attacks: Entries = None,
    threat_models: Entries = None,
    analyses: Sequence[str] = (),
) -> Results:
    """Fit detectors to white-box examples, and test them on examples from other models.

    Each choice is a mapping of names to entries, or a list of strings, or None for the paper's.
    A string is a built-in name, `file.py:function` or a checkpoint.

    Args:
        study: The images, budgets and victim.
        detectors: A `detectors.Method` is fitted once to each attack. A `Detector`, or that of a
            `Guard`, is scored as it is. A function of images and labels, or a `FromStudy`,
            builds one of these.
        attacks: An attack, a threat for PGD, or `(attack, threat)`; to fit and to test on.
        threat_models: A model that examples are made on, or a mapping of several.
        analyses: Any of `extractors`, `cd-vae`, `published-inputs`, `mrd-parts`, `autoencoders`,
            `shared-source`, `real-attacks`, `newer-attacks`, `adaptive`, `patches`, `layers`,
            `strengths`, `transfers` and `umap`.

    Returns:
        Each detector's AUC and detection rate, by threat model and training attack.

    Example:
        >>> study = jaxdef.studies.DetectionStudy("sample", victim=model, sign_radius=0.2)
        >>> results = jaxdef.studies.compare_detectors(study, ["lid"], ["fgsm"], ["white-box"])
        >>> results.select(metric="auc").rows[0][:3]
        ('lid', 'white-box', 'fgsm')

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """
    return study._run(Comparison(study, detectors, attacks, threat_models, analyses).run)


def fit_guards(
    study: DetectionStudy, detectors: Entries = None, attacks: Entries = None
) -> dict[str, Guard]:
    """Put the victim behind each method's detector that does best on validation images.

    Args:
        study: The images, budgets and victim.
        detectors: As for `compare_detectors`.
        attacks: To fit on, as for `compare_detectors`.

    Returns:
        A guard for each name, which rejects the preset's `false_alarms` of clean images.

    Example:
        >>> study = jaxdef.studies.DetectionStudy("sample", victim=model, sign_radius=0.2)
        >>> guard = jaxdef.studies.fit_guards(study, ["lid"], ["fgsm"])["lid"]
        >>> jaxdef.predict(guard, images).margins.shape
        (16, 1)
    """
    return study._run(Comparison(study, detectors, attacks).guards)
