"""A defense's state lasts for one attacker's queries, wherever the defense sits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef
from jaxdef import ABSTAIN, InputError, Linf, attacks, defenses
from jaxdef.core.runtime.policy import ACCELERATOR
from jaxdef.core.stateful import fresh_memory, with_memory
from jaxdef.search import lane_group
from jaxdef.search.problem import estimated_bytes
from jaxdef.storage.cache import journal
from jaxdef.testing import check_defense
from jaxdef.testing.toy import toy_problem
from tests.search.support import under

TOY, IMAGES, LABELS = toy_problem(5)
KEY, TINY = jax.random.key(0), Linf(1e-4)


class Quota(jaxdef.StatefulDefense):
    inner: jaxdef.Defense
    most: int = 3

    def init(self, image_shape):
        return {"left": self.most, "last": jnp.zeros(image_shape)}

    def step(self, key, state, images):
        verdict = self.inner(key, images).gate(jnp.full(1, state["left"] - 0.5))
        return {"left": state["left"] - 1, "last": images[0]}, verdict


class Around(jaxdef.Defense):
    call: object = jaxdef.static()

    def __call__(self, key, images):
        return self.call(key, images)


class Tally(jaxdef.QueryAttack):
    """Its example is the image plus a thousandth for each refusal."""

    def init(self, key, task):
        return 0

    def ask(self, key, task, refused):
        return task.image

    def tell(self, task, refused, point, answer):
        return refused + answer.abstained

    def result(self, task, refused):
        return task.image + refused / 1000


def refusals(model, count=5):
    ask, memory, found = jax.jit(with_memory), fresh_memory(model, IMAGES.shape[1:]), 0
    for _ in range(count):
        memory, verdict = ask(model, KEY, memory, IMAGES[:1])
        found += int(verdict.label[0] == ABSTAIN)
    return found


def run(model=None):
    model = model or Quota(TOY)
    return jaxdef.run(Tally(queries=70), model, IMAGES, LABELS, TINY, batch_size=2)


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_each_image_is_a_new_attacker_and_so_is_the_judge():
    outcome = run()
    assert outcome.abstained_queries.tolist() == [67] * 5
    assert outcome.correct.all() and (outcome.clean_prediction == LABELS).all()


@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_a_resumed_search_keeps_its_state(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BETWEEN_SAVES", 0)
    advance, calls = lane_group.LaneGroup.advance, []

    def failing(lanes):
        calls.append(int(lanes.steps.max()))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return advance(lanes)

    monkeypatch.setattr(lane_group.LaneGroup, "advance", failing)
    with pytest.raises(KeyboardInterrupt), journal.journals_in(tmp_path):
        run()
    with journal.journals_in(tmp_path):
        assert run().abstained_queries.tolist() == [67] * 5
    assert calls[:3] == [0, 64, 64]


def test_perturb_carries_the_state():
    def examples(most):
        return jaxdef.perturb(Tally(queries=9), Quota(TOY, most), KEY, IMAGES, LABELS, Linf(0.1))

    moved = jax.jit(jax.vmap(examples))(jnp.array([2, 6])) - IMAGES
    np.testing.assert_allclose(moved.mean((1, 2, 3, 4)), [0.007, 0.003], atol=1e-6)


QUOTA = Quota(TOY)
NESTED = {
    "preprocess": defenses.Preprocess(
        defenses.RandomResize(), Around(lambda k, x: QUOTA(k, x[:, :4, :4]))
    ),
    "threshold": defenses.Threshold(QUOTA, 0.0),
    "vote": defenses.Vote([TOY, Quota(TOY, 4), QUOTA]),
    "another state": Quota(QUOTA, 9),
    "a static field": Around(QUOTA),
    "jit": Around(jax.jit(lambda key, images: QUOTA(key, images))),
    "two views": Around(lambda k, x: jax.tree.map(lambda y: y[1:], QUOTA(k, jnp.vstack([x, -x])))),
}


@pytest.mark.parametrize("name", NESTED)
def test_the_state_survives_within(name):
    assert refusals(NESTED[name]) == 2


def test_stacked_members_keep_their_states(monkeypatch):
    monkeypatch.setattr("jaxdef.defenses.committee._alike", lambda members: [[0, 1]])
    assert refusals(defenses.Vote([Quota(TOY, 4), Quota(TOY, 1)], threshold=1)) == 1


def test_a_loop_around_the_state_is_refused():
    def looped(key, images):
        return jax.tree.map(lambda x: x[0], jax.lax.map(lambda x: QUOTA(key, x), images[None]))

    with pytest.raises(InputError, match="Quota keeps state, and is called inside JAX's scan"):
        jaxdef.perturb(Tally(), Around(looped), KEY, IMAGES, LABELS, TINY)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda state, verdict: verdict, "must return the next state"),
        (lambda state, verdict: (state | {"left": 0.5}, verdict), "shapes and types fixed"),
    ],
)
def test_a_faulty_step_is_named(result, cause):
    class Faulty(Quota):
        def step(self, key, state, images):
            return result(*super().step(key, state, images))

    with pytest.raises(InputError, match=cause):
        jaxdef.predict(Faulty(TOY), IMAGES)


@pytest.mark.slow
def test_the_checks_take_a_stateful_defense():
    class Forgetful(Quota):
        def step(self, key, state, images):
            return state, super().step(key, state, images)[1]

    plain = jaxdef.Classifier(lambda w, x: x.reshape(len(x), -1) @ w, TOY.weights)
    check_defense(defenses.Blacklight(plain, window=4, hashes=8, threshold=4, history=40), IMAGES)
    others = ["purity", "finite", "batch_independence", "labels", "logits", "gradients"]
    with pytest.raises(AssertionError, match="Forgetful fails state: no query changes"):
        check_defense(Forgetful(plain), IMAGES, skip=others)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_an_accelerator_asks_one_query_a_step_and_counts_the_states_memory():
    attack = attacks.HopSkipJump(queries=60)
    with under(dataclasses.replace(ACCELERATOR, idle_flops=0)):
        outcome = jaxdef.run(attack, Quota(TOY, 40), IMAGES[:3], LABELS[:3], Linf(0.02))
        guard = defenses.Blacklight(TOY, window=4, hashes=8, threshold=4, history=10**5)
        assert estimated_bytes(Tally(), guard, IMAGES.shape[1:], 4) > 4 * 10**5 * 8 * 5
    assert outcome.queries.max() == 60
    assert (outcome.abstained_queries == np.maximum(outcome.queries - 40, 0)).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")
def test_around_a_black_box_no_more_is_asked_than_without_state():
    def asked(wrap):
        seen = []
        box = jaxdef.BlackBox(lambda x: seen.append(len(x)) or np.zeros(len(x), int), 4)
        found = jaxdef.craft(Tally(queries=5), wrap(box), IMAGES[:1], LABELS[:1], Linf(0.1))
        return sum(seen), round(1000 * float((found - IMAGES[:1]).mean()))

    assert asked(Quota) == (5, 2)


@pytest.mark.slow
def test_around_a_pytorch_module():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 4)).eval()
    found = jaxdef.craft(Tally(queries=5), Quota(module), IMAGES, LABELS, Linf(0.1))
    np.testing.assert_allclose(found - IMAGES, 0.002, atol=1e-6)


@pytest.mark.slow
def test_a_stateful_search_lowers_for_accelerators():
    guard = defenses.Blacklight(defenses.AAA(TOY), window=4, hashes=8, threshold=4)
    attack = attacks.Cascade([attacks.OARS(), attacks.Blinded(base=attacks.Bidirectional())])
    search = jax.jit(lambda x: jaxdef.perturb(attack, guard, KEY, x, LABELS, TINY))
    assert (
        "callback" not in jax.export.export(search, platforms=("cuda", "tpu"))(IMAGES).mlir_module()
    )
