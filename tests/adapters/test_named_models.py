import csv
import importlib.util
import json
import shutil
import types

import numpy as np
import pytest
from PIL import Image

import jaxdef
from jaxdef.adapters.named import is_named, open_named
from jaxdef.cli import main
from jaxdef.evaluation.models import load_model, open_model
from jaxdef.storage.fingerprints.objects import Identity

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
from jaxdef.adapters.named.normalised import Normalised  # noqa: E402

GENERATOR = np.random.default_rng(0)
PHOTO = GENERATOR.integers(256, size=(50, 70, 3), dtype=np.uint8)
IMAGES = GENERATOR.integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
NAMES = ["ant", "bee", "cow"]
SCALING = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.2, 0.1]}


def write_timm(folder, classes=3):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=classes)
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic"}
    settings |= {"mean": SCALING["image_mean"], "std": SCALING["image_std"]}
    config = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": settings}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"label_names": NAMES[:classes]}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def write_vit(folder, kind="ViTForImageClassification", processor=None, **saving):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 16}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=1, image_size=32, id2label=dict(enumerate(NAMES))
    )
    getattr(transformers, kind)(config).save_pretrained(folder, **saving)
    processor = processor or transformers.ViTImageProcessor(size=32, **SCALING)
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("write", "prefix"), [(write_timm, "timm:"), (write_vit, "hf:")])
def test_the_benchmarks_peers_get_the_same_function(tmp_path, write, prefix):
    from experiments.benchmarks.models import logits_of, open_module

    folder, images = write(tmp_path), IMAGES / np.float32(255)
    expected = jaxdef.predict(jaxdef.load(folder), images).scores
    for name in (f"{prefix}{folder}", str(folder)):
        np.testing.assert_allclose(logits_of(open_module(name), images), expected, atol=1e-4)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scores_for(folder, photo):
    pixels = open_named(folder).card.fit(photo)
    return jaxdef.predict(jaxdef.load(folder), pixels[None]).scores


@torch.no_grad()
def test_a_timm_folder_agrees_with_timms_own_pipeline(tmp_path):
    model = timm.create_model(f"local-dir:{write_timm(tmp_path)}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.fromarray(PHOTO))[None])
    np.testing.assert_allclose(scores_for(tmp_path, PHOTO), expected, atol=1e-5)
    card = open_named(f"timm:{tmp_path}").card
    assert card[:5] == ((32, 32, 3), 0.8, True, "bicubic", tuple(NAMES))
    np.testing.assert_allclose(card.fit(IMAGES[0]), IMAGES[0] / 255, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "settings", "geometry"),
    [
        ("ViT", {"size": 32, **SCALING}, (1.0, False)),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8, **SCALING}, (0.8, True)),
        # It reverses the channels, and does not normalise.
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": 32}, (0.8, True)),
    ],
)
@torch.no_grad()
def test_a_transformers_folder_agrees_with_its_own_pipeline(tmp_path, kind, settings, geometry):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    write_vit(tmp_path, processor=processor, max_shard_size="10KB")
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    expected = model(**processor(Image.fromarray(PHOTO), return_tensors="pt")).logits
    np.testing.assert_allclose(scores_for(tmp_path, PHOTO), expected, atol=1e-5)
    card = open_named(f"hf:{tmp_path}").card
    assert card[:3] == ((32, 32, 3), *geometry) and card.class_names == tuple(NAMES)


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_a_model_without_a_head_is_only_an_extractor(tmp_path, library):
    write_timm(tmp_path, classes=0) if library == "timm" else write_vit(tmp_path, "ViTModel")
    with pytest.raises(jaxdef.InputError, match="no trained classification head"):
        jaxdef.load(tmp_path)
    first, second = (
        jaxdef.predict(jaxdef.load(tmp_path, features=True), IMAGES).scores for _ in range(2)
    )
    assert first.shape == (4, 96 if library == "timm" else 8) and (first == second).all()


def test_only_whole_safetensors_of_known_architectures_are_read(tmp_path):
    from safetensors.torch import load_file, save_file

    whole = write_vit(tmp_path / "whole")

    def refused(message, change):
        folder = shutil.copytree(whole, tmp_path / str(len([*tmp_path.iterdir()])))
        change(folder)
        with pytest.raises(jaxdef.InputError, match=message):
            jaxdef.load(folder)

    def pickle(folder):
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    def pickled_shard(folder):
        pickle(folder)
        index = {"weight_map": {"classifier.bias": "pytorch_model.bin"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def own_code(folder):
        (folder / "mine.py").write_text("raise SystemExit('it ran')")
        edit(folder / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})

    def drop_layer(folder):
        tensors = load_file(whole / "model.safetensors")
        del tensors["vit.layernorm.weight"]
        save_file(tensors, folder / "model.safetensors")

    refused("pickled weights are never read", pickle)
    refused("must list safetensors", pickled_shard)
    refused("other files", lambda x: edit(x / "config.json", transformers_weights="a.bin"))
    refused("own code is never run", own_code)
    refused("lack vit.layernorm", drop_layer)
    refused("no image classifier", lambda x: edit(x / "config.json", model_type="bert"))
    refused("preprocessor_config.json is", lambda x: (x / "preprocessor_config.json").unlink())
    refused("cannot load", lambda x: (x / "model.safetensors").write_bytes(b"cut short"))
    refused("damaged", lambda x: (x / "config.json").write_text("["))


def test_wrong_names_no_network_and_missing_packages_get_one_line(tmp_path, monkeypatch):
    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for spec, message in (
        ("timm:resnet18.a1_in1", "try resnet18.a1_in1k"),
        ("timm:resnet18.a1_in1k", "Hub cannot be reached"),
        ("hf:not a name", "has no model"),
        ("hf:./absent", "neither a model on the Hub nor a folder"),
    ):
        with pytest.raises(jaxdef.InputError, match=message) as caught:
            jaxdef.load(spec)
        assert "\n" not in str(caught.value)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "timm" else find(x))
    with pytest.raises(jaxdef.InputError, match=r"pip install '\.\[timm\]'"):
        jaxdef.load("timm:resnet18")


