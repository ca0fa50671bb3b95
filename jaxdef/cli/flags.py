"""The flags that several commands share.

Each argument of a command's function is a dataclass, which tyro shows as one group in `--help`.
Each field is a flag, and the comment above it is its help. So to add a flag, add a field.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import arg

from jaxdef.cli.normalise import parse_normalisation

if TYPE_CHECKING:
    from jaxdef.adapters.normalisation import Normalisation
    from jaxdef.data import Dataset
    from jaxdef.loading.datasets import DataOptions

_Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFlags:
    """The labelled images, and how to read them."""

    # sample, fashion_mnist, cifar10, cifar100, or a path.
    data: str
    # Resize each image's shorter side to this.
    resize: int | None = None
    # Then cut a square of this side from its centre.
    crop: int | None = None
    # For --resize; by default a timm or Hugging Face model's own, or bilinear.
    interpolation: _Interpolation | None = None
    # Which output each class is: a file with one name a line, in output order; numeric, if the
    # folders' names are output numbers; or imagenet.
    classes: Annotated[str | None, arg(metavar="FILE|numeric|imagenet")] = None
    # A table of file names and classes for a folder, or the labels of an .npy file.
    labels: Path | None = None

    def options(self) -> "DataOptions":
        """All of these flags but --data itself."""
        from jaxdef.loading.datasets import DataOptions

        return DataOptions(self.resize, self.crop, self.interpolation, self.classes, self.labels)

    def load(self, model: str | None = None, **options: Any) -> "Dataset":
        """Load the data. `options` are further arguments of `load_data`.

        If `model` is a checkpoint, or a timm or Hugging Face model, it records its image size and
        its classes, and the data are fitted to those.
        """
        from jaxdef.adapters.named import is_named
        from jaxdef.loading.datasets import load_data

        if model is not None and (is_named(model) or Path(model).is_dir()):
            options["model"] = model
        return load_data(self.data, **vars(self.options()), **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormaliseFlag:
    """The base of each command's group of flags for a user's own model."""

    # For a model that does not normalise its own input: imagenet, caffe, or a mean and a deviation
    # of pixels in [0, 1], or all the channels' means and then their deviations. bgr, inverted,
    # transposed, channels-first or channels-last may come before those, or alone.
    normalise: Annotated[tuple[str, ...], arg(metavar="imagenet|MEAN STD")] = ()

    def normalisation(self) -> "Normalisation | None":
        return parse_normalisation(self.normalise)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags:
    """Where the results go, and the seed that they follow from."""

    # The run's folder. Repeat the command to resume: finished work there is reused.
    out: Path
    # Fixes every random draw.
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClusterFlags:
    """How the work is laid out on the hardware."""

    # Share the work with other processes that run this same command.
    distributed: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceFlags(ClusterFlags):
    """How the work is laid out on the hardware."""

    # The most images that are attacked or classified at once; by default it suits the device.
    batch_size: int | None = None
