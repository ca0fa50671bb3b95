import numpy as np
import pytest

from jaxdef.studies.detection import transfers


@pytest.fixture(scope="session")
def folder(sample, tmp_path_factory):
    """It holds `data.npz`, of 12×12 images, and the run folders in which tests share stages."""
    folder = tmp_path_factory.mktemp("studies")
    train, test, small = sample.train[:700], sample.test[:100], np.s_[:, 2:-2:2, 2:-2:2]
    arrays = {"x_train": train.pixels[small], "x_test": test.pixels[small]}
    np.savez(folder / "data.npz", y_train=train.labels, y_test=test.labels, **arrays)
    return folder


@pytest.fixture(scope="session")
def detection_sizes():
    """Changes to the `quick` detection preset. Runs that use the same ones share their networks."""
    return {
        **{f"{x}_arch": "small-cnn" for x in ("first", "second", "supervised", "simclr")},
        **{"train_images": 512, "held_out": 150, "test_images": 32, "side_images": 128},
        **{"radius": 0.2, "sign_radius": 0.2, "latent": 16, "cd_latent": 16, "lid_images": 20},
        **{"flow_steps": 1, "flow_width": 8, "queries": 20, "real_images": 16},
        **{"patch_images": 1, "adaptive_images": 4},
    }


def _first_two_features(points, seed):
    return points[:, :2]


@pytest.fixture
def _quick_umap(monkeypatch):
    """Compiling UMAP takes a minute, and any map to the plane exercises our part."""
    monkeypatch.setattr(transfers, "can_embed", lambda: True)
    monkeypatch.setattr(transfers, "_umap", _first_two_features)
