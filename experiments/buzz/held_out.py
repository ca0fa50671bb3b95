"""Studies that measure on held-out training images, so that no design is chosen on test ones."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxdef import studies


def held_out_study(data: str, preset: str, out: Path, **changes: Any) -> studies.BuzzStudy:
    """A BUZZ study whose test images are the usual study's held-out ones. It maps no zones.

    Its training images are the usual ones, so it reuses the networks of a `jaxdef buzz` run in
    `out`. `changes` are keywords of `BuzzStudy`.
    """
    usual = studies.BuzzStudy(data, preset)
    validation = dataclasses.replace(usual.data, test=usual.held_out)
    return studies.BuzzStudy(validation, preset, cache=out, zone_points=1, **changes)
