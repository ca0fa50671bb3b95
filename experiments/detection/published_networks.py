"""The detection study on networks that others trained, with public extractors from the Hub.

Each model is `file.py:function`. The public extractors need the `timm` and `hf` extras.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import tyro

import jaxdef
from jaxdef import detectors, studies

# Each with the side that images are enlarged to, and its layers: the first half, to save time.
PUBLIC = {
    "resnet18": ("timm:resnet18.a1_in1k", 64, ["stage1", "stage2", "stage3"]),
    "dinov2": ("hf:facebook/dinov2-small", 56, ["stage1", "stage2"]),
}
# Among the main rows, and not as analyses of their own, these share the networks' passes.
VARIANTS = (
    *("frd-online-amp-absolute", "frd-online-pha-absolute", "signed-change-online-pha"),
    *(f"frd-online-{x}-authors-vae" for x in ("joint", "amp", "pha")),
    *("mrd-vaes", "mrd-no-reconstruction", "mrd-white-box", "mrd-one-attack", "control-mixture"),
    *("frd-online-amp-pca", "ranked-logits"),
)
ANALYSES = (
    *("shared-source", "real-attacks", "newer-attacks", "adaptive"),
    *("patches", "layers", "strengths", "transfers"),
)
# The online extractor does not know CIFAR-100's classes, so it cannot be a source.
CIFAR100_ANALYSES = ANALYSES[1:]


class Enlarged(jaxdef.Transform):
    """An extractor that was trained on larger images."""

    layers: detectors.Layers
    side: int = jaxdef.static()

    def activations(self, images: jax.Array) -> dict[str, jax.Array]:
        shape = len(images), self.side, self.side, images.shape[-1]
        return self.layers.activations(jax.image.resize(images, shape, "linear"))


def public_rows(name: str) -> dict[str, Any]:
    spec, side, layers = PUBLIC[name]
    extractor = Enlarged(detectors.Layers(jaxdef.load(spec, features=True), layers), side)
    frd = studies.FromStudy(lambda x: detectors.FRD(extractor, x.vae("amplitude"), "concatenated"))
    return {f"frd-{name}-amp": frd, f"control-{name}": detectors.Activations(extractor)}


def cd_vae_row(study: studies.DetectionStudy) -> detectors.Method:
    """Table 5's rival, with the published layers and latent, and as much training as fits a CPU."""
    train, recipe = study.train, jaxdef.Recipe(2, 256, "adam", 0.001)
    inputs = detectors.train_cd_vae, train.pixels, train.labels, "small-wrn", recipe
    vae = study.cached("train-cd-vae", *inputs, latent=2048, shortcut=False, seed=study.seed)
    return detectors.ActivationChange(study.extractor, vae, "concatenated", three_way=True)


def compare(
    study: studies.DetectionStudy, out: Path, rows: dict[str, Any], analyses: tuple[str, ...]
) -> None:
    results = studies.compare_detectors(study, rows, analyses=analyses)
    results.save(out)
    print(results)


def cifar10(
    data: str,
    victim: str,
    extractor: str,
    source: str,
    out: Path,
    preset: str = "cpu",
    vae_epochs: int = 50,
    public: tuple[str, ...] = (*PUBLIC,),
    analyses: tuple[str, ...] = ANALYSES,
) -> None:
    """Three published networks. The attacker's second source is a CNN that is trained here."""
    usual = studies.DetectionStudy(data, preset)
    recipe = usual.preset.recipe.replace(epochs=8)
    sources = source, functools.partial(jaxdef.train, arch="medium-cnn", recipe=recipe)
    models = {"victim": victim, "extractor": extractor, "sources": sources}
    # With the usual training images, the VAEs are those that `cifar100` asks for.
    changes = {"train_images": len(usual.train), "side_images": 2000}
    changes["paper_vae_recipe"] = usual.preset.paper_vae_recipe.replace(epochs=vae_epochs)
    study = studies.DetectionStudy(data, preset, cache=out, **models, **changes)
    more = {name: name for name in VARIANTS} | {"cd-vae-online": studies.FromStudy(cd_vae_row)}
    more |= {x: y for name in public for x, y in public_rows(name).items()}
    compare(study, out, study.detectors | more, analyses)


def cifar100(
    data: str,
    victim: str,
    extractor: str,
    cifar10_data: str,
    cifar10_out: Path,
    out: Path,
    preset: str = "cpu",
    epochs: int = 10,
    analyses: tuple[str, ...] = CIFAR100_ANALYSES,
) -> None:
    """A published victim, with sources that are trained here. The VAEs are CIFAR-10's."""
    first = studies.DetectionStudy(cifar10_data, preset, cache=cifar10_out)
    vaes = {domain: first.vae(domain) for domain in ("pixel", "amplitude", "phase")}
    recipe = jaxdef.Recipe.fast(epochs)
    archs = "small-wrn", "small-vgg"
    sources = [functools.partial(jaxdef.train, arch=x, recipe=recipe) for x in archs]
    models = {"victim": victim, "extractor": extractor, "sources": sources, "vaes": vaes}
    designs = {"arch": "small-wrn", "second_arch": "fast-cnn-narrow", "recipe": recipe}
    # With one step of PGD, this recipe learns to resist that step and no other attack.
    robust = {"robust_recipe": jaxdef.Recipe.fast(min(epochs, 4)), "robust_steps": 2}
    # The published victim is slow, so it gets fewer images.
    sizes = {"held_out": 1500, "test_images": 2000, "attack_images": 300, "real_images": 100}
    sizes |= {"side_images": 2000, "adaptive_images": 32, "patch_images": 16}
    changes = designs | robust | sizes
    study = studies.DetectionStudy(data, preset, cache=out, **models, **changes)
    compare(study, out, study.detectors | {"control-mixture": "control-mixture"}, analyses)


if __name__ == "__main__":
    commands = {"cifar10": cifar10, "cifar100": cifar100}
    with jaxdef.show_progress():
        tyro.extras.subcommand_cli_from_dict(commands)
