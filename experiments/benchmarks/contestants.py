"""Who can take part in which case."""

import importlib.util

from experiments.benchmarks.cases import Case
from experiments.benchmarks.models import ARCHITECTURES

# Each peer's module, and its attacks.
_PEERS = {
    "torchattacks": ("torchattacks", ("pgd", "apgd", "auto", "cw", "ead", "deepfool")),
    "foolbox": ("foolbox", ("pgd", "hsja", "cw", "ead", "deepfool")),
    "art": ("art", ("pgd", "apgd", "hsja", "cw", "ead", "deepfool")),
    "autoattack": ("autoattack", ("auto",)),
    "rays": ("RayS", ("rays",)),
    "rays_single": ("RayS_Single", ("rays",)),
}
_OURS = "jaxdef", "jaxdef-float32", "jaxdef-flax", "jaxdef-bridge"
# Each is a function in `tuning`.
_TUNINGS = "-tuned", "-autocast", "-compiled", "-compiled-autocast"
CONTESTANTS = *_OURS, *(x + variant for x in _PEERS for variant in ("", *_TUNINGS))


def is_installed(contestant: str) -> bool:
    library = contestant.partition("-")[0]
    return library == "jaxdef" or importlib.util.find_spec(_PEERS[library][0]) is not None


def can_run(contestant: str, model: str, case: Case) -> bool:
    if contestant == "jaxdef":
        return True
    if case.whole_command:
        return contestant == "torchattacks" or (contestant, case.attack) == ("autoattack", "auto")
    if contestant in _OURS:
        return contestant != "jaxdef-flax" or model in ARCHITECTURES
    return case.precision is None and case.attack in _PEERS[contestant.partition("-")[0]][1]


def usual_contestants(model: str, case: Case) -> list[str]:
    """Every installed peer as shipped, and the first tuned: in every way if all steps run."""
    peers = [peer for peer in _PEERS if is_installed(peer) and can_run(peer, model, case)]
    chosen = ["jaxdef", *peers, *(f"{peer}-tuned" for peer in peers[:1])]
    if not case.stop_early:
        chosen += [*(peer + x for peer in peers[:1] for x in _TUNINGS[1:]), "jaxdef-flax"]
    return [contestant for contestant in chosen if can_run(contestant, model, case)]
