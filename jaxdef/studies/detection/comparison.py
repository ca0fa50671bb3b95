"""The main comparison (Table 2), and the analyses that follow it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxdef.attacks import Auto
from jaxdef.core.errors import InputError
from jaxdef.core.metrics import mean_of
from jaxdef.defenses import Guard
from jaxdef.report.entries import count_queries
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
from jaxdef.studies.detection.protocol import WHITE_BOX, Protocol
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import THREAT_MODELS, DetectionStudy, Sources
from jaxdef.studies.entries import Entries, attack_named, choose, describe_attack, is_ready, paired
from jaxdef.studies.paper_figures import beside, detection_figures
from jaxdef.studies.planning import Plan, passes_of
from jaxdef.studies.presets import check_names

_SECONDS_A_HEAD_STEP = 0.002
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
    """The paper's come first and in its order, so that their stages keep their digests."""
    return {name: chosen[name] for name in usual if name in chosen} | chosen


def _settings_with_examples(protocol: Protocol, results: Results) -> list[str]:
    settings, images = [], len(protocol.splits["test"])
    for setting, sources in protocol.threat_models.items():
        examples = protocol.examples("test", setting)
        if not len(examples.attack):
            results.warnings.append(f"No {setting} example fooled the victim, so it is left out.")
            continue
        settings.append(setting)
        for attack in protocol.attacks_on(sources):
            models = range(len(sources.models))
            rows = [protocol.attacked("test", sources, x, attack) for x in models]
            tried = np.bincount(np.concatenate(rows), None, images)
            kept = np.bincount(examples.triples.source[examples.attack == attack], None, images)
            share = mean_of(kept[tried > 0] / tried[tried > 0])
            results.add("victim", setting, attack, "triples_kept", share)
    if not settings:
        raise InputError("no attack fooled the victim on a test image; raise radius with --set")
    return settings


