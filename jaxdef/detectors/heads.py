"""A detector's head: the small model that turns a method's features into one score."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static
from jaxdef.models.layers import Variables, initialise
from jaxdef.models.mlp import MLP
from jaxdef.search.predict import map_images
from jaxdef.training.loop import Trainer, fit
from jaxdef.training.recipe import Recipe

# The classes that a head learns. The second is for normal images whose label a method's
# reconstruction or dual network changes.
NORMAL, INCONSISTENT_NORMAL, ADVERSARIAL = range(3)
# None stands for twice the number of features.
_HIDDEN_WIDTHS = {"mlp": None, "narrow-mlp": 256}


class Head(NamedTuple):
    """Standardises features with `mean` and `deviation`, and scores them with `params`."""

    mean: np.ndarray
    deviation: np.ndarray
    params: Variables
    """An MLP's, or `weights` and `bias`, or empty where the score is the highest feature."""

    def __call__(self, features: Array) -> Array:
        chex.assert_shape(features, (None, len(self.mean)))
        x = (features - self.mean) / self.deviation
        if not self.params:
            return x.max(-1)
        if "weights" in self.params:
            return x @ self.params["weights"] + self.params["bias"]
        logits = _logits(self.params, x)
        return logits[:, -1] - logits[:, :-1].max(-1)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Score any number of rows, in batches of one size so that they share a program."""
        return map_images(_Scoring(self), features, jax.random.key(0), 256, like=np.empty(256))


class _Scoring(Pytree):
    """A head in the form that `map_images` takes."""

    head: Head

    def __call__(self, key: Array, features: Array) -> Array:
        return self.head(features)


def _logits(params: Variables, x: Array) -> Array:
    """An MLP head's logits, normal first and adversarial last.

    A single output is the log-odds between those two, so it gets a zero logit in front.
    """
    hidden, outputs = params["head"]["kernel"].shape
    logits = jnp.asarray(MLP(outputs, hidden).apply({"params": params}, x))
    return jnp.pad(logits, ((0, 0), (1, 0))) if logits.shape[1] == 1 else logits


class _HeadTrainer(Trainer):
    """Trains an MLP head with cross-entropy."""

    width: int = static()
    outputs: int = static()
    hidden: int | None = static()

    def init(self, seed: int) -> Variables:
        return initialise(MLP(self.outputs, self.hidden), seed, jnp.zeros((1, self.width)))

    def loss(
        self, variables: Variables, key: Array, inputs: Array, labels: Array
    ) -> tuple[Array, Variables]:
        logits = _logits(variables["params"], inputs)
        labels = jnp.minimum(labels, logits.shape[1] - 1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), {}

    def finish(self, variables: Variables) -> Variables:
        return variables["params"]


def _moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation that standardise each feature."""
    mean, spread = features.mean(0), features.std(0)
    # Keep the deviation away from zero, or a unit that was constant here would swamp the score
    # whenever it later varied.
    return mean, np.where(spread > 0, spread + np.float32(1e-3) * np.median(spread), np.float32(1))


def _check_finite(features: np.ndarray) -> None:
    if not np.isfinite(features).all():
        raise InputError("the detector's features are not all finite; check the model's outputs")


def fit_head(
    kind: str, features: np.ndarray, labels: np.ndarray, recipe: Recipe, seed: int
) -> Head:
    """Fit a head of a kind that `Method.head` may name. `labels` are the three classes above."""
    chex.assert_shape(labels, (len(features),))
    _check_finite(features)
    if kind == "any":
        # At a score of 1, each feature alone rejects the same share of normal images.
        median, high = np.quantile(
            features[labels != ADVERSARIAL], np.array([0.5, 0.95], np.float32), 0
        )
        return Head(median, high - median + np.float32(1e-12), {})
    mean, deviation = _moments(features)
    inputs = (features - mean) / deviation
    if kind == "logistic":
        from sklearn.linear_model import LogisticRegression

        # A few features and thousands of examples need only a weak penalty. Weaken it by weighting
        # the examples, since the penalty's own argument differs between scikit-learn's releases.
        emphasis = np.full(len(inputs), 100.0)
        model = LogisticRegression(max_iter=1000).fit(inputs, labels == ADVERSARIAL, emphasis)
        weights, bias = (np.float32(x[0]) for x in (model.coef_, model.intercept_))
        return Head(mean, deviation, {"weights": weights, "bias": bias})
    if kind not in _HIDDEN_WIDTHS:
        raise InputError(f"no head is named {kind!r}; use mlp, narrow-mlp, logistic or any")
    if recipe.flip or recipe.shift:
        raise InputError("a head learns from features, not images; leave flip and shift unset")
    outputs = 3 if INCONSISTENT_NORMAL in labels else 1
    trainer = _HeadTrainer(inputs.shape[1], outputs, _HIDDEN_WIDTHS[kind])
    return Head(mean, deviation, fit(trainer, inputs, labels, recipe, seed))


def _averaged(members: list[Variables]) -> Variables:
    """One wider MLP, whose output is the mean of the members' outputs."""
    hidden = jax.tree.map(lambda *x: np.concatenate(x, -1), *(x["Dense_0"] for x in members))
    kernel = np.concatenate([x["head"]["kernel"] for x in members]) / np.float32(len(members))
    bias = np.mean([x["head"]["bias"] for x in members], 0)
    return {"Dense_0": hidden, "head": {"kernel": kernel, "bias": bias}}


def cross_fit_head(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, recipe: Recipe, seed: int
) -> tuple[Head, np.ndarray]:
    """Fit a narrow MLP without each fold, so that every row can both teach and set a threshold.

    Returns:
        The mean of those MLPs as one head, and each row's score from the one that never saw it.
    """
    _check_finite(features)
    mean, deviation = _moments(features)
    trainer = _HeadTrainer(features.shape[1], 1, _HIDDEN_WIDTHS["narrow-mlp"])
    members, scores = [], np.empty(len(features), np.float32)
    for number, fold in enumerate(np.unique(folds)):
        held = folds == fold
        inputs = (features[~held] - mean) / deviation
        members.append(fit(trainer, inputs, labels[~held], recipe, seed + number))
        scores[held] = Head(mean, deviation, members[-1]).scores(features[held])
    return Head(mean, deviation, _averaged(members)), scores
