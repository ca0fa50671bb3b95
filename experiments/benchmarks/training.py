"""Time to accuracy: `fast-cnn` under `Recipe.fast`, beside the same in PyTorch.

Each contestant has a process of its own. Its time runs from the images in memory to the trained
network, with any compilation, and its accuracy is on the test split, with no augmentation.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Literal

import numpy as np
import tyro

import jaxdef

Contestant = Literal["jaxdef", "torch", "torch-bfloat16"]


def _ours(images: np.ndarray, labels: np.ndarray, recipe: jaxdef.Recipe) -> Callable:
    network = jaxdef.train(images, labels, "fast-cnn", recipe)
    return lambda x: jaxdef.predict(network, x).label


def _measure(name: str, data: str, epochs: int, images: int | None) -> str:
    found, recipe = jaxdef.load_data(data), jaxdef.Recipe.fast(epochs)
    train, trainer = found.train[:images], _ours
    if name != "jaxdef":
        from experiments.benchmarks.training_peer import trainer_in

        trainer = trainer_in(name.partition("-")[2] or "float32")
    started = time.perf_counter()
    predict = trainer(train.pixels, train.labels, recipe)
    seconds = time.perf_counter() - started
    accuracy = jaxdef.proportion(predict(found.test.pixels) == found.test.labels)
    return f"{name}: {seconds:.0f} s, {accuracy}"


def main(
    data: str,
    epochs: int = 10,
    images: int | None = None,
    contestants: tuple[Contestant, ...] = ("jaxdef", "torch"),
) -> None:
    for name in contestants:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(_measure, name, data, epochs, images).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
