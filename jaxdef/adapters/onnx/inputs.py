"""Finds how a graph takes its images: in which order of axes, of which type, and how many."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from jaxdef.core.errors import InputError

Shape = tuple[int, ...]

_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 1, 2, 3)


class InputForm(NamedTuple):
    """One way to give NHWC images to a graph."""

    order: tuple[int, ...]
    """The images' axes are put in this order."""
    shape: Shape
    """They are then reshaped to this, which is the shape of the graph's input."""
    batch_size: int
    """The number of images in that input."""

    def arranged(self, images: Any) -> Any:
        """The graph's input, from `batch_size` images."""
        return images.transpose(self.order).reshape(self.shape)


class Input(NamedTuple):
    """The graph's input, as the file declares it."""

    name: str
    sizes: tuple[int | None, ...] | None
    """None stands for a size that is left open, or for all of them."""
    dtype: np.dtype
    flattens_by_channel: bool
    """Whether a flat input is taken to hold one channel after another."""

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Input":
        weights = {x.name for x in model.graph.initializer}  # Old files list these as inputs too.
        inputs = [x for x in model.graph.input if x.name not in weights]
        if len(inputs) != 1:
            raise InputError(
                f"it has {len(inputs)} inputs ({', '.join(x.name for x in inputs)}); export a "
                "graph that takes only the images"
            )
        name, declared = inputs[0].name, inputs[0].type.tensor_type
        dtype = declared.elem_type and onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "fiu":
            raise InputError(
                f"its input {name!r} is no array of numbers; export a graph that takes pixels"
            )
        sizes = tuple(x.dim_value if x.dim_value > 0 else None for x in declared.shape.dim)
        return cls(name, sizes or None, dtype, model.producer_name == "pytorch")

    def __str__(self) -> str:
        return "×".join(str(size or "any") for size in self.sizes or [None])

    def forms_for(self, image_shape: Shape) -> list[InputForm]:
        """The ways to give it such images that fit the declared sizes, the likeliest first."""
        height, width, channels = image_shape
        count, values = (self.sizes and self.sizes[0]) or 1, height * width * channels
        flat_order = _CHANNELS_FIRST if self.flattens_by_channel else _CHANNELS_LAST
        flat_shapes = (values,), (values, 1), (1, values), (1, 1, values)
        forms = [
            InputForm(_CHANNELS_FIRST, (count, channels, height, width), count),
            InputForm(_CHANNELS_LAST, (count, height, width, channels), count),
            InputForm(_CHANNELS_FIRST, (channels, height, width), 1),
            InputForm(_CHANNELS_LAST, (height, width, channels), 1),
            *[InputForm(_CHANNELS_LAST, (count, height, width), count)] * (channels == 1),
            *(InputForm(flat_order, (count, *shape), count) for shape in flat_shapes),
            InputForm(flat_order, (values,), 1),
        ]
        return [form for form in forms if self._fits(form.shape)]

    def _fits(self, shape: Shape) -> bool:
        if self.sizes is None:
            return True
        pairs = zip(self.sizes, shape, strict=False)
        return len(self.sizes) == len(shape) and all(own in (None, size) for own, size in pairs)

    @property
    def black(self) -> int | None:
        """If it takes integers, the one for a pixel of 0. A pixel of 1 is then 255 more."""
        if self.dtype.kind == "f":
            return None
        return -128 if self.dtype == np.int8 else 0

    def in_own_type(self, pixels: np.ndarray) -> np.ndarray:
        """Pixels in [0, 1] as the numbers that it takes."""
        if self.black is not None:
            pixels = np.rint(255 * np.nan_to_num(pixels).clip(0, 1)) + self.black
        return np.ascontiguousarray(pixels, self.dtype)
