"""Runs one attack on one chunk of images. This is where an evaluation calls the engine.

With no source models, every attack searches on the model itself. With sources, an attack makes its
examples on their ensemble, and the model only judges them. Four attacks are exceptions, and still
query the model: `PriorGuided` and `FarSide` follow the sources' gradient, `CGAttack` trains its
flow on them, and `Auto` ignores them.
"""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jaxdef.adapters.access import count_classes, counts_queries
from jaxdef.attacks import CGAttack, FarSide, PriorGuided
from jaxdef.attacks.cascade import members
from jaxdef.auto.run import OnVerdict
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.diagnostic import Diagnostic, RefusalError, enforce
from jaxdef.core.errors import InputError
from jaxdef.core.goals import Targeted
from jaxdef.data.rows import Rows
from jaxdef.data.sampling import unsorted
from jaxdef.diagnostics.blind_attack import check_gradient_is_usable
from jaxdef.diagnostics.corrections import NAIVE_SEARCHES
from jaxdef.engine.judge import judge_examples
from jaxdef.engine.solve import craft_examples, solve
from jaxdef.evaluation.attack_threat_pairs import Pair
from jaxdef.evaluation.models_and_data import ModelWithData
from jaxdef.search.compatibility import check_scores
from jaxdef.search.gradients import check_gradient
from jaxdef.search.judge import Judge
from jaxdef.search.outcome import Outcome
from jaxdef.search.problem import Problem
from jaxdef.search.reduced_precision import on_this_machine
from jaxdef.search.starts import Starts
from jaxdef.storage.cache.stages import Stages

# CG-Attack's flow is trained on at most this many training images.
_FLOW_IMAGES = 15_000


def _needs_flow(attack: Attack) -> bool:
    return isinstance(attack, CGAttack) and attack.flow is None


def _takes_surrogate(attack: Attack) -> bool:
    return isinstance(attack, FarSide | PriorGuided) and attack.surrogate is None


def _ensemble_of(models: list[Defense]) -> Defense:
    from jaxdef.defenses.ensemble import Ensemble  # Here, so that other runs start without Flax.

    return Ensemble(models)


