"""Under a mask, attacks spend their whole radius and all their queries inside the region."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef import L2, InputError, Linf, Masked, attacks
from jaxdef.cli import main
from jaxdef.loading.masks import read_mask
from jaxdef.testing.toy import toy_problem
from tests.attacks.linear_regions import (
    COUNT,
    IMAGES,
    LABELS,
    MASK,
    NORMAL,
    best_pixels,
    breaks_the_even_images,
    needing,
)

pytestmark = pytest.mark.filterwarnings("ignore::jaxdef.EvaluationWarning")

OWN = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/my_threat.py"))["L0"]
IN_L2 = np.full(COUNT, 0.2 * np.linalg.norm(NORMAL[MASK]))
IN_LINF = np.full(COUNT, 0.1 * np.abs(NORMAL[MASK]).sum())


# A change that was made on the whole image and then cut to the region would gain half in L2.
@pytest.mark.parametrize(
    ("attack", "threat", "gains", "share"),
    [
        (attacks.FGSM(), L2(0.2), IN_L2, 0.999),
        (attacks.Square(queries=1000), L2(0.2), IN_L2, 0.9),
        (attacks.Square(queries=1000), OWN(2), best_pixels(2, MASK), 0.7),
    ],
    ids=["fgsm", "square", "own-threat"],
)
def test_the_whole_radius_is_spent_in_the_region(attack, threat, gains, share):
    outcome = jaxdef.run(attack, needing(gains, share), IMAGES, LABELS, Masked(threat, MASK))
    assert breaks_the_even_images(outcome) and (outcome.x_adv == IMAGES)[:, ~MASK].all()


def test_a_black_box_is_never_shown_a_change_outside_the_region():
    seen = []

    def labels_of(images):
        seen.extend(images)
        return (((images - IMAGES[0]) * NORMAL).sum((1, 2, 3)) > 0.95 * IN_LINF[0]).astype(int)

    problem = jaxdef.BlackBox(labels_of, 2), IMAGES[:1], LABELS[:1], Masked(Linf(0.1), MASK)
    starts = (NORMAL[None] > 0).astype(np.float32), [1]
    example = jaxdef.craft(attacks.RayS(queries=200), *problem, starts=starts)
    assert len(seen) > 20 and (np.array(seen) == IMAGES[0])[:, ~MASK].all() and labels_of(example)


def test_perturb_takes_a_mask_for_each_image_and_the_judge_refuses_a_stray_change():
    model, masks = needing(IN_LINF, 0.5), np.stack([MASK, ~MASK])
    threats = jax.tree.map(lambda *x: jnp.stack(x), *(Masked(Linf(0.1), x) for x in masks))
    arguments = model, jax.random.key(0), IMAGES[:2], LABELS[:2], threats
    examples = jaxdef.perturb(attacks.FGSM(), *arguments)
    expected = 0.1 * np.sign(NORMAL) * masks[..., None]
    np.testing.assert_allclose(examples - IMAGES[:2], expected, atol=1e-6)
    with pytest.raises(InputError, match="Square needs one mask for all images"):
        jaxdef.perturb(attacks.Square(), *arguments)
    with pytest.raises(InputError, match="example 1 is inf from its image"):
        jaxdef.judge(model, IMAGES[:2], LABELS[:2], examples, Masked(Linf(0.1), MASK))


def test_mask_files(tmp_path):
    np.save(tmp_path / "mask.npy", MASK)
    Image.fromarray(np.uint8(np.where(MASK, 200, 30))).save(tmp_path / "soft.png")
    on_nothing = np.uint8(np.stack([np.full(MASK.shape, 255), 255 * MASK], -1))
    Image.fromarray(on_nothing).save(tmp_path / "alpha.png")
    for name in "mask.npy", "soft.png", "alpha.png":
        np.testing.assert_array_equal(read_mask(tmp_path / name), MASK)
    np.save(tmp_path / "code.npy", np.array([print]))
    Image.new("L", (2, 2)).save(tmp_path / "black.png")
    faults = {"code.npy": "never unpickled", "black.png": "no white", "none.png": "not a file"}
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            read_mask(tmp_path / name)


@pytest.mark.slow
def test_the_command_records_the_mask_and_another_mask_is_not_taken_from_the_cache(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    _, images, labels = toy_problem(8, (6, 7, 3))
    np.savez("data.npz", x_test=images, y_test=labels)
    model = "from jaxdef.testing.toy import toy_problem as t\nbuild = lambda: t(8, (6, 7, 3))[0]"
    Path("model.py").write_text(model)
    command = "evaluate --model model.py:build --data data.npz --attacks patch-pgd --norm patch"
    recorded = []
    for mask in MASK, np.roll(MASK, 1):
        np.save("mask.npy", mask)
        main(f"{command} --eps 3 --mask mask.npy --out out".split())
        changed = (np.load("out/adversarial/patch-pgd.npz")["x_adv"] != images).any((0, 3))
        assert changed.any() and not changed[~mask].any()
        recorded.append(json.loads(Path("out/run.json").read_text())["settings"]["threat_settings"])
    assert recorded[0] != recorded[1]
    page = Path("out/report.html").read_text()
    assert "A mask confines the change to 11 of 42 pixels" in page and "masked 3×3 patch" in page
