import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import L2, InputError, Linf, attacks, defenses
from jaxdef.core.runtime import policy
from jaxdef.search import schedule
from jaxdef.testing.toy import Toy, toy_problem


class RandomPoints(jaxdef.QueryAttack):
    def init(self, key, task):
        return task.image

    def ask(self, key, task, state):
        return task.threat.sample(key, task.image)

    def tell(self, task, state, point, answer):
        assert answer.scores is None  # Label-only access is enforced.
        return point

    def result(self, task, state):
        return state


class Cheat(attacks.FGSM):
    def result(self, task, state):
        return 1 - task.image


def test_draws_follow_the_image_and_the_seed_but_not_the_batch():
    toy, images, labels = toy_problem(8)
    images[:] = images[0]

    def draws(**options):
        return jaxdef.craft(RandomPoints(queries=3), toy, images, labels, Linf(0.1), **options)

    np.testing.assert_array_equal(draws(batch_size=3), draws(batch_size=8))
    assert len(np.unique(draws()[:, 0, 0, 0])) == 8
    assert (draws(seed=1) != draws()).mean() > 0.99


def test_the_engine_cuts_a_result_to_the_radius():
    toy, images, labels = toy_problem()
    outcome = jaxdef.run(Cheat(), toy, images, labels, Linf(1e-4))
    assert not outcome.success.any() and outcome.distance.max() <= 1.001e-4


def test_the_names_of_an_attacks_fields_mean_nothing_to_the_engine():
    class Fields(attacks.BIM):
        base: int = 0
        surrogate: int = 0
        draws: int = 8
        queries: int = 0

    toy, images, labels = toy_problem()
    outcome = jaxdef.run(Fields(), toy.replace(error_rate=0.3), images, labels, Linf(0.1))
    assert "one-draw" in [x.kind for x in outcome.diagnostics]


def test_a_success_on_the_way_is_not_lost():
    toy, images, labels = toy_problem(16)
    early, full = (
        jaxdef.run(RandomPoints(queries=200), toy, images, labels, Linf(0.1), stop_early=stop)
        for stop in (True, False)
    )
    assert early.success.sum() > 8 and (early.success == full.success).all()
    assert (full.queries == 200).all() and np.median(early.queries) < 50


def test_stopping_early_changes_no_verdict(network, right):
    early, full = (
        jaxdef.run(
            attacks.PGD(steps=10), network, right.pixels, right.labels, Linf(0.03), stop_early=x
        )
        for x in (True, False)
    )
    assert 0 < early.success.sum() < 32 and (early.success == full.success).all()
    assert early.queries.sum() < full.queries.sum() == 320
    assert (jaxdef.predict(network, early.x_adv).label == early.prediction).all()


@pytest.mark.parametrize(
    "change",
    [{"finished_share": 0.5, "flops_between_refills": 0}, {"flops_per_call": 0}, {"idle_flops": 0}],
)
def test_compiled_loops_and_narrowed_lanes_change_nothing(monkeypatch, change):
    toy, images, labels = toy_problem(20)
    arguments = attacks.PGD(steps=30, step_size=0.001), toy, images, labels, Linf(0.01)
    expected = jaxdef.run(*arguments, batch_size=8)
    monkeypatch.setattr(policy, "_chosen", [dataclasses.replace(policy.CPU, **change)])
    found = jaxdef.run(*arguments, batch_size=8)
    assert len(set(found.queries)) > 3
    np.testing.assert_array_equal(found.queries, expected.queries)
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-6)


@pytest.mark.slow
def test_a_query_attack_sheds_idle_lanes_and_finds_the_same(monkeypatch):
    toy, images, labels = toy_problem(16)
    arguments = attacks.RayS(queries=200), toy, images, labels, Linf(0.02)
    monkeypatch.setattr(policy, "_chosen", [dataclasses.replace(policy.CPU, idle_flops=np.inf)])
    expected = jaxdef.run(*arguments)
    widths, advance = set(), schedule.lane.advance

    def watched(step, most, shared, jobs, lanes):
        widths.add(len(jobs.number))
        return advance(step, most, shared, jobs, lanes)

    monkeypatch.setattr(schedule.lane, "advance", watched)
    monkeypatch.setattr(policy, "_chosen", [dataclasses.replace(policy.CPU, idle_flops=1e6)])
    found = jaxdef.run(*arguments)
    assert len(widths) > 1
    np.testing.assert_array_equal(found.queries, expected.queries)
    np.testing.assert_allclose(found.x_adv, expected.x_adv, atol=1e-6)


