"""`Auto` on modules whose hindrance does not show when they are watched on clean images."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks, defenses

torch = pytest.importorskip("torch")

QUICK = attacks.Auto(effort="quick", steps=50, queries=25, sweep_images=0, apart_images=0)
# Class 1 begins at a mean brightness of 0.7, and the probe's noise stays below that.
IMAGES = np.linspace(0.6, 0.65, 8, dtype=np.float32)[:, None, None, None] * np.ones((4, 4, 3), "f4")
LABELS = np.zeros(8, int)


class Brightness(torch.nn.Module):
    def forward(self, x):
        excess = x.mean((1, 2, 3)) - 0.7
        return torch.stack([-excess, excess], 1)


class RandomNearBoundary(Brightness):
    """From a brightness of 0.68 it adds noise of at most 0.1, so only 0.8 fools every draw."""

    def forward(self, x):
        return super().forward(
            torch.stack([y + np.random.uniform(-0.1, 0.1) if y.mean() > 0.68 else y for y in x])
        )


def test_a_module_that_is_random_only_on_examples_is_attacked_as_random():
    outcome = jaxdef.run(QUICK, RandomNearBoundary(), IMAGES, LABELS, Linf(0.25))
    assert (outcome.x_adv.mean((1, 2, 3)) > 0.8).all() and outcome.success.all()
    assert outcome.resubmitted.all() and "random numbers from NumPy" in outcome.findings[0]


class NoiseNearBoundary(jaxdef.Transform):
    """The noise of `RandomNearBoundary`, in JAX."""

    def __call__(self, key, images):
        noise = jax.random.uniform(key, minval=-0.1, maxval=0.1)
        return images + noise * (images.mean() > 0.68)


def brightness(images):
    excess = images.mean((1, 2, 3)) - 0.7
    return jnp.stack([-excess, excess], 1)


@pytest.mark.parametrize("in_jax", [False, True])
def test_any_attack_goes_on_past_a_chance_success_on_such_a_model(in_jax):
    model = defenses.Preprocess(NoiseNearBoundary(), brightness) if in_jax else RandomNearBoundary()
    attack = attacks.BIM(steps=10, step_size=0.03)
    outcome = jaxdef.run(attack, model, IMAGES, LABELS, Linf(0.25))
    assert (outcome.x_adv.mean((1, 2, 3)) > 0.8).all() and outcome.success.all()
    assert "one-draw" in [x.kind for x in outcome.diagnostics]


def test_a_failure_to_watch_is_reported_and_the_attack_is_tested(monkeypatch):
    class Uncompiled(Brightness):
        def forward(self, x):
            return super().forward(x if x.min() >= 0 else -x)

    def fail(*_):
        raise NotImplementedError("no tape")

    monkeypatch.setattr("jaxdef.adapters.pytorch.mending.surrogates.inspect", fail)
    outcome = jaxdef.run(QUICK, Uncompiled(), IMAGES, LABELS, Linf(0.01))
    assert outcome.correct.all() and "NotImplementedError: no tape" in outcome.findings[0]
    assert "nothing cuts" not in outcome.attack_test.skipped and outcome.resubmitted is None


def test_a_costly_module_keeps_its_verdicts_and_reports_the_queries_that_it_did_not_get():
    class Costly(Brightness):
        def forward(self, x):
            for _ in range(400):
                x.sin()
            return super().forward(torch.tensor(x.detach().numpy()))

    outcome = jaxdef.run(QUICK.replace(queries=5000), Costly(), IMAGES, LABELS, Linf(0.075))
    assert outcome.prediction.tolist() == [0] * 4 + [1] * 4 and not outcome.queries.any()
    assert (outcome.prediction == (outcome.x_adv.mean((1, 2, 3)) > 0.7)).all()
    assert outcome.findings[-1].endswith("got no queries")
