"""Gives one process model after model, and prints its memory and its memory mappings (on Linux)."""

import itertools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tyro

import jaxdef

Use = Literal["run", "predict", "craft", "judge", "evaluate", "train"]

_THREAT = jaxdef.Linf(0.1)
_IMAGES = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
_CLASSES = 4


def _sizes(number: int, megabytes: int) -> tuple[int, float, int]:
    """A width, an activation's slope that no other model has, and the rows of a dense layer."""
    return 2 + number % 61, 1 / (number + 2), max(1, (megabytes << 20) // (4 * _IMAGES[0].size))


def _jax_model(number: int, megabytes: int) -> Callable[[jax.Array], jax.Array]:
    (width, slope, rows), generator = _sizes(number, megabytes), np.random.default_rng(number)
    kernel = generator.standard_normal((3, 3, 3, width), np.float32)
    head = generator.standard_normal((width, _CLASSES), np.float32)
    wide = generator.standard_normal((_IMAGES[0].size, rows), np.float32)

    def logits(images: jax.Array) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        maps = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, layout)
        shift = (images.reshape(len(images), -1) @ wide).mean(1, keepdims=True)
        return jax.nn.leaky_relu(maps, slope).mean((1, 2)) @ head + shift

    return logits


def _pytorch_model(number: int, megabytes: int) -> Any:
    from torch import nn

    width, slope, rows = _sizes(number, megabytes)
    features = nn.Conv2d(3, width, 3), nn.LeakyReLU(slope), nn.Conv2d(width, 3, 3, padding=2)
    head = nn.Flatten(), nn.Linear(_IMAGES[0].size, rows + _CLASSES), nn.AdaptiveAvgPool1d(_CLASSES)
    return nn.Sequential(*features, *head)


def _use(how: Use, model: Any, number: int) -> None:
    attack, labels = jaxdef.attacks.FGSM(), jaxdef.predict(model, _IMAGES).label
    if how == "run":
        jaxdef.run(attack, model, _IMAGES, labels, _THREAT)
    elif how == "craft":
        jaxdef.craft(attack, model, _IMAGES, labels, _THREAT)
    elif how == "judge":
        jaxdef.judge(model, _IMAGES, labels, _IMAGES, _THREAT)
    elif how == "evaluate":
        with tempfile.TemporaryDirectory() as folder:
            jaxdef.evaluate("fgsm", {"model": model}, _IMAGES, labels, _THREAT, out=folder)
    elif how == "train":  # Each number of classes makes another network.
        jaxdef.train(_IMAGES, np.array([0, number + 1]), recipe=jaxdef.Recipe(epochs=1))


def _megabytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) >> 10


def main(
    models: int = 1000,
    uses: tuple[Use, ...] = ("run",),
    libraries: tuple[Literal["jax", "pytorch"], ...] = ("jax",),
    megabytes: int = 0,
    every: int = 50,
) -> None:
    """Use each model once, and print how far the process has grown since the first few.

    Args:
        models: how many there are. No two share a compiled program or a generated kernel.
        uses: the functions that are called, in turn.
        libraries: what the models are written in, in turn.
        megabytes: the size of each model's weights, if it is not to be tiny.
        every: the models between two printed lines.
    """
    warnings.simplefilter("ignore", jaxdef.EvaluationWarning)
    builders = {"jax": _jax_model, "pytorch": _pytorch_model}
    turns = list(itertools.product(uses, libraries))
    for number in range(models):
        how, library = turns[number % len(turns)]
        _use(how, builders[library](number, megabytes), number)
        if number < len(turns):  # The first use of each kind imports its libraries.
            start = _megabytes("VmRSS")
        elif (number + 1) % every == 0 or number + 1 == models:
            now, peak = _megabytes("VmRSS") - start, _megabytes("VmHWM") - start
            mappings = Path("/proc/self/maps").read_bytes().count(b"\n")
            line = f"{number + 1} models: {now} MB more, {peak} MB at the peak, {mappings} mappings"
            print(line, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
