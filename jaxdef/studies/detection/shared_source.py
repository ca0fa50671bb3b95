"""The authors' code's own case, in which the online extractor is the attacker's source too."""

from jaxdef.defenses import Ensemble
from jaxdef.detectors.layers import model_of
from jaxdef.studies.detection.gains import control_of
from jaxdef.studies.detection.scoring import Scorer
from jaxdef.studies.detection.study import Sources


def run(scorer: Scorer) -> None:
    """These two settings stay out of every mean."""
    protocol, study = scorer.protocol, scorer.protocol.study
    if not study._knows_the_classes(model := model_of(study.extractor)):
        note = "The extractor does not know these classes, so no examples are made on it."
        scorer.results.warnings.append(note)
        return
    ensemble = Ensemble([study._network("nt-second"), model])
    settings = {
        "sm-extractor": Sources({"extractor": model}),
        "em-extractor": Sources({"nt-second+extractor": ensemble}, "pgd-linf"),
    }
    chosen, tests = {name: x.features for name, x in scorer.fitted.items()}, {}
    for setting, sources in settings.items():
        examples = protocol.craft(f"test-{setting}", "test", sources, protocol.attacks_on(sources))
        if len(examples.attack):
            tests[setting] = protocol.measure("main-chosen", chosen, examples)
    areas = {
        name: scorer.areas(
            name, "shared_source_auc", x.heads, {s: y[name] for s, y in tests.items()}, apart=True
        )
        for name, x in scorer.fitted.items()
        if tests
    }
    methods = {name: x.method for name, x in scorer.fitted.items()}
    for name, own in areas.items():
        if control := control_of(name, methods):
            for setting in own:
                gain = own[setting] - areas[control][setting]
                scorer.difference((name, setting, "all", "setting_gain_over_control"), gain)
