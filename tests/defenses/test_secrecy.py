"""Secrets come from the system's entropy, and an experiment's cannot be deployed."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxdef
from jaxdef.adapters.checkpoints import write_checkpoint
from jaxdef.core.errors import InputError
from jaxdef.core.secrecy import refuse_public_secrets, repeatable, secrets_in
from jaxdef.defenses import Blacklight, Preprocess, SecretTransform, Threshold
from jaxdef.testing.toy import toy_problem


@pytest.fixture(scope="module")
def network():
    return jaxdef.load(Path(__file__).parents[1] / "fixtures/checkpoint-v1")


def salt(guard):
    return guard._secrets(64)[0].tobytes()


def test_each_blacklight_has_its_own_salt_and_keeps_it(network, tmp_path):
    one, other = Blacklight(network), Blacklight(network)
    assert len({salt(one), salt(other), salt(Blacklight(network, seed=0))}) == 3
    jaxdef.save(tmp_path / "saved", one)
    assert salt(jaxdef.load(tmp_path / "saved")) == salt(one.replace(threshold=9)) == salt(one)
    assert salt(one.replace(seed=7)) == salt(other.replace(seed=7))
    assert "seed" not in repr(one.replace(seed=7))


def test_a_released_checkpoint_keeps_the_salt_of_its_seed(network, tmp_path):
    jaxdef.save(tmp_path / "saved", Blacklight(network, seed=0))
    manifest = json.loads((path := tmp_path / "saved/jaxdef.json").read_text())
    del manifest["tree"]["fields"]["_drawn_seed"]
    path.write_text(json.dumps(manifest))
    words = np.random.SeedSequence(0).generate_state(128)[:64]
    assert salt(jaxdef.load(tmp_path / "saved")) == np.float32(words / 2**32 * 255).tobytes()


def test_an_experiment_fixes_only_the_salts_that_have_no_seed(network):
    given = Threshold(Blacklight(Blacklight(Blacklight(network), seed=3)), 0.5)
    salts = [salt(x) for x in secrets_in(repeatable(given)) if isinstance(x, Blacklight)]
    assert salts == [salt(Blacklight(network, seed=x)) for x in (0, 3, 0)]
    assert repeatable(network) is network
    refuse_public_secrets(given)
    with pytest.raises(InputError, match="comes from a study"):
        refuse_public_secrets(repeatable(given))


def test_a_studys_buzz_cannot_be_saved_or_loaded_and_ones_own_can(network, tmp_path):
    study = jaxdef.studies.BuzzStudy("sample", victim=lambda x: x.mean((1, 3))[:, :10])
    study.fit = lambda name, trainer, secret, **_: Preprocess(secret, network)
    with pytest.raises(InputError, match="train_buzz"):
        jaxdef.save(tmp_path / "vote", study.defense("buzz-2"))
    write_checkpoint(tmp_path / "stage", study.defense("buzz-1").members[0], {})
    with pytest.raises(InputError, match="train_buzz"):
        jaxdef.load(tmp_path / "stage")
    assert "study's public seed" in repr(study.defense("buzz-1"))
    assert salt(study.defense(Blacklight(network))) == salt(study.defense(Blacklight(network)))
    jaxdef.save(
        tmp_path / "own", Preprocess(SecretTransform.draw((28, 28, 1), 32, seed=0), network)
    )


@pytest.mark.slow
def test_an_evaluation_of_a_new_default_blacklight_is_reused(tmp_path):
    model, images, labels = toy_problem(2)
    for _ in range(2):
        guard = Blacklight(model, window=4, hashes=8, threshold=4, history=8)
        attack = jaxdef.attacks.Square(queries=5)
        jaxdef.evaluate(attack, guard, images, labels, jaxdef.Linf(0.01), out=tmp_path)
    stages = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert stages and all(x["reused"] for x in stages.values())
