"""The sizes and budgets of a BUZZ study: the presets `quick`, `cpu`, `gpu` and `paper`."""

import dataclasses

from jaxdef.core.errors import InputError
from jaxdef.core.precision import TrainingPrecision, check_precision
from jaxdef.core.threats import Linf
from jaxdef.defenses.buzz import SIZES
from jaxdef.defenses.guarded_anchor import DOUBT, FALSE_ALARMS, check_shares
from jaxdef.studies.presets import check_preset
from jaxdef.training.recipe import Recipe

_MEMBER_START = Recipe.fast(6, learning_rate=0.08)


@dataclasses.dataclass(frozen=True)
class Preset:
    """The settings of a BUZZ study. `--set` and `BuzzStudy`'s keywords change any of them.

    Attributes:
        arch: The architecture of the victim and of every defense's networks.
        second_arch: Liu's other network, which is also a source for Tramèr's training.
        substitute_arch: The pure and the mixed attacker's substitute.
        train_images: Use only this many of the training images; None for all.
        held_out: Images that no network sees, which fit and calibrate detectors.
        test_images: Use only this many of the test images; None for all.
        recipe: Trains the victim, ADP, BaRT and users' entries, or with `fine_tune` the start.
        member_recipe: Trains BUZZ's members.
        robust_recipe: Trains Madry, Tramèr, MulDef's later members and Liu's second network.
        anchor_arch: The architecture of `guarded-anchor`'s anchor. With None, it is `arch`.
        anchor_recipe: Trains the networks of `guarded-anchor`, always from scratch.
        anchor_alarms: The share of clean images that its detectors may reject.
        anchor_doubt: The share of clean images on which its anchor is too unsure to answer.
        madry_steps: The steps of PGD in Madry's training.
        odds_draws: The noisy copies of each image in the Odds are Odd test.
        pure_recipe: Trains the pure attacker's substitute.
        seed_images: The training images that the mixed attacker has (Algorithm 1's X₀).
        round_recipe: Trains the mixed attacker's substitute in each round.
        own_members: The members of the `own-copy` attacker's BUZZ, and the most of their MulDef.
        sign_images: Correctly classified images that FGSM, BIM, PGD and MIM attack.
        penalty_images: Likewise for C&W, EAD and other attacks that minimise the distance.
        penalty_steps: The steps of C&W and EAD for each value of their constant.
        penalty_searches: The values of that constant that their binary search tries.
        penalty_constant: Its first value.
        boundary_images: Correctly classified images that query attacks get.
        queries: A query attack's budget for each image.
        hsja_probes: HopSkipJump's probes for its first gradient estimate.
        hsja_memory: The weight of its earlier estimates, which helps when queries are few.
        fgsm_radius: FGSM's radius, in L∞.
        step_size: The step of BIM, PGD and MIM.
        radius: The L∞ radius of the iterative and the query attacks.
        training_radius: The L∞ radius that Madry, Tramèr and MulDef train at.
        rounds: How many times the mixed attacker fits the substitute. With `refine`, the most.
        jacobian_step: Algorithm 1's λ. The paper adds 0.1. The authors' code subtracts it, which
            is the far stronger attack. With `refine`, it is the longest step.
        odds_false_alarms: The share of clean images that Odds are Odd rejects. The default is the
            rate that the paper's clean accuracies imply.
        zone_points: The points along each side of a buffer-zone map.
        false_alarms: The share of clean images that a detector rejects, if entered as a defense.
        white_box_images: Correctly classified images that `white-box` attacks get.
        largest_member: The side of the largest member's images. The members' sides keep the
            paper's order and spacing, and run from 32 to this.
        bsr_copies: The transformed copies of an image in each step of BSR.
        fine_tune: Start the rows' networks from one that `recipe` trains, and not from scratch.
            Vanilla, ADP and BaRT then take `member_recipe`, and Liu's second network `recipe`.
        member_start_recipe: With `fine_tune`, trains the members' start further, behind a secret
            that no member has.
        refine: The mixed attacker starts from the pure one's substitute, takes new points in each
            round, and stops once transfer to held-out images no longer improves. Without it, they
            follow the paper's Algorithm 1, which starts from scratch and doubles the data.
        round_images: With `refine`, the training images that give each round's points.
        check_images: With `refine`, the held-out images that each round's transfer is tried on.
        own_draws: The draws of a random copy that the `own-copy` attacker averages gradients over.
        craft_precision: The precision in which examples are made on the attacker's own models.
    """

    arch: str
    second_arch: str
    substitute_arch: str
    train_images: int | None
    held_out: int
    test_images: int | None
    recipe: Recipe
    member_recipe: Recipe
    robust_recipe: Recipe
    anchor_recipe: Recipe
    madry_steps: int
    odds_draws: int

    pure_recipe: Recipe
    seed_images: int | None
    round_recipe: Recipe
    own_members: int
    check_images: int

    sign_images: int
    penalty_images: int
    penalty_steps: int
    penalty_searches: int
    penalty_constant: float
    boundary_images: int
    queries: int
    hsja_probes: int
    hsja_memory: float

    fgsm_radius: float
    step_size: float
    radius: float
    training_radius: float
    rounds: int = 4
    jacobian_step: float = -0.1
    odds_false_alarms: float = 0.2
    zone_points: int = 61
    false_alarms: float = 0.05
    white_box_images: int = 200
    largest_member: int = 104
    bsr_copies: int = 5
    fine_tune: bool = False
    member_start_recipe: Recipe = _MEMBER_START
    refine: bool = True
    round_images: int = 8000
    own_draws: int = 4
    anchor_alarms: float = FALSE_ALARMS
    anchor_doubt: float = DOUBT
    anchor_arch: str | None = None
    craft_precision: TrainingPrecision = "float32"

    def side(self, papers_size: int) -> int:
        """The side of the member that has `papers_size` in the paper."""
        first, last = SIZES[2]
        return first + (papers_size - first) * (self.largest_member - first) // (last - first)

    def __post_init__(self) -> None:
        check_preset(self, signed=["jacobian_step"])
        for radius in (self.fgsm_radius, self.radius, self.training_radius):
            Linf(radius)
        if len({*map(self.side, SIZES[8])}) < 8 or self.largest_member < SIZES[1][0]:
            raise InputError(
                f"largest_member is {self.largest_member}; eight different sizes need 41 or more"
            )
        check_shares(self.anchor_alarms, self.anchor_doubt)
        check_precision(self.craft_precision, TrainingPrecision)
        if self.own_members not in SIZES:
            raise InputError(f"own_members is {self.own_members}; it must be 1, 2, 4 or 8")
        if max(self.false_alarms, self.odds_false_alarms, self.hsja_memory) >= 1:
            raise InputError("the false alarms and hsja_memory are shares; keep them below 1")


