import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.compiler import program_for
from jaxdef.core.precision import Rounded, with_products_in
from jaxdef.core.pytree import as_arrays
from jaxdef.core.runtime.backend import compiled
from jaxdef.testing.toy import toy_problem


def test_only_products_are_rounded():
    x = jnp.float32([[1 + 2**-10]])
    product, total = with_products_in("bfloat16", jax.jit(lambda x: (x @ x, x + x)), x)
    assert product.dtype == jnp.float32 and product == 1 and total == 2 + 2**-9


def test_verdicts_stay_float32s_even_on_the_boundary(monkeypatch):
    """Without kernels, as on an accelerator, even a first layer is rounded."""
    monkeypatch.setattr("jaxdef.search.search_copy.has_cpu_kernels", lambda: False)
    toy, images, labels = toy_problem(32)
    attack = attacks.DeepFool(overshoot=0.0)
    rounded, exact = (
        jaxdef.run(attack, toy, images, labels, jaxdef.L2(), precision=name)
        for name in ("bfloat16", "float32")
    )
    logits = (rounded.x_adv.reshape(32, -1).astype(float) - 0.5) @ toy.weights
    assert not np.array_equal(rounded.x_adv, exact.x_adv)
    assert rounded.success.all() and (logits.argmax(1) == rounded.prediction).all()


def test_a_network_trains_and_is_attacked_in_bfloat16(sample, network, right):
    train, recipe = sample.train[:2000], jaxdef.Recipe(epochs=2, precision="bfloat16")
    halved = jaxdef.train(train.pixels, train.labels, recipe=recipe)
    kernels = [x.params["head"]["kernel"] for x in (halved, network)]
    assert kernels[0].dtype == np.float32 and not np.array_equal(*kernels)
    assert (jaxdef.predict(halved, right.pixels).label == right.labels).mean() > 0.8
    arguments = attacks.PGD(steps=10), network, right.pixels, right.labels, Linf(0.03)
    broken = [jaxdef.run(*arguments, precision=x).success.sum() for x in ("bfloat16", "float32")]
    assert abs(broken[0] - broken[1]) <= 1


def test_tensorfloat32_reaches_the_gradient_and_spares_the_first_convolution(network, right):
    def gradient(defense, images):
        return jax.grad(lambda x: defense(jax.random.key(0), x).scores.sum())(images)

    arguments = as_arrays(Rounded(network, "tensorfloat32")), right.images[:2]
    program = program_for(gradient, *arguments, rewrite=False)
    text = compiled(program).jitted().lower(program.prepare(arguments[0]), arguments[1]).as_text()
    found = re.findall(r"stablehlo.convolution.*?precision (\w+)", text)
    assert found == ["HIGHEST", "HIGH", "HIGH", "HIGH", "HIGH", "HIGHEST"]
