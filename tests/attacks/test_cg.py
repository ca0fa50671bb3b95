import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, Recipe
from jaxdef.attacks import CGAttack
from jaxdef.attacks.query import cmaes
from jaxdef.models.glow import draw_latents, latent_shapes
from jaxdef.testing.toy import toy_problem
from jaxdef.training.flow import untrained_flow

KEY = jax.random.key(0)


def test_the_strategy_solves_a_badly_scaled_quadratic():
    scales = jnp.logspace(0, 3, 10)

    def step(_, state):
        return cmaes.tell(state, jnp.sum((scales * (cmaes.ask(state) - 1)) ** 2))

    state = jax.lax.fori_loop(0, 4000, step, cmaes.start(KEY, 10, 1.0, 20))
    np.testing.assert_allclose(state.mean, 1, atol=1e-3)


def test_cifars_top_latent_is_the_papers():
    assert latent_shapes((32, 32, 3))[0] == (4, 4, 48)


def test_the_flow_knows_its_own_determinant():
    flow, image = untrained_flow((8, 8, 1), 1, 8, 0), jax.random.uniform(KEY, (1, 8, 8, 1))
    flow = jax.tree.map(lambda leaf: 1.5 * leaf, flow)
    latents = draw_latents(KEY, image)
    parts = jax.jit(jax.jacfwd(lambda z: flow(z, image)[0]))(latents)
    jacobian = np.hstack([np.reshape(part, (64, -1)) for part in parts])
    found = jax.jit(flow)(latents, image)[1][0]
    assert found == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-2) and abs(found) > 0.1


@pytest.mark.slow
def test_a_trained_flow_saves_queries():
    generator, threat = np.random.default_rng(0), Linf(0.1)
    weights = generator.choice([-1.0, 1.0], (8, 8, 1)).astype(np.float32)

    def model(x):  # Fooled only where about three quarters of the signs oppose the weights.
        return (((x - 0.5) * weights).sum((1, 2)) + 3) * np.array([1, -1])

    images, labels = generator.uniform(0.49, 0.51, (1600, 8, 8, 1)), np.zeros(1600, int)
    recipe = Recipe(2, 16, "adam", 0.01)
    trained = jaxdef.train_flow([model], images, labels, threat, recipe, steps=1, width=16)
    helped, alone = (
        jaxdef.run(CGAttack(flow=x, queries=100), model, images[:16], labels[:16], threat)
        for x in (trained, untrained_flow((8, 8, 1), 1, 16, 0))
    )
    assert helped.success.all() and helped.queries.mean() < 5 and alone.queries.mean() > 20
    assert alone.queries.max() <= 100 and helped.distance.max() <= 0.1 + 1e-6


def test_it_needs_a_flow():
    with pytest.raises(jaxdef.InputError, match="train_flow"):
        jaxdef.run(CGAttack(), *toy_problem(), Linf(0.1))
