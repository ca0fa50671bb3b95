import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, InputError, Linf, attacks, perturb

GENERATOR = np.random.default_rng(0)
WEIGHTS = GENERATOR.normal(size=(48, 4)).astype("f")
IMAGES = GENERATOR.uniform(0.3, 0.7, (5, 4, 4, 3)).astype("f")
KEY, PGD = jax.random.key(0), attacks.PGD(steps=3)
# The key from which `craft(seed=0)` draws.
CRAFTS_KEY = jax.random.fold_in(KEY, 1)
assert_close = partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


def convolve(kernels, images):
    for kernel, stride in zip(kernels, (1, 2), strict=True):
        layout = "NHWC", "HWIO", "NHWC"
        images = jnp.tanh(
            jax.lax.conv_general_dilated(images, kernel, (stride,) * 2, "SAME", None, None, layout)
        )
    return images.mean((1, 2))


KERNELS = [GENERATOR.normal(0, 0.3, (3, 3, *x)).astype("f") for x in ((3, 8), (8, 4))]
MODEL, CNN = jaxdef.Classifier(linear, WEIGHTS), jaxdef.Classifier(convolve, KERNELS)
LABELS = linear(WEIGHTS, IMAGES).argmax(1)


def rival(scores, label):
    return scores[(label + 1) % 4] - scores[label]


def toward_rival():
    return (WEIGHTS.T[(LABELS + 1) % 4] - WEIGHTS.T[LABELS]).reshape(IMAGES.shape)


@pytest.mark.parametrize("attack", [attacks.FGSM(), attacks.PGD(steps=12)])
def test_it_reaches_a_linear_loss_s_optimum_within_each_image_s_radius(attack):
    radii = np.linspace(0, 0.2, 5, dtype="f")
    found = perturb(attack, MODEL, KEY, IMAGES, LABELS, Linf(radii), loss=rival)
    assert_close(found, IMAGES + radii[:, None, None, None] * np.sign(toward_rival()))


def test_a_loss_is_given_soft_labels_or_the_target():
    soft = GENERATOR.dirichlet(np.ones(4), 5).astype("f")
    found = perturb(attacks.FGSM(), MODEL, KEY, IMAGES, soft, L2(0.1), loss=jnp.vdot)
    slope = soft @ WEIGHTS.T
    assert_close((found - IMAGES).reshape(5, -1), 0.1 * slope / np.hypot.reduce(slope, 1)[:, None])
    targets = (LABELS + 2) % 4
    found = perturb(
        attacks.FGSM(),
        MODEL,
        KEY,
        IMAGES,
        LABELS,
        Linf(0.1),
        targets=targets,
        loss=lambda z, t: z[t],
    )
    assert_close(found, IMAGES + 0.1 * np.sign(WEIGHTS.T[targets]).reshape(IMAGES.shape))


def test_a_loss_that_has_changed_is_traced_again():
    def loss(scores, label):
        return sign * rival(scores, label)

    for sign in (1, -1):
        found = perturb(attacks.FGSM(), MODEL, KEY, IMAGES, LABELS, Linf(0.1), loss=loss)
        assert_close(found, IMAGES + 0.1 * np.sign(sign * toward_rival()))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("attack", "threat", "options"),
    [
        (PGD, Linf(0.05), {}),
        (attacks.Square(queries=20), Linf(0.05), {"targets": (LABELS + 1) % 4}),
        slow(attacks.APGDT(steps=3, classes=2), L2(0.3), {}),
        slow(attacks.DeepFool(), L2(), {}),
        slow(attacks.MIM(steps=2), L2(0.3), {"eight_bit": True}),
        slow(attacks.Adaptive(base=PGD, draws=2), Linf(0.05), {}),
    ],
)
def test_it_agrees_with_craft(attack, threat, options):
    pixels = np.round(IMAGES * 255).astype(np.uint8)
    found = perturb(attack, MODEL, CRAFTS_KEY, pixels, LABELS, threat, **options)
    assert_close(found, jaxdef.craft(attack, MODEL, pixels, LABELS, threat, **options))
    assert np.abs(found - pixels / 255).max() > 1e-3


