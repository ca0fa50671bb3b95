"""What is attacked: a pure function from images to labels, which may abstain."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static

ABSTAIN = -1


def name_of_class(label: int, names: Sequence[str]) -> str:
    """Only an abstention is ever called just "rejected"."""
    if label == ABSTAIN:
        return "rejected"
    name = names[label] if label < len(names) else str(label)
    return f"{name} (class {label})" if name.strip().lower() == "rejected" else name


class Verdict(NamedTuple):
    """A defense's answer for a batch of images."""

    label: Array
    """(images,) a class, or `ABSTAIN`."""
    scores: Array
    """(images, classes) logits, which gradient and score attacks work on."""
    margins: Array
    """(images, gates) how far each gate is from abstaining; negative where it abstains."""

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        """The verdict of a classifier with no gate. An output's `logits` field is read."""
        logits = getattr(logits, "logits", logits)
        if not hasattr(logits, "shape"):
            raise InputError(f"the model returned a {type(logits).__name__}; return logits alone")
        if logits.shape[1:] in ((), (1,)) and logits.ndim:
            raise InputError(
                "the model returned one number an image. If that is the logit z of class 1, return "
                "[0, z], by stacking zeros beside it; if a probability, take its logit first; if "
                "a label, wrap the model in jaxdef.BlackBox"
            )
        if jnp.ndim(logits) != 2 or logits.shape[1] < 2:
            raise InputError(
                f"the model returned shape {jnp.shape(logits)}; "
                "return logits of shape (images, classes), with two classes or more"
            )
        logits = logits.astype(jnp.float32)
        # argmax would read NaN as a class, and so as a successful attack.
        label = jnp.where(jnp.isnan(logits).any(-1), ABSTAIN, logits.argmax(-1))
        return cls(label.astype(jnp.int32), logits, jnp.zeros((len(logits), 0)))

    def gate(self, margin: Array) -> "Verdict":
        """Add a gate, which abstains wherever `margin` is negative."""
        if jnp.shape(margin) != self.label.shape:
            raise InputError(
                f"a gate or detector gave shape {jnp.shape(margin)} for {len(self.label)} images; "
                "return one number an image, of shape (images,)"
            )
        label = jnp.where(margin >= 0, self.label, ABSTAIN)
        return Verdict(label, self.scores, jnp.column_stack([self.margins, margin]))


class Defense(Pytree):
    """Subclass this and define `__call__`. Images are float32 NHWC in [0, 1]."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        raise NotImplementedError


class Classifier(Defense):
    """`apply(params, images) -> logits` as a defense. New `params` cause no recompilation."""

    apply: Callable[[Any, Array], Array] = static()
    params: Any

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(self.apply(self.params, images))


def require_kind(part: object, kind: type) -> None:
    if not isinstance(part, kind):
        raise InputError(
            f"the {kind.__name__.lower()} is a {type(part).__name__}; subclass "
            f"jaxdef.{kind.__name__}, define __call__(self, key, images), and pass an instance"
        )


class Detector(Pytree):
    """Subclass this and define `__call__`: one score an image, higher if adversarial."""

    def __call__(self, key: Array, images: Array) -> Array:
        raise NotImplementedError


class Transform(Pytree):
    """Subclass this and define `__call__`: a batch of images in, a batch of images out."""

    def __call__(self, key: Array, images: Array) -> Array:
        raise NotImplementedError
