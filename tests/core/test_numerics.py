"""Precision and repeatability on an accelerator, read from the programs that it would get."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, Recipe, attacks, defenses, detectors
from jaxdef.core.runtime import backend
from jaxdef.testing.toy import toy_problem
from jaxdef.training import loop

TOY, IMAGES, LABELS = toy_problem(4, (4, 6, 3))


def products(text):
    """The operands' type and the precision of each convolution and matrix product."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    kinds = (re.search(r": \(tensor<(?:\d+x)*(\w+)>", x)[1] for x in lines)
    levels = (re.search("HIGHEST|HIGH|$", x)[0] or "DEFAULT" for x in lines)
    return set(zip(kinds, levels, strict=True))


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("float32", {("f32", "HIGHEST")}),
        ("tensorfloat32", {("f32", "HIGH"), ("f32", "HIGHEST")}),  # Muon's own are exact.
        # The first convolution keeps the pixels out of bfloat16.
        ("bfloat16", {("bf16", "DEFAULT"), ("f32", "HIGH"), ("f32", "HIGHEST")}),
    ],
)
def test_a_training_step_lowers_in_its_precision(sample, monkeypatch, precision, expected):
    step, train = loop._step.jitted(), sample.train[:8]

    def export(*arguments):
        exported = jax.export.export(step, platforms=["cuda", "tpu"])(*arguments)
        raise InterruptedError(exported.mlir_module())

    monkeypatch.setattr(loop, "_step", export)
    monkeypatch.setattr("jaxdef.compiler.kernels.machine.host", lambda: None)
    with pytest.raises(InterruptedError) as stopped:
        jaxdef.train(train.pixels, train.labels, recipe=Recipe(precision=precision))
    assert products(str(stopped.value)) == expected


def test_every_compiled_program_is_in_full_float32():
    gradient = backend.compiled(jax.grad(lambda x: (x @ x).sum())).jitted()
    exported = jax.export.export(gradient, platforms=["cuda"])(np.eye(2, dtype=np.float32))
    assert products(exported.mlir_module()) == {("f32", "HIGHEST")}


@pytest.mark.slow
def test_predicting_searching_and_detecting_ask_for_full_float32(network, sample, tmp_path):
    """A program states its precisions in the same way for every backend."""
    images, labels = sample.test[:24].images, sample.test[:24].labels
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        method = detectors.Mahalanobis.of(network, images, labels, eps=0)
        detector = detectors.fit(method, images, 0.5 * images)
        guard = defenses.Guard.calibrated(network, detector, images)
        jaxdef.run(attacks.FGSM(), guard, images[:4], labels[:4], Linf(0.1))
    finally:
        jax.config.update("jax_dump_ir_to", "")
    assert products("".join(x.read_text() for x in tmp_path.iterdir())) == {("f32", "HIGHEST")}


@pytest.mark.slow
def test_adversarial_training_takes_tensorfloat32(sample, tmp_path):
    train, recipe = sample.train[:64], Recipe(epochs=1, precision="tensorfloat32")
    jaxdef.save(
        tmp_path / "saved",
        defenses.train_madry(train.pixels, train.labels, threat=Linf(0.1), recipe=recipe),
    )
    assert np.isfinite(jaxdef.predict(jaxdef.load(tmp_path / "saved"), train.pixels).scores).all()


def test_an_unknown_precision_is_refused():
    with pytest.raises(jaxdef.InputError, match="use auto, float32, tensorfloat32 or bfloat16"):
        jaxdef.run(attacks.FGSM(), TOY, IMAGES, LABELS, Linf(0.1), precision="tf32")
    with pytest.raises(jaxdef.InputError, match="use float32, tensorfloat32 or bfloat16"):
        Recipe(precision="tf32")


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_a_model_that_rounds_is_judged_as_given(half):
    def squares(images):
        rounded = images.reshape(len(images), -1).astype(half)
        return (rounded * rounded).astype(np.float32)

    np.testing.assert_array_equal(jaxdef.predict(squares, IMAGES).scores, squares(IMAGES))


def test_determinism_is_an_option_of_each_program(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("JAXDEF_DETERMINISTIC", raising=False)
    double = backend.compiled(lambda x: 2 * x)
    assert "xla_gpu_deterministic_ops" not in backend._compiler_options(False)
    usual = double.jitted()
    monkeypatch.setenv("JAXDEF_DETERMINISTIC", "1")
    assert backend._compiler_options(False)["xla_gpu_deterministic_ops"]
    assert double.jitted() is not usual and double(1.0) == 2  # XLA refuses an unknown option.
    monkeypatch.setenv("JAXDEF_DETERMINISTIC", "yes")
    with pytest.raises(jaxdef.InputError, match="JAXDEF_DETERMINISTIC is 'yes'"):
        double(1.0)
