"""Each paper's protocol, over its own defenses, detectors and attacks or anyone else's.

`buzz` ranks defenses, and `detection` compares detectors. In each, a `Study` holds the images and
trains networks on demand, `entries` turns the user's choices into rows, and a protocol measures
those rows in cached steps that it declares as `stage.Stage`s. `planning` runs the same protocol as
a dry run.
"""

from jaxdef.studies.buzz.ranking import rank_defenses
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.detection.comparison import compare_detectors, fit_guards
from jaxdef.studies.detection.study import DetectionStudy
from jaxdef.studies.entries import FromStudy
from jaxdef.studies.study import Study

__all__ = [
    "BuzzStudy",
    "DetectionStudy",
    "FromStudy",
    "Study",
    "compare_detectors",
    "fit_guards",
    "rank_defenses",
]