@pytest.mark.slow
def test_a_checkpoint_beside_a_config_is_still_ours(tmp_path, network):
    jaxdef.save(tmp_path / "saved", network)
    (tmp_path / "saved/config.json").write_text("{}")
    assert not is_named(tmp_path / "saved")
    assert isinstance(jaxdef.load(tmp_path / "saved"), jaxdef.Network)


def test_the_identity_covers_weights_and_preprocessing(tmp_path):
    def identity():
        return Identity().of(open_model(load_model(str(tmp_path)), IMAGES).identity)

    write_vit(tmp_path)
    seen = [identity()]
    assert identity() == seen[0]
    edit(tmp_path / "preprocessor_config.json", image_mean=[0.5, 0.5, 0.5])
    seen.append(identity())
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(0.25).tobytes())
    assert len({*seen, identity()}) == 3


def test_data_that_the_model_refuses_are_told_its_size(tmp_path):
    write_vit(tmp_path)
    for images in (IMAGES[:, :24, :24], IMAGES[..., :1]):
        with pytest.raises(jaxdef.InputError, match="made for 32×32 images with 3 channels"):
            open_model(load_model(str(tmp_path)), images)


def test_a_model_by_name_brings_its_size_and_its_classes_to_a_folder_of_photos(tmp_path):
    folder, photos = write_timm(tmp_path / "mine"), {"ant": PHOTO, "cow": PHOTO[:, :20, 0]}
    for name, photo in photos.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(photo).save(tmp_path / "photos" / name / "1.png")
    test = jaxdef.load_data(tmp_path / "photos", model=folder).test
    expected = [scores_for(folder, np.atleast_3d(photo))[0] for photo in photos.values()]
    np.testing.assert_allclose(
        jaxdef.predict(jaxdef.load(folder), test.pixels).scores, expected, atol=1e-5
    )
    assert test.labels.tolist() == [0, 2]


@pytest.mark.slow
def test_evaluate_takes_a_model_and_a_source_by_name_and_warns_of_the_size(tmp_path):
    folder, images = write_timm(tmp_path / "mine"), IMAGES[:, :24, :24]
    labels = jaxdef.predict(jaxdef.load(folder), images).label
    np.savez(tmp_path / "data.npz", x_test=images, y_test=labels)
    flags = f"--model {folder} --sources timm:{folder} --data {tmp_path}/data.npz --attacks fgsm"
    flags += " --resize 24 --crop 24"
    main(["evaluate", *flags.split(), *f"--norm linf --eps 0.1 --out {tmp_path}/run".split()])
    with (tmp_path / "run/results.csv").open() as file:
        (clean,) = (row for row in csv.DictReader(file) if row["metric"] == "clean_accuracy")
    assert (clean["subject"], float(clean["value"])) == ("mine", 1)
    assert "made for 32×32" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_predict_resizes_photos_and_names_their_classes(tmp_path, capsys):
    folder, photos = write_timm(tmp_path / "mine"), {"wide": PHOTO, "gray": PHOTO[:, :20, 0]}
    for name, photo in (photos | {"thin": np.tile(PHOTO[:1], (1, 2, 1))}).items():
        Image.fromarray(photo).save(tmp_path / f"{name}.png")
    main(["predict", "--model", str(folder), *(f"{tmp_path}/{name}.png" for name in photos)])
    for line, photo in zip(capsys.readouterr().out.splitlines(), photos.values(), strict=True):
        odds = np.exp(scores_for(folder, np.atleast_3d(photo))[0])
        _, label, score = line.split("\t")
        assert label == NAMES[odds.argmax()]
        assert float(score) == pytest.approx(odds.max() / odds.sum(), abs=1e-4)
    with pytest.raises(SystemExit, match=r"thin\.png: .* too thin"):
        main(["predict", "--model", str(folder), f"{tmp_path}/thin.png"])