def examples(eps, model=CNN, key=KEY, attack=PGD):
    return perturb(attack, model, key, IMAGES, LABELS, L2(eps))


def test_a_sweep_of_radii_traces_once_and_equals_separate_calls():
    chex.clear_trace_counter()
    sweep, radii = jax.jit(jax.vmap(chex.assert_max_traces(examples, 1))), jnp.array([0.1, 0.4])
    for scale in (1, 2):
        assert_close(sweep(scale * radii), np.stack([examples(x) for x in scale * radii]))
    assert np.hypot.reduce((examples(0.4) - IMAGES).reshape(5, -1), 1).min() > 0.3


@pytest.mark.parametrize("platform", ["cuda", "tpu", "cpu"])
@pytest.mark.parametrize("attack", [PGD, slow(attacks.HopSkipJump(queries=9))])
def test_a_sweep_exports_with_no_call_outside_xla(platform, attack):
    sweep, radii = jax.jit(jax.vmap(partial(examples, attack=attack))), jnp.array([0.1, 0.4])
    exported = jax.export.export(sweep, platforms=[platform])(radii)
    text = exported.mlir_module()
    assert "stablehlo.while" in text and "stablehlo.convolution" in text
    assert "callback" not in text and "@jaxdef_" not in text
    if platform == jax.default_backend().replace("gpu", "cuda") and attack is PGD:
        assert_close(exported.call(radii)[1], examples(0.4))


def test_a_single_step_has_no_loop_and_one_pass_each_way():
    step = jax.jit(partial(examples, attack=attacks.FGSM()))
    text = step.trace(0.1).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" not in text and text.count("stablehlo.convolution") == 4


@pytest.mark.slow
def test_vmap_over_keys_and_weights_and_scan_equal_separate_calls():
    def one(key, kernels):
        return examples(0.3, lambda images: convolve(kernels, images), key)

    keys, kernels = jax.random.split(KEY), [np.stack([x, -x[::-1]]) for x in KERNELS]
    expected = np.stack([one(keys[i], [x[i] for x in kernels]) for i in range(2)])
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert_close(jax.vmap(one)(keys, kernels), expected)
    assert_close(jax.lax.scan(lambda _, x: (None, one(*x)), None, (keys, kernels))[1], expected)
    assert_close(jax.vmap(one, (0, None))(keys, KERNELS)[0], expected[0])


@pytest.mark.slow
def test_searches_of_different_lengths_under_vmap_equal_separate_calls():
    def one(queries):
        return perturb(attacks.RayS(queries=queries), MODEL, KEY, IMAGES, LABELS, Linf())

    found = jax.jit(jax.vmap(one))(jnp.array([30, 200]))
    assert_close(found, np.stack([one(30), one(200)]))
    near, nearer = np.abs(found - IMAGES).max((2, 3, 4))
    assert (linear(WEIGHTS, found[1]).argmax(1) != LABELS).all() and nearer.sum() < near.sum()


def test_no_gradient_flows_through_the_examples():
    def loss(weights, images, eps):
        found = perturb(PGD, partial(linear, weights), KEY, images, LABELS, Linf(eps))
        return linear(weights, found).sum(), found

    gradients, found = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(WEIGHTS, IMAGES, 0.1)
    assert_close(gradients[0], np.tile((found - 0.5).sum(0).reshape(-1, 1), 4))
    assert not gradients[1].any() and not gradients[2]


def test_a_key_for_each_image_makes_draws_independent_of_the_batch():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, jnp.arange(5))
    whole = perturb(PGD, MODEL, jax.random.PRNGKey(0), IMAGES, LABELS, L2(0.3))
    assert_close(perturb(PGD, MODEL, keys[3:], IMAGES[3:], LABELS[3:], L2(0.3)), whole[3:])


@pytest.mark.slow
def test_another_kind_of_key_gives_other_draws():
    one, other = (examples(0.3, MODEL, jax.random.key(x, impl="rbg")) for x in (0, 1))
    assert np.abs(one - other).max() > 1e-3