def _attributed_to_sources(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return [found._within("About the sources") for found in diagnostics]


class Attacker:
    """What the attacker has against one model: any source models, and images to start from."""

    def __init__(self, inputs: ModelWithData, attacks: list[Attack]) -> None:
        """Refuse `attacks` that need sources if there are none, and sources that do not fit."""
        self._model, self._sources = inputs.model, inputs.sources
        self._image_shape = inputs.data.image_shape
        for attack in attacks:
            self._check_has_what_it_needs(attack)
        classes = len(inputs.outputs)
        for source in self._sources:
            theirs = count_classes(source.defense, self._image_shape)
            if theirs != classes:
                raise InputError(f"{source.name} has {theirs} classes and the model has {classes}")
        self._ensemble = _ensemble_of([x.defense for x in self._sources]) if self._sources else None
        if any(map(_needs_flow, attacks)):
            self._flow_images = unsorted(inputs.data.train)[:_FLOW_IMAGES]
        self._pool = pool = inputs.starts
        # Starts remember a model's answers for them, so the model and the sources each have theirs.
        self._starts = Starts(pool.pixels, pool.labels, self._image_shape, classes)
        self._starts_on_sources = Starts(pool.pixels, pool.labels, self._image_shape, classes)

    def _check_has_what_it_needs(self, attack: Attack) -> None:
        if self.transfers(attack) and any(x._chooses_attacks for x in members(attack)):
            raise InputError("auto and autoattack cannot transfer; list them outside the cascade")
        if _needs_flow(attack) and not self._sources:
            raise InputError("cg trains its flow on surrogates; name them with --sources")
        if isinstance(attack, PriorGuided) and _takes_surrogate(attack) and not self._sources:
            raise InputError("prior follows surrogates; name them with --sources")

    def transfers(self, attack: Attack) -> bool:
        """Whether the attack makes its examples on the sources, and never sees the model."""
        is_guided = isinstance(attack, CGAttack | FarSide | PriorGuided)
        return bool(self._sources) and not (is_guided or attack._chooses_attacks)

    def _searched_model(self, attack: Attack) -> Defense:
        if self._ensemble is not None and self.transfers(attack):
            return self._ensemble
        return self._model.defense

    def why_cannot_run(self, attack: Attack) -> Diagnostic | None:
        """The refusal, if the attack needs scores or gradients that a `BlackBox` does not give."""
        defense = self._searched_model(attack)
        try:
            check_scores(attack, defense)
            needs_gradient = any(x.traits().needs_gradient for x in members(attack))
            if needs_gradient and counts_queries(defense):
                check_gradient(defense, self._image_shape)
        except RefusalError as error:
            return error.diagnostic
        return None

    def with_trained_flow(self, pair: Pair, stages: Stages, seed: int) -> Pair:
        """Give a `CGAttack` that has no flow one, trained as a stage. Other pairs are unchanged."""
        if not _needs_flow(pair.attack):
            return pair
        from jaxdef.training.flow import train_flow

        data: Any = np.asarray(self._flow_images.pixels), self._flow_images.labels, pair.threat
        train = partial(train_flow, [x.defense for x in self._sources], *data, seed=seed)
        key = [source.identity for source in self._sources], data, seed
        flow = stages.cached("train-flow", key, train)
        return dataclasses.replace(pair, attack=pair.attack.replace(flow=flow))

    def attack(self, pair: Pair, judge: Judge, on_verdict: OnVerdict | None = None) -> Outcome:
        """Attack the judge's images, and return the model's verdicts on the examples.

        If side work follows the attack, `on_verdict` gets the outcome before that begins.
        """
        attack = pair.attack
        if self.transfers(attack):
            return self._transfer(pair, judge)
        # The surrogate is added only here, since the cache key identifies the sources already.
        if _takes_surrogate(attack):
            attack = attack.replace(surrogate=self._ensemble)
        return solve(Problem.prepare(judge, attack, pair.threat, self._starts), on_verdict)

    def _transfer(self, pair: Pair, judge: Judge) -> Outcome:
        on_sources = dataclasses.replace(judge, defense=self._searched_model(pair.attack))
        problem = Problem.prepare(on_sources, pair.attack, pair.threat, self._starts_on_sources)
        before = _attributed_to_sources(check_gradient_is_usable(problem))
        enforce(before, judge.settings.allow)
        examples, during = craft_examples(problem)
        outcome = judge_examples(judge, examples, pair.threat, random=judge.is_random)
        found = [*outcome.diagnostics, *before, *_attributed_to_sources(during)]
        modules, precision = problem.search_copy.describe(), problem.rounding.precision
        return outcome.replace(modules=modules, precision=precision)._diagnosed(found)

    def cache_key(self, pair: Pair, judge: Judge) -> dict[str, Any]:
        """Everything but code that the outcome of `attack(pair, judge)` depends on.

        A new setting that changes the search must be added here. The batch size is left out, since
        it changes no random draw.
        """
        settings, goals, pool = judge.settings, judge.goals, self._pool
        is_one_of_many = judge.total != len(judge.images)
        return {
            "models": [model.identity for model in (self._model, *self._sources)],
            "attack": pair.attack,
            "threat": pair.threat,
            "images": judge.images,
            "labels": np.asarray(goals.label),
            "targets": np.asarray(goals.target) if isinstance(goals, Targeted) else None,
            "first": judge.first,
            # `Auto` gives its weaker attackers a sample that is drawn from all the chunks.
            "total": judge.total if pair.attack._chooses_attacks and is_one_of_many else None,
            # Starts that are still in their files are not read to be hashed. They steer the
            # search, but decide no verdict.
            "starts": None if isinstance(pool.pixels, Rows) else (pool.pixels, pool.labels),
            "seed": settings.seed,
            "eight_bit": settings.eight_bit,
            "survive": settings.survive,
            "stop_early": settings.stop_early,
            "precision": on_this_machine(settings.precision),
            "naive": sorted(settings.allow & NAIVE_SEARCHES),
        }
