"""All the checks of a model and its data, which `run`, `judge` and `evaluate` make first."""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.diagnostics import images, labels, outputs, pixels, purity
from jaxdef.search.judge import Judge


def check_model_fits_data(judge: Judge, ordered_names: Sequence[str] = ()) -> list[Diagnostic]:
    """The likeliest reason why the model does badly on these data, if it does.

    A refusal comes before a warning, and then the remedy that gives the highest accuracy.
    """
    judge = judge.uncompressed
    truth, answers = np.asarray(judge.goals.label), np.asarray(judge.clean.label)
    classes = judge.clean.scores.shape[1]
    causes = pixels.check_normalisation(judge)
    causes += labels.check_order(truth, answers, classes, ordered_names)
    causes.sort(key=lambda cause: cause.facts["after"], reverse=True)
    causes += labels.check_chance(truth, answers, classes, ordered_names)
    causes += labels.check_class_count(truth, answers, classes, ordered_names)
    refusals = [cause for cause in causes if cause.handling == "refused"]
    return (refusals or causes)[:1]


def check_model_and_data(
    judge: Judge, random: bool = False, ordered_names: Sequence[str] = ()
) -> list[Diagnostic]:
    """Check the judge's model and clean images.

    Args:
        judge: The model, the images and their labels.
        random: Whether the model is known to be random. Finding that out costs queries, so it is
            left to the caller.
        ordered_names: The data's classes, if only their order ties them to the model's outputs.
    """
    judge = judge.uncompressed  # What compression does to the accuracy is no fault of the set-up.
    truth = np.asarray(judge.goals.label)
    found = pixels.check_channels_are_last(judge.defense, judge.images.shape)
    found += images.check_images_differ(judge.images, truth)
    found += outputs.check_scores_are_logits(judge)
    found += purity.check_model_is_pure(judge, random)
    if random:
        found += purity.check_answers_repeat(judge, random)
    found += check_model_fits_data(judge, ordered_names)
    return found + labels.check_several_classes(truth)
