"""The sizes and budgets of a detection study: the presets `quick`, `cpu` and `paper`."""

import dataclasses
import math
from typing import Literal

from jaxdef.attacks import BIM, CW, FGSM, PGD, TAIG, DeepFool
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.threats import L2, Linf, Threat
from jaxdef.detectors.learned import HEAD_RECIPE
from jaxdef.search.compatibility import check_pairing
from jaxdef.studies.detection.pixel_cw import PixelCW
from jaxdef.studies.guarding import SURROGATE_RECIPE
from jaxdef.studies.presets import check_preset
from jaxdef.training.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Preset:
    """The settings of a detection study, which `--set` and `DetectionStudy`'s keywords change.

    Attributes:
        arch: The victim's architecture, which SID's dual and the `sm-at` source share.
        first_arch: The architecture of the attacker's first source.
        second_arch: That of the second source, and of the online extractor.
        recipe: Trains the victim, SID's dual and the online extractor.
        threat_recipe: Trains the attacker's normally trained sources.
        robust_recipe: Trains the attacker's adversarially trained sources.
        robust_steps: The steps of PGD in that training.
        surrogate_recipe: Trains the two small networks from which MRD learns transferred examples.
        train_images: Use only this many of the training images; None for all.
        held_out: Images that no network sees. 80% fit the detectors; 20% choose their settings and
            set their thresholds.
        test_images: The test sources, which the victim gets right; None for all.
        attack_images: The test sources that each attack gets in a setting; None for all. The next
            attack gets the next ones.
        reference_images: Training images for Mahalanobis, KD+BU and MagNet.
        lid_images: LID's reference images.
        mahalanobis_steps: How many of Mahalanobis's seven input steps to try.
        vae_recipe: Trains the three VAEs.
        paper_vae_recipe: Trains the VAEs of the `autoencoders` analysis, which have only the
            paper's layers.
        latent: The size of a VAE's code.
        magnet_recipe: Trains MagNet's autoencoders.
        head_recipe: Trains the detectors' MLP heads.
        sid_head_recipe: Trains SID's head.
        pgd_linf: The attack `pgd-linf`, which the analyses use too.
        deepfool: The attack `deepfool`.
        cw: The attack `cw`.
        side_images: Training images for Table 3's extractors, CD-VAE and CG-Attack's flow.
        supervised_arch: The architecture of Table 3's supervised extractor.
        simclr_arch: That of its SimCLR extractor.
        mae_arch: That of its MAE extractor, which must be a vision transformer.
        side_recipe: Trains the supervised and the SimCLR extractor.
        mae_recipe: Trains the MAE extractor.
        cd_recipe: Trains CD-VAE.
        cd_arch: The architecture of CD-VAE's classifier.
        cd_latent: The size of CD-VAE's code.
        flow_recipe: Trains CG-Attack's flow.
        flow_steps: That flow's `steps`, as in `jaxdef.train_flow`.
        flow_width: Its `width`.
        real_images: Test sources for the attacks of `real-attacks` and `newer-attacks`.
        queries: A query attack's budget for each image.
        taig: Table 4's transfer attack.
        patch_images: The examples of each setting in the `patches` analysis.
        adaptive_images: The images that each guard is attacked on in the `adaptive` analysis.
        compare: The input of PRD and FRD. `concatenated` is the authors' code's, with its three
            classes, and `absolute` is their text's.
        extended: Give PRD and FRD the signed change in place of that, let them read all layers at
            once, and rank SID's logits. None of these is published.
        shortcut: As in `detectors.train_vae`. The paper's VAE has none.
        refine: As in `detectors.train_vae`. The paper's VAE has none.
        kl_weight: For the frequency VAEs. The text names 0.1, and the authors' code trains with 0.
        pixel_kl_weight: Likewise for the pixel VAE.
        pgd_head_decay: Replaces `head_recipe`'s weight decay for heads that are fitted to PGD or
            DeepFool.
        pgd_head_rate: Likewise for the learning rate, but not for PRD.
        bim: The attack `bim`.
        pgd_l2: The attack `pgd-l2`.
        radius: The L∞ radius of PGD, the analyses' attacks and adversarial training.
        sign_radius: The L∞ radius of FGSM and of each step of BIM, which the authors' code never
            projects.
        l2_radius: The radius of `pgd-l2`.
        minimal_radius: An L2 bound for DeepFool and C&W. The authors' code sets none.
        gaussian_noise: Make noisy images with the authors' σ for each attack. Otherwise a noisy
            image has its example's perturbation, shuffled.
        false_alarms: The share of clean images that a detector's threshold rejects.
    """

    arch: str
    first_arch: str
    second_arch: str
    recipe: Recipe
    threat_recipe: Recipe
    robust_recipe: Recipe
    robust_steps: int
    surrogate_recipe: Recipe

    train_images: int | None
    held_out: int
    test_images: int | None
    attack_images: int | None
    reference_images: int
    lid_images: int
    mahalanobis_steps: int

    vae_recipe: Recipe
    paper_vae_recipe: Recipe
    latent: int
    magnet_recipe: Recipe
    head_recipe: Recipe
    sid_head_recipe: Recipe

    pgd_linf: PGD
    deepfool: DeepFool
    cw: CW

    side_images: int | None
    supervised_arch: str
    simclr_arch: str
    mae_arch: str
    side_recipe: Recipe
    mae_recipe: Recipe
    cd_recipe: Recipe
    cd_arch: str
    cd_latent: int
    flow_recipe: Recipe
    flow_steps: int
    flow_width: int
    real_images: int
    queries: int
    taig: TAIG
    patch_images: int
    adaptive_images: int

    compare: Literal["concatenated", "absolute"] = "concatenated"
    extended: bool = False
    shortcut: bool = True
    refine: bool = True
    kl_weight: float = 0.0
    pixel_kl_weight: float = 0.0
    pgd_head_decay: float | None = None
    pgd_head_rate: float | None = None
    bim: BIM = BIM(steps=5)
    pgd_l2: PGD = PGD(steps=5, step_size=0.5)
    radius: float = 8 / 255
    sign_radius: float = 0.05
    l2_radius: float = 1.0
    minimal_radius: float | None = None
    gaussian_noise: bool = True
    false_alarms: float = 0.05

    def __post_init__(self) -> None:
        check_preset(self)
        for attack, threat in self.attacks().values():
            check_pairing(attack, threat)
        if self.lid_images < 2:
            raise InputError("lid_images is 1; it must be at least 2")
        if self.compare not in ("concatenated", "absolute"):
            raise InputError(f"compare is {self.compare!r}; use concatenated or absolute")
        if self.false_alarms >= 1:
            raise InputError("false_alarms is a share; keep it below 1")
        if "vit" not in self.mae_arch:
            raise InputError(f"mae_arch is {self.mae_arch}; use small-vit or vit-tiny")
        if self.held_out < 50:
            raise InputError(f"held_out is {self.held_out}; it must be at least 50")

    @property
    def minimal_threat(self) -> Threat:
        """The threat for attacks that minimise the L2 distance."""
        return L2() if self.minimal_radius is None else L2(self.minimal_radius)

    def attacks(self) -> dict[str, tuple[Attack, Threat]]:
        """The paper's six attacks by name, each with its threat."""
        step = self.bim.step_size or self.sign_radius
        return {
            "fgsm": (FGSM(), Linf(self.sign_radius)),
            "bim": (self.bim.replace(step_size=step), Linf(min(self.bim.steps * step, 1))),
            "pgd-l2": (self.pgd_l2, L2(self.l2_radius)),
            "pgd-linf": (self.pgd_linf, Linf(self.radius)),
            "deepfool": (self.deepfool, self.minimal_threat),
            "cw": (self.cw, self.minimal_threat),
        }

    def noise(self, attack: str, threat: Threat) -> float | None:
        """The σ of the noisy images that go with an attack, or None for a shuffled perturbation.

        It is the authors' σ, scaled in proportion to any change of the radius.
        """
        sigma = {
            "fgsm": 1.05 * self.sign_radius,
            "bim": 1.05 * self.sign_radius,
            "pgd-l2": 0.0325 * self.l2_radius,
            "deepfool": 0.026,
            "cw": 0.015,
        }.get(attack)
        eps = float(threat.eps)  # type: ignore[arg-type]
        # Any other attack in L∞ gets the σ of `pgd-linf`, which is 0.0325 at 8/255.
        if sigma is None and isinstance(threat, Linf) and math.isfinite(eps):
            sigma = 0.0325 * eps / (8 / 255)
        return sigma if self.gaussian_noise else None


