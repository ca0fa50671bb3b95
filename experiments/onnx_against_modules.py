"""Attacks timm models as PyTorch modules and as ONNX files, and compares verdicts and times.

    python -m experiments.onnx_against_modules PHOTOS FOLDER [MODEL ...]

PHOTOS are of 224×224 pixels. Each model is exported to FOLDER, unless it is there already. A model
whose name has no tag gets random weights. Each module's own answers serve as the labels.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

import jaxdef

MODELS = (
    *("resnet18.a1_in1k", "efficientnet_b0.ra_in1k", "mobilenetv3_large_100.ra_in1k"),
    *("deit_small_patch16_224.fb_in1k", "convnext_tiny.in12k_ft_in1k"),
    *("swin_tiny_patch4_window7_224.ms_in1k", "regnety_002", "mobilevit_xxs"),
    *("poolformer_s12", "ghostnet_050"),
)
# These go through PyTorch's newer exporter, which fixes the batch and writes a side file.
BY_DYNAMO = "mobilenetv3", "deit"
IMAGES = 12
ATTACK, THREAT = jaxdef.attacks.PGD(steps=10), jaxdef.Linf(0.3 / 255)


def build(name: str, photos: np.ndarray) -> torch.nn.Module:
    """The model. With random weights, its batch norms are fitted to a few photos."""
    torch.manual_seed(0)
    module = timm.create_model(name, pretrained="." in name).eval()
    norms = [x for x in module.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    if norms and "." not in name:
        for norm in norms:
            norm.train().momentum = 1.0
            norm.weight.data.clamp_(min=0.3)
        with torch.no_grad():
            module((torch.tensor(photos[:4]).permute(0, 3, 1, 2) - 0.45) / 0.225)
    return module.eval()


def export(module: torch.nn.Module, path: Path) -> None:
    options: dict[str, Any] = {"dynamo": True}
    if not path.name.startswith(BY_DYNAMO):
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(module, (torch.rand(1, 3, 224, 224),), path, input_names=["x"], **options)


def timed(model: Any, photos: np.ndarray, labels: np.ndarray) -> tuple[Any, float, float]:
    """The outcome, and the seconds of a first run and of a second."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        outcome = jaxdef.run(ATTACK, model, photos, labels, THREAT, stop_early=False)
        seconds.append(time.perf_counter() - start)
    return outcome, *seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jaxdef.EvaluationWarning)
    photos = np.asarray(jaxdef.load_data(arguments.photos).test[:IMAGES].images)
    print("model, same clean labels, same verdicts, broken, first run's seconds, second run's")
    for name in arguments.models:
        module, path = build(name, photos), arguments.folder / f"{name.partition('.')[0]}.onnx"
        if not path.exists():
            export(module, path)
        forms = [jaxdef.normalised(x, "imagenet") for x in (module, jaxdef.load(path))]
        labels = jaxdef.predict(forms[0], photos).label
        (ours, *module_times), (theirs, *onnx_times) = (timed(x, photos, labels) for x in forms)
        print(
            path.stem,
            (ours.clean_prediction == theirs.clean_prediction).sum(),
            (ours.success == theirs.success).sum(),
            f"{ours.success.sum()} and {theirs.success.sum()}",
            *(f"{a:.1f} and {b:.1f}" for a, b in zip(module_times, onnx_times, strict=True)),
            sep=", ",
            flush=True,
        )


if __name__ == "__main__":
    main()