SHARDED = """
import runpy, sys, jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
globals().update({k: v for k, v in runpy.run_path(sys.argv[1]).items() if k[0] != "_"})
batch = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(4)), IMAGES[:4], LABELS[:4]
def one(kernels, *batch, attack=PGD):
    return perturb(attack, partial(convolve, kernels), *batch, L2(0.3))
def given(kernels, *batch):
    return perturb(PGD, jaxdef.Classifier(convolve, kernels), *batch, L2(0.3))
def sharded(function, weights=P(), **options):
    specs = weights, *[P("x")] * 3
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("x"), **options))
def spread(tree):
    return jax.device_put(tree, NamedSharding(mesh, P("x")))
mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
expected, doubled = one(KERNELS, *batch), [np.concatenate([x, x]) for x in KERNELS]
assert_close(sharded(one)(KERNELS, *batch), expected)
assert_close(sharded(one, check_vma=False)(KERNELS, *batch), expected)
for function in (one, given):
    assert_close(sharded(function, P("x"))(doubled, *batch), expected)
asking = partial(one, attack=attacks.HopSkipJump(queries=9))
assert_close(sharded(asking)(KERNELS, *batch)[:2], asking(KERNELS, *(x[:2] for x in batch)))
found = jax.jit(one)(KERNELS, *spread(batch))
assert_close(found, expected)
assert not found.is_fully_replicated
mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
assert_close(sharded(one)(KERNELS, *spread(batch)), expected)
with jax.set_mesh(mesh):
    found = jax.jit(given)(KERNELS, *spread(batch))
    with pytest.raises(InputError, match="pass the weights as"):
        one(jax.device_put(KERNELS, P()), *spread(batch))
assert_close(found, expected)
assert not found.is_fully_replicated
"""


@pytest.mark.slow
def test_two_devices_find_what_one_does():
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", SHARDED, __file__], env=os.environ | variables, check=True
    )


class Rows(jaxdef.Threat):
    """Only the rows from `first` on may change."""

    first: int = 0

    def distance(self, image, point):
        return jnp.abs(point - image).max()

    def project(self, image, point):
        reach = self.eps * (jnp.arange(4) >= self.first)[:, None, None]
        return jnp.clip(point, image - reach, image + reach).clip(0, 1)

    def ascent(self, gradient):
        return jnp.sign(gradient)


@pytest.mark.parametrize("first", [2, np.arange(5)])
def test_a_user_s_threat_is_shared_or_stacked(first):
    threat = Rows(np.full(5, 0.1, "f"), first)
    found = perturb(attacks.FGSM(), MODEL, KEY, IMAGES, LABELS, threat, loss=rival)
    allowed = np.arange(4)[:, None, None] >= np.reshape(first, (-1, 1, 1, 1))
    assert_close(found, IMAGES + 0.1 * allowed * np.sign(toward_rival()))


def test_a_field_that_may_be_shared_or_stacked_is_refused():
    with pytest.raises(InputError, match=r"Rows.first has shape \(4, 4\)"):
        perturb(PGD, MODEL, KEY, IMAGES[:4], LABELS[:4], Rows(np.ones(4), np.ones((4, 4))))


@pytest.mark.slow
def test_a_cascade_keeps_the_first_example_that_fools_the_model():
    weak, strong = attacks.BIM(steps=1, step_size=0.01), attacks.BIM(steps=10)
    arguments = IMAGES, LABELS, Linf(0.1)
    first, second = (perturb(x, MODEL, KEY, *arguments) for x in (weak, strong))
    fooled = linear(WEIGHTS, first).argmax(1) != LABELS
    assert 0 < fooled.sum() < 5
    cascade = attacks.Cascade([weak, strong])
    found = jax.jit(partial(perturb, cascade))(MODEL, KEY, *arguments)
    assert_close(found, np.where(fooled[:, None, None, None], first, second))
    assert_close(found, jaxdef.craft(cascade, MODEL, *arguments))


@pytest.mark.slow
def test_a_boundary_attack_starts_from_an_image_of_the_target_s_class():
    pool = np.clip(0.5 + np.sign(WEIGHTS.T), 0, 1).reshape(4, 4, 4, 3)
    targets, attack = (LABELS + 1) % 4, attacks.HopSkipJump(queries=40)
    options = {"targets": targets, "starts": (pool, np.arange(4))}
    found = perturb(attack, MODEL, KEY, IMAGES, LABELS, L2(), **options)
    assert (linear(WEIGHTS, found).argmax(1) == targets).all()


