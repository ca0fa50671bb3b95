"""The checkpoints that a detection run leaves: its guarded classifiers and its VAEs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdef.adapters.checkpoints import MODEL_FOLDER, read_checkpoint, write_checkpoint
from jaxdef.core.errors import InputError
from jaxdef.data import Dataset
from jaxdef.defenses import Guard
from jaxdef.detectors.reconstruction.autoencoder import domain_of
from jaxdef.report.results import Results
from jaxdef.storage.checkpoints.folder import MANIFEST

_GUARDS, _VAES = "guards", "vaes"
GUARDS = (Path(_GUARDS),)


def paths_for(detectors: Sequence[str]) -> list[Path]:
    """The checkpoints that a run with these detectors writes, relative to its folder."""
    return [Path(MODEL_FOLDER), Path(_VAES), *(Path(_GUARDS, subject) for subject in detectors)]


def read_vaes(given: Any, data: Dataset) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read and check the VAEs that a user gave, as a mapping or as another run's folder.

    The result is the VAEs by domain, and for another run's, what each was trained on.
    """
    origins: dict[str, Any] = {}
    if isinstance(given, Mapping):
        vaes = dict(given)
    elif (Path(given, _VAES) / MANIFEST).is_file():
        vaes, origins = read_checkpoint(Path(given, _VAES))
    else:
        raise InputError(
            f"--vaes {given} holds no VAEs; name the --out of a finished detection run"
        )
    for domain, vae in vaes.items():
        if domain == "joint" or domain_of(vae) != domain:
            raise InputError(f"vaes[{domain!r}] must be the result of train_vae in that domain")
        shape = vae.coding.mean.shape
        if shape != data.image_shape:
            raise InputError(
                f"the VAEs take images of shape {shape} and {data.name} has {data.image_shape}; "
                "leave out --vaes to train new ones"
            )
    return vaes, origins


def write_products(out: Path, study: Any, guards: dict[str, Guard], results: Results) -> None:
    """Save each guard, the best of them again as the run's model, and the study's VAEs."""
    notes = {"class_names": study.data.class_names}
    chosen = results.details["chosen"]
    saved = []
    for subject, guard in guards.items():
        try:
            write_checkpoint(out / _GUARDS / subject, guard, notes)
            saved.append(subject)
        except InputError as error:
            results.warnings.append(f"The guard of {subject} was not saved: {error}.")
    if saved:
        best = results.details["model"] = max(saved, key=lambda x: chosen[x]["validation_auc"])
        write_checkpoint(out / MODEL_FOLDER, guards[best], notes)
    missing = sorted(study._vaes.keys() - study._origins.keys())
    if study._origins and missing:
        results.warnings.append(f"--vaes lacks the {missing[0]} VAE, so one was trained here.")
    if study._vaes:
        own = {"data": study.data.name, "images": len(study.train)}
        origins = results.details["vaes"] = dict.fromkeys(study._vaes, own) | study._origins
        write_checkpoint(out / _VAES, study._vaes, origins)
