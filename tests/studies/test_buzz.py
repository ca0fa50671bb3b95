import csv
import json

import jax
import numpy as np
import pytest

import jaxdef
from jaxdef import defenses
from jaxdef.cli import main
from jaxdef.core.metrics import proportion
from jaxdef.models.network import Blueprint
from jaxdef.report.results import Results
from jaxdef.storage.runs.rows import Row
from jaxdef.studies import BuzzStudy
from jaxdef.studies.buzz.own_copy import copy_of_built_in, copy_of_users
from jaxdef.studies.buzz.presets import preset_for
from jaxdef.studies.buzz.protocol import Protocol, Transfer
from jaxdef.studies.buzz.ranking import Ranking
from jaxdef.studies.buzz.scoring import Attacked, add_leads, score, worst_case
from jaxdef.studies.buzz.suitability import obstacles_in
from jaxdef.studies.buzz.threat_models import _pool, _retry
from jaxdef.studies.paper_figures import beside, buzz_figures, printed_rows

TINY = {
    "train_images": 256,
    "held_out": 64,
    "test_images": 64,
    "seed_images": 64,
    "rounds": 2,
    "own_members": 1,
    "queries": 30,
    "zone_points": 3,
    "sign_images": 16,
}


def test_delta_reproduces_the_papers_110_rows():
    rows = printed_rows("buzz")
    assert len(rows) == 110
    vanilla = {
        row["data"]: float(row["clean_accuracy"]) for row in rows if row["subject"] == "vanilla"
    }
    for row in rows:
        betas = [float(cell) for cell in list(row.values())[4:-4] if cell]
        found = jaxdef.delta(vanilla[row["data"]], float(row["clean_accuracy"]), min(betas))
        assert found == pytest.approx(float(row["delta"]), abs=0.015), row


@pytest.mark.parametrize(("data", "channels"), [("fashion-mnist", 1), ("cifar10", 3)])
def test_the_study_has_every_row_of_the_paper(data, channels, sample):
    images = jaxdef.Split(sample.test.pixels.repeat(channels, -1), sample.test.labels)
    study = BuzzStudy(jaxdef.Dataset(data, sample.class_names, images, images))
    printed = {row["subject"] for row in printed_rows("buzz") if row["data"] == data}
    assert len(printed) == 20 and set(study.defenses) == printed | {"buzz-random"}


@pytest.mark.parametrize(
    ("data", "figure"),
    [("fashion_mnist", 0.34), ("cifar-10-python.tar.gz", 0.29), ("cifar100", None), ("cats", None)],
)
def test_the_papers_figure_is_attached_only_to_its_own_data(data, figure):
    row = Row("buzz-2", "mixed", "all", "delta", 0.5, 1, 0, 1)
    assert beside([row], buzz_figures(data), ())[0].paper == figure
    assert beside([row], buzz_figures(data), ["buzz-2"])[0].paper is None


def test_scoring_by_hand():
    def broken(*numbers):
        return np.isin(np.arange(10), numbers)

    attacks = {
        "pure": {"fgsm": broken(0), "pgd": broken(1, 2)},
        "mixed": {"fgsm": broken(0, 1, 2, 3)},
        "boundary": {"rays": broken(9)},
        "white-box": {"fgsm": broken(*range(10))},
    }
    results = Results()
    score(results, "x", attacks, proportion(~broken(0)), proportion(~broken(0, 1)))
    found = {
        (row.threat_model, row.metric): row.value for row in results.rows if row.attack == "all"
    }
    assert found["pure", "defense_accuracy"] == 0.8 and found["pure", "worst_case_accuracy"] == 0.7
    assert found["pure", "delta"] == pytest.approx(0.9 - 0.8 * 0.8)
    assert found["all", "delta"] == pytest.approx(0.9 - 0.8 * 0.6)
    assert found["all", "worst_case_accuracy"] == 0.5


