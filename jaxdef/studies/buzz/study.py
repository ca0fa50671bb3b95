"""The BUZZ study's parts: its defenses, its attacks, and what becomes of each kind of entry."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdef import attacks, detectors
from jaxdef.adapters import as_defense
from jaxdef.core.defense import Defense, Detector, Transform
from jaxdef.core.metrics import proportion
from jaxdef.core.secrecy import repeatable
from jaxdef.core.threats import L2, Linf
from jaxdef.defenses import Guard, Preprocess
from jaxdef.search.predict import predict
from jaxdef.studies.buzz.attacker import TwoSidedStudy
from jaxdef.studies.buzz.defenses import design, paper_defenses, variant
from jaxdef.studies.buzz.presets import PRESETS, preset_for
from jaxdef.studies.entries import choose

# Entries of these types are not defenses themselves, and go in front of the victim.
ADDITIONS = Transform, Detector, detectors.Method
# The further searches of `past-gates-retried`. Each suits other images, and other defenses.
_RETRIES = (
    attacks.PastGates(first_step=0.025, gate_weight=0.3),
    attacks.PastGates(first_step=0.07, slack=4.0),
    attacks.PastGates(first_step=0.15, gate_weight=0.3, slack=4.0, steps=100),
)


class BuzzStudy(TwoSidedStudy):
    """The images, budgets and networks of the BUZZ paper, for `rank_defenses`.

    It takes the arguments of `Study`. `jaxdef.studies.buzz.presets.Preset` explains the settings.

    Example:
        >>> study = jaxdef.studies.BuzzStudy("sample", "quick", victim=model, queries=500)
        >>> len(study.defenses), study.attacks["rays"][0].queries
        (21, 500)

    Reference:
        Mahmood et al., "Buffer Zone based Defense against Adversarial Examples in Image
        Classification", supplementary material.
    """

    _preset_names = tuple(PRESETS)
    _preset_for = staticmethod(lambda name, data: preset_for(name, data.image_shape))

    def _own_victim(self) -> Defense:
        return self.fit("vanilla", **design(self))

    def _resolve(self, name: str, entry: Any) -> Any:
        """Also fix any secret that came from the system's entropy, so that figures repeat."""
        built = super()._resolve(name, entry)
        return repeatable(built) if isinstance(built, Defense) else built

    @cached_property
    def _defenses(self) -> dict[str, Any]:
        return paper_defenses(self)

    @cached_property
    def _attacks(self) -> dict[str, Any]:
        preset, ball = self.preset, Linf(self.preset.radius)
        steps = {"steps": 10, "step_size": preset.step_size}
        search = {"steps": preset.penalty_steps, "searches": preset.penalty_searches}
        search["initial_constant"] = preset.penalty_constant
        probes = {"initial_probes": preset.hsja_probes, "memory": preset.hsja_memory}
        return {
            "fgsm": (attacks.FGSM(), Linf(preset.fgsm_radius)),
            "bim": (attacks.BIM(**steps), ball),
            "pgd": (attacks.PGD(**steps, start_radius=0.031), ball),
            "mim": (attacks.MIM(**steps), ball),
            "cw": (attacks.CW(**search), L2()),
            "ead": (attacks.EAD(**search, abort_early=False, beta=0.01), L2()),
            "hsja": (attacks.HopSkipJump(queries=preset.queries, **probes), ball),
            "rays": (attacks.RayS(queries=preset.queries), ball),
        }

    @cached_property
    def _newer_attacks(self) -> dict[str, Any]:
        (mim, ball), queries = self._attacks["mim"], self.preset.queries
        return {
            "bsr": (attacks.BSR(base=mim, copies=self.preset.bsr_copies), ball),
            "past-gates": (attacks.PastGates(), ball),
            "past-gates-retried": (attacks.Cascade(_RETRIES), ball),
            "adba": (attacks.ADBA(queries=queries), ball),
            "drift": (attacks.Drift(queries=queries), ball),
            "far-side": (attacks.FarSide(queries=queries), ball),
            "blinded": (attacks.Blinded(queries=queries), ball),
        }

    @property
    def defenses(self) -> dict[str, Any]:
        """The paper's twenty rows and the randomised BUZZ, by name."""
        return dict(self._defenses)

    @property
    def attacks(self) -> dict[str, Any]:
        """The paper's eight attacks by name, each as `(attack, threat)`."""
        return dict(self._attacks)

    @property
    def newer_attacks(self) -> dict[str, Any]:
        """The attacks that came after the paper, in the same form.

        BSR transfers, and ADBA asks for labels. So do `drift`, `far-side` and `blinded`, which are
        made for defenses that are random, that abstain, and that remember queries. A ranking
        gives `far-side` the attacker's own copy of each defense as its surrogate. Only the
        attacker with such a copy runs `past-gates`. In `past-gates-retried` they submit all their
        examples of an image, and if none succeeds they search up to three more times.
        """
        return dict(self._newer_attacks)

    def defense(self, entry: Any, name: str = "defense") -> Defense:
        """Build one row, training whatever it needs.

        Args:
            entry: Anything that `rank_defenses` takes as a defense, such as `"buzz-4"`.
            name: For its stages.

        Returns:
            The defense. BUZZ's secrets follow from the study's seed, so such a row can be measured
            but not saved. To deploy BUZZ, use `defenses.train_buzz`.
        """
        (entry,) = choose("defense", {name: entry}, self._defenses, self._open, variant).values()
        return self._build(entry, lambda: self._as_defense(name, self._resolve(name, entry)))

    def _as_defense(self, name: str, built: Any) -> Defense:
        """Put a transform, a detector or a method in front of the victim. A model stands alone."""
        if isinstance(built, Transform):
            return Preprocess(built, self.victim)
        if isinstance(built, detectors.Method):
            built = self._fitted(name, built)
        if isinstance(built, Detector):
            calibration = self.held_out.pixels[: len(self.held_out) // 4]
            guard = Guard.calibrated(self.victim, built, calibration, self.preset.false_alarms)
            margins = predict(guard, self.test.pixels[:200]).margins
            self._check_alarms(name, proportion(~(margins[:, -1] >= 0)))
            return guard
        return as_defense(built)

    def _fitted(self, name: str, method: detectors.Method) -> Detector:
        """Fit a method to FGSM and PGD examples of the held-out images that do not calibrate it.

        Each image gets only one of the attacks, so that none is in both parts of `fit`'s split.
        """
        images = self.held_out[len(self.held_out) // 4 :]
        pairs = (
            (attacks.FGSM(), Linf(self.preset.fgsm_radius)),
            (attacks.PGD(steps=10), Linf(self.preset.radius)),
        )
        parts = []
        for number, (attack, threat) in enumerate(pairs):
            half = images[number::2]
            stage = f"examples-fitting-{number}"
            parts.append(
                self.cached(
                    stage,
                    detectors.make_triples,
                    attack,
                    self.victim,
                    half.pixels,
                    half.labels,
                    threat,
                    seed=self.seed,
                )
            )
        found = jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
        return self.cached(
            f"detector-{name}",
            detectors.fit,
            method,
            found.clean,
            found.adversarial,
            noisy=found.noisy,
            seed=self.seed,
        )
