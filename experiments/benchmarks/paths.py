"""Whether each of the accelerator's special paths pays, by timing some work with and without it.

This is the one experiment that reaches inside jaxdef, since users have no switch for these paths.
"""

import contextlib
import dataclasses
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxdef
from experiments.benchmarks.cases import Case, Entry
from experiments.benchmarks.stage import read_data

Work = Callable[[], object]
_DLPACK, _STACKING = "sharing arrays with PyTorch", "stacking an ensemble's members"
# At this radius, images take very different numbers of steps, and some survive.
_UNEVEN = Case("apgd", 1024, 0.25 / 255, steps=100)
# For each path, the change to the policy that turns it off, and the case that it should speed up.
_PATHS: dict[str, tuple[dict[str, Any], Case]] = {
    "several steps in a call": ({"loops_over_convolutions": False}, _UNEVEN),
    "queueing images on the device": ({"queues_on_device": False}, _UNEVEN),
    "refilling lanes in groups": ({"finished_share": 0}, _UNEVEN),
    "several queries in a step": ({"probes_at_once": 1}, Case("hsja", 8, queries=1000)),
    _STACKING: ({"stacks_members": False}, Case("pgd", 32, 8 / 255, 10, stop_early=False)),
    _DLPACK: ({}, Case("pgd", 256, 8 / 255, 10, stop_early=False)),
}


def applicable(platform: str, has_pytorch: bool) -> list[str]:
    """The paths that jaxdef takes on this platform."""
    return [x for x in _PATHS if platform != "cpu" and (has_pytorch or x != _DLPACK)]


def _vote(shape: tuple[int, ...]) -> jaxdef.Defense:
    """Eight untrained networks of one architecture."""
    from jaxdef.models.network import Blueprint

    blueprint = Blueprint("small-cnn", shape, 10)
    return jaxdef.defenses.Ensemble([blueprint.fold(blueprint.init(seed)) for seed in range(8)])


def _work(name: str, folder: Path) -> Work:
    from experiments.benchmarks.ours import Ours

    case = _PATHS[name][1]
    images, labels = (x[: case.images] for x in read_data(folder))
    # With fewer lanes than images, some images wait.
    lanes = max(len(images) // 4, 1) if case is _UNEVEN else None
    contestant = "jaxdef-bridge" if name == _DLPACK else "jaxdef-flax"
    ours = Ours(Entry(contestant, "resnet18", case, lanes), folder)
    if name == _STACKING:
        ours.model = _vote(images.shape[1:])
    return lambda: np.asarray(ours.attack(images, labels)[0])


def _warm_seconds(name: str, work: Work, on: bool) -> float:
    from jaxdef.core.runtime.policy import ACCELERATOR, using

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            using(dataclasses.replace(ACCELERATOR, **({} if on else _PATHS[name][0])))
        )
        if name == _DLPACK and not on:
            check = "jaxdef.adapters.pytorch.bridge.callback.shares_memory"
            stack.enter_context(mock.patch(check, return_value=False))
        return min(timeit.repeat(work, number=1, repeat=3))  # The first call compiles.


def gain(name: str, folder: Path) -> float:
    """How many times as fast the path's case runs with it as without it."""
    work = _work(name, folder)
    return _warm_seconds(name, work, on=False) / _warm_seconds(name, work, on=True)
