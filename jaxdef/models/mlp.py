"""The small network that turns a detector's features into a score."""

import flax.linen as nn
from jax import Array


class MLP(nn.Module):
    """A perceptron with one hidden layer, which by default is twice as wide as the input."""

    outputs: int
    width: int | None = None

    @nn.compact
    def __call__(self, features: Array) -> Array:
        hidden = nn.relu(nn.Dense(self.width or 2 * features.shape[-1])(features))
        return nn.Dense(self.outputs, name="head")(hidden)
