"""What is looked at before a search: whether its figure could mean anything.

`run`, `judge` and `jaxdef evaluate` all come here. The checks return diagnostics, and their caller
raises those that are refusals.
"""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.defense import Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics import images, labels, outputs, pixels, purity
from jaxdef.search.evaluator import Evaluator


def check_fit(
    evaluator: Evaluator, clean: Verdict, ordered_names: Sequence[str] = ()
) -> list[Diagnostic]:
    """The likeliest reason why the model does badly on these data, if it does."""
    answers = np.asarray(clean.label)
    seen = np.asarray(evaluator.goals.label), answers, clean.scores.shape[1], ordered_names
    causes = pixels.check_scaling(evaluator, clean) + labels.check_order(*seen)
    causes.sort(key=lambda x: x.facts["after"], reverse=True)  # The best mend comes first.
    causes += labels.check_chance(*seen) + labels.check_count(*seen)
    refusals = [x for x in causes if x.handling == "refused"]
    return (refusals or causes)[:1]


def check_setup(
    evaluator: Evaluator, clean: Verdict, random: bool = False, ordered_names: Sequence[str] = ()
) -> list[Diagnostic]:
    """`ordered_names` are the data's classes, if only their order ties them to the outputs."""
    truth = np.asarray(evaluator.goals.label)
    found = pixels.check_layout(evaluator.defense, evaluator.images.shape)
    found += images.check_identical(evaluator.images, truth)
    found += outputs.check_outputs(evaluator, clean)
    found += purity.check_function(evaluator, random)
    if random:
        found += purity.check_changed_answers(evaluator, clean, random)
    found += check_fit(evaluator, clean, ordered_names)
    return found + labels.check_one_class(truth)
