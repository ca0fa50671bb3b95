"""Paired differences of mean AUCs, which are what the paper's claims are about."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdef.detectors import LID, SID, Activations, Mahalanobis, Method
from jaxdef.detectors.bank import identity_of
from jaxdef.studies.detection.scoring import Scorer


def control_of(subject: str, methods: dict[str, Method]) -> str | None:
    """Find a subject's control: the row with the same extractor and no reconstruction."""
    method = methods[subject]
    if type(method) is not Activations and hasattr(method, "extractor"):
        for name, other in methods.items():
            is_control = type(other) is Activations
            if is_control and identity_of(other.extractor) == identity_of(method.extractor):  # type: ignore[attr-defined]
                return name
    return None


def _rivals(subject: str, methods: dict[str, Any]) -> Iterator[str]:
    """Names of the rows that differ from a subject in one respect. Some may not have run.

    An online detector is compared with its base form, FRD with PRD and with FRD on amplitudes, a
    variant with its main row, and MRD with every control.
    """
    yield subject.replace("-online", "-base")
    if subject.startswith("frd-"):
        yield f"prd-{subject.split('-')[1]}"
        yield subject.replace("-pha", "-amp").replace("-joint", "-amp")
        yield "-".join(subject.split("-")[:3])
    elif subject == "cd-vae-online":
        yield "frd-online-amp"
    elif subject.startswith("mrd"):
        yield from (x for x in methods if x.startswith("control"))


def _is_baseline(method: Method) -> bool:
    """Whether a method is one of the paper's three baselines, in its published form."""
    return type(method) in (LID, Mahalanobis, SID) and not getattr(method, "ranked", False)


def add_gains(scorer: Scorer, methods: dict[str, Method]) -> None:
    """Add each row's loss to black-box examples, and its gains over controls and rivals."""
    means = scorer.means
    baselines = [x for x in scorer.fitted if x in means and _is_baseline(methods[x])]
    best = max(baselines, key=lambda name: means[name]["all"][0], default=None)
    for name, own in means.items():
        black_box = [x for setting, x in own.items() if setting not in ("white-box", "all")]
        if black_box and "white-box" in own:
            loss = own["white-box"] - np.mean(black_box, 0)
            scorer.add_difference((name, "all", "all", "loss_to_black_box"), loss)
        if name in baselines or name.startswith("control"):
            continue
        others = {"gain_over_baselines": best, "gain_over_control": control_of(name, methods)}
        for metric, other in others.items():
            if other is None:
                continue
            for setting in own:
                gain = own[setting] - means[other][setting]
                label = metric if setting == "all" else f"setting_{metric}"
                scorer.add_difference((name, setting, "all", label), gain)
        for other in dict.fromkeys(x for x in _rivals(name, methods) if x != name and x in means):
            scorer.add_difference(
                (name, "all", other, "gain_over"), own["all"] - means[other]["all"]
            )
