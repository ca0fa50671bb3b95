from types import SimpleNamespace

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.attacks.cascade import Nearness
from jaxdef.auto.near_misses import near_misses
from jaxdef.auto.query_plan import Access, apart_queries

PLAIN = Access(gradients=True, hard_steps=False, scores=True, random=False, gates=False)


def chosen(gaps, nearness, attack=None, flops=1e6, harm=None):
    count = len(gaps)
    survivors = SimpleNamespace(
        numbers=lambda: np.arange(count),
        clean_gaps=lambda: np.full(count, 10.0),
        harm=np.zeros(count) if harm is None else np.array(harm),
        problem=SimpleNamespace(searched=SimpleNamespace(flops=flops, defense=None)),
    )
    return near_misses(survivors, np.array(gaps), nearness, attack or attacks.Anneal()).tolist()


def test_the_nearest_images_are_taken_and_the_hopeless_never():
    gaps = [0.5, 3.0, 0.1, 0.9, 0.2]
    assert chosen(gaps, Nearness(0.1, 0, 2)) == [2, 4]
    assert chosen(gaps, Nearness(0.1, 0.6, 2)) == [0, 2, 4]
    assert chosen(gaps, Nearness(0.1, 1, 2)) == [0, 2, 3, 4]


def test_images_with_no_margin_follow_the_near_ones_by_their_harm():
    gaps, harm = [np.inf, 0.1, -1.0, np.inf], [0.1, 0, 0.2, 0.3]
    assert chosen(gaps, Nearness(0.1, 0, 3), harm=harm) == [1]
    assert chosen(gaps, Nearness(0.1, 0, 3, blind=True), harm=harm) == [1, 2, 3]


def gradients_for_each(count, flops, access=PLAIN):
    """What thorough's long searches spend, if every image is a near miss and none breaks."""
    total = 0
    for step in attacks.Auto(effort="thorough")._gradient_passes(access):
        base = getattr(step.attack, "base", step.attack)
        if step.images == "near-misses" and isinstance(base, attacks.Anneal):
            taken = chosen([1e-3] * count, step.nearness, step.attack, flops)
            total += len(taken) * base._most_gradients()
    return total / count


def test_thorough_spends_more_on_each_image_where_images_are_few_and_the_model_is_small():
    assert 20_000 < gradients_for_each(20, 1e6) < 60_000
    assert gradients_for_each(1000, 1e6) < 1500
    assert gradients_for_each(20, 8e9) < 1500 and gradients_for_each(1000, 8e9) < 600
    assert gradients_for_each(20, 1e6, PLAIN._replace(random=True)) < 10_000


@pytest.mark.parametrize("effort", ["quick", "standard", "thorough"])
def test_settings_hold_at_every_effort(effort):
    auto = attacks.Auto(effort=effort, steps=10, classes=2, queries=1000, draws=3)
    passes = auto._choose(Access(True, True, True, True, True), Linf(0.1))
    asking = [x.attack for x in passes if isinstance(x.attack, jaxdef.QueryAttack)]
    climbing = [x.attack for x in passes if isinstance(x.attack, jaxdef.GradientAttack)]
    assert sum(x.queries for x in asking) <= 1000 and {x.draws for x in climbing} == {3}
    assert all(x.base.steps <= 10 and getattr(x.base, "classes", 1) <= 2 for x in climbing)
    assert any(x.images == "near-misses" for x in passes)
    unrestarted = auto.replace(restarts=0)._choose(PLAIN, Linf(0.1))
    assert all(x.images != "near-misses" for x in unrestarted)


def test_the_sweep_and_the_label_only_attacker_fit_within_the_queries():
    passes = attacks.Auto()._choose(PLAIN._replace(gradients=False), Linf(0.1))
    asked = [x.attack.queries for x in passes]
    assert sum(asked) + 4 * asked[0] + apart_queries(10_000) <= 10_000


@pytest.mark.parametrize("bad", [{"effort": "hard"}, {"access": "none"}, {"apart_images": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(jaxdef.InputError, match=next(iter(bad))):
        attacks.Auto(**bad)
