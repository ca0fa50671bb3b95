"""`jaxdef demo`: a small study that needs no download."""

from pathlib import Path

from jaxdef.cli.studies import run_in


def demo(out: Path = Path("runs/demo")) -> None:
    """Train, attack and report on the images inside the package, in a few minutes.

    Args:
        out: The run's folder. A second run reuses its finished stages.
    """
    from jaxdef.studies import BuzzStudy
    from jaxdef.studies.demo import SIZES, run_demo

    study = BuzzStudy("sample", **SIZES)
    run_in(out, "demo", study, lambda: run_demo(study))
