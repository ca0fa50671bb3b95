"""Everything that a detection study trains before it sees an adversarial image."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxdef.core.defense import Defense, Transform
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Linf
from jaxdef.data import Dataset
from jaxdef.defenses import Ensemble, Preprocess, train_madry
from jaxdef.detectors import KDBU, LID, SID, ActivationChange, Activations, MagNet, Mahalanobis
from jaxdef.detectors.method import Method
from jaxdef.detectors.reconstruction.autoencoder import JointReconstruction, train_vae
from jaxdef.detectors.reconstruction.cdvae import train_cd_vae
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.models.network import Network
from jaxdef.store.stages import Stages
from jaxdef.studies.detection.presets import Preset
from jaxdef.studies.splits import hold_out
from jaxdef.training.mae import train_mae
from jaxdef.training.recipe import Recipe
from jaxdef.training.simclr import train_simclr
from jaxdef.training.supervised import train

DOMAINS = {"pixel": "pixel", "amp": "amplitude", "pha": "phase"}
# Each inner tuple is attacked as one model.
THREAT_MODELS = {
    "white-box": (("victim",),),
    "sm-at": (("at-single",),),
    "sm-nt": (("nt-first",), ("nt-second",)),
    "em-at": (("at-first", "at-second"),),
    "em-nt": (("nt-first", "nt-second"),),
}


def attacks_in(setting: str, chosen: Sequence[str]) -> Sequence[str]:
    """As in the paper, ensembles are attacked with PGD alone."""
    return ["pgd-linf"] if setting.startswith("em") else chosen


class Design(NamedTuple):
    arch: str
    recipe: Recipe


def designs(preset: Preset) -> dict[str, Design]:
    """The classifiers. A network's place here is added to the seed, so no two start alike."""
    return {
        "victim": Design(preset.arch, preset.recipe),
        # The paper's extractor may be its WRN-28 threat model, which would be white-box to it.
        "extractor": Design(preset.second_arch, preset.recipe),
        "nt-first": Design(preset.first_arch, preset.threat_recipe),
        "nt-second": Design(preset.second_arch, preset.threat_recipe),
        "at-single": Design(preset.arch, preset.robust_recipe),
        "at-first": Design(preset.first_arch, preset.robust_recipe),
        "at-second": Design(preset.second_arch, preset.robust_recipe),
        "dual": Design(preset.arch, preset.recipe),
    }


def check_sizes(data: Dataset, preset: Preset, detectors: Sequence[str]) -> None:
    """Refuse now what the data would make fail after the networks have trained."""
    train, _ = hold_out(data, preset.held_out, preset.train_images)
    for name, images in (("latent", train), ("cd_latent", train[: preset.side_images])):
        most = min(len(images), images.pixels[0].size)
        if preset.shortcut and getattr(preset, name) > most:
            raise InputError(
                f"{name} is {getattr(preset, name)}, more than the count or size of the training "
                f"images allows; use --set {name}={most} or less"
            )
    missing = set(range(data.num_classes)) - set(train.labels[: preset.reference_images].tolist())
    if missing and "kd-bu" in detectors:
        raise InputError(
            f"kd-bu's reference images lack the class {data.class_names[min(missing)]!r}; raise "
            "reference_images and train_images with --set, or leave kd-bu out of --detectors"
        )


