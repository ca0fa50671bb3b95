"""The forms in which an image reaches an inbox: unchanged, as a JPEG file, or resized."""

from collections.abc import Sequence

import numpy as np

from jaxdef.core.jpeg import Jpeg

LOSSLESS, RESIZED = "lossless", "resized"
FORMS = LOSSLESS, "jpeg-90", "jpeg-75", "jpeg-50", RESIZED

# A resized image is sent at between these multiples of its size, and loses up to this share of each
# side to the receiver's crop.
_SCALES, _MOST_CROPPED = (0.6, 1.5), 0.125


def forms_for(images: np.ndarray) -> Sequence[str]:
    """The forms that these images can take. JPEG holds only 8-bit gray or RGB."""
    return FORMS if images.dtype == np.uint8 and images.shape[-1] in (1, 3) else (LOSSLESS,)


def _resized(pixels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Bring an image to another size, and then its centre back to the first size."""
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    filters = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS
    there, back = (filters[x] for x in generator.integers(len(filters), size=2))
    width, height = np.ceil(generator.uniform(*_SCALES) * np.array(image.size)).astype(int).tolist()
    edge = generator.uniform(0, _MOST_CROPPED / 2)
    centre = edge * width, edge * height, (1 - edge) * width, (1 - edge) * height
    received = image.resize((width, height), there).resize(image.size, back, centre)
    return np.asarray(received).reshape(pixels.shape)


def in_form(images: np.ndarray, form: str, generator: np.random.Generator) -> np.ndarray:
    """The images as a model sees them after they have arrived in one of the `FORMS`."""
    if form == LOSSLESS:
        return images
    if form == RESIZED:
        return np.stack([_resized(image, generator) for image in images])
    return Jpeg(int(form.removeprefix("jpeg-"))).with_pillow(images)
