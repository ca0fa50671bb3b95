"""The detection study's parts: its networks, VAEs, attacks and threat models."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jaxdef.adapters import adopt_modules, as_defense
from jaxdef.adapters.access import count_classes
from jaxdef.core.defense import Defense, Detector, Transform
from jaxdef.core.errors import InputError
from jaxdef.core.threats import Linf
from jaxdef.data import Dataset
from jaxdef.defenses import Ensemble, Guard, Preprocess, train_madry
from jaxdef.detectors import Activations, JointReconstruction, Method, train_vae
from jaxdef.detectors.layers import checked_extractor
from jaxdef.detectors.reconstruction.autoencoder import principal_components
from jaxdef.detectors.wavelet import Wavelet
from jaxdef.studies.detection.detectors import DETECTORS, VARIANTS, OwnScore
from jaxdef.studies.detection.presets import preset_for
from jaxdef.studies.detection.products import read_vaes
from jaxdef.studies.entries import FromStudy, choose, is_ready
from jaxdef.studies.presets import check_names
from jaxdef.studies.study import Folder, Study
from jaxdef.training.supervised import train

# The fields of the preset that hold each network's architecture and recipe. A network's place
# here is added to the seed, so that no two start alike.
NETWORKS = {
    "victim": ("arch", "recipe"),
    # The paper's extractor may be its WRN-28 threat model, which would be white-box to it.
    "extractor": ("second_arch", "recipe"),
    "nt-first": ("first_arch", "threat_recipe"),
    "nt-second": ("second_arch", "threat_recipe"),
    "at-single": ("arch", "robust_recipe"),
    "at-first": ("first_arch", "robust_recipe"),
    "at-second": ("second_arch", "robust_recipe"),
    "dual": ("arch", "recipe"),
}
NORMAL_SOURCES = "nt-first", "nt-second"


class Sources(NamedTuple):
    """A threat model: the models that examples are made on, by name."""

    models: dict[str, Any]
    only: str | None = None
    """As in the paper, ensembles face this one attack, whichever are chosen."""
    more_images: int = 1
    """Times the preset's `attack_images`, for a source whose examples seldom transfer."""


def _each(*names: str) -> Sources:
    return Sources({x: FromStudy(lambda study, x=x: study._network(x)) for x in names})  # type: ignore[misc]


def _together(*names: str) -> Sources:
    ensemble = FromStudy(lambda study: Ensemble([*map(study._network, names)]))
    return Sources({"+".join(names): ensemble}, "pgd-linf")


THREAT_MODELS = {
    "white-box": Sources({"victim": FromStudy(lambda study: study.victim)}),
    "sm-at": _each("at-single"),
    "sm-nt": _each("nt-first", "nt-second"),
    "em-at": _together("at-first", "at-second")._replace(more_images=4),
    "em-nt": _together("nt-first", "nt-second"),
}


def detector_in(entry: Any) -> Any:
    return entry.detector if isinstance(entry, Guard) else entry


