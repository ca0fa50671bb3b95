"""Every built-in attack passes the checks that `jaxdef.testing` offers to users."""

import jax.numpy as jnp
import pytest

import jaxdef
from jaxdef import attacks
from jaxdef.testing import CHECK_NAMES, check_attack

ATTACKS = {
    "fgsm": attacks.FGSM(),
    "bim": attacks.BIM(steps=20),
    "pgd": attacks.PGD(steps=20, restarts=2),
    "mim": attacks.MIM(),
    "cw": attacks.CW(steps=100, searches=5, initial_constant=0.1),
    "ead": attacks.EAD(steps=100, searches=5, initial_constant=0.1),
    "deepfool": attacks.DeepFool(),
    "apgd-ce": attacks.APGDCE(steps=20),
    "apgd-t": attacks.APGDT(steps=20),
    "adaptive": attacks.Adaptive(base=attacks.PGD(steps=20), draws=2, bpda=False),
    "taig": attacks.TAIG(steps=20, step_size=0.01, segments=3),
    "hsja": attacks.HopSkipJump(queries=4000, initial_probes=30),
    "rays": attacks.RayS(queries=1500),
    "square": attacks.Square(queries=1000),
}


# Shuffled blocks mean nothing on the checks' linear model, so BSR has one.
COSTLIER = {
    "adba": attacks.ADBA(queries=1500),
    "far-side": attacks.FarSide(queries=1500),
    "ttba": attacks.TtBA(queries=2000),
    "fmn": attacks.FMN(),
    "fab": attacks.FAB(steps=30),
    "bsr": attacks.BSR(copies=2, blocks=1),
    "di": attacks.InputDiversity(),
    "ti": attacks.TranslationSmoothing(),
    "vmi": attacks.VarianceTuning(neighbours=2),
    "oars": attacks.OARS(queries=1000),
    "bidirectional": attacks.Bidirectional(queries=2000),
    "blinded": attacks.Blinded(queries=1500),
    "drift": attacks.Drift(queries=4000),
    "score-drift": attacks.ScoreDrift(queries=4000),
    "repeated": attacks.Repeated(queries=2000),
    "past-gates": attacks.PastGates(),
    "anneal": attacks.Anneal(steps=5, classes=2, revisits=11),
}

# The engine ensures these for any attack, and they compile the most programs. So they run on one
# attack of each kind that the engine treats differently: a plain gradient, one for each class, an
# extra verdict in each step, scores, and labels with start images.
ENGINE_CHECKS = {"batch_independence", "lucky_draw", "probabilities_as_logits"}
FULLY_CHECKED = {"pgd", "deepfool", "ead", "square", "hsja"}
ATTACK_CHECKS = [name for name in CHECK_NAMES if name not in ENGINE_CHECKS]


def test_every_attack_is_under_contract():
    # The others have tests of their own.
    assert {type(x).__name__ for x in (ATTACKS | COSTLIER).values()} == set(attacks.__all__) - {
        "Auto",
        "AutoAttack",
        "Cascade",
        "CGAttack",
        "PriorGuided",
        *("PatchPGD", "PatchRS", "Prune", "SparsePGD", "SparseRS"),
    }


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("pgd", "rays") else pytest.param(name, marks=pytest.mark.slow)
        for name in ATTACKS | COSTLIER
    ],
)
def test_contract(name):
    checks = CHECK_NAMES if name in FULLY_CHECKED else ATTACK_CHECKS
    check_attack((ATTACKS | COSTLIER)[name], *checks)


@pytest.mark.slow
def test_contract_of_square_in_l2():
    check_attack(ATTACKS["square"], *ATTACK_CHECKS, norm="l2")


@pytest.mark.parametrize("name", [n for n, a in ATTACKS.items() if a.norms[:2] == ("linf", "l2")])
def test_optimum_in_l2(name):
    # RayS visits only corners, which for Gaussian weights lie √(π/2) times too far in L2.
    check_attack(ATTACKS[name], "exact_optimum", norm="l2", slack=0.35 if name == "rays" else 0.1)


def test_the_suite_catches_an_attack_that_ignores_the_norm():
    class AlwaysL2(attacks.FGSM):
        def step(self, objective, state):
            probe = objective.probe(state)
            move = probe.gradient / jnp.abs(probe.gradient).max()
            return state + objective.task.threat.eps * move, probe

    with pytest.raises(AssertionError, match="AlwaysL2 fails exact_optimum"):
        check_attack(AlwaysL2(), "exact_optimum")


def test_an_unknown_check_is_refused():
    with pytest.raises(jaxdef.InputError, match=CHECK_NAMES[0]):
        check_attack(attacks.FGSM(), "nonsense")