class Zoo:
    def __init__(
        self, stages: Stages, data: Dataset, preset: Preset, seed: int, vaes: dict[str, Any]
    ) -> None:
        """`vaes` holds any that another run trained, by domain."""
        self.stages, self.data, self.preset, self.seed = stages, data, preset, seed
        self.train, self.held_out = hold_out(data, preset.held_out, preset.train_images)
        self.side = self.train[: preset.side_images]
        self.vaes = dict(vaes)
        # Methods share work only through the very same arrays; see `Bank`.
        self._made: dict[str, Any] = {}

    def once(self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if name not in self._made:
            self._made[name] = self.stages.run(f"train-{name}", function, *arguments, **options)
        return self._made[name]

    def network(self, name: str) -> Network:
        known, preset = designs(self.preset), self.preset
        images = self.train.pixels, self.train.labels
        options = {"num_classes": self.data.num_classes, "seed": self.seed + [*known].index(name)}
        if name.startswith("at-"):
            threat, steps = Linf(preset.radius), preset.robust_steps
            return self.once(
                name, train_madry, *images, threat, *known[name], steps=steps, **options
            )
        transform = Wavelet() if name == "dual" else None
        return self.once(name, train, *images, *known[name], transform=transform, **options)

    def classifier(self, name: str) -> Defense:
        """A network that takes plain images."""
        return Preprocess(Wavelet(), self.network(name)) if name == "dual" else self.network(name)

    def trained_classifiers(self) -> list[str]:
        return [name for name in designs(self.preset) if name in self._made]

    def reconstructions(self) -> dict[str, Transform]:
        """Those that are at hand."""
        kinds = [kind for kind, domain in DOMAINS.items() if domain in self.vaes]
        kinds += ["joint"] * ({"amp", "pha"} <= set(kinds)) + ["cd"] * ("cd-vae" in self._made)
        return {kind: self.reconstruction(kind) for kind in kinds}

    def together(self, names: tuple[str, ...]) -> Defense:
        networks = [self.network(name) for name in names]
        return Ensemble(networks) if len(networks) > 1 else networks[0]

    def reconstruction(self, kind: str) -> Transform:
        preset = self.preset
        options = {"shortcut": preset.shortcut, "seed": self.seed}
        if kind == "joint":
            return JointReconstruction(*map(self.reconstruction, ("amp", "pha")))  # type: ignore[arg-type]
        if kind == "cd":
            arguments = self.side.pixels, self.side.labels, preset.cd_arch, preset.cd_recipe
            return self.once("cd-vae", train_cd_vae, *arguments, latent=preset.cd_latent, **options)
        if (domain := DOMAINS[kind]) not in self.vaes:
            weight = preset.pixel_kl_weight if kind == "pixel" else preset.kl_weight
            options |= {"latent": preset.latent, "kl_weight": weight}  # type: ignore[dict-item]
            inputs = self.train.pixels, domain, preset.vae_recipe
            self.vaes[domain] = self.once(f"vae-{domain}", train_vae, *inputs, **options)
        return self.vaes[domain]

    def _extractor(self, name: str) -> Any:
        preset, images, seed = self.preset, self.side.pixels, self.seed + len(designs(self.preset))
        if name == "supervised":
            design = preset.supervised_arch, preset.side_recipe
            return self.once(name, train, images, self.side.labels, *design, seed=seed)
        if name == "simclr":
            return self.once(
                name, train_simclr, images, preset.simclr_arch, preset.side_recipe, seed=seed
            )
        if name == "mae":
            return self.once(name, train_mae, images, preset.mae_arch, preset.mae_recipe, seed=seed)
        return self.network("victim" if name == "base" else "extractor")

    def _rival(self, subject: str) -> Method:
        """A stored method holds a copy of the victim, so it is given back the shared one."""
        victim, preset = self.network("victim"), self.preset
        reference = self.train[: preset.reference_images]
        match subject:
            case "lid":
                images = self.train.pixels[: preset.lid_images]
                neighbours = tuple(
                    max(2, len(images) * x // 100) for x in (2, 5, *range(10, 91, 10))
                )
                lid = self.once(subject, LID.of, victim, images, neighbours=neighbours)
                return lid.replace(_layers=Activations(victim))
            case "sid" | "sid-unranked":
                return SID(victim, self.classifier("dual"), preset.extended and subject == "sid")
            case "magnet":
                inputs = victim, reference.pixels, preset.magnet_recipe
                magnet = self.once(subject, MagNet.of, *inputs, seed=self.seed)
                return magnet.replace(_model=victim)
        labelled = victim, reference.pixels, reference.labels
        if subject == "kd-bu":
            return self.once(subject, KDBU.of, *labelled).replace(_network=victim)
        return self.once(subject, Mahalanobis.of, *labelled).replace(_layers=Activations(victim))

    def method(self, subject: str) -> Method:
        reading: list[str] = []
        match subject.split("-"):
            case ["control", extractor]:
                return Activations(self._extractor(extractor))
            case ["prd", extractor]:
                kind = "pixel"
            case ["cd", "vae", extractor]:
                kind = "cd"
            case ["frd", extractor, kind, *reading]:
                pass
            case _:
                return self._rival(subject)
        compare = reading[0] if reading else "signed" if self.preset.extended else "absolute"
        flags: Any = compare, "three" in reading
        return ActivationChange(self._extractor(extractor), self.reconstruction(kind), *flags)