def _quick(classes: int) -> Preset:
    """Shows that everything runs. Its figures mean little."""
    recipe = Recipe(epochs=2, learning_rate=0.03, weight_decay=0.1)
    once = Recipe(1, 64, "adam", 0.001)
    return Preset(
        arch="small-cnn",
        first_arch="small-vgg",
        second_arch="small-wrn",
        recipe=recipe,
        threat_recipe=recipe.replace(epochs=1),
        robust_recipe=recipe.replace(epochs=1),
        robust_steps=1,
        surrogate_recipe=recipe.replace(epochs=1),
        train_images=3000,
        held_out=1000 if classes > 10 else 300,
        test_images=100,
        attack_images=None,
        reference_images=2000,
        lid_images=100,
        mahalanobis_steps=2,
        vae_recipe=once,
        paper_vae_recipe=Recipe(1, 128, "sgd", 0.01, "steps", weight_decay=1e-4),
        latent=128,
        magnet_recipe=once.replace(learning_rate=0.03),
        head_recipe=HEAD_RECIPE,
        sid_head_recipe=Recipe(15, 128, "adam", 0.01, weight_decay=1e-4),
        pgd_linf=PGD(steps=5),
        # The authors' code averages the gradients over the classes, which lengthens each step.
        deepfool=DeepFool(steps=5, candidates=3, overshoot=max(classes / 2 - 1, 0.02)),
        cw=PixelCW(steps=10, searches=1, initial_constant=1.0, abort_early=False),
        side_images=1000,
        supervised_arch="small-vgg",
        simclr_arch="small-vgg",
        mae_arch="small-vit",
        side_recipe=Recipe(epochs=1, batch_size=128, learning_rate=0.02),
        mae_recipe=once.replace(learning_rate=0.003),
        cd_recipe=once,
        cd_arch="small-cnn",
        cd_latent=128,
        flow_recipe=Recipe(3, 16, "adam", 0.001),
        flow_steps=2,
        flow_width=32,
        real_images=32,
        queries=200,
        taig=TAIG(steps=10, segments=3),
        patch_images=4,
        adaptive_images=8,
    )


