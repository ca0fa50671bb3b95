"""Turns one cell's finished stages into its figures: the rows of `results.csv`, and details."""

from collections.abc import Sequence

import numpy as np

from jaxdef.attacks.cascade import is_composite
from jaxdef.auto.plan import weaker_attacker_queries
from jaxdef.core.attack import GradientAttack, QueryAttack
from jaxdef.core.defense import ABSTAIN, name_of_class
from jaxdef.core.diagnostic import Diagnostic, allowing
from jaxdef.core.metrics import Estimate, mean_of, proportion
from jaxdef.core.threat_models import strongest
from jaxdef.evaluation.chunk_results import FinishedStage, answers_for_worst_case, join_outcomes
from jaxdef.evaluation.model_evaluation import ModelEvaluation
from jaxdef.report.results import Results
from jaxdef.search.accuracy_curve import minimal_within
from jaxdef.search.outcome import SUBMISSIONS, Outcome, least_distances, worst_case
from jaxdef.search.warning_signs import check_missing_examples, check_query_gain
from jaxdef.storage.runs.cells import PAIRED
from jaxdef.storage.runs.rows import INCONCLUSIVE


class Cell:
    """One model within one threat, and the attacks that are to get figures there."""

    def __init__(self, evaluation: ModelEvaluation, threat_name: str) -> None:
        self.evaluation, self.threat_name = evaluation, threat_name
        self.subject = evaluation.subject
        self.pairs = [pair for pair in evaluation.pairs if pair.threat_name == threat_name]
        self.threat = self.pairs[0].threat
        self.radius = float(np.asarray(self.threat.eps))
        self.attacks = {pair.name: pair.attack for pair in self.pairs}


