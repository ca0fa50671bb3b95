"""The defenses, the parts that they are built from, and the functions that train them.

A defense is a pytree that maps a key and images to a `Verdict`. `Preprocess`, `Guard`, `Threshold`,
`Vote` and the like wrap other defenses, so they combine freely. Functions named `train_…` take
images and labels first, and also `arch`, `recipe` and `seed`.
"""

from jaxdef.defenses.aaa import AAA
from jaxdef.defenses.adp import train_adp
from jaxdef.defenses.bart import Barrage
from jaxdef.defenses.blacklight import Blacklight
from jaxdef.defenses.buzz import SecretTransform, train_buzz
from jaxdef.defenses.ensemble import Ensemble
from jaxdef.defenses.guard import Guard
from jaxdef.defenses.guarded_anchor import GuardedAnchor, train_guarded_anchor
from jaxdef.defenses.madry import train_madry
from jaxdef.defenses.muldef import RandomMember, train_muldef
from jaxdef.defenses.odds import OddsDetector
from jaxdef.defenses.preprocess import Preprocess
from jaxdef.defenses.rnd import RandomNoise
from jaxdef.defenses.smoothing import Smoothing
from jaxdef.defenses.subset import Subset
from jaxdef.defenses.threshold import Threshold
from jaxdef.defenses.tramer import train_tramer
from jaxdef.defenses.vote import Vote
from jaxdef.defenses.xie import RandomResize

__all__ = [
    "AAA",
    "Barrage",
    "Blacklight",
    "Ensemble",
    "Guard",
    "GuardedAnchor",
    "OddsDetector",
    "Preprocess",
    "RandomMember",
    "RandomNoise",
    "RandomResize",
    "SecretTransform",
    "Smoothing",
    "Subset",
    "Threshold",
    "Vote",
    "train_adp",
    "train_buzz",
    "train_guarded_anchor",
    "train_madry",
    "train_muldef",
    "train_tramer",
]
