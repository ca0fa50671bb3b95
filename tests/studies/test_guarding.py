import io

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.detectors.heads import Head, _averaged
from jaxdef.detectors.inbox import FORMS, forms_for, in_form
from jaxdef.studies.guard.fitting import _fit, balanced_rows
from jaxdef.studies.guard.measuring import _roc
from jaxdef.studies.guarding import SURROGATE_RECIPE, train_surrogates


def test_a_surrogate_that_learnt_nothing_is_replaced(sample, network):
    dead = jaxdef.Classifier(lambda _, images: 0 * images.reshape(len(images), -1)[:, :10], {})
    asked = {}

    def stage(name, trainer, *inputs, **options):
        asked[name] = inputs[-2]
        return dead if name == "train-own-at" else network

    found = train_surrogates(stage, sample.train[:64], 10, 0.1, SURROGATE_RECIPE, 0)
    assert asked == {
        "train-own-nt": "small-cnn",
        "train-own-at": "small-cnn",
        "train-own-at-again": "fast-cnn-narrow",
    }
    assert [x is network for x in found] == [True, True]


@pytest.mark.parametrize("channels", [1, 3])
def test_each_form_keeps_the_shape_and_jpeg_is_pillows(channels):
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(2, 17, 24, channels), dtype=np.uint8)
    arrived = {form: in_form(images, form, generator) for form in forms_for(images)}
    assert {(x.shape, x.dtype) for x in arrived.values()} == {(images.shape, images.dtype)}
    assert len({x.tobytes() for x in arrived.values()}) == len(FORMS)
    file = io.BytesIO()
    Image.fromarray(images[1].squeeze()).save(file, "JPEG", quality=75)
    np.testing.assert_array_equal(arrived["jpeg-75"][1].squeeze(), Image.open(file))
    assert forms_for(images / np.float32(255)) == ("lossless",)


def test_each_form_gets_as_many_examples():
    is_example, forms = np.arange(9) >= 4, np.array([0, 0, 1, 1, 0, 0, 0, 0, 1])
    assert sorted(balanced_rows(is_example, forms)) == [0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 8]


def test_an_averaged_head_gives_the_mean_of_its_members_scores():
    draw = np.random.default_rng(0).standard_normal
    members = [
        {
            "Dense_0": {"kernel": draw((3, 4)), "bias": draw(4)},
            "head": {"kernel": draw((4, 1)), "bias": draw(1)},
        }
        for _ in range(2)
    ]
    features = draw((5, 3))
    *each, whole = (Head(np.zeros(3), 1, x)(features) for x in (*members, _averaged(members)))
    np.testing.assert_allclose(whole, np.mean(each, 0), atol=1e-4)


def test_the_threshold_holds_on_new_images_in_the_worst_form():
    """The second form looks more suspect, and the many useless features invite overfitting."""
    generator = np.random.default_rng(0)

    def features(kind, form):
        values = generator.standard_normal((len(kind), 60), np.float32)
        values[:, 0] += 2 * kind + form
        return values

    source = np.arange(1600) % 400
    kind, form = np.repeat([0, 0, 2, 2], 400), np.repeat([0, 1, 0, 1], 400)
    table = {"agreement": features(kind, form), "layers": np.zeros((1600, 401), np.float32)}
    names, head, threshold = _fit(table, {"kind": kind, "form": form, "source": source}, 0.1, 0)
    assert names == ("agreement",)
    zeros = np.zeros(2000)
    easy, hard, examples = (
        (Head(*head).scores(features(zeros + x, y)) > threshold).mean()
        for x, y in ((0, 0), (0, 1), (2, 0))
    )
    assert easy < 0.04 < hard < 0.14 and examples > 0.8


def test_a_roc_curve_encloses_the_auc():
    normal, attacked = np.array([0, 1, 2, 5.0]), np.array([2, 3, 9.0])
    alarms, caught = _roc(normal, attacked)
    assert np.trapezoid(caught, alarms) == pytest.approx(9.5 / 12)
