"""A detection study's stages, in groups, and roughly how long each takes on this device."""

from collections.abc import Iterator

from jaxdef.data import Dataset
from jaxdef.studies.detection.presets import Preset
from jaxdef.studies.detection.selection import Selection
from jaxdef.studies.detection.zoo import THREAT_MODELS, attacks_in, designs
from jaxdef.studies.planning import COMPILATION, GRADIENT, TRAINING_STEP, Stage, forward_seconds
from jaxdef.studies.splits import hold_out

# A VAE's pass, in passes of `small-wrn`; and Mahalanobis' passes while tuning and afterwards.
_VAE, _TUNING_PASSES, _TUNED_PASSES = 2.0, 25, 8
_SECONDS_A_HEAD_STEP = 0.002


class _Planner:
    def __init__(self, data: Dataset, preset: Preset, selection: Selection, vaes: bool) -> None:
        self.data, self.preset, self.selection, self.has_vaes = data, preset, selection, vaes
        self.train = len(hold_out(data, preset.held_out, preset.train_images)[0])
        self.side = min(self.train, preset.side_images or self.train)
        self.sources = {
            "held-out": 0.8 * preset.held_out,
            "test": len(data.test[: preset.test_images]),
        }
        self.costs = {name: self.forward(x.arch) for name, x in designs(preset).items()}
        self.vae = _VAE * self.forward("small-wrn")

    def forward(self, arch: str) -> float:
        return forward_seconds(arch, self.data.image_shape, self.data.num_classes)

    def _network(self, name: str) -> Stage:
        passes = TRAINING_STEP + name.startswith("at-") * GRADIENT * self.preset.robust_steps
        epochs = designs(self.preset)[name].recipe.epochs
        return f"train-{name}", epochs * self.train * passes * self.costs[name]

    def _examples(self, split: str, setting: str) -> Iterator[Stage]:
        attacks = attacks_in(setting, self.selection.attacks)
        steps = sum(getattr(self.preset.attacks()[x][0], "steps", 1) for x in attacks)
        names = [name for names in THREAT_MODELS[setting] for name in names]
        yield from map(self._network, names)
        forward = sum(self.costs[name] for name in names)
        yield f"examples-{split}-{setting}", self.sources[split] * steps * GRADIENT * forward

    def _needs(self, subject: str) -> tuple[list[Stage], float]:
        """What a detector trains first, and the seconds for its features of one image."""
        preset, parts, stages = self.preset, subject.split("-"), []
        forward = self.costs["victim"]
        if "online" in parts or "sid" in parts:
            stages.append(self._network(name := "dual" if "sid" in parts else "extractor"))
            forward = self.costs[name]
        for name in {"supervised", "simclr", "mae"} & set(parts):
            forward = self.forward(getattr(preset, f"{name}_arch"))
            recipe = preset.mae_recipe if name == "mae" else preset.side_recipe
            seen = recipe.epochs * self.side * (1 + (name == "simclr"))
            stages.append((f"train-{name}", seen * TRAINING_STEP * forward))
        if parts[0] == "cd":
            step = TRAINING_STEP * (self.vae + self.forward(preset.cd_arch))
            stages.append(("train-cd-vae", 3 * preset.cd_recipe.epochs * self.side * step))
        for domain, users in (("pixel", "prd"), ("amplitude", "amp joint"), ("phase", "pha joint")):
            if set(users.split()) & set(parts) and not self.has_vaes:
                seen = preset.vae_recipe.epochs * self.train
                stages.append((f"train-vae-{domain}", seen * TRAINING_STEP * self.vae))
        return stages, forward + self.vae / 2 * (parts[0] in ("prd", "frd", "cd"))

    def _comparison(self, bank: str, subjects: tuple[str, ...]) -> Iterator[Stage]:
        needs, attacks = [self._needs(subject) for subject in subjects], len(self.selection.attacks)
        yield from (stage for stages, _ in needs for stage in stages)
        image, tuned = sum(x for _, x in needs), ("mahalanobis" in subjects) * self.costs["victim"]
        held, recipe = self.sources["held-out"], self.preset.head_recipe
        yield f"features-{bank}-held-out", 1.5 * attacks * held * (image + _TUNING_PASSES * tuned)
        steps = recipe.epochs * 2 * held / recipe.batch_size
        yield f"detectors-{bank}", len(subjects) * attacks * 5 * steps * _SECONDS_A_HEAD_STEP
        images = attacks * len(self.selection.threat_models) * self.sources["test"] * 0.8
        yield f"features-{bank}-test", images * (image + _TUNED_PASSES * tuned)

    def _analyses(self) -> Iterator[Stage]:
        preset, victim, wanted = self.preset, self.costs["victim"], set(self.selection.analyses)
        if "real-attacks" in wanted:
            yield from map(self._network, ("nt-first", "nt-second"))
            surrogate = GRADIENT * self.costs["nt-second"]
            yield (
                "examples-taig",
                preset.real_images * preset.taig.steps * preset.taig.segments * surrogate,
            )
            flow = self.vae * preset.flow_steps * preset.flow_width / 128
            yield (
                "train-flow",
                preset.flow_recipe.epochs * self.side * (2 * surrogate + TRAINING_STEP * flow),
            )
            yield "examples-cg", preset.real_images * preset.queries * (victim + flow)
        if "patches" in wanted:
            yield "patches", len(self.selection.threat_models) * preset.patch_images * 192 * victim
        if wanted & {"strengths", "transfers"}:
            gradients = 4 * self.sources["held-out"] * preset.pgd_linf.steps
            yield "examples-strengths", gradients * GRADIENT * victim
        if wanted & {"layers", "strengths", "transfers", "umap"}:
            yield from self._comparison("ablations", ("frd-base-pha", "frd-online-amp"))

    def stages(self) -> Iterator[Stage]:
        yield from self._examples("held-out", "white-box")
        for setting in self.selection.threat_models:
            yield from self._examples("test", setting)
        yield from self._comparison("main", self.selection.detectors)
        for name, subjects in self.selection.variants.items():
            yield from self._comparison(name, subjects)
        yield from self._analyses()


def plan(
    data: Dataset, preset: Preset, selection: Selection, *, has_vaes: bool
) -> dict[str, float]:
    """Seconds for each stage, in the order of the run."""
    return {
        name: x + COMPILATION for name, x in _Planner(data, preset, selection, has_vaes).stages()
    }
