"""The detection study's rows, as `FromStudy` entries: the main detectors and the analyses'."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef import detectors
from jaxdef.core.defense import Detector, Transform
from jaxdef.detectors import FRD, MRD, PRD, SID, ActivationChange, Activations, Method
from jaxdef.detectors.layers import at_every_layer, model_of
from jaxdef.detectors.mahalanobis import INPUT_STEPS
from jaxdef.detectors.method import Groups
from jaxdef.models.network import Network
from jaxdef.studies import guarding
from jaxdef.studies.entries import FromStudy
from jaxdef.training.supervised import train

_EXTRACTORS = {"base": attrgetter("victim"), "online": attrgetter("extractor")}
_DOMAINS = {"joint": "joint", "amp": "amplitude", "pha": "phase"}
# The weight of a VAE's KL term, in the authors' code and in the paper's text.
_KL_WEIGHTS = {"authors": 0.0, "text": 0.1}
# Added to the seed for Table 3's extractors. It follows the offsets of the study's `NETWORKS`.
_SIDE_SEED = 8


class OwnScore(Method):
    """Wraps a detector that needs no fitting as a method. Its head only rescales the score."""

    head = "any"
    detector: Detector

    def __call__(self, key: Array, images: Array) -> Groups:
        scores = self.detector(key, images).astype(jnp.float32)
        return {"score": jnp.clip(scores, -1e20, 1e20)[:, None]}


def _input(study: Any, extractor: Any) -> dict[str, Any]:
    """The `compare` and `three_way` that the preset gives PRD and FRD on this extractor."""
    if study.preset.extended:
        return {"compare": "signed"}
    has_labels = study._knows_the_classes(model_of(extractor))
    compare = study.preset.compare
    return {"compare": compare, "three_way": compare == "concatenated" and has_labels}


def _reconstructing(extractor: Callable[[Any], Any], domain: Any, **options: Any) -> FromStudy:
    """An entry for PRD, FRD or another `ActivationChange`.

    `extractor` gets the network from the study. `domain` names one of the study's VAEs, or is a
    function that builds another reconstruction from the study. `options` replace `_input`'s.
    """

    def build(study: Any) -> Method:
        network = extractor(study)
        if callable(domain):
            return ActivationChange(network, domain(study), **_input(study, network))
        kind = PRD if domain == "pixel" else FRD
        return kind(network, study.vae(domain), **(options or _input(study, network)))

    return FromStudy(build)


def _control(extractor: Callable[[Any], Any]) -> FromStudy:
    return FromStudy(lambda study: Activations(extractor(study)))


# A method that is read from the cache holds a copy of the victim. The next builders put the study's
# own victim back, so that a `Bank` runs it once for all methods.
def _lid(study: Any) -> Method:
    images = study.train.pixels[: study.preset.lid_images]
    # The numbers of neighbours to try, from percentages of the reference images.
    counts = tuple(max(2, len(images) * x // 100) for x in (2, 5, *range(10, 91, 10)))
    lid = study.cached("train-lid", detectors.LID.of, study.victim, images, neighbours=counts)
    return lid.replace(_layers=Activations(at_every_layer(study.victim, images.shape[1:])))


def _from_reference(name: str, method: Any, study: Any, **options: Any) -> Any:
    """Build a method with its `of`, from the labelled reference images."""
    images = study.train[: study.preset.reference_images]
    return study.cached(
        f"train-{name}", method.of, study.victim, images.pixels, images.labels, **options
    )


def _mahalanobis(study: Any) -> Method:
    places = np.linspace(0, len(INPUT_STEPS) - 1, study.preset.mahalanobis_steps).round()
    steps = [INPUT_STEPS[int(x)] for x in np.unique(places)]
    method = _from_reference("mahalanobis", detectors.Mahalanobis, study, eps=steps)
    return method.replace(_layers=Activations(study.victim))


def _kd_bu(study: Any) -> Method:
    method = _from_reference("kd-bu", detectors.KDBU, study)
    return method.replace(_network=study.victim) if isinstance(study.victim, Network) else method


def _magnet(study: Any) -> Method:
    images, recipe = study.train.pixels[: study.preset.reference_images], study.preset.magnet_recipe
    method = study.cached(
        "train-magnet", detectors.MagNet.of, study.victim, images, recipe, seed=study.seed
    )
    return method.replace(_model=study.victim)


def _cd_vae(study: Any) -> Transform:
    """Train CD-VAE's reconstruction, for Table 5."""
    preset, images = study.preset, study._side
    inputs = detectors.train_cd_vae, images.pixels, images.labels, preset.cd_arch, preset.cd_recipe
    options = {"latent": preset.cd_latent, "shortcut": preset.shortcut, "seed": study.seed}
    vae = study._other_reconstructions["vae-cd"] = study.cached("train-cd-vae", *inputs, **options)
    return vae


def _paper_vae(version: str, short: str, study: Any) -> Any:
    """Train a VAE with only the paper's layers, as its `text` or its `authors`' code has it.

    `short` is a key of `_DOMAINS`.
    """
    preset, name = study.preset, f"vae-{short}-{version}"
    if short == "joint":
        amplitude, phase = (_paper_vae(version, x, study) for x in ("amp", "pha"))
        vae = detectors.JointReconstruction(amplitude, phase)
    else:
        inputs = detectors.train_vae, study.train.pixels, _DOMAINS[short], preset.paper_vae_recipe
        options = {"latent": preset.latent, "kl_weight": _KL_WEIGHTS[version], "shortcut": False}
        vae = study.cached(f"train-{name}", *inputs, **options, seed=study.seed)
    return study._other_reconstructions.setdefault(name, vae)


