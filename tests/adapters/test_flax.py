import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdef
from jaxdef.testing.toy import toy_problem


def test_an_nnx_module_in_training_mode_is_evaluated_and_left_as_it_was():
    rngs, images = nnx.Rngs(0), toy_problem()[1]
    layers = nnx.BatchNorm(48, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Linear(48, 4, rngs=rngs)
    model = nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)
    scores = jaxdef.predict(model, images).scores
    assert not layers[1].deterministic and not layers[0].mean[...].any()
    model.eval()
    np.testing.assert_allclose(scores, model(images), atol=1e-5)


def test_a_linen_module_needs_its_variables():
    module, images = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(4)]), toy_problem()[1]
    with pytest.raises(jaxdef.InputError, match=r"Classifier\(module.apply, variables\)"):
        jaxdef.predict(module, images)
    bound = module.bind(module.init(jax.random.key(0), images))
    np.testing.assert_allclose(jaxdef.predict(bound, images).scores, bound(images), atol=1e-5)
