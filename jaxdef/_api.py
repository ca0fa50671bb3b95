"""The names that `jaxdef` exports. Each is kept for good, so add to them sparingly."""

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.normalisation import normalised
from jaxdef.core.attack import Answer, GradientAttack, Objective, Probe, QueryAttack, Task
from jaxdef.core.defense import ABSTAIN, Classifier, Defense, Detector, Transform, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import EvaluationWarning, InputError
from jaxdef.core.goals import Targeted, Untargeted
from jaxdef.core.masked import Masked
from jaxdef.core.metrics import Estimate, auc, delta, detection_rate, proportion
from jaxdef.core.output.progress import show_progress
from jaxdef.core.pytree import static
from jaxdef.core.sparse_threats import L0, Patch
from jaxdef.core.stateful import StatefulDefense
from jaxdef.core.threats import L1, L2, Linf, Threat
from jaxdef.core.traits import Traits
from jaxdef.data import Dataset, Split
from jaxdef.engine.judge import judge
from jaxdef.engine.run import craft, run
from jaxdef.engine.zones import buffer_zone_map
from jaxdef.evaluation.evaluate import evaluate
from jaxdef.loading.datasets import load_data
from jaxdef.loading.saved import load, save
from jaxdef.models.network import Network
from jaxdef.report.results import Results
from jaxdef.search.outcome import Outcome
from jaxdef.search.perturb import perturb
from jaxdef.search.predict import predict
from jaxdef.training.flow import train_flow
from jaxdef.training.recipe import Recipe
from jaxdef.training.substitute import Substitute, train_substitute
from jaxdef.training.supervised import train

__all__ = [
    "ABSTAIN",
    "L0",
    "L1",
    "L2",
    "Answer",
    "BlackBox",
    "Classifier",
    "Dataset",
    "Defense",
    "Detector",
    "Diagnostic",
    "Estimate",
    "EvaluationWarning",
    "GradientAttack",
    "InputError",
    "Linf",
    "Masked",
    "Network",
    "Objective",
    "Outcome",
    "Patch",
    "Probe",
    "QueryAttack",
    "Recipe",
    "Results",
    "Split",
    "StatefulDefense",
    "Substitute",
    "Targeted",
    "Task",
    "Threat",
    "Traits",
    "Transform",
    "Untargeted",
    "Verdict",
    "auc",
    "buffer_zone_map",
    "craft",
    "delta",
    "detection_rate",
    "evaluate",
    "judge",
    "load",
    "load_data",
    "normalised",
    "perturb",
    "predict",
    "proportion",
    "run",
    "save",
    "show_progress",
    "static",
    "train",
    "train_flow",
    "train_substitute",
]
