"""Builds a guarded anchor around a user's model, and measures it with the BUZZ study's attackers.

It differs from the study's row in two ways. Its weights come from a secret seed, so it can be
deployed. And the attacker who knows the design is given the user's model, which is often public.
"""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Self

from jaxdef.adapters.access import why_no_gradient
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.output.files import replacing
from jaxdef.data.dataset import Dataset
from jaxdef.defenses.guarded_anchor import FEWEST_IMAGES, new_secret_seed
from jaxdef.report.results import Results
from jaxdef.studies.buzz.guarded_anchor import guard_with_anchor
from jaxdef.studies.buzz.presets import Preset, preset_for
from jaxdef.studies.buzz.ranking import Ranking
from jaxdef.studies.buzz.study import BuzzStudy
from jaxdef.studies.buzz.threat_models import THREAT_MODELS, WHITE_BOX
from jaxdef.studies.entries import FromStudy
from jaxdef.studies.planning import Plan
from jaxdef.studies.protect.report import PROTECTED

_SEED_FILE = "secret-seed"
# The paper's C&W and EAD have no radius, and its HopSkipJump needs far more queries.
_ATTACKS = "fgsm", "bim", "pgd", "mim", "rays", "newer", "auto"
# A white-box attack that ignored the gates would flatter the defense.
_WITH_THE_WEIGHTS = dataclasses.replace(
    WHITE_BOX["white-box"], suits=lambda attack: attack.threat_model == "adaptive"
)


def secret_seed(stages: Path) -> int:
    """The seed that a run's stage folder holds, which is drawn at the first call.

    A repeated command must find the same seed, to resume. The stages hold the defense's weights
    too, so the whole folder is made private.
    """
    stages.chmod(0o700)
    path = stages / _SEED_FILE
    if not path.exists():
        with replacing(path) as draft:
            draft.touch(mode=0o600)
            draft.write_text(str(new_secret_seed()))
    text = path.read_bytes().strip()
    if not text.isdigit() or int(text) >= 2**62:
        raise InputError(f"{path} is damaged; delete it to train the defense with a new secret")
    return int(text)


class ProtectionStudy(BuzzStudy):
    """A BUZZ study of one model, with and without a guarded anchor around it."""

    @staticmethod
    def _preset_for(name: str, data: Dataset) -> Preset:
        """The BUZZ study's preset, with no shared start, and held-out images to suit the data."""
        if min(len(data.train), len(data.test) * 5) < FEWEST_IMAGES:
            raise InputError(
                f"{data.name} has {len(data.train)} training images and {len(data.test)} test "
                f"images; the defense needs at least {FEWEST_IMAGES} and {FEWEST_IMAGES // 5}, and "
                "is far better with tens of thousands"
            )
        preset = preset_for(name, data.image_shape)
        held_out = min(preset.held_out, len(data.train) // 10, len(data.test) // 2)
        return dataclasses.replace(preset, held_out=held_out, fine_tune=False, zone_points=1)

    def _attacker(self) -> Self:
        theirs = super()._attacker()
        if theirs is not self and not why_no_gradient(self.victim, self.data.image_shape):
            theirs._victim = self.victim
        return theirs

    @staticmethod
    def _protected(secret: int, side: "ProtectionStudy") -> Defense:
        """The defense, or on the attacker's side their copy of it."""
        return guard_with_anchor(side, side.victim, side.seed if side._is_attacker else secret)

    def _ranking(self, secret: int) -> Ranking:
        rows = {"vanilla": "vanilla", PROTECTED: FromStudy(partial(self._protected, secret))}
        attackers = {x: THREAT_MODELS[x] for x in ("pure", "mixed", "boundary", "own-copy")}
        return Ranking(self, rows, _ATTACKS, attackers | {"white-box": _WITH_THE_WEIGHTS})

    def plan(self) -> Plan:
        """List the stages, with estimates of their time."""
        return self._ranking(secret=0).plan()

    def defense_to_deploy(self) -> Defense:
        """Train the defense, or take it from the stages. The study must have a stage folder."""
        return self._protected(secret_seed(self._stages.folder), self)

    def measure(self) -> Results:
        """Attack that defense, and the model alone."""
        results = self._ranking(secret_seed(self._stages.folder)).run()
        results.rows = [row._replace(paper=None) for row in results.rows]
        results.arrays.clear()
        if why_no_gradient(self.victim, self.data.image_shape):
            results.warnings.append(
                "Your model gives no gradient, so the own-copy attacker trained a network in its "
                "place. One who can differentiate your model may do better."
            )
        return results
