"""What RayS and ADBA share: rays from the image toward corners of the pixel range.

Both keep the corner whose ray crosses the boundary soonest, and try flipping ever smaller blocks of
its values between 0 and 1.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.attack import Task
from jaxdef.core.eight_bit import scattered


def along_ray(image: Array, corner: Array, radius: Array) -> Array:
    """The point at L∞ distance `radius` from the image, toward `corner`."""
    return image + jnp.clip(corner - image, -radius, radius)


def point_on_ray(task: Task, corner: Array, radius: Array) -> Array:
    """The point at `radius` on the ray toward `corner`, as an 8-bit image if the task asks."""
    if task.eight_bit:
        # Plain rounding would make all radii between two grey levels one query. Here the values
        # pass to the next level one by one, in an order that the golden ratio scatters.
        radius = jnp.floor(255 * radius + scattered(task.image.shape)) / 255
    return along_ray(task.image, corner, radius)


def flip_block(image: Array, corner: Array, in_block: Array) -> Array:
    """The corner with the direction of each value in the block reversed."""
    upward = (corner >= image) & (corner > 0)
    return jnp.where(in_block, 1.0 - upward, corner)


def _cuts(count: int) -> list[np.ndarray]:
    """For each cut of a line, whether each place falls in the second half, which is the shorter."""
    place, width, cuts = np.arange(count), np.full(count, count), []
    while width.max() > 1:
        half = (width + 1) // 2
        second = place >= half
        cuts.append(second)
        place = np.where(second, place - half, place)
        width = np.where(second, width - half, half)
    return cuts


def block_paths(shape: tuple[int, ...], tiles: bool) -> tuple[np.ndarray, int]:
    """Number the values of an image by cutting it in halves again and again.

    Each value gets a path of bits, in which bit k from the top says which half holds it at the k-th
    cut. A block is all the values whose paths begin alike. The channels are stacked one below the
    other, and that sheet is cut as one long line, row after row; or, with `tiles`, across the
    longer side of each block.

    Returns the paths, shaped like the image, and their length in bits.
    """
    height, width, channels = shape
    sheet = (channels * height, width) if tiles else (channels * height * width, 1)
    across, down = [x[:, None] for x in _cuts(sheet[0])], _cuts(sheet[1])
    paths, depth = np.zeros(sheet, np.int32), len(across) + len(down)
    for _ in range(depth):
        longer_side = across if len(across) >= len(down) else down
        paths = 2 * paths + longer_side.pop(0)
    return paths.reshape(channels, height, width).transpose(1, 2, 0), max(depth, 1)
