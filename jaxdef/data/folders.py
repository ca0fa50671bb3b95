"""Images in one folder a class, numbered and ordered as torchvision's ImageFolder does."""

import unicodedata
from functools import partial
from pathlib import Path

import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.guards import check_bytes, naming
from jaxdef.data.image_file import is_gray, read_image

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff"}
# HEIC and AVIF cannot be read. They are listed so that they are refused, not skipped in silence.
_SUFFIXES |= {".webp", ".heic", ".avif"}


def read_folders(root: Path, name: str) -> Dataset:
    """Read train/ and test/ of class folders, or class folders alone as a test split."""
    train, test = _find_splits(root)
    test_classes = _classes(test)
    class_names = tuple(_classes(train) if train else test_classes)
    if unknown := sorted(test_classes.keys() - set(class_names)):
        raise InputError(
            f"{test}: class {unknown[0]!r} has no training folder; spell it the same in both"
        )
    split = _read_split(test, class_names)
    if train is None:
        return Dataset(name, class_names, split)
    read_train = partial(_read_split, train.absolute(), class_names, split.pixels[0])
    return Dataset(name, class_names, split, read_train)


def entries(folder: Path) -> list[Path]:
    """List a folder without what operating systems and editors leave in it."""
    with naming(folder):
        visible = [p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=_text)


def _text(path: Path) -> str:
    # macOS spells an accent as a second code point; other systems use one.
    return unicodedata.normalize("NFC", path.name)


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def _find_splits(root: Path) -> tuple[Path | None, Path]:
    folders = {path.name.lower(): path for path in _subfolders(root)}

    def first(names: tuple[str, ...]) -> Path | None:
        # A split holds folders. A "train" that holds images is the vehicle.
        return next((folders[n] for n in names if n in folders and _subfolders(folders[n])), None)

    train, test = first(_TRAIN), first(_TEST)
    if test:
        return train, test
    if train or (folders and folders.keys() <= {*_TRAIN, *_TEST}):
        raise InputError(
            f"{root}: there is no test/ or val/ with class folders; put the images to evaluate "
            "in test/CLASS/"
        )
    return None, root


def _classes(folder: Path) -> dict[str, Path]:
    paths = _subfolders(folder)
    classes = {_text(path): path for path in paths}
    if len(classes) < len(paths):
        raise InputError(f"{folder}: two classes differ only in an accent's encoding; merge them")
    return classes


def _list_images(folder: Path, class_names: tuple[str, ...]) -> tuple[list[Path], list[int]]:
    for path in entries(folder):
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            raise InputError(f"{path}: the image has no class; move it into a class's folder")
    classes = _classes(folder)
    paths, labels = [], []
    for label, name in enumerate(class_names):
        for path in entries(classes[name]) if name in classes else ():
            if path.is_dir():
                raise InputError(
                    f"{path}: a class's folder holds another folder; pass the folder that has "
                    "CLASS/IMAGE or test/CLASS/IMAGE directly inside"
                )
            if path.suffix.lower() in _SUFFIXES:
                paths.append(path)
                labels.append(label)
    if not paths:
        raise InputError(
            f"{folder}: there are no images; pass class folders of images, a folder of IDX or "
            "CIFAR files, or an .npz file"
        )
    return paths, labels


def _read_split(
    folder: Path, class_names: tuple[str, ...], like: np.ndarray | None = None
) -> Split:
    """Decode a split, with the size and channels of the image `like` if there is one."""
    paths, labels = _list_images(folder, class_names)
    channels = None if like is None else like.shape[2]
    first = read_image(paths[0]) if like is None else like
    pixels = _allocate(folder, (len(paths), *first.shape))
    colour, gray_file = False, False
    for row, path in enumerate(paths):
        image = read_image(path, channels)
        if image.shape[:2] != first.shape[:2]:
            other = paths[0] if like is None else "the test split"
            raise InputError(
                f"{path}: the image is {image.shape[1]}×{image.shape[0]}, but {other} is "
                f"{first.shape[1]}×{first.shape[0]}; resize all images to one size"
            )
        gray_file |= image.shape[2] == 1
        colour = colour or not is_gray(image)
        if colour and pixels.shape[3] == 1:
            gray, pixels = pixels[:row], _allocate(folder, (len(paths), *image.shape))
            pixels[:row] = gray
        pixels[row] = image[..., : pixels.shape[3]]
    if gray_file and not colour:
        # Some files of a grayscale set were merely saved as RGB.
        pixels = np.ascontiguousarray(pixels[..., :1])
    return Split(pixels, np.array(labels, np.int32))


def _allocate(folder: Path, shape: tuple[int, ...]) -> np.ndarray:
    with naming(folder):
        check_bytes(shape)
        return np.empty(shape, np.uint8)
