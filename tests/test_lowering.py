"""Every attack, defense, detector and training step lowers for CUDA and TPU, without the host.

Lowering needs no such device. It shows that each operation has a rule there, and nothing of speed.
"""

import functools
import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, Linf, Recipe, attacks, defenses, detectors
from jaxdef.attacks.autoattack import attacks_of
from jaxdef.auto.plan import plan
from jaxdef.auto.probe import Findings
from jaxdef.compiler.kernels import machine
from jaxdef.core.jpeg import Jpeg
from jaxdef.core.precision import Rounded
from jaxdef.core.pytree import as_arrays, is_built_in
from jaxdef.core.runtime.policy import ACCELERATOR, using
from jaxdef.defenses.anchor import train_anchor
from jaxdef.search import lane
from jaxdef.search.step import Job, Search, harvest_one, start_one
from jaxdef.testing.toy import toy_problem
from jaxdef.training import loop
from jaxdef.training.flow import untrained_flow

pytestmark = pytest.mark.slow

KEY, SHAPE, THREAT = jax.random.key(0), (8, 8, 3), Linf(0.1)
TOY, IMAGES, _ = toy_problem(16, SHAPE)
LABELS, DATA = np.arange(16) % 4, (IMAGES, np.arange(16) % 4)
BRIEF = Recipe(1, 16, "adam")
# For ADP's determinant: the TPU compiler's own operation, and CUDA's libraries.
ON_DEVICE = re.compile(r"LuDecomposition|cu(solver)?_\w+")


def custom_calls(function, *arguments, platforms=("cuda", "tpu")):
    """JAX itself refuses to export a host callback."""
    exported = jax.export.export(jax.jit(function), platforms=platforms)
    return set(re.findall(r"custom_call @([\w.]+)", exported(*as_arrays(arguments)).mlir_module()))


def assert_lowers(function, *arguments):
    assert not [
        name for name in custom_calls(function, *arguments) if not ON_DEVICE.fullmatch(name)
    ]


@pytest.fixture(scope="module", autouse=True)
def steps():
    """The arguments of the training steps, which are recorded and not taken."""
    recorded, step = [], loop._step.__wrapped__

    def record(mesh, state, *arguments):
        recorded.append((functools.partial(step, mesh), state, *arguments))
        return state, np.float32(0.1)

    with pytest.MonkeyPatch.context() as patch, using(ACCELERATOR):
        patch.setattr(machine, "host", lambda: None)
        patch.setattr(loop, "_step", record)
        yield recorded


@functools.cache
def net():
    return jaxdef.train(*DATA, recipe=BRIEF)


@functools.cache
def vae(domain):
    return detectors.train_vae(IMAGES, domain, BRIEF, latent=4)


def behind(transform):
    return defenses.Preprocess(transform, TOY)


def secret(family):
    return defenses.SecretTransform.draw(SHAPE, 8, family=family, seed=0)


def chosen_by_auto():
    passes = plan(attacks.Auto(), Findings(True, True, True, True, True), THREAT)
    return [x.attack for x in {jax.tree.structure(x.attack): x for x in passes}.values()]