@pytest.mark.parametrize(
    ("few", "expected"), [([1], (0.0, 1)), ([0], (0.5, 4)), ([0, 1], (0.5, 4))]
)
def test_an_attack_does_not_fail_on_images_that_it_never_saw(few, expected):
    found = worst_case([np.array([False, False, True, True]), np.array(few, bool)])
    assert (found.value, found.n) == expected


def test_the_papers_delta_leaves_out_added_attacks_and_the_full_one_leaves_out_insiders():
    def broken(count):
        return np.arange(10) < count

    attacks = {
        "pure": {"fgsm": broken(1), "bsr-targeted": broken(4)},
        "mixed": {"fgsm": broken(2)},
        "boundary": {"adba": broken(5)},
        "own-copy": {"fgsm": broken(7)},
        "white-box": {"pgd": broken(10)},
    }
    results, perfect = Results(), proportion(broken(10))
    score(results, "x", attacks, perfect, perfect, ["bsr", "adba"])
    found = {(row.threat_model, row.metric): round(row.value, 6) for row in results.rows}
    assert (found["pure", "paper_delta"], found["pure", "delta"]) == (0.1, 0.4)
    assert [found["all", x] for x in ("paper_delta", "delta")] == [0.2, 0.7]
    assert not {("boundary", "paper_delta"), ("own-copy", "paper_delta")} & found.keys()


def test_a_lead_is_paired_by_test_image():
    correct, broken = np.random.default_rng(0).random((2, 400)) < [[0.8], [0.5]]
    fewer = broken & (np.arange(400) % 20 > 0)
    subjects = {
        name: Attacked(correct, {"pure": {"fgsm": x[correct]}})
        for name, x in {"buzz-8": broken, "better": fewer, "same": broken}.items()
    }
    add_leads(results := Results(), subjects, 0)
    better, same = results.rows
    saved = correct & broken & ~fewer
    assert better.value == pytest.approx(saved.mean(), abs=1e-6)
    assert better.high - better.low == pytest.approx(2 * 1.96 * saved.std() / 20, rel=0.25)
    assert same.value == 0 and -same.low == same.high == pytest.approx(3.84 / correct.sum(), 0.02)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_cpu_presets_members_work_at_eight_sizes_and_all_rows_train_alike(channels):
    preset = preset_for("cpu", (32, 32, channels))
    assert preset.member_recipe == preset.robust_recipe
    assert preset.fine_tune or preset.recipe == preset.member_recipe
    sides = []
    for size in map(preset.side, jaxdef.defenses.buzz.SIZES[8]):
        module = Blueprint(preset.arch, (size, size, channels), 10).module(train=False)
        images = jax.ShapeDtypeStruct((1, size, size, channels), np.float32)
        seen, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), images)
        sides.append(2 * seen["stage1"].shape[1])  # Its first layer pools by two.
    assert sides[0] == 32 and sides == sorted(set(sides))


def test_data_sorted_by_class_lose_no_class(sample):
    by_class = sample.train[np.argsort(sample.train.labels)]
    data = jaxdef.Dataset("sorted", sample.class_names, sample.test, by_class)
    study = BuzzStudy(data)
    for split in (study.train, study.held_out):
        assert len(set(split.labels)) == 10


def test_a_defense_that_always_abstains_loses_all_of_vanillas_accuracy(tmp_path):
    command = ["buzz", "--data", "sample", "--preset", "quick", "--out", str(tmp_path)]
    sizes = (f"{name}={value}" for name, value in TINY.items())
    chosen = "--defenses", "vanillat-0.999999", "--threat-models", "mixed"
    main([*command, *chosen, "--set", *sizes, "recipe.learning_rate=0.001"])
    rows = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    found = {row["metric"]: float(row["value"]) for row in rows}
    assert found["clean_accuracy"] == 0 and found["delta"] == found["gamma"] > 0


