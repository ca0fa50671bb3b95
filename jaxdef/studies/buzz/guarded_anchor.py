"""The row `guarded-anchor`, which is our own design and not in the paper."""

from jaxdef.core.defense import Defense
from jaxdef.defenses import GuardedAnchor, Preprocess, RandomNoise
from jaxdef.defenses.guarded_anchor import train_parts
from jaxdef.studies.study import Study


def guard_with_anchor(study: Study, model: Defense, seed: int) -> GuardedAnchor:
    """A guarded anchor around `model`, with weights from `seed` and the study's largest radius."""
    preset = study.preset
    design = preset.fgsm_radius, preset.arch, preset.anchor_recipe
    anchor, detectors = train_parts(study.fit, len(study.train), *design, seed)
    if study._plan:  # The placeholder must be random too, to be given the same attacks.
        return GuardedAnchor(model, Preprocess(RandomNoise(), anchor), detectors)
    defense = GuardedAnchor(model, anchor, detectors)
    return defense.calibrated(study.held_out.pixels, preset.anchor_alarms, preset.anchor_doubt)


def guarded_anchor(study: Study) -> GuardedAnchor:
    """The row. Its weights follow from the recorded seed, so it is marked and cannot be saved."""
    return guard_with_anchor(study, study.victim, study.seed).replace(_from_study=True)
