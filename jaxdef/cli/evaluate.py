"""`jaxdef evaluate`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jaxdef.cli.settings import check_seed, override, parse_number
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


def _choose_attacks(names: tuple[str, ...], queries: int | None) -> dict[str, "Attack"]:
    from jaxdef.core.attack import QueryAttack

    known, chosen = _known_attacks(), {}
    for name in names or ("",):
        if name not in known:
            raise InputError(f"no attack is named {name!r}; choose from {', '.join(sorted(known))}")
        chosen[name] = known[name]()
        if queries is not None and isinstance(chosen[name], QueryAttack):
            chosen[name] = chosen[name].replace(queries=queries)
    return chosen


def _write_examples(folder: Path, outcomes: dict[str, "Outcome"], extra: dict) -> None:
    import numpy as np

    from jaxdef.report.folder import replacing

    for name, outcome in outcomes.items():
        arrays = {field: getattr(outcome, field) for field in _SAVED_FIELDS + _EXTRA_FIELDS}
        with replacing(folder / f"{name}.npz") as draft:
            np.savez(draft, **arrays, **extra)
    # An earlier run's examples would pass for this one's. Its stages still hold them.
    for name in _known_attacks().keys() - outcomes.keys():
        (folder / f"{name}.npz").unlink(missing_ok=True)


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
) -> None:
    """Attack a model, and report how often it is correct, wrong, or abstains.

    Args:
        model: A checkpoint folder, or file.py:function that returns a Defense or a JAX function
            from images to logits.
        data: sample, fashion_mnist, cifar10, cifar100, or a path.
        attacks: Any of fgsm bim pgd mim cw ead deepfool apgd-ce apgd-t taig square hsja
            rays cg.
        norm: How distance is measured.
        eps: The radius, on pixels in [0, 1], as 8/255 or 0.031. With inf, cw, ead, deepfool, hsja
            and rays seek the closest example.
        out: The run's folder. A second run reuses its finished attacks.
        queries: The hard limit for each image, in square, hsja, rays and cg.
        limit: Use only the first test images.
        batch_size: Images in flight at once; by default it suits the device.
        seed: Fixes every random draw.
        set: Attack settings, such as pgd.steps=100 pgd.step_size=2/255.
        targeted: Aim at a randomly drawn wrong class.
        eight_bit: Search and judge on 8-bit images, so that saved examples still succeed.
        all_steps: Carry on after an image's first success.
        sources: Make the examples on the ensemble of these models, and transfer them. cg
            needs them: it trains its flow on them, with DATA's training images, and then queries.
    """
    import numpy as np

    from jaxdef.cli.workspace import workspace
    from jaxdef.core.threats import THREATS
    from jaxdef.data import load_data
    from jaxdef.interop.source import open_model
    from jaxdef.studies.evaluate import Evaluation
    from jaxdef.studies.splits import unsorted

    check_seed(seed)
    for flag, value in (("--limit", limit), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}; it must be at least 1")
    threat = THREATS[norm](parse_number(eps, "--eps"))
    chosen, dataset = override(_choose_attacks(attacks, queries), set), load_data(data)
    test = dataset.test[:limit]
    # Spread over the whole split, so the starts neither depend on --limit nor share one class.
    starts = dataset.test[:: max(1, len(dataset.test) // _START_IMAGES) | 1]
    target, *surrogates = (open_model(spec, test.pixels) for spec in (model, *sources))
    options = targeted, eight_bit, not all_steps, seed, batch_size
    lessons = unsorted(dataset.train)[:_FLOW_IMAGES] if "cg" in chosen and sources else None
    evaluation = Evaluation(target, surrogates, test, starts, chosen, threat, *options, lessons)

    with workspace(out) as space:
        outcomes = evaluation.outcomes(space.stages)
        extra = {"target": evaluation.targets} if targeted else {}
        _write_examples(out / "adversarial", outcomes, extra)
        results = evaluation.summarise(outcomes)
        if (np.diff(dataset.test.labels) >= 0).all() and len(test) < len(dataset.test):
            results.warnings.append("The data are sorted by class, so --limit skews the sample.")
        settings = {
            "model": target.name,
            "sources": [surrogate.name for surrogate in surrogates],
            "norm": norm,
            "eps": eps,
            "images": len(test),
            "attacks": {name: dataclasses.asdict(x) for name, x in chosen.items()},
            "targeted": targeted,
            "eight_bit": eight_bit,
            "all_steps": all_steps,
            "batch_size": batch_size,
        }
        space.finish("evaluate", dataset.name, seed, settings, results)