@pytest.mark.slow
def test_a_study_runs_the_stages_that_its_plan_lists_and_resumes(tmp_path, folder, capsys):
    chosen = ("vanilla", "buzz-1", "adp", "xie", "muldef-2", "odds")
    names = ("fgsm", "ead", "rays")
    command = ["buzz", "--data", str(folder / "data.npz"), "--preset", "quick"]
    command += ["--out", str(tmp_path / "run")]
    command += ["--defenses", *chosen, "--attacks", *names]
    command += ["--set", *(f"{name}={value}" for name, value in TINY.items())]

    main([*command, "--dry-run"])
    planned = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-2]]
    assert "substitute-odds" in planned and not (tmp_path / "run").exists()

    main(command)
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert list(stages) == planned
    first = (tmp_path / "run/results.csv").read_text()
    rows = list(csv.DictReader(first.splitlines()))
    overall = [row for row in rows if (row["threat_model"], row["metric"]) == ("all", "delta")]
    assert tuple(row["subject"] for row in overall) == chosen
    assert {row["attack"] for row in rows} == {
        *names,
        "fgsm-targeted",
        "ead-targeted",
        "all",
        "none",
    }
    deltas = {(x["subject"], x["threat_model"]): x["value"] for x in rows if x["metric"] == "delta"}
    for name in chosen:
        each = [float(deltas[name, x]) for x in ("pure", "mixed", "boundary", "own-copy")]
        assert float(deltas[name, "all"]) == max(each)
    assert "δ paper's attacks" in (tmp_path / "run/report/delta.csv").read_text(encoding="utf-8")
    assert r"min $\beta$" in (tmp_path / "run/report/mixed.tex").read_text()

    next((tmp_path / "run/stages").glob("substitute-xie-*")).rename(tmp_path / "lost")
    main(command)
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert [name for name, stage in stages.items() if not stage["reused"]] == ["substitute-xie"]
    assert (tmp_path / "run/results.csv").read_text() == first


@pytest.mark.parametrize("channels", [1, 3])
def test_the_paper_presets_networks_build_at_every_size(channels):
    preset = preset_for("paper", (32, 32, channels))
    for arch, side in ((preset.arch, 104), (preset.second_arch, 28), (preset.substitute_arch, 28)):
        module = Blueprint(arch, (side, side, channels), 10).module(train=True)
        images = jax.ShapeDtypeStruct((2, side, side, channels), np.float32)
        seen, _ = jax.eval_shape(module.init_with_output, jax.random.key(0), images)
        assert seen["logits"].shape == (2, 10)


def test_a_row_faces_the_attacks_that_suit_it_and_any_that_are_named(sample, network):
    study = BuzzStudy(sample)

    def asked(defense, attacks=None):
        obstacles = obstacles_in(defense, sample.test.pixels)
        (_, _, chosen), *_ = Ranking(study, ["vanilla"], attacks, ["boundary"])._facing(obstacles)
        return chosen.keys() - {"hsja", "rays", "adba"}

    pair = [network, network]
    assert not asked(network) and not asked(defenses.Ensemble(pair))
    assert asked(defenses.RandomMember(pair)) == {"drift"}
    assert asked(defenses.Vote(pair)) == {"far-side"}
    assert asked(defenses.Vote(pair, voters=1)) == {"drift", "far-side"}
    assert asked(defenses.Blacklight(network, history=8)) == {"blinded", "far-side"}
    assert asked(network, ["paper", "newer", "drift"]) == {"drift"}

    ranking = Ranking(study, ["vanilla"], ["paper", "newer", "vmi"], None)
    assert ranking.added == [*study.newer_attacks, "vmi"] and ranking.users_attacks == ["vmi"]


def test_a_service_shows_its_obstacles_by_its_answers(sample):
    images, generator = sample.test.pixels, np.random.default_rng(0)
    steady = jaxdef.BlackBox(lambda x: np.zeros(len(x), int), 10)
    noisy = jaxdef.BlackBox(lambda x: generator.integers(10, size=len(x)), 10)
    assert "random" in obstacles_in(noisy, images) - obstacles_in(steady, images)
    assert "abstains" in obstacles_in(steady, images, [0, jaxdef.ABSTAIN])


