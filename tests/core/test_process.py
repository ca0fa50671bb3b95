"""A process that takes model after model, that was forked, or that meets a damaged cache."""

import os
import subprocess
import sys
import textwrap
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxdef
from jaxdef.adapters import as_defense
from jaxdef.core.runtime import programs
from jaxdef.core.runtime.compilation_cache import cache_compilations

IMAGES = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
# Read at import, since the other tests lift these limits to keep their programs.
LIMITS = {name: getattr(programs, name) for name in ("_MOST_GROWTH", "_MOST_MODELS")}


def run_python(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_an_earlier_models_weights_are_freed_with_its_programs():
    """In a process of its own, so that the other tests keep their programs."""
    found = run_python("""
        import weakref, numpy as np, jaxdef
        from jaxdef.core.runtime import programs
        images, held = np.random.default_rng(0).random((2, 4, 4, 3), np.float32), []
        def model():
            weights = np.ones((48, 3), np.float32).cumsum(1)
            held.append(weakref.ref(weights))
            return lambda x: x.reshape(len(x), -1) @ weights
        programs._MOST_MODELS = 1
        jaxdef.craft(jaxdef.attacks.FGSM(), model(), images, [2, 2], jaxdef.Linf(0.1))
        print(held[0]() is None)
        jaxdef.predict(model(), images)
        print(held[0]() is None)
    """)
    assert found == ["False", "True"]


@pytest.fixture
def process(monkeypatch, tmp_path):
    """A process's use of memory and mappings, as a test sets them, and how often it was freed."""
    state = {"mappings": 1000, "bytes": 1 << 30, "freed": 0}

    def clear_caches():
        state.update(mappings=1000, bytes=1 << 30, freed=state["freed"] + 1)

    for name, value in LIMITS.items():
        monkeypatch.setattr(programs, name, value)
    (tmp_path / "limit").write_text("65530\n")
    monkeypatch.setattr(programs, "_MOST_MAPPINGS", tmp_path / "limit")
    monkeypatch.setattr(programs, "_since_freed", programs._SinceFreed())
    monkeypatch.setattr(programs, "_count_mappings", lambda: state["mappings"])
    monkeypatch.setattr(programs, "_resident_bytes", lambda: state["bytes"])
    monkeypatch.setattr(programs, "_return_unused_memory", lambda: None)
    monkeypatch.setattr(jax, "clear_caches", clear_caches)
    return state


@pytest.mark.parametrize(("mappings", "megabytes"), [(170, 20), (5000, 1), (10, 150), (0, 0)])
def test_any_number_of_models_stay_within_bounds(process, mappings, megabytes):
    for width in range(1000):
        programs.make_room_for(np.empty(width), (4, 4, 3))
        process["mappings"] += mappings
        process["bytes"] += megabytes << 20
        assert process["mappings"] < 45_000 and process["bytes"] < 2 << 30
    assert 10 < process["freed"] < 400


def test_a_large_model_in_use_is_not_compiled_again(process):
    for _ in range(100):
        for width in (1, 2):
            programs.make_room_for(np.empty(width), (4, 4, 3))
            process["bytes"] = 8 << 30
    assert process["freed"] == 0


def test_a_model_keeps_its_programs_until_it_has_been_traced_anew_often(process, monkeypatch):
    traces = iter(range(0, 10_000, 100))
    monkeypatch.setattr(programs.backend, "count_traces", lambda: next(traces))
    freed = []
    for width in (1, 2, 3, 3, 3, 3):
        programs.make_room_for(np.empty(width), (4, 4, 3))
        process["bytes"] += 1 << 30
        freed.append(process["freed"])
    assert freed == [0, 0, 0, 0, 0, 1]


def test_a_pytorch_module_is_known_again_in_a_new_wrapper(process):
    module = pytest.importorskip("torch").nn.Flatten()
    for wrapped in [as_defense(module) for _ in range(5)]:
        programs.make_room_for(wrapped, (4, 4, 3))
        process["bytes"] += 1 << 30
    assert process["freed"] == 0


@pytest.mark.parametrize("use", ["predict", "train"])
def test_work_on_a_model_first_makes_room(process, use):
    process["mappings"] = 60_000
    if use == "train":
        jaxdef.train(IMAGES, [0, 1], recipe=jaxdef.Recipe(epochs=1))
    else:
        jaxdef.predict(lambda x: x.mean((1, 2)), IMAGES)
    assert process["freed"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_forked_child_works_or_is_refused():
    found = run_python("""
        import os, signal, sys, tempfile, jax, numpy as np
        images, model = np.zeros((2, 8, 8, 3), np.float32), lambda x: x.mean((1, 2))
        def in_child(source):
            sys.stdout.flush()
            if not (child := os.fork()):
                signal.alarm(120)
                import jaxdef
                try:
                    eval(source)
                    print("works", flush=True)
                except jaxdef.InputError as error:
                    print("refused" if "spawn" in str(error) else error, flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, source
        jax.numpy.sin(1.0)
        in_child("jaxdef.predict(model, images)")
        import jaxdef
        attack, threat = jaxdef.attacks.FGSM(), jaxdef.Linf(0.1)
        for source in (
            "jaxdef.craft(attack, model, images, [0, 0], threat)",
            "jaxdef.train(images, [0, 1])",
            "threat.distance(images[0], images[1])",
            "jaxdef.load_data('sample')",
        ):
            in_child(source)
    """)
    assert found == ["refused"] * 4 + ["works"]


@pytest.fixture
def cache_folder(tmp_path):
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    for name, value in zip(names, (str(tmp_path), 0), strict=True):
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def as_folder(entry):
    entry.unlink()
    (entry / "inner").mkdir(parents=True)


@pytest.mark.parametrize(
    "damage",
    [lambda x: os.truncate(x, x.stat().st_size // 2), lambda x: x.write_bytes(b""), as_folder],
    ids=["cut short", "empty", "a folder"],
)
def test_a_damaged_compilation_is_replaced_in_silence(cache_folder, damage):
    def compute():
        return jax.jit(lambda x: jnp.sin(x) * 3)(np.float32(1))

    cache_compilations()
    compute()
    (entry,) = cache_folder.glob("*-cache")
    damage(entry)
    with warnings.catch_warnings(action="error"):
        assert compute() == pytest.approx(3 * np.sin(1))
        healed = entry.stat()
        compute()
    assert entry.is_file() and (entry.stat().st_mtime_ns, entry.stat().st_ino) == (
        healed.st_mtime_ns,
        healed.st_ino,
    )
