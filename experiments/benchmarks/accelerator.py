"""The benchmark for a GPU or a TPU, on the images inside the package."""

import tempfile
from pathlib import Path

import tyro

from experiments.benchmarks.cases import Case
from experiments.benchmarks.compare import compare, in_new_process, installed_peers


def _train(folder: Path, images: int) -> str:
    """A ResNet-20, and the sample as it would be for CIFAR-10: 32×32, with three channels."""
    import jax
    import numpy as np

    import jaxdef

    data = jaxdef.load_data("sample")
    train, test = (
        np.pad(x.pixels, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, -1)
        for x in (data.train[:images], data.test)
    )
    np.savez(folder / "data.npz", x_test=test, y_test=data.test.labels)
    network = jaxdef.train(train, data.train.labels[:images], "resnet20", jaxdef.Recipe(epochs=2))
    jaxdef.save(folder / "model", network)
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}, JAX {jax.__version__}"


def main(images: int = 1024, training_images: int = 9000) -> None:
    """Print a CSV line for each case and each library that is installed.

    Args:
        images: For PGD; the query attacks get an eighth as many. Use 64 on a CPU.
        training_images: For the ResNet-20, which trains for two epochs.
    """
    few = max(images // 8, 1)
    cases = {
        "pgd-10": Case("pgd", images, 8 / 255, steps=10, stop_early=False),
        "pgd-10-bfloat16": Case(
            "pgd", images, 8 / 255, steps=10, stop_early=False, precision="bfloat16"
        ),
        "hsja": Case("hsja", few, steps=2, queries=300),
        "rays": Case("rays", few, 8 / 255, queries=1000),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("#", in_new_process(_train, folder, training_images), flush=True)
        subject = folder / "model", str(folder / "data.npz")
        compare(cases, lambda case: subject, installed_peers())


if __name__ == "__main__":
    tyro.cli(main)