def test_the_attacker_copies_every_row_with_a_few_networks(sample):
    study = BuzzStudy(sample, own_members=2)
    rows = [*study.defenses, "anchored-buzz-1", "buzz-8-needs-6"]
    copies = {name: lambda x, name=name: copy_of_built_in(x, name) for name in rows}
    built = {}
    plan = study._dry_run(lambda x: built.update({name: y(x) for name, y in copies.items()}))
    trained = {"vanilla", "substitute", "member-32", "member-104", "madry", "tramer", "muldef-2"}
    assert {*plan.stages} >= {f"train-own-{x}" for x in (*trained, "bart", "anchor-0.15")}
    assert all(x.startswith("train-own-") for x in plan.stages) and len(plan.stages) <= 11
    assert isinstance(built["muldef-8"], defenses.Ensemble)
    assert built["vanillat-0.95"].confidence == 0.95 and built["bart-4"].transform.count == 4


def test_a_users_entry_is_trained_again_unless_that_gives_the_same_weights(sample, network):
    study = BuzzStudy(sample, victim=network, **TINY)

    def seeded(images, labels, seed):
        return jaxdef.Classifier(lambda x, y: network(None, y).scores + x, np.float32(seed))

    def copied(entry):
        return copy_of_users(study, "mine", entry, study.defense(entry, "mine"))

    assert copied(seeded).params != study.defense(seeded, "mine").params
    assert copied(lambda images, labels: network) is None and copied(network) is None
    assert "train-own-mine" in study._stages.times


def test_a_victim_that_ignores_the_seed_is_not_handed_to_the_attacker(sample, network):
    def seeded(images, labels, seed):
        return jaxdef.Classifier(lambda x, y: network(None, y).scores + x, np.float32(seed))

    study = BuzzStudy(sample, victim=seeded, **TINY)
    assert copy_of_built_in(study, "vanilla").params != study.victim.params

    study, images = BuzzStudy(sample, victim=lambda x, y: network, **TINY), sample.test.pixels[:8]
    models = study.victim, copy_of_built_in(study, "vanilla")
    assert not np.allclose(*(jaxdef.predict(x, images).scores for x in models), atol=0.01)


def test_retries_go_only_to_unbroken_images_and_any_success_counts(sample, network, monkeypatch):
    test = Protocol(BuzzStudy(sample, victim=network, **TINY)).test
    correct = np.asarray(jaxdef.predict(network, test.pixels).label == test.labels)
    numbers, fgsm = np.flatnonzero(correct)[:24], jaxdef.attacks.FGSM()
    tries = [Transfer(fgsm, jaxdef.Linf(x), False, images=24) for x in (0.03, 0.1, 0.001)]
    small, large, _ = (
        test.judge(network, x, numbers, test.craft(network, x, numbers)) for x in tries
    )
    earlier = [np.arange(40) % 4 == 0, np.arange(2) == 1]
    first = (np.arange(24) % 4 == 0) | (np.arange(24) == 1)

    given, craft = [], type(test).craft
    monkeypatch.setattr(type(test), "craft", lambda *x: given.append(len(x[-1])) or craft(*x))
    broken = _retry(test, network, correct, tries, network, earlier)
    assert (broken == first | small | large).all() and (large & ~small & ~first).any()
    assert given == [(~x).sum() for x in (first, first | small, broken) if not x.all()]


def test_shared_examples_are_made_once_and_reach_every_image_that_a_row_needs(sample, network):
    protocol = Protocol(BuzzStudy(sample, victim=network, **TINY))
    transfer = Transfer(jaxdef.attacks.FGSM(), jaxdef.Linf(0.1), False, images=8)
    expected = protocol.test.craft(network, transfer, np.arange(64))
    assert len(_pool(protocol, "pool", network, transfer, np.ones(64, bool))) == 8
    first_block = protocol.pools["pool"][0]

    # A defense that gets only every tenth image right.
    pool = _pool(protocol, "pool", network, transfer, np.arange(64) % 10 == 0)
    np.testing.assert_allclose(pool, expected, atol=1e-6)
    assert protocol.pools["pool"][0] is first_block


