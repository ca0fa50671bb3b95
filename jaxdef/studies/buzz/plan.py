"""A BUZZ study's stages, and roughly how long each takes on this device."""

from collections.abc import Iterator

from jaxdef.data import Dataset
from jaxdef.defenses.buzz import SIZES
from jaxdef.studies.buzz.lineup import split_training_images
from jaxdef.studies.buzz.presets import Preset
from jaxdef.studies.buzz.protocol import POOL_FACTOR, SIGN_ATTACKS, Transfer, transfer_attacks
from jaxdef.studies.buzz.study import Selection
from jaxdef.studies.planning import COMPILATION, GRADIENT, TRAINING_STEP, Stage, forward_seconds
from jaxdef.training.recipe import Recipe

_BART_TRANSFORM_PER_CHANNEL = 7e-5  # Seconds.


class _Planner:
    def __init__(self, data: Dataset, preset: Preset, selection: Selection) -> None:
        self.preset, self.selection, self.channels = preset, selection, data.image_shape[-1]
        self.train_images = len(split_training_images(data, preset)[0])
        self.test_images = len(data.test[: preset.test_images])
        self.main, self.second, self.substitute = (
            forward_seconds(arch, data.image_shape, data.num_classes)
            for arch in (preset.arch, preset.second_arch, preset.substitute_arch)
        )

    def _training(self, name: str, recipe: Recipe, forward: float, extra: float = 0) -> Stage:
        per_image = TRAINING_STEP * forward + extra
        return f"train-{name}", recipe.epochs * self.train_images * per_image

    def _members(self, count: int, prefix: str = "") -> tuple[list[Stage], float]:
        fixed_cost = self.preset.arch.endswith("-cnn")
        costs = {x: self.main * (1.3 if fixed_cost else (x / 32) ** 2) for x in SIZES[count]}
        recipe = self.preset.member_recipe
        stages = [self._training(f"{prefix}member-{x}", recipe, cost) for x, cost in costs.items()]
        return stages, sum(costs.values())

    def _defense(self, name: str) -> tuple[list[Stage], float]:
        """The stages that build a defense, and the seconds that one query then takes."""
        preset, main, robust = self.preset, self.main, self.preset.robust_recipe
        second = self._training("second", robust, self.second)
        transform = _BART_TRANSFORM_PER_CHANNEL * self.channels
        match name.split("-"):
            case ["buzz", count, *_]:
                return self._members(8 if count == "random" else int(count))
            case ["liu"]:
                return [second], main + self.second
            case ["adp"]:
                return [self._training(name, preset.recipe, 3 * main)], 3 * main
            case ["madry"]:
                attack = preset.madry_steps * GRADIENT * main
                return [self._training(name, robust, main, attack)], main
            case ["tramer"]:
                attack = GRADIENT * (2 * main + self.second) / 3
                return [second, self._training(name, robust, 2 * main, attack)], main
            case ["muldef", count]:
                grown = {n: main * (1 + 0.15 * (n - 1)) for n in range(2, int(count) + 1)}
                stages = [self._training(f"muldef-{n}", robust, x) for n, x in grown.items()]
                return stages, int(count) * main
            case ["bart", count]:
                training = self._training("bart", preset.recipe, main, 4.5 * transform)
                return [training], main + int(count) * transform
            case ["odds"]:
                query = (preset.odds_draws + 2) * main
                return [("train-odds", preset.held_out * query)], query
        return [], main

    def _crafting(self, how: Transfer, forward: float) -> float:
        steps = getattr(how.attack, "steps", 1) * getattr(how.attack, "searches", 1)
        return how.images * steps * GRADIENT * forward

    def _attacks(self, threat_model: str, name: str, query: float) -> Iterator[Stage]:
        preset, attacks, source = self.preset, set(self.selection.attacks), self.substitute
        if threat_model == "boundary":
            for attack in sorted(attacks & {"hsja", "rays"}):
                yield f"{attack}-{name}", preset.boundary_images * preset.queries * query
            return
        if threat_model == "adaptive":
            own, source = self._members(preset.own_members, "own-")
            attacks &= set(SIGN_ATTACKS)
            yield from own
        elif threat_model == "pure":
            yield self._training("pure-substitute", preset.pure_recipe, source)
        hows = transfer_attacks(preset, attacks)
        seconds = sum(how.images for how in hows.values()) * query
        if threat_model == "mixed":
            seeds = min(preset.seed_images or self.train_images, self.train_images)
            seen = seeds * (2**preset.rounds - 1) * preset.round_recipe.epochs
            asked = seeds * 2 ** (preset.rounds - 1) * (query + GRADIENT * source)
            yield f"substitute-{name}", seen * TRAINING_STEP * source + asked
            seconds += sum(self._crafting(how, source) for how in hows.values())
        else:
            for attack, how in hows.items():
                yield f"{threat_model}-examples-{attack}", POOL_FACTOR * self._crafting(how, source)
        yield f"{threat_model}-{name}", seconds

    def stages(self) -> Iterator[Stage]:
        yield self._training("vanilla", self.preset.recipe, self.main)
        yield "clean-vanilla", self.test_images * self.main
        for name in self.selection.defenses:
            building, query = self._defense(name)
            yield from building
            yield f"clean-{name}", self.test_images * query
            for threat_model in self.selection.threat_models_for(name):
                yield from self._attacks(threat_model, name, query)
        for name in self.selection.mapped():
            yield f"zones-{name}", self.preset.zone_points**2 * self._defense(name)[1]


def plan(data: Dataset, preset: Preset, selection: Selection) -> dict[str, float]:
    """Seconds for each stage, in the order of the run."""
    return {name: x + COMPILATION for name, x in _Planner(data, preset, selection).stages()}
