"""Writes one case's weights and images in a form that every library can read."""

from pathlib import Path

import numpy as np

from experiments.benchmarks.cases import Case


def stage(model: Path, data: str, case: Case, folder: Path) -> int:
    """Return the number of images."""
    from flax.traverse_util import flatten_dict

    import jaxdef
    from experiments.benchmarks.weights import resnet20_from_pytorch

    network = resnet20_from_pytorch(model) if model.suffix == ".npz" else jaxdef.load(model)
    jaxdef.save(folder / "model", network)
    scaling = {
        name: np.float32(getattr(network._blueprint, name)) for name in ("mean", "deviation")
    }
    np.savez(folder / "weights.npz", **flatten_dict(network.params, sep="/"), **scaling)

    test = jaxdef.load_data(data).test[: 2 * case.images]
    if case.only_correct:
        test = test[np.flatnonzero(jaxdef.predict(network, test.pixels).label == test.labels)]
    np.save(folder / "images.npy", test[: case.images].images)
    np.save(folder / "labels.npy", test[: case.images].labels)
    return len(test[: case.images])