class DetectionStudy(Study):
    """The images, budgets and networks of the detection paper, for `compare_detectors`.

    It takes the arguments of `Study`, and these.

    Args:
        extractor: The "online" detectors' network, of any kind that `victim` may be, or
            `detectors.Layers`. It need not know these classes. By default the study trains one.
        sources: One or two classifiers, of any kind that `victim` may be, in place of the normally
            trained networks that the attacker makes examples on.
        vaes: In place of new ones: the folder of a finished `jaxdef detection`, or VAEs by domain.

    Example:
        >>> study = jaxdef.studies.DetectionStudy("sample", "quick", victim=model, latent=16)
        >>> len(study.detectors), [*study.attacks][:2]
        (16, ['fgsm', 'bim'])

    Reference:
        Gao, Lin, Yang and Sang, "Towards Black-box Adversarial Example Detection: A Data
        Reconstruction-based Method", 2023.
    """

    _preset_for = staticmethod(lambda name, data: preset_for(name, data.num_classes))

    def __init__(
        self,
        data: Dataset | Folder,
        preset: str = "quick",
        *,
        victim: Any = None,
        extractor: Any = None,
        sources: Sequence[Any] = (),
        vaes: Folder | Mapping[str, Transform] | None = None,
        cache: Folder | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        **changes: Any,
    ) -> None:
        sources = sources if isinstance(sources, list | tuple) else [sources]
        if len(sources) > len(NORMAL_SOURCES):
            raise InputError(
                f"the attacker has two normally trained sources, and {len(sources)} are given; "
                "pass the others as threat models"
            )
        self._extractor, self._sources = extractor, dict(zip(NORMAL_SOURCES, sources, strict=False))
        common: dict[str, Any] = {"cache": cache, "seed": seed, "batch_size": batch_size}
        super().__init__(data, preset, victim=victim, **common, **changes)
        self._other_reconstructions: dict[str, Transform] = {}
        fifth = len(self.held_out) // 5
        self._fitting, self._validation = self.held_out[:-fifth], self.held_out[-fifth:]
        self._side = self.train[: self.preset.side_images]
        self._borrowed, self._origins = read_vaes(vaes, self.data) if vaes else ({}, {})
        if extractor is not None and is_ready(self._extractor):
            self._extractor = checked_extractor(self._extractor)
            self._try("the extractor", Activations(self._extractor))
        for name, source in self._sources.items():
            if is_ready(source):
                self._sources[name] = self._checked(name, source, self._warnings)
        for name, images in (("latent", self.train), ("cd_latent", self._side)):
            most = min(len(images), images.pixels[0].size)
            if self.preset.shortcut and (count := getattr(self.preset, name)) > most:
                raise InputError(
                    f"{name} is {count}, more than the count or size of the training images "
                    f"allows; use --set {name}={most} or less"
                )

    def _open_models(self) -> None:
        self._extractor = self._given("extractor", self._extractor, features=True)
        self._sources = {name: self._given(name, x) for name, x in self._sources.items()}

    def _network(self, name: str) -> Defense:
        if name in self._sources:
            given = as_defense(self._resolve(name, self._sources[name]))
            return self._built.setdefault(name, given)
        preset, images = self.preset, (self.train.pixels, self.train.labels)
        design = [getattr(preset, field) for field in NETWORKS[name]]
        options = {
            "num_classes": self.data.num_classes,
            "seed": self.seed + [*NETWORKS].index(name),
        }
        if NETWORKS[name][1] == "robust_recipe":
            inputs: Any = train_madry, *images, Linf(preset.radius), *design
            network = self.cached(f"train-{name}", *inputs, steps=preset.robust_steps, **options)
        else:
            wavelet = Wavelet() if name == "dual" else None
            network = self.cached(
                f"train-{name}", train, *images, *design, transform=wavelet, **options
            )
            network = Preprocess(wavelet, network) if wavelet else network
        return self._built.setdefault(name, network)

    def _own_victim(self) -> Defense:
        return self._network("victim")

    @property
    def extractor(self) -> Any:
        """The "online" detectors' network."""
        if self._extractor is None:
            return self._network("extractor")
        return self._resolve("extractor", self._extractor)

    def vae(self, domain: str) -> Transform:
        """A VAE, trained once on the study's training images.

        Args:
            domain: `pixel`, `amplitude`, `phase`, or `joint` for the last two together.

        Returns:
            The reconstruction, as PRD and FRD take it.
        """
        check_names("domain", [domain], ("pixel", "amplitude", "phase", "joint"))
        if domain == "joint":
            return JointReconstruction(self.vae("amplitude"), self.vae("phase"))  # type: ignore[arg-type]
        preset, vae = self.preset, self._borrowed.get(domain)
        weight = preset.pixel_kl_weight if domain == "pixel" else preset.kl_weight
        options = {"latent": preset.latent, "kl_weight": weight, "shortcut": preset.shortcut}
        options["refine"] = preset.refine
        inputs = f"train-vae-{domain}", train_vae, self.train.pixels, domain, preset.vae_recipe
        self._built[f"vae-{domain}"] = vae or self.cached(*inputs, **options, seed=self.seed)
        return self._built[f"vae-{domain}"]

    def _pca(self, domain: str, name: str) -> Transform:
        """Of the VAEs' latent size, from all the training images."""
        inputs = principal_components, self.train.pixels, domain, self.preset.latent, self.seed
        return self._other_reconstructions.setdefault(name, self.cached(f"train-{name}", *inputs))

    def _knows_the_classes(self, model: Any) -> bool:
        shape, classes = self.data.image_shape, self.data.num_classes
        return isinstance(model, Defense) and count_classes(model, shape) == classes

    @property
    def _vaes(self) -> dict[str, Any]:
        """Those at hand, by domain."""
        found = {x: self._built.get(f"vae-{x}") for x in ("pixel", "amplitude", "phase")}
        return self._borrowed | {domain: vae for domain, vae in found.items() if vae}

    @cached_property
    def _attacks(self) -> dict[str, Any]:
        return self.preset.attacks()

    @property
    def attacks(self) -> dict[str, Any]:
        """The paper's six attacks by name, each as `(attack, threat)`."""
        return dict(self._attacks)

    @property
    def detectors(self) -> dict[str, Any]:
        """The paper's eleven detectors, two more rivals, two controls and MRD, by name."""
        return dict(DETECTORS)

    @property
    def threat_models(self) -> dict[str, Any]:
        """The paper's five, by name."""
        return dict(THREAT_MODELS)

    def method(self, entry: Any, name: str = "detector") -> Method:
        """Build one row's method, training whatever it needs before it sees an attack.

        Args:
            entry: Anything that `compare_detectors` takes as a detector, such as `"lid"`.
            name: For its stages.

        Returns:
            The method, which `detectors.fit` makes a detector of.
        """
        (entry,) = choose("detector", {name: entry}, DETECTORS, self._open, VARIANTS.get).values()
        built = adopt_modules(detector_in(self._resolve(name, entry)))
        if not isinstance(built, Method | Detector):
            raise InputError(
                f"the detector {name} is a {type(built).__name__}; give an instance of a subclass "
                "of jaxdef.Detector or of detectors.Method"
            )
        return built if isinstance(built, Method) else OwnScore(built)
