"""Attacks declare what they are, and the names of their own fields declare nothing."""

import numpy as np
import pytest

import jaxdef
from jaxdef import attacks
from jaxdef.attacks.gradient.adaptive import over_draws
from jaxdef.attacks.wrapper import innermost
from jaxdef.testing.toy import toy_problem


def linear(images):
    return images.reshape(len(images), -1)[:, :3]


class Mine(attacks.FGSM):
    pass


class MineWithFields(Mine):
    surrogate: float = 0.5
    base: float = 2.0
    draws: int = 4
    steps: int = 3
    queries: int = 7


def test_the_names_of_fields_declare_nothing():
    attack = MineWithFields()
    assert attack.traits() == Mine().traits() == jaxdef.Traits(gradient="unknown")
    assert attack.estimate_steps() == 1
    assert innermost(attack) is attack.map_surrogate(pytest.fail) is attack


def test_such_fields_change_nothing_in_a_run_on_a_random_model():
    toy, images, labels = toy_problem()
    arguments = toy.replace(error_rate=0.2), images, labels, jaxdef.Linf(0.1)
    plain, with_fields = (jaxdef.run(x, *arguments) for x in (Mine(), MineWithFields()))
    assert "one-draw" in [x.kind for x in with_fields.diagnostics]
    assert with_fields.diagnostics == plain.diagnostics
    np.testing.assert_array_equal(with_fields.x_adv, plain.x_adv)


def test_a_field_that_would_hide_a_declaration_is_refused():
    with pytest.raises(jaxdef.InputError, match="field traits would hide"):

        class Hiding(attacks.FGSM):
            traits: int = 1


@pytest.mark.parametrize(
    ("attack", "gradient"),
    [
        (attacks.PGD(), "exact"),
        (attacks.BSR(base=Mine()), "exact"),
        (over_draws(attacks.FMN(), 4), "exact"),
        (over_draws(Mine(), 4), "unknown"),
        (attacks.Adaptive(), "adapted"),
        (attacks.Adaptive(surrogate=linear), "surrogate"),
        (attacks.Repeated(base=attacks.PriorGuided()), "surrogate"),
        (attacks.Square(), "none"),
    ],
)
def test_each_attack_says_whose_gradient_it_follows(attack, gradient):
    assert attack.traits().gradient == gradient


def test_declarations_pass_through_any_depth_of_wrappers():
    attack = attacks.Repeated(base=attacks.Blinded(base=attacks.Drift()), queries=9)
    traits = attack.traits()
    assert traits.needs_start and traits.pushes_to_radius and traits.queries == 9
    assert traits.geometry == attacks.Drift().traits().geometry and attack.num_starts == 8
    assert type(innermost(attack)) is attacks.Drift
    assert not attacks.Repeated(base=attacks.ScoreDrift()).traits().needs_start
    assert attacks.Blinded().traits().trusts_single_answers
    assert not attacks.Blinded(base=attacks.Repeated()).traits().trusts_single_answers

    averaged = attacks.Adaptive(base=attacks.BSR(base=attacks.TAIG(), copies=2), draws=4)
    assert averaged.traits().images_per_lane == 12 and averaged.traits().geometry


def test_a_wrapped_surrogate_is_reached():
    other = attacks.PriorGuided(surrogate=lambda x: -linear(x)).surrogate
    attack = attacks.Repeated(base=attacks.PriorGuided(surrogate=linear))
    assert attack.map_surrogate(lambda _: other).base.surrogate is other
