"""Attacks that no detector has learnt from: Table 4's TAIG and CG-Attack, and newer ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxdef.attacks import ADBA, BSR, CGAttack, Square
from jaxdef.core.attack import Attack
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Linf
from jaxdef.data import Split
from jaxdef.detectors.triples import triples_from
from jaxdef.engine import run as engine
from jaxdef.search.predict import predict
from jaxdef.studies.detection.protocol import Examples
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import NORMAL_SOURCES, DetectionStudy
from jaxdef.training.flow import train_flow, untrained_flow


def _transferred(name: str, attack: Attack, scorer: Scorer, test: Split) -> np.ndarray:
    study, threat = scorer.protocol.study, Linf(scorer.protocol.preset.radius)
    inputs = engine.craft, attack, study._network("nt-second"), test.pixels, test.labels, threat
    examples = study.cached(f"examples-{name}", *inputs, eight_bit=True, seed=study.seed)
    fooled = predict(study.victim, examples).label != test.labels
    scorer.results.add("victim", "pure", name, "success_rate", proportion(fooled))
    return examples


def _queried(name: str, attack: Attack, scorer: Scorer, test: Split) -> np.ndarray:
    study, results, threat = (
        scorer.protocol.study,
        scorer.results,
        Linf(scorer.protocol.preset.radius),
    )
    inputs = engine.run, attack, study.victim, test.pixels, test.labels, threat
    found = study.cached(f"examples-{name}", *inputs, eight_bit=True, seed=study.seed)
    results.add("victim", attack.threat_model, name, "success_rate", proportion(found.success))
    counts = {"mean": float(found.queries.mean()), "median": float(np.median(found.queries))}
    results.details.setdefault("queries", {})[name] = counts
    return found.x_adv


def trained_flow(study: DetectionStudy) -> Any:
    preset, images, sources = study.preset, study._side, [*map(study._network, NORMAL_SOURCES)]
    inputs = sources, images.pixels, images.labels, Linf(preset.radius), preset.flow_recipe
    sizes = {"steps": preset.flow_steps, "width": preset.flow_width, "seed": study.seed}
    return study.cached("train-flow", train_flow, *inputs, **sizes)


def _cg(scorer: Scorer, test: Split) -> np.ndarray:
    study, preset = scorer.protocol.study, scorer.protocol.preset
    untrained = untrained_flow(
        study.data.image_shape, preset.flow_steps, preset.flow_width, study.seed
    )
    _queried("cg-untrained", CGAttack(flow=untrained, queries=preset.queries), scorer, test)
    return _queried("cg", CGAttack(flow=trained_flow(study), queries=preset.queries), scorer, test)


def _detect(
    scorer: Scorer, threat_model: str, attack: str, make: Callable[[Scorer, Split], np.ndarray]
) -> None:
    """Each method enters the detector that did best on validation images."""
    protocol, chosen = scorer.protocol, {name: x.features for name, x in scorer.fitted.items()}
    calibration, preset = protocol.of_clean("main-chosen", chosen, "calibration"), protocol.preset
    test, noise = (
        protocol.splits["test"][: preset.real_images],
        preset.noise(attack, Linf(preset.radius)),
    )
    inputs = protocol.study.victim, test.pixels, test.labels, make(scorer, test)
    if not len((triples := triples_from(*inputs, protocol.seed, noise)).source):
        scorer.results.warnings.append(f"No {attack} example fooled the victim.")
        return
    examples = Examples.joining(attack, "test", [(attack, triples)])
    measured = protocol.measure("main-chosen", chosen, examples)
    for name, x in scorer.fitted.items():
        scorer.one((name, threat_model, attack), x.heads[x.best], measured[name], calibration[name])


def run(scorer: Scorer) -> None:
    _detect(scorer, "pure", "taig", partial(_transferred, "taig", scorer.protocol.preset.taig))
    _detect(scorer, "score-based", "cg", _cg)


def run_newer(scorer: Scorer) -> None:
    queries = scorer.protocol.preset.queries
    _detect(scorer, "pure", "bsr", partial(_transferred, "bsr", BSR()))
    for name, attack in {"square": Square(queries=queries), "adba": ADBA(queries=queries)}.items():
        _detect(scorer, attack.threat_model, name, partial(_queried, name, attack))
