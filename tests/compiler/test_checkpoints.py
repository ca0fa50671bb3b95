"""`jax.checkpoint` is seen through, in both of JAX's forms of it."""

import jax
import jax.numpy as jnp
import pytest

from jaxdef.compiler import estimate_flops, has_hard_steps_between_layers, operations
from jaxdef.core.precision import with_products_in
from tests.compiler.support import assert_same, normal, steps_of, with_gradient

WEIGHTS, X = normal(16, 16), normal(4, 16)


@pytest.fixture(autouse=True, params=[False, True], ids=["remat2", "remat3"])
def _either_form(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


def layers(weights, x):
    return jnp.sign(x @ weights) @ weights + jnp.tanh(x @ weights)


def checkpointed():
    """A new function, since JAX would reuse the other form's trace."""
    return lambda weights, x: jax.checkpoint(lambda *given: layers(*given))(weights, x)


def test_the_compiler_rewrites_what_is_inside():
    assert steps_of(checkpointed(), WEIGHTS, X) == steps_of(layers, WEIGHTS, X)
    assert_same(with_gradient(checkpointed()), WEIGHTS, X)


def test_its_cost_and_hard_steps_are_found_even_in_a_loop():
    def looped(weights, x):
        return jax.lax.map(lambda row: checkpointed()(weights, row), x[None])

    traced = jax.make_jaxpr(looped)(WEIGHTS, X)
    assert has_hard_steps_between_layers(traced)
    assert estimate_flops(traced.jaxpr) > 3 * 2 * 4 * 16 * 16


def test_its_products_are_halved_in_bfloat16():
    traced = jax.make_jaxpr(lambda *given: with_products_in("bfloat16", checkpointed(), *given))(
        WEIGHTS, X
    )
    products = [x for x in operations(traced.jaxpr) if x.primitive.name == "dot_general"]
    assert [x.invars[0].aval.dtype for x in products] == [jnp.bfloat16] * 3