def _quick(gray: bool) -> Preset:
    """Shows that everything runs. Its figures mean little."""
    recipe = Recipe(epochs=2, learning_rate=0.03, weight_decay=0.5)
    return Preset(
        arch="small-cnn",
        second_arch="medium-cnn",
        substitute_arch="small-cnn",
        train_images=2000,
        held_out=300,
        test_images=300,
        recipe=recipe,
        member_recipe=recipe,
        robust_recipe=recipe.replace(epochs=1),
        anchor_recipe=recipe,
        madry_steps=2,
        odds_draws=4,
        pure_recipe=recipe,
        seed_images=200,
        round_recipe=recipe.replace(epochs=1),
        own_members=2,
        check_images=64,
        sign_images=32,
        white_box_images=32,
        penalty_images=8,
        penalty_steps=10,
        penalty_searches=2,
        penalty_constant=0.1,
        boundary_images=8,
        queries=150,
        hsja_probes=30,
        hsja_memory=0.8,
        fgsm_radius=0.15 if gray else 0.05,
        step_size=0.015 if gray else 0.005,
        radius=0.1 if gray else 0.05,
        training_radius=0.1 if gray else 8 / 255,
    )


def _cpu(gray: bool) -> Preset:
    """All of the data, with small networks and short training."""
    plain = Recipe(epochs=3, batch_size=128, learning_rate=0.02, weight_decay=0.15)
    recipe = Recipe.fast(3, shift=0, flip=False) if gray else Recipe.fast(10)
    own = recipe if gray else Recipe.fast(2, learning_rate=0.04)
    return dataclasses.replace(
        _quick(gray),
        arch="fast-cnn-narrow" if gray else "fast-cnn",
        substitute_arch="small-cnn" if gray else "fast-cnn-narrow",
        largest_member=56 if gray else 50,
        train_images=None,
        held_out=2000,
        test_images=None if gray else 2500,
        recipe=recipe,
        member_recipe=own,
        robust_recipe=own,
        fine_tune=not gray,
        anchor_recipe=recipe if gray else Recipe.fast(8),
        madry_steps=5,
        odds_draws=16 if gray else 8,
        pure_recipe=plain if gray else Recipe.fast(10),
        seed_images=None,
        # On held-out gray images, refining transferred worse than two rounds of Algorithm 1.
        refine=not gray,
        rounds=2 if gray else 8,
        round_recipe=(
            plain.replace(epochs=1, weight_decay=0.5)
            if gray
            else Recipe.fast(1, learning_rate=0.03)
        ),
        own_members=4,
        check_images=1000,
        sign_images=500,
        white_box_images=200,
        penalty_images=50,
        penalty_steps=50,
        penalty_searches=4,
        boundary_images=50,
        queries=5000 if gray else 1000,
    )


