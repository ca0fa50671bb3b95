"""Every kind of diagnostic, with its handling and its wording. docs/checks.md lists the same.

A text is a format string over the diagnostic's counts and facts. The count `images` always means
all the images that the attack was given.
"""

from typing import Literal, NamedTuple


class Kind(NamedTuple):
    """One kind of diagnostic: its usual handling, and the sentences that describe it."""

    handling: Literal["corrected", "refused", "inconclusive", "warned"]
    """What is usually done. Evidence too weak for a refusal gives a warning of the same kind."""
    cause: str
    """What was found, and why it matters."""
    remedy: str = ""
    """What the user can do about it."""
    correction: str = ""
    """What jaxdef did about it, which is shown in the remedy's place if it was corrected."""
    allowable: bool = False
    """Whether a user may ask, by its name, for a figure that is otherwise not given."""


def _refused(cause: str, remedy: str) -> Kind:
    return Kind("refused", cause, remedy, allowable=True)


def _warned(cause: str, remedy: str) -> Kind:
    return Kind("warned", cause, remedy)


_CLASSES = "Pass --classes FILE, with the classes' names in the order of the model's outputs."
_RISE = "would raise clean accuracy from {before:.1%} to {after:.1%}"

# jaxdef can get the right figure.
_CORRECTED = {
    "probabilities": Kind(
        "corrected",
        "The model's outputs come from a softmax, a sigmoid or a tanh, whose gradient vanishes "
        "where the model is confident.",
        correction="The search ran on {searched}, and the original model judged the results.",
    ),
    "detached": Kind(
        "corrected",
        "A part of the model is hidden from its gradient by no_grad, detach or stop_gradient.",
        correction="The search differentiated through that part, and the original model judged "
        "the results.",
    ),
    "one-draw": Kind(
        "corrected",
        "The model is random, so a gradient from one draw would make it look too robust.",
        remedy="Use auto, or adaptive with more draws.",
        correction="Each gradient was averaged over {draws} draws.",
        allowable=True,
    ),
    "smaller-radius": Kind(
        "corrected",
        "Success falls as the radius grows: one attack broke {more} of {tried} images at "
        "{small:.3g} and {fewer} at {large:.3g}.",
        remedy="That attack is weak at the larger radius; try more steps, or another attack.",
        correction="The worst case at each radius also counts the examples from smaller radii.",
    ),
}

