"""Random layers through the kernels, between guard pages, against XLA.

The tests run a few seeds. For more: `python -m tests.compiler.fuzz FIRST STOP [--avx2]
[--bfloat16]`. It prints each seed before it runs, since a stray access ends the process.
"""

import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax import lax

from jaxdef.compiler import limits, optimised, run_training_step
from jaxdef.compiler.kernels import machine, quantised
from jaxdef.compiler.passes import lowering
from jaxdef.compiler.windows import Axis
from tests.compiler.guard_pages import guarding_kernels
from tests.compiler.support import normal

LAYOUT = "NHWC", "HWIO", "NHWC"
CHANNELS = 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 65, 100, 130, 290


class Draws:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.generator.integers(low, high + 1))

    def among(self, *options):
        return options[self.number(0, len(options) - 1)]

    def array(self, *shape):
        return self.generator.standard_normal(shape, np.float32)

    def axis(self, least_padding):
        while True:
            axis = Axis(
                size=self.among(self.number(1, 6), self.number(1, 19)),
                taps=self.among(1, 1, 2, 3, 3, 3, 4, 5, 7, 13),
                stride=self.among(1, 1, 1, 2, 2, 3, 5, 16),
                padding=(self.number(least_padding, 4), self.number(least_padding, 4)),
                spacing=self.among(*[1] * 7, 2, 2, 3, 7),
                dilation=self.among(*[1] * 5, 2, 3, 6),
            )
            if axis.outputs:
                return axis


# Each kind of layer gives `layer(weights, x, ours)`, the weights and x. With `ours` false, the
# layer is stated in a way that XLA is known to run correctly.


def _convolution(draw, axes, groups, inputs, outputs):
    sizes, taps, strides, padding, spacing, dilation = zip(*axes, strict=True)
    order = draw.among((0, 1, 2, 3), (0, 3, 1, 2))
    maps = "".join("NHWC"[i] for i in order)

    def layer(kernel, x, ours):
        if ours:
            options = strides, padding, spacing, dilation, (maps, "HWIO", maps), groups
            return lax.conv_general_dilated(x.transpose(order), kernel, *options).transpose(
                np.argsort(order)
            )
        # XLA's convolution reads out of bounds under negative padding.
        edges = [(*axis.padding, axis.spacing - 1) for axis in axes]
        x = lax.pad(x, 0.0, [(0, 0, 0), *edges, (0, 0, 0)])
        return lax.conv_general_dilated(x, kernel, strides, "VALID", None, dilation, LAYOUT, groups)

    kernel = draw.array(*taps, inputs, groups * outputs) / (np.prod(taps) * inputs) ** 0.5
    return layer, np.float32(kernel), draw.array(draw.number(1, 5), *sizes, groups * inputs)


def convolution(draw):
    axes = draw.axis(-2), draw.axis(-2)
    return _convolution(draw, axes, 1, draw.among(*CHANNELS), draw.among(*CHANNELS))


def thin_convolution(draw):
    axes = draw.axis(0), draw.axis(0)._replace(spacing=1, dilation=1, size=draw.number(7, 20))
    channels = draw.number(1, 4), draw.among(1, 3, *CHANNELS)
    return _convolution(draw, axes, 1, *draw.among(channels, channels[::-1]))


def winograd(draw):
    padding = [(draw.number(-1, 3), draw.number(-1, 3)) for _ in range(2)]
    axes = [Axis(draw.number(5, 18), 3, 1, edges) for edges in padding]
    return _convolution(draw, axes, 1, draw.among(*CHANNELS[8:]), draw.among(*CHANNELS[8:]))


def grouped(draw):
    sizes = draw.number(2, 14), draw.among(1, 2, 3, 8, 17), draw.among(1, 2, 4, 5, 8, 16, 24, 35)
    return _convolution(draw, (draw.axis(-2), draw.axis(-2)), *sizes)


def depthwise(draw):
    return _convolution(draw, (draw.axis(-2), draw.axis(-2)), draw.among(3, *CHANNELS[1:]), 1, 1)


def dense(draw):
    inputs, outputs = (draw.among(*CHANNELS, 700) for _ in range(2))
    rows = [draw.number(1, 9) for _ in range(draw.number(0, 3))]
    kernel = draw.array(inputs, outputs) / np.float32(inputs**0.5)
    return lambda kernel, x, _: x @ kernel, kernel, draw.array(*rows, inputs)


