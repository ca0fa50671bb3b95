"""The attacks. Each is a frozen dataclass of its settings, and `jaxdef.run` carries it out.

Set a field by keyword, as `PGD(steps=100)`, or on the command line as `--set pgd.steps=100`. An
attack that wraps another takes it as `base`: `--set bsr.base=pgd bsr.base.steps=20`.

Every attack takes targets, and works in L∞ and L2 unless it says otherwise. A *minimal* attack
seeks the closest example: with no radius it runs to its end, and with one it stops once inside.

Where a paper raises the cross-entropy, these attacks raise the log-odds of success. Its gradient
points the same way, and does not round to zero on a confident model.
"""

from jaxdef.attacks.auto import Auto
from jaxdef.attacks.autoattack import AutoAttack
from jaxdef.attacks.cascade import Cascade
from jaxdef.attacks.gradient.adaptive import Adaptive
from jaxdef.attacks.gradient.anneal import Anneal
from jaxdef.attacks.gradient.apgd import APGDCE, APGDT
from jaxdef.attacks.gradient.cw import CW
from jaxdef.attacks.gradient.deepfool import DeepFool
from jaxdef.attacks.gradient.ead import EAD
from jaxdef.attacks.gradient.fab import FAB
from jaxdef.attacks.gradient.fgsm import FGSM
from jaxdef.attacks.gradient.fmn import FMN
from jaxdef.attacks.gradient.mim import MIM
from jaxdef.attacks.gradient.past_gates import PastGates
from jaxdef.attacks.gradient.patch_pgd import PatchPGD
from jaxdef.attacks.gradient.pgd import BIM, PGD
from jaxdef.attacks.gradient.sparse_pgd import SparsePGD
from jaxdef.attacks.gradient.taig import TAIG
from jaxdef.attacks.query.adba import ADBA
from jaxdef.attacks.query.bidirectional import Bidirectional
from jaxdef.attacks.query.blinded import Blinded
from jaxdef.attacks.query.cg import CGAttack
from jaxdef.attacks.query.drift import Drift, ScoreDrift
from jaxdef.attacks.query.far_side import FarSide
from jaxdef.attacks.query.hsja import HopSkipJump
from jaxdef.attacks.query.oars import OARS
from jaxdef.attacks.query.patch_rs import PatchRS
from jaxdef.attacks.query.prior import PriorGuided
from jaxdef.attacks.query.prune import Prune
from jaxdef.attacks.query.rays import RayS
from jaxdef.attacks.query.repeated import Repeated
from jaxdef.attacks.query.sparse_rs import SparseRS
from jaxdef.attacks.query.square import Square
from jaxdef.attacks.query.ttba import TtBA
from jaxdef.attacks.transfer.bsr import BSR
from jaxdef.attacks.transfer.diversity import InputDiversity
from jaxdef.attacks.transfer.translation import TranslationSmoothing
from jaxdef.attacks.transfer.variance import VarianceTuning

__all__ = [
    "ADBA",
    "APGDCE",
    "APGDT",
    "BIM",
    "BSR",
    "CW",
    "EAD",
    "FAB",
    "FGSM",
    "FMN",
    "MIM",
    "OARS",
    "PGD",
    "TAIG",
    "Adaptive",
    "Anneal",
    "Auto",
    "AutoAttack",
    "Bidirectional",
    "Blinded",
    "CGAttack",
    "Cascade",
    "DeepFool",
    "Drift",
    "FarSide",
    "HopSkipJump",
    "InputDiversity",
    "PastGates",
    "PatchPGD",
    "PatchRS",
    "PriorGuided",
    "Prune",
    "RayS",
    "Repeated",
    "ScoreDrift",
    "SparsePGD",
    "SparseRS",
    "Square",
    "TranslationSmoothing",
    "TtBA",
    "VarianceTuning",
]
