"""Checks a guard for a timm model from outside, with torchattacks, Pillow and `jaxdef predict`.

    python experiments/detection/photo_guard.py timm:resnet18.a1_in1k runs/guard unseen/

The photos must be new to the guard. Their labels are not read: an example fools the model if it
changes the model's own answer. It needs the timm extra and torchattacks.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchattacks
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import jaxdef


class Classifier(torch.nn.Module):
    """A timm model on pixels in [0, 1]. Its gradients are taken in bfloat16, to save time."""

    def __init__(self, name: str) -> None:
        super().__init__()
        model = timm.create_model(name, pretrained=True).requires_grad_(False)
        self.model = model.to(memory_format=torch.channels_last)
        settings = timm.data.resolve_model_data_config(model)
        self.crop = timm.data.create_transform(**settings, normalize=False)
        self.mean, self.std = (torch.tensor(settings[x]).view(3, 1, 1) for x in ("mean", "std"))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        inputs = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=pixels.requires_grad):
            return self.model(inputs).float()


def write_inbox(model: Classifier, photos: list[Path], count: int, inbox: Path) -> None:
    """Fill a folder for each kind of file. Of the examples, only those that fool are kept."""
    attack = torchattacks.PGD(model, eps=4 / 255, alpha=1 / 255, steps=10)

    def save(image: Image.Image, kind: str, name: str, **options: int) -> Path:
        (inbox / kind).mkdir(exist_ok=True)
        image.save(inbox / kind / name, **options)
        return inbox / kind / name

    (inbox / "clean, the original file").mkdir()
    for number, path in enumerate(photos):
        shutil.copy(path, inbox / "clean, the original file" / f"{number}{path.suffix}")
        photo, png, jpg = Image.open(path).convert("RGB"), f"{number}.png", f"{number}.jpg"
        pixels = model.crop(photo)
        cropped = to_pil_image(pixels)
        save(cropped, "clean, cropped, PNG", png)
        for quality in (75, 40):
            save(cropped, f"clean, cropped, JPEG {quality}", jpg, quality=quality)
        photo.thumbnail((256, 256))
        save(photo, "clean, thumbnail, JPEG 85", jpg, quality=85)
        if number >= count:
            continue
        label = model(pixels[None] / 255).argmax(1)
        example = to_pil_image((255 * attack(pixels[None] / 255, label)[0]).round().byte())
        for file in save(example, "PGD, PNG", png), save(example, "PGD, JPEG 75", jpg, quality=75):
            opened = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)
            if model(opened[None] / 255).argmax(1) == label:
                file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("guard")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--examples", type=int, default=100, help="attack this many photos")
    parser.add_argument("--limit", type=int, help="use only this many photos")
    given = parser.parse_args()
    torch.manual_seed(0)
    photos = sorted(x for x in given.photos.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))
    photos = [photos[x] for x in torch.randperm(len(photos))[: given.limit]]
    with tempfile.TemporaryDirectory() as inbox:
        model = Classifier(given.model.removeprefix("timm:")).eval()
        write_inbox(model, photos, given.examples, Path(inbox))
        command = [sys.executable, "-m", "jaxdef", "predict", "--model", given.guard, inbox]
        start = time.perf_counter()
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds = time.perf_counter() - start
    rejected: dict[str, list[bool]] = {}
    for path, label, _ in (line.split("\t") for line in lines.splitlines()):
        rejected.setdefault(Path(path).parent.name, []).append(label == "rejected")
    for kind, verdicts in rejected.items():
        print(f"{kind}: {sum(verdicts)} of {len(verdicts)} rejected, {jaxdef.proportion(verdicts)}")
    print(f"predict took {seconds:.0f} s for {len(lines.splitlines())} files")


if __name__ == "__main__":
    main()
