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
    *("frd-online-amp-authors-vae", "frd-online-amp-text-vae", "frd-online-amp-pca"),
    *("mrd-vaes", "mrd-no-reconstruction", "mrd-white-box", "mrd-one-attack", "control-mixture"),
    "ranked-logits",
)
ANALYSES = (
    *("shared-source", "real-attacks", "newer-attacks", "adaptive"),
    *("patches", "layers", "strengths", "transfers"),
)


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


def compare(
    study: studies.DetectionStudy, out: Path, more: dict[str, Any], analyses: tuple[str, ...]
) -> None:
    results = studies.compare_detectors(study, study.detectors | more, analyses=analyses)
    results.save(out)
    print(results)


def cifar10(
    data: str,
    victim: str,
    extractor: str,
    source: str,
    out: Path,
    preset: str = "cpu",
    public: tuple[str, ...] = (*PUBLIC,),
    analyses: tuple[str, ...] = ANALYSES,
) -> None:
    """Three published networks. The attacker's second source is a CNN that is trained here."""
    recipe = studies.DetectionStudy(data, preset).preset.recipe.replace(epochs=8)
    sources = source, functools.partial(jaxdef.train, arch="medium-cnn", recipe=recipe)
    models = {"victim": victim, "extractor": extractor, "sources": sources}
    study = studies.DetectionStudy(data, preset, cache=out, side_images=2000, **models)
    more = {name: name for name in VARIANTS}
    compare(study, out, more | {x: y for z in public for x, y in public_rows(z).items()}, analyses)


def cifar100(
    data: str,
    extractor: str,
    source: str,
    cifar10_data: str,
    cifar10_out: Path,
    out: Path,
    preset: str = "cpu",
    epochs: int = 20,
) -> None:
    """The victim and a second source are trained here. As in the paper, the VAEs are CIFAR-10's."""
    first = studies.DetectionStudy(cifar10_data, preset, cache=cifar10_out)
    vaes = {domain: first.vae(domain) for domain in ("pixel", "amplitude", "phase")}
    recipe, shorter = jaxdef.Recipe.fast(epochs), jaxdef.Recipe.fast(min(epochs, 10))
    victim = functools.partial(jaxdef.train, arch="small-wrn", recipe=recipe)
    second = functools.partial(jaxdef.train, arch="small-vgg", recipe=shorter)
    models = {"victim": victim, "extractor": extractor, "sources": (source, second), "vaes": vaes}
    designs = {"arch": "small-wrn", "second_arch": "fast-cnn-narrow", "recipe": shorter}
    # With one step of PGD, this recipe learns to resist that step and no other attack.
    robust = {"robust_recipe": jaxdef.Recipe.fast(min(epochs, 4)), "robust_steps": 2}
    changes = designs | robust | {"attack_images": 500}
    study = studies.DetectionStudy(data, preset, cache=out, **models, **changes)
    compare(study, out, {"control-mixture": "control-mixture"}, ())


if __name__ == "__main__":
    with jaxdef.show_progress():
        tyro.extras.subcommand_cli_from_dict({"cifar10": cifar10, "cifar100": cifar100})
