"""The hashed draws are uniform, and independent of those that a search takes beside them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdef.attacks.draws import Draws
from jaxdef.attacks.sparse_moves import coloured_blocks, pick

KEYS = jax.random.split(jax.random.key(0), 4000)


def test_draws_are_uniform_and_independent_across_places_calls_and_turns():
    def drawn(key):
        draws = Draws(key)
        by_turn = [Draws(key, jnp.array(turn)).uniform(2) for turn in (1, 2)]
        return jnp.concatenate([draws.uniform(2, 3).ravel(), draws.uniform(2), *by_turn])

    quarters = np.asarray(4 * jax.jit(jax.vmap(drawn))(KEYS)).astype(int)
    for first, second in zip(*np.triu_indices(quarters.shape[1], 1), strict=True):
        counts = np.bincount(4 * quarters[:, first] + quarters[:, second], minlength=16)
        # χ² with 15 degrees of freedom passes 50 one time in 80,000.
        assert np.square(counts - 250).sum() / 250 < 50


def test_pick_takes_each_allowed_pixel_as_often():
    among = np.arange(12).reshape(3, 4) % 3 > 0
    picked = np.asarray(jax.jit(jax.vmap(lambda key: pick(Draws(key), among, 2)))(KEYS))
    assert (picked.sum((1, 2)) == 2).all()
    np.testing.assert_allclose(picked.mean(0), among / 4, atol=0.03)


def test_each_block_and_channel_has_one_colour_of_its_own():
    paint = jax.jit(jax.vmap(lambda key: coloured_blocks(Draws(key), (5, 7, 2), jnp.array(3.0))))
    images = np.asarray(paint(KEYS))
    corners = images[:, ::3, ::3]
    np.testing.assert_array_equal(images, corners.repeat(3, 1).repeat(3, 2)[:, :5, :7])
    np.testing.assert_allclose(np.cov(corners.reshape(len(KEYS), -1).T), np.eye(12) / 4, atol=0.02)
