import numpy as np
import pytest

import jaxdef
from jaxdef import L2, InputError, Linf
from jaxdef.attacks import BIM, CW, FGSM, PGD, Auto, Cascade, RayS, Square
from jaxdef.attacks.cascade import map_members, members, named_members
from jaxdef.storage.checkpoints.codec import decode, encode
from jaxdef.testing.toy import toy_problem

TOY, IMAGES, LABELS = toy_problem(32)
THREAT = Linf(0.006)
TIMID, BOLD = BIM(steps=1, step_size=0.002), BIM(steps=10)

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")


def run(attack, model=TOY, threat=THREAT):
    return jaxdef.run(attack, model, IMAGES, LABELS, threat)


def test_each_attack_gets_what_those_before_it_left():
    timid, bold = run(TIMID), run(BOLD)
    first, both = timid.success.sum(), timid.success | bold.success
    outcome = run(Cascade({"timid": TIMID, "bold": BOLD}))
    assert 0 < first < both.sum() < 32 and (outcome.success == both).all()
    assert outcome.passes == (("timid", 32, first), ("bold", 32 - first, both.sum() - first))
    np.testing.assert_array_equal(outcome.x_adv[timid.success], timid.x_adv[timid.success])


def test_inner_cascades_and_repeats_get_names_of_their_own():
    class MyAttack(BIM):
        pass

    outcome = run(Cascade([TIMID, Cascade({"inner": TIMID}), TIMID, MyAttack(steps=1)]))
    assert [name for name, *_ in outcome.passes] == ["bim", "cascade/inner", "bim-2", "my-attack"]


def test_only_the_attacks_that_ran_set_the_threat_model():
    class Informed(BIM):
        threat_model = "adaptive"

    cascade = Cascade([BOLD, Informed()])
    assert cascade.threat_model == "adaptive"
    assert run(cascade, threat=Linf(0.2)).threat_model == "white-box"


def test_a_repeated_attack_draws_anew():
    noise = PGD(steps=1, step_size=0.0)
    _, (_, given, broken) = run(Cascade([noise, noise]), threat=Linf(0.1)).passes
    assert 0 < broken < given


def test_craft_keeps_the_first_example_that_fools_the_model_or_else_the_last():
    timid, bold, both = (
        jaxdef.craft(x, TOY, IMAGES, LABELS, THREAT) for x in (TIMID, BOLD, Cascade([TIMID, BOLD]))
    )
    fooled = jaxdef.predict(TOY, timid).label != LABELS
    assert 0 < fooled.sum() < 32
    np.testing.assert_allclose(both, np.where(fooled[:, None, None, None], timid, bold), atol=1e-6)


def test_the_warnings_of_its_attacks_are_kept():
    rounding, blind = TOY.replace(levels=64.0), Cascade([BOLD, BOLD])
    outcome = run(Cascade([BOLD, jaxdef.attacks.Square(queries=5)]), rounding, Linf(1e-5))
    assert outcome.warnings[0].startswith("bim: The ") and "masked" in outcome.warnings[0]
    with pytest.raises(jaxdef.InputError, match="zero or not finite on every image"):
        run(blind, rounding, Linf(1e-5))
    assert "one draw" in str(run(Cascade([BOLD]), TOY.replace(error_rate=0.3)).warnings)


@pytest.mark.slow
def test_auto_can_be_a_member():
    auto = Auto(steps=10, queries=25, sweep_images=0, apart_images=0, restarts=0)
    model = jaxdef.Classifier(lambda w, x: (x.reshape(len(x), -1) - 0.5) @ w, TOY.weights)
    outcome = run(Cascade([TIMID, auto]), model)
    assert outcome.passes[1][0] == "auto/brief-anneal"
    assert (outcome.success == run(auto, model).success).all()
    with pytest.raises(InputError, match="to transfer"):
        jaxdef.craft(Cascade([auto]), TOY, IMAGES, LABELS, THREAT)


def test_a_member_that_cannot_run_is_refused_before_any_is_run():
    asked = []

    def labels_only(images):
        asked.append(len(images))
        return ((images.reshape(len(images), -1) - 0.5) @ TOY.weights).argmax(1)

    box = jaxdef.BlackBox(labels_only, 4)
    for later, message in (Square(), "Square needs scores"), (FGSM(), "cannot be differentiated"):
        with pytest.raises(InputError, match=message):
            run(Cascade([RayS(), later]), box, Linf(1e-4))
    assert sum(asked) < 500
    with pytest.raises(InputError, match="CW does not work in linf"):
        run(Cascade([BOLD, CW()]))
    with pytest.raises(InputError, match="BIM needs a finite radius"):
        run(Cascade([CW(), BOLD]), threat=L2())


@pytest.mark.parametrize("given", [[], FGSM(), [FGSM], "fgsm", {1: FGSM()}])
def test_what_is_no_list_of_attacks_is_refused(given):
    with pytest.raises(InputError, match="cascade"):
        Cascade(given)


def test_changing_the_members_keeps_their_names_and_nesting():
    cascade = Cascade([TIMID, Cascade([TIMID, FGSM()])])
    assert map_members(cascade, lambda x: x) is cascade
    changed = map_members(cascade, lambda x: PGD() if x is TIMID else x)
    assert [*named_members(changed)] == ["bim", "cascade/bim", "cascade/fgsm"]
    assert [type(x) for x in members(changed)] == [PGD, PGD, FGSM] and len(changed.attacks) == 2


def test_a_cascade_is_saved_in_order():
    again = decode(*encode(Cascade({"z": TIMID, "a": FGSM()})))
    assert again.names == ("z", "a") and [type(x) for x in again.attacks] == [BIM, FGSM]
    assert isinstance(Auto(), Cascade)


def test_an_outcome_prints_in_a_few_lines():
    outcome = run(Cascade([TIMID, BOLD])).replace(warnings=("a long warning " * 30,) * 9)
    lines = repr(outcome).splitlines()
    assert len(lines) < 10 and max(map(len, lines)) <= 100 and "6 more" in lines[-1]
    assert f"{outcome.correct.mean():.1%} correct, {outcome.wrong.mean():.1%} wrong" in lines[2]
