"""Chooses the stand-ins that suit a watched module, and builds each one when it is first wanted.

inner       the inner networks alone, compiled, behind a fitted map from the image
views       the same, on each flip, crop or shuffle of the image that they are given
bpda        the compiled network at the inputs that the module gave it
fitted      the same, with a fitted convolution's derivative where the identity fits badly
iterates    the same, averaged over a purifier's iterates
mended      the whole module in PyTorch, with the tape's backward pass
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.bridge.calling import evaluating, on_worker_thread
from jaxdef.adapters.pytorch.graph import Shape
from jaxdef.adapters.pytorch.mending.bridges import MendedBridge, SharedDrawsBridge
from jaxdef.adapters.pytorch.mending.findings import findings_of
from jaxdef.adapters.pytorch.mending.fitted_network import ALIGNED, FittedNetwork, spread
from jaxdef.adapters.pytorch.mending.fitting import Fit, fit_convolution, resized
from jaxdef.adapters.pytorch.mending.inner_networks import inner_networks
from jaxdef.adapters.pytorch.mending.results import COSTLY, Finding, Inspection, Surrogate
from jaxdef.adapters.pytorch.mending.stand_ins import (
    AtGivenInputs,
    Member,
    MendedModel,
    NetworksAlone,
    OnRandomViews,
)
from jaxdef.adapters.pytorch.mending.tape import total_work
from jaxdef.adapters.pytorch.mending.watching import watch
from jaxdef.adapters.pytorch.model import TorchModel
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import as_arrays

# The most inputs of the network that a gradient is averaged over.
_MOST_COPIES = 4
# A guess at the number of a network's views, and the number that is drawn if they are random.
_VIEWS = 2
# A random module's views are measured under as many seeds as single calls of this cost pay for.
_COST_OF_DRAWS = 100
# The time of a forward pass and of a gradient in PyTorch, relative to a compiled gradient.
_FORWARD_COST, _GRADIENT_COST = 0.5, 1.3
# Fitting a warp takes about as long as this many operations of a network's forward pass.
_WARP_FLOPS = 1e9
# Below this cost, a module's own autograd needs little memory.
_CHEAP = 3


def _surrogate(
    name: str, sentence: str, cost: float, is_random: bool, build: Callable[[], Defense | None]
) -> Surrogate:
    return Surrogate(name, sentence, cost, is_random, functools.cache(lambda: as_arrays(build())))


def _alone(networks: list[FittedNetwork], is_random: bool, forward_cost: float) -> list[Surrogate]:
    """The stand-ins in which the module does not run."""
    usable = [x for x in networks if x.best.is_identity or x.network.given.shape[-1] <= 4]
    if not usable:
        return []

    def on_image() -> Defense:
        return NetworksAlone(tuple(x.alone() for x in usable))

    def on_views() -> Defense | None:
        draws = max(int(_COST_OF_DRAWS / forward_cost), 1) if is_random else 1
        measured = [x.on_views(most_draws=draws) for x in usable]
        if not any(measured):
            return None
        members = tuple(x or y.alone() for x, y in zip(measured, usable, strict=True))
        return OnRandomViews(members, _VIEWS) if is_random else NetworksAlone(members)

    which = "the inner network" if len(usable) == 1 else f"the {len(usable)} inner networks"
    sentence = f"attacked {which} alone, with the defense left out"
    found = [_surrogate("inner", sentence, len(usable), False, on_image)]
    if any(x.may_see_views for x in usable):
        sentence = f"attacked {which} on each flipped, cropped or shuffled view that it is given"
        found.append(_surrogate("views", sentence, _VIEWS * len(usable), is_random, on_views))
    return found


def _at_given_inputs(
    fitted: FittedNetwork, is_random: bool, forward_cost: float
) -> list[Surrogate]:
    """The stand-ins in which the module runs, and the compiled network gives the gradient."""
    network, found = fitted.network, []

    def offer(name: str, how: str, copies: list[int], member: Callable[[], Member | None]) -> None:
        def build() -> Defense | None:
            if (built := member()) is None:
                return None
            is_final = tuple(network.is_final[copies].tolist())
            return AtGivenInputs(built, MendedModel(fitted.inputs(copies)), is_final)

        sentence = f"took the inner network's gradient at {how}"
        found.append(_surrogate(name, sentence, forward_cost + len(copies), is_random, build))

    def through(fit: Fit) -> Callable[[], Member]:
        return functools.partial(fitted.member, fit.map)

    given, last = "the input that the defense gave it", fitted.finals[-1:]
    if finals := spread(fitted.aligned(is_final=True), _MOST_COPIES):
        iterates = spread(fitted.aligned(is_final=False), _MOST_COPIES - 1)
        # `iterates` includes this gradient, and a costly module cannot afford both.
        if not iterates or forward_cost < COSTLY:
            offer("bpda", f"{given}, and passed it back unchanged", finals, through(fitted.best))
        if iterates:
            how = f"{len(iterates) + 1} of the purifier's iterates, and averaged it"
            offer("iterates", how, [*iterates, finals[-1]], through(fitted.best))
    elif len(fitted.finals) == 1 and not is_random:
        how = f"{given}, and passed it back to the pixels that it came from"
        offer("bpda", how, last, functools.partial(fitted.on_views, last))
    if last:
        fit = fit_convolution(network.images, network.given[:, last[0]])
        misfit = 1 - fitted.fits[last[0]].explained
        if fit.explained >= ALIGNED and misfit > 0.01 and 1 - fit.explained < misfit / 2:
            how = f"{given}, and passed it back through a convolution fitted to the defense"
            offer("fitted", how, last, through(fit))
    return found


def _how_mended(findings: tuple[Finding, ...]) -> str:
    mends = {
        "detached": "autograd kept on",
        "left-pytorch": "the identity across the steps outside PyTorch",
        "rebuilt": "the identity across the rebuilding of the image",
        "hard-step": "the identity across hard steps",
        "decision": "the last smooth scores in place of the output",
        "quantised": "float weights for the quantised layers",
        "custom-backward": "the forward pass's own derivative",
        "inner-gradient": "its gradient steps held fixed",
    }
    used = [mend for kind, mend in mends.items() if any(x.kind == kind for x in findings)]
    listed = " and ".join(filter(None, [", ".join(used[:-1]), *used[-1:]]))
    return "differentiated the whole defense" + (f", with {listed}" if used else "")


@on_worker_thread
def inspect(bridge: Bridge, images: np.ndarray) -> Inspection:
    """Watch the module on these images, and offer stand-ins for it unless it is healthy."""
    watched = watch(bridge, images)
    findings, first = findings_of(bridge, watched), watched.passes[0]
    if not findings:
        return Inspection()
    with evaluating(bridge.module, 0):
        networks = [FittedNetwork(x, bridge, watched) for x in inner_networks(watched)]

    flops = total_work(first.taping.tape.steps).flops / len(first.images)
    path_flops = total_work(first.path()).flops / len(first.images)
    unit = max(networks[0].network.flops if networks else path_flops, 1)
    takes_gradients = any(x.kind == "inner-gradient" for x in findings)
    forward_cost = flops / unit * (_GRADIENT_COST if takes_gradients else _FORWARD_COST)

    surrogates = _alone(networks, first.draws, forward_cost)
    if len(networks) == 1:
        surrogates += _at_given_inputs(networks[0], first.draws, forward_cost)
    if first.taping.tape.start in first.path():
        warps = sum(step.is_warped for step in first.path()) / len(first.images)
        cost = forward_cost + (_GRADIENT_COST * path_flops + warps * _WARP_FLOPS) / unit
        # If it is only random, its own autograd is right, and saves a second forward pass.
        is_only_random = all(x.kind == "random" for x in findings) and cost < _CHEAP
        is_tape_needed = first.is_behind_decision or not is_only_random

        def build() -> Defense:
            if is_tape_needed or bridge.why_no_gradient(images.shape[1:]):
                return MendedModel(MendedBridge(bridge, watched))
            return MendedModel(SharedDrawsBridge(bridge))

        surrogates.append(
            Surrogate("mended", _how_mended(findings), cost, first.draws, functools.cache(build))
        )
    return Inspection(
        findings, tuple(sorted(surrogates, key=lambda x: x.cost)), forward_cost, 2 * unit
    )


def _like_photographs(shape: Shape) -> np.ndarray:
    """Three inputs of smooth noise. White noise would not survive a denoiser recognisably."""
    generator = np.random.default_rng(0)
    if len(shape) != 3:
        return generator.random((3, *shape), np.float32)
    layers = [generator.random((3, side, side, shape[2]), np.float32) for side in (3, 6, 12)]
    return np.mean([resized(x, shape[:2]) for x in layers], 0)


def _mended_bridge(bridge: Bridge, shape: Shape, hard_steps: bool) -> MendedBridge | None:
    watched = watch(bridge, _like_photographs(shape))
    findings, first = findings_of(bridge, watched), watched.passes[0]
    if hard_steps:
        is_cut = any(x.cuts_gradient for x in findings) or bool(bridge.why_no_gradient(shape))
    else:
        is_cut = any(x.kind == "detached" for x in findings)
    if not is_cut or first.taping.tape.start not in first.path():
        return None
    return MendedBridge(bridge, watched, hard_steps=hard_steps)


@on_worker_thread
def mended_model(bridge: Bridge, shape: Shape, *, hard_steps: bool) -> TorchModel | None:
    """The module on a `MendedBridge`, or None if it has no cut that such a bridge would mend."""
    if isinstance(bridge, MendedBridge):  # It was mended in part, so start again from the module.
        bridge = bridge.given
    if (shape, hard_steps) not in bridge.mended:
        bridge.mended[shape, hard_steps] = _mended_bridge(bridge, shape, hard_steps)
    mended = bridge.mended[shape, hard_steps]
    if mended is None:
        return None
    return MendedModel(mended) if hard_steps else TorchModel(mended)
