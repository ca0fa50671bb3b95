"""A plain Python function that gives only labels or scores."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters.hosted import Host, Hosted, NoGradientError, on_host
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static

T = TypeVar("T")


class BlackBox(Hosted):
    """Any Python function of a NumPy batch of NHWC images in [0, 1], such as a remote service.

    It is shown only real queries, never padding, so the batch's size varies.

    Args:
        function: from float32 images of shape (count, height, width, channels) to its answers.
        num_classes: of the model.
        returns: what the function gives for each image: a label, logits or probabilities. A label
            of −1, or a row of NaN scores, is an abstention.
        version: a name that changes whenever the model does. Without it, `evaluate` reuses nothing.

    Example:
        >>> def service(batch):
        ...     return (batch.mean((1, 2, 3)) > 0.5).astype(int)
        >>> box = jaxdef.BlackBox(service, num_classes=2)
        >>> jaxdef.predict(box, np.ones((2, 8, 8, 1))).label.tolist()
        [1, 1]
    """

    function: Callable[[np.ndarray], ArrayLike] = static()
    num_classes: int = static()
    returns: Literal["labels", "logits", "probabilities"] = static(default="labels")
    version: str | None = static(default=None)
    _host: Host = dataclasses.field(
        default_factory=Host, init=False, repr=False, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        require_range(self, "num_classes", low=2)
        if self.returns not in ("labels", "logits", "probabilities"):
            raise InputError(f"returns is {self.returns!r}; use labels, logits or probabilities")

    def _scores(self, images: np.ndarray) -> np.ndarray:
        answer, count = np.asarray(self.function(images)), len(images)
        wanted = (count,) if self.returns == "labels" else (count, self.num_classes)
        if answer.shape != wanted:
            raise InputError(
                f"the function returned shape {answer.shape} for {count} images; return "
                f"{self.returns} of shape {wanted}, or change the BlackBox's `returns`"
            )
        if self.returns == "logits":
            return answer
        if self.returns == "probabilities":
            return np.log(np.maximum(answer.astype(np.float32), 1e-37))
        if not (known := np.isin(answer, np.arange(ABSTAIN, self.num_classes))).all():
            raise InputError(
                f"the function returned the label {answer[~known][0]}; return 0 to "
                f"{self.num_classes - 1}, or -1 to abstain"
            )
        chosen = answer[:, None] == np.arange(self.num_classes)
        return np.where(chosen.any(-1, keepdims=True), chosen, np.nan)

    def _answer(self, _: np.ndarray, images: np.ndarray) -> np.ndarray:
        images = images.reshape(-1, *images.shape[-3:])
        real = ~np.isnan(images).any((1, 2, 3))  # See `muted`.
        scores = np.full((len(images), self.num_classes), np.nan, np.float32)
        if real.any():
            scores[real] = self._scores(images[real])
        return scores

    def __call__(self, key: Array, images: Array) -> Verdict:
        @jax.custom_jvp
        def ask(key_data: Array, images: Array) -> Array:
            # The key keeps the compiler from merging two draws of a random function.
            shape = len(images), self.num_classes
            return on_host(self._host, self._answer, shape, key_data, images)

        @ask.defjvp
        def refuse(*_: Any) -> NoReturn:
            raise NoGradientError(
                "a BlackBox gives no gradients; use auto, a query attack, or a substitute"
            )

        scores = ask(jax.random.key_data(key), images)
        abstains = jnp.isnan(scores).any(-1)
        verdict = Verdict.from_logits(jnp.where(abstains[:, None], 0, scores))
        return verdict.gate(jnp.where(abstains, -1.0, 1.0))


class _Muted(Defense):
    box: BlackBox
    idle: Array

    def __getattr__(self, name: str) -> Any:
        """A user's defense may read the settings of the box that it holds."""
        return getattr(self.box, name)

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.box(key, jnp.where(self.idle, jnp.nan, images))


def muted(tree: T, idle: Array) -> T:
    """The tree, with black boxes that are asked nothing if `idle`.

    The mask sits at each box, because a transform before it could turn NaN back into pixels.
    """

    def is_box(node: Any) -> bool:
        return isinstance(node, BlackBox)

    if not any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box))):
        return tree
    return jax.tree.map(lambda x: _Muted(x, idle) if is_box(x) else x, tree, is_leaf=is_box)
