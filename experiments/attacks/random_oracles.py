"""Query attacks against defenses that are random or abstain."""

import runpy
import warnings
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import jaxdef
from jaxdef import Linf, attacks, defenses

ATTACKS: dict[str, Callable[[int], Any]] = {
    "square": lambda n: attacks.Square(queries=n),
    "repeated-square": lambda n: attacks.Repeated(base=attacks.Square(), queries=n),
    "score-drift": lambda n: attacks.ScoreDrift(queries=n),
    # As in the BUZZ study's `cpu` preset.
    "hsja": lambda n: attacks.HopSkipJump(queries=n, initial_probes=30, memory=0.8),
    "rays": lambda n: attacks.RayS(queries=n),
    "repeated": lambda n: attacks.Repeated(queries=n),
    "drift": lambda n: attacks.Drift(queries=n),
}
_DRAWS = 16


def kept(folder: Path, make: Callable[[], Any]) -> Any:
    if not folder.exists():
        jaxdef.save(folder, make())
    return jaxdef.load(folder)


def attacked(name: str, queries: int, defense: Any, test: jaxdef.Split, eps: float) -> Any:
    with warnings.catch_warnings():  # The naive attacks are meant to fail.
        warnings.simplefilter("ignore", jaxdef.EvaluationWarning)
        return jaxdef.run(ATTACKS[name](queries), defense, test.pixels, test.labels, Linf(eps))


def shares(defense: Any, images: np.ndarray, labels: np.ndarray) -> str:
    """Over fresh draws, which are steadier than the judge's one."""
    answers = np.array([jaxdef.predict(defense, images, seed=x + 1).label for x in range(_DRAWS)])
    correct, abstained = (answers == labels).mean(), (answers == jaxdef.ABSTAIN).mean()
    return f"{correct:.1%} correct, {1 - correct - abstained:.1%} wrong"


def compare(
    row: str, defense: Any, names: tuple[str, ...], queries: int, test: jaxdef.Split, eps: float
) -> None:
    print(f"{row}, clean: {shares(defense, test.images, test.labels)}", flush=True)
    for name in names:
        outcome = attacked(name, queries, defense, test, eps)
        right = outcome.clean_prediction == test.labels
        print(
            f"{row}, {name}: {shares(defense, outcome.x_adv, test.labels)}; judged "
            f"{(outcome.correct & right).sum()} of {right.sum()} correct, median queries "
            f"{np.median(outcome.queries[right]):.0f}",
            flush=True,
        )


def scores(
    model: str,
    data: str,
    eps: str = "8/255",
    bare: tuple[str, ...] = ("square",),
    names: tuple[str, ...] = ("square", "repeated-square", "score-drift"),
    queries: int = 10_000,
    images: int = 64,
) -> None:
    """A published network, bare and behind RND, in L∞.

    Args:
        model: file.py:function, or whatever `jaxdef.load` takes.
        data: As `jaxdef.load_data` takes it.
        eps: The radius.
        bare: The attacks on the bare network.
        names: The attacks on RND.
        queries: The most for each image.
        images: Attack this many test images.
    """
    path, _, function = model.rpartition(":")
    network = runpy.run_path(path)[function]() if path.endswith(".py") else jaxdef.load(model)
    settings = queries, jaxdef.load_data(data).test[:images], float(Fraction(eps))
    if bare:
        compare("bare", network, bare, *settings)
    compare("rnd", defenses.Preprocess(defenses.RandomNoise(), network), names, *settings)


def labels(
    folder: Path,
    rows: tuple[str, ...] = ("rnd", "xie", "muldef", "smoothing", "bart"),
    names: tuple[str, ...] = ("rays", "repeated", "drift"),
    queries: int = 3000,
    images: int = 16,
) -> None:
    """Small networks on the embedded Fashion-MNIST sample, at L∞ 0.1.

    Args:
        folder: Keeps the trained networks.
        rows: The defenses; `bare` is none.
        names: The attacks.
        queries: The most for each image.
        images: Attack this many test images, from number 200, which no setting was chosen on.
    """
    data = jaxdef.load_data("sample")
    train = data.train.pixels, data.train.labels
    recipe = jaxdef.Recipe(8, 128, learning_rate=0.03, weight_decay=0.15)

    def network(name: str = "plain", **options: Any) -> Any:
        return kept(folder / name, lambda: jaxdef.train(*train, recipe=recipe, **options))

    made = {
        "bare": network,
        "rnd": lambda: defenses.Preprocess(defenses.RandomNoise(), network()),
        "xie": lambda: defenses.Preprocess(defenses.RandomResize(mirror=False), network()),
        "muldef": lambda: kept(
            folder / "muldef", lambda: defenses.train_muldef(*train, Linf(0.1), 4, recipe=recipe)
        ),
        "smoothing": lambda: defenses.Smoothing(
            network("noisy", transform=defenses.RandomNoise(0.12)), 0.12, draws=8, alpha=0.01
        ),
        "bart": lambda: defenses.Preprocess(defenses.Barrage(1), network()),
    }
    for row in rows:
        compare(row, made[row](), names, queries, data.test[200 : 200 + images], 0.1)


def buzz(
    folder: Path,
    data: str,
    names: tuple[str, ...] = ("hsja", "rays", "drift"),
    queries: int = 10_000,
    images: int = 12,
    members: int = 8,
) -> None:
    """How β against a small BUZZ falls with the budget, at the paper's L∞ 0.05 for CIFAR-10.

    Args:
        folder: Keeps the trained defense.
        data: CIFAR-10, as `jaxdef.load_data` takes it.
        names: The attacks.
        queries: The most for each image.
        images: Attack this many correctly classified test images.
        members: Of the defense.
    """
    dataset, recipe = (
        jaxdef.load_data(data),
        jaxdef.Recipe(2, 128, learning_rate=0.03, weight_decay=0.02),
    )
    train, test = dataset.train[:20_000], dataset.test[:500]
    defense = kept(
        folder / f"buzz-{members}",
        lambda: defenses.train_buzz(
            train.pixels, train.labels, members, recipe=recipe, secret_seed=0
        ),
    )
    right = np.flatnonzero(jaxdef.predict(defense, test.pixels).label == test.labels)
    print(f"clean accuracy {len(right) / len(test):.2f}")
    for name in names:
        outcome = attacked(name, queries, defense, test[right[:images]], 0.05)
        budgets = [x for x in (300, 1000, 3000, 10_000, 30_000) if x < queries] + [queries]
        broken = [int((outcome.success & (outcome.queries <= x)).sum()) for x in budgets]
        points = np.searchsorted(outcome.curve_queries, budgets, "right") - 1
        medians = np.median(outcome.curve[:, points], 0)
        print(
            f"{name}: of {images}, broken within {budgets} queries {broken}; median distance at "
            f"{outcome.curve_queries[points]} queries {medians.round(3)}; no start "
            f"{outcome.no_start.sum()}, stalled {outcome.stalled.sum()}; "
            f"{outcome.abstained_queries.sum() / outcome.queries.sum():.0%} of queries refused",
            flush=True,
        )


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"scores": scores, "labels": labels, "buzz": buzz})