PLAIN = """ADBA APGDCE APGDT Anneal BIM BSR Bidirectional Blinded CW DeepFool Drift EAD FAB FGSM FMN
HopSkipJump InputDiversity MIM OARS PGD RayS Repeated ScoreDrift Square TAIG TranslationSmoothing
TtBA VarianceTuning PastGates PatchPGD PatchRS Prune SparsePGD SparseRS"""
ATTACKS = {
    **{name: lambda name=name: [getattr(attacks, name)()] for name in PLAIN.split()},
    "Adaptive": lambda: [attacks.Adaptive(base=attacks.PGD(), surrogate=TOY)],
    "Auto": chosen_by_auto,
    "AutoAttack": lambda: attacks_of("rand", THREAT).attacks[1:],  # The others are listed above.
    "CGAttack": lambda: [attacks.CGAttack(flow=untrained_flow(SHAPE, 1, 4, 0))],
    "FarSide": lambda: [attacks.FarSide(surrogate=TOY)],
    "PriorGuided": lambda: [attacks.PriorGuided(surrogate=TOY)],
}
# These branch on the norm, or between them call every method of every threat. The other attacks
# trace the same code of their own in each norm.
IN_EVERY_NORM = {
    *("APGDT", "Anneal", "Blinded", "Drift", "EAD", "FAB", "FMN"),
    *("HopSkipJump", "PGD", "Square", "VarianceTuning"),
}
FUNCTIONS = {
    "AAA": lambda: defenses.AAA(TOY),
    "Blacklight": lambda: defenses.Blacklight(TOY, history=8),
    "RandomNoise": lambda: behind(defenses.RandomNoise()),
    "Smoothing": lambda: defenses.Smoothing(TOY),
    "Barrage": lambda: behind(defenses.Barrage(2)),
    "Ensemble": lambda: defenses.Ensemble([net(), net()], mean_probabilities=True),
    "Guard": lambda: defenses.Guard(TOY, FUNCTIONS["OddsDetector"](), 0.0),
    "GuardedAnchor": lambda: defenses.GuardedAnchor(TOY, behind(defenses.RandomNoise()), [net()]),
    "OddsDetector": lambda: defenses.OddsDetector.fit(TOY, IMAGES, draws=2),
    "Preprocess": lambda: behind(secret("offset")),
    "RandomMember": lambda: defenses.RandomMember([net(), net()]),
    "RandomResize": lambda: behind(defenses.RandomResize()),
    "SecretTransform": lambda: behind(secret("affine")),
    "Subset": lambda: defenses.Subset(TOY, [0, 2]),
    "Threshold": lambda: defenses.Threshold(TOY, 0.5),
    "Vote": lambda: defenses.Vote([net(), net(), TOY], voters=2),
    "ActivationChange": lambda: detectors.ActivationChange(net(), defenses.RandomResize()),
    "Activations": lambda: detectors.Activations(net()),
    "FRD": lambda: detectors.FRD(net(), vae("phase")),
    "FittedDetector": lambda: detectors.fit(detectors.Activations(net()), IMAGES, 1 - IMAGES),
    "JointReconstruction": lambda: detectors.JointReconstruction(vae("amplitude"), vae("phase")),
    "KDBU": lambda: detectors.KDBU.of(net(), *DATA),
    "LID": lambda: detectors.LID.of(net(), IMAGES, neighbours=4),
    "Layers": lambda: detectors.Activations(detectors.Layers(lambda x: net()(KEY, x).scores)),
    "MRD": lambda: detectors.MRD(net()),
    "MagNet": lambda: detectors.MagNet.of(TOY, IMAGES, BRIEF),
    "Mahalanobis": lambda: detectors.Mahalanobis.of(net(), *DATA, eps=0.01),
    "PRD": lambda: detectors.PRD(net(), vae("pixel")),
    "SID": lambda: detectors.SID.of(net(), *DATA, recipe=BRIEF),
}
TRAINING = {
    "Supervised": lambda: jaxdef.train(*DATA, recipe=Recipe(1, shift=1, flip=True)),
    "VaeTrainer": lambda: detectors.train_vae(IMAGES, "phase", BRIEF, latent=4),
    "_RefinerTrainer": lambda: detectors.train_vae(IMAGES, "pixel", BRIEF, latent=4, refine=True),
    "AgainstAttack": lambda: defenses.train_madry(
        *DATA, THREAT, recipe=Recipe(1, 16, "sgd", precision="bfloat16")
    ),
    "_OnNoisyImages": lambda: train_anchor(*DATA, 0.1, "small-cnn", BRIEF, None, 0),
    "_AgainstSources": lambda: defenses.train_tramer(*DATA, THREAT, [TOY], recipe=BRIEF),
    "_SimCLR": lambda: detectors.train_simclr(IMAGES, "small-cnn", BRIEF),
    "_CdVaeTrainer": lambda: detectors.train_cd_vae(*DATA, recipe=BRIEF, latent=4),
    "_AdpTrainer": lambda: defenses.train_adp(*DATA, 4, recipe=BRIEF, num_classes=5),
    "_MaskedAutoencoder": lambda: detectors.train_mae(IMAGES, recipe=BRIEF),
    "_FlowTrainer": lambda: jaxdef.train_flow([TOY], *DATA, THREAT, BRIEF, steps=1, width=4),
    "_DenoiserTrainer": lambda: detectors.MagNet.of(TOY, IMAGES, BRIEF),
    "_HeadTrainer": lambda: detectors.fit(detectors.Activations(net()), IMAGES, 1 - IMAGES),
}