def _compare(scorer: Scorer, bank: str, fitted: dict[str, Fitted]) -> None:
    protocol = scorer.protocol
    chosen, bank = {x: detectors.features for x, detectors in fitted.items()}, f"{bank}-chosen"
    tests = {
        x: protocol.measure(bank, chosen, protocol.examples("test", x)) for x in scorer.settings
    }
    calibration, clean = (protocol.of_clean(bank, chosen, x) for x in ("calibration", "unfiltered"))
    for subject, detectors in fitted.items():
        own = {setting: test[subject] for setting, test in tests.items()}
        scorer.in_full(subject, detectors, own, calibration[subject], clean[subject])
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
        self.notes: list[str] = []
        check_names("analysis", analyses, ANALYSES)
        self.study, self.analyses, preset = (
            study,
            [x for x in ANALYSES if x in analyses],
            study.preset,
        )
        self.detectors = _in_order(
            choose("detector", detectors, DETECTORS, study._open, VARIANTS.get), DETECTORS
        )
        for name, entry in self.detectors.items():
            if is_ready(entry):
                study._try(name, study.method(entry, name))
            if name in (taken := {x for y in self.analyses for x in COMPARISONS.get(y, ())}):
                raise InputError(
                    f"an analysis has the rows {', '.join(sorted(taken))}; rename {name}"
                )
        missing = {*range(study.data.num_classes)} - {
            *study.train.labels[: preset.reference_images]
        }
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
        if any(isinstance(attack, Auto) for attack, _ in pairs.values()):
            raise InputError(
                "auto needs the verdicts of its target, so its examples do not transfer"
            )
        chosen = choose("threat model", threat_models, THREAT_MODELS, study._open)
        sources = {
            name: self._sources(name, x) for name, x in _in_order(chosen, THREAT_MODELS).items()
        }
        self.protocol = Protocol(study, pairs, sources)

    def _sources(self, name: str, entry: Any) -> Sources:
        if isinstance(entry, Sources):
            return entry
        models = choose(
            "source", entry if isinstance(entry, Mapping) else {name: entry}, {}, self.study._open
        )
        return Sources(
            {
                x: self.study._checked(x, y, self.notes) if is_ready(y) else y
                for x, y in models.items()
            }
        )

    def _banks(self) -> dict[str, dict[str, Any]]:
        return {"main": self.detectors} | {
            x: COMPARISONS[x] for x in self.analyses if x in COMPARISONS
        }

    def _fit(self, bank: str) -> dict[str, Fitted]:
        methods = {name: self.study.method(x, name) for name, x in self._banks()[bank].items()}
        return fit_methods(self.protocol, bank, methods)

    @cached_property
    def fitted(self) -> dict[str, Fitted]:
        return self._fit("main")

    def guards(self) -> dict[str, Guard]:
        chosen = {name: detectors.features for name, detectors in self.fitted.items()}
        features = self.protocol.of_clean("main-chosen", chosen, "calibration")
        return {name: x.guard(self.study, features[name]) for name, x in self.fitted.items()}

    def plan(self) -> Plan:
        """Stages of one kind are listed as one."""
        plan, protocol, preset = Plan(self.study), self.protocol, self.study.preset
        held, test = preset.held_out, len(self.study.test[: preset.test_images])
        victim, examples = plan.build(lambda study: study.victim)[1], 0
        for name, sources in {"held-out": WHITE_BOX, **protocol.threat_models}.items():
            built = (
                plan.build(lambda s, x, y: s._resolve(y, x), y, x)
                for x, y in sources.models.items()
            )
            share = (preset.attack_images or np.inf) * sources.more_images / len(sources.models)
            attacks = protocol.attacks_on(sources)
            images = held if name == "held-out" else min(test, share)
            passes = sum(passes_of(attack) for attack, _ in attacks.values())
            plan.add(f"examples-{name}", images * passes * sum(seconds for _, seconds in built))
            examples += int(images * len(attacks) * len(sources.models))
        banks, further = self._banks(), set(self.analyses) - COMPARISONS.keys()
        if further & {"layers", "strengths", "transfers", "umap"}:
            banks["ablations"] = {name: DETECTORS[name] for name in ablations.SUBJECTS}
            plan.add("examples-strengths", 4 * held * passes_of(preset.pgd_linf) * victim)
        steps = preset.head_recipe.epochs * 2 * held / preset.head_recipe.batch_size
        for bank, entries in banks.items():
            # Methods share their networks' passes, and not every example fools the victim.
            seconds = sum(plan.build(DetectionStudy.method, y, x)[1] for x, y in entries.items())
            plan.add(f"features-{bank}", examples * seconds / 2)
            heads = 5 * len(entries) * len(protocol.attacks)
            plan.add(f"detectors-{bank}", heads * steps * _SECONDS_A_HEAD_STEP)
        if "real-attacks" in further:
            flow = plan.build(real_attacks.trained_flow)[1]
            plan.add("examples-taig", preset.real_images * passes_of(preset.taig) * victim)
            plan.add("examples-cg", preset.real_images * preset.queries * (victim + flow))
        if "shared-source" in further:
            passes = sum(passes_of(attack) for attack, _ in protocol.attacks.values())
            plan.add(
                "examples-extractor", min(test, preset.attack_images or test) * passes * victim
            )
        if "newer-attacks" in further:
            plan.add("examples-newer", preset.real_images * 2 * preset.queries * victim)
        if "adaptive" in further:
            plan.add("adaptive", 2 * preset.adaptive_images * preset.queries * 4 * victim)
        if "patches" in further:
            plan.add("patches", len(protocol.threat_models) * preset.patch_images * 192 * victim)
        return plan

    def run(self) -> Results:
        study, protocol, scorer = self.study, self.protocol, Scorer(self.protocol)
        scorer.settings = _settings_with_examples(protocol, results := scorer.results)
        scorer.fitted = self.fitted
        _compare(scorer, "main", self.fitted)
        fitted = dict(self.fitted)
        for name in self.analyses:
            if name in COMPARISONS:
                _compare(scorer, name, more := self._fit(name))
                fitted |= more
            else:
                _FOLLOWING[name](scorer)
        add_gains(scorer, {name: x.method for name, x in fitted.items()})
        parts.describe_networks(scorer)
        parts.describe_reconstructions(scorer)
        results.warnings[:0] = self.notes

        chosen = {"detectors": self.detectors, "attacks": protocol.attacks}
        chosen["threat_models"] = protocol.threat_models
        usual = DETECTORS | VARIANTS | study.attacks | THREAT_MODELS
        unlike = {x for kind in chosen.values() for x, y in kind.items() if y is not usual.get(x)}
        # The paper's means are over its five settings and six training attacks.
        if [*protocol.attacks, *scorer.settings] != [*study.attacks, *THREAT_MODELS] or unlike - {
            *self.detectors
        }:
            unlike.add("all")
        results.rows = beside(results.rows, detection_figures(study.data.name), unlike)
        own = {x: describe_attack(*y) for x, y in protocol.attacks.items() if x in unlike}
        names = {kind: list(entries) for kind, entries in chosen.items()}
        users = {
            "own_attacks": own,
            "own_names": sorted(unlike - {"all"}),
            "query_budgets": {x: count_queries(protocol.attacks[x][0]) for x in own},
        }
        return study._finish("detection", results, **names, analyses=self.analyses, **users)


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
