import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L1, L2, InputError, Linf, attacks
from jaxdef.core.threat_models import strongest
from jaxdef.storage.checkpoints.codec import decode, encode

SHAPE = (4, 4, 1)
WEIGHTS = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)
MODEL = jaxdef.Classifier(lambda weights, x: (x.reshape(len(x), -1) - 0.5) @ weights, WEIGHTS)
IMAGES = np.random.default_rng(1).uniform(0.3, 0.7, (8, *SHAPE)).astype(np.float32)
LABELS = ((IMAGES.reshape(8, -1) - 0.5) @ WEIGHTS).argmax(1)


def test_radii_are_checked_one_by_one():
    assert L2([0.5, 3]).eps.shape == (2,)
    for radii, message in ([0.1, -1], "at least 0"), ([0.1, 8], "8/255"), ([[0.1]], "vector"):
        with pytest.raises(InputError, match=message):
            Linf(np.array(radii))
    with pytest.raises(InputError, match="pass a number"):
        Linf("8/255")


def test_a_threat_is_named_after_its_class():
    class SquarePatch(jaxdef.Threat):
        corner: int = 2

    assert [x.name for x in (Linf, L2, L1, SquarePatch)] == ["linf", "l2", "l1", "square-patch"]
    shown = [repr(x) for x in (Linf(8 / 255), L2(0.5), L1(np.ones(3, "f")), SquarePatch(3))]
    assert shown == ["Linf(8/255)", "L2(0.5)", "L1(float32[3])", "SquarePatch(3, corner=2)"]


@pytest.mark.parametrize("function", [jaxdef.run, jaxdef.craft])
def test_what_only_perturb_takes_is_refused(function):
    def attack(eps):
        return function(attacks.FGSM(), MODEL, IMAGES, LABELS, Linf(eps))

    for call in attack, jax.vmap(attack), jax.jit(lambda _: attack(0.1)):
        with pytest.raises(InputError, match=r"jaxdef\.perturb"):
            call(jnp.full(8, 0.1))
    with pytest.raises(InputError, match=r"jaxdef\.perturb"):
        jaxdef.judge(MODEL, IMAGES, LABELS, IMAGES, Linf(np.full(8, 0.1)))


class GreyBox(attacks.FGSM):
    threat_model = "grey-box"


@pytest.mark.parametrize(
    ("attack", "declared", "inferred"),
    [
        (GreyBox(), "grey-box", "white-box"),
        (attacks.Adaptive(base=attacks.FGSM()), "adaptive", "white-box"),
        (attacks.Square(queries=5), "score-based", "boundary"),
    ],
)
def test_an_outcome_says_what_the_attacker_had(attack, declared, inferred):
    structure, arrays = encode(jaxdef.run(attack, MODEL, IMAGES, LABELS, Linf(0.1)))
    assert decode(structure, arrays).threat_model == declared
    del structure["fields"]["threat_model"]
    assert decode(structure, arrays).threat_model == inferred


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["boundary", "white-box", "score-based"], "white-box"),
        (["adaptive", "white-box"], "adaptive"),
        (["pure", "pure"], "pure"),
        (["pure", "score-based"], "mixed"),
        (["pure", "white-box"], "white-box"),
        (["boundary+grey-box", "score-based"], "score-based+grey-box"),
    ],
)
def test_several_attackers_have_what_the_strongest_has(names, expected):
    assert strongest(names) == expected
