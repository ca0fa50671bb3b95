"""Table 4: the detectors against TAIG, which transfers, and CG-Attack, which queries."""

import numpy as np

from jaxdef.attacks import CGAttack
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Linf
from jaxdef.detectors.triples import Triples, triples_from
from jaxdef.engine import run as engine
from jaxdef.engine.predict import predict
from jaxdef.studies.detection.bench import Examples
from jaxdef.studies.detection.fitting import Fitted
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.transfer.flow import train_flow, untrained_flow

_SURROGATES = ("nt-first", "nt-second")


def _taig(scorer: Scorer) -> Triples:
    bench, preset = scorer.bench, scorer.bench.preset
    test, victim = bench.splits["test"][: preset.real_images], bench.zoo.network("victim")
    inputs = (
        preset.taig,
        bench.zoo.network(_SURROGATES[1]),
        test.pixels,
        test.labels,
        Linf(preset.radius),
    )
    examples = bench.stages.run(
        "examples-taig", engine.craft, *inputs, eight_bit=True, seed=bench.seed
    )
    fooled = predict(victim, examples).label != test.labels
    scorer.results.add("victim", "pure", "taig", "success_rate", proportion(fooled))
    return triples_from(victim, test.pixels, test.labels, examples, bench.seed)


def _cg(scorer: Scorer) -> Triples:
    bench, zoo, preset, seed = (
        scorer.bench,
        scorer.bench.zoo,
        scorer.bench.preset,
        scorer.bench.seed,
    )
    test, victim = bench.splits["test"][: preset.real_images], zoo.network("victim")
    threat, sizes = Linf(preset.radius), {"steps": preset.flow_steps, "width": preset.flow_width}
    lessons = [zoo.network(x) for x in _SURROGATES], zoo.side.pixels, zoo.side.labels, threat
    flows = {
        "cg-untrained": untrained_flow(zoo.data.image_shape, **sizes, seed=seed),
        "cg": zoo.once("flow", train_flow, *lessons, preset.flow_recipe, **sizes, seed=seed),
    }
    for name, flow in flows.items():
        inputs = (
            CGAttack(flow=flow, queries=preset.queries),
            victim,
            test.pixels,
            test.labels,
            threat,
        )
        outcome = bench.stages.run(
            f"examples-{name}", engine.run, *inputs, eight_bit=True, seed=seed
        )
        scorer.results.add("victim", "boundary", name, "success_rate", proportion(outcome.success))
        scorer.results.details.setdefault("queries", {})[name] = {
            "mean": float(outcome.queries.mean()),
            "median": float(np.median(outcome.queries)),
        }
    return triples_from(victim, test.pixels, test.labels, outcome.x_adv, seed)


def run(fitted: dict[str, Fitted], scorer: Scorer) -> None:
    """Each method enters the detector that did best on validation images."""
    bench, chosen = scorer.bench, {subject: x.features for subject, x in fitted.items()}
    calibration = bench.of_clean("main-chosen", chosen, "calibration")
    for threat_model, attack, make in (("pure", "taig", _taig), ("boundary", "cg", _cg)):
        if not len((triples := make(scorer)).source):
            scorer.results.warnings.append(f"No {attack} example fooled the victim.")
            continue
        exams = bench.measure(
            "main-chosen", chosen, Examples.joining(attack, "test", [(attack, triples)])
        )
        for subject, detectors in fitted.items():
            head = detectors.heads[detectors.best]
            scorer.one((subject, threat_model, attack), head, exams[subject], calibration[subject])
