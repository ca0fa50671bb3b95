"""Attacks the properties of a VNN-COMP benchmark with the default `auto`, on its own ONNX files.

    python -m experiments.vnn_comp BENCHMARK/instances.csv [--white 255]

A property is a box around an image, with a condition on the outputs: that one class reaches every
other (targeted), or that any other reaches it (untargeted). Each example is cut to the property's
own box, and then checked on ONNX Runtime by this script. A tie meets the condition, but jaxdef
counts only a change of label, so both are printed.
"""

import argparse
import csv
import gzip
import os
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxdef


class Property(NamedTuple):
    name: str
    low: np.ndarray
    high: np.ndarray
    is_targeted: bool
    output: int
    """The target, or else the true class."""

    @property
    def radius(self) -> float:
        return round(float((self.high - self.low).max() / 2), 6)

    def image(self) -> np.ndarray:
        """The box's centre, as it was before the box was cut to the range of the pixels."""
        return np.where(self.low > 0, self.low + self.radius, self.high - self.radius).clip(0)

    def lead(self, scores: np.ndarray) -> float:
        """The condition is met where this is not negative."""
        lead = scores[self.output] - np.delete(scores, self.output).max()
        return float(lead if self.is_targeted else -lead)


def published(path: Path) -> Path:
    """The file, or its compressed form if only that is there."""
    return path if path.exists() else path.with_name(f"{path.name}.gz")


def contents(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def read_property(path: Path) -> Property:
    text = contents(path).decode()
    low, high = (
        np.array([float(x) for x in re.findall(rf"\({sign} X_\d+ ([^)]+)\)", text)])
        for sign in (">=", "<=")
    )
    larger, smaller = zip(*re.findall(r"\(>= Y_(\d+) Y_(\d+)\)", text), strict=True)
    is_targeted = len(set(larger)) == 1
    return Property(path.name, low, high, is_targeted, int((larger if is_targeted else smaller)[0]))


def attack(network: Path, properties: list[Property], white: float) -> list[float]:
    """Each property's lead at the example that `auto` finds. They must have one radius."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(contents(network))
    (given,) = session.get_inputs()
    shape = -1, *given.shape[1:]  # Both benchmarks take NHWC images.
    model = jaxdef.load(network)
    model = model if white == 1 else jaxdef.normalised(model, 0, 1 / white)
    images = (
        np.reshape([x.image() / white for x in properties], shape).clip(0, 1).astype(np.float32)
    )
    labels, targets = np.array([x.output for x in properties]), None
    if properties[0].is_targeted:
        labels, targets = jaxdef.predict(model, images).label, labels
    threat = jaxdef.Linf(properties[0].radius / white)
    outcome = jaxdef.run(jaxdef.attacks.Auto(), model, images, labels, threat, targets=targets)
    leads = []
    for x, example in zip(properties, outcome.x_adv, strict=True):
        inside = (white * example.ravel().astype(float)).clip(x.low, x.high).astype(np.float32)
        leads.append(x.lead(session.run(None, {given.name: inside.reshape(shape)})[0][0]))
    return leads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--white", type=float, default=1, help="the value of a white pixel")
    arguments = parser.parse_args()
    folder, groups = arguments.instances.parent, defaultdict(list)
    for network, name, _ in csv.reader(arguments.instances.read_text().splitlines()):
        found = read_property(published(folder / name))
        groups[published(folder / network), found.radius].append(found)
    leads, start = [], time.perf_counter()
    for (network, _), properties in groups.items():
        for x, lead in zip(properties, attack(network, properties, arguments.white), strict=True):
            print(x.name, "broken" if lead > 0 else "tied" if lead == 0 else "unbroken", flush=True)
            leads.append(lead)
    print(
        f"Of {len(leads)}, {sum(x > 0 for x in leads)} were broken and "
        f"{sum(x == 0 for x in leads)} more tied, in {time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
