"""What lies between a network's products: normalisation, softmax, gates and moves of whole rows."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxdef.compiler import limits, ops, optimised, program_for
from jaxdef.compiler.kernels import machine
from tests.compiler.guard_pages import guarding_kernels
from tests.compiler.support import assert_same, few_examples, needs_kernels, normal, with_gradient

pytestmark = needs_kernels
WEIGHTS = normal(200, 200)


def dense(weights, x, outputs):
    return x @ weights[: x.shape[-1], :outputs] / x.shape[-1] ** 0.5


def layer_norm(weights, x):
    return jax.nn.standardize(x) * weights[0, : x.shape[-1]] + weights[1, : x.shape[-1]]


def depthwise(weights, x, taps, stride=1):
    channels, layout = x.shape[-1], ("NHWC", "HWIO", "NHWC")
    kernel = weights[: taps**2, :channels].reshape(taps, taps, 1, channels) / taps
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout, channels)


def shifted_windows(weights, x):
    """Swin's attention, on 2 images of 10×10 pixels in windows of 5×5, with 2 heads of 16."""
    y = jnp.roll(layer_norm(weights, x), (-2, -2), (1, 2))
    y = y.reshape(2, 2, 5, 2, 5, 32).swapaxes(2, 3).reshape(8, 25, 32)
    heads = dense(weights, y, 96).reshape(8, 25, 3, 2, 16).transpose(2, 0, 3, 1, 4)
    query, key, value = (part.reshape(16, 25, 16) for part in (heads[0] * 0.25, heads[1], heads[2]))
    scores = (query @ key.swapaxes(1, 2)).reshape(8, 2, 25, 25)
    shares = jax.nn.softmax(scores + weights[:50, :25].reshape(2, 25, 25))
    y = (shares.reshape(16, 25, 25) @ value).reshape(8, 2, 25, 16).swapaxes(1, 2)
    y = dense(weights, y.reshape(8, 25, 32), 32).reshape(2, 2, 2, 5, 5, 32).swapaxes(2, 3)
    return layer_norm(weights, x + jnp.roll(y.reshape(x.shape), (2, 2), (1, 2)))


def gated(weights, x):
    """MobileNetV3's block, with squeeze-and-excitation."""
    y = jax.nn.silu(depthwise(weights, jax.nn.silu(dense(weights, x, 40)), 3))
    gate = jax.nn.sigmoid(dense(weights, dense(weights, y.mean((1, 2)), 8), 40))
    return y * gate[:, None, None]


def normalised_depthwise(weights, x):
    """ConvNeXt's block."""
    y = dense(weights, layer_norm(weights, depthwise(weights, x, 7)), 50)
    return x + dense(weights, jax.nn.gelu(y, approximate=False), 32)


def between_dense_layers(block):
    def both(weights, x):
        y, pull = jax.vjp(lambda x: dense(weights, block(weights, dense(weights, x, 32)), 5), x)
        return y, pull(y)[0]

    return both


@pytest.mark.parametrize("block", [shifted_windows, gated, normalised_depthwise])
@pytest.mark.parametrize(
    ("any_machine", "bfloat16"), [("avx2", False), ("avx-512", True)], indirect=["any_machine"]
)
def test_a_block_leaves_no_map_to_xla_and_keeps_its_values(any_machine, bfloat16, block):
    function, x = between_dense_layers(block), normal(2, 10, 10, 6)
    with guarding_kernels():
        found = jax.device_get(optimised(function, bfloat16=bfloat16)(WEIGHTS, x))
    for ours, theirs in zip(found, jax.jit(function)(WEIGHTS, x), strict=True):
        assert np.linalg.norm(ours - theirs) < (5e-2 if bfloat16 else 1e-5) * np.linalg.norm(theirs)
    steps = program_for(function, WEIGHTS, x, bfloat16=bfloat16)._steps
    large = {type(node.op) for node in steps if node.size > x.size}
    assert large <= {ops.Result, ops.Reshape}


@pytest.mark.parametrize(
    ("read", "small_layers"),
    [
        (lambda x: x[:, 0], 4),
        (lambda x: x[:, 3:5], 4),
        (lambda x: x[:, 0] + x.mean(1), 0),
        (lambda x: x[:, 0] * x[:, 1], 0),
        (lambda x: (x - x.mean(1, keepdims=True))[:, 0], 0),
        (lambda x: jnp.cos(x * x[:, :1])[:, 0], 4),
    ],
)
def test_the_last_layers_run_only_on_the_tokens_that_the_head_reads(read, small_layers):
    def block(weights, x):
        x = x + jax.nn.softmax(x @ x.swapaxes(1, 2) / 8) @ x
        hidden = jax.nn.gelu(dense(weights, layer_norm(weights, x), 50) + weights[2, :50])
        x = x + dense(weights, jax.nn.relu(hidden + weights[:21, :50]), 32)
        return read(layer_norm(weights, x))

    arguments = between_dense_layers(block), WEIGHTS, normal(3, 21, 6)
    assert_same(*arguments)
    calls = [x.op for x in program_for(*arguments)._steps if isinstance(x.op, ops.KernelCall)]
    rows = [np.prod(call.results[0][0][:-1]) for call in calls if call.plan.pack]
    assert len(rows) == 8 and sum(x < 3 * 21 for x in rows) == 2 + small_layers


