import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.adapters import as_defense
from jaxdef.testing.toy import toy_problem

torch = pytest.importorskip("torch")
IMAGES = toy_problem(3, (4, 6, 3))[1]


class Net(torch.nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Dropout(0.5)
        self.body, self.head = torch.nn.Sequential(*layers), torch.nn.Linear(16, 4)
        self.noise, self.passes = noise, 0

    def forward(self, x):
        self.passes += 1
        x -= 0.5
        x = self.body(x + self.noise * torch.randn_like(x) if self.noise else x).tanh()
        return self.head(x.view(len(x), -1))


def test_jacobians_equal_pytorchs_own_and_the_module_is_left_as_it_was():
    module, state = Net(), torch.get_rng_state()
    defense = as_defense(module)
    found = jax.vmap(jax.jacrev(lambda x: defense(jax.random.key(0), x[None]).scores[0]))(IMAGES)
    assert module.training and not module.body[1].running_mean.any()
    assert module.head.weight.grad is None and torch.equal(state, torch.get_rng_state())
    module.eval()
    for image, jacobian in zip(torch.tensor(IMAGES), found, strict=True):
        expected = torch.func.jacrev(lambda x: module(x.permute(2, 0, 1)[None].contiguous())[0])
        np.testing.assert_allclose(jacobian, expected(image).detach(), atol=1e-5)


def test_a_step_costs_one_forward_pass():
    module = Net()
    jaxdef.craft(attacks.PGD(steps=10), module, IMAGES, np.zeros(3, int), Linf(0.1))
    assert module.passes <= 10 + 8  # Six more check the module, and two try to trace it.


def test_a_random_module_follows_the_seed_and_gets_averaged_gradients():
    module = Net(noise=0.3)
    first, again, other = (jaxdef.predict(module, IMAGES, seed=x).scores for x in (0, 0, 1))
    assert (first == again).all() and (first != other).all()
    labels = jaxdef.predict(Net(), IMAGES).label
    exact, one, many = (
        jaxdef.craft(
            attacks.Adaptive(base=attacks.FGSM(), draws=n), x, IMAGES, labels, jaxdef.L2(1)
        )
        for n, x in ((1, Net()), (1, Net(noise=2)), (256, Net(noise=2)))
    )
    assert np.linalg.norm(many - exact) < 0.7 * np.linalg.norm(one - exact)


def test_a_module_without_gradients_is_refused_as_masked():
    module = Net()
    module.register_forward_hook(lambda module, inputs, logits: logits.detach())
    labels = jaxdef.predict(module, IMAGES).label
    with pytest.raises(jaxdef.InputError, match="masked"):
        jaxdef.run(attacks.FGSM(), module, IMAGES, labels, Linf(0.1))


def test_a_module_that_leaves_pytorch_is_refused_by_fgsm_and_mended_by_auto():
    module = Net()
    module.register_forward_pre_hook(lambda module, x: torch.tensor(x[0].numpy()))
    arguments = module, IMAGES, jaxdef.predict(module, IMAGES).label, Linf(0.1)
    with pytest.raises(jaxdef.InputError, match="gives no gradients"):
        jaxdef.run(attacks.FGSM(), *arguments)
    outcome = jaxdef.run(attacks.Auto(queries=25, sweep_images=0), *arguments)
    assert outcome.passes[0][0] == "short-apgd-ce-on-mended"
    assert "the gradient is cut" in outcome.findings[0]


def test_a_module_whose_images_affect_one_another_is_refused():
    module = Net()
    module.body[1] = torch.nn.BatchNorm2d(2, track_running_stats=False)
    with pytest.raises(jaxdef.InputError, match="rest of its batch"):
        jaxdef.predict(module, IMAGES)


def test_a_function_that_calls_pytorch_is_named():
    with pytest.raises(jaxdef.InputError, match="Module itself"):
        jaxdef.predict(lambda images: torch.relu(images), IMAGES)


def test_a_module_for_other_images_is_named():
    with pytest.raises(jaxdef.InputError, match="NCHW in PyTorch"):
        jaxdef.predict(Net(), IMAGES[..., :1])
