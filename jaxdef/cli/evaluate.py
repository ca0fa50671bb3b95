"""`jaxdef evaluate`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.data_flags import Classes, Crop, Interpolation, Labels, Resize
from jaxdef.cli.model_flags import Normalise, parse_normalisation
from jaxdef.cli.settings import check_seed, override, parse_number
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.core.attack import Attack
    from jaxdef.core.threats import Threat

# The run's folder was written, but some figures were withheld.
_WITHHELD_STATUS = 4


def _several(given: str | tuple[str, ...]) -> tuple[str, ...]:
    """A caller in Python may give one as it is."""
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _threats(norms: tuple[str, ...], radii: tuple[str, ...]) -> list[tuple["Threat", str]]:
    """Each with its radius as it was written."""
    from jaxdef.adapters.source import open_threat

    if len({len(norms), len(radii)} - {1}) > 1 or not (norms and radii):
        raise InputError(
            f"--norm has {len(norms)} values and --eps {len(radii)}; give one norm for all the "
            "radii, or one for each, as in --norm linf linf l2 --eps 4/255 8/255 0.5"
        )
    kinds, count = {x: open_threat(x) for x in norms}, max(len(norms), len(radii))
    pairs = zip(norms * (count // len(norms)), radii * (count // len(radii)), strict=True)
    return [(kinds[x].replace(eps=parse_number(y, "--eps")), y) for x, y in dict.fromkeys(pairs)]


def _limited(name: str, attack: "Attack", queries: int) -> "Attack":
    from jaxdef.attacks.cascade import members

    if hasattr(attack, "queries"):
        return attack.replace(queries=queries)
    if any(hasattr(x, "queries") for x in members(attack)):
        raise InputError(
            f"--queries cannot be shared out in {name}; set queries on each of its attacks"
        )
    return attack


def _with_effort(chosen: dict[str, "Attack"], effort: str) -> dict[str, "Attack"]:
    from jaxdef.attacks import Auto

    if not any(isinstance(x, Auto) for x in chosen.values()):
        raise InputError("--effort is a setting of auto; add auto to --attacks, or leave it out")
    return {x: y.replace(effort=effort) if isinstance(y, Auto) else y for x, y in chosen.items()}


def evaluate(
    model: tuple[str, ...],
    data: str,
    attacks: tuple[str, ...],
    norm: tuple[str, ...],
    eps: tuple[str, ...],
    out: Path,
    queries: int | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    set: tuple[str, ...] = (),
    targeted: bool = False,
    eight_bit: bool = False,
    all_steps: bool = False,
    sources: tuple[str, ...] = (),
    precision: Literal["float32", "bfloat16"] = "float32",
    distributed: bool = False,
    resize: Resize = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    classes: Classes = None,
    labels: Labels = None,
    hide_other_classes: bool = False,
    examples: Literal["all", "none"] = "all",
    effort: Literal["quick", "standard", "thorough"] | None = None,
    normalise: Normalise = (),
    allow: tuple[str, ...] = (),
) -> None:
    """Attack models, and report how often each is correct, wrong, or abstains.

    Args:
        model: One or more of: a checkpoint folder; timm:NAME, hf:NAME, or such a model's folder;
            or file.py:function that returns a Defense, a Flax or PyTorch module, a BlackBox, or a
            JAX function from images to logits.
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        attacks: auto, which fits itself to the model; file.py:function; or any of these. With
            gradients, fgsm bim pgd mim cw ead deepfool fmn apgd-ce apgd-t anneal adaptive; to
            transfer, bsr di ti vmi taig; with scores, square prior cg score-drift bidirectional
            oars; with labels, adba ttba hsja rays drift repeated blinded.
        norm: How distance is measured: linf, l2, l1, or file.py:function that returns a Threat.
            Give one for all the radii, or one for each.
        eps: One or more radii, on pixels in [0, 1], as 8/255 or 0.031. With inf, fmn, cw,
            ead, deepfool, adba, ttba, hsja and rays seek the closest example.
        out: The run's folder. A second run reuses its finished attacks, also in a larger grid.
        queries: The hard limit for each image, in auto and the attacks that query.
        limit: Use only this many test images: the first, or a fair sample if the data are grouped
            by class or stack several versions of one set.
        batch_size: Images in flight at once; by default it suits the device.
        seed: Fixes every random draw.
        set: Attack settings, such as pgd.steps=100 pgd.step_size=2/255.
        targeted: Aim at a randomly drawn wrong class.
        eight_bit: Search and judge on 8-bit images, so that saved examples still succeed.
        all_steps: Carry on after an image's first success.
        sources: Make the examples on the ensemble of these models, and transfer them. prior
            and cg need them, to guide their queries; cg trains on them, with DATA's training
            images. auto attacks the model itself, and adds rows for transfer and prior.
        precision: Of gradient attacks' search. Verdicts are always judged in float32.
        distributed: Share the work with other processes that run this same command.
        hide_other_classes: Let the model choose only among the classes that the data have.
        examples: With none, adversarial/ holds each image's results but not its example.
        effort: Of auto, which trades time for strength; by default, standard.
        allow: Kinds of diagnostic that are only to be warned of, and not refused or corrected. A
            refusal names its kind. one-draw and zero-gradient give a naive attacker's figure.
    """
    if distributed:
        join_cluster()

    from jaxdef.adapters.datasets import DataOptions
    from jaxdef.core.diagnostic import allowed_kinds
    from jaxdef.core.warnings import show
    from jaxdef.evaluation.attacking import Options
    from jaxdef.evaluation.grid import Grid
    from jaxdef.evaluation.inputs import Request
    from jaxdef.evaluation.naming import choose_attacks, choose_threats
    from jaxdef.storage.runs.workspace import cache_compilations, workspace

    check_seed(seed)
    for flag, value in (("--limit", limit), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}; it must be at least 1")
    written = dict(_threats(_several(norm), _several(eps)))
    threats = choose_threats([*written])
    chosen = choose_attacks(attacks or "")
    if effort is not None:
        chosen = _with_effort(chosen, effort)
    if queries is not None:
        chosen = {name: _limited(name, attack, queries) for name, attack in chosen.items()}
    chosen = override(chosen, set)
    cache_compilations()
    data_options = DataOptions(resize, crop, interpolation, classes, labels)
    fitting = data_options, hide_other_classes, parse_normalisation(normalise)
    request = Request(_several(model), _several(sources), os.fspath(data), limit, *fitting)
    options = Options(
        targeted, eight_bit, not all_steps, seed, batch_size, precision, allowed_kinds(allow)
    )
    grid = Grid(request, chosen, threats, options, {x: written[y] for x, y in threats.items()})
    results = grid.run(out, examples == "all", show, workspace)
    if results.withheld:
        count = len(results.withheld)
        print(f"jaxdef: figures withheld: {count}; the warnings say why", file=sys.stderr)
        sys.exit(_WITHHELD_STATUS)
