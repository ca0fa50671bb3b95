import gc
import os
from importlib.metadata import version

# Tracing and compiling dominate these tests, so each setting here shortens one of them.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
    " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
)
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share any GPU.
os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
gc.set_threshold(200_000, 50, 100)

import jax
import numpy as np
import pytest
from hypothesis import settings

import jaxdef
from jaxdef.core.runtime import disk_cache, programs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("it tests what jaxdef does only on a CPU")


@pytest.fixture(scope="session", autouse=True)
def _references_in_float32():
    """On a GPU, JAX would compute the tests' own reference values in TF32."""
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def _private_compilation_cache(tmp_path_factory):
    """Tests share what they compile, and leave the user's own cache alone."""
    if not jax.config.jax_compilation_cache_dir:
        folder = tmp_path_factory.getbasetemp()
        folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session", autouse=True)
def _no_saved_programs():
    """A saved program's key cannot see what a test has patched, so only subprocesses save any."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "folder", lambda: None)
        yield


@pytest.fixture(autouse=True)
def _room_for_programs(monkeypatch):
    """Tests share their compiled programs, so these are freed only when mappings run short."""
    monkeypatch.setattr(programs, "_MOST_GROWTH", 1 << 50)
    monkeypatch.setattr(programs, "_MOST_MODELS", 1 << 30)
    programs.make_room_for_programs()


@pytest.fixture(scope="session")
def sample():
    return jaxdef.load_data("sample")


@pytest.fixture(scope="session")
def network(sample):
    train = sample.train[:2000]
    return jaxdef.train(train.pixels, train.labels, recipe=jaxdef.Recipe(epochs=2))


@pytest.fixture(scope="session")
def right(sample, network):
    """Test images that `network` gets right."""
    test = sample.test[:64]
    return test[np.flatnonzero(jaxdef.predict(network, test.pixels).label == test.labels)[:32]]