@pytest.mark.slow
def test_the_attackers_copy_has_the_design_and_none_of_the_weights_or_secrets(sample):
    study = BuzzStudy(sample, **TINY, largest_member=41)
    ours, plain = study.defense("anchored-buzz-1"), study.defense("buzz-1")
    images = sample.test.pixels[:64]
    labels = [jaxdef.predict(x, images).label for x in (ours, ours.members[0], plain)]
    assert (labels[0] == np.where(labels[1] == labels[2], labels[1], jaxdef.ABSTAIN)).all()

    theirs = copy_of_built_in(study, "anchored-buzz-1")
    for mine, guess in zip(ours.members, theirs.members, strict=True):
        scores = (jaxdef.predict(x, images).scores for x in (mine, guess))
        assert not np.allclose(*scores, atol=0.01)
    assert not np.allclose(*(x.members[1].transform._offset for x in (ours, theirs)))


@pytest.mark.slow
def test_fine_tuned_rows_share_a_start_that_no_attacker_has(sample, tmp_path):
    still = jaxdef.Recipe(epochs=1, learning_rate=0.0)
    changes = {"fine_tune": True, "member_recipe": still, "member_start_recipe": still}
    study = BuzzStudy(sample, cache=tmp_path, **TINY, **changes)
    ranking = Ranking(study, ["anchored-buzz-1"], ["fgsm"], None)
    starts = {x for x in ranking.plan().stages if x.endswith("start")}
    assert starts == {f"train-{x}{y}start" for x in ("", "own-") for y in ("", "member-")}

    # The large member's first layer has another shape.
    ours = [study.victim, *(x.defense for x in study.defense("buzz-2").members)]
    theirs = copy_of_built_in(study, "buzz-2").members[0].defense
    kernels = np.stack([x.params["Conv_1"]["kernel"] for x in (*ours, theirs)])
    assert np.ptp(kernels[:-1], axis=0).max() == 0 and np.abs(kernels[0] - kernels[-1]).max() > 0.1
    assert not np.allclose(*(x.params["head"]["kernel"] for x in ours[:2]))


@pytest.mark.slow
def test_the_default_attackers_all_run_and_the_main_table_names_the_strongest(sample, network):
    study = BuzzStudy(sample, victim=network, **TINY, boundary_images=4, bsr_copies=2)
    rows = {"vanillat-0.7": "vanillat-0.7", "noisy": defenses.RandomNoise()}
    results = jaxdef.studies.rank_defenses(study, rows, ["fgsm", "newer"])
    (table,) = results._tables()
    for name, extra, line in zip(rows, ("far-side", "drift"), table.rows, strict=True):
        betas = results.select(subject=name, metric="defense_accuracy").rows
        betas = {f"{x.threat_model} {x.attack}": x.value for x in betas if x.attack != "all"}
        asked = {x for x in betas if x.startswith("boundary")}
        assert asked == {"boundary adba", f"boundary {extra}"}
        assert {"pure bsr", "mixed bsr", "own-copy fgsm"} <= betas.keys()
        assert betas[line[table.header.index("strongest attack")]] == min(betas.values())


def test_the_gpu_preset_changes_only_the_anchor_and_the_attackers_precision():
    cpu, gpu = (vars(jaxdef.studies.BuzzStudy("sample", x).preset) for x in ("cpu", "gpu"))
    changed = {name for name in cpu if repr(cpu[name]) != repr(gpu[name])}
    assert changed == {"anchor_arch", "anchor_recipe", "anchor_doubt", "craft_precision"}
    assert not gpu["anchor_recipe"].flip  # As for all gray images, which may be digits.
    with pytest.raises(jaxdef.InputError, match="no preset named 'gpu'; choose from quick, cpu"):
        jaxdef.studies.DetectionStudy("sample", "gpu")
