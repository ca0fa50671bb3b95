"""`jaxdef detection`."""

from pathlib import Path
from typing import Literal

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.data_flags import Classes, Crop, Interpolation, Labels, Resize
from jaxdef.cli.model_flags import Normalise
from jaxdef.cli.studies import open_study, run_in

_FORMER_NAMES = {"readings": "published-inputs"}


def detection(
    data: str,
    preset: Literal["quick", "cpu", "paper"],
    out: Path,
    detectors: tuple[str, ...] = (),
    attacks: tuple[str, ...] = (),
    threat_models: tuple[str, ...] = (),
    analyses: tuple[str, ...] = (),
    vaes: Path | None = None,
    set: tuple[str, ...] = (),
    seed: int = 0,
    dry_run: bool = False,
    distributed: bool = False,
    resize: Resize = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    classes: Classes = None,
    labels: Labels = None,
    victim: str | None = None,
    extractor: str | None = None,
    batch_size: int | None = None,
    sources: tuple[str, ...] = (),
    normalise: Normalise = (),
) -> None:
    """Fit PRD, FRD and their rivals to white-box examples, and test them on black-box ones.

    Args:
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        preset: quick checks that everything runs; cpu uses all the data with small networks;
            paper has the paper's networks and budgets, and needs an accelerator.
        out: The run's folder. The same command resumes from its finished stages. Afterwards it
            is a --model, as is each folder in its guards/; if they hold a model of your own, give
            that again, as predict's --victim or in jaxdef.load(folder, model=...).
        detectors: By default all: lid mahalanobis sid kd-bu magnet mrd prd-X frd-X-amp frd-X-pha
            frd-X-joint control-X, where X is base or online. Your own is a checkpoint, or
            file.py:function that returns a Detector or a detectors.Method.
        attacks: To fit and to test on; by default all: fgsm bim pgd-l2 pgd-linf deepfool cw.
            Or any other attack's name, or file.py:function that returns an attack, a threat, or
            both. Ensembles are always attacked with pgd-linf.
        threat_models: By default all: white-box sm-at sm-nt em-at em-nt. Or a model to transfer
            examples from.
        analyses: none, or by default all: extractors cd-vae published-inputs mrd-parts
            autoencoders shared-source real-attacks newer-attacks adaptive patches layers strengths
            transfers umap.
        vaes: Use the VAEs of this finished run, as the paper does for CIFAR-100. The preset's
            own VAE settings are then unused.
        set: Fields of the preset, such as test_images=2000 kl_weight=0.1 cw.steps=100.
        seed: Fixes every random draw.
        dry_run: List the stages with an estimate of their time, and write nothing.
        distributed: Share the work with other processes that run this same command.
        victim: The classifier, as --model takes it, in place of training one.
        extractor: The online detectors' network, likewise. It need not know the data's classes.
        batch_size: The most images in flight in an attack or a prediction; by default it suits the
            device. Training has its own, as in --set recipe.batch_size=32.
        sources: One or two models in place of the attacker's normally trained networks.
    """
    if distributed:
        join_cluster()

    from jaxdef.report.results import Results
    from jaxdef.studies import DetectionStudy
    from jaxdef.studies.detection import products
    from jaxdef.studies.detection.comparison import ANALYSES, Comparison

    flags = {"resize": resize, "crop": crop, "interpolation": interpolation}
    flags |= {"classes": classes, "labels": labels}  # type: ignore[dict-item]
    models = {"victim": victim, "extractor": extractor, "sources": sources, "vaes": vaes}
    study = open_study(
        DetectionStudy,
        data,
        flags,
        preset,
        set,
        normalise,
        **models,
        seed=seed,
        batch_size=batch_size,
    )
    chosen = [_FORMER_NAMES.get(x, x) for x in analyses or ANALYSES if x != "none"]
    comparison = Comparison(
        study, detectors or None, attacks or None, threat_models or None, chosen
    )
    if dry_run:
        print(comparison.plan())
        return
    guards = {}

    def run() -> Results:
        results = comparison.run()
        if analyses:
            results._origin["settings"]["analyses"] = [x for x in analyses if x != "none"]
        guards.update(comparison.guards())
        return results

    def write(folder: Path, results: Results) -> None:
        products.write_products(folder, study, guards, results)

    paths = products.paths_for([*comparison.detectors])
    run_in(out, "detection", study, run, paths, write, products.GUARDS)
