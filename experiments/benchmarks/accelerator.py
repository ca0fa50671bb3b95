"""The benchmark for a GPU or a TPU, on the images inside the package."""

import tempfile
from pathlib import Path

import tyro

from experiments.benchmarks.cases import Case
from experiments.benchmarks.compare import Rules, compare, in_new_process


def _write_sample(path: Path) -> str:
    """The sample as it would be for CIFAR-10: 32×32, with three channels."""
    import jax
    import numpy as np

    import jaxdef

    test = jaxdef.load_data("sample").test
    padded = np.pad(test.pixels, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, -1)
    np.savez(path, x_test=padded, y_test=test.labels)
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}, JAX {jax.__version__}"


def main(images: int = 1024, model: str = "resnet18") -> None:
    """Print a CSV line for each case and each library that is installed.

    Args:
        images: For PGD; the query attacks get an eighth as many. Use 32 on a CPU.
        model: One for 32×32 images, named as for the main benchmark.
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
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.npz")
        print("#", in_new_process(_write_sample, data), flush=True)
        compare([model], str(data), cases, Rules(repeats=3, peer_batches=[512], own_labels=True))


if __name__ == "__main__":
    tyro.cli(main)
