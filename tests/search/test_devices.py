"""Other numbers of devices and processes need interpreters of their own."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef.cli import main
from jaxdef.core.runtime import devices, policy
from jaxdef.search import schedule
from jaxdef.testing.toy import toy_problem

MODEL = """
import jax, jaxdef
class Noise(jaxdef.Transform):
    def __call__(self, key, images):
        return images + 0.02 * jax.random.normal(key, images.shape)
def build():
    from jaxdef.testing.toy import toy_problem
    return jaxdef.defenses.Preprocess(Noise(), toy_problem(shape=(8, 8, 1))[0])
"""
EVALUATE = (
    "evaluate --model model.py:build --data data.npz --attacks pgd rays --norm linf --eps 0.01 "
    "--queries 40 --batch-size 6 --out {out}/eval"
)
TRAIN = (
    "train --data data.npz --arch medium-cnn --epochs 2 --batch-size 10 --set optimizer=sgd "
    "--out {out}/net"
)
# Runs each argument as a command. Gloo would otherwise listen wherever the host's name resolves.
SCRIPT = """
import functools, sys
from jax._src.lib import _jax
if hasattr(_jax, "make_gloo_tcp_collectives"):
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
from jaxdef.cli import main
for command in sys.argv[1:]:
    main(command.split())
"""


def start(folder, out, commands, **variables):
    cache = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    scratch = {"XDG_CACHE_HOME": str(folder / "cache"), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *(x.format(out=out) for x in commands)],
        cwd=folder,
        env=os.environ | cache | scratch | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


@pytest.mark.slow
def test_four_devices_and_two_processes_give_one_devices_verdicts(tmp_path, monkeypatch):
    _, images, labels = toy_problem(23, (8, 8, 1))
    np.savez(tmp_path / "data.npz", x_test=images, y_test=labels, x_train=images, y_train=labels)
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    for command in EVALUATE, TRAIN:
        main(command.format(out="one").split())
    finish(start(tmp_path, "four", [EVALUATE, TRAIN], JAX_NUM_CPU_DEVICES="4"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = dict.fromkeys(("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"), address)
    commands = [f"{EVALUATE} --distributed", EVALUATE, TRAIN]
    pair = [
        start(tmp_path, out, commands, JAX_NUM_PROCESSES="2", JAX_PROCESS_ID=n, **cluster)
        for out, n in (("two", "0"), ("second", "1"))
    ]
    try:
        (first, log), (second, _) = map(finish, pair)
    finally:
        pair[1].kill()
    assert "worst case" in first and "pgd: reused" in log
    assert "worst case" not in second and not (tmp_path / "second").exists()

    weights = jax.tree.leaves(jaxdef.load(tmp_path / "one/net"))
    for out, hardware in (("four", '"devices": 4'), ("two", '"processes": 2')):
        assert hardware in (tmp_path / out / "eval/run.json").read_text()
        for attack in ("pgd", "rays"):
            expected, found = (
                np.load(tmp_path / x / f"eval/adversarial/{attack}.npz") for x in ("one", out)
            )
            assert 0 < expected["success"].sum() < 23
            for field in ("prediction", "success", "queries", "x_adv"):
                np.testing.assert_allclose(found[field], expected[field], atol=1e-6)
        trained = jax.tree.leaves(jaxdef.load(tmp_path / out / "net"))
        for found, expected in zip(trained, weights, strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.cpu
def test_running_out_of_memory_names_the_setting():
    def greedy(images):
        return jnp.sort(images[:, 0, :, :1] * jnp.arange(2**30) * jnp.ones((2**14, 1, 1, 1))).sum(
            (0, 3)
        )

    with pytest.raises(jaxdef.InputError, match=r"out of memory with 4 images.*--batch-size"):
        jaxdef.predict(greedy, toy_problem()[1])


@pytest.mark.cpu
def test_the_most_lanes_follow_the_image(monkeypatch):
    sizes = 32 * 32 * 3, 224 * 224 * 3, 8192 * 8192 * 3
    assert [devices.lanes_per_device(size) for size in sizes] == [32, 8, 1]
    monkeypatch.setattr(policy, "on_cpu", lambda: False)
    assert [devices.lanes_per_device(size) for size in sizes] == [256, 128, 1]


def test_the_memory_limit_is_that_of_the_smallest_card(monkeypatch):
    class Card:
        def __init__(self, gigabytes):
            self.memory_stats = lambda: {"bytes_limit": gigabytes << 30}

    monkeypatch.setattr(jax, "local_devices", lambda: [Card(60), Card(6)])
    assert devices.memory_limit() == 6 << 30


@pytest.mark.cpu
def test_a_costly_model_on_large_images_gets_fewer_lanes_on_a_cpu():
    vit, resnet50, wide = (8, 36e9, 150_528), (8, 9e9, 150_528), (32, 11e9, 3072)
    assert [schedule.fewer_if_costly(*x) for x in (vit, resnet50, wide)] == [2, 8, 32]