def _pool(start, reduce, draw):
    while True:
        axes = [draw.axis(0) for _ in range(2)]
        if reduce is lax.max:  # JAX differentiates no other, and an empty window gives -inf.
            axes = [x._replace(spacing=1, dilation=1) for x in axes]
            axes = [x._replace(padding=tuple(n % x.taps for n in x.padding)) for x in axes]
        if all(x.outputs for x in axes):
            break
    sizes, *options = zip(Axis(draw.number(1, 3)), *axes, Axis(draw.among(*CHANNELS)), strict=True)
    # Rounded, so that maxima tie.
    return (
        lambda _, x, __: lax.reduce_window(x, start, reduce, *options),
        None,
        draw.array(*sizes).round(),
    )


def products(draw):
    sizes = {"b": draw.number(1, 3), "h": draw.number(1, 4)}
    sizes |= {name: draw.among(*CHANNELS[1:15]) for name in "qkd"}
    left, right, result = (
        "".join(draw.generator.permutation([*names])) for names in ("bhqd", "bhkd", "bhqk")
    )
    x = draw.array(*map(sizes.get, left)) / 4, draw.array(*map(sizes.get, right))
    return lambda _, x, __: jnp.einsum(f"{left},{right}->{result}", *x), None, x


def concatenation(draw):
    pixels = draw.number(1, 3), draw.number(2, 23)
    x = [draw.array(*pixels, draw.among(*CHANNELS) + 2) for _ in range(draw.number(1, 3))]
    x.append(draw.array(*pixels, draw.number(18, 40)))
    part = draw.among(slice(None), slice(1, None), slice(None, -2))
    return lambda _, x, __: jnp.concatenate([y[..., part] for y in x], -1), None, x


def _elementwise_step(draw, shape):
    """A function of the layer's result and an operand, and that operand.

    Each has a continuous slope, so that rounding cannot change a gradient by much.
    """
    channels, start = shape[-1], draw.number(0, 3)
    narrow = draw.among(jnp.bfloat16, jnp.float16)
    steps = [
        (lambda y, z: y * z + 1, draw.array(channels)),
        (lambda y, z: y / (2 + z * z) - z, draw.array(*shape)),
        (lambda y, z: y + z[..., start : start + channels], draw.array(*shape[:-1], channels + 3)),
        (lambda y, z: jnp.where(z, y, -y / 2), draw.array(*shape) > 0),
        (lambda y, z: jnp.where(z & (y > 0), y * y / 4, 0), draw.array(channels) > 0),
        (lambda y, z: jax.nn.gelu(y, approximate=False) * z, draw.array(*shape[:-1], 1)),
        (lambda y, z: jax.nn.silu(y) + jnp.tanh(y * z), draw.array()),
        (lambda y, z: (y.ravel() * z.ravel()).reshape(shape), draw.array(*shape)),
        (lambda y, z: y * z, np.int8(draw.array(*shape) * 2)),
        (lambda y, z: y + lax.mul(z, z, out_dtype=np.float32), draw.array(*shape).astype(narrow)),
        (lambda y, z: y + z.astype(np.float32), draw.array(channels).astype(narrow)),
    ]
    return draw.among(*steps)


def _source(draw, x):
    """How a layer's input is made, and from what. Kernels read slices and vectors in place."""
    ways = [(lambda x: x, x)] * 3
    ways.append((lambda wider: wider[..., 2:-1], draw.array(*x.shape[:-1], x.shape[-1] + 3)))
    ways.append((lambda vector: jnp.broadcast_to(vector, x.shape), draw.array(x.shape[-1])))
    ways.append((lambda row: jnp.broadcast_to(row, x.shape), draw.array(*x.shape[1:])))
    return draw.among(*ways)


def _normalised(y):
    pixels = tuple(range(y.ndim - 1))
    centred = y - y.mean(pixels)
    return centred * lax.rsqrt((centred * centred).mean(pixels) + 1)


