"""Which parts of the detection study to run."""

import dataclasses
from collections.abc import Sequence

from jaxdef.studies.checks import check_names
from jaxdef.studies.detection.zoo import THREAT_MODELS

BASELINES = ("lid", "mahalanobis", "sid")
PROPOSED = (
    "prd-base",
    "prd-online",
    *(f"frd-{x}-{kind}" for x in ("base", "online") for kind in ("joint", "amp", "pha")),
)
DETECTORS = (*BASELINES, *PROPOSED, "control-base", "control-online", "kd-bu", "magnet")
ATTACKS = ("fgsm", "bim", "pgd-l2", "pgd-linf", "deepfool", "cw")
# Analyses that are the main comparison over again, with these detectors.
VARIANTS = {
    "extractors": ("frd-supervised-amp", "frd-simclr-amp", "frd-mae-amp"),
    "cd-vae": ("cd-vae-online",),
    "readings": (
        "frd-online-amp-absolute",
        "frd-online-pha-absolute",
        "frd-online-pha-concatenated-three-way",
        "sid-unranked",
    ),
}
ANALYSES = (*VARIANTS, "real-attacks", "patches", "layers", "strengths", "transfers", "umap")


@dataclasses.dataclass(frozen=True)
class Selection:
    detectors: tuple[str, ...]
    attacks: tuple[str, ...]
    threat_models: tuple[str, ...]
    analyses: tuple[str, ...]

    @classmethod
    def checked(
        cls,
        detectors: Sequence[str] = (),
        attacks: Sequence[str] = (),
        threat_models: Sequence[str] = (),
        analyses: Sequence[str] = (),
    ) -> "Selection":
        """Whatever is left empty means all of its kind. `analyses` may be `none`."""
        chosen = []
        for kind, names, known in (
            ("detector", detectors, DETECTORS),
            ("attack", attacks, ATTACKS),
            ("threat model", threat_models, tuple(THREAT_MODELS)),
            ("analysis", analyses, (*ANALYSES, "none")),
        ):
            check_names(kind, names, known)
            chosen.append(tuple(x for x in known if x != "none" and x in (names or known)))
        return cls(*chosen)

    @property
    def variants(self) -> dict[str, tuple[str, ...]]:
        return {name: subjects for name, subjects in VARIANTS.items() if name in self.analyses}
