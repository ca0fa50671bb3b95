"""`jaxdef buzz`."""

from pathlib import Path
from typing import Literal

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.data_flags import Classes, Crop, Interpolation, Labels, Resize
from jaxdef.cli.model_flags import Normalise
from jaxdef.cli.studies import open_study, run_in

_OWN_BUZZ, _FORMER_NAME = "own-buzz", "adaptive"


def buzz(
    data: str,
    preset: Literal["quick", "cpu", "paper"],
    out: Path,
    defenses: tuple[str, ...] = (),
    attacks: tuple[str, ...] = (),
    threat_models: tuple[str, ...] = (),
    set: tuple[str, ...] = (),
    seed: int = 0,
    dry_run: bool = False,
    distributed: bool = False,
    resize: Resize = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    classes: Classes = None,
    labels: Labels = None,
    victim: str | None = None,
    batch_size: int | None = None,
    normalise: Normalise = (),
) -> None:
    """Rank the BUZZ paper's defenses by δ under pure, mixed and boundary attacks.

    Args:
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        preset: quick checks that everything runs; cpu uses all the data with small networks;
            paper has the paper's networks and budgets, and needs an accelerator.
        out: The run's folder. The same command resumes from its finished stages.
        defenses: By default all: vanilla buzz-1 buzz-2 buzz-4 buzz-8 buzz-random liu adp xie madry
            tramer odds vanillat-P muldef-N bart-N. Loosen a vote as in buzz-8-needs-6, or add an
            adversarially trained member as in anchored-buzz-2. Your own is a checkpoint, or
            file.py:function that returns a model, a detector, a transform, or something to train.
        attacks: By default all: fgsm bim pgd mim cw ead hsja rays, which paper also names. Or
            newer for bsr adba drift, any other attack's name, or file.py:function that returns an
            attack, a threat, or both.
        threat_models: By default all: pure mixed boundary score-based own-buzz own-anchored. Or
            white-box, or a model to transfer examples from.
        set: Fields of the preset, such as queries=5000 recipe.epochs=20.
        seed: Fixes every random draw, the secrets included.
        dry_run: List the stages with an estimate of their time, and write nothing.
        distributed: Share the work with other processes that run this same command.
        victim: The undefended network, as --model takes it, in place of training one.
        batch_size: The most images in flight in an attack or a prediction; by default it suits the
            device. Training has its own, as in --set recipe.batch_size=32.
    """
    if distributed:
        join_cluster()

    from jaxdef.report.results import Results
    from jaxdef.studies import BuzzStudy
    from jaxdef.studies.buzz.ranking import Ranking

    flags = {"resize": resize, "crop": crop, "interpolation": interpolation}
    flags |= {"classes": classes, "labels": labels}  # type: ignore[dict-item]
    study = open_study(
        BuzzStudy,
        data,
        flags,
        preset,
        set,
        normalise,
        victim=victim,
        seed=seed,
        batch_size=batch_size,
    )
    chosen = [_OWN_BUZZ if name == _FORMER_NAME else name for name in threat_models]
    ranking = Ranking(study, defenses or None, attacks or None, chosen or None)

    def run() -> Results:
        results = ranking.run()
        # A program that asks by the former name reads its rows by that name.
        if _FORMER_NAME in threat_models and "white-box" not in threat_models:
            results._origin["settings"]["threat_models"] = list(threat_models)
            results.rows = [
                row._replace(threat_model=_FORMER_NAME) if row.threat_model == _OWN_BUZZ else row
                for row in results.rows
            ]
        return results

    if dry_run:
        print(ranking.plan())
    else:
        run_in(out, "buzz", study, run)