def _gpu(gray: bool) -> Preset:
    """`cpu`, but with an anchor that takes a GPU minutes to train, and a CPU hours."""
    preset = _cpu(gray)
    longer = {"epochs": 30, "batch_size": 512, "learning_rate": 0.06, "precision": "bfloat16"}
    return dataclasses.replace(
        preset,
        anchor_arch="resnet18",
        anchor_recipe=preset.anchor_recipe.replace(**longer, shift=0 if gray else 4),
        anchor_doubt=0.2,
        craft_precision="tensorfloat32",
    )


def _paper(gray: bool) -> Preset:
    """The paper's networks and budgets, which need an accelerator."""
    recipe = Recipe(100, 32, "sgd", 0.01, "steps", weight_decay=2e-4, shift=4, flip=True)
    return dataclasses.replace(
        _cpu(gray),
        arch="vgg16" if gray else "resnet56-v2",
        second_arch="resnet56-v2" if gray else "vgg16",
        substitute_arch="substitute",
        test_images=None,
        recipe=recipe,
        member_recipe=recipe,
        robust_recipe=recipe,
        fine_tune=False,
        anchor_recipe=recipe,
        madry_steps=10,
        odds_draws=256,
        pure_recipe=Recipe(100, 64, "adam", 1e-4, "constant"),
        refine=False,
        rounds=4,
        round_recipe=Recipe(10, 128, "adam", 1e-4, "constant"),
        own_members=8,
        sign_images=1000,
        penalty_images=1000,
        penalty_steps=1000,
        penalty_searches=9,
        penalty_constant=1e-3,
        boundary_images=100,
        queries=10_000,
        hsja_probes=100,
        hsja_memory=0.0,
        largest_member=104,
        bsr_copies=20,
    )


PRESETS = {"quick": _quick, "cpu": _cpu, "gpu": _gpu, "paper": _paper}


def preset_for(name: str, image_shape: tuple[int, ...]) -> Preset:
    """Gray images take the paper's Fashion-MNIST settings, and colour images its CIFAR-10 ones."""
    return PRESETS[name](image_shape[-1] == 1)
