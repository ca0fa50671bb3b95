"""The row `guarded-anchor`, which is our own design and not in the paper."""

import numpy as np

from jaxdef.core.defense import Defense
from jaxdef.defenses import GuardedAnchor, Preprocess, RandomNoise
from jaxdef.defenses.guarded_anchor import LEAD_SHARE, train_parts
from jaxdef.studies.study import Study


def _thresholds(
    defense: GuardedAnchor, images: np.ndarray, alarms: float, doubt: float
) -> tuple[float, list[float]]:
    fitted = defense.calibrated(images, alarms, doubt)
    return fitted.least_lead, list(fitted.thresholds)


def guard_with_anchor(study: Study, model: Defense, seed: int) -> GuardedAnchor:
    """A guarded anchor around `model`, with weights from `seed` and the study's largest radius."""
    preset = study.preset
    design = preset.fgsm_radius, preset.anchor_arch or preset.arch, preset.anchor_recipe
    anchor, detectors = train_parts(study.fit, len(study.train), *design, seed)
    defense = GuardedAnchor(model, anchor, detectors, lead_radius=LEAD_SHARE * preset.fgsm_radius)
    if study._plan:  # The placeholder must be random too, to be given the same attacks.
        return defense.replace(anchor=Preprocess(RandomNoise(), anchor))
    # This is a stage, since a GPU's last bits differ between runs, and every later stage's key
    # would differ with them. The thresholds do not depend on the model, so it is left out.
    given = defense.replace(model=anchor), study.held_out.pixels
    shares = preset.anchor_alarms, preset.anchor_doubt
    least_lead, thresholds = study.cached("anchor-thresholds", _thresholds, *given, *shares)
    return defense.replace(least_lead=least_lead, thresholds=thresholds)


def guarded_anchor(study: Study) -> GuardedAnchor:
    """The row. Its weights follow from the recorded seed, so it is marked and cannot be saved."""
    return guard_with_anchor(study, study.victim, study.seed).replace(_from_study=True)
