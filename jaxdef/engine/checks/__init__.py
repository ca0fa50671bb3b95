"""What is looked at before a search: whether its figure could mean anything.

`run`, `judge` and `jaxdef evaluate` all come here. A certain fault is refused, and a likely one
is a warning that names its remedy.
"""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.defense import Verdict
from jaxdef.engine.checks import labels, outputs, pixels, purity
from jaxdef.engine.examiner import Examiner


def check_setup(
    examiner: Examiner, clean: Verdict, random: bool = False, ordered_names: Sequence[str] = ()
) -> list[str]:
    """`ordered_names` are the data's classes, if only their order ties them to the outputs."""
    truth, answers = np.asarray(examiner.goals.label), np.asarray(clean.label)
    notes = pixels.about_layout(examiner.defense, examiner.images.shape)
    notes += outputs.about_outputs(examiner, clean)
    notes += purity.about_function(examiner.defense, examiner.images.shape[1:])
    notes += purity.about_changed_answers(examiner, clean, random) if random else []
    classes = clean.scores.shape[1]
    cause = pixels.about_scaling(examiner, answers)
    cause = cause or labels.about_order(truth, answers, classes, ordered_names)
    cause = cause or labels.about_chance(truth, answers, classes, ordered_names)
    notes += cause or labels.about_count(truth, answers, classes, ordered_names)
    return notes + labels.about_one_class(truth)