@pytest.mark.hub
def test_a_model_from_the_hub_knows_a_photo_and_falls_to_pgd(tmp_path, capsys):
    from skimage import data

    name = "timm:resnet18.a1_in1k"
    Image.fromarray(data.coffee()).save(tmp_path / "coffee.png")
    main(["predict", "--model", name, str(tmp_path / "coffee.png")])
    assert capsys.readouterr().out.split("\t")[1] == "espresso"
    card = open_named(name).card
    images, labels = card.fit(data.coffee())[None], [card.class_names.index("espresso")]
    outcome = jaxdef.run(jaxdef.attacks.PGD(), jaxdef.load(name), images, labels, jaxdef.Linf(0.02))
    assert outcome.clean_prediction[0] == labels[0] and outcome.success.all()


@torch.no_grad()
def test_a_processor_nested_in_processor_config_comes_first(tmp_path):
    write_vit(tmp_path)
    nested = json.loads((tmp_path / "preprocessor_config.json").read_text())
    nested["image_mean"] = [0.9, 0.1, 0.5]
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size=32, **SCALING | {"image_mean": [0.9, 0.1, 0.5]})
    expected = model(**processor(Image.fromarray(PHOTO), return_tensors="pt")).logits
    np.testing.assert_allclose(scores_for(tmp_path, PHOTO), expected, atol=1e-5)
    (tmp_path / "preprocessor_config.json").unlink()
    np.testing.assert_allclose(scores_for(tmp_path, PHOTO), expected, atol=1e-5)


@torch.no_grad()
def test_a_timm_model_wrapped_by_transformers_agrees_with_its_pipeline(tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained(write_timm(tmp_path / "a"))
    model.save_pretrained(folder := tmp_path / "wrapped")
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    expected = model.eval()(**processor(Image.fromarray(PHOTO))).logits
    np.testing.assert_allclose(scores_for(folder, PHOTO), expected, atol=1e-5)
    assert open_named(folder).card[:5] == ((32, 32, 3), 0.8, True, "bicubic", tuple(NAMES))

    # transformers hands these settings to timm, which would open the files that they name.
    torch.save(model.timm_model.state_dict(), pickled := tmp_path / "weights.pth")
    config = json.loads((folder / "config.json").read_text())
    for change in (
        {"model_args": (config["model_args"] or {}) | {"checkpoint_path": str(pickled)}},
        {"architecture": f"local-dir:{tmp_path / 'a'}"},
    ):
        edit(folder / "config.json", **config | change)
        with pytest.raises(jaxdef.InputError, match="other files"):
            jaxdef.load(folder)


@pytest.mark.parametrize(
    "flags", [{}, {"interpolation": "bilinear"}, {"interpolation": "bicubic"}, {"crop": 32}]
)
def test_a_model_that_squashes_does_so_with_flags_too(tmp_path, flags):
    ramp = np.tile(2 * np.arange(128, dtype=np.uint8), (64, 1))
    np.savez(tmp_path / "a.npz", x_test=ramp[None], y_test=[0])
    with pytest.warns(jaxdef.EvaluationWarning, match="gray was repeated"):
        data = jaxdef.load_data(tmp_path / "a.npz", model=write_vit(tmp_path / "vit"), **flags)
    assert data.image_shape == (32, 32, 3)
    np.testing.assert_allclose(data.test.pixels[0, 9, :, 0], 3 + 8 * np.arange(32), atol=1)


@pytest.mark.parametrize("write", [write_timm, write_vit])
def test_a_models_own_resizing_keeps_16_bits(tmp_path, write):
    card, gray = open_named(write(tmp_path)).card, PHOTO[..., :1] // 2 + 64
    narrow = card.fit((1000 + gray.astype(np.float32)) / 65535)
    np.testing.assert_allclose(65535 * narrow - 1000, 255 * card.fit(gray), atol=1.5)


def test_flags_change_a_processors_geometry_only_if_it_is_understood(tmp_path):
    levit = transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    card = open_named(write_vit(tmp_path, processor=levit)).card
    np.testing.assert_allclose(
        card.changed(None, 32, None)(PHOTO) / 255, card.fit(PHOTO), atol=0.01
    )
    cropping_first = transformers.PerceiverImageProcessor(size=32, crop_size=40)
    with pytest.raises(jaxdef.InputError, match="also pass --resize"):
        open_named(write_vit(tmp_path, processor=cropping_first)).card.changed(None, 32, None)


@pytest.mark.parametrize(
    ("platform", "has_cuda", "expected"),
    [("gpu", True, "cuda:3"), ("gpu", False, "cpu"), ("tpu", True, "cpu"), ("cpu", True, "cpu")],
)
def test_a_named_model_goes_to_the_gpu_that_jax_uses(
    tmp_path, monkeypatch, platform, has_cuda, expected
):
    folder, moves = write_timm(tmp_path), []
    device = types.SimpleNamespace(platform=platform, local_hardware_id=3)
    monkeypatch.setattr("jax.local_devices", lambda: [device])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(Normalised, "to", lambda self, to: moves.append(str(to)) or self)
    open_named(folder)
    assert moves == [expected]
