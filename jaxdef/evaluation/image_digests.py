"""A short digest of each image, by which a gate knows that its baseline saw the same ones."""

import hashlib
from typing import Any

import numpy as np

from jaxdef.core.images import to_bytes

# Images that are still in their files are decoded this many at a time.
_BATCH = 64


def digests_of(pixels: Any) -> np.ndarray:
    """64 bits for each image. They are taken at 8 bits, so that uint8 and floats agree."""
    digests = []
    for first in range(0, len(pixels), _BATCH):
        images = to_bytes(np.asarray(pixels[first : first + _BATCH]))
        digests += [hashlib.sha256(image.tobytes()).digest()[:8] for image in images]
    return np.frombuffer(b"".join(digests), "<u8")