@pytest.mark.slow
def test_flax_and_pytorch_modules_are_attacked_without_the_host():
    from flax import nnx

    torch = pytest.importorskip("torch")

    class Net(nnx.Module):
        def __init__(self):
            self.weights = nnx.Param(jnp.asarray(WEIGHTS))

        def __call__(self, images):
            return linear(self.weights[...], images)

    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4))
    weights = WEIGHTS.reshape(16, 3, 4).transpose(2, 1, 0).reshape(4, 48)
    module.load_state_dict(
        {"1.weight": torch.tensor(weights), "1.bias": -torch.tensor(weights).sum(1) / 2}
    )
    expected, compiled = examples(0.3, MODEL), jax.jit(partial(examples, model=module))
    assert_close(compiled(0.3), expected)
    assert "callback" not in compiled.lower(0.3).as_text()
    assert_close(nnx.jit(lambda net: examples(0.3, net))(Net()), expected)
    with torch.no_grad():
        module[1].weight.mul_(2), module[1].bias.mul_(2)
    assert_close(examples(0.3, module), examples(0.3, MODEL.replace(params=2 * WEIGHTS)))


@pytest.mark.slow
def test_a_model_with_effects_keeps_them():
    seen = []

    def model(images):
        jax.debug.callback(lambda _: seen.append(1), images)
        return linear(WEIGHTS, images)

    assert_close(examples(0.3, model), examples(0.3, MODEL))
    jax.effects_barrier()
    assert len(seen) == 3 * 5


def test_traced_arguments_that_cannot_be_refused_give_nan():
    images, labels, radii = IMAGES.copy(), LABELS.copy(), np.array([0.1, 0.1, -1, 8, 0.1], "f")
    images[0, 0, 0, 0], labels[1] = -0.5, 4
    found = jax.jit(lambda x, y, eps: perturb(PGD, MODEL, KEY, x, y, Linf(eps)))(
        images, labels, radii
    )
    assert np.isnan(found[:4]).all() and np.abs(found[4] - IMAGES[4]).max() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": attacks.Auto()}, "needs jaxdef.run"),
        ({"attack": attacks.Cascade([PGD, attacks.Auto()])}, "needs jaxdef.run"),
        ({"attack": attacks.PGD}, "pass an instance"),
        ({"key": 0}, "pass jax.random.key"),
        ({"key": jax.random.split(KEY, 2)}, "one for each of 5"),
        ({"images": 2 * IMAGES}, "scale them to"),
        ({"images": IMAGES[0]}, "pass a batch"),
        ({"labels": LABELS + 4}, "classes are 0 to 3"),
        ({"labels": np.eye(4)[LABELS]}, "soft labels need a loss"),
        ({"targets": LABELS}, "its own label"),
        ({"threat": Linf(np.full(3, 0.1))}, "one for each of 5"),
        ({"threat": Linf([0.1] * 4 + [np.inf])}, "finite radius"),
        ({"starts": IMAGES}, "a pair"),
        ({"loss": "ce"}, "pass a function"),
        ({"loss": lambda scores, label: scores}, "must return one float"),
        ({"loss": rival, "attack": attacks.APGDT()}, "APGDT .* would ignore the loss"),
        ({"loss": rival, "attack": attacks.Square()}, "Square .* would ignore the loss"),
        ({"model": jaxdef.BlackBox(partial(linear, WEIGHTS), 4, "logits")}, "gives no gradients"),
    ],
)
def test_misuse_is_named(changes, message):
    usual = {"attack": PGD, "model": MODEL, "key": KEY, "images": IMAGES, "labels": LABELS}
    with pytest.raises(InputError, match=message):
        perturb(**usual | {"threat": Linf(0.1)} | changes)


@pytest.mark.slow
def test_the_training_example_gains_robust_accuracy(sample):
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/adversarial_training.py")
    test, threat = sample.test[:256], example["threat"]
    plain, robust = (
        jaxdef.run(attacks.PGD(steps=10), model, test.images, test.labels, threat).correct
        for model in (example["train"](x, steps=80) for x in (Linf(0), threat))
    )
    assert robust.mean() > plain.mean() + 0.1
