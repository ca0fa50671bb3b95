"""What a hosted model is sent, and where its errors go."""

import subprocess
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import BlackBox, Linf, attacks
from jaxdef.adapters.hosted import raising_host_errors
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(5)
KEY = jax.random.key(0)


def logits(images):
    return (images.reshape(len(images), -1) - 0.5) @ TOY.weights


def counting(seen):
    return BlackBox(lambda images: seen.append(len(images)) or logits(images), 4, "logits")


def fail(images):
    raise LookupError("the service is down")


class ToBytes(jaxdef.Transform):
    """It turns NaN into a pixel."""

    def __call__(self, key, images):
        return jnp.round(images * 255).astype(jnp.uint8) / 255


def test_a_box_with_a_surrogate_sees_no_idle_lane():
    attack, seen = attacks.Adaptive(base=attacks.BIM(steps=3), surrogate=TOY), []
    found = jaxdef.craft(attack, counting(seen), IMAGES, LABELS, Linf(0.1), batch_size=4)
    assert seen == [4, 4, 4, 1, 1, 1] and np.abs(found - IMAGES).max() == pytest.approx(0.1)


def test_a_box_behind_a_transform_sees_no_padding():
    model = jaxdef.defenses.Preprocess(ToBytes(), counting(seen := []))
    assert (jaxdef.predict(model, IMAGES, batch_size=4).label == LABELS).all() and seen == [4, 1]
    jaxdef.craft(attacks.Square(queries=2), model, IMAGES, LABELS, Linf(0.001), batch_size=4)
    assert seen[2:] == [4, 4, 1, 1]


def test_perturb_asks_nothing_for_searches_that_have_ended():
    def search(box, queries):
        return jaxdef.perturb(attacks.RayS(queries=queries), box, KEY, IMAGES, LABELS, Linf())

    jax.vmap(partial(search, counting(seen := [])))(jnp.array([2, 3])).block_until_ready()
    assert seen == [10, 10, 5]


def test_an_error_that_nothing_watches_is_raised_and_not_kept():
    down = [True]
    box = BlackBox(lambda images: fail(images) if down[0] else logits(images), 4, "logits")
    attack = partial(jaxdef.perturb, attacks.RayS(queries=3), box, KEY, IMAGES, LABELS)
    for call in (partial(jax.jit(lambda x: box(KEY, x)), IMAGES), partial(jax.jit(attack), Linf())):
        with pytest.raises((RuntimeError, ValueError), match="the service is down"):
            jax.block_until_ready(call())
    with pytest.raises(LookupError):
        attack(Linf())
    down[0] = False
    assert (jaxdef.predict(box, IMAGES).label == LABELS).all()


def test_one_model_s_error_does_not_reach_another_s_thread():
    broken, answers = BlackBox(fail, 4), []
    other = threading.Thread(target=lambda: answers.append(jaxdef.predict(counting([]), IMAGES)))
    with pytest.raises(LookupError), raising_host_errors(broken):
        jax.block_until_ready(broken(KEY, IMAGES))
        other.start()
        other.join()
    assert (answers[0].label == LABELS).all()


@pytest.mark.slow
def test_a_module_s_error_is_raised_as_itself():
    torch = pytest.importorskip("torch")

    class Fragile(torch.nn.Module):
        def forward(self, images):
            if len(images) == 8:
                raise ConnectionError("the device is gone")
            return images.mean((2, 3))

    with pytest.raises(ConnectionError):
        jaxdef.predict(Fragile(), IMAGES)


WITHOUT_A_CPU_BACKEND = """
import jax, numpy as np
from jax._src import xla_bridge
from jaxdef.adapters import hosted

xla_bridge.register_backend_factory("card", xla_bridge.make_cpu_client)
jax.config.update("jax_platforms", "card")
hosted.on_cpu = lambda: False
print(hosted.on_host(hosted.Host(), np.negative, (2,), jax.numpy.ones(2)), jax.config.jax_platforms)
"""


def test_a_host_is_called_when_jax_platforms_leaves_the_cpu_out():
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_CPU_BACKEND], capture_output=True)
    assert done.stdout.strip() == b"[-1. -1.] card", done.stderr.decode()
