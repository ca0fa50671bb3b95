"""Lets one tile of the direct kernel hold several groups of a grouped convolution.

A group of RegNet or ResNeXt has 4 to 24 channels, and a tile for one group would leave its vectors
partly empty. So a tile takes neighbouring groups side by side, and each of its columns reads the
inputs of its own group.
"""

from typing import Any

from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.tiles import MOST_GATHERED_ROWS, Tile

_VECTORS = 3


def tile_for(machine: Machine, words: int, outputs: int, groups: int, pairs: bool) -> Tile | None:
    """The tile, if the groups fill one exactly. Each group reads `words` words at each tap."""
    size, width = outputs // groups, machine.width
    columns = _VECTORS * width
    # The inputs for a vector of more than two groups must come from one load.
    can_load = 2 * size >= width or (width % size == 0 and words <= size)
    pays = size % width and outputs >= columns and 2 * (-outputs % columns) <= outputs
    if columns % size or not (pays and can_load):
        return None
    rows = min(machine.tiles()[_VECTORS], MOST_GATHERED_ROWS)
    return Tile(width, rows, _VECTORS, pairs, size, words)


def in_whole_panels(tile: Tile, weights: Any) -> Any:
    """Move the last panel back to end at the last channel, so that it reads no input beyond it."""
    before_last = (tile.panels(weights.shape[-1]) - 1) * tile.columns
    parts = weights[..., :before_last], weights[..., -tile.columns :]
    return weights.__array_namespace__().concatenate(parts, -1)