# The figure is known to be wrong.
_REFUSED = {
    "normalisation": _refused(
        "The model seems to want its pixels {form}: on {checked} images that raises clean "
        "accuracy from {before:.1%} to {after:.1%}.",
        "Pass --normalise {flag}, or in Python jaxdef.normalised(model, {arguments}). The radius "
        "is still measured on pixels in [0, 1].",
    ),
    "double-normalisation": _refused(
        "The model seems to normalise its pixels itself: on {checked} images, leaving them in "
        "[0, 1] raises clean accuracy from {before:.1%} to {after:.1%}.",
        "Leave out --normalise, or in Python jaxdef.normalised.",
    ),
    "numeric-classes": _refused(
        "The class folders are numbered in the order of their names as text, so that 10 comes "
        f"before 2. Reading the names as numbers {_RISE}.",
        "Pass --classes numeric.",
    ),
    "shifted-labels": _refused(
        f"{{change}} each label {_RISE}. One of the two counts from 1, or has a background class.",
        _CLASSES,
    ),
    "class-order": _refused(
        "The data and the model seem to order the classes differently: another numbering "
        f"{_RISE}, with label {{label}} as output {{output}}.{{mismatch}}",
        _CLASSES + "{order}",
    ),
    "unmatched-classes": _refused(
        "Clean accuracy is {accuracy:.1%}, which is near chance.{mismatch}",
        f"{_CLASSES} For ImageNet's ids, pass --classes imagenet.",
    ),
    "identical-images": _refused(
        "{alike} of {checked} images load as the very same picture, though their labels differ.",
        "Check how the files were saved and scaled, and that --data names the right ones.",
    ),
    "radius": _refused(
        "The radius {radius:g} is larger than the distance between any two images, at most "
        "{diameter:.3g}, so any image may be replaced by any other.",
        "The radius is measured on pixels in [0, 1]: for levels of 255, pass --eps {radius:g}/255.",
    ),
    "zero-gradient": _refused(
        "The model's gradient is zero or not finite on every image, so it is masked and a gradient "
        "attack has nothing to follow. Look for no_grad, detach, stop_gradient, rounding or a "
        "saturated step.",
        "Pass --attacks auto, which differentiates through such steps, and also uses queries.",
    ),
    "no-gradient": Kind(
        "refused",
        "The model cannot be differentiated ({cause}).",
        "Pass --attacks auto, or use adaptive or a query attack.",
    ),
    "no-scores": Kind(
        "refused",
        "{attack} needs scores and the model gives only labels.",
        "Pass --attacks auto, or use adba or ttba.",
    ),
    "nan-scores": Kind(
        "refused",
        "The model returns NaN for {broken} of {checked} clean images.",
        "Check its weights, and how it wants its pixels (--normalise).",
    ),
    "double-softmax": _refused(
        "The model returns probabilities, and Threshold takes their softmax again, so it "
        "understates the model's confidence and rejects too much.",
        "Give Threshold the model's logits, or the logarithms of its probabilities.",
    ),
    "blind-scores": _refused(
        "The model's scores carry no more than its label, so a score-based attack has nothing to "
        "follow.",
        "Pass --attacks auto, or use adba or ttba, which need only labels.",
    ),
    "mixed-batch": _refused(
        "The model's answer for an image depends on the rest of its batch, as with BatchNorm in "
        "training mode, or a mean, minimum or maximum over the whole batch.",
        "Take such statistics for each image alone, and call .eval() before tracing a module, or "
        "set use_running_average=True in Flax. If the model is a function of one image that also "
        "accepts batches, pass jax.vmap(function).",
    ),
    "frozen-draw": _refused(
        "The model computes something else each time that it is traced, as when it draws from "
        "NumPy's generator. Each compiled program freezes one draw, so the attack and the judge "
        "see different models.",
        "Write a jaxdef.Defense that draws from its key.",
    ),
    "quota": _refused(
        "Asked again, the model refused {changed} of {checked} clean images that it had answered. "
        "It has run out of quota, or refuses repeats, and refusals would count as failed attacks.",
        "Lift that limit, and use a new --out.",
    ),
}

# The attack was shown to be too weak for its figure to count as robust accuracy.
_INCONCLUSIVE = {
    "weak-attack": Kind(
        "inconclusive",
        "The attack found only {found} of {planted} breaks that were planted in this model, so it "
        "may miss real ones too.",
        "Use auto, with more steps or draws if need be, or write an attack for this defense.",
        allowable=True,
    ),
    "late-breaks": Kind(
        "inconclusive",
        "{left} images are left after {budget:,} queries, which were too few: {sign}.",
        "Raise --queries.",
        allowable=True,
    ),
    "labels-only": Kind(
        "inconclusive",
        "The attack had only labels, with which it misses many breaks in {threat}, so some of the "
        "{left} images that it left may be breakable.",
        "Give it the model's scores or gradients.",
        allowable=True,
    ),
}

