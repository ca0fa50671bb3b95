"""`predict` on the compiled form of a model."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef


@pytest.mark.slow
def test_an_inexact_prediction_leaves_pytorch_out_and_keeps_the_scores():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.Hardswish(), nn.Conv2d(16, 16, 3, groups=16), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(256, 5), nn.Softmax(-1)).eval()
    images = np.random.default_rng(0).random((200, 8, 8, 3), np.float32)
    expected = jaxdef.predict(module, images)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = jaxdef.predict(module, images, exact=False)
    shapes = [x.input_shapes[0] for x in profile.events() if x.name == "aten::softmax"]
    assert sum(shape[0] for shape in shapes) < len(images)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_an_inexact_prediction_keeps_a_quantised_models_arithmetic():
    random = np.random.default_rng(0)
    first, second = random.standard_normal((2, 192, 192), np.float32)

    def model(x):  # Its rounding is so fine that any other order of the sums would show.
        return jnp.floor(x.reshape(len(x), -1) @ first * np.float32(3) * 2**16) % 2 @ second

    images = random.random((8, 8, 8, 3), np.float32)
    exact, inexact = (jaxdef.predict(model, images, exact=x).scores for x in (True, False))
    np.testing.assert_array_equal(inexact, exact)
