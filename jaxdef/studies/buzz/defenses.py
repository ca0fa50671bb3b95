"""The BUZZ paper's defenses, as `FromStudy` entries. Rows that use the same network share it.

Each builder takes all of its seeds and secrets from `study.seed`. So on the attacker's study, which
has another seed, it builds the attacker's own copy of the row.
"""

import contextlib
from functools import cache, partial
from typing import Any

import numpy as np

from jaxdef import defenses
from jaxdef.core.defense import Defense
from jaxdef.core.threats import Linf
from jaxdef.defenses import Barrage, Guard, Preprocess, SecretTransform, Threshold, Vote
from jaxdef.defenses.buzz import SIZES, train_member
from jaxdef.defenses.muldef import train_next_member
from jaxdef.models.pretrained import Pretrained
from jaxdef.studies.buzz.attacker import TwoSidedStudy
from jaxdef.studies.buzz.guarded_anchor import guarded_anchor
from jaxdef.studies.entries import FromStudy
from jaxdef.studies.placeholders import PlaceholderNetwork
from jaxdef.studies.stage import Passes, Stage
from jaxdef.studies.study import Study
from jaxdef.training.loop import finish
from jaxdef.training.pretraining import pretrain
from jaxdef.training.recipe import Recipe
from jaxdef.training.supervised import Supervised

# Added to the seed for these networks. A member's offset is its size, which is below both.
_ANCHOR_SEED, _MEMBER_START_SEED = 200, 500_009


def design(study: Study, recipe: Recipe | None = None) -> dict[str, Any]:
    """The `arch` and `recipe` that a row's network trains with.

    If the preset fine-tunes, `arch` is a pretrained start that all rows share.
    """
    preset = study.preset
    if not preset.fine_tune:
        return {"arch": preset.arch, "recipe": recipe or preset.recipe}
    return {"arch": study.fit("start", pretrain), "recipe": recipe or preset.member_recipe}


def substitute_start(study: TwoSidedStudy) -> Pretrained:
    """The weights of the pure attacker's substitute, which learns from the true labels."""
    arch, recipe = study.preset.substitute_arch, study.preset.pure_recipe
    return study._attacker().fit("substitute", pretrain, arch=arch, recipe=recipe)


def pure_substitute(study: TwoSidedStudy) -> Defense:
    """The pure attacker's model."""
    start = substitute_start(study)
    if isinstance(start, PlaceholderNetwork):
        return start
    return finish(Supervised(start), start.variables)


def _secret(study: Study, size: int, seed: int) -> SecretTransform:
    """A secret transform drawn from the recorded seed, and marked so that it cannot be saved."""
    return SecretTransform.draw(study.data.image_shape, size, seed=seed).replace(_from_study=True)


def _member_design(study: Study) -> dict[str, Any]:
    """The `arch` and `recipe` of BUZZ's members.

    Learning to classify behind a secret takes more epochs than each member can have. So if the
    preset fine-tunes, the start first trains further, behind a secret that no member has.
    """
    found = design(study, study.preset.member_recipe)
    if not study.preset.fine_tune:
        return found
    seed = study.seed + _MEMBER_START_SEED
    secret = _secret(study, SIZES[1][0], seed)
    options = {"transform": secret, "recipe": study.preset.member_start_recipe, "seed": seed}
    return found | {"arch": study.fit("member-start", pretrain, arch=found["arch"], **options)}


def buzz(count: int, study: Study, **vote: int) -> Vote:
    """BUZZ with `count` members. `vote` holds options for `Vote`, such as `threshold`."""
    options = _member_design(study)
    members = [
        study.fit(
            f"member-{size}",
            train_member,
            secret=_secret(study, study.preset.side(size), study.seed),
            seed=study.seed + size,
            **options,
        )
        for size in SIZES[count]
    ]
    return Vote(members, **vote)


def anchor(study: Study, radius: float) -> Defense:
    """A network trained on two steps of PGD within `radius`, for anchored BUZZ."""
    options = {"threat": Linf(radius), "steps": 2, "seed": study.seed + _ANCHOR_SEED}
    return study.fit(f"anchor-{radius:g}", defenses.train_madry, **options, **design(study))


def anchored_buzz(count: int, study: Study) -> Vote:
    """BUZZ with an adversarially trained network in its unanimous vote; not in the paper.

    That network trains at the study's largest radius, which did best on held-out images.
    """
    return Vote([anchor(study, study.preset.fgsm_radius), *buzz(count, study).members])


def _robust(study: Study) -> dict[str, Any]:
    """The training options that Madry, Tramèr and MulDef share."""
    preset = study.preset
    return {"threat": Linf(preset.training_radius), **design(study, preset.robust_recipe)}