def test_every_public_class_and_every_trainer_has_a_case():
    public = {
        name
        for module in (attacks, defenses, detectors)
        for name in module.__all__
        if isinstance(getattr(module, name), type)
    }
    # An abstract class, plain data, and one with a test of its own.
    assert public == {*ATTACKS, *FUNCTIONS, "Method", "Triples", "Cascade"}

    def below(kind):
        return {x for child in kind.__subclasses__() for x in (child, *below(child))}

    for package in ("defenses", "detectors", "studies", "training"):
        path = importlib.import_module(f"jaxdef.{package}").__path__
        for module in pkgutil.walk_packages(path, f"jaxdef.{package}."):
            importlib.import_module(module.name)
    trainers = {x.__name__ for x in below(loop.Trainer) if is_built_in(x)}
    assert trainers - {"NetworkTrainer"} == set(TRAINING)  # That one is only a base class.


def assert_search_lowers(attack, model, threat, eight_bit=False):
    """The start, the engine's loop over the rewritten step, and the end."""
    search = Search(attack, model, threat, KEY, True, False, np.arange(2), 4, eight_bit, None, True)
    starts = np.zeros((2, attack.num_starts, *SHAPE), np.float32)
    jobs = Job(np.arange(2), IMAGES[:2], jaxdef.Untargeted(LABELS[:2]), starts)

    def whole(search, jobs):
        lanes = jax.vmap(start_one, (None, 0, None))(search, jobs, search.key)
        models, rest = search.split()
        step = lane.step_program(search, jobs, lanes)
        shared = step.prepare_in_trace(models), rest, lane.Until(2, 0.5)
        lanes, _ = lane.advance.__wrapped__(step, True, shared, jobs, lanes)
        return jax.vmap(harvest_one, (None, 0, 0))(search, jobs, lanes)

    assert_lowers(whole, search, jobs)


@pytest.mark.parametrize("name", ATTACKS)
def test_attacks(name):
    threats = {"linf": THREAT, "l2": L2(0.5), "l1": L1(1.0)}
    threats |= {"l0": jaxdef.L0(3), "patch": jaxdef.Patch(3)}
    for attack in ATTACKS[name]():
        for norm in attack.norms if name in IN_EVERY_NORM else attack.norms[:1]:
            assert_search_lowers(attack, TOY, threats[norm], eight_bit=norm == "linf")


def test_jpeg_and_its_gradient():
    assert_lowers(lambda codec, x: jax.vjp(codec, x)[1](codec(x)), Jpeg(75), IMAGES[0])


@pytest.mark.parametrize("precision", ["bfloat16", "tensorfloat32"])
def test_a_search_in_less_precision(precision):
    rounded = Rounded(defenses.Ensemble([net(), net()]), precision)
    assert_search_lowers(attacks.PGD(), rounded, THREAT)


def test_a_cascade_in_perturb():
    cascade = attacks.Cascade([attacks.PGD(), attacks.HopSkipJump()])
    assert_lowers(
        lambda model, x: jaxdef.perturb(cascade, model, KEY, x, LABELS, THREAT), net(), IMAGES
    )


def with_gradient(function, key, images):
    def total(images):
        outputs = function(key, images)
        return sum(jnp.sum(x, dtype=float) for x in jax.tree.leaves(outputs)), outputs

    return jax.grad(total, has_aux=True)(images)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_defenses_and_detectors(name):
    assert_lowers(with_gradient, FUNCTIONS[name](), KEY, IMAGES[:2])


@pytest.mark.parametrize("name", TRAINING)
def test_training_steps(name, steps):
    TRAINING[name]()
    assert type(steps[-1][2]).__name__ == name
    assert_lowers(*steps[-1])


def test_a_cpus_custom_call_would_be_noticed():
    names = custom_calls(jnp.linalg.slogdet, np.eye(4, dtype="f"), platforms=["cpu"])
    assert names and not any(map(ON_DEVICE.fullmatch, names))


def test_a_black_box_needs_the_host():
    box = jaxdef.BlackBox(lambda x: np.zeros(len(x), int), 2)
    with pytest.raises((NotImplementedError, ValueError), match="callback"):
        assert_lowers(box.__call__, KEY, IMAGES)