def _cpu(classes: int) -> Preset:
    """All of the data, with small networks and short training."""
    quick = _quick(classes)
    factor = 2 if classes > 10 else 1

    def recipe(epochs: int) -> Recipe:
        decay = 0.02 * factor**2
        return Recipe(epochs * factor, 128, "muon", 0.03, weight_decay=decay, shift=2, flip=True)

    return dataclasses.replace(
        quick,
        arch="medium-cnn",
        recipe=recipe(6),
        threat_recipe=recipe(4),
        robust_recipe=recipe(3),
        surrogate_recipe=SURROGATE_RECIPE,
        train_images=None,
        held_out=5000,
        test_images=None,
        attack_images=800,
        reference_images=10_000,
        lid_images=300,
        mahalanobis_steps=4,
        head_recipe=HEAD_RECIPE.replace(batch_size=256),
        paper_vae_recipe=quick.paper_vae_recipe.replace(epochs=3),
        latent=512,
        magnet_recipe=quick.magnet_recipe.replace(epochs=3),
        pgd_linf=PGD(steps=20),
        cw=quick.cw.replace(steps=35),
        side_images=15_000,
        side_recipe=quick.side_recipe.replace(epochs=2),
        mae_recipe=quick.mae_recipe.replace(epochs=2),
        cd_latent=512,
        flow_recipe=quick.flow_recipe.replace(epochs=1),
        real_images=200,
        queries=1000,
        taig=TAIG(segments=10),
        patch_images=40,
        adaptive_images=64,
    )


def _paper(classes: int) -> Preset:
    """The paper's networks and budgets, which need an accelerator."""
    cpu = _cpu(classes)
    recipe = Recipe(100, 128, "sgd", 0.1, "steps", weight_decay=5e-4, shift=4, flip=True)
    vae_recipe = cpu.paper_vae_recipe.replace(epochs=50)
    return dataclasses.replace(
        cpu,
        arch="resnet18",
        first_arch="vgg16",
        second_arch="wrn28",
        recipe=recipe,
        threat_recipe=recipe,
        robust_recipe=recipe,
        robust_steps=10,
        attack_images=None,
        reference_images=50_000,
        mahalanobis_steps=7,
        vae_recipe=vae_recipe,
        paper_vae_recipe=vae_recipe,
        shortcut=False,
        refine=False,
        magnet_recipe=Recipe(100, 256, "adam", 0.001, "constant"),
        head_recipe=Recipe(100, 640, "sgd", 0.01, "constant", weight_decay=5e-3),
        sid_head_recipe=Recipe(100, 100, "sgd", 0.005, "constant", weight_decay=5e-3),
        pgd_head_decay=5e-4,
        pgd_head_rate=0.05,
        pgd_linf=PGD(steps=100),
        deepfool=cpu.deepfool.replace(candidates=10),
        cw=cpu.cw.replace(steps=100),
        side_images=None,
        supervised_arch="resnet34",
        simclr_arch="resnet18",
        mae_arch="vit-tiny",
        side_recipe=recipe.replace(epochs=200, batch_size=512),
        mae_recipe=Recipe(400, 512, "adam", 0.001, flip=True),
        cd_recipe=Recipe(100, 256, "adam", 0.001),
        cd_arch="wrn28",
        cd_latent=2048,
        flow_recipe=Recipe(50, 16, "adam", 2e-4, "constant"),
        flow_steps=8,
        flow_width=256,
        real_images=1000,
        queries=10_000,
        taig=TAIG(),
        patch_images=1000,
        adaptive_images=1000,
    )


def preset_for(name: str, num_classes: int) -> Preset:
    """The preset of this name. With more than ten classes, `cpu` trains for twice the epochs."""
    return {"quick": _quick, "cpu": _cpu, "paper": _paper}[name](num_classes)