def _on_mixture(name: str, method: Callable[[Any], Method], own_sources: bool = True) -> FromStudy:
    """An entry for one detector that is fitted to many attacks, where the paper's each see one.

    With `own_sources`, it also learns from examples that transfer from the defender's surrogates.
    """

    def build(study: Any) -> Detector:
        preset, seed, images = study.preset, study.seed, study._fitting
        victim = study.victim
        stage, sources = "examples-mixture-white-box", []
        if own_sources:
            stage = "examples-mixture"
            sources = guarding.train_surrogates(
                study.cached,
                study.train,
                study.data.num_classes,
                preset.radius,
                preset.surrogate_recipe,
                seed,
            )
        triples = study.cached(
            stage,
            detectors.mixed_triples,
            victim,
            images.pixels,
            images.labels,
            preset.radius,
            surrogates=sources,
            seed=seed,
        )
        built = method(study)
        detector = study.cached(f"train-{name}", guarding.fit_to_mixture, built, triples, seed)
        return detector.replace(_features=detector._features.replace(method=built))

    return FromStudy(build, _passes=2)


def _side_extractor(name: str, trainer: Any, recipe: str, study: Any) -> Any:
    """Train one of Table 3's extractors. `recipe` names a field of the preset."""
    images = study._side
    data = (images.pixels, images.labels) if trainer is train else (images.pixels,)
    design = getattr(study.preset, f"{name}_arch"), getattr(study.preset, recipe)
    return study.cached(f"train-{name}", trainer, *data, *design, seed=study.seed + _SIDE_SEED)


DETECTORS = {
    "lid": FromStudy(_lid),
    "mahalanobis": FromStudy(_mahalanobis, _passes=15),
    "sid": FromStudy(
        lambda study: SID(study.victim, study._network("dual"), study.preset.extended)
    ),
    **{f"prd-{name}": _reconstructing(x, "pixel") for name, x in _EXTRACTORS.items()},
    **{
        f"frd-{name}-{short}": _reconstructing(x, domain)
        for name, x in _EXTRACTORS.items()
        for short, domain in _DOMAINS.items()
    },
    **{f"control-{name}": _control(x) for name, x in _EXTRACTORS.items()},
    "kd-bu": FromStudy(_kd_bu),
    "magnet": FromStudy(_magnet),
    "mrd": _on_mixture("mrd", lambda study: MRD(study.victim)),
}
_online = partial(_reconstructing, _EXTRACTORS["online"])
_SIDE_EXTRACTORS = {
    name: partial(_side_extractor, name, trainer, recipe)
    for name, trainer, recipe in (
        ("supervised", train, "side_recipe"),
        ("simclr", detectors.train_simclr, "side_recipe"),
        ("mae", detectors.train_mae, "mae_recipe"),
    )
}
# The analyses that repeat the main comparison with these further detectors.
COMPARISONS = {
    "extractors": {
        **{f"frd-{x}-amp": _reconstructing(y, "amplitude") for x, y in _SIDE_EXTRACTORS.items()},
        **{f"control-{x}": _control(y) for x, y in _SIDE_EXTRACTORS.items()},
    },
    "cd-vae": {"cd-vae-online": _online(_cd_vae)},
    "published-inputs": {
        "frd-online-amp-absolute": _online("amplitude", compare="absolute"),
        "frd-online-pha-absolute": _online("phase", compare="absolute"),
        "signed-change-online-pha": _online("phase", compare="signed"),
        "ranked-logits": FromStudy(
            lambda study: SID(study.victim, study._network("dual"), ranked=True)
        ),
    },
    "mrd-parts": {
        "mrd-one-attack": FromStudy(lambda study: MRD(study.victim)),
        "mrd-white-box": _on_mixture(
            "mrd-white-box", lambda study: MRD(study.victim), own_sources=False
        ),
        "mrd-no-reconstruction": _on_mixture("mrd-bare", lambda study: MRD(study.victim, ())),
        "mrd-vaes": _on_mixture(
            "mrd-vaes", lambda study: MRD(study.victim, [*map(study.vae, ("pixel", "phase"))])
        ),
        "control-mixture": _on_mixture("control-mixture", lambda study: Activations(study.victim)),
    },
    "autoencoders": {
        **{
            f"frd-online-{x}-authors-vae": _online(partial(_paper_vae, "authors", x))
            for x in _DOMAINS
        },
        "frd-online-amp-text-vae": _online(partial(_paper_vae, "text", "amp")),
        "frd-online-amp-pca": _online(lambda study: study._pca("amplitude", "pca-amp")),
    },
}
# The rows that may be chosen by name, but are not by default.
VARIANTS = {name: entry for group in COMPARISONS.values() for name, entry in group.items()}
# With the presets as they are, these repeat a main row.
VARIANTS["frd-online-pha-concatenated-three-way"] = _online(
    "phase", compare="concatenated", three_way=True
)
VARIANTS["sid-unranked"] = FromStudy(lambda study: SID(study.victim, study._network("dual")))
