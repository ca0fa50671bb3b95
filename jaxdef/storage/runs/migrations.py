"""Runs of the first release, in today's words. The files themselves stay as they are."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxdef.report.results import Row

if TYPE_CHECKING:
    from jaxdef.storage.runs.folder import Run


def _rename(run: "Run", old: str, new: str, applies: Callable[[Row], bool]) -> None:
    run.results.rows = [
        row._replace(threat_model=new) if row.threat_model == old and applies(row) else row
        for row in run.results.rows
    ]


def _saw_scores(run: "Run") -> set[str]:
    """An attack from a user's file has another name, and is known by its settings."""
    passes = [name for name, *_ in run.results.details.get("passes", ())]
    return {
        name
        for name, settings in run.settings["attacks"].items()
        if {"initial_area", "flow"} & settings.keys()
        or ("sweep_images" in settings and any("square" in x for x in passes))
    }


def migrate(run: "Run") -> None:
    """That release called all query attacks boundary attacks, and two attackers adaptive."""
    settings = run.settings
    if run.command == "evaluate":
        is_old = not {"threat", "cells"} & settings.keys()
        if is_old and (names := _saw_scores(run)):
            _rename(run, "boundary", "score-based", lambda row: row.attack in {*names, "all"})
        return
    if run.command == "detection":
        _rename(run, "boundary", "score-based", lambda row: row.attack in ("cg", "cg-untrained"))
    if "adaptive" in (asked := settings.get("threat_models", ())):
        _rename(run, "adaptive", "own-buzz", lambda row: True)
        settings["threat_models"] = ["own-buzz" if x == "adaptive" else x for x in asked]
