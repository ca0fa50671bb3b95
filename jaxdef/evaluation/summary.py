"""An evaluation's figures, and the worst case for each image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdef.attacks import Cascade
from jaxdef.auto.query_plan import apart_queries
from jaxdef.core.attack import GradientAttack, QueryAttack
from jaxdef.core.defense import ABSTAIN, name_of_class
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.metrics import mean_of, proportion
from jaxdef.core.threat_models import strongest
from jaxdef.evaluation.attacking import Evaluation, Finished
from jaxdef.evaluation.examples import Examples
from jaxdef.evaluation.pairs import Pair
from jaxdef.evaluation.radius_curves import add_least_distances
from jaxdef.evaluation.tally import columns_of, joined, worst_answers
from jaxdef.report.results import Results
from jaxdef.search.attempt import needs_start
from jaxdef.search.outcome import Outcome, worst_case
from jaxdef.search.warning_signs import check_query_gain, check_radii
from jaxdef.storage.runs.rows import subject_name
from jaxdef.storage.runs.settings import recorded


class Summary:
    """One model's, within one threat."""

    def __init__(
        self,
        evaluation: Evaluation,
        threat_name: str,
        finished: dict[Pair, list[Finished]],
        class_names: Sequence[str],
    ) -> None:
        """`class_names` are those of the model's outputs, as far as they are known."""
        self.evaluation, self.threat_name, self.class_names = evaluation, threat_name, class_names
        self.pairs = pairs = [x for x in evaluation.pairs if x.threat_name == threat_name]
        self.threat, self.attacks = pairs[0].threat, {x.name: x.attack for x in pairs}
        self.finished = {x.name: finished[x] for x in pairs}
        self.outcomes = {x: joined([z.tally.outcome for z in y]) for x, y in self.finished.items()}
        self.subject = subject_name(evaluation.model.name)
        self.smaller: Sequence[Summary] = ()
        """The same threat at smaller radii, if their examples must count in the worst case."""

    def _threat_model(self, name: str) -> str:
        if self.evaluation.transfers(attack := self.attacks[name]):
            return "pure"
        # A cascade's depends on which of its attacks ran.
        return (self.outcomes[name] if isinstance(attack, Cascade) else attack).threat_model

    def _all_answers(self) -> np.ndarray:
        chunks = zip(*self.finished.values(), strict=True)
        own = np.hstack([worst_answers([x.tally for x in chunk]) for chunk in chunks])
        return np.vstack([own, *(y.prediction for x in self.smaller for y in x.outcomes.values())])

    def results(self) -> Results:
        """Their warnings are the attacks', without those about the set-up."""
        results, outcomes = Results(), self.outcomes
        first = next(iter(outcomes.values()))
        clean = first.clean_prediction == first.label
        for metric, hits in (
            ("clean_accuracy", clean),
            ("wrong_rate", ~clean & (first.clean_prediction != ABSTAIN)),
            ("abstained_rate", first.clean_prediction == ABSTAIN),
        ):
            results.add(self.subject, "clean", "none", metric, proportion(hits))

        for name, group in {**{name: [name] for name in outcomes}, "all": [*outcomes]}.items():
            threat_model = strongest(map(self._threat_model, group))
            answers = self._all_answers() if name == "all" else outcomes[name].prediction[None]
            success = np.asarray(self.evaluation.goals.achieved(answers).any(0))
            self._add_rates(results, (threat_model, name), first, answers, success)
            if name != "all":
                self._describe(results, threat_model, name, outcomes[name])
                self._add_gallery(results, name)
                self._add_weaker_attackers(results, name)
        add_least_distances(results, self)
        results.warnings += map(str, self._compare_kinds())
        if modules := [*dict.fromkeys(x for outcome in outcomes.values() for x in outcome.modules)]:
            results.details["modules"] = modules
        eps = float(self.threat.eps)  # type: ignore[arg-type]
        results.rows = [
            row._replace(threat=self.threat_name, norm=self.threat.name, eps=eps)
            for row in results.rows
        ]
        return results

    def _add_rates(
        self,
        results: Results,
        row: tuple[str, str],
        outcome: Outcome,
        answers: np.ndarray,
        success: np.ndarray,
    ) -> None:
        correct, wrong, abstained = worst_case(answers, outcome.label)
        for metric, hits in (
            ("correct_rate", correct),
            ("wrong_rate", wrong),
            ("abstained_rate", abstained),
            ("success_rate", success),
            ("defense_accuracy", ~success[outcome.clean_prediction == outcome.label]),
        ):
            results.add(self.subject, *row, metric, proportion(hits))

    def _add_weaker_attackers(self, results: Results, name: str) -> None:
        """They have only a sample of the images, and so no part in the worst case."""
        for threat_model, x in (self.outcomes[name].by_threat_model or {}).items():
            row = threat_model, f"{name}/{threat_model}"
            self._add_rates(results, row, x, x.prediction[None], x.success)
            self._describe(results, *row, x)
            queries = apart_queries(self.attacks[name].queries)  # type: ignore[attr-defined]
            results.details.setdefault("apart_queries", {})[row[1]] = queries

    def _compare_kinds(self) -> list[Diagnostic]:
        by_gradient, by_query = (
            [x.success for name, x in self.outcomes.items() if isinstance(self.attacks[name], kind)]
            for kind in (GradientAttack, QueryAttack)
        )
        if self.evaluation.sources or not by_gradient or not by_query:
            return []
        return check_query_gain(int((np.any(by_query, 0) & ~np.any(by_gradient, 0)).sum()))

    def _describe(self, results: Results, threat_model: str, name: str, outcome: Outcome) -> None:
        said = self.evaluation.diagnostics
        results.warnings += [str(x._within(name)) for x in outcome.diagnostics if x not in said]
        clean = outcome.clean_prediction == outcome.label
        if (broken := clean & outcome.success).any():
            results.details.setdefault("medians", {})[name] = {
                "distance": float(np.median(outcome.distance[broken])),
                "queries": float(np.median(outcome.queries[broken])),
            }
        refused = outcome.abstained_queries
        if outcome.stalled is not None and refused is not None and refused.any():
            results.add(self.subject, threat_model, name, "stalled", proportion(outcome.stalled))
            counts = {"refused": int(refused.sum()), "made": int(outcome.queries.sum())}
            results.details.setdefault("refused_queries", {})[name] = counts
            # One image's queries are not independent trials, so the interval is over images.
            asked = outcome.queries > 0
            shares = refused[asked] / outcome.queries[asked]
            results.add(self.subject, threat_model, name, "refused_queries", mean_of(shares))
        if outcome.passes:
            prefix = f"{name}/" * (sum(bool(x.passes) for x in self.outcomes.values()) > 1)
            passes = [(prefix + x, *counts) for x, *counts in outcome.passes]
            results.details.setdefault("passes", []).extend(passes)
        if outcome.sweep is not None:
            results.arrays[f"sweep/{name}"] = outcome.sweep
        if outcome.curve.size and needs_start(self.attacks[name]) and clean.any():
            results.add(self.subject, threat_model, name, "no_start", proportion(outcome.no_start))
        if outcome.curve.size and self.attacks[name].minimal and clean.any():
            curve = outcome.curve_queries, np.median(outcome.curve[clean], 0)
            results.arrays[f"curve/{name}"] = np.stack(curve)

    def _named(self, labels: np.ndarray) -> list[str]:
        return [name_of_class(label, self.class_names) for label in labels.tolist()]

    def sources(self) -> dict[str, np.ndarray]:
        """Where each image came from."""
        test = self.evaluation.test
        files = np.full(len(test), "") if test.files is None else test.files
        return {"index": np.asarray(test.indices), "file": files}

    def _add_gallery(self, results: Results, name: str) -> None:
        gallery, outcome = self.finished[name][0].tally.gallery, self.outcomes[name]
        assert gallery
        rows, answers = gallery["rows"], ("label", "clean_prediction", "prediction")
        columns = {x: column[rows].tolist() for x, column in self.sources().items()}
        columns |= {x: self._named(getattr(outcome, x)[rows]) for x in answers}
        columns["gain"] = gallery["gains"].tolist()
        results.details.setdefault("gallery", {})[name] = columns
        results.arrays[f"gallery/{name}"] = gallery["panels"]

    def join(self, name: str, kept: Examples, outputs: np.ndarray) -> Path:
        """An attack's file. `outputs` gives each class its number among the model's own."""
        columns = columns_of(self.outcomes[name]) | self.sources()
        if self.evaluation.targets is not None:
            columns["target"] = self.evaluation.targets
        for x in {"label", "clean_prediction", "prediction", "target"} & columns.keys():
            columns[x] = np.where(columns[x] == ABSTAIN, ABSTAIN, outputs[columns[x]])
        return kept.join({x.stage: x.rows for x in self.finished[name]}, columns)

    def predictions(self) -> dict[str, list[str]]:
        """Columns with a row for each image."""
        first = next(iter(self.outcomes.values()))
        columns = {x: [*map(str, column.tolist())] for x, column in self.sources().items()}
        columns |= {"label": self._named(first.label), "clean": self._named(first.clean_prediction)}
        if self.evaluation.targets is not None:
            columns["target"] = self._named(self.evaluation.targets)
        return columns | {name: self._named(x.prediction) for name, x in self.outcomes.items()}


