"""An inner network with the maps from the image to its inputs, from which stand-ins are made."""

from functools import partial

import numpy as np

from jaxdef.adapters.pytorch.bridge import Bridge
from jaxdef.adapters.pytorch.graph import Shape, UntraceableError
from jaxdef.adapters.pytorch.mending.bridges import InputsBridge
from jaxdef.adapters.pytorch.mending.fitting import InputMap, fit_affine
from jaxdef.adapters.pytorch.mending.inner_networks import InnerNetwork
from jaxdef.adapters.pytorch.mending.stand_ins import Member
from jaxdef.adapters.pytorch.mending.views import Views, measure_views
from jaxdef.adapters.pytorch.mending.watching import Watched
from jaxdef.adapters.pytorch.model import TorchModel
from jaxdef.adapters.pytorch.pipeline import compile_unverified
from jaxdef.adapters.pytorch.verification import trial_inputs
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError

ALIGNED = 0.7
"""An input is aligned with the image if a fitted map explains this share of its variance."""
# The most inputs that get a fit, among the final ones and among the earlier ones.
_MOST_CONSIDERED = 64
# The same, for the inputs that are searched for views.
_MOST_VIEWS = 10
# A random module's views are a sample of about this many.
_RANDOM_VIEWS = 24


def spread(items: list[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, and always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in sorted(places)]


class FittedNetwork:
    """An inner network of a watched module. It is compiled when it is first needed.

    Its inputs are numbered in the order of its calls, as the copies of `InnerNetwork.given` are.
    """

    def __init__(self, network: InnerNetwork, bridge: Bridge, watched: Watched) -> None:
        self.network, self._bridge, self._watched = network, bridge, watched
        self.finals = spread(np.flatnonzero(network.is_final).tolist(), _MOST_CONSIDERED)
        self._earlier = np.flatnonzero(~network.is_final).tolist()
        considered = sorted(self.finals + spread(self._earlier, _MOST_CONSIDERED))
        self.fits = {x: fit_affine(network.images, network.given[:, x]) for x in considered}
        self.best = max(self.fits.values(), key=lambda fit: fit.explained)
        self._compiled: dict[Shape, Defense] = {}

    def aligned(self, is_final: bool) -> list[int]:
        """The inputs that have the image's pixels in their places, as a flipped view has not."""
        aligned = (x for x, fit in self.fits.items() if fit.explained >= ALIGNED)
        return [x for x in aligned if self.network.is_final[x] == is_final]

    @property
    def may_see_views(self) -> bool:
        """Whether any input is not aligned."""
        return any(fit.explained < ALIGNED for fit in self.fits.values())

    def inputs(self, copies: list[int]) -> InputsBridge:
        """A bridge that runs the module, and gives these inputs of the network."""
        network, one_at_a_time = self.network, self._watched.one_at_a_time
        shape = network.given.shape[2:]
        return InputsBridge(self._bridge, one_at_a_time, network.module, copies, shape)

    def _compile(self, shape: Shape) -> Defense:
        bridge = Bridge(self.network.alone)
        try:
            return compile_unverified(bridge, trial_inputs(shape)[:2])
        except UntraceableError as error:
            if cause := bridge.why_no_gradient(shape):
                raise InputError(f"the inner network has no gradient: {cause}") from error
            return TorchModel(bridge)

    def member(self, input_map: InputMap | Views) -> Member:
        """The compiled network behind this map."""
        shape = input_map.output_shape
        if self.network.is_flat:
            shape = (int(np.prod(shape)),)
        if shape not in self._compiled:
            self._compiled[shape] = self._compile(shape)
        return Member(input_map, self._compiled[shape], self.network.head, self.network.is_flat)

    def alone(self) -> Member:
        """If the image was padded or cropped, the network takes it at its own size if it can."""
        if self.best.explained < 0.95:
            try:
                return self.member(self.best.map.replace(size=self.network.images.shape[1:3]))
            except (RuntimeError, ValueError, AssertionError, InputError):
                pass
        return self.member(self.best.map)

    def on_views(self, copies: list[int] | None = None, most_draws: int = 1) -> Member | None:
        """The network behind the views among these inputs; None if no pixel of theirs has moved.

        By default they are a purifier's first inputs, which are the least changed, and the final.
        A random module is measured under several seeds, up to `most_draws`.
        """
        if not self.may_see_views:
            return None
        copies = copies or self._earlier[:_MOST_VIEWS] + spread(self.finals, _MOST_VIEWS)
        bridge, shape = self.inputs(copies), self.network.images.shape[1:]

        def inputs_for(seed: int, images: np.ndarray) -> np.ndarray:
            batches = images[:, None] if bridge.traits(shape).one_at_a_time else [images]
            rows = [bridge.outputs(shape, np.full(2, seed, np.uint32), batch) for batch in batches]
            return np.concatenate(rows).reshape(len(images), -1, *self.network.given.shape[2:])

        seeds = range(min(most_draws, -(-_RANDOM_VIEWS // len(copies))))
        views = measure_views([partial(inputs_for, seed) for seed in seeds], self.network.images)
        return self.member(views) if views and views.moves_pixels(shape) else None