def test_hard_swish_saves_one_array_for_its_gradient():
    def hard_swish(_, x):
        return x * jnp.where(x >= 3, 6, jnp.where(x <= -3, 0, x + 3)) / 6

    arguments = between_dense_layers(hard_swish), WEIGHTS, 3 * normal(50, 6)
    assert_same(*arguments)
    calls = [x.op for x in program_for(*arguments)._steps if isinstance(x.op, ops.KernelCall)]
    assert [len(call.results) for call in calls] == [2, 1, 1, 1]


def test_a_masked_infinite_gradient_stays_zero():
    def root_of_size(_, x):
        return jnp.sqrt(jax.nn.relu(x) + jax.nn.relu(-x))

    x = normal(50, 6) * (np.arange(50) % 2)[:, None]
    _, gradient = optimised(between_dense_layers(root_of_size))(WEIGHTS, np.float32(x))
    assert not gradient[::2].any() and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (jnp.exp, np.exp),
        (jax.nn.sigmoid, special.expit),
        (lax.erf, special.erf),
        (lax.erfc, special.erfc),
        (lambda x: 1 / x, np.reciprocal),
    ],
)
def test_the_short_functions_of_a_bfloat16_search_err_less_than_its_rounding(function, exact):
    def network(one, x):
        y = function(x * one)
        return y, y @ jnp.ones((16, 2))

    def after_a_layer(one, x):
        return network(one, x @ jnp.ones((1, 16)))

    x = np.float32([*np.linspace(-12, 12, 500), 80, -100, -1e30, np.inf, -np.inf, np.nan])[:, None]
    found, _ = optimised(after_a_layer, bfloat16=True)(np.float32(1), x)
    np.testing.assert_allclose(found[:, :1], exact(np.float64(x)), rtol=2e-4, atol=1e-4)


def random_step(random, weights, x, earlier):
    """A move, a reduction, a broadcast or a product, on an array whose last axis is channels."""
    axis, rank, channels = random.randrange(x.ndim - 1), x.ndim, x.shape[-1]
    size, order = x.shape[axis], [*random.sample(range(rank - 1), rank - 1), rank - 1]
    alike = random.choice([y for y in (*earlier, x) if y.shape == x.shape])
    some = tuple(random.sample(range(rank), random.randint(1, rank)))
    edges = [
        (random.randrange(2), random.randrange(2), random.randrange(2) * (i == axis))
        for i in range(rank - 1)
    ]

    def attend():
        query, key = x.transpose(order), (alike * 0.5).transpose(order)
        merged = query.reshape(-1, *query.shape[-2:]), key.reshape(-1, *key.shape[-2:])
        return jax.nn.softmax(merged[0] @ merged[1].swapaxes(1, 2) / 8) @ merged[1][:, :, 1:]

    steps = [
        lambda: x.transpose(order),
        lambda: jnp.roll(x, random.randint(1, 3), axis),
        lambda: lax.slice_in_dim(x, size // 3, size, random.choice([1, 2]), axis),
        lambda: lax.pad(x, 0.0, [*edges, (random.choice([0, 8]), random.choice([0, 3, 16]), 0)]),
        lambda: jnp.concatenate([x, alike], random.choice([axis, -1])),
        lambda: x.reshape(*x.shape[:-1], 2, -1) if channels % 2 == 0 else x,
        lambda: x.reshape(*x.shape[:-2], -1) if rank > 3 else x,
        lambda: (
            x[..., : channels // 2] * jnp.tanh(x[..., -(channels // 2) :]) if channels > 8 else x
        ),
        lambda: x + alike,
        lambda: jnp.tanh(dense(weights, x, 16))[..., :1, :],
        lambda: x - lax.stop_gradient(x.max(-1, keepdims=True)),
        lambda: x * jnp.tanh(alike.mean(some, keepdims=True)),
        lambda: x + jnp.where(x.sum(some, keepdims=True) > 1e6, 1, alike),
        lambda: x * jax.nn.sigmoid(x.mean(tuple(range(axis, rank - 1)), keepdims=True)),
        lambda: x + weights[:size, :1].reshape(size, *[1] * (rank - 1 - axis)),
        lambda: (x - x.mean(-1, keepdims=True)) * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1),
        lambda: 4 * jax.nn.softmax(x),
        lambda: jax.nn.silu(dense(weights, x, random.choice([16, 19, 32]))),
        lambda: (
            depthwise(weights, x, random.choice([2, 3]), random.choice([1, 2])) if rank == 4 else x
        ),
        attend,
    ]
    return random.choice(steps)()


@pytest.mark.parametrize("seed", range(few_examples.max_examples))
def test_random_work_between_layers_keeps_its_values_and_gradients(seed, monkeypatch):
    def program(weights, x):
        random, earlier = Random(seed), []
        x = dense(weights, x, 32)
        for _ in range(9):
            earlier.append(x)
            fits = x.size < 20_000 and 2 < x.shape[-1] <= 200 and max(x.shape[:-1]) <= 200
            x = random_step(random, weights, x, earlier) if fits else x
        return dense(weights, x[..., :200], 5)

    monkeypatch.setattr(limits, "_FEWEST_PIXELS", 2)
    monkeypatch.setattr(machine, "host", lambda: machine.Machine(*[(16, 32), (8, 16)][seed % 2], 3))
    with guarding_kernels():
        assert_same(with_gradient(program), WEIGHTS, normal(2, 5, 7, 6), tolerance=2e-4)
