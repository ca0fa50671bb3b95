"""`jaxdef evaluate`: turns its flags into a `Grid` of models, attacks and threats, and runs it."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import arg

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.flags import DataFlags, DeviceFlags, NormaliseFlag
from jaxdef.cli.settings import check_seed, override, parse_number
from jaxdef.cli.standard_output import reserving_standard_output
from jaxdef.core.errors import InputError
from jaxdef.core.runtime.garbage import starting_up

if TYPE_CHECKING:
    from jaxdef.core.attack import Attack
    from jaxdef.core.threats import Threat
    from jaxdef.evaluation.grid import Grid
    from jaxdef.report.results import Results


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(NormaliseFlag):
    """The models to attack."""

    # One or more of: a checkpoint folder; timm:NAME, hf:NAME, or such a model's folder; FILE.onnx
    # or FILE.keras; or file.py:function that returns a Defense, a BlackBox, a JAX function, or a
    # PyTorch, Flax, Equinox, Haiku or Keras model.
    # To name one in the tables, write NAME=MODEL.
    model: tuple[str, ...]
    # Let the model choose only among the classes that the data have.
    hide_other_classes: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestDataFlags(DataFlags):
    """The labelled images to attack, and how to read them."""

    # Use only this many test images: the first, or a fair sample if the data are grouped by class
    # or stack several versions of one set.
    limit: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThreatFlags:
    """What the attacker wants, and how far an image may move."""

    # How distance is measured: linf, l2, l1, l0, patch, or file.py:function that returns a Threat.
    # Give one for all the radii, or one for each.
    norm: tuple[str, ...] = ("linf",)
    # One or more radii, on pixels in [0, 1], as 8/255 or 0.031. In l0 it is a number of pixels, and
    # for a patch a square's side. With inf, fmn, fab, cw, ead, deepfool, adba, far-side, ttba, hsja
    # and rays seek the closest example.
    eps: tuple[str, ...]
    # Only the pixels that are white in this picture, or 1 in this .npy file, may change. It has the
    # size of the images that the model is given, after any resizing.
    mask: Path | None = None
    # Aim at a randomly drawn wrong class.
    targeted: bool = False
    # Search and judge on 8-bit images, so that saved examples still succeed.
    eight_bit: bool = False
    # Search for examples that hold after compression, as in jpeg:75. The model gets every image,
    # the clean ones too, after Pillow has saved it at that quality. The radius applies before that.
    survive: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackFlags:
    """The attacks, and their settings."""

    # auto, which fits itself to the model; autoattack, the standard suite; file.py:function; or any
    # of these. With gradients, fgsm bim pgd mim cw ead deepfool fmn fab apgd-ce apgd-t anneal
    # adaptive; to transfer, bsr di ti vmi taig past-gates; with scores, square prior cg score-drift
    # bidirectional oars; with labels, adba far-side ttba hsja rays drift repeated blinded; in l0,
    # sparse-pgd sparse-rs prune; for a patch, patch-pgd patch-rs prune.
    # To name one in the tables and in --set, write NAME=ATTACK.
    attacks: tuple[str, ...] = ("auto",)
    # Attack settings, such as pgd.steps=100 pgd.step_size=2/255.
    set: tuple[str, ...] = ()
    # How hard auto tries, which trades time for strength; by default, standard.
    effort: Literal["quick", "standard", "thorough"] | None = None
    # The most queries for each image, in auto and in the attacks that query the model.
    queries: int | None = None
    # Make the examples on the ensemble of these models, and transfer them. prior and cg need them,
    # to guide their queries; cg trains on them, with DATA's training images. auto attacks the model
    # itself, and adds rows for transfer and prior.
    sources: tuple[str, ...] = ()
    # Carry on after an image's first success.
    all_steps: bool = False
    # The precision in which gradient attacks search. If the model tolerates it, auto takes
    # tensorfloat32 on a GPU that has it, and bfloat16 on a CPU that is quicker in it. Near misses
    # and all verdicts are always in float32.
    precision: Literal["auto", "float32", "tensorfloat32", "bfloat16"] = "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GateFlags:
    """A gate for CI: exit with status 3 if robust accuracy falls short, and 4 if it is in doubt."""

    # The least robust accuracy that passes, as 0.4 or 40%. Give one for all the radii, or one for
    # each.
    min_accuracy: Annotated[tuple[str, ...] | None, arg(metavar="X [X ...]")] = None
    # An earlier run's folder, with the same images, threats and attacks. The gate fails if an exact
    # paired test finds robust accuracy lower than there.
    baseline: Annotated[Path | None, arg(metavar="RUN")] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationRunFlags:
    """Where the results go, and what they hold."""

    # The run's folder; by default, one of its own in runs/. Repeat the command to resume: finished
    # work there is reused.
    out: Path | None = None
    # Print only the result on standard output, as JSON. All else goes to standard error.
    json: bool = False
    # Fixes every random draw.
    seed: int = 0
    # With none, adversarial/ holds each image's results but not its example.
    examples: Literal["all", "none"] = "all"
    # Kinds of diagnostic that are only to be warned of, and not refused or corrected. A refusal
    # names its kind. one-draw and zero-gradient give a naive attacker's figure. weak-attack,
    # late-breaks and labels-only accept a figure that would be inconclusive.
    allow: tuple[str, ...] = ()


def _threats(flags: ThreatFlags) -> dict["Threat", str]:
    """The threats of --norm and --eps, each with its radius as the user wrote it."""
    from jaxdef.core.masked import Masked
    from jaxdef.loading.masks import read_mask
    from jaxdef.loading.specs import open_threat

    norms, radii = flags.norm, flags.eps
    if len(norms) == 1:
        norms = norms * len(radii)
    elif len(radii) == 1:
        radii = radii * len(norms)
    if not norms or len(norms) != len(radii):
        raise InputError(
            f"--norm has {len(flags.norm)} values and --eps {len(flags.eps)}; give one norm for "
            "all the radii, or one for each, as in --norm linf linf l2 --eps 4/255 8/255 0.5"
        )
    kinds = {norm: open_threat(norm) for norm in flags.norm}
    if flags.mask:
        mask = read_mask(flags.mask)
        kinds = {norm: Masked(kind, mask) for norm, kind in kinds.items()}
    distinct = dict.fromkeys(zip(norms, radii, strict=True))
    return {kinds[norm].replace(eps=parse_number(eps, "--eps")): eps for norm, eps in distinct}


def _with_queries(name: str, attack: "Attack", queries: int) -> "Attack":
    """Apply --queries to an attack that has such a setting."""
    from jaxdef.attacks import Auto, AutoAttack
    from jaxdef.attacks.cascade import members
    from jaxdef.core.attack import QueryAttack

    if any(isinstance(member, AutoAttack) for member in members(attack)):
        raise InputError(
            f"--queries would change {name}, whose budgets are the standard ones; leave it out, or "
            "for other budgets use --attacks apgd-ce apgd-t fab square"
        )
    if isinstance(attack, QueryAttack | Auto):
        return attack.replace(queries=queries)
    if any(isinstance(member, QueryAttack | Auto) for member in members(attack)):
        raise InputError(
            f"--queries cannot be shared out in {name}; set queries on each of its attacks"
        )
    return attack


def _attacks(flags: AttackFlags) -> dict[str, "Attack"]:
    """The attacks by name, with --effort, --queries and --set applied in that order."""
    from jaxdef.attacks import Auto
    from jaxdef.evaluation.attacks_and_threats import choose_attacks

    attacks = choose_attacks(flags.attacks or "")  # The empty name's error lists all the names.
    if flags.effort is not None:
        autos = {name: x for name, x in attacks.items() if isinstance(x, Auto)}
        if not autos:
            raise InputError(
                "--effort is a setting of auto; add auto to --attacks, or leave it out"
            )
        attacks |= {name: auto.replace(effort=flags.effort) for name, auto in autos.items()}
    if flags.queries is not None:
        attacks = {name: _with_queries(name, x, flags.queries) for name, x in attacks.items()}
    return override(attacks, flags.set)


@starting_up()
def _grid(
    model: ModelFlags,
    data: TestDataFlags,
    threat: ThreatFlags,
    attack: AttackFlags,
    gate: GateFlags,
    run: EvaluationRunFlags,
    device: DeviceFlags,
) -> "Grid":
    """The grid that the flags describe, with its models and data opened."""
    from jaxdef.core.runtime.compilation_cache import cache_compilations
    from jaxdef.evaluation.attacks_and_threats import choose_threats
    from jaxdef.evaluation.gate import Requirements
    from jaxdef.evaluation.grid import Grid
    from jaxdef.evaluation.models_and_data import Request
    from jaxdef.search.settings import Settings

    check_seed(run.seed)
    for flag, value in (("--limit", data.limit), ("--batch-size", device.batch_size)):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}; it must be at least 1")
    radius_as_written = _threats(threat)
    threats = choose_threats(list(radius_as_written))
    attacks = _attacks(attack)
    requirements = Requirements(gate.min_accuracy, gate.baseline, threats)
    cache_compilations()
    request = Request(
        models=model.model,
        sources=attack.sources,
        data=data.data,
        limit=data.limit,
        data_options=data.options(),
        hide_other_classes=model.hide_other_classes,
        normalisation=model.normalisation(),
    )
    settings = Settings(
        eight_bit=threat.eight_bit,
        survive=threat.survive,
        stop_early=not attack.all_steps,
        seed=run.seed,
        batch_size=device.batch_size,
        precision=attack.precision,
        allow=run.allow,
    )
    radii = {name: radius_as_written[x] for name, x in threats.items()}
    return Grid(request, attacks, threats, settings, threat.targeted, requirements, radii)


def _run(grid: "Grid", run: EvaluationRunFlags) -> "Results":
    from jaxdef.core.output.text import printable
    from jaxdef.core.output.warnings import show
    from jaxdef.report.workspace import workspace

    out, keep_examples = run.out, run.examples == "all"
    if out is None:
        out = grid.default_folder(keep_examples)
        print(f"The run's folder is {printable(str(out))}.", file=sys.stderr)
    return grid.run(out, keep_examples, show, workspace)


def _exit_status(results: "Results") -> int:
    """The command's exit status. Lines on standard error say why, unless it is 0."""
    from jaxdef.core.output.text import printable
    from jaxdef.report.summary import EXIT_STATUSES, status_of

    if results.withheld:
        count = len(results.withheld)
        print(f"jaxdef: figures withheld: {count}; the warnings say why", file=sys.stderr)
    if results.inconclusive:
        attacks_named = dict.fromkeys(x.attack for x in results.inconclusive if x.attack != "all")
        names = printable(", ".join(attacks_named))
        print(f"jaxdef: inconclusive: {names}; the warnings say why", file=sys.stderr)
    if results.gate is not None and not results.gate:
        verdict = "failed" if results.gate.status == "failed" else "is inconclusive"
        print(f"jaxdef: the gate {verdict}", file=sys.stderr)
    return EXIT_STATUSES[status_of(results._run())]


def evaluate(
    model: ModelFlags,
    data: TestDataFlags,
    threat: ThreatFlags,
    attack: AttackFlags,
    gate: GateFlags,
    run: EvaluationRunFlags,
    device: DeviceFlags,
) -> None:
    """Attack models, and report how often each is correct, wrong, or abstains."""
    with reserving_standard_output() if run.json else contextlib.nullcontext() as print_result:
        if device.distributed:
            if run.out is None:
                raise InputError("--distributed needs an --out, the same in every process")
            join_cluster()
        results = _run(_grid(model, data, threat, attack, gate, run, device), run)

        from jaxdef.core.runtime import hosts

        if print_result and hosts.is_first():
            print_result(results.to_json())
    if status := _exit_status(results):
        sys.exit(status)
