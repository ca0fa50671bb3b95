import numpy as np
import pytest

import jaxdef

torch = pytest.importorskip("torch")

from experiments.benchmarks import flax_networks, models, networks, rates, tuning  # noqa: E402

IMAGES = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)


@pytest.mark.parametrize(("pre_activation", "unfolded"), [(False, 0), (True, 3)])
def test_the_flax_copy_and_the_tuned_module_are_the_module(tmp_path, pre_activation, unfolded):
    module = networks._seeded(4, (4, 8), 1, pre_activation, "silu").to(models.device())
    expected = models.logits_of(module, IMAGES)

    state = {name: x.cpu().numpy() for name, x in module.state_dict().items()}
    flax_networks.write_flax_copy(tmp_path / "flax_copy", module.settings, state)
    flax_copy = flax_networks.read_flax_copy(tmp_path / "flax_copy")
    np.testing.assert_allclose(jaxdef.predict(flax_copy, IMAGES).scores, expected, atol=1e-5)

    # The stem's output feeds a shortcut too, so its BatchNorm must stay.
    tuned = tuning.tuned(module, models.as_tensor(IMAGES[:1]))
    np.testing.assert_allclose(models.logits_of(tuned, IMAGES), expected, atol=1e-5)
    assert sum(isinstance(x, torch.nn.BatchNorm2d) for x in tuned.modules()) == unfolded


def test_work_is_a_forward_pass_and_an_input_gradient():
    module = torch.nn.Conv2d(3, 4, 3, padding=1).to(models.device())
    forward = 2 * 8 * 8 * 3 * 4 * 9
    assert rates.count_operations(module, IMAGES[0]) == (forward, 2 * forward)


def test_the_peer_is_tuned_on_timms_layers_and_under_autocast():
    layers = pytest.importorskip("timm.layers")
    norm = layers.BatchNormAct2d(4)
    norm.bias.data -= 0.2
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8), norm, torch.nn.Flatten())
    module = module.to(models.device()).eval()
    tuned = tuning.autocast(module, models.as_tensor(IMAGES[:1]))
    assert not any(isinstance(x, torch.nn.BatchNorm2d) for x in tuned.modules())
    found, expected = (models.logits_of(x, IMAGES) for x in (tuned, module))
    np.testing.assert_allclose(found, expected, atol=0.02)
