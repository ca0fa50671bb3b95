"""The `shared-source` analysis: the online extractor is also the attacker's source.

That is the case in the authors' code. The main comparison gives the extractor a network of its own.
"""

from jaxdef.defenses import Ensemble
from jaxdef.detectors.layers import model_of
from jaxdef.studies.detection.gains import control_of
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import Sources


def run(scorer: Scorer) -> None:
    """Test the detectors on examples from the extractor, alone and in an ensemble.

    These two settings stay out of every mean.
    """
    protocol, study = scorer.protocol, scorer.protocol.study
    model = model_of(study.extractor)
    if not study._knows_the_classes(model):
        note = "The extractor does not know these classes, so no examples are made on it."
        scorer.results.warnings.append(note)
        return
    ensemble = Ensemble([study._network("nt-second"), model])
    settings = {
        "sm-extractor": Sources({"extractor": model}),
        "em-extractor": Sources({"nt-second+extractor": ensemble}, "pgd-linf"),
    }
    chosen = scorer.chosen_features()
    tests = {}
    for setting, sources in settings.items():
        examples = protocol.craft(f"test-{setting}", "test", sources, protocol.attacks_on(sources))
        if len(examples.attack):
            tests[setting] = protocol.measure("main-chosen", chosen, examples)
    if not tests:
        return
    areas = {}
    for name, fitted in scorer.fitted.items():
        own_tests = {setting: measured[name] for setting, measured in tests.items()}
        areas[name] = scorer.add_areas(
            name, "shared_source_auc", fitted.heads, own_tests, with_mean=False
        )
    methods = {name: x.method for name, x in scorer.fitted.items()}
    for name, own in areas.items():
        if control := control_of(name, methods):
            for setting in own:
                gain = own[setting] - areas[control][setting]
                scorer.add_difference((name, setting, "all", "setting_gain_over_control"), gain)
