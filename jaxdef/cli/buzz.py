"""`jaxdef buzz`: the study of the BUZZ paper, which ranks defenses."""

import dataclasses

from jaxdef.cli.cluster import join_cluster
from jaxdef.cli.flags import DataFlags, DeviceFlags, RunFlags
from jaxdef.cli.studies import PresetFlags, VictimFlags, open_study, run_in


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankingFlags:
    """Which defenses are ranked, and against what. Their secrets follow from --seed."""

    # By default all: vanilla buzz-1 buzz-2 buzz-4 buzz-8 buzz-random liu adp xie madry tramer odds
    # vanillat-P muldef-N bart-N. Loosen a vote as in buzz-8-needs-6, or add an adversarially
    # trained member as in anchored-buzz-2. guarded-anchor is the defense of jaxdef protect. Your
    # own is a checkpoint, or file.py:function that returns a model, a detector, a transform, or
    # something to train.
    defenses: tuple[str, ...] = ()
    # By default paper, which is fgsm bim pgd mim cw ead hsja rays, and newer, which is bsr, adba,
    # and drift, far-side, past-gates, past-gates-retried and blinded where they suit the defense.
    # Or any attack's name, or file.py:function that returns an attack, a threat, or both.
    attacks: tuple[str, ...] = ()
    # By default all: pure mixed boundary score-based own-copy. Or white-box, or a model to transfer
    # examples from.
    threat_models: tuple[str, ...] = ()


def buzz(
    data: DataFlags,
    preset: PresetFlags,
    study: RankingFlags,
    model: VictimFlags,
    run: RunFlags,
    device: DeviceFlags,
) -> None:
    """Rank the BUZZ paper's defenses by δ under transfer and query attacks."""
    if device.distributed:
        join_cluster()

    from jaxdef.studies import BuzzStudy
    from jaxdef.studies.buzz.ranking import Ranking

    opened = open_study(BuzzStudy, data, preset, model, run, device)
    ranking = Ranking(
        opened, study.defenses or None, study.attacks or None, study.threat_models or None
    )
    if preset.dry_run:
        print(ranking.plan())
    else:
        run_in(run.out, "buzz", opened, ranking.run)
