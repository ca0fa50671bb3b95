"""After any edit, a figure is that of the edited code. With no edit, nothing is done twice."""

import json
import os
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Classifier, Linf, Verdict, attacks, defenses
from jaxdef.adapters import as_defense
from jaxdef.adapters.behaviour import Behaviour
from jaxdef.loading.user_files import call_factory
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.fingerprints.objects import Identity

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.uniform(0.3, 0.7, (8, 2, 2, 1)).astype(np.float32)
WEIGHTS = GENERATOR.normal(size=(4, 2)).astype(np.float32)
SCORES = (IMAGES.reshape(8, 4) - 0.5) @ WEIGHTS
LABELS = SCORES.argmax(1)
GAIN = 1.0
GAINS = np.ones(2, np.float32)


@pytest.fixture
def edit(monkeypatch):
    """Sets the globals, as running a notebook's cell again does."""

    def edit(gain):
        monkeypatch.setitem(globals(), "GAIN", gain)
        GAINS[:] = gain

    yield edit
    GAINS[:] = 1


@pytest.fixture
def compilations():
    """A list that grows whenever JAX prepares a program."""
    seen = []

    def note(event, seconds, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def linear(weights, images):
    return (images.reshape(len(images), -1) - 0.5) @ weights


def scaled(weights, images):
    return GAIN * linear(weights, images)


class Linen(nn.Module):
    def __call__(self, images):
        return scaled(WEIGHTS, images)


class Own(jaxdef.Defense):
    def __call__(self, key, images):
        return Verdict.from_logits(scaled(WEIGHTS, images))


class Contrast(jaxdef.Transform):
    def __call__(self, key, images):
        return 0.5 + GAIN * (images - 0.5)


def scan_step(scores, _):
    return GAIN * scores, None


def through_callback(weights, images):
    gain = GAIN  # The callback captures this value, so it too is part of the trace.
    scores = linear(weights, images)
    return jax.pure_callback(lambda x: gain * x, scores, scores, vmap_method="expand_dims")


inner_jit = jax.jit(scaled)
PLAIN = Classifier(linear, WEIGHTS)
MODELS = {
    "classifier": lambda: Classifier(scaled, WEIGHTS),
    "linen": lambda: Classifier(Linen().apply, {}),
    "subclass": Own,
    "transform": lambda: defenses.Preprocess(Contrast(), PLAIN),
    "inner jit": lambda: lambda x: inner_jit(WEIGHTS, x),
    "scan": lambda: lambda x: jax.lax.scan(scan_step, linear(WEIGHTS, x), length=1)[0],
    "written array": lambda: Classifier(lambda w, x: linear(w, x) * GAINS, WEIGHTS),
    "callback": lambda: Classifier(through_callback, WEIGHTS),
}


@pytest.mark.parametrize("kind", MODELS)
def test_predict_follows_an_edit(kind, edit):
    model = MODELS[kind]()
    for gain in (1.0, -2.0):
        edit(gain)
        np.testing.assert_allclose(jaxdef.predict(model, IMAGES).scores, gain * SCORES, atol=1e-5)


def test_judge_and_a_guard_follow_an_edit_to_a_detector(edit):
    class Brightness(jaxdef.Detector):
        def __call__(self, key, images):
            return GAIN * images.mean((1, 2, 3))

    guard = defenses.Guard(PLAIN, Brightness(), 0.0)
    for gain, expected in ((-1.0, LABELS), (1.0, jaxdef.ABSTAIN)):
        edit(gain)
        assert (jaxdef.judge(guard, IMAGES, LABELS, IMAGES, Linf(0.1)).prediction == expected).all()


@jax.custom_vjp
def own_backward(x):
    return x


own_backward.defvjp(lambda x: (x, None), lambda _, gradient: (GAIN * gradient,))


class OwnAttack(attacks.FGSM):
    def step(self, objective, point):
        probe, task = objective.probe(point), objective.task
        return task.project(point + GAIN * jnp.sign(probe.gradient)), probe


class OwnThreat(Linf):
    def ascent(self, gradient):
        return GAIN * jnp.sign(gradient)


SEARCHES = {
    "derivative": (attacks.FGSM(), Classifier(lambda w, x: linear(w, own_backward(x)), WEIGHTS)),
    "attack": (OwnAttack(), PLAIN),
    "threat": (attacks.FGSM(), PLAIN),
}


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
@pytest.mark.parametrize("kind", SEARCHES)
def test_craft_follows_an_edit(kind, edit):
    attack, model = SEARCHES[kind]
    threat, other_gain = (OwnThreat(0.01), 0.5) if kind == "threat" else (Linf(0.01), -1.0)
    towards_the_other_class = np.sign(WEIGHTS.T[1 - LABELS] - WEIGHTS.T[LABELS])
    for gain in (1.0, other_gain):
        edit(gain)
        change = (jaxdef.craft(attack, model, IMAGES, LABELS, threat) - IMAGES).reshape(8, 4)
        np.testing.assert_allclose(change, gain * 0.01 * towards_the_other_class, atol=1e-6)


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_an_edit_is_followed_after_the_caches_were_cleared_in_the_middle_of_a_run(edit):
    class Clearing(attacks.FGSM):
        def init(self, key, task):
            if not cleared:  # As when this attack, or another model of a grid, has been edited.
                cleared.append(jax.clear_caches())
            return super().init(key, task)

    model, cleared = Classifier(lambda w, x: scaled(w, x), WEIGHTS), []
    jaxdef.run(Clearing(), model, IMAGES, LABELS, Linf(0.01))
    edit(-1.0)
    np.testing.assert_allclose(jaxdef.predict(model, IMAGES).scores, -SCORES, atol=1e-5)


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_an_edit_is_followed_when_a_model_comes_back_outside_its_wrapper(tmp_path, edit):
    source, threat = Classifier(lambda w, x: scaled(w, x), WEIGHTS), Linf(0.01)
    jaxdef.craft(attacks.FGSM(), defenses.Ensemble([source]), IMAGES, LABELS, threat)
    edit(-1.0)
    jaxdef.evaluate("fgsm", PLAIN, IMAGES, LABELS, threat, sources=[source], out=tmp_path)
    change = (np.load(tmp_path / "adversarial/fgsm.npz")["x_adv"] - IMAGES).reshape(8, 4)
    towards_the_label = np.sign(WEIGHTS.T[LABELS] - WEIGHTS.T[1 - LABELS])
    np.testing.assert_allclose(change, 0.01 * towards_the_label, atol=1e-6)


def evaluate(model, out):
    """The clean accuracy, and whether the attack's stage was reused."""
    results = jaxdef.evaluate("fgsm", {"m": model}, IMAGES, LABELS, Linf(0.01), out=out)
    (stage,) = json.loads((out / "run.json").read_text())["stages"].values()
    return results.select(metric="clean_accuracy").rows[0].value, stage["reused"]


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_evaluate_follows_an_edit_and_reuses_the_work_of_an_edit_that_is_undone(tmp_path, edit):
    def shifted(weights, images):
        return linear(weights, images) + (GAIN - 1) * np.float32([0, 0.1])

    model, found = Classifier(jax.jit(shifted), WEIGHTS), []
    for gain in (1.0, 3.0, 1.0):
        edit(gain)
        found.append(evaluate(model, tmp_path))
    edited = np.mean((SCORES + np.float32([0, 0.2])).argmax(1) == LABELS)
    assert found == [(1, False), (edited, False), (1, True)] and edited < 1


def test_a_model_file_follows_its_helper_and_the_files_that_the_helper_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    helper, gain = tmp_path / "helper_with_gain.py", tmp_path / "gain.txt"
    (tmp_path / "m.py").write_text("from helper_with_gain import GAIN\nbuild = lambda: GAIN")
    reading = "import pathlib\nGAIN = int(pathlib.Path(__file__).with_name('gain.txt').read_text())"
    found = []
    for code, text in ((reading, "1"), (None, "20"), (reading + " + 300", None)):
        for file, content in ((helper, code), (gain, text)):
            if content:
                file.write_text(content)
        found.append(call_factory(f"{tmp_path}/m.py:build"))
    assert found == [1, 20, 320]


def test_new_weights_and_radii_compile_nothing(compilations):
    def attack(weights, radius):
        model = defenses.Preprocess(Contrast(), Classifier(inner_jit, weights))
        jaxdef.run(OwnAttack(), model, IMAGES, LABELS, Linf(radius))

    attack(WEIGHTS, 0.01)
    assert compilations
    compilations.clear()
    attack(2 * WEIGHTS, 0.02)
    assert not compilations


def identity(model):
    hasher = Identity()
    digest = hasher.of(Behaviour(as_defense(model), IMAGES))
    return None if hasher.unidentified else digest


def test_only_what_a_model_computes_counts(tmp_path):
    calls, path = [], tmp_path / "weights"

    def model(images):
        calls.append(globals()["GAIN"])
        return linear(np.load(path.with_suffix(".npy")), images)

    found = []
    for weights in (WEIGHTS, WEIGHTS, np.nextafter(WEIGHTS, 9)):
        np.save(path, weights)
        found.append(identity(model))
    assert found[0] and found[0] == found[1] != found[2]


def test_a_callback_is_known_by_its_answers_too(tmp_path):
    def load(scores):  # Reading this code does not show which file it opens.
        return scores * np.load((tmp_path / "gain").with_suffix(".npy"))

    def model(images):
        scores = linear(WEIGHTS, images)
        return jax.pure_callback(load, scores, scores, vmap_method="expand_dims")

    found = []
    for gain in (1, 1, 2):
        np.save(tmp_path / "gain", np.float32(gain))
        found.append(identity(model))
    assert found[0] and found[0] == found[1] != found[2]


def test_a_black_box_is_known_by_its_version_and_never_asked():
    queries = []

    def guarded(version):
        box = jaxdef.BlackBox(queries.append, 2, "logits", version)
        return defenses.Preprocess(Contrast(), box)

    first, same, other, unnamed = (identity(guarded(x)) for x in ("a", "a", "b", None))
    assert first and first == same != other and unnamed is None and not queries


MODULES = """
import numpy as np, torch
LIMIT = 2

class Branching(torch.nn.Module):
    def __init__(self, noise=0):
        super().__init__()
        self.noise, self.generator = noise, np.random.default_rng()
        self.weight = torch.nn.Parameter(torch.arange(8.0).reshape(4, 2))

    def forward(self, x):
        if self.noise:
            x = x + torch.from_numpy(self.generator.normal(0, self.noise, x.shape)).float()
        return (-x if x.max() > LIMIT else x).flatten(1) @ self.weight
"""


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_module_that_does_not_compile_is_known_by_all_that_it_reads(noise):
    pytest.importorskip("torch")
    exec(MODULES, names := {"__name__": "__main__"})
    module = names["Branching"](noise)
    found = [identity(module)]
    assert found[0] and identity(names["Branching"](noise)) == found[0]
    names["LIMIT"] = 3  # No probe image takes that branch.
    found.append(identity(module))
    module.weight.data[:, 1] *= -1
    assert len({*found, identity(module)}) == 3
    module.log = (line for line in ())
    assert identity(module) is None


def test_a_step_that_runs_only_without_gradients_counts():
    torch = pytest.importorskip("torch")

    class Guarded(torch.nn.Module):
        gain = 1.001

        def forward(self, x):
            return x.flatten(1) * (1 if torch.is_grad_enabled() else self.gain)

    first = identity(module := Guarded())
    module.gain = 1.002
    assert first and identity(module) != first


def test_training_follows_an_edit(edit):
    class Head(nn.Module):
        @nn.compact
        def __call__(self, images):
            return nn.Dense(2)(GAIN * images.reshape(len(images), -1))

    arch, kernels = Head(), []
    for gain in (1.0, -1.0):
        edit(gain)
        trained = jaxdef.train(IMAGES, LABELS, arch, jaxdef.Recipe(1, 8, "adam", 0.01))
        kernels.append(trained.params["params"]["Dense_0"]["kernel"])
    assert not np.array_equal(*kernels)


def test_a_stage_runs_a_users_jitted_code_as_it_is_now(tmp_path, edit):
    for gain in (1.0, 2.0):
        edit(gain)
        found = Stages(tmp_path).run("scores", inner_jit, WEIGHTS, IMAGES)
        np.testing.assert_allclose(found, gain * SCORES, atol=1e-6)


def test_a_module_is_tried_again_once_it_has_changed(edit, compilations):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    held = defenses.Threshold(module, 0.0)
    jaxdef.predict(held, IMAGES)
    compilations.clear()
    module[1].bias.data += 1
    assert jaxdef.predict(held, IMAGES).scores.shape == (8, 2) and not compilations
    module[1] = torch.nn.Linear(4, 5)
    expected = module(torch.from_numpy(IMAGES)).detach()
    np.testing.assert_allclose(jaxdef.predict(held, IMAGES).scores, expected, atol=1e-6)


def identities():
    extra = [defenses.Preprocess(Contrast(), jaxdef.BlackBox(abs, 2, version="1"))]
    return [identity(x) for x in (*(make() for make in MODELS.values()), *extra)]


@pytest.mark.slow
def test_another_process_finds_the_same_identities():
    script = f"import runpy; print(*runpy.run_path({__file__!r})['identities']())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == identities() and len(set(printed.split())) == len(MODELS) + 1
