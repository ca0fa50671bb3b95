"""`jaxdef protect`: build a guarded anchor around a user's model, attack it, and save it."""

import dataclasses
from pathlib import Path
from typing import Literal

from jaxdef.cli.flags import DataFlags, DeviceFlags, NormaliseFlag, RunFlags
from jaxdef.cli.settings import parse_number
from jaxdef.cli.studies import PresetFlags, VictimFlags, open_study, run_in
from jaxdef.core.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(NormaliseFlag):
    """The model to protect. The run's folder is afterwards a --model for predict and evaluate."""

    # A checkpoint folder, file.py:function, timm:NAME, hf:NAME, such a model's folder, or
    # FILE.onnx. It is not changed, though a Flax module without weights is trained first. By
    # default one of --arch is trained.
    model: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DefenseFlags:
    """How the defense is trained and attacked. Its secret does not follow from --seed."""

    # The L∞ radius to defend against.
    eps: str = "8/255"
    # The robust network's architecture, as train takes it; by default the preset's.
    arch: str | None = None
    # The size of the training and of the attacks. quick only checks that everything runs. gpu has a
    # far stronger robust network than cpu, and like paper it needs an accelerator.
    preset: Literal["quick", "cpu", "gpu", "paper"] = "cpu"
    # Fields of the preset, such as anchor_recipe.epochs=20 anchor_recipe.flip=false
    # anchor_doubt=0.05 anchor_alarms=0.02 queries=5000.
    set: tuple[str, ...] = ()
    # List the stages with an estimate of their time, and write nothing.
    dry_run: bool = False
    # The most images that are attacked or classified at once; by default it suits the device.
    batch_size: int | None = None


def protect(model: ModelFlags, data: DataFlags, defense: DefenseFlags, run: RunFlags) -> None:
    """Train a defense around your model against black-box attackers, and measure what it stops."""
    from jaxdef.adapters.checkpoints import MODEL_FOLDER, write_checkpoint
    from jaxdef.adapters.model_records import named_sources
    from jaxdef.loading.saved import photo_notes
    from jaxdef.studies.protect.study import ProtectionStudy

    radius = parse_number(defense.eps, "--eps")
    if not 0 < radius <= 0.5:
        raise InputError(
            f"--eps is {defense.eps}; pass a radius above 0 and up to 0.5, such as 8/255"
        )
    sizes = {"radius": radius, "fgsm_radius": radius, "step_size": radius / 10}
    chosen = sizes | dict.fromkeys(("arch", "anchor_arch") if defense.arch else (), defense.arch)
    for name in (x.partition("=")[0].replace("-", "_") for x in defense.set):
        if name.endswith("radius"):
            raise InputError(f"--set {name}: set the radius with --eps")
    settings = *(f"{name}={value}" for name, value in chosen.items()), *defense.set
    study = open_study(
        ProtectionStudy,
        data,
        PresetFlags(preset=defense.preset, set=settings),
        VictimFlags(victim=model.model, normalise=model.normalise),
        run,
        DeviceFlags(batch_size=defense.batch_size),
    )
    if defense.dry_run:
        print(study.plan())
        return

    def write(folder: Path, results: object) -> None:
        card = next((source.card for source in named_sources(study.victim)), None)
        photos = photo_notes(data.options().chosen_fit(card), study.data.image_shape)
        notes = {"class_names": study.data.class_names, **photos}
        write_checkpoint(folder / MODEL_FOLDER, study.defense_to_deploy(), notes)

    run_in(run.out, "protect", study, study.measure, [Path(MODEL_FOLDER)], write)
