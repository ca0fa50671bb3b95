"""`Auto`'s plan and its choice of images for each pass, with no model."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxdef
from jaxdef import Linf, attacks
from jaxdef.attacks.wrapper import innermost
from jaxdef.auto.allowance import Allowance, clearly_nearer, first_count, ranked, slices
from jaxdef.auto.plan import plan, weaker_attacker_queries
from jaxdef.auto.probe import Findings

PLAIN = Findings(gradients=True, scores=True)
THREAT = Linf(0.1)


def unbroken(count, flops=1e6, severity=None):
    """Stands for the best examples of unbroken images whose clean margins are all 10."""
    judge = SimpleNamespace(
        goals=jaxdef.Untargeted(np.zeros(count, np.int32)),
        clean=SimpleNamespace(scores=np.tile(np.float32([10, 0]), (count, 1))),
        settings=SimpleNamespace(seed=0),
    )
    search_copy = SimpleNamespace(flops=flops, defense=None)
    return SimpleNamespace(
        unbroken=lambda: np.arange(count),
        severity=np.zeros(count) if severity is None else np.array(severity),
        problem=SimpleNamespace(judge=judge, search_copy=search_copy, images=np.zeros((1, 3072))),
    )


def chosen(margins, rule, attack=None, flops=1e6, severity=None, breakable=()):
    """All the images that a pass gets, if it breaks those that are `breakable`."""
    best, taken = unbroken(len(margins), flops, severity), []
    count = first_count(rule, best, attack or attacks.Anneal())
    for numbers in slices(rule, best, ranked(rule, best, np.array(margins)), count):
        best.severity[np.intersect1d(numbers, breakable).astype(int)] = 1
        taken += numbers.tolist()
    return taken


def test_the_nearest_images_are_taken_and_the_hopeless_never():
    margins = [0.5, 3.0, 0.1, 0.9, 0.2]
    assert chosen(margins, Allowance(0, 2, margin=0.1)) == [2, 4]
    assert chosen(margins, Allowance(0.6, 2, margin=0.1)) == [0, 2, 4]
    assert chosen(margins, Allowance(1, 2, margin=0.1)) == [0, 2, 3, 4]
    assert chosen(margins, Allowance(0, 2, 9, margin=0.1), breakable=[4]) == [2, 4, 0, 3]


def test_images_with_no_margin_follow_the_near_ones_by_their_severity():
    margins, severity = [np.inf, 0.1, -1.0, np.inf], [0.1, 0, 0.2, 0.3]
    assert chosen(margins, Allowance(0, 3), severity=severity) == [1]
    assert chosen(margins, Allowance(0, 3, unknown_too=True), severity=severity) == [1, 2, 3]


def test_a_pass_goes_on_for_as_long_as_it_pays():
    margins, rule = np.linspace(1, 9, 1000), Allowance(0.1, 0, per_break=20)
    assert len(chosen(margins, rule, breakable=range(50))) == 100
    assert len(chosen(margins, rule, breakable=[70])) == 120
    assert len(chosen(margins, rule, breakable=range(0, 1000, 5))) == 1000


def test_a_lucky_break_among_thousands_buys_few_queries_and_masking_buys_all():
    margins = np.linspace(1, 9, 8240)
    (check,) = [x for x in plan(attacks.Auto(), PLAIN, THREAT) if x.name == "short-square"]
    sample = chosen(margins, check.images)
    assert len(sample) == 412 and {0, 8239} <= set(sample)
    assert len(chosen(margins, check.images, breakable=[8239])) == 412 + 50
    for findings, reached in (PLAIN, 0), (PLAIN._replace(masked=True), 8240):
        (full,) = [x for x in plan(attacks.Auto(), findings, THREAT) if x.name == "square"]
        assert len(set(chosen(margins, full.images, breakable=range(0, 8240, 40)))) == reached


def test_queries_come_nearer_only_by_a_clear_share_of_the_gain_or_of_what_is_left():
    by_gradients = np.array([8, 8, 1, 1, 10, np.inf, np.inf])
    by_queries = np.array([7.6, 7.4, 0.8, 0.7, 9.99, 5, np.inf])
    nearer = clearly_nearer(by_queries, by_gradients, clean=np.full(7, 10))
    assert nearer.tolist() == [False, True, False, True, True, True, False]


def test_a_small_network_with_honest_scores_compiles_two_attacks():
    findings = PLAIN._replace(small=True, honest_scores=True)
    kinds = {type(x.attack) for x in plan(attacks.Auto(), findings, THREAT) if not x.follows_up}
    assert kinds == {attacks.Anneal, attacks.Square}


def gradients_for_each(count, flops, findings=PLAIN):
    """What thorough's long searches spend, if every image is a near miss and none breaks."""
    total = 0
    for _, attack, images, *_ in plan(attacks.Auto(effort="thorough"), findings, THREAT):
        if images.margin < 1 and isinstance(innermost(attack), attacks.Anneal):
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
    assert any(x.images.margin < 1 for x in passes)
    without_restarts = plan(auto.replace(restarts=0), PLAIN, THREAT)
    assert not any(x.images.margin < 1 for x in without_restarts)


def test_the_sweep_and_the_label_only_attacker_fit_within_the_queries():
    asked = [x.attack.queries for x in plan(attacks.Auto(), Findings(scores=True), THREAT)]
    assert sum(asked) + 4 * asked[0] + weaker_attacker_queries(10_000) <= 10_000


@pytest.mark.parametrize("bad", [{"effort": "hard"}, {"access": "none"}, {"apart_images": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(jaxdef.InputError, match=next(iter(bad))):
        attacks.Auto(**bad)


def test_under_compression_the_longest_pass_also_gets_images_with_a_tenth_of_their_margin():
    def taken(findings):
        (longest,) = (x for x in plan(attacks.Auto(), findings, THREAT) if x.name == "long-anneal")
        return ranked(longest.images, unbroken(3), np.array([5, 1, 0.1])).tolist()

    assert taken(PLAIN) == [2]
    assert taken(PLAIN._replace(compressed=True)) == [2, 1]


def test_filling_idle_lanes_loses_none_of_the_images_that_breaks_earn():
    best, rule = unbroken(100, 1e6, None), Allowance(0, 8, per_break=30)
    sizes = []
    for numbers in slices(rule, best, np.arange(100), 8, lambda count: count and max(count, 32)):
        best.severity[5] = 1  # It lies in the farther half of the 8, and the nearer of the 32.
        sizes.append(len(numbers))
    assert sizes == [32, 32]