# It cannot be known whether the figure is wrong.
_WARNED = {
    "near-chance": _warned(
        "Clean accuracy is {accuracy:.1%}, which is near chance, so most images count as broken "
        "before any attack.{mismatch}",
        "Check that the weights were loaded, that the classes are in the model's order "
        "(--classes), and how the model wants its pixels (--normalise).",
    ),
    "class-count": _warned(
        "The data have {classes} and the model has {outputs} outputs. The classes were taken for "
        "its first outputs, in order.",
        _CLASSES,
    ),
    "constant-answer": _warned(
        "The model gives class {label} for all {checked} clean images, whatever their label.",
        "Check its weights, and how it wants its pixels (--normalise).",
    ),
    "abstains": _warned(
        "The model abstains on {abstained} of {checked} clean images, so few attacks can succeed.",
        "Check its thresholds, and a service's quota.",
    ),
    "one-class": _warned(
        "All {checked} images have the label {label}, so the figures describe that class alone.",
        "If they are of several classes, give each a folder, or pass --labels.",
    ),
    "channels-first": _warned(
        "The images of shape {shape} seem to have their channels first.",
        "Pass them as NHWC, as images.permute(0, 2, 3, 1) or np.moveaxis(images, 1, -1) gives. "
        "Square and RayS rely on that layout.",
    ),
    "whole-range": _warned(
        "The radius {radius:g} lets every pixel take any value.",
        "If levels of 255 were meant, pass --eps {radius:g}/255.",
    ),
    "label-scores": _warned(
        "The model's scores carry no more than its label, so attacks that use scores or gradients "
        "have nothing to follow.",
        "Return the logits if you can. The attacks auto, adba and ttba work with labels alone.",
    ),
    "dropout": _warned(
        "{module} applies dropout even in evaluation mode, so it is attacked as a random defense.",
        "If that is not meant, pass training=self.training to F.dropout, and check any train() "
        "method of its own.",
    ),
    "changed-answers": _warned(
        "Asked again, the model gave another answer for {changed} of {checked} clean images.",
        "It keeps state, has changed, or is random on some images, so the figure may not hold.",
    ),
    "own-threat": _warned("{threat}'s {fault}.", "See jaxdef.testing.check_threat."),
    "own-geometry": _warned(
        "{attack} searches {geometry}, and reaches {threat} only by projection, so the model may "
        "look more robust than it is.",
        "Use an attack that is written for this threat, or PGD or APGD if there are gradients.",
    ),
    "masked-gradient": _warned(
        "The gradient was zero or not finite at every step for {flat} of {images} images, so it "
        "is masked.",
        "Try auto, or a query attack such as square or adba.",
    ),
    "flat-at-clean": _warned(
        "The gradient is zero at {flat} of {checked} clean images, so it is masked.",
        "For those the figure rests on {instead}.",
    ),
    "infinite-gradient": _warned(
        "The gradient is not finite at {broken} of {checked} clean images, which weakens every "
        "gradient attack.",
        "Look for a square root, logarithm or division at zero.",
    ),
    "queries-only": _warned(
        "The model cannot be differentiated ({cause}), so the figure rests on query attacks, "
        "which are weaker.",
        "Replace that step, or give Adaptive a surrogate.",
    ),
    "noisy-queries": _warned(
        "The defense is random and gives no gradient. Query attacks spend much of their budget on "
        "its noise, so more queries may break more.",
        "Also try examples that are transferred from a substitute model.",
    ),
    "chance-success": _warned(
        "The model is random, and {attack} believes every answer. One chance success can stop its "
        "progress, so the model may look more robust than it is.",
        "Also use auto, drift or score-drift.",
    ),
    "ignored-gate": _warned(
        "The defense rejected the examples for {rejected} of {images} images, and this attack "
        "does not aim past its gates.",
        "An attacker who also tries to avoid rejection may succeed more often; use auto or "
        "adaptive.",
    ),
    "nan-gate": _warned(
        "A detector or gate gave NaN on some examples, and those count as rejected.",
        "If the deployed defense would accept them, make it give every image a score.",
    ),
    "vanished": _warned(
        "{vanished} of {breaks} breaks that the search saw were gone when they were judged, and "
        "count as failures. The model is random, if only near its boundary, or keeps state, so "
        "it may look more robust than it is.",
        "Also try examples that are transferred from a substitute model.",
    ),
    "no-start": _warned(
        "No start was found for {missing} of {images} images: no query met the goal at any "
        "distance.",
        "Allow more queries, or supply images of other classes.",
    ),
    "stalled": _warned(
        "The search stalled among abstentions for {stalled} of {images} images: over a third of "
        "its queries were refused, and the later half made no progress. That is not robustness.",
        "Also try another query attack, a substitute, or adaptive.",
    ),
    "no-example": _warned(
        "No example was found for {missing} of {images} images.",
        "They count as correct at every radius, so the curve of accuracy against radius may be too "
        "high.",
    ),
    "query-gain": _warned(
        "Query attacks broke {gained} of the images that gradient attacks could not.",
        "The gradient may be misleading, and a better attack may break more.",
    ),
    "unbounded": _warned(
        "With no bound on the change, the first attack still failed on {failed} of {tried} images.",
        "Any image of another class would succeed, so the attack is weak.",
    ),
}

KINDS = _CORRECTED | _REFUSED | _INCONCLUSIVE | _WARNED
INCONCLUSIVE_KINDS = frozenset(_INCONCLUSIVE)