def test_new_weights_radius_threshold_or_steps_compile_nothing():
    toy, images, labels = toy_problem()
    compilations = []

    def count(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compilations.append(details)

    def attempt(scale, eps, confidence, steps):
        defense = defenses.Threshold(toy.replace(weights=scale * toy.weights), confidence)
        jaxdef.run(attacks.PGD(steps=steps), defense, images, labels, Linf(eps))
        return len(Toy.traces), len(compilations)

    jax.monitoring.register_event_duration_secs_listener(count)
    first = attempt(1, 0.1, 0.3, 5)
    assert first[1] > 0
    assert attempt(3, np.float32(0.05), 0.6, 7) == first
    jax.monitoring.unregister_event_duration_listener(count)


@pytest.mark.parametrize("attack", [attacks.HopSkipJump(queries=300), attacks.RayS(queries=300)])
def test_boundary_attacks_start_from_other_classes_when_noise_is_rejected(attack):
    class NearGrey(jaxdef.Detector):
        def __call__(self, key, images):
            return jnp.abs(images - 0.5).max((1, 2, 3))

    toy, images, labels = toy_problem(8)
    guarded = defenses.Guard(toy, NearGrey(), 0.2)
    outcome = jaxdef.run(attack, guarded, images, labels, Linf())
    assert outcome.success.all() and not outcome.no_start.any()
    assert outcome.curve_queries[-1] == 300 and np.isinf(outcome.curve[:, 0]).all()
    assert (outcome.curve[:, 1:] <= outcome.curve[:, :-1]).all()

    with pytest.warns(jaxdef.EvaluationWarning, match="No start was found for 1 of 1"):
        alone = jaxdef.run(attack, guarded, images[:1], labels[:1], Linf())
    assert alone.no_start.all() and alone.correct.all()


def test_a_defense_with_only_a_random_gate_gets_the_whole_attack():
    class Coin(jaxdef.Detector):
        def __call__(self, key, images):
            return jax.random.uniform(key, (len(images),))

    toy, images, labels = toy_problem()
    guarded = defenses.Guard(toy, Coin(), 0.99)
    outcome = jaxdef.run(RandomPoints(queries=200), guarded, images, labels, Linf(0.1))
    assert (outcome.queries == 200).all()


def test_a_model_that_has_changed_is_not_answered_with_its_old_weights():
    class Model:
        sign = 1

        def __call__(self, images):
            return self.sign * images[:, 0, :, 0]

    model, images = Model(), toy_problem()[1]
    before = jaxdef.predict(model, images).scores
    model.sign = -1
    np.testing.assert_array_equal(jaxdef.predict(model, images).scores, -before)


def test_parts_of_the_wrong_kind_or_shape_are_named():
    class Column(jaxdef.Detector):
        def __call__(self, key, images):
            return images[:, 0, 0, :1]

    toy, images, _ = toy_problem()
    with pytest.raises(InputError, match="one number an image"):
        jaxdef.predict(defenses.Guard(toy, Column(), 0.5), images)
    with pytest.raises(InputError, match=r"subclass jaxdef\.Detector"):
        defenses.Guard(toy, lambda key, images: images.mean(), 0.5)
    with pytest.raises(InputError, match=r"subclass jaxdef\.Transform"):
        defenses.Preprocess(jnp.round, toy)


def test_crafting_on_a_masked_gradient_warns():
    toy, images, labels = toy_problem()
    with pytest.warns(jaxdef.EvaluationWarning, match="masked"):
        jaxdef.craft(attacks.FGSM(), toy.replace(levels=64.0), images, labels, Linf(0.1))


def test_callers_arrays_are_left_alone():
    toy, images, labels = toy_problem()
    before = images.copy()
    jaxdef.run(attacks.FGSM(), toy, images, labels, Linf(0.1))
    np.testing.assert_array_equal(images, before)


def test_judge_scores_examples_made_elsewhere():
    toy, images, labels = toy_problem()
    examples = jaxdef.craft(attacks.FGSM(), toy, images, labels, Linf(0.1))
    examples[0] = images[0]
    outcome = jaxdef.judge(toy, images, labels, examples, Linf(0.1))
    assert outcome.success.tolist() == [False, True, True, True]
    with pytest.raises(InputError, match="beyond the radius"):
        jaxdef.judge(toy, images, labels, examples, Linf(0.05))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.array([0, 1, 2, 4])}, "classes are 0 to 3"),
        ({"labels": np.array([0, 1])}, "pass 4 integers"),
        ({"targets": toy_problem()[2]}, "its own label"),
        ({"attack": attacks.TAIG(), "threat": L2(1)}, "use linf"),
        ({"attack": attacks.PGD}, "pass an instance"),
        ({"threat": Linf()}, "finite radius"),
        ({"threat": 0.1}, "such as Linf"),
        ({"batch_size": 0}, "at least 1"),
        (
            {"images": np.full((4, 4, 4, 3), 0.3001), "eight_bit": True, "threat": Linf(0.001)},
            "8-bit images",
        ),
        ({"model": lambda x: x.sum((1, 2, 3))}, "one number an image"),
        ({"model": lambda x: x[:, 0, :, 0] * jnp.nan}, "NaN"),
        ({"model": lambda x: (x[:, 0, :, 0], None)}, "returned a tuple"),
        ({"model": lambda x: np.asarray(x)[:, 0, :, 0]}, "must be a JAX function"),
    ],
)
def test_bad_input_is_named(change, message):
    toy, images, labels = toy_problem()
    arguments = {"attack": attacks.FGSM(), "model": toy, "images": images, "labels": labels}
    with pytest.raises(InputError, match=message):
        jaxdef.run(**arguments | {"threat": Linf(0.1)} | change)


def test_a_buffer_zone_map_crosses_a_linear_boundary_where_it_should():
    toy, images, _ = toy_problem(1, classes=2)
    scores = jaxdef.predict(toy, images).scores[0]
    label, length = int(scores.argmax()), np.linalg.norm(np.diff(toy.weights))
    zones = jaxdef.buffer_zone_map(toy, images[0], label, extent=0.4, points=41)
    beyond = np.linspace(-0.4, 0.4, 41) > np.ptp(scores) / length
    assert beyond.any() and ((zones != label) == beyond).all()
