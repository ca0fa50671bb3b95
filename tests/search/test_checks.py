"""Set-ups that would give a wrong figure get the right one, a refusal, or a warning."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import bmat, eye

import jaxdef
from jaxdef import BlackBox, InputError, Linf, attacks
from jaxdef.diagnostics.labels import check_chance, check_order

DATA = jaxdef.load_data("sample")
TRAIN, TEST = DATA.train[:2000], DATA.test[:64]
_MEANS = np.stack([TRAIN.images[TRAIN.labels == k].mean(0).ravel() for k in range(10)])
# The nearest class mean, whose exact robustness is known.
WEIGHTS, BIAS = _MEANS / 4, -(_MEANS**2).sum(1) / 8
_ROWS = 2 * np.eye(10) + np.random.default_rng(0).random((10, 10))


def logits(x):
    return x.reshape(len(x), -1) @ WEIGHTS.T + BIAS


# Unlike a plain function, it is compiled once for all the tests.
MODEL = jaxdef.Classifier(lambda _, x: logits(x), None)


def survivors(eps, test=TEST):
    x, lead = test.images.reshape(len(test), 1, -1), WEIGHTS[test.labels][:, None] - WEIGHTS
    margins = (lead * np.clip(x - eps * np.sign(lead), 0, 1)).sum(-1)
    return (margins + BIAS[test.labels][:, None] - BIAS).min(1) >= 0


def said(model, images=TEST.images, labels=TEST.labels):
    return " ".join(jaxdef.judge(model, images, labels, images, Linf(0.1)).warnings)


def run(attack, model, eps=0.05, test=TEST):
    return jaxdef.run(attack, model, test.images, test.labels, Linf(eps))


def module(forward):
    torch = pytest.importorskip("torch")
    head = torch.nn.Linear(784, 10)
    head.load_state_dict({"weight": torch.tensor(WEIGHTS), "bias": torch.tensor(BIAS)})
    methods = {"forward": lambda self, x: forward(torch, self[0], x.flatten(1))}
    return type("Mine", (torch.nn.Sequential,), methods)(head)


def test_a_healthy_model_gets_no_warning_on_any_number_of_images(network):
    for model, count in itertools.product((MODEL, network), (1, 3, 9, 20, 64)):
        assert said(model, TEST.images[:count], TEST.labels[:count]) == ""


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: logits(x)[:, [0, 7, 2, 3, 4, 5, 6, 1, 8, 9]], "label 1 as output 7"),
        (lambda x: x.reshape(len(x), -1)[:, 300:400], "near chance.* 10 classes .* 100 outputs"),
        (lambda x: jax.nn.one_hot(logits(x).argmax(1), 10), "no more than its label"),
        (BlackBox(lambda x: np.full(len(x), -1), 10), "abstains on 64 of 64"),
        (BlackBox(lambda x: _ROWS[logits(x).argmax(1)], 10, "logits"), "no more than its label"),
    ],
    ids=range(5),
)
def test_a_model_that_may_not_belong_to_its_data_is_named(model, message):
    with pytest.warns(jaxdef.EvaluationWarning, match=message):
        said(model)


def test_two_swapped_classes_among_many_are_named_and_a_hard_data_set_is_not():
    labels = np.arange(600) // 10
    swapped = np.where(labels // 2 == 9, labels ^ 1, labels)
    assert "label 18 as output 19" in str(check_order(labels, swapped, 60)[0])
    answers = np.random.default_rng(0).integers(1000, size=600)
    answers[::7] = labels[::7]
    assert not check_order(labels, answers, 1000) + check_chance(labels, answers, 1000)


def test_two_classes_and_one_image_get_no_warning():
    assert said(lambda x: logits(x)[:, :2], TEST.images[:1], [0]) == ""


def test_a_modules_own_generator_gives_each_image_its_own_draw():
    for seed in range(6):
        coin = np.random.default_rng(seed)
        model = module(lambda _, f, x, coin=coin: f(x) + float(coin.integers(2)))
        assert len(np.unique(jaxdef.predict(model, TEST.images[[0] * 16]).scores[:, 0])) == 2


def test_judging_notices_a_quota_that_ran_out():
    calls = []

    def answer(x):
        calls.append(None)
        return logits(x).argmax(1) if len(calls) <= 2 else np.full(len(x), -1)

    with pytest.raises(InputError, match="out of quota"):
        said(BlackBox(answer, 10))


def test_one_class_alone_is_named():
    rows = DATA.test.labels == 1
    assert "All 16 images have the label 1" in said(logits, DATA.test.images[rows][:16], [1] * 16)


def test_channels_first_is_refused_for_pytorch_and_named_for_any_model():
    images = TEST.images.transpose(0, 3, 1, 2)
    assert "channels first" in said(logits, images)
    with pytest.raises(InputError, match="channels first"):
        said(lambda x: x.mean((1, 2)) @ np.ones((1, 10)), images)
    with pytest.raises(InputError, match="NHWC"):
        jaxdef.run(attacks.PGD(), module(lambda _, f, x: f(x)), images, TEST.labels, Linf(0.1))


@pytest.mark.parametrize("pick", [lambda z: z[:, :1], lambda z: z[:, 0]])
def test_one_logit_is_refused_with_its_remedy(pick):
    for model in (lambda x: pick(logits(x)), module(lambda _, f, x: pick(f(x)))):
        with pytest.raises(InputError, match=r"\[0, z\]"):
            said(model)


def test_an_output_with_logits_is_read_and_a_tuple_is_refused():
    found = run(attacks.APGDT(steps=20), module(lambda _, f, x: {"logits": f(x)}))
    assert found.correct.tolist() == survivors(0.05).tolist()
    with pytest.raises(InputError, match="return logits alone"):
        said(module(lambda _, f, x: (f(x), x)))


def test_a_module_that_stores_a_tensor_for_evaluation_gives_its_own_answers():
    def train(self, mode=True):
        self.ready = None if mode else self[0].bias.detach().clone()
        return type(self).__base__.train(self, mode)

    model = module(lambda _, f, x: f(x) + model.ready)
    type(model).train = train
    expected = (logits(TEST.images) + BIAS).argmax(1)
    assert jaxdef.predict(model.train(), TEST.images).label.tolist() == expected.tolist()


def test_dropout_that_stays_on_is_named():
    model = module(lambda torch, f, x: f(torch.nn.functional.dropout(x, 0.05)))
    first, second = run(attacks.FGSM(), model).warnings
    assert "dropout even in evaluation mode" in first and "one draw" in second


def test_auto_asks_for_labels_alone_where_scores_carry_no_more():
    box = BlackBox(lambda x: np.eye(10)[logits(x).argmax(1)], 10, "probabilities")
    outcome = run(attacks.Auto(queries=50, sweep_images=0), box, test=TEST[:8])
    assert {name for name, *_ in outcome.passes} == {"short-adba", "adba", "hsja"}


@pytest.mark.slow
def test_auto_still_runs_where_the_backward_pass_fails():
    @jax.custom_vjp
    def forward(x):
        return logits(x)

    forward.defvjp(lambda x: (logits(x), None), lambda *_: 1 / 0)
    in_place = module(lambda _, f, x: (f(x) + 1000).sqrt().mul_(60))
    for model in (lambda x: forward(x), in_place):
        outcome = run(
            attacks.Auto(queries=100, sweep_images=0, apart_images=0), model, 0.3, TEST[:4]
        )
        assert not outcome.correct.all()
        with pytest.raises(InputError, match="query attack"):
            run(attacks.PGD(), model)


def test_each_image_and_each_draw_gets_its_own_randomness_from_a_module():
    model = module(lambda torch, f, x: f(x) + torch.randn(10))
    images = TEST.images[:1].repeat(6, 0)
    wide, narrow = (jaxdef.predict(model, images, batch_size=x).scores for x in (6, 2))
    assert len(np.unique(wide[:, 0])) == 6
    np.testing.assert_allclose(wide, narrow, atol=1e-5)

    # One draw sees a single pixel. Their mean sees them all.
    model = module(lambda torch, f, x: f(x * (torch.arange(784) % 4 == torch.randint(4, ()))))
    attack = attacks.Adaptive(base=attacks.FGSM(), draws=32)
    gray = np.full((1, 28, 28, 1), 0.5, np.float32)
    assert (jaxdef.craft(attack, model, gray, [0], Linf(0.1)) != 0.5).mean() > 0.95


def test_breaks_that_vanish_are_counted():
    seen = set()

    def refuses_repeated_mistakes(x):
        answers, keys = logits(x).argmax(1), [image.tobytes() for image in x]
        known = [key in seen and key not in clean for key in keys]
        seen.update(keys)
        return np.where(known, -1, answers)

    test = TEST[np.flatnonzero(survivors(0))[:4]]
    test = test[np.flatnonzero(test.labels == test.labels[0])]
    clean = {image.tobytes() for image in test.images}
    outcome = run(attacks.RayS(queries=300), BlackBox(refuses_repeated_mistakes, 10), 0.9, test)
    assert outcome.vanished.all() and not outcome.success.any()
    assert f"{len(test)} of {len(test)} breaks that the search saw" in outcome.warnings[-1]


def test_noise_near_the_boundary_alone_is_reported():
    draws = np.random.default_rng(0)

    def answer(x):
        second, first = np.sort(scores := 8 * logits(x), 1)[:, -2:].T
        return scores + (first - second < 1)[:, None] * draws.normal(size=scores.shape)

    outcome = run(attacks.Auto(queries=500), BlackBox(answer, 10, "logits"), 0.3)
    assert outcome.vanished.any()
    assert any("were gone when they were judged" in x for x in outcome.warnings)


@pytest.mark.parametrize("quota", [16, 200])
def test_a_service_that_runs_out_of_quota_is_refused(quota):
    asked = []

    def answer(x):
        asked.extend(x)
        return logits(x).argmax(1) if len(asked) <= quota else np.full(len(x), -1)

    with pytest.raises(InputError, match="out of quota, or refuses repeats"):
        run(attacks.RayS(queries=50), BlackBox(answer, 10), test=TEST[:16])


def least_change(x, target):
    ones = -np.ones((784, 1))
    rows = bmat([[WEIGHTS - WEIGHTS[target], None], [eye(784), ones], [-eye(784), ones]])
    limits = np.r_[(WEIGHTS[target] - WEIGHTS) @ x + BIAS[target] - BIAS, np.zeros(2 * 784)]
    return linprog(np.eye(785)[-1], rows, limits, bounds=[*zip(-x, 1 - x, strict=True), (0, 1)]).fun


@pytest.fixture(scope="module")
def exact():
    """The least change that brings each of 8 images to the class three after its own."""
    test = TEST[:8]
    return [*map(least_change, test.images.reshape(8, -1), (test.labels + 3) % 10)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [attacks.RayS, attacks.HopSkipJump])
@pytest.mark.parametrize(
    "pool_labels", [TRAIN.labels, (TRAIN.labels + 1) % 10], ids=["true", "wrong"]
)
def test_targeted_searches_start_where_the_model_gives_the_target(kind, pool_labels, exact):
    test = TEST[:8]
    goal = {"targets": (test.labels + 3) % 10, "starts": (TRAIN.images, pool_labels)}
    outcome = jaxdef.run(kind(queries=5000), MODEL, test.images, test.labels, Linf(), **goal)
    assert outcome.success.all() and np.median(outcome.distance / np.maximum(exact, 1e-9)) < 2


def test_a_subset_of_the_classes_is_attacked_among_themselves():
    kept = np.array([2, 6])
    test = DATA.test[np.flatnonzero(np.isin(DATA.test.labels, kept))[:32]]
    model, labels = jaxdef.defenses.Subset(logits, kept), (test.labels == 6).astype(int)
    outcome = jaxdef.run(attacks.PGD(), model, test.images, labels, Linf(0.01))
    np.testing.assert_array_equal(outcome.prediction, logits(outcome.x_adv)[:, kept].argmax(1))
    assert outcome.correct.mean() > (logits(test.images).argmax(1) == test.labels).mean()