def _as_step(kind, draw, training):
    """The layer and some elementwise work, with their gradients."""
    layer, weights, x = kind(draw)
    shape = jax.eval_shape(partial(layer, weights, x, False)).shape
    leaves, structure = jax.tree.flatten(x)
    makers, x = zip(*(_source(draw, leaf) for leaf in leaves), strict=True)
    steps = [_elementwise_step(draw, shape) for _ in range(draw.number(0, 3))]
    operands, fixed = [z for _, z in steps], [draw.among(True, False) for _ in steps]
    residual, narrowed = draw.among(False, False, True), draw.among(False, False, True)

    def step(ours, constants, x, varying):
        def forward(weights, x):
            x = structure.unflatten(make(leaf) for make, leaf in zip(makers, x, strict=True))
            y = layer(weights, x, ours)
            if residual:  # The second kernel may write over the first one's result.
                y = y + layer(weights, jax.tree.map(jnp.sin, x), ours)
            for number, (change, _) in enumerate(steps):
                y = change(y, (constants[1] if fixed[number] else varying)[number])
            return _normalised(y) if training else y

        y, pull = jax.vjp(forward, constants[0], x)
        gradients = pull(jnp.cos(y + normal(*shape)))
        extra = lax.mul(y, y, out_dtype=jnp.bfloat16) if narrowed else y > np.inf
        return y, extra, gradients if training else gradients[1]

    return step, ((weights, operands), x, operands)


def random_bits(draw, training):
    shape = [draw.number(1, 19) for _ in range(draw.number(0, 3))]

    def step(ours, _, key, numbers):
        keys = jax.vmap(partial(jax.random.fold_in, key))(numbers)
        splits = jax.vmap(lambda key: jax.random.split(key, shape))(keys)
        return jax.random.key_data(splits), jax.vmap(lambda x: jax.random.bits(x, shape))(keys)

    numbers = draw.generator.integers(-(2**31), 2**31, draw.number(1, 9), np.int32)
    return step, (None, jax.random.key(draw.number(0, 2**31 - 1)), numbers)


_LAYERS = {
    **{x.__name__: x for x in (convolution, thin_convolution, winograd, grouped, depthwise)},
    **{x.__name__: x for x in (dense, products, concatenation)},
    "max_pool": partial(_pool, -np.inf, lax.max),
    "sum_pool": partial(_pool, 0.0, lax.add),
}
# A kind of step, and whether it trains.
CASES = [
    *((partial(_as_step, kind), False) for kind in _LAYERS.values()),
    *((partial(_as_step, kind), True) for kind in (convolution, thin_convolution, winograd)),
    (random_bits, False),
]


def _assert_close(bfloat16, ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
        return
    share = 6e-2 if bfloat16 else 2e-4 if ours.dtype == np.float32 else 1e-2
    ours, theirs = np.float32(ours), np.float32(theirs)
    np.testing.assert_allclose(ours, theirs, 0, share * np.abs(theirs).max(initial=1))


def check(seed, bfloat16=False):
    """Seeds take the cases in turn, and then again with the other vector width.

    With `bfloat16`, even a first layer rounds. Returns the kernels' drivers that ran.
    """
    draw, (turn, case) = Draws(seed), divmod(seed, len(CASES))
    make, training = CASES[case]
    host = machine.Machine(*[(16, 32), (8, 16)][turn % 2], threads=draw.among(1, 2, 3, 8))
    step, arguments = make(draw, training)
    ours = partial(step, True)
    with (
        mock.patch.object(machine, "host", lambda: host),
        # With no small tables allowed, these small layers also take the code paths of wide ones.
        mock.patch.object(limits, "_SMALL_TABLE", draw.among(200, 1 << 22, 1 << 22, 1 << 22)),
        mock.patch.object(lowering, "_follows_a_layer", lambda _: True),
        mock.patch.object(quantised, "_LEAST_CHANNELS", 8 if turn % 4 < 2 else 48),
        guarding_kernels() as drivers,
    ):
        run = optimised(ours, bfloat16=bfloat16)
        if training:
            run = jax.jit(partial(run_training_step, ours))
        found = jax.device_get(run(*arguments))
    expected = jax.device_get(jax.jit(partial(step, False))(*arguments))
    jax.tree.map(partial(_assert_close, bfloat16 and not training), found, expected)
    return drivers


def _without_avx512():
    """Generate code as for a processor with AVX2 alone, whose masked loads and stores differ."""
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx5", "avx1", "amx"))})
    llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "haswell"


if __name__ == "__main__":
    if "--avx2" in sys.argv:
        _without_avx512()
    failed = []
    for seed in range(*map(int, sys.argv[1:3])):
        print(seed, flush=True)
        try:
            check(seed, "--bfloat16" in sys.argv)
        except Exception as error:
            print(f"Seed {seed} fails: {type(error).__name__}: {error}", flush=True)
            failed.append(seed)
        if seed % 20 == 0:
            jax.clear_caches()
    sys.exit(f"These seeds fail: {failed}" if failed else 0)
