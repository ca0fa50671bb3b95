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
from jaxdef.studies.placeholders import PlaceholderMethod
from jaxdef.studies.presets import check_names
from jaxdef.studies.study import Folder, Study
from jaxdef.training.supervised import train

# The fields of the preset that hold each network's architecture and recipe. A network's place
# here is added to the seed, so that no two start alike.
NETWORKS = {
    "victim": ("arch", "recipe"),
    # A network of its own. In the authors' code it is also the attacker's source.
    "extractor": ("second_arch", "recipe"),
    "nt-first": ("first_arch", "threat_recipe"),
    "nt-second": ("second_arch", "threat_recipe"),
    "at-single": ("arch", "robust_recipe"),
    "at-first": ("first_arch", "robust_recipe"),
    "at-second": ("second_arch", "robust_recipe"),
    "dual": ("arch", "recipe"),
}
NORMAL_SOURCES = "nt-first", "nt-second"


def is_robust(name: str) -> bool:
    """Whether one of `NETWORKS` is adversarially trained."""
    return NETWORKS[name][1] == "robust_recipe"


class Sources(NamedTuple):
    """A threat model: the models that examples are made on, by name."""

    models: dict[str, Any]
    only: str | None = None
    """The one attack that it faces, whichever are chosen. The paper does so for ensembles."""
    more_images: int = 1
    """Multiplies the preset's `attack_images`, for a source whose examples seldom transfer."""


def _each(*names: str) -> Sources:
    """A threat model in which each of these networks is attacked alone."""
    return Sources({x: FromStudy(lambda study, x=x: study._network(x)) for x in names})  # type: ignore[misc]


def _together(*names: str) -> Sources:
    """A threat model in which these networks are attacked as one ensemble."""
    ensemble = FromStudy(lambda study: Ensemble([*map(study._network, names)]))
    return Sources({"+".join(names): ensemble}, "pgd-linf")


THREAT_MODELS = {
    "white-box": Sources({"victim": FromStudy(lambda study: study.victim)}),
    "sm-at": _each("at-single"),
    "sm-nt": _each("nt-first", "nt-second"),
    "em-at": _together("at-first", "at-second")._replace(more_images=4),
    "em-nt": _together("nt-first", "nt-second"),
}


class DetectionStudy(Study):
    """The images, budgets and networks of the detection paper, for `compare_detectors`.

    It takes the arguments of `Study`, and those below. `jaxdef.studies.detection.presets.Preset`
    explains the settings.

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
        self._extractor = extractor
        self._sources = dict(zip(NORMAL_SOURCES, sources, strict=False))
        super().__init__(
            data, preset, victim=victim, cache=cache, seed=seed, batch_size=batch_size, **changes
        )
        # The reconstructions in use beside the three VAEs, by name.
        self._other_reconstructions: dict[str, Transform] = {}
        fifth = len(self.held_out) // 5
        self._fitting, self._validation = self.held_out[:-fifth], self.held_out[-fifth:]
        # The training images of the analyses' extractors, CD-VAE and CG-Attack's flow.
        self._side = self.train[: self.preset.side_images]
        # The VAEs that the user gave, and what each was trained on.
        self._borrowed, self._origins = read_vaes(vaes, self.data) if vaes else ({}, {})
        if extractor is not None and is_ready(self._extractor):
            self._extractor = checked_extractor(self._extractor)
            self._try("the extractor", Activations(self._extractor))
        for name, source in self._sources.items():
            if is_ready(source):
                self._sources[name] = self._checked(name, source, self._warnings)
        for name, images in (("latent", self.train), ("cd_latent", self._side)):
            most = min(len(images), images.pixels[0].size)
            count = getattr(self.preset, name)
            if self.preset.shortcut and count > most:
                raise InputError(
                    f"{name} is {count}, more than the count or size of the training images "
                    f"allows; use --set {name}={most} or less"
                )

    def _open_models(self) -> None:
        self._extractor = self._given("extractor", self._extractor, features=True)
        self._sources = {name: self._given(name, x) for name, x in self._sources.items()}

    def _network(self, name: str) -> Defense:
        """One of `NETWORKS`: the user's model in that role, or else one that is trained once."""
        if name in self._sources:
            network = as_defense(self._resolve(name, self._sources[name]))
        else:
            network = self._train(name)
        return self._built.setdefault(name, network)

    def _train(self, name: str) -> Defense:
        preset, stage = self.preset, f"train-{name}"
        images, labels = self.train.pixels, self.train.labels
        arch, recipe = (getattr(preset, field) for field in NETWORKS[name])
        options = {
            "num_classes": self.data.num_classes,
            "seed": self.seed + [*NETWORKS].index(name),
        }
        if is_robust(name):
            threat, steps = Linf(preset.radius), preset.robust_steps
            return self.cached(
                stage, train_madry, images, labels, threat, arch, recipe, steps=steps, **options
            )
        wavelet = Wavelet() if name == "dual" else None  # SID's dual classifies wavelets.
        network = self.cached(
            stage, train, images, labels, arch, recipe, transform=wavelet, **options
        )
        return Preprocess(wavelet, network) if wavelet else network

    def _source(self, name: str, entry: Any) -> Defense:
        """Build a model that examples are made on."""
        return self._build(entry, lambda: as_defense(self._resolve(name, entry)))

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
        preset = self.preset
        vae = self._borrowed.get(domain) or self.cached(
            f"train-vae-{domain}",
            train_vae,
            self.train.pixels,
            domain,
            preset.vae_recipe,
            latent=preset.latent,
            kl_weight=preset.pixel_kl_weight if domain == "pixel" else preset.kl_weight,
            shortcut=preset.shortcut,
            refine=preset.refine,
            seed=self.seed,
        )
        self._built[f"vae-{domain}"] = vae
        return vae

    def _pca(self, domain: str, name: str) -> Transform:
        """A linear autoencoder with the VAEs' latent size, fitted to all the training images."""
        images, latent = self.train.pixels, self.preset.latent
        pca = self.cached(f"train-{name}", principal_components, images, domain, latent, self.seed)
        return self._other_reconstructions.setdefault(name, pca)

    def _knows_the_classes(self, model: Any) -> bool:
        """Whether a model is a classifier with as many outputs as the data have classes."""
        shape, classes = self.data.image_shape, self.data.num_classes
        return isinstance(model, Defense) and count_classes(model, shape) == classes

    @property
    def _vaes(self) -> dict[str, Any]:
        """The VAEs that were given or have been trained so far, by domain."""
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
        return self._build(entry, lambda: self._as_method(name, entry), PlaceholderMethod())

    def _as_method(self, name: str, entry: Any) -> Method:
        """Build an entry. A ready detector, or that of a guard, is wrapped as a method."""
        built = self._resolve(name, entry)
        built = adopt_modules(built.detector if isinstance(built, Guard) else built)
        if not isinstance(built, Method | Detector):
            raise InputError(
                f"the detector {name} is a {type(built).__name__}; give an instance of a subclass "
                "of jaxdef.Detector or of detectors.Method"
            )
        return built if isinstance(built, Method) else OwnScore(built)
