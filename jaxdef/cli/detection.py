"""`jaxdef detection`: the study of the reconstruction paper, which compares detectors."""

import dataclasses
from pathlib import Path

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.flags import DataFlags, DeviceFlags, RunFlags
from jaxdef.cli.studies import PresetFlags, VictimFlags, open_study, run_in


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonFlags:
    """Which detectors are compared, and against what."""

    # By default all: lid mahalanobis sid kd-bu magnet mrd prd-X frd-X-amp frd-X-pha frd-X-joint
    # control-X, where X is base or online. Your own is a checkpoint, or file.py:function that
    # returns a Detector or a detectors.Method.
    detectors: tuple[str, ...] = ()
    # The attacks to fit and to test on; by default all: fgsm bim pgd-l2 pgd-linf deepfool cw. Or
    # any other attack's name, or file.py:function that returns an attack, a threat, or both.
    # Ensembles are always attacked with pgd-linf.
    attacks: tuple[str, ...] = ()
    # By default all: white-box sm-at sm-nt em-at em-nt. Or a model to transfer examples from.
    threat_models: tuple[str, ...] = ()
    # none, or by default all: extractors cd-vae published-inputs mrd-parts autoencoders
    # shared-source real-attacks newer-attacks adaptive patches layers strengths transfers umap.
    analyses: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(VictimFlags):
    """Trained models of your own, in place of those that the study would train.

    The run's folder is afterwards a --model, as is each folder in its guards/. If they hold a model
    of your own, give that again, as predict's --victim or in jaxdef.load(folder, model=...).
    """

    # The online detectors' network. It need not know the data's classes.
    extractor: str | None = None
    # One or two models in place of the attacker's normally trained networks.
    sources: tuple[str, ...] = ()
    # Use the VAEs of this finished run, as the paper does for CIFAR-100. The preset's own VAE
    # settings are then unused.
    vaes: Path | None = None


def detection(
    data: DataFlags,
    preset: PresetFlags,
    study: ComparisonFlags,
    model: ModelFlags,
    run: RunFlags,
    device: DeviceFlags,
) -> None:
    """Fit PRD, FRD and their rivals to white-box examples, and test them on black-box ones."""
    if device.distributed:
        join_cluster()

    from jaxdef.report.results import Results
    from jaxdef.studies import DetectionStudy
    from jaxdef.studies.detection import products
    from jaxdef.studies.detection.comparison import ANALYSES, Comparison

    own_models = {"extractor": model.extractor, "sources": model.sources, "vaes": model.vaes}
    opened = open_study(DetectionStudy, data, preset, model, run, device, **own_models)
    analyses = [name for name in study.analyses or ANALYSES if name != "none"]
    comparison = Comparison(
        opened,
        study.detectors or None,
        study.attacks or None,
        study.threat_models or None,
        analyses,
    )
    if preset.dry_run:
        print(comparison.plan())
        return
    guards = {}

    def compare() -> Results:
        results = comparison.run()
        guards.update(comparison.guards())
        return results

    def write(folder: Path, results: Results) -> None:
        products.write_products(folder, opened, guards, results)

    paths = products.paths_for([*comparison.detectors])
    run_in(run.out, "detection", opened, compare, paths, write, products.GUARDS)
