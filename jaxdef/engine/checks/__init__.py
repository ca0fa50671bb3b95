"""What is looked at before a search: whether its figure could mean anything.

`run`, `judge` and `jaxdef evaluate` all come here. The checks return diagnostics, and their caller
raises those that are refusals.
"""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.defense import Verdict
from jaxdef.diagnostics import Diagnostic, labels
from jaxdef.engine.checks import images, outputs, pixels, purity
from jaxdef.engine.evaluator import Evaluator


def check_fit(
    evaluator: Evaluator, clean: Verdict, ordered_names: Sequence[str] = ()
) -> list[Diagnostic]:
    """The likeliest reason why the model does badly on these data, if it does."""
    answers = np.asarray(clean.label)
    seen = np.asarray(evaluator.goals.label), answers, clean.scores.shape[1], ordered_names
    causes = pixels.about_scaling(evaluator, clean) + labels.about_order(*seen)
    causes.sort(key=lambda x: x.facts["after"], reverse=True)  # The best mend comes first.
    causes += labels.about_chance(*seen) + labels.about_count(*seen)
    refusals = [x for x in causes if x.handling == "refused"]
    return (refusals or causes)[:1]


def check_setup(
    evaluator: Evaluator, clean: Verdict, random: bool = False, ordered_names: Sequence[str] = ()
) -> list[Diagnostic]:
    """`ordered_names` are the data's classes, if only their order ties them to the outputs."""
    truth = np.asarray(evaluator.goals.label)
    found = pixels.about_layout(evaluator.defense, evaluator.images.shape)
    found += images.about_identical(evaluator.images, truth)
    found += outputs.about_outputs(evaluator, clean)
    found += purity.about_function(evaluator, random)
    if random:
        found += purity.about_changed_answers(evaluator, clean, random)
    found += check_fit(evaluator, clean, ordered_names)
    return found + labels.about_one_class(truth)
