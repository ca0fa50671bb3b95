"""A deployed graph's confidence or leading scores are never taken for the classes' scores."""

import numpy as np
import pytest

import jaxdef

onnxruntime = pytest.importorskip("onnxruntime")

from tests.adapters.onnx_graphs import X, noise, op, saved  # noqa: E402

IMAGES, WEIGHTS = np.random.default_rng(0).random((4, 2, 2, 3), np.float32), noise(12, 4)
SHAPE, PROBABILITIES = [1, 2, 2, 3], op.Softmax(op.MatMul(op.Flatten(X), WEIGHTS))
LABEL, LEADING = op.ArgMax(PROBABILITIES, axis=1), op.TopK(PROBABILITIES, [3], outputs=2)


@pytest.mark.parametrize(
    "outputs",
    [
        {"label": LABEL, "score": op.ReduceMax(PROBABILITIES, axes=[1])},
        {"label": LABEL, "score": op.GatherElements(PROBABILITIES, LABEL, axis=1)},
        {"label": LEADING.output(1), "scores": LEADING},
    ],
)
def test_the_logits_are_found_behind_a_label_and_its_confidence(tmp_path, outputs):
    path = saved(tmp_path / "net.onnx", outputs, SHAPE, output_types={"label": np.int64})
    found = jaxdef.predict(jaxdef.load(path), IMAGES).scores
    np.testing.assert_allclose(found, IMAGES.reshape(4, -1) @ WEIGHTS, atol=1e-5)


def test_one_probability_is_not_read_as_a_logit(tmp_path):
    path = saved(tmp_path / "net.onnx", op.Gather(PROBABILITIES, [1], axis=1), SHAPE)
    with pytest.raises(jaxdef.InputError, match="only one of its probabilities"):
        jaxdef.predict(jaxdef.load(path), IMAGES)