def _two_networks(study: TwoSidedStudy) -> tuple[Defense, Defense]:
    """The victim and a network of another architecture: Liu's voters, and Tramèr's sources."""
    if study._is_attacker:  # The attacker has such a network already.
        return study.victim, pure_substitute(study)
    preset = study.preset
    recipe = preset.recipe if preset.fine_tune else preset.robust_recipe
    return study.victim, study.fit(
        "second", arch=preset.second_arch, recipe=recipe, seed=study.seed + 1
    )


def _adp(study: Study) -> Defense:
    most = study.data.num_classes - 1  # Each member needs a wrong class of its own.
    members = {"members": most} if most < 3 else {}
    return study.fit("adp", defenses.train_adp, **members, **design(study))


def _madry(study: Study) -> Defense:
    steps = study.preset.madry_steps
    return study.fit("madry", defenses.train_madry, steps=steps, **_robust(study))


def _tramer(study: TwoSidedStudy) -> Defense:
    options = {"sources": _two_networks(study), "seed": study.seed + 2, **_robust(study)}
    return study.fit("tramer", defenses.train_tramer, **options)


def _muldef(count: int, study: Study) -> Defense:
    members = [study.victim]
    for number in range(2, count + 1):
        options = {"earlier": tuple(members), **_robust(study)}
        members.append(study.fit(f"muldef-{number}", train_next_member, **options))
    return defenses.RandomMember(members)


def _bart(count: int, study: Study) -> Defense:
    """BaRT with `count` transforms. One network, trained on up to ten, serves every count."""
    network: Defense = study.fit("bart", transform=Barrage(10, at_most=True), **design(study))
    return Preprocess(Barrage(count), network)


def _vanillat(confidence: float, study: Study) -> Defense:
    return Threshold(study.victim, confidence)


def _fit_odds(victim: Defense, images: np.ndarray, draws: int, alarms: float, seed: int) -> Guard:
    """Fit the Odds are Odd test to half of the images, and set its threshold on the others."""
    detector = defenses.OddsDetector.fit(victim, images[::2], draws=draws, seed=seed)
    return Guard.calibrated(victim, detector, images[1::2], alarms)


def _odds(study: Study) -> Defense:
    preset, victim, images = study.preset, study.victim, study.held_out.pixels
    settings = preset.odds_draws, preset.odds_false_alarms, study.seed
    untrained = PlaceholderNetwork(preset.arch, study.data.num_classes)
    stage = Stage(
        "train-odds",
        partial(_fit_odds, victim, images, *settings),
        cost=[Passes(victim, len(images) * (preset.odds_draws + 1))],
        placeholder=partial(_fit_odds, untrained, images[:8], *settings),
    )
    return study._perform(stage, remember=True)


# Rows named FAMILY-NUMBER, such as bart-4: the builder, the number's type, and its allowed range.
_FAMILIES: dict[str, Any] = {
    "vanillat": (_vanillat, float, lambda x: 0 <= x < 1),
    "muldef": (_muldef, int, lambda x: x >= 1),
    "bart": (_bart, int, lambda x: x >= 0),
}
_OTHER_VOTES = {
    f"buzz-{count}-needs-{votes}": FromStudy(partial(buzz, count, threshold=votes))
    for count in SIZES
    for votes in range(1, count + 1)
} | {f"anchored-buzz-{count}": FromStudy(partial(anchored_buzz, count)) for count in SIZES}
_OTHER_VOTES["guarded-anchor"] = FromStudy(guarded_anchor)


@cache
def variant(name: str) -> FromStudy | None:
    """Look up a row that is not chosen by default. One name always gives the same object."""
    family, _, text = name.partition("-")
    with contextlib.suppress(KeyError, ValueError):
        build, parse, allows = _FAMILIES[family]
        return FromStudy(partial(build, parse(text))) if allows(parse(text)) else None
    return _OTHER_VOTES.get(name)


def paper_defenses(study: Study) -> dict[str, Any]:
    """The paper's twenty rows, in its order, and the randomised BUZZ."""
    bart = (1, 4, 6, 8) if study.data.image_shape[-1] == 1 else (1, 4, 7, 10)
    xie = defenses.RandomResize(mirror=study.preset.recipe.flip)
    return {
        "vanilla": FromStudy(lambda study: study.victim),
        **{f"buzz-{count}": FromStudy(partial(buzz, count)) for count in SIZES},
        "liu": FromStudy(lambda study: Vote(_two_networks(study))),
        "adp": FromStudy(_adp),
        **{f"vanillat-{x}": FromStudy(partial(_vanillat, x)) for x in (0.7, 0.95, 0.99)},
        "xie": xie,
        "madry": FromStudy(_madry),
        "tramer": FromStudy(_tramer),
        **{f"muldef-{count}": FromStudy(partial(_muldef, count)) for count in (4, 8)},
        **{f"bart-{count}": FromStudy(partial(_bart, count)) for count in bart},
        # The guard holds the victim twice, and an image passes once for each draw and twice more.
        "odds": FromStudy(_odds, (study.preset.odds_draws + 2) / 2),
        "buzz-random": FromStudy(partial(buzz, 8, voters=4)),
    }
