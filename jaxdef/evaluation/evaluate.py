"""`jaxdef.evaluate`: the Python counterpart of the command. Both run a `Grid`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from numpy.typing import ArrayLike

from jaxdef.adapters import Model
from jaxdef.core.attack import Attack
from jaxdef.core.output.warnings import WarnOnce
from jaxdef.core.precision import Precision
from jaxdef.core.threats import Threat
from jaxdef.data import Dataset, Split
from jaxdef.report.results import Results
from jaxdef.search.arguments import check_not_traced
from jaxdef.search.settings import Settings

T = TypeVar("T")
Several: TypeAlias = T | Iterable[T] | Mapping[str, T]


def evaluate(
    attacks: Several[Attack | str],
    models: Several[Model | str | os.PathLike[str]],
    images: ArrayLike | Split | Dataset | str | os.PathLike[str],
    labels: ArrayLike | None,
    threats: Several[Threat],
    *,
    out: str | os.PathLike[str] | None = None,
    targeted: bool = False,
    sources: Several[Model | str | os.PathLike[str]] = (),
    stop_early: bool = True,
    eight_bit: bool = False,
    survive: str | None = None,
    limit: int | None = None,
    keep_examples: bool = True,
    seed: int = 0,
    batch_size: int | None = None,
    precision: Precision = "auto",
    allow: str | Iterable[str] = (),
    min_accuracy: float | str | Sequence[float | str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
) -> Results:
    """Attack every model with every attack, within every threat.

    `attacks`, `models` and `threats` are each one item, a sequence, or a mapping from names to
    items. All are checked before any attack runs. An attack that does not fit some threat or
    model is left out there, with a warning. A figure that is known to be wrong is withheld, and
    listed in `Results.withheld`. If no figure is left, that is an `InputError`. If an attack proves
    too weak, its metrics start with `inconclusive_`, and `Results.inconclusive` lists its rows.

    Your names keep their spelling. An item that you do not name is named after its class, function
    or folder, and a threat as in `linf 8/255`. Two attacks of one kind become `pgd-steps-10` and
    `pgd-steps-100`. The cache in `out` goes by these names, so name the items of a grid that will
    grow.

    All the models are opened at the start, so they must fit in memory together. They get the same
    images, each in its own size and order of classes, and the radius applies at that size.

    Args:
        attacks: Instances, or what `--attacks` takes, such as "pgd" or "auto".
        models: Whatever `run` takes, or what `--model` takes: a checkpoint, "timm:NAME",
            "hf:NAME" or "file.py:function". A named model brings its own resizing and cropping.
        images: NHWC, as uint8 or as floats in [0, 1]. Or, with their labels, a `Split`, a
            `Dataset`, or a name or path that `load_data` takes.
        labels: A class number for each image; None if `images` has its own.
        threats: Such as `Linf(8 / 255)`. Radii of one kind share their compiled programs.
        out: A folder for the report, the examples and a cache. A second call resumes, and reuses
            all that is unchanged, even if the grid has grown. Without it nothing is written.
        targeted: Aim at a randomly drawn wrong class.
        sources: Make the examples on the ensemble of these models, and transfer them.
        stop_early: Leave an image at its first success within a finite radius.
        eight_bit: Search and judge on multiples of 1/255, so that a saved PNG still succeeds.
        survive: Such as "jpeg:75", to search and judge after that compression, as for `run`. The
            clean figures are then of compressed images, and `uncompressed_accuracy` is added.
        limit: Use only this many images, the same for each model.
        keep_examples: If false, `out` gets each image's results but not its example.
        seed: Fixes every random draw.
        batch_size: Images in flight at once. It changes no random draw.
        precision: The precision of gradient attacks' search, as for `run`.
        allow: Kinds of diagnostic that are only to be warned of, and not refused or corrected.
        min_accuracy: The least robust accuracy with which `Results.gate` passes, as 0.4 or "40%".
            Give one for all the threats, or a list with one for each.
        baseline: The folder of an earlier evaluation, with the same images, threats and attacks.
            `Results.gate` fails if an exact paired test finds robust accuracy lower than there.

    Returns:
        For each model and threat: the `clean_accuracy`; and for each attack, and for "all", the
        worst case image by image, the `correct_rate`, `wrong_rate`, `abstained_rate`,
        `success_rate` and `defense_accuracy`. Each is a share of the images, with a 95% interval.
        `success_rate` counts images that met the attacker's goal from the start too, and
        `defense_accuracy` is the share that resist among those that were classified rightly.

    Example:
        >>> threats = [jaxdef.Linf(2 / 255), jaxdef.Linf(8 / 255)]
        >>> results = jaxdef.evaluate("fgsm", {"cnn": model}, images, labels, threats)
        >>> results.select(metric="correct_rate", attack="all").pivot("subject", "eps").header
        ['subject', '2/255', '8/255']
    """
    # Imported here because the report's libraries take a second, which other uses need not pay.
    from jaxdef.evaluation.attacks_and_threats import choose_attacks, choose_threats
    from jaxdef.evaluation.gate import Requirements
    from jaxdef.evaluation.grid import Grid
    from jaxdef.evaluation.models_and_data import Request, as_data

    check_not_traced("evaluate")
    settings = Settings(
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        eight_bit=eight_bit,
        survive=survive,
        stop_early=stop_early,
        allow=allow,
    )
    request = Request(models, sources, as_data(images, labels), limit)
    named_attacks, named_threats = choose_attacks(attacks), choose_threats(threats)
    requirements = Requirements(min_accuracy, baseline, named_threats)
    grid = Grid(request, named_attacks, named_threats, settings, targeted, requirements)
    return grid.run(None if out is None else Path(out).expanduser(), keep_examples, WarnOnce())