def across_radii(summaries: Sequence[Summary]) -> list[Diagnostic]:
    """Find one model's attacks that do worse with a larger radius.

    An example within a smaller radius lies within the larger too. So where an attack does worse,
    each summary of that threat is given those at smaller radii, to count in its worst case.
    """
    by_kind: dict[tuple[str, str], dict[float, Summary]] = defaultdict(dict)
    for summary in summaries:
        kind = summary.threat.name, str(recorded(summary.threat) | {"eps": None})
        by_kind[kind][float(summary.threat.eps)] = summary  # type: ignore[arg-type]
    count, found = len(summaries[0].evaluation.test), []
    random = any(x[0].tally.luck for x in summaries[0].finished.values())
    for by_radius in by_kind.values():
        rising, falls = dict(sorted(by_radius.items())), []
        for name in dict.fromkeys(name for x in rising.values() for name in x.outcomes):
            ran = {radius: x.outcomes[name] for radius, x in rising.items() if name in x.outcomes}
            successes = {radius: int(x.success.sum()) for radius, x in ran.items()}
            falls += [x._within(name) for x in check_radii(successes, count, random)]
        if falls and not random:
            for radius, summary in rising.items():
                summary.smaller = [x for smaller, x in rising.items() if smaller < radius]
        found += falls
    return found
