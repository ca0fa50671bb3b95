"""`Auto`'s plan and its choice of near misses, with no model."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.attacks.wrapper import innermost
from jaxdef.auto.near_misses import NearMisses, choose_near_misses
from jaxdef.auto.plan import plan, weaker_attacker_queries
from jaxdef.auto.probe import Findings

PLAIN = Findings(gradients=True, scores=True)
THREAT = Linf(0.1)


def chosen(margins, rule, attack=None, flops=1e6, severity=None):
    """The near misses among unbroken images whose clean margins are all 10."""
    count = len(margins)
    judge = SimpleNamespace(
        goals=jaxdef.Untargeted(np.zeros(count, np.int32)),
        clean=SimpleNamespace(scores=np.tile(np.float32([10, 0]), (count, 1))),
    )
    search_copy = SimpleNamespace(flops=flops, defense=None)
    best = SimpleNamespace(
        unbroken=lambda: np.arange(count),
        severity=np.zeros(count) if severity is None else np.array(severity),
        problem=SimpleNamespace(judge=judge, search_copy=search_copy),
    )
    return choose_near_misses(rule, best, np.array(margins), attack or attacks.Anneal()).tolist()


def test_the_nearest_images_are_taken_and_the_hopeless_never():
    margins = [0.5, 3.0, 0.1, 0.9, 0.2]
    assert chosen(margins, NearMisses(0.1, 0, 2)) == [2, 4]
    assert chosen(margins, NearMisses(0.1, 0.6, 2)) == [0, 2, 4]
    assert chosen(margins, NearMisses(0.1, 1, 2)) == [0, 2, 3, 4]


def test_images_with_no_margin_follow_the_near_ones_by_their_severity():
    margins, severity = [np.inf, 0.1, -1.0, np.inf], [0.1, 0, 0.2, 0.3]
    assert chosen(margins, NearMisses(0.1, 0, 3), severity=severity) == [1]
    assert chosen(margins, NearMisses(0.1, 0, 3, unknown_too=True), severity=severity) == [1, 2, 3]


def gradients_for_each(count, flops, findings=PLAIN):
    """What thorough's long searches spend, if every image is a near miss and none breaks."""
    total = 0
    for _, attack, images, _ in plan(attacks.Auto(effort="thorough"), findings, THREAT):
        if isinstance(images, NearMisses) and isinstance(innermost(attack), attacks.Anneal):
            taken = chosen([1e-3] * count, images, attack, flops)
            total += len(taken) * innermost(attack).estimate_steps()
    return total / count


def test_thorough_spends_more_on_each_image_where_images_are_few_and_the_model_is_small():
    assert 20_000 < gradients_for_each(20, 1e6) < 60_000
    assert gradients_for_each(1000, 1e6) < 1500
    assert gradients_for_each(20, 8e9) < 1500 and gradients_for_each(1000, 8e9) < 600
    assert gradients_for_each(20, 1e6, PLAIN._replace(random=True)) < 10_000


@pytest.mark.parametrize("effort", ["quick", "standard", "thorough"])
def test_settings_hold_at_every_effort(effort):
    auto = attacks.Auto(effort=effort, steps=10, classes=2, queries=1000, draws=3)
    passes = plan(auto, PLAIN._replace(hard_steps=True, random=True, gates=True), THREAT)
    asking = [x.attack for x in passes if isinstance(x.attack, jaxdef.QueryAttack)]
    climbing = [x.attack for x in passes if isinstance(x.attack, jaxdef.GradientAttack)]
    assert sum(x.queries for x in asking) <= 1000 and {x.draws for x in climbing} == {3}
    assert all(x.base.steps <= 10 and getattr(x.base, "classes", 1) <= 2 for x in climbing)
    assert any(isinstance(x.images, NearMisses) for x in passes)
    without_restarts = plan(auto.replace(restarts=0), PLAIN, THREAT)
    assert not any(isinstance(x.images, NearMisses) for x in without_restarts)


def test_the_sweep_and_the_label_only_attacker_fit_within_the_queries():
    asked = [x.attack.queries for x in plan(attacks.Auto(), Findings(scores=True), THREAT)]
    assert sum(asked) + 4 * asked[0] + weaker_attacker_queries(10_000) <= 10_000


@pytest.mark.parametrize("bad", [{"effort": "hard"}, {"access": "none"}, {"apart_images": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(jaxdef.InputError, match=next(iter(bad))):
        attacks.Auto(**bad)
