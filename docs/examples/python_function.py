"""A plain Python function that gives only labels, or only scores. It could call a service."""

from sklearn.linear_model import LogisticRegression

import jaxdef


def _classifier():
    train = jaxdef.load_data("sample").train[:1000]
    return LogisticRegression(tol=0.01).fit(train.images.reshape(len(train), -1), train.labels)


def build():
    model = _classifier()
    return jaxdef.BlackBox(lambda x: model.predict(x.reshape(len(x), -1)), num_classes=10)


def build_with_scores():
    model = _classifier()

    def probabilities(images):
        return model.predict_proba(images.reshape(len(images), -1))

    return jaxdef.BlackBox(probabilities, 10, returns="probabilities", version="logistic-1")
