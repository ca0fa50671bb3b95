"""`jaxdef evaluate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.settings import check_seed, override, parse_number, settings_of
from jaxdef.core.errors import InputError

if TYPE_CHECKING:
    from jaxdef.core.attack import Attack
    from jaxdef.engine.outcome import Outcome

_SAVED_FIELDS = ("x_adv", "label", "prediction", "success", "distance", "queries")
_EXTRA_FIELDS = ("clean_prediction", "no_start", "curve_queries", "curve")
_START_IMAGES = 1000
_FLOW_IMAGES = 15_000


def _known_attacks() -> dict[str, type["Attack"]]:
    import jaxdef.attacks

    classes = (getattr(jaxdef.attacks, name) for name in jaxdef.attacks.__all__)
    return {attack._saved_name: attack for attack in classes}


def _choose_attacks(
    specs: tuple[str, ...], queries: int | None
) -> tuple[dict[str, "Attack"], dict[str, Any]]:
    """The attacks by name, and the source of each that comes from a user's file."""
    from jaxdef.interop.source import names_a_function, open_attack
    from jaxdef.studies.results import subject_name

    known, chosen, files = _known_attacks(), {}, {}
    for spec in dict.fromkeys(specs or ("",)):
        if names_a_function(spec):
            name, attack, source = open_attack(spec)
            if (name := subject_name(name)) in files or name in known:
                raise InputError(f"two attacks would both be saved as {name}; rename {spec}")
            files[name] = source
        elif (name := spec) in known:
            attack = known[name]()
        else:
            raise InputError(
                f"no attack is named {name!r}; pass file.py:function, or choose from "
                + ", ".join(sorted(known))
            )
        limited = queries is not None and hasattr(attack, "queries")
        chosen[name] = attack.replace(queries=queries) if limited else attack
    return chosen, files


def _earlier_attacks(out: Path) -> list[str]:
    """Those whose examples an earlier run may have left in `out`."""
    from jaxdef.report.folder import read_run
    from jaxdef.studies.results import subject_name

    try:
        return [*_known_attacks(), *map(subject_name, read_run(out).settings.get("attacks", ()))]
    except InputError:
        return [*_known_attacks()]


def _examples_file(attack: str) -> Path:
    return Path("adversarial", f"{attack}.npz")


def _write_examples(folder: Path, outcomes: dict[str, "Outcome"], extra: dict) -> None:
    import numpy as np

    from jaxdef.core.files import replacing

    for name, outcome in outcomes.items():
        arrays = {field: getattr(outcome, field) for field in _SAVED_FIELDS + _EXTRA_FIELDS}
        with replacing(folder / _examples_file(name)) as draft:
            np.savez(draft, **arrays, **extra)


def evaluate(
    model: str,
    data: str,
    attacks: tuple[str, ...],
    norm: Literal["linf", "l2", "l1"],
    eps: str,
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
) -> None:
    """Attack a model, and report how often it is correct, wrong, or abstains.

    Args:
        model: A checkpoint folder; timm:NAME, hf:NAME, or such a model's folder; or
            file.py:function that returns a Defense, a Flax or PyTorch module, a BlackBox, or a
            JAX function from images to logits.
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        attacks: auto, which fits itself to the model, or any of fgsm bim pgd mim cw ead deepfool
            apgd-ce apgd-t adaptive taig square hsja rays cg, or file.py:function.
        norm: How distance is measured.
        eps: The radius, on pixels in [0, 1], as 8/255 or 0.031. With inf, cw, ead, deepfool, hsja
            and rays seek the closest example.
        out: The run's folder. A second run reuses its finished attacks.
        queries: The hard limit for each image, in auto, square, hsja, rays and cg.
        limit: Use only the first test images.
        batch_size: Images in flight at once; by default it suits the device.
        seed: Fixes every random draw.
        set: Attack settings, such as pgd.steps=100 pgd.step_size=2/255.
        targeted: Aim at a randomly drawn wrong class.
        eight_bit: Search and judge on 8-bit images, so that saved examples still succeed.
        all_steps: Carry on after an image's first success.
        sources: Make the examples on the ensemble of these models, and transfer them. cg
            needs them: it trains its flow on them, with DATA's training images, and then queries.
        precision: Of gradient attacks' search. Verdicts are always judged in float32.
        distributed: Share the work with other processes that run this same command.
    """
    if distributed:
        join_cluster()

    import numpy as np

    from jaxdef.cli.workspace import workspace
    from jaxdef.core.threats import THREATS
    from jaxdef.data import load_data
    from jaxdef.interop.source import open_model
    from jaxdef.studies.evaluate import Evaluation, needs_flow
    from jaxdef.studies.splits import unsorted

    check_seed(seed)
    for flag, value in (("--limit", limit), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}; it must be at least 1")
    threat = THREATS[norm](parse_number(eps, "--eps"))
    chosen, files = _choose_attacks(attacks, queries)
    chosen, dataset = override(chosen, set), load_data(data)
    test = dataset.test[:limit]
    # Spread over the whole split, so the starts neither depend on --limit nor share one class.
    starts = dataset.test[:: max(1, len(dataset.test) // _START_IMAGES) | 1]
    target, *surrogates = (open_model(spec, test.pixels) for spec in (model, *sources))
    options = targeted, eight_bit, not all_steps, seed, batch_size, precision
    trains_flow = sources and any(map(needs_flow, chosen.values()))
    lessons = unsorted(dataset.train)[:_FLOW_IMAGES] if trains_flow else None
    evaluation = Evaluation(
        target, surrogates, test, starts, chosen, threat, *options, lessons, files
    )

    with workspace(out) as space:
        outcomes = evaluation.outcomes(space.stages)
        extra = {"target": evaluation.targets} if targeted else {}
        results = evaluation.summarise(outcomes)
        results.warnings += [note for x in (target, *surrogates) for note in x.warnings]
        if (np.diff(dataset.test.labels) >= 0).all() and len(test) < len(dataset.test):
            results.warnings.append("The data are sorted by class, so --limit skews the sample.")
        settings = {
            "model": target.name,
            "sources": [surrogate.name for surrogate in surrogates],
            "norm": norm,
            "eps": eps,
            "images": len(test),
            "attacks": {name: settings_of(x) for name, x in chosen.items()},
            "targeted": targeted,
            "eight_bit": eight_bit,
            "all_steps": all_steps,
            "batch_size": batch_size,
            "precision": precision,
        }
        write = partial(_write_examples, outcomes=outcomes, extra=extra)
        outdated = map(_examples_file, _earlier_attacks(out))
        space.finish("evaluate", dataset.name, seed, settings, results, write, outdated)
