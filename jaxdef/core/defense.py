"""What is attacked: a defense, which is a pure function from images to a `Verdict`.

A plain classifier is a defense that never abstains. `Detector` and `Transform` are the two kinds of
part that `Guard` and `Preprocess` build other defenses from.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static

ABSTAIN = -1
"""The label of an abstention."""


def name_of_class(label: int, names: Sequence[str]) -> str:
    """A label as reports show it. A class named "rejected" is told from an abstention."""
    if label == ABSTAIN:
        return "rejected"
    name = names[label] if label < len(names) else str(label)
    return f"{name} (class {label})" if name.strip().lower() == "rejected" else name


class Verdict(NamedTuple):
    """A defense's answer for a batch of images.

    Args:
        label: (images,) a class, or `ABSTAIN`.
        scores: (images, classes) logits, which gradient and score-based attacks work on.
        margins: (images, gates) how far each gate is from abstaining; negative where it abstains.

    Example:
        >>> verdict = jaxdef.Verdict.from_logits(jnp.array([[0.0, 2.0], [1.0, 0.0]]))
        >>> verdict.gate(jnp.array([0.5, -0.5])).label.tolist()
        [1, -1]
    """

    label: Array
    scores: Array
    margins: Array

    @classmethod
    def from_logits(cls, logits: Array) -> Self:
        """The verdict of a classifier with no gate.

        Args:
            logits: (images, classes), or an output with a `logits` field.

        Returns:
            A verdict for the highest logit, which abstains only on a row with NaN.
        """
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
        # Abstain on NaN, which argmax would read as a class, and so as a successful attack.
        label = jnp.where(jnp.isnan(logits).any(-1), ABSTAIN, logits.argmax(-1))
        return cls(label.astype(jnp.int32), logits, jnp.zeros((len(logits), 0)))

    def gate(self, margin: Array) -> "Verdict":
        """Add a gate, which abstains wherever `margin` is negative or NaN.

        Args:
            margin: (images,). Keep it differentiable, so that an adaptive attack can aim past it.

        Returns:
            A verdict with one more column of margins.
        """
        if jnp.shape(margin) != self.label.shape:
            raise InputError(
                f"a gate or detector gave shape {jnp.shape(margin)} for {len(self.label)} images; "
                "return one number an image, of shape (images,)"
            )
        label = jnp.where(margin >= 0, self.label, ABSTAIN)
        return Verdict(label, self.scores, jnp.column_stack([self.margins, margin]))


class Defense(Pytree):
    """A pure function from a key and a batch of images to a `Verdict`, which may abstain.

    Subclass this and define `__call__(key, images)`. Images are float32 NHWC in [0, 1], and all
    randomness must come from the key. A subclass is a frozen dataclass and a pytree: its annotated
    fields are traced, unless they are marked `static()`.

    Start from `Verdict.from_logits` or another defense's verdict, and abstain through
    `Verdict.gate`. A *gate* is any test that can make the defense abstain. The smoother its margin,
    the better an adaptive attack can aim at it, and the more that attack's figure is worth.

    Example:
        >>> class Noisy(jaxdef.Defense):
        ...     inner: jaxdef.Defense
        ...     sigma: float
        ...     def __call__(self, key, images):
        ...         mine, theirs = jax.random.split(key)
        ...         noise = self.sigma * jax.random.normal(mine, images.shape)
        ...         return self.inner(theirs, images + noise)
        >>> jaxdef.predict(Noisy(model, 0.02), images).label.shape
        (16,)
    """

    _gates_on_softmax = False
    """Whether it abstains by the softmax of its scores, which must therefore be logits."""

    def __call__(self, key: Array, images: Array) -> Verdict:
        raise NotImplementedError

    def _label_of(self, key: Array, image: Array) -> Array:
        """The label of one image. A vote may override this, to skip members that cannot matter."""
        return self(key, image[None]).label[0]

    def _polled(self) -> Sequence[Any]:
        """The models whose scores it combines, if it takes a vote or a mean."""
        return ()


class Classifier(Defense):
    """A function and its weights as a defense, such as a Flax linen module.

    Args:
        apply: `apply(params, images) -> logits`, for NHWC images in [0, 1].
        params: Any pytree of arrays. New values cause no recompilation.

    Example:
        >>> apply = lambda weights, x: x.reshape(len(x), -1) @ weights
        >>> jaxdef.predict(jaxdef.Classifier(apply, jnp.ones((784, 10))), images).scores.shape
        (16, 10)
    """

    apply: Callable[[Any, Array], Array] = static()
    params: Any

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(self.apply(self.params, images))


def require_kind(part: object, kind: type) -> None:
    """Refuse a detector or a transform that is not an instance of its base class."""
    if not isinstance(part, kind):
        raise InputError(
            f"the {kind.__name__.lower()} is a {type(part).__name__}; subclass "
            f"jaxdef.{kind.__name__}, define __call__(self, key, images), and pass an instance"
        )


class Detector(Pytree):
    """A pure function that gives each image a score, higher if it looks adversarial.

    Subclass this and define `__call__(key, images)`, which returns shape (images,).
    `defenses.Guard` puts it in front of a model. For a detector that learns from examples, subclass
    `detectors.Method`.

    Example:
        >>> class Roughness(jaxdef.Detector):
        ...     def __call__(self, key, images):
        ...         return jnp.abs(jnp.diff(images, axis=1)).mean((1, 2, 3))
        >>> guard = jaxdef.defenses.Guard(model, Roughness(), threshold=0.2)
        >>> jaxdef.predict(guard, images).margins.shape
        (16, 1)
    """

    def __call__(self, key: Array, images: Array) -> Array:
        raise NotImplementedError


class Transform(Pytree):
    """A pure function from a key and a batch of images to a batch of images.

    Subclass this and define `__call__(key, images)`. `defenses.Preprocess` puts it in front of a
    model, and `jaxdef.train` takes it as `transform`.

    Example:
        >>> class Rounding(jaxdef.Transform):
        ...     levels: int
        ...     def __call__(self, key, images):
        ...         return jnp.round(images * (self.levels - 1)) / (self.levels - 1)
        >>> jaxdef.predict(jaxdef.defenses.Preprocess(Rounding(8), model), images).label.shape
        (16,)
    """

    def __call__(self, key: Array, images: Array) -> Array:
        raise NotImplementedError
