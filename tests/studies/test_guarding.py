import jaxdef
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
