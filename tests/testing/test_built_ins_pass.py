import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, Linf, defenses, detectors
from jaxdef.testing import check_defense, check_detector, check_threat

pytestmark = pytest.mark.slow

TINY = jaxdef.Recipe(1, 64, "adam")


def linear(seed):
    shared, own = (np.random.default_rng(x).normal(size=(784, 10)).astype("f") for x in (0, seed))
    return jaxdef.Classifier(lambda w, x: x.reshape(len(x), -1) @ w, (shared + own / 2) / 10)


MEMBERS = [linear(seed) for seed in (1, 2, 3)]
DEFENSES = {
    "network": lambda network: network,
    "threshold": lambda _: defenses.Threshold(MEMBERS[0], 0.5),
    "ensemble": lambda _: defenses.Ensemble(MEMBERS),
    "unanimous": lambda _: defenses.Vote(MEMBERS),
    "majority": lambda _: defenses.Vote(MEMBERS, threshold=2),
    "random-member": lambda _: defenses.RandomMember(MEMBERS),
    "xie": lambda network: defenses.Preprocess(defenses.RandomResize(), network),
    "bart": lambda _: defenses.Preprocess(defenses.Barrage(1), MEMBERS[0]),
    "black-box": lambda _: jaxdef.BlackBox(lambda x: x.mean((1, 2, 3)) > 0.3, 2),
}


@pytest.mark.parametrize("name", DEFENSES)
def test_defenses(name, network, sample):
    check_defense(DEFENSES[name](network), sample.test[:8].pixels)


METHODS = {
    "odds": lambda model, x: defenses.OddsDetector.fit(model, x.pixels, draws=4),
    "lid": lambda model, x: detectors.LID.of(model, x.pixels, neighbours=(10,)),
    "mahalanobis": lambda model, x: detectors.Mahalanobis.of(model, x.pixels, x.labels, eps=0),
    "kd-bu": lambda model, x: detectors.KDBU.of(model, x.pixels, x.labels),
    "sid": lambda model, x: detectors.SID.of(model, x.pixels, x.labels, recipe=TINY),
    "magnet": lambda model, x: detectors.MagNet.of(model, x.pixels, TINY),
    "frd": lambda model, x: detectors.FRD(
        model, detectors.train_vae(x.pixels, "phase", TINY, latent=16)
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_detectors(name, network, sample):
    check_detector(METHODS[name](network, sample.train[:128]), sample.test[:8].pixels)


@pytest.mark.parametrize("threat", [Linf(8 / 255), L2(0.5), L1(10)], ids=repr)
def test_threats(threat):
    # L1's steepest step moves one pixel, which soon saturates. That is why PGD refuses it.
    check_threat(threat, skip=["ascent"] if isinstance(threat, L1) else [])
