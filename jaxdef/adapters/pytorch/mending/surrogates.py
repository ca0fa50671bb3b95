"""Chooses the stand-ins that suit a watched module, and builds each one when it is first wanted.

inner       the inner networks alone, compiled, behind a fitted map from the image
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
from jaxdef.adapters.pytorch.graph import Shape, UntraceableError
from jaxdef.adapters.pytorch.mending.bridges import InputsBridge, MendedBridge, SharedDrawsBridge
from jaxdef.adapters.pytorch.mending.findings import findings_of
from jaxdef.adapters.pytorch.mending.fitting import Fit, fit_affine, fit_convolution, resized
from jaxdef.adapters.pytorch.mending.inner_networks import InnerNetwork, inner_networks
from jaxdef.adapters.pytorch.mending.results import Finding, Inspection, Surrogate
from jaxdef.adapters.pytorch.mending.stand_ins import (
    AtGivenInputs,
    Member,
    MendedModel,
    NetworksAlone,
)
from jaxdef.adapters.pytorch.mending.tape import total_work
from jaxdef.adapters.pytorch.mending.watching import Watched, watch
from jaxdef.adapters.pytorch.model import TorchModel
from jaxdef.adapters.pytorch.pipeline import compile_unverified
from jaxdef.adapters.pytorch.verification import trial_inputs
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import as_arrays

# An input is aligned with the image if a fitted map explains this share of its variance.
_ALIGNED = 0.7
# The most inputs of the network that a gradient is averaged over, and the most that are considered.
_MOST_COPIES, _MOST_CONSIDERED = 4, 64
# The time of a forward pass and of a gradient in PyTorch, relative to a compiled gradient.
_FORWARD_COST, _GRADIENT_COST = 0.5, 1.3
# Below this cost, a module's own autograd needs little memory.
_CHEAP = 3


def _spread(items: list[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, and always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in sorted(places)]


class _Candidate:
    """An inner network, with a fit to each of its inputs. It is compiled when first needed."""

    def __init__(self, network: InnerNetwork) -> None:
        self.network = network
        copies = range(len(network.is_final))
        self.finals = _spread([x for x in copies if network.is_final[x]], _MOST_CONSIDERED)
        earlier = _spread([x for x in copies if not network.is_final[x]], _MOST_CONSIDERED)
        considered = sorted(self.finals + earlier)
        self.fits = {x: fit_affine(network.images, network.given[:, x]) for x in considered}
        self.best = max(self.fits.values(), key=lambda fit: fit.explained)
        self._compiled: dict[Shape, Defense | None] = {}

    def aligned(self, is_final: bool) -> list[int]:
        """The inputs that have the image's pixels in their places, as a flipped view has not."""
        aligned = (x for x, fit in self.fits.items() if fit.explained >= _ALIGNED)
        return [x for x in aligned if self.network.is_final[x] == is_final]

    def _compile(self, shape: Shape) -> Defense | None:
        bridge = Bridge(self.network.alone)
        try:
            return compile_unverified(bridge, trial_inputs(shape)[:2])
        except UntraceableError:
            return None if bridge.why_no_gradient(shape) else TorchModel(bridge)
        except (RuntimeError, ValueError, AssertionError, InputError):  # It needs another size.
            return None

    def member(self, fit: Fit) -> Member | None:
        shape = (*fit.map.size, len(fit.map.bias))
        if self.network.is_flat:
            shape = (int(np.prod(shape)),)
        if shape not in self._compiled:
            self._compiled[shape] = self._compile(shape)
        compiled = self._compiled[shape]
        if compiled is None:
            return None
        return Member(fit.map, compiled, self.network.head, self.network.is_flat)

    def alone(self) -> Member | None:
        """If the image was padded or cropped, the network takes it at its own size if it can."""
        if self.best.explained < 0.95:
            own_size = self.best.map.replace(size=self.network.images.shape[1:3])
            if member := self.member(self.best._replace(map=own_size)):
                return member
        return self.member(self.best)


def _surrogate(
    name: str, sentence: str, cost: float, is_random: bool, build: Callable[[], Defense | None]
) -> Surrogate:
    return Surrogate(name, sentence, cost, is_random, functools.cache(lambda: as_arrays(build())))


def _alone(candidates: list[_Candidate]) -> list[Surrogate]:
    usable = [x for x in candidates if x.best.is_identity or x.network.given.shape[-1] <= 4]
    if not usable:
        return []

    def build() -> Defense | None:
        members = tuple(filter(None, (x.alone() for x in usable)))
        return NetworksAlone(members) if members else None

    which = "the inner network" if len(usable) == 1 else f"the {len(usable)} inner networks"
    sentence = f"attacked {which} alone, with the defense left out"
    return [_surrogate("inner", sentence, len(usable), False, build)]


def _at_given_inputs(
    bridge: Bridge, watched: Watched, candidate: _Candidate, forward_cost: float
) -> list[Surrogate]:
    network = candidate.network

    def offer(name: str, how: str, copies: list[int], fit: Fit) -> Surrogate:
        def build() -> Defense | None:
            shape = network.given.shape[2:]
            inputs = InputsBridge(bridge, watched.one_at_a_time, network.module, copies, shape)
            member, is_final = candidate.member(fit), tuple(network.is_final[copies].tolist())
            return AtGivenInputs(member, MendedModel(inputs), is_final) if member else None

        sentence = f"took the inner network's gradient at {how}"
        return _surrogate(
            name, sentence, forward_cost + len(copies), watched.passes[0].draws, build
        )

    found, given = [], "the input that the defense gave it"
    if finals := _spread(candidate.aligned(is_final=True), _MOST_COPIES):
        found.append(
            offer("bpda", f"{given}, and passed it back unchanged", finals, candidate.best)
        )
        if iterates := candidate.aligned(is_final=False):
            copies = [*_spread(iterates, _MOST_COPIES - 1), finals[-1]]
            how = f"{len(copies)} of the purifier's iterates, and averaged it"
            found.append(offer("iterates", how, copies, candidate.best))
    if candidate.finals:
        last = candidate.finals[-1]
        fit, misfit = (
            fit_convolution(network.images, network.given[:, last]),
            1 - candidate.fits[last].explained,
        )
        if fit.explained >= _ALIGNED and misfit > 0.01 and 1 - fit.explained < misfit / 2:
            how = f"{given}, and passed it back through a convolution fitted to the defense"
            found.append(offer("fitted", how, [last], fit))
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
        candidates = [_Candidate(network) for network in inner_networks(watched)]

    flops = total_work(first.taping.tape.steps).flops / len(first.images)
    path_flops = total_work(first.path()).flops / len(first.images)
    unit = max(candidates[0].network.flops if candidates else path_flops, 1)
    takes_gradients = any(x.kind == "inner-gradient" for x in findings)
    forward_cost = flops / unit * (_GRADIENT_COST if takes_gradients else _FORWARD_COST)

    surrogates = _alone(candidates)
    if len(candidates) == 1:
        surrogates += _at_given_inputs(bridge, watched, candidates[0], forward_cost)
    if first.taping.tape.start in first.path():
        cost = forward_cost + _GRADIENT_COST * path_flops / unit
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