class CellSummary(Cell):
    """All the attacks' outcomes in a cell. Its dicts are keyed by attack."""

    def __init__(self, evaluation: ModelEvaluation, threat_name: str) -> None:
        super().__init__(evaluation, threat_name)
        self.stages = {pair.name: evaluation.finished[pair] for pair in self.pairs}
        self.outcomes = {name: self._joined(stages) for name, stages in self.stages.items()}
        self.first_outcome = next(iter(self.outcomes.values()))
        """For the labels and the clean answers, which all the outcomes share."""
        self.is_random = any(x[0].result.severity is not None for x in self.stages.values())
        self.smaller_radii: Sequence[CellSummary] = ()
        """Cells whose examples count in this one's worst case too; see `compare_radii`."""

    def _joined(self, stages: Sequence[FinishedStage]) -> Outcome:
        outcome = join_outcomes([stage.result.outcome for stage in stages])
        return outcome._diagnosed(allowing(outcome.diagnostics, self.evaluation.settings.allow))

    def _is_inconclusive(self, name: str) -> bool:
        """Whether an attack's figure is inconclusive, or for "all", the worst case.

        One weak attack spoils the worst case, unless an attack that is known to be strong broke
        as many images. One that was never tested may be just as weak, and does not count.
        """
        if name != "all":
            return name in self.outcomes and self.outcomes[name].inconclusive
        weak = [x.success.sum() for x in self.outcomes.values() if x.inconclusive]
        strong = [x.success.sum() for name, x in self.outcomes.items() if self.is_strong(name)]
        return max(weak, default=-1) > max(strong, default=-1)

    def is_strong(self, name: str) -> bool:
        """Whether an attack is conclusive, and is a suite, passed its test or broke every image."""
        outcome = self.outcomes[name]
        passed = outcome.attack_test is not None and outcome.attack_test.result == "passed"
        is_suite = self.attacks[name]._chooses_attacks
        return not outcome.inconclusive and bool(is_suite or passed or outcome.success.all())

    def results(self) -> Results:
        """The cell's figures. Their warnings are the attacks', without those about the set-up."""
        results = Results()
        self._add_clean_rates(results)
        for name, outcome in self.outcomes.items():
            threat_model = self._threat_model(name)
            self._add_rates(results, threat_model, name, outcome, outcome.prediction[None])
            self._add_details(results, threat_model, name, outcome)
            self._add_explanation(results, threat_model, name)
            self._add_evidence(results, threat_model, name)
            self._add_gallery(results, name)
            self._add_weaker_attackers(results, name)
        threat_model = strongest(map(self._threat_model, self.outcomes))
        self._add_rates(results, threat_model, "all", self.first_outcome, self._all_answers())
        self._add_least_distances(results)
        results.arrays |= {f"{PAIRED}/{name}": x for name, x in self._for_pairing().items()}
        results.warnings += map(str, self._check_queries_against_gradients())
        modules = [module for outcome in self.outcomes.values() for module in outcome.modules]
        reduced = {outcome.precision for outcome in self.outcomes.values()} - {"float32"}
        results.details["search_precision"] = precision = min(reduced, default="float32")
        if reduced:
            modules.append(f"Gradient attacks searched in {precision}, and were judged in float32.")
        if modules:
            results.details["modules"] = list(dict.fromkeys(modules))
        results.rows = [
            row._replace(threat=self.threat_name, norm=self.threat.name, eps=self.radius)
            for row in results.rows
        ]
        return results

    def _threat_model(self, name: str) -> str:
        """What an attack had of the model. A cascade's depends on which of its attacks ran."""
        attack = self.attacks[name]
        if self.evaluation.attacker.transfers(attack):
            return "pure"
        return self.outcomes[name].threat_model if is_composite(attack) else attack.threat_model

    def _all_answers(self) -> np.ndarray:
        """Every answer that counts in the worst case, with a column for each image."""
        by_chunk = zip(*self.stages.values(), strict=True)
        own = np.hstack([answers_for_worst_case([x.result for x in chunk]) for chunk in by_chunk])
        inherited = [x.prediction for cell in self.smaller_radii for x in cell.outcomes.values()]
        return np.vstack([own, *inherited])

    def robust(self) -> np.ndarray:
        """Whether each image stays correct in the worst case."""
        return worst_case(self._all_answers(), self.first_outcome.label)[0]

    def _for_pairing(self) -> dict[str, np.ndarray]:
        """What a later run needs, to take this cell as its baseline."""
        test = self.evaluation.test
        arrays = {"robust": self.robust(), "label": np.asarray(self.first_outcome.label)}
        arrays["pixels"] = np.concatenate(self.evaluation.digests)
        return arrays if test.files is None else arrays | {"file": np.asarray(test.files, str)}

    def _add_clean_rates(self, results: Results) -> None:
        answers, labels = self.first_outcome.clean_prediction, self.first_outcome.label
        for metric, hits in (
            ("clean_accuracy", answers == labels),
            ("wrong_rate", (answers != labels) & (answers != ABSTAIN)),
            ("abstained_rate", answers == ABSTAIN),
        ):
            results.add(self.subject, "clean", "none", metric, proportion(hits))
        if (uncompressed := self.first_outcome.uncompressed_prediction) is not None:
            share = proportion(uncompressed == labels)
            results.add(self.subject, "clean", "none", "uncompressed_accuracy", share)

    def _add_rates(
        self,
        results: Results,
        threat_model: str,
        name: str,
        outcome: Outcome,
        answers: np.ndarray,
        success: np.ndarray | None = None,
    ) -> None:
        """Add an attack's rows, for the worst of each image's `answers` along the first axis.

        `outcome` gives the labels and the clean answers. If it has only a sample of the images,
        pass its `success` too, since the evaluation's goals are for all of them.
        """
        if success is None:
            success = np.asarray(self.evaluation.goals.achieved(answers).any(0))
        correct, wrong, abstained = worst_case(answers, outcome.label)
        prefix = INCONCLUSIVE if self._is_inconclusive(name) else ""
        for metric, hits in (
            ("correct_rate", correct),
            ("wrong_rate", wrong),
            ("abstained_rate", abstained),
            ("success_rate", success),
            ("defense_accuracy", ~success[outcome.clean_prediction == outcome.label]),
        ):
            results.add(self.subject, threat_model, name, prefix + metric, proportion(hits))

    def _add_weaker_attackers(self, results: Results, name: str) -> None:
        """Add rows for `Auto`'s attackers who see only labels or scores.

        They get only a sample of the images, and so have no part in the worst case.
        """
        for threat_model, outcome in (self.outcomes[name].by_threat_model or {}).items():
            row = f"{name}/{threat_model}"
            answers = outcome.prediction[None]
            self._add_rates(results, threat_model, row, outcome, answers, outcome.success)
            self._add_details(results, threat_model, row, outcome)
            queries = weaker_attacker_queries(self.attacks[name].traits().queries)
            results.details.setdefault("apart_queries", {})[row] = queries

    def _add_details(
        self, results: Results, threat_model: str, name: str, outcome: Outcome
    ) -> None:
        """Add an attack's warnings, medians, and whatever else its kind of search reports."""
        new = [x for x in outcome.diagnostics if x not in self.evaluation.diagnostics]
        results.warnings += [str(found._within(name)) for found in new]
        correct = outcome.clean_prediction == outcome.label
        broken = correct & outcome.success
        if broken.any():
            results.details.setdefault("medians", {})[name] = {
                "distance": float(np.median(outcome.distance[broken])),
                "queries": float(np.median(outcome.queries[broken])),
            }
        self._add_refused_queries(results, threat_model, name, outcome)
        if outcome.passes:
            prefix = self._prefix_of_passes(name)
            passes = [(prefix + member, *counts) for member, *counts in outcome.passes]
            results.details.setdefault("passes", []).extend(passes)
        if outcome.sweep is not None and not outcome.inconclusive:
            results.arrays[f"sweep/{name}"] = outcome.sweep
        # Only a plain query attack has a curve of distance against queries.
        if outcome.curve.size and correct.any():
            attack = self.attacks[name]
            if attack.traits().needs_start:
                no_start = proportion(outcome.no_start)
                results.add(self.subject, threat_model, name, "no_start", no_start)
            if attack.minimal:
                medians = np.median(outcome.curve[correct], 0)
                results.arrays[f"curve/{name}"] = np.stack([outcome.curve_queries, medians])

    def _prefix_of_passes(self, name: str) -> str:
        has_several_cascades = sum(bool(x.passes) for x in self.outcomes.values()) > 1
        return f"{name}/" if has_several_cascades else ""

    def _add_explanation(self, results: Results, threat_model: str, name: str) -> None:
        """Add what an attack found in the model and did about it, and the figures to compare."""
        outcome, details = self.outcomes[name], results.details
        if outcome.findings:
            known = details.setdefault("findings", [])
            known += [finding for finding in outcome.findings if finding not in known]
        for member, remedy in outcome.remedies:
            details.setdefault("remedies", {})[self._prefix_of_passes(name) + member] = remedy
        if outcome.side_work:
            details.setdefault("side_work", {})[name] = outcome.side_work
        if outcome.protocol:
            details.setdefault("protocols", {})[name] = " ".join(outcome.protocol)
        if outcome.naive:
            correct, images = outcome.naive
            share = proportion(np.arange(images) < correct)
            results.add(self.subject, threat_model, name, "naive_correct_rate", share)
        if outcome.resubmitted is not None:
            metric = f"{INCONCLUSIVE if outcome.inconclusive else ''}resubmitted_success_rate"
            results.add(self.subject, threat_model, name, metric, proportion(outcome.resubmitted))
            details["submissions"] = SUBMISSIONS

    def _add_evidence(self, results: Results, threat_model: str, name: str) -> None:
        """Add what is known of whether an attack was strong enough."""
        outcome, details = self.outcomes[name], results.details
        if (test := outcome.attack_test) is not None:
            details.setdefault("attack_tests", {})[name] = vars(test) | {"result": test.result}
            # A skipped test has planted nothing, and shows nothing about the share.
            found = np.arange(test.planted) < test.found
            share = proportion(found) if test.planted else Estimate(0.0, 0.0, 1.0, 0)
            results.add(self.subject, threat_model, name, f"attack_test_{test.result}", share)
        if outcome.inconclusive:
            kinds = [x.kind for x in outcome.diagnostics if x.handling == "inconclusive"]
            details.setdefault("inconclusive", {})[name] = kinds
        elif (late := outcome._late_breaks()).still_arriving:
            details.setdefault("late_breaks", {})[name] = late._asdict()

    def _add_refused_queries(
        self, results: Results, threat_model: str, name: str, outcome: Outcome
    ) -> None:
        """If the defense abstained on some queries, add how many, and how many searches stalled."""
        refused = outcome.abstained_queries
        if outcome.stalled is None or refused is None or not refused.any():
            return
        results.add(self.subject, threat_model, name, "stalled", proportion(outcome.stalled))
        counts = {"refused": int(refused.sum()), "made": int(outcome.queries.sum())}
        results.details.setdefault("refused_queries", {})[name] = counts
        # One image's queries are not independent trials, so the interval is over images.
        asked = outcome.queries > 0
        shares = refused[asked] / outcome.queries[asked]
        results.add(self.subject, threat_model, name, "refused_queries", mean_of(shares))

    def _add_least_distances(self, results: Results) -> None:
        """Add each image's least distance, from which the report draws accuracy against radius.

        `least/ATTACK` is for each attack that sought the closest example, and `least/all` is for
        the closest of any attack's examples.
        """
        distances = {name: least_distances(outcome) for name, outcome in self.outcomes.items()}
        stop_early, curves = self.evaluation.settings.stop_early, {}
        for name, attack in self.attacks.items():
            within = minimal_within(attack, self.threat, stop_early, self.is_random)
            # A transferred example is the closest only on its sources.
            is_own = not self.evaluation.attacker.transfers(attack)
            if within and is_own and not self._is_inconclusive(name):
                curves[f"least/{name}"] = distances[name]
                missing = check_missing_examples(distances[name], within)
                results.warnings += [str(found._within(name)) for found in missing]
        if curves:
            results.arrays |= curves | {"least/all": np.min(list(distances.values()), 0)}

    def _check_queries_against_gradients(self) -> list[Diagnostic]:
        """Warn if query attacks broke images that no gradient attack did, a sign of masking."""
        by_gradient, by_query = [], []
        for name, attack in self.attacks.items():
            if isinstance(attack, GradientAttack):
                by_gradient.append(self.outcomes[name].success)
            elif isinstance(attack, QueryAttack):
                by_query.append(self.outcomes[name].success)
        if self.evaluation.inputs.sources or not by_gradient or not by_query:
            return []
        return check_query_gain(int((np.any(by_query, 0) & ~np.any(by_gradient, 0)).sum()))

    def class_names(self, labels: np.ndarray) -> list[str]:
        """The name of each label or answer, as far as the model's classes have names."""
        names = self.evaluation.inputs.class_names
        return [name_of_class(label, names) for label in labels.tolist()]

    def image_origins(self) -> dict[str, np.ndarray]:
        """Each image's `index` in the data, and its `file` if it has one."""
        test = self.evaluation.test
        files = np.full(len(test), "") if test.files is None else test.files
        return {"index": np.asarray(test.indices), "file": files}

    def _add_gallery(self, results: Results, name: str) -> None:
        """Add the first chunk's few examples for the report, with their captions."""
        gallery, outcome = self.stages[name][0].result.gallery, self.outcomes[name]
        assert gallery
        rows = gallery["rows"]
        captions = {key: column[rows].tolist() for key, column in self.image_origins().items()}
        for key in ("label", "clean_prediction", "prediction"):
            captions[key] = self.class_names(getattr(outcome, key)[rows])
        captions["gain"] = gallery["gains"].tolist()
        results.details.setdefault("gallery", {})[name] = captions
        results.arrays[f"gallery/{name}"] = gallery["panels"]
