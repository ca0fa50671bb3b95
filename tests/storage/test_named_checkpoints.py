"""A checkpoint remembers a timm or Hugging Face model, and how its photos are prepared."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.adapters.checkpoints import write_checkpoint
from jaxdef.cli import main
from jaxdef.data.resizing import ResizeAndCrop
from jaxdef.loading.saved import open_saved, photo_notes
from tests.adapters.test_named_models import IMAGES, NAMES, PHOTO, write_timm, write_vit


class Corner(jaxdef.Detector, saved_as="test-corner"):
    def __call__(self, key, images):
        return 255 * images[:, 0, 0, 0]


def save_guard(model, folder, notes=None):
    guard = jaxdef.defenses.Guard(jaxdef.load(model), Corner(), 300.0)
    write_checkpoint(folder, guard, {"class_names": NAMES, **(notes or {})})
    return guard


def edit_json(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings))


def record_in(manifest):
    return manifest["tree"]["fields"]["defense"]["hole"]


@pytest.mark.parametrize("write", [write_timm, write_vit])
def test_it_opens_from_another_directory_with_no_model(tmp_path, monkeypatch, write):
    write(tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    guard = save_guard("mine", "guard")
    monkeypatch.chdir(tmp_path / "guard")
    opened = open_saved(".")
    found, expected = (jaxdef.predict(x, IMAGES).scores for x in (opened.defense, guard))
    np.testing.assert_array_equal(found, expected)
    assert opened.card.shape == (32, 32, 3)


def test_a_changed_or_missing_model_is_refused_until_the_right_one_is_passed(tmp_path):
    from safetensors.torch import load_file, save_file

    folder, saved = write_timm(tmp_path / "mine"), tmp_path / "guard"
    save_guard(folder, saved)
    copy = shutil.copytree(folder, tmp_path / "copy")

    edit_json(folder / "config.json", lambda x: x["pretrained_cfg"].update(crop_pct=0.9))
    with pytest.raises(jaxdef.InputError, match=r"mine has changed.*crops photos differently"):
        jaxdef.load(saved)
    shutil.copy(copy / "config.json", folder)
    weights = load_file(copy / "model.safetensors")
    weights["fc.weight"][0, 0] += 0.01
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(jaxdef.InputError, match=r"mine has changed.*its weights differ"):
        jaxdef.load(saved)
    other = jaxdef.load(folder)
    shutil.rmtree(folder)
    with pytest.raises(jaxdef.InputError, match="If the model has moved"):
        jaxdef.load(saved)
    assert jaxdef.load(saved, model=jaxdef.load(copy)).threshold == 300

    copy.rename(folder)
    with pytest.raises(jaxdef.InputError, match="the model that was given is another"):
        jaxdef.load(saved, model=other)


def test_a_name_that_points_at_code_is_not_run_and_a_record_without_one_still_opens(tmp_path):
    folder, saved = write_timm(tmp_path / "mine"), tmp_path / "guard"
    save_guard(folder, saved)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    spec = f"{tmp_path}/code.py:build"
    edit_json(saved / "jaxdef.json", lambda x: record_in(x)["named"].update(spec=spec))
    with pytest.raises(jaxdef.InputError, match="names neither"):
        jaxdef.load(saved)
    assert not (tmp_path / "ran").exists()

    # Version 0.2.0 wrote the same record without this key.
    edit_json(saved / "jaxdef.json", lambda x: record_in(x).pop("named"))
    with pytest.raises(jaxdef.InputError, match="predict --victim"):
        jaxdef.load(saved)
    assert open_saved(saved, jaxdef.load(folder)).card.shape == (32, 32, 3)


@pytest.mark.parametrize(("resize", "chosen"), [(40, False), (36, True)])
def test_predict_keeps_a_cropped_image_and_prepares_a_photo(tmp_path, capsys, resize, chosen):
    from torchvision import transforms

    fit = ResizeAndCrop(resize, 32, "bicubic") if chosen else None
    save_guard(write_timm(tmp_path / "mine"), tmp_path / "guard", photo_notes(fit, (32, 32, 3)))
    Image.fromarray(IMAGES[0]).save(tmp_path / "cropped.png")
    Image.fromarray(PHOTO).save(tmp_path / "photo.jpg")
    main(f"predict --model {tmp_path}/guard {tmp_path}/cropped.png {tmp_path}/photo.jpg".split())
    corners = [float(x.split("\t")[2]) for x in capsys.readouterr().out.splitlines()]
    resized = transforms.Resize(resize, Image.BICUBIC)(Image.open(tmp_path / "photo.jpg"))
    expected = IMAGES[0, 0, 0, 0], transforms.CenterCrop(32)(resized).getpixel((0, 0))[0]
    assert corners == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_evaluate_opens_it_and_resizes_the_photos(tmp_path):
    save_guard(write_timm(tmp_path / "mine"), tmp_path / "guard")
    for name, photo in {"ant": PHOTO, "cow": PHOTO[:, :45]}.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(photo).save(tmp_path / "photos" / name / "1.png")
    flags = f"--data {tmp_path}/photos --attacks fgsm --eps 0.1 --out {tmp_path}/run"
    main(f"evaluate --model {tmp_path}/guard {flags}".split())
    with (tmp_path / "run/results.csv").open() as file:
        assert {(row["subject"], row["n"]) for row in csv.DictReader(file)} >= {("guard", "2")}
