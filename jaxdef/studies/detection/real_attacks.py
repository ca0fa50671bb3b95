"""Attacks that no detector has learnt from: Table 4's TAIG and CG-Attack, and newer ones."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import numpy as np

from jaxdef.attacks import ADBA, BSR, CGAttack, Square
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.metrics import proportion
from jaxdef.core.threats import Linf, Threat
from jaxdef.data import Split
from jaxdef.detectors.triples import triples_from
from jaxdef.engine import run as engine
from jaxdef.search.judge import Judge
from jaxdef.search.predict import Stream
from jaxdef.search.problem import make_goals
from jaxdef.search.settings import Settings
from jaxdef.studies.detection.protocol import Examples
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import NORMAL_SOURCES
from jaxdef.studies.placeholders import AUTOENCODER_ARCH, placeholder_images, placeholder_triples
from jaxdef.studies.stage import TRAINING_STEP, Passes, Stage, passes_of
from jaxdef.training.flow import train_flow, untrained_flow


def _fooled(
    victim: Defense,
    images: np.ndarray,
    labels: np.ndarray,
    examples: np.ndarray,
    threat: Threat,
    classes: int,
) -> np.ndarray:
    """Which transferred examples fool the victim, under the draws that chose its correct images."""
    judge = Judge(victim, images, make_goals(labels, None, len(labels), classes), Settings())
    return np.asarray(judge.goals.achieved(judge.transferred(examples, threat, Stream.CLEAN).label))


def _transferred(name: str, attack: Attack, scorer: Scorer, test: Split) -> np.ndarray:
    """Make examples on the attacker's second network, and add how many fool the victim."""
    protocol, study = scorer.protocol, scorer.protocol.study
    source, threat = study._network("nt-second"), Linf(protocol.preset.radius)
    stage = Stage(
        f"examples-{name}",
        partial(
            engine.craft,
            attack,
            source,
            test.pixels,
            test.labels,
            threat,
            eight_bit=True,
            seed=study.seed,
            precision="float32",
        ),
        cost=[Passes(source, len(test) * passes_of(attack))],
        placeholder=partial(placeholder_images, len(test)),
    )
    examples = study._perform(stage, remember=True)
    stage = Stage(
        f"success-{name}",
        partial(
            _fooled,
            study.victim,
            test.pixels,
            test.labels,
            examples,
            threat,
            study.data.num_classes,
        ),
        cost=[Passes(study.victim, len(test))],
        placeholder=partial(np.ones, len(test), bool),
    )
    scorer.results.add("victim", "pure", name, "success_rate", proportion(study._perform(stage)))
    return examples


def _queried(name: str, attack: Attack, scorer: Scorer, test: Split) -> np.ndarray:
    """Make examples by querying the victim, and add the success rate and the query counts."""
    study, results = scorer.protocol.study, scorer.results
    threat, count = Linf(study.preset.radius), len(test)
    stage = Stage(
        f"examples-{name}",
        partial(
            engine.run,
            attack,
            study.victim,
            test.pixels,
            test.labels,
            threat,
            eight_bit=True,
            seed=study.seed,
            precision="float32",
        ),
        cost=[Passes(study.victim, count * passes_of(attack))],
        placeholder=lambda: SimpleNamespace(
            success=np.ones(count, bool), queries=np.zeros(count), x_adv=placeholder_images(count)
        ),
    )
    found = study._perform(stage, remember=True)
    results.add("victim", attack.threat_model, name, "success_rate", proportion(found.success))
    counts = {"mean": float(found.queries.mean()), "median": float(np.median(found.queries))}
    results.details.setdefault("queries", {})[name] = counts
    return found.x_adv


def _cg(scorer: Scorer, test: Split) -> np.ndarray:
    """Run CG-Attack with an untrained flow, as a control, and then with a trained one."""
    study, preset = scorer.protocol.study, scorer.protocol.preset
    steps, width = preset.flow_steps, preset.flow_width
    flow = untrained_flow(study.data.image_shape, steps, width, study.seed)
    _queried("cg-untrained", CGAttack(flow=flow, queries=preset.queries), scorer, test)

    sources, images = [study._network(name) for name in NORMAL_SOURCES], study._side
    passes = len(images) * preset.flow_recipe.epochs * TRAINING_STEP
    stage = Stage(
        "train-flow",
        partial(
            train_flow,
            sources,
            images.pixels,
            images.labels,
            Linf(preset.radius),
            preset.flow_recipe,
            steps=steps,
            width=width,
            seed=study.seed,
        ),
        cost=[Passes(model, passes) for model in (*sources, AUTOENCODER_ARCH)],
        placeholder=lambda: flow,
    )
    trained = study._perform(stage, remember=True)
    return _queried("cg", CGAttack(flow=trained, queries=preset.queries), scorer, test)


def _detect(
    scorer: Scorer, threat_model: str, attack: str, make: Callable[[Scorer, Split], np.ndarray]
) -> None:
    """Score the examples that `make` gives, with each method's best detector."""
    protocol, study, preset = scorer.protocol, scorer.protocol.study, scorer.protocol.preset
    chosen = scorer.chosen_features()
    calibration = protocol.of_clean("main-chosen", chosen, "calibration")
    test = protocol.splits["test"][: preset.real_images]
    noise = preset.noise(attack, Linf(preset.radius))
    stage = Stage(
        f"triples-{attack}",
        partial(
            triples_from,
            study.victim,
            test.pixels,
            test.labels,
            make(scorer, test),
            study.seed,
            noise,
        ),
        cost=[Passes(study.victim, 3 * len(test))],
        placeholder=partial(placeholder_triples, len(test)),
    )
    triples = study._perform(stage)
    if not len(triples.source):
        scorer.results.warnings.append(f"No {attack} example fooled the victim.")
        return
    examples = Examples.joining(attack, "test", [(attack, triples)])
    measured = protocol.measure("main-chosen", chosen, examples)
    for name, fitted in scorer.fitted.items():
        best = fitted.heads[fitted.best]
        scorer.add_one((name, threat_model, attack), best, measured[name], calibration[name])


def run(scorer: Scorer) -> None:
    """The `real-attacks` analysis: TAIG, which transfers, and CG-Attack, which queries."""
    _detect(scorer, "pure", "taig", partial(_transferred, "taig", scorer.protocol.preset.taig))
    _detect(scorer, "score-based", "cg", _cg)


def run_newer(scorer: Scorer) -> None:
    """The `newer-attacks` analysis: BSR, Square and ADBA."""
    queries = scorer.protocol.preset.queries
    _detect(scorer, "pure", "bsr", partial(_transferred, "bsr", BSR()))
    for name, attack in {"square": Square(queries=queries), "adba": ADBA(queries=queries)}.items():
        _detect(scorer, attack.threat_model, name, partial(_queried, name, attack))
