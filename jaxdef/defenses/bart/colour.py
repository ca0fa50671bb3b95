"""BaRT's colour group: a constant offset in another colour space."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.defenses.bart.dice import Dice
from jaxdef.defenses.bart.planes import mix, per_channel

# From linear sRGB; the rows sum to the D65 white point.
XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_LUMA = np.array([0.299, 0.587, 0.114])
_DIFFERENCES = np.stack([_LUMA, np.eye(3)[2] - _LUMA, np.eye(3)[0] - _LUMA])
# From RGB.
YUV = _DIFFERENCES * [[1], [0.492111], [0.877283]]
YCBCR = _DIFFERENCES / [[1], [1.772], [1.402]]
# From the compressed X, Y and Z to L + 16, a and b.
_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
# Where LAB's compression changes from a line to a cube root.
_KNEE = 6 / 29


def _to_linear(image: Array) -> Array:
    """Undo sRGB's gamma."""
    return jnp.where(image > 0.04045, ((image + 0.055) / 1.055) ** 2.4, image / 12.92)


def _from_linear(light: Array) -> Array:
    """Apply sRGB's gamma."""
    light = jnp.clip(light, 0, 1)
    return jnp.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, light * 12.92)


def shift_hsv(image: Array, offset: Array) -> Array:
    """Add an offset to hue, saturation and value, each clipped to [0, 1]."""
    red, green, blue = image
    value = image.max(0)
    chroma = value - image.min(0)
    unit = jnp.where(chroma > 0, chroma, 1)
    sector = jnp.where(green == value, 2 + (blue - red) / unit, 4 + (red - green) / unit)
    sector = jnp.where(red == value, (green - blue) / unit, sector)
    hsv = jnp.stack([sector / 6 % 1, chroma / jnp.where(value > 0, value, 1), value])
    hue, saturation, value = jnp.clip(hsv + per_channel(offset), 0, 1)
    # A channel is full within one sector of its own hue, and lowest beyond two.
    away = jnp.abs((6 * hue - per_channel(jnp.array([0, 2, 4])) + 3) % 6 - 3)
    return value * (1 - saturation * jnp.clip(away - 1, 0, 1))


def shift_xyz(image: Array, offset: Array) -> Array:
    """Add an offset in CIE XYZ."""
    xyz = jnp.clip(mix(XYZ, _to_linear(image)) + per_channel(offset), 0, 1)
    return _from_linear(mix(np.linalg.inv(XYZ), xyz))


def shift_lab(image: Array, offset: Array) -> Array:
    """Add an offset in CIE LAB, keeping the lightness in its range."""
    to_relative = XYZ / XYZ.sum(1, keepdims=True)
    xyz = mix(to_relative, _to_linear(image))
    compressed = jnp.where(xyz > _KNEE**3, jnp.cbrt(xyz), xyz / (3 * _KNEE**2) + 4 / 29)
    lab = mix(_LAB, compressed) + per_channel(offset)
    compressed = mix(np.linalg.inv(_LAB), lab.at[0].set(jnp.clip(lab[0], 16, 116)))
    xyz = jnp.where(compressed > _KNEE, compressed**3, 3 * _KNEE**2 * (compressed - 4 / 29))
    return _from_linear(mix(np.linalg.inv(to_relative), xyz))


def shift_yuv(image: Array, offset: Array) -> Array:
    """Add an offset in YUV, keeping the luma in its range."""
    yuv = mix(YUV, image) + per_channel(offset)
    return mix(np.linalg.inv(YUV), yuv.at[0].set(jnp.clip(yuv[0], 0, 1)))


def _offset(dice: Dice, *limits: float) -> Array:
    """Draw an offset within plus or minus each channel's limit."""
    return dice.uniform(-1, 1, (3,)) * jnp.array(limits, jnp.float32)


def random_hsv(dice: Dice, image: Array) -> Array:
    return shift_hsv(image, _offset(dice, 0.05, 0.25, 0.25))


def random_xyz(dice: Dice, image: Array) -> Array:
    return shift_xyz(image, _offset(dice, 0.05, 0.05, 0.05))


def random_lab(dice: Dice, image: Array) -> Array:
    return shift_lab(image, _offset(dice, 5, 2, 2))


def random_yuv(dice: Dice, image: Array) -> Array:
    return shift_yuv(image, _offset(dice, 0.05, 0.02, 0.02))
