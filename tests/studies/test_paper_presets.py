"""Every stage of both `paper` presets takes a step, and fits a 40 GB card.

The architectures, optimisers, batch sizes and radii are the papers'; only counts shrink. The
programs are the accelerator's, and the bytes are XLA's account of them on this backend.
"""

import collections
import dataclasses

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import studies
from jaxdef.compiler.kernels import machine
from jaxdef.core.runtime import policy
from jaxdef.core.runtime.backend import on_cpu
from jaxdef.detectors import mixture, triples
from jaxdef.detectors.reconstruction.autoencoder import principal_components
from jaxdef.search import memory
from jaxdef.storage.cache.stages import Stages
from jaxdef.studies.detection import comparison, real_attacks
from jaxdef.studies.detection.protocol import Protocol
from jaxdef.training import loop

pytestmark = pytest.mark.paper

CARD, ROWS, LANES = 40e9, 8, 2
OPEN = {
    jaxdef.defenses.Vote: {"threshold": 1},
    jaxdef.defenses.Threshold: {"confidence": 0.0},
    jaxdef.defenses.Guard: {"threshold": np.inf},
}


def _training_bytes(step, arguments, batch, rows):
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)
    used = step.jitted().lower(*arguments, types).compile().memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return held, used.temp_size_in_bytes


@pytest.fixture
def needs(monkeypatch):
    """Each stage's bytes: for training at the recipe's batch size, and else for `LANES` images."""
    found, stages = collections.defaultdict(int), ["outside the stages"]
    result, fitted, step = Stages._result, memory.fitted, loop._step

    def note(size):
        found[stages[-1]] = max(found[stages[-1]], size)

    def staged(self, stage, *arguments):
        stages.append(stage.rpartition("-")[0])
        note(0)
        try:
            return result(self, stage, *arguments)
        finally:
            print(f"{stages[-1]:<56}{found[stages.pop()] / 1e9:6.2f} GB", flush=True)

    def measured(width, mesh, bytes_for):
        note(bytes_for(width) * max(LANES // width, 1))
        return fitted(width, mesh, bytes_for)

    def small_step(*arguments):
        *arguments, batch = arguments
        batch, wanted = jax.tree.map(lambda x: x[:ROWS], batch), int(arguments[3].batch_size)
        held, scratch = _training_bytes(step, arguments, batch, len(batch[0]))
        # Scaling also multiplies the weights' gradients, so it is a bound that saves compiling.
        if (size := held + scratch * wanted / len(batch[0])) > CARD / 2:
            size = sum(_training_bytes(step, arguments, batch, wanted))
        note(size)
        return step(*arguments, batch)

    monkeypatch.setattr(machine, "host", lambda: None)  # No kernels of our own, as on a GPU.
    monkeypatch.setattr(Stages, "_result", staged)
    monkeypatch.setattr(memory, "fitted", measured)
    monkeypatch.setattr(loop, "_step", small_step)
    few = {"most_lanes": LANES, "probes_at_once": 1, "memory_limit": int(CARD)}
    few["loops_over_convolutions"] = not on_cpu()
    with policy.using(dataclasses.replace(policy.ACCELERATOR, **few)):
        yield found


@pytest.fixture(params=["gray", "colour"])
def data(request, sample):
    """Networks so barely trained get little right, so the test images are one under every label.

    Each is there four times, since a random defense may answer differently each time.
    """
    train = sample.train[:1000]
    pixels = train.pixels
    if request.param == "colour":
        pixels = np.pad(pixels, ((0, 0), (2, 2), (2, 2), (0, 0)))
        pixels = np.concatenate([np.roll(pixels, shift, 1) for shift in range(3)], -1)
    labels = np.tile(np.arange(sample.num_classes, dtype=np.int32), 4)
    test = jaxdef.Split(pixels[0 * labels], labels)
    return jaxdef.Dataset("tiny", sample.class_names, test, jaxdef.Split(pixels, train.labels))


def _one_step_of_each(preset):
    changes = {}
    for name, value in vars(preset).items():
        if isinstance(value, jaxdef.Recipe):
            changes[name] = value.replace(epochs=1)
        elif isinstance(value, jaxdef.GradientAttack):
            changes[name] = value.replace(steps=1)
    return changes


def _assert_they_fit(needs):
    # The engine lowers its lanes until they take three quarters of the card.
    assert not {stage: size for stage, size in needs.items() if size > 0.75 * CARD}
    assert all(size > 0 for stage, size in needs.items() if stage.startswith("train-"))


def test_buzz(data, needs):
    changes = _one_step_of_each(studies.BuzzStudy(data, "paper", held_out=2).preset)
    changes |= dict.fromkeys(["boundary_images", "penalty_steps", "penalty_searches"], 1)
    changes |= dict.fromkeys(["held_out", "rounds", "queries", "zone_points", "madry_steps"], 2)
    changes |= dict.fromkeys(["sign_images", "penalty_images", "seed_images"], 4)
    study = studies.BuzzStudy(data, "paper", train_images=ROWS, **changes)

    rows = {name: study.defense(name) for name in study.defenses}
    # Only what a defense gets right is attacked, so none may abstain.
    rows |= {x: y.replace(**OPEN[type(y)]) for x, y in rows.items() if type(y) in OPEN}
    attacks = {
        name: (x.replace(steps=1) if hasattr(x, "steps") else x, threat)
        for name, (x, threat) in study.attacks.items()
    }
    results = studies.rank_defenses(study, rows, attacks)
    assert {row.subject for row in results.rows if row.metric == "defense_accuracy"} == {*rows}
    _assert_they_fit(needs)


def test_detection(data, needs, monkeypatch):
    def as_predicted(protocol, name, split):
        pixels = split.pixels[:LANES]
        return jaxdef.Split(pixels, jaxdef.predict(protocol.study.victim, pixels).label)

    def all_kept(victim, clean, labels, examples, seed, noise=None):
        examples = triples.to_bytes(examples)
        noisy = triples.with_noise(clean, examples, seed)
        return triples.Triples(clean, noisy, examples, np.arange(len(clean)))

    def few_components(images, domain, latent, seed):
        return principal_components(images, domain, len(images) // 2, seed)

    monkeypatch.setattr("jaxdef.studies.detection.study.principal_components", few_components)
    monkeypatch.setattr(Protocol, "_correct", as_predicted)
    for module in (triples, mixture, real_attacks):
        monkeypatch.setattr(module, "triples_from", all_kept)
    changes = _one_step_of_each(studies.DetectionStudy(data, "paper", held_out=50).preset)
    changes |= {"train_images": 32, "held_out": 50, "side_images": 16, "patch_images": 1}
    changes |= dict.fromkeys(["test_images", "robust_steps", "queries", "adaptive_images"], 2)
    study = studies.DetectionStudy(data, "paper", **changes)

    analyses = [x for x in comparison.ANALYSES if x != "umap"]  # That runs on the host.
    results = studies.compare_detectors(study, analyses=analyses)
    assert {row.subject for row in results.rows if row.metric == "auc"} >= {*study.detectors}
    _assert_they_fit(needs)
