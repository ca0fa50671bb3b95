"""CMA-ES with a diagonal covariance (Ros and Hansen, 2008), for CG-Attack.

It is asked and told one candidate at a time. Libraries such as evosax work on whole generations, so
each lane would hold the population and copy it at every query. Here a candidate is drawn again from
its number when it is needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.pytree import select


class Strategy(NamedTuple):
    """The search distribution, its two evolution paths, and the generation so far."""

    key_data: Array
    mean: Array
    sigma: Array
    variances: Array
    sigma_path: Array
    variance_path: Array
    losses: Array
    """One for each candidate of the current generation."""
    told: Array
    """The losses told in all generations, and so the next candidate's number."""


def start(key: Array, size: int, sigma: float, population: int) -> Strategy:
    """A search in `size` dimensions, around the origin."""
    zeros, losses = jnp.zeros(size), jnp.zeros(population)
    sigmas = jnp.float32(sigma)
    return Strategy(
        jax.random.key_data(key), zeros, sigmas, zeros + 1, zeros, zeros, losses, jnp.array(0)
    )


def _draw(state: Strategy, number: Array) -> Array:
    """The standard normal draw behind the candidate of this number."""
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), number)
    return jax.random.normal(key, state.mean.shape)


def ask(state: Strategy) -> Array:
    """The next candidate."""
    return state.mean + state.sigma * jnp.sqrt(state.variances) * _draw(state, state.told)


def _next_generation(state: Strategy) -> Strategy:
    """Update the distribution from the better half of the generation.

    The rates are the defaults of Hansen's tutorial, with the covariance's raised by (n + 2)/3 as
    Ros and Hansen do. `mass` is the tutorial's μ_eff.
    """
    n, population = len(state.mean), len(state.losses)
    weights = np.log((population + 1) / 2) - np.log(np.arange(1, population // 2 + 1))
    weights = (weights / weights.sum()).astype(np.float32)
    mass = float(1 / (weights**2).sum())
    c_sigma, c_path = (mass + 2) / (n + mass + 5), (4 + mass / n) / (n + 4 + 2 * mass / n)
    damping = 1 + c_sigma + 2 * max(0, ((mass - 1) / (n + 1)) ** 0.5 - 1)
    c_one = (n + 2) / 3 * 2 / ((n + 1.3) ** 2 + mass)
    c_mu = min(1 - c_one, (n + 2) / 3 * 2 * (mass - 2 + 1 / mass) / ((n + 2) ** 2 + mass))

    best = state.told - population + jnp.argsort(state.losses)[: len(weights)]
    draws = jax.vmap(_draw, (None, 0))(state, best)
    steps = jnp.sqrt(state.variances) * draws

    def along(path: Array, rate: float, moves: Array) -> Array:
        return (1 - rate) * path + (rate * (2 - rate) * mass) ** 0.5 * (weights @ moves)

    sigma_path = along(state.sigma_path, c_sigma, draws)
    path = along(state.variance_path, c_path, steps)
    excess = jnp.linalg.norm(sigma_path) / (n**0.5 * (1 - 1 / (4 * n))) - 1
    return state._replace(
        mean=state.mean + state.sigma * (weights @ steps),
        sigma=state.sigma * jnp.exp(c_sigma / damping * excess),
        variances=(1 - c_one - c_mu) * state.variances
        + c_one * path**2
        + c_mu * (weights @ steps**2),
        sigma_path=sigma_path,
        variance_path=path,
    )


def tell(state: Strategy, loss: Array) -> Strategy:
    """Record the loss of the candidate that `ask` gave, and end the generation if it is full."""
    population = len(state.losses)
    losses = state.losses.at[state.told % population].set(loss)
    state = state._replace(losses=losses, told=state.told + 1)
    return select(state.told % population == 0, _next_generation(state), state)
