"""`BlackBox`: a plain Python function, which gives only labels or scores, as a defense."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters.hosted import Host, Hosted, NoGradientError, on_host
from jaxdef.adapters.retries import with_retries
from jaxdef.core.defense import ABSTAIN, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import require_range, static
from jaxdef.storage.fingerprints.contents import ChoosesFingerprint, UnidentifiedError

T = TypeVar("T")

_HOW_TO_RESUME = (
    "Once it answers again, repeat the command, or the call of jaxdef.evaluate with `out`. The "
    "run's folder keeps every finished step, and the attack goes on from there"
)
_CANNOT_RESUME = (
    'Nothing was kept, since the BlackBox has no version. Give it one, as in version="1", and '
    "repeating the command, or jaxdef.evaluate with `out`, will resume a run that stops like this"
)


class BlackBox(Hosted, ChoosesFingerprint):
    """A defense made of any Python function of a NumPy batch, such as a call to a remote service.

    It has no gradients. With labels, use `hsja`, `rays` or `train_substitute`; scores also allow
    `square` and `cg`. `auto` chooses for you, and examples can be transferred from other models.

    The function never sees padding, so the size of its batches varies. Beyond an attack's counted
    queries, it is asked about each clean image and each result, about up to 80 images to learn
    whether it is random, and about eight after each search to see that it still answers. A targeted
    `hsja` or `rays` asks about its starting points. A function at chance accuracy gets about 200
    rescaled images, and more if one scaling looks better. A random function is also asked up to 32
    times to see whether it mixes its batch, and 16 times about each example that `auto` or the
    worst case chooses among.

    If the function raises an error that may pass, it is called again with the same images, and they
    count as queries once. Those errors are timeouts, dropped connections, and the HTTP statuses
    408, 429 and 5xx from requests, urllib or httpx. Any other error ends the run at once.

    On a single core with JAX 0.10, a function that itself calls JAX can hang. Set `PJRT_NPROC=2`,
    which gives JAX a second thread.

    Args:
        function: takes float32 images in [0, 1], of shape (count, height, width, channels), and
            returns an answer for each.
        num_classes: the number of classes that the model chooses among.
        returns: what the function gives for each image: a label, logits or probabilities. A label
            of −1, or a row of NaN scores, is an abstention.
        version: a name that you change whenever the model changes. jaxdef cannot see inside the
            function, so without a version `evaluate` reuses nothing from earlier runs, and
            cannot resume.
        retries: how many times a failed call is repeated before the run stops. The wait doubles
            from a quarter of a second up to a minute, or is as long as `Retry-After` asks.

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
    retries: int = static(default=8)
    _host: Host = dataclasses.field(
        default_factory=Host, init=False, repr=False, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        require_range(self, "num_classes", low=2)
        require_range(self, "retries", low=0)
        if self.returns not in ("labels", "logits", "probabilities"):
            raise InputError(f"returns is {self.returns!r}; use labels, logits or probabilities")

    def _fingerprinted(self) -> dict[str, Any]:
        """The function may call a service, so its declared version stands for its code."""
        if not self.version:
            raise UnidentifiedError("a BlackBox with no version")
        name = getattr(self.function, "__name__", "")
        return vars(self) | {"function": name, "retries": None}  # Retries change no answer.

    def _ask(self, images: np.ndarray) -> np.ndarray:
        """Call the function. Each attempt gets a copy, since the function may change its input."""
        advice = _HOW_TO_RESUME if self.version else _CANNOT_RESUME
        return np.asarray(with_retries(lambda: self.function(images.copy()), self.retries, advice))

    def _scores(self, images: np.ndarray) -> np.ndarray:
        """Call the function, and turn its answers into scores. An abstention is a row of NaN."""
        answer, count = self._ask(images), len(images)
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
        known = np.isin(answer, np.arange(ABSTAIN, self.num_classes))
        if not known.all():
            raise InputError(
                f"the function returned the label {answer[~known][0]}; return 0 to "
                f"{self.num_classes - 1}, or -1 to abstain"
            )
        chosen = answer[:, None] == np.arange(self.num_classes)
        return np.where(chosen.any(-1, keepdims=True), chosen, np.nan)

    def _answer(self, key_data: np.ndarray, images: np.ndarray) -> np.ndarray:
        """The host callback. It skips the images that `mask_black_boxes` has set to NaN."""
        images = images.reshape(-1, *images.shape[-3:])
        is_real = ~np.isnan(images).any((1, 2, 3))
        scores = np.full((len(images), self.num_classes), np.nan, np.float32)
        if is_real.any():
            scores[is_real] = self._scores(images[is_real])
        return scores

    def __call__(self, key: Array, images: Array) -> Verdict:
        @jax.custom_jvp
        def ask(key_data: Array, images: Array) -> Array:
            # The key is unused, but keeps XLA from merging two calls of a random function.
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


class _Masked(Defense):
    """A black box whose images are replaced by NaN while `idle` is true, so that it skips them."""

    box: BlackBox
    idle: Array

    def __getattr__(self, name: str) -> Any:
        """Forward to the box, since a user's defense may read the settings of one that it holds."""
        return getattr(self.box, name)

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.box(key, jnp.where(self.idle, jnp.nan, images))


def mask_black_boxes(tree: T, idle: Array) -> T:
    """The tree, with each `BlackBox` in it skipping its queries where `idle` is true.

    A finished lane keeps computing, and this keeps it from spending queries. The mask is applied at
    each box, because a transform in front of the box could turn NaN back into pixels.
    """

    def is_box(node: Any) -> bool:
        return isinstance(node, BlackBox)

    if not any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box))):
        return tree
    return jax.tree.map(lambda x: _Masked(x, idle) if is_box(x) else x, tree, is_leaf=is_box)
