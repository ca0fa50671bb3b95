"""FarSide against a unanimous vote of linear models, whose optimum a linear program gives."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxdef
from jaxdef import ABSTAIN, Linf, Verdict, attacks
from jaxdef.attacks.query.rectangle_walk import FAR, NEAR, REFUSED, Walk
from jaxdef.auto.plan import plan
from jaxdef.auto.probe import Findings

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")

SHAPE = 8, 8, 1
_generator = np.random.default_rng(0)
NORMALS = (_generator.normal(size=(4, 64)) + 0.5 * _generator.normal(size=64)).astype(np.float32)
IMAGES, LABELS = np.full((4, *SHAPE), 0.5, np.float32), np.zeros(4, int)
# Class 1 by a wide margin for every member, in a direction that is far from the best.
_far = 0.5 + 0.3 * np.sign(NORMALS.sum(0)) + _generator.uniform(-0.6, 0.6, (8, 64))
STARTS = _far.clip(0, 1).reshape(-1, *SHAPE).astype(np.float32), np.ones(8, int)


def leads(images, normals=NORMALS):
    """Each member's lead of class 1 over class 0."""
    return (images.reshape(len(images), -1) - 0.5) @ normals.T - 2


class Unanimous(jaxdef.Defense):
    def __call__(self, key, images):
        lead = leads(images)
        verdict = Verdict.from_logits(jnp.stack([0 * lead[:, 0], lead.mean(1)], 1))
        return verdict.gate(jnp.maximum(lead.min(1), -lead.max(1)))


def least_radius():
    """The least r for which a change within ±r gives every member a lead of 0."""
    box = np.hstack([np.vstack([np.eye(64), -np.eye(64)]), -np.ones((128, 1))])
    members = np.hstack([-NORMALS, np.zeros((4, 1))])
    limits = np.r_[np.zeros(128), np.full(4, -2.0)]
    cost = np.r_[np.zeros(64), 1]
    return optimize.linprog(cost, np.vstack([box, members]), limits, bounds=(None, None)).fun


def closest(attack):
    outcome = jaxdef.run(attack, Unanimous(), IMAGES, LABELS, Linf(), starts=STARTS)
    return np.where(outcome.success, outcome.distance, np.inf) / least_radius()


def test_it_walks_from_a_distant_start_to_near_the_optimum_of_a_vote():
    start, end = (closest(attacks.FarSide(queries=x)) for x in (50, 3000))
    assert start.min() > 1.5 and end.min() > 0.9999 and end.max() < 1.2, (start, end)


@pytest.mark.slow
def test_a_surrogate_saves_queries_and_a_misleading_one_does_no_lasting_harm():
    def surrogate(sign):
        def apply(normals, images):
            lead = leads(images, normals).mean(1)
            return jnp.stack([0 * lead, lead], 1)

        return jaxdef.Classifier(apply, sign * NORMALS)

    guided, alone = (
        closest(attacks.FarSide(queries=90, surrogate=x)) for x in (surrogate(1), None)
    )
    assert guided.max() < 0.75 * alone.min(), (guided, alone)
    misled = closest(attacks.FarSide(queries=4000, surrogate=surrogate(-1)))
    assert misled.max() < 1.25, misled


def test_a_surrogate_with_other_classes_is_refused():
    attack = attacks.FarSide(queries=60, surrogate=lambda x: x.reshape(len(x), -1)[:, :3])
    with pytest.raises(jaxdef.InputError, match="surrogate has 3 classes and the model has 2"):
        closest(attack)


def test_on_the_way_out_a_refusal_is_progress():
    image = jnp.asarray(IMAGES[0])
    task = jaxdef.Task(image, jaxdef.Untargeted(0), Linf(), image[None], 2)
    near, refused, far = (jaxdef.Answer(x == FAR, None, x == REFUSED) for x in (NEAR, REFUSED, FAR))
    walk = Walk.begin(image, jnp.float32(0.1), jnp.int32(NEAR)).tell(task, image + 0.1, refused)
    assert walk.side == REFUSED and np.allclose(walk.point, 0.605) and np.isinf(walk.distance)
    walk = walk.tell(task, image - 0.1, near)  # It falls back, so the move is not taken.
    assert walk.side == REFUSED and (walk.point > 0.605).all()
    walk = walk.tell(task, image - 0.1, far)
    assert np.allclose(walk.point, 0.4) and walk.distance == pytest.approx(0.1 * 1.05**2)


@pytest.mark.slow
def test_auto_turns_to_it_once_a_black_box_refuses():
    def service(images):
        lead = leads(np.asarray(images))
        return np.select([lead.min(1) > 0, lead.max(1) < 0], [1, 0], ABSTAIN)

    auto, threat = attacks.Auto(queries=3000, side_work="none"), Linf(1.15 * least_radius())
    box = jaxdef.BlackBox(service, 2, "labels")
    outcome = jaxdef.run(auto, box, IMAGES[:2], LABELS[:2], threat, starts=STARTS)
    assert outcome.passes[:2] == (("short-adba", 2, 0), ("far-side", 2, 2))


@pytest.mark.parametrize("scores", [False, True])
def test_refusals_change_only_autos_full_runs_and_add_no_queries(scores):
    def passes(threat=Linf(0.1), **found):
        planned = plan(attacks.Auto(), Findings(scores=scores, **found), threat)
        return {x.name: x.attack.queries for x in planned}

    plain, refusing = passes(), passes(refuses=True)
    assert "far-side" in refusing.keys() - plain.keys() and "short-far-side" not in refusing
    assert sum(plain.values()) == sum(refusing.values())
    for other in {"random": True}, {"stateful": True}, {"threat": jaxdef.L2(1.0)}:
        assert passes(refuses=True, **other) == passes(**other)
    few = plan(attacks.Auto(queries=400), Findings(scores=scores, refuses=True), Linf(0.1))
    assert "far-side" not in [x.name for x in few]


@pytest.mark.slow
def test_sources_become_its_surrogate_and_it_still_queries_the_model():
    def source(images):
        lead = leads(images).mean(1)
        return jnp.stack([0 * lead, lead], 1)

    def broken(**more):
        given = attacks.FarSide(queries=90), {"vote": Unanimous()}, IMAGES, LABELS
        results = jaxdef.evaluate(*given, Linf(2 * least_radius()), **more)
        row = results.select(metric="correct_rate").rows[0]
        return row.threat_model, row.value

    assert broken(sources={"mine": source}) == ("boundary", 0)
